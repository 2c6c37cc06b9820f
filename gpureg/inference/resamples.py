"""How often each row or cluster is drawn, in a form that any block of rows can look up.

The units lie in segments. A draw first shares its total among the segments, and each segment
then has a random stream of its own. So the counts are exactly multinomial, and do not depend on
how the rows are cut into blocks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError
from gpureg.inference.cluster_rows import appearance_order
from gpureg.inference.residuals import FittedRows

_SEGMENT = 256
_DRAWS_AT_ONCE = 256
# The most counts that are held for clusters, at a byte each.
_CLUSTER_COUNTS = 1 << 26
# Beyond so many copies in all and for each row, a row is drawn by its share and not copy by copy.
_MANY_COPIES, _MANY_EACH = 1 << 20, 32


class Units(NamedTuple):
    """What is drawn: so many rows or clusters.

    `numbers` are the input's numbers of the rows that were fitted, if some were not. `ends` are
    their running sums of frequencies. `positions` gives each cluster's code its place in the order
    of drawing.
    """

    size: int
    numbers: Array | None = None
    ends: Array | None = None
    positions: Array | None = None

    @property
    def total(self) -> int:
        return self.size if self.ends is None else int(self.ends[-1])

    @property
    def by_share(self) -> bool:
        return self.total > max(_MANY_COPIES, _MANY_EACH * self.size)


def cluster_units(rows: FittedRows, count: int) -> Units:
    positions = np.zeros(count + 1, dtype=np.int64)
    positions[appearance_order(rows, count)] = np.arange(count)
    return Units(count, positions=positions)


def row_units(rows: FittedRows) -> Units:
    def used(block: Block) -> list[tuple[Array, Array]]:
        kept = slice(None) if block.weights is None else to_host(block.weights) > 0
        counts = None if block.frequencies is None else to_host(block.frequencies)[kept]
        return [(to_host(block.row_numbers())[kept], counts)]

    parts = rows.design.reduce(Pass(used, list.__add__, streaming=True))
    numbers = np.concatenate([numbers for numbers, _ in parts])
    if (np.diff(numbers) <= 0).any():
        raise DataError("These rows cannot be resampled. Fit them by themselves with ols.")
    ends = None
    if parts[0][1] is not None:
        ends = np.cumsum(np.concatenate([counts for _, counts in parts]).astype(np.int64))
    return Units(len(numbers), None if numbers[-1] == len(numbers) - 1 else numbers, ends)


class Resamples(NamedTuple):
    """Some draws: for each, how many of its units fall in each segment."""

    units: Units
    key: tuple[int, int]
    totals: Array
    # For clusters, the counts of all of them.
    table: Array | None = None

    def of_block(self, block: Block, chosen: Array) -> Array:
        """Return on the host each `chosen` draw's count of each row that has a weight."""
        units = self.units
        if units.positions is not None:
            assert self.table is not None
            return self.table[np.ix_(chosen, units.positions[to_host(block.groups[0])])]
        if not block.n_rows:
            return np.zeros((len(chosen), 0))
        ranks: Array = to_host(block.row_numbers())
        ranks = ranks if units.numbers is None else np.searchsorted(units.numbers, ranks)
        is_run = units.numbers is None and ranks[-1] < units.size
        ranks = np.minimum(ranks, units.size - 1)
        counts = self.counts(int(ranks[0]), int(ranks[-1]) + 1, chosen)
        return counts if is_run else counts[:, ranks - ranks[0]]

    def counts(self, first: int, stop: int, chosen: Array, dtype: type = np.float64) -> Array:
        """Return each `chosen` draw's counts of a run of units."""
        ends, n_draws = self.units.ends, len(self.totals)
        by_copy = ends is not None and not self.units.by_share
        low, high = first, stop
        if ends is not None and by_copy:
            low, high = int(ends[first - 1]) if first else 0, int(ends[stop - 1])
        result: Array = np.zeros((len(chosen), stop - first), dtype)
        picked = slice(None) if len(chosen) == n_draws else chosen
        for segment in range(low // _SEGMENT, -(-high // _SEGMENT)):
            start = segment * _SEGMENT
            own = slice(max(low - start, 0), min(high - start, _SEGMENT))
            counts = self._segment(segment)[picked, own]
            places = np.arange(start + own.start, start + own.stop)
            if ends is not None and by_copy:
                places, starts = np.unique(
                    np.searchsorted(ends, places, "right"), return_index=True
                )
                counts = np.add.reduceat(counts, starts, axis=1)
            target = result[:, places[0] - first : places[-1] + 1 - first]
            np.add(target, counts, out=target, casting="unsafe")
        return result

    def _segment(self, segment: int) -> Array:
        units, start = self.units, segment * _SEGMENT
        rng = np.random.default_rng([*self.key, segment + 1])
        totals = self.totals[:, segment].astype(np.int64)
        if units.ends is not None and units.by_share:
            before = units.ends[start - 1] if start else 0
            shares = np.diff(units.ends[start : start + _SEGMENT], prepend=before)
            return rng.multinomial(totals, shares / shares.sum())
        size = min(units.total - start, _SEGMENT)
        keys = np.repeat(np.arange(0, len(totals) * size, size), totals)
        keys += rng.integers(size, size=len(keys), dtype=np.uint8)
        return np.bincount(keys, minlength=len(totals) * size).reshape(-1, size)


def resamples(units: Units, draws: int, seed: int) -> Iterator[Resamples]:
    """Yield the draws in groups."""
    if units.ends is not None and units.by_share:
        stops = np.append(units.ends[_SEGMENT - 1 : -1 : _SEGMENT], units.total)
    else:
        stops = np.append(np.arange(_SEGMENT, units.total, _SEGMENT), units.total)
    shares, step = np.diff(stops, prepend=0) / units.total, _DRAWS_AT_ONCE
    if units.positions is not None:
        step = min(step, _CLUSTER_COUNTS // units.size + 1)
    for number, start in enumerate(range(0, draws, step)):
        rng, size = np.random.default_rng([seed, number, 0]), min(step, draws - start)
        totals = np.empty((size, len(shares)), np.int64 if units.by_share else np.int16)
        for own in totals:
            own[:] = rng.multinomial(units.total, shares)
        group = Resamples(units, (seed, number), totals)
        if units.positions is not None:
            group = group._replace(table=group.counts(0, units.size, np.arange(size), np.uint8))
        yield group
