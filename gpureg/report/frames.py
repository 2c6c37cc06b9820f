"""DataFrames that print for reading. Whatever pandas makes from one is a plain DataFrame."""

from dataclasses import replace
from typing import Any

import pandas as pd

from gpureg.report import numbers
from gpureg.report.summary import Summary

_MOST_ROWS = 300


class Estimates(pd.DataFrame):
    """pandas would drop middle columns to fit a terminal, and let one tiny p rule its column."""

    def _for_reading(self) -> pd.DataFrame | None:
        if not 0 < len(self) <= _MOST_ROWS or any(dtype.kind != "f" for dtype in self.dtypes):
            return None
        cells = [
            numbers.on_decimal_point(
                list(map(numbers.probability if name == "p" else numbers.number, column))
            )
            for name, column in self.items()
        ]
        return pd.DataFrame(cells, self.columns, self.index).T

    def __repr__(self) -> str:
        cells = self._for_reading()
        return super().__repr__() if cells is None else cells.to_string()

    def _repr_html_(self) -> Any:
        cells = self._for_reading()
        return super()._repr_html_() if cells is None else cells.to_html(notebook=True)


class SideBySide(pd.DataFrame):
    """The numbers of `compare`, which print and export as in a paper until they are edited."""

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
