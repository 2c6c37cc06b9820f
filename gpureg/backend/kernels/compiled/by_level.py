"""Numba kernels for all the coded columns of a block at once."""

from itertools import accumulate, pairwise

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.compiled.simd import LANES, add_scaled
from gpureg.backend.kernels.compiled.tiled import (
    _BLOCK,
    _GROUP_RUN,
    _aligned_zeros,
    _cache_lines,
    _describe,
    _fetch,
    _fill,
    _fill_marks,
    _new_tile,
    _plain,
    _source_row,
    _weights,
)
from gpureg.backend.place import Array

_NO_VALUES = np.empty((0, 0))


def gram(block: Block, centre: Array, *, marked: bool) -> tuple[tuple[Array, ...], ...]:
    """Return the `cross`, `squares`, `pairs` and `marks` of a `Gram`, for the dense `centre`.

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
    sums, shapes = _aligned_zeros(starts[-1]), np.array([starts[:-1], sizes, lengths])
    start = block.start if marked else -1
    _gram(*arguments, _weights(block), start, *_stacked(block), shapes, sums, np.zeros(len(sums)))
    tables = [sums[a:b].reshape(n, -1) for a, b, n in zip(starts, starts[1:], sizes, strict=False)]
    pairs = []
    for i, table in enumerate(tables):
        edges = list(accumulate(sizes[i + 1 :], initial=padded + 1))
        pairs += [table[:, a:b] for a, b in pairwise(edges)]
    return (
        tuple(table[:, :width] for table in tables),
        tuple(table[:, padded] for table in tables),
        tuple(pairs),
        tuple(table[:, width] for table in tables if marked),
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


@kernel(f"void({_BLOCK}, f8[::1], i8, i4[:, ::1], f8[:, ::1], i8[:, ::1], f8[::1], f8[::1])")
def _gram(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, weights: Array,
    start: int, codes: Array, values: Array, shapes: Array, sums: Array, earlier: Array,
) -> None:  # fmt: skip
    """A level's sums join the `earlier` ones every so many rows, as in `tiled.group_sums`."""
    width, (starts, sizes, lengths) = len(centre), shapes
    n_parts, padded = len(codes), width + 1 + -(width + 1) % LANES
    tile, height = _new_tile(width)
    lines, roots = _cache_lines(table, height), tile[0] if intercept else tile[-1]
    rows, factors = (
        _aligned_zeros(height * padded).reshape((height, padded)),
        np.empty((n_parts, height)),
    )
    cells, counts = np.empty(height, np.uint64), np.zeros((n_parts, sizes.max()), np.uint32)
    base, source = np.int64(sums.ctypes.data), np.int64(rows.ctypes.data)
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        span, at = np.uint64(count), np.uint64(first)
        _fill(tile, table, pick, first, count, intercept, centre, weights)
        if start >= 0:
            _fill_marks(tile, width, pick, first, count, start)
        fetched, ahead = 0, _source_row(pick, first + height)
        for column in range(np.uint64(width + 1)):
            fetched = _fetch(lines, fetched, len(lines) // width + 1, ahead)
            for row in range(span):
                rows[row, column] = tile[column, row]
        for part in range(n_parts):
            for row in range(span):
                factors[part, row] = roots[row] * (values[part, at + row] if len(values) else 1.0)
        for part in range(n_parts):
            length, is_due = lengths[part], False
            for row in range(span):
                code, factor = np.uint64(codes[part, at + row]), factors[part, row]
                cell = starts[part] + np.int64(code) * length
                add_scaled(base + 8 * cell, source + 8 * padded * np.int64(row), padded, factor)
                cells[row] = cell + padded
                sums[cells[row]] += factor * factor
                counts[part, code] += 1
                is_due |= counts[part, code] >= _GROUP_RUN
            skip = np.uint64(1)
            for other in range(part + 1, n_parts):
                for row in range(span):
                    place = cells[row] + skip + np.uint64(codes[other, at + row])
                    sums[place] += factors[part, row] * factors[other, row]
                skip += np.uint64(sizes[other])
            for row in range(span if is_due else np.uint64(0)):
                code = np.uint64(codes[part, at + row])
                if counts[part, code] >= _GROUP_RUN:
                    counts[part, code], left = 0, cells[row] - np.uint64(padded)
                    for place in range(left, left + np.uint64(length)):
                        earlier[place] += sums[place]
                        sums[place] = 0.0
    for place in range(len(sums)):
        sums[place] += earlier[place]
