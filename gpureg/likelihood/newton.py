"""Newton's method with step control, and the detection of a likelihood that has no maximum."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend import products
from gpureg.backend.block import Block
from gpureg.backend.passes import Pass
from gpureg.backend.place import UNIT_ROUNDOFF, Array, namespace, place_of, to_host
from gpureg.data.design import Design
from gpureg.errors import DataError
from gpureg.inference.prediction import whitening
from gpureg.likelihood.response import Response
from gpureg.likelihood.working import Point, working_design
from gpureg.linalg.climb import factorise, is_small
from gpureg.linalg.moments import Moments, first_pass, predictor_means
from gpureg.linalg.solve import Solution

MOST_PASSES = 120
# Firth's steps converge linearly.
_MOST_FIRTH_PASSES = 1000
# The root mean square change of the linear predictor at which the Hessian counts as exact.
_TOLERANCE = 2e-10
# When a step promises less deviance than this, any separated rows are fitted as good as perfectly.
_FLAT = 1e-11
_PERFECT = 1e-8
# From this many columns, a pass for the gradient alone is much cheaper than one for the Hessian.
_REUSE_COLUMNS = 200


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


class _Trial(NamedTuple):
    """One pass at a point. The last step moved rows at most so far `towards` and `away` from y."""

    working: Design
    moments: Moments
    deviance: float
    towards: float
    away: float


def maximise(
    design: Design, response: Response, start: Point, *, firth: bool = False,
    fallback: tuple[Point, float] | None = None, rough: bool = False,
) -> Optimum:  # fmt: skip
    """Find the maximum likelihood, or raise.

    `fallback` is a point and its deviance, to start from if `start` is worse. A `rough` search
    stops as soon as the next step would be small, and gives up soon.
    """
    point, best, previous, length = start, None, math.inf, 1.0
    objective, centre = math.inf, None
    for passes in range(1, (12 if rough else _MOST_FIRTH_PASSES if firth else MOST_PASSES) + 1):
        trial = _trial(design, response, point, centre)
        if trial.working.missing != design.missing:
            design = design.screened()
        if design.relearn and design.n_complete != trial.moments.n_kept:
            raise RelearnError
        if best is None and fallback and not trial.deviance <= fallback[1]:
            point, fallback = fallback[0], None
            continue
        finite = math.isfinite(trial.deviance)
        estimate = (
            _factorised(trial)
            if finite and (firth or _improves(trial.deviance, objective))
            else None
        )
        value = trial.deviance - (_log_determinant(estimate[0]) if estimate and firth else 0.0)
        if (
            estimate is None
            or not _improves(value, objective)
            or (best and estimate[0].rank < best.solution.rank)
        ):
            if best is None:
                break
            shrink = 0.5 if trial.deviance < 10 * best.deviance else 0.1
            point, length = _moved(best.point, point.step * shrink), 1.0
            continue
        solution, solver = estimate
        if best is None and solution.dependence is None:
            # Rank is now settled. Shrinking weights must not reopen the question.
            design = design._replace(
                columns=replace(design.columns, roundoff=(UNIT_ROUNDOFF,) * len(solution.roundoff))
            )
        objective, moments = value, trial.moments
        centre = predictor_means(moments, design.columns.layout)
        best = Optimum(
            design, point, trial.deviance, solution, solver, moments.n_kept, moments.nobs, passes
        )
        if firth:
            information = solution.factor.centre, whitening(solution)
            solution = _factorised(_trial(design, response, point, centre, information))[0]
        step, size = _step(solution, point), _step_size(solution)
        weight = (
            float(moments.gram[0, 0])
            if design.columns.intercept
            else min(moments.nobs, trial.deviance + 1)
        )
        still = point.step is None or max(trial.towards, trial.away) < 0.05
        # On a badly conditioned design, rounding in the linear predictor sets a floor.
        if still and (
            size <= _TOLERANCE * math.sqrt(weight) or previous < size < 1e-6 * math.sqrt(weight)
        ):
            return best._replace(point=_moved(point, step))
        if (
            rough
            and size < 0.1 * math.sqrt(weight)
            and point.step is not None
            and not _one_sided(trial)
        ):
            return best._replace(point=_moved(point, step))
        one_sided = not firth and _one_sided(trial)
        if not still and not firth and size**2 < _FLAT * _smallest_weight(design):
            unbounded = _unbounded(design, response, best, certain=one_sided)
            if unbounded is not None:
                return best._replace(unbounded=unbounded)
        # Along a direction that only improves the fit, longer steps are safe.
        length = min(2 * length, 4.0) if one_sided else 1.0
        previous, point = size, _moved(point, step * length)
        if (
            not firth
            and not one_sided
            and design.columns.layout.n_dense >= _REUSE_COLUMNS
            and size < 0.1 * math.sqrt(weight)
        ):
            point = _with_old_hessian(
                design, response, point, solution, size, _TOLERANCE * math.sqrt(weight)
            )
    raise DataError(
        "The fit did not converge. Look for extreme values in the predictors, the offset or the "
        "weights, or pass firth=True."
    )


class RelearnError(Exception):
    """The design's encoding was learned from rows that turn out to have missing values."""


def _one_sided(trial: _Trial) -> bool:
    """Say whether the last step improved the fit of some rows, and harmed that of none."""
    return trial.towards > 0.1 and trial.away < 1e-6


def _improves(value: float, objective: float) -> bool:
    return value <= objective + 1e-10 * (abs(objective) + 1e-3)


def _moved(point: Point, step: Array) -> Point:
    return Point(point.centre, point.coef + step, step)


def _trial(
    design: Design, response: Response, point: Point, centre: Array, firth: Any = None
) -> _Trial:
    working = working_design(design._replace(relearn=None), response, point, firth=firth)
    working, moments = first_pass(working, centre=centre)
    deviance, moves = moments.totals
    towards, away = (
        np.max([to_host(each) for each in moves], axis=0).tolist() if moves else (0.0, 0.0)
    )
    return _Trial(working, moments, float(deviance), towards, away)


def _factorised(trial: _Trial) -> tuple[Solution, str]:
    small = is_small(trial.working, trial.moments)
    return factorise(trial.working, trial.moments, "auto", small=small)[:2]


def _smallest_weight(design: Design) -> float:
    """Return the least prior weight in a sample of rows, or 1. A row's deviance scales with it."""

    def smallest(block: Block) -> float:
        weights = np.ones(1) if block.weights is None else to_host(block.weights)
        return float(weights[weights > 0].min(initial=1.0))

    return design.on_sample(smallest, 512)


def _log_determinant(solution: Solution) -> float:
    xp = namespace(solution.inverse)
    pivots = solution.factor.scale[:-1] / xp.abs(xp.linalg.diagonal(solution.inverse))
    return 2 * float(xp.sum(xp.where(solution.aliased, 0.0, xp.log(pivots))))


def _step(solution: Solution, point: Point) -> Array:
    """Return the working fit's coefficients, for the point's centre."""
    return recentred(solution.centred_coef, solution, point.centre, solution.factor.centre[-1])


def recentred(coef: Array, solution: Solution, centre: Array, constant: Array = 0.0) -> Array:
    """Turn coefficients about the centre of a solution's factor into those about `centre`."""
    if not solution.factor.intercept:
        return coef
    shift = constant + (centre - solution.factor.centre)[:-1] @ coef
    return namespace(coef).concat([coef[:1] + shift, coef[1:]])


def _step_size(solution: Solution) -> float:
    """Return the step's length in standard errors. Its square is the deviance that it promises."""
    factor, xp = solution.factor, namespace(solution.effects)
    effects = solution.effects * factor.scale[-1]
    if not factor.intercept:
        return float(xp.linalg.vector_norm(effects))
    mean = effects[0] + factor.centre[-1] * factor.scale[0] / solution.inverse[0, 0]
    return math.hypot(float(mean), float(xp.linalg.vector_norm(effects[1:])))


def _with_old_hessian(
    design: Design, response: Response, point: Point, solution: Solution, size: float, enough: float
) -> Point:
    """Take steps from the gradient alone, for as long as they shrink quickly."""
    place, basis = design.place, whitening(solution)
    centre = place.put(solution.factor.centre)

    def gradient(block: Block) -> Array:
        assert block.weights is not None
        return products.column_sums(block, centre, block.weights * block.response)[:-1]

    while size > enough:
        whitened = (
            place_of(basis).put(
                working_design(design, response, point._replace(step=None)).reduce(Pass(gradient))
            )
            @ basis
        )
        size, before = float(namespace(basis).linalg.vector_norm(whitened)), size
        if not size < before / 4:
            break
        point = _moved(point, recentred(basis @ whitened, solution, point.centre))
    return point


def _unbounded(design: Design, response: Response, best: Optimum, *, certain: bool) -> Array | None:
    """Return the directions that only perfectly fitted rows determine, if the fit runs along them.

    `certain` says that the last step improved some rows and harmed none. Without that, or without
    such directions, the effects are merely strong.
    """
    solution, place = best.solution, place_of(best.solution.coef)
    xp = place.xp
    working = working_design(
        design._replace(relearn=None), response, best.point, drop_below=_PERFECT
    )
    if not int(working.reduce(Pass(lambda block: products.weight_totals(block)[0]))):
        return place.eye(solution.factor.n_columns)
    rest = factorise(*first_pass(working), "qr").solution
    lost = rest.aliased & ~solution.aliased
    if not certain or not bool(xp.any(lost)):
        return None
    null = xp.take(rest.dependence, xp.nonzero(lost)[0], axis=1) / rest.factor.scale[:-1, None]
    null = xp.stack(
        [recentred(null[:, j], rest, solution.factor.centre) for j in range(null.shape[1])], axis=1
    )
    images = solution.factor.r[:, :-1] @ (null * solution.factor.scale[:-1, None])
    return xp.linalg.qr(solution.coordinates(images))[0].mT
