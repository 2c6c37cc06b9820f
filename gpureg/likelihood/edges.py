"""Links under which a mean can leave its range: a start inside it, and a maximum at its edge.

A response at the edge, such as a count of 0 under the identity link, does nothing to keep its mean
inside. Moving such responses inwards by a small amount adds a logarithmic barrier to the
likelihood, and the maximum is followed as that amount falls (Lange, 1994, Methods and Applications
of Analysis 1).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.place import HOST, Array, namespace, place_of
from gpureg.data.design.design import Design
from gpureg.errors import DataError
from gpureg.likelihood.families.base import Evaluation, Family, Response
from gpureg.likelihood.families.power import Gaussian
from gpureg.likelihood.links import Identity
from gpureg.likelihood.stages import Optimum
from gpureg.likelihood.steps import recentred
from gpureg.likelihood.working import Point, deviance_at, totals_at

Search = Callable[..., Optimum]

_STIFFNESSES = (0.0, 1e2, 1e4, 1e6, 1e8, 1e10, 1e12)
_BARRIERS = tuple(10.0**-power for power in range(1, 10))
# Nearer to the edge than this share of the typical distance, a search may have been held back.
_CLEAR = 1e-6


class OutOfRangeError(DataError):
    """No coefficients keep every mean in its range."""


@dataclass(frozen=True)
class _Springs(Gaussian):
    """Least squares towards `target`, with stiff springs on rows outside `low` to `high`."""

    target: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    stiffness: float = 0.0

    def evaluate(self, y: Array, linear: Array) -> Evaluation:
        xp, stiffness = namespace(linear), self.stiffness
        pull = self.target - linear
        push = xp.minimum(xp.maximum(linear, self.low), self.high) - linear
        weight = 1 + stiffness * place_of(linear).float64(push != 0)
        deviance = pull * pull + stiffness * push * push
        return Evaluation(pull, (pull + stiffness * push) / weight, weight, deviance)


def start_in_range(design: Design, response: Response, point: Point, search: Search) -> Point:
    """Return a point whose linear predictors are near the constant one, and all in range."""
    target, (least, most) = response.typical_linear, response.family.bounds
    point = Point(point.centre, place_of(point.coef).zeros(point.coef.shape[0]))
    for stiffness in _STIFFNESSES:
        inset = _room(response.family, target) / (1 + stiffness) ** 0.25
        low, high = (end + side * inset if math.isfinite(end) else end
                     for end, side in ((least, 1), (most, -1)))  # fmt: skip
        springs = Response(_Springs(Identity(), target, low, high, stiffness))
        point = search(design, springs, point, goal="deviance").point._replace(step=None)
        if math.isfinite(deviance_at(design, response, point)):
            return point
        if not math.isfinite(inset):
            break
    family = response.family
    raise OutOfRangeError(
        f"No coefficients keep the mean of every row within the range of the {family.name} family "
        f"under the {family.link.name} link. Add an intercept, check the offset, or use another "
        "link."
    )


def _room(family: Family, linear: float) -> float:
    least, most = family.bounds
    return min(linear - least, most - linear)


def clearance(design: Design, response: Response, point: Point) -> float:
    """Return the least distance of a row from the edge, as a share of the typical one."""
    least, most = response.family.bounds

    def outputs(row: Row, y: Array, linear: Array) -> Outputs:
        xp = row.place.xp
        beyond = xp.maximum(least - linear, linear - most)
        used = beyond if row.weights is None else xp.where(row.weights > 0, beyond, -math.inf)
        return Outputs(maxima=(used,))

    (beyond,) = totals_at(design, response, point, outputs)
    return -beyond / _room(response.family, response.typical_linear)


def is_clear(optimum: Optimum, response: Response) -> bool:
    return clearance(optimum.design, response, optimum.point) > _CLEAR


def along_barrier(design: Design, response: Response, point: Point, search: Search) -> Optimum:
    """Return the maximum, which may be at the edge. `point` is in range."""
    rooms: list[float] = []
    path, passes = [point], 0
    for barrier in _BARRIERS:
        inset = _inset(response, barrier)
        optimum = search(design, inset, _predicted(design, inset, path), goal="maximum")
        # Near the edge, rounding sways the weights, so the first search's fingerprint is kept.
        design, passes = design if rooms else optimum.design, passes + optimum.passes
        path.append(optimum.point._replace(step=None))
        rooms.append(clearance(design, response, optimum.point))
        if len(rooms) > 3 and rooms[-1] > 0.99 * rooms[-2] and rooms[-1] > _CLEAR:
            optimum = search(design, response, path[-1], goal="maximum")
            return optimum._replace(design=design, passes=passes + optimum.passes)
    deviance = deviance_at(design, response, optimum.point)
    at_edge = rooms[-1] < 0.9 * rooms[-2]
    return optimum._replace(
        design=design, deviance=deviance, passes=passes, pearson=math.nan, at_edge=at_edge
    )


def _inset(response: Response, barrier: float) -> Response:
    """Return the response whose values at an edge are a share of the way to their mean."""
    family, (least, most) = response.family, response.family.bounds
    mean = float(family.link.mean(HOST.full(1, response.typical_linear))[0])
    low = barrier * mean if least > -math.inf else -math.inf
    high = 1 - barrier * (1 - mean) if most < math.inf else math.inf
    return replace(response, family=family.of_any_value(), limits=(low, high))


def _predicted(design: Design, response: Response, path: list[Point]) -> Point:
    """Extend the path of the maxima, which is nearly straight in the barrier's height."""
    last = path[-1]
    if len(path) > 2:
        before = recentred(path[-2].coef, path[-2].centre, last.centre)
        ahead = Point(last.centre, last.coef + (last.coef - before) / 10)
        if math.isfinite(deviance_at(design, response, ahead)):
            return ahead
    return last
