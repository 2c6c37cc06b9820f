"""Factors for many small fits at once: by Cholesky or, where needed, by Householder QR."""

from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import cholesky_each, invert_upper, qr_upper
from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import GroupGrams
from gpureg.backend.place import UNIT_ROUNDOFF, Array, place_of, row_dots, to_host, to_host_together
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
from gpureg.data.encoding.encoding import Columns
from gpureg.linalg.climb import TOLERANCE
from gpureg.linalg.factor import SMALLEST_SCALE, Factor, stacked_qr
from gpureg.linalg.moments import check_size, rough_centre
from gpureg.linalg.panels import Panel, Panels, among, of_groups
from gpureg.linalg.rank import MOST_GROWTH, NORM_NOISE
from gpureg.linalg.solve import centre_norms
from gpureg.linalg.verdicts import Members, settled


class FactorBatch(NamedTuple):
    """A factor for each fit, and which of them came from a QR. Counts are on the host."""

    members: Members
    by_qr: Array
    n_kept: Array
    nobs: Array
    log_weights: Array


def factor_each(
    grams: Array, centre: Array, columns: Columns, nobs: Array, panels: Panels
) -> tuple[Members, Array]:
    """Factor a batch of cross-products, and flag the fits that were read again.

    Those are the ones that would lose accuracy, or in which the rounding of the data may matter.
    """
    place, intercept = place_of(grams), columns.intercept
    xp, (count, size, _) = place.xp, grams.shape
    scale = xp.sqrt(xp.maximum(xp.linalg.diagonal(grams), SMALLEST_SCALE**2))
    r = cholesky_each(grams / scale[:, None, :] / scale[:, :, None])
    factor = Factor(r, scale, xp.broadcast_to(centre, (count, size)), intercept)
    inverse, offsets = xp.reshape(invert_upper(r), (count, -1)), centre_norms(factor)
    squared = row_dots(inverse, inverse)
    noise = (2 * MOST_GROWTH * max(*columns.roundoff, NORM_NOISE)) ** 2 * row_dots(offsets, offsets)
    doubtful = ~to_host((UNIT_ROUNDOFF * size * squared <= TOLERANCE) & (noise * squared < 1))
    if not len(chosen := np.flatnonzero(doubtful)):
        return Members(factor), doubtful
    sums, shared = (xp.take(a, place.put(chosen), axis=0) for a in (grams[:, 0, :], factor.centre))
    own = _own_centres(sums, shared, columns.layout)

    def upper(panel: Panel) -> tuple[Array]:
        return (qr_upper(panel.about(own) * xp.sqrt(panel.weights)[..., None]),)

    (r,) = panels(chosen, upper, lambda a, b: (stacked_qr(a[0], b[0]),))
    by_qr = Factor.normalised(r, own, intercept)
    redone, _ = settled(by_qr, columns.roundoff, nobs[chosen], among(panels, chosen))
    return Members(factor).with_some(chosen, redone), doubtful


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

    def work(block: Block) -> GroupGrams:
        return kernels.grams_by(block, centre, block.groups[-1], count)

    job = Pass(
        work, row_cells=size if layout.coded else 0, result_cells=count * size**2, streaming=True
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
    found = factor_each(sums.grams, centre, design.columns, nobs, of_groups(design, count))
    return design, FactorBatch(*found, n_kept, nobs, log_weights)
