"""The one module that imports Matplotlib."""

import io
from typing import Any

from matplotlib import dates, ticker
from matplotlib.figure import Figure


class ReportFigure(Figure):
    """A figure that a notebook can show even if pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def label_dates(axis: Any) -> None:
    locator = dates.AutoDateLocator()
    axis.set_major_locator(locator)
    axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def label_ratios(axis: Any) -> None:
    """Label a logarithmic axis with plain numbers, as in 0.5, 1 and 2."""
    least, most = sorted(axis.get_view_interval())
    if most < 4 * least:
        axis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
    elif most < 12 * least:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    elif most < 1000 * least:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())
