"""The first pass over the rows: their cross-products about a rough centre."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from gpureg.backend import products
from gpureg.backend.block import Block, Layout
from gpureg.backend.passes import Pass, add
from gpureg.backend.place import Array, Place, factor_place
from gpureg.backend.tile import pack
from gpureg.data.columns import check_width
from gpureg.data.design import Design
from gpureg.data.splits import FoldChoice, Split
from gpureg.errors import DataError, NoRowsError, TooFewRowsError

_SAMPLE_ROWS = 512
# A fit holds up to this many matrices of the factor's size at once.
_FACTOR_COPIES = 8


class Moments(NamedTuple):
    """`gram` is (Z - centre)' W (Z - centre), over `n_kept` rows of which `nobs` have weight."""

    gram: Array
    centre: Array
    n_kept: int
    nobs: int
    log_weights: float
    # For cross-validation: the folds, and the `gram` and `nobs` of each.
    split: Split | None = None
    folds: Sequence[tuple[Array, int]] = ()
    totals: Any = None


def first_pass(
    design: Design, folds: FoldChoice | None = None, *, single: bool = False, centre: Array = None
) -> tuple[Design, Moments]:
    """Return the moments, and the design without the missing rows that they brought to light.

    `centre` is a rough one, if that is known already.
    """
    design, split = folds.apply(design) if folds else (design, None)
    check_size(design.columns.layout.n_columns, split.n_folds if split else 0)
    design, moments = _moments(design, split, single, centre)
    if moments is None:
        design, moments = _moments(design.screened(), split, single, centre)
        assert moments is not None
    if design.relearn and design.n_complete != moments.n_kept:
        return first_pass(design.relearn(), folds, single=single)
    if not moments.nobs:
        raise NoRowsError(design.n_rows or 0, (design.n_rows or 0) - moments.n_kept)
    return design, moments


def check_enough_rows(nobs: int, rank: int) -> None:
    if nobs <= rank:
        raise TooFewRowsError(
            f"{nobs:,} rows leave nothing to estimate the error from: least squares needs more "
            'rows than independent columns. Use ridge, lasso or select(method="forward").'
        )


def check_size(n_columns: int, n_folds: int = 0) -> None:
    """Refuse a design whose factor is past the limit or would not fit in memory."""
    check_width(n_columns)
    needed = 8 * (_FACTOR_COPIES + 5 * n_folds) * n_columns**2
    if needed > 1 << 28:
        import psutil

        free = psutil.virtual_memory().available
        if needed > free:
            raise DataError(
                f"A design of {n_columns:,} columns needs {needed / 1e9:.1f} GB for its factors, "
                f"and the limit is the {free / 1e9:.1f} GB of memory that are free."
            )


def working_place(design: Design) -> Place:
    return factor_place(design.place, design.columns.layout.n_columns)


def rough_centre(design: Design) -> Array:
    """Return the means of a sample of rows, and zero for the ones and for coded columns."""
    if not design.columns.intercept:
        return design.place.zeros(design.columns.layout.n_columns + 1)
    return design.place.put(design.on_sample(sample_means, _SAMPLE_ROWS))


def predictor_means(moments: Moments, layout: Layout) -> Array:
    """Return a centre for the same design under similar weights, and a response near 0."""
    means = moments.centre + moments.gram[0, :] / moments.gram[0, 0] * float(layout.intercept)
    for part in (slice(0, 1), *layout.coded, slice(layout.n_columns, None)):
        means[part] = 0.0
    return means


def sample_means(block: Block) -> Array:
    place, layout = block.place, block.layout
    dense = pack(block)
    totals = (dense[:, 0] if block.weights is None else place.float64(block.weights)) @ dense
    if not totals[0]:
        # No sampled row counts. The later steps make up for a poor centre.
        return place.zeros(layout.n_columns + 1)
    means = totals / totals[0]
    means[0] = 0.0
    if not layout.coded:
        return means
    centre = place.zeros(layout.n_columns + 1)
    for whole, own in layout.dense_runs:
        centre[whole] = means[own]
    return centre


def _moments(
    design: Design, split: Split | None, single: bool, centre: Array
) -> tuple[Design, Moments | None]:
    """Return no moments as soon as a NaN shows that the design has to be screened."""
    layout, place = design.columns.layout, working_place(design)
    centre = rough_centre(design) if centre is None else design.place.put(centre)
    unscreened = design.missing is not None
    if not math.isfinite(float(centre @ centre)):
        if unscreened:
            return design, None
        centre = design.place.xp.where(design.place.xp.isfinite(centre), centre, 0.0)

    def work(block: Block) -> tuple[Any, ...]:
        return (
            products.gram(block, centre, single=single),
            block.n_rows,
            products.weight_totals(block),
            block.totals,
        )

    job = Pass(work, result_cells=layout.gram_cells, streaming=True)
    design, total = design.counted(split.each(job) if split else job)
    folds = (
        [(products.assemble(each[0], layout), int(each[2][0])) for each in total] if split else []
    )
    parts, n_kept, (nobs, log_weights), totals = reduce(add, total) if split else total
    gram = place.put(products.assemble(parts, layout))
    # Every column meets the response, so a bad value anywhere shows in the last row.
    if unscreened and not math.isfinite(float(gram[-1, :] @ gram[-1, :])):
        return design, None
    return design, Moments(
        gram, place.put(centre), n_kept, int(nobs), float(log_weights), split, folds, totals
    )
