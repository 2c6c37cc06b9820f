"""A quick attempt at the problems of `active_set.py`, for as long as Python runs its loops.

It guesses the support and its signs, solves on it by LAPACK, and then drops every coefficient that
crossed zero, or else admits every column that breaks the optimality conditions. From a nearby point
that takes one or two solves. It can cycle, and refuses dependent columns, which leaves the problem
to those loops. Judice and Pires (1994), A block principal pivoting algorithm for large-scale
strictly monotone linear complementarity problems.
"""

import numpy as np

from gpureg.backend.decompose import MOST_FOR_NUMPY, cholesky, lapack
from gpureg.backend.place import Array

# A column is independent of others if they leave this share of its square.
LEAST_SHARE = 1e-10
_MOST_SOLVES = 16


def pulls_of(gradient: Array, positive: Array) -> Array:
    """Return how hard each coefficient is drawn from zero, in a direction that it may take."""
    return np.where(positive, gradient, np.abs(gradient))


def exchange(
    hessians: Array, which: Array, gradients: Array, l1: Array, l2: Array, positive: Array,
    points: Array, tolerances: Array,
) -> Array:  # fmt: skip
    """Move rows of `points` to the minima of their quadratic models. Say which ones moved.

    Each has the Hessian that `which` names. A row whose tolerance is not finite is left alone.
    """
    v, gradients, has_kink = points.copy(), gradients.copy(), (l1 > 0) | positive
    signs, bounds = np.where(has_kink, np.sign(v), 1.0), l1 + tolerances[:, None]
    is_solved, is_open = np.zeros(len(v), bool), np.isfinite(tolerances)
    for _ in range(_MOST_SOLVES):
        slopes, moved = gradients - l2 * v - np.copysign(l1, signs), v.copy()
        for i in (rows := is_open.nonzero()[0].tolist()):
            is_open[i] = _step(hessians[which[i]], l2[i], slopes[i], signs[i], moved[i])
        crossed = has_kink & (moved * signs < 0)
        moved[crossed] = signs[crossed] = 0.0
        for i in rows:
            gradients[i] -= hessians[which[i]] @ (moved[i] - v[i])
        v, is_feasible = moved, is_open & ~crossed.any(axis=1)
        enters = (pulls_of(gradients, positive) > bounds) & (signs == 0) & is_feasible[:, None]
        is_solved |= is_feasible & ~enters.any(axis=1)
        is_open &= ~is_solved
        if not is_open.any():
            break
        signs[enters] = np.sign(gradients[enters])
    np.copyto(points, v, where=is_solved[:, None])
    return is_solved


def _step(hessian: Array, l2: Array, slopes: Array, signs: Array, v: Array) -> bool:
    """Take Newton's step on the columns that have signs, and say if they were independent."""
    (own,) = signs.nonzero()
    if not len(own):
        return True
    matrix = hessian.copy() if len(own) == len(v) else hessian.take(own, 0).take(own, 1)
    matrix.reshape(-1)[:: len(own) + 1] = squares = matrix.diagonal() + l2[own]
    upper = cholesky(matrix)
    if upper is None or not (upper.diagonal() ** 2 / squares).min() > LEAST_SHARE:
        return False
    if len(v) <= MOST_FOR_NUMPY:
        v[own] += np.linalg.solve(matrix, slopes[own])
    else:
        v[own] += lapack().dpotrs(upper.T, slopes[own], lower=1)[0]
    return True
