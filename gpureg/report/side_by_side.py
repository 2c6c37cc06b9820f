"""The table of `compare`: a DataFrame of numbers that prints, and exports, as in a paper."""

from dataclasses import replace
from typing import Any

import pandas as pd

from gpureg.report.summary import Summary


class SideBySide(pd.DataFrame):
    """Whatever pandas makes from this is a plain DataFrame, and so is this once it is edited."""

    _metadata = ["_paper", "_figures"]  # noqa: RUF012

    @classmethod
    def of(cls, figures: pd.DataFrame, paper: Summary) -> "SideBySide":
        table = cls(figures.copy())
        table._paper, table._figures = paper, figures
        return table

    def _for_reading(self) -> Summary | None:
        """Return the paper's layout under the present headings, if it still shows these figures."""
        known, headings = self._figures, list(map(str, self.columns))
        if len(set(headings)) != known.shape[1] or self.shape != known.shape:
            return None
        if not known.equals(self.set_axis(known.columns, axis=1)):
            return None
        cells = self._paper.table.values()
        return replace(self._paper, table=dict(zip(headings, cells, strict=True)))

    def __repr__(self) -> str:
        paper = self._for_reading()
        return repr(paper) if paper else super().__repr__()

    def _repr_html_(self) -> Any:
        paper = self._for_reading()
        return paper._repr_html_() if paper else super()._repr_html_()
