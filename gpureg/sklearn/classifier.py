"""What the logistic classifiers share: their classes, the penalised fits and prediction."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

import gpureg as gr
from gpureg.backend.place import HOST, Array, namespace, place_of, to_host
from gpureg.data.tables.arrays import computed
from gpureg.data.tables.sparse import is_sparse
from gpureg.errors import DataError
from gpureg.models.parameters import SHARED, documented
from gpureg.search.penalised.softmax import softmax_path
from gpureg.sklearn.base import LinearModel, beside_x, with_intercepts
from gpureg.sklearn.lasso import sparse_like_sklearn
from gpureg.sklearn.rows import Rows, is_foreign, like_x, on_host

SHARED["class_weight"] = """class_weight : dict or "balanced", optional
    What multiplies the weights of each class's rows. "balanced" gives all the same total."""
SHARED["class_attributes"] = """classes_ : array, shape (classes,)
    The labels, sorted. Of two, the second is modelled.
coef_, intercept_ : array
    The slopes, shape (1, p) for two classes and (classes, p) for more, and the intercepts."""


class Path(NamedTuple):
    """For each C, the `models`, with a row for each class or one for two, and their `steps`."""

    models: Array
    steps: Array
    result: Any = None


def penalised_path(rows: Rows, n_classes: int, Cs: Array, l1_ratio: float) -> Path:
    """Minimise C sum(w loss) + the elastic net's penalty. `rows.y` has the classes' numbers."""
    penalties = 1 / (Cs * rows.total_weight)
    falling, places = np.unique(-penalties, return_inverse=True)
    if n_classes == 2 and (
        rows.weights is None or np.bincount(rows.y, rows.host_weights(), 2).all()
    ):
        penalty = -falling if len(falling) > 1 else -falling[0]
        fit = gr.elastic_net(
            rows.X, rows.y, family="binomial", penalty=penalty, l1_ratio=l1_ratio,
            standardize=False, cv=None, **rows.options,
        )  # fmt: skip
        models = with_intercepts(to_host(fit.coef_path), rows.intercept)[places, None, :]
        return Path(models, np.ones(len(Cs), dtype=int), fit)
    # Two classes share their difference equally, which halves the sum of its squares.
    ridge = (1 - l1_ratio) * (2 if n_classes == 2 else 1)
    with (opened := rows.opened()).active():
        design = opened.settled()
    total = l1_ratio + ridge
    models, steps = softmax_path(design, n_classes, -falling * total, l1_ratio / total)
    return Path((np.diff(models, axis=1) if n_classes == 2 else models)[places], steps[places])


def _classes(y: Array) -> tuple[Array, Array]:
    """Return the sorted labels, and each row's number among them."""
    if y.dtype.kind in "biuf" and y.ndim == 1 and len(y):
        # Two whole numbers need neither a sort nor scikit-learn's check, which sorts again.
        ends = np.array([y.min(), y.max()])
        is_last = y == ends[1]
        is_whole = all(float(end).is_integer() for end in ends)
        if is_whole and (is_last ^ (y == ends[0])).all():
            return ends, is_last.view(np.int8)
    check_classification_targets(y)
    return np.unique(y, return_inverse=True)


class Classifier(ClassifierMixin, LinearModel):
    class_weight: Any
    classes_: Array

    def _coded(self, rows: Rows) -> Rows:
        """Find the classes, and return the rows with their numbers and with `class_weight`."""
        given = computed(rows.y)
        y = np.ravel(on_host(given)) if given.shape[1:] == (1,) else np.asarray(on_host(given))
        classes, codes = _classes(y)
        if len(classes) < 2:
            raise DataError("y has only one class, and at least two are needed.")
        if codes.shape != rows.X.shape[:1]:
            raise DataError(f"y has shape {y.shape}, but X has {rows.X.shape[0]:,} rows.")
        self.classes_ = place_of(given).put(classes) if is_foreign(given) else classes
        weights = rows.weights
        if self.class_weight is not None:
            weights = rows.host_weights()
            weights = weights * compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )[codes]  # fmt: skip
        if weights is not None and len(np.unique(codes[to_host(weights) != 0])) < 2:
            raise DataError("Only one class has any weight, and two are needed.")
        return replace(rows, y=codes, weights=weights)

    def _set_models(self, models: Array, X: Any) -> None:
        self.coef_, self.intercept_ = like_x(models[:, 1:], X), like_x(models[:, 0], X)

    @documented
    def decision_function(self, X: Any) -> Array:
        """Compute the linear predictor.

        Parameters
        ----------
        {new_X}

        Returns
        -------
        array, shape (m,) or (m, classes)
            The log-odds of the second of two classes, or else a score for each.
        """
        linear = self._linear(X)
        return linear[:, 0] if linear.shape[1:] == (1,) else linear

    @documented
    @beside_x
    def predict_log_proba(self, X: Any) -> Array:
        """Compute the logarithm of each class's probability, without underflow.

        Parameters
        ----------
        {new_X}

        Returns
        -------
        array, shape (m, classes)
            A column for each of `classes_`.
        """
        linear = self.decision_function(X)
        xp = namespace(linear)
        if linear.ndim == 1:
            return -xp.logaddexp(0 * linear[:, None], xp.stack([linear, -linear], axis=1))
        linear = linear - xp.max(linear, axis=1, keepdims=True)
        return linear - xp.log(xp.sum(xp.exp(linear), axis=1, keepdims=True))

    @documented
    @beside_x
    def predict_proba(self, X: Any) -> Array:
        """Compute the probability of each class.

        Parameters
        ----------
        {new_X}

        Returns
        -------
        array, shape (m, classes)
            A column for each of `classes_`.
        """
        logs = self.predict_log_proba(X)
        return namespace(logs).exp(logs)

    @documented
    @beside_x
    def predict(self, X: Any) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        {new_X}

        Returns
        -------
        array, shape (m,)
            One of `classes_` for each row.
        """
        linear = computed(self.decision_function(X))
        numbers = linear > 0 if linear.ndim == 1 else namespace(linear).argmax(linear, axis=1)
        place = place_of(self.classes_) if is_foreign(self.classes_) else HOST
        with place.active():
            return place.xp.take(self.classes_, place.xp.astype(place.put(numbers), place.xp.int64))

    @documented
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of these rows whose class is predicted rightly.

        Parameters
        ----------
        {new_X, scored}
        """
        from sklearn.metrics import accuracy_score

        y, predicted, weights = map(on_host, (y, self.predict(X), sample_weight))
        return float(accuracy_score(y, predicted, sample_weight=weights))

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse matrix, and return this estimator."""
        check_is_fitted(self, "coef_")
        self.coef_ = self.coef_ if is_sparse(self.coef_) else sparse_like_sklearn(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as an array again, and return this estimator."""
        check_is_fitted(self, "coef_")
        self.coef_ = self.coef_.toarray() if is_sparse(self.coef_) else self.coef_
        return self
