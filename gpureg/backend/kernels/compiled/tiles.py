"""How a Numba kernel converts, centres and weights a block in one read of its memory.

A block is described by a table of addresses and strides, so one compiled version serves both
memory orders, views, float32 and the separate columns of a frame. A few hundred rows at a time are
copied into a tile that stays in cache, stored by column. While a kernel multiplies that tile, it
prefetches the next.
"""

from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled.compiler import inlined, kernel
from gpureg.backend.kernels.compiled.simd import LANES, LONG, centred, copy_pairs, prefetch
from gpureg.backend.kernels.compiled.vectors import aligned
from gpureg.backend.kernels.marks import PAGE, PAGE_ROWS, scrambled
from gpureg.backend.place import Array

# The types of the arguments that `describe` gives.
BLOCK = "i8[:, ::1], i8[::1], i8, b1, f8[::1]"
NO_WEIGHTS = np.empty(0)
RUN_LINES = 16
_LINE = 64
_DIRECT = (np.dtype(np.float64), np.dtype(np.float32))
_EVERY_ROW = np.empty(0, np.int64)

_scrambled = inlined(scrambled)
# Counting references to the views that a small step makes would take a tenth of its time.
small_step = kernel(_nrt=False)


def weights_of(block: Block) -> Array:
    return NO_WEIGHTS if block.weights is None else plain(block.weights)


def plain(array: Array) -> Array:
    """Return the one kind of array that the kernels are compiled for."""
    ready = array.dtype == np.float64 and array.flags.carray
    return array if ready else np.array(array, dtype=np.float64, order="C")


def describe(
    block: Block, centre: Array | None, *vectors: Array
) -> tuple[list[Array], tuple[Any, ...]]:
    """Return the pieces, which must outlive the kernel's run, and the arguments that locate them.

    The response is the last piece. `block.pick` does not apply to it.
    """
    block.check_lengths(*vectors)
    pieces = [
        piece if piece.dtype in _DIRECT else piece.astype(np.float64)
        for piece in (*block.dense, block.target()[:, None])
    ]
    rows = [(piece.ctypes.data, piece.shape[1], *piece.strides, piece.itemsize) for piece in pieces]
    return pieces, (
        np.array(rows, dtype=np.int64),
        _EVERY_ROW if block.pick is None else np.ascontiguousarray(block.pick, dtype=np.int64),
        block.n_rows,
        block.layout.intercept,
        np.zeros(block.layout.n_dense) if centre is None else plain(centre),
    )


@kernel()
def new_tile(width: int) -> tuple[Array, int]:
    """Return a zeroed, aligned tile with spare columns, and the rows that it takes at a time."""
    height = 128 if width <= 128 else 256
    # A stride of an odd number of lines spreads the columns over the cache's sets.
    stride = height + 8
    return aligned((width + LONG + 1) * stride).reshape((-1, stride)), height


@kernel()
def cache_lines(table: Array, height: int) -> Array:
    """List the first tile's rows in runs of `RUN_LINES` cache lines.

    A run has its address, the distance to the next row, and that between its lines.
    """
    most = (table[:, 1].sum() + 2 * len(table)) * (height // RUN_LINES + 1)
    runs, count, whole = np.empty((most, 3), np.int64), 0, RUN_LINES * _LINE
    for piece in range(len(table)):
        address, width, down, across, size = table[piece]
        # A line that is shared with the rows before has come with those.
        start, length = address + _LINE - 1, width * size
        if down == size:
            n_sets, apart, extent, step = width, across, height * size, _LINE
        elif across != size and width > 1:
            continue
        elif 0 < down <= length + _LINE:
            n_sets, apart, extent, step = 1, 0, height * down, _LINE
        else:
            # The rows have gaps between them, so each run goes down one line of each.
            start, n_sets = address, (length - size + _LINE - 1) // _LINE + 1
            apart, extent, step = _LINE, height * _LINE, down
        for each in range(n_sets):
            for run in range(-(-extent // whole)):
                runs[count, 0] = start + each * apart + run * RUN_LINES * step
                runs[count, 1], runs[count, 2] = down, step
                count += 1
    return runs[:count]


@small_step
def fetch(lines: Array, done: int, count: int, row: int) -> int:
    """Prefetch `count` more runs of lines of the tile that starts at `row`."""
    stop = min(done + count, len(lines))
    for run in range(np.uint64(done), np.uint64(stop)):
        start, step = lines[run, 0] + row * lines[run, 1], lines[run, 2]
        for line in range(RUN_LINES):
            prefetch(start + line * step)
    return stop


@small_step
def source_row(pick: Array, row: int) -> int:
    return pick[row] if row < len(pick) else row


@inlined
def _copy_piece(
    address: int, down: int, across: int, like: Any, size: int, pick: Array, n_rows: int,
    centre: Array, roots: Array, tile: Array,
) -> None:  # fmt: skip
    done = 0
    if across == size and len(centre) > 1 and not len(pick) and n_rows >= LANES:
        done, middles = len(centre) // 2 * 2, np.int64(centre.ctypes.data)
        factors, out = np.int64(roots.ctypes.data), np.int64(tile.ctypes.data)
        for strip in range(0, n_rows, LANES):
            # The last strip overlaps the one before, so as not to read past the end.
            at = min(strip, n_rows - LANES)
            source, cell = address + at * down, out + 8 * at
            copy_pairs(
                source, down, like, done // 2, middles, factors + 8 * at, cell, tile.strides[0]
            )
    for column in range(done, len(centre)):
        top, middle, target = address + column * across, centre[column], tile[column]
        if len(pick):
            for row in range(n_rows):
                target[row] = centred(top, pick[row] * down, like, middle) * roots[row]
        elif down == size:
            # The next loop again, with a stride that the compiler knows.
            for row in range(n_rows):
                target[row] = centred(top, row * size, like, middle) * roots[row]
        else:
            for row in range(n_rows):
                target[row] = centred(top, row * down, like, middle) * roots[row]


@small_step
def fill(
    tile: Array, table: Array, pick: Array, first: int, n_rows: int, intercept: bool,
    centre: Array, weights: Array,
) -> None:  # fmt: skip
    """Copy rows into the tile. Without an intercept, its last column takes the weights' roots."""
    roots = tile[0] if intercept else tile[-1]
    if len(weights):
        own = weights[first:]
        for row in range(n_rows):
            roots[row] = np.sqrt(own[row])
    else:
        for row in range(n_rows):
            roots[row] = 1.0
    column = 1 if intercept else 0
    for piece in range(len(table)):
        address, width, down, across, size = table[piece]
        rows = pick[first:] if piece < len(table) - 1 else pick[:0]
        address += 0 if len(rows) else first * down
        middles, target = centre[column : column + width], tile[column:]
        if size == 8:
            _copy_piece(address, down, across, 0.0, 8, rows, n_rows, middles, roots, target)
        else:
            single = np.float32(0)
            _copy_piece(address, down, across, single, 4, rows, n_rows, middles, roots, target)
        column += width
    for spare in range(n_rows, n_rows + -n_rows % LANES):
        for each in range(column):
            tile[each, spare] = 0.0


@small_step
def fill_marks(marks: Array, pick: Array, first: int, n_rows: int, start: int) -> None:
    """Write the same numbers as `marks.row_marks` gives."""
    page, own = divmod(start + first, PAGE_ROWS)
    if not len(pick) and own + n_rows <= PAGE_ROWS:
        factor = _scrambled(page) * 2.0**-32 + 1
        for row in range(np.uint64(n_rows)):
            marks[row] = PAGE[np.uint64(own) + row] * factor
        return
    for row in range(n_rows):
        page, own = divmod(start + source_row(pick, first + row), PAGE_ROWS)
        marks[row] = PAGE[own] * (_scrambled(page) * 2.0**-32 + 1)
