"""One pass at a point: its deviance, its information, and the Newton step from there."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import UNIT_ROUNDOFF, Array, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
from gpureg.errors import DataError, NoRowsError
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.firth import correction, log_determinant
from gpureg.likelihood.steps import next_centre, not_converged, recentred, sized_step, solved
from gpureg.likelihood.working import (
    Correction,
    Information,
    Point,
    reweighted_gram,
    working_design,
)
from gpureg.linalg.climb import is_small
from gpureg.linalg.moments import Moments, first_pass
from gpureg.linalg.solve import Solution

# No search ends at a step that changes the linear predictor by more than this root mean square.
_FAR = 1e-4
# After a step this long, the next is probably still over `_FAR`.
_LONG = 2e-2


class BadStartError(DataError):
    """The deviance is not finite where a search starts."""


class Optimum(NamedTuple):
    """`solution` holds the information at the optimum, and `solver` says how that was factored.

    `unbounded` has rows that span the whitened directions along which the fit improves for ever.
    `pearson` is Pearson's statistic, if the last pass gave it. A maximum `at_edge` has some mean at
    the end of its range.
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
    pearson: float = math.nan
    at_edge: bool = False


class Fallback(NamedTuple):
    """A safe point to start from, if another start has more `deviance` or less `rank`."""

    point: Point
    deviance: float
    rank: int


class _Trial(NamedTuple):
    """One pass at a point. The last step moved rows at most so far `towards` and `away` from y.

    `unit` is that of a `Stage`.
    """

    working: Design
    moments: Moments
    deviance: float
    towards: float
    away: float
    least_weight: float
    unit: float
    information: Information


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
    # Known only if no step led here, and otherwise 0.
    least_weight: float
    is_expected: bool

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
        pearson = max(self.optimum.pearson - self.size**2, 0.0) if self.is_expected else math.nan
        return self.optimum._replace(
            point=point, deviance=max(deviance - self.size**2, 0.0), pearson=pearson
        )


def first_stage(
    design: Design, response: Response, start: Point, fallback: Fallback | None, firth: bool,
    information: Information = "expected",
) -> Stage:  # fmt: skip
    """Make the first pass, which also settles the rank."""
    place = place_of(start.centre)
    # The working residuals have the centre 0.
    point = Point(place.xp.concat([start.centre[:-1], place.zeros(1)]), start.coef)
    trial = _first_trial(design, response, point, information)
    trial = None if trial and fallback and trial.deviance > fallback.deviance else trial
    stage = _stage(design, response, point, trial, firth, 1, is_far=True) if trial else None
    if fallback and (stage is None or stage.rank < fallback.rank):
        # No column may be aliased for the weights that a start happens to give.
        return first_stage(design, response, fallback.point, None, firth, information)
    if trial is None or stage is None:
        raise BadStartError(*not_converged().args)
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
    design: Design, response: Response, point: Point, last: Stage, firth: bool, passes: int,
    information: Information = "observed",
) -> Stage | None:  # fmt: skip
    """Return the stage at a point unless it is worse than the last."""
    trial = _trial(design, response, point, last.optimum, information=information)
    allowed = last.objective + last.rounding
    if trial is None or not (firth or trial.deviance <= allowed):
        return None
    is_far = last.size > _LONG * last.unit
    stage = _stage(design, response, point, trial, firth, passes, is_far=is_far)
    # Firth's penalty has a rounding error of its own.
    return stage if stage.objective <= allowed + 1e-13 else None


def stage_at(
    last: Optimum, response: Response, point: Point, firth: bool, information: Information
) -> Stage | None:
    """Return the stage at a point unless some mean is out of range there."""
    trial = _trial(last.design, response, point, last, information=information)
    return _stage(last.design, response, point, trial, firth, last.passes + 1) if trial else None


def _stage(
    design: Design, response: Response, point: Point, trial: _Trial, firth: bool, passes: int,
    *, is_far: bool = False,
) -> Stage:  # fmt: skip
    """If the point `is_far` from the maximum, as far as is known, a rough factor is tried first."""
    moments, objective, is_rough = trial.moments, trial.deviance, is_far and not firth
    estimate = solved(trial.working, moments, is_rough=is_rough)
    working = solution = estimate.solution
    if firth:
        objective -= log_determinant(solution)
        change = correction(response.family, solution, point.centre)
        corrected = _trial(design, response, point, moments, change)
        assert corrected is not None
        working = solved(corrected.working, corrected.moments).solution
    step, size = sized_step(working)
    if is_rough and not size > _FAR * trial.unit and is_small(design, moments):
        return _stage(design, response, point, trial, firth, passes)
    centre = next_centre(design, moments)
    point = Point(centre, recentred(point.coef, point.centre, centre))
    pearson = float(moments.gram[-1, -1])
    counts = moments.n_kept, moments.nobs, passes
    return Stage(
        Optimum(design, point, trial.deviance, solution, estimate.solver, *counts, None, pearson),
        objective,
        working,
        recentred(step, working.factor.centre, centre),
        size,
        trial.unit,
        max(trial.towards, trial.away),
        one_sided=not firth and trial.towards > 0.1 and trial.away < 1e-6,
        least_weight=trial.least_weight,
        is_expected=trial.information == "expected" or response.family.is_canonical,
    )


def _first_trial(
    design: Design, response: Response, point: Point, information: Information
) -> _Trial | None:
    """Make a pass that also counts the rows and takes their fingerprint."""
    working = working_design(design, response, point, information=information)
    try:
        working, moments = first_pass(working, centre=point.centre)
    except NoRowsError:
        if response.family.is_canonical and not response.family.link.has_units:
            raise
        # Every weight is NaN, since no mean is in range.
        return None
    return _in_range(working, moments, response, point, information)


def _trial(
    design: Design, response: Response, point: Point, counted: Optimum | Moments,
    change: Correction | None = None, information: Information = "expected",
) -> _Trial | None:  # fmt: skip
    """Make a pass over rows that have been `counted`."""
    working = working_design(design, response, point, change, information)
    assert working.reweighting is not None
    gram, totals = reweighted_gram(design, working.reweighting)
    moments = Moments(gram, point.centre, counted.n_kept, counted.nobs, 0.0, totals=totals)
    return _in_range(working, moments, response, point, information)


def _in_range(
    working: Design, moments: Moments, response: Response, point: Point, information: Information
) -> _Trial | None:
    """Return what a pass has found, or None if some mean is out of range."""
    deviance, *rest = moments.totals
    if not math.isfinite(deviance):
        return None
    if response.family.link.has_units:
        # A change by 1 means nothing here, and one by the linear predictor's own size stands in.
        squares = rest.pop(0)
        weight = squares + abs(deviance) * (not squares > 1e-6 * deviance)
    else:
        weight = float(moments.gram[0, 0]) if working.columns.intercept else rest.pop(0)
    towards, away, least = (0.0, 0.0, -rest[0]) if point.step is None else (*rest, 0.0)
    return _Trial(working, moments, deviance, towards, away, least, math.sqrt(weight), information)
