"""Least squares without a penalty."""

from contextlib import suppress
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.utils.validation import check_is_fitted

import gpureg as gr
from gpureg.backend.place import Array, to_host
from gpureg.data.tables.sparse import is_sparse
from gpureg.data.tables.table import MOST_COLUMNS
from gpureg.errors import TooFewRowsError
from gpureg.models.parameters import Cov, documented
from gpureg.sklearn.base import Regressor, constraints_of, with_intercepts
from gpureg.sklearn.ridge import ridge_models
from gpureg.sklearn.rows import Rows


@documented
class LinearRegression(Regressor):
    """Least squares, by `gpureg.ols`.

    Where the solution is not unique, `coef_` is the one of least norm.

    Parameters
    ----------
    {fit_intercept, no_negative}
    cov : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}, default "classical"
        The covariance of the coefficients in `result_`.
    {device}
    copy_X, tol, n_jobs
        {no_effect}

    Attributes
    ----------
    coef_, intercept_ : array
        The slopes, shape (p,) or (targets, p), and the intercept.
    result_ : gpureg.LinearFit
        The fit with its inference, or a `FitBatch` for several targets. With `positive`, too few
        rows or 20,000 sparse columns there is no inference: it is then a ridge fit with no
        penalty, or None for several.

    Examples
    --------
    >>> LinearRegression().fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([2.])
    """

    _parameter_constraints = constraints_of(linear_model.LinearRegression)
    _many_targets = True
    positive: bool
    cov: Any

    def __init__(
        self, *, fit_intercept: bool = True, positive: bool = False, cov: Cov = "classical",
        device: str | None = None, copy_X: bool = True, tol: float = 1e-6,
        n_jobs: int | None = None,
    ) -> None:  # fmt: skip
        self._keep(locals())

    def _fit(self, rows: Rows) -> None:
        targets, fit = rows.each_target(), None
        n_rows, width = rows.X.shape
        is_past_limit = width >= MOST_COLUMNS and (is_sparse(rows.X) or width > n_rows)
        if not (self.positive or rows.is_wide_and_sparse or is_past_limit):
            fitter, y = (gr.ols, targets[0].y) if len(targets) == 1 else (gr.ols_many, rows.y)
            with suppress(TooFewRowsError):
                fit = fitter(rows.X, y, cov=self.cov, **rows.options)
        coef = np.full(1, np.nan) if fit is None else np.atleast_2d(to_host(fit.coef))
        if np.isnan(coef).any():
            least_norm, models = ridge_models(rows, np.zeros(len(targets)), positive=self.positive)
            self.result_ = least_norm if fit is None else fit
        else:
            self.result_, models = fit, with_intercepts(coef, rows.intercept)
        self._set_models(models, rows.X, by_target=rows.y.ndim == 2)
        # Unlike its other regressors, scikit-learn's keeps the axis of a single column of targets.
        self.coef_ = self.coef_[None, :] if rows.y.shape[1:] == (1,) else self.coef_
        needs_own = fit is None and not (self.positive or is_sparse(rows.X))
        self._wide_values = _singular_values(rows) if needs_own else None

    @property
    def singular_(self) -> Array:
        """The singular values of the weighted X, less its means if there is an intercept."""
        check_is_fitted(self, "result_")
        if (known := getattr(self, "_wide_values", None)) is not None:
            return known
        factor, first = self._linear_fit()._solution.factor.on_host(), int(self.fit_intercept)
        return np.linalg.svdvals(factor.r[first:-1, first:-1] * factor.scale[first:-1])

    @property
    def rank_(self) -> int:
        """The rank of that matrix."""
        check_is_fitted(self, "result_")
        if (known := getattr(self, "_wide_values", None)) is not None:
            return int(np.count_nonzero(known > 1e-14 * len(known) * known[0]))
        return self._linear_fit().rank - bool(self.fit_intercept)

    def _linear_fit(self) -> Any:
        fit = self.result_
        fit = fit[next(iter(fit))] if isinstance(fit, gr.FitBatch) else fit
        if not isinstance(fit, gr.LinearFit):
            raise AttributeError("A fit with positive, or to wide sparse rows, has no such value.")
        return fit


def _singular_values(rows: Rows) -> Array:
    X, weights = np.array(to_host(rows.X), dtype=float), rows.host_weights()
    X -= rows.intercept * (weights @ X) / weights.sum()
    X *= np.sqrt(weights)[:, None]
    return np.linalg.svdvals(X)
