"""What a search over terms works on, and how it scores a model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from gpureg.backend.decompose import invert_upper, qr_upper
from gpureg.backend.place import Array
from gpureg.inference.goodness import information_criteria, log_likelihood
from gpureg.linalg.factor import column_norms
from gpureg.linalg.rank import MOST_GROWTH
from gpureg.linalg.solve import MOST_IF_EXACT
from gpureg.search.condensed import Condensed
from gpureg.search.subsets.basis import Basis
from gpureg.search.undetermined import Tiebreak

Criterion = Literal["bic", "aic", "cp", "rsquared_adj", "cv"]


class Model(NamedTuple):
    """The numbers of its terms, their degrees of freedom, and its loss, which no further term can
    raise. For least squares that is the RSS as a share of the total.
    """

    terms: tuple[int, ...]
    df: int
    loss: float


class Constraints(NamedTuple):
    """Each term's columns and the terms it needs, those that must be in, and the most terms."""

    columns: Sequence[range]
    needs: dict[int, frozenset[int]]
    kept: frozenset[int]
    max_terms: int
    intercept: bool

    def in_order(self, terms: Iterable[int]) -> list[int]:
        """Return the terms so that each follows those that it needs."""
        return sorted(terms, key=lambda term: (len(self.needs.get(term, ())), term))


def triangular(rows: Array) -> Array:
    """Return the R of some rows. Those of tall data are usually that already."""
    is_square = rows.shape[0] == rows.shape[1]
    return rows if is_square and np.less_equal(*rows.nonzero()).all() else qr_upper(rows)


@dataclass(frozen=True)
class Candidates:
    data: Condensed
    constraints: Constraints
    log_weights: float = 0.0

    @cached_property
    def norms(self) -> Array:
        """Each column's norm. That of a constant predictor is infinite, which turns it to zeros."""
        norms = column_norms(self.data.as_modelled(self.constraints.intercept))
        norms[:-1][norms[:-1] <= self.data.noise[:-1]] = np.inf
        return np.where(norms > 0, norms, 1.0)

    @cached_property
    def noise(self) -> Array:
        return np.minimum(self.data.noise / self.norms, 2.0)

    def unit_rows(self) -> Array:
        """Return a new copy of the rows, with columns of norm 1 and the response last."""
        return np.divide(self.data.as_modelled(self.constraints.intercept), self.norms, order="C")

    @property
    def may_fit_all(self) -> bool:
        """Whether the columns are few enough that aliasing may leave the rows a spare df."""
        n_rows, width = self.data.rows.shape
        return width <= 2 * n_rows + 64

    def of_full_rank(self) -> Model | None:
        """Return the model of all terms if its columns are plainly independent, at little cost."""
        rows = self.unit_rows()
        size = rows.shape[1] - 1
        if len(rows) <= size or not size:
            return None
        r = triangular(rows)
        if not r.diagonal()[:-1].all():
            return None
        # Each column of this has the noise in a column's residual on those before it.
        carried = self.noise[:-1, None] * invert_upper(r[:-1, :-1])
        if not MOST_GROWTH**2 * np.vecdot(carried.T, carried.T).max() < 0.5:
            return None
        return Model(tuple(range(len(self.constraints.columns))), size, float(r[-1, -1] ** 2))

    @property
    def max_df(self) -> int:
        """The most degrees of freedom that leave one for the error."""
        return self.data.nobs - self.constraints.intercept - 1

    @cached_property
    def least_rss(self) -> float:
        """Below the response's rounding all fits are exact alike, and the smallest should win."""
        return float(min(2 * self.noise[-1], MOST_IF_EXACT) ** 2) if self.noise[-1] < 1 else 1.0

    def _variance(self, full: Model | None) -> float:
        if full is None or full.df > self.max_df:
            return math.nan
        return max(full.loss, self.least_rss) / (self.max_df + 1 - full.df)

    def linear_form(self, criterion: Criterion, df: Array, full: Model | None) -> tuple[Array, ...]:
        """Return scales and shifts such that RSS * scale + shift ranks models as `scores` does."""
        n, ones = self.data.nobs, np.ones(len(df))
        if criterion == "cp":
            return ones, 2.0 * df * self._variance(full)
        if criterion == "rsquared_adj":
            return 1 / np.maximum(self.max_df + 1 - df, 1), 0 * ones
        return np.exp(np.minimum(df, n) * (2 if criterion == "aic" else math.log(n)) / n), 0 * ones

    def statistics(self, df: Array, rss: Array, full: Model | None) -> dict[str, Array]:
        """Return the columns of a path. Mallows' Cp needs the `full` model."""
        n, total = self.data.nobs, self.norms[-1]
        rss, rank = np.maximum(rss, self.least_rss), df + self.constraints.intercept
        loglik = log_likelihood(np.sqrt(rss) * total, np.float64(n), self.log_weights)
        aic, bic = information_criteria(loglik, rank + 1, math.log(n))
        return {
            "rss": rss * total**2,
            "rsquared": np.where(df > 0, 1 - rss, 0.0),
            "rsquared_adj": np.where(df > 0, 1 - rss * (self.max_df + 1) / (n - rank), 0.0),
            "cp": rss / self._variance(full) - n + 2 * rank,
            "aic": aic,
            "bic": bic,
        }

    def scores(self, criterion: Criterion, df: Array, rss: Array, full: Model | None) -> Array:
        """Return the criterion, lower being better, and infinity for a model that is too large."""
        if criterion == "rsquared_adj":
            # Its distance from 1 keeps the digits that tell nearly exact fits apart.
            scores = np.maximum(rss, self.least_rss) / np.maximum(self.max_df + 1 - df, 1)
        else:
            scores = self.statistics(df, rss, full)[criterion]
        return np.where(df <= self.max_df, scores, np.inf)

    def coefficients(self, models: Sequence[Model], tiebreak: Tiebreak) -> Array:
        """Return a row of intercept and slopes for each model."""
        columns, intercept, norms = self.constraints.columns, self.constraints.intercept, self.norms
        used = sorted({j for model in models for term in model.terms for j in columns[term]})
        position = {j: i for i, j in enumerate(used)}
        rows = self.data.as_modelled(intercept)[:, [*used, -1]] / norms[[*used, -1]]
        basis, result = Basis(rows, self.noise[used]), np.zeros((len(models), len(norms)))
        for row, model in zip(result, models, strict=True):
            wanted = [position[j] for term in model.terms for j in columns[term]]
            basis.drop(basis.held().difference(wanted))
            basis.add(wanted)
            members = np.array(used, dtype=int)[basis.members]
            row[members + 1] = basis.coefficients() * norms[-1] / norms[members]
            if basis.aliased:
                null_space = np.zeros((len(norms) - 1, len(basis.aliased)))
                null_space[used] = basis.dependence() / np.nan_to_num(norms[used, None], posinf=1.0)
                row[1:] += null_space @ tiebreak.change(row[1:], null_space)
            if intercept:
                row[0] = self.data.intercept_of(row[1:])
        return result
