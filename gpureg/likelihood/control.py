"""Step control: how much of a Newton step to take, and cheap further steps on a wide design."""

import math
from dataclasses import dataclass

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, namespace, place_of
from gpureg.data.design.design import Design
from gpureg.inference.prediction import whitening
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.stages import Stage
from gpureg.likelihood.steps import reach_of, recentred, step_within
from gpureg.likelihood.working import Point, working_design

# The root mean square change of the linear predictor at which the Hessian counts as exact.
TOLERANCE = 2e-10
# After a failed step, the next has at most this root mean square change of the linear predictor.
_LONGEST_MOVE = 10.0
# From this many columns, a pass for the gradient alone is much cheaper than one for the Hessian.
_REUSE_COLUMNS = 200


@dataclass
class StepControl:
    """Steps are `length` times Newton's, and within `reach` under the `first` stage's weights."""

    response: Response
    first: Stage
    may_reuse_hessian: bool
    reach: float = math.inf
    length: float = 1.0

    def propose(self, stage: Stage) -> tuple[Point, bool]:
        """Return the point to try next, and whether the step to it had to be kept within reach."""
        design, point, first = stage.optimum.design, stage.optimum.point, self.first.working
        step, is_limited = stage.step * self.length, self.reach < math.inf
        if is_limited and reach_of(step, point.centre, first) > self.reach:
            return point.moved(step_within(self.reach, stage.working, point.centre, first)), True
        point = point.moved(step)
        plain = self.may_reuse_hessian and not is_limited and not stage.one_sided
        is_wide = design.columns.layout.n_dense >= _REUSE_COLUMNS
        if plain and is_wide and stage.size < 0.1 * stage.unit:
            point = _with_old_hessian(design, self.response, point, stage)
        return point, False

    def accept(self, stage: Stage) -> None:
        self.reach *= 3
        # Along a direction that only improves the fit, longer steps are safe.
        self.length = min(2 * self.length, 4.0) if stage.one_sided else 1.0

    def reject(self, point: Point, stage: Stage, *, lost_rank: bool) -> None:
        """Go back to Newton's own step or, if that was what failed, limit the reach."""
        if self.length == 1 or lost_rank:
            step = point.coef - stage.optimum.point.coef
            tried = reach_of(step, point.centre, self.first.working)
            self.reach = min(tried / 4, _LONGEST_MOVE * self.first.unit)
        self.length = 1.0


def _with_old_hessian(design: Design, response: Response, point: Point, stage: Stage) -> Point:
    """Take steps from the gradient alone, for as long as they shrink quickly."""
    solution, size = stage.working, stage.size
    place, kernels, basis = design.place, design.kernels, whitening(solution)
    centre = place.put(solution.factor.centre)

    def gradient(block: Block) -> Array:
        assert block.weights is not None
        return kernels.column_sums(block, centre, block.weights * block.response)[:-1]

    job = Pass(gradient, streaming=True)
    while size > TOLERANCE * stage.unit:
        whitened = (
            place_of(basis).put(
                working_design(design, response, point._replace(step=None)).reduce(job)
            )
            @ basis
        )
        size, before = float(namespace(basis).linalg.vector_norm(whitened)), size
        if not size < before / 4:
            break
        point = point.moved(recentred(basis @ whitened, solution.factor.centre, point.centre))
    return point
