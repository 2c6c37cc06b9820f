"""Searches in which each model is fitted anew, as those of a likelihood must be.

The condensed rows serve only for what does not depend on the response: the rank of a set of terms,
and a start for its fit from that of a neighbour.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.inference.goodness import information_criteria
from gpureg.search.subsets import best
from gpureg.search.subsets.basis import Basis
from gpureg.search.subsets.candidates import Candidates, Constraints, Criterion, Model
from gpureg.search.subsets.rounds import CarryOn
from gpureg.search.subsets.stepwise import Stepper
from gpureg.search.undetermined import Tiebreak

MOST_TERMS = 64
# A fit finds its loss to well within this, plus this share. Closer models tie.
_MARGIN, _SHARE = 1e-9, 1e-12


class Maximum(NamedTuple):
    """The fit of some terms. `loglik` is NaN for a quasi-likelihood.

    `constant` is the linear predictor at the columns' means, or 0 without an intercept. `slopes`
    and `strengths`, the squares of their z statistics, have an entry for each column of the terms.
    """

    deviance: float
    loglik: float
    constant: float
    slopes: Array
    strengths: Array


# It takes the terms, and a constant and slopes to start from, if there are any.
Maximise = Callable[[tuple[int, ...], tuple[float, Array] | None], Maximum]


@dataclass(frozen=True)
class Refitted:
    """The space of a generalised model's terms. The loss is minus twice the log-likelihood.

    For a quasi-likelihood it is n log(deviance), as it would be for normal errors.
    """

    candidates: Candidates
    maximise: Maximise
    n_nuisance: int
    _known: dict[tuple[int, ...], tuple[Model, Maximum]] = field(default_factory=dict)

    @property
    def constraints(self) -> Constraints:
        return self.candidates.constraints

    @property
    def nobs(self) -> int:
        return self.candidates.data.nobs

    @cached_property
    def _rows(self) -> Array:
        return self.candidates.unit_rows()

    @cached_property
    def _is_of_full_rank(self) -> bool:
        return self.candidates.of_full_rank() is not None

    def columns(self, terms: Iterable[int]) -> list[int]:
        return [j for term in terms for j in self.constraints.columns[term]]

    def _basis(self, terms: Iterable[int]) -> Basis:
        columns = self.columns(terms)
        basis = Basis(self._rows[:, [*columns, -1]], self.candidates.noise[columns])
        basis.add(range(len(columns)))
        return basis

    def df(self, terms: Iterable[int]) -> int:
        return len(self.columns(terms) if self._is_of_full_rank else self._basis(terms).members)

    def model(self, terms: Iterable[int], near: Model | None = None) -> Model:
        """Fit some terms, from the linear predictor of a model that has been fitted."""
        key = tuple(sorted(terms))
        if key not in self._known:
            start = self._start(key, near) if near and self.columns(near.terms) else None
            found = self.maximise(key, start)
            loss = -2 * found.loglik
            if math.isnan(loss):
                loss = self.nobs * math.log(max(found.deviance, np.finfo(float).tiny))
            self._known[key] = Model(key, self.df(key), loss), found
        return self._known[key][0]

    def maximum(self, model: Model) -> Maximum:
        return self._known[self.model(model.terms).terms][1]

    def _start(self, terms: tuple[int, ...], near: Model) -> tuple[float, Array]:
        known, norms = self.maximum(near), self.candidates.norms
        old, new = self.columns(near.terms), self.columns(terms)
        linear = self._rows[:, old] @ (known.slopes * np.nan_to_num(norms[old], posinf=0.0))
        slopes = np.linalg.lstsq(self._rows[:, new], linear, rcond=1e-7)[0]
        return known.constant, slopes / norms[new]

    @cached_property
    def full(self) -> Model | None:
        if not self.candidates.may_fit_all:
            return None
        terms = range(len(self.constraints.columns))
        return self.model(terms) if self.df(terms) <= self.candidates.max_df else None

    def stepper(self, terms: Iterable[int]) -> Stepper:
        return _Stepper(self, terms)

    def scores(self, criterion: Criterion, df: Array, loss: Array) -> Array:
        scores = loss + df * (2.0 if criterion == "aic" else math.log(self.nobs))
        return np.where(df <= self.candidates.max_df, scores, np.inf)

    def statistics(self, models: Sequence[Model]) -> dict[str, Array]:
        deviance, loglik = np.array([self.maximum(model)[:2] for model in models]).T
        counts = np.array([model.df for model in models]) + self.constraints.intercept
        aic, bic = information_criteria(loglik, counts + self.n_nuisance, math.log(self.nobs))
        return {"deviance": deviance, "loglik": loglik, "aic": aic, "bic": bic}

    def best_subsets(self, criterion: Criterion | None, carry_on: CarryOn) -> list[Model] | None:
        return _Tree(self, criterion).search(carry_on)

    def coefficients(self, models: Sequence[Model], tiebreak: Tiebreak) -> Array:
        """Return a row for each model: its constant, and its slopes for all columns."""
        norms = np.nan_to_num(self.candidates.norms[:-1], posinf=1.0)
        result = np.zeros((len(models), len(norms) + 1))
        for row, model in zip(result, models, strict=True):
            found, columns = self.maximum(model), self.columns(model.terms)
            row[0], row[1:][columns] = found.constant, found.slopes
            if model.df < len(columns):
                null_space = np.zeros((len(norms), len(columns) - model.df))
                null_space[columns] = self._basis(model.terms).dependence() / norms[columns, None]
                row[1:] += null_space @ tiebreak.change(row[1:], null_space)
        return result


class _Stepper(Stepper):
    def __init__(self, space: Refitted, terms: Iterable[int]) -> None:
        super().__init__(space.constraints, terms)
        self.space = space

    @property
    def model(self) -> Model:
        return self.space.model(self.terms)

    def _after(self, terms: Iterable[int]) -> Iterator[tuple[int, float]]:
        model = self.model
        for term in terms:
            other = self.space.model({*model.terms} ^ {int(term)}, model)
            yield other.df, other.loss

    def after_adding(self, terms: Array) -> tuple[Array, Array]:
        df, losses = np.array([*self._after(terms)]).reshape(-1, 2).T
        return df.astype(int), losses

    def after_dropping(self, terms: list[int]) -> Iterator[tuple[int, float]]:
        return self._after(terms)


class _Tree:
    """The branch and bound of `branch.py`, with the only bound that holds for any likelihood: no
    model of a node fits better than its largest.
    """

    def __init__(self, space: Refitted, criterion: Criterion | None) -> None:
        self.space, self.criterion = space, criterion
        self.is_pruned = best.skips_beaten_sizes(space.constraints)
        self.records: dict[int, Model] = {}
        self.sizes = np.arange(sum(map(len, space.constraints.columns)) + 1)
        self.ceilings = np.where(self.sizes <= space.candidates.max_df, np.inf, -np.inf)

    def search(self, carry_on: CarryOn) -> list[Model] | None:
        space, constraints = self.space, self.space.constraints
        base = space.model(constraints.kept)
        self._record(base)
        # Each node has its fixed model, its free terms, and a model that contains them all.
        stack: list[tuple[Model, set[int], Model | None]] = [
            (base, set(range(len(constraints.columns))) - constraints.kept, None)
        ]
        while stack:
            if not carry_on(1, 0):
                return None
            fixed, free, above = stack.pop()
            if above and not self._is_open(fixed, free, above):
                continue
            largest = space.model({*fixed.terms, *free}, above)
            self._record(largest)
            if not self._is_open(fixed, free, largest):
                continue
            term = self._strongest(largest, free)
            rest = {other for other in free if term not in constraints.needs.get(other, ())}
            stack.append((fixed, rest - {term}, largest))
            larger = space.model({*fixed.terms, term}, fixed)
            self._record(larger)
            stack.append((larger, free - {term}, largest))
        models = [self.records[df] for df in sorted(self.records)]
        return best.unbeaten(models) if self.criterion is None and self.is_pruned else models

    def _is_open(self, fixed: Model, free: set[int], above: Model) -> bool:
        """Say whether adding some of the free terms may give a record."""
        constraints = self.space.constraints
        widths = sorted((len(constraints.columns[term]) for term in free), reverse=True)
        most = fixed.df + sum(widths[: constraints.max_terms - len(fixed.terms)])
        return bool((above.loss < self.ceilings[fixed.df + 1 : min(most, above.df) + 1]).any())

    def _strongest(self, model: Model, free: set[int]) -> int:
        """Return the free term that the model can least spare or, before it, one that it needs."""
        constraints, strengths = self.space.constraints, self.space.maximum(model).strengths
        owners = [term for term in model.terms for _ in constraints.columns[term]]
        totals = np.bincount(owners, strengths, len(constraints.columns))
        term = max(sorted(free), key=totals.__getitem__)
        return constraints.in_order({term, *constraints.needs.get(term, ())} & free)[0]

    def _record(self, model: Model) -> None:
        space, df, ceilings = self.space, model.df, self.ceilings
        if len(model.terms) > space.constraints.max_terms or not model.loss < ceilings[df]:
            return
        self.records[df] = model
        ceiling = model.loss - _MARGIN - _SHARE * abs(model.loss)
        if self.criterion is None:
            later = slice(df, None if self.is_pruned else df + 1)
            ceilings[later] = np.minimum(ceilings[later], ceiling)
        elif df or space.constraints.intercept:
            penalties = space.scores(self.criterion, self.sizes, 0.0)
            np.minimum(ceilings, ceiling + penalties[df] - penalties, out=ceilings)
