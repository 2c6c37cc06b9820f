"""The penalised problem in the form that every solver takes, and the way back from it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import lapack
from gpureg.backend.place import Array
from gpureg.errors import DataError
from gpureg.linalg.factor import column_norms
from gpureg.linalg.rank import allowed_squares
from gpureg.search.condensed import Condensed


class Spectrum(NamedTuple):
    """A's non-zero singular values, b along its left vectors, and its right ones as rows."""

    values: Array
    effects: Array
    right: Array


@dataclass(frozen=True)
class Standardised:
    """Minimise |b - A v|^2 / 2 + penalty (l1_ratio sum(l1_weights |v|) + (1 - l1_ratio) |v|^2 / 2).

    A has the penalised columns only. The intercept and the columns without a penalty have been
    projected out of A and b, and `unpenalised_coef` gives their coefficients on each.

    If v must be `positive`, only the intercept can be projected out. A column without a penalty
    then stays in A, with an l1 weight of 0 and no part in |v|^2.
    """

    a: Array
    b: Array
    l1_weights: Array
    data: Condensed
    intercept: bool
    penalised: Array
    units: Array
    unpenalised: Array
    unpenalised_coef: Array
    positive: bool = False

    def models(self, solutions: Array) -> Array:
        """Return a row of intercept and slopes, in the data's units, for each row of solutions."""
        models = np.zeros((len(solutions), len(self.data.means)))
        slopes = models[:, 1:]
        (used,) = solutions.any(axis=0).nonzero()
        # Picking out nearly all columns would only copy them.
        used = slice(None) if 2 * len(used) > len(self.units) else used
        slopes[:, self.penalised[used]] = solutions[:, used] / self.units[used]
        if len(self.unpenalised):
            on_a, on_b = self.unpenalised_coef[:, :-1], self.unpenalised_coef[:, -1]
            slopes[:, self.unpenalised] = on_b - solutions @ on_a.T
        if self.intercept:
            models[:, 0] = self.data.intercept_of(slopes)
        return models

    @cached_property
    def spectrum(self) -> Spectrum:
        a, wide = self.a, self.a.shape[0] < self.a.shape[1]
        if not a.size:
            return Spectrum(np.zeros(0), np.zeros(0), np.zeros((0, a.shape[1])))
        # An eigendecomposition is several times faster, where it loses nothing that matters.
        squares, vectors = np.linalg.eigh(a @ a.T if wide else a.T @ a)
        squares, vectors = squares[::-1], vectors[:, ::-1]
        kept = squares > 1e-5 * squares[0]
        # Centring and each unpenalised column leave wide rows one dimension short.
        n_zero, rest = self.intercept + len(self.unpenalised) if wide else 0, squares[~kept]
        if len(rest) <= n_zero and not (rest > 1e-14 * squares[0]).any():
            values, vectors = np.sqrt(squares[kept]), vectors[:, kept]
            right = (vectors / values).T @ a if wide else vectors.T
            return Spectrum(values, right @ (self.b @ a) / values, right)
        left, values, right = _svd(a)
        noise = self.data.noise[self.penalised] / (math.sqrt(self.data.weight) * self.units)
        kept = values > np.sqrt(allowed_squares(np.abs(right) @ noise, right**2 @ noise**2))
        return Spectrum(values[kept], self.b @ left[:, kept], right[kept])


def _svd(a: Array) -> tuple[Array, Array, Array]:
    """Return the thin SVD, by Jacobi's method if a large column would drown the small ones."""
    norms = column_norms(a)
    if norms.max() <= 1e3 * norms[norms > 0].min(initial=np.inf):
        return np.linalg.svd(a, full_matrices=False)
    # LAPACK wants a tall matrix, and is accurate for graded rows if they descend.
    order, wide = np.argsort(-norms), a.shape[0] < a.shape[1]
    tall = a[:, order].T if wide else a[:, order]
    values, left, right, work, _, info = lapack().dgejsv(tall, joba=0, jobr=0)
    if info:
        raise DataError("The columns' scales are too far apart. Pass standardize=True.")
    left, right = (right, left) if wide else (left, right)
    return left, values * (work[0] / work[1]), right[np.argsort(order)].T


def standardise(
    data: Condensed, intercept: bool, standardize: bool, penalty_factors: Array,
    positive: bool = False,
) -> Standardised:  # fmt: skip
    """A penalty factor of 0 leaves its column unpenalised, and infinity removes it."""
    root_weight, spread = math.sqrt(data.weight), data.spreads[:-1]
    rows = data.as_modelled(intercept)
    varies, present = data.varies, data.is_present(intercept) & np.isfinite(penalty_factors)
    units = roots = np.sqrt(penalty_factors)
    if standardize:
        units = units * np.where(varies, spread / root_weight, 0.0)
    l1_weights = np.where(units > 0, roots, 0.0)
    if positive:
        units = np.where(units > 0, units, column_norms(rows[:, :-1]) / root_weight)
    (penalised,) = (present & (units > 0)).nonzero()
    (unpenalised,) = (present & (units == 0)).nonzero()
    both = rows[:, np.append(penalised, -1)] if len(penalised) < len(spread) else rows
    both = both / (root_weight * np.append(units[penalised], 1.0))
    if intercept and data.spreads[-1] <= data.noise[-1]:
        both[:, -1] = 0
    unpenalised_coef = np.zeros((0, both.shape[1]))
    if len(unpenalised):
        norms = column_norms(rows[:, unpenalised])
        unpenalised_coef = np.linalg.lstsq(rows[:, unpenalised] / norms, both, rcond=1e-12)[0]
        before = column_norms(both)
        both -= rows[:, unpenalised] / norms @ unpenalised_coef
        both[:, column_norms(both) <= 1e-12 * before] = 0
        unpenalised_coef *= root_weight / norms[:, None]
    return Standardised(
        a=both[:, :-1], b=both[:, -1], l1_weights=l1_weights[penalised], data=data,
        intercept=intercept, penalised=penalised, units=units[penalised], unpenalised=unpenalised,
        unpenalised_coef=unpenalised_coef, positive=positive,
    )  # fmt: skip
