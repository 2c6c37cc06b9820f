"""The loop of Newton's method, and when it stops."""

from functools import partial
from typing import Literal

from gpureg.backend.place import namespace
from gpureg.data.design.design import Design
from gpureg.likelihood.control import TOLERANCE, StepControl
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.limit import at_limit
from gpureg.likelihood.separation import find_separation
from gpureg.likelihood.stages import Fallback, Optimum, Stage, first_stage, next_stage
from gpureg.likelihood.steps import not_converged
from gpureg.likelihood.working import Point

MOST_PASSES = 300
# Firth's steps converge linearly.
_MOST_FIRTH_PASSES = 1000
_MOST_START_PASSES = 12
# A search that takes more steps than this is tested for separation.
_USUAL_STEPS = 14
_MOST_STALLS = 12
# Under separation, every Newton step moves some row's linear predictor by 1 or more. After a step
# that moves none by this much, even rows of little weight have converged.
_STILL = 1e-3
# On a badly conditioned design, rounding alone may move a row this far.
_NOISE = 0.05

# "estimates" are the maximum or, under separation, the limit. A "maximum" is known to exist. A
# "start" is only near one, and "deviance" asks for no more than the least value.
Goal = Literal["estimates", "maximum", "start", "deviance"]


def maximise(
    design: Design, response: Response, start: Point, *, firth: bool = False,
    fallback: Fallback | None = None, goal: Goal = "estimates",
) -> Optimum:  # fmt: skip
    """Find the maximum likelihood, or raise.

    A full step that leaves every row in place proves that there is a maximum. At the first sign
    that none may come, the rows are tested for separation, once.
    """
    first = stage = first_stage(design, response, start, fallback, firth)
    design, untested = first.optimum.design, goal == "estimates" and not firth
    control, n_steps, n_stalls = StepControl(response, first, may_reuse_hessian=not firth), 0, 0
    most = _MOST_START_PASSES if goal == "start" else _MOST_FIRTH_PASSES if firth else MOST_PASSES
    patience = 0 if goal == "deviance" else _MOST_STALLS
    for passes in range(first.optimum.passes + 1, most + 1):
        point, damped = control.propose(stage)
        found = next_stage(design, response, point, stage, firth, passes)
        lost_rank = found is not None and found.rank < stage.rank
        found = None if lost_rank and goal != "deviance" else found
        n_stalls += stage.is_flat and not (found and _advances(found, stage, goal))
        if stage.is_flat and not untested and n_stalls > patience:
            # Along some direction, float64 cannot tell where the least deviance is.
            return stage.optimum
        if found is None:
            control.reject(point, stage, lost_rank=lost_rank)
            suspect = lost_rank or stage.size < 1e-3 * stage.unit
        else:
            control.accept(found)
            before, stage, n_steps = stage, found, n_steps + 1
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
                best = stage.optimum._replace(passes=passes)
                return at_limit(best, response, separation, null, partial(maximise, goal="maximum"))
    raise not_converged()


def _suffices(goal: Goal, stage: Stage, first: Stage) -> bool:
    """Say whether a goal short of the maximum itself has been reached."""
    if goal == "deviance":
        return stage.size**2 <= stage.rounding / 100 or stage.objective < 1e-13 * min(
            first.objective, 1.0
        )
    return goal == "start" and stage.size < 0.1 * stage.unit and not stage.one_sided


def _advances(stage: Stage, before: Stage, goal: Goal) -> bool:
    """Say whether a step that the objective cannot show was of use all the same."""
    moves_a_row = goal != "deviance" and stage.move > _NOISE
    return stage.one_sided or stage.size < before.size or moves_a_row


def _settled(stage: Stage, before: Stage, *, proved: bool) -> tuple[bool, bool]:
    """Say whether the next step is small, and whether the last one left every row in place.

    On a badly conditioned design, rounding sets a floor to both. Only once the maximum is `proved`
    to exist can moves that have stopped shrinking be put down to that.
    """
    has_stopped = before.size <= stage.size or stage.move < 1e-13
    small = stage.size <= (1e-6 if has_stopped else TOLERANCE) * stage.unit
    return small, stage.move < _STILL or (proved and 0 < before.move <= stage.move < _NOISE)


def _has_idle_column(stage: Stage) -> bool:
    """Say whether some coefficient moves only rows that have lost all weight.

    A pass does not report the moves of such rows, so they could be separated unnoticed.
    """
    factor, xp = stage.working.factor, namespace(stage.step)
    sizes = (xp.abs(stage.optimum.point.coef + stage.step) * factor.scale[:-1])[
        int(factor.intercept) :
    ]
    return bool(xp.any((sizes > 0) & (sizes < 1e-13 * stage.unit)))
