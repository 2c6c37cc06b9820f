"""Poisson regression with a ridge or elastic-net penalty."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import linear_model

import gpureg as gr
from gpureg.backend.place import Array, namespace
from gpureg.models.parameters import documented
from gpureg.sklearn.base import Regressor, beside_x, constraints_of, model_of
from gpureg.sklearn.ridge import ridge_models
from gpureg.sklearn.rows import Rows, on_host, times


@documented
class PoissonRegressor(Regressor):
    """Poisson regression with a log link. It minimises `deviance / (2n) + alpha sum(b^2) / 2`.

    Where the solution is not unique, `coef_` is the one of least norm.

    Parameters
    ----------
    alpha : float, default 1.0
        The weight of the penalty, 0 or more.
    l1_ratio : float, default 0.0
        The lasso's share of the penalty, from 0 to 1, as in `ElasticNet`.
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
        The fit by `gpureg.elastic_net` or, without a penalty, by `gpureg.glm` with its inference.

    Examples
    --------
    >>> PoissonRegressor(alpha=0).fit([[0], [0], [1], [1]], [1, 3, 5, 7]).predict([[1]]).round(3)
    array([6.])
    """

    _parameter_constraints = constraints_of(
        linear_model.PoissonRegressor,
        l1_ratio=linear_model.ElasticNet._parameter_constraints["l1_ratio"],
    )
    alpha: float
    l1_ratio: float
    standardize: bool

    def __init__(
        self, *, alpha: float = 1.0, l1_ratio: float = 0.0, fit_intercept: bool = True,
        standardize: bool = False, device: str | None = None, solver: str = "lbfgs",
        max_iter: int = 100, tol: float = 1e-4, warm_start: bool = False, verbose: int = 0,
    ) -> None:  # fmt: skip
        self._keep(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def _fit(self, rows: Rows) -> None:
        y = on_host(rows.y)
        fit: Any
        # Rates, such as claims for each year of exposure, have no likelihood but the same optimum.
        options: dict[str, Any] = rows.options | {
            "family": "poisson" if (y == np.round(y)).all() else "quasipoisson"
        }
        if not self.alpha and np.count_nonzero(rows.host_weights()) > rows.X.shape[1] + 1:
            fit = gr.glm(rows.X, rows.y, **options)
        else:
            own: dict[str, Any] = {"penalty": float(self.alpha), "standardize": self.standardize}
            fit = gr.elastic_net(rows.X, rows.y, l1_ratio=float(self.l1_ratio), **own, **options)
        self.result_, models = fit, model_of(fit)[None, :]
        if not self.alpha and (not isinstance(fit, gr.GeneralisedFit) or fit.aliased):
            linear = times(rows.X, models[0, 1:]) + float(models[0, 0])
            models = ridge_models(replace(rows, y=linear), np.zeros(1))[1]
        self._set_models(models, rows.X)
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
