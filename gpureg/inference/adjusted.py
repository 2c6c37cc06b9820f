"""Clustered covariances that undo the shrinking of each cluster's residuals: CR2 and CR3.

Q is a cluster's whitened design and r its weighted residuals, so its block of the hat matrix is
Q Q'. Where I - Q Q' is singular, as with a dummy for the cluster, its pseudo-inverse is taken.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError
from gpureg.inference.cluster_rows import cluster_batches
from gpureg.inference.clusters import described, numbered, with_gaps_noted
from gpureg.inference.coefficients import Covariance
from gpureg.inference.powers import power_times, rescaled_root_times
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.inference.satterthwaite import Collector, Moments, Satterthwaite, is_affordable

_MOST_COLUMNS = 2000
# The most cells that one reading of the rows keeps for the degrees of freedom.
_SWEEP_CELLS = 1 << 24


def standardised_columns(sigma: float, part: Rows) -> Array:
    """Return [Q, r], with r in units of sigma."""
    return part.standardised(_beside(part, part.whitened, (part.residuals / sigma)[:, None]))


def _beside(part: Rows, *matrices: Array) -> Array:
    xp = part.block.place.xp
    joined = xp.concat(matrices, axis=1)
    # A row without weight may hold anything.
    return joined if part.weights is None else xp.where(part.weights[:, None] > 0, joined, 0.0)


def _numbered(rows: FittedRows, name: str) -> tuple[FittedRows, int]:
    if (width := rows.solution.factor.n_columns) > _MOST_COLUMNS:
        raise DataError(
            f"{name} takes up to {_MOST_COLUMNS:,} columns, and the model has {width:,}. Absorb "
            "the factors that are nested in the clusters."
        )
    rows, (count,) = numbered(rows, 1)
    return rows, count


def cr3(rows: FittedRows, given: list[Any]) -> Covariance:
    """Return the jackknife over clusters, about the full estimate. A Newton step makes each fit."""
    rows, count = _numbered(rows, "CR3")
    size, sigma, tolerance = rows.solution.factor.n_columns, rows.sigma, 1 - rows.full_leverage
    middle, lost = np.zeros((size, size)), []
    for batch in cluster_batches(
        rows, count, lambda part: standardised_columns(sigma, part), size + 1
    ):
        q = batch[..., :-1]
        residuals, (which, nulls) = power_times(q @ q.mT, -1.0, batch[..., -1:], tolerance)
        changes = (residuals.mT @ q)[:, 0]
        middle += changes.T @ changes
        lost += [null @ q[at] for at, null in zip(which, nulls, strict=True)]
    description = f"CR3 (jackknife) standard errors for {described(given, [count])}"
    unknown = np.array(lost) if lost else None
    covariance = Covariance("CR3", description, middle * (count - 1) / count, unknown, count - 1)
    cause = "One cluster alone determines that coefficient, so it cannot be left out."
    return with_gaps_noted(rows.solution, covariance, cause)


class _Adjusted(NamedTuple):
    """For some clusters: the adjusted design, its sums with the residuals, and what links them."""

    design: Array
    scores: Array
    left: Array
    signs: Array


def cr2(rows: FittedRows, given: list[Any], basis: Array = None) -> Covariance:
    """Return Bell and McCaffrey's covariance, under the working models that clubSandwich takes.

    With a `basis` for the last whitened coordinates, the degrees of freedom are for those alone.
    """
    rows, count = _numbered(rows, "CR2")
    root = to_host(rows.solution.root)
    n_links = len(root) * (1 + _is_weighted(rows))
    root = root if basis is None else root[len(root) - basis.shape[1] :]
    if is_affordable(count, n_links, max(len(root) - 1, 1)):
        middle, moments = _sweep(rows, count, None if basis is None else basis[None])
        freedom = moments.singles(_unit((root if basis is None else root @ basis).T))
        satterthwaite = Satterthwaite(freedom, n_links, moments)
    else:
        middle, freedom = _singles(rows, count, root.T)
        satterthwaite = Satterthwaite(freedom, n_links, None)
    description = f"CR2 standard errors for {described(given, [count])}"
    covariance = Covariance("CR2", description, middle, df=count - 1)
    satterthwaite.coefficients[np.isnan(covariance.variances(root))] = np.nan
    covariance = covariance._replace(satterthwaite=satterthwaite)
    return with_gaps_noted(rows.solution, covariance, "The model fits each cluster's mean exactly.")


def cr2_singles(rows: FittedRows, directions: Array) -> Array:
    """Return the degrees of freedom for each column of whitened `directions`, from the rows."""
    return _singles(*_numbered(rows, "CR2"), directions)[1]


def cr2_joint(rows: FittedRows, directions: Array) -> float:
    """Return the degrees of freedom of the covariance along all of `directions`, from the rows."""
    return float(_sweep(*_numbered(rows, "CR2"), directions[None])[1].freedom()[0])


def _unit(directions: Array) -> Array:
    return directions / np.maximum(np.linalg.norm(directions, axis=0), 1e-300)


def _singles(rows: FittedRows, count: int, directions: Array) -> tuple[Array, Array]:
    n_links = len(directions) * (1 + _is_weighted(rows))
    step, freedom = _SWEEP_CELLS // (min(count, 2 * n_links) * n_links) + 1, []
    for start in range(0, directions.shape[1], step):
        sets = _unit(directions[:, start : start + step]).T[:, :, None]
        middle, moments = _sweep(rows, count, sets)
        freedom.append(moments.freedom())
    return middle, np.concatenate(freedom)


def _sweep(rows: FittedRows, count: int, directions: Array | None) -> tuple[Array, Moments]:
    adjust = _generalised if not rows.is_linear else _weighted if _is_weighted(rows) else _plain
    middle, collector = 0.0, Collector()
    for design, scores, left, signs in adjust(rows, count):
        middle = middle + scores.T @ scores
        collector.add(Moments.of(left, design, signs, directions))
    return middle, collector.joined()


def _is_weighted(rows: FittedRows) -> bool:
    return rows.is_linear and rows.design.on_sample(lambda block: block.weights is not None, 1)


def _plain(rows: FittedRows, count: int) -> Iterator[_Adjusted]:
    """The errors have equal variances, so the residuals have the covariance I - Q Q'."""
    size, sigma, tolerance = rows.solution.factor.n_columns, rows.sigma, 1 - rows.full_leverage
    for batch in cluster_batches(
        rows, count, lambda part: standardised_columns(sigma, part), size + 1
    ):
        q = batch[..., :-1]
        design = power_times(q @ q.mT, -0.5, q, tolerance)[0]
        yield _Adjusted(design, (batch[..., -1:].mT @ design)[:, 0], q, np.ones(size))


def _weighted(rows: FittedRows, count: int) -> Iterator[_Adjusted]:
    """The errors have equal variances whatever the weights, as under sampling weights.

    With V = W X and S the sum of V'V over all clusters, the residuals have the covariance
    I - X Z' - Z X', where Z = V - X S / 2.
    """
    size, sigma, tolerance = rows.solution.factor.n_columns, rows.sigma, 1 - rows.full_leverage
    kernels = rows.design.kernels

    def columns(part: Rows) -> Array:
        x, weights = part.whitened, part.per_copy(part.weights)
        joined = _beside(part, x, x * weights[:, None], (part.residuals / sigma)[:, None])
        return joined if part.frequencies is None else joined * part.frequencies[:, None] ** 0.5

    def of_squares(part: Rows) -> Array:
        # The square of a weight could leave the range of float64.
        scaled = part.whitened * part.per_copy(part.weights)[:, None] ** 0.5
        return kernels.matrix_gram(_beside(part, scaled), part.weights)

    squares = to_host(rows.whitened().reduce(of_squares, result_cells=size**2))
    # The weights' unit is arbitrary. In this one X and V are of the same size.
    unit = math.sqrt(np.trace(squares) / rows.solution.rank)
    halved, signs = squares / (2 * unit**2), np.repeat([1.0, -1.0], size)
    for batch in cluster_batches(rows, count, columns, 2 * size + 1):
        x, v = batch[..., :size] * unit, batch[..., size:-1] / unit
        z = v - x @ halved
        product = x @ z.mT
        design = power_times(product + product.mT, -0.5, v, tolerance)[0]
        left = np.concatenate([x + z, x - z], axis=2) * math.sqrt(0.5)
        yield _Adjusted(design, (batch[..., -1:].mT @ design)[:, 0] * unit, left, signs)


def _generalised(rows: FittedRows, count: int) -> Iterator[_Adjusted]:
    """The responses have the family's variances. These differ by row, so no row is condensed."""
    size, sigma, tolerance = rows.solution.factor.n_columns, rows.sigma, 1 - rows.full_leverage
    # A block function must not capture its design.
    unit_variances = replace(rows, design=None).unit_variances  # type: ignore[arg-type]

    def columns(part: Rows) -> Array:
        place, variances = part.block.place, unit_variances(part)
        if (prior := part.block.weights) is not None:
            variances = variances / part.per_copy(place.float64(prior))
        return place.xp.concat([standardised_columns(sigma, part), variances[:, None]], axis=1)

    for batch in cluster_batches(rows, count, columns, size + 2, condense=False):
        q = batch[..., :size]
        design = rescaled_root_times(q, batch[..., -1], tolerance)
        yield _Adjusted(design, (batch[..., size:-1].mT @ design)[:, 0], q, np.ones(size))
