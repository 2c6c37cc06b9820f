"""The one module that imports Matplotlib."""

import io

from matplotlib.figure import Figure


class ReportFigure(Figure):
    """A figure that a notebook can show even if pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
