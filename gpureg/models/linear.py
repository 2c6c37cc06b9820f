"""Least squares with full inference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gpureg.backend import tails
from gpureg.backend.block import Block
from gpureg.backend.place import Array, place_of
from gpureg.data.inputs import open_design
from gpureg.data.options import RowOptions
from gpureg.errors import check_choice, warn
from gpureg.inference import prediction
from gpureg.inference.goodness import Goodness, goodness, residual_error
from gpureg.inference.residuals import FittedRows
from gpureg.linalg.climb import SOLVERS, least_squares
from gpureg.linalg.moments import first_pass
from gpureg.models.result import Origin, on_device
from gpureg.models.wald import WaldFit
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import Interval

_EXACT = (
    "The fit is exact: the residuals are zero to within rounding. Standard errors are 0, and "
    "t, p and F are undefined."
)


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
) -> "LinearFit":
    """Fit y = offset + X b + e, where row i of e has variance sigma^2 / weights[i].

    Pass `(X, y)`, with shapes (n, p) and (n,), or `(formula, data)`. The work runs where X lives unless `device` says
    otherwise, and the result's arrays are in X's library and on its device. `solver` is "auto",
    "cholesky" (normal equations, which raise where they would lose accuracy) or "qr".

    >>> fit = ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
    >>> fit.coef.round(3), fit.se.round(3)
    (array([1., 2.]), array([0.118, 0.063]))
    """
    check_choice("solver", solver, SOLVERS)
    options = RowOptions(weights, offset, intercept, names, missing, device, progress)
    design = open_design(X, y, options)
    with design.place.active():
        design, moments = first_pass(design)
        solution, method, refined = least_squares(design, moments, solver)
        origin = Origin.of(design, options, moments.n_kept)
        fit = LinearFit(origin, solution, moments.nobs, moments.log_weights, method, refined)
        for message in fit._warnings():
            warn(message)
    return fit


@dataclass(frozen=True, eq=False, repr=False)
class LinearFit(WaldFit):
    """The result of `ols`. `solver` is "cholesky", "cholesky-qr" or "qr", whichever ran last."""

    _log_weights: float
    solver: str
    refined: bool

    @property
    def _sigma(self) -> Array:
        return residual_error(self._solution, self.df_resid)

    @cached_property
    @on_device
    def _goodness(self) -> Goodness:
        counts = (place_of(self._solution.coef).full((), float(n)) for n in (self.nobs, self.rank))
        return Goodness(*map(float, goodness(self._solution, *counts, self._log_weights)))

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
        return self._goodness.fvalue

    @property
    def f_pvalue(self) -> float:
        return float(tails.f_upper(self.fvalue, self.df_model, self._df_tests))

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
        return self._rows().residuals()

    @property
    @on_device
    def fitted(self) -> Array:
        """offset + X b. Each access reads the rows again."""

        return self._rows().fitted()

    def _rows(self) -> FittedRows:
        return FittedRows(self._origin.rows(), self._solution, self._predictor)

    @cached_property
    @on_device
    def _predictor(self) -> prediction.Predictor:
        return prediction.predictor_of(self._solution, self.nobs)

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
        weights: Any = 1,
        *,
        offset: Any = None,
    ) -> Interval:
        """Return intervals for the mean response or, for `kind="prediction"`, for a new one.

        `weights` are the precision weights of the new responses.
        """
        check_choice("kind", kind, ("confidence", "prediction"))
        critical, sigma = self._critical(level), self.rse
        design = self._origin.new_design(new, offset, weights if kind == "prediction" else None)

        def finish(block: Block, mean: Array, se: Array) -> tuple[Array, ...]:
            xp, spread = block.place.xp, se
            if block.weights is not None:
                spread = xp.hypot(se, sigma / xp.sqrt(block.place.float64(block.weights)))
            return mean, se, mean - critical * spread, mean + critical * spread

        predictor = replace(
            self._predictor, spread=prediction.whitening(self._solution), sigma=sigma
        )
        return Interval(*prediction.predict(design, predictor, finish, 4), _index=design.index)

    def summary(self, level: float = 0.95) -> Summary:
        """Return a report that prints as text and renders in a notebook."""
        origin, number = self._origin, numbers.number
        about = f"{numbers.count(self.nobs, 'row')}, classical standard errors"
        r_squared = "R-squared" if origin.columns.intercept else "R-squared (uncentred)"
        facts = [
            ("Residual std. error", f"{number(self.rse)} on {self.df_resid:,} degrees of freedom"),
            (
                r_squared,
                f"{self.rsquared:.4f}, adjusted {self.rsquared_adj:.4f}".replace("nan", "NaN"),
            ),
            (
                "F statistic",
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
        notes = [*self._row_notes(), *self._warnings()]
        return Summary(
            title, [about], self.names, {**self._summary_table(level, "t")}, facts, notes
        )

    def _warnings(self) -> list[str]:
        return self._aliased_notes() + ([_EXACT] if bool(self._solution.exact) else [])
