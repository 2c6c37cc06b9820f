"""The Numba kernel that centres many responses and multiplies them by a design, in one read."""

from typing import Any

import numpy as np
from numba import types

from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.compiled.simd import LANES, prefetch
from gpureg.backend.kernels.compiled.vectors import aligned, load, spread, store
from gpureg.backend.place import Array

# The products of 3 vectors of responses with 4 columns fit the registers of every processor.
_STRIP, _COLUMNS = 3 * LANES, 4
_TILE_ROWS = 64


def takes(values: Array) -> bool:
    """Say whether responses lie side by side in memory. Otherwise BLAS reads them as well."""
    return bool(values.strides[1] == 8 and values.flags.aligned and values.shape[1] >= _STRIP)


def centred_products(
    values: Array, centres: Array, roots: Array | None, columns: Array
) -> tuple[Array, Array]:
    """With A = `roots` (`values` - `centres`), return A' `columns` and A's columns' squares."""
    (n_rows, count), size = values.shape, columns.shape[1]
    padded = np.zeros((n_rows, size + -size % _COLUMNS))
    padded[:, :size] = columns
    roots = np.ones(n_rows) if roots is None else roots.ravel()
    sums = np.zeros((-(-count // _STRIP), padded.shape[1] + 1, _STRIP))
    _products(values, np.array(centres), np.array(roots), padded, sums)
    sums = sums.transpose(0, 2, 1).reshape(-1, sums.shape[1])[:count]
    return sums[:, :size], sums[:, -1]


@kernel(_nrt=False)
def _add(sums: Array, at: int, first: Any, second: Any, third: Any) -> None:
    store(sums, at, load(sums, at) + first)
    store(sums, at + LANES, load(sums, at + LANES) + second)
    store(sums, at + 2 * LANES, load(sums, at + 2 * LANES) + third)


_VECTOR = types.float64[::1]
_SIGNATURE: Any = types.void(
    types.Array(types.float64, 2, "A", readonly=True),
    _VECTOR, _VECTOR, types.float64[:, ::1], types.float64[:, :, ::1],
)  # fmt: skip


@kernel(_SIGNATURE)
def _products(values: Array, centres: Array, roots: Array, columns: Array, sums: Array) -> None:
    (n_rows, count), size = values.shape, columns.shape[1]
    tile, zero, down = aligned(_TILE_ROWS * _STRIP), spread(0.0), values.strides[0] // 8
    address = np.int64(values.ctypes.data)
    for top in range(0, n_rows, _TILE_ROWS):
        height = min(_TILE_ROWS, n_rows - top)
        for strip in range(len(sums)):
            left, out = strip * _STRIP, strip * (size + 1) * _STRIP
            for t in range(height):
                if left + _STRIP <= count:
                    for at in range(0, _STRIP, LANES):
                        value = load(values, (top + t) * down + left + at) - load(
                            centres, left + at
                        )
                        store(tile, t * _STRIP + at, value * spread(roots[top + t]))
                else:
                    for j in range(left, count):
                        tile[t * _STRIP + j - left] = (values[top + t, j] - centres[j]) * roots[
                            top + t
                        ]
            a = b = c = zero
            for t in range(0, height * _STRIP, _STRIP):
                p, q, r = load(tile, t), load(tile, t + LANES), load(tile, t + 2 * LANES)
                a, b, c = a + p * p, b + q * q, c + r * r
            _add(sums, out + size * _STRIP, a, b, c)
            ahead = top * down + left + _STRIP if strip + 1 < len(sums) else (top + height) * down
            for j in range(0, size, _COLUMNS):
                a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = d0 = d1 = d2 = zero
                for t in range(height):
                    # The next strip arrives while this one is multiplied, a line at a time.
                    prefetch(address + 8 * (ahead + t * down + min(2 * j, _STRIP - 1)))
                    at, row, first = t * _STRIP, np.uint64(top + t), np.uint64(j)
                    p, q, r = load(tile, at), load(tile, at + LANES), load(tile, at + 2 * LANES)
                    factor = spread(columns[row, first])
                    a0, a1, a2 = a0 + factor * p, a1 + factor * q, a2 + factor * r
                    factor = spread(columns[row, first + np.uint64(1)])
                    b0, b1, b2 = b0 + factor * p, b1 + factor * q, b2 + factor * r
                    factor = spread(columns[row, first + np.uint64(2)])
                    c0, c1, c2 = c0 + factor * p, c1 + factor * q, c2 + factor * r
                    factor = spread(columns[row, first + np.uint64(3)])
                    d0, d1, d2 = d0 + factor * p, d1 + factor * q, d2 + factor * r
                _add(sums, out + j * _STRIP, a0, a1, a2)
                _add(sums, out + (j + 1) * _STRIP, b0, b1, b2)
                _add(sums, out + (j + 2) * _STRIP, c0, c1, c2)
                _add(sums, out + (j + 3) * _STRIP, d0, d1, d2)
