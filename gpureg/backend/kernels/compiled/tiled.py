"""Numba kernels that convert, centre, weight and multiply a block in one read of its memory.

A block is described to them by a table of addresses and strides, so one compiled version serves
both memory orders, views, float32 and the separate columns of a frame. They copy a few hundred
rows at a time into a tile that stays in cache, stored by column, and while they multiply that
tile they prefetch the next.
"""

from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled import thin
from gpureg.backend.kernels.compiled.compiler import inlined, kernel
from gpureg.backend.kernels.compiled.simd import (
    LANES,
    LONG,
    SHORT,
    add_dots,
    add_last_dots,
    centred,
    combine_columns,
    copy_pairs,
    prefetch,
)
from gpureg.backend.kernels.compiled.vectors import aligned, load, spread, store
from gpureg.backend.kernels.marks import PAGE, PAGE_ROWS, scrambled
from gpureg.backend.place import Array

_LINE = 64
# The rows that one call of `combine_columns` writes. A tile's height is a multiple of it.
_STRIP = LONG * LANES
# This many tile columns fit in the second-level cache. It is a multiple of SHORT and of LONG.
_PANEL = 144
# Tiles whose products are summed before they join the total.
_RUN = 24
# A product with up to this many columns is quicker without a tile.
_THIN = 2
# A group's sums join its totals after so many rows.
_GROUP_RUN = 128
_DIRECT = (np.dtype(np.float64), np.dtype(np.float32))
_NO_WEIGHTS = np.empty(0)
_EVERY_ROW = np.empty(0, np.int64)

_scrambled = inlined(scrambled)
# Counting references to the views that a small step makes would take a tenth of its time.
_step = kernel(_nrt=False)
_BLOCK = thin._BLOCK


def gram(block: Block, centre: Array | None, *, marked: bool) -> tuple[Array, Array]:
    """Return the cross-products and, if `marked`, the products of the columns with the marks."""
    width = block.layout.n_dense
    _pieces, arguments = _describe(block, centre)
    product = np.zeros((width + LONG,) * 2)
    _gram(*arguments, _weights(block), block.start if marked else -1, product)
    return product[:width, :width], product[:width, width]


def times(block: Block, centre: Array | None, matrix: Array) -> Array:
    n_outputs = matrix.shape[1]
    _pieces, arguments = _describe(block, centre)
    if n_outputs <= _THIN:
        out = np.empty((n_outputs, block.n_rows))
        thin.multiply(*arguments, np.array(matrix.T, dtype=np.float64, order="C"), out, False)
        return out.T
    out = np.empty((n_outputs + -n_outputs % SHORT, block.n_rows + -block.n_rows % _STRIP + 8))
    _times(*arguments, _plain(matrix), out)
    return out[:n_outputs, : block.n_rows].T


def transposed_times(block: Block, centre: Array, matrix: Array) -> Array:
    """Return `matrix`' (Z - centre)."""
    _pieces, arguments = _describe(block, centre, matrix)
    out = np.zeros((matrix.shape[1], block.layout.n_dense))
    thin.multiply(*arguments, out, _plain(matrix.T), True)
    return out


def score_sums(block: Block, centre: Array, coef: Array, *, is_logistic: bool) -> Array:
    block.check_lengths()
    y, sums = _plain(block.response), np.zeros(block.layout.n_dense)
    _pieces, arguments = _describe(block._replace(response=y, offset=None), centre)
    offset = _NO_WEIGHTS if block.offset is None else _plain(block.offset)
    thin.add_scores(*arguments, _plain(coef), y, _weights(block), offset, is_logistic, sums)
    return sums


def group_sums(block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
    _pieces, arguments = _describe(block, centre, codes)
    sums = np.zeros((n_groups, block.layout.n_dense))
    _group_sums(*arguments, _codes(codes), _weights(block), sums, np.zeros(sums.shape))
    return sums


def group_grams(block: Block, centre: Array, codes: Array, n_groups: int) -> tuple[Array, ...]:
    """Return each group's cross-products and number of rows, and the marked sums of all rows."""
    _pieces, arguments = _describe(block, centre, codes)
    width = block.layout.n_dense
    # Each run has the products of the columns with those a fixed distance on, around the end.
    run, column = width + -width % LANES, np.arange(width)
    length = (width // 2 + 1) * run
    sums = aligned(n_groups * length).reshape(n_groups, length)
    earlier = np.zeros(sums.shape)
    counts, marks = np.zeros(n_groups, np.uint32), np.zeros(width)
    _group_grams(
        *arguments, _codes(codes), _weights(block), block.start, sums, earlier, counts, marks
    )
    distance = (column - column[:, None]) % width
    cells = np.minimum(distance * run + column[:, None], distance.T * run + column)
    return np.take(sums, cells, axis=1), counts.astype(np.float64), marks


def weight_totals(weights: Array) -> tuple[int, float]:
    return _weight_totals(_plain(weights))


def _weights(block: Block) -> Array:
    return _NO_WEIGHTS if block.weights is None else _plain(block.weights)


def _codes(codes: Array) -> Array:
    return codes if codes.dtype == np.int32 and codes.flags.carray else codes.astype(np.int32)


def _plain(array: Array) -> Array:
    """Return the one kind of array that the kernels are compiled for."""
    ready = array.dtype == np.float64 and array.flags.carray
    return array if ready else np.array(array, dtype=np.float64, order="C")


def _describe(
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
        np.zeros(block.layout.n_dense) if centre is None else _plain(centre),
    )


@kernel()
def _new_tile(width: int) -> tuple[Array, int]:
    """Return a zeroed, aligned tile with spare columns, and the rows that it takes at a time."""
    height = 128 if width <= 128 else 256
    # A stride of an odd number of lines spreads the columns over the cache's sets.
    stride = height + 8
    return aligned((width + LONG + 1) * stride).reshape((-1, stride)), height


@kernel()
def _cache_lines(table: Array, height: int) -> Array:
    """List the cache lines of the first tile's rows, each with its distance to the next row."""
    lines = np.empty((table[:, 1].sum() * (height // 8 + 1) + height * len(table), 2), np.int64)
    count = 0
    for piece in range(len(table)):
        address, width, down, across, size = table[piece]
        if down == size:
            runs, step, length = width, across, height * size
        elif across == size or width == 1:
            runs, step, length = height, down, width * size
            if 0 < down <= length + _LINE:
                runs, length = 1, height * down
        else:
            continue
        for run in range(runs):
            for byte in range(0, length, _LINE):
                if count < len(lines):
                    lines[count, 0] = address + run * step + byte
                    lines[count, 1] = down
                    count += 1
    return lines[:count]


@_step
def _fetch(lines: Array, done: int, count: int, row: int) -> int:
    """Prefetch `count` more lines of the tile that starts at `row`."""
    stop = min(done + count, len(lines))
    for line in range(np.uint64(done), np.uint64(stop)):
        prefetch(lines[line, 0] + row * lines[line, 1])
    return stop


@_step
def _source_row(pick: Array, row: int) -> int:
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


@_step
def _fill(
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


@_step
def _fill_marks(tile: Array, column: int, pick: Array, first: int, n_rows: int, start: int) -> None:
    """Write the same numbers as `marks.row_marks` gives."""
    page, own = divmod(start + first, PAGE_ROWS)
    if not len(pick) and own + n_rows <= PAGE_ROWS:
        factor = _scrambled(page) * 2.0**-32 + 1
        for row in range(np.uint64(n_rows)):
            tile[column, row] = PAGE[np.uint64(own) + row] * factor
        return
    for row in range(n_rows):
        page, own = divmod(start + _source_row(pick, first + row), PAGE_ROWS)
        tile[column, row] = PAGE[own] * (_scrambled(page) * 2.0**-32 + 1)


@_step
def _add_products(
    tile: Array, width: int, count: int, marked: bool, lines: Array, ahead: int, product: Array
) -> None:
    """Add the tile's cross-products to the upper triangle, and prefetch the rows from `ahead`."""
    per_call = len(lines) // max(1, width * (width + LONG) // (2 * SHORT * LONG)) + 1
    base, stride = np.int64(tile.ctypes.data), tile.strides[0]
    out, out_stride = np.int64(product.ctypes.data), product.strides[0]
    fetched, count = 0, count + -count % LANES
    for panel in range(0, width, _PANEL):
        for j in range(panel, width, LONG):
            for i in range(panel, min(panel + _PANEL, j + LONG, width), SHORT):
                fetched = _fetch(lines, fetched, per_call, ahead)
                cell = out + i * out_stride + 8 * j
                add_dots(base + i * stride, base + j * stride, stride, count, cell, out_stride)
    # The last block of columns has room for the marks, unless it is full.
    for i in range(0, width if marked and width % LONG == 0 else 0, SHORT):
        fetched = _fetch(lines, fetched, per_call, ahead)
        cell, last = out + i * out_stride + 8 * width, base + width * stride
        add_last_dots(base + i * stride, last, stride, count, cell, out_stride)


@_step
def _settle(
    product: Array, recent: Array, width: int, first: int, height: int, n_rows: int
) -> None:
    """After a run of tiles, move `recent` to `product`. After the last, fill the lower triangle.

    Summing in two stages keeps the rounding error of a long block near one unit.
    """
    is_last = first + height >= n_rows
    if n_rows > _RUN * height and (first // height % _RUN == 0 or is_last):
        for i in range(width):
            for j in range(i, width + 1):
                product[i, j] += recent[i, j]
                recent[i, j] = 0.0
    for top in range(0, width if is_last else 0, 16):
        for j in range(top, width):
            for i in range(top, min(top + 16, j)):
                product[j, i] = product[i, j]


@kernel(f"void({_BLOCK}, f8[::1], i8, f8[:, ::1])")
def _gram(
    table: Array,
    pick: Array,
    n_rows: int,
    intercept: bool,
    centre: Array,
    weights: Array,
    start: int,
    product: Array,
) -> None:
    """Unless `start` is negative, the marks of the rows from there are one more column."""
    width = len(centre)
    tile, height = _new_tile(width)
    lines = _cache_lines(table, height)
    recent = np.zeros_like(product) if n_rows > _RUN * height else product
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        _fill(tile, table, pick, first, count, intercept, centre, weights)
        if start >= 0:
            _fill_marks(tile, width, pick, first, count, start)
        ahead = _source_row(pick, first + height)
        _add_products(tile, width, count, start >= 0, lines, ahead, recent)
        _settle(product, recent, width, first, height, n_rows)


@kernel(f"void({_BLOCK}, f8[:, ::1], f8[:, ::1])")
def _times(
    table: Array,
    pick: Array,
    n_rows: int,
    intercept: bool,
    centre: Array,
    matrix: Array,
    out: Array,
) -> None:
    width, n_outputs = matrix.shape
    n_groups = len(out) // SHORT
    factors = np.zeros((n_groups, width, SHORT))
    # Trailing zeros are skipped, which halves the work for a triangular matrix.
    used = np.zeros(n_groups, np.int64)
    for row in range(width):
        for column in range(n_outputs):
            if matrix[row, column] != 0:
                factors[column // SHORT, row, column % SHORT] = matrix[row, column]
                used[column // SHORT] = row + 1
    # The last outputs read every column, so that a NaN in any of them shows.
    used[-1] = width
    tile, height = _new_tile(width)
    lines = _cache_lines(table, height)
    per_call = len(lines) // (n_groups * height // _STRIP) + 1
    base, stride = np.int64(tile.ctypes.data), tile.strides[0]
    target, out_stride = np.int64(out.ctypes.data), out.strides[0]
    no_weights = np.empty(0)
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        _fill(tile, table, pick, first, count, intercept, centre, no_weights)
        fetched, ahead = 0, _source_row(pick, first + height)
        for strip in range(0, count, _STRIP):
            for group in range(n_groups):
                fetched = _fetch(lines, fetched, per_call, ahead)
                own = np.int64(factors.ctypes.data) + group * factors.strides[0]
                cell = target + group * SHORT * out_stride + 8 * (first + strip)
                combine_columns(base + 8 * strip, stride, used[group], own, cell, out_stride)


@inlined
def _count_row(counts: Array, code: int, sums: Array, earlier: Array) -> None:
    """Rounding errors of one running sum all lean the same way on data with few distinct values."""
    counts[code] += 1
    if counts[code] % _GROUP_RUN == 0:
        for cell in range(sums.shape[1]):
            earlier[code, cell] += sums[code, cell]
            sums[code, cell] = 0.0


@inlined
def _add_earlier(counts: Array, sums: Array, earlier: Array) -> None:
    for code in range(len(counts)):
        for cell in range(sums.shape[1] if counts[code] >= _GROUP_RUN else 0):
            sums[code, cell] += earlier[code, cell]


@kernel(f"void({_BLOCK}, i4[::1], f8[::1], f8[:, ::1], f8[:, ::1])")
def _group_sums(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, codes: Array,
    factors: Array, sums: Array, earlier: Array,
) -> None:  # fmt: skip
    tile, height = _new_tile(len(centre))
    lines, no_weights = _cache_lines(table, height), np.empty(0)
    counts = np.zeros(len(sums), np.uint32)
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        _fill(tile, table, pick, first, count, intercept, centre, no_weights)
        fetched, ahead = 0, _source_row(pick, first + height)
        for row in range(count):
            fetched = _fetch(lines, fetched, len(lines) // height + 1, ahead)
            code, factor = (
                np.uint64(codes[first + row]),
                factors[first + row] if len(factors) else 1.0,
            )
            for column in range(len(centre)):
                sums[code, column] += factor * tile[column, row]
            _count_row(counts, code, sums, earlier)
    _add_earlier(counts, sums, earlier)


@_step
def _add_rotations(
    rows: Array, width: int, codes: Array, count: int, sums: Array, earlier: Array, counts: Array
) -> None:
    run, length, base = width + -width % LANES, sums.shape[1], np.int64(sums.ctypes.data)
    for row in range(count):
        group = np.int64(codes[np.uint64(row)]) * length
        soon = base + 8 * length * np.int64(codes[np.uint64(min(row + 16, len(codes) - 1))])
        for at in range(0, run, LANES):
            source, cell = 2 * run * row + at, at
            values = load(rows, source)
            while cell < length:
                prefetch(soon + 8 * cell)
                store(sums, group + cell, load(sums, group + cell) + values * load(rows, source))
                source, cell = source + 1, cell + run
        _count_row(counts, np.uint64(codes[np.uint64(row)]), sums, earlier)


@kernel(f"void({_BLOCK}, i4[::1], f8[::1], i8, f8[:, ::1], f8[:, ::1], u4[::1], f8[::1])")
def _group_grams(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, codes: Array,
    weights: Array, start: int, sums: Array, earlier: Array, counts: Array, marks: Array,
) -> None:  # fmt: skip
    """Add each row's products to its group's runs, as `group_grams` lays them out."""
    width = len(centre)
    tile, height = _new_tile(width)
    run, marked = width + -width % LANES, aligned(width * LANES)
    # Each row is written twice over, so that every rotation of it is a run of memory.
    rows = aligned(height * 2 * run)
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        _fill(tile, table, pick, first, count, intercept, centre, weights)
        _fill_marks(tile, width, pick, first, count, start)
        for j in range(width):
            total = spread(0.0)
            for at in range(0, count, LANES):
                own, mark = j * tile.shape[1] + at, width * tile.shape[1] + at
                total = total + load(tile, own) * load(tile, mark)
            store(marked, j * LANES, load(marked, j * LANES) + total)
        for j in range(width + width // 2):
            column = tile[j % width]
            for row in range(np.uint64(count)):
                rows[np.uint64(2 * run) * row + np.uint64(j)] = column[row]
        _add_rotations(rows, width, codes[first:], count, sums, earlier, counts)
    for cell in range(len(marked)):
        marks[cell // LANES] += marked[cell]
    _add_earlier(counts, sums, earlier)


@kernel("Tuple((i8, f8))(f8[::1])", fastmath={"reassoc"})
def _weight_totals(weights: Array) -> tuple[int, float]:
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
