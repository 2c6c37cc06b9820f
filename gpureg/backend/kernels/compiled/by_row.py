"""Numba kernels whose tile is stored by row, and which sum the rows' outer products.

A wide block in C order then needs no transposition, and the sums no folding of their lanes.
"""

from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled.compiler import inlined, kernel
from gpureg.backend.kernels.compiled.simd import LANES, OUTER, add_outers, centred
from gpureg.backend.kernels.compiled.tiled import RUN, settle
from gpureg.backend.kernels.compiled.tiles import (
    BLOCK,
    describe,
    fill_marks,
    small_step,
    source_row,
    weights_of,
)
from gpureg.backend.kernels.compiled.vectors import aligned, load, load_at, spread, store
from gpureg.backend.place import Array

HEIGHT = 128
# On fewer columns, too many of the products lie below the diagonal or past the end of a row.
_NARROWEST = 80


def suits(block: Block) -> bool:
    """Say whether `gram` is quicker here than through a tile that is stored by column."""
    if LANES < 4 or block.layout.n_dense < _NARROWEST:
        return False
    first = block.dense[0]
    (down, across), width = first.strides, first.shape[1]
    # The first piece is nearly all of the block, and fills nearly all of the memory that it spans.
    is_packed = across == first.itemsize and 0 < 4 * down <= 5 * width * across
    return is_packed and width + 8 >= block.layout.n_dense


def gram(block: Block, centre: Array | None, *, marked: bool) -> tuple[Array, Array]:
    """Do as `tiled.gram`."""
    width = block.layout.n_dense
    _pieces, arguments = describe(block, centre)
    size = padded_width(width)
    product = aligned(size * size).reshape(size, size)
    _gram(*arguments, weights_of(block), block.start if marked else -1, product)
    return product[:width, :width], product[:width, width]


@kernel("i8(i8)")
def padded_width(width: int) -> int:
    """Return the length of a tile's row: whole vectors, with room for the mark."""
    return (width // LANES + 1) * LANES


@inlined
def _copy_piece(
    address: int, down: int, across: int, like: Any, size: int, pick: Array, centre: Array,
    roots: Array, cells: Array, tile: Array,
) -> None:  # fmt: skip
    width = len(centre)
    if across == size and width >= LANES:
        for row in range(len(cells)):
            left, cell = address + (pick[row] if len(pick) else row) * down, cells[row]
            root, at = spread(roots[row]), 0
            while at < width:
                # The last vector overlaps the one before, so as not to read past the end.
                at = min(at, width - LANES)
                store(tile, cell + at, (load_at(left + at * size, like) - load(centre, at)) * root)
                at += LANES
        return
    for column in range(width):
        top, middle = address + column * across, centre[column]
        for row in range(len(cells)):
            value = centred(top, (pick[row] if len(pick) else row) * down, like, middle)
            tile[np.uint64(cells[row] + column)] = value * roots[row]


@small_step
def fill_rows(
    tile: Array, cells: Array, table: Array, pick: Array, first: int, intercept: bool,
    centre: Array, weights: Array, start: int, spare: Array,
) -> None:  # fmt: skip
    """Copy a row to each of `cells` of the flat tile, with its mark unless `start` is negative."""
    n_rows, column = len(cells), 1 if intercept else 0
    if start >= 0:
        fill_marks(spare, pick, first, n_rows, start)
        for row in range(n_rows):
            tile[np.uint64(cells[row] + len(centre))] = spare[row]
    roots, own = spare, weights[first:]
    for row in range(n_rows):
        roots[row] = np.sqrt(own[row]) if len(weights) else 1.0
    for row in range(n_rows if intercept else 0):
        tile[np.uint64(cells[row])] = roots[row]
    for piece in range(len(table)):
        address, width, down, across, size = table[piece]
        rows = pick[first:] if piece < len(table) - 1 else pick[:0]
        address += 0 if len(rows) else first * down
        middles, target = centre[column : column + width], tile[column:]
        if size == 8:
            _copy_piece(address, down, across, 0.0, 8, rows, middles, roots, cells, target)
        else:
            single = np.float32(0)
            _copy_piece(address, down, across, single, 4, rows, middles, roots, cells, target)
        column += width


@small_step
def add_outer_products(
    base: int, stride: int, n_rows: int, product: Array, soon: int, down: int
) -> None:
    """Add the rows' products to the upper triangle. Prefetch `down` bytes for each, from `soon`."""
    out, out_stride = np.int64(product.ctypes.data), product.strides[0]
    n_vectors, size = len(product) // LANES, 8 * LANES
    step = down // (n_vectors * (n_vectors + OUTER) // (2 * OUTER)) + 1
    for stop in range(n_vectors, 0, -OUTER):
        for i in range(stop):
            j = max(i, stop - OUTER)
            left, right = base + i * size, base + j * size
            cell = out + i * LANES * out_stride + j * size
            add_outers(left, right, stop - j, stride, n_rows, cell, out_stride, soon, step)
            soon += n_rows * step


@kernel(f"void({BLOCK}, f8[::1], i8, f8[:, ::1])")
def _gram(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, weights: Array,
    start: int, product: Array,
) -> None:  # fmt: skip
    # A stride of an odd number of lines spreads the rows over the cache's sets.
    size = len(product)
    stride = 8 * (-(-size // 8) | 1)
    tile, cells, spare = aligned(HEIGHT * stride), np.arange(HEIGHT) * stride, np.empty(HEIGHT)
    recent = aligned(size * size).reshape((size, size)) if n_rows > RUN * HEIGHT else product
    base, address, down = np.int64(tile.ctypes.data), table[0, 0], table[0, 2]
    for first in range(0, n_rows, HEIGHT):
        count = min(HEIGHT, n_rows - first)
        fill_rows(tile, cells[:count], table, pick, first, intercept, centre, weights, start, spare)
        soon = address + source_row(pick, first + HEIGHT) * down
        add_outer_products(base, 8 * stride, count, recent, soon, down)
        settle(product, recent, len(centre), first, HEIGHT, n_rows)
