"""A run of consecutive rows of a design, as views of the user's data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

from gpureg.backend.place import HOST, Array, Place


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


class Coded(NamedTuple):
    """Columns with at most one non-zero per row, as the dummies of a factor have.

    Row i has `values[i]` (or 1) in column `codes[i]`. The code after the last column means none.
    """

    codes: Array
    values: Array | None = None


class Block(NamedTuple):
    """Rows of a design. `dense` holds 2-D pieces of any real dtype, without the ones.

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
    # Sums that were made along with the block, which a fit's first pass adds up.
    totals: Any = None

    def moved(self, place: Place) -> "Block":
        if place == self.place:
            return self
        pick = None if self.pick is None else place.put(self.pick)
        dense = tuple(map(place.put, self.dense))
        return self._with_each(place.put)._replace(place=place, dense=dense, pick=pick)

    def take(self, rows: Array) -> "Block":
        """Return the rows at the positions `rows`."""
        take = self.place.xp.take
        pick = rows if self.pick is None else take(self.pick, rows)
        block = self._with_each(lambda array: take(array, rows))
        return block._replace(n_rows=rows.shape[0], pick=pick)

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
            groups=tuple(map(change, self.groups)),
        )

    def dense_pieces(self) -> tuple[Array, ...]:
        """Return the dense pieces with only the picked rows."""
        if self.pick is None:
            return self.dense
        if self.place is HOST:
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

    def weight_tallies(self) -> list[Array]:
        """Return what each row adds to the number with a weight, and to the sum of their logs."""
        xp, weights = self.place.xp, self.row_weights()
        return [self.place.float64(weights > 0), xp.log(xp.where(weights > 0, weights, 1.0))]

    def target(self) -> Array:
        """Return the last column of Z: the response less the offset, or zeros for new rows."""
        if self.response is None:
            return self.place.zeros(self.n_rows)
        if self.offset is None:
            return self.response
        return self.place.float64(self.response) - self.place.float64(self.offset)
