"""What the estimators share: checks of their arguments, fitted attributes and prediction."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier
from sklearn.utils import assert_all_finite
from sklearn.utils._param_validation import validate_parameter_constraints
from sklearn.utils.validation import check_is_fitted, validate_data

from gpureg.backend.place import HOST, Array, namespace, place_of, to_host
from gpureg.data.tables.arrays import as_array, as_matrix, as_vector
from gpureg.data.tables.containers import is_lazy
from gpureg.data.tables.sparse import is_sparse
from gpureg.errors import DataError
from gpureg.models.parameters import SHARED, documented
from gpureg.sklearn.rows import Rows, home_of, is_foreign, like_x, on_host, times

Method = TypeVar("Method", bound=Callable[..., Any])

_FORMATS = ("csr", "csc", "coo")

SHARED["fit_X"] = """X : array_like, DataFrame or sparse matrix, shape (n, p)
    The predictors, all finite."""
SHARED["fit_y"] = """y : array_like, shape (n,)
    The response. `LinearRegression`, `Ridge`, `RidgeCV`, `Lasso` and `ElasticNet` also take a
    column for each of several targets."""
SHARED["sample_weight"] = """sample_weight : array_like, shape (n,), optional
    The weight of each row, 0 or more."""
SHARED["new_X"] = """X : array_like, DataFrame or sparse matrix, shape (m, p)
    Rows with the fitted columns, all finite."""
SHARED["scored"] = """y : array_like, shape (m,)
    Their responses.
sample_weight : array_like, shape (m,), optional
    The weight of each row in the score."""
SHARED["fit_intercept"] = """fit_intercept : bool, default True
    Whether to fit an intercept."""
SHARED["no_negative"] = """positive : bool, default False
    Whether to keep every slope at 0 or more."""
SHARED["scaled_penalty"] = """standardize : bool, default False
    Whether the penalty is on the coefficients of columns scaled by their standard deviations.
    `coef_` is in the data's units either way."""
SHARED["no_effect"] = """These steer scikit-learn's solvers, and have no effect here."""


def beside_x(method: Method) -> Method:
    """Run a method with the device of its X made current."""

    @wraps(method)
    def run(self: Any, X: Any, *arguments: Any, **options: Any) -> Any:
        if not is_foreign(X):
            return method(self, X, *arguments, **options)
        with home_of(X).active():
            return method(self, X, *arguments, **options)

    return cast(Method, run)


@contextmanager
def naming_nan(rows: Rows) -> Iterator[None]:
    """Refuse NaN in scikit-learn's words. A fitter's own point to `missing`, which is not here."""
    try:
        yield
    except DataError:
        if not is_foreign(rows.X):
            try:
                assert_all_finite(rows.X, input_name="X")
            except ValueError as error:
                raise DataError(str(error)) from None
        raise


def constraints_of(peer: Any, **own: Any) -> dict[str, Any]:
    """Return the values that scikit-learn's class allows for its parameters, but for our `own`."""
    return {**peer._parameter_constraints, **own}


def _needs_no_check(array: Any, ndim: int, kinds: str = "df") -> bool:
    """scikit-learn's check of a plain array changes nothing, and takes longer than a small fit."""
    plain = type(array) is np.ndarray and array.ndim == ndim and array.dtype.char in kinds
    return plain and len(array) > 1 and array.size > 0


@cache
def _defaults(constructor: Any) -> dict[str, Any]:
    parameters = [*inspect.signature(constructor).parameters.values()][1:]
    return {each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD}


def model_of(result: Any) -> Array:
    """Return a result's intercept, or 0, and slopes. An aliased column has 0, as pipelines need."""
    return with_intercepts(to_host(result.coef), result._sample.columns.intercept)


def with_intercepts(coef: Array, intercept: bool) -> Array:
    coef = np.where(np.isnan(coef), 0.0, coef)
    return coef if intercept else np.concatenate([np.zeros((*coef.shape[:-1], 1)), coef], axis=-1)


class Estimator(BaseEstimator):
    fit_intercept: bool
    device: str | None
    result_: Any
    _parameter_constraints: ClassVar[dict[str, Any]] = {}
    _fewest_rows = 1
    _many_targets = False

    def _fit(self, rows: Rows) -> None:
        raise NotImplementedError

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Store the `locals()` of a constructor."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def _validate_params(self) -> None:
        """Check those that differ from their defaults. All would take as long as a small fit."""
        given = {
            name: value
            for name, default in _defaults(type(self).__init__).items()
            if (value := getattr(self, name)) is not default
        }
        validate_parameter_constraints(self._parameter_constraints, given, type(self).__name__)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._many_targets
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1 had fewer parameters, and read its coefficients from `result_`."""
        super().__setstate__(_defaults(type(self).__init__) | state)
        if "result_" in state and "coef_" not in state and hasattr(self, "_set_models"):
            fit = self.__dict__.pop("_least_norm", None) or self.result_
            self._set_models(model_of(fit)[None, :], fit.coef)

    @documented
    @beside_x
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, keep it as `result_`, and return this estimator.

        Parameters
        ----------
        {fit_X, fit_y, sample_weight}
        """
        with naming_nan(rows := self._rows(X, y, sample_weight)):
            self._fit(rows)
        return self

    def _rows(self, X: Any, y: Any, sample_weight: Any) -> Rows:
        self._validate_params()
        if _needs_no_check(X, 2) and _needs_no_check(y, 1, "dfqlihb?") and len(X) == len(y):
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
        elif is_foreign(X):
            validate_data(self, X, y, skip_check_array=True)
            y = y if hasattr(y, "ndim") and not hasattr(y, "iloc") else np.asarray(y)
        else:
            # The fit finds values that are not finite, and a check here would read X once more.
            X, y = validate_data(
                self, X, on_host(y), accept_sparse=_FORMATS, ensure_all_finite=False,
                y_numeric=not is_classifier(self), multi_output=self._many_targets,
                ensure_min_samples=self._fewest_rows,
            )  # fmt: skip
            y = y.toarray() if is_sparse(y) else y
        if y.ndim == 2 and self._many_targets:
            y = as_array(y, "y")
            if y.shape[0] != X.shape[0] or not bool(namespace(y).all(namespace(y).isfinite(y))):
                raise DataError("y must have a row for each of X, without NaN or infinity.")
        if sample_weight is not None:
            sample_weight = as_vector(sample_weight, "sample_weight", X.shape[0], home_of(X))
            if not bool(namespace(sample_weight).any(sample_weight != 0)):
                raise DataError("sample_weight is zero in every row, so there are no rows to fit.")
        names = getattr(self, "feature_names_in_", None)
        names = None if names is None or "Intercept" in names else names
        return Rows(X, y, sample_weight, bool(self.fit_intercept), names, self.device)

    def _checked(self, X: Any, *, finite: bool = True) -> Array:
        if is_foreign(X) or (not finite and _needs_no_check(X, 2)):
            X = X if is_sparse(X) or is_lazy(X) else as_matrix(X, "new")
            return validate_data(self, X, reset=False, skip_check_array=True)
        return validate_data(self, X, reset=False, accept_sparse=_FORMATS, ensure_all_finite=finite)


class LinearModel(Estimator):
    """An estimator that predicts from `coef_` and `intercept_`, which a user may change."""

    coef_: Array
    intercept_: Any

    @beside_x
    def _linear(self, X: Any) -> Array:
        check_is_fitted(self, "coef_")
        checked, coef, intercept = self._checked(X, finite=False), self.coef_, self.intercept_
        coef = coef.toarray() if is_sparse(coef) else coef
        with np.errstate(all="ignore"):
            linear = times(checked, coef.T if coef.ndim == 2 else coef)
            # Values that are not finite show here, and a check would read X again.
            if not is_foreign(checked) and not np.isfinite(linear.sum()):
                self._checked(X)
        if not np.isscalar(intercept):
            intercept = (HOST if is_lazy(linear) else place_of(linear)).put(intercept)
        return linear + (intercept.item() if isinstance(intercept, np.generic) else intercept)


class Regressor(RegressorMixin, LinearModel):
    def _set_models(self, models: Array, X: Any, *, by_target: bool = False) -> None:
        """Keep a row of an intercept and slopes for each target, in scikit-learn's shapes."""
        self.coef_ = like_x(models[0, 1:] if len(models) == 1 else models[:, 1:], X)
        if not self.fit_intercept:
            self.intercept_ = 0.0
        elif by_target:
            self.intercept_ = like_x(models[:, 0], X)
        else:
            self.intercept_ = to_host(like_x(models[:1, 0], X))[0]

    def _set_results(self, results: list[Any], rows: Rows) -> None:
        self.result_ = results[0] if len(results) == 1 else None
        models = np.array([model_of(result) for result in results])
        self._set_models(models, rows.X, by_target=rows.y.ndim == 2)

    @documented
    def predict(self, X: Any) -> Array:
        """Predict the response.

        Parameters
        ----------
        {new_X}

        Returns
        -------
        array, shape (m,) or (m, targets)
            The mean for each row.
        """
        return self._linear(X)

    @documented
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R-squared of the predictions for these rows.

        Parameters
        ----------
        {new_X, scored}
        """
        from sklearn.metrics import r2_score

        y, predicted, weights = map(on_host, (y, self.predict(X), sample_weight))
        return float(r2_score(y, predicted, sample_weight=weights))
