"""The elastic net for several classes, each with coefficients of its own.

It minimises the mean of -log p(y) + penalty (l1_ratio sum|b| + (1 - l1_ratio) sum(b^2) / 2) by
damped Newton steps, each of which keeps the signs of the coefficients or takes them to 0. The
rows are read only through the kernels, so a wide sparse design is solved by conjugate gradients.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import linalg

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import assemble
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.matrix import is_sparse_design
from gpureg.errors import warn

# Up to this many coefficients, the Hessian costs less than its products in conjugate gradients.
_FORMED_UP_TO = 1000
# The optimality conditions are met to this, for columns of unit spread: with it, and without.
_TOLERANCES = 1e-12, 1e-9
_MOST_STEPS = 1000
_LEAST_DAMPING = 1e-11
_MOST_ROUNDS = 8


class _Point(NamedTuple):
    """Coefficients for the centred columns, with a column for each class, and the loss there."""

    coef: Array
    loss: float
    gradient: Array
    # For each class, the mean of p (1 - p).
    variances: Array


class _Hessian(NamedTuple):
    """Its product with coefficients, its diagonal or a guess at that, and itself if formed."""

    times: Callable[[Array], Array]
    diagonal: Array
    matrix: Array | None = None


def column_moments(design: Design) -> tuple[float, Array, Array]:
    """Return the total weight, each column's centre, and its mean square about that.

    The centre is the mean if there is an intercept, and otherwise 0, as it is for the ones.
    """
    place, kernels = design.place, design.kernels
    zeros = place.zeros(design.columns.layout.n_columns + 1)

    def totals(block: Block) -> tuple[Array, Array]:
        weights = block.row_weights()
        return place.xp.sum(weights), kernels.column_sums(block, zeros, weights)

    weight, sums = map(to_host, design.reduce(Pass(totals, streaming=True)))
    means = design.columns.intercept * sums / weight
    means[0] = 0.0
    centre = place.put(means)
    job = Pass(lambda block: kernels.squares(block, centre), streaming=is_sparse_design(design))
    squares = to_host(design.reduce(job)) / weight
    # A constant column keeps only the rounding of its mean.
    squares[squares <= (1e-14 * means) ** 2] = 0.0
    return float(weight), means[:-1], squares[:-1]


class _Loss:
    """The passes over a settled design whose response holds the classes' numbers."""

    def __init__(self, design: Design, n_classes: int) -> None:
        self.design, self.n_classes = design, n_classes
        self.weight, self.means, squares = column_moments(design)
        self.centre, self.squares = design.place.put(np.append(self.means, 0.0)), squares[:, None]

    def _reduce(self, work: Callable[[Block, Array], Array], matrix: Array, cells: int) -> Array:
        """Sum `work` of each block and its product with `matrix`."""
        kernels, count = self.design.kernels, matrix.shape[1]
        matrix = self.design.place.put(np.vstack([matrix, np.zeros(count)]))
        job = Pass(
            lambda block: work(block, kernels.times(block, self.centre, matrix)),
            row_cells=3 * count, result_cells=cells, streaming=True,
        )  # fmt: skip
        return self.design.reduce(job)

    def _logs(self, linear: Array) -> Array:
        xp = self.design.place.xp
        linear = linear - xp.max(linear, axis=1, keepdims=True)
        return linear - xp.log(xp.sum(xp.exp(linear), axis=1, keepdims=True))

    def at(self, coef: Array) -> _Point:
        place, xp, kernels = self.design.place, self.design.place.xp, self.design.kernels
        classes = place.asarray(np.arange(self.n_classes))

        def work(block: Block, linear: Array) -> tuple[Array, ...]:
            logs, weights = self._logs(linear), block.row_weights()[:, None] / self.weight
            chances = xp.exp(logs)
            observed = weights * place.float64(place.float64(block.response)[:, None] == classes)
            gradient = kernels.transposed_times(block, self.centre, weights * chances - observed)
            return -xp.sum(observed * logs), gradient, weights[:, 0] @ (chances * (1 - chances))

        loss, gradient, variances = map(to_host, self._reduce(work, coef, coef.size))
        return _Point(coef, float(loss), gradient[:-1] * (self.squares > 0), variances)

    def hessian(self, point: _Point) -> _Hessian:
        xp, kernels, count = self.design.place.xp, self.design.kernels, self.n_classes
        size, layout = len(point.coef), self.design.columns.layout

        def product(block: Block, linear: Array) -> Array:
            chances, moves = xp.exp(self._logs(linear[:, :count])), linear[:, count:]
            moves = chances * (moves - xp.sum(chances * moves, axis=1, keepdims=True))
            return kernels.transposed_times(
                block, self.centre, moves * block.row_weights()[:, None]
            )

        def times(step: Array) -> Array:
            both = np.hstack([point.coef, step])
            return to_host(self._reduce(product, both, step.size))[:-1] / self.weight

        if point.coef.size > _FORMED_UP_TO:
            return _Hessian(times, self.squares * point.variances)
        pairs = list(combinations(range(count), 2))

        def grams(block: Block, linear: Array) -> Array:
            chances, weights = xp.exp(self._logs(linear)), block.row_weights()
            each = (
                block._replace(weights=weights * chances[:, a] * chances[:, b]) for a, b in pairs
            )
            return xp.stack([assemble(kernels.gram(own, self.centre), layout) for own in each])

        found = to_host(self._reduce(grams, point.coef, len(pairs) * size**2)) / self.weight
        blocks = np.zeros((size, count, size, count))
        for (a, b), gram in zip(pairs, found[:, :-1, :-1], strict=True):
            blocks[:, a, :, b] = blocks[:, b, :, a] = -gram
            blocks[:, a, :, a] += gram
            blocks[:, b, :, b] += gram
        matrix = blocks.reshape(size * count, -1)
        return _Hessian(
            lambda step: (matrix @ step.ravel()).reshape(step.shape),
            matrix.diagonal().reshape(size, count),
            matrix,
        )


def softmax_path(
    design: Design, n_classes: int, penalties: Array, l1_ratio: float
) -> tuple[Array, Array]:
    """Return, for falling penalties, the models and the number of steps that each took.

    A model has a row for each class: its intercept, or 0 if there is none, and its slopes.
    """
    with design.active():
        loss, first = _Loss(design, n_classes), int(design.columns.intercept)
        point = loss.at(np.zeros((len(loss.squares), n_classes)))
        penalised = 1.0 * (np.arange(len(loss.squares)) >= first)[:, None]
        models, steps = [], []
        for penalty in penalties:
            l1, l2 = penalty * l1_ratio * penalised, penalty * (1 - l1_ratio) * penalised
            point, count = _minimum(loss, point, l1, l2)
            # Adding the same to every class changes no probability, so their sum is set to 0.
            coef = point.coef - (l1 == 0) * point.coef.mean(axis=1, keepdims=True)
            intercepts = first * coef[0] - loss.means @ coef
            models.append(np.column_stack([intercepts - intercepts.mean(), coef[first:].T]))
            steps.append(count)
    return np.array(models), np.array(steps)


def _minimum(loss: _Loss, point: _Point, l1: Array, l2: Array) -> tuple[_Point, int]:
    def objective(point: _Point) -> float:
        return point.loss + np.sum(l1 * np.abs(point.coef) + l2 * point.coef**2 / 2)

    spreads = np.sqrt(np.where(loss.squares > 0, loss.squares, 1.0))
    tolerance, damping, hessian = _TOLERANCES[point.coef.size > _FORMED_UP_TO], 1e-3, None
    for count in range(1, _MOST_STEPS + 1):
        coef, smooth = point.coef, point.gradient + l2 * point.coef
        signs = np.where(coef != 0, np.sign(coef), -np.sign(smooth) * (np.abs(smooth) > l1))
        slope = np.where(signs != 0, smooth + l1 * signs, 0.0)
        violations = np.abs(slope) / spreads
        if (worst := violations.max()) <= tolerance:
            return point, count
        free = _free(coef, violations, l1) & (loss.squares > 0)
        hessian = hessian or loss.hessian(point)
        added = l2 + damping * (hessian.diagonal + 1e-6 * spreads**2)
        step = _step(hessian, added, coef, slope, signs * (l1 > 0), free, min(0.1, worst**0.5))
        promised = -np.sum(step * (slope + (hessian.times(step) + l2 * step) / 2))
        trial = loss.at(coef + step) if promised > 0 else point
        gained = objective(point) - objective(trial) + 1e-14 * (1 + objective(point))
        if promised > 0 and gained >= promised / 10:
            point, hessian = trial, None
            damping = max(damping / (10 if gained >= promised / 2 else 1), _LEAST_DAMPING)
        else:
            damping = min(10 * max(damping, 1e-8), 1e30)
    warn(f"The fit stopped after {_MOST_STEPS:,} steps with a gradient of {worst:.0e}. Lower C.")
    return point, _MOST_STEPS


def _free(coef: Array, violations: Array, l1: Array) -> Array:
    """Return which coefficients may move. Of those that the lasso holds at 0, the worst enter."""
    held = (coef == 0) & (l1 > 0)
    count = min(max(int(np.count_nonzero(coef)) // 2, 20), coef.size)
    bar = np.partition(np.where(held, violations, 0.0), -count, axis=None)[-count]
    return ~held | ((violations >= bar) & (violations > 0))


def _step(
    hessian: _Hessian, added: Array, coef: Array, slope: Array, signs: Array, free: Array,
    accuracy: float,
) -> Array:  # fmt: skip
    """Return Newton's step, solved again for the rest whenever some would change their `signs`."""
    step = np.zeros(coef.shape)
    for _ in range(_MOST_ROUNDS):
        right = slope + hessian.times(step) + added * step if step.any() else slope
        step[free] -= _solved(hessian, added, free, right[free], accuracy)
        crossed = free & ((coef + step) * signs < 0)
        if not crossed.any():
            break
        # Those that reach 0 first are stopped there, and the others go on from that point.
        shares = np.where(crossed, -coef / np.where(crossed, step, 1.0), np.inf)
        crossed = shares <= np.quantile(shares[crossed], 0.5, method="lower")
        step[crossed], free = -coef[crossed], free & ~crossed
    return np.where((coef + step) * signs < 0, -coef, step)


def _solved(hessian: _Hessian, added: Array, free: Array, right: Array, accuracy: float) -> Array:
    if not len(right):
        return right
    diagonal = (hessian.diagonal + added)[free]
    if hessian.matrix is not None:
        matrix = hessian.matrix[np.ix_(free.ravel(), free.ravel())]
        np.fill_diagonal(matrix, diagonal)
        return cho_solve(cho_factor(matrix, check_finite=False), right, check_finite=False)
    scale = diagonal**-0.5

    def times(values: Array) -> Array:
        step = np.zeros(free.shape)
        step[free] = values * scale
        return (hessian.times(step) + added * step)[free] * scale

    operator = linalg.LinearOperator((len(right),) * 2, times, dtype=float)
    return linalg.cg(operator, right * scale, rtol=accuracy, maxiter=500)[0] * scale
