"""Links between means and linear predictors. Their array methods are elementwise and branchless."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gpureg.backend.place import Array, namespace, place_of
from gpureg.backend.special import erfc
from gpureg.backend.tails import normal_quantiles

# Beyond this the slope is held constant, so that weights and working residuals stay in range.
FAR = 200.0
LEAST_SLOPE = math.exp(-FAR)

_ROOT_2_PI = math.sqrt(2 * math.pi)
# From here on the normal tail is given by its series, since erfc soon underflows.
_NORMAL_SERIES = 30.0


class Chances(NamedTuple):
    """The logs of a probability p and of q = 1 - p, and the slope of p divided by each."""

    log_p: Array
    log_q: Array
    up: Array
    down: Array


@dataclass(frozen=True)
class Link:
    name: ClassVar[str]
    # Whether the linear predictor has units, which are then a power of the response's.
    has_units: ClassVar[bool] = False
    # The linear predictor must be above this, whatever the family.
    least: ClassVar[float] = -math.inf
    # The sign of the slope, by which a working residual differs from the response's.
    direction: ClassVar[int] = 1

    def linear(self, mean: float) -> float:
        """Return the linear predictor that gives one mean."""
        raise NotImplementedError

    def mean(self, linear: Array) -> Array:
        raise NotImplementedError

    def slope(self, linear: Array) -> Array:
        """Return the derivative of the mean."""
        raise NotImplementedError

    def curvature(self, linear: Array) -> Array:
        """Return the second derivative of the mean, divided by the first."""
        raise NotImplementedError

    def chances(self, linear: Array) -> Chances:
        """Take the mean for a probability. A link may give this with more digits in the tails."""
        xp, p, slope = namespace(linear), self.mean(linear), self.slope(linear)
        return Chances(xp.log(p), xp.log1p(-p), slope / p, slope / (1 - p))


class Logit(Link):
    name = "logit"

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


class Probit(Link):
    name = "probit"

    def linear(self, mean: float) -> float:
        return float(normal_quantiles(mean))

    def mean(self, linear: Array) -> Array:
        return erfc(linear * -math.sqrt(0.5)) / 2

    def slope(self, linear: Array) -> Array:
        xp = namespace(linear)
        return xp.exp(-xp.minimum(linear * linear / 2, FAR)) / _ROOT_2_PI

    def curvature(self, linear: Array) -> Array:
        return -linear

    def chances(self, linear: Array) -> Chances:
        xp, is_likely = namespace(linear), linear > 0
        size, square = xp.abs(linear), linear * linear
        density, tail = xp.exp(square * -0.5) / _ROOT_2_PI, self.mean(-size)
        s = 1 / square
        # Mills's ratio, inverted (DLMF 7.12.1).
        series = size * (1 + s * (1 - s * (2 - s * (10 - s * 74))))
        steep, gentle = (
            xp.where(size < _NORMAL_SERIES, density / tail, series),
            density / (1 - tail),
        )
        log_rare, log_common = square * -0.5 - xp.log(steep * _ROOT_2_PI), xp.log1p(-tail)
        return Chances(
            xp.where(is_likely, log_common, log_rare),
            xp.where(is_likely, log_rare, log_common),
            xp.where(is_likely, gentle, steep),
            xp.where(is_likely, steep, gentle),
        )


class CLogLog(Link):
    name = "cloglog"

    def linear(self, mean: float) -> float:
        return math.log(-math.log1p(-mean))

    def mean(self, linear: Array) -> Array:
        xp = namespace(linear)
        return -xp.expm1(-xp.exp(linear))

    def slope(self, linear: Array) -> Array:
        xp = namespace(linear)
        return xp.exp(xp.maximum(linear - xp.exp(linear), -FAR))

    def curvature(self, linear: Array) -> Array:
        xp = namespace(linear)
        return -xp.expm1(xp.minimum(linear, FAR))

    def chances(self, linear: Array) -> Chances:
        xp = namespace(linear)
        hazard = xp.exp(xp.minimum(xp.maximum(linear, -FAR), FAR))
        p, q = -xp.expm1(-hazard), xp.exp(-hazard)
        log_p = xp.where(linear < 0, xp.log(p) + xp.minimum(linear + FAR, 0.0), xp.log1p(-q))
        return Chances(log_p, -hazard, hazard * q / p, hazard)


class Log(Link):
    name = "log"

    def linear(self, mean: float) -> float:
        return math.log(mean)

    def mean(self, linear: Array) -> Array:
        return namespace(linear).exp(linear)

    def slope(self, linear: Array) -> Array:
        xp = namespace(linear)
        return xp.exp(xp.maximum(linear, -FAR))

    def curvature(self, linear: Array) -> Array:
        return place_of(linear).full(linear.shape, 1.0)

    def chances(self, linear: Array) -> Chances:
        xp = namespace(linear)
        p, q = xp.exp(linear), -xp.expm1(linear)
        return Chances(linear, xp.where(p < 0.5, xp.log1p(-p), xp.log(q)), 0 * p + 1, p / q)


class Power(Link):
    """The linear predictor is the mean raised to `exponent`."""

    exponent: ClassVar[float]
    has_units = True

    def linear(self, mean: float) -> float:
        return float(mean**self.exponent)

    def curvature(self, linear: Array) -> Array:
        return (1 / self.exponent - 1) / linear


class Identity(Power):
    name, exponent = "identity", 1

    def mean(self, linear: Array) -> Array:
        return linear

    def slope(self, linear: Array) -> Array:
        return place_of(linear).full(linear.shape, 1.0)

    def curvature(self, linear: Array) -> Array:
        return place_of(linear).full(linear.shape, 0.0)


class Inverse(Power):
    name, exponent, direction = "inverse", -1, -1

    def mean(self, linear: Array) -> Array:
        return 1 / linear

    def slope(self, linear: Array) -> Array:
        return -1 / (linear * linear)


class InverseSquared(Power):
    name, exponent, least, direction = "inverse_squared", -2, 0.0, -1

    def mean(self, linear: Array) -> Array:
        return 1 / namespace(linear).sqrt(linear)

    def slope(self, linear: Array) -> Array:
        return self.mean(linear) / (-2 * linear)


class Sqrt(Power):
    name, exponent, least = "sqrt", 0.5, 0.0

    def mean(self, linear: Array) -> Array:
        return linear * linear

    def slope(self, linear: Array) -> Array:
        return 2 * linear


LINKS: dict[str, Link] = {
    kind.name: kind()
    for kind in (Logit, Probit, CLogLog, Log, Identity, Inverse, InverseSquared, Sqrt)
}
