"""The effects themselves, which are found only when they are asked for. All is on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpureg.absorb.dummies import Codes, Dummies
from gpureg.absorb.linear import Projection
from gpureg.absorb.panel import Levels
from gpureg.absorb.probe import unrecovered
from gpureg.absorb.solver import Solver
from gpureg.backend.kernels.levels import connected_parts
from gpureg.backend.place import Array, to_host
from gpureg.linalg.solve import Solution


class Estimates(NamedTuple):
    """A prediction is `constant` + (x - `centre`) coef + each effect's `values` at the row's level.

    `values` has, for each effect, a row for its intercepts and one for each slope. `null` and
    `null_coef` have the same form, and are a random direction in which no fitted row moves. So a
    new row is determined only if it does not move either.
    """

    levels: tuple[Levels, ...]
    constant: float
    centre: Array
    values: tuple[Array, ...]
    null: tuple[Array, ...]
    null_coef: Array

    def in_raw_units(self, coef: Array) -> list[Array]:
        """Return `values` for regressors and slopes that are measured from 0."""
        found = [values.copy() for values in self.values]
        found[0][0] += self.constant - self.centre @ coef
        for values, levels in zip(found, self.levels, strict=True):
            for slope, origin in zip(values[1:], levels.origins, strict=True):
                values[0] -= slope * origin
        return found


def estimates_of(projection: Projection, solution: Solution) -> Estimates:
    """The first effect has the intercept, and in each other one the first level is 0.

    Where the levels fall into parts that no row joins, that holds within each part.
    """
    panel, within = projection.panel, projection.within
    dummies, coef, centre = within.dummies, to_host(solution.coef), to_host(within.centre)
    table, size = to_host(within.table), len(coef)
    null_coef = _aliased_direction(solution, projection)
    values = _by_effect(table[:, size] - table[:, :size] @ coef, dummies)
    null = _by_effect(unrecovered(Solver.of(dummies, None)) - table[:, :size] @ null_coef, dummies)
    levels, orders = zip(*map(_sorted, panel.levels), strict=True)
    for e in range(1, len(levels)):
        own, other = _parts(panel.codes[0], panel.codes[e])
        parts, firsts = np.unique(other[orders[e]], return_index=True)
        references = orders[e][firsts]
        shift = np.zeros(parts.max() + 1)
        shift[parts] = values[e][0, references]
        for slope, origin in zip(values[e][1:], panel.levels[e].origins, strict=True):
            shift[parts] -= (slope * origin)[references]
        values[0][0] += shift[own]
        values[e][0] -= shift[other]
    values, null = (
        [a[:, order] for a, order in zip(each, orders, strict=True)] for each in (values, null)
    )
    return Estimates(levels, float(centre[-1]), centre[:-1], (*values,), (*null,), null_coef)


def _by_effect(column: Array, dummies: Dummies) -> list[Array]:
    pairs = zip(dummies.spans, dummies.effects, strict=True)
    return [column[span].reshape(-1, effect.size)[:, :-1] for span, effect in pairs]


def _parts(first: Codes, second: Codes) -> tuple[Array, Array]:
    """Number the connected parts of two effects' graph, for each level of either."""
    parts = connected_parts(first.codes, second.codes, (first.size, second.size))
    return parts[: first.size - 1], parts[first.size : -1]


def _sorted(levels: Levels) -> tuple[Levels, Array]:
    """Put the levels in order, and keep only the labels that they have."""
    labels, cells = [], []
    for own, codes, is_ordered in zip(levels.labels, levels.cells, levels.declared, strict=True):
        present: Sequence[int] = np.unique(codes).tolist()
        if not is_ordered:
            present = sorted(present, key=lambda at, own=own: (isinstance(own[at], str), own[at]))  # type: ignore[misc]
        ranks = np.zeros(len(own), np.intp)
        ranks[present] = np.arange(len(present))
        labels.append(tuple(own[at] for at in present))
        cells.append(ranks[codes])
    order = np.lexsort(cells[::-1])
    return levels._replace(labels=(*labels,), cells=(*cells,)).taken(order), order


def _aliased_direction(solution: Solution, projection: Projection) -> Array:
    """Return a random combination of the regressors' dependencies, each of about the size 1."""
    spread = projection.spread
    if solution.dependence is None:
        return np.zeros(len(spread.centre) - 1)
    scale, typical = to_host(solution.factor.scale)[:-1], spread.norms[:-1] / spread.weight**0.5
    typical = np.where(
        typical > 0, typical, np.where(spread.centre[:-1], abs(spread.centre[:-1]), 1)
    )
    directions = (to_host(solution.dependence) * scale / scale[:, None])[
        :, to_host(solution.aliased)
    ]
    directions /= np.abs(directions * typical[:, None]).max(axis=0)
    return directions @ np.random.default_rng(0).uniform(1, 2, directions.shape[1])
