"""Logistic regression under the penalty that cross-validation chooses."""

from copy import copy
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn import linear_model
from sklearn.utils.metadata_routing import UNUSED

from gpureg.backend.place import Array
from gpureg.errors import DataError, check_choice
from gpureg.models.parameters import documented
from gpureg.sklearn.base import constraints_of
from gpureg.sklearn.classifier import Classifier, penalised_path
from gpureg.sklearn.folds import Metadata, Validated
from gpureg.sklearn.logistic import PENALTIES, LogisticRegression
from gpureg.sklearn.ridge import checked_alphas
from gpureg.sklearn.rows import Rows, on_host, scorable

# From version 1.10, class weights count in the folds' scores, and attributes are not by class.
_IS_NEWER = "alphas" in linear_model.LogisticRegressionCV._parameter_constraints


def _inverse(values: Array) -> Array:
    with np.errstate(divide="ignore"):
        return 1 / values


@documented
class LogisticRegressionCV(Validated, Classifier):
    """Penalised logistic regression whose `C` and `l1_ratio` have the best mean score over folds.

    Parameters
    ----------
    Cs : int or array_like, default 10
        The values of `C` to try, or how many from 1e-4 to 1e4 in equal ratios.
    alphas : int or array_like, optional
        Their inverses instead, as scikit-learn takes them from version 1.10.
    l1_ratios : array_like, optional
        The lasso's shares of the penalty to try. By default there is only 0.
    penalty : {"auto", "l2", "l1", "elasticnet"}, default "auto"
        The kind of penalty. By default `l1_ratios` say it.
    {splitter}
    scoring : str or callable, optional
        What to maximise, and what `score` returns. By default it is the accuracy.
    refit : bool, default True
        Whether to fit all the rows. Otherwise the folds' own best models are averaged.
    {fit_intercept, class_weight}
    use_legacy_attributes : bool, optional
        Whether the attributes have the shapes of scikit-learn up to 1.9, with an entry for each
        modelled class, or the shapes below. By default they are as in the installed version.
    {device}
    dual, solver, tol, max_iter, n_jobs, verbose, intercept_scaling, random_state
        {no_effect}

    Attributes
    ----------
    {class_attributes}
    C_, alpha_, l1_ratio_ : float
        The chosen penalty.
    Cs_, alphas_, l1_ratios_ : array
        All that were tried.
    scores_, n_iter_ : array, shape (folds, ratios, Cs)
        Each fit's score, and its steps as in `LogisticRegression`.
    coefs_paths_ : array, shape (folds, ratios, Cs, modelled classes, p + 1)
        Each fit's slopes, and then its intercept if there is one.
    result_ : gpureg.PenalisedFit
        The fit to all the rows. It is None for more than two classes, or without `refit`.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5], [6], [7]], [0, 0, 0, 1, 0, 1, 1, 1]
    >>> LogisticRegressionCV(Cs=[0.1, 1], cv=2).fit(X, y).predict([[1], [6]])
    array([0, 1])
    """

    __metadata_request__score: ClassVar = {"sample_weight": UNUSED}
    _parameter_constraints = constraints_of(
        linear_model.LogisticRegressionCV, penalty="no_validation", l1_ratios="no_validation",
        alphas=linear_model.LogisticRegressionCV._parameter_constraints["Cs"],
    )  # fmt: skip
    _default_scoring, _fewest_rows = "accuracy", 2
    Cs: Any
    alphas: Any
    l1_ratios: Any
    penalty: str
    refit: bool
    # Their types depend on `use_legacy_attributes`.
    C_: Any
    alpha_: Any
    l1_ratio_: Any
    scores_: Any
    coefs_paths_: Any
    use_legacy_attributes: bool | None

    def __init__(
        self, *, Cs: Any = 10, alphas: Any = None, l1_ratios: Any = None, penalty: str = "auto",
        cv: Any = None, scoring: Any = None, refit: bool = True, fit_intercept: bool = True,
        class_weight: Any = None, use_legacy_attributes: bool | None = None,
        device: str | None = None, dual: bool = False, solver: str = "lbfgs", tol: float = 1e-4,
        max_iter: int = 100, n_jobs: int | None = None, verbose: int = 0,
        intercept_scaling: float = 1.0, random_state: Any = None,
    ) -> None:  # fmt: skip
        self._keep(locals())

    def _Cs(self) -> Array:
        Cs = 10 if isinstance(self.Cs, str) else self.Cs
        if self.alphas is not None and not (isinstance(Cs, Integral) and Cs == 10):
            raise DataError("alphas are 1 / Cs. Pass only one of them.")
        if isinstance(given := Cs if self.alphas is None else self.alphas, Integral):
            return np.logspace(-4, 4, given)
        Cs = np.ravel(Cs) if self.alphas is None else _inverse(checked_alphas(given, zero=True))
        if not (len(Cs) and (Cs > 0).all()):
            raise DataError("Cs must hold at least one value, and only positive ones.")
        return Cs

    def _grid(self) -> tuple[Array, Array, bool]:
        """Return the values of C, the lasso's shares, and whether those were given."""
        check_choice("penalty", self.penalty, tuple(filter(None, PENALTIES)))
        Cs = self._Cs()
        if self.l1_ratios is None or isinstance(self.l1_ratios, str):
            if self.penalty == "elasticnet":
                raise DataError('penalty="elasticnet" needs l1_ratios.')
            return Cs, np.array([1.0 * (self.penalty == "l1")]), False
        ratios = np.ravel(self.l1_ratios).astype(float)
        if not (len(ratios) and ((ratios >= 0) & (ratios <= 1)).all()):
            raise DataError("l1_ratios must hold at least one number, and only such from 0 to 1.")
        fixed = {"l1": np.ones(1), "l2": np.zeros(1)}
        return Cs, fixed.get(self.penalty, ratios), True

    def _validate(self, rows: Rows, metadata: Metadata) -> None:
        self.Cs_, self.l1_ratios_, has_ratios = self._grid()
        coded, paths, scores = self._coded(rows), [], []
        n_classes, model = self.classes_.shape[0], LogisticRegression()
        model.classes_ = on_host(self.classes_)
        if _IS_NEWER and self.class_weight is not None:
            metadata = self._weighted(metadata, coded.host_weights())

        def scored(models: Array, score: Any) -> float:
            model._set_models(models, models)
            return score(model)

        for train, test in self._splits(rows, metadata):
            own, score = coded.training(train), self._fold_scorer(rows, test, metadata)
            paths.append([penalised_path(own, n_classes, self.Cs_, r) for r in self.l1_ratios_])
            scores.append([[scored(each, score) for each in path.models] for path in paths[-1]])
        models = np.array([[path.models for path in fold] for fold in paths])
        self.n_iter_ = np.array([[path.steps for path in fold] for fold in paths])
        self.scores_ = np.array(scores)
        self.coefs_paths_ = np.roll(models, -1, axis=-1) if rows.intercept else models[..., 1:]

        # Among equal scores the first C wins, and then the first ratio.
        table = self.scores_.sum(axis=0, keepdims=True) if self.refit else self.scores_
        best = np.argmax(table.mT.reshape(len(table), -1), axis=1)
        at_C, at_ratio = np.divmod(best, len(self.l1_ratios_))
        self.alphas_, self.l1_ratio_ = _inverse(self.Cs_), float(self.l1_ratios_[at_ratio].mean())
        # The folds' choices are averaged in the form in which they were given.
        mean = self.Cs_[at_C].mean() if self.alphas is None else _inverse(self.alphas_[at_C].mean())
        self.C_, self.alpha_ = float(mean), float(_inverse(mean))
        if self.refit:
            path = penalised_path(coded, n_classes, np.array([self.C_]), self.l1_ratio_)
            self.result_, chosen = path.result, path.models[0]
        else:
            self.result_, chosen = None, models[np.arange(len(best)), at_ratio, at_C].mean(axis=0)
        self._set_models(chosen, rows.X)
        legacy = self.use_legacy_attributes
        if legacy if isinstance(legacy, bool | np.bool_) else not _IS_NEWER:
            self._repeat_for_classes(has_ratios)

    def _repeat_for_classes(self, has_ratios: bool) -> None:
        def arranged(values: Array) -> Array:
            return values.swapaxes(1, 2) if has_ratios else values[:, 0]

        classes = on_host(self.classes_)[-self.coef_.shape[0] :]
        for name in "C_", "alpha_", "l1_ratio_":
            setattr(self, name, np.full(len(classes), getattr(self, name)))
        self.n_iter_ = arranged(self.n_iter_)[None]
        self.scores_ = {label: arranged(self.scores_).copy() for label in classes}
        self.coefs_paths_ = {
            label: arranged(self.coefs_paths_[..., k, :]) for k, label in enumerate(classes)
        }

    @documented
    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """Return the `scoring` of the predictions for these rows.

        Parameters
        ----------
        {new_X, scored}
        **params
            Metadata for the scorer, if scikit-learn's routing is enabled.
        """
        if not (self._has_scoring() or params):
            return super().score(X, y, sample_weight)
        metadata, own = self._metadata("score", on_host(sample_weight), params), copy(self)
        own.classes_ = on_host(self.classes_)
        return float(self._scorer()(own, scorable(X), on_host(y), **metadata.score))
