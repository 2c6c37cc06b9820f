"""The result of a logistic or Poisson regression, with its inference."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from gpureg.backend import tails
from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.splits import FoldChoice
from gpureg.errors import DataError, check_choice, listed
from gpureg.inference import anova, hypotheses, prediction
from gpureg.inference.coefficients import Covariance
from gpureg.inference.goodness import information_criteria
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.likelihood.families import FAMILIES
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.fitting import deviance_within
from gpureg.likelihood.margins import estimate, margins
from gpureg.likelihood.rows import LikelihoodRows, deviance_residuals
from gpureg.likelihood.working import Point
from gpureg.models import records, validation
from gpureg.models.parameters import documented
from gpureg.models.result import on_device
from gpureg.models.wald import WaldFit
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import Interval, frame, frame_of_rows
from gpureg.search.crossvalidation import Curve
from gpureg.storage.archive import Record, count, field, optional_array

if TYPE_CHECKING:
    import pandas as pd

_MOST_REFITS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class GeneralisedFit(WaldFit, kind="glm"):
    """A fit from `glm` or `logit`. Its tests use z and chi-squared, or t and F with clusters.

    Attributes
    ----------
    nobs : int
        The number of rows that were fitted: those with no missing value and a positive weight.
    deviance : float
        Twice the log-likelihood by which the fit falls short of one that matches every row.
    null_deviance : float
        The deviance of the model that has only the intercept and the offset, if there are any.
    firth : bool
        Whether the estimates have Firth's correction.
    solver : {"cholesky", "cholesky-qr", "qr"}
        How the information was factored in the last step.
    iterations : int
        The number of points that Newton's method tried.
    """

    _response: Response
    deviance: float
    null_deviance: float
    _saturated_loglik: float
    firth: bool
    solver: str
    iterations: int
    _unbounded: Array | None
    _dispersion: float = 1.0

    _statistics = (
        "family", "event", "firth", "nobs", "n_dropped", "rank", "df_model", "df_resid", "cov",
        "deviance", "null_deviance", "loglik", "aic", "bic", "aliased", "separated",
    )  # fmt: skip

    @property
    def _sigma(self) -> Array:
        return place_of(self._solution.coef).full((), math.sqrt(self._dispersion))

    @property
    def _df_tests(self) -> float:
        if self._response.family.estimates_dispersion:
            return super()._df_tests
        return self._covariance.df or math.inf

    def _with_estimated_dispersion(self) -> Self:
        if not self.df_resid:
            raise DataError("There are no residual degrees of freedom to estimate the dispersion.")
        return replace(self, _dispersion=self._rows().pearson_statistic() / self.df_resid)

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
        """The name of the family, "binomial" or "poisson"."""
        return self._response.family.name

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
        """The log-likelihood with all of its constants, and without Firth's penalty."""
        return self._response.family.loglik(self._saturated_loglik, self.deviance)

    @property
    def aic(self) -> float:
        """Akaike's criterion, `2 rank - 2 loglik`."""
        return information_criteria(self.loglik, self.rank, math.log(self.nobs))[0]

    @property
    def bic(self) -> float:
        """Schwarz's criterion, `log(nobs) rank - 2 loglik`."""
        return information_criteria(self.loglik, self.rank, math.log(self.nobs))[1]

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
        return self._by_row(deviance_residuals)

    @property
    def pearson_residuals(self) -> Array:
        """`residuals` times `sqrt(weights / variance)`, with shape (n,)."""
        return self._by_row(lambda rows: rows.standardised(rows.residuals))

    def _held_out_errors(
        self, rows: FittedRows, folds: FoldChoice | None
    ) -> tuple[list[str], Curve]:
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
        )
        names = ["mse", "deviance"]
        return names if self.event is None else [*names, "error_rate"], curve

    @documented
    def predict(
        self, new: Any, scale: Literal["response", "link"] = "response", *, offset: Any = None
    ) -> Array:
        """Predict the probability or the mean of new rows.

        Parameters
        ----------
        {new}
        scale : {"response", "link"}, default "response"
            "link" gives the linear predictor instead: the log odds, or the log of the mean.
        {new_offset}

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

        opened = self._sample.new_design(new, offset)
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
    ) -> Interval:
        """Predict new rows, with confidence intervals that are formed on the link scale.

        Parameters
        ----------
        {new}
        kind : {"confidence"}, default "confidence"
            The intervals are for the probability or the mean, not for a new response.
        {level, new_offset}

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
        critical, mean = self._critical(level), self._response.family.link.mean
        opened = self._sample.new_design(new, offset)

        def finish(_: Block, linear: Array, se: Array) -> tuple[Array, ...]:
            return mean(linear), se, mean(linear - critical * se), mean(linear + critical * se)

        return Interval(
            *prediction.predict(opened, self._predictor_with_errors(), finish, 4),
            _index=opened.provisional.index,
        )

    @documented
    def odds_ratios(self, level: float = 0.95) -> "pd.DataFrame":
        """Return `exp(coef)` with its Wald interval. For counts these are rate ratios.

        Parameters
        ----------
        {level}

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
        table = self._table_columns(level)
        with np.errstate(over="ignore"):
            ends = {name: np.exp(table[name]) for name in ("lower", "upper")}
            return frame({"odds_ratio": np.exp(table["coef"]), **ends, "p": table["p"]}, self.names)

    @on_device
    @documented
    def marginal_effects(self, level: float = 0.95) -> "pd.DataFrame":
        """Return each input's average effect on the probability or the mean, with its error.

        For a number this is the exact slope through all of its terms, and for a factor the change
        from its baseline. Errors are by the delta method. The change to or from a separated level
        has no error, and any other effect that separation leaves open is NaN.

        Parameters
        ----------
        {level}

        Returns
        -------
        pandas.DataFrame
            The columns effect, se, z, p, lower and upper, with a row for each numeric input and
            for each level but the baseline.

        References
        ----------
        Wooldridge (2010). Econometric Analysis of Cross Section and Panel Data, 2nd edition,
        chapter 15. MIT Press.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.logit([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1])
        >>> fit.marginal_effects()["effect"].round(3).to_dict()
        {'x1': 0.308}
        """
        critical, rows = self._critical(level), {}
        for margin in margins(self._rows(), self._response.family.link):
            effect, se = estimate(margin, self._solution, self._covariance, self._unbounded)
            z = np.float64(effect) / se
            rows[margin.name] = (
                effect,
                se,
                z,
                float(tails.t_two_sided(z, self._df_tests)),
                effect - critical * se,
                effect + critical * se,
            )
        return frame_of_rows(
            list(rows.values()), ("effect", "se", "z", "p", "lower", "upper"), list(rows)
        )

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
            The columns df, deviance, chi2 (F with clusters) and p, with a row for each term and
            one for the residuals.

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
        solution, by_likelihood = self._solution, self.cov == "classical" and not self.firth
        rows, deviances = [], {tuple(range(len(self.names))): self.deviance}

        def deviance_of(directions: Array) -> float:
            design, free = self._sample.rows(), self._unbounded
            n_unbounded = 0 if free is None else free.shape[0]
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
        name, fixed = self._sample.columns.response, numbers.fixed
        title = f"{self._response.family.title} regression of {name}"
        title += f", modelling the probability of {self.event}" if self.event is not None else ""
        title += ", with an offset" if self._sample.offset else ""
        facts = [
            ("Deviance", f"{fixed(self.deviance)} on {self.df_resid:,} degrees of freedom"),
            (
                "Null deviance",
                f"{fixed(self.null_deviance)} on {self.df_null:,} degrees of freedom",
            ),
            (
                "Log-likelihood",
                f"{fixed(self.loglik)}, AIC {fixed(self.aic)}, BIC {fixed(self.bic)}",
            ),
        ]
        notes = self._notes()
        if self.firth:
            notes.append("The estimates have Firth's correction.")
        if self.cov == "classical" and not self.firth and self.df_model:
            test = self._deviance_test(max(self.null_deviance - self.deviance, 0.0), self.df_model)
            facts.insert(
                2,
                (
                    "Likelihood ratio",
                    f"{fixed(test.statistic)} on {self.df_model:,} degrees of freedom, "
                    f"{numbers.p_equals(test.pvalue)}",
                ),
            )
        if self._response.family.estimates_dispersion:
            facts.append(("Dispersion", numbers.number(self._dispersion)))
        elif (
            self.event is None
            and self.cov == "classical"
            and self.deviance > 1.5 * self.df_resid + 5 * self.df_resid**0.5 + 1
        ):
            notes.append(
                "The deviance is far above its degrees of freedom, so these errors are "
                'probably too small. Use cov="HC3".'
            )
        return Summary(
            title,
            self._about(),
            self.names,
            self._summary_table(level, "z" if math.isinf(self._df_tests) else "t"),
            facts,
            notes,
        )

    def _collinearity_notes(self) -> list[str]:
        # Under separation, a few rows have all the weight and make any columns look collinear.
        return [] if self.separated else super()._collinearity_notes()

    def _warnings(self) -> list[str]:
        if self._unbounded is None:
            return self._aliased_notes()
        return [
            *self._aliased_notes(),
            f"Separation: some rows are predicted perfectly, so there is no finite estimate for "
            f"{listed(self.separated)}. The values shown are only where the search stopped, "
            "and have no standard errors or Wald tests. Pass firth=True for finite estimates.",
        ]

    def _record(self) -> Record:
        names = ("family", "event", "deviance", "null_deviance", "firth", "solver", "iterations")
        own = {
            "saturated_loglik": self._saturated_loglik,
            "unbounded": records.host(self._unbounded),
        }
        if self._response.family.estimates_dispersion:
            own["dispersion"] = self._dispersion
        return super()._record() | {name: getattr(self, name) for name in names} | own

    @classmethod
    def _read(cls, record: Record) -> Self:
        shared = cls._read_shared(record, least_df=0)
        if record["family"] not in FAMILIES:
            raise DataError("its family is not known.")
        response = Response(
            FAMILIES[record["family"]], field(record, "event", *records.LEVEL_TYPES, records.NONE)
        )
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
        )
