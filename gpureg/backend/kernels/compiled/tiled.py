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
    add_last_dots,
    add_upper_dots,
    centred,
    combine_columns,
    copy_pairs,
    prefetch,
)
from gpureg.backend.kernels.compiled.vectors import aligned, load, spread, store
from gpureg.backend.kernels.marks import PAGE, PAGE_ROWS, scrambled
from gpureg.backend.place import Array

_LINE = 64
_RUN_LINES = 16
# The rows that one call of `combine_columns` writes. A tile's height is a multiple of it.
_STRIP = LONG * LANES
# This many tile columns fit in the second-level cache. It is a multiple of SHORT and of LONG.
_PANEL = 144
# Tiles whose products are summed before they join the total.
_RUN = 24
# A product with up to this many columns is quicker without a tile.
_THIN = 2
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
    out = _outputs(n_outputs + -n_outputs % SHORT, block)
    _times(*arguments, _plain(matrix), 0, out)
    return out[:n_outputs, : block.n_rows].T


def spread_times(block: Block, centre: Array, matrix: Array, n_whitened: int) -> Array:
    """Do as `times`, with the first `n_whitened` columns replaced by the sum of their squares."""
    _pieces, arguments = _describe(block, centre)
    out = _outputs(1 + matrix.shape[1] - n_whitened, block)
    _times(*arguments, _plain(matrix), n_whitened, out)
    return out[:, : block.n_rows].T


def _outputs(count: int, block: Block) -> Array:
    length = block.n_rows + -block.n_rows % _STRIP + 8
    return np.empty((count, length))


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


def _weights(block: Block) -> Array:
    return _NO_WEIGHTS if block.weights is None else _plain(block.weights)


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
    """List the first tile's rows in runs of `_RUN_LINES` cache lines.

    A run has its address, the distance to the next row, and that between its lines.
    """
    most = (table[:, 1].sum() + 2 * len(table)) * (height // _RUN_LINES + 1)
    runs, count, whole = np.empty((most, 3), np.int64), 0, _RUN_LINES * _LINE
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
                runs[count, 0] = start + each * apart + run * _RUN_LINES * step
                runs[count, 1], runs[count, 2] = down, step
                count += 1
    return runs[:count]


@_step
def _fetch(lines: Array, done: int, count: int, row: int) -> int:
    """Prefetch `count` more runs of lines of the tile that starts at `row`."""
    stop = min(done + count, len(lines))
    for run in range(np.uint64(done), np.uint64(stop)):
        start, step = lines[run, 0] + row * lines[run, 1], lines[run, 2]
        for line in range(_RUN_LINES):
            prefetch(start + line * step)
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
def _fill_marks(marks: Array, pick: Array, first: int, n_rows: int, start: int) -> None:
    """Write the same numbers as `marks.row_marks` gives."""
    page, own = divmod(start + first, PAGE_ROWS)
    if not len(pick) and own + n_rows <= PAGE_ROWS:
        factor = _scrambled(page) * 2.0**-32 + 1
        for row in range(np.uint64(n_rows)):
            marks[row] = PAGE[np.uint64(own) + row] * factor
        return
    for row in range(n_rows):
        page, own = divmod(start + _source_row(pick, first + row), PAGE_ROWS)
        marks[row] = PAGE[own] * (_scrambled(page) * 2.0**-32 + 1)


@_step
def _add_products(
    tile: Array, width: int, count: int, marked: bool, lines: Array, ahead: int, product: Array
) -> None:
    """Add the tile's cross-products to the upper triangle, and prefetch the rows from `ahead`."""
    n_calls = max(1, width * (width + LONG) // (2 * SHORT * LONG))
    # A call fetches a run as it multiplies. There may be calls to spare, or runs.
    every, further = max(n_calls // max(len(lines), 1), 1), (len(lines) - 1) // n_calls
    base, stride = np.int64(tile.ctypes.data), tile.strides[0]
    out, out_stride = np.int64(product.ctypes.data), product.strides[0]
    fetched, waited, count = 0, 0, count + -count % LANES
    share = 1024 * _RUN_LINES * LANES // count
    for panel in range(0, width, _PANEL):
        for j in range(panel, width, LONG):
            for i in range(panel, min(panel + _PANEL, j + LONG, width), SHORT):
                soon, step, waited = base, 0, waited + 1
                if waited >= every and fetched < len(lines):
                    soon = lines[fetched, 0] + ahead * lines[fetched, 1]
                    step, waited = lines[fetched, 2] * share >> 10, 0
                    fetched = _fetch(lines, fetched + 1, further, ahead)
                short, cell = base + i * stride, out + i * out_stride + 8 * j
                add_upper_dots(
                    short, base + j * stride, stride, count, cell, out_stride, soon, step
                )
    # The last block of columns has room for the marks, unless it is full.
    for i in range(0, width if marked and width % LONG == 0 else 0, SHORT):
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
            _fill_marks(tile[width], pick, first, count, start)
        ahead = _source_row(pick, first + height)
        _add_products(tile, width, count, start >= 0, lines, ahead, recent)
        _settle(product, recent, width, first, height, n_rows)


@_step
def _keep_squares(strip: Array, n_squared: int, out: Array, first: int) -> None:
    """Write the sum of the squares of the strip's first rows, and then its other rows."""
    for at in range(0, _STRIP, LANES):
        total = spread(0.0)
        for row in range(n_squared):
            values = load(strip, row * _STRIP + at)
            total = total + values * values
        store(out, first + at, total)
        for row in range(1, len(out)):
            values = load(strip, (n_squared + row - 1) * _STRIP + at)
            store(out, row * out.shape[1] + first + at, values)


@kernel(f"void({_BLOCK}, f8[:, ::1], i8, f8[:, ::1])")
def _times(
    table: Array,
    pick: Array,
    n_rows: int,
    intercept: bool,
    centre: Array,
    matrix: Array,
    n_squared: int,
    out: Array,
) -> None:
    width, n_outputs = matrix.shape
    n_groups = -(-n_outputs // SHORT)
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
    n_calls = n_groups * height // _STRIP
    base, stride = np.int64(tile.ctypes.data), tile.strides[0]
    scratch = aligned(n_groups * SHORT * _STRIP).reshape((-1, _STRIP))
    products = scratch if n_squared else out
    target, out_stride = np.int64(products.ctypes.data), products.strides[0]
    no_weights = np.empty(0)
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        _fill(tile, table, pick, first, count, intercept, centre, no_weights)
        fetched, due, ahead = 0, 0, _source_row(pick, first + height)
        for strip in range(0, count, _STRIP):
            top = target if n_squared else target + 8 * (first + strip)
            for group in range(n_groups):
                due += len(lines)
                while fetched * n_calls < due:
                    fetched = _fetch(lines, fetched, 1, ahead)
                own = np.int64(factors.ctypes.data) + group * factors.strides[0]
                cell = top + group * SHORT * out_stride
                combine_columns(base + 8 * strip, stride, used[group], own, cell, out_stride)
            if n_squared:
                _keep_squares(scratch, n_squared, out, first + strip)
