"""The loops over a sparse matrix's entries, through SciPy. Numba and CuPy override them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.place import Array, Place

# On data with few distinct values, the rounding errors of one long running sum all lean the same
# way. So no sum takes more terms than this before it joins a total.
RUN_TERMS = 512
# SciPy's products are sparse themselves, so they are made in strips of this size.
_STRIP_CELLS = 1 << 17
# Up to so many cells for each pair of entries, a dense table of the products is quicker.
_CELLS_PER_PAIR, _TABLE_CELLS = 8, 1 << 23


class Entries:
    """Products with rows S, whose values are float64."""

    def column_totals(self, rows: SparseRows, factors: Array | None) -> Array:
        """Sum `factors`, or ones, over the rows in which each column has an entry."""
        each = None if factors is None else np.repeat(factors, np.diff(rows.starts))
        return np.bincount(rows.columns, each, rows.width)

    def split(self, rows: SparseRows, slots: Array, count: int) -> tuple[SparseRows, Array]:
        """Write out `count` columns in their `slots`. The rest, whose slot is -1, stay sparse."""
        xp = rows.place.xp
        others = xp.where(slots < 0, xp.arange(rows.width, dtype=slots.dtype), -1)
        return rows.renumbered(others, rows.width), rows.renumbered(slots, count).written_out()

    def times(self, rows: SparseRows, matrix: Array) -> Array:
        """Return S `matrix`."""
        return rows.as_scipy() @ matrix

    def transposed_times(self, rows: SparseRows, matrix: Array) -> Array:
        """Return S' `matrix`."""
        return sum(part.as_scipy(transposed=True) @ matrix[own] for own, part in self._runs(rows))

    def pair_sums(self, place: Place, size: int) -> Any:
        """Return empty sums for `add_pairs`, with `size` rows and two more columns."""
        return place.zeros((size, size + 2))

    def add_pairs(
        self, sums: Any, rows: SparseRows, first: int, roots: Array, beside: Array, places: Array
    ) -> None:
        """Add to a matrix A, for which A + A' is to hold the cross-products.

        The rows are multiplied by `roots`, unless that is None, and their columns lie in A from
        `first` on. Their products with the columns of `beside` go to A's columns `places`.
        """
        if roots is not None:
            rows = rows.holding(rows.values * np.repeat(roots, np.diff(rows.starts)))
        step, span = max(_STRIP_CELLS // max(rows.width, 1), 1), slice(first, first + rows.width)
        for _, part in self._runs(rows):
            n_pairs = np.square(np.diff(part.starts), dtype=float).sum() / 2
            if rows.width**2 <= min(_CELLS_PER_PAIR * n_pairs, _TABLE_CELLS):
                sums[span, span] += _pair_table(part)
                continue
            right, left = part.as_scipy(), part.as_scipy(transposed=True).tocsr()
            for top in range(0, rows.width, step):
                found = (left[top : top + step] @ right).tocoo(copy=False)
                sums[found.row + (first + top), found.col + first] += found.data / 2
        sums[span, places] += self.transposed_times(rows, beside)

    def some_columns(self, sums: Any, places: Array) -> Array:
        """Return some columns of A."""
        return sums[:, places]

    def symmetric(self, sums: Any, left: Array, right: Array) -> Array:
        """Return B + B', where B is the square part of A less `left` `right`'. A is used up."""
        half = sums[:, :-2]
        half -= left[:, None] * right
        return half + half.T

    def _runs(self, rows: SparseRows, start: int = 0) -> Iterator[tuple[slice, SparseRows]]:
        """Yield runs of rows, each with few entries in any one column."""
        n_rows, most = len(rows), 2 * RUN_TERMS
        if n_rows <= most or self.column_totals(rows, None).max(initial=0) <= most:
            yield slice(start, start + n_rows), rows
        else:
            yield from self._runs(rows[: n_rows // 2], start)
            yield from self._runs(rows[n_rows // 2 :], start + n_rows // 2)


def _pair_table(rows: SparseRows) -> Array:
    """Return the sums of each pair's products in one of its two cells, and half of the squares."""
    width, lengths = rows.width, np.diff(rows.starts)
    cells = np.zeros(width * width)
    cells[:: width + 1] = np.bincount(rows.columns, rows.values * rows.values / 2, width)
    order = np.argsort(-lengths)
    falling = -lengths[order]
    while len(order) and (longest := -falling[0]) > 1:
        # Rows of like lengths stand side by side, so one call takes the k-th entry of each.
        count = np.searchsorted(falling, -longest / 2)
        entries = rows.starts[order[:count]] + np.arange(longest)[:, None]
        values, columns = (each.take(entries, mode="clip") for each in (rows.values, rows.columns))
        for k, n_rows in enumerate(np.searchsorted(falling[:count], -np.arange(1, longest)), 1):
            places = columns[:k, :n_rows] + columns[k, :n_rows].astype(np.intp) * width
            np.add.at(cells, places.ravel(), (values[:k, :n_rows] * values[k, :n_rows]).ravel())
        order, falling = order[count:], falling[count:]
    return cells.reshape(width, width)


ON_HOST = Entries()
