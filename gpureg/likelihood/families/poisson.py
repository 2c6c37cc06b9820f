"""Counts, and the terms of their likelihood that binomial proportions share."""

import math
from dataclasses import dataclass

from gpureg.backend.place import Array, namespace
from gpureg.backend.tails import log_gamma
from gpureg.likelihood.families.base import MISFIT, Evaluation, Family
from gpureg.likelihood.links import FAR, Log

# From this count on, three terms of Stirling's series give every digit.
_STIRLING = 100.0


@dataclass(frozen=True)
class Poisson(Family):
    name, label, links, canonical = "poisson", "Poisson", ("log", "identity", "sqrt"), "log"
    has_counts = True

    def variance(self, mean: Array) -> Array:
        return mean

    def variance_growth(self, mean: Array) -> Array:
        return 1 / mean

    def deviance(self, y: Array, mean: Array) -> Array:
        return count_deviance(y, mean, y - mean, namespace(y).log(mean))

    def evaluate(self, y: Array, linear: Array) -> Evaluation:
        if not isinstance(self.link, Log):
            return super().evaluate(y, linear)
        mean, residual, variance = _under_log_link(y, linear)
        deviance = count_deviance(y, mean, residual, linear)
        return Evaluation(residual, residual / variance, variance, deviance)

    def for_step(self, y: Array, linear: Array) -> Evaluation:
        """Two of a row's three logarithms and exponentials serve only its exact deviance."""
        if not isinstance(self.link, Log):
            return super().for_step(y, linear)
        mean, residual, variance = _under_log_link(y, linear)
        return Evaluation(residual, residual / variance, variance, 2 * (mean - y * linear))

    def score(self, y: Array, linear: Array) -> Array:
        return y - self.link.mean(linear) if self.is_canonical else super().score(y, linear)

    def survey_terms(self, y: Array) -> tuple[Array, ...]:
        """Return y t - b(t) at the best t, and the log-probability of the count there."""
        log = log_or_zero(y)
        return y * log - y, at_own_mean(y, log)

    def cumulant(self, linear: float) -> float:
        return math.exp(linear) if self.is_canonical else math.nan


class QuasiPoisson(Poisson):
    name, label, estimates_dispersion = "quasipoisson", "Quasi-Poisson", True


def _under_log_link(y: Array, linear: Array) -> tuple[Array, Array, Array]:
    """Return the mean, the residual and the variance."""
    xp = namespace(y)
    mean = xp.exp(xp.maximum(linear, -FAR))
    return mean, y - mean, xp.maximum(mean, y * math.exp(-MISFIT))


def log_or_zero(counts: Array) -> Array:
    """Return the logarithms, with 0 for that of 0."""
    xp = namespace(counts)
    return xp.log(xp.where(counts > 0, counts, 1.0))


def count_deviance(count: Array, mean: Array, residual: Array, log_mean: Array) -> Array:
    xp = namespace(count)
    # log1p keeps the digits of large counts that are fitted closely.
    ratio = xp.where(
        xp.abs(residual) < mean / 2, xp.log1p(residual / mean), log_or_zero(count) - log_mean
    )
    return 2 * (count * ratio - residual)


def stirling_rest(value: float) -> float:
    """Return log(value!) less Stirling's approximation to it."""
    if value < _STIRLING:
        approximation = value * (math.log(value) - 1) + math.log(2 * math.pi * value) / 2
        return math.lgamma(value + 1) - approximation
    square = 1 / (value * value)
    return (1 / 12 - square * (1 / 360 - square / 1260)) / value


def at_own_mean(count: Array, log: Array) -> Array:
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
