"""The result of a generalised linear model: its predictions, its summary and its record."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import FoldChoice
from gpureg.errors import DataError, check_choice, warn
from gpureg.inference import prediction
from gpureg.inference.coefficients import CLASSICAL, CovarianceChoice
from gpureg.inference.residuals import FittedRows
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.fitting import Fitted, solution_at
from gpureg.likelihood.working import Point
from gpureg.models import glm_report, records
from gpureg.models.family_records import family_record, read_family
from gpureg.models.likelihood_inference import LikelihoodInference
from gpureg.models.parameters import Unseen, documented
from gpureg.models.result import EstimationSample, on_device
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import Interval
from gpureg.storage.archive import Record, count, field, items, optional_array

if TYPE_CHECKING:
    from gpureg.search.crossvalidation import Curve

_MOST_REFITS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class GeneralisedFit(LikelihoodInference, kind="glm"):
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
