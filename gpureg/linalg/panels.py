"""The rows of many fits side by side, so that further work on them is one batched operation.

Groups, responses and windows each have their own way to a panel. What is done with it, such as a
QR, a robust covariance or a look at single rows, is then written once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.groups import order_by
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.kernels.windows import Series
from gpureg.backend.place import HOST, Array, place_of, to_host
from gpureg.data.design.design import Design

_HOST_CELLS = 1 << 18
_DEVICE_CELLS = 1 << 22

Arrays = tuple[Array, ...]


class Panel(NamedTuple):
    """Some rows of Z for each of some fits, in their order, with shape (fits, rows, columns).

    `slots` gives each fit's position among those that were chosen. A fit's rows are padded with
    finite ones of weight 0. `copies` has the frequencies, if there are any.
    """

    slots: Array
    rows: Array
    weights: Array
    copies: Array | None = None

    def own(self, values: Array) -> Array:
        """Return these fits' entries of an array that has one for every chosen fit."""
        return place_of(values).xp.take(values, self.slots, axis=0)

    def about(self, centres: Array) -> Array:
        """Return the rows less their fit's centre, and zeros for those without weight."""
        centred = self.rows - self.own(centres)[:, None, :]
        return place_of(centred).xp.where(self.weights[..., None] > 0, centred, 0.0)


class Panels(Protocol):
    def __call__(
        self, chosen: Array, work: Callable[[Panel], Arrays], combine: Callable[..., Arrays]
    ) -> Arrays:
        """Return arrays with a leading axis over the `chosen` fits, whose numbers are in order.

        `work` gives them for a panel, and `combine` joins those of consecutive rows.
        """


def among(panels: Panels, numbers: Array) -> Panels:
    """Return the panels of some fits, which are numbered afresh from 0."""
    return lambda chosen, work, combine: panels(numbers[chosen], work, combine)


def plain_rows(block: Block) -> Array:
    """Return a block's Z as one matrix, neither centred nor weighted."""
    return make_tile(block._replace(weights=None), None).expanded()


def of_groups(design: Design, count: int) -> Panels:
    """Return the panels of the `count` codes in the blocks' last groups."""
    place, size = design.place, design.columns.layout.n_columns + 1

    def panels(chosen: Array, work: Any, combine: Any) -> Arrays:
        lookup = np.full(count + 1, len(chosen), dtype=np.int32)
        lookup[chosen] = np.arange(len(chosen))

        def of_block(block: Block) -> Arrays:
            slots = lookup[to_host(block.groups[-1])]
            if len(kept := np.flatnonzero(slots < len(chosen))) < len(slots):
                block, slots = block.take(block.place.put(kept)), slots[kept]
            return _by_code(block, slots, len(chosen), work)

        cells = 2 * len(chosen) * size**2
        with place.active():
            return design.reduce(Pass(of_block, combine, row_cells=2 * size, result_cells=cells))

    return panels


def _by_code(block: Block, codes: Array, count: int, work: Callable[[Panel], Arrays]) -> Arrays:
    """Groups of like size are padded to a power of 2, and make one panel."""
    place, n_rows = block.place, block.n_rows
    xp, size = place.xp, block.layout.n_columns + 1
    order, lengths = np.append(order_by(codes, count), n_rows), np.bincount(codes, minlength=count)
    starts = np.cumsum(lengths) - lengths
    heights = 2 ** np.ceil(np.log2(np.maximum(lengths, size))).astype(int)
    rows = xp.concat([plain_rows(block), place.zeros((1, size))])
    vectors = [xp.concat([block.row_weights(), place.zeros(1)])]
    if block.frequencies is not None:
        vectors.append(xp.concat([place.float64(block.frequencies), place.zeros(1)]))
    results, members = [], []
    for height in np.unique(heights).tolist():
        own, steps = np.flatnonzero(heights == height), np.arange(height)
        sources = order[np.where(steps < lengths[own, None], starts[own, None] + steps, n_rows)]
        sources = place.put(sources.ravel())
        padded = (
            xp.reshape(xp.take(each, sources, axis=0), (len(own), height, *each.shape[1:]))
            for each in (rows, *vectors)
        )
        results.append(work(Panel(place.put(own), *padded)))
        members.append(own)
    back = place.put(np.argsort(np.concatenate(members)))
    return tuple(xp.take(xp.concat(each), back, axis=0) for each in zip(*results, strict=True))


def of_windows(series: Series, first: Array, stop: Array, copies: Array | None) -> Panels:
    """Return the panels of the rows from `first` to `stop`. `copies` has each row's frequency."""
    place = place_of(series.response)
    xp, cells = place.xp, _HOST_CELLS if place is HOST else _DEVICE_CELLS

    def of_some(numbers: Array, slots: Array) -> Panel:
        positions = first[numbers, None] + np.arange((stop[numbers] - first[numbers]).max())
        inside, shape = place.put(positions < stop[numbers, None]), positions.shape
        positions = np.minimum(positions, stop[numbers, None] - 1).ravel()
        rows = series.taken(positions)
        weights = (
            place.full(shape, 1.0) if rows.weights is None else xp.reshape(rows.weights, shape)
        )
        return Panel(
            place.put(slots),
            xp.reshape(rows.columns().mT, (*shape, series.size)),
            xp.where(inside, weights, 0.0),
            None if copies is None else place.put(copies[positions].reshape(shape)),
        )

    def panels(chosen: Array, work: Any, combine: Any) -> Arrays:
        step = max(cells // (int((stop[chosen] - first[chosen]).max()) * series.size), 1)
        parts = np.split(np.arange(len(chosen)), range(step, len(chosen), step))
        results = [work(of_some(chosen[slots], slots)) for slots in parts]
        return tuple(map(xp.concat, zip(*results, strict=True)))

    return panels
