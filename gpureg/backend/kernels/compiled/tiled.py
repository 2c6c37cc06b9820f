"""The Numba kernels for a block's cross-products, and for its product with a matrix.

They work on the tiles of `tiles`, or hand a product with few vectors to `thin`.
"""

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled import thin
from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.compiled.simd import (
    LANES,
    LONG,
    SHORT,
    add_last_dots,
    add_upper_dots,
    combine_columns,
)
from gpureg.backend.kernels.compiled.tiles import (
    BLOCK,
    NO_WEIGHTS,
    RUN_LINES,
    cache_lines,
    describe,
    fetch,
    fill,
    fill_marks,
    new_tile,
    plain,
    small_step,
    source_row,
    weights_of,
)
from gpureg.backend.kernels.compiled.vectors import aligned, load, spread, store
from gpureg.backend.place import Array

# The rows that one call of `combine_columns` writes. A tile's height is a multiple of it.
_STRIP = LONG * LANES
# This many tile columns fit in the second-level cache. It is a multiple of SHORT and of LONG.
_PANEL = 144
# Tiles whose products are summed before they join the total.
RUN = 24
# A product with up to this many columns is quicker without a tile.
_THIN = 2


def gram(block: Block, centre: Array | None, *, marked: bool) -> tuple[Array, Array]:
    """Return the cross-products and, if `marked`, the products of the columns with the marks."""
    width = block.layout.n_dense
    _pieces, arguments = describe(block, centre)
    product = np.zeros((width + LONG,) * 2)
    _gram(*arguments, weights_of(block), block.start if marked else -1, product)
    return product[:width, :width], product[:width, width]


def times(block: Block, centre: Array | None, matrix: Array) -> Array:
    n_outputs = matrix.shape[1]
    _pieces, arguments = describe(block, centre)
    if n_outputs <= _THIN:
        out = np.empty((n_outputs, block.n_rows))
        thin.multiply(*arguments, np.array(matrix.T, dtype=np.float64, order="C"), out, False)
        return out.T
    out = _outputs(n_outputs + -n_outputs % SHORT, block)
    _times(*arguments, plain(matrix), 0, out)
    return out[:n_outputs, : block.n_rows].T


def spread_times(block: Block, centre: Array, matrix: Array, n_whitened: int) -> Array:
    """Do as `times`, with the first `n_whitened` columns replaced by the sum of their squares."""
    _pieces, arguments = describe(block, centre)
    out = _outputs(1 + matrix.shape[1] - n_whitened, block)
    _times(*arguments, plain(matrix), n_whitened, out)
    return out[:, : block.n_rows].T


def _outputs(count: int, block: Block) -> Array:
    length = block.n_rows + -block.n_rows % _STRIP + 8
    return np.empty((count, length))


def transposed_times(block: Block, centre: Array, matrix: Array) -> Array:
    """Return `matrix`' (Z - centre)."""
    _pieces, arguments = describe(block, centre, matrix)
    out = np.zeros((matrix.shape[1], block.layout.n_dense))
    thin.multiply(*arguments, out, plain(matrix.T), True)
    return out


def score_sums(block: Block, centre: Array, coef: Array, *, is_logistic: bool) -> Array:
    block.check_lengths()
    y, sums = plain(block.response), np.zeros(block.layout.n_dense)
    _pieces, arguments = describe(block._replace(response=y, offset=None), centre)
    offset = NO_WEIGHTS if block.offset is None else plain(block.offset)
    thin.add_scores(*arguments, plain(coef), y, weights_of(block), offset, is_logistic, sums)
    return sums


@small_step
def add_products(
    tile: Array, width: int, count: int, marked: bool, lines: Array, ahead: int, product: Array
) -> None:
    """Add the tile's cross-products to the upper triangle, and prefetch the rows from `ahead`."""
    n_blocks = -(-width // LONG)
    n_calls = n_blocks * (n_blocks + 1) * LONG // (2 * SHORT)
    base, stride = np.int64(tile.ctypes.data), tile.strides[0]
    out, out_stride = np.int64(product.ctypes.data), product.strides[0]
    fetched, due, count = 0, 0, count + -count % LANES
    # The lines of a run for each vector of rows, in 1024ths.
    share = 1024 * RUN_LINES * LANES // count
    for panel in range(0, width, _PANEL):
        for j in range(panel, width, LONG):
            for i in range(panel, min(panel + _PANEL, j + LONG, width), SHORT):
                # The runs are spread evenly over the calls, which fetch one as they multiply.
                soon, step, due = base, 0, min(due + len(lines), n_calls * len(lines))
                while (fetched + 1) * n_calls < due:
                    fetched = fetch(lines, fetched, 1, ahead)
                if fetched * n_calls < due:
                    soon = lines[fetched, 0] + ahead * lines[fetched, 1]
                    step, fetched = lines[fetched, 2] * share >> 10, fetched + 1
                short, long = base + i * stride, base + j * stride
                cell = out + i * out_stride + 8 * j
                add_upper_dots(short, long, stride, count, cell, out_stride, soon, step)
    # The last block of columns has room for the marks, unless it is full.
    for i in range(0, width if marked and width % LONG == 0 else 0, SHORT):
        cell, last = out + i * out_stride + 8 * width, base + width * stride
        add_last_dots(base + i * stride, last, stride, count, cell, out_stride)


@small_step
def settle(product: Array, recent: Array, width: int, first: int, height: int, n_rows: int) -> None:
    """After a run of tiles, move `recent` to `product`. After the last, fill the lower triangle.

    Summing in two stages keeps the rounding error of a long block near one unit.
    """
    is_last = first + height >= n_rows
    if n_rows > RUN * height and (first // height % RUN == 0 or is_last):
        for i in range(width):
            for j in range(i, width + 1):
                product[i, j] += recent[i, j]
                recent[i, j] = 0.0
    for top in range(0, width if is_last else 0, 16):
        for j in range(top, width):
            for i in range(top, min(top + 16, j)):
                product[j, i] = product[i, j]


@kernel(f"void({BLOCK}, f8[::1], i8, f8[:, ::1])")
def _gram(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, weights: Array,
    start: int, product: Array,
) -> None:  # fmt: skip
    """Unless `start` is negative, the marks of the rows from there are one more column."""
    width = len(centre)
    tile, height = new_tile(width)
    lines = cache_lines(table, height)
    recent = np.zeros_like(product) if n_rows > RUN * height else product
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        fill(tile, table, pick, first, count, intercept, centre, weights)
        if start >= 0:
            fill_marks(tile[width], pick, first, count, start)
        ahead = source_row(pick, first + height)
        add_products(tile, width, count, start >= 0, lines, ahead, recent)
        settle(product, recent, width, first, height, n_rows)


@small_step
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


@kernel(f"void({BLOCK}, f8[:, ::1], i8, f8[:, ::1])")
def _times(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, matrix: Array,
    n_squared: int, out: Array,
) -> None:  # fmt: skip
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
    tile, height = new_tile(width)
    lines = cache_lines(table, height)
    n_calls = n_groups * height // _STRIP
    base, stride = np.int64(tile.ctypes.data), tile.strides[0]
    scratch = aligned(n_groups * SHORT * _STRIP).reshape((-1, _STRIP))
    products = scratch if n_squared else out
    target, out_stride = np.int64(products.ctypes.data), products.strides[0]
    no_weights = np.empty(0)
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        fill(tile, table, pick, first, count, intercept, centre, no_weights)
        fetched, due, ahead = 0, 0, source_row(pick, first + height)
        for strip in range(0, count, _STRIP):
            top = target if n_squared else target + 8 * (first + strip)
            for group in range(n_groups):
                due += len(lines)
                while fetched * n_calls < due:
                    fetched = fetch(lines, fetched, 1, ahead)
                own = np.int64(factors.ctypes.data) + group * factors.strides[0]
                cell = top + group * SHORT * out_stride
                combine_columns(base + 8 * strip, stride, used[group], own, cell, out_stride)
            if n_squared:
                _keep_squares(scratch, n_squared, out, first + strip)
