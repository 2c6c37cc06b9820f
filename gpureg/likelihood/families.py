"""The response distributions, each with its canonical link.

Whatever is computed for each row is purely elementwise, with no branch on a value.
"""

import math
from typing import NamedTuple, Protocol

from gpureg.backend.place import Array, namespace, place_of
from gpureg.backend.tails import log_gamma

# Beyond this the variance is held constant, so that weights and working residuals stay in range.
_FAR = 200.0
# And so it is beyond this on the wrong side, where one working residual would drown all others.
_WRONG = 37.0
LEAST_VARIANCE = math.exp(-_FAR)
# From this count on, three terms of Stirling's series give every digit.
_STIRLING = 100.0


class Local(NamedTuple):
    """For each row: y less its mean, the variance, and the deviance."""

    gap: Array
    variance: Array
    deviance: Array


class Family(Protocol):
    name: str
    title: str

    def mean(self, linear: Array) -> Array: ...

    def slope(self, linear: Array) -> Array:
        """Return the derivative of the mean."""

    def local(self, y: Array, linear: Array) -> Local: ...

    def bend(self, mean: Array) -> Array:
        """Return the derivative of the log variance with respect to the linear predictor."""

    def side(self, y: Array) -> Array:
        """Return 1 or -1 for a row whose fit improves without end in that direction, else 0."""

    def cumulant(self, linear: float) -> float:
        """Return b(t)."""


class Binomial:
    name, title = "binomial", "Logistic"

    def mean(self, linear: Array) -> Array:
        xp = namespace(linear)
        odds = xp.exp(-xp.abs(linear))
        return xp.where(linear > 0, 1.0, odds) / (1 + odds)

    def slope(self, linear: Array) -> Array:
        xp = namespace(linear)
        odds = xp.exp(-xp.minimum(xp.abs(linear), _FAR))
        return odds / (1 + odds) ** 2

    def local(self, y: Array, linear: Array) -> Local:
        xp, side = namespace(y), self.side(y)
        # Everything is written with the odds against the observed value, which cannot cancel.
        wrong = -side * linear
        clipped = xp.minimum(xp.maximum(wrong, -_FAR), _WRONG)
        odds = xp.exp(clipped)
        hit = 1 / (1 + odds)
        miss = odds * hit
        deviance = 2 * (xp.log1p(odds) + xp.maximum(wrong - _WRONG, 0.0))
        return Local(side * miss, miss * hit, deviance)

    def bend(self, mean: Array) -> Array:
        return 1 - 2 * mean

    def side(self, y: Array) -> Array:
        return 2 * y - 1

    def cumulant(self, linear: float) -> float:
        return max(linear, 0.0) + math.log1p(math.exp(-abs(linear)))


class Proportions(Binomial):
    """Shares of events among as many trials as the weights say. Labels skip this extra work."""

    def local(self, y: Array, linear: Array) -> Local:
        xp = namespace(y)
        odds = xp.exp(-xp.minimum(xp.abs(linear), _FAR))
        likely, surprise = 1 / (1 + odds), xp.log1p(odds)
        unlikely = odds * likely
        # Counting the less likely outcome keeps the digits of a probability near 1.
        rare, common = xp.where(linear > 0, 1 - y, y), xp.where(linear > 0, y, 1 - y)
        gap = rare - unlikely
        deviance = _count_deviance(rare, unlikely, gap, -xp.abs(linear) - surprise)
        deviance = deviance + _count_deviance(common, likely, -gap, -surprise)
        variance = xp.maximum(likely * unlikely, rare * math.exp(-_WRONG))
        return Local(xp.where(linear > 0, -gap, gap), variance, deviance)

    def side(self, y: Array) -> Array:
        return place_of(y).float64(y == 1) - place_of(y).float64(y == 0)

    def saturated(self, y: Array, trials: Array) -> tuple[Array, Array]:
        """Return y t - b(t) at the best t, and the log-probability of the events there."""
        events, others = trials * y, trials * (1 - y)
        # A binomial probability is that of two Poisson counts, given their sum.
        first, second, both = (_at_own_mean(k, _log(k)) for k in (events, others, trials))
        return events * _log(y) + others * _log(1 - y), first + second - both


class Poisson:
    name, title = "poisson", "Poisson"

    def mean(self, linear: Array) -> Array:
        return namespace(linear).exp(linear)

    def slope(self, linear: Array) -> Array:
        xp = namespace(linear)
        return xp.exp(xp.maximum(linear, -_FAR))

    def local(self, y: Array, linear: Array) -> Local:
        xp = namespace(y)
        mean = xp.exp(xp.maximum(linear, -_FAR))
        gap = y - mean
        variance = xp.maximum(mean, y * math.exp(-_WRONG))
        return Local(gap, variance, _count_deviance(y, mean, gap, linear))

    def bend(self, mean: Array) -> Array:
        return place_of(mean).full(mean.shape, 1.0)

    def side(self, y: Array) -> Array:
        return -place_of(y).float64(y == 0)

    def saturated(self, y: Array) -> tuple[Array, Array]:
        """Return y t - b(t) at the best t, and the log-probability of the count there."""
        log = _log(y)
        return y * log - y, _at_own_mean(y, log)

    def cumulant(self, linear: float) -> float:
        return math.exp(linear)


def _log(counts: Array) -> Array:
    """Return the logarithms, with 0 for that of 0."""
    xp = namespace(counts)
    return xp.log(xp.where(counts > 0, counts, 1.0))


def _count_deviance(count: Array, mean: Array, gap: Array, log_mean: Array) -> Array:
    xp = namespace(count)
    # log1p keeps the digits of large counts that are fitted closely.
    ratio = xp.where(xp.abs(gap) < mean / 2, xp.log1p(gap / mean), _log(count) - log_mean)
    return 2 * (count * ratio - gap)


def _at_own_mean(count: Array, log: Array) -> Array:
    """Return k log k - k - log k!. For a large k its terms cancel, so Stirling's series is used."""
    xp = namespace(count)
    inverse = 1 / xp.maximum(count, _STIRLING)
    square = inverse * inverse
    series = inverse * (square * (1 / 360 - square / 1260) - 1 / 12)
    return xp.where(
        count < _STIRLING,
        count * log - count - log_gamma(count + 1),
        series - (log + math.log(2 * math.pi)) / 2,
    )


FAMILIES: dict[str, Family] = {"binomial": Binomial(), "poisson": Poisson()}
