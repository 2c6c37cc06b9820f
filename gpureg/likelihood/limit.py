"""A separated model in its limit, where some rows are fitted perfectly and the rest as if alone."""

import math
from collections.abc import Callable

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_blocks
from gpureg.inference.prediction import for_rows, linear_predictor, whitening
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.separation import SEPARATED, Separation, null_space, open_part
from gpureg.likelihood.stages import Fallback, Optimum
from gpureg.likelihood.steps import recentred
from gpureg.likelihood.working import Point, deviance_at
from gpureg.linalg.factor import Factor, stacked_qr
from gpureg.linalg.solve import Solution, solve

# A linear predictor this far in a row's own direction leaves a residual below the unit roundoff.
PERFECT = 40.0

# The search for a maximum that is known to exist.
Maximise = Callable[..., Optimum]


def at_limit(
    best: Optimum, response: Response, separation: Separation, start: Point, maximise: Maximise
) -> Optimum:
    """Fit the rows that are not separated, and go on from there until the others are perfect."""
    design, place = best.design, place_of(start.coef)
    if separation.rest is None:
        point = Point(separation.centre, 0 * start.coef)
        solution, unbounded = separation.whole, place.eye(start.coef.shape[0])
    else:
        others = _other_rows(design, response, separation)
        fallback = Fallback(_basic(start, separation), math.inf, separation.rest.rank)
        near = _basic(best.point, separation)
        rest = maximise(others, response, near, fallback=fallback)
        passes = best.passes + rest.passes
        best = best._replace(solver=rest.solver, passes=passes, at_edge=rest.at_edge)
        point, (solution, unbounded) = rest.point, _completed(rest.solution, separation.whole)
    point = _far_enough(design, response, separation, point)
    deviance = deviance_at(design, response, point)
    return best._replace(
        point=point, deviance=deviance, solution=solution, unbounded=unbounded, pearson=math.nan
    )


def _other_rows(design: Design, response: Response, separation: Separation) -> Design:
    """Return the design in which the separated rows have no weight."""
    gains_in, xp = _gains(design, response, separation), design.place.xp

    def change(block: Block) -> Block:
        weights = xp.where(gains_in(block) > SEPARATED, 0.0, block.row_weights())
        return block._replace(weights=weights)

    return with_blocks(design, change)


def _basic(point: Point, separation: Separation) -> Point:
    """Return the point that fits the other rows alike, with 0 for the columns that they alias."""
    centre, _, whole, rest = separation
    assert rest is not None
    coef = recentred(point.coef, point.centre, centre)
    return Point(centre, coef - open_part(coef, rest, whole, centre))


def _far_enough(design: Design, response: Response, separation: Separation, point: Point) -> Point:
    """Move a point along the separating direction, until the separated rows count for nothing."""
    place, xp, family = design.place, design.place.xp, response.family
    gains_in, kernels = _gains(design, response, separation), design.kernels
    centre, matrix = place.put(point.centre), for_rows(point.coef[:, None], place)

    def work(block: Block) -> list[Array]:
        if not block.n_rows:
            return []
        y, weights, gains = response.values(block), block.row_weights(), gains_in(block)
        linear = linear_predictor(block, kernels.times(block, centre, matrix), 0.0)
        separated, used = gains > SEPARATED, weights > 0
        information = weights * family.evaluate(y, linear).working_weight
        found = [
            xp.max(
                xp.where(separated & used, -family.separation_sign(y) * linear / gains, -math.inf)
            ),
            xp.max(xp.where(separated & used, 1 / gains, 0.0)),
            xp.sum(xp.where(separated, weights, 0.0)),
            xp.sum(xp.where(~separated & used, information, 0.0)),
        ]
        return [xp.stack(found)]

    parts = np.array([to_host(part) for part in design.reduce(Pass(work, list.__add__))])
    (to_zero, per_unit), (weight, information) = parts[:, :2].max(0), parts[:, 2:].sum(0)
    # The separated rows must also vanish beside other rows whose counts or weights are tiny.
    margin = PERFECT + (math.log(max(weight / information, 1.0)) if information else 0.0)
    direction = recentred(separation.direction, separation.centre, point.centre)
    length = max(to_zero + margin * per_unit / family.tail_rate, per_unit)
    return Point(point.centre, point.coef + direction * float(length))


def _gains(design: Design, response: Response, separation: Separation) -> Callable[[Block], Array]:
    """Return the function that gives how far the direction moves each row, times its sign."""
    centre, kernels = design.place.put(separation.centre), design.kernels
    matrix = for_rows(separation.direction[:, None], design.place)
    return lambda block: (
        response.family.separation_sign(response.values(block))
        * kernels.times(block, centre, matrix)[:, 0]
    )


def _completed(rest: Solution, whole: Solution) -> tuple[Solution, Array]:
    """Return the other rows' information made regular, and the whitened directions that it lacked.

    In the limit those directions have no information. Adding a matrix of just their rank changes
    no variance that can be estimated, and unlike the separated rows' vanishing weights it leaves
    the factor well conditioned. It is taken from `whole`, so that aliased columns stay aliased.
    """
    old, xp = rest.factor, namespace(rest.coef)
    null = null_space(rest, whole, old.centre)
    all_rows = whole.factor.about(old.centre)[:, :-1]
    basis = xp.linalg.qr(all_rows @ null)[0]
    # It is made as weak as the weakest direction that remains, so that this one cannot hide it.
    kept = all_rows @ whitening(rest)
    weakest = float(xp.linalg.vector_norm(kept - basis @ (basis.mT @ kept))) or 1.0
    added = xp.concat(
        [basis.mT @ all_rows / weakest, place_of(null).zeros((null.shape[1], 1))], axis=1
    )
    factor = Factor.normalised(stacked_qr(old.r * old.scale, added), old.centre, old.intercept)
    solution = solve(factor, rest.roundoff)
    images = factor.r[:, :-1] @ (null * factor.scale[:-1, None])
    return solution, xp.linalg.qr(solution.coordinates(images))[0].mT
