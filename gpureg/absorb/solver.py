"""The solution of D' W D a = b, for all columns of b at once.

The largest effect is eliminated exactly. What remains for the others is solved by conjugate
residuals, which unlike conjugate gradients is not misled by rounding where the system is singular.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpureg.absorb.dummies import Dummies
from gpureg.backend.kernels.levels import Sweep, by_level
from gpureg.backend.place import HOST, Array, namespace, to_host
from gpureg.errors import DataError

# The share of the first residual that may remain, and that of a column's norm which is rounding.
TOLERANCE = 1e-10
FLOOR = 1e-13
# Under weights and a tolerance of 0, the search goes on to this.
_LOW_FLOOR = 1e-15
MOST_STEPS = 20_000
# On the host, a graph is hard if it is set to take so many more steps. A device takes many more
# before it turns to the host.
_HARD = 30
_HARD_ON_DEVICE = 1000
# In the time of a step, each row of the data is worth so many operations on a sparse matrix.
_ROW_OPERATIONS = 4
_MOST_FACTOR_OPERATIONS = 2e11

Linear = Callable[[Array], Array]


class Search(NamedTuple):
    """`needed` is an estimate of the further steps, which is 0 once every column has converged."""

    table: Array
    steps: int
    needed: float


@dataclass(eq=False)
class Solver:
    """The equations under some weights. What it learns of a hard graph serves the next call."""

    dummies: Dummies
    weights: Array | None
    inverses: list[Array]
    sweep: Sweep | None
    # The product with the explicit S, and a preconditioner better than the levels' own.
    explicit: Linear | None = None
    better: Linear | None = None

    @classmethod
    def of(cls, dummies: Dummies, weights: Array | None, last: "Solver | None" = None) -> "Solver":
        """`last` had other weights. Its factor is still a good preconditioner."""
        inverses, sweep = dummies.level_inverses(weights), None
        if len(dummies.effects) > 1:
            sweep = dummies.sweeper(weights, inverses[dummies.order[0]])
        return cls(dummies, weights, inverses, sweep, better=last.better if last else None)

    def solve(self, sums: Array, norms: Array, tolerance: float = TOLERANCE) -> Array:
        """Return the coefficients for `sums` = D' W Z, where Z has the weighted `norms`."""
        dummies, place = self.dummies, self.dummies.place
        if self.sweep is None:
            return by_level(self.inverses[0], sums)
        split = dummies.spans[dummies.order[0]].stop
        first, rest = sums[:split, :], sums[split:, :]
        # Every column is solved at the norm 1, so no decision depends on its units.
        norms = place.xp.where(norms > 0, norms, 1.0)
        right = (rest - self.sweep(place.zeros(rest.shape), first)[0]) / norms
        table = self._reduced(_by_column(right), tolerance) * norms
        table = np.ascontiguousarray(table) if place is HOST else table
        return place.xp.concat([self.sweep(table, first)[1], table])

    def _times(self, table: Array) -> Array:
        assert self.sweep is not None
        return _by_column(self.explicit(table) if self.explicit else self.sweep(table, None)[0])

    def _by_levels(self, table: Array) -> Array:
        dummies, start, parts = self.dummies, 0, []
        for e in dummies.order[1:]:
            own = slice(start, start := start + dummies.effects[e].n_dummies)
            parts.append(by_level(self.inverses[e], table[own, :]))
        return parts[0] if len(parts) == 1 else dummies.place.xp.concat(parts)

    def _reduced(self, right: Array, tolerance: float) -> Array:
        xp = self.dummies.place.xp
        goal = tolerance**2 * _dots(right, self._by_levels(right))
        goal = xp.where(goal > 0, goal, 0.0)
        floor = FLOOR if tolerance or self.weights is None else _LOW_FLOOR
        patience: float = _HARD if self.dummies.place is HOST else _HARD_ON_DEVICE
        found = self._search(right, goal, floor, math.inf if self.explicit else patience)
        table, steps = found.table, found.steps
        while found.needed and steps < MOST_STEPS:
            # Each failure to afford a better method is followed by a longer wait.
            patience = self._improve(max(found.needed, steps), patience)
            found = self._search(right - self._times(table), goal, floor, patience)
            table, steps = table + found.table, steps + found.steps
        if found.needed:
            raise DataError(
                f"The absorbed effects did not converge in {MOST_STEPS:,} steps. Their levels are "
                "joined too weakly, or the weights differ too much."
            )
        return table

    def _improve(self, needed: float, patience: float) -> float:
        """Form and factor S, as far as that costs less than `needed` steps. Return a patience."""
        from gpureg.absorb.schur import factored, formed

        dummies, place = self.dummies, self.dummies.place
        budget = needed * dummies.n_rows * _ROW_OPERATIONS + 1e7
        inverse = self.inverses[dummies.order[0]]
        matrix = formed(dummies, self.weights, inverse, self._times, budget)
        if matrix is None:
            return 8 * patience
        weights, solve = to_host(dummies.squares(self.weights)), None
        budget = min(10 * needed * matrix.nnz + 1e7, _MOST_FACTOR_OPERATIONS)
        # Rounding may leave a pivot of exactly 0.
        with suppress(RuntimeError):
            solve = factored(matrix, weights, budget)
        if place is HOST:
            self.explicit = matrix.__matmul__
        if solve is not None:
            self.better = lambda table: place.put(np.asfortranarray(solve(to_host(table))))
            return math.inf
        if all(term.values is None for term in dummies.others):
            own = matrix.diagonal()
            scales = place.put(np.where(own > 1e-10 * weights, 1 / own, 0.0)[:, None])
            self.better = lambda table: table * scales
        return 16 * max(patience, needed)

    def _search(self, right: Array, goal: Array, floor: float, patience: float) -> Search:
        """Iterate until the residuals reach `goal`, or are set to need over `patience` steps."""
        xp, precondition = self.dummies.place.xp, self.better or self._by_levels
        table, residual, smooth = xp.zeros_like(right), right, precondition(right)
        direction = image = table
        last, history = None, list[float]()
        for step in range(MOST_STEPS):
            # Where progress is slow the error is larger than the residual shows.
            target = xp.maximum(goal / (1 + step / 10) ** 2, floor**2)
            gaps = _dots(residual, self._by_levels(residual)) / target
            gaps = gaps if last is None else xp.where(last > 0, gaps, 0.0)
            # This is the one wait for a device in a step.
            history.append(float(xp.max(gaps)))
            if not math.isfinite(history[-1]):
                raise DataError(
                    "The values are too large for float64: their sums overflow. Rescale them."
                )
            if history[-1] <= 1:
                return Search(table, step, 0)
            needed = _steps_needed(history)
            if step > patience or (needed > patience and self.dummies.place is HOST):
                return Search(table, step, needed or 1)
            pushed = self._times(smooth)
            energy = _dots(smooth, pushed)
            # A column is done at its goal, or when all that is left of it is S's null space.
            energy = xp.where((gaps > 1) & (energy > 1e-8 * floor**2), energy, 0.0)
            keep = 0.0 if last is None else _ratio(energy, last)
            direction, image, last = smooth + keep * direction, pushed + keep * image, energy
            change = precondition(image)
            length = _ratio(energy, _dots(image, change))
            table, residual = table + length * direction, residual - length * image
            smooth = smooth - length * change
        return Search(table, MOST_STEPS, math.inf)


def _steps_needed(gaps: list[float]) -> float:
    """Extrapolate the recent progress of the squared residual over its goal."""
    if len(gaps) < 4:
        return 0
    reach = len(gaps) // 3
    rate = math.log(gaps[-1 - reach] / gaps[-1]) / reach
    return min(math.log(gaps[-1]) / rate, MOST_STEPS) if rate > 0 else MOST_STEPS


def _by_column(table: Array) -> Array:
    """NumPy's loops are fast along long axes only."""
    return np.asfortranarray(table) if type(table) is np.ndarray else table


def _ratio(above: Array, below: Array) -> Array:
    return namespace(above).where(below > 0, above / below, 0.0)


def _dots(first: Array, second: Array) -> Array:
    if type(first) is np.ndarray:
        return np.einsum("ij,ij->j", first, second)
    return namespace(first).sum(first * second, axis=0)
