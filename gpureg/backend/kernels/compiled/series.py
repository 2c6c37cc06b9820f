"""Numba kernels that run down plain columns of numbers."""

import numpy as np

from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.place import Array


@kernel("void(f8[:, :], i8)")
def to_moving_sums(columns: Array, length: int) -> None:
    """Replace each entry of each of `columns` by the sum of `length` from it on, if there are."""
    last = columns.shape[1] - length
    for column in columns:
        total, later = column[:length].sum(), column[length:]
        for row in range(np.uint64(last)):
            column[row], total = total, total + (later[row] - column[row])
        column[last] = total


@kernel("Tuple((i8, f8))(f8[::1])", fastmath={"reassoc"})
def weight_totals(weights: Array) -> tuple[int, float]:
    """Return the number of positive weights, and the sum of their logarithms."""
    count, total = 0, 0.0
    for first in range(0, len(weights), 128):
        # One logarithm serves many weights, unless their product leaves the range of float64.
        product, own = 1.0, weights[first : first + 128]
        for row in range(len(own)):
            count += own[row] > 0
            product *= own[row] if own[row] > 0 else 1.0
        if 1e-280 < product < 1e280:
            total += np.log(product)
        else:
            for weight in own:
                total += np.log(weight) if weight > 0 else 0.0
    return count, total
