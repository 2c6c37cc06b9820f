"""The intervals, ratios and tests of a generalised model, most of which fit smaller models."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Literal

import numpy as np

from gpureg.backend import tails
from gpureg.backend.place import Array, place_of, to_host
from gpureg.errors import DataError, check_choice, listed, warn
from gpureg.inference import anova, hypotheses
from gpureg.inference.coefficients import checked_level
from gpureg.likelihood.fitting import deviance_within
from gpureg.likelihood.profile import Profile
from gpureg.likelihood.working import Point
from gpureg.models.likelihood_fit import LikelihoodFit
from gpureg.models.parameters import documented
from gpureg.models.result import on_device
from gpureg.report.tables import frame, frame_of_rows

if TYPE_CHECKING:
    import pandas as pd

Method = Literal["wald", "profile"]


@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodInference(LikelihoodFit):
    """The part of `GeneralisedFit` that draws conclusions about its coefficients."""

    @on_device
    @documented
    def conf_int(self, level: float = 0.95, method: Method = "wald") -> Array:
        """Return a confidence interval for each coefficient.

        Parameters
        ----------
        {level}
        method : {"wald", "profile"}, default "wald"
            "profile" gives the values that a likelihood-ratio test does not reject, as R's
            `confint` does. These suit small samples, and under separation one end is infinite.
            They take several passes over the rows for each end, and the classical covariance.

        Returns
        -------
        array, shape (k, 2)
            The lower and the upper limits.

        References
        ----------
        Venzon and Moolgavkar (1988). A method for computing profile-likelihood-based confidence
        intervals. Applied Statistics 37.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.logit([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1])
        >>> fit.conf_int(method="profile")[1].round(3)
        array([-1.881,  5.338])
        """
        check_choice("method", method, ("wald", "profile"))
        if method == "wald":
            return super().conf_int(level)
        profile, aliased, separated = self._profile(level), set(self.aliased), set(self.separated)
        limits = np.full((len(self.names), 2), math.nan)
        with profile.design.progress.stage(len(self.names), " coefficients") as stage:
            for j, name in enumerate(self.names):
                if name not in aliased:
                    limits[j] = profile.limits(j, is_separated=name in separated)
                stage.advance(1)
        lost = compress(self.names, np.isnan(limits).any(axis=1))
        if names := [name for name in lost if name not in aliased]:
            warn(f"The profile of {listed(names)} did not converge, so an end is NaN.")
        return self._sample.deliver(place_of(self._solution.coef).put(limits))

    def _profile(self, level: float) -> Profile:
        if not self._can_refit:
            raise DataError("A fit with absorbed effects has no profile intervals. Use Wald's.")
        if self.cov != "classical":
            raise DataError(
                f"Profile intervals take the likelihood at its word, so they cannot follow the "
                f'covariance "{self.cov}". Use the Wald intervals, or with_cov("classical").'
            )
        # As in R, the limit is the normal one even where the dispersion is estimated.
        rise = tails.t_critical(checked_level(level), math.inf) ** 2 * self._dispersion
        if not rise:
            raise DataError("The fit is exact, so its likelihood has no profile.")
        rows, point = self._rows(), Point(self._predictor.centre, self._predictor.coef)
        rows.check()
        return Profile(
            rows.design, self._response, self._solution, point, self.deviance, rise,
            self.firth, self._n_unbounded, self._at_edge,
        )  # fmt: skip

    @documented
    def odds_ratios(self, level: float = 0.95, method: Method = "wald") -> "pd.DataFrame":
        """Return `exp(coef)` with its interval. Under the log link these are `rate_ratios`.

        Parameters
        ----------
        {level}
        method : {"wald", "profile"}, default "wald"
            That of `conf_int`. The p-values are Wald's either way.

        Returns
        -------
        pandas.DataFrame
            The columns odds_ratio, lower, upper and p, with a row for each of `names`.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.logit([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1])
        >>> fit.odds_ratios()["odds_ratio"].round(3).to_dict()
        {'Intercept': 0.5, 'x1': 4.0}
        """
        links = ("logit", "log") if self.family == "poisson" else ("logit",)
        return self._ratios("odds", links, level, method)

    @documented
    def rate_ratios(self, level: float = 0.95, method: Method = "wald") -> "pd.DataFrame":
        """Return `exp(coef)` with its interval: the factor by which a column multiplies the mean.

        The link must be "log", or "cloglog", under which these are ratios of hazards.

        Parameters
        ----------
        {level}
        method : {"wald", "profile"}, default "wald"
            That of `conf_int`. The p-values are Wald's either way.

        Returns
        -------
        pandas.DataFrame
            The columns rate_ratio, lower, upper and p, with a row for each of `names`.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.glm([0, 0, 1, 1], [1, 3, 5, 7], family="poisson")
        >>> fit.rate_ratios()["rate_ratio"].round(3).to_dict()
        {'Intercept': 2.0, 'x1': 3.0}
        """
        return self._ratios("rate", ("log", "cloglog"), level, method)

    def _ratios(
        self, kind: str, links: tuple[str, ...], level: float, method: Method
    ) -> "pd.DataFrame":
        if self.link not in links:
            other = {"logit": "odds_ratios()", "log": "rate_ratios()", "cloglog": "rate_ratios()"}
            raise DataError(
                f"Under the {self.link} link, exp(coef) is not a ratio of {kind.rstrip('s')}s. Use "
                f"{other.get(self.link, 'marginal_effects()')}."
            )
        coef, limits = to_host(self.coef), to_host(self.conf_int(level, method))
        with np.errstate(over="ignore"):
            values = map(np.exp, (coef, *limits.T))
            table = dict(zip((f"{kind}_ratio", "lower", "upper"), values, strict=True))
        return frame(table | {"p": to_host(self.pvalues)}, self.names)

    @on_device
    def anova(self, type: Literal[1, 2, 3] = 2) -> "pd.DataFrame":
        """Return the analysis of deviance, which refits the model without each term.

        With a robust covariance or Firth's correction, the statistics are Wald's instead, which
        need no rows, and the terms' deviances are NaN.

        Parameters
        ----------
        type : {1, 2, 3}, default 2
            Test each term after the earlier ones (1), after those that do not contain it (2), or
            after all others (3). Type 3 is that of sum coding, however the factors are coded.

        Returns
        -------
        pandas.DataFrame
            The columns df, deviance, chi2 (F with clusters or an estimated dispersion) and p, with
            a row for each term and one for the residuals. As in R, `theta` is held fixed.

        References
        ----------
        Fox and Weisberg (2019). An R Companion to Applied Regression, 3rd edition. Sage.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.logit([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1])
        >>> fit.anova().loc["x1", ["df", "chi2"]].round(2).tolist()
        [1.0, 0.68]
        """
        solution, by_likelihood = self._solution, self._tests_by_likelihood
        rows, deviances = [], {tuple(range(len(self.names))): self.deviance}

        def deviance_of(directions: Array) -> float:
            design, n_unbounded = self._sample.rows(), self._n_unbounded
            return deviance_within(design, self._response, solution, directions, n_unbounded)

        if by_likelihood:
            self._rows().check()
        for _, directions, within in self._comparisons(type):
            df, drop = directions.shape[1], math.nan
            if by_likelihood and df:
                larger = anova.spanned(solution, within)
                if tuple(within) not in deviances:
                    deviances[tuple(within)] = deviance_of(larger)
                smaller = deviance_of(anova.without(larger, directions))
                drop = max(smaller - deviances[tuple(within)], 0.0)
            test = (
                self._deviance_test(drop, df)
                if by_likelihood
                else self._wald(hypotheses.along(solution, directions), directions)
            )
            rows.append((df, drop, test.statistic, test.pvalue))
        rows.append((self.df_resid, self.deviance, math.nan, math.nan))
        names = [*(term.name for term in self._sample.columns.terms), "Residuals"]
        statistic = "chi2" if math.isinf(self._df_tests) else "F"
        return frame_of_rows(rows, ("df", "deviance", statistic, "p"), names)
