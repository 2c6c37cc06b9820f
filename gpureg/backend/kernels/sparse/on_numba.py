"""The loops over a sparse matrix's entries, compiled by Numba.

Positions are unsigned, which spares each access a test for counting from the end.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.sparse.entries import RUN_TERMS, Entries
from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.place import Array, Place

_ONE = uint64(1)
_TILE = 32
_NONE = np.zeros(0)


class _PairSums(NamedTuple):
    """A is `recent` + `earlier`. A row moves over once it has taken so many `terms`."""

    recent: Array
    earlier: Array
    terms: Array


@kernel()
def _counts(columns: Array, width: int) -> Array:
    counts = np.zeros(width, np.int64)
    for column in columns:
        counts[uint64(column)] += 1
    return counts


@kernel()
def _totals(columns: Array, starts: Array, width: int, factors: Array) -> Array:
    totals = np.zeros(width)
    for i in range(len(factors)):
        for k in range(uint64(starts[i]), uint64(starts[i + 1])):
            totals[uint64(columns[k])] += factors[i]
    return totals


@kernel()
def _split(values: Array, columns: Array, starts: Array, slots: Array, dense: Array) -> Any:
    own_values, own_columns = np.empty(len(values)), np.empty(len(values), columns.dtype)
    own_starts, count = np.zeros(len(starts), starts.dtype), uint64(0)
    for i in range(len(dense)):
        for k in range(uint64(starts[i]), uint64(starts[i + 1])):
            slot = slots[uint64(columns[k])]
            if slot < 0:
                own_values[count], own_columns[count] = values[k], columns[k]
                count += _ONE
            else:
                dense[i, uint64(slot)] += values[k]
        own_starts[i + 1] = count
    return own_values[:count], own_columns[:count], own_starts


@kernel(fastmath={"contract"})
def _transposed_times(
    values: Array, columns: Array, starts: Array, width: int, matrix: Array
) -> Array:
    count = matrix.shape[1]
    recent, earlier = np.zeros((width, count)), np.zeros((width, count))
    terms = np.zeros(width, np.int32)
    for i in range(len(matrix)):
        for k in range(uint64(starts[i]), uint64(starts[i + 1])):
            j, value = uint64(columns[k]), values[k]
            for m in range(count):
                recent[j, m] += value * matrix[i, m]
            terms[j] += 1
            if terms[j] == RUN_TERMS:
                terms[j] = 0
                for m in range(count):
                    earlier[j, m] += recent[j, m]
                    recent[j, m] = 0.0
    earlier += recent
    return earlier


@kernel(fastmath={"contract"})
def _add_pairs(
    values: Array, columns: Array, starts: Array, first: int, roots: Array, beside: Array,
    places: Array, recent: Array, earlier: Array, terms: Array,
) -> None:  # fmt: skip
    offset, longest = uint64(first), max(RUN_TERMS, len(recent) // 2)
    for i in range(len(beside)):
        root, stop = roots[i] if len(roots) else 1.0, uint64(starts[i + 1])
        for k in range(uint64(starts[i]), stop):
            j = uint64(columns[k]) + offset
            rooted = root * values[k]
            weighted = root * rooted
            recent[j, j] += 0.5 * weighted * values[k]
            for m in range(k + _ONE, stop):
                recent[j, uint64(columns[m]) + offset] += weighted * values[m]
            for d in range(len(places)):
                recent[j, uint64(places[d])] += rooted * beside[i, d]
            terms[j] += 1
            if terms[j] == longest:
                terms[j] = 0
                for d in range(recent.shape[1]):
                    earlier[j, d] += recent[j, d]
                    recent[j, d] = 0.0


@kernel()
def _symmetric(recent: Array, earlier: Array, left: Array, right: Array) -> None:
    """Leave the result in the square part of `recent`. Tiles keep the transposed reads in cache."""
    size = len(recent)
    for i in range(size):
        for j in range(size):
            recent[i, j] += earlier[i, j] - left[i] * right[j]
    for top in range(0, size, _TILE):
        for side in range(top, size, _TILE):
            for i in range(uint64(top), uint64(min(top + _TILE, size))):
                for j in range(max(i, uint64(side)), uint64(min(side + _TILE, size))):
                    recent[i, j] = recent[j, i] = recent[i, j] + recent[j, i]


def _arrays(rows: SparseRows) -> tuple[Array, Array, Array]:
    return rows.values, rows.columns, rows.starts


class CompiledEntries(Entries):
    def column_totals(self, rows: SparseRows, factors: Array | None) -> Array:
        if factors is None:
            return _counts(rows.columns, rows.width)
        return _totals(rows.columns, rows.starts, rows.width, factors)

    def split(self, rows: SparseRows, slots: Array, count: int) -> tuple[SparseRows, Array]:
        dense = np.zeros((len(rows), count))
        values, columns, starts = _split(*_arrays(rows), slots, dense)
        return SparseRows(values, columns, starts, rows.width), dense

    def transposed_times(self, rows: SparseRows, matrix: Array) -> Array:
        return _transposed_times(*_arrays(rows), rows.width, np.ascontiguousarray(matrix))

    def pair_sums(self, place: Place, size: int) -> Any:
        shape = size, size + 2
        return _PairSums(np.zeros(shape), np.zeros(shape), np.zeros(size, np.int32))

    def add_pairs(
        self, sums: Any, rows: SparseRows, first: int, roots: Array, beside: Array, places: Array
    ) -> None:
        roots = _NONE if roots is None else roots
        _add_pairs(*_arrays(rows), first, roots, np.asfortranarray(beside), places, *sums)

    def some_columns(self, sums: Any, places: Array) -> Array:
        return sums.recent[:, places] + sums.earlier[:, places]

    def symmetric(self, sums: Any, left: Array, right: Array) -> Array:
        _symmetric(sums.recent, sums.earlier, left, right)
        return sums.recent[:, :-2]


COMPILED = CompiledEntries()
