"""The result of least squares, with its inference."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.splits import FoldChoice
from gpureg.errors import check_choice, listed
from gpureg.inference import hypotheses, prediction, printing, residual_tests
from gpureg.inference.coefficients import CLASSICAL, residual_error
from gpureg.inference.goodness import Goodness, goodness
from gpureg.inference.hypotheses import Test
from gpureg.inference.residuals import FittedRows
from gpureg.linalg.climb import Estimate
from gpureg.models.parameters import Unseen, documented
from gpureg.models.result import EstimationSample, on_device
from gpureg.models.wald import WaldFit
from gpureg.report import numbers, plots
from gpureg.report.summary import Summary
from gpureg.report.tables import Interval, frame_of_rows
from gpureg.storage.archive import Record, field, items

if TYPE_CHECKING:
    import pandas as pd

    from gpureg.search.crossvalidation import Curve

_EXACT = (
    "The fit is exact: the residuals are zero to within rounding. Standard errors are 0, and "
    "t, p and F are undefined."
)


@dataclass(frozen=True, eq=False, repr=False)
class LinearFit(WaldFit, kind="ols"):
    """A least-squares fit, from `ols`, a selection, a batch or an accumulator.

    Attributes
    ----------
    nobs : int
        The number of rows that were fitted: those with no missing value and a positive weight.
    solver : {"cholesky", "cholesky-qr", "qr", "cholesky-single"}
        The factorisation that ran last.
    refined : bool
        Whether the coefficients were then refined in extra precision.
    """

    _log_weights: float
    solver: str
    refined: bool
    _remarks: tuple[str, ...] = ()

    _statistics: ClassVar[tuple[str, ...]] = (
        "nobs", "n_dropped", "rank", "df_model", "df_resid", "cov", "rse", "rss", "rsquared",
        "rsquared_adj", "fvalue", "f_pvalue", "loglik", "aic", "bic", "aliased",
    )  # fmt: skip
    _axis_titles = plots.OF_LEAST_SQUARES

    @classmethod
    def _of(
        cls, sample: EstimationSample, estimate: Estimate, nobs: int, log_weights: float
    ) -> Self:
        return cls(
            sample,
            estimate.solution,
            nobs,
            CLASSICAL,
            log_weights,
            estimate.solver,
            estimate.refined,
        )

    def _record(self) -> Record:
        own = {"log_weights": self._log_weights, "solver": self.solver, "refined": self.refined}
        return super()._record() | own | {"remarks": list(self._remarks)}

    @classmethod
    def _read(cls, record: Record) -> Self:
        own = (
            field(record, "log_weights", float),
            field(record, "solver", str),
            field(record, "refined", bool),
        )
        return cls(*cls._read_shared(record), *own, items(record, "remarks", str))

    @property
    def precision(self) -> Literal["double", "single"]:
        """The precision in which the cross-products were formed: "single" or "double"."""
        return "single" if self.solver == "cholesky-single" else "double"

    @property
    def _sigma(self) -> Array:
        return residual_error(self._solution, self.df_resid)

    @cached_property
    @on_device
    def _goodness(self) -> Goodness:
        nobs, rank = (
            place_of(self._solution.coef).full((), float(n)) for n in (self.nobs, self.rank)
        )
        return Goodness(*map(float, goodness(self._solution, nobs, rank, self._log_weights)))

    @cached_property
    @on_device
    def _overall(self) -> Test:
        if self._covariance.middle is None:
            return Test.of(self._goodness.fvalue * self.df_model, self.df_model, self._df_tests)
        slopes = hypotheses.axes(
            self._solution, range(self._sample.columns.intercept, len(self.names))
        )
        return self._wald(hypotheses.along(self._solution, slopes), slopes)

    @property
    @on_device
    def rse(self) -> float:
        """The residual standard error, sqrt(rss / df_resid)."""
        return float(self._sigma)

    @property
    def rss(self) -> float:
        """The residual sum of squares, weighted if the fit is."""
        return self._goodness.rss

    @property
    def rsquared(self) -> float:
        """The explained share of the variation in `y - offset`, uncentred without an intercept."""
        return self._goodness.rsquared

    @property
    def rsquared_adj(self) -> float:
        """R-squared adjusted for size, `1 - (1 - rsquared) (df_model + df_resid) / df_resid`."""
        return self._goodness.rsquared_adj

    @property
    def fvalue(self) -> float:
        """The F statistic for the hypothesis that every coefficient but the intercept is 0.

        Under a robust covariance it is the Wald statistic, divided by `df_model`.
        """
        return self._overall.statistic

    @property
    def f_pvalue(self) -> float:
        """The p-value of `fvalue`."""
        return self._overall.pvalue

    @property
    def loglik(self) -> float:
        """The Gaussian log-likelihood at its maximum, or NaN if the fit is exact."""
        return self._goodness.loglik

    @property
    def aic(self) -> float:
        """Akaike's criterion, `2 (rank + 1) - 2 loglik`. As in R, the variance is a parameter."""
        return self._goodness.aic

    @property
    def bic(self) -> float:
        """The Bayesian criterion, `log(nobs) (rank + 1) - 2 loglik`."""
        return self._goodness.bic

    @property
    @on_device
    def residuals(self) -> Array:
        """`y - fitted`, unweighted, with shape (n,). Each access reads the rows again."""
        return self._rows().map_rows(lambda rows: (rows.residuals,), 1)[0]

    @property
    @on_device
    def fitted(self) -> Array:
        """`offset + X b`, with shape (n,) and NaN in dropped rows. Each access reads the rows."""
        return self._rows().map_rows(lambda rows: (rows.linear,), 1)[0]

    def _rows(self) -> FittedRows:
        sample = self._sample
        return FittedRows(
            sample.rows(),
            self._solution,
            self._predictor,
            float(self._sigma),
            self.nobs,
            self.df_resid,
            sample.n_kept,
        )

    def _held_out_errors(
        self, rows: FittedRows, folds: FoldChoice | None
    ) -> tuple[list[str], "Curve"]:
        from gpureg.models import validation

        if folds is None:
            return ["mse"], validation.one_out_errors(rows)
        return ["mse"], validation.least_squares_errors(rows.design, folds)

    @documented
    def predict(self, new: Any, *, offset: Any = None, unseen: Unseen = "raise") -> Array:
        """Predict the mean response of new rows.

        Parameters
        ----------
        {new, new_offset, unseen}

        Returns
        -------
        array, shape (m,)
            NaN for a row that has a missing value, or that the fitted rows do not determine.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> fit.predict([4, 5]).round(3)
        array([ 9., 11.])
        """
        opened = self._sample.new_design(new, offset, unseen=unseen)
        return prediction.predict(opened, self._predictor, lambda _, mean, se: (mean,), 1)[0]

    @on_device
    @documented
    def predict_interval(
        self,
        new: Any,
        kind: Literal["confidence", "prediction"] = "confidence",
        level: float = 0.95,
        weights: Any = None,
        *,
        offset: Any = None,
        unseen: Unseen = "raise",
    ) -> Interval:
        """Predict new rows, with intervals that follow the fit's covariance.

        Parameters
        ----------
        {new}
        kind : {"confidence", "prediction"}, default "confidence"
            An interval for the mean, or for one new response. That adds `sigma^2 / weights` to
            the variance.
        {level, new_weights, new_offset, unseen}

        Returns
        -------
        Interval
            The predictions, the standard errors of their means, and the ends of the intervals.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1], weights=[4, 4, 4, 4])
        >>> fit.predict_interval([4], "prediction", weights=4).lower.round(2)
        array([8.04])
        """
        check_choice("kind", kind, ("confidence", "prediction"))
        sample, critical = self._sample, self._critical(level)
        predictor = self._predictor_with_errors()
        is_response, sigma = kind == "prediction", predictor.sigma
        has_weights = is_response and (weights is not None or sample.weighted)
        weights = sample.new_weights(weights) if has_weights else None
        opened = sample.new_design(new, offset, weights, unseen=unseen)

        def finish(block: Block, mean: Array, se: Array) -> tuple[Array, ...]:
            place, spread = block.place, se
            if block.weights is not None:
                spread = place.xp.hypot(se, sigma / place.xp.sqrt(place.float64(block.weights)))
            elif is_response:
                spread = place.xp.hypot(se, place.full((), sigma))
            margin = critical * spread
            return mean, se, mean - margin, mean + margin

        vectors = prediction.predict(opened, predictor, finish, 4)
        return Interval(*vectors, _index=opened.provisional.index)

    @on_device
    def anova(self, type: Literal[1, 2, 3] = 2) -> "pd.DataFrame":
        """Return the analysis of variance, whose F and p follow the fit's covariance.

        Parameters
        ----------
        type : {1, 2, 3}, default 2
            Test each term after the earlier ones (1), after those that do not contain it (2), or
            after all others (3). Type 3 is that of sum coding, however the factors are coded.

        Returns
        -------
        pandas.DataFrame
            The columns df, ss, f and p, with a row for each term and one for the residuals.

        References
        ----------
        Fox and Weisberg (2019). An R Companion to Applied Regression, 3rd edition. Sage.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols("body_mass_g ~ flipper_length_mm + species", gr.datasets.PENGUINS)
        >>> fit.anova().loc["species", ["df", "f"]].round(2).tolist()
        [2.0, 18.39]
        """
        rows = []
        for comparison in self._comparisons(type):
            distances = hypotheses.along(self._solution, comparison.directions)
            test = self._wald(distances, comparison.directions)
            rows.append((test.df_num, float(distances @ distances), test.statistic, test.pvalue))
        rows.append((self.df_resid, self.rss, math.nan, math.nan))
        names = [*(term.name for term in self._sample.columns.terms), "Residuals"]
        return frame_of_rows(rows, ("df", "ss", "f", "p"), names)

    @on_device
    def residual_tests(self) -> "pd.DataFrame":
        """Test the model's assumptions, from one pass over the weighted residuals.

        Returns
        -------
        pandas.DataFrame
            The columns statistic, df and p. The rows are breusch_pagan (Koenker's form, for
            unequal variances), durbin_watson (positive autocorrelation), jarque_bera (errors that
            are not normal) and reset (the squares and cubes of the fitted values).

        References
        ----------
        Koenker (1981). A note on studentizing a test for heteroscedasticity. Journal of
        Econometrics 17.

        Durbin and Watson (1950). Testing for serial correlation in least squares regression I.
        Biometrika 37.

        Jarque and Bera (1980). Efficient tests for normality, homoscedasticity and serial
        independence of regression residuals. Economics Letters 6.

        Ramsey (1969). Tests for specification errors in classical linear least-squares regression
        analysis. Journal of the Royal Statistical Society B 31.
        """
        rows = residual_tests.residual_tests(self._rows())
        return frame_of_rows(rows, ("statistic", "df", "p"), list(residual_tests.NAMES))

    @documented
    def summary(self, level: float = 0.95) -> Summary:
        """Return a report that prints as text and renders in a notebook, as the fit itself does.

        Parameters
        ----------
        {level}
        """
        sample, number = self._sample, numbers.number
        r_squared = "R-squared" if sample.columns.intercept else "R-squared (uncentred)"
        facts = [
            ("Residual std. error", f"{number(self.rse)} on {self.df_resid:,} degrees of freedom"),
            (
                r_squared,
                f"{self.rsquared:.4f}, adjusted {self.rsquared_adj:.4f}".replace("nan", "NaN"),
            ),
            (
                "F statistic" if self.cov == "classical" else "Wald F statistic",
                f"{number(self.fvalue)} on {self.df_model:,} and "
                f"{printing.degrees(self._overall.df_resid)} degrees of freedom, "
                f"{numbers.p_equals(self.f_pvalue)}",
            ),
            (
                "Log-likelihood",
                f"{numbers.fixed(self.loglik)}, AIC {numbers.fixed(self.aic)}, "
                f"BIC {numbers.fixed(self.bic)}",
            ),
        ]
        kind = "Weighted linear" if sample.weighted else "Linear"
        title = f"{kind} regression of {sample.columns.response}"
        if sample.offset:
            title += ", with an offset"
        notes = [*self._remarks, *self._notes()]
        significant = to_host(self.pvalues)[sample.columns.intercept :] < 0.05
        if self.f_pvalue >= 0.05 and significant.any():
            notes.append(
                f"The overall F test is not significant, so the {significant.sum()} t test(s) with "
                f"p < 0.05 among {self.df_model:,} may well be chance."
            )
        if self._covariance.df and self.df_model > self._covariance.df:
            units = "periods" if self.cov == "DK" else "clusters"
            notes.append(f"There are too few {units} to test all coefficients at once.")
        table = self._summary_table(level, "t")
        return self._without_controls(
            Summary(title, self._about(), self.names, table, facts, notes)
        )

    def _warnings(self) -> list[str]:
        solution, notes = self._solution, self._aliased_notes()
        if solution.withheld is not None:
            flags = to_host(solution.withheld & ~solution.aliased)
            if names := list(compress(self.names, flags)):
                notes.append(
                    f"No estimate for {listed(names)}: these rows lack the levels that would "
                    "give them their meaning in the batch."
                )
        if bool(solution.exact):
            notes.append(_EXACT)
        return notes
