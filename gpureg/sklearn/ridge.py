"""Ridge regression, whose `alpha` stands beside the sum of squares and not their mean."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_scalar

import gpureg as gr
from gpureg.backend.place import Array, namespace, to_host
from gpureg.data.tables.table import MOST_COLUMNS
from gpureg.errors import DataError
from gpureg.linalg.moments import check_size
from gpureg.models.parameters import documented
from gpureg.search.penalised.many_ridge import RidgeBasis, ridge_basis
from gpureg.sklearn.base import Regressor, constraints_of, model_of
from gpureg.sklearn.folds import Metadata, Validated
from gpureg.sklearn.rows import Rows, host_sparse, like_x, on_host


def ridge_models(
    rows: Rows, alphas: Array, *, positive: bool = False, standardize: bool = False
) -> tuple[Any, Array]:
    """Return the result, if there is one target, and the model of each under its own alpha."""
    targets = rows.each_target()
    if len(targets) > 1 and not (positive or standardize or rows.needs_descent):
        return None, np.column_stack(_basis(rows).models(alphas))
    options: dict[str, Any] = rows.options | {"positive": positive, "standardize": standardize}
    results = [
        gr.ridge(rows.X, each.y, penalty=alpha / rows.total_weight, **options)
        for each, alpha in zip(targets, alphas, strict=True)
    ]
    return results[0] if len(results) == 1 else None, np.array([*map(model_of, results)])


def _basis(rows: Rows) -> RidgeBasis:
    y = rows.y if rows.y.ndim == 2 else rows.y[:, None]
    return ridge_basis(rows.opened(), y)


@documented
class Ridge(Regressor):
    """Ridge regression, by `gpureg.ridge`. It minimises `RSS + alpha sum(b^2)`.

    Parameters
    ----------
    alpha : float or array_like, shape (targets,), default 1.0
        The weight of the penalty, 0 or more.
    {fit_intercept, no_negative, scaled_penalty, device}
    copy_X, max_iter, tol, solver, random_state
        {no_effect}

    Attributes
    ----------
    coef_, intercept_ : array
        The slopes, shape (p,) or (targets, p), and the intercept.
    n_iter_, solver_
        1 for each target, since each is solved directly, and the `solver` that was asked for.
    result_ : gpureg.PenalisedFit
        The fit, or None for several targets. Its `penalty` is `alpha` over the sum of the weights.

    Examples
    --------
    >>> Ridge(alpha=5).fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).coef_.round(3)
    array([1.])
    """

    _parameter_constraints = constraints_of(linear_model.Ridge)
    _many_targets = True
    alpha: Any
    positive: bool
    standardize: bool
    solver: str

    def __init__(
        self, alpha: Any = 1.0, *, fit_intercept: bool = True, positive: bool = False,
        standardize: bool = False, device: str | None = None, copy_X: bool = True,
        max_iter: int | None = None, tol: float = 1e-4, solver: str = "auto",
        random_state: Any = None,
    ) -> None:  # fmt: skip
        self._keep(locals())

    def _fit(self, rows: Rows) -> None:
        alphas, count = np.ravel(on_host(self.alpha)).astype(float), len(rows.each_target())
        if len(alphas) not in (1, count) or not (alphas >= 0).all():
            raise DataError(
                f"alpha must be one number of 0 or more, or {count}: one for each target."
            )
        self.result_, models = ridge_models(
            rows, np.broadcast_to(alphas, count), positive=self.positive,
            standardize=self.standardize,
        )  # fmt: skip
        self._set_models(models, rows.X, by_target=rows.y.ndim == 2)
        self.n_iter_, self.solver_ = np.ones(count, dtype=np.int32), self.solver


class _Predicted(RegressorMixin, BaseEstimator):
    """Hands a scorer predictions that are made already."""

    def predict(self, X: Array) -> Array:
        return X


@documented
class RidgeCV(Validated, Regressor):
    """Ridge regression whose `alpha` is chosen by leaving out each row, or by folds.

    Parameters
    ----------
    alphas : array_like, default (0.1, 1.0, 10.0)
        The penalties to try, as in `Ridge`. Without `cv` they must be above 0.
    {fit_intercept}
    scoring : str or callable, optional
        What to maximise. By default it is minus the mean squared error, or R-squared with `cv`.
    cv : int, splitter or iterable of (train, test), optional
        The folds. By default each row is left out in turn, in closed form.
    store_cv_results : bool, default False
        Whether to keep `cv_results_`. It needs `cv=None`.
    alpha_per_target : bool, default False
        Whether each target has its own penalty. It needs `cv=None`.
    {device}
    gcv_mode
        This steers scikit-learn's solver, and has no effect here.

    Attributes
    ----------
    coef_, intercept_ : array
        The slopes, shape (p,) or (targets, p), and the intercept.
    alpha_, best_score_ : float or array, shape (targets,)
        The chosen penalty and its score.
    cv_results_ : array, shape (n, alphas) or (n, targets, alphas)
        Each row's weighted squared error when it is left out or, with `scoring`, its prediction.
    result_ : gpureg.PenalisedFit
        The fit under `alpha_`, or None for several targets.

    Examples
    --------
    >>> RidgeCV([0.01, 1, 100]).fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).alpha_
    0.01
    """

    _parameter_constraints = constraints_of(linear_model.RidgeCV)
    _many_targets, _fewest_rows = True, 2
    alphas: Any
    store_cv_results: bool
    alpha_per_target: bool

    def __init__(
        self, alphas: Any = (0.1, 1.0, 10.0), *, fit_intercept: bool = True, scoring: Any = None,
        cv: Any = None, store_cv_results: bool = False, alpha_per_target: bool = False,
        device: str | None = None, gcv_mode: str | None = None,
    ) -> None:  # fmt: skip
        self._keep(locals())

    def _validate(self, rows: Rows, metadata: Metadata) -> None:
        given = [self.alphas] if np.ndim(self.alphas) == 0 else self.alphas
        alphas, count = checked_alphas(given, zero=self.cv is not None), len(rows.each_target())
        for name in ("store_cv_results", "alpha_per_target"):
            if self.cv is not None and getattr(self, name):
                raise DataError(f"cv!=None and {name}=True are incompatible: it needs cv=None.")
        scores = (self._one_out if self.cv is None else self._by_folds)(rows, alphas, metadata)
        best = np.argmax(np.nan_to_num(scores, nan=-np.inf), axis=-1)
        chosen, score = alphas[best], scores[np.arange(len(scores)), best]
        self.alpha_ = chosen if len(scores) > 1 else float(chosen[0])
        self.best_score_ = score if len(scores) > 1 else float(score[0])
        self.result_, models = ridge_models(rows, np.broadcast_to(chosen, count))
        self._set_models(models, rows.X, by_target=rows.y.ndim == 2)

    def _one_out(self, rows: Rows, alphas: Array, metadata: Metadata) -> Array:
        """Return the score of each alpha: in one row, or in one for each target."""
        if min(rows.X.shape) >= MOST_COLUMNS:
            raise DataError(
                f"To leave out each row, X must have fewer than {MOST_COLUMNS:,} rows or columns. "
                "Pass a number of folds, such as cv=5."
            )
        basis, n_rows = _basis(_narrowed(rows)), rows.X.shape[0]
        if not (self._has_scoring() or self.store_cv_results):
            totals = basis.left_out(alphas, lambda w, e: namespace(e).tensordot(w, e * e, axes=1))
            return self._pooled(-to_host(totals) / n_rows)
        errors = np.concatenate(basis.left_out(alphas, lambda _, e: [to_host(e)], list.__add__))
        y = np.reshape(on_host(rows.y), (n_rows, -1))
        if self._has_scoring():
            kept, scorer = y[:, :, None] - errors, self._scorer()
            parts = (
                range(y.shape[1]) if self.alpha_per_target or rows.y.ndim == 1 else [slice(None)]
            )
            each = np.moveaxis(kept, 2, 0)
            scores = np.array([
                [scorer(_Predicted(), own[:, j], y[:, j], **metadata.score) for own in each]
                for j in parts
            ])  # fmt: skip
        else:
            kept = rows.host_weights()[:, None, None] * errors**2
            scores = self._pooled(-kept.mean(axis=0))
        if self.store_cv_results:
            self.cv_results_ = like_x(kept if rows.y.ndim == 2 else kept[:, 0], rows.X)
        return scores

    def _pooled(self, scores: Array) -> Array:
        return scores if self.alpha_per_target else scores.mean(axis=0, keepdims=True)

    def _by_folds(self, rows: Rows, alphas: Array, metadata: Metadata) -> Array:
        scores: list[list[float]] = []
        model, count = Ridge(fit_intercept=self.fit_intercept), len(rows.each_target())
        for train, test in self._splits(rows, metadata):
            own, score = rows.training(train), self._fold_scorer(rows, test, metadata)
            basis = None if rows.needs_descent else _basis(own)
            scores.append([])
            for alpha in alphas:
                if basis is None:
                    models = ridge_models(own, np.full(count, alpha))[1]
                else:
                    models = np.column_stack(basis.models(alpha))
                model._set_models(models, models, by_target=rows.y.ndim == 2)
                scores[-1].append(score(model))
        return np.mean(scores, axis=0, keepdims=True)


def checked_alphas(given: Any, *, zero: bool) -> Array:
    given = on_host(given)
    for number, alpha in enumerate(given):
        bounds = "left" if zero else "neither"
        check_scalar(alpha, f"alphas[{number}]", Real, min_val=0.0, include_boundaries=bounds)
    if not len(given) or not np.isfinite(given).all():
        raise DataError("alphas must hold at least one penalty, and only finite ones.")
    return np.array(given, dtype=float)


def _narrowed(rows: Rows) -> Rows:
    """Replace wide sparse rows by n dense columns with the same products of one row and another.

    Ridge's predictions depend on nothing else. Full columns are centred first, to keep digits.
    """
    if not rows.is_wide_and_sparse:
        return rows
    check_size(rows.X.shape[0])
    X = host_sparse(rows.X)
    if not np.isfinite(X.data).all():
        rows.opened().settled()
    is_full = np.bincount(X.indices, minlength=X.shape[1]) > X.shape[0] / 2
    full, rest = X[:, is_full].toarray(), X[:, ~is_full]
    full -= rows.intercept * full.mean(axis=0)
    squares, vectors = np.linalg.eigh((rest @ rest.T).toarray() + full @ full.T)
    squares[squares <= 1e-15 * len(squares) * squares[-1]] = 0.0
    return replace(rows, X=vectors * np.sqrt(squares), names=None)
