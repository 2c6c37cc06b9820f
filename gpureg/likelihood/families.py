"""The response distributions, each with its canonical link."""

import math
from typing import NamedTuple, Protocol

from gpureg.backend.place import Array, namespace, place_of
from gpureg.backend.tails import log_gamma

# Beyond this the variance is held constant, so that weights and working residuals stay in range.
_FAR = 200.0


class Local(NamedTuple):
    """For each row: y less its mean, the variance, and the deviance."""

    gap: Array
    variance: Array
    deviance: Array


class Family(Protocol):
    name: str
    title: str

    def mean(self, linear: Array) -> Array: ...

    def link(self, mean: float) -> float: ...

    def local(self, y: Array, linear: Array) -> Local: ...

    def bend(self, mean: Array) -> Array:
        """Return the derivative of the log variance with respect to the linear predictor."""

    def side(self, y: Array) -> Array:
        """Return 1 or -1 for a row whose fit improves without end in that direction, else 0."""

    def saturated(self, y: Array) -> tuple[Array, Array]:
        """Return y t - b(t) at the best t, and that with the terms that hold only y."""

    def cumulant(self, linear: float) -> float:
        """Return b(t)."""


class Binomial:
    name, title = "binomial", "Logistic"

    def mean(self, linear: Array) -> Array:
        xp = namespace(linear)
        odds = xp.exp(-xp.abs(linear))
        return xp.where(linear > 0, 1.0, odds) / (1 + odds)

    def link(self, mean: float) -> float:
        return math.log(mean / (1 - mean))

    def local(self, y: Array, linear: Array) -> Local:
        xp, side = namespace(y), self.side(y)
        # Everything is written with the odds against the observed value, which cannot cancel.
        wrong = -side * linear
        clipped = xp.minimum(xp.maximum(wrong, -_FAR), _FAR)
        odds = xp.exp(clipped)
        hit = 1 / (1 + odds)
        miss = odds * hit
        return Local(side * miss, miss * hit, 2 * (xp.log1p(odds) + xp.maximum(wrong - _FAR, 0.0)))

    def bend(self, mean: Array) -> Array:
        return 1 - 2 * mean

    def side(self, y: Array) -> Array:
        return 2 * y - 1

    def saturated(self, y: Array) -> tuple[Array, Array]:
        return 0 * y, 0 * y

    def cumulant(self, linear: float) -> float:
        return math.log1p(math.exp(linear))


class Poisson:
    name, title = "poisson", "Poisson"

    def mean(self, linear: Array) -> Array:
        return namespace(linear).exp(linear)

    def link(self, mean: float) -> float:
        return math.log(mean)

    def local(self, y: Array, linear: Array) -> Local:
        xp = namespace(y)
        mean = xp.exp(xp.maximum(linear, -_FAR))
        gap = y - mean
        # log1p keeps the digits of large counts that are fitted closely.
        ratio = xp.where(xp.abs(gap) < mean / 2, xp.log1p(gap / mean), self._log(y) - linear)
        return Local(gap, mean, 2 * (y * ratio - gap))

    def bend(self, mean: Array) -> Array:
        return place_of(mean).full(mean.shape, 1.0)

    def side(self, y: Array) -> Array:
        return -place_of(y).float64(y == 0)

    def saturated(self, y: Array) -> tuple[Array, Array]:
        kernel = y * self._log(y) - y
        return kernel, kernel - log_gamma(y + 1)

    def cumulant(self, linear: float) -> float:
        return math.exp(linear)

    @staticmethod
    def _log(y: Array) -> Array:
        xp = namespace(y)
        return xp.log(xp.where(y > 0, y, 1.0))


FAMILIES: dict[str, Family] = {"binomial": Binomial(), "poisson": Poisson()}
