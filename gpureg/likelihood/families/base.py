"""What a fit needs to know of a family. Nothing else asks which family it has.

Methods that take arrays are traced into CUDA kernels, so they are purely elementwise, with no
branch on a value.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.rowwise import Row
from gpureg.backend.place import Array
from gpureg.data.design.design import Design
from gpureg.likelihood.links import Link
from gpureg.likelihood.survey import Survey


class Evaluation(NamedTuple):
    """Rows at their linear predictors, before any prior weights. `residual` is y less its mean."""

    residual: Array
    working_residual: Array
    working_weight: Array
    deviance: Array


class Totals(NamedTuple):
    """Weighted sums over the rows: of 1, of y and of the offset.

    `constant` is the link of the mean response. `loglik` is that of the saturated model, and
    `kernel` the part of it that depends on the means.
    """

    weight: float
    y: float
    offset: float
    constant: float
    kernel: float = math.nan
    loglik: float = math.nan


class Family:
    """A family gives its `name`, `title`, `link`, `variance` and `deviance`. The rest may stay."""

    name: ClassVar[str]
    title: ClassVar[str]
    link: ClassVar[Link]
    # If so, it is Pearson's statistic over its degrees of freedom, and tests use t and F. Else 1.
    estimates_dispersion: ClassVar[bool] = False
    # Whether the response may be two labels, or shares of as many trials as the weights say.
    has_trials: ClassVar[bool] = False

    def variance(self, mean: Array) -> Array:
        raise NotImplementedError

    def deviance(self, y: Array, mean: Array) -> Array:
        raise NotImplementedError

    def evaluate(self, y: Array, linear: Array) -> Evaluation:
        """A family may give this in place of `variance` and `deviance`, to keep more digits."""
        mean, slope = self.link.mean(linear), self.link.slope(linear)
        residual, weight = y - mean, slope * slope / self.variance(mean)
        return Evaluation(residual, residual / slope, weight, self.deviance(y, mean))

    def separation_sign(self, y: Array) -> Array:
        """Return 1 or -1 for a row whose fit improves without end in that direction, else 0."""
        return 0 * y

    def survey_terms(self, y: Array) -> tuple[Array, ...]:
        """Return what else the first pass is to sum. By default, `kernel` and `loglik` or none."""
        return ()

    def check(self, name: str, survey: Survey) -> None:
        """Raise if the response has values that this family cannot have."""

    def read(self, design: Design, survey: Survey, event: Any) -> tuple["Response", Totals]:
        """Return how to read the response of each row, and its totals."""
        constant = self.link.linear(survey.y / survey.weight)
        return Response(self), Totals(survey.weight, survey.y, survey.offset, constant, *survey.own)

    def cumulant(self, linear: float) -> float:
        """Return b(t) of a canonical link. With `kernel`, it spares the fit of the null model."""
        return math.nan

    def loglik(self, saturated: float, deviance: float) -> float:
        return math.nan if self.estimates_dispersion else saturated - deviance / 2


@dataclass(frozen=True)
class Response:
    """For two labels, `event` is the one that is modelled, and `code` how the blocks hold it."""

    family: Family
    event: Any = None
    code: float | None = None

    def values(self, rows: Block | Row) -> Array:
        stored = rows.place.float64(rows.response)
        return stored if self.code is None else rows.place.float64(stored == self.code)
