"""Step control: which step to take from a stage, and how much of it."""

import math
from dataclasses import dataclass

from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.place import HOST, Array, place_of
from gpureg.inference.prediction import whitening
from gpureg.likelihood.approach import approach, pays
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.stages import Stage
from gpureg.likelihood.steps import reach_of, recentred, step_within, whitened_step
from gpureg.likelihood.working import Point, at_point, reweighted_gram

# The root mean square change of the linear predictor at which the Hessian counts as exact.
TOLERANCE = 2e-10
# After a failed step, the next has at most this root mean square change of the linear predictor.
_LONGEST_MOVE = 10.0
_LEAST_CURVATURE = 1e-3
# A first step is corrected as if the linear predictor had at most this variance.
_MOST_VARIANCE = 1.5


@dataclass
class StepControl:
    """Steps are `length` times Newton's, and within `reach` under the `first` stage's weights."""

    response: Response
    first: Stage
    may_reuse_hessian: bool
    reach: float = math.inf
    length: float = 1.0
    # Whether the floor under the observed weights has been seen to slow the search.
    is_slowed: bool = False

    def propose(self, stage: Stage) -> tuple[Point, bool]:
        """Return the point to try next, and whether the step to it had to be kept within reach."""
        design, point, first = stage.optimum.design, stage.optimum.point, self.first.working
        step, is_limited = stage.step * self.length, self.reach < math.inf
        if self.response.family.has_edge:
            return point.moved(step), self.length < 1
        if self.is_slowed and not stage.is_expected and not stage.one_sided:
            exact = _exact_step(stage, self.response)
            step = exact if reach_of(exact, point.centre, first) <= self.reach else step
        if is_limited and reach_of(step, point.centre, first) > self.reach:
            return point.moved(step_within(self.reach, stage.working, point.centre, first)), True
        if stage is self.first and not is_limited:
            step = _from_constant(stage, self.response)
        point = point.moved(step)
        plain = self.may_reuse_hessian and not is_limited and not stage.one_sided
        if plain and pays(design) and 1e-5 * stage.unit < stage.size < 0.1 * stage.unit:
            basis = recentred(whitening(stage.working), stage.working.factor.centre, point.centre)
            enough = TOLERANCE * stage.unit / 2
            point = approach(design, self.response, point, basis, enough, stage.size)[0]
        return point, False

    def accept(self, stage: Stage, before: Stage) -> None:
        if self.response.family.has_edge:
            self.length = min(4 * self.length, 1.0)
            return
        is_near = not before.is_expected and stage.size < 0.03 * stage.unit
        self.is_slowed |= is_near and stage.size > before.size * max(0.05, 3 * stage.move)
        self.reach *= 3
        # Along a direction that only improves the fit, longer steps are safe.
        self.length = min(2 * self.length, 4.0) if stage.one_sided else 1.0

    def reject(self, point: Point, stage: Stage, *, lost_rank: bool) -> None:
        """Go back to Newton's own step or, if that was what failed, limit the reach.

        Near an edge, only Newton's own direction knows how little room some rows have.
        """
        if self.response.family.has_edge:
            self.length /= 3
            return
        if self.length == 1 or lost_rank:
            step = point.coef - stage.optimum.point.coef
            tried = reach_of(step, point.centre, self.first.working)
            self.reach = min(tried / 4, _LONGEST_MOVE * self.first.unit)
        self.length = 1.0


def _from_constant(stage: Stage, response: Response) -> Array:
    """Return the first step, corrected for the bend of the link if it leaves a constant mean.

    Newton's step takes the mean to be linear. If the step spreads the linear predictor normally
    with the variance v, and c is the link's curvature, then the mean of the means rises as by a
    shift of c v / 2, and their slope changes by the share c' v / 2. Undoing both saves a pass.
    """
    link, step, slopes = response.family.link, stage.step, stage.optimum.point.coef[1:]
    place = place_of(step)
    if link.has_units or not stage.working.factor.intercept or place.xp.count_nonzero(slopes):
        return step
    half = min((stage.size / stage.unit) ** 2, _MOST_VARIANCE) / 2
    at = response.typical_linear
    below, above = link.curvature(HOST.asarray([at - 0.5, at + 0.5])).tolist()
    step = step * min(1 + (below - above) * half, 1.5)
    step[0] -= (below + above) / 2 * half
    return step


def _exact_step(stage: Stage, response: Response) -> Array:
    """Return Newton's own step, without the floor that keeps each row's observed weight positive.

    What the floor has added takes a pass. In a direction where the likelihood is nearly flat or
    not concave, the step stays within reach of the stage's.
    """
    design, point, solution = stage.optimum.design, stage.optimum.point, stage.working
    family = response.family

    def outputs(row: Row, y: Array, linear: Array) -> Outputs:
        floored = family.observed(y, linear).working_weight
        exact = family.observed(y, linear, -1e300).working_weight
        # With fused products, equal weights could leave a rounding error of either sign.
        added = row.place.xp.where(floored > exact, floored - exact, 0.0)
        return Outputs(row.weighted(added), 0 * y)

    gram = reweighted_gram(design, at_point(design, response, point, outputs))[0]
    place = place_of(point.coef)
    basis = recentred(whitening(solution), solution.factor.centre, point.centre)
    added = basis.mT @ gram[:-1, :-1] @ basis
    lost, axes = place.xp.linalg.eigh(added)
    gains = 1 / place.xp.maximum(1 - lost, _LEAST_CURVATURE)
    return basis @ (axes @ (gains * (whitened_step(solution) @ axes)))
