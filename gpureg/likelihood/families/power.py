"""The families whose variance is a power of the mean, times a dispersion (Jorgensen, 1987)."""

import math
from dataclasses import dataclass, replace
from typing import Any

from gpureg.backend.place import Array, namespace
from gpureg.data.design.design import Design
from gpureg.errors import DataError
from gpureg.likelihood.families.base import (
    LEAST_SHARE,
    Evaluation,
    Family,
    Response,
    Totals,
    with_share,
)
from gpureg.likelihood.families.poisson import log_or_zero, stirling_rest
from gpureg.likelihood.links import FAR, Log
from gpureg.likelihood.survey import Survey, Terms, Vectors, reduce_terms, refuse_outside

_UNDERFLOW = -700.0


@dataclass(frozen=True)
class PowerFamily(Family):
    power: float = math.nan

    estimates_dispersion = True

    @property
    def allows_zero(self) -> bool:
        return self.power < 2

    @property
    def tail_rate(self) -> float:
        return 2 - self.power

    @property
    def is_concave(self) -> bool:
        return self.is_canonical or (isinstance(self.link, Log) and 1 <= self.power <= 2)

    def variance(self, mean: Array) -> Array:
        return mean**self.power

    def variance_growth(self, mean: Array) -> Array:
        return self.power / mean

    def deviance(self, y: Array, mean: Array) -> Array:
        return mean ** (2 - self.power) * self._relative_deviance(y / mean)

    def _relative_deviance(self, ratio: Array) -> Array:
        """Return the deviance at a mean of 1. Its error shrinks as the ratio nears 1."""
        xp, power = namespace(ratio), self.power
        if power == 1:
            return 2 * (ratio * log_or_zero(ratio) - (ratio - 1))
        if power == 2:
            return 2 * (ratio - 1 - xp.log(ratio))
        if power == 3:
            return (ratio - 1) ** 2 / ratio
        grown = xp.where(ratio == 0, -1.0, xp.expm1((2 - power) * log_or_zero(ratio)))
        return (ratio - 1 - grown / (2 - power)) * (2 / (power - 1))

    def evaluate(self, y: Array, linear: Array) -> Evaluation:
        if not isinstance(self.link, Log):
            return super().evaluate(y, linear)
        xp, power = namespace(y), self.power
        mean = xp.exp(xp.maximum(linear, _UNDERFLOW))
        ratio = y / mean
        # The weight of a separated row has a floor, like that of a count.
        weight = 0 * mean + 1 if power == 2 else xp.exp(xp.maximum((2 - power) * linear, -FAR))
        return Evaluation(y - mean, ratio - 1, weight, weight * self._relative_deviance(ratio))

    def observed(self, y: Array, linear: Array, least: float = LEAST_SHARE) -> Evaluation:
        if not isinstance(self.link, Log):
            return super().observed(y, linear, least)
        found = self.evaluate(y, linear)
        return with_share(found, 1 + (self.power - 1) * found.working_residual, least)


@dataclass(frozen=True)
class Tweedie(PowerFamily):
    name, label, links = "tweedie", "Tweedie", ("log", "identity", "inverse", "sqrt")

    @property
    def has_edge(self) -> bool:
        return False

    def check(self, design: Design, survey: Survey) -> None:
        super().check(design, survey)
        if self.link.has_units and not survey.lowest:
            # The likelihood would have a peak wherever the mean of such a row reaches 0.
            rule = "With zeros, the tweedie family needs the log link."
            refuse_outside(design, lambda y: y == 0, "holds", rule)


@dataclass(frozen=True)
class Gamma(PowerFamily):
    power: float = 2.0

    name, label, links = "gamma", "Gamma", ("inverse", "log", "identity", "sqrt")
    canonical = "inverse"

    def survey_terms(self, y: Array) -> tuple[Array, ...]:
        return 0 * y, -log_or_zero(y)

    def loglik(self, saturated: float, deviance: float, size: float = math.nan) -> float:
        """As in R, this is at the dispersion `deviance / size`."""
        if not deviance:
            return math.inf
        shape = size / deviance
        each = math.log(shape / (2 * math.pi)) / 2 - stirling_rest(shape) - 0.5
        return saturated + size * each


@dataclass(frozen=True)
class InverseGaussian(PowerFamily):
    power: float = 3.0

    name, label = "inverse_gaussian", "Inverse Gaussian"
    links = ("inverse_squared", "inverse", "log", "identity", "sqrt")
    canonical = "inverse_squared"

    def survey_terms(self, y: Array) -> tuple[Array, ...]:
        return 0 * y, -1.5 * log_or_zero(y)

    def loglik(self, saturated: float, deviance: float, size: float = math.nan) -> float:
        return saturated + _normal_loglik(deviance, size)


@dataclass(frozen=True)
class Gaussian(Family):
    name, label, links = "gaussian", "Gaussian", ("identity", "log", "inverse", "sqrt")
    canonical, estimates_dispersion, means = "identity", True, (-math.inf, math.inf)

    def variance(self, mean: Array) -> Array:
        return 0 * mean + 1

    def variance_growth(self, mean: Array) -> Array:
        return 0 * mean

    def deviance(self, y: Array, mean: Array) -> Array:
        return (y - mean) ** 2

    def relative_move(self, linear: Array, move: Array) -> Array:
        return 0 * move if self.is_canonical else super().relative_move(linear, move)

    def check(self, design: Design, survey: Survey) -> None:
        name = self.link.name
        if name != "identity" and (not survey.y or (survey.y < 0 and name != "inverse")):
            raise DataError(
                f"{design.columns.response} has the mean {survey.y / survey.weight:g}, which the "
                f"{name} link cannot reach."
            )

    def read(self, design: Design, survey: Survey, event: Any) -> tuple[Response, Totals]:
        """Here weights are precisions, so the likelihood counts rows and adds their logs."""
        response, totals = super().read(design, survey, event)
        count, logs = reduce_terms(design, _tallies).sums
        return replace(response, size=count), totals._replace(loglik=logs / 2, n_rows=count)

    def loglik(self, saturated: float, deviance: float, size: float = math.nan) -> float:
        return saturated + _normal_loglik(deviance, size)


def _tallies(rows: Vectors) -> Terms:
    copies = rows.used(rows.copies, 0.0)
    own = 0 * rows.y + 1 if rows.weights is None else rows.used(rows.weights / copies, 1.0)
    return Terms((copies, copies * namespace(own).log(own)))


def _normal_loglik(deviance: float, count: float) -> float:
    return -count / 2 * (1 + math.log(2 * math.pi * deviance / count)) if deviance else math.inf
