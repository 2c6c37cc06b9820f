"""One pass at a point: its deviance, its information, and the Newton step from there."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import UNIT_ROUNDOFF, Array, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.firth import correction, log_determinant
from gpureg.likelihood.steps import (
    next_centre,
    not_converged,
    recentred,
    solved,
    step_of,
    step_size,
)
from gpureg.likelihood.working import Correction, Point, working_design
from gpureg.linalg.moments import Moments, first_pass
from gpureg.linalg.solve import Solution


class Optimum(NamedTuple):
    """`solution` holds the information at the optimum, and `solver` says how that was factored.

    `unbounded` has rows that span the whitened directions along which the fit improves for ever.
    """

    design: Design
    point: Point
    deviance: float
    solution: Solution
    solver: str
    n_kept: int
    nobs: int
    passes: int
    unbounded: Array | None = None


class Fallback(NamedTuple):
    """A safe point to start from, if another start has more `deviance` or less `rank`."""

    point: Point
    deviance: float
    rank: int


class _Trial(NamedTuple):
    """One pass at a point. The last step moved rows at most so far `towards` and `away` from y."""

    working: Design
    moments: Moments
    deviance: float
    towards: float
    away: float


class Stage(NamedTuple):
    """A point that the search has accepted, and the Newton step from there.

    `objective` is the deviance, with Firth's penalty if any. `working` is the fit that gives
    `step`, whose length in standard errors is `size`. A step that moved every linear predictor by 1
    would have about the size `unit`. The step that led here moved some row as far as `move`.
    """

    optimum: Optimum
    objective: float
    working: Solution
    step: Array
    size: float
    unit: float
    move: float
    one_sided: bool

    @property
    def rank(self) -> int:
        return int(self.optimum.solution.rank)

    @property
    def rounding(self) -> float:
        """How far rounding may move the objective. With large counts, that of the means rules."""
        size, noise = abs(self.objective), 1e-13 * self.unit
        return 1e-10 * size + noise * (math.sqrt(size) + noise)

    @property
    def is_flat(self) -> bool:
        """Whether the step promises less than the objective can show."""
        return self.size**2 <= self.rounding

    def finished(self) -> Optimum:
        """Return the optimum after the step, which is small enough to gain what it promises."""
        point, deviance = self.optimum.point.moved(self.step), self.optimum.deviance
        return self.optimum._replace(point=point, deviance=max(deviance - self.size**2, 0.0))


def first_stage(
    design: Design, response: Response, start: Point, fallback: Fallback | None, firth: bool
) -> Stage:
    """Make the first pass, which also settles the rank."""
    place = place_of(start.centre)
    # The working residuals have the centre 0.
    point = Point(place.xp.concat([start.centre[:-1], place.zeros(1)]), start.coef)
    trial = _trial(design, response, point)
    usable = trial.deviance <= fallback.deviance if fallback else math.isfinite(trial.deviance)
    stage = _stage(design, response, point, trial, firth, 1) if usable else None
    if fallback and (stage is None or stage.rank < fallback.rank):
        # No column may be aliased for the weights that a start happens to give.
        return first_stage(design, response, fallback.point, None, firth)
    if stage is None:
        raise not_converged()
    if stage.optimum.solution.dependence is None:
        # Nor may shrinking weights reopen the question.
        exact = (UNIT_ROUNDOFF,) * len(design.columns.roundoff)
        design = design._replace(columns=replace(design.columns, roundoff=exact))
    design = design._replace(fingerprint=_fingerprint(trial.working, point, stage.unit))
    return stage._replace(optimum=stage.optimum._replace(design=design))


def _fingerprint(working: Design, point: Point, unit: float) -> Fingerprint:
    """Return that of the first pass, in which no row has yet lost its weight.

    Reading the rows again may round their linear predictors otherwise, and so the working values.
    """
    assert working.fingerprint is not None
    known = working.fingerprint.on_host()
    # A column whose squares overflow is checked against its own sum instead.
    norms = np.sqrt(np.where(np.isfinite(known.squares), known.squares, 0.0))
    size = float(abs(to_host(point.coef)) @ norms[:-1]) / (unit or 1.0)
    known.squares[-1] += unit**2
    return known._replace(rounding=known.rounding + 1e-13 * size, reweighting=working.reweighting)


def next_stage(
    design: Design, response: Response, point: Point, last: Stage, firth: bool, passes: int
) -> Stage | None:
    """Return the stage at a point unless it is worse than the last."""
    trial, allowed = _trial(design, response, point), last.objective + last.rounding
    if not (math.isfinite(trial.deviance) if firth else trial.deviance <= allowed):
        return None
    stage = _stage(design, response, point, trial, firth, passes)
    # Firth's penalty has a rounding error of its own.
    return stage if stage.objective <= allowed + 1e-13 else None


def _stage(
    design: Design, response: Response, point: Point, trial: _Trial, firth: bool, passes: int
) -> Stage:
    moments, objective = trial.moments, trial.deviance
    working = solution = (estimate := solved(trial.working, moments)).solution
    if firth:
        objective -= log_determinant(solution)
        corrected = _trial(
            design, response, point, correction(response.family, solution, point.centre)
        )
        working = solved(corrected.working, corrected.moments).solution
    centre = next_centre(design, moments)
    point = Point(centre, recentred(point.coef, point.centre, centre))
    counts = moments.n_kept, moments.nobs, passes
    return Stage(
        Optimum(design, point, trial.deviance, solution, estimate.solver, *counts),
        objective,
        working,
        step_of(working, centre),
        step_size(working),
        math.sqrt(_total_weight(trial, solution, point)),
        max(trial.towards, trial.away),
        one_sided=not firth and trial.towards > 0.1 and trial.away < 1e-6,
    )


def _trial(
    design: Design, response: Response, point: Point, change: Correction | None = None
) -> _Trial:
    working = working_design(design, response, point, change)
    working, moments = first_pass(working, centre=point.centre)
    deviance, *moves = moments.totals
    return _Trial(working, moments, deviance, *(moves or (0.0, 0.0)))


def _total_weight(trial: _Trial, solution: Solution, point: Point) -> float:
    """Return the sum of the working weights or, without an intercept, a number of its scale."""
    factor = solution.factor
    if factor.intercept:
        return float(trial.moments.gram[0, 0])
    linear = factor.r[:, :-1] @ (point.coef * factor.scale[:-1])
    return abs(trial.deviance) + float(linear @ linear) / 100
