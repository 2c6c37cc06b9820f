"""The first pass over the rows: their cross-products about a rough centre."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.decompose import diagonal
from gpureg.backend.kernels.block import Block, Layout, dense_rows, side_by_side
from gpureg.backend.kernels.passes import Pass, add, downloaded
from gpureg.backend.kernels.portable import PORTABLE, assemble
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row
from gpureg.backend.kernels.tile import pack, weighted_tile
from gpureg.backend.place import HOST, Array, Place, dot, factor_place, namespace, to_host
from gpureg.backend.quotas import free_memory
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import ROUNDING, SINGLE_ROUNDING, Fingerprint
from gpureg.data.design.splits import FoldChoice, Split
from gpureg.data.encoding.encoding import check_width
from gpureg.data.tables.table import InMemory
from gpureg.errors import DataError, NoRowsError, TooFewRowsError

_SAMPLE_ROWS = 512
# A fit holds up to this many matrices of the factor's size at once.
_FACTOR_COPIES = 8
# Each new centre is some 13 digits nearer to the means than the last.
_MOST_CENTRES = 4


class Moments(NamedTuple):
    """`gram` is (Z - centre)' W (Z - centre), over `n_kept` rows.

    `nobs` counts those that have weight, each as often as its frequency says.
    """

    gram: Array
    centre: Array
    n_kept: int
    nobs: int
    log_weights: float
    # For cross-validation: the folds, and the `gram` and `nobs` of each.
    split: Split | None = None
    folds: Sequence[tuple[Array, int]] = ()
    # Those of the design's row function: its sums, and then its maxima.
    totals: Sequence[float] = ()


def first_pass(
    design: Design, folds: FoldChoice | None = None, *, single: bool = False, centre: Array = None
) -> tuple[Design, Moments]:
    """Return the design with its counts and its fingerprint, and the moments.

    `centre` is a rough one, if that is known already.
    """
    design, split = folds.apply(design) if folds else (design, None)
    layout = design.columns.layout
    check_size(layout.n_columns, split.n_folds if split else 0)
    design, moments = _moments(design, split, single, centre)
    if not moments.nobs:
        raise NoRowsError(design.n_rows or 0, (design.n_rows or 0) - moments.n_kept)
    if centre is not None or not layout.intercept or _is_own_sample(design):
        return design, moments
    for _ in range(_MOST_CENTRES):
        if (better := _better_centre(moments, layout)) is None:
            break
        design, moments = _moments(design, split, single, better)
    return design, moments


def _is_own_sample(design: Design) -> bool:
    return type(design.chunks) is InMemory and design.chunks.part.n_rows < 2 * _SAMPLE_ROWS


def _better_centre(moments: Moments, layout: Layout) -> Array | None:
    """Return the means, if the sample's are so far from them that they cost a column its digits."""
    gram, centre = moments.gram, moments.centre
    xp, sums = namespace(gram), gram[0, :]
    shift = sums / sums[0]
    far = shift * sums > (1 - 1e-4) * diagonal(gram)
    # The ones are always so.
    if int(xp.count_nonzero(far)) < 2:
        return None
    for part in (slice(0, 1), *layout.coded):
        shift[part] = 0.0
    # A constant column is off by the rounding of its mean, which is of no account.
    far &= (xp.abs(shift) > 1e-14 * xp.abs(centre)) & xp.isfinite(shift)
    return centre + shift if bool(xp.any(far)) else None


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
        free = free_memory()
        if needed > free:
            raise DataError(
                f"A design of {n_columns:,} columns needs {needed / 1e9:.1f} GB for its factors, "
                f"and the limit is the {free / 1e9:.1f} GB of memory that are free."
            )


def working_place(design: Design) -> Place:
    return factor_place(design.place, design.columns.layout.n_columns)


def rough_centre(design: Design) -> Array:
    """Return the means of a sample of rows, and zero for the ones and for coded columns."""
    return design.place.put(_sampled_centre(design))


def _sampled_centre(design: Design) -> Array:
    if not (layout := design.columns.layout).intercept:
        return np.zeros(layout.n_columns + 1)
    return design.on_sample(sample_means, _SAMPLE_ROWS)


def predictor_means(moments: Moments, layout: Layout) -> Array:
    """Return a centre for the same design under similar weights, and a response near 0."""
    means = moments.centre + moments.gram[0, :] / moments.gram[0, 0] * float(layout.intercept)
    for part in (slice(0, 1), *layout.coded, slice(layout.n_columns, None)):
        means[part] = 0.0
    return means


def sample_means(block: Block) -> Array:
    """Return a block's rough centre, on the host."""
    return _means(block, pack(block))


def _means(block: Block, dense: Array) -> Array:
    layout = block.layout
    weights = dense[:, 0] if block.weights is None else block.place.float64(block.weights)
    totals = to_host(dot(weights, dense))
    if not (weight := totals[0]):
        # No sampled row counts, so the first pass will have to find the centre.
        return np.zeros(layout.n_columns + 1)
    means = totals / weight
    means[0] = 0.0
    return (
        side_by_side(layout, means, *map(np.zeros, layout.coded_sizes)) if layout.coded else means
    )


def _counting(reweighting: Reweighting) -> Reweighting:
    """Make a row function's first sum the number of rows to which it gives weight."""

    def function(row: Row) -> Outputs:
        outputs = reweighting.function(row)
        return outputs._replace(sums=(outputs.weights > 0, *outputs.sums))

    return reweighting._replace(function=function)


def _gram_pass(design: Design, split: Split | None, single: bool, centre: Array) -> Pass:
    """Return the pass for the number of rows, and each fold's cross-products and weight totals.

    It hands the design's row function to the kernels, so that a Newton step reads the rows once.
    """
    kernels, cells = design.kernels, design.columns.layout.gram_cells
    reweighting = design.reweighting and _counting(design.reweighting)

    def work(block: Block) -> tuple[Any, ...]:
        if split:
            folds = kernels.grams_by_fold(block, centre, split.codes(block), split.n_folds)
            return block.n_rows, *folds
        gram = kernels.gram(block, centre, reweighting, single=single, marked=True)
        is_counted = reweighting and block.frequencies is None
        return block.n_rows, (gram, None if is_counted else kernels.weight_totals(block))

    return Pass(
        work,
        row_cells=reweighting.width if reweighting and reweighting.n_whitened else 0,
        result_cells=cells * (split.n_folds if split else 1),
        streaming=True,
        reweighting=reweighting,
    )


def _sample_serves_as_pass(design: Design) -> bool:
    """Say whether the pass would pack the very rows that the sample for the centre packs."""
    # A pass also counts the rows, and shows a bar if one was asked for.
    is_silent = design.n_rows is not None and not design.progress.wanted
    makes_tile = design.kernels is PORTABLE and design.place is HOST
    return makes_tile and is_silent and design.columns.intercept and _is_own_sample(design)


def _about_own_means(design: Design, chunk: Chunk) -> tuple[Any, ...]:
    """Return the centre, and then what `_gram_pass` does, from one read of the rows."""
    block = chunk.block(slice(0, chunk.n_rows))
    dense = pack(block)
    centre = _finite(design, _means(block, dense))
    dense -= dense_rows(block.layout, centre, HOST)
    gram = PORTABLE.tile_gram(block, weighted_tile(block, dense), single=False, marked=True)
    return centre, block.n_rows, (gram, PORTABLE.weight_totals(block))


def _finite(design: Design, centre: Array) -> Array:
    if math.isfinite(dot(centre, centre)):
        return centre
    design.confirm(is_finite=False)
    return namespace(centre).where(namespace(centre).isfinite(centre), centre, 0.0)


def _assembled(folds: list[Any], layout: Layout) -> list[tuple[Array, int]]:
    return [(assemble(parts, layout), int(nobs)) for parts, (nobs, _) in folds]


def _moments(
    design: Design, split: Split | None, single: bool, centre: Array
) -> tuple[Design, Moments]:
    layout, rows_place, reweighting = design.columns.layout, design.place, design.reweighting
    place = factor_place(rows_place, layout.n_columns)
    if centre is split is reweighting is None and _sample_serves_as_pass(design):
        read, (centre, *total) = design, design.chunks.fold(partial(_about_own_means, design), add)
    else:
        centre = _finite(design, _sampled_centre(design) if centre is None else centre)
        job = _gram_pass(design, split, single, rows_place.put(centre))
        read, total = (design._replace(reweighting=None) if reweighting else design).counted(job)
    n_kept, *each = downloaded(total) if place is not rows_place else total
    parts, counts = reduce(add, each)
    gram, centre = place.put(assemble(parts, layout)), place.put(centre)
    # Every column meets the response, so a bad value anywhere shows in the last row.
    if not design.is_screened:
        last = gram[-1, :]
        design.confirm(is_finite=math.isfinite(dot(last, last)))
    n_weighted, *totals = parts.totals.on_host() if reweighting else [0.0]
    nobs, log_weights = counts or (n_weighted, 0.0)
    folds = _assembled(each, layout) if split else ()
    marks, squares = side_by_side(layout, *parts.marks), +diagonal(gram)
    fingerprint = Fingerprint(centre, marks, squares, SINGLE_ROUNDING if single else ROUNDING)
    design = design._replace(
        n_rows=read.n_rows, n_kept=n_kept, is_screened=True, fingerprint=fingerprint
    )
    return design, Moments(
        gram, centre, n_kept, int(nobs), float(log_weights), split, folds, totals
    )
