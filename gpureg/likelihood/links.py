"""Links between means and linear predictors. Their array methods are elementwise and branchless."""

import math
from typing import Protocol

from gpureg.backend.place import Array, namespace, place_of

# Beyond this the slope is held constant, so that weights and working residuals stay in range.
FAR = 200.0
LEAST_SLOPE = math.exp(-FAR)


class Link(Protocol):
    def linear(self, mean: float) -> float:
        """Return the linear predictor that gives one mean."""

    def mean(self, linear: Array) -> Array: ...

    def slope(self, linear: Array) -> Array:
        """Return the derivative of the mean."""

    def curvature(self, linear: Array) -> Array:
        """Return the second derivative of the mean, divided by the first."""


class Logit:
    def linear(self, mean: float) -> float:
        return math.log(mean) - math.log1p(-mean)

    def mean(self, linear: Array) -> Array:
        xp = namespace(linear)
        odds = xp.exp(-xp.abs(linear))
        return xp.where(linear > 0, 1.0, odds) / (1 + odds)

    def slope(self, linear: Array) -> Array:
        xp = namespace(linear)
        odds = xp.exp(-xp.minimum(xp.abs(linear), FAR))
        return odds / (1 + odds) ** 2

    def curvature(self, linear: Array) -> Array:
        return 1 - 2 * self.mean(linear)


class Log:
    def linear(self, mean: float) -> float:
        return math.log(mean)

    def mean(self, linear: Array) -> Array:
        return namespace(linear).exp(linear)

    def slope(self, linear: Array) -> Array:
        xp = namespace(linear)
        return xp.exp(xp.maximum(linear, -FAR))

    def curvature(self, linear: Array) -> Array:
        return place_of(linear).full(linear.shape, 1.0)
