"""Ridge, the lasso and the elastic net."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.design import Design
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import FoldChoice, choose_folds, is_one_out
from gpureg.errors import DataError, check_choice, warn
from gpureg.models.parameters import Missing, documented
from gpureg.models.path_fit import PathFit
from gpureg.models.penalties import checked_penalties, checked_penalty_factors
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.search.condensed import Condensed, sufficient_statistics
from gpureg.search.crossvalidation import RULES, Curve, Rule, cross_validate
from gpureg.search.penalised import grids, spectral
from gpureg.search.penalised.lasso import polished, sparse_path
from gpureg.search.standardised import Standardised, standardise
from gpureg.storage.archive import Record, array, field

# Up to this many cells, leaving one out rescales the columns for each row as other folds do.
_REFITTED_CELLS = 12_000
_REFITTED_ROWS = 1000


class _Path(NamedTuple):
    penalties: Array
    solutions: Array
    curve: Curve | None


@documented
def elastic_net(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    l1_ratio: float = 0.5,
    standardize: bool = True,
    penalty_factor: Any = None,
    cv: Any = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> "PenalisedFit":
    """Fit the elastic net, whose penalty mixes those of the lasso and ridge.

    Minimise ``RSS / (2n) + penalty sum f_j (l1_ratio |s_j b_j| + (1 - l1_ratio) (s_j b_j)^2 / 2)``.

    n is the sum of the weights, s_j is column j's standard deviation with divisor n (or 1 without
    `standardize`), and f_j is its `penalty_factor`. The intercept has no penalty.

    Parameters
    ----------
    {X, y, penalty}
    l1_ratio : float, default 0.5
        The lasso's share of the penalty, from 0 for ridge to 1 for the lasso.
    {standardize, penalty_factor, cv, rule, seed}
    {weights, offset, intercept, names, missing, device, progress}

    Returns
    -------
    PenalisedFit
        It has the coefficients for every penalty, and predicts with the chosen one.

    References
    ----------
    Zou and Hastie (2005), Regularization and variable selection via the elastic net, Journal of
    the Royal Statistical Society B 67(2). This is their naive form, which is not rescaled.

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> elastic_net(X, y, penalty=0.1).coef.round(2)
    array([0.37, 0.9 , 0.03])
    """
    options = RowOptions(weights, offset, intercept, names, missing, device, progress)
    return _penalised(X, y, options, l1_ratio, penalty, standardize, penalty_factor, cv, rule, seed)


@documented
def lasso(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    standardize: bool = True,
    penalty_factor: Any = None,
    cv: Any = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> "PenalisedFit":
    """Fit the lasso, which shrinks coefficients and sets some to exactly 0.

    Minimise ``RSS / (2n) + penalty sum f_j |s_j b_j|``.

    n is the sum of the weights, s_j is column j's standard deviation with divisor n (or 1 without
    `standardize`), and f_j is its `penalty_factor`. The intercept has no penalty.

    Parameters
    ----------
    {X, y, penalty}
    {standardize, penalty_factor, cv, rule, seed}
    {weights, offset, intercept, names, missing, device, progress}

    Returns
    -------
    PenalisedFit
        It has the coefficients for every penalty, and predicts with the chosen one.

    References
    ----------
    Tibshirani (1996), Regression shrinkage and selection via the lasso, Journal of the Royal
    Statistical Society B 58(1).

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> lasso(X, y, penalty=0.1).coef.round(2)
    array([0.32, 0.92, 0.  ])
    """
    options = RowOptions(weights, offset, intercept, names, missing, device, progress)
    return _penalised(X, y, options, 1.0, penalty, standardize, penalty_factor, cv, rule, seed)


@documented
def ridge(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    standardize: bool = True,
    penalty_factor: Any = None,
    cv: Any = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> "PenalisedFit":
    """Fit ridge regression, which shrinks all coefficients towards 0.

    Minimise ``RSS / (2n) + penalty sum f_j (s_j b_j)^2 / 2``.

    n is the sum of the weights, s_j is column j's standard deviation with divisor n (or 1 without
    `standardize`), and f_j is its `penalty_factor`. The intercept has no penalty.

    Parameters
    ----------
    {X, y, penalty}
    {standardize, penalty_factor, cv_or_loo, rule, seed}
    {weights, offset, intercept, names, missing, device, progress}

    Returns
    -------
    PenalisedFit
        It has the coefficients for every penalty, and predicts with the chosen one.

    Notes
    -----
    With `standardize` or `weights`, `cv="loo"` refits without each row up to 1,000 rows and 12,000
    cells. Larger problems take the closed form e / (1 - h), which keeps the s_j of all rows. The
    two differ where one row holds much of a column's variance. A number of folds always rescales.

    References
    ----------
    Hoerl and Kennard (1970), Ridge regression: biased estimation for nonorthogonal problems,
    Technometrics 12(1).

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> ridge(X, y, penalty=0.1).coef.round(2)
    array([0.4 , 0.88, 0.14])
    """
    options = RowOptions(weights, offset, intercept, names, missing, device, progress)
    return _penalised(X, y, options, 0.0, penalty, standardize, penalty_factor, cv, rule, seed)


def _penalised(
    X: Any, y: Any, options: RowOptions, l1_ratio: float, penalty: Any, standardize: bool,
    penalty_factor: Any, cv: Any, rule: Rule, seed: int,
) -> "PenalisedFit":  # fmt: skip
    check_choice("rule", rule, RULES)
    check_choice("standardize", standardize, (True, False))
    if not isinstance(l1_ratio, int | float | np.floating) or not 0 <= l1_ratio <= 1:
        raise DataError(f"l1_ratio must be a number from 0 to 1; got {l1_ratio!r}.")
    given = None if penalty is None else checked_penalties(penalty)
    validated = given is None or given.ndim > 0
    one_out = validated and not l1_ratio and is_one_out(cv)
    folds = choose_folds(cv, seed) if validated and not one_out else None
    opened = open_design(X, y, options._replace(groups=folds.groups if folds else ()))
    with opened.active():
        if one_out and (standardize or options.weights is not None):
            opened = opened.counted_up_to(_REFITTED_ROWS)
            design = opened.provisional
            folds = FoldChoice(max(design.n_rows or 0, 2)) if _is_small(design) else None
        stats = sufficient_statistics(opened, folds)
        columns = stats.design.columns
        penalty_factors = checked_penalty_factors(penalty_factor, columns)

        def standardised(data: Condensed) -> Standardised:
            return standardise(data, columns.intercept, standardize, penalty_factors)

        problem = standardised(stats.whole)

        def fitted(penalties: Array) -> _Path:
            def path(problem: Standardised, stop: threading.Event | None = None) -> Array:
                if not l1_ratio:
                    return spectral.ridge_path(problem, penalties)
                return sparse_path(problem, penalties, l1_ratio, stop)

            def models_of(training: Condensed, stop: threading.Event) -> Array:
                own = standardised(training)
                return own.models(path(own, stop))

            solutions = path(problem)
            if l1_ratio and stats.estimate and stats.estimate.solver != "cholesky":
                solutions = polished(problem, penalties, l1_ratio, solutions)
            curve = cross_validate(stats, models_of) if folds else None
            if one_out and not folds:
                curve = spectral.leave_one_out(stats.design, problem, penalties)
            return _Path(penalties, solutions, curve)

        if given is None:
            found = _on_default_grid(problem, l1_ratio, fitted)
        else:
            found = fitted(np.unique(given)[::-1].copy())
            _warn_at_edge(found)
        models = problem.models(found.solutions)
    own = {"_penalties": found.penalties, "l1_ratio": float(l1_ratio)}
    return PenalisedFit._of(stats, options, models, found.curve, rule, **own)


def _warn_at_edge(path: _Path) -> None:
    if path.curve and len(path.penalties) > 1:
        best = path.curve.choice("min")
        if best in (0, len(path.penalties) - 1) and path.penalties[best]:
            warn(
                f"The best penalty, {path.penalties[best]:g}, is at the edge of those given, so a "
                f"{'smaller' if best else 'larger'} one may be better. Extend them, or pass "
                "penalty=None."
            )


def _on_default_grid(
    problem: Standardised, l1_ratio: float, fitted: Callable[[Array], _Path]
) -> _Path:
    candidates = grids.default_grids(problem, l1_ratio)
    path = fitted(next(candidates))
    while path.curve and grids.stops_short(problem, path.solutions[-1], path.curve):
        try:
            path = fitted(next(candidates))
        except (DataError, StopIteration):
            warn(
                f"A penalty below {path.penalties[-1]:g}, the smallest that was tried, may be "
                "better. The predictors are nearly collinear, or on very different scales."
            )
            break
    return path


def _is_small(design: Design) -> bool:
    most_rows = min(_REFITTED_ROWS, _REFITTED_CELLS // max(len(design.columns.names), 1))
    return design.n_rows is not None and design.n_rows <= most_rows


@dataclass(frozen=True, eq=False, repr=False)
class PenalisedFit(PathFit, kind="penalised"):
    """The result of `ridge`, `lasso` and `elastic_net`: a model for each of k penalties.

    Attributes
    ----------
    nobs : int
        The number of rows that were used.
    l1_ratio : float
        The lasso's share of the penalty: 0 for ridge and 1 for the lasso.
    """

    _penalties: Array
    l1_ratio: float

    _statistics = ("nobs", "n_dropped", "l1_ratio", "penalty", "penalty_min", "penalty_1se")

    @property
    def penalties(self) -> Array:
        """The penalty of each row of `coef_path`, descending, shape (k,)."""
        return self._sample.deliver(self._penalties)

    @property
    def penalty(self) -> float:
        """The penalty of the chosen model."""
        return float(self._penalties[self._chosen])

    @property
    def penalty_min(self) -> float | None:
        """The penalty with the least cross-validated error, or None without folds."""
        return float(self._penalties[self._curve.choice("min")]) if self._curve else None

    @property
    def penalty_1se(self) -> float | None:
        """The largest penalty within a standard error of the least error, or None."""
        return float(self._penalties[self._curve.choice("1se")]) if self._curve else None

    def summary(self) -> Summary:
        """Return the coefficients that are not 0, the penalty and the cross-validated error."""
        mixed = f"Elastic-net (l1_ratio {self.l1_ratio:g})"
        kind = {0.0: "Ridge", 1.0: "Lasso"}.get(self.l1_ratio, mixed)
        among = f", of {len(self._penalties):,} tried" if self._curve else ""
        facts = [("Penalty", numbers.number(self.penalty) + among)]
        return self._summary(f"{kind} regression", facts)

    def plot(self) -> Any:
        """Return a figure of the coefficient paths and of the cross-validation curve."""
        return self._plot(self._penalties, "Penalty", logarithmic=True)

    def _record(self) -> Record:
        return super()._record() | {"penalties": self._penalties, "l1_ratio": self.l1_ratio}

    @classmethod
    def _read(cls, record: Record) -> Self:
        penalties = array(record, "penalties", len(array(record, "path", None, None)))
        return cls._read_path(
            record, _penalties=penalties, l1_ratio=field(record, "l1_ratio", float)
        )
