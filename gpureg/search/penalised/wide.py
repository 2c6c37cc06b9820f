"""Penalised likelihoods of wide or sparse designs, whose rows are gathered on the host.

Each training set follows its own path, in a thread. For each penalty, Newton's method runs on the
columns that the strong rule keeps, and the others are then checked.

Tibshirani and others (2012), Strong rules for discarding predictors in lasso-type problems.
"""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import Array, to_host
from gpureg.backend.threads import in_order
from gpureg.data.design.design import Design
from gpureg.data.design.frequencies import tallies
from gpureg.data.design.matrix import is_sparse_design, sparse_predictors
from gpureg.data.design.splits import Split, check_folds
from gpureg.data.encoding.encoding import check_width
from gpureg.search.crossvalidation import curve_over
from gpureg.search.penalised.columns import DenseColumns, scaled
from gpureg.search.penalised.newton import TOLERANCE, Expansion, Minimum, minimise
from gpureg.search.penalised.objective import Loss, Penalty, Shrinkage, Weights
from gpureg.search.penalised.paths import Paths, extrapolation

# Between penalties that are further apart than this, others are solved roughly on the way.
_WIDEST_RATIO = 0.6
_ROUGH_TOLERANCE = 1e-4
_MOST_WAYPOINTS = 30
# A fold's model is seen only through its error on other rows, which needs fewer digits.
_FOLD_TOLERANCE = 1e-10
_THREADED_CELLS = 20_000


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


def gather(design: Design, loss: Loss, split: Split | None) -> tuple[HostRows, Array, int]:
    """Return the rows, the codes of their folds, and the number of observations."""
    layout, kernels, is_sparse = design.columns.layout, design.kernels, is_sparse_design(design)

    def work(block: Block) -> list[tuple[Any, ...]]:
        if is_sparse:
            predictors = sparse_predictors(block)
        else:
            whole = to_host(make_tile(block._replace(weights=None), None).expanded())
            predictors = whole[:, int(layout.intercept) : -1]
        zeros = block.place.zeros(block.n_rows)
        offset = zeros if block.offset is None else block.place.float64(block.offset)
        vectors = loss.responses(block), offset, block.row_weights()
        codes = split.codes(block) if split else zeros
        return [(predictors, *map(to_host, (*vectors, codes)), int(tallies(kernels, block)[0]))]

    if not is_sparse and (design.n_rows or 0) > layout.n_columns:
        check_width(layout.n_columns)
    job = Pass(work, row_cells=0 if is_sparse else layout.n_columns, streaming=is_sparse)
    parts, *vectors, counts = zip(*design.reduce(job), strict=True)
    predictors = sparse.vstack(parts, format="csr").tocsc() if is_sparse else np.concatenate(parts)
    y, offset, weights, codes = map(np.concatenate, vectors)
    return HostRows(predictors, y, offset, weights), codes, sum(counts)


class WideSolver:
    def __init__(
        self, design: Design, split: Split | None, loss: Loss, shrinkage: Shrinkage
    ) -> None:
        self.progress, self.loss, self.shrinkage = design.progress, loss, shrinkage
        self.rows, codes, self.nobs = gather(design, loss, split)
        self.folds = list(split.weights_by_fold(codes, self.rows.weights)) if split else []
        if split:
            check_folds(split, len(self.folds))
        self.whole = _Descent(self.rows.weighted(self.rows.weights), loss, shrinkage, TOLERANCE)
        self.spreads = self.whole.spreads

    @property
    def largest_pull(self) -> float:
        return self.whole.largest_pull

    def paths(self, penalties: Array) -> Paths:
        def work(fold: Any, stop: threading.Event) -> tuple[Array, bool]:
            if fold is None:
                coef = np.array(list(self.whole.path(penalties, stop)))
                return coef, self.whole.is_unbounded
            training, test = map(self.rows.weighted, fold[1:])
            descent = _Descent(training, self.loss, self.shrinkage, _FOLD_TOLERANCE)
            errors = [self._deviance(test, coef) for coef in descent.path(penalties, stop)]
            return np.array(errors), descent.is_unbounded

        tasks, found = [None, *self.folds], []
        threaded = bool(self.folds) and self.rows.predictors.size > _THREADED_CELLS
        with (
            self.progress.stage(len(tasks), " fits") as stage,
            in_order(work, tasks, 1, threaded=threaded) as results,
        ):
            for result in results:
                found.append(result)
                stage.advance(1)
        (coef, *errors), (is_unbounded, *others) = zip(*found, strict=True)
        weights = np.array([test.sum() for _, _, test in self.folds])
        curve = curve_over(np.array(errors), weights) if errors else None
        return Paths(coef, curve, is_unbounded, any(others))

    def _deviance(self, rows: HostRows, coef: Array) -> float:
        first = int(self.shrinkage.intercept)
        linear = rows.predictors @ coef[first:] + (rows.offset + first * coef[0])
        deviance = float(self.loss.expand(rows.y, linear).deviance @ rows.weights)
        return np.inf if np.isnan(deviance) else deviance


class _Descent:
    """The path of one training set."""

    def __init__(self, rows: HostRows, loss: Loss, shrinkage: Shrinkage, tolerance: float) -> None:
        self.rows, self.loss, self.tolerance = rows._replace(predictors=None), loss, tolerance
        self.l1_ratio, self.intercept = shrinkage.l1_ratio, shrinkage.intercept
        self.columns, self.centre, self.units, self.spreads, is_present = scaled(
            rows.predictors, rows.weights, self.intercept
        )
        self.weights = shrinkage.weights(self.spreads, is_present, self.units)
        self.rotation: Array | None = None
        self.is_unbounded, self.scores = False, np.zeros(0)
        self.null, self.scale, self.gradient = self._null_fit()
        self.largest_pull = float(self.weights.pulls(self.gradient).max(initial=0.0))
        if isinstance(self.columns, DenseColumns) and not (self.l1_ratio or shrinkage.positive):
            self._rotate(self.columns.matrix)

    def _null_fit(self) -> tuple[Array, float, Array]:
        penalty, point = self.weights.infinite(), np.zeros(len(self.weights.l1))
        point[0] = self.loss.start * self.intercept
        chosen = np.flatnonzero(penalty.l1 == 0)
        found = self._minimum(chosen, penalty, [point], self.tolerance, None)
        point[chosen] = found.point
        gradient = self.columns.transposed_times(np.arange(len(point)), self.scores)
        return point, found.expansion.typical_score, gradient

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
        norms = np.sqrt(upper**2 @ self.rows.weights)
        norms = np.maximum(norms, 1e-8 * norms.max())
        self.rotation = basis / norms / roots[:, None]
        self.columns = DenseColumns(
            np.hstack([matrix[:, self.free], upper.T / norms]), self.intercept
        )
        l2 = np.append(np.zeros(len(self.free)), norms**-2.0)
        self.weights = Weights(np.sqrt(l2), l2, np.zeros(len(l2), bool), np.zeros(len(l2), bool))
        self.null, self.scale, self.gradient = self._null_fit()

    def _expand(self, chosen: Array, v: Array) -> Expansion:
        rows = self.rows
        found = self.loss.expand(rows.y, self.columns.times(chosen, v) + rows.offset)
        self.scores, weights = rows.weights * found.score, rows.weights * found.curvature
        gradient, self.latest = self.columns.transposed_times(chosen, self.scores), v
        step = partial(self.columns.step, chosen, gradient, weights)
        return Expansion(float(rows.weights @ found.deviance) / 2, gradient, weights.sum(), step)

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
        recent, solved, gradient = [self.null], [], self.gradient.copy()
        last = self.largest_pull / self.l1_ratio if self.l1_ratio else np.inf
        is_free = ~self.weights.is_absent & (self.weights.l1 == 0)
        for strength, is_wanted in self._waypoints(penalties):
            if stop.is_set():
                return
            penalty, point = self.weights.at(strength, self.l1_ratio), recent[-1]
            least = self.l1_ratio and self.l1_ratio * max(2 * strength - last, 0.8 * strength)
            is_chosen = is_free | (point != 0) | (self.weights.pulls(gradient) > least)
            starts = [self._guess(recent, solved, strength, penalty), point]
            tolerance = self.tolerance if is_wanted else _ROUGH_TOLERANCE
            point = self._solve(penalty, is_chosen, starts, tolerance, gradient)
            recent, solved, last = [*recent[-3:], point], [*solved[-3:], strength], strength
            if is_wanted:
                yield self._coefficients(point)

    def _guess(
        self, recent: list[Array], solved: list[float], strength: float, penalty: Penalty
    ) -> Array:
        guess, (support,) = recent[-1].copy(), np.nonzero(recent[-1])
        if solved:
            factors = extrapolation(np.array(solved), strength, self.l1_ratio, most=2)
            values = factors @ [point[support] for point in recent[-len(factors) :]]
            has_kink = (penalty.l1[support] > 0) | penalty.positive[support]
            guess[support] = np.where(has_kink & (values * guess[support] < 0), 0.0, values)
        return guess

    def _solve(
        self, penalty: Penalty, is_chosen: Array, starts: list[Array], tolerance: float,
        gradient: Array,
    ) -> Array:  # fmt: skip
        """Return the minimum over all columns, and write its gradient."""
        while True:
            chosen, others = np.flatnonzero(is_chosen), np.flatnonzero(~is_chosen)
            found = self._minimum(chosen, penalty, starts, tolerance, self.scale)
            point = np.zeros(len(is_chosen))
            point[chosen], gradient[chosen] = found.point, found.expansion.gradient
            gradient[others] = self.columns.transposed_times(others, self.scores)
            pulls = np.where(penalty.positive, gradient, np.abs(gradient))
            is_broken = ~is_chosen & (pulls > penalty.l1 + tolerance * self.scale)
            if not is_broken.any():
                return point
            is_chosen, starts = is_chosen | is_broken, [point]

    def _coefficients(self, point: Array) -> Array:
        first = int(self.intercept)
        coef = point.copy() if self.rotation is None else np.zeros(len(self.units) + first)
        if self.rotation is not None:
            coef[self.free] = point[: len(self.free)]
            coef[self.shrunk] = self.rotation @ point[len(self.free) :]
        coef[first:] /= self.units
        coef[:first] -= coef[first:] @ self.centre
        return coef
