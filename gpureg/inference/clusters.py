"""The covariance that allows for any dependence within clusters of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.groups import add_group_sums
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row, Totals
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import HOST, Array
from gpureg.data.design.grouping import grouped
from gpureg.errors import DataError
from gpureg.inference.coefficients import Covariance
from gpureg.inference.prediction import for_rows, whitening
from gpureg.inference.residuals import FittedRows, Rows

# Up to this many cells, each block has sums of its own for all clusters. Coded designs are
# allowed more, because the other way writes out their dummies, and so are a device's large blocks.
_SHARED_ABOVE = 1 << 19
_CODED_SHARED_ABOVE = 1 << 23


def clustered(rows: FittedRows, given: list[Any]) -> Covariance:
    """Return the one-way covariance or, for two ways, their sum less that of their intersection."""
    design, levels = grouped(rows.design, ordered=False)
    rows, counts = replace(rows, design=design), [len(each) for each in levels[: len(given)]]
    if min(counts) < 2:
        raise DataError("Clustered errors need at least two clusters.")
    middle = sum(
        _between(rows, partial(_codes_of_way, way), count) * count / (count - 1)
        for way, count in enumerate(counts)
    )
    if len(counts) == 2:
        middle = middle - _intersection(rows, counts[1] + 1)
    middle = middle * ((rows.nobs - 1) / rows.df_resid)
    names = [f" by {each}" if isinstance(each, str) else "" for each in given]
    ways = " and ".join(
        f"{count:,} clusters{name}" for count, name in zip(counts, names, strict=True)
    )
    covariance = Covariance(
        "cluster", f"standard errors clustered in {ways}", middle, df=min(counts) - 1
    )
    root = design.place.put(rows.solution.root)
    if bool(design.place.xp.any(design.place.xp.isnan(covariance.variances(root)))):
        cause = "Its two-way estimate is negative, or the" if len(counts) == 2 else "The"
        note = (
            f"Some clustered variance cannot be estimated, and its error is NaN. {cause} model "
            "fits each cluster's mean exactly."
        )
        return covariance._replace(notes=(note,))
    return covariance


def _codes_of_way(way: int, block: Block) -> Array:
    return block.groups[way]


class _Scores(NamedTuple):
    """Rows that are yet to be added to the sums of their clusters."""

    codes: Array
    matrix: Array


def _between(rows: FittedRows, codes_of: Callable[[Block], Array], count: int) -> Array:
    """Return the sum over clusters of s s', where s is the cluster's sum of whitened scores.

    The code `count` is for rows in no cluster. The sums are whitened last, which costs no
    accuracy since they are linear in the rows.
    """
    place, kernels, layout = rows.design.place, rows.design.kernels, rows.design.columns.layout
    centre, sigma, width = place.put(rows.predictor.centre), rows.sigma, layout.n_columns + 1

    def weigh(part: Rows, _: Row) -> Outputs:
        return Outputs(part.weighted(part.residuals / sigma))

    def own_sums(block: Block, reweighting: Reweighting) -> tuple[Array, Totals]:
        return kernels.sums_by(block, centre, codes_of(block), count + 1, reweighting)

    def scores(part: Rows) -> _Scores:
        tile = make_tile(part.block._replace(weights=None), centre)
        return _Scores(
            codes_of(part.block), tile.expanded() * part.weighted(part.residuals / sigma)[:, None]
        )

    def summed(first: Any, second: Any = None) -> Array:
        totals = place.zeros((count + 1, width)) if isinstance(first, _Scores) else first
        for part in (first, second):
            if isinstance(part, _Scores):
                add_group_sums(totals, *part)
            elif part is not None and part is not totals:
                totals += part
        return totals

    most = _CODED_SHARED_ABOVE if layout.coded or place is not HOST else _SHARED_ABOVE
    if count * width <= most:
        sums = rows.reduce_weighted(weigh, own_sums, count * width)[0]
    else:
        sums = summed(rows.reduce(scores, summed, row_cells=width, streaming=False, serial=True))
    matrix, step = for_rows(whitening(rows.solution), place), max(_SHARED_ABOVE // width, width)
    parts = (sums[start : min(start + step, count), :] @ matrix for start in range(0, count, step))
    return sum(map(kernels.matrix_gram, parts), place.zeros((width - 1, width - 1)))


def _intersection(rows: FittedRows, stride: int) -> Array:
    """Return the middle for the pairs of labels, with its small-sample factor.

    In a panel most pairs have one row. Those need no sums, so memory is spent only on the rest.
    """
    place, xp = rows.design.place, rows.design.place.xp

    def pairs(block: Block) -> Array:
        first, second = (xp.astype(codes, xp.int64) for codes in block.groups[:2])
        return first * stride + second

    def distinct(block: Block) -> list[Array]:
        keys = (
            pairs(block)
            if block.weights is None
            else pairs(block)[place.float64(block.weights) > 0]
        )
        values, counts = xp.unique_counts(keys)
        return [xp.concat([values, values[counts > 1]])]

    values, counts = xp.unique_counts(xp.concat(rows.design.reduce(Pass(distinct, list.__add__))))
    shared = xp.sort(values[counts > 1])
    n_pairs, n_shared = values.shape[0], shared.shape[0]
    shared = xp.concat([shared, place.put(np.array([np.iinfo(np.int64).max]))])

    def codes_of(block: Block) -> Array:
        keys = pairs(block)
        positions = xp.searchsorted(shared, keys)
        return xp.astype(
            xp.where(xp.take(shared, positions) == keys, positions, n_shared), xp.int32
        )

    sigma, kernels = rows.sigma, rows.design.kernels

    def alone(part: Rows) -> Array:
        squares = part.weighted(part.residuals / sigma) ** 2
        squares = xp.where(codes_of(part.block) == n_shared, squares, 0.0)
        return kernels.matrix_gram(part.whitened, squares)

    middle = _between(rows, codes_of, n_shared) if n_shared else 0.0
    if n_shared < n_pairs:
        middle = middle + rows.whitened().reduce(
            alone, result_cells=rows.solution.factor.n_columns**2
        )
    return middle * (n_pairs / (n_pairs - 1))
