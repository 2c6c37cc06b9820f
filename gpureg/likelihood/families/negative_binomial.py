"""Counts whose variance is mean + mean^2 / theta (Lawless, 1987)."""

import math
from dataclasses import dataclass

import numpy as np

from gpureg.backend.place import Array, namespace
from gpureg.backend.special import digamma_excess
from gpureg.likelihood.families.base import LEAST_SHARE, Evaluation, Family, with_share
from gpureg.likelihood.families.poisson import at_own_mean, log_or_zero, stirling_rest
from gpureg.likelihood.links import Log

# This stands for the limit of counts that vary no more than Poisson's.
POISSON_THETA = 1e40


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """While `estimates_theta`, `theta` is only the value that a search has reached."""

    theta: float = 1.0
    estimates_theta: bool = True
    theta_se: float = math.nan

    name, label, links = "negative_binomial", "Negative binomial", ("log", "identity", "sqrt")
    has_counts = True

    @property
    def n_nuisance(self) -> int:
        return int(self.estimates_theta)

    def variance(self, mean: Array) -> Array:
        return mean + mean * mean / self.theta

    def variance_growth(self, mean: Array) -> Array:
        return 1 / mean + 1 / (mean + self.theta)

    def deviance(self, y: Array, mean: Array) -> Array:
        """Both logarithms are of ratios that are formed without cancelling."""
        theta = self.theta
        total, residual = y + theta, y - mean
        own = _log_ratio(y * (mean + theta), mean * total, theta * residual)
        return 2 * (y * own - theta * _log_ratio(total, mean + theta, residual))

    def observed(self, y: Array, linear: Array, least: float = LEAST_SHARE) -> Evaluation:
        if not isinstance(self.link, Log):
            return super().observed(y, linear, least)
        share = (y + self.theta) / (self.link.slope(linear) + self.theta)
        return with_share(self.evaluate(y, linear), share, 0.0)

    def saturated(self, y: Array) -> Array:
        """Return the log-probability of each count at its own mean."""
        theta, total = self.theta, y + self.theta
        log_total = namespace(y).log(total)
        # The gamma functions enter as the Poisson terms k log k - k - log k!, which do not cancel.
        at_theta = -stirling_rest(theta) - math.log(2 * math.pi * theta) / 2
        ratio = at_theta - at_own_mean(total, log_total) + math.log(theta) - log_total
        return at_own_mean(y, log_or_zero(y)) + ratio

    def theta_terms(self, y: Array, mean: Array) -> tuple[Array, Array]:
        """Return each row's score for theta, and its observed information."""
        theta = self.theta
        total, residual = y + theta, y - mean
        excess, slope = digamma_excess(total)
        at_zero, slope_at_zero = map(float, digamma_excess(np.float64(theta)))
        share = residual / (mean + theta)
        score = excess - at_zero + _log_ratio(total, mean + theta, residual) - share
        return score, slope_at_zero - slope - share * share / total


def _log_ratio(above: Array, below: Array, difference: Array) -> Array:
    """Return log(above / below), or 0 where `above` is 0."""
    xp, change = namespace(difference), difference / below
    return xp.where(change > -0.5, xp.log1p(change), log_or_zero(above / below))
