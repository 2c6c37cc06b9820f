"""Regression on a few components: principal components, or partial least squares."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import choose_folds
from gpureg.errors import DataError, check_choice, check_count
from gpureg.models.parameters import Missing, fitter
from gpureg.models.path_fit import PathFit
from gpureg.report.summary import Summary
from gpureg.search.condensed import Condensed, sufficient_statistics
from gpureg.search.crossvalidation import RULES, Rule, cross_validate
from gpureg.search.penalised.spectral import component_path, latent_path
from gpureg.search.standardised import Standardised, standardise
from gpureg.storage.archive import Record, array

Fit = TypeVar("Fit", bound="ComponentFit")


@fitter
def pcr(
    X: Any,
    y: Any,
    *,
    n_components: int | None = None,
    standardize: bool = True,
    cv: Any = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> "ComponentFit":
    """Regress on the first principal components of the predictors.

    ``b = V_k D_k^-1 U_k' y``, where U D V' is the singular value decomposition of the centred and
    scaled X, and k is the number of components. The coefficients are given in the data's units.

    Parameters
    ----------
    {X, y}
    n_components : int, optional
        How many components to keep. By default that is chosen by cross-validation, in which each
        training set has its own centre, scales and components.
    {standardize, cv, rule, seed}
    {weights, frequencies, offset, intercept, names, missing, device, progress}

    Returns
    -------
    ComponentFit
        It has the coefficients for every number of components.

    References
    ----------
    James, Witten, Hastie and Tibshirani (2021), An Introduction to Statistical Learning,
    2nd edition, section 6.3.1.

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> fit = pcr(X, y, n_components=1)
    >>> fit.coef.round(2), fit.explained_variance.round(2)
    (array([0.97, 0.5 , 1.69]), array([0.65, 1.  ]))
    """
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, frequencies=frequencies
    )
    return _fit(ComponentFit, X, y, options, n_components, standardize, cv, rule, seed)


@fitter
def pls(
    X: Any,
    y: Any,
    *,
    n_components: int | None = None,
    standardize: bool = True,
    cv: Any = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> "LatentFit":
    """Regress on components that covary most with the response: partial least squares.

    With k components, b is the least-squares fit within the span of ``s, A s, ..., A^(k-1) s``,
    where ``A = X'X`` and ``s = X'y`` for the centred and scaled X. For one response, NIPALS, SIMPLS
    and the kernel algorithm all define this fit. The coefficients are given in the data's units.

    Parameters
    ----------
    {X, y}
    n_components : int, optional
        How many components to keep. By default that is chosen by cross-validation, in which each
        training set has its own centre, scales and components.
    {standardize, cv, rule, seed}
    {weights, frequencies, offset, intercept, names, missing, device, progress}

    Returns
    -------
    LatentFit
        It has the coefficients for every number of components.

    References
    ----------
    James, Witten, Hastie and Tibshirani (2021), An Introduction to Statistical Learning,
    2nd edition, section 6.3.2.

    Bjorck and Indahl (2017), Fast and stable partial least squares modelling: a benchmark study
    with theoretical comments, Journal of Chemometrics 31(8).

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> fit = pls(X, y, n_components=1)
    >>> fit.coef.round(2), fit.explained_variance.round(2)
    (array([0.16, 0.84, 0.89]), array([0.61, 1.  ]))
    """
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, frequencies=frequencies
    )
    return _fit(LatentFit, X, y, options, n_components, standardize, cv, rule, seed)


def _fit(
    kind: type[Fit], X: Any, y: Any, options: RowOptions, n_components: int | None,
    standardize: bool, cv: Any, rule: Rule, seed: int,
) -> Fit:  # fmt: skip
    check_choice("rule", rule, RULES)
    check_choice("standardize", standardize, (True, False))
    wanted = 1 if n_components is None else check_count("n_components", n_components, 1)
    folds = choose_folds(cv, seed) if n_components is None else None
    options = options._replace(groups=folds.groups if folds else ())
    opened = open_design(X, y, options)

    def standardised(data: Condensed) -> Standardised:
        penalty_factors = np.ones(len(data.means) - 1)
        return standardise(data, stats.design.columns.intercept, standardize, penalty_factors)

    with opened.active():
        stats = sufficient_statistics(opened, folds)
        problem = standardised(stats.whole)
        count = len(problem.spectrum.values)
        if wanted > count:
            raise DataError(
                f"n_components is {wanted}, but the predictors have only {count} components."
            )

        def models_of(training: Condensed, _: threading.Event) -> Array:
            own = standardised(training)
            return own.models(kind._components(own, count).solutions)

        curve = cross_validate(stats, models_of) if folds else None
        solutions, shares = kind._components(problem, count)
        path, explained = problem.models(solutions), np.cumsum(shares)
    return kind._of(stats, options, path, curve, rule, wanted - 1, _explained=explained)


@dataclass(frozen=True, eq=False, repr=False)
class ComponentFit(PathFit, kind="pcr"):
    """The result of `pcr`. `coef_path` has a row for every number of components from 1.

    Attributes
    ----------
    nobs : int
        The number of rows that were used.
    """

    _explained: Array

    _statistics = ("nobs", "n_dropped", "n_components")
    _title: ClassVar[str] = "Principal-components regression"
    _components = staticmethod(component_path)

    @property
    def n_components(self) -> int:
        """The number of components in the chosen model."""
        return self._chosen + 1

    @property
    def explained_variance(self) -> Array:
        """The share of the predictors' variance in the first 1 to k components, shape (k,)."""
        return self._sample.deliver(self._explained)

    def with_components(self, n_components: int) -> Self:
        """Return the same path with another model chosen, and without `cv_mean` and `cv_se`.

        Parameters
        ----------
        n_components : int
            From 1 to the number of rows of `coef_path`.
        """
        if check_count("n_components", n_components, 1) > len(self._path):
            raise DataError(f"There are only {len(self._path)} components.")
        return replace(self, _chosen=int(n_components) - 1, _curve=None)

    def summary(self) -> Summary:
        """Return the chosen coefficients, the components and the cross-validated error."""
        share = f"{self._explained[self._chosen]:.1%} of the predictors' variance"
        facts = [("Components", f"{self.n_components:,} of {len(self._explained):,}, with {share}")]
        return self._summary(self._title, facts)

    def plot(self) -> Any:
        """Return a figure of the coefficient paths and of the cross-validation curve."""
        return self._plot(np.arange(1, len(self._explained) + 1), "Components", logarithmic=False)

    def _record(self) -> Record:
        return super()._record() | {"explained_variance": self._explained}

    @classmethod
    def _read(cls, record: Record) -> Self:
        n_models = len(array(record, "path", None, None))
        return cls._read_path(record, _explained=array(record, "explained_variance", n_models))


@dataclass(frozen=True, eq=False, repr=False)
class LatentFit(ComponentFit, kind="pls"):
    """The result of `pls`. `coef_path` has a row for every number of components from 1.

    Attributes
    ----------
    nobs : int
        The number of rows that were used.
    """

    _title = "Partial least squares regression"
    _components = staticmethod(latent_path)
