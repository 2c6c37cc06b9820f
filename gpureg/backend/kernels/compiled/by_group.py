"""Numba kernels for the sums and the cross-products of each group of a block's rows."""

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled import by_row
from gpureg.backend.kernels.compiled.compiler import inlined, kernel
from gpureg.backend.kernels.compiled.simd import LANES, prefetch
from gpureg.backend.kernels.compiled.tiles import (
    BLOCK,
    cache_lines,
    describe,
    fetch,
    fill,
    new_tile,
    small_step,
    source_row,
    weights_of,
)
from gpureg.backend.kernels.compiled.vectors import aligned, spread, store
from gpureg.backend.place import Array

# A group's sums join its totals after so many rows.
GROUP_RUN = 128
# Rows are sorted by group in batches, with so many for each group if the cells allow.
_ROWS_EACH = 16
_FEWEST_CELLS, _MOST_CELLS = 1 << 15, 1 << 20
_AHEAD = 16


def sums(block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
    _pieces, arguments = describe(block, centre, codes)
    totals = np.zeros((n_groups, block.layout.n_dense))
    _sums(*arguments, _codes(codes), weights_of(block), totals, np.zeros(totals.shape))
    return totals


def grams(block: Block, centre: Array, codes: Array, n_groups: int) -> tuple[Array, ...]:
    """Return each group's cross-products and number of rows, and the marked sums of all rows."""
    _pieces, arguments = describe(block, centre, codes)
    width = block.layout.n_dense
    size = by_row.padded_width(width)
    cells = min(max(_ROWS_EACH * n_groups * size, _FEWEST_CELLS), _MOST_CELLS)
    batch = max(min(max(cells // size, n_groups), block.n_rows), 1)
    found = np.zeros((n_groups, width, width)), np.zeros(n_groups), np.zeros(width)
    _grams(*arguments, _codes(codes), weights_of(block), block.start, batch, *found)
    return found


def add_rows(totals: Array, codes: Array, matrix: Array) -> None:
    assert matrix.shape == (len(codes), totals.shape[1])
    _add_rows(totals, _codes(codes), matrix)


def _codes(codes: Array) -> Array:
    return codes if codes.dtype == np.int32 and codes.flags.carray else codes.astype(np.int32)


@kernel("void(f8[:, ::1], i4[::1], f8[:, :])")
def _add_rows(totals: Array, codes: Array, matrix: Array) -> None:
    base, stride = np.int64(totals.ctypes.data), totals.strides[0]
    for row in range(len(codes)):
        # The totals are far larger than the cache, and are met in any order.
        soon = base + codes[min(row + _AHEAD, len(codes) - 1)] * stride
        prefetch(soon)
        prefetch(soon + stride - 8)
        code = np.uint64(codes[row])
        for column in range(np.uint64(matrix.shape[1])):
            totals[code, column] += matrix[row, column]


@inlined
def _count_row(counts: Array, code: int, sums: Array, earlier: Array) -> None:
    """Rounding errors of one running sum all lean the same way on data with few distinct values."""
    counts[code] += 1
    if counts[code] % GROUP_RUN == 0:
        for cell in range(sums.shape[1]):
            earlier[code, cell] += sums[code, cell]
            sums[code, cell] = 0.0


@inlined
def _add_earlier(counts: Array, sums: Array, earlier: Array) -> None:
    for code in range(len(counts)):
        for cell in range(sums.shape[1] if counts[code] >= GROUP_RUN else 0):
            sums[code, cell] += earlier[code, cell]


@kernel(f"void({BLOCK}, i4[::1], f8[::1], f8[:, ::1], f8[:, ::1])")
def _sums(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, codes: Array,
    factors: Array, sums: Array, earlier: Array,
) -> None:  # fmt: skip
    tile, height = new_tile(len(centre))
    lines, no_weights = cache_lines(table, height), np.empty(0)
    counts = np.zeros(len(sums), np.uint32)
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        fill(tile, table, pick, first, count, intercept, centre, no_weights)
        fetched, ahead = 0, source_row(pick, first + height)
        for row in range(count):
            while fetched * height < len(lines) * row:
                fetched = fetch(lines, fetched, 1, ahead)
            code, factor = (
                np.uint64(codes[first + row]),
                factors[first + row] if len(factors) else 1.0,
            )
            for column in range(len(centre)):
                sums[code, column] += factor * tile[column, row]
            _count_row(counts, code, sums, earlier)
    _add_earlier(counts, sums, earlier)


@small_step
def _sort(codes: Array, size: int, stops: Array, cells: Array) -> None:
    """Give each row its cell in a tile that is in order of the groups, and find where those end."""
    stops[:] = 0
    for code in codes:
        stops[np.uint64(code)] += 1
    total = 0
    for group in range(len(stops)):
        stops[group], total = total, total + stops[group]
    for row in range(len(codes)):
        code = np.uint64(codes[row])
        cells[row] = stops[code] * size
        stops[code] += 1


@small_step
def _move_products(product: Array, gram: Array, marks: Array) -> None:
    """Add the upper triangle to `gram` and the next column to `marks`, and leave zeros."""
    width, size = np.uint64(len(gram)), len(product)
    for i in range(width):
        marks[i] += product[i, width]
        for j in range(i, width):
            gram[i, j] += product[i, j]
    for i in range(size):
        at = i - i % LANES
        while at < size:
            store(product, i * size + at, spread(0.0))
            at += LANES


@kernel(f"void({BLOCK}, i4[::1], f8[::1], i8, i8, f8[:, :, ::1], f8[::1], f8[::1])")
def _grams(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, codes: Array,
    weights: Array, start: int, batch: int, grams: Array, counts: Array, marks: Array,
) -> None:  # fmt: skip
    """Adding each row's products to its group's would read and write those for every row."""
    size, height = by_row.padded_width(len(centre)), by_row.HEIGHT
    tile, product = aligned(batch * size), aligned(size * size).reshape((size, size))
    cells, stops = np.empty(batch, np.int64), np.empty(len(grams), np.int64)
    base, stride, spare = np.int64(tile.ctypes.data), 8 * size, np.empty(height)
    for first in range(0, n_rows, batch):
        count = min(batch, n_rows - first)
        _sort(codes[first : first + count], size, stops, cells)
        for row in range(0, count, height):
            own, at = cells[row : min(row + height, count)], first + row
            by_row.fill_rows(tile, own, table, pick, at, intercept, centre, weights, start, spare)
        done = 0
        for group in range(len(grams)):
            counts[group] += stops[group] - done
            while done < stops[group]:
                run, rows = min(stops[group] - done, GROUP_RUN), base + done * stride
                by_row.add_outer_products(rows, stride, run, product, rows + run * stride, stride)
                _move_products(product, grams[group], marks)
                done += run
    for gram in grams:
        for i in range(np.uint64(len(gram))):
            for j in range(i):
                gram[i, j] = gram[j, i]
