"""The lasso and the elastic net, under a given penalty."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config, linear_model
from sklearn.utils.metadata_routing import UNUSED

import gpureg as gr
from gpureg.backend.place import Array
from gpureg.models.parameters import SHARED, documented
from gpureg.sklearn.base import Regressor, constraints_of, model_of
from gpureg.sklearn.rows import Rows, on_host

SHARED["net_attributes"] = """coef_, intercept_ : array
    The slopes, shape (p,) or (targets, p), and the intercept.
dual_gap_ : float or array, shape (targets,)
    A bound on how far the objective is above its minimum.
n_iter_ : int or list of int
    1 for each target: the problem is solved in full, and its steps are not counted.
result_ : gpureg.PenalisedFit
    The fit, or None for several targets."""


def sparse_like_sklearn(matrix: Array) -> Any:
    from scipy.sparse import csr_array, csr_matrix

    as_array = get_config().get("sparse_interface") == "sparray"
    return (csr_array if as_array else csr_matrix)(np.atleast_2d(on_host(matrix)))


class Net(Regressor):
    positive: bool
    standardize: bool

    def _net(self, rows: Rows, penalty: Any, l1_ratio: float, **more: Any) -> Any:
        own: dict[str, Any] = {"positive": bool(self.positive), "standardize": self.standardize}
        return gr.elastic_net(
            rows.X, rows.y, penalty=penalty, l1_ratio=float(l1_ratio), **own, **more, **rows.options
        )

    def _fit_net(self, rows: Rows, alpha: float, l1_ratio: float) -> None:
        targets = rows.each_target()
        results = [self._net(each, float(alpha), l1_ratio) for each in targets]
        self._set_results(results, rows)
        gaps = [
            self._dual_gap(each, result, alpha * l1_ratio, alpha * (1 - l1_ratio))
            for each, result in zip(targets, results, strict=True)
        ]
        self.dual_gap_ = gaps[0] if len(gaps) == 1 else np.array(gaps)
        self.n_iter_ = 1 if len(gaps) == 1 else [1] * len(gaps)

    def _dual_gap(self, rows: Rows, result: Any, l1: float, l2: float) -> float:
        """Return the gap to the dual point that the residuals give, scaled down to be feasible."""
        gradient, squares = result._residual_sums or rows.gradient(model_of(result))
        slopes = result._path[0, int(rows.intercept) :]
        if self.standardize:
            scales = np.where(result._spreads > 0, result._spreads, 1.0)
            gradient, slopes = gradient / scales, slopes * scales
        pull = np.maximum(gradient, 0.0) if self.positive else np.abs(gradient)
        if not (l1 or l2):
            # There is no feasible point to scale to, so this is the gradient's squared norm.
            return float(pull @ pull)
        penalty = l1 * np.abs(slopes).sum() + l2 * (slopes @ slopes) / 2
        if l2:
            excess = np.maximum(pull - l1, 0.0)
            return max(float(penalty + excess @ excess / (2 * l2) - gradient @ slopes), 0.0)
        share = l1 / max(pull.max(), l1)
        return max(float((1 - share) ** 2 * squares / 2 + penalty - share * gradient @ slopes), 0.0)


@documented
class ElasticNet(Net):
    """The elastic net, by `gpureg.elastic_net`.

    It minimises `RSS / (2n) + alpha (l1_ratio sum|b| + (1 - l1_ratio) sum(b^2) / 2)`.

    Parameters
    ----------
    alpha : float, default 1.0
        The weight of the penalty, 0 or more.
    l1_ratio : float, default 0.5
        The lasso's share of the penalty, from 0 to 1.
    {fit_intercept, no_negative, scaled_penalty, device}
    precompute, max_iter, copy_X, tol, warm_start, random_state, selection
        {no_effect}

    Attributes
    ----------
    {net_attributes}

    Examples
    --------
    >>> ElasticNet(alpha=1.25).fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([1.])
    """

    __metadata_request__fit: ClassVar = {"check_input": UNUSED}
    _parameter_constraints = constraints_of(linear_model.ElasticNet)
    _many_targets = True
    alpha: float
    l1_ratio: float

    def __init__(
        self, alpha: float = 1.0, *, l1_ratio: float = 0.5, fit_intercept: bool = True,
        positive: bool = False, standardize: bool = False, device: str | None = None,
        precompute: Any = False, max_iter: int = 1000, copy_X: bool = True, tol: float = 1e-4,
        warm_start: bool = False, random_state: Any = None, selection: str = "cyclic",
    ) -> None:  # fmt: skip
        self._keep(locals())

    @documented
    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit the model, keep it as `result_`, and return this estimator.

        Parameters
        ----------
        {fit_X, fit_y, sample_weight}
        check_input : bool, default True
            It has no effect: the fit checks the values as it reads them.
        """
        return super().fit(X, y, sample_weight)

    def _fit(self, rows: Rows) -> None:
        self._fit_net(rows, self.alpha, self.l1_ratio)

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a sparse matrix, with a row for each target."""
        return sparse_like_sklearn(self.coef_)


@documented
class Lasso(ElasticNet):
    """The lasso, by `gpureg.lasso`. It minimises `RSS / (2n) + alpha sum|b|`.

    Parameters
    ----------
    alpha : float, default 1.0
        The weight of the penalty, 0 or more.
    {fit_intercept, no_negative, scaled_penalty, device}
    precompute, max_iter, copy_X, tol, warm_start, random_state, selection
        {no_effect}

    Attributes
    ----------
    {net_attributes}

    Examples
    --------
    >>> Lasso(alpha=1.25).fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([1.])
    """

    l1_ratio = 1.0

    def __init__(
        self, alpha: float = 1.0, *, fit_intercept: bool = True, positive: bool = False,
        standardize: bool = False, device: str | None = None, precompute: Any = False,
        max_iter: int = 1000, copy_X: bool = True, tol: float = 1e-4, warm_start: bool = False,
        random_state: Any = None, selection: str = "cyclic",
    ) -> None:  # fmt: skip
        self._keep(locals())
