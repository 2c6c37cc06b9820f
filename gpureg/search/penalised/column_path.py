"""The path of one training set whose rows are on the host.

For each penalty, Newton's method runs on the columns that the strong rule keeps, and the others are
then checked. Tibshirani and others (2012), Strong rules for discarding predictors in lasso-type
problems.
"""

import copy
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import UNIT_ROUNDOFF, Array
from gpureg.search.penalised.columns import MOST_HESSIAN, DenseColumns, SparseColumns, scaled
from gpureg.search.penalised.descent import doubtful
from gpureg.search.penalised.least_norm import ridge_step
from gpureg.search.penalised.newton import Expansion, Minimum, minimise
from gpureg.search.penalised.objective import Loss, Penalty, Shrinkage, Weights
from gpureg.search.penalised.paths import extrapolation

# Between penalties that are further apart than this, others are solved roughly on the way.
_WIDEST_RATIO = 0.6
_ROUGH_TOLERANCE = 1e-4
_MOST_WAYPOINTS = 30
# After a long step, the strong rule would keep too many columns.
_LEAST_SHARE = 0.8


class HostRows(NamedTuple):
    """The predictors are dense or CSC, without the ones."""

    predictors: Any
    y: Array
    offset: Array
    weights: Array

    def weighted(self, weights: Array) -> "HostRows":
        """Return the rows that these weights leave, under weights that sum to 1."""
        used = weights > 0
        predictors = self.predictors if used.all() else self.predictors[used]
        return HostRows(predictors, self.y[used], self.offset[used], weights[used] / weights.sum())


class ColumnPath:
    """`scores` are the rows' at the latest point, and `gradient` is within `slack` of that of the
    scores that were last `checked`.
    """

    def __init__(self, rows: HostRows, loss: Loss, shrinkage: Shrinkage, tolerance: float) -> None:
        self.rows, self.loss, self.tolerance = rows._replace(predictors=None), loss, tolerance
        self.l1_ratio, self.intercept = shrinkage.l1_ratio, shrinkage.intercept
        self.columns, self.centre, self.units, self.spreads, is_present = scaled(
            rows.predictors, rows.weights, self.intercept
        )
        self.weights = shrinkage.weights(self.spreads, is_present, self.units)
        self.positive, self.is_smooth = shrinkage.positive, False
        self.rotation: Array | None = None
        self.is_unbounded, self.scores = False, np.zeros(0)
        self._fit_null()
        self.largest_pull = float(self.weights.pulls(self.gradient).max(initial=0.0))
        if isinstance(self.columns, DenseColumns) and not (self.l1_ratio or shrinkage.positive):
            self._rotate(self.columns.matrix)

    def copy(self) -> "ColumnPath":
        """Return one that can follow a path while this one stays at its start."""
        other = copy.copy(self)
        other.columns = self.columns.copy()
        other.gradient, other.slack = self.gradient.copy(), self.slack.copy()
        return other

    def _fit_null(self) -> None:
        penalty, point = self.weights.infinite(), np.zeros(len(self.weights.l1))
        point[0] = self.loss.start * self.intercept
        chosen = np.flatnonzero(penalty.l1 == 0)
        found = self._minimum(chosen, penalty, [point], self.tolerance, None)
        point[chosen] = found.point
        self.null, self.scale = point, found.expansion.typical_score
        self.gradient = self.columns.transposed_times(np.arange(len(point)), self.scores)
        self.checked, self.slack = self.scores, np.zeros(len(point))
        self.sums = self.columns.absolute_sums()

    def _rotate(self, matrix: Array) -> None:
        """Ridge does not change under rotations, so as many columns as there are rows will do."""
        l2, is_absent = self.weights.l2, self.weights.is_absent
        self.free, self.shrunk = np.flatnonzero(~is_absent & (l2 == 0)), np.flatnonzero(l2 > 0)
        if len(self.shrunk) <= len(matrix):
            return
        # Householder's QR keeps the digits of small rows if they come last.
        self.shrunk = self.shrunk[np.argsort(l2[self.shrunk], kind="stable")]
        roots = np.sqrt(l2[self.shrunk])
        basis, upper = np.linalg.qr((matrix[:, self.shrunk] / roots).T)
        right, values, left = np.linalg.svd(upper)
        # Centring and repeated rows leave directions that hold only rounding.
        kept = values > 4 * len(values) * UNIT_ROUNDOFF * values[0]
        norms = values[kept] * np.sqrt(left[kept] ** 2 @ self.rows.weights)
        self.rotation = basis @ (right[:, kept] / norms) / roots[:, None]
        rotated = left[kept].T * (values[kept] / norms)
        self.columns = DenseColumns(np.hstack([matrix[:, self.free], rotated]), self.intercept)
        l2 = np.append(np.zeros(len(self.free)), norms**-2.0)
        self.weights = Weights(np.sqrt(l2), l2, np.zeros(len(l2), bool), np.zeros(len(l2), bool))
        self._fit_null()

    def _expand(self, chosen: Array, v: Array) -> Expansion:
        rows = self.rows
        found = self.loss.expand(rows.y, self.columns.times(chosen, v) + rows.offset)
        self.scores, weights = rows.weights * found.score, rows.weights * found.curvature
        gradient, self.latest = self.columns.transposed_times(chosen, self.scores), v
        step = partial(self._step, chosen, gradient, weights)
        return Expansion(float(rows.weights @ found.deviance) / 2, gradient, weights.sum(), step)

    def _step(
        self, chosen: Array, gradient: Array, weights: Array, penalty: Penalty, v: Array,
        tolerance: float,
    ) -> None:  # fmt: skip
        if not (self.is_smooth and isinstance(self.columns, SparseColumns)):
            self.columns.step(chosen, gradient, weights, penalty, v, tolerance)
            return
        if self.loss.mean == "identity":
            # The model is exact, and conjugate gradients lose time when they start again.
            tolerance = min(tolerance, max(self.tolerance * self.scale / 100, 1e-13 * tolerance))
        metric = self.weights.l2[chosen]
        # Columns on very different scales can make this too slow. Descent then finishes.
        self.is_smooth = ridge_step(
            self.columns, chosen, metric, gradient, weights, penalty.l2, v, tolerance
        )

    def _minimum(
        self, chosen: Array, penalty: Penalty, starts: list[Array], tolerance: float,
        scale: float | None,
    ) -> Minimum:  # fmt: skip
        """Minimise over some columns, and leave the `scores` of the rows at that point."""
        expand, starts = partial(self._expand, chosen), [start[chosen] for start in starts]
        found = minimise(expand, penalty.among(chosen), starts, tolerance, scale)
        if found.point is not self.latest:
            expand(found.point)
        self.is_unbounded |= found.is_unbounded
        return found

    def _waypoints(self, penalties: Array) -> Iterator[tuple[float, bool]]:
        """Yield the penalties to solve for, and whether each was asked for."""
        last = self.largest_pull / self.l1_ratio if self.l1_ratio else 0.0
        for penalty in penalties:
            for _ in range(_MOST_WAYPOINTS):
                if not 0 < penalty < _WIDEST_RATIO * last:
                    break
                last *= _WIDEST_RATIO
                yield last, False
            last = min(last, penalty)
            yield penalty, True

    def path(self, penalties: Array, stop: threading.Event) -> Iterator[Array]:
        """Yield the coefficients for each penalty, in the data's units."""
        recent = [self.null]
        solved: list[float] = []
        last = self.largest_pull / self.l1_ratio if self.l1_ratio else np.inf
        is_free = ~self.weights.is_absent & (self.weights.l1 == 0)
        for strength, is_wanted in self._waypoints(penalties):
            if stop.is_set():
                return
            penalty, point = self.weights.at(strength, self.l1_ratio), recent[-1]
            share = max(2 - last / strength, _LEAST_SHARE) if strength else 1.0
            is_chosen = is_free | (point != 0) | (self._pulls(self.gradient) > share * penalty.l1)
            starts = [self._guess(recent, solved, strength, penalty), point]
            if not (self.positive or strength * self.l1_ratio) and is_free.sum() <= MOST_HESSIAN:
                self.is_smooth, is_chosen = True, ~self.weights.is_absent
                starts = [self.null] if self.l1_ratio else starts
            tolerance = self.tolerance if is_wanted else _ROUGH_TOLERANCE
            point = self._solve(penalty, is_chosen, starts, tolerance)
            recent, solved, last = [*recent[-3:], point], [*solved[-3:], strength], strength
            if is_wanted:
                yield self._coefficients(point)

    def _guess(
        self, recent: list[Array], solved: list[float], strength: float, penalty: Penalty
    ) -> Array:
        guess, (support,) = recent[-1].copy(), np.nonzero(recent[-1] != 0)
        if solved:
            factors = extrapolation(np.array(solved), strength, self.l1_ratio, most=2)
            values = factors @ [point[support] for point in recent[-len(factors) :]]
            has_kink = (penalty.l1[support] > 0) | penalty.positive[support]
            guess[support] = np.where(has_kink & (values * guess[support] < 0), 0.0, values)
        return guess

    def _solve(
        self, penalty: Penalty, is_chosen: Array, starts: list[Array], tolerance: float
    ) -> Array:
        """Return the minimum over all columns."""
        gradient = self.gradient
        while True:
            chosen = np.flatnonzero(is_chosen)
            found = self._minimum(chosen, penalty, starts, tolerance, self.scale)
            point = np.zeros(len(is_chosen))
            point[chosen], gradient[chosen] = found.point, found.expansion.gradient
            change, self.checked = np.abs(self.scores - self.checked).max(), self.scores
            others = doubtful(gradient, self.slack, self.sums, change, penalty.l1, is_chosen)
            gradient[others] = own = self.columns.transposed_times(others, self.scores)
            broken = others[self._pulls(own) > penalty.l1[others] + tolerance * self.scale]
            if not len(broken):
                return point
            is_chosen[broken], starts = True, [point]

    def _pulls(self, gradient: Array) -> Array:
        return gradient if self.positive else np.abs(gradient)

    def _coefficients(self, point: Array) -> Array:
        first = int(self.intercept)
        coef = point.copy() if self.rotation is None else np.zeros(len(self.units) + first)
        if self.rotation is not None:
            coef[self.free] = point[: len(self.free)]
            coef[self.shrunk] = self.rotation @ point[len(self.free) :]
        coef[first:] /= self.units
        coef[:first] -= coef[first:] @ self.centre
        return coef
