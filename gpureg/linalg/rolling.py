"""The fits of overlapping windows, by the scheme that `backend/kernels/windows.py` describes.

All are solved in float64, by a kernel where there is one. Those for which that would not do are
summed and solved again in two words, by the same portable code.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels import jit, windows
from gpureg.backend.kernels.card.opening import card_at
from gpureg.backend.kernels.windows import TILE_ROWS, Figures, Runs, Series, Trust, Wanted
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, place_of, to_host, to_host_together
from gpureg.linalg.climb import TOLERANCE
from gpureg.linalg.elimination import Precise, pairs, precise_fits, quick_figures, taken, units_for
from gpureg.linalg.rank import MOST_GROWTH, NORM_NOISE
from gpureg.linalg.twofold import Twofold, each

# The cells of the running sums that are held at once.
_HOST_CELLS = 1 << 19
_DEVICE_CELLS = 1 << 24
_FEW_CELLS = 1 << 21
# In two words the largest value of a column becomes 2 to this power. Its square is then finite, and
# values that are 1e270 times smaller still keep the digits of theirs.
_LARGEST_EXPONENT = 450
# A column whose values are further apart than the square of this cannot have one unit.
_FAR = 1e100


def quick_windows(
    series: Series, first: Array, stop: Array, roundoff: tuple[float, ...], wanted: Wanted
) -> Figures:
    """Fit the rows from `first` to `stop` of each window in float64. An empty one gets NaN."""
    place, count = place_of(series.response), len(first)
    # The condition is an estimate, so the rank rule is given a wide berth.
    noise = 10 * MOST_GROWTH * max(*roundoff, NORM_NOISE)
    trust = Trust(TOLERANCE / (4 * UNIT_ROUNDOFF), noise**-2)
    figures = windows.empty_figures(series, count, wanted)
    if fit_windows := _kernel_for(series, count):
        fit_windows(series, first, stop, trust, figures)
        return figures
    for array in figures[:3]:
        if array is not None:
            array[...] = np.nan
    (chosen,) = np.nonzero(stop > first)
    first, stop = first[chosen], stop[chosen]
    for part, gram, anchors in _Summing(series).windows(first, stop):
        last = series.taken(stop[part] - 1).columns() - anchors if wanted.sums else None
        counts = place.asarray(stop[part] - first[part])
        found = quick_figures(gram, anchors, last, counts, series.intercept, trust, wanted)
        for array, values in zip(figures, found, strict=True):
            if array is not None:
                put_rows(array, chosen[part], values)
    return figures


def _kernel_for(series: Series, count: int) -> Callable[..., None] | None:
    """Return the `fit_windows` of a kernel, if one is worth having for so many windows."""
    place = place_of(series.response)
    # In the portable code, a window takes as long as so many cells of a plain fit.
    cells = 2 * count * series.size**3
    if place is HOST and jit.for_cells("gpureg.backend.kernels.compiled.rolling", cells=cells):
        from gpureg.backend.kernels.compiled.rolling import fit_windows

        return fit_windows
    if (card := card_at(place)) and card.takes_windows(series):
        return card.fit_windows
    return None


def precise_windows(series: Series, first: Array, stop: Array) -> Iterator[tuple[Array, Precise]]:
    """Fit windows that are not empty in two words. Yield some at a time, with their numbers."""
    for own, numbers in _of_like_sizes(series, first, stop):
        for part, precise in _in_one_unit(own, first[numbers], stop[numbers]):
            yield numbers[part], precise


def _of_like_sizes(series: Series, first: Array, stop: Array) -> Iterator[tuple[Series, Array]]:
    """Sort the windows into sets that can share units, so that a vast value spoils no other window.

    Each set comes with the rows in which what it does not have, or could not notice, is zero.
    """
    place, width = place_of(series.response), series.predictors.shape[1]
    xp, waiting = place.xp, [(series, np.arange(len(first)))]
    while waiting:
        rows, numbers = waiting.pop()
        columns = [rows.predictors[:, j] for j in range(width)]
        columns += [each for each in (rows.response, rows.weights) if each is not None]
        span, ends = slice(int(first[numbers[0]]), int(stop[numbers[-1]])), []
        for column in columns:
            sizes = xp.abs(column[span])
            ends.append(xp.stack([xp.min(xp.where(sizes > 0, sizes, xp.inf)), xp.max(sizes)]))
        least, most = to_host(xp.stack(ends, axis=1))
        if not (is_wide := least < most / _FAR**2).any():
            yield rows, numbers
            continue
        j = int(is_wide.argmax())
        column, largest = columns[j], float(most[j])
        is_vast = xp.abs(column) > largest / _FAR
        before = np.cumulative_sum(to_host(is_vast), include_initial=True)
        has_vast = before[stop[numbers]] > before[first[numbers]]
        for own, zeros in (has_vast, xp.abs(column) < largest / _FAR**2), (~has_vast, is_vast):
            if own.any():
                columns[j] = xp.where(zeros, 0.0, column)
                predictors = xp.stack(columns[:width], axis=1) if j < width else rows.predictors
                weights = None if rows.weights is None else columns[-1]
                cleared = Series(predictors, columns[width], weights, rows.intercept)
                waiting.append((cleared, numbers[own]))


def _in_one_unit(series: Series, first: Array, stop: Array) -> Iterator[tuple[slice, Precise]]:
    place = place_of(series.response)
    xp = place.xp

    def sizes(matrix: Array) -> Array:
        own = matrix[int(first[0]) : int(stop[-1]), :]
        return xp.maximum(xp.max(own, axis=0), -xp.min(own, axis=0))

    largest = xp.concat([sizes(series.predictors), sizes(series.response[:, None])])
    units = xp.concat(
        [place.full(int(series.intercept), 1.0), units_for(largest, _LARGEST_EXPONENT)]
    )
    root = 1.0 if series.weights is None else units_for(xp.sqrt(sizes(series.weights[:, None])))
    for part, gram, anchors in _Summing(series, units[:, None], root).windows(first, stop):
        yield part, precise_fits(gram, anchors, units[:, None], root, series.intercept)


def on_host_if_few(
    series: Series, first: Array, stop: Array
) -> tuple[Series, Array, Array, Array] | None:
    """Return the rows of a few windows on the host, their numbers, and the windows' ends in them.

    Work in two words is thousands of steps, each of which takes less time there than a launch.
    """
    fresh = stop - np.maximum(first, np.append(0, stop[:-1]))
    ends = np.cumsum(fresh)
    if (len(first) + ends[-1]) * series.size**2 > _FEW_CELLS:
        return None
    rows = np.arange(ends[-1]) + np.repeat(stop - ends, fresh)
    own = series.taken(rows)
    x, y, *weights = to_host_together([each for each in own[:3] if each is not None])
    own = Series(x, y, weights[0] if weights else None, own.intercept)
    return own, rows, ends - (stop - first), ends


def put_rows(array: Array, rows: Array, values: Array) -> None:
    """Set the `rows` of an array, which are on the host and in order."""
    span, place = slice(int(rows[0]), int(rows[-1]) + 1), place_of(array)
    values = place.put(values)
    if (length := span.stop - span.start) == len(rows):
        array[span, ...] = values
    elif place is HOST or place.is_cupy:
        array[place.put(rows)] = values
    else:
        # The Array API assigns through masks, but not through positions.
        part, mask = array[span, ...], np.zeros(length, dtype=bool)
        mask[rows - span.start] = True
        part[place.put(mask)] = values
        array[span, ...] = part


def _cuts(costs: Array, most: int) -> list[slice]:
    """Cut a sequence into parts that cost about `most`, given what it costs up to each item."""
    starts = np.flatnonzero(np.diff(costs // most, prepend=-1)).tolist()
    return [slice(*ends) for ends in pairwise([*starts, len(costs)])]


class _Summing(NamedTuple):
    """With `units`, the sums are in two words, and scaled as `precise_fits` takes them."""

    series: Series
    units: Array | None = None
    weight_unit: Array | float = 1.0

    @property
    def most_rows(self) -> int:
        """How many rows' cross-products are held at once."""
        cells = _HOST_CELLS if place_of(self.series.response) is HOST else _DEVICE_CELLS
        return max(cells // len(pairs(self.series.size)[0]), 8 * TILE_ROWS)

    def windows(self, first: Array, stop: Array) -> Iterator[tuple[slice, Any, Array]]:
        """Yield some windows at a time, with their cross-products and the anchors of those."""
        pivots = windows.pivots(first, stop)
        # Windows with one pivot stay together, since they share a table.
        starts = np.where(np.diff(pivots, prepend=-1) != 0, np.arange(len(first)), 0)
        for group in _cuts(np.maximum.accumulate(starts), 4 * self.most_rows):
            for part, gram in self._of_runs(first[group], stop[group], pivots[group]):
                part = slice(group.start + part.start, group.start + part.stop)
                yield part, gram, self.series.anchors(pivots[part])

    def _of_runs(self, first: Array, stop: Array, pivots: Array) -> Iterator[tuple[slice, Any]]:
        place, runs = place_of(self.series.response), Runs.of(first, stop, pivots)
        table, before = self._table(runs), runs.before
        # For both sides of each window: its run, its whole tiles, and the rows beyond those.
        run = runs.of_windows + np.arange(2)[:, None]
        whole, rest = np.divmod(np.stack([pivots - first, stop - pivots]), TILE_ROWS)
        is_new = np.diff(run, prepend=-1) | np.diff(whole, prepend=-1) != 0
        height = int(rest.max())
        costs = np.cumsum(np.maximum(is_new.sum(axis=0) * height // 2, 1) + 1) // 2
        for part in _cuts(costs, self.most_rows):
            opens = is_new[:, part].copy()
            opens[:, 0] = True
            own, tile = run[:, part][opens], whole[:, part][opens]
            entries = place.put(np.where(tile > 0, before[own] + tile, 0))
            sums = [taken(table, entries, axis=1)]
            for products in self._products(runs, own, tile, height):
                sums.append(sums[-1] + products)
            running = each(lambda *steps: place.xp.concat(steps, axis=1), *sums)
            del sums
            where = rest[:, part] * len(own) + np.cumsum(opens).reshape(2, -1) - 1
            backward, forward = (taken(running, place.put(side), axis=1) for side in where)
            del running
            yield part, backward + forward

    def _table(self, runs: Runs) -> Any:
        """Return the runs' sums after each whole tile, as columns after one of zeros."""
        place = place_of(self.series.response)
        run = np.repeat(np.arange(len(runs.pivots)), runs.n_tiles)
        tile = np.arange(len(run)) - runs.before[run]
        zeros = place.zeros((len(pairs(self.series.size)[0]), 1))
        totals = [zeros if self.units is None else Twofold(zeros, zeros)]
        for part in _cuts(np.arange(len(run)), max(self.most_rows // 8, 1)):
            products = self._products(runs, run[part], tile[part], TILE_ROWS)
            totals.append(sum(products, start=next(products)))
        table = each(lambda *parts: place.xp.concat(parts, axis=1), *totals)
        # A scan by doubling, whose rounding grows only with the logarithm of a run's length.
        tile, reach = np.append(0, tile), 1
        while reach <= tile.max():
            earlier = np.where(tile >= reach, np.arange(len(tile)) - reach, 0)
            table, reach = table + taken(table, place.put(earlier), axis=1), 2 * reach
        return table

    def _products(self, runs: Runs, run: Array, tile: Array, height: int) -> Iterator[Any]:
        """Yield the cross-products of the first row of each of some tiles, then the second..."""
        series, place = self.series, place_of(self.series.response)
        steps = tile * TILE_ROWS + np.arange(height)[:, None]
        pivots = runs.pivots[run]
        # Rows past the end of a run come after all that its windows read.
        positions = np.where(run % 2, pivots + steps, pivots - 1 - steps)
        rows = series.taken(np.clip(positions, 0, series.response.shape[0] - 1).ravel())
        values, anchors = rows.columns(), series.anchors(pivots)
        left, right = map(place.put, pairs(series.size))
        for step in range(height):
            own = slice(step * len(run), (step + 1) * len(run))
            if self.units is None:
                centred: Any = values[:, own] - anchors
            else:
                centred = Twofold.difference(values[:, own] * self.units, anchors * self.units)
            weighted = centred
            if rows.weights is not None:
                weighted = centred * (rows.weights[own] * self.weight_unit * self.weight_unit)
            yield taken(weighted, left) * taken(centred, right)
