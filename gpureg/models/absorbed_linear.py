"""Least squares with absorbed effects, and its result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from gpureg.absorb.linear import Projection, projected
from gpureg.absorb.opening import Model
from gpureg.absorb.probe import lost_digits
from gpureg.backend.kernels.rowwise import Row
from gpureg.backend.place import Array, to_host
from gpureg.errors import TooFewRowsError, warn
from gpureg.inference.coefficients import CovarianceChoice
from gpureg.inference.goodness import Goodness, information_criteria, log_likelihood
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.linalg.climb import least_squares
from gpureg.models.absorbed import Absorbing, absorbed_of, refusal
from gpureg.models.linear import LinearFit
from gpureg.models.parameters import Unseen, documented
from gpureg.models.result import EstimationSample, on_device
from gpureg.report.summary import Summary
from gpureg.storage import archive


def absorbed_ols(model: Model, solver: str, choice: CovarianceChoice) -> "AbsorbedFit":
    with model.opened.active():
        projection, found = projected(model)
        estimate = least_squares(found.design, found.moments, solver)
        sample = EstimationSample.of(found.design, model.options, found.moments.n_kept)
        fit = AbsorbedFit._of(sample, estimate, found.moments.nobs, found.moments.log_weights)
        fit = fit._absorbing(model, projection)
        for message in fit._warnings():
            warn(message)
        return fit if choice.name == "classical" else fit._under(choice, reopen=False)


@dataclass(frozen=True)
class _CentredRows(FittedRows):
    """Rows whose design has the response less its `centre`."""

    centre: float

    def _under_fit(self) -> Callable[[Row], Rows]:
        under_fit, centre = super()._under_fit(), self.centre

        def uncentred(row: Row) -> Rows:
            rows = under_fit(row)
            return rows._replace(linear=rows.linear + centre)

        return uncentred


@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedFit(Absorbing, LinearFit, kind="absorbed ols"):
    """A least-squares fit with absorbed effects. `coef` has no intercept.

    `rsquared` and the likelihood are those of the whole model, while `fvalue` tests the regressors
    beside the effects.
    """

    # The weighted norms of the response about its mean, and once the effects are taken out.
    _norms: tuple[float, float] = field(default=(math.nan, math.nan), kw_only=True)

    _statistics = (*LinearFit._statistics, "rsquared_within", "absorbed", "n_singletons")

    def _absorbing(self, model: Model, projection: Projection, within: float | None = None) -> Self:
        absorbed = absorbed_of(model, projection, self._solution)
        absorbed = replace(absorbed, warnings=(*lost_digits(projection.solver),))
        if within is None:
            within = float(self._solution.factor.scale[-1])
        within *= len(self.names) not in projection.within.explained
        fit = replace(self, _absorbed=absorbed, _norms=(float(projection.spread.norms[-1]), within))
        if fit.df_resid <= 0:
            raise TooFewRowsError(
                f"{self.nobs:,} rows leave nothing to estimate the error from, beside "
                f"{absorbed.n_parameters:,} absorbed levels and {self.rank:,} regressor(s)."
            )
        return fit

    def _rows(self) -> FittedRows:
        rows = super()._rows()
        given = {each.name: getattr(rows, each.name) for each in fields(rows)}
        return _CentredRows(**given, centre=float(self._projection.spread.centre[-1]))

    def _left_share(self, norm: float) -> float:
        return (self.rse / norm) ** 2 * self.df_resid if norm else math.nan

    @cached_property
    @on_device
    def _goodness(self) -> Goodness:
        solution, nobs, df = self._solution, np.float64(self.nobs), self.df_resid
        explained, left = map(np.float64, map(to_host, solution.sums_of_squares))
        norm, share = np.float64(self.rse * math.sqrt(df)), self._left_share(self._norms[0])
        loglik = log_likelihood(norm, nobs, self._log_weights) if norm else math.nan
        fvalue = explained / left * df / self.df_model if left and self.df_model else math.nan
        criteria = information_criteria(loglik, nobs - df + 1, np.log(nobs))
        adjusted = 1 - share * (nobs - 1) / df
        return Goodness(*map(float, (norm**2, 1 - share, adjusted, fvalue, loglik, *criteria)))

    @property
    def rsquared_within(self) -> float:
        """The share that the regressors explain of what the effects leave of the response."""
        return 1 - self._left_share(self._norms[1])

    @documented
    def predict(
        self, new: Any, *, offset: Any = None, absorb: Any = None, unseen: Unseen = "raise"
    ) -> Array:
        """Predict the mean response of new rows, with their effects.

        Parameters
        ----------
        {new, new_offset, new_absorb, unseen}

        Returns
        -------
        array, shape (m,)
            NaN for a row that has a missing value, or that the fitted rows do not determine, such
            as a worker at a firm to which no chain of movers connects them.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 0, 1, 2], [1, 3.2, 6, 7.9, 10], absorb=list("aabbb"))
        >>> fit.predict([2, 2], absorb=["a", "c"], unseen="nan").round(2)
        array([5.16,  nan])
        """
        return self._linear_predictor(new, offset, absorb, unseen, lambda linear: linear)

    def residual_tests(self) -> NoReturn:
        """Raise, since these tests do not allow for absorbed effects."""
        raise refusal("residual_tests()", "Use a robust covariance, and look at plot().")

    @documented
    def summary(self, level: float = 0.95) -> Summary:
        """Return a report that prints as text and renders in a notebook, as the fit itself does.

        Parameters
        ----------
        {level}
        """
        summary = super().summary(level)
        error, (_, shares), *others = summary.facts
        within = f"{self.rsquared_within:.4f}".replace("nan", "NaN")
        return replace(summary, facts=[error, ("R-squared", f"{shares}, within {within}"), *others])

    def _record(self) -> archive.Record:
        return super()._record() | {"norms": np.array(self._norms)}

    @classmethod
    def _read(cls, record: archive.Record) -> Self:
        return replace(
            super()._read(record), _norms=tuple(archive.array(record, "norms", 2).tolist())
        )
