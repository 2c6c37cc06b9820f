"""What a generalised linear model has estimated: its family, its likelihood and its residuals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from gpureg.backend.place import Array, place_of, to_host
from gpureg.errors import DataError
from gpureg.inference import hypotheses
from gpureg.inference.coefficients import Covariance
from gpureg.inference.goodness import information_criteria
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.families.negative_binomial import POISSON_THETA, NegativeBinomial
from gpureg.likelihood.families.power import Tweedie
from gpureg.likelihood.rows import LikelihoodRows, deviance_residuals, pearson_residuals
from gpureg.models.asking import MeanModel
from gpureg.models.result import on_device
from gpureg.models.wald import WaldFit


@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodFit(WaldFit):
    """The part of `GeneralisedFit` that describes the optimum."""

    _response: Response
    deviance: float
    null_deviance: float
    _saturated_loglik: float
    firth: bool
    solver: str
    iterations: int
    _unbounded: Array | None
    _dispersion: float = 1.0
    _at_edge: bool = False
    _remarks: tuple[str, ...] = ()

    @property
    def _can_refit(self) -> bool:
        """Whether smaller models can be fitted on the design, and compared by their deviances."""
        return True

    @property
    def _tests_by_likelihood(self) -> bool:
        return self._can_refit and self.cov == "classical" and not self.firth

    @property
    def _sigma(self) -> Array:
        return place_of(self._solution.coef).full((), math.sqrt(self._dispersion))

    @property
    def _df_tests(self) -> float:
        if self._response.family.estimates_dispersion:
            return super()._df_tests
        return self._covariance.least_df or math.inf

    @property
    def _mean_model(self) -> MeanModel:
        return MeanModel(self._response.family.link, self._unbounded, False, self.event)

    @property
    def _n_unbounded(self) -> int:
        return 0 if self._unbounded is None else self._unbounded.shape[0]

    def _with_estimated_dispersion(self, pearson: float = math.nan) -> Self:
        """Pearson's statistic takes a pass, unless it is given."""
        if not self.df_resid:
            raise DataError("There are no residual degrees of freedom to estimate the dispersion.")
        pearson = self._rows().pearson_statistic() if math.isnan(pearson) else pearson
        return replace(self, _dispersion=pearson / self.df_resid)

    def _deviance_test(self, drop: float, df: int) -> hypotheses.Test:
        """Return the likelihood-ratio test, which with an estimated dispersion is an F test."""
        scaled = drop / self._dispersion if self._dispersion else math.nan
        return hypotheses.Test.of(scaled, df, self._df_tests)

    def _with(self, covariance: Covariance) -> Self:
        if self._unbounded is not None:
            place = place_of(self._unbounded)
            known = [] if covariance.unknown is None else [covariance.unknown]
            middle = place.eye(len(self.names)) if covariance.middle is None else covariance.middle
            covariance = covariance._replace(
                middle=middle, unknown=place.xp.concat([self._unbounded, *known])
            )
        return replace(self, _covariance=covariance)

    def _bootstrap_rows(self) -> FittedRows:
        if self.firth:
            raise DataError(
                "bootstrap does not refit with Firth's penalty. Use the fit's own intervals."
            )
        return super()._bootstrap_rows()

    def _rows(self) -> LikelihoodRows:
        sample = self._sample
        return LikelihoodRows(
            sample.rows(),
            self._solution,
            self._predictor,
            math.sqrt(self._dispersion),
            self.nobs,
            self.df_resid,
            sample.n_kept,
            self._response,
            self.deviance,
        )

    @property
    def family(self) -> str:
        """The name of the family."""
        return self._response.family.name

    @property
    def link(self) -> str:
        """The name of the link."""
        return self._response.family.link.name

    @property
    def power(self) -> float | None:
        """The power of the mean in the Tweedie family's variance, or None for other families."""
        family = self._response.family
        return family.power if isinstance(family, Tweedie) else None

    @property
    def dispersion(self) -> float:
        """Pearson's statistic over `df_resid`, or 1 for binomial, poisson and negative_binomial."""
        return self._dispersion

    @property
    def theta(self) -> float | None:
        """The negative binomial's shape, or None. The variance is `mean + mean^2 / theta`.

        It is infinite if the counts vary no more than Poisson counts do.
        """
        family = self._response.family
        if not isinstance(family, NegativeBinomial):
            return None
        return math.inf if family.theta == POISSON_THETA else family.theta

    @property
    def theta_se(self) -> float | None:
        """The standard error of `theta` from its observed information, or NaN if it was given."""
        family = self._response.family
        return family.theta_se if isinstance(family, NegativeBinomial) else None

    @property
    def event(self) -> Any:
        """The label whose probability is modelled, or None for counts and proportions.

        Unless `event=` was given, it is the second in the declared order of the levels or, if they
        have none, in sorted order.
        """
        return self._response.event

    @property
    @on_device
    def separated(self) -> list[str]:
        """The columns that predict rows perfectly, so that their coefficients are unbounded."""
        if self._unbounded is None:
            return []
        flags = to_host(Covariance(unknown=self._unbounded).touches(self._solution.root))
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]

    @property
    def df_null(self) -> int:
        """The degrees of freedom of `null_deviance`: `nobs`, less 1 if there is an intercept."""
        return self.nobs - self._sample.columns.intercept

    @property
    def loglik(self) -> float:
        """The log-likelihood with all of its constants, and without Firth's penalty.

        As in R, it is NaN for the quasi and Tweedie families, and takes any other dispersion to be
        the mean deviance.
        """
        response = self._response
        return response.family.loglik(self._saturated_loglik, self.deviance, response.size)

    @property
    def _criteria(self) -> tuple[float, ...]:
        n_parameters = self.nobs - self.df_resid + self._response.family.n_nuisance
        return information_criteria(self.loglik, n_parameters, math.log(self.nobs))

    @property
    def aic(self) -> float:
        """Akaike's criterion, `2 k - 2 loglik`: k is `rank`, plus 1 for a dispersion or theta."""
        return self._criteria[0]

    @property
    def bic(self) -> float:
        """Schwarz's criterion, `log(nobs) k - 2 loglik`, with the k of `aic`."""
        return self._criteria[1]

    @on_device
    def _by_row(self, work: Callable[[Rows], Array]) -> Array:
        return self._rows().map_rows(lambda rows: (work(rows),), 1)[0]

    @property
    def fitted(self) -> Array:
        """The fitted probabilities or means, with shape (n,). Each access rereads the rows."""
        family = self._response.family
        return self._by_row(lambda rows: family.link.mean(rows.linear))

    @property
    def residuals(self) -> Array:
        """The response, with the event as 1, less `fitted`, with shape (n,)."""
        response = self._response
        return self._by_row(
            lambda rows: response.values(rows.block) - response.family.link.mean(rows.linear)
        )

    @property
    def deviance_residuals(self) -> Array:
        """The signed root of each row's part of `deviance`, with shape (n,)."""
        return self._by_row(partial(deviance_residuals, self._response.family.link.direction))

    @property
    def pearson_residuals(self) -> Array:
        """`residuals` times `sqrt(weights / variance)`, with shape (n,)."""
        return self._by_row(partial(pearson_residuals, self._response.family.link.direction))
