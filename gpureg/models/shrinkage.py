"""Ridge, the lasso and the elastic net."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import FoldChoice, choose_folds, is_one_out
from gpureg.data.encoding.encoding import Columns
from gpureg.data.tables.arrays import as_array
from gpureg.errors import DataError, check_choice, warn
from gpureg.formula.terms import unknown_name
from gpureg.models.path_fit import PathFit
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.search.condensed import Condensed, condense
from gpureg.search.crossvalidation import RULES, Curve, cross_validate
from gpureg.search.penalised import grids, spectral
from gpureg.search.penalised import lasso as sparse
from gpureg.search.standardised import Standardised, standardise
from gpureg.storage.archive import Record, array, field

_Path = tuple[Array, Array, Curve | None]
# Up to this many cells, leaving one out rescales the columns for each row as other folds do.
_REFITTED_CELLS = 12_000
_REFITTED_ROWS = 1000


def elastic_net(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    l1_ratio: float = 0.5,
    standardize: bool = True,
    penalty_factor: Any = None,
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
) -> "PenalisedFit":
    """Minimise RSS / (2n) + penalty (l1_ratio sum|s b| + (1 - l1_ratio) / 2 sum (s b)^2).

    s is each column's standard deviation, or 1 without `standardize`, and the intercept is free.
    A number for `penalty` is fitted alone. A sequence, or None for a grid of 100, is
    cross-validated over `cv`: a number of folds, or a label for each row. `penalty_factor`
    multiplies each column's penalty, and is a sequence or a mapping from names or terms.
    """
    options = RowOptions(weights, offset, intercept, names, missing, device, progress)
    return _penalised(X, y, options, l1_ratio, penalty, standardize, penalty_factor, cv, rule, seed)


def lasso(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    standardize: bool = True,
    penalty_factor: Any = None,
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
) -> "PenalisedFit":
    """Do as `elastic_net` with an `l1_ratio` of 1."""
    options = RowOptions(weights, offset, intercept, names, missing, device, progress)
    return _penalised(X, y, options, 1.0, penalty, standardize, penalty_factor, cv, rule, seed)


def ridge(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    standardize: bool = True,
    penalty_factor: Any = None,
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
) -> "PenalisedFit":
    """Do as `elastic_net` with an `l1_ratio` of 0. `cv` may also be "loo", to leave one out."""
    options = RowOptions(weights, offset, intercept, names, missing, device, progress)
    return _penalised(X, y, options, 0.0, penalty, standardize, penalty_factor, cv, rule, seed)


def _penalised(
    X: Any, y: Any, options: RowOptions, l1_ratio: float, penalty: Any, standardize: bool,
    penalty_factor: Any, cv: Any, rule: str, seed: int,
) -> "PenalisedFit":  # fmt: skip
    check_choice("rule", rule, RULES)
    check_choice("standardize", standardize, (True, False))
    if not isinstance(l1_ratio, int | float | np.floating) or not 0 <= l1_ratio <= 1:
        raise DataError(f"l1_ratio must be a number from 0 to 1; got {l1_ratio!r}.")
    given = None if penalty is None else _checked_penalties(penalty)
    validated = given is None or given.ndim > 0
    one_out = validated and not l1_ratio and is_one_out(cv)
    folds = choose_folds(cv, seed) if validated and not one_out else None
    design = open_design(X, y, options._replace(groups=folds.groups if folds else ()))
    with design.active():
        if one_out and (standardize or options.weights is not None):
            design = design.counted_up_to(_REFITTED_ROWS)
            folds = FoldChoice(max(design.n_rows or 0, 2)) if _is_small(design) else None
        study = condense(design, folds)
        columns = study.design.columns
        factors = _penalty_factors(penalty_factor, columns)

        def standardised(data: Condensed) -> Standardised:
            return standardise(data, columns.intercept, standardize, factors)

        problem = standardised(study.whole)

        def fitted(penalties: Array) -> _Path:
            def path(problem: Standardised, stop: threading.Event | None = None) -> Array:
                if not l1_ratio:
                    return spectral.ridge_path(problem, penalties)
                return sparse.sparse_path(problem, penalties, l1_ratio, stop)

            def models_of(training: Condensed, stop: threading.Event) -> Array:
                own = standardised(training)
                return own.models(path(own, stop))

            solutions = path(problem)
            if l1_ratio and study.estimate and study.estimate.solver != "cholesky":
                solutions = sparse.polished(problem, penalties, l1_ratio, solutions)
            if one_out and not folds:
                return (
                    penalties,
                    solutions,
                    spectral.leave_one_out(study.design, problem, penalties),
                )
            return penalties, solutions, cross_validate(study, models_of) if folds else None

        penalties, solutions, curve = (
            _on_default_grid(problem, l1_ratio, fitted)
            if given is None
            else fitted(np.unique(given)[::-1].copy())
        )
        shared = PathFit._shared(study, options, problem.models(solutions), curve, rule)
    if (
        curve
        and given is not None
        and len(penalties) > 1
        and (best := curve.choice("min")) in (0, len(penalties) - 1)
        and penalties[best]
    ):
        warn(
            f"The best penalty, {penalties[best]:g}, is at the edge of those given, so a "
            f"{'smaller' if best else 'larger'} one may be better. Extend them, or pass "
            "penalty=None."
        )
    return PenalisedFit(*shared, penalties, float(l1_ratio))


def _on_default_grid(
    problem: Standardised, l1_ratio: float, fitted: Callable[[Array], _Path]
) -> _Path:
    candidates = grids.default_grids(problem, l1_ratio)
    penalties, solutions, curve = fitted(next(candidates))
    while curve and grids.stops_short(problem, solutions[-1], curve):
        try:
            penalties, solutions, curve = fitted(next(candidates))
        except (DataError, StopIteration):
            warn(
                f"A penalty below {penalties[-1]:g}, the smallest that was tried, may be better. "
                "The predictors are nearly collinear, or on very different scales."
            )
            break
    return penalties, solutions, curve


def _is_small(design: Design) -> bool:
    return (
        design.n_rows is not None
        and design.n_rows * len(design.columns.names) <= _REFITTED_CELLS
        and design.n_rows <= _REFITTED_ROWS
    )


def _checked_penalties(penalty: Any) -> Array:
    penalties = to_host(as_array(penalty, "penalty")).astype(float)
    if (
        penalties.ndim > 1
        or not penalties.size
        or not (np.isfinite(penalties) & (penalties >= 0)).all()
    ):
        raise DataError("penalty must be a number that is 0 or more, a sequence of such, or None.")
    return penalties


def _penalty_factors(given: Any, columns: Columns) -> Array:
    first = int(columns.intercept)
    factors = np.ones(len(columns.names))
    if isinstance(given, Mapping):
        known = {term.name: term.columns for term in columns.terms}
        known |= {name: range(j, j + 1) for j, name in enumerate(columns.names)}
        for name, value in given.items():
            if name not in known:
                raise DataError(
                    f"For penalty_factor: {unknown_name(str(name), known, 'the model')}"
                )
            factors[known[name]] = as_array(value, "penalty_factor")
    elif given is not None:
        values = to_host(as_array(given, "penalty_factor"))
        if values.shape != (len(factors) - first,):
            raise DataError(
                f"penalty_factor needs an entry for each of the {len(factors) - first} "
                "columns, without the intercept."
            )
        factors[first:] = values
    if not (factors >= 0).all():
        raise DataError("penalty_factor must be 0 or more for every column.")
    return factors[first:]


@dataclass(frozen=True, eq=False, repr=False)
class PenalisedFit(PathFit, kind="penalised"):
    """The result of `ridge`, `lasso` and `elastic_net`."""

    _penalties: Array
    l1_ratio: float

    _statistics = ("nobs", "n_dropped", "l1_ratio", "penalty", "penalty_min", "penalty_1se")

    @property
    def penalties(self) -> Array:
        """The penalty of each row of `coef_path`, descending."""
        return self._origin.deliver(self._penalties)

    @property
    def penalty(self) -> float:
        return float(self._penalties[self._chosen])

    @property
    def penalty_min(self) -> float | None:
        return float(self._penalties[self._curve.choice("min")]) if self._curve else None

    @property
    def penalty_1se(self) -> float | None:
        return float(self._penalties[self._curve.choice("1se")]) if self._curve else None

    def summary(self) -> Summary:
        kind = {0.0: "Ridge", 1.0: "Lasso"}.get(
            self.l1_ratio, f"Elastic-net (l1_ratio {self.l1_ratio:g})"
        )
        among = f", of {len(self._penalties):,} tried" if self._curve else ""
        return self._summary(
            f"{kind} regression", [("Penalty", numbers.number(self.penalty) + among)]
        )

    def plot(self) -> Any:
        """Return a figure of the coefficient paths and of the cross-validation curve."""
        return self._plot(self._penalties, "Penalty", logarithmic=True)

    def _record(self) -> Record:
        return super()._record() | {"penalties": self._penalties, "l1_ratio": self.l1_ratio}

    @classmethod
    def _read(cls, record: Record) -> Self:
        shared = cls._read_shared(record)
        return cls(
            *shared, array(record, "penalties", len(shared[2])), field(record, "l1_ratio", float)
        )
