"""Numba kernels for all the coded columns of a block at once."""

from itertools import accumulate, pairwise

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled.by_group import GROUP_RUN
from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.compiled.simd import LANES, LONG, copy_pairs
from gpureg.backend.kernels.compiled.tiled import RUN, add_products, settle
from gpureg.backend.kernels.compiled.tiles import (
    BLOCK,
    cache_lines,
    describe,
    fill,
    fill_marks,
    new_tile,
    plain,
    small_step,
    source_row,
    weights_of,
)
from gpureg.backend.kernels.compiled.vectors import aligned, load, spread, store
from gpureg.backend.kernels.portable import Gram
from gpureg.backend.place import Array

_NO_VALUES = np.empty((0, 0))


def gram(block: Block, centre: Array, *, marked: bool) -> Gram:
    """Return all the cross-products from one read of the rows. `centre` is for the dense columns.

    Each level has one row of sums: with the dense columns, the marks, itself and later parts.
    """
    width, sizes = block.layout.n_dense, block.layout.coded_sizes
    _pieces, arguments = describe(block.dense_part(), centre, *(part.codes for part in block.coded))
    padded = width + 1 + -(width + 1) % LANES
    lengths = [padded + 1 + sum(sizes[i + 1 :]) for i in range(len(sizes))]
    lengths = [length + -length % LANES for length in lengths]
    starts = [0, *accumulate(n * length for n, length in zip(sizes, lengths, strict=True))]
    sums, shapes = aligned(starts[-1]), np.array([starts[:-1], sizes, lengths])
    start, (codes, values) = block.start if marked else -1, _stacked(block)
    earlier, product = np.zeros(len(sums)), np.zeros((width + LONG,) * 2)
    _gram(*arguments, weights_of(block), start, codes, values, shapes, sums, earlier, product)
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
    _add_times(product.T, *_stacked(block), bounds, plain(matrix.T))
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


@small_step
def _add_rows(rows: Array, factors: Array, cells: Array, count: int, sums: Array) -> None:
    """Add each row times its factor to the sums that start at its cell."""
    for row in range(count):
        factor, cell, source = spread(factors[row]), cells[row], row * rows.shape[1]
        stop = source + rows.shape[1]
        # A range would be unrolled, which costs more than the few steps of a narrow row.
        while source < stop:
            store(sums, cell, load(sums, cell) + factor * load(rows, source))
            cell, source = cell + LANES, source + LANES


@small_step
def _add_each(first: Array, second: Array, cells: Array, steps: Array, sums: Array) -> None:
    """Add the product of each row's two factors to the sum that is its step after its cell."""
    for row in range(len(steps)):
        sums[np.uint64(cells[row] + steps[row])] += first[row] * second[row]


@small_step
def _locate(codes: Array, length: int, cells: Array, counts: Array, due: Array) -> int:
    """Find where each row's sums start. List the levels that finish a run, and count those."""
    n_due = 0
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        cells[row] = code * length
        counts[code] = seen = counts[code] + 1
        if seen % GROUP_RUN == 0:
            due[n_due] = code * length
            n_due += 1
    return n_due


@kernel(
    f"void({BLOCK}, f8[::1], i8, i4[:, ::1], f8[:, ::1], i8[:, ::1], f8[::1], f8[::1], f8[:, ::1])"
)
def _gram(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, weights: Array,
    start: int, codes: Array, values: Array, shapes: Array, sums: Array, earlier: Array,
    product: Array,
) -> None:  # fmt: skip
    """A level's sums join the `earlier` ones every so many rows, as in `by_group.sums`."""
    width, (starts, sizes, lengths) = len(centre), shapes
    n_parts, padded = len(codes), width + 1 + -(width + 1) % LANES
    tile, height = new_tile(padded)
    lines, roots = cache_lines(table, height), tile[0] if intercept else tile[-1]
    recent = np.zeros_like(product) if n_rows > RUN * height else product
    rows = aligned(height * padded).reshape((height, padded))
    factors, zeros, ones = np.empty((n_parts, height)), np.zeros(height), np.ones(LANES)
    cells, due = np.empty(height, np.int64), np.empty(height, np.int64)
    counts, stride = np.zeros((n_parts, sizes.max()), np.uint32), tile.strides[0]
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        span = slice(first, first + count)
        fill(tile, table, pick, first, count, intercept, centre, weights)
        if start >= 0:
            fill_marks(tile[width], pick, first, count, start)
        ahead = source_row(pick, first + height)
        add_products(tile, width, count, start >= 0, lines, ahead, recent)
        settle(product, recent, width, first, height, n_rows)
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
            level_sums, level_earlier = sums[starts[part] :], earlier[starts[part] :]
            n_due = _locate(codes[part, span], length, cells, counts[part], due)
            _add_rows(rows, own, cells, count, level_sums)
            # For a plain dummy, the product with the ones is the square.
            for row in range(count if len(values) or not intercept else 0):
                level_sums[np.uint64(cells[row] + padded)] += own[row] * own[row]
            skip = padded + 1
            for other in range(part + 1, n_parts):
                theirs = factors[other] if len(values) else roots
                _add_each(own, theirs, cells, codes[other, span], level_sums[skip:])
                skip += sizes[other]
            for left in due[:n_due]:
                for at in range(left, left + length, LANES):
                    store(level_earlier, at, load(level_earlier, at) + load(level_sums, at))
                    store(level_sums, at, spread(0.0))
    for place in range(len(sums)):
        sums[place] += earlier[place]
