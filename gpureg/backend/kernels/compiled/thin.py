"""Numba kernels for the products of a block with a few vectors, from either side.

There is too little arithmetic in them to repay a tile, so they read the block where it lies. They
take the table of addresses that `tiled` makes.
"""

from typing import Any

from numba import float32

from gpureg.backend.kernels.compiled.compiler import REORDER, inlined, kernel
from gpureg.backend.kernels.compiled.simd import centred, prefetch
from gpureg.backend.place import Array

# So many cells stay in cache from one vector to the next.
_CELLS = 1 << 15
_BYTES_AHEAD = 4096


@inlined
def _along_rows(
    address: int, down: int, like: Any, size: int, pick: Array, centre: Array,
    by_column: Array, by_row: Array, transposed: bool,
) -> None:  # fmt: skip
    for row in range(len(by_row)):
        left = address + (pick[row] if len(pick) else row) * down
        for byte in range(0, len(centre) * size, 64):
            prefetch(left + byte + _BYTES_AHEAD)
        factor, total = by_row[row], 0.0
        if transposed:
            for j in range(len(centre)):
                by_column[j] += centred(left + j * size, like, centre[j]) * factor
        else:
            for j in range(len(centre)):
                total += centred(left + j * size, like, centre[j]) * by_column[j]
            by_row[row] = factor + total


@inlined
def _down_column(
    top: int, down: int, like: Any, middle: float, factor: float, by_row: Array, transposed: bool
) -> float:
    total = 0.0
    if transposed:
        for row in range(len(by_row)):
            total += centred(top + row * down, like, middle) * by_row[row]
    else:
        for row in range(len(by_row)):
            by_row[row] += centred(top + row * down, like, middle) * factor
    return total


@inlined
def _of_piece(
    address: int, down: int, across: int, like: Any, size: int, pick: Array, centre: Array,
    by_column: Array, by_row: Array, transposed: bool,
) -> None:  # fmt: skip
    if across == size and len(centre) > 3:
        _along_rows(address, down, like, size, pick, centre, by_column, by_row, transposed)
        return
    done = 0
    while down == size and not len(pick) and not transposed and done + 4 <= len(centre):
        # Several columns at once keep more of memory's lines on their way.
        (m0, m1, m2, m3), (f0, f1, f2, f3) = centre[done : done + 4], by_column[done : done + 4]
        for row in range(len(by_row)):
            cell = address + done * across + row * size
            by_row[row] += (
                centred(cell, like, m0) * f0
                + centred(cell + across, like, m1) * f1
                + centred(cell + 2 * across, like, m2) * f2
                + centred(cell + 3 * across, like, m3) * f3
            )
        done += 4
    for j in range(done, len(centre)):
        top, middle, factor = address + j * across, centre[j], by_column[j]
        if len(pick):
            own = slice(j, j + 1)
            _along_rows(
                top, down, like, size, pick, centre[own], by_column[own], by_row, transposed
            )
        elif down == size:
            # The next call again, with a stride that the compiler knows.
            by_column[j] += _down_column(top, size, like, middle, factor, by_row, transposed)
        else:
            by_column[j] += _down_column(top, down, like, middle, factor, by_row, transposed)


@kernel(
    "void(i8[:, ::1], i8[::1], i8, b1, f8[::1], f8[:, ::1], f8[:, ::1], b1)",
    fastmath=REORDER,
    _nrt=False,
)
def multiply(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, by_column: Array,
    by_row: Array, transposed: bool,
) -> None:  # fmt: skip
    """Write the block times each vector of `by_column` to `by_row`.

    If `transposed`, add the block's transpose times each vector of `by_row` to `by_column`.
    """
    height = min(max(_CELLS // len(centre), 256), 2048)
    for first in range(0, n_rows, height):
        for vector in range(len(by_row)):
            rows = by_row[vector, first : min(first + height, n_rows)]
            if not transposed:
                rows[:] = by_column[vector, 0] if intercept else 0.0
            elif intercept:
                by_column[vector, 0] += rows.sum()
            start = int(intercept)
            for piece in range(len(table)):
                address, width, down, across, size = table[piece]
                own = pick[first:] if piece < len(table) - 1 else pick[:0]
                address += 0 if len(own) else first * down
                middles, columns = centre[start : start + width], by_column[vector, start:]
                if size == 8:
                    _of_piece(
                        address, down, across, 0.0, 8, own, middles, columns, rows, transposed
                    )
                else:
                    like = float32(0)
                    _of_piece(
                        address, down, across, like, 4, own, middles, columns, rows, transposed
                    )
                start += width
