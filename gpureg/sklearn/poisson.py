"""Poisson regression with a ridge penalty."""

from contextlib import suppress
from typing import Any

import numpy as np
from sklearn import linear_model

import gpureg as gr
from gpureg.backend.place import Array, namespace
from gpureg.errors import TooFewRowsError
from gpureg.models.parameters import documented
from gpureg.sklearn.base import Regressor, beside_x, constraints_of
from gpureg.sklearn.rows import Rows, on_host


@documented
class PoissonRegressor(Regressor):
    """Poisson regression with a log link. It minimises `deviance / (2n) + alpha sum(b^2) / 2`.

    Parameters
    ----------
    alpha : float, default 1.0
        The weight of the penalty, 0 or more.
    {fit_intercept, scaled_penalty, device}
    solver, max_iter, tol, warm_start, verbose
        {no_effect}

    Attributes
    ----------
    coef_, intercept_ : array and float
        The slopes, shape (p,), and the intercept.
    n_iter_ : int
        Newton's steps without a penalty. With one they are not counted, and it is 1.
    result_ : gpureg.PenalisedFit or gpureg.GeneralisedFit
        The fit by `gpureg.ridge` or, without a penalty, by `gpureg.glm` with its inference.

    Examples
    --------
    >>> PoissonRegressor(alpha=0).fit([[0], [0], [1], [1]], [1, 3, 5, 7]).predict([[1]]).round(3)
    array([6.])
    """

    _parameter_constraints = constraints_of(linear_model.PoissonRegressor)
    alpha: float
    standardize: bool

    def __init__(
        self, *, alpha: float = 1.0, fit_intercept: bool = True, standardize: bool = False,
        device: str | None = None, solver: str = "lbfgs", max_iter: int = 100, tol: float = 1e-4,
        warm_start: bool = False, verbose: int = 0,
    ) -> None:  # fmt: skip
        self._keep(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def _fit(self, rows: Rows) -> None:
        fit, y = None, on_host(rows.y)
        # Rates, such as claims for each year of exposure, have no likelihood but the same optimum.
        options = rows.options | {
            "family": "poisson" if (y == np.round(y)).all() else "quasipoisson"
        }
        if not self.alpha and not rows.is_wide_and_sparse:
            with suppress(TooFewRowsError):
                fit = gr.glm(rows.X, rows.y, **options)
        if fit is None:
            own = {"penalty": float(self.alpha), "standardize": self.standardize}
            fit = gr.ridge(rows.X, rows.y, **own, **options)
        self._set_results([fit], rows)
        self.n_iter_ = getattr(fit, "iterations", 1)

    @documented
    @beside_x
    def predict(self, X: Any) -> Array:
        """Predict the response.

        Parameters
        ----------
        {new_X}

        Returns
        -------
        array, shape (m,)
            The mean for each row.
        """
        linear = self._linear(X)
        return namespace(linear).exp(linear)

    @documented
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the null deviance that the predictions for these rows explain.

        Parameters
        ----------
        {new_X, scored}
        """
        from sklearn.metrics import d2_tweedie_score

        y, predicted, weights = map(on_host, (y, self.predict(X), sample_weight))
        return float(d2_tweedie_score(y, predicted, sample_weight=weights, power=1))
