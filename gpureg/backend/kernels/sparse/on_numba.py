"""The loops over a sparse matrix's entries, compiled by Numba.

Positions are unsigned, which spares each access a test for counting from the end.
"""

from typing import Any

import numpy as np
from numpy import uint64

from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.on_numba import NUMBA
from gpureg.backend.kernels.sparse.entries import RUN_TERMS, Entries
from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.place import Array
from gpureg.errors import DataError

__all__ = ["COMPILED", "NUMBA", "prepare", "rows_of_columns"]

_ONE = uint64(1)
_TILE = 32
_STRIP_ENTRIES = 1 << 15
# A prime, so that no pattern in the rows keeps step with it.
_PERIOD = 251
_NONE = np.zeros(0)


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
    values: Array, columns: Array, starts: Array, width: int, first: int, roots: Array,
    beside: Array, sums: Array,
) -> Array:  # fmt: skip
    """Add each pair of entries to one of its two cells, and return the sums that all entries join.

    Those are the products with the first and the last two columns of `beside`, and the squares.
    """
    recent, earlier = np.zeros((width, 4)), np.zeros((width, 4))
    terms, cells, stride = np.zeros(width, np.int32), sums.reshape(-1), uint64(sums.shape[1])
    corner = uint64(first) * (stride + _ONE)
    for i in range(len(beside)):
        root, start = roots[i] if len(roots) else 1.0, uint64(starts[i])
        a, b, c = root * beside[i, 0], root * beside[i, -2], root * beside[i, -1]
        for k in range(start, uint64(starts[i + 1])):
            j, value = uint64(columns[k]), values[k]
            weighted, line = root * root * value, corner + j * stride
            recent[j, 0] += value * a
            recent[j, 1] += value * b
            recent[j, 2] += value * c
            recent[j, 3] += value * weighted
            m = start
            while m < k:
                cells[line + uint64(columns[m])] += weighted * values[m]
                m += _ONE
            terms[j] += 1
            if terms[j] == _PERIOD:
                terms[j] = 0
                for d in range(4):
                    earlier[j, d] += recent[j, d]
                    recent[j, d] = 0.0
                # The sums of this row's pairs move to their other cells. A pair is met here in
                # proportion to how often it occurs, so none has a long running sum.
                for entry in range(start, k):
                    other = uint64(columns[entry])
                    moved, cells[line + other] = cells[line + other], 0.0
                    cells[corner + other * stride + j] += moved
    earlier += recent
    return earlier


@kernel(fastmath={"contract"})
def _symmetric(sums: Array, left: Array, right: Array) -> None:
    """Leave the result in the square part of `sums`. Tiles keep the transposed reads in cache."""
    size = len(sums)
    for top in range(0, size, _TILE):
        for side in range(top, size, _TILE):
            for i in range(uint64(top), uint64(min(top + _TILE, size))):
                for j in range(uint64(max(int(i), side)), uint64(min(side + _TILE, size))):
                    both = sums[i, j] + sums[j, i] - (left[i] * right[j] + left[j] * right[i])
                    sums[i, j] = sums[j, i] = both


@kernel()
def _to_rows(
    values: Array, rows: Array, firsts: Array, lasts: Array, first_row: int, strip: int,
    own_values: Array, own_columns: Array, starts: Array,
) -> bool:  # fmt: skip
    """Transpose a strip of rows at a time, which keeps the writes in cache. Say if all fitted."""
    n_rows, offset = len(starts) - 1, uint64(first_row)
    for j in range(len(firsts)):
        for entry in range(uint64(firsts[j]), uint64(lasts[j])):
            if not first_row <= rows[entry] < first_row + n_rows:
                return False
            starts[uint64(rows[entry]) - offset + _ONE] += 1
    # Each row's next free place is kept where its end belongs.
    total = 0
    for i in range(1, n_rows + 1):
        starts[i], total = total, total + starts[i]
    for end in range(first_row + strip, first_row + n_rows + strip, strip):
        for j in range(len(firsts)):
            k, last = uint64(firsts[j]), uint64(lasts[j])
            while k < last and rows[k] < end:
                following = uint64(rows[k]) - offset + _ONE
                place = uint64(starts[following])
                own_values[place], own_columns[place] = values[k], j
                starts[following] += 1
                k += _ONE
            firsts[j] = k
    return True


def rows_of_columns(stored: SparseRows, firsts: Array, lasts: Array, rows: range) -> SparseRows:
    """Return some rows of the transpose of `stored`, whose entries lie between these bounds."""
    count, kind = int((lasts - firsts).sum()), stored.columns.dtype
    own = np.empty(count), np.empty(count, kind), np.zeros(len(rows) + 1, kind)
    strip = max(len(rows) * max(_STRIP_ENTRIES, 16 * len(stored)) // max(count, 1), 1)
    if not _to_rows(
        stored.values, stored.columns, firsts.copy(), lasts.copy(), rows.start, strip, *own
    ):
        raise DataError("The sparse matrix says that its indices are sorted, but they are not.")
    return SparseRows(*own, len(stored))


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

    def add_pairs(
        self, sums: Array, rows: SparseRows, first: int, roots: Array, beside: Array, places: Array
    ) -> None:
        own, span = _NONE if roots is None else roots, np.arange(first, first + rows.width)
        found = _add_pairs(*_arrays(rows), rows.width, first, own, np.asfortranarray(beside), sums)
        sums[span[:, None], places[[0, -2, -1]]] += found[:, :3]
        sums[span, span] += found[:, 3] / 2
        if len(places) > 3:
            rest = beside[:, 1:-2] if roots is None else beside[:, 1:-2] * roots[:, None]
            sums[span[:, None], places[1:-2]] += self.transposed_times(rows, rest)

    def symmetric(self, sums: Array, left: Array, right: Array) -> Array:
        _symmetric(sums, left, right)
        return sums[:, :-2]


COMPILED = CompiledEntries()


def prepare() -> None:
    """Run each loop on two rows, with both of SciPy's types of positions."""
    ones, beside = np.ones(2), np.ones((2, 3))
    for kind in np.int32, np.int64:
        rows = SparseRows(ones, np.arange(2, dtype=kind), np.arange(3, dtype=kind), 2)
        rows_of_columns(rows, rows.starts[:-1], rows.starts[1:], range(2))
        COMPILED.column_totals(rows, None)
        COMPILED.column_totals(rows, ones)
        COMPILED.split(rows, np.full(2, -1, np.int32), 0)
        COMPILED.transposed_times(rows, beside)
        COMPILED.add_pairs(np.zeros((5, 7)), rows, 0, ones, beside, np.arange(2, 5))
    COMPILED.symmetric(np.zeros((2, 4)), ones, ones)
