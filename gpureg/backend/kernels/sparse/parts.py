"""A block with sparse rows, as the columns that stay sparse and those that are written out.

Sparse columns are centred after their products are made, by taking away those of the centre. That
cancels few digits as long as at most half of the rows, by number and by weight, have an entry: the
zeros then keep the column's spread near its size. Fuller columns, such as one with a large mean,
are written out for a few rows at a time, and centred first like any dense one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.sparse.entries import Entries
from gpureg.backend.kernels.sparse_rows import SparseRows, joined
from gpureg.backend.place import Array, to_host


def is_sparse(block: Block) -> bool:
    return any(isinstance(piece, SparseRows) for piece in block.dense)


def runs(block: Block, size: int) -> Iterator[tuple[slice, Block]]:
    """Yield runs of up to `size` rows, which keep their numbers in the input."""
    if block.n_rows <= size:
        yield slice(0, block.n_rows), block
        return
    for start in range(0, block.n_rows, size):
        rows = slice(start, min(start + size, block.n_rows))
        if block.pick is None:
            yield rows, block.sliced(rows)._replace(start=block.start + start)
        else:
            yield rows, block.take(block.place.xp.arange(rows.start, rows.stop))


class Parts(NamedTuple):
    """Z as sparse `rows`, whose columns start at `first`, and a `dense` block.

    The dense block always begins with ones. `places` says where its columns lie in Z, and is one
    past the end for ones that Z lacks.
    """

    rows: SparseRows
    first: int
    dense: Block
    places: Array

    @classmethod
    def of(cls, block: Block, entries: Entries, full: Array = ()) -> "Parts":
        """`full` are the numbers, within `rows`, of the columns to write out."""
        layout, size = block.layout, block.layout.n_columns + 1
        sparse, firsts, dense, column = [], [], [], int(layout.intercept)
        places = [0 if layout.intercept else size]
        for piece in block.dense_pieces():
            if isinstance(piece, SparseRows):
                sparse.append(piece.float64())
                firsts.append(column)
            else:
                dense.append(piece)
                places += range(column, column + piece.shape[1])
            column += piece.shape[1]
        rows, first = sparse[0], firsts[0]
        if len(sparse) > 1:
            rows = joined(sparse, [each - first for each in firsts], size - 1 - first)
        if len(full):
            slots = np.full(rows.width, -1, dtype=np.int32)
            slots[full] = np.arange(len(full))
            rows, written = entries.split(rows, block.place.put(slots), len(full))
            dense.append(written)
            places += (full + first).tolist()
        own = block._replace(layout=Layout(len(places), True), dense=tuple(dense), pick=None)
        return cls(rows, first, own, block.place.put(np.array([*places, size - 1])))

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.rows.width)

    def dense_rows(self, array: Array) -> Array:
        """Return the rows of an array, which has one for each column of Z, for the dense block."""
        place, size = self.dense.place, array.shape[0]
        own = array[place.xp.minimum(self.places, size - 1)]
        own[0] = place.xp.where(self.places[0] == size, 0.0, own[0])
        return own

    def implicit(self, centre: Array) -> Array:
        """Return the centre of the sparse columns, and 0 for the others."""
        own = self.dense.place.xp.concat([centre, self.dense.place.zeros(1)])
        own[self.places] = 0.0
        return own[:-1]

    def merged(self, sparse: Array, dense: Array, centre: Array | None, size: int) -> Array:
        """Return the sums of Z - `centre` from those of both parts, with a row for each column."""
        sums = self.dense.place.zeros((size + 1, dense.shape[1]))
        sums[self.span] = sparse
        if centre is not None:
            sums[:-1] -= centre[:, None] * dense[0]
        sums[self.places] = dense
        return sums[:-1]


def full_columns(block: Block, entries: Entries, size: int) -> Array:
    """Return, on the host, the columns that must be centred first. Runs have `size` rows."""
    place, shares = block.place, None
    if block.weights is not None:
        weights = place.xp.abs(place.float64(block.weights))
        # Each row's share by number and by weight, in rows.
        shares = (1 + weights * (block.n_rows / (place.xp.sum(weights) + 1e-300))) / 2
    totals = sum(
        entries.column_totals(Parts.of(run, entries).rows, None if shares is None else shares[own])
        for own, run in runs(block, size)
    )
    return np.flatnonzero(to_host(totals > block.n_rows / 4))
