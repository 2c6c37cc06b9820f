"""Rows of a sparse matrix, as a block holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpureg.backend.place import HOST, Array, Place, place_of, to_host


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed rows, on the host or on a GPU, with no column twice in a row.

    Row i has `values[k]` in column `columns[k]`, for k from `starts[i]` up to `starts[i + 1]`.
    Among a block's pieces it is indexed like the matrix that it stands for.
    """

    values: Array
    columns: Array
    starts: Array
    width: int

    ndim = 2

    @classmethod
    def of(cls, matrix: Any) -> "SparseRows":
        """Return views of a CSR matrix."""
        count = int(matrix.indptr[-1])
        return cls(matrix.data[:count], matrix.indices[:count], matrix.indptr, matrix.shape[1])

    @property
    def place(self) -> Place:
        return place_of(self.values)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def n_entries(self) -> int:
        return self.values.shape[0]

    def __len__(self) -> int:
        return self.starts.shape[0] - 1

    def __getitem__(self, key: Any) -> "SparseRows":
        """Take rows by a slice or by their positions, and columns by a slice."""
        rows, columns = key if isinstance(key, tuple) else (key, ...)
        part = self._sliced(rows) if isinstance(rows, slice) else self._taken(rows)
        if columns is ... or columns == slice(None):
            return part
        return part.of_columns(np.arange(self.width)[columns])

    def _sliced(self, rows: slice) -> "SparseRows":
        start, stop, step = rows.indices(len(self))
        if step != 1:
            return self._taken(self.place.xp.arange(start, stop, step))
        if stop - start == len(self):
            return self
        starts = self.starts[start : max(start, stop) + 1]
        entries = slice(int(starts[0]), int(starts[-1]))
        return SparseRows(
            self.values[entries], self.columns[entries], starts - entries.start, self.width
        )

    def _taken(self, rows: Array) -> "SparseRows":
        if self.place is HOST:
            return SparseRows.of(self.as_scipy()[rows])
        xp, firsts = self.place.xp, self.starts[rows]
        starts = starts_of(self.starts[rows + 1] - firsts)
        count = int(starts[-1])
        sources = (firsts - starts[:-1])[owners(starts, count)] + xp.arange(count)
        return SparseRows(self.values[sources], self.columns[sources], starts, self.width)

    def of_columns(self, chosen: Array) -> "SparseRows":
        """Return the columns whose numbers, in rising order on the host, are `chosen`."""
        numbers = np.full(self.width, -1, dtype=self.columns.dtype)
        numbers[chosen] = np.arange(len(chosen))
        return self.renumbered(self.place.put(numbers), len(chosen))

    def renumbered(self, numbers: Array, width: int) -> "SparseRows":
        """Give each column a new number, and leave out those for which that is negative."""
        xp, columns = self.place.xp, numbers[self.columns]
        (kept,) = xp.nonzero(columns >= 0)
        starts = xp.searchsorted(kept, self.starts.astype(kept.dtype)).astype(self.starts.dtype)
        return SparseRows(self.values[kept], columns[kept].astype(starts.dtype), starts, width)

    def holding(self, values: Array) -> "SparseRows":
        """Return the rows with other values in the same cells."""
        return SparseRows(values, self.columns, self.starts, self.width)

    def float64(self) -> "SparseRows":
        return self.holding(self.place.float64(self.values))

    def row_of_each(self) -> Array:
        """Return the row of each entry."""
        return owners(self.starts, self.n_entries)

    def moved(self, place: Place) -> "SparseRows":
        values, columns, starts = map(place.put, (self.values, self.columns, self.starts))
        return SparseRows(values, columns, starts, self.width)

    def copy(self, order: str = "K") -> "SparseRows":
        return SparseRows(self.values.copy(), self.columns.copy(), self.starts.copy(), self.width)

    def as_scipy(self, *, transposed: bool = False) -> Any:
        """Return a view of host rows. SciPy's constructor would check them, and might copy."""
        from scipy.sparse import csc_array, csr_array

        view = csc_array((self.width, len(self))) if transposed else csr_array(self.shape)
        view.data, view.indices, view.indptr = self.values, self.columns, self.starts
        return view

    def written_out(self) -> Array:
        """Return the rows as a float64 matrix, with their zeros."""
        if self.place is HOST:
            return self.float64().as_scipy().toarray()
        matrix = self.place.zeros(self.shape)
        matrix[self.row_of_each(), self.columns] = self.values
        return matrix

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with self.place.active():
            return np.asarray(to_host(self.written_out()), dtype=dtype)


def starts_of(lengths: Array) -> Array:
    """Return where consecutive runs of these lengths start, and where the last ends."""
    xp = place_of(lengths).xp
    return xp.cumulative_sum(lengths, dtype=lengths.dtype, include_initial=True)


def owners(starts: Array, n_entries: int) -> Array:
    """Return, for each entry, the number of the run that it is in."""
    place = place_of(starts)
    if place is HOST:
        return np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    entries = place.xp.arange(n_entries, dtype=starts.dtype)
    return place.xp.searchsorted(starts, entries, side="right") - 1


def joined(pieces: Sequence[SparseRows], firsts: Sequence[int], width: int) -> SparseRows:
    """Return pieces side by side in `width` columns, each beginning at its entry of `firsts`."""
    xp, like = pieces[0].place.xp, pieces[0].starts
    starts: Array = sum(piece.starts for piece in pieces)
    count = sum(piece.n_entries for piece in pieces)
    values, columns = xp.empty(count, dtype=xp.float64), xp.empty(count, dtype=like.dtype)
    free = starts[:-1]
    for piece, first in zip(pieces, firsts, strict=True):
        targets = (free - piece.starts[:-1])[piece.row_of_each()] + xp.arange(piece.n_entries)
        values[targets], columns[targets] = piece.values, piece.columns + first
        free = free + xp.diff(piece.starts)
    return SparseRows(values, columns, starts, width)
