"""Products with the dummies of absorbed effects, in the Array API. Numba overrides them.

A table has a row for each dummy, and a column for each variable that the dummies are fitted to.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.groups import add_group_sums, group_sums
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import HOST, Array, Place, place_of

_BLOCK_ROWS = 1 << 16
_DEVICE_ROWS = 1 << 21
_SPAN_ROWS = 100_000
_MOST_SPANS = 16


class Term(NamedTuple):
    """The `size` dummies from a table's row `start`. Row i has `values[i]`, or 1, at `codes[i]`."""

    codes: Array
    values: Array | None
    start: int
    size: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def of_rows(self, rows: slice | Array) -> "Term":
        return self._replace(codes=of_rows(self.codes, rows), values=of_rows(self.values, rows))


def of_rows(vector: Array | None, rows: slice | Array) -> Array:
    if vector is None:
        return None
    return vector[rows] if isinstance(rows, slice) else place_of(vector).xp.take(vector, rows)


# Given a table v of the other effects, and the sums b of the eliminated one or None, a sweep finds
# c = G^-1 (b - D1' W D2 v). It returns D2' W (D2 v + D1 c), and c if there were sums.
Sweep = Callable[[Array, Array | None], tuple[Array, Array | None]]


class LevelKernels:
    def width(self, n_columns: int) -> int:
        """Return the columns of a table or a tile, of which the spare ones hold zeros."""
        return n_columns

    def block_rows(self, place: Place, width: int, n_dummies: int) -> int:
        """A block's sums have a row for each dummy, so it should have as many rows."""
        rows = _BLOCK_ROWS if place is HOST else _DEVICE_ROWS
        return max(rows * 8 // max(width, 8), min(n_dummies, 4 * rows))

    def tile(self, block: Block, centre: Array) -> Array:
        """Return Z - centre as a new matrix, without the weights."""
        return make_tile(block._replace(weights=None), centre).expanded()

    def totals(self, codes: Array, size: int, weights: Array | None) -> Array:
        """Return the sum of the weights, or the number of rows, for each code."""
        place = place_of(codes)
        if place is HOST:
            return np.bincount(codes, weights, size).astype(np.float64, copy=False)
        ones = place.xp.broadcast_to(place.full(1, 1.0), (codes.shape[0], 1))
        return group_sums(codes, size, ones, weights)[:, 0]

    def add_sums(
        self, table: Array, terms: Sequence[Term], tile: Array, weights: Array | None
    ) -> None:
        """Add D' W `tile` to `table`."""
        for term in terms:
            factors = product(term.values, weights)
            if term.size > 8 * tile.shape[0] and isinstance(tile, np.ndarray):
                rows = tile if factors is None else tile * factors[:, None]
                add_group_sums(table[term.span], term.codes, rows)
            else:
                table[term.span, :] += group_sums(term.codes, term.size, tile, factors)

    def subtract(self, tile: Array, terms: Sequence[Term], table: Array) -> None:
        """Take D `table` from `tile`."""
        for term in terms:
            tile -= _gathered(term, table)

    def sweeper(
        self, first: Sequence[Term], others: Sequence[Term]
    ) -> Callable[[Array | None, Array], Sweep]:
        """Return what makes the sweep from the weights and from G^-1, of shape (q, q, levels).

        `first` are the q terms of the effect that is eliminated. Both tables start at row 0.
        """
        place, n_rows = place_of(first[0].codes), first[0].codes.shape[0]

        def under(weights: Array | None, inverse: Array) -> Sweep:
            def sweep(table: Array, sums: Array | None) -> tuple[Array, Array | None]:
                width, size = table.shape[1], len(first) * first[0].size
                step = self.block_rows(place, width, size)

                def add(total: Array, terms: Sequence[Term], own: Array | None) -> Array:
                    for start in range(0, n_rows, step):
                        rows = slice(start, min(start + step, n_rows))
                        parts = [_gathered(term.of_rows(rows), table) for term in others]
                        if own is not None:
                            parts += [_gathered(term.of_rows(rows), own) for term in first]
                        chosen = [term.of_rows(rows) for term in terms]
                        self.add_sums(
                            total, chosen, sum(parts[1:], parts[0]), of_rows(weights, rows)
                        )
                    return total

                known = add(place.zeros((size, width)), first, None)
                own = by_level(inverse, -known if sums is None else sums - known)
                return add(place.zeros(table.shape), others, own), own

            return sweep

        return under

    def components(self, first: Array, second: Array, sizes: tuple[int, int]) -> int:
        """Count the connected parts of the graph whose edges are the rows. It is on the host."""
        return int(connected_parts(first, second, sizes).max()) + 1


def connected_parts(first: Array, second: Array, sizes: tuple[int, int]) -> Array:
    """Number the part of the graph that each level of the first effect, then the second, is in."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.ones(len(first), dtype=bool), (first, second + sizes[0])
    return connected_components(coo_array(edges, shape=(sum(sizes),) * 2), directed=False)[1]


def n_spans(n_rows: int, n_dummies: int) -> int:
    """Return how many runs of rows get sums of their own. The number of threads has no say."""
    count = min(n_rows // max(_SPAN_ROWS, 16 * n_dummies), _MOST_SPANS)
    return count - count % 2 if count > 1 else 2 if n_rows > max(_SPAN_ROWS, 4 * n_dummies) else 1


def product(first: Array | None, second: Array | None) -> Array | None:
    """Multiply two vectors, where None stands for ones."""
    return second if first is None else first if second is None else first * second


def by_level(matrices: Array, table: Array) -> Array:
    """Multiply each level's q rows of an effect's table by its matrix, from (q, q, levels)."""
    count, _, size = matrices.shape
    if count == 1:
        return table * matrices[0, 0, :][:, None]
    rows = [
        sum(matrices[i, j, :][:, None] * table[j * size : (j + 1) * size, :] for j in range(count))
        for i in range(count)
    ]
    return place_of(table).xp.concat(rows)


def _gathered(term: Term, table: Array) -> Array:
    rows = place_of(table).xp.take(table[term.span, :], term.codes, axis=0)
    return rows if term.values is None else rows * term.values[:, None]


PORTABLE = LevelKernels()
