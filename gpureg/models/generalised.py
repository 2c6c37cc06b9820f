"""The result of a generalised linear model, with its inference."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from gpureg.backend import tails
from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import FoldChoice
from gpureg.errors import DataError, check_choice, listed, warn
from gpureg.inference import anova, hypotheses, prediction
from gpureg.inference.coefficients import CLASSICAL, CovarianceChoice, checked_level
from gpureg.inference.residuals import FittedRows
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.fitting import Fitted, deviance_within, solution_at
from gpureg.likelihood.profile import Profile
from gpureg.likelihood.working import Point
from gpureg.models import glm_report, records
from gpureg.models.family_records import family_record, read_family
from gpureg.models.likelihood_fit import LikelihoodFit
from gpureg.models.parameters import Unseen, documented
from gpureg.models.result import EstimationSample, on_device
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import Interval, frame, frame_of_rows
from gpureg.storage.archive import Record, count, field, items, optional_array

if TYPE_CHECKING:
    import pandas as pd

    from gpureg.search.crossvalidation import Curve

_MOST_REFITS = 10_000

Method = Literal["wald", "profile"]


@dataclass(frozen=True, eq=False, repr=False)
class GeneralisedFit(LikelihoodFit, kind="glm"):
    """A fit from `glm` or `logit`. Tests use z and chi-squared, or else t and F.

    They use t and F with clusters, and where the dispersion is estimated.

    Attributes
    ----------
    nobs : int
        The number of rows that were fitted: those with no missing value and a positive weight.
    deviance : float
        Twice the log-likelihood by which the fit falls short of one that matches every row, at a
        dispersion of 1.
    null_deviance : float
        The deviance of the model that has only the intercept and the offset, if there are any.
    firth : bool
        Whether the estimates have Firth's correction.
    solver : {"cholesky", "cholesky-qr", "qr"}
        How the information was factored in the last step.
    iterations : int
        The number of points that Newton's method tried.
    """

    _statistics = (
        "family", "link", "power", "event", "firth", "nobs", "n_dropped", "rank", "df_model",
        "df_resid", "cov", "deviance", "null_deviance", "dispersion", "theta", "loglik", "aic",
        "bic", "aliased", "separated",
    )  # fmt: skip

    @classmethod
    def _of(cls, fitted: Fitted, options: RowOptions, *, firth: bool) -> Self:
        optimum, response, null_deviance, saturated = fitted
        return cls(
            EstimationSample.of(optimum.design, options, optimum.n_kept),
            solution_at(optimum),
            optimum.nobs,
            CLASSICAL,
            response,
            optimum.deviance,
            null_deviance,
            saturated,
            firth,
            optimum.solver,
            optimum.passes,
            optimum.unbounded,
            _at_edge=optimum.at_edge,
        )

    def _finished(self, fitted: Fitted, choice: CovarianceChoice) -> Self:
        """Return the fit with its dispersion and its covariance, and give its warnings."""
        fit = self
        if self._response.family.estimates_dispersion:
            fit = fit._with_estimated_dispersion(fitted.optimum.pearson)
        fit = fit._under(choice, reopen=False)
        for message in fit._warnings():
            warn(message)
        return fit

    def _held_out_errors(
        self, rows: FittedRows, folds: FoldChoice | None
    ) -> tuple[list[str], "Curve"]:
        from gpureg.models import validation

        if folds is None and self._sample.n_rows > _MOST_REFITS:
            raise DataError(
                f'cv="loo" refits this model for each row, and the limit is {_MOST_REFITS:,} rows. '
                "Pass a number of folds."
            )
        start = Point(self._predictor.centre, self._predictor.coef * float(self._unbounded is None))
        curve = validation.likelihood_errors(
            rows.design,
            folds or FoldChoice(self._sample.n_rows),
            self._response,
            start,
            firth=self.firth,
            n_copies=self.nobs if folds is None and self._sample.has_frequencies else 0,
        )
        names = ["mse", "deviance"]
        return names if self.event is None else [*names, "error_rate"], curve

    @documented
    def predict(
        self, new: Any, scale: Literal["response", "link"] = "response", *, offset: Any = None,
        unseen: Unseen = "raise",
    ) -> Array:  # fmt: skip
        """Predict the probability or the mean of new rows.

        Parameters
        ----------
        {new}
        scale : {"response", "link"}, default "response"
            "link" gives the linear predictor instead, such as the log odds.
        {new_offset, unseen}

        Returns
        -------
        array, shape (m,)
            NaN for a row that has a missing value, or that the fitted rows do not determine.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.logit([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1])
        >>> fit.predict([0, 1]).round(3)
        array([0.333, 0.667])
        """
        check_choice("scale", scale, ("response", "link"))
        mean = self._response.family.link.mean

        def finish(_: Block, linear: Array, se: None) -> tuple[Array]:
            return (mean(linear) if scale == "response" else linear,)

        opened = self._sample.new_design(new, offset, unseen=unseen)
        return prediction.predict(opened, self._predictor, finish, 1)[0]

    @on_device
    @documented
    def predict_interval(
        self,
        new: Any,
        kind: Literal["confidence"] = "confidence",
        level: float = 0.95,
        *,
        offset: Any = None,
        unseen: Unseen = "raise",
    ) -> Interval:
        """Predict new rows, with confidence intervals that are formed on the link scale.

        Parameters
        ----------
        {new}
        kind : {"confidence"}, default "confidence"
            The intervals are for the probability or the mean, not for a new response.
        {level, new_offset, unseen}

        Returns
        -------
        Interval
            `fit`, `lower` and `upper` on the scale of the response, and `se` on that of the link.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.logit([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1])
        >>> fit.predict_interval([0, 1]).lower.round(3)
        array([0.043, 0.154])
        """
        check_choice("kind", kind, ("confidence",))
        critical, family = self._critical(level), self._response.family
        opened = self._sample.new_design(new, offset, unseen=unseen)

        def finish(_: Block, linear: Array, se: Array) -> tuple[Array, ...]:
            return family.link.mean(linear), se, *family.means_within(linear, critical * se)

        return Interval(
            *prediction.predict(opened, self._predictor_with_errors(), finish, 4),
            _index=opened.provisional.index,
        )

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

    @documented
    def summary(self, level: float = 0.95) -> Summary:
        """Return a report that prints as text and renders in a notebook, as the fit itself does.

        Parameters
        ----------
        {level}

        Returns
        -------
        Summary
            The coefficients, the deviances, the likelihood and any notes on the fit.
        """
        statistic = "z" if math.isinf(self._df_tests) else "t"
        summary = Summary(
            glm_report.title(self._response, self._sample.columns.response, self._sample.offset),
            self._about(),
            self.names,
            self._summary_table(level, statistic),
            self._facts(),
            [*self._remarks, *self._notes(), *self._model_notes()],
        )
        return self._without_controls(summary)

    def _facts(self) -> list[tuple[str, str]]:
        facts = [
            ("Deviance", glm_report.with_df(self.deviance, self.df_resid)),
            ("Null deviance", glm_report.with_df(self.null_deviance, self.df_null)),
        ]
        if self._tests_by_likelihood and self.df_model and math.isfinite(self.null_deviance):
            test = self._deviance_test(max(self.null_deviance - self.deviance, 0.0), self.df_model)
            facts.append(glm_report.against_null(test, self.df_model, self._df_tests))
        if not math.isnan(self.loglik):
            loglik, aic, bic = map(numbers.fixed, (self.loglik, self.aic, self.bic))
            facts.append(("Log-likelihood", f"{loglik}, AIC {aic}, BIC {bic}"))
        return facts + glm_report.spread(self._response.family, self._dispersion)

    def _model_notes(self) -> list[str]:
        notes = ["The estimates have Firth's correction."] if self.firth else []
        if self.event is None and self.cov == "classical":
            notes += glm_report.overdispersion(self._response.family, self.deviance, self.df_resid)
        return notes

    def _collinearity_notes(self) -> list[str]:
        # Under separation, a few rows have all the weight and make any columns look collinear.
        return [] if self.separated else super()._collinearity_notes()

    def _warnings(self) -> list[str]:
        family = self._response.family
        return [
            *self._aliased_notes(),
            *glm_report.limits_reached(family, self.separated, at_edge=self._at_edge),
        ]

    def _record(self) -> Record:
        names = ("event", "deviance", "null_deviance", "firth", "solver", "iterations")
        own = {
            "saturated_loglik": self._saturated_loglik,
            "unbounded": records.host(self._unbounded),
            "size": self._response.size,
            "at_edge": self._at_edge,
            "remarks": list(self._remarks),
        }
        if self._response.family.estimates_dispersion:
            own["dispersion"] = self._dispersion
        own |= family_record(self._response.family)
        return super()._record() | {name: getattr(self, name) for name in names} | own

    @classmethod
    def _read(cls, record: Record) -> Self:
        shared = cls._read_shared(record, least_df=0)
        record = {"size": math.nan, "at_edge": False, "remarks": []} | record
        event = field(record, "event", *records.LEVEL_TYPES, records.NONE)
        response = Response(read_family(record), event, size=field(record, "size", float))
        values = (
            field(record, name, float) for name in ("deviance", "null_deviance", "saturated_loglik")
        )
        deviance, null_deviance, saturated = values
        unbounded = optional_array(record, "unbounded", None, len(shared[0].columns.names))
        return cls(
            *shared,
            response,
            deviance,
            null_deviance,
            saturated,
            field(record, "firth", bool),
            field(record, "solver", str),
            count(record, "iterations"),
            unbounded,
            field(record, "dispersion", float) if response.family.estimates_dispersion else 1.0,
            field(record, "at_edge", bool),
            items(record, "remarks", str),
        )
