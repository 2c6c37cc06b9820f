"""Factors for many small fits at once: by Cholesky or, where needed, by Householder QR."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend import products
from gpureg.backend.block import Block
from gpureg.backend.decompose import cholesky_each, invert_upper, qr_upper
from gpureg.backend.groups import group_sums
from gpureg.backend.passes import Pass
from gpureg.backend.place import UNIT_ROUNDOFF, Array, place_of, to_host
from gpureg.backend.tile import make_tile
from gpureg.data.design import Design
from gpureg.linalg.climb import TOLERANCE
from gpureg.linalg.factor import SMALLEST_SCALE, Factor, stacked_qr
from gpureg.linalg.moments import check_size, rough_centre


class FactorBatch(NamedTuple):
    """A factor for each fit, and which of them came from a QR. Counts are on the host."""

    factor: Factor
    by_qr: Array
    n_kept: Array
    nobs: Array
    log_weights: Array


def factor_each(
    grams: Array, centre: Array, intercept: bool, accurate: Callable[[Array], Array]
) -> tuple[Factor, Array]:
    """Factor a batch of cross-products. `accurate` gives R for those that would lose accuracy."""
    place = place_of(grams)
    xp, (count, size, _) = place.xp, grams.shape
    scale = xp.sqrt(xp.maximum(xp.linalg.diagonal(grams), SMALLEST_SCALE**2))
    r = cholesky_each(grams / scale[:, None, :] / scale[:, :, None])
    inverse = xp.reshape(invert_upper(r), (count, -1))
    doubtful = ~to_host(UNIT_ROUNDOFF * size * products.row_dots(inverse, inverse) <= TOLERANCE)
    centre = xp.broadcast_to(centre, (count, size))
    if doubtful.any():
        redone = Factor.normalised(accurate(np.flatnonzero(doubtful)), None, intercept)
        sources = place.put(np.where(doubtful, count + np.cumsum(doubtful) - 1, np.arange(count)))
        r, scale = (
            xp.take(xp.concat(pair), sources, axis=0)
            for pair in ([r, redone.r], [scale, redone.scale])
        )
    return Factor(r, scale, centre, intercept), doubtful


def group_factors(design: Design, count: int) -> tuple[Design, FactorBatch]:
    """Return a factor for each of the `count` codes in the blocks' last groups."""
    layout, place, xp = design.columns.layout, design.place, design.place.xp
    size = layout.n_columns + 1
    check_size(size - 1, count)
    centre = rough_centre(design)

    def work(block: Block) -> tuple[Any, ...]:
        codes, tallies = block.groups[-1], [place.full(block.n_rows, 1.0)]
        tallies += [] if block.weights is None else block.weight_tallies()
        sums = tuple(group_sums(codes, count, each[:, None])[:, 0] for each in tallies)
        return products.grams_by(block, centre, codes, count), sums

    job = Pass(work, row_cells=size, result_cells=count * size**2, streaming=True)
    design, (grams, sums) = design.counted(job)
    if design.missing is not None and not bool(xp.all(xp.isfinite(grams))):
        return group_factors(design.screened(), count)
    n_kept, nobs, log_weights = (*map(to_host, sums), to_host(sums[0]), np.zeros(count))[:3]

    def accurate(chosen: Array) -> Array:
        slots = np.full(count, len(chosen))
        slots[chosen] = np.arange(len(chosen))

        def of_block(block: Block) -> Array:
            own = slots[to_host(block.groups[-1])]
            rows = np.flatnonzero(own < len(chosen))
            return _qr_by(
                make_tile(block.take(place.put(rows)), centre).expanded(), own[rows], len(chosen)
            )

        return design.reduce(
            Pass(of_block, stacked_qr, row_cells=size, result_cells=2 * len(chosen) * size**2)
        )

    factor, by_qr = factor_each(grams, centre, layout.intercept, accurate)
    return design, FactorBatch(factor, by_qr, n_kept, nobs, log_weights)


def _qr_by(rows: Array, codes: Array, count: int) -> Array:
    """Return the R of the rows with each code. Groups of like size are padded and done together."""
    place = place_of(rows)
    xp, (n_rows, size) = place.xp, rows.shape
    order, lengths = np.argsort(codes, kind="stable"), np.bincount(codes, minlength=count)
    starts = np.cumsum(lengths) - lengths
    heights = 2 ** np.ceil(np.log2(np.maximum(lengths, size))).astype(int)
    padded, order = xp.concat([rows, place.zeros((1, size))]), np.append(order, n_rows)
    uppers, members = [], []
    for height in np.unique(heights).tolist():
        own, steps = np.flatnonzero(heights == height), np.arange(height)
        sources = order[np.where(steps < lengths[own, None], starts[own, None] + steps, n_rows)]
        stacked = xp.take(padded, place.put(sources.ravel()), axis=0)
        uppers.append(qr_upper(xp.reshape(stacked, (len(own), height, size))))
        members.append(own)
    return xp.take(xp.concat(uppers), place.put(np.argsort(np.concatenate(members))), axis=0)
