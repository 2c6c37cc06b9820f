"""The two block products that dominate every pass, each through the fastest kernel at hand."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from gpureg.backend import cuda, cuda_fused, jit
from gpureg.backend.block import Block, Layout
from gpureg.backend.groups import group_sums
from gpureg.backend.place import HOST, Array, place_of
from gpureg.backend.tile import make_tile

_RUN_ROWS = 256
_FEW_COLUMNS = 8


class Gram(NamedTuple):
    """The cross-products of a tile, kept in parts that grow with the levels, not their square.

    For each coded part, `cross` has its products with the dense columns and `squares` its
    diagonal. `pairs` has the products of every two coded parts.
    """

    dense: Array
    cross: tuple[Array, ...] = ()
    squares: tuple[Array, ...] = ()
    pairs: tuple[Array, ...] = ()


def gram(block: Block, centre: Array | None, *, single: bool = False) -> Gram:
    """Return (Z - centre)' W (Z - centre). `single` allows dense products in float32."""
    if cuda_fused.takes(block.place, block.layout):
        return Gram(cuda_fused.gram(block, centre, single=single))
    kernels = jit.kernels_for(block)
    if kernels:
        return Gram(kernels.gram(block, centre))
    tile = make_tile(block, centre)
    dense = _cross_products(
        block.place.xp.astype(tile.dense, block.place.xp.float32) if single else tile.dense
    )
    if not tile.coded:
        return Gram(dense)
    xp = block.place.xp
    # Each part has one more code than columns, for the rows that are zero throughout.
    sizes = [part.stop - part.start + 1 for part in block.layout.coded]
    parts = [(codes, size, values) for (codes, values), size in zip(tile.coded, sizes, strict=True)]
    cross = tuple(group_sums(codes, size, tile.dense, values) for codes, size, values in parts)
    squares = tuple(
        group_sums(codes, size, xp.expand_dims(values, axis=1), values)
        for codes, size, values in parts
    )
    pairs = tuple(
        xp.reshape(group_sums(a * n_b + b, n_a * n_b, xp.expand_dims(u, axis=1), v), (n_a, n_b))
        for (a, n_a, u), (b, n_b, v) in combinations(parts, 2)
    )
    return Gram(dense, cross, squares, pairs)


def _cross_products(matrix: Array) -> Array:
    """Return `matrix`' `matrix`, summed in short runs of rows.

    On data with few distinct values, the rounding errors of one long running sum all lean the
    same way. The host's BLAS sums in runs by itself, and its blocks are short.
    """
    place, (n_rows, width) = place_of(matrix), matrix.shape
    run = max(_RUN_ROWS, 2 * width)
    count = n_rows // run
    if place is HOST:
        return matrix.mT @ matrix
    if (
        place.is_cupy
        and cuda.tuned()
        and width > cuda_fused.WIDEST
        and matrix.itemsize == 8
        and n_rows
    ):
        return cuda.symmetric_product(matrix)
    xp, whole = place.xp, count * run
    total = (
        place.float64(matrix[whole:, :].mT @ matrix[whole:, :])
        if whole < n_rows
        else place.zeros((width, width))
    )
    if count:
        runs = xp.reshape(matrix[:whole, :], (count, run, width))
        each = place.float64(xp.reshape(runs.mT @ runs, (count, width * width)))
        total += xp.reshape(place.full(count, 1.0) @ each, (width, width))
    return total


def assemble(parts: Gram, layout: Layout) -> Array:
    """Return the cross-products as one matrix, in the order of the columns of Z."""
    if not layout.coded:
        return parts.dense
    place = place_of(parts.dense)
    whole = place.zeros((layout.n_columns + 1,) * 2)

    def put(rows: slice, columns: slice, values: Array) -> None:
        whole[rows, columns] = values
        whole[columns, rows] = values.mT

    for rows, own_rows in layout.dense_runs:
        for columns, own_columns in layout.dense_runs:
            whole[rows, columns] = parts.dense[own_rows, own_columns]
        for part, cross in zip(layout.coded, parts.cross, strict=True):
            put(part, rows, cross[:-1, own_rows])
    for (first, second), pair in zip(combinations(layout.coded, 2), parts.pairs, strict=True):
        put(first, second, pair[:-1, :-1])
    cells, step = place.xp.reshape(whole, (-1,)), layout.n_columns + 2
    for part, squares in zip(layout.coded, parts.squares, strict=True):
        cells[part.start * step : part.stop * step : step] = squares[:-1, 0]
    return place.xp.reshape(cells, whole.shape)


def times(block: Block, centre: Array | None, matrix: Array) -> Array:
    """Return (Z - centre) `matrix`, without the weights."""
    if matrix.shape[1] <= cuda_fused.MOST_OUTPUTS and cuda_fused.takes(block.place, block.layout):
        return cuda_fused.times(block, centre, matrix)
    kernels = jit.kernels_for(block)
    if kernels:
        return kernels.times(block, centre, matrix)
    return make_tile(block._replace(weights=None), centre).times(matrix)


def sums_by(block: Block, centre: Array, codes: Array, n_groups: int, factors: Array) -> Array:
    """Sum the rows of Z - centre, each times its entry of `factors`, by their codes."""
    kernels = jit.kernels_for(block)
    if kernels:
        return kernels.group_sums(block, centre, codes, n_groups, factors)
    return make_tile(block._replace(weights=None), centre).group_sums(codes, n_groups, factors)


def transposed_times(block: Block, centre: Array, matrix: Array) -> Array:
    """Return (Z - centre)' `matrix`, without the weights."""
    kernels = jit.kernels_for(block)
    if kernels and matrix.shape[1] <= _FEW_COLUMNS:
        return kernels.transposed_times(block, centre, matrix)
    return make_tile(block._replace(weights=None), centre).transposed_times(matrix)


def column_sums(block: Block, centre: Array, factors: Array) -> Array:
    """Return the sum of the rows of Z - centre, each times its entry of `factors`."""
    return transposed_times(block, centre, factors[:, None])[:, 0]


def grams_by(block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
    """Return (Z - centre)' W (Z - centre) over the rows with each code."""
    kernels = jit.kernels_for(block)
    if kernels:
        return kernels.group_grams(block, centre, codes, n_groups)
    rows = make_tile(block, centre).expanded()
    rows = np.ascontiguousarray(rows) if block.place is HOST else rows
    return block.place.xp.stack(
        [group_sums(codes, n_groups, rows, rows[:, j]) for j in range(rows.shape[1])], axis=1
    )


def matrix_gram(matrix: Array, weights: Array | None) -> Array:
    """Return `matrix`' W `matrix`."""
    n_rows, width = matrix.shape
    block = Block(
        place_of(matrix),
        Layout(width - 1, intercept=False),
        n_rows,
        dense=(matrix[:, :-1],),
        response=matrix[:, -1],
        weights=weights,
    )
    return gram(block, None).dense


def weight_totals(block: Block) -> tuple[Array, Array]:
    """Return the number of rows with a positive weight, and the sum of those weights' logs."""
    if block.weights is None:
        return block.n_rows, 0.0
    kernels = jit.kernels_for(block)
    if kernels:
        return kernels.weight_totals(block.weights)
    counted, logs = map(block.place.xp.sum, block.weight_tallies())
    return counted, logs


def row_dots(first: Array, second: Array) -> Array:
    """Return the dot product of each row of `first` with the same row of `second`."""
    place = place_of(first)
    if place is HOST:
        # vecdot calls BLAS once for each row, and that is slow on the rows of a block.
        return (
            np.einsum("...j,...j", first, second) if first.size > 1000 else np.vecdot(first, second)
        )
    return (first * second) @ place.full(first.shape[-1], 1.0)
