"""Least squares on overlapping runs of rows: what the kernels take, and what they give.

No sum is ever taken away from another. Each window has a pivot: the row in it whose number has the
most trailing zero bits. Its cross-products are those of the rows before the pivot, summed backwards
from it, plus those from the pivot on, summed forwards. Neighbours share a pivot and so both running
sums, which keeps the work for a window independent of its length. Sums are taken about the pivot's
own values, so a window never meets a row that is not its own, not even as a centre.
"""

from typing import NamedTuple

import numpy as np

from gpureg.backend.place import HOST, Array, place_of

# Running sums restart after so many rows, whose total then joins those of the earlier tiles.
TILE_ROWS = 32
# A smaller sum of squares may have lost digits to underflow.
LEAST_SQUARE = 1e-250


class Series(NamedTuple):
    """Rows in their order, in float64. None has a missing value or the weight 0."""

    predictors: Array
    response: Array
    weights: Array | None
    intercept: bool

    @property
    def size(self) -> int:
        """The number of columns of Z = [design, response]."""
        return int(self.predictors.shape[1]) + self.intercept + 1

    def taken(self, positions: Array) -> "Series":
        """Return the rows at `positions`, which are on the host."""
        place = place_of(self.response)
        positions = place.put(positions)

        def take(array: Array) -> Array:
            # np.take would first copy an array that is not in C order.
            return array[positions] if place is HOST else place.xp.take(array, positions, axis=0)

        weights = None if self.weights is None else take(self.weights)
        return Series(take(self.predictors), take(self.response), weights, self.intercept)

    def columns(self, ones: float = 1.0) -> Array:
        """Return the transpose of Z, with `ones` in place of the intercept's."""
        place = place_of(self.response)
        first = place.full((int(self.intercept), self.response.shape[0]), ones)
        return place.xp.concat([first, self.predictors.mT, self.response[None, :]])

    def anchors(self, positions: Array) -> Array:
        """Return the transpose of these rows as centres, which are zero without an intercept."""
        if self.intercept:
            return self.taken(positions).columns(ones=0.0)
        return place_of(self.response).zeros((self.size, len(positions)))


class Wanted(NamedTuple):
    coef: bool = False
    se: bool = False
    sums: bool = False


class Figures(NamedTuple):
    """A row for each window, or None for what was not wanted.

    `sums` has the residual standard error, the explained and the residual sum of squares in some
    common unit, and the residual of the window's last row. The figures of a `doubtful` window mean
    nothing.
    """

    coef: Array
    se: Array
    sums: Array
    doubtful: Array


class Trust(NamedTuple):
    """When float64 is enough: the most for the estimated squared condition of a window's columns,
    and for that times their squared norms about zero, in units of those about the pivot.
    """

    condition: float
    offset: float


def pivots(first: Array, stop: Array) -> Array:
    """Return the pivot of each window, on the host. Each has the rows from `first` to `stop`."""
    last = stop.astype(np.int64) - 1
    # The highest bit in which `last` differs from the row before the window.
    bit = np.maximum(np.frexp((first - 1) ^ last)[1] - 1, 0)
    return np.where(first > 0, last >> bit << bit, 0)


def empty_figures(series: Series, count: int, wanted: Wanted) -> Figures:
    place, size = place_of(series.response), series.size
    xp = place.xp
    arrays = (
        xp.empty((count, width), dtype=xp.float64, device=place.device) if is_wanted else None
        for is_wanted, width in zip(wanted, (size - 1, size - 1, 4), strict=True)
    )
    return Figures(*arrays, xp.zeros(count, dtype=xp.bool, device=place.device))  # type: ignore[call-arg]


class Runs(NamedTuple):
    """The running sums that some windows need, on the host: a backward and a forward one for each
    distinct pivot. A table holds their values after each whole tile, with a first row of zeros.

    `of_windows` has each window's backward run, and its forward run is the next.
    """

    pivots: Array
    n_tiles: Array
    of_windows: Array

    @classmethod
    def of(cls, first: Array, stop: Array, own: Array) -> "Runs":
        """`own` has the windows' pivots. Neither end of the windows may ever move back."""
        is_new = np.diff(own, prepend=-1) != 0
        starts = np.flatnonzero(is_new)
        lasts, distinct = np.append(starts[1:], len(own)) - 1, own[starts]
        lengths = np.stack([distinct - first[starts], stop[lasts] - distinct], axis=1).ravel()
        return cls(distinct.repeat(2), lengths // TILE_ROWS, 2 * (np.cumsum(is_new) - 1))

    @property
    def before(self) -> Array:
        """How many tiles the earlier runs have."""
        return np.cumsum(self.n_tiles) - self.n_tiles
