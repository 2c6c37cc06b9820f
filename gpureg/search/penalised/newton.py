"""Proximal Newton's method with a line search, for one penalty.

Lee, Sun and Saunders (2014), Proximal Newton-type methods for minimizing composite functions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.errors import DataError
from gpureg.search.penalised.active_set import newton_step, violation
from gpureg.search.penalised.objective import Penalty

# How closely the optimality conditions hold, as a share of the typical score of a row.
TOLERANCE = 2e-12
# A step leaves about so many times the square of the error, however closely it is solved.
_SLACK = 30.0
_MOST_STEPS = 300
_MOST_HALVINGS = 60


class Expansion(NamedTuple):
    """Half the mean deviance at a point, its gradient, and the mean curvature of the rows.

    `step` takes the penalty, a copy of the point and a tolerance. It moves the copy to the minimum
    of the quadratic model, which has the `hessian` if that was formed.
    """

    value: float
    gradient: Array
    curvature: float
    step: Callable[[Penalty, Array, float], None]
    hessian: Array | None = None

    @classmethod
    def of_hessian(
        cls, value: float, gradient: Array, curvature: float, hessian: Array
    ) -> "Expansion":
        def step(penalty: Penalty, v: Array, tolerance: float) -> None:
            newton_step(hessian, gradient, *penalty, v, tolerance)

        return cls(value, gradient, curvature, step, hessian)

    @property
    def typical_score(self) -> float:
        return math.sqrt(2 * max(self.value, 0.0) * self.curvature)


class Minimum(NamedTuple):
    """If `is_unbounded`, the loss keeps falling along unpenalised columns, ever more slowly."""

    point: Array
    expansion: Expansion
    is_unbounded: bool


def minimise(
    expand: Callable[[Array], Expansion], penalty: Penalty, starts: list[Array], tolerance: float,
    scale: float | None = None,
) -> Minimum:  # fmt: skip
    """Descend from the first of `starts` that has a finite loss.

    `scale` is the size of a row's score, by default that at the point reached.
    """
    v, here = _first_finite(expand, starts)
    value, error = here.value + penalty.of(v), violation(here.gradient, *penalty, v)
    least_scale, n_strides = 1e-3 * here.typical_score, 0
    for _ in range(_MOST_STEPS):
        own_scale = scale or max(here.typical_score, least_scale)
        rounding = 2e-15 * here.curvature * float(np.abs(v).max(initial=0.0))
        enough = tolerance * own_scale + rounding
        if error <= enough:
            break
        target = v.copy()
        # Solving more closely than the square of the error, or than is needed, would be wasted.
        here.step(penalty, target, max(enough / 4, error * min(0.03, _SLACK * error / own_scale)))
        found = _searched(expand, penalty, v, here, target, value, error)
        is_small = error <= max(1e-9 * own_scale, 1e3 * rounding)
        if found is None and not is_small:
            raise DataError(_NO_MINIMUM)
        if found is None or (is_small and found[3] >= error):
            break
        # Near a minimum the steps shrink with the error. Along a direction without one they do not.
        stride = np.abs(found[0] - v)[(penalty.l1 == 0) & (penalty.l2 == 0)].max(initial=0.0)
        is_long = stride * here.curvature > 1e4 * error and stride > 1e-3 * np.abs(v).max()
        n_strides = n_strides + 1 if is_long or (error < 1e-6 * own_scale and stride > 0.1) else 0
        v, here, value, error = found
    else:
        raise DataError(_NO_MINIMUM)
    return Minimum(v, here, n_strides >= 3)


_NO_MINIMUM = (
    "The penalised fit does not converge. Its best model may lie at the edge of the means that the "
    "family allows, or the penalty may be too small for these predictors. Try another link, or a "
    "larger penalty."
)


def _first_finite(
    expand: Callable[[Array], Expansion], starts: list[Array]
) -> tuple[Array, Expansion]:
    for start in starts:
        here = expand(start)
        if math.isfinite(here.value) and np.isfinite(here.gradient).all():
            return start, here
    raise DataError(
        "The model without predictors has means outside the range that the family allows. Give it "
        "an intercept, check the offset, or choose another link."
    )


def _searched(
    expand: Callable[[Array], Expansion], penalty: Penalty, v: Array, here: Expansion,
    target: Array, value: float, error: float,
) -> tuple[Array, Expansion, float, float] | None:  # fmt: skip
    """Return a better point towards `target`, with its expansion, objective and violation."""
    promised = here.gradient @ (target - v) + penalty.of(v) - penalty.of(target)
    for halvings in range(_MOST_HALVINGS):
        length = 0.5**halvings
        point = v + length * (target - v) if halvings else target
        there = expand(point)
        new_value = there.value + penalty.of(point)
        new_error = violation(there.gradient, *penalty, point)
        gain = value - new_value
        # Close to the minimum, the objective's changes are lost in its rounding.
        is_level = gain > -1e-10 * abs(value) and new_error < error
        if new_error < math.inf and (gain > 1e-4 * length * max(promised, 0.0) or is_level):
            return point, there, new_value, new_error
        if abs(promised) * length < 1e-16 * abs(value) and halvings > 2:
            break
    return None
