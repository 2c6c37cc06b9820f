"""A run of consecutive rows of a design, as views of the user's data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.place import HOST, Array, Place, namespace, place_of
from gpureg.errors import DataError

_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


@dataclass(frozen=True)
class Layout:
    """How the columns of Z = [design, response] are held.

    The design has `n_columns`, the first of which is ones if there is an intercept. The columns
    in the `coded` slices are held as codes, and all others are dense.
    """

    n_columns: int
    intercept: bool
    coded: tuple[slice, ...] = ()

    @cached_property
    def n_dense(self) -> int:
        """The number of dense columns of Z."""
        return self.n_columns + 1 - sum(part.stop - part.start for part in self.coded)

    @cached_property
    def row_cells(self) -> int:
        """The cells that a row takes in a tile."""
        return self.n_dense + 2 * len(self.coded)

    @cached_property
    def dense(self) -> "Layout":
        """The layout of the dense columns alone."""
        return Layout(self.n_dense - 1, self.intercept)

    @cached_property
    def coded_sizes(self) -> tuple[int, ...]:
        """The codes of each coded part: one more than its columns, for the rows that are zero."""
        return tuple(part.stop - part.start + 1 for part in self.coded)

    @cached_property
    def gram_cells(self) -> int:
        """How many numbers it takes to hold the cross-products of Z."""
        widths = [self.n_dense, *(part.stop - part.start for part in self.coded)]
        return widths[0] ** 2 + sum(a * b for a, b in combinations(widths, 2))

    @cached_property
    def dense_runs(self) -> list[tuple[slice, slice]]:
        """Each run of dense columns, as its position in Z and among the dense columns alone."""
        starts = [0, *(part.stop for part in self.coded)]
        stops = [*(part.start for part in self.coded), self.n_columns + 1]
        runs, seen = [], 0
        for start, stop in zip(starts, stops, strict=True):
            if stop > start:
                runs.append((slice(start, stop), slice(seen, seen + stop - start)))
                seen += stop - start
        return runs


@lru_cache(maxsize=16)
def _bare_layout(n_columns: int) -> Layout:
    return Layout(n_columns, intercept=False)


class Coded(NamedTuple):
    """Columns with at most one non-zero per row, as the dummies of a factor have.

    Row i has `values[i]` (or 1) in column `codes[i]`. The code after the last column means none.
    """

    codes: Array
    values: Array | None = None


class Block(NamedTuple):
    """Rows of a design. `dense` holds 2-D pieces of any real dtype, without the ones.

    A piece of a sparse matrix is `SparseRows`, which only a tile writes out.

    Where rows have been left out, `pick` lists those that remain. The other arrays hold only
    these, but the dense pieces are left whole, so that a kernel can skip rows without a copy.
    """

    place: Place
    layout: Layout
    n_rows: int
    dense: tuple[Array, ...]
    coded: tuple[Coded, ...] = ()
    response: Array | None = None
    weights: Array | None = None
    offset: Array | None = None
    # The cluster codes of each row, and the number in the input of the first, picked or not.
    groups: tuple[Array, ...] = ()
    start: int = 0
    pick: Array | None = None
    # The totals of the row function that made the weights and the response, if one did.
    totals: Any = None
    # With a `pick`, the number of rows that it chooses from.
    n_stored: int = 0
    # How many times each row counts, and its binomial trials. `weights` includes both as factors.
    frequencies: Array | None = None
    trials: Array | None = None

    @classmethod
    def of_matrix(cls, matrix: Array, weights: Array | None = None) -> "Block":
        """Return the block whose Z is `matrix`."""
        n_rows, width = matrix.shape
        dense = (matrix[:, :-1],) if width > 1 else ()
        return cls(
            place_of(matrix), _bare_layout(width - 1), n_rows, dense, (), matrix[:, -1], weights
        )

    def dense_part(self) -> "Block":
        return self._replace(layout=self.layout.dense, coded=()) if self.coded else self

    def without_columns(self, *, intercept: bool = False) -> "Block":
        return self._replace(layout=Layout(int(intercept), intercept), dense=(), coded=())

    def check_lengths(self, *others: Array | None) -> None:
        """Raise unless every array has its rows. A kernel is given only their addresses."""
        n_rows, width = self.n_rows, self.layout.intercept + 1
        fits = self.pick is None or len(self.pick) == n_rows
        for vector in (self.response, self.weights, self.offset, *others):
            fits &= vector is None or len(vector) == n_rows
        for piece in self.dense:
            fits &= len(piece) == (n_rows if self.pick is None else self.n_stored)
            width += piece.shape[1]
        if not fits or width != self.layout.n_dense:
            raise DataError(
                "The data has changed since it was first read: its columns no longer have the "
                "same length. Fit again."
            )

    def moved(self, place: Place) -> "Block":
        pick = None if self.pick is None else place.put(self.pick)

        def put(array: Array) -> Array:
            return array.moved(place) if isinstance(array, SparseRows) else place.put(array)

        return self.with_arrays(put)._replace(place=place, pick=pick)

    def written_out(self) -> "Block":
        """Return the block with the zeros of its sparse pieces, and only their picked rows."""
        if SparseRows not in map(type, self.dense):
            return self
        dense = tuple(
            piece.written_out() if isinstance(piece, SparseRows) else piece
            for piece in self.dense_pieces()
        )
        return self._replace(dense=dense, pick=None)

    def arrays(self) -> list[Array]:
        """Return the dense pieces and the vectors."""
        found: list[Array] = []
        self.with_arrays(found.append)
        return found

    def with_arrays(self, change: Callable[[Array], Array]) -> "Block":
        return self._with_each(change)._replace(dense=tuple(map(change, self.dense)))

    def take(self, rows: Array) -> "Block":
        """Return the rows at the positions `rows`."""
        take = self.place.xp.take
        pick = rows if self.pick is None else take(self.pick, rows)
        block = self._with_each(lambda array: take(array, rows))
        n_stored = self.n_rows if self.pick is None else self.n_stored
        return block._replace(n_rows=rows.shape[0], pick=pick, n_stored=n_stored)

    def sliced(self, rows: slice) -> "Block":
        """Return views of some rows of a block that has no `pick`."""
        block = self._with_each(lambda array: array[rows])
        dense = tuple(piece[rows, :] for piece in self.dense)
        return block._replace(n_rows=len(range(*rows.indices(self.n_rows))), dense=dense)

    def _with_each(self, change: Callable[[Array], Array]) -> "Block":
        def optional(array: Array | None) -> Array | None:
            return None if array is None else change(array)

        return self._replace(
            coded=tuple(Coded(change(codes), optional(values)) for codes, values in self.coded),
            response=optional(self.response),
            weights=optional(self.weights),
            offset=optional(self.offset),
            frequencies=optional(self.frequencies),
            trials=optional(self.trials),
            groups=tuple(map(change, self.groups)),
        )

    def dense_pieces(self) -> tuple[Array, ...]:
        """Return the dense pieces with only the picked rows."""
        if self.pick is None:
            return self.dense
        if self.place is HOST or any(isinstance(piece, SparseRows) for piece in self.dense):
            # np.take would first copy a piece that is not in C order.
            return tuple(piece[self.pick] for piece in self.dense)
        return tuple(self.place.xp.take(piece, self.pick, axis=0) for piece in self.dense)

    def row_numbers(self) -> Array:
        """Return each row's number in the input."""
        if self.pick is not None:
            return self.pick + self.start
        return self.place.xp.arange(self.start, self.start + self.n_rows, device=self.place.device)

    def row_weights(self) -> Array:
        """Return the weights in float64, or ones if there are none."""
        if self.weights is None:
            return self.place.full(self.n_rows, 1.0)
        return self.place.float64(self.weights)

    def target(self) -> Array:
        """Return the last column of Z: the response less the offset, or zeros for new rows."""
        if self.response is None:
            return self.place.zeros(self.n_rows)
        if self.offset is None:
            return self.response
        return self.place.float64(self.response) - self.place.float64(self.offset)


def copied_cells(piece: Array) -> int:
    """Return how many cells of a matrix's row are converted before the kernels can read them."""
    if isinstance(piece, np.ndarray):
        in_place = type(piece) is np.ndarray and piece.dtype in _FLOATS
    else:
        # The CUDA kernels also read integers. The portable ones convert straight into their tile.
        in_place = getattr(piece.dtype, "char", "d") in "df?bBhilq"
    return 0 if in_place else piece.shape[1]


def dense_rows(layout: Layout, array: Array, place: Place) -> Array:
    """Return the entries of `array`, along its first axis, that belong to dense columns."""
    if not layout.coded or array is None:
        return array
    return place.xp.concat([array[whole, ...] for whole, _ in layout.dense_runs])


def side_by_side(layout: Layout, dense: Array, *coded: Array) -> Array:
    """Join values for the dense columns and for each part's codes, along their last axis."""
    if not coded:
        return dense
    parts = {whole.start: dense[..., own] for whole, own in layout.dense_runs}
    parts |= {part.start: each[..., :-1] for part, each in zip(layout.coded, coded, strict=True)}
    return namespace(dense).concat([parts[start] for start in sorted(parts)], axis=-1)
