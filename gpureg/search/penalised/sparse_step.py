"""A Newton step on sparse columns, without their Hessian.

Coordinate descent finds the support, and conjugate gradients converge on it. Both read the columns
many times, so they work on a copy that lies together in memory, with the weights multiplied in.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.search.penalised import descent
from gpureg.search.penalised.descent import Columns
from gpureg.search.penalised.objective import Penalty

# The sweeps of descent by itself, and those between rounds of conjugate gradients.
_SWEEPS, _SWEEPS_BETWEEN = 40, 8
_ROUNDS = 12
_CONJUGATE_STEPS = 2000


class _Model(NamedTuple):
    """The first arguments of `descent.descend`."""

    columns: Columns
    gradient: Array
    roots: Array
    means: Array
    diagonal: Array
    l1: Array
    l2: Array
    positive: Array


def sparse_step(
    matrix: Columns, chosen: Array, first: int, gradient: Array, roots: Array, penalty: Penalty,
    point: Array, tolerance: float, *, persists: bool,
) -> bool:  # fmt: skip
    """Move `point` towards the minimum of the quadratic model, and say whether it got there.

    The rows' weights are the squares of `roots`. If `first` is 1, there is an intercept. It is
    eliminated, which centres the other columns without filling them.
    """
    total, v, start = roots @ roots, point[first:], point[first:].copy()
    columns, sums, squares = _gathered(matrix, chosen[first:], roots)
    means = sums / total * first
    diagonal = np.maximum(squares - sums * means, 1e-14 * squares)
    centred, own = gradient[first:] - means * gradient[0], penalty.among(slice(first, None))
    model, fitted = _Model(columns, centred, roots, means, diagonal, *own), np.zeros(len(roots))
    sweeps = _SWEEPS_BETWEEN if persists else _SWEEPS
    for number in range(_ROUNDS if persists else 1):
        if number:
            fitted = _conjugate(model, start, v, fitted, tolerance)
        if converged := descent.descend(*model, start, v, fitted, sweeps, tolerance):
            break
    if first:
        point[0] += gradient[0] / total - means @ (v - start)
    return converged


def _gathered(matrix: Columns, chosen: Array, roots: Array) -> tuple[Columns, Array, Array]:
    starts = np.cumulative_sum(matrix[0][chosen + 1] - matrix[0][chosen], include_initial=True)
    own = starts, np.empty(starts[-1], matrix[1].dtype), np.empty(starts[-1])
    sums, squares = descent.gather(matrix, chosen, roots, own)
    return own, sums, squares


def _conjugate(model: _Model, start: Array, v: Array, fitted: Array, tolerance: float) -> Array:
    """Improve `v` by conjugate gradients on its support. Return the new `fitted`."""
    columns, gradient, roots, all_means, diagonal, l1, l2, positive = model
    (support,), n_rows = np.nonzero(v), len(roots)
    # In order of length, the processor foresees where each short column ends.
    support = support[np.argsort(np.diff(columns[0])[support], kind="stable")]
    own, every = _gathered(columns, support, np.ones(n_rows))[0], np.arange(len(support))
    means, signs = all_means[support], np.sign(v[support])
    ridge, total = l2[support] + 1e-10 * diagonal[support], roots @ roots

    def curved(rows: Array, shift: float) -> Array:
        return descent.transposed_times(own, every, rows) - total * shift * means

    def product(step: Array) -> Array:
        return curved(descent.times(own, every, step, n_rows), means @ step) + ridge * step

    slopes = gradient[support] - curved(fitted, all_means @ (v - start))
    slopes -= l1[support] * signs + l2[support] * v[support]
    metric = (diagonal + l2)[support]
    step, _ = conjugate_gradients(product, slopes, metric, tolerance / 2, _CONJUGATE_STEPS)
    value = partial(descent.model_value, gradient, roots, all_means, l1, l2, start)
    has_kink, old = ((l1 > 0) | positive)[support], value(v, fitted)
    for halvings in range(40):
        trial, moved = v.copy(), v[support] + step * 0.5**halvings
        trial[support] = np.where(has_kink & (moved * signs < 0), 0.0, moved)
        image = fitted + descent.times(own, every, (trial - v)[support], n_rows)
        if value(trial, image) < old:
            v[:] = trial
            return image
    return fitted


def conjugate_gradients(
    product: Callable[[Array], Array], remaining: Array, metric: Array, tolerance: float, most: int
) -> tuple[Array, bool]:
    """Return the step whose `product` is `remaining`, which is used up, and whether it was found.

    SciPy's stops by the norm of the errors, and the optimality conditions are about the largest.
    """
    step, direction, last = np.zeros(len(metric)), np.zeros(len(metric)), 1.0
    for _ in range(most):
        if np.abs(remaining).max(initial=0.0) <= tolerance:
            return step, True
        size = remaining @ (scaled := remaining / metric)
        direction, last = scaled + size / last * direction, size
        image = product(direction)
        if not (curvature := direction @ image) > 0:
            break
        step += size / curvature * direction
        remaining -= size / curvature * image
    return step, False
