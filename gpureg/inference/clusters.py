"""The covariance that allows for any dependence within clusters of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import Kernels
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row, Totals
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import HOST, Array, place_of
from gpureg.data.design.grouping import grouped
from gpureg.errors import DataError
from gpureg.inference.coefficients import Covariance
from gpureg.inference.prediction import for_rows, whitening
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.linalg.solve import Solution

# Up to this many cells, each block has sums of its own for all clusters. Coded designs are
# allowed more, because the other way writes out their dummies, and so are a device's large blocks.
_SHARED_ABOVE = 1 << 19
_CODED_SHARED_ABOVE = 1 << 23
# So are clusters with this many rows on average, whose sums are small beside the data.
_LARGE_CLUSTER = 16
_LARGEST_KEY = 1 << 62

Codes = Callable[[Block], Array]


def numbered(rows: FittedRows, n_ways: int) -> tuple[FittedRows, list[int]]:
    """Return the rows with codes for their first `n_ways` labels, and the clusters of each way."""
    design, levels = grouped(rows.design, ordered=False)
    counts = [len(each) for each in levels[:n_ways]]
    if min(counts) < 2:
        raise DataError("Clustered errors need at least two clusters.")
    return replace(rows, design=design), counts


def described(given: Sequence[Any], counts: Sequence[int]) -> str:
    names = [f" by {each}" if isinstance(each, str) else "" for each in given]
    return " and ".join(
        f"{count:,} clusters{name}" for count, name in zip(counts, names, strict=True)
    )


def clustered(rows: FittedRows, given: list[Any]) -> Covariance:
    """Return the sum over ways, less their intersections in pairs, plus those in threes and so on.

    Each term has the factor G / (G - 1) for its own number of clusters.
    """
    rows, counts = numbered(rows, len(given))
    middle = sum(
        _between(rows, partial(codes_of_way, way), count) * count / (count - 1)
        for way, count in enumerate(counts)
    )
    for size in range(2, len(counts) + 1):
        for ways in combinations(range(len(counts)), size):
            middle = middle - (-1) ** size * _intersection(rows, _cell_keys(rows, ways, counts))
    middle = middle * ((rows.nobs - 1) / rows.df_resid)
    description = f"standard errors clustered in {described(given, counts)}"
    covariance = Covariance("cluster", description, middle, df=min(counts) - 1)
    ways_in_words = "two-way" if len(counts) == 2 else "multiway"
    cause = f"Its {ways_in_words} estimate is negative, or the" if len(counts) > 1 else "The"
    return with_gaps_noted(
        rows.solution, covariance, f"{cause} model fits each cluster's mean exactly."
    )


def with_gaps_noted(solution: Solution, covariance: Covariance, cause: str) -> Covariance:
    """Add a note if the covariance gives some coefficient no variance."""
    place = place_of(covariance.middle)
    if not bool(place.xp.any(place.xp.isnan(covariance.variances(place.put(solution.root))))):
        return covariance
    kind = "robust" if covariance.df is None else "clustered"
    note = f"Some {kind} variance cannot be estimated, and its error is NaN. {cause}"
    return covariance._replace(notes=(*covariance.notes, note))


def codes_of_way(way: int, block: Block) -> Array:
    return block.groups[way]


class _Scores(NamedTuple):
    """Rows that are yet to be added to the sums of their clusters, which may be a run."""

    clusters: Array | slice
    matrix: Array


class _Sums(NamedTuple):
    """The clusters' sums are made only once `n_waiting` rows are worth it.

    So a thread that reads few rows holds no sums for all clusters.
    """

    totals: Array | None
    waiting: list[_Scores]
    n_waiting: int

    @classmethod
    def of(cls, clusters: Array | slice, matrix: Array) -> "_Sums":
        return cls(None, [_Scores(clusters, matrix)], matrix.shape[0])

    def plus(self, other: "_Sums", kernels: Kernels, size: int, patience: int) -> "_Sums":
        totals = other.totals if self.totals is None else self.totals
        if other.totals is not None and totals is not other.totals:
            totals += other.totals
        both = _Sums(totals, self.waiting + other.waiting, self.n_waiting + other.n_waiting)
        if totals is None and both.n_waiting < patience:
            return both
        return _Sums(both.added(kernels, size), [], 0)

    def added(self, kernels: Kernels, size: int) -> Array:
        totals = self.totals
        for clusters, matrix in self.waiting:
            if totals is None:
                place, shape = place_of(matrix), (size, matrix.shape[1])
                totals = (
                    np.zeros(shape, order=kernels.order) if place is HOST else place.zeros(shape)
                )
            if isinstance(clusters, slice):
                totals[clusters, :] += matrix
            else:
                kernels.add_rows(totals, clusters, matrix)
        return totals


def score_sums(rows: FittedRows, codes_of: Codes, count: int, along: Array = None) -> Array:
    """Return each cluster's sum of whitened scores, in units of sigma.

    With a whitened direction `along`, the design's own column in that direction takes the place
    of the residuals.
    """
    return rows.design.place.xp.concat(list(_whitened_sums(rows, codes_of, count, along)))


def _between(rows: FittedRows, codes_of: Codes, count: int) -> Array:
    """Return the sum over clusters of s s', where s is the cluster's sum of whitened scores."""
    zeros = rows.design.place.zeros((rows.solution.factor.n_columns,) * 2)
    return sum(map(rows.design.kernels.matrix_gram, _whitened_sums(rows, codes_of, count)), zeros)


def _whitened_sums(
    rows: FittedRows, codes_of: Codes, count: int, along: Array = None
) -> Iterator[Array]:
    """Yield the `score_sums` of runs of clusters.

    The code `count` is for rows in no cluster. The sums are whitened last, which costs no
    accuracy since they are linear in the rows.
    """
    place, kernels, layout = rows.design.place, rows.design.kernels, rows.design.columns.layout
    centre, sigma, width = place.put(rows.predictor.centre), rows.sigma, layout.n_columns + 1
    if along is not None:
        column = whitening(rows.solution) @ place_of(rows.solution.coef).put(along[:, None])
        rows = replace(rows, predictor=replace(rows.predictor, spread=column))

    def weigh(part: Rows, _: Row) -> Outputs:
        return Outputs(factors(part))

    def factors(part: Rows) -> Array:
        return part.weighted(part.residuals / sigma if along is None else part.whitened[:, 0])

    def own_sums(block: Block, reweighting: Reweighting) -> tuple[Array, Totals]:
        return kernels.sums_by(block, centre, codes_of(block), count + 1, reweighting)

    def own_products(part: Rows) -> Array:
        # A row function that is traced into a kernel cannot see single whitened columns.
        block = part.block._replace(weights=factors(part))
        return own_sums(block, Reweighting(_as_weighted))[0]

    def scores(part: Rows) -> _Sums:
        block, codes = part.block, codes_of(part.block)
        if place is HOST and block.n_rows:
            # In a sorted panel, a block's clusters are a short run.
            first, stop = int(codes.min()), int(codes.max()) + 1
            if 2 * (stop - first) <= block.n_rows:
                block, weighted = block._replace(weights=factors(part)), Reweighting(_as_weighted)
                own = kernels.sums_by(block, centre, codes - first, stop - first, weighted)[0]
                return _Sums.of(slice(first, stop), own)
        tile = make_tile(block._replace(weights=None), centre)
        return _Sums.of(codes, tile.expanded() * factors(part)[:, None])

    most = _CODED_SHARED_ABOVE if layout.coded or place is not HOST else _SHARED_ABOVE
    if place is HOST and rows.n_kept >= _LARGE_CLUSTER * count:
        most = max(most, 4 * _SHARED_ABOVE)
    if count * width > most:
        on_host = place is HOST
        plus = partial(_Sums.plus, kernels=kernels, size=count + 1, patience=count // 2 * on_host)
        sizes = {"row_cells": width, "streaming": on_host, "serial": not on_host}
        sums = rows.reduce(scores, plus, **sizes).added(kernels, count + 1)
    elif along is None:
        sums = rows.reduce_weighted(weigh, own_sums, count * width)[0]
    else:
        sums = rows.reduce(own_products, result_cells=count * width)
    matrix, step = for_rows(whitening(rows.solution), place), max(_SHARED_ABOVE // width, width)
    for start in range(0, count, step):
        yield sums[start : min(start + step, count), :] @ matrix


def _as_weighted(row: Row) -> Outputs:
    return Outputs(row.weights, row.response)


def _cell_keys(rows: FittedRows, ways: Sequence[int], counts: Sequence[int]) -> Codes:
    """Return the function that gives each combination of the ways' labels a number of its own."""
    xp = rows.design.place.xp

    def extended(keys_of: Codes, way: int, block: Block) -> Array:
        keys, codes = (xp.astype(each, xp.int64) for each in (keys_of(block), block.groups[way]))
        return keys * (counts[way] + 1) + codes

    def ranked(keys_of: Codes, distinct: Array, block: Block) -> Array:
        return xp.searchsorted(distinct, keys_of(block))

    keys_of, bound = partial(codes_of_way, ways[0]), counts[ways[0]] + 1
    for way in ways[1:]:
        if bound * (counts[way] + 1) > _LARGEST_KEY:
            distinct = xp.sort(_distinct_keys(rows, keys_of)[0])
            keys_of, bound = partial(ranked, keys_of, distinct), distinct.shape[0] + 1
        keys_of, bound = partial(extended, keys_of, way), bound * (counts[way] + 1)
    return keys_of


def _distinct_keys(rows: FittedRows, keys_of: Codes) -> tuple[Array, Array]:
    """Return the keys that rows with a weight have, and whether several rows have each."""
    place, xp = rows.design.place, rows.design.place.xp

    def distinct(block: Block) -> list[Array]:
        keys = keys_of(block)
        keys = keys if block.weights is None else keys[place.float64(block.weights) > 0]
        values, counts = xp.unique_counts(keys)
        return [xp.concat([values, values[counts > 1]])]

    values, counts = xp.unique_counts(xp.concat(rows.design.reduce(Pass(distinct, list.__add__))))
    return values, counts > 1


def _intersection(rows: FittedRows, keys_of: Codes) -> Array:
    """Return the middle for the cells of several ways, with its small-sample factor.

    In a panel most cells have one row. Those need no sums, so memory is spent only on the rest.
    """
    place, xp = rows.design.place, rows.design.place.xp
    values, is_shared = _distinct_keys(rows, keys_of)
    shared = xp.sort(values[is_shared])
    n_cells, n_shared = values.shape[0], shared.shape[0]
    shared = xp.concat([shared, place.put(np.array([np.iinfo(np.int64).max]))])

    def codes_of(block: Block) -> Array:
        keys = keys_of(block)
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
    if n_shared < n_cells:
        middle = middle + rows.whitened().reduce(
            alone, result_cells=rows.solution.factor.n_columns**2
        )
    return middle * (n_cells / (n_cells - 1))
