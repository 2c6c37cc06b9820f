"""Logistic regression of two classes or more, with a penalty if one is asked for."""

from typing import Any

import numpy as np
from sklearn import linear_model

import gpureg as gr
from gpureg.backend.place import to_host
from gpureg.data.tables.table import MOST_COLUMNS
from gpureg.errors import DataError, check_choice
from gpureg.models.parameters import Cov, documented
from gpureg.sklearn.base import constraints_of, model_of, with_intercepts
from gpureg.sklearn.classifier import Classifier, Path, penalised_path
from gpureg.sklearn.rows import Rows

# scikit-learn's default is "deprecated", which means what "auto" does.
PENALTIES = ("auto", "l2", "l1", "elasticnet", None, "deprecated")


@documented
class LogisticRegression(Classifier):
    """Logistic regression, which for more than two classes is multinomial.

    It minimises `C sum(-log p(y)) + l1_ratio sum|b| + (1 - l1_ratio) sum(b^2) / 2`. Unlike
    scikit-learn's, it has no penalty unless `penalty`, `C`, `alpha` or `l1_ratio` asks for one.
    The intercept never has one, whatever the `solver`.

    Parameters
    ----------
    penalty : {"auto", "l2", "l1", "elasticnet", None}, default "auto"
        The kind of penalty. By default `C` and `l1_ratio` say it.
    C : float, optional
        The inverse of the penalty's weight. It is 1 if only `penalty` or `l1_ratio` is given.
    alpha : float, optional
        The penalty's weight, 1 / `C`, as scikit-learn takes it from version 1.10.
    l1_ratio : float, optional
        The lasso's share of the penalty, from 0 to 1. By default it is 0.
    {fit_intercept, class_weight}
    firth : bool, default False
        Whether to apply Firth's correction, whose estimates are finite even under separation. It
        is for two classes and no penalty.
    cov : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}, default "classical"
        Without a penalty, the covariance of the coefficients in `result_`.
    {device}
    dual, tol, intercept_scaling, random_state, solver, max_iter, verbose, warm_start, n_jobs
        {no_effect}

    Attributes
    ----------
    {class_attributes}
    n_iter_ : array, shape (1,)
        Newton's steps, or 1 where the fitter does not count them.
    result_ : result of gpureg.logit, gpureg.multinomial or gpureg.elastic_net
        The fit, which has inference if there is no penalty. It models the numbers of `classes_`.
        It is None for more than two classes and a penalty.

    Examples
    --------
    >>> model = LogisticRegression().fit([[0], [0], [0], [1], [1], [1]], list('aababb'))
    >>> model.predict_proba([[1]]).round(3)
    array([[0.333, 0.667]])
    """

    _parameter_constraints = constraints_of(
        linear_model.LogisticRegression,
        penalty="no_validation",
        alpha=linear_model.Lasso._parameter_constraints["alpha"],
    )
    penalty: str | None
    C: float | None
    alpha: float | None
    l1_ratio: float | None
    firth: bool
    cov: Cov

    def __init__(
        self, penalty: str | None = "auto", *, C: float | None = None, alpha: float | None = None,
        l1_ratio: float | None = None, fit_intercept: bool = True, class_weight: Any = None,
        firth: bool = False, cov: Cov = "classical", device: str | None = None,
        dual: bool = False, tol: float = 1e-4, intercept_scaling: float = 1,
        random_state: Any = None, solver: str = "lbfgs", max_iter: int = 100, verbose: int = 0,
        warm_start: bool = False, n_jobs: int | None = None,
    ) -> None:  # fmt: skip
        self._keep(locals())

    def _strength(self) -> tuple[float, float]:
        """Return C, which is infinite without a penalty, and the lasso's share."""
        check_choice("penalty", self.penalty, PENALTIES)
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise DataError('penalty="elasticnet" needs an l1_ratio.')
        C = None if isinstance(self.C, str) else self.C
        if self.alpha is not None:
            if C is not None:
                raise DataError("alpha is 1 / C. Pass only one of them.")
            C = 1 / self.alpha if self.alpha else np.inf
        is_plain = self.penalty in ("auto", "deprecated") and self.C is C is self.l1_ratio is None
        if is_plain or self.penalty is None:
            return np.inf, 0.0
        return C or 1.0, {"l1": 1.0, "l2": 0.0}.get(self.penalty, float(self.l1_ratio or 0))

    def _fit(self, rows: Rows) -> None:
        (C, l1_ratio), rows = self._strength(), self._coded(rows)
        n_classes = self.classes_.shape[0]
        if self.firth and (n_classes > 2 or np.isfinite(C)):
            raise DataError("firth is for two classes and no penalty.")
        if np.isinf(C) and rows.X.shape[1] >= MOST_COLUMNS:
            raise DataError(
                f"X has {rows.X.shape[1]:,} columns, and without a penalty the limit is "
                f"{MOST_COLUMNS - 1:,}. Pass C=1.0, which is scikit-learn's default."
            )
        if np.isfinite(C):
            path = penalised_path(rows, n_classes, np.array([C], dtype=float), l1_ratio)
        else:
            path = self._binary(rows) if n_classes == 2 else self._multinomial(rows, n_classes)
        self._set_models(path.models[0], rows.X)
        self.result_, self.n_iter_ = path.result, path.steps.astype(np.int32)

    def _binary(self, rows: Rows) -> Path:
        fit = gr.logit(rows.X, rows.y == 1, firth=self.firth, cov=self.cov, **rows.options)
        return Path(model_of(fit)[None, None, :], np.array([fit.iterations]), fit)

    def _multinomial(self, rows: Rows, n_classes: int) -> Path:
        if not np.bincount(rows.y, rows.host_weights()).all():
            # A class without weight has no finite estimate, and so no inference.
            return penalised_path(rows, n_classes, np.array([np.inf]), 0.0)
        fit = gr.multinomial(rows.X, rows.y, cov=self.cov, **rows.options)
        models = with_intercepts(to_host(fit.coef).T, rows.intercept)
        models = np.vstack([np.zeros(models.shape[1]), models])
        return Path((models - models.mean(axis=0))[None], np.ones(1), fit)
