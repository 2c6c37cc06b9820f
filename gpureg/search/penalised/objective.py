"""The two parts of a penalised likelihood: the loss of each row, and the penalty.

Solvers work on coefficients times `units`, in which every column has a spread near 1. Their
gradients point downhill, and both those and their losses are means over the weighted rows.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array

# The inverse of a canonical link. A row's score is then its response less that of its predictor.
CanonicalMean = Literal["identity", "exp", "logistic"]


class Expanded(NamedTuple):
    """Each row's deviance, and the first two derivatives of half of it, the first negated."""

    deviance: Array
    score: Array
    curvature: Array


class Loss(NamedTuple):
    """A family as the solvers see it. `expand` and `score` take responses and linear predictors.

    `start` is a guess at the intercept of the model without predictors.
    """

    responses: Callable[[Block], Array]
    expand: Callable[[Array, Array], Expanded]
    score: Callable[[Array, Array], Array]
    start: float
    mean: CanonicalMean | None = None


class Shrinkage(NamedTuple):
    """The options that shape the penalty. `factors` has an entry for each predictor."""

    l1_ratio: float
    standardize: bool
    factors: Array
    positive: bool
    intercept: bool

    def weights(self, spreads: Array, is_present: Array, units: Array) -> "Weights":
        """Return the weights for training rows whose columns have these standard deviations."""
        is_present = is_present & np.isfinite(self.factors)
        factors = np.where(is_present, self.factors, 0.0)
        scales = (spreads if self.standardize else 1.0) / units
        each = (
            factors * scales,
            factors * scales**2,
            ~is_present,
            np.full(len(units), self.positive),
        )
        first = np.zeros(int(self.intercept), bool)
        return Weights(*(np.concatenate([first, own]) for own in each))


class Penalty(NamedTuple):
    """sum(l1 |v|) + sum(l2 v^2) / 2. A coefficient whose l1 is infinite stays at 0."""

    l1: Array
    l2: Array
    positive: Array

    def of(self, v: Array) -> float:
        return float(np.where(v != 0, self.l1, 0.0) @ np.abs(v) + (self.l2 * v) @ v / 2)

    def among(self, chosen: Array) -> "Penalty":
        return Penalty(self.l1[chosen], self.l2[chosen], self.positive[chosen])


class Weights(NamedTuple):
    """What multiplies the strength of the penalty in each coefficient, the intercept included."""

    l1: Array
    l2: Array
    is_absent: Array
    positive: Array

    def at(self, strength: Array, l1_ratio: float) -> Penalty:
        l1 = np.where(self.is_absent, np.inf, strength * l1_ratio * self.l1)
        return Penalty(l1, strength * (1 - l1_ratio) * self.l2, self.positive)

    def infinite(self) -> Penalty:
        """Return the penalty that leaves only the unpenalised coefficients."""
        l1 = np.where(self.is_absent | (self.l1 > 0), np.inf, 0.0)
        return Penalty(l1, np.zeros(len(l1)), self.positive)

    def pulls(self, gradient: Array) -> Array:
        """Return the lasso's penalty below which each coefficient leaves 0, or 0 if it has none."""
        pulls = np.where(self.positive, gradient, np.abs(gradient))
        return np.divide(pulls, self.l1, out=np.zeros(len(pulls)), where=self.l1 > 0)
