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
def _set_pivot(row: Array, count: int, diagonal: float) -> bool:
    square = diagonal - dot(row, row, count)
    # A dependent column gets a tiny pivot. The step then runs along the null direction until some
    # coefficient reaches zero, which exchanges the two.
    row[count] = np.sqrt(max(square, _SMALLEST_PIVOT))
    return square > LEAST_SHARE


@loop(fastmath=REORDER)
def append(lower: Array, support: Array, count: int, gram: Array, l2: Array, j: int) -> bool:
    """Extend the Cholesky factor by column j, and say whether that was independent."""
    row = lower[count]
    for i in range(count):
        row[i] = gram[j, support[i]]
    substitute(lower, row, count, False)
    support[count] = j
    return _set_pivot(row, count, gram[j, j] + l2[j])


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


@loop(fastmath=REORDER)
def _factor_singly(
    lower: Array, support: Array, start: int, columns: Array, gram: Array, l2: Array
) -> int:
    for count in range(start, len(columns)):
        append(lower, support, count, gram, l2, columns[count])
    return len(columns)


def _factor_arrays(lower: Array, support: Array, gram: Array, l2: Array, v: Array) -> int:
    (own,) = v.nonzero()
    upper = cholesky(gram[np.ix_(own, own)] + np.diag(l2[own]))
    if upper is None or not (upper.diagonal() ** 2 > _SMALLEST_PIVOT).all():
        return _factor_singly(lower, support, 0, own, gram, l2)
    lower[: len(own), : len(own)], support[: len(own)] = upper.T, own
    return len(own)


@loop(_factor_arrays, fastmath=REORDER)
def factor_support(lower: Array, support: Array, gram: Array, l2: Array, v: Array) -> int:
    """Factor the columns where `v` is not zero, and return their number.

    Four rows are solved at once, since one alone waits for the rows above it to load.
    """
    count = 0
    for j in range(len(v)):
        if v[j] != 0:
            support[count], count = j, count + 1
    for top in range(0, count - 3, 4):
        a, b, c, d = lower[top], lower[top + 1], lower[top + 2], lower[top + 3]
        for i in range(top):
            above, j = lower[i], support[i]
            from_a, from_b = gram[support[top], j], gram[support[top + 1], j]
            from_c, from_d = gram[support[top + 2], j], gram[support[top + 3], j]
            for k in range(i):
                from_a -= above[k] * a[k]
                from_b -= above[k] * b[k]
                from_c -= above[k] * c[k]
                from_d -= above[k] * d[k]
            a[i], b[i] = from_a / above[i], from_b / above[i]
            c[i], d[i] = from_c / above[i], from_d / above[i]
        for own in range(top, top + 4):
            row, j = lower[own], support[own]
            for i in range(top, own):
                row[i] = (gram[j, support[i]] - dot(lower[i], row, i)) / lower[i, i]
            _set_pivot(row, own, gram[j, j] + l2[j])
    return _factor_singly(lower, support, count - count % 4, support[:count], gram, l2)
