"""Each cluster's rows, or a few that stand for them, brought together on the host.

The rows have codes from `clusters.numbered`, in which the code `count` is for no cluster.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.groups import order_by
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import split_rows
from gpureg.backend.place import HOST, Array, to_host
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.inference.satterthwaite import gram_roots

# A pass collects an eighth of all the cells, within these bounds.
_LEAST_HELD, _MOST_HELD, _PASSES = 1 << 23, 1 << 27, 8
_BATCH_CELLS = 1 << 18
# From this width, a product for each cluster is faster than sums by code.
_WIDE = 40
_LONG_RUN = 64

Columns = Callable[[Rows], Array]


def _used_codes(block: Block) -> tuple[Array, Array]:
    """Return on the host the codes of the rows with a weight, and where in the block those are."""
    codes = to_host(block.groups[0])
    used = slice(None) if block.weights is None else to_host(block.weights) > 0
    return codes[used], used


def cluster_sizes(rows: FittedRows, count: int) -> Array:
    def sizes(block: Block) -> Array:
        return np.bincount(_used_codes(block)[0], minlength=count + 1)

    return rows.design.reduce(Pass(sizes, row_cells=0, result_cells=count, streaming=True))[:count]


def appearance_order(rows: FittedRows, count: int) -> Array:
    """Return the codes in the order of their first rows, which no type of label can change."""

    def first_seen(codes: Array) -> Array:
        starts = np.ones(len(codes), dtype=bool)
        starts[1:] = codes[1:] != codes[:-1]
        codes = codes[starts]
        firsts = np.full(count + 1, len(codes))
        np.minimum.at(firsts, codes, np.arange(len(codes)))
        return codes[np.sort(firsts[firsts < len(codes)])]

    job = Pass(
        lambda block: first_seen(_used_codes(block)[0]),
        lambda first, second: first_seen(np.concatenate([first, second])),
        row_cells=0,
        result_cells=count,
        streaming=True,
    )
    return rows.design.reduce(job)


def _slots(chosen: Array, count: int) -> Array:
    slots = np.full(count + 1, len(chosen), dtype=np.int32)
    slots[chosen] = np.arange(len(chosen))
    return slots


def cluster_grams(
    rows: FittedRows, count: int, chosen: Array, columns: Columns, width: int
) -> Array:
    """Return the cross-products of `columns` within each of the `chosen` clusters, in one pass."""
    place, kernels, n_chosen = rows.design.place, rows.design.kernels, len(chosen)
    slots = place.put(_slots(chosen, count))

    def work(part: Rows) -> Array:
        matrix, codes = columns(part), place.xp.take(slots, part.block.groups[0])
        if place is HOST and (found := _of_runs(matrix, codes, n_chosen)) is not None:
            return found
        block = Block.of_matrix(matrix)
        if width < _WIDE:
            return kernels.grams_by(block, place.zeros(width), codes, n_chosen + 1).grams[:-1, ...]
        grams = place.zeros((n_chosen, width, width))
        for slot, own in enumerate(split_rows(block, codes, n_chosen)):
            if own.n_rows:
                grams[slot, ...] = kernels.gram(own, None).dense
        return grams

    cells = n_chosen * width**2
    return to_host(rows.whitened().reduce(work, row_cells=width, result_cells=cells))


def _of_runs(matrix: Array, codes: Array, count: int) -> Array | None:
    """Return the cross-products by code if the codes come in long runs, as in sorted data."""
    changes = codes[1:] != codes[:-1]
    if _LONG_RUN * (np.count_nonzero(changes) + 1) > len(codes):
        return None
    grams = np.zeros((count, matrix.shape[1], matrix.shape[1]))
    for start, stop in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(codes)]):
        if codes[start] < count:
            grams[codes[start]] += matrix[start:stop].T @ matrix[start:stop]
    return grams


def _gathered(
    rows: FittedRows, count: int, chosen: Array, columns: Columns, width: int
) -> tuple[Array, Array]:
    """Return the rows of the `chosen` clusters, and the order that sorts them by cluster."""
    place, slots = rows.design.place, _slots(chosen, count)

    def work(part: Rows) -> list[tuple[Array, Array]]:
        codes, used = _used_codes(part.block)
        own = slots[codes]
        positions = np.arange(part.block.n_rows)[used][wanted := own < len(chosen)]
        return [(own[wanted], to_host(place.xp.take(columns(part), place.put(positions), axis=0)))]

    codes, parts = zip(*rows.whitened().reduce(work, list.__add__, row_cells=width), strict=True)
    return np.concatenate(parts), order_by(np.concatenate(codes), len(chosen))


def cluster_batches(
    rows: FittedRows, count: int, columns: Columns, width: int, *, condense: bool = True
) -> Iterator[Array]:
    """Yield every cluster's `columns` once, in arrays of shape (clusters, rows, `width`).

    With `condense`, a cluster of more than `width` rows becomes that many with the same
    cross-products. So none takes more memory than the smaller of its rows and its cross-products.
    """
    sizes = cluster_sizes(rows, count)
    order = np.argsort(sizes, kind="stable")
    n_whole = int(np.count_nonzero(sizes <= width)) if condense else count
    cells = (np.minimum(sizes, width) if condense else sizes) * width
    held = min(max(int(cells.sum()) // _PASSES, _LEAST_HELD), _MOST_HELD)
    for chosen in _runs(order[:n_whole], cells, held):
        matrix, by_cluster = _gathered(rows, count, chosen, columns, width)
        start = 0
        for size, n_alike in zip(*np.unique(sizes[chosen], return_counts=True), strict=True):
            positions = by_cluster[start : (start := start + size * n_alike)].reshape(-1, size)
            step = _BATCH_CELLS // (max(size, width) * width) + 1
            for first in range(0, n_alike, step):
                yield matrix[positions[first : first + step]]
        del matrix
    for chosen in _runs(order[n_whole:], cells, held // 2):
        grams, step = cluster_grams(rows, count, chosen, columns, width), _BATCH_CELLS // width**2
        for first in range(0, len(chosen), step + 1):
            yield gram_roots(grams[first : first + step + 1])


def _runs(codes: Array, cells: Array, held: int) -> list[Array]:
    """Cut `codes` into runs of about `held` cells."""
    own = cells[codes]
    starts = np.unique((np.cumsum(own) - own) // held, return_index=True)[1]
    return [codes[start:stop] for start, stop in pairwise([*starts, len(codes)])]
