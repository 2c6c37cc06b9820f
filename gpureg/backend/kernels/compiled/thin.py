"""Numba kernels for the products of a block with a few vectors, from either side.

There is too little arithmetic in them to repay a tile, so they read the block where it lies. They
take the table of addresses that `tiles` makes.
"""

from typing import Any

import numpy as np
from numba import float32, int64

from gpureg.backend.kernels.compiled.compiler import REORDER, inlined, kernel
from gpureg.backend.kernels.compiled.simd import (
    LANES,
    LONG,
    add_columns,
    add_rows,
    centred,
    dot_columns,
    dot_rows,
    prefetch,
)
from gpureg.backend.kernels.compiled.tiles import BLOCK
from gpureg.backend.place import Array

# So many cells stay in cache from one vector to the next.
_CELLS = 1 << 15
_BYTES_AHEAD = 4096
_LONGEST_RUN = 2048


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
                by_column[j] += centred(left, j * size, like, centre[j]) * factor
        else:
            for j in range(len(centre)):
                total += centred(left, j * size, like, centre[j]) * by_column[j]
            by_row[row] = factor + total


@inlined
def _down_column(
    top: int, down: int, like: Any, middle: float, factor: float, by_row: Array, transposed: bool
) -> float:
    total = 0.0
    if transposed:
        for row in range(len(by_row)):
            total += centred(top, row * down, like, middle) * by_row[row]
    else:
        for row in range(len(by_row)):
            by_row[row] += centred(top, row * down, like, middle) * factor
    return total


@inlined
def _of_piece(
    address: int, down: int, across: int, like: Any, size: int, pick: Array, centre: Array,
    by_column: Array, by_row: Array, transposed: bool,
) -> None:  # fmt: skip
    if across == size and len(centre) > 3:
        _along_rows(address, down, like, size, pick, centre, by_column, by_row, transposed)
        return
    for j in range(len(centre)):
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


@inlined
def _by_rows(
    address: int, down: int, centre: Array, by_column: Array, by_row: Array, transposed: bool
) -> int:
    """Multiply float64 that lie row by row. Return how many rows that has dealt with."""
    width, done = len(centre), len(by_row) - len(by_row) % LONG
    middles, along = int64(centre.ctypes.data), int64(by_column.ctypes.data)
    for row in range(0, done, LONG):
        left, each = address + row * down, int64(by_row.ctypes.data) + 8 * row
        if transposed:
            add_rows(left, down, width // LANES, middles, along, each)
        else:
            for own in range(LONG):
                for byte in range(0, 8 * width, 64):
                    prefetch(left + own * down + byte + _BYTES_AHEAD)
            dot_rows(left, down, width // LANES, middles, along, each)
        for j in range(width - width % LANES, width):
            cell, middle = left + 8 * j, centre[j]
            if transposed:
                total = 0.0
                for own in range(LONG):
                    total += centred(cell, own * down, 0.0, middle) * by_row[row + own]
                by_column[j] += total
            else:
                for own in range(LONG):
                    by_row[row + own] += centred(cell, own * down, 0.0, middle) * by_column[j]
    return done


@inlined
def _by_columns(
    address: int, across: int, centre: Array, by_column: Array, by_row: Array, transposed: bool
) -> int:
    """Do the same for float64 that lie column by column."""
    width, done = len(centre), len(by_row) - len(by_row) % LANES
    middles, each = int64(centre.ctypes.data), int64(by_column.ctypes.data)
    along = int64(by_row.ctypes.data)
    for j in range(0, width - width % LONG, LONG):
        top = address + j * across
        if transposed:
            dot_columns(top, across, done // LANES, middles + 8 * j, along, each + 8 * j)
        else:
            add_columns(top, across, done // LANES, middles + 8 * j, along, each + 8 * j)
    for j in range(width - width % LONG, width):
        top, rows = address + j * across, by_row[:done]
        by_column[j] += _down_column(top, 8, 0.0, centre[j], by_column[j], rows, transposed)
    return done


@kernel(fastmath=REORDER, _nrt=False)
def _multiply_rows(
    table: Array, pick: Array, first: int, intercept: bool, centre: Array, by_column: Array,
    rows: Array, transposed: bool,
) -> None:  # fmt: skip
    """Do as `multiply` for one vector, and as many rows from `first` as `rows` has."""
    if not transposed:
        rows[:] = by_column[0] if intercept else 0.0
    elif intercept:
        by_column[0] += rows.sum()
    start = int(intercept)
    for piece in range(len(table)):
        address, width, down, across, size = table[piece]
        own = pick[first:] if piece < len(table) - 1 else pick[:0]
        address += 0 if len(own) else first * down
        middles, columns = centre[start : start + width], by_column[start:]
        if size == 8:
            done = 0
            if not len(own) and across == 8 and width >= LANES:
                done = _by_rows(address, down, middles, columns, rows, transposed)
            elif not len(own) and down == 8:
                done = _by_columns(address, across, middles, columns, rows, transposed)
            address, rest = address + done * down, rows[done:]
            _of_piece(address, down, across, 0.0, 8, own, middles, columns, rest, transposed)
        else:
            like = float32(0)
            _of_piece(address, down, across, like, 4, own, middles, columns, rows, transposed)
        start += width


@kernel(f"void({BLOCK}, f8[:, ::1], f8[:, ::1], b1)", _nrt=False)
def multiply(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, by_column: Array,
    by_row: Array, transposed: bool,
) -> None:  # fmt: skip
    """Write the block times each vector of `by_column` to `by_row`.

    If `transposed`, add the block's transpose times each vector of `by_row` to `by_column`.
    """
    height = min(max(_CELLS // len(centre) // 64 * 64, 256), _LONGEST_RUN)
    if len(by_row) == 1:
        # Nothing is read twice, and longer runs down a column come faster from memory.
        height = _LONGEST_RUN
    for first in range(0, n_rows, height):
        for vector in range(len(by_row)):
            rows = by_row[vector, first : min(first + height, n_rows)]
            _multiply_rows(
                table, pick, first, intercept, centre, by_column[vector], rows, transposed
            )


@kernel(f"void({BLOCK}, f8[::1], f8[::1], f8[::1], f8[::1], b1, f8[::1])")
def add_scores(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, coef: Array, y: Array,
    weights: Array, offset: Array, is_logistic: bool, sums: Array,
) -> None:  # fmt: skip
    """Add to `sums` the rows times their weighted residuals, while those rows are in cache."""
    down_columns = min(max(2 * _CELLS // len(centre) // 64 * 64, 64), _LONGEST_RUN)
    scores = np.empty(32 if table[0, 2] > table[0, 3] else down_columns)
    for first in range(0, n_rows, len(scores)):
        rows = scores[: n_rows - first]
        _multiply_rows(table, pick, first, intercept, centre, coef, rows, False)
        for row in range(len(rows)):
            linear = rows[row] + (offset[first + row] if len(offset) else 0.0)
            mean = 1 / (1 + np.exp(-linear)) if is_logistic else np.exp(linear)
            weight = weights[first + row] if len(weights) else 1.0
            rows[row] = weight * (y[first + row] - mean) if weight else 0.0
        _multiply_rows(table, pick, first, intercept, centre, sums, rows, True)
