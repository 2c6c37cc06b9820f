"""Factors for many small fits at once: by Cholesky or, where needed, by Householder QR."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import cholesky_each, invert_upper, qr_upper
from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import UNIT_ROUNDOFF, Array, place_of, row_dots, to_host, to_host_together
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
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
    grams: Array, centre: Array, layout: Layout, accurate: Callable[[Array, Array], Array]
) -> tuple[Factor, Array]:
    """Factor a batch of cross-products.

    For those that would lose accuracy, `accurate(numbers, centres)` gives R about their own means.
    """
    place, intercept = place_of(grams), layout.intercept
    xp, (count, size, _) = place.xp, grams.shape
    scale = xp.sqrt(xp.maximum(xp.linalg.diagonal(grams), SMALLEST_SCALE**2))
    r = cholesky_each(grams / scale[:, None, :] / scale[:, :, None])
    inverse = xp.reshape(invert_upper(r), (count, -1))
    doubtful = ~to_host(UNIT_ROUNDOFF * size * row_dots(inverse, inverse) <= TOLERANCE)
    centre = xp.broadcast_to(centre, (count, size))
    if doubtful.any():
        chosen = np.flatnonzero(doubtful)
        sums, shared = (
            xp.take(each, place.put(chosen), axis=0) for each in (grams[:, 0, :], centre)
        )
        own = _own_centres(sums, shared, layout)
        redone = Factor.normalised(accurate(chosen, own), own, intercept)
        sources = place.put(np.where(doubtful, count + np.cumsum(doubtful) - 1, np.arange(count)))
        r, scale, centre = (
            xp.take(xp.concat(pair), sources, axis=0)
            for pair in ([r, redone.r], [scale, redone.scale], [centre, own])
        )
    return Factor(r, scale, centre, intercept), doubtful


def _own_centres(sums: Array, shared: Array, layout: Layout) -> Array:
    """Return the means of some fits' columns, given their sums about the `shared` centre.

    Subtracting that would cost a fit its digits, if its values are far smaller than the others'.
    """
    if not layout.intercept:
        return shared
    xp, means = place_of(sums).xp, shared + sums / sums[:, :1]
    # A mean that is lost in the rounding of the shared centre is nearer to 0 than to that.
    means = xp.where(xp.isfinite(means) & (xp.abs(means) > 1e-13 * xp.abs(shared)), means, 0.0)
    for part in (slice(0, 1), *layout.coded):
        means[:, part] = 0.0
    return means


def group_factors(design: Design, count: int) -> tuple[Design, FactorBatch]:
    """Return a factor for each of the `count` codes in the blocks' last groups."""
    layout, place, kernels = design.columns.layout, design.place, design.kernels
    xp, size = place.xp, layout.n_columns + 1
    check_size(size - 1, count)
    centre = rough_centre(design)
    centre = xp.where(xp.isfinite(centre), centre, 0.0)
    job = Pass(
        lambda block: kernels.grams_by(block, centre, block.groups[-1], count),
        row_cells=size if layout.coded else 0,
        result_cells=count * size**2,
        streaming=True,
    )
    design, sums = design.counted(job)
    design.confirm(is_finite=bool(xp.all(xp.isfinite(sums.grams))))
    n_kept, nobs, log_weights = to_host_together([sums.n_rows, sums.nobs, sums.log_weights])
    squares = place.full(count, 1.0) @ xp.linalg.diagonal(sums.grams)
    design = design._replace(
        n_kept=int(n_kept.sum()),
        is_screened=True,
        fingerprint=Fingerprint(centre, sums.marks, squares),
    )

    def accurate(chosen: Array, centres: Array) -> Array:
        slots = np.full(count + 1, len(chosen), dtype=np.int32)
        slots[chosen] = np.arange(len(chosen))
        slots = place.put(slots)

        def of_block(block: Block) -> Array:
            own = xp.take(slots, block.groups[-1])
            (kept,) = xp.nonzero(own < len(chosen))
            block, own = block.take(kept), xp.take(own, kept)
            rows = make_tile(block._replace(weights=None), None).expanded()
            rows = (rows - xp.take(centres, own, axis=0)) * xp.sqrt(block.row_weights())[:, None]
            return _qr_by(rows, to_host(own), len(chosen))

        return design.reduce(
            Pass(of_block, stacked_qr, row_cells=2 * size, result_cells=2 * len(chosen) * size**2)
        )

    factor, by_qr = factor_each(sums.grams, centre, layout, accurate)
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
