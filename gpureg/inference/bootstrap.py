"""The coefficients refitted to resamples of the rows or the clusters.

A resample is a count for each row. So the cross-products of many draws are one product of their
counts with the rows' outer products, in the whitened design, where all draws are well conditioned.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpureg.backend.kernels.portable import Kernels
from gpureg.backend.kernels.rowwise import Row
from gpureg.backend.place import Array, place_of, to_host
from gpureg.errors import DataError, check_count
from gpureg.inference.adjusted import standardised_columns
from gpureg.inference.cluster_rows import cluster_grams
from gpureg.inference.clusters import numbered
from gpureg.inference.coefficients import blank_aliased
from gpureg.inference.resamples import Resamples, Units, cluster_units, resamples, row_units
from gpureg.inference.residuals import FittedRows, Rows

_MOST_RESULTS = 1 << 27
_GRAM_CELLS = 1 << 22
_COUNT_CELLS = 1 << 24
# From this width, a product for each draw is faster than one with the outer products.
_WIDE = 40
# A resample with less than this share of the information along a direction has none.
_SINGULAR = 1e-10
_MOST_STEPS, _CONVERGED = 60, 1e-8


def bootstrap(rows: FittedRows, draws: int, seed: int, *, by_cluster: bool) -> tuple[Array, int]:
    """Return each draw's coefficients on the host, and the number of units that were resampled.

    The clusters are the first labels of the rows' design. A coefficient is NaN in a draw that
    does not determine it.
    """
    solution = rows.solution
    if rows.is_linear:
        batches, n_units = resampled_grams(rows, draws, seed, by_cluster=by_cluster)
        refits = (_solved(rows, grams) for grams in batches)
    else:
        rows, units, parts = _planned(rows, draws, seed, by_cluster)
        refits, n_units = (_newton(rows, *part) for part in parts), units.total
    root = to_host(solution.root) / to_host(solution.factor.scale)[:-1, None]
    coef = to_host(blank_aliased(solution, solution.coef))
    found = [np.where(is_lost, np.nan, coef + changes @ root.T) for changes, is_lost in refits]
    return np.concatenate(found), n_units


def resampled_grams(
    rows: FittedRows, draws: int, seed: int, *, by_cluster: bool
) -> tuple[Iterator[Array], int]:
    """Return batches of the draws' cross-products of [whitened design, residuals], on the host.

    Also return the number of units in a resample.
    """
    rows, units, parts = _planned(rows, draws, seed, by_cluster)
    width = rows.solution.factor.n_columns + 1
    if units.positions is None or units.size * width**2 > _GRAM_CELLS:
        return (_of_rows(rows, *part) for part in parts), units.total
    order = np.argsort(units.positions[:-1])
    grams = cluster_grams(rows, units.size, order, partial(standardised_columns, 1.0), width)
    return (_of_clusters(grams, *part) for part in parts), units.total


def row_counts(
    rows: FittedRows, draws: int, seed: int, *, by_cluster: bool
) -> tuple[Iterator[Array], int]:
    """Return each draw's factors for the weights of all the input's rows, on the host.

    Also return the number of units in a resample.
    """
    rows, units, parts = _planned(rows, draws, seed, by_cluster)

    def work(part: Rows) -> tuple[Array, Array]:
        block = part.block
        shares = block.place.float64(block.row_weights() > 0)
        if by_cluster:
            return block.place.float64(block.groups[0]), shares
        return shares, part.per_copy(shares)

    labels, shares = (np.nan_to_num(to_host(each)) for each in rows.map_rows(work, 2))
    if units.positions is None:
        places = np.maximum(np.cumsum(shares > 0) - 1, 0)
    else:
        places = units.positions[labels.astype(np.intp)]
    step = _COUNT_CELLS // units.size + 1
    factors = (
        counts[places] * shares
        for group, chosen in parts
        for start in range(0, len(chosen), step)
        for counts in group.counts(0, units.size, chosen[start : start + step])
    )
    return factors, units.total


def _planned(
    rows: FittedRows, draws: int, seed: int, by_cluster: bool
) -> tuple[FittedRows, Units, Iterator[tuple[Resamples, Array]]]:
    """Return the rows to read, their units, and the draws in parts that are refitted together."""
    draws, seed = check_count("draws", draws, 2), check_count("seed", seed, 0)
    width = rows.solution.factor.n_columns + 1
    if draws * width > _MOST_RESULTS:
        raise DataError(
            f"bootstrap keeps up to {_MOST_RESULTS // width:,} draws of this model; got {draws:,}."
        )
    if by_cluster:
        rows, (count,) = numbered(rows, 1)
    units = cluster_units(rows, count) if by_cluster else row_units(rows)
    step = _GRAM_CELLS // width**2 + 1
    parts = (
        (group, np.arange(len(group.totals))[start : start + step])
        for group in resamples(units, draws, seed)
        for start in range(0, len(group.totals), step)
    )
    return rows, units, parts


def _solved(rows: FittedRows, grams: Array) -> tuple[Array, Array]:
    """Return each draw's whitened least-squares step, and flags for what it does not determine."""
    padding = np.diag(to_host(rows.solution.aliased).astype(float))
    values, vectors = np.linalg.eigh(grams[:, :-1, :-1] + padding)
    is_null = values <= _SINGULAR * np.maximum(values[:, -1:], 1.0)
    along = (grams[:, -1:, :-1] @ vectors) / np.where(is_null, np.inf, values)[:, None, :]
    is_lost, root = np.zeros(values.shape, dtype=bool), to_host(rows.solution.root)
    (singular,) = np.nonzero(is_null.any(axis=1))
    touched = root @ (vectors[singular] * is_null[singular, None, :])
    is_lost[singular] = (touched**2).sum(axis=2) > 1e-12 * (root**2).sum(axis=1)
    return (along @ vectors.mT)[:, 0], is_lost


def _of_clusters(grams: Array, group: Resamples, chosen: Array) -> Array:
    assert group.table is not None
    return np.tensordot(group.table[chosen].astype(float), grams, 1)


def _grams(kernels: Kernels, matrix: Array, weights: Array) -> Array:
    """Return the cross-products of `matrix` under each row of `weights`."""
    place, width = place_of(matrix), matrix.shape[1]
    xp = place.xp
    if width >= _WIDE:
        each = (weights[draw, :] for draw in range(weights.shape[0]))
        return xp.stack([kernels.matrix_gram(matrix, own) for own in each])
    first, second = np.triu_indices(width)
    places = np.zeros((width, width), dtype=np.int64)
    places[first, second] = places[second, first] = np.arange(len(first))
    outer = xp.take(matrix.mT, place.put(first), axis=0)
    outer *= xp.take(matrix.mT, place.put(second), axis=0)
    whole = xp.take(weights @ outer.mT, place.put(places.ravel()), axis=1)
    return xp.reshape(whole, (-1, width, width))


def _counts(part: Rows, group: Resamples, chosen: Array) -> Array:
    """Return each draw's factor for each row's weight, which includes its frequency."""
    place = part.block.place
    counts = place.float64(place.put(group.of_block(part.block, chosen)))
    return counts if group.table is not None else part.per_copy(counts)


def _sizes(rows: FittedRows, n_draws: int) -> dict[str, Any]:
    width = rows.solution.factor.n_columns + 1
    outer = width**2 // 2 if width < _WIDE else width
    return {"row_cells": max(n_draws, outer), "result_cells": n_draws * width**2}


def _of_rows(rows: FittedRows, group: Resamples, chosen: Array) -> Array:
    kernels = rows.design.kernels

    def work(part: Rows) -> Array:
        return _grams(kernels, standardised_columns(1.0, part), _counts(part, group, chosen))

    return to_host(rows.whitened().reduce(work, **_sizes(rows, len(chosen))))


def _newton(rows: FittedRows, group: Resamples, chosen: Array) -> tuple[Array, Array]:
    """Refit a generalised model from its estimate. All draws take each step in the same pass."""
    rows, size = rows.observed(), rows.solution.factor.n_columns
    changes, steps = np.zeros((2, len(chosen), size))
    is_lost = np.ones((len(chosen), size), dtype=bool)
    best, active = np.full(len(chosen), np.inf), np.arange(len(chosen))
    for _ in range(_MOST_STEPS):
        grams, deviance = _scoring(rows, group, chosen[active], changes[active] + steps[active])
        is_finite = np.isfinite(grams).all(axis=(1, 2))
        is_better = is_finite & (deviance <= best[active] + 1e-10 * np.abs(deviance))
        steps[active[~is_better]] /= 2
        better = active[is_better]
        changes[better] += steps[better]
        best[better] = deviance[is_better]
        steps[better], lost = _solved(rows, grams[is_better])
        is_done = np.linalg.norm(steps[better], axis=1) <= _CONVERGED * rows.sigma
        is_lost[better[is_done]] = lost[is_done]
        active = np.setdiff1d(active, better[is_done])
        if not len(active):
            break
    return changes + steps, is_lost


def _scoring(
    rows: FittedRows, group: Resamples, chosen: Array, changes: Array
) -> tuple[Array, Array]:
    """Return each draw's information with its score as a last row, and its deviance."""
    place, kernels, under_fit = rows.design.place, rows.design.kernels, rows._under_fit()
    xp, moves, size = place.xp, place.put(changes), changes.shape[1]

    def work(part: Rows) -> tuple[Array, ...]:
        q, row = part.whitened, Row(part.block)
        if row.weights is not None:
            q = xp.where(row.weights[:, None] > 0, q, 0.0)
        linear = part.linear if row.offset is None else part.linear - row.offset
        # The row function is elementwise, so its vectors broadcast against the draws.
        row.products = [linear + moves @ q.mT]
        found, counts = under_fit(row), _counts(part, group, chosen)
        weights, scores, deviance = (
            xp.where(counts > 0, counts * each, 0.0)
            for each in (found.weights, found.weights * found.residuals, found.deviance)
        )
        return _grams(kernels, q, weights), scores @ q, xp.sum(deviance, axis=1)

    sums = rows.whitened().reduce(work, **_sizes(rows, len(chosen)))
    grams = np.zeros((len(chosen), size + 1, size + 1))
    grams[:, :-1, :-1], grams[:, -1, :-1], deviance = map(to_host, sums)
    return grams, deviance
