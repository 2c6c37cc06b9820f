"""Profile-likelihood intervals: where the least deviance with one coefficient held reaches a limit.

Most ends take a few Newton steps on all coefficients at once (Venzon and Moolgavkar, 1988). Under
separation, or where those steps fail, each trial value of the coefficient gets a fit of its own.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.errors import DataError
from gpureg.inference.prediction import whitening
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.fitting import deviance_within
from gpureg.likelihood.limit import PERFECT
from gpureg.likelihood.stages import Stage, first_stage, stage_at
from gpureg.likelihood.steps import recentred, whitened_step
from gpureg.likelihood.working import Point
from gpureg.linalg.solve import Solution

_MOST_STEPS = 30
# Firth's steps converge linearly.
_MOST_FIRTH_STEPS = 500
_MOST_DOUBLINGS = 40
# In standard errors.
_TOLERANCE = 1e-8


@dataclass(frozen=True)
class Profile:
    """A fit at `point`, whose deviance may rise by `rise`."""

    design: Design
    response: Response
    solution: Solution
    point: Point
    deviance: float
    rise: float
    firth: bool
    n_unbounded: int
    at_edge: bool

    def limits(self, column: int, *, is_separated: bool) -> tuple[float, float]:
        """An end is NaN if the fits on the way to it do not converge."""
        if is_separated:
            with suppress(DataError):
                return self._open_limits(column)
            return math.nan, math.nan
        return self._end(column, -1), self._end(column, 1)

    def _end(self, column: int, side: int) -> float:
        is_regular = not (self.n_unbounded or self.at_edge)
        if is_regular and (end := self._by_newton(column, side)) is not None:
            return end
        margin = math.sqrt(self.rise) * _norm(self._whitened_row(column))
        if not self.firth:
            with suppress(DataError):
                excess, estimate = self._excess(column), float(self.solution.coef[column])
                return _crossing(excess, estimate, side * margin, is_inside=True)
        return math.nan

    def _open_limits(self, column: int) -> tuple[float, float]:
        """The end towards which the coefficient runs is infinite. So is the other, if the same rows
        can be separated without it.
        """
        excess, reached = self._excess(column), float(self.solution.coef[column])
        if excess(0.0) + self.rise <= 1e-7 * self.rise:
            return -math.inf, math.inf
        is_inside = excess(0.0) <= 0
        end = _crossing(
            excess, 0.0, (-1 if is_inside else 1) * reached / PERFECT, is_inside=is_inside
        )
        return (end, math.inf) if reached > 0 else (-math.inf, end)

    def _row(self, column: int, centre: Array) -> Array:
        """Return the vector whose product with coefficients about `centre` is one of `coef`."""
        unit = place_of(centre).eye(centre.shape[0] - 1)[column, :]
        return unit - centre[:-1] if column == 0 and self.design.columns.intercept else unit

    def _whitened_row(self, column: int) -> Array:
        return self._row(column, self.solution.factor.centre) @ whitening(self.solution)

    @cached_property
    def _first(self) -> Stage:
        return first_stage(self.design, self.response, self.point, None, self.firth)

    def _by_newton(self, column: int, side: int) -> float | None:
        """Step to the end of the interval of each stage's quadratic model."""
        first = stage = self._first
        target, before = first.objective + self.rise, math.inf
        enough = _TOLERANCE * math.sqrt(self.rise) + 1e-13 * first.unit
        enough += 1e-15 * abs(target) / math.sqrt(self.rise)
        for _ in range(_MOST_FIRTH_STEPS if self.firth else _MOST_STEPS):
            point, working = stage.optimum.point, stage.working
            basis = recentred(whitening(working), working.factor.centre, point.centre)
            row = self._row(column, point.centre)
            along, room = row @ basis, target - stage.objective + stage.size**2
            if not room > 0:
                room = self.rise
            whitened = whitened_step(working) + along * (side * math.sqrt(room) / _norm(along))
            step, size = basis @ whitened, _norm(whitened)
            if size <= enough and abs(stage.objective - target) < 1e-3 * self.rise:
                return float(row @ (point.coef + step))
            if self.firth and size > before:
                step = step / 2
            worst = max(stage.objective, target + 4 * self.rise)
            for _ in range(_MOST_STEPS):
                found = stage_at(
                    first.optimum, self.response, point.moved(step), self.firth, "observed"
                )
                if found and found.rank == first.rank and found.objective <= worst:
                    break
                step = step / 2
            else:
                return None
            stage, before = found, size
        return None

    def _excess(self, column: int) -> Callable[[float], float]:
        """Return the function that gives by how much holding a value exceeds the limit."""
        solution, place = self.solution, place_of(self.solution.coef)
        row, kept = to_host(self._whitened_row(column)), ~to_host(solution.aliased)
        free = np.eye(len(row))[:, kept] @ np.linalg.qr(row[kept, None], "complete")[0][:, 1:]
        shift, estimate = place.put(row / (row @ row)), float(solution.coef[column])

        @cache
        def excess(value: float) -> float:
            if value == estimate:
                return -self.rise
            least = deviance_within(
                self.design, self.response, solution, place.put(free), self.n_unbounded,
                held=value * shift,
            )  # fmt: skip
            return min(least - self.deviance, 1e6 * self.rise) - self.rise

        return excess


def _norm(vector: Array) -> float:
    return math.sqrt(float(vector @ vector))


def _crossing(
    excess: Callable[[float], float], start: float, step: float, *, is_inside: bool
) -> float:
    """Return where `excess` changes its sign, which is sought from `start` in doubling steps."""
    from scipy.optimize import brentq

    for _ in range(_MOST_DOUBLINGS):
        if (excess(start + step) > 0) == is_inside:
            return float(brentq(excess, start, start + step, xtol=_TOLERANCE * abs(step) / 10))
        start, step = start + step, 2 * step
    return math.copysign(math.inf, step)
