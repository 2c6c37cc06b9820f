"""Counts, and the terms of their likelihood that binomial proportions share."""

import math

from gpureg.backend.place import Array, namespace, place_of
from gpureg.backend.tails import log_gamma
from gpureg.errors import DataError
from gpureg.likelihood.families.base import Evaluation, Family
from gpureg.likelihood.links import FAR, Log
from gpureg.likelihood.survey import Survey

# A row that is misfitted by more than this keeps its variance, or its working residual would drown
# all others.
MISFIT = 37.0
# From this count on, three terms of Stirling's series give every digit.
_STIRLING = 100.0


class Poisson(Family):
    name, title, link = "poisson", "Poisson", Log()

    def evaluate(self, y: Array, linear: Array) -> Evaluation:
        xp = namespace(y)
        mean = xp.exp(xp.maximum(linear, -FAR))
        residual = y - mean
        variance = xp.maximum(mean, y * math.exp(-MISFIT))
        deviance = count_deviance(y, mean, residual, linear)
        return Evaluation(residual, residual / variance, variance, deviance)

    def separation_sign(self, y: Array) -> Array:
        return -place_of(y).float64(y == 0)

    def survey_terms(self, y: Array) -> tuple[Array, ...]:
        """Return y t - b(t) at the best t, and the log-probability of the count there."""
        log = log_or_zero(y)
        return y * log - y, at_own_mean(y, log)

    def check(self, name: str, survey: Survey) -> None:
        if survey.lowest < 0:
            raise DataError(
                f"{name} holds the negative count {survey.lowest:g}. A Poisson response is 0 or "
                "more."
            )
        if not survey.highest:
            raise DataError(f"{name} is 0 in every row, so there is no rate to model.")

    def cumulant(self, linear: float) -> float:
        return math.exp(linear)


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
