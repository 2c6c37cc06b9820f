"""Fewer columns: principal components, and the selection of a subset."""

from typing import Any, Self

import numpy as np
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted

import gpureg as gr
from gpureg.backend.place import Array, place_of
from gpureg.data.tables.sparse import is_sparse
from gpureg.models.parameters import documented
from gpureg.sklearn.base import Estimator, Regressor, beside_x
from gpureg.sklearn.rows import Rows, is_foreign, scorable


@documented
class PCR(Regressor):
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

    def _fit(self, rows: Rows) -> None:
        own: dict[str, Any] = {
            "n_components": 1 if self.n_components is None else self.n_components,
            "standardize": self.standardize,
        }
        fit = gr.pcr(rows.X, rows.y, **own, **rows.options)
        fit = fit if self.n_components else fit.with_components(fit.coef_path.shape[0])
        self._set_results([fit], rows)


@documented
class SubsetSelector(SelectorMixin, Estimator):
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

    def _fit(self, rows: Rows) -> None:
        own = {
            name: getattr(self, name) for name in ("method", "criterion", "max_terms", "cv", "seed")
        }
        self.result_ = gr.select(rows.X, rows.y, **own, **rows.options)

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        count, chosen = self.result_._sample.columns.chosen_from
        return np.isin(np.arange(count), chosen)

    @beside_x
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
        if is_sparse(X) or not is_foreign(X):
            return super().transform(scorable(X))
        check_is_fitted(self)
        place = place_of(self._checked(X))
        return place.xp.take(X, place.put(self.get_support(indices=True)), axis=1)
