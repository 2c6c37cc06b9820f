"""What a fit needs to know of a family. Nothing else asks which family it has.

Methods that take arrays are traced into CUDA kernels, so they are purely elementwise, with no
branch on a value.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.rowwise import Row
from gpureg.backend.place import HOST, Array, namespace, place_of
from gpureg.data.design.design import Design
from gpureg.errors import DataError
from gpureg.likelihood.links import LEAST_SLOPE, Link, Log, Power
from gpureg.likelihood.survey import Survey, refuse_outside

# A row that is misfitted by more than this keeps its variance, or its working residual would drown
# all others.
MISFIT = 37.0
# A row's observed information may be 0 or less. It counts as at least this share of the expected.
LEAST_SHARE = 1e-3


class Evaluation(NamedTuple):
    """Rows at their linear predictors, before any prior weights. `residual` is y less its mean.

    The product of the two working values is the score. The deviance of a row whose mean is outside
    its range is not finite.
    """

    residual: Array
    working_residual: Array
    working_weight: Array
    deviance: Array


class Totals(NamedTuple):
    """Weighted sums over the rows: of 1, of y and of the offset.

    `constant` is the link of the mean response. `loglik` is that of the saturated model, less any
    terms in the dispersion, and `kernel` the part of it that depends on the means.
    """

    weight: float
    y: float
    offset: float
    constant: float
    kernel: float = math.nan
    loglik: float = math.nan
    # The observations, where they are not counted by `weight`.
    n_rows: float | None = None

    @property
    def size(self) -> float:
        return self.weight if self.n_rows is None else self.n_rows


@dataclass(frozen=True)
class Family:
    """A family gives its names, `links`, `variance`, `variance_growth` and `deviance`."""

    link: Link

    name: ClassVar[str]
    label: ClassVar[str]
    # The names of the links that it takes. The first is the default.
    links: ClassVar[tuple[str, ...]]
    # Under this link, the observed information is the expected.
    canonical: ClassVar[str | None] = None
    # If so, it is Pearson's statistic over its degrees of freedom, and tests use t and F. Else 1.
    estimates_dispersion: ClassVar[bool] = False
    # Whether the response may be two labels, or shares of as many trials as the weights say.
    has_trials: ClassVar[bool] = False
    has_counts: ClassVar[bool] = False
    # The open interval of the means.
    means: ClassVar[tuple[float, float]] = (0.0, math.inf)

    @property
    def title(self) -> str:
        return self.label

    @cached_property
    def is_canonical(self) -> bool:
        return self.link.name == self.canonical

    @property
    def is_concave(self) -> bool:
        """Whether each row's log-likelihood is known to be concave in its linear predictor."""
        return self.is_canonical or not (self.link.has_units or self.estimates_dispersion)

    @property
    def allows_zero(self) -> bool:
        """Whether the response may be 0, which no mean is."""
        return True

    @property
    def may_separate(self) -> bool:
        """Whether the fit of some row can improve without end."""
        return self.allows_zero and not self.link.has_units

    @cached_property
    def has_edge(self) -> bool:
        """Whether a response can lie at one of the `bounds`, and so draw the maximum there."""
        is_bounded = self.bounds != (-math.inf, math.inf)
        return is_bounded and self.allows_zero and self.means[0] == 0

    @property
    def tail_rate(self) -> float:
        """How fast the deviance of a separated row falls, for each unit of the linear predictor."""
        return 1.0

    def of_any_value(self) -> Self:
        """Return the family for responses anywhere in the range of the means."""
        return self

    @property
    def n_nuisance(self) -> int:
        """The parameters that the information criteria count beside the coefficients."""
        return int(self.estimates_dispersion)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The open interval of the linear predictors whose means are in range."""
        link, (low, high) = self.link, self.means
        least = max(link.least, low) if link.has_units else -math.inf
        is_capped = high < math.inf and (link.has_units or isinstance(link, Log))
        return least, link.linear(high) if is_capped else math.inf

    def variance(self, mean: Array) -> Array:
        raise NotImplementedError

    def variance_growth(self, mean: Array) -> Array:
        """Return the derivative of the variance's logarithm."""
        raise NotImplementedError

    def deviance(self, y: Array, mean: Array) -> Array:
        raise NotImplementedError

    def evaluate(self, y: Array, linear: Array) -> Evaluation:
        """Give the working values of the expected information, from which errors come."""
        mean, slope = self._mean_and_slope(linear)
        residual, weight = y - mean, slope * slope / self.variance(mean)
        deviance = self.within_bounds(linear, self.deviance(y, mean))
        return Evaluation(residual, residual / slope, weight, deviance)

    def observed(self, y: Array, linear: Array, least: float = LEAST_SHARE) -> Evaluation:
        """Give those of the observed information, with which steps are Newton's.

        Each weight is kept above the share `least` of the expected one.
        """
        found = self.evaluate(y, linear)
        if self.is_canonical:
            return found
        mean, slope = self._mean_and_slope(linear)
        bend = self.link.curvature(linear) - slope * self.variance_growth(mean)
        return with_share(found, 1 - found.working_residual * bend, least)

    def for_step(self, y: Array, linear: Array) -> Evaluation:
        """Do as `observed`, but the deviances may lack terms that are in y alone."""
        return self.observed(y, linear)

    def score(self, y: Array, linear: Array) -> Array:
        """A family may give this with less work than `evaluate` does."""
        found = self.evaluate(y, linear)
        return found.working_weight * found.working_residual

    def relative_move(self, linear: Array, move: Array) -> Array:
        """Return a move of the linear predictor in units in which 1 changes a weight by much."""
        if not self.link.has_units:
            return move
        return move / linear

    def _mean_and_slope(self, linear: Array) -> tuple[Array, Array]:
        if isinstance(self.link, Log):
            # Powers of the mean must not underflow.
            mean = namespace(linear).maximum(self.link.mean(linear), LEAST_SLOPE)
            return mean, mean
        return self.link.mean(linear), self.link.slope(linear)

    def within_bounds(self, linear: Array, deviance: Array) -> Array:
        xp, (least, most) = namespace(linear), self.bounds
        if least > -math.inf:
            deviance = xp.where(linear <= least, math.inf, deviance)
        return xp.where(linear >= most, math.inf, deviance) if most < math.inf else deviance

    def means_within(self, linear: Array, margin: Array) -> tuple[Array, Array]:
        """Return the least and the greatest mean within a margin of the linear predictor."""
        xp, link, least = namespace(linear), self.link, self.bounds[0]
        low, high = linear - margin, linear + margin
        if not isinstance(link, Power) or link.exponent == 1:
            return link.mean(low), link.mean(high)
        # These links turn back or leap at 0.
        is_above = linear > (-math.inf if least == 0 else 0.0)
        low = xp.where(is_above & (low < 0), 0.0, low)
        high = xp.where(~is_above & (high > 0), -0.0, high)
        first, last = link.mean(low), link.mean(high)
        return (first, last) if link.direction > 0 else (last, first)

    def start(self, y: Array, mean: float) -> Array:
        """Return linear predictors in range and near each y, given the mean of all responses."""
        base = self.link.linear(mean)
        place = place_of(y)
        if isinstance(self.link, Log):
            return place.xp.log((place.xp.maximum(y, 0.0) + mean) / 2)
        return place.full(y.shape, base)

    def separation_sign(self, y: Array) -> Array:
        """Return 1 or -1 for a row whose fit improves without end in that direction, else 0."""
        return -place_of(y).float64(y <= 0) if isinstance(self.link, Log) else 0 * y

    def survey_terms(self, y: Array) -> tuple[Array, ...]:
        """Return what else the first pass is to sum. By default, `kernel` and `loglik` or none."""
        return ()

    def check(self, design: Design, survey: Survey) -> None:
        """Raise if the response has values that this family cannot have."""
        if survey.lowest < 0 or not (survey.lowest > 0 or self.allows_zero):
            rule = "0 or more" if self.allows_zero else "above 0"
            refuse_outside(
                design,
                (lambda y: y < 0) if self.allows_zero else (lambda y: y <= 0),
                "holds the negative count" if self.has_counts else "holds",
                f"A response of the {self.name} family is {rule}.",
            )
        if not survey.highest:
            name = design.columns.response
            raise DataError(f"{name} is 0 in every row, so there is no rate to model.")

    def read(self, design: Design, survey: Survey, event: Any) -> tuple["Response", Totals]:
        """Return how to read the response of each row, and its totals."""
        constant = self.link.linear(survey.y / survey.weight)
        totals = Totals(survey.weight, survey.y, survey.offset, constant, *survey.own[:2])
        return Response(self, constant=constant, size=totals.size), totals

    def typical_weight(self, totals: Totals) -> float:
        """Return the working weight at the mean response."""
        linear = HOST.full(1, totals.constant)
        return float((self.link.slope(linear) ** 2 / self.variance(self.link.mean(linear)))[0])

    def cumulant(self, linear: float) -> float:
        """Return b(t) of a canonical link. With `kernel`, it spares the fit of the null model."""
        return math.nan

    def loglik(self, saturated: float, deviance: float, size: float = math.nan) -> float:
        """Return the log-likelihood from the `loglik` and the `size` of the `Totals`.

        A quasi-likelihood has none, and gives NaN.
        """
        return math.nan if self.estimates_dispersion else saturated - deviance / 2


def with_share(expected: Evaluation, share: Array, least: float) -> Evaluation:
    """Return the same scores, with weights that are `share` times the expected ones."""
    share = namespace(share).maximum(share, least)
    residual, working_residual, weight, deviance = expected
    return Evaluation(residual, working_residual / share, weight * share, deviance)


@dataclass(frozen=True)
class Response:
    """For two labels, `event` is the one that is modelled, and `code` how the blocks hold it.

    `constant` and `size` are those of the `Totals`. Values are moved to within any `limits`.
    """

    family: Family
    event: Any = None
    code: float | None = None
    constant: float | None = None
    size: float = math.nan
    limits: tuple[float, float] | None = None

    @property
    def typical_linear(self) -> float:
        return self.family.link.linear(0.5) if self.constant is None else self.constant

    def values(self, rows: Block | Row) -> Array:
        stored = rows.place.float64(rows.response)
        y = stored if self.code is None else rows.place.float64(stored == self.code)
        if self.limits is None:
            return y
        return rows.place.xp.minimum(rows.place.xp.maximum(y, self.limits[0]), self.limits[1])
