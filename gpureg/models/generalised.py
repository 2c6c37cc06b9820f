"""Logistic and Poisson regression with full inference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpureg.backend import tails
from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import FoldChoice
from gpureg.errors import DataError, check_choice, listed, warn
from gpureg.inference import anova, hypotheses, prediction
from gpureg.inference.coefficients import CLASSICAL, Covariance
from gpureg.inference.goodness import information_criteria
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.inference.sandwich import choose_covariance
from gpureg.likelihood.families import FAMILIES
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.fitting import deviance_within, fit_likelihood, solution_at
from gpureg.likelihood.margins import estimate, margins
from gpureg.likelihood.rows import LikelihoodRows, deviance_residuals
from gpureg.likelihood.working import Point
from gpureg.models import records, validation
from gpureg.models.result import EstimationSample, on_device
from gpureg.models.wald import WaldFit
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import Interval, frame, frame_of_rows
from gpureg.search.crossvalidation import Curve
from gpureg.storage.archive import Record, count, field, optional_array

if TYPE_CHECKING:
    import pandas as pd

_MOST_REFITS = 10_000


def glm(
    X: Any,
    y: Any,
    *,
    family: str = "binomial",
    event: Any = None,
    firth: bool = False,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: str | None = None,
    device: str | None = None,
    progress: bool | None = None,
    cov: str = "classical",
    cluster: Any = None,
    lags: int | None = None,
) -> "GeneralisedFit":
    """Fit a "binomial" (logistic) or "poisson" model by maximum likelihood, with no penalty.

    A binomial response has two labels, or is proportions, with the numbers of trials as `weights`.
    Numbers between 0 and 1 are always proportions. Of two labels, `event` is modelled: by default
    the second in their declared order or, if they have none, in sorted order. `firth` applies
    Firth's correction, which is finite even under separation. The other options are those of `ols`.

        gr.glm("cured ~ dose", trial, event="yes")
        gr.glm("I(deaths / animals) ~ dose", assay, weights="animals")
        gr.glm("claims ~ age", policies, family="poisson", offset="log_years")
    """
    check_choice("family", family, tuple(FAMILIES))
    check_choice("firth", firth, (True, False))
    choice = choose_covariance(cov, cluster, lags)
    options = RowOptions(
        weights,
        offset,
        intercept,
        names,
        missing,
        device,
        progress,
        choice.groups,
        FAMILIES[family].has_trials,
    )
    opened = open_design(X, y, options)
    with opened.active():
        optimum, response, null_deviance, saturated = fit_likelihood(
            opened, FAMILIES[family], event, firth=firth, has_offset=offset is not None
        )
        fit = GeneralisedFit(
            EstimationSample.of(optimum.design, options, optimum.n_kept),
            solution_at(optimum),
            optimum.nobs,
            CLASSICAL,
            response,
            optimum.deviance,
            null_deviance,
            saturated,
            bool(firth),
            optimum.solver,
            optimum.passes,
            optimum.unbounded,
        )
        if response.family.estimates_dispersion:
            fit = fit._with_estimated_dispersion()
        fit = fit._under(choice, reopen=False)
        for message in fit._warnings():
            warn(message)
    return fit


def logit(
    X: Any,
    y: Any,
    *,
    event: Any = None,
    firth: bool = False,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: str | None = None,
    device: str | None = None,
    progress: bool | None = None,
    cov: str = "classical",
    cluster: Any = None,
    lags: int | None = None,
) -> "GeneralisedFit":
    """Do as `glm` with the binomial family."""
    return glm(
        X,
        y,
        event=event,
        firth=firth,
        weights=weights,
        offset=offset,
        intercept=intercept,
        names=names,
        missing=missing,
        device=device,
        progress=progress,
        cov=cov,
        cluster=cluster,
        lags=lags,
    )


@dataclass(frozen=True, eq=False, repr=False)
class GeneralisedFit(WaldFit, kind="glm"):
    """The result of `glm` and `logit`. Tests use z and chi-squared, or t and F if clustered."""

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
        return self._response.family.name

    @property
    def event(self) -> Any:
        """The label whose probability is modelled, or None for counts and proportions."""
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
        return self.nobs - self._sample.columns.intercept

    @property
    def loglik(self) -> float:
        return self._response.family.loglik(self._saturated_loglik, self.deviance)

    @property
    def aic(self) -> float:
        return information_criteria(self.loglik, self.rank, math.log(self.nobs))[0]

    @property
    def bic(self) -> float:
        return information_criteria(self.loglik, self.rank, math.log(self.nobs))[1]

    @on_device
    def _by_row(self, work: Callable[[Rows], Array]) -> Array:
        return self._rows().map_rows(lambda rows: (work(rows),), 1)[0]

    @property
    def fitted(self) -> Array:
        """The fitted probabilities or means. Each access, as of the residuals, rereads the rows."""
        family = self._response.family
        return self._by_row(lambda rows: family.link.mean(rows.linear))

    @property
    def residuals(self) -> Array:
        """The response, with the event as 1, less `fitted`."""
        response = self._response
        return self._by_row(
            lambda rows: response.values(rows.block) - response.family.link.mean(rows.linear)
        )

    @property
    def deviance_residuals(self) -> Array:
        return self._by_row(deviance_residuals)

    @property
    def pearson_residuals(self) -> Array:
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
        return ["mse", "deviance", *["error_rate"] * (self.event is not None)], curve

    def predict(self, new: Any, scale: str = "response", *, offset: Any = None) -> Array:
        """Return probabilities or means or, for `scale="link"`, the linear predictor."""
        check_choice("scale", scale, ("response", "link"))
        mean = self._response.family.link.mean

        def finish(_: Block, linear: Array, se: None) -> tuple[Array]:
            return (mean(linear) if scale == "response" else linear,)

        opened = self._sample.new_design(new, offset)
        return prediction.predict(opened, self._predictor, finish, 1)[0]

    @on_device
    def predict_interval(
        self, new: Any, kind: str = "confidence", level: float = 0.95, *, offset: Any = None
    ) -> Interval:
        """Return confidence intervals for the mean. `se` is on the link scale, and the rest not."""
        check_choice("kind", kind, ("confidence",))
        critical, mean = self._critical(level), self._response.family.link.mean
        opened = self._sample.new_design(new, offset)

        def finish(_: Block, linear: Array, se: Array) -> tuple[Array, ...]:
            return mean(linear), se, mean(linear - critical * se), mean(linear + critical * se)

        return Interval(
            *prediction.predict(opened, self._predictor_with_errors(), finish, 4),
            _index=opened.provisional.index,
        )

    def odds_ratios(self, level: float = 0.95) -> "pd.DataFrame":
        """Return exp(coef) with its interval. For counts these are rate ratios."""
        table = self._table_columns(level)
        with np.errstate(over="ignore"):
            ends = {name: np.exp(table[name]) for name in ("lower", "upper")}
            return frame({"odds_ratio": np.exp(table["coef"]), **ends, "p": table["p"]}, self.names)

    @on_device
    def marginal_effects(self, level: float = 0.95) -> "pd.DataFrame":
        """Return each input's average effect on the probability or the mean, with its error.

        For a number this is the exact slope through all of its terms, and for a factor the change
        from its baseline. `level` is that of the intervals. The change to or from a separated level
        has no error, and any other effect that separation leaves open is NaN.

            gr.logit("sex ~ species + poly(body_mass_g, 2)", penguins).marginal_effects(0.9)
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
    def anova(self, type: int = 2) -> "pd.DataFrame":
        """Return the analysis of deviance, which refits the model without each term.

        Types are as for a linear fit. With a robust covariance or Firth's correction, the
        statistics are Wald's instead, and need no rows.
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

    def summary(self, level: float = 0.95) -> Summary:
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
        notes = self._notes() + ["The estimates have Firth's correction."] * self.firth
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
