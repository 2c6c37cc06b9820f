"""The loops over the rows of absorbed effects.

Codes are unsigned, which spares the test for a negative index. A vector that is None stands for
ones, and Numba compiles each case apart. A tile is stored by column, as (width, rows).
"""

from typing import Any

import numpy as np

from gpureg.backend.kernels.compiled.compiler import inlined, kernel
from gpureg.backend.kernels.compiled.lanes import (
    WIDTH,
    across,
    down,
    plus,
    put_across,
    put_down,
    zeros,
)


@inlined
def _add(table: Any, row: Any, column: Any, factor: float, vector: Any) -> None:
    put_across(table, row, column, plus(across(table, row, column), factor, vector))


@kernel()
def totals(codes: Any, weights: Any, out: Any) -> None:
    for i in range(len(codes)):
        out[codes[i]] += 1.0 if weights is None else weights[i]


@kernel()
def add_sums(table: Any, codes: Any, factors: Any, tile: Any) -> None:
    for j in range(0, tile.shape[0], WIDTH):
        for i in range(len(codes)):
            _add(table, codes[i], j, 1.0 if factors is None else factors[i], down(tile, j, i))


@kernel()
def subtract(tile: Any, codes: Any, values: Any, table: Any) -> None:
    """`codes` and `values` are tuples, with a vector and a table for each term."""
    for j in range(0, tile.shape[0], WIDTH):
        for i in range(tile.shape[1]):
            row = down(tile, j, i)
            for t in range(len(codes)):
                factor = -1.0 if values is None else -values[t][i]
                row = plus(row, factor, across(table[t], codes[t][i], j))
            put_down(tile, j, i, row)


@kernel()
def starts_of(codes: Any, starts: Any) -> bool:
    """Find where each code's rows start once they are sorted, and say whether they are."""
    is_sorted, last = True, codes[0]
    for code in codes:
        starts[code + 1] += 1
        is_sorted &= code >= last
        last = code
    for code in range(1, len(starts)):
        starts[code] += starts[code - 1]
    return is_sorted


@kernel()
def sorting_order(codes: Any, starts: Any, order: Any) -> None:
    filled = starts.copy()
    for i in range(len(codes)):
        order[filled[codes[i]]] = i
        filled[codes[i]] += 1


@kernel()
def sweep(
    levels: Any, starts: Any, weights: Any, slopes: Any, inverse: Any, codes: Any, values: Any,
    tables: Any, outs: Any, own: Any,
) -> None:  # fmt: skip
    """Sweep over rows that are sorted by the eliminated effect, for a range of its `levels`.

    `own` holds that effect's sums, which are replaced by its coefficients, or else is None.
    """
    count, size = inverse.shape[0], inverse.shape[2]
    sums, found = np.zeros((count, WIDTH)), np.zeros((count, WIDTH))
    for level in range(levels[0], levels[1]):
        start, stop = np.uint64(starts[level]), np.uint64(starts[level + 1])
        for j in range(0, tables[0].shape[1], WIDTH):
            left = zeros() if own is None else across(own, level, j)
            if slopes is not None:
                for k in range(1, count):
                    put_across(
                        sums, k, 0, zeros() if own is None else across(own, k * size + level, j)
                    )
            for i in range(start, stop):
                row, weight = zeros(), 1.0 if weights is None else weights[i]
                for t in range(len(codes)):
                    factor = 1.0 if values is None else values[t][i]
                    row = plus(row, factor, across(tables[t], codes[t][i], j))
                left = plus(left, -weight, row)
                if slopes is not None:
                    for k in range(1, count):
                        _add(sums, k, 0, -weight * slopes[k - 1][i], row)
            constant = plus(zeros(), inverse[0, 0, level], left)
            if slopes is not None:
                put_across(sums, 0, 0, left)
                for k in range(count):
                    total = zeros()
                    for m in range(count):
                        total = plus(total, inverse[k, m, level], across(sums, m, 0))
                    put_across(found, k, 0, total)
                    if own is not None:
                        put_across(own, k * size + level, j, total)
                constant = across(found, 0, 0)
            if own is not None:
                put_across(own, level, j, constant)
            for i in range(start, stop):
                row, weight = constant, 1.0 if weights is None else weights[i]
                if slopes is not None:
                    for k in range(1, count):
                        row = plus(row, slopes[k - 1][i], across(found, k, 0))
                for t in range(len(codes)):
                    factor = 1.0 if values is None else values[t][i]
                    row = plus(row, factor, across(tables[t], codes[t][i], j))
                for t in range(len(codes)):
                    factor = weight if values is None else weight * values[t][i]
                    _add(outs[t], codes[t][i], j, factor, row)


@inlined
def _root(parents: Any, node: Any) -> Any:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel()
def components(first: Any, second: Any, n_first: int, n_second: int) -> int:
    """Join the second effect's levels that share one of the first, and count the parts."""
    none = np.uint32(n_second)
    parents, met = np.arange(n_second).astype(np.uint32), np.full(n_first, none)
    count = n_first + n_second
    for i in range(len(first)):
        if met[first[i]] == none:
            met[first[i]] = second[i]
            count -= 1
        elif parents[met[first[i]]] != parents[second[i]]:
            a, b = _root(parents, met[first[i]]), _root(parents, second[i])
            parents[max(a, b)] = min(a, b)
            count -= a != b
    return count
