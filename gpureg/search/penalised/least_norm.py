"""Newton steps for ridge that never leave the space that the rows span.

Along a direction that changes no row, only the penalty tells coefficients apart, and a tiny one
does so below the gradient's rounding. Coordinate descent strays into such directions. Conjugate
gradients in the penalty's own metric do not, so a penalty of 0 gives the limit of small ones.
"""

import numpy as np
from scipy.linalg import pinvh

from gpureg.backend.place import Array
from gpureg.search.penalised.columns import SparseColumns
from gpureg.search.penalised.sparse_step import conjugate_gradients

_MOST_STEPS = 3000


def ridge_step(
    columns: SparseColumns, chosen: Array, metric: Array, gradient: Array, weights: Array,
    l2: Array, v: Array, tolerance: float,
) -> bool:  # fmt: skip
    """Move `v` towards the minimum of the quadratic model, and say whether it got there.

    `l2` is a multiple of `metric`. The columns for which that is 0 are eliminated.
    """
    is_free = metric == 0
    free, shrunk, metric, l2 = chosen[is_free], chosen[~is_free], metric[~is_free], l2[~is_free]
    inverse = pinvh(columns.hessian(free, weights)) if len(free) else np.zeros((0, 0))

    def absorbed(rows: Array) -> Array:
        return inverse @ columns.transposed_times(free, weights * rows)

    def pull(rows: Array) -> Array:
        return columns.transposed_times(shrunk, weights * rows)

    def product(direction: Array) -> Array:
        rows = columns.times(shrunk, direction)
        return pull(rows - columns.times(free, absorbed(rows))) + l2 * direction

    alone = inverse @ gradient[is_free]
    remaining = gradient[~is_free] - l2 * v[~is_free] - pull(columns.times(free, alone))
    step, converged = conjugate_gradients(product, remaining, metric, tolerance, _MOST_STEPS)
    v[~is_free] += step
    v[is_free] += alone - absorbed(columns.times(shrunk, step))
    return converged
