"""Principal-components regression."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import choose_folds
from gpureg.errors import DataError, check_choice, check_count
from gpureg.models.path_fit import PathFit
from gpureg.report.summary import Summary
from gpureg.search.condensed import Condensed, condense
from gpureg.search.crossvalidation import RULES, cross_validate
from gpureg.search.penalised.spectral import component_path
from gpureg.search.standardised import Standardised, standardise
from gpureg.storage.archive import Record, array


def pcr(
    X: Any,
    y: Any,
    *,
    n_components: int | None = None,
    standardize: bool = True,
    cv: Any = 10,
    rule: str = "min",
    seed: int = 0,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: str | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> "ComponentFit":
    """Regress on the first principal components, and give coefficients in the data's units.

    Without `n_components`, their number is chosen by cross-validation.
    """
    check_choice("rule", rule, RULES)
    check_choice("standardize", standardize, (True, False))
    wanted = 1 if n_components is None else check_count("n_components", n_components, 1)
    folds = choose_folds(cv, seed) if n_components is None else None
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, folds.groups if folds else ()
    )
    design = open_design(X, y, options)

    def standardised(data: Condensed) -> Standardised:
        return standardise(
            data, design.columns.intercept, standardize, np.ones(len(data.means) - 1)
        )

    with design.active():
        study = condense(design, folds)
        problem = standardised(study.whole)
        variances = problem.spectrum[0] ** 2
        if wanted > len(variances):
            raise DataError(
                f"n_components is {wanted}, but the predictors have only {len(variances)} "
                "components."
            )

        def models(own: Standardised) -> Array:
            return own.models(component_path(own, len(variances)))

        def models_of(training: Condensed, _: threading.Event) -> Array:
            return models(standardised(training))

        curve = cross_validate(study, models_of) if folds else None
        shared = PathFit._shared(study, options, models(problem), curve, rule, wanted - 1)
    return ComponentFit(*shared, np.cumsum(variances) / variances.sum())


@dataclass(frozen=True, eq=False, repr=False)
class ComponentFit(PathFit, kind="pcr"):
    """The result of `pcr`. `coef_path` has a row for every number of components from 1."""

    _explained: Array

    _statistics = ("nobs", "n_dropped", "n_components")

    @property
    def n_components(self) -> int:
        return self._chosen + 1

    @property
    def explained_variance(self) -> Array:
        """The cumulative share of the predictors' variance."""
        return self._origin.deliver(self._explained)

    def with_components(self, n_components: int) -> Self:
        """Return the same path with another row chosen."""
        if check_count("n_components", n_components, 1) > len(self._path):
            raise DataError(f"There are only {len(self._path)} components.")
        return replace(self, _chosen=int(n_components) - 1, _curve=None)

    def summary(self) -> Summary:
        share = f"{self._explained[self._chosen]:.1%} of the predictors' variance"
        facts = [("Components", f"{self.n_components:,} of {len(self._explained):,}, with {share}")]
        return self._summary("Principal-components regression", facts)

    def plot(self) -> Any:
        """Return a figure of the coefficient paths and of the cross-validation curve."""
        return self._plot(np.arange(1, len(self._explained) + 1), "Components", logarithmic=False)

    def _record(self) -> Record:
        return super()._record() | {"explained_variance": self._explained}

    @classmethod
    def _read(cls, record: Record) -> Self:
        shared = cls._read_shared(record)
        return cls(*shared, array(record, "explained_variance", len(shared[2])))
