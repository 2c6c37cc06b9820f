"""The degrees of freedom of tests under CR2. All arrays are on the host.

Along q whitened directions, the CR2 variance is a sum over clusters g of (P_g' e)(P_g' e)' in the
errors e. Its mean and variance follow from the q x q matrices P_g' P_h. For two different
clusters that is -t_g' diag(signs) t_h, so the sum over all pairs needs only sums over clusters.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array

# A cluster whose adjusted rows have a larger sum of squares would drown the others in a sum.
_HEAVY = 100.0
_JITTER = 1e-13
# The most cells that one stack keeps, and the most operations spent on condensing it.
_KEPT_CELLS = 1 << 21
_MOST_WORK = 5e10


def gram_roots(grams: Array) -> Array:
    """Return square matrices that have these cross-products, which may be singular."""
    sizes = np.sqrt(np.diagonal(grams, axis1=-2, axis2=-1))[..., None, :]
    units = np.where(sizes > 0, sizes, 1.0)
    scaled = grams / units / units.mT
    try:
        return np.linalg.cholesky(scaled + _JITTER * np.eye(grams.shape[-1])).mT * sizes
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(scaled)
        return (vectors * np.sqrt(np.maximum(values, 0))[..., None, :]).mT * sizes


def is_affordable(n_clusters: int, n_links: int, n_directions: int) -> bool:
    """Say whether the `Moments` along so many directions at once are of a moderate size."""
    cells = n_links * n_directions
    return n_clusters * cells <= _KEPT_CELLS or (
        cells**2 <= _KEPT_CELLS and n_clusters * cells**2 <= _MOST_WORK
    )


class Moments(NamedTuple):
    """Stacks with an axis for sets of directions, and then one for clusters.

    `total` sums `own`, which holds P_g' P_g. `links` holds t_g, and `alone` the term that the
    formula for pairs gives a cluster with itself. Only sums of squares of these three stacks
    count, so each may be condensed. `heavy` holds t_g for the few clusters of high leverage.
    """

    signs: Array
    total: Array
    own: Array
    alone: Array
    links: Array
    heavy: Array

    @classmethod
    def of(cls, left: Array, adjusted: Array, signs: Array, directions: Array | None) -> "Moments":
        """Take in clusters whose t is `left`' `adjusted`. No `directions` stands for all."""
        is_heavy = np.einsum("gij,gij->g", adjusted, adjusted) > _HEAVY
        if directions is None:
            along, links = adjusted[None], (left.mT @ adjusted)[None]
        else:
            n_sets, width, size = directions.shape
            along = adjusted @ np.moveaxis(directions, 0, 1).reshape(width, -1)
            along, links = (
                np.moveaxis(each.reshape(*each.shape[:2], n_sets, size), 2, 0)
                for each in (along, left.mT @ along)
            )
        alone = _products(links if signs[-1] > 0 else links * signs[:, None], links)
        own = _products(along, along) - alone
        light = ~is_heavy if is_heavy.any() else slice(None)
        return cls(
            signs, own.sum(axis=1), own, alone[:, light], links[:, light], links[:, is_heavy]
        )

    def along(self, directions: Array) -> "Moments":
        """Return the moments for sets of combinations of the present directions."""
        each = directions[:, None]
        own, alone = (each.mT @ stack @ each for stack in (self.own, self.alone))
        total = directions.mT @ self.total @ directions
        return Moments(self.signs, total, own, alone, self.links @ each, self.heavy @ each)

    def singles(self, directions: Array) -> Array:
        """Return the degrees of freedom of each column of `directions`, from one set of moments."""
        if not directions.size:
            return np.empty(0)
        step = _KEPT_CELLS // max(self.links[..., 0].size, self.own[..., 0].size) + 1
        runs = (directions[:, at : at + step] for at in range(0, directions.shape[1], step))
        return np.concatenate([self._split(run).freedom() for run in runs])

    def _split(self, directions: Array) -> "Moments":
        """Do as `along` with a set for each column, in a few large products."""

        def times(stack: Array) -> Array:
            product = directions.T @ stack.reshape(-1, len(directions)).T
            return product.reshape(len(product), *stack.shape[1:-1], 1)

        def squared(stack: Array) -> Array:
            return times(stack)[..., 0][:, :, None, :] @ directions.T[:, None, :, None]

        total = squared(self.total[:, None])[:, 0]
        own, alone = squared(self.own), squared(self.alone)
        return Moments(self.signs, total, own, alone, times(self.links), times(self.heavy))

    def freedom(self) -> Array:
        """Return for each set the degrees of freedom of the Wishart with the same total variance.

        For one direction these are Satterthwaite's.
        """
        size = self.total.shape[-1]
        values, vectors = np.linalg.eigh(self.total)
        known = values[:, 0] > 1e-12 * values[:, -1]
        roots = vectors / np.sqrt(np.where(known[:, None], values, 1.0))[:, None, :]
        if size == 1:
            unit, factor = self, roots[:, 0, 0] ** 4
        else:
            unit, factor = self.along(roots), np.ones(len(roots))
        variance = _spread(unit.own) + _pairs(unit.links, self.signs) - _spread(unit.alone)
        for at in range(unit.heavy.shape[1]):
            one = (unit.heavy[:, at : at + 1] * self.signs[:, None]).mT
            variance += 2 * (_spread(one @ unit.links) + _spread(one @ unit.heavy[:, :at]))
        return size * (size + 1) / np.where(known, variance * factor, np.nan)


def _products(first: Array, second: Array) -> Array:
    if first.shape[-1] > 1:
        return first.mT @ second
    return np.einsum("sgia,sgia->sg", first, second)[..., None, None]


def _spread(stack: Array) -> Array:
    """Return the sum over a stack of tr(P P) + tr(P)^2."""
    traces = np.trace(stack, axis1=2, axis2=3)
    return np.einsum("sgab,sgba->s", stack, stack) + np.einsum("sg,sg->s", traces, traces)


def _pairs(links: Array, signs: Array) -> Array:
    """Return the `_spread` of t_g' diag(signs) t_h for all g and h, by the smaller product."""
    n_sets, count, n_links, size = links.shape
    if count < n_links:
        flat = links.mT.reshape(n_sets, count * size, n_links)
        products = ((flat * signs) @ flat.mT).reshape(n_sets, count, size, count, size)
        return _spread(products.transpose(0, 1, 3, 2, 4).reshape(n_sets, count**2, size, size))
    flat = links.reshape(n_sets, count, n_links * size)
    sums = (flat.mT @ flat).reshape(n_sets, n_links, size, n_links, size)
    terms = (sums * (sums + sums.transpose(0, 1, 4, 3, 2))).sum(axis=(2, 4))
    return terms @ signs @ signs


class Collector:
    """Joins the `Moments` of batches of clusters, in memory that their number does not change."""

    def __init__(self) -> None:
        self._parts: list[Moments] = []
        self._count = 0

    def add(self, moments: Moments) -> None:
        self._parts.append(moments)
        self._count += moments.own.shape[1]
        n_sets, _, n_links, size = moments.links.shape
        cells = n_links * size
        if self._count > 2 * cells and self._count * cells * n_sets > _KEPT_CELLS // 8:
            self._parts, self._count = [self.joined()], cells

    def joined(self) -> Moments:
        signs, totals, own, alone, links, heavy = zip(*self._parts, strict=True)
        stacks = map(_condensed, (own, alone, links))
        return Moments(signs[0], sum(totals), *stacks, np.concatenate(heavy, axis=1))  # type: ignore[call-arg]


def _condensed(parts: Iterable[Array]) -> Array:
    stack = np.concatenate(list(parts), axis=1)
    n_sets, count, *shape = stack.shape
    if count <= (cells := shape[0] * shape[1]):
        return stack
    flat = stack.reshape(n_sets, count, cells)
    return np.ascontiguousarray(gram_roots(flat.mT @ flat)).reshape(n_sets, cells, *shape)


class Satterthwaite(NamedTuple):
    """The degrees of freedom of each coefficient, and if they are small enough, the `moments` of
    all whitened directions, from which those of any test follow.
    """

    coefficients: Array
    n_links: int
    moments: Moments | None

    @property
    def least(self) -> float:
        known = self.coefficients[~np.isnan(self.coefficients)]
        return float(known.min()) if known.size else np.nan

    @property
    def typical(self) -> float:
        """The harmonic mean, since the variance of an estimated variance is 2 / df."""
        known = self.coefficients[~np.isnan(self.coefficients)]
        return float(1 / np.mean(1 / known)) if known.size else np.nan
