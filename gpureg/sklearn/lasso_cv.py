"""The lasso and the elastic net, under the penalty that cross-validation chooses."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import linear_model

from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError, FitWarning
from gpureg.models.parameters import SHARED, documented
from gpureg.sklearn.base import constraints_of
from gpureg.sklearn.folds import Metadata, Validated
from gpureg.sklearn.lasso import Net
from gpureg.sklearn.ridge import checked_alphas
from gpureg.sklearn.rows import Rows, on_host

_SMALLEST_ALPHA = 1e-15

SHARED["alpha_grid"] = """alphas : int or array_like, default 100
    The penalties to try, or how many, from the least that leaves no slope.
eps : float, default 0.001
    The ratio of the last of those to the first.
n_alphas : int, optional
    The number of penalties, as scikit-learn took it before version 1.7."""


class _ValidatedNet(Validated, Net):
    _fewest_rows = 2
    alphas: Any
    eps: float
    n_alphas: int | None

    def _choose(self, rows: Rows, l1_ratios: Array, metadata: Metadata) -> float:
        """Fit with the best of each ratio's penalties, and return its ratio."""
        splits = self._splits(rows, metadata)
        alphas = self.alphas if self.alphas is not None else 100
        if isinstance(alphas, Integral):
            grids = self._grids(rows, l1_ratios, self.n_alphas or int(alphas))
            self.alphas_ = grids[0] if len(grids) == 1 else grids
        else:
            self.alphas_ = np.sort(checked_alphas(alphas, zero=True))[::-1]
            grids = np.tile(self.alphas_, (len(l1_ratios), 1))
        errors = np.array(
            [self._errors(rows, *each, splits) for each in zip(grids, l1_ratios, strict=True)]
        )
        self.mse_path_ = np.squeeze(errors)
        best = np.unravel_index(np.argmin(errors.mean(axis=2)), grids.shape)
        self.alpha_ = grids[best]
        self._fit_net(rows, self.alpha_, l1_ratios[best[0]])
        return l1_ratios[best[0]]

    def _grids(self, rows: Rows, l1_ratios: Array, count: int) -> Array:
        if not l1_ratios.all():
            raise DataError(
                "No penalty sets every slope to 0 at l1_ratio=0, so a grid has nowhere to start. "
                "Pass the penalties as alphas."
            )
        null = np.zeros(rows.X.shape[1] + 1)
        null[0] = rows.intercept * np.average(on_host(rows.y), weights=rows.host_weights())
        gradient = rows.gradient(null)[0] / (rows.spreads() if self.standardize else 1.0)
        largest = np.max(gradient if self.positive else np.abs(gradient)) / l1_ratios
        grids = largest[:, None] * np.geomspace(1, self.eps, count)
        return np.where(largest[:, None] > _SMALLEST_ALPHA, grids, _SMALLEST_ALPHA)

    def _errors(self, rows: Rows, alphas: Array, l1_ratio: float, splits: list[Any]) -> Array:
        """Return each penalty's mean squared error in each fold."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The best penalty", FitWarning)
            path = self._net(rows, alphas, l1_ratio, cv=splits)
        return to_host(path.cv_folds).T[np.searchsorted(-to_host(path.penalties), -alphas)]


@documented
class LassoCV(_ValidatedNet):
    """The lasso whose `alpha` has the least mean squared error, averaged over folds.

    Parameters
    ----------
    {alpha_grid, splitter, fit_intercept, no_negative, scaled_penalty, device}
    precompute, max_iter, tol, copy_X, verbose, n_jobs, random_state, selection
        {no_effect}

    Attributes
    ----------
    alpha_, alphas_ : float and array
        The chosen penalty, and all that were tried, descending.
    mse_path_ : array, shape (alphas, folds)
        The mean squared error in each fold.
    {net_attributes}

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [1.1, 2.9, 4.9, 7.1, 9.0, 11.0]
    >>> LassoCV(cv=3).fit(X, y).coef_.round(1)
    array([2.])
    """

    _parameter_constraints = constraints_of(linear_model.LassoCV, alphas="no_validation")

    def __init__(
        self, *, alphas: Any = 100, eps: float = 1e-3, n_alphas: int | None = None, cv: Any = None,
        fit_intercept: bool = True, positive: bool = False, standardize: bool = False,
        device: str | None = None, precompute: Any = "auto", max_iter: int = 1000,
        tol: float = 1e-4, copy_X: bool = True, verbose: Any = False, n_jobs: int | None = None,
        random_state: Any = None, selection: str = "cyclic",
    ) -> None:  # fmt: skip
        self._keep(locals())

    def _validate(self, rows: Rows, metadata: Metadata) -> None:
        self._choose(rows, np.ones(1), metadata)


@documented
class ElasticNetCV(_ValidatedNet):
    """The elastic net whose `alpha` and `l1_ratio` have the least error, averaged over folds.

    Parameters
    ----------
    l1_ratio : float or array_like, default 0.5
        The lasso's share of the penalty, or the shares to try.
    {alpha_grid, splitter, fit_intercept, no_negative, scaled_penalty, device}
    precompute, max_iter, tol, copy_X, verbose, n_jobs, random_state, selection
        {no_effect}

    Attributes
    ----------
    alpha_, l1_ratio_ : float
        The chosen penalty.
    alphas_ : array, shape (alphas,) or (ratios, alphas)
        All that were tried, descending.
    mse_path_ : array, shape (alphas, folds) or (ratios, alphas, folds)
        The mean squared error in each fold.
    {net_attributes}

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [1.1, 2.9, 4.9, 7.1, 9.0, 11.0]
    >>> ElasticNetCV(l1_ratio=[0.5, 0.9], cv=3).fit(X, y).coef_.round(1)
    array([2.])
    """

    _parameter_constraints = constraints_of(linear_model.ElasticNetCV, alphas="no_validation")
    l1_ratio: Any

    def __init__(
        self, *, l1_ratio: Any = 0.5, alphas: Any = 100, eps: float = 1e-3,
        n_alphas: int | None = None, cv: Any = None, fit_intercept: bool = True,
        positive: bool = False, standardize: bool = False, device: str | None = None,
        precompute: Any = "auto", max_iter: int = 1000, tol: float = 1e-4, copy_X: bool = True,
        verbose: Any = 0, n_jobs: int | None = None, random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:  # fmt: skip
        self._keep(locals())

    def _validate(self, rows: Rows, metadata: Metadata) -> None:
        self.l1_ratio_ = self._choose(rows, np.ravel(self.l1_ratio).astype(float), metadata)
