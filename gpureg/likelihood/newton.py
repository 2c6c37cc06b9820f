"""The loop of Newton's method, and when it stops."""

import math
from contextlib import suppress
from functools import partial
from typing import Literal

from gpureg.backend.place import namespace
from gpureg.data.design.design import Design
from gpureg.errors import DataError
from gpureg.likelihood import edges
from gpureg.likelihood.control import TOLERANCE, StepControl
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.limit import at_limit
from gpureg.likelihood.separation import find_separation
from gpureg.likelihood.stages import (
    BadStartError,
    Fallback,
    Optimum,
    Stage,
    first_stage,
    next_stage,
    stage_at,
)
from gpureg.likelihood.steps import not_converged
from gpureg.likelihood.working import Information, Point, longest_move

MOST_PASSES = 300
# Firth's steps converge linearly.
_MOST_FIRTH_PASSES = 1000
_MOST_START_PASSES = 12
# A search that takes more is probably held back by the edge of the range.
_MOST_CLEAR_PASSES = 25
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
    fallback: Fallback | None = None, goal: Goal = "estimates", tolerance: float = TOLERANCE,
) -> Optimum:  # fmt: skip
    """Find the maximum likelihood, or raise. `start` need not keep the means in their range.

    A start within `tolerance` of the maximum takes only the one pass that shows this.
    """
    family = response.family
    search = partial(_search, firth=firth, goal=goal, tolerance=tolerance)
    if family.has_edge and goal != "start":
        return _within_edges(design, response, start, fallback, goal)
    try:
        return search(design, response, start, fallback=fallback)
    except BadStartError:
        if not family.link.has_units and family.is_canonical:
            raise
    return search(design, response, edges.start_in_range(design, response, start, _search))


def _within_edges(
    design: Design, response: Response, start: Point, fallback: Fallback | None, goal: Goal
) -> Optimum:
    """Try a plain search first, which finds most maxima that are clear of the edge."""
    with suppress(DataError):
        optimum = _search(
            design, response, start, fallback=fallback, goal=goal, most=_MOST_CLEAR_PASSES
        )
        if optimum.unbounded is not None or edges.is_clear(optimum, response):
            return optimum
    start = edges.start_in_range(design, response, start, _search)
    if goal != "maximum" and response.family.may_separate:
        best = first_stage(design, response, start, None, firth=False).optimum
        if separation := find_separation(best.design, response, best.point.centre):
            return at_limit(best, response, separation, start, partial(maximise, goal="maximum"))
    return edges.along_barrier(design, response, start, _search)


def _search(
    design: Design, response: Response, start: Point, *, firth: bool = False,
    fallback: Fallback | None = None, goal: Goal = "estimates", tolerance: float = TOLERANCE,
    most: int | None = None,
) -> Optimum:  # fmt: skip
    """Step with the observed information, and end with the expected.

    A full step that leaves every row in place proves that there is a maximum. At the first sign
    that none may come, the rows are tested for separation, once.
    """
    family = response.family
    # No errors are taken from a start, and under a link without units any step is in range.
    is_rough = goal == "start" and not (family.link.has_units or family.has_edge)
    information: Information = "observed" if is_rough else "expected"
    first = stage = first_stage(design, response, start, fallback, firth, information)
    design = first.optimum.design
    if is_rough and _suffices(goal, first, first):
        return first.finished()
    if not firth and not (family.link.has_units or family.has_edge) and _is_there(first, tolerance):
        return first.finished()
    untested = goal == "estimates" and not firth and family.may_separate
    finish = Stage.finished if goal in ("start", "deviance") else partial(_informed, response)
    control, n_steps, n_stalls = StepControl(response, first, may_reuse_hessian=not firth), 0, 0
    most = _MOST_START_PASSES if goal == "start" else _MOST_FIRTH_PASSES if firth else most
    most = most or MOST_PASSES
    before = first
    patience = 0 if goal == "deviance" else _MOST_STALLS
    for passes in range(first.optimum.passes + 1, most + 1):
        point, damped = control.propose(stage)
        information = "observed" if family.has_edge else _information(stage, before)
        found = next_stage(design, response, point, stage, firth, passes, information)
        lost_rank = found is not None and found.rank < stage.rank
        found = None if lost_rank and goal != "deviance" else found
        n_stalls += stage.is_flat and not (found and _advances(found, stage, goal))
        if stage.is_flat and not untested and n_stalls > patience:
            # Along some direction, float64 cannot tell where the least deviance is.
            return stage.optimum if stage.is_expected or goal == "deviance" else finish(stage)
        if found is None:
            control.reject(point, stage, lost_rank=lost_rank)
            suspect = lost_rank or stage.size < 1e-3 * stage.unit
        else:
            control.accept(found, stage)
            before, stage, n_steps = stage, found, n_steps + 1
            if _suffices(goal, stage, first):
                return stage.finished()
            small, still = _settled(stage, before, proved=not untested)
            if small and still and not damped and not (untested and _has_idle_column(stage)):
                return finish(stage)
            suspect = stage.one_sided or small or n_steps >= _USUAL_STEPS
        if suspect and untested:
            untested = False
            if separation := find_separation(design, response, stage.optimum.point.centre):
                null = fallback.point if fallback else start
                best = stage.optimum._replace(passes=passes)
                return at_limit(best, response, separation, null, partial(maximise, goal="maximum"))
    if family.bounds != (-math.inf, math.inf):
        raise _no_maximum(response)
    raise not_converged()


def _no_maximum(response: Response) -> DataError:
    return DataError(
        f"The fit found no maximum under the {response.family.link.name} link: the mean of some "
        "rows runs off to the end of its range. Use another link or family."
    )


def _is_there(first: Stage, tolerance: float) -> bool:
    """Say whether the first step is small, and leaves every row in place.

    No leverage is above 1, so no row moves by more than the step's size over its root weight.
    Where that bound is too weak, a cheap pass measures the moves.
    """
    root_weight, (design, point) = first.least_weight**0.5, first.optimum[:2]
    if not first.size <= tolerance * first.unit or root_weight < 1e-13 * first.unit:
        return False
    if first.size <= _NOISE / 2 * root_weight:
        return True
    return longest_move(design, Point(point.centre, first.step)) < _STILL


def _information(stage: Stage, before: Stage) -> Information:
    """Choose the expected information for a pass that will probably be the last."""
    if stage.is_expected or before.is_expected or not stage.size < before.size:
        return "observed"
    # Each step squares the factor by which the steps shrink.
    next_size = stage.size * (stage.size / before.size) ** 2
    return "expected" if next_size < TOLERANCE * stage.unit / 10 else "observed"


def _informed(response: Response, stage: Stage) -> Optimum:
    """Return the optimum with the expected information, from which its errors come."""
    has_edge = response.family.has_edge
    if stage.is_expected and not has_edge:
        return stage.finished()
    # Even the last small step could leave the range near an edge, or run off where all is flat.
    for optimum in [stage.optimum] if has_edge else [stage.finished(), stage.optimum]:
        last = stage_at(optimum, response, optimum.point._replace(step=None), False, "expected")
        # Where a mean has run off to the end of its range, only the observed step has vanished.
        if last and last.rank >= stage.rank and last.size <= 1e-4 * last.unit:
            return last.optimum
    raise _no_maximum(response)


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
