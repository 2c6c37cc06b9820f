"""The Cholesky factor of the columns in a support, as they enter and leave.

It is in the first `count` rows of `lower`, and `support` has their columns.
"""

import numpy as np

from gpureg.backend.decompose import cholesky, lapack
from gpureg.backend.kernels.loops import REORDER, loop
from gpureg.backend.place import Array
from gpureg.search.penalised.exchanges import LEAST_SHARE
from gpureg.search.penalised.vectors import dot, subtract

_SMALLEST_PIVOT = 1e-14


def _substitute_arrays(lower: Array, vector: Array, count: int, backward: bool) -> None:
    if count:
        upper = lower[:count, :count].T
        vector[:count] = lapack().dtrtrs(upper, vector[:count], trans=not backward)[0]


@loop(_substitute_arrays, fastmath=REORDER)
def substitute(lower: Array, vector: Array, count: int, backward: bool) -> None:
    """Solve in place with the first `count` rows of a factor or, `backward`, their transpose."""
    if backward:
        for i in range(count - 1, -1, -1):
            vector[i] /= lower[i, i]
            subtract(vector, vector[i], lower[i], i)
    else:
        for i in range(count):
            vector[i] = (vector[i] - dot(lower[i], vector, i)) / lower[i, i]


@loop(fastmath=REORDER)
def append(lower: Array, support: Array, count: int, gram: Array, l2: Array, j: int) -> bool:
    """Extend the Cholesky factor by column j, and say whether that was independent."""
    row = lower[count]
    for i in range(count):
        row[i] = gram[j, support[i]]
    substitute(lower, row, count, False)
    square = gram[j, j] + l2[j] - dot(row, row, count)
    # A dependent column gets a tiny pivot. The step then runs along the null direction until some
    # coefficient reaches zero, which exchanges the two.
    row[count], support[count] = np.sqrt(max(square, _SMALLEST_PIVOT)), j
    return square > LEAST_SHARE


def _remove_arrays(lower: Array, support: Array, count: int, position: int, _: Array) -> None:
    from scipy.linalg import qr_delete

    upper = np.tril(lower[:count, :count]).T
    upper = qr_delete(np.eye(count), upper, position, which="col", check_finite=False)[1]
    lower[: count - 1, : count - 1] = upper[:-1].T
    support[position : count - 1] = support[position + 1 : count]


@loop(_remove_arrays, fastmath=REORDER)
def remove(lower: Array, support: Array, count: int, position: int, rotations: Array) -> None:
    """Delete a row of the factor, and rotate the rows below it back into a triangle."""
    for i in range(position, count - 1):
        support[i], row = support[i + 1], lower[i]
        for k in range(i + 2):
            row[k] = lower[i + 1, k]
        for k in range(position, i + 1):
            if k == i:
                length = np.hypot(row[k], row[k + 1])
                rotations[0, k], rotations[1, k] = row[k] / length, row[k + 1] / length
            cosine, sine, a, b = rotations[0, k], rotations[1, k], row[k], row[k + 1]
            row[k], row[k + 1] = cosine * a + sine * b, cosine * b - sine * a


def _factor_arrays(lower: Array, support: Array, gram: Array, l2: Array, v: Array) -> int:
    (own,) = v.nonzero()
    upper = cholesky(gram[np.ix_(own, own)] + np.diag(l2[own]))
    if upper is None or not (upper.diagonal() ** 2 > _SMALLEST_PIVOT).all():
        return factor_support.function(lower, support, gram, l2, v)
    lower[: len(own), : len(own)], support[: len(own)] = upper.T, own
    return len(own)


@loop(_factor_arrays, fastmath=REORDER)
def factor_support(lower: Array, support: Array, gram: Array, l2: Array, v: Array) -> int:
    count = 0
    for j in range(len(v)):
        if v[j] != 0:
            append(lower, support, count, gram, l2, j)
            count += 1
    return count
