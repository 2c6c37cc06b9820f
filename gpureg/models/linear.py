"""Least squares with full inference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import HOST, Array, place_of, to_host
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import FoldChoice
from gpureg.errors import check_choice, listed, warn
from gpureg.inference import hypotheses, prediction, residual_tests
from gpureg.inference.coefficients import CLASSICAL
from gpureg.inference.goodness import Goodness, goodness, residual_error
from gpureg.inference.hypotheses import Test
from gpureg.inference.residuals import FittedRows
from gpureg.inference.sandwich import choose_covariance
from gpureg.linalg.climb import SOLVERS, Estimate, least_squares
from gpureg.linalg.moments import first_pass
from gpureg.linalg.single import from_single, has_true_single
from gpureg.models import validation
from gpureg.models.result import Origin, on_device
from gpureg.models.wald import WaldFit
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import Interval, frame_of_rows
from gpureg.search.crossvalidation import Curve
from gpureg.storage.archive import Record, field, items

if TYPE_CHECKING:
    import pandas as pd

_EXACT = (
    "The fit is exact: the residuals are zero to within rounding. Standard errors are 0, and "
    "t, p and F are undefined."
)
_PRECISIONS = {
    "single": "Cross-products were formed in single precision, so errors have about 5 digits.",
    "double": "This ran in double precision: single would have lost digits, or gained no time.",
}


def ols(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: str | None = None,
    device: str | None = None,
    progress: bool | None = None,
    solver: str = "auto",
    precision: str = "double",
    cov: str = "classical",
    cluster: Any = None,
    lags: int | None = None,
) -> "LinearFit":
    """Fit y = offset + X b + e, where row i of e has variance sigma^2 / weights[i].

    Pass `(X, y)`, with shapes (n, p) and (n,), or `(formula, data)`. The work runs where X lives
    unless `device` says otherwise, and the result's arrays are in X's library and on its device.
    `solver` is "auto", "cholesky" (normal equations, which raise where they would lose accuracy) or
    "qr". `cov`, `cluster` and `lags` choose the covariance, as in `LinearFit.with_cov`.

    `precision="single"` forms the cross-products in float32 on a device, where that leaves the
    standard errors at least 5 digits. The coefficients keep their accuracy.

    >>> fit = ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
    >>> fit.coef.round(3), fit.se.round(3)
    (array([1., 2.]), array([0.118, 0.063]))
    """
    check_choice("solver", solver, SOLVERS)
    check_choice("precision", precision, ("double", "single"))
    choice = choose_covariance(cov, cluster, lags)
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, choice.groups
    )
    design = open_design(X, y, options)
    with design.active():
        estimate = None
        elsewhere = design.place is not HOST
        if precision == "single" and solver != "qr" and elsewhere and has_true_single(design.place):
            design, moments = first_pass(design, single=True)
            estimate = from_single(design, moments)
        if estimate is None:
            design, moments = first_pass(design)
            estimate = least_squares(design, moments, solver)
        fit = LinearFit.of(
            Origin.of(design, options, moments.n_kept), estimate, moments.nobs, moments.log_weights
        )
        if precision == "single":
            fit = replace(fit, _remarks=(_PRECISIONS[fit.precision],))
        for message in fit._warnings():
            warn(message)
        return fit if choice.name == "classical" else fit._under(choice, reopen=False)


@dataclass(frozen=True, eq=False, repr=False)
class LinearFit(WaldFit, kind="ols"):
    """The result of `ols`. `solver` is "cholesky", "cholesky-qr" or "qr", whichever ran last."""

    _log_weights: float
    solver: str
    refined: bool
    _remarks: tuple[str, ...] = ()

    _statistics = (
        "nobs", "n_dropped", "rank", "df_model", "df_resid", "cov", "rse", "rss", "rsquared",
        "rsquared_adj", "fvalue", "f_pvalue", "loglik", "aic", "bic", "aliased",
    )  # fmt: skip

    @classmethod
    def of(cls, origin: Origin, estimate: Estimate, nobs: int, log_weights: float) -> "LinearFit":
        return cls(origin, estimate.solution, nobs, CLASSICAL, log_weights, *estimate[1:])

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
    def precision(self) -> str:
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
            self._solution, range(self._origin.columns.intercept, len(self.names))
        )
        return self._wald(hypotheses.along(self._solution, slopes), slopes)

    @property
    @on_device
    def rse(self) -> float:
        """The residual standard error, sqrt(rss / df_resid)."""
        return float(self._sigma)

    @property
    def rss(self) -> float:
        return self._goodness.rss

    @property
    def rsquared(self) -> float:
        return self._goodness.rsquared

    @property
    def rsquared_adj(self) -> float:
        return self._goodness.rsquared_adj

    @property
    def fvalue(self) -> float:
        """The F statistic for the hypothesis that every coefficient but the intercept is 0."""
        return self._overall.statistic

    @property
    def f_pvalue(self) -> float:
        return self._overall.pvalue

    @property
    def loglik(self) -> float:
        return self._goodness.loglik

    @property
    def aic(self) -> float:
        return self._goodness.aic

    @property
    def bic(self) -> float:
        return self._goodness.bic

    @property
    @on_device
    def residuals(self) -> Array:
        """y - fitted, unweighted. Each access reads the rows again."""
        return self._rows().map_rows(lambda rows: (rows.residuals,), 1)[0]

    @property
    @on_device
    def fitted(self) -> Array:
        """offset + X b. Each access reads the rows again."""

        return self._rows().map_rows(lambda rows: (rows.linear,), 1)[0]

    def _rows(self) -> FittedRows:
        origin = self._origin
        return FittedRows(
            origin.rows(), self._solution, self._predictor, self.rse, self.nobs, origin.n_kept
        )

    def _held_out_errors(
        self, rows: FittedRows, folds: FoldChoice | None
    ) -> tuple[list[str], Curve]:
        if folds is None:
            return ["mse"], validation.one_out_errors(rows)
        return ["mse"], validation.least_squares_errors(rows.design, folds)

    def predict(self, new: Any, *, offset: Any = None) -> Array:
        """Return the mean response for each row of `new`, or NaN where a value is missing."""
        design = self._origin.new_design(new, offset)
        return prediction.predict(design, self._predictor, lambda _, mean, se: (mean,), 1)[0]

    @on_device
    def predict_interval(
        self,
        new: Any,
        kind: str = "confidence",
        level: float = 0.95,
        weights: Any = None,
        *,
        offset: Any = None,
    ) -> Interval:
        """Return intervals for the mean response or, for `kind="prediction"`, for a new one.

        `new` holds the rows and `offset` their offsets, as in `predict`. `level` is the coverage.
        A new response has the variance sigma^2 / `weights`. After a weighted fit they are read from
        the column of `new` that has the fitted weights' name, or else must be given.

        >>> fit = ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1], weights=[4, 4, 4, 4])
        >>> fit.predict_interval([4], "prediction", weights=4).lower.round(2)
        array([8.04])
        """
        check_choice("kind", kind, ("confidence", "prediction"))
        critical, sigma = self._critical(level), self.rse
        weights = self._origin.new_weights(weights) if kind == "prediction" else None
        design = self._origin.new_design(new, offset, weights)

        def finish(block: Block, mean: Array, se: Array) -> tuple[Array, ...]:
            xp, spread = block.place.xp, se
            if block.weights is not None:
                spread = xp.hypot(se, sigma / xp.sqrt(block.place.float64(block.weights)))
            return mean, se, mean - critical * spread, mean + critical * spread

        vectors = prediction.predict(design, self._predictor_with_errors(), finish, 4)
        return Interval(*vectors, _index=design.index)

    @on_device
    def anova(self, type: int = 2) -> "pd.DataFrame":
        """Test each term after the earlier ones (1), those not containing it (2), or all (3).

        F and p follow the fit's covariance. Type 3 does not depend on how factors are coded.
        """
        rows = []
        for comparison in self._comparisons(type):
            distances = hypotheses.along(self._solution, comparison.directions)
            test = self._wald(distances, comparison.directions)
            rows.append((test.df_num, float(distances @ distances), test.statistic, test.pvalue))
        rows.append((self.df_resid, self.rss, math.nan, math.nan))
        names = [*(term.name for term in self._origin.columns.terms), "Residuals"]
        return frame_of_rows(rows, ("df", "ss", "f", "p"), names)

    @on_device
    def residual_tests(self) -> "pd.DataFrame":
        """Test for unequal variances, autocorrelation, non-normal errors and a wrong shape."""
        rows = residual_tests.residual_tests(self._rows())
        return frame_of_rows(rows, ("statistic", "df", "p"), list(residual_tests.NAMES))

    def summary(self, level: float = 0.95) -> Summary:
        """Return a report that prints as text and renders in a notebook."""
        origin, number = self._origin, numbers.number
        r_squared = "R-squared" if origin.columns.intercept else "R-squared (uncentred)"
        facts = [
            ("Residual std. error", f"{number(self.rse)} on {self.df_resid:,} degrees of freedom"),
            (
                r_squared,
                f"{self.rsquared:.4f}, adjusted {self.rsquared_adj:.4f}".replace("nan", "NaN"),
            ),
            (
                "F statistic" if self.cov == "classical" else "Wald F statistic",
                f"{number(self.fvalue)} on {self.df_model:,} and {self._df_tests:,} degrees of "
                f"freedom, {numbers.p_equals(self.f_pvalue)}",
            ),
            (
                "Log-likelihood",
                f"{numbers.fixed(self.loglik)}, AIC {numbers.fixed(self.aic)}, "
                f"BIC {numbers.fixed(self.bic)}",
            ),
        ]
        kind = "Weighted linear" if origin.weighted else "Linear"
        title = f"{kind} regression of {origin.columns.response}"
        title += ", with an offset" if origin.offset else ""
        notes = [*self._remarks, *self._notes()]
        significant = to_host(self.pvalues)[origin.columns.intercept :] < 0.05
        if self.f_pvalue >= 0.05 and significant.any():
            notes.append(
                f"The overall F test is not significant, so the {significant.sum()} t test(s) with "
                f"p < 0.05 among {self.df_model:,} may well be chance."
            )
        if self._covariance.df and self.df_model > self._covariance.df:
            notes.append("There are too few clusters to test all coefficients at once.")
        return Summary(
            title, self._about(), self.names, self._summary_table(level, "t"), facts, notes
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
        return notes + ([_EXACT] if bool(solution.exact) else [])
