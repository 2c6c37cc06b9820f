"""Numba kernels for all the coded columns of a block at once."""

from itertools import accumulate, pairwise

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.compiled.simd import LANES, LONG, copy_pairs
from gpureg.backend.kernels.compiled.tiled import (
    _BLOCK,
    _RUN,
    _add_products,
    _cache_lines,
    _describe,
    _fill,
    _fill_marks,
    _new_tile,
    _plain,
    _settle,
    _source_row,
    _step,
    _weights,
)
from gpureg.backend.kernels.compiled.vectors import aligned, load, spread, store
from gpureg.backend.kernels.marks import LINEAR
from gpureg.backend.kernels.portable import Gram
from gpureg.backend.place import Array

_NO_VALUES = np.empty((0, 0))


def gram(block: Block, centre: Array, *, marked: bool) -> Gram:
    """Return all the cross-products from one read of the rows. `centre` is for the dense columns.

    Each level has one row of sums: with the dense columns, the marks, itself and later parts.
    """
    width, sizes = block.layout.n_dense, block.layout.coded_sizes
    _pieces, arguments = _describe(
        block.dense_part(), centre, *(part.codes for part in block.coded)
    )
    padded = width + 1 + -(width + 1) % LANES
    lengths = [padded + 1 + sum(sizes[i + 1 :]) for i in range(len(sizes))]
    lengths = [length + -length % LANES for length in lengths]
    starts = [0, *accumulate(n * length for n, length in zip(sizes, lengths, strict=True))]
    sums, shapes = aligned(starts[-1]), np.array([starts[:-1], sizes, lengths])
    start, (codes, values) = block.start if marked else -1, _stacked(block)
    earlier, product = np.zeros(len(sums)), np.zeros((width + LONG,) * 2)
    _gram(*arguments, _weights(block), start, codes, values, shapes, sums, earlier, product)
    tables = [sums[a:b].reshape(n, -1) for a, b, n in zip(starts, starts[1:], sizes, strict=False)]
    pairs = []
    for i, table in enumerate(tables):
        edges = list(accumulate(sizes[i + 1 :], initial=padded + 1))
        pairs += [table[:, a:b] for a, b in pairwise(edges)]
    squares = padded if len(values) or not block.layout.intercept else 0
    return Gram(
        product[:width, :width],
        tuple(table[:, :width] for table in tables),
        tuple(table[:, squares] for table in tables),
        tuple(pairs),
        tuple(table[:, width] for table in (product[:width], *tables) if marked),
    )


def add_times(product: Array, block: Block, matrix: Array) -> Array:
    """Add to `product` that of the coded columns with their rows of `matrix`."""
    block.dense_part().check_lengths(product, *(part.codes for part in block.coded))
    bounds = np.array([(part.start, part.stop) for part in block.layout.coded])
    _add_times(product.T, *_stacked(block), bounds, _plain(matrix.T))
    return product


def _stacked(block: Block) -> tuple[Array, Array]:
    """Return a row of codes for each part and, unless all are ones, a row of values."""
    codes = np.array([part.codes for part in block.coded], dtype=np.int32)
    if all(part.values is None for part in block.coded):
        return codes, _NO_VALUES
    values = np.empty(codes.shape)
    for row, part in zip(values, block.coded, strict=True):
        row[:] = 1.0 if part.values is None else part.values
    return codes, values


@kernel("void(f8[:, :], i4[:, ::1], f8[:, ::1], i8[:, ::1], f8[:, ::1])")
def _add_times(out: Array, codes: Array, values: Array, bounds: Array, vectors: Array) -> None:
    for part in range(len(codes)):
        start, stop = bounds[part]
        effects, own = np.zeros(stop - start + 1), codes[part]
        for vector in range(len(vectors)):
            effects[:-1], target = vectors[vector, start:stop], out[vector]
            for row in range(np.uint64(len(own))):
                effect = effects[np.uint64(own[row])]
                target[row] += effect * values[part, row] if len(values) else effect


@_step
def _add_rows(rows: Array, factors: Array, codes: Array, length: int, sums: Array) -> None:
    """Add each row times its factor to the sums of its code, which are `length` apart."""
    width = rows.shape[1]
    for at in range(0, width, LANES):
        for row in range(len(codes)):
            cell, values = codes[row] * length + at, load(rows, row * width + at)
            store(sums, cell, load(sums, cell) + spread(factors[row]) * values)


@_step
def _add_each(
    first: Array, second: Array, codes: Array, length: int, steps: Array, sums: Array
) -> None:
    """Add the product of each row's two factors to the sum of its code that its step names."""
    for row in range(len(codes)):
        sums[np.uint64(codes[row] * length + steps[row])] += first[row] * second[row]


@_step
def _settle_some(codes: Array, turn: int, length: int, sums: Array, earlier: Array) -> None:
    """Move the sums of the levels of two rows, which `turn` picks as if by chance, to `earlier`.

    Rounding errors of one long running sum all lean the same way on data with few distinct
    values. This ends a level's run after half a tile of its rows on average, without counting.
    """
    for draw in range(2 * turn, 2 * turn + 2):
        row = (draw * LINEAR & 0xFFFFFFFF) * len(codes) >> 32
        for at in range(codes[row] * length, (codes[row] + 1) * length, LANES):
            store(earlier, at, load(earlier, at) + load(sums, at))
            store(sums, at, spread(0.0))


@kernel(
    f"void({_BLOCK}, f8[::1], i8, i4[:, ::1], f8[:, ::1], i8[:, ::1], f8[::1], f8[::1], f8[:, ::1])"
)
def _gram(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, weights: Array,
    start: int, codes: Array, values: Array, shapes: Array, sums: Array, earlier: Array,
    product: Array,
) -> None:  # fmt: skip
    width, (starts, sizes, lengths) = len(centre), shapes
    n_parts, padded = len(codes), width + 1 + -(width + 1) % LANES
    tile, height = _new_tile(padded)
    lines, roots = _cache_lines(table, height), tile[0] if intercept else tile[-1]
    recent = np.zeros_like(product) if n_rows > _RUN * height else product
    rows = aligned(height * padded).reshape((height, padded))
    factors, zeros, ones = np.empty((n_parts, height)), np.zeros(height), np.ones(LANES)
    stride = tile.strides[0]
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        span = slice(first, first + count)
        _fill(tile, table, pick, first, count, intercept, centre, weights)
        if start >= 0:
            _fill_marks(tile[width], pick, first, count, start)
        ahead = _source_row(pick, first + height)
        _add_products(tile, width, count, start >= 0, lines, ahead, recent)
        _settle(product, recent, width, first, height, n_rows)
        for column in range(0, padded, LANES):
            copy_pairs(
                np.int64(tile.ctypes.data) + column * stride, stride, 0.0, (count + 1) // 2,
                np.int64(zeros.ctypes.data), np.int64(ones.ctypes.data),
                np.int64(rows.ctypes.data) + 8 * column, 8 * padded,
            )  # fmt: skip
        for part in range(len(values)):
            for row in range(count):
                factors[part, row] = roots[row] * values[part, first + row]
        for part in range(n_parts):
            own, length = factors[part] if len(values) else roots, lengths[part]
            levels, level_sums = codes[part, span], sums[starts[part] :]
            _add_rows(rows, own, levels, length, level_sums)
            # For a plain dummy, the product with the ones is the square.
            for row in range(count if len(values) or not intercept else 0):
                level_sums[np.uint64(levels[row] * length + padded)] += own[row] * own[row]
            skip = padded + 1
            for other in range(part + 1, n_parts):
                theirs = factors[other] if len(values) else roots
                _add_each(own, theirs, levels, length, codes[other, span], level_sums[skip:])
                skip += sizes[other]
            _settle_some(levels, first // height, length, level_sums, earlier[starts[part] :])
    for place in range(len(sums)):
        sums[place] += earlier[place]
