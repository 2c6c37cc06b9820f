"""Newton's method with step control, and the signs of a likelihood that has no maximum."""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import UNIT_ROUNDOFF, Array, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
from gpureg.inference.prediction import whitening
from gpureg.likelihood import limit
from gpureg.likelihood.response import Response
from gpureg.likelihood.separation import Separation, find_separation
from gpureg.likelihood.steps import (
    next_centre,
    not_converged,
    reach_of,
    recentred,
    solved,
    step_of,
    step_size,
    step_within,
)
from gpureg.likelihood.working import Point, deviance_at, working_design
from gpureg.linalg.moments import Moments, first_pass
from gpureg.linalg.solve import Solution

MOST_PASSES = 300
# Firth's steps converge linearly.
_MOST_FIRTH_PASSES = 1000
_MOST_START_PASSES = 12
# A search that takes more steps than this is tested for separation.
_USUAL_STEPS = 14
_MOST_STALLS = 12
# The root mean square change of the linear predictor at which the Hessian counts as exact.
_TOLERANCE = 2e-10
# Under separation, every Newton step moves some row's linear predictor by 1 or more. After a step
# that moves none by this much, even rows of little weight have converged.
_STILL = 1e-3
# On a badly conditioned design, rounding alone may move a row this far.
_NOISE = 0.05
# After a failed step, the next has at most this root mean square change of the linear predictor.
_LONGEST_MOVE = 10.0
# From this many columns, a pass for the gradient alone is much cheaper than one for the Hessian.
_REUSE_COLUMNS = 200

# "estimates" are the maximum or, under separation, the limit. A "maximum" is known to exist. A
# "start" is only near one, and "deviance" asks for no more than the least value.
Goal = Literal["estimates", "maximum", "start", "deviance"]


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


class _Stage(NamedTuple):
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
        point, deviance = _moved(self.optimum.point, self.step), self.optimum.deviance
        return self.optimum._replace(point=point, deviance=max(deviance - self.size**2, 0.0))


def maximise(
    design: Design, response: Response, start: Point, *, firth: bool = False,
    fallback: Fallback | None = None, goal: Goal = "estimates",
) -> Optimum:  # fmt: skip
    """Find the maximum likelihood, or raise.

    A full step that leaves every row in place proves that there is a maximum. At the first sign
    that none may come, the rows are tested for separation, once.
    """
    first = stage = _first_stage(design, response, start, fallback, firth)
    design, untested = first.optimum.design, goal == "estimates" and not firth
    reach, length, n_steps, n_stalls = math.inf, 1.0, 0, 0
    most = _MOST_START_PASSES if goal == "start" else _MOST_FIRTH_PASSES if firth else MOST_PASSES
    patience = 0 if goal == "deviance" else _MOST_STALLS
    for passes in range(first.optimum.passes + 1, most + 1):
        # Along a direction that only improves the fit, longer steps are safe.
        length = min(2 * length, 4.0) if stage.one_sided else 1.0
        point, damped = _next_point(response, stage, first, length, reach, firth)
        found = _next_stage(design, response, point, stage, firth, passes)
        lost_rank = found is not None and found.rank < stage.rank
        found = None if lost_rank and goal != "deviance" else found
        n_stalls += stage.is_flat and not (found and _advances(found, stage, goal))
        if stage.is_flat and not untested and n_stalls > patience:
            # Along some direction, float64 cannot tell where the least deviance is.
            return stage.optimum
        if found is None and length > 1 and not lost_rank:
            stage, suspect = stage._replace(one_sided=False), True
        elif found is None:
            tried = reach_of(point.coef - stage.optimum.point.coef, point.centre, first.working)
            reach = min(tried / 4, _LONGEST_MOVE * first.unit)
            suspect = lost_rank or stage.size < 1e-3 * stage.unit
        else:
            before, stage, reach, n_steps = stage, found, 3 * reach, n_steps + 1
            if _suffices(goal, stage, first):
                return stage.finished()
            small, still = _settled(stage, before, proved=not untested)
            if small and still and not damped and not (untested and _has_idle_column(stage)):
                return stage.finished()
            suspect = stage.one_sided or small or n_steps >= _USUAL_STEPS
        if suspect and untested:
            untested = False
            if separation := find_separation(design, response, stage.optimum.point.centre):
                null = fallback.point if fallback else start
                return _at_limit(stage.optimum._replace(passes=passes), response, separation, null)
    raise not_converged()


def _first_stage(
    design: Design, response: Response, start: Point, fallback: Fallback | None, firth: bool
) -> _Stage:
    """Make the first pass, which also settles the rank."""
    place = place_of(start.centre)
    # The working residuals have the centre 0.
    point = Point(place.xp.concat([start.centre[:-1], place.zeros(1)]), start.coef)
    trial = _trial(design, response, point)
    usable = trial.deviance <= fallback.deviance if fallback else math.isfinite(trial.deviance)
    stage = _stage(design, response, point, trial, firth, 1) if usable else None
    if fallback and (stage is None or stage.rank < fallback.rank):
        # No column may be aliased for the weights that a start happens to give.
        return _first_stage(design, response, fallback.point, None, firth)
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


def _next_point(
    response: Response, stage: _Stage, first: _Stage, length: float, reach: float, firth: bool
) -> tuple[Point, bool]:
    """Return the point to try next, and whether the step to it had to be kept within `reach`."""
    design, point, step = stage.optimum.design, stage.optimum.point, stage.step * length
    if reach < math.inf and reach_of(step, point.centre, first.working) > reach:
        return _moved(point, step_within(reach, stage.working, point.centre, first.working)), True
    point = _moved(point, step)
    plain = reach == math.inf and not firth and not stage.one_sided
    if plain and design.columns.layout.n_dense >= _REUSE_COLUMNS and stage.size < 0.1 * stage.unit:
        point = _with_old_hessian(design, response, point, stage)
    return point, False


def _next_stage(
    design: Design, response: Response, point: Point, last: _Stage, firth: bool, passes: int
) -> _Stage | None:
    """Return the stage at a point unless it is worse than the last."""
    trial, allowed = _trial(design, response, point), last.objective + last.rounding
    if not (math.isfinite(trial.deviance) if firth else trial.deviance <= allowed):
        return None
    stage = _stage(design, response, point, trial, firth, passes)
    # Firth's penalty has a rounding error of its own.
    return stage if stage.objective <= allowed + 1e-13 else None


def _stage(
    design: Design, response: Response, point: Point, trial: _Trial, firth: bool, passes: int
) -> _Stage:
    moments, objective = trial.moments, trial.deviance
    working = solution = (estimate := solved(trial.working, moments)).solution
    if firth:
        objective -= _log_determinant(solution)
        information = solution.factor.centre, whitening(solution)
        working = solved(*_trial(design, response, point, information)[:2]).solution
    centre = next_centre(design, moments)
    point = Point(centre, recentred(point.coef, point.centre, centre))
    counts = moments.n_kept, moments.nobs, passes
    return _Stage(
        Optimum(design, point, trial.deviance, solution, estimate.solver, *counts),
        objective,
        working,
        step_of(working, centre),
        step_size(working),
        math.sqrt(_total_weight(trial, solution, point)),
        max(trial.towards, trial.away),
        one_sided=not firth and trial.towards > 0.1 and trial.away < 1e-6,
    )


def _suffices(goal: Goal, stage: _Stage, first: _Stage) -> bool:
    """Say whether a goal short of the maximum itself has been reached."""
    if goal == "deviance":
        return stage.size**2 <= stage.rounding / 100 or stage.objective < 1e-13 * min(
            first.objective, 1.0
        )
    return goal == "start" and stage.size < 0.1 * stage.unit and not stage.one_sided


def _advances(stage: _Stage, before: _Stage, goal: Goal) -> bool:
    """Say whether a step that the objective cannot show was of use all the same."""
    moves_a_row = goal != "deviance" and stage.move > _NOISE
    return stage.one_sided or stage.size < before.size or moves_a_row


def _settled(stage: _Stage, before: _Stage, *, proved: bool) -> tuple[bool, bool]:
    """Say whether the next step is small, and whether the last one left every row in place.

    On a badly conditioned design, rounding sets a floor to both. Only once the maximum is `proved`
    to exist can moves that have stopped shrinking be put down to that.
    """
    has_stopped = before.size <= stage.size or stage.move < 1e-13
    small = stage.size <= (1e-6 if has_stopped else _TOLERANCE) * stage.unit
    return small, stage.move < _STILL or (proved and 0 < before.move <= stage.move < _NOISE)


def _at_limit(best: Optimum, response: Response, separation: Separation, start: Point) -> Optimum:
    """Fit the rows that are not separated, and go on from there until the others are perfect."""
    design, place = best.design, place_of(start.coef)
    if separation.rest is None:
        point = Point(separation.centre, 0 * start.coef)
        solution, unbounded = separation.whole, place.eye(start.coef.shape[0])
    else:
        others = limit.other_rows(design, response, separation)
        fallback = Fallback(limit.basic(start, separation), math.inf, separation.rest.rank)
        near = limit.basic(best.point, separation)
        rest = maximise(others, response, near, fallback=fallback, goal="maximum")
        best = best._replace(solver=rest.solver, passes=best.passes + rest.passes)
        point, (solution, unbounded) = rest.point, limit.completed(rest.solution, separation.whole)
    point = limit.far_enough(design, response, separation, point)
    deviance = deviance_at(design, response, point)
    return best._replace(point=point, deviance=deviance, solution=solution, unbounded=unbounded)


def _moved(point: Point, step: Array) -> Point:
    return Point(point.centre, point.coef + step, step)


def _trial(design: Design, response: Response, point: Point, firth: Any = None) -> _Trial:
    working = working_design(design, response, point, firth=firth)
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


def _has_idle_column(stage: _Stage) -> bool:
    """Say whether some coefficient moves only rows that have lost all weight.

    A pass does not report the moves of such rows, so they could be separated unnoticed.
    """
    factor, xp = stage.working.factor, namespace(stage.step)
    sizes = (xp.abs(stage.optimum.point.coef + stage.step) * factor.scale[:-1])[
        int(factor.intercept) :
    ]
    return bool(xp.any((sizes > 0) & (sizes < 1e-13 * stage.unit)))


def _log_determinant(solution: Solution) -> float:
    xp = namespace(solution.inverse)
    pivots = solution.factor.scale[:-1] / xp.abs(xp.linalg.diagonal(solution.inverse))
    return 2 * float(xp.sum(xp.where(solution.aliased, 0.0, xp.log(pivots))))


def _with_old_hessian(design: Design, response: Response, point: Point, stage: _Stage) -> Point:
    """Take steps from the gradient alone, for as long as they shrink quickly."""
    solution, size = stage.working, stage.size
    place, kernels, basis = design.place, design.kernels, whitening(solution)
    centre = place.put(solution.factor.centre)

    def gradient(block: Block) -> Array:
        assert block.weights is not None
        return kernels.column_sums(block, centre, block.weights * block.response)[:-1]

    job = Pass(gradient, streaming=True)
    while size > _TOLERANCE * stage.unit:
        whitened = (
            place_of(basis).put(
                working_design(design, response, point._replace(step=None)).reduce(job)
            )
            @ basis
        )
        size, before = float(namespace(basis).linalg.vector_norm(whitened)), size
        if not size < before / 4:
            break
        point = _moved(point, recentred(basis @ whitened, solution.factor.centre, point.centre))
    return point
