"""Which rows the window of each row has, and those rows in their order."""

from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels.groups import order_by
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.kernels.windows import Series
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.times import Times, Window

# As shares of a window's length: what adding up fractional steps may lose, and the most that
# rounding can excuse.
_SAME_LENGTH, _MOST_SLACK = 1e-9, 0.01


class Gathered(NamedTuple):
    """The rows that can be fitted, in the input's order.

    `numbers` has their places in the input, unless they are all of it, and `copies` their
    frequencies. Both are on the host.
    """

    series: Series
    numbers: Array | None
    copies: Array | None


class Spans(NamedTuple):
    """The windows, on the host, sorted by group and time.

    `order` has the row that ends each, and is None if that is its position. A window has the sorted
    rows from `opening` to its own, of which those from `first` to `stop` among the fitted ones
    count. `arranged` picks the fitted ones, in that order, from the gathered rows. A `short` window
    has no fit.
    """

    order: Array | None
    arranged: Array | None
    opening: Array
    first: Array
    stop: Array
    nobs: Array
    short: Array

    def in_input_order(self, values: Array) -> Array:
        if self.order is None:
            return values
        place, positions = place_of(values), np.empty_like(self.order)
        positions[self.order] = np.arange(len(positions))
        return place.xp.take(values, place.put(positions), axis=0)


def gathered(design: Design) -> Gathered:
    """Read a settled design into memory. One matrix of float64 is not copied."""
    intercept, xp = design.columns.intercept, design.place.xp

    def of_chunk(chunk: Chunk) -> list[tuple[Array, ...]]:
        block = chunk.block(slice(0, chunk.n_rows))
        place = block.place
        if block.weights is not None:
            (used,) = place.xp.nonzero(block.row_weights() > 0)
            block = block if used.shape[0] == block.n_rows else block.take(used)
        picked = range(chunk.n_rows) if block.pick is None else to_host(block.pick)
        block = block.written_out()
        if len(block.dense) == 1 and not block.coded:
            predictors = place.float64(block.dense_pieces()[0])
        else:
            rows = make_tile(block._replace(weights=None), None).expanded()
            predictors = rows[:, int(intercept) : -1]
        weights = None if block.weights is None else block.row_weights()
        copies = None if block.frequencies is None else to_host(place.float64(block.frequencies))
        return [(predictors, place.float64(block.target()), weights, copies, picked, chunk.n_rows)]

    *arrays, copies, picked, lengths = zip(*design.chunks.fold(of_chunk, list.__add__), strict=True)
    joined = (
        parts[0] if len(parts) == 1 or parts[0] is None else xp.concat(parts) for parts in arrays
    )
    series, numbers = Series(*joined, intercept), None  # type: ignore[call-arg]
    if series.response.shape[0] < sum(lengths):
        starts = np.cumsum([0, *lengths])
        numbers = np.concatenate(
            [np.asarray(own, dtype=np.int64) + at for own, at in zip(picked, starts, strict=False)]
        )
    return Gathered(series, numbers, None if copies[0] is None else np.concatenate(copies))


def spans_of(
    rows: Gathered, n_rows: int, codes: Array | None, times: Times | None, window: Window,
    min_rows: int | None,
) -> Spans:  # fmt: skip
    """`codes` has each row's group, or -1. A row without a group or a time is in no window."""
    placed = None
    if codes is not None or (times is not None and not times.present.all()):
        codes = np.zeros(n_rows, dtype=np.int32) if codes is None else codes
        placed = codes >= 0 if times is None else (codes >= 0) & times.present
        codes = np.where(placed, codes, codes.max() + 1)
    order = _order(codes, times)

    def arranged(values: Array) -> Array:
        return values if order is None else values[order]

    ends = np.arange(1, n_rows + 1, dtype=np.int32)
    opening = np.zeros(n_rows, dtype=np.int32)
    if codes is not None:
        codes, sizes = arranged(codes), np.bincount(codes)
        opening = np.repeat((np.cumsum(sizes) - sizes).astype(np.int32), sizes)
    short = np.zeros(n_rows, dtype=bool)
    if window.rows is not None:
        start = ends - min(window.rows, n_rows + 1)
        short = start < opening if min_rows is None else short
        opening = np.maximum(start, opening)
    elif window.nanoseconds or window.span:
        assert times is not None
        values = arranged(np.where(times.present, times.values, times.values[times.present][0]))
        opening = _openings(values, times.length(window), times.roundoff, codes).astype(np.int32)

    first, stop, chosen = opening, ends, order
    if rows.numbers is not None or (placed is not None and not placed.all()):
        sources = np.full(n_rows, -1)
        sources[slice(None) if rows.numbers is None else rows.numbers] = np.arange(
            rows.series.response.shape[0]
        )
        sources = arranged(sources if placed is None else np.where(placed, sources, -1))
        before = np.cumulative_sum(sources >= 0, dtype=np.int32, include_initial=True)
        first, stop, chosen = before[opening], before[1:], sources[sources >= 0]
        if np.array_equal(chosen, np.arange(rows.series.response.shape[0])):
            chosen = None
    nobs = stop - first
    if rows.copies is not None:
        copies = rows.copies if chosen is None else rows.copies[chosen]
        counted = np.cumulative_sum(copies, include_initial=True)
        nobs = counted[stop] - counted[first]
    short |= nobs < (rows.series.size if min_rows is None else min_rows)
    return Spans(order, chosen, opening, first, stop, nobs, short)


def _order(codes: Array | None, times: Times | None) -> Array | None:
    """Return the rows sorted by group and time, with ties as they came, or None if they are."""
    order = None
    if times is not None:
        ahead = times.values[1:] >= times.values[:-1]
        if codes is not None and (codes[1:] >= codes[:-1]).all():
            ahead |= codes[1:] > codes[:-1]
        if not ahead.all():
            order = np.argsort(times.values, kind="stable")
    if codes is not None:
        codes = codes if order is None else codes[order]
        if not (codes[1:] >= codes[:-1]).all():
            within = order_by(codes, codes.max())
            order = within if order is None else order[within]
    return order


def _openings(values: Array, length: float, roundoff: float, codes: Array | None) -> Array:
    """Return the first row of its group that is less than `length` before each sorted row."""
    if values.dtype.kind != "f":
        # Counted from the earliest, times have room for any length that matters.
        values = (values - values.min()).astype(np.uint64)
        length = min(int(length), int(values.max()) + 1)
        earliest = np.maximum(values, np.uint64(length - 1)) - np.uint64(length - 1)
    else:
        if (values != np.rint(values)).any():
            # Times such as tenths or twelfths are rounded. That must not let in, now and then, the
            # row that is one whole length back.
            slack = 4 * roundoff * np.abs(values) + _SAME_LENGTH * length
            length = length - np.minimum(slack, _MOST_SLACK * length)
        earliest = np.minimum(np.nextafter(values - length, np.inf), values)
    if codes is not None:
        every, shift = np.sort(values), codes.astype(np.int64) * len(values)
        values, earliest = (shift + np.searchsorted(every, each) for each in (values, earliest))
    return np.minimum(np.searchsorted(values, earliest), np.arange(len(values)))
