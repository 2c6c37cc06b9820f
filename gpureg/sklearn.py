"""Estimators for scikit-learn's pipelines and grid searches. `result_` is the gpureg result.

A parameter that scikit-learn's class of the same name has means the same here. Arrays of other
libraries, such as CuPy's, stay on their device.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Self, TypeVar, cast

import array_api_compat as compat
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import gpureg as gr
from gpureg.backend.place import Array, namespace, place_of, to_host
from gpureg.data.tables.arrays import as_matrix, as_vector
from gpureg.data.tables.containers import is_lazy
from gpureg.errors import LabelCountError, TooFewRowsError
from gpureg.models.parameters import Cov, documented

__all__ = [
    "PCR",
    "ElasticNet",
    "Lasso",
    "LinearRegression",
    "LogisticRegression",
    "Ridge",
    "SubsetSelector",
]

Method = TypeVar("Method", bound=Callable[..., Any])


def _is_foreign(X: Any) -> bool:
    return not isinstance(X, np.ndarray) and compat.is_array_api_obj(X)


def _beside_x(method: Method) -> Method:
    """Run a method with the device of its X made current."""

    @wraps(method)
    def run(self: Any, X: Any, *arguments: Any, **options: Any) -> Any:
        if not compat.is_cupy_array(X):
            return method(self, X, *arguments, **options)
        with place_of(X).active():
            return method(self, X, *arguments, **options)

    return cast(Method, run)


def _needs_no_check(array: Any, ndim: int) -> bool:
    """scikit-learn's check of a plain array changes nothing, and takes longer than a small fit."""
    plain = type(array) is np.ndarray and array.ndim == ndim and array.dtype.char in "df"
    return plain and len(array) > 1 and array.size > 0


class _Estimator(BaseEstimator):
    fit_intercept: bool
    device: str | None
    _fewest_rows = 1
    _least_norm: Any = None

    def _fit(self, X: Array, y: Array, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    @_beside_x
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, keep it as `result_`, and return this estimator.

        Parameters
        ----------
        X : array_like or DataFrame, shape (n, p)
            The predictors, all finite.
        y : array_like, shape (n,)
            The response.
        sample_weight : array_like, shape (n,), optional
            The weight of each row, 0 or more.
        """
        if _is_foreign(X) or (_needs_no_check(X, 2) and _needs_no_check(y, 1)):
            validate_data(self, X, y, skip_check_array=True)
        else:
            numeric = not isinstance(self, ClassifierMixin)
            # The fit finds values that are not finite, and a check here would read X once more.
            X, y = validate_data(
                self,
                X,
                y,
                y_numeric=numeric,
                ensure_min_samples=self._fewest_rows,
                ensure_all_finite=False,
            )
        if sample_weight is not None:
            sample_weight = as_vector(sample_weight, "sample_weight", X.shape[0], place_of(X))
            if not bool(namespace(X).any(sample_weight != 0)):
                raise gr.DataError(
                    "sample_weight is zero in every row, so there are no rows to fit."
                )
        names = getattr(self, "feature_names_in_", None)
        names = None if names is None or "Intercept" in names else names
        options = {
            "weights": sample_weight,
            "intercept": self.fit_intercept,
            "names": names,
            "device": self.device,
        }
        self.result_ = self._fit(X, y, options)
        return self

    def _checked(self, X: Any, *, finite: bool = True) -> Array:
        if _is_foreign(X) or (not finite and _needs_no_check(X, 2)):
            return validate_data(self, as_matrix(X, "X"), reset=False, skip_check_array=True)
        return validate_data(self, X, reset=False, ensure_all_finite=finite)

    def _parts(self) -> tuple[Array, Array]:
        """Return the intercept and the slopes. An aliased column has 0, as scikit-learn expects."""
        check_is_fitted(self, "result_")
        coef = (self._least_norm or self.result_).coef
        first = int(self.result_._sample.columns.intercept)
        with place_of(coef).active():
            coef = namespace(coef).where(coef == coef, coef, 0.0)
            intercept = coef[:1] if first else namespace(coef).zeros_like(coef[:1])
            return intercept, coef[first:]

    @_beside_x
    def _linear(self, X: Any, **options: Any) -> Array:
        check_is_fitted(self)
        if not getattr(self.result_, "aliased", None):
            # Values that are not finite show in the predictions, and a check would read X again.
            linear = self.result_.predict(self._checked(X, finite=False), **options)
            if not _is_foreign(linear) and np.isnan(linear.sum()):
                self._checked(X)
            return linear
        X = self._checked(X)
        # A pipeline needs a number even for a row that breaks the dependency, which gpureg refuses.
        place, (intercept, slopes) = place_of(X), self._parts()
        return place.float64(X) @ place.put(slopes) + place.put(intercept)


class _Regressor(RegressorMixin, _Estimator):
    @property
    def coef_(self) -> Array:
        """The slopes, with shape (p,)."""
        return self._parts()[1]

    @property
    def intercept_(self) -> float:
        """The intercept, or 0 without `fit_intercept`."""
        return float(self._parts()[0][0])

    def predict(self, X: Any) -> Array:
        """Predict the response.

        Parameters
        ----------
        X : array_like or DataFrame, shape (m, p)
            Rows with the fitted columns, all finite.

        Returns
        -------
        array, shape (m,)
            The mean for each row.
        """
        return self._linear(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R-squared of the predictions for these rows.

        Parameters
        ----------
        X : array_like or DataFrame, shape (m, p)
            Rows with the fitted columns, all finite.
        y : array_like, shape (m,)
            Their responses.
        sample_weight : array_like, shape (m,), optional
            The weight of each row in the score.
        """
        from sklearn.metrics import r2_score

        y, predicted, weights = _on_host(y, self.predict(X), sample_weight)
        return float(r2_score(y, predicted, sample_weight=weights))


def _on_host(*vectors: Any) -> list[Any]:
    return [to_host(vector) if _is_foreign(vector) else vector for vector in vectors]


@documented
class LinearRegression(_Regressor):
    """Least squares, by `gpureg.ols`.

    Where the solution is not unique, `coef_` is the one of least norm.

    Parameters
    ----------
    fit_intercept : bool, default True
        Whether to fit an intercept.
    cov : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}, default "classical"
        The covariance of the coefficients in `result_`.
    {device}

    Attributes
    ----------
    result_ : gpureg.LinearFit
        The fit with its inference. With too few rows for that, a ridge fit with no penalty.

    Examples
    --------
    >>> LinearRegression().fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([2.])
    """

    def __init__(
        self, *, fit_intercept: bool = True, cov: Cov = "classical", device: str | None = None
    ) -> None:
        self.fit_intercept, self.cov, self.device = fit_intercept, cov, device

    def _fit(self, X: Array, y: Array, options: dict[str, Any]) -> Any:
        fit = None
        with suppress(TooFewRowsError):
            fit = gr.ols(X, y, cov=self.cov, **options)
        unique = fit is not None and not fit.aliased
        self._least_norm = (
            None if unique else gr.ridge(X, y, penalty=0, standardize=False, **options)
        )
        return fit or self._least_norm


@documented
class Ridge(_Regressor):
    """Ridge regression, by `gpureg.ridge`. It minimises `RSS + alpha sum(b^2)`.

    Parameters
    ----------
    alpha : float, default 1.0
        The weight of the penalty, 0 or more.
    fit_intercept : bool, default True
        Whether to fit an intercept.
    standardize : bool, default False
        Whether the penalty is on the coefficients of columns scaled by their standard deviations.
        `coef_` is in the data's units either way.
    {device}

    Attributes
    ----------
    result_ : gpureg.PenalisedFit
        The fit. Its `penalty` is `alpha` over the sum of the weights.

    Examples
    --------
    >>> Ridge(alpha=5).fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([1.])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        standardize: bool = False,
        device: str | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.device = device

    def _fit(self, X: Array, y: Array, options: dict[str, Any]) -> Any:
        weights = options["weights"]
        total = (
            X.shape[0] if weights is None else float(namespace(X).sum(place_of(X).float64(weights)))
        )
        return gr.ridge(
            X, y, penalty=float(self.alpha) / total, standardize=self.standardize, **options
        )


@documented
class ElasticNet(_Regressor):
    """The elastic net, by `gpureg.elastic_net`.

    It minimises `RSS / (2n) + alpha (l1_ratio sum|b| + (1 - l1_ratio) sum(b^2) / 2)`.

    Parameters
    ----------
    alpha : float, default 1.0
        The weight of the penalty, 0 or more.
    l1_ratio : float, default 0.5
        The lasso's share of the penalty, from 0 to 1.
    fit_intercept : bool, default True
        Whether to fit an intercept.
    standardize : bool, default False
        Whether the penalty is on the coefficients of columns scaled by their standard deviations.
        `coef_` is in the data's units either way.
    {device}

    Attributes
    ----------
    result_ : gpureg.PenalisedFit
        The fit.

    Examples
    --------
    >>> ElasticNet(alpha=1.25).fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([1.])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        standardize: bool = False,
        device: str | None = None,
    ) -> None:
        self.alpha, self.l1_ratio, self.fit_intercept = alpha, l1_ratio, fit_intercept
        self.standardize, self.device = standardize, device

    def _fit(self, X: Array, y: Array, options: dict[str, Any]) -> Any:
        return gr.elastic_net(
            X,
            y,
            penalty=float(self.alpha),
            l1_ratio=self.l1_ratio,
            standardize=self.standardize,
            **options,
        )


@documented
class Lasso(_Regressor):
    """The lasso, by `gpureg.lasso`. It minimises `RSS / (2n) + alpha sum|b|`.

    Parameters
    ----------
    alpha : float, default 1.0
        The weight of the penalty, 0 or more.
    fit_intercept : bool, default True
        Whether to fit an intercept.
    standardize : bool, default False
        Whether the penalty is on the coefficients of columns scaled by their standard deviations.
        `coef_` is in the data's units either way.
    {device}

    Attributes
    ----------
    result_ : gpureg.PenalisedFit
        The fit.

    Examples
    --------
    >>> Lasso(alpha=1.25).fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([1.])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        standardize: bool = False,
        device: str | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.device = device

    def _fit(self, X: Array, y: Array, options: dict[str, Any]) -> Any:
        return gr.lasso(X, y, penalty=float(self.alpha), standardize=self.standardize, **options)


@documented
class PCR(_Regressor):
    """Regression on the first principal components, by `gpureg.pcr`.

    Parameters
    ----------
    n_components : int, optional
        How many components to keep. By default all are kept.
    fit_intercept : bool, default True
        Whether to fit an intercept.
    {standardize}
    {device}

    Attributes
    ----------
    result_ : gpureg.ComponentFit
        The fit, with the coefficients for every number of components.

    Examples
    --------
    >>> PCR(1).fit([[0, 0], [1, 1], [2, 2], [3, 3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([1., 1.])
    """

    _fewest_rows = 2

    def __init__(
        self,
        n_components: int | None = None,
        *,
        fit_intercept: bool = True,
        standardize: bool = True,
        device: str | None = None,
    ) -> None:
        self.n_components = n_components
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.device = device

    def _fit(self, X: Array, y: Array, options: dict[str, Any]) -> Any:
        fit = gr.pcr(
            X, y, n_components=self.n_components or 1, standardize=self.standardize, **options
        )
        return fit if self.n_components else fit.with_components(fit.coef_path.shape[0])


@documented
class LogisticRegression(ClassifierMixin, _Estimator):
    """Logistic regression of two classes, by `gpureg.logit`.

    Unlike scikit-learn's, it has no penalty and so no C.

    Parameters
    ----------
    fit_intercept : bool, default True
        Whether to fit an intercept.
    firth : bool, default False
        Whether to apply Firth's correction, whose estimates are finite even under separation.
    cov : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}, default "classical"
        The covariance of the coefficients in `result_`.
    {device}

    Attributes
    ----------
    result_ : gpureg.GeneralisedFit
        The fit with its inference.
    classes_ : array, shape (2,)
        The labels, sorted. The second is modelled.

    Examples
    --------
    >>> model = LogisticRegression().fit([[0], [0], [0], [1], [1], [1]], list('aababb'))
    >>> model.predict_proba([[1]]).round(3)
    array([[0.333, 0.667]])
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        firth: bool = False,
        cov: Cov = "classical",
        device: str | None = None,
    ) -> None:
        self.fit_intercept, self.firth, self.cov, self.device = fit_intercept, firth, cov, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _fit(self, X: Array, y: Array, options: dict[str, Any]) -> Any:
        y = y.compute() if is_lazy(y) else y
        xp = namespace(y) if _is_foreign(y) else np
        if xp is np:
            check_classification_targets(y := np.asarray(y))
        with place_of(y).active():
            classes = xp.sort(xp.unique_values(y))
            events = y == classes[-1]
        if classes.shape[0] != 2:
            raise gr.DataError(
                f"Only binary classification is supported, and y has {classes.shape[0]} class(es)."
            )
        self.classes_ = classes
        try:
            return gr.logit(X, events, firth=self.firth, cov=self.cov, **options)
        except LabelCountError as error:
            raise gr.DataError("Only one class has any weight, and two are needed.") from error

    @property
    def coef_(self) -> Array:
        """The slopes, with shape (1, p). An aliased column has 0."""
        return self._parts()[1][None, :]

    @property
    def intercept_(self) -> Array:
        """The intercept, with shape (1,). It is 0 without `fit_intercept`."""
        return self._parts()[0]

    def decision_function(self, X: Any) -> Array:
        """Compute the linear predictor.

        Parameters
        ----------
        X : array_like or DataFrame, shape (m, p)
            Rows with the fitted columns, all finite.

        Returns
        -------
        array, shape (m,)
            The log-odds of the second class.
        """
        return self._linear(X, scale="link")

    @_beside_x
    def predict_proba(self, X: Any) -> Array:
        """Compute the probability of each class.

        Parameters
        ----------
        X : array_like or DataFrame, shape (m, p)
            Rows with the fitted columns, all finite.

        Returns
        -------
        array, shape (m, 2)
            A column for each of `classes_`.
        """
        linear = self.decision_function(X)
        mean = self.result_._response.family.link.mean
        return namespace(linear).stack([mean(-linear), mean(linear)], axis=1)

    @_beside_x
    def predict_log_proba(self, X: Any) -> Array:
        """Compute the logarithm of each class's probability, without underflow.

        Parameters
        ----------
        X : array_like or DataFrame, shape (m, p)
            Rows with the fitted columns, all finite.

        Returns
        -------
        array, shape (m, 2)
            A column for each of `classes_`.
        """
        linear = self.decision_function(X)
        xp = namespace(linear)
        return -xp.logaddexp(0 * linear[:, None], xp.stack([linear, -linear], axis=1))

    @_beside_x
    def predict(self, X: Any) -> Array:
        """Predict the more probable class.

        Parameters
        ----------
        X : array_like or DataFrame, shape (m, p)
            Rows with the fitted columns, all finite.

        Returns
        -------
        array, shape (m,)
            One of `classes_` for each row.
        """
        positive = self.decision_function(X) > 0
        with (place := place_of(self.classes_)).active():
            return place.xp.take(
                self.classes_, place.xp.astype(place.put(positive), place.xp.int64)
            )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of these rows whose class is predicted rightly.

        Parameters
        ----------
        X : array_like or DataFrame, shape (m, p)
            Rows with the fitted columns, all finite.
        y : array_like, shape (m,)
            Their responses.
        sample_weight : array_like, shape (m,), optional
            The weight of each row in the score.
        """
        from sklearn.metrics import accuracy_score

        y, predicted, weights = _on_host(y, self.predict(X), sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=weights))


@documented
class SubsetSelector(SelectorMixin, _Estimator):
    """A transformer that keeps the columns that `gpureg.select` chooses.

    Parameters
    ----------
    method : {"best", "forward", "backward", "mixed"}, default "best"
        The search: over all subsets, or by steps.
    criterion : {"bic", "aic", "cp", "rsquared_adj", "cv"}, default "bic"
        What chooses among the models that the search finds.
    max_terms : int, optional
        The most columns to keep.
    cv : int, or array_like, shape (n,), default 10
        For the criterion "cv", the number of folds or a label for each row.
    {seed}
    fit_intercept : bool, default True
        Whether to fit an intercept.
    {device}

    Attributes
    ----------
    result_ : gpureg.Selection
        The models that were compared, and the chosen fit.

    Examples
    --------
    >>> X = [[0, 1], [1, 0], [2, 0], [3, 1], [4, 1], [5, 0], [6, 0], [7, 1]]
    >>> y = [1.1, 3.1, 4.9, 6.9, 8.9, 10.9, 13.1, 15.1]
    >>> SubsetSelector().fit(X, y).get_support()
    array([ True, False])
    """

    _fewest_rows = 2

    def __init__(
        self,
        *,
        method: str = "best",
        criterion: str = "bic",
        max_terms: int | None = None,
        cv: Any = 10,
        seed: int = 0,
        fit_intercept: bool = True,
        device: str | None = None,
    ) -> None:
        self.method = method
        self.criterion = criterion
        self.max_terms = max_terms
        self.cv = cv
        self.seed = seed
        self.fit_intercept, self.device = fit_intercept, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any) -> Self:  # type: ignore[override]
        """Choose the columns, keep the search as `result_`, and return this estimator.

        Parameters
        ----------
        X : array_like or DataFrame, shape (n, p)
            The predictors, all finite.
        y : array_like, shape (n,)
            The response.
        """
        # A criterion counts rows, so weights would not act as scikit-learn's repeats do.
        return super().fit(X, y)

    def _fit(self, X: Array, y: Array, options: dict[str, Any]) -> Any:
        own = {
            name: getattr(self, name) for name in ("method", "criterion", "max_terms", "cv", "seed")
        }
        return gr.select(X, y, **own, **options)

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        count, chosen = self.result_._sample.columns.chosen_from
        return np.isin(np.arange(count), chosen)

    @_beside_x
    def transform(self, X: Any) -> Any:
        """Keep only the chosen columns.

        Parameters
        ----------
        X : array_like or DataFrame, shape (m, p)
            Rows with the fitted columns, all finite.

        Returns
        -------
        array
            The m rows, with the chosen columns in their order in X.
        """
        if not _is_foreign(X):
            return super().transform(X)
        check_is_fitted(self)
        place = place_of(self._checked(X))
        return place.xp.take(X, place.put(self.get_support(indices=True)), axis=1)
