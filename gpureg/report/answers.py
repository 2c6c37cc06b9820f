"""Estimates with their errors, as tables of tests and intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpureg.backend import tails
from gpureg.backend.place import Array
from gpureg.inference.multiplicity import Adjustment, adjusted_pairs

if TYPE_CHECKING:
    import pandas as pd


class Answers(NamedTuple):
    """Vectors on the host. Tables show `df` if it may differ from row to row."""

    estimate: Array
    se: Array
    df: Array
    shows_df: bool

    @property
    def t(self) -> Array:
        return self.estimate / np.where(self.se > 0, self.se, np.nan)

    def _critical(self, level: float) -> Array:
        return np.array([tails.t_critical(level, df) for df in self.df.tolist()])

    def interval(self, level: float) -> tuple[Array, Array]:
        margin = self._critical(level) * self.se
        return self.estimate - margin, self.estimate + margin

    def df_column(self) -> dict[str, Array]:
        return {"df": np.where(self.se > 0, self.df, np.nan)} if self.shows_df else {}

    def _columns(self, p: Array, critical: Array) -> dict[str, Array]:
        estimate, margin = self.estimate, critical * self.se
        tests = {"estimate": estimate, "se": self.se, "t": self.t, "p": p}
        return tests | {"lower": estimate - margin, "upper": estimate + margin} | self.df_column()

    def tests(self, level: float) -> dict[str, Array]:
        return self._columns(tails.t_two_sided(self.t, self.df), self._critical(level))

    def pairs(self, n_means: int, level: float, adjustment: Adjustment) -> dict[str, Array]:
        """Take the rows for families, each of all differences among `n_means` means."""
        t, df = (each.reshape(-1, math.comb(n_means, 2)) for each in (self.t, self.df))
        found = [
            adjusted_pairs(*own, n_means, level, adjustment) for own in zip(t, df, strict=True)
        ]
        return self._columns(*np.concatenate(found, axis=1))


def table_of(columns: Mapping[str, Array], labels: Mapping[Any, Sequence[Any]]) -> "pd.DataFrame":
    """Index the rows by all combinations of the labels, of which the last vary fastest."""
    import pandas as pd

    from gpureg.report.frames import Estimates

    each = list(map(list, labels.values()))
    if len(labels) > 1:
        return Estimates(columns, pd.MultiIndex.from_product(each, names=list(labels)))
    return Estimates(columns, pd.Index(each[0], name=next(iter(labels))))
