"""The Numba kernel that gives the gradients of many models in one read of a block.

While a tile of rows is in cache, it is multiplied by the coefficients, the products become scores,
and the tile's transpose is multiplied by those.
"""

import math
from typing import Any, get_args

import numpy as np
from numba import types
from numba.extending import intrinsic

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled.compiler import inlined, kernel
from gpureg.backend.kernels.compiled.simd import LANES, LONG, SHORT, add_dots, combine_columns
from gpureg.backend.kernels.compiled.tiles import (
    cache_lines,
    describe,
    fetch,
    fill,
    new_tile,
    plain,
    source_row,
)
from gpureg.backend.place import Array
from gpureg.search.penalised.objective import CanonicalMean

_MEANS = get_args(CanonicalMean)
_IDENTITY, _EXP = _MEANS.index("identity"), _MEANS.index("exp")
_STRIP = LONG * LANES
_NONE = np.empty(0)
# The logarithm of 2, as a part whose multiples are exact and the rest.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
_TAYLOR = tuple(1 / math.factorial(degree) for degree in range(13, -1, -1))


def score_sums(
    block: Block, centre: Array, matrix: Array, uses: Array, which: Array, mean: Any
) -> Array:
    """Return (Z - centre)' times the weighted scores, in a row for each column of `matrix`.

    Column k counts the rows as often as row `which[k]` of `uses` says.
    """
    width, n_models = matrix.shape
    support, n_groups = np.flatnonzero(matrix.any(axis=1)), -(-n_models // SHORT)
    # With few zeros, multiplying by them is quicker than moving the other columns together.
    support = support if 4 * len(support) < 3 * width else np.arange(width - 1)
    factors = np.zeros((len(support), n_groups * SHORT))
    factors[:, :n_models] = matrix[support]
    factors = factors.reshape(len(support), n_groups, SHORT).transpose(1, 0, 2).copy()
    weights = uses if block.weights is None else uses * block.weights
    offset = _NONE if block.offset is None else plain(block.offset)
    block.check_lengths(weights[0])
    _pieces, arguments = describe(block._replace(offset=None), centre)
    sums, kind = np.zeros((n_groups * SHORT, width + LONG)), _MEANS.index(mean)
    _score_sums(*arguments, support, factors, offset, plain(weights), which, kind, sums)
    return sums[:n_models, :width]


@intrinsic
def _from_bits(_context: Any, bits: Any) -> Any:
    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float64))

    return types.float64(types.int64), codegen


@inlined
def _exp(x: float) -> float:
    """Good to a unit or two in the last place. Unlike the C library's, it runs on vectors."""
    x = min(max(x, -700.0), 700.0)
    power = np.floor(x * (1 / math.log(2)) + 0.5)
    rest, total = x - power * _LN2_HIGH - power * _LN2_LOW, 0.0
    for coefficient in _TAYLOR:
        total = total * rest + coefficient
    return total * _from_bits((np.int64(np.int32(power)) + 1023) << 52)


@kernel(fastmath={"contract", "nnan", "nsz"}, _nrt=False)
def _to_scores(linear: Array, y: Array, offset: Array, weights: Array, mean: int) -> None:
    for row in range(len(offset)):
        linear[row] += offset[row]
    if mean == _IDENTITY:
        for row in range(len(weights)):
            linear[row] = weights[row] * (y[row] - linear[row])
    elif mean == _EXP:
        for row in range(len(weights)):
            linear[row] = weights[row] * (y[row] - _exp(linear[row]))
    else:
        for row in range(len(weights)):
            linear[row] = weights[row] * (y[row] - 1 / (1 + _exp(-linear[row])))
    for row in range(len(weights), len(linear)):
        linear[row] = 0.0


@kernel(_nrt=False)
def _move(tile: Array, columns: Array, first: int, n_rows: int) -> None:
    for k in range(len(columns)):
        source, target = tile[columns[k]], tile[first + k]
        for row in range(n_rows):
            target[row] = source[row]


@kernel()
def _score_sums(
    table: Array, pick: Array, n_rows: int, intercept: bool, centre: Array, support: Array,
    factors: Array, offset: Array, weights: Array, which: Array, mean: int, sums: Array,
) -> None:  # fmt: skip
    width, n_groups = len(centre), len(factors)
    n_moved, spare = (
        len(support) if len(support) < width - 1 else 0,
        width + LONG + n_groups * SHORT,
    )
    tile, height = new_tile(spare + n_moved)
    scores, lines, unweighted = tile[width + LONG :], cache_lines(table, height), np.empty(0)
    base, stride = np.int64(tile.ctypes.data), tile.strides[0]
    top, out = base + (width + LONG) * stride, np.int64(sums.ctypes.data)
    source = base + spare * stride if n_moved else base
    per_call = len(lines) // (n_groups * (width // LONG + 1)) + 1
    for first in range(0, n_rows, height):
        count = min(height, n_rows - first)
        fill(tile, table, pick, first, count, intercept, centre, unweighted)
        _move(tile, support[:n_moved], spare, count)
        for strip in range(0, count, _STRIP):
            for group in range(n_groups):
                own = np.int64(factors.ctypes.data) + group * factors.strides[0]
                cell = top + group * SHORT * stride + 8 * strip
                combine_columns(source + 8 * strip, stride, len(support), own, cell, stride)
        last, padded = first + count, count + -count % LANES
        for model in range(len(which)):
            own_weights = weights[which[model]][first:last]
            _to_scores(
                scores[model][:padded], tile[width - 1], offset[first:last], own_weights, mean
            )
        fetched, ahead = 0, source_row(pick, first + height)
        for j in range(0, width - 1, LONG):
            for i in range(0, n_groups * SHORT, SHORT):
                fetched = fetch(lines, fetched, per_call, ahead)
                cell = out + i * sums.strides[0] + 8 * j
                add_dots(top + i * stride, base + j * stride, stride, padded, cell, sums.strides[0])
