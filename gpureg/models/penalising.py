"""From the options of ridge, the lasso and the elastic net to a path of models.

Least squares is solved from cross-products. Any other loss, and sparse X with too many columns for
those, goes to a solver of penalised likelihoods.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, namespace, to_host
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.matrix import is_sparse_design
from gpureg.data.design.reshaping import with_blocks
from gpureg.data.design.splits import FoldChoice, Split
from gpureg.errors import DataError, warn
from gpureg.likelihood.families.base import Family
from gpureg.likelihood.fitting import read_response
from gpureg.models.penalties import checked_penalty_factors
from gpureg.search.condensed import Condensed, condense, is_wide, sufficient_statistics
from gpureg.search.crossvalidation import Curve, beside_folds
from gpureg.search.penalised import compiled, grids, spectral
from gpureg.search.penalised.lasso import polished, sparse_path
from gpureg.search.penalised.objective import CanonicalMean, Expanded, Loss, Shrinkage
from gpureg.search.penalised.paths import Solver
from gpureg.search.standardised import Standardised, standardise

# Up to this many cells, leaving one out rescales the columns for each row as other folds do.
_REFITTED_CELLS = 12_000
# And this is the limit where there is no closed form.
_REFITTED_ROWS = 1000
# Least squares on sparse X forms the cross-products of up to this many columns.
SPARSE_GRAM_COLUMNS = 1000
_CANONICAL_MEANS: dict[str, CanonicalMean] = {
    "identity": "identity", "log": "exp", "logit": "logistic",
}  # fmt: skip


class Request(NamedTuple):
    """`penalties` descend, or are None for the default grid. `one_out` stands for `cv="loo"`."""

    family: Family
    event: Any
    penalties: Array | None
    l1_ratio: float
    standardize: bool
    penalty_factor: Any
    positive: bool
    folds: FoldChoice | None
    one_out: bool


class Found(NamedTuple):
    """`coef` has a row for each penalty, and an entry for each of the design's columns.

    Least squares under one penalty also gives what `Condensed.residual_sums` does.
    """

    design: Design
    nobs: int
    spreads: Array
    penalties: Array
    coef: Array
    curve: Curve | None
    event: Any = None
    residual_sums: tuple[Array, float] | None = None


def is_least_squares(family: Family) -> bool:
    return family.is_canonical and family.link.name == "identity"


def find_path(opened: Opened, request: Request) -> Found:
    design = opened.provisional
    needs_descent = is_sparse_design(design) and (
        is_wide(design) or len(design.columns.names) > SPARSE_GRAM_COLUMNS
    )
    if is_least_squares(request.family) and not needs_descent:
        found = _least_squares(opened, request)
    else:
        found = _likelihood(opened, request)
    if request.penalties is not None:
        _warn_at_edge(found)
    return found


class _Path(NamedTuple):
    penalties: Array
    solutions: Array
    curve: Curve | None


def _least_squares(opened: Opened, request: Request) -> Found:
    l1_ratio, positive, folds = request.l1_ratio, request.positive, request.folds
    stated = opened.provisional.stated
    if request.one_out and (positive or request.standardize or stated.has_weights):
        opened = opened.counted_up_to(_REFITTED_ROWS)
        if positive or _is_small(opened.provisional):
            folds = _each_row(opened.settled() if stated.has_frequencies else opened.provisional)
    stats = sufficient_statistics(opened, folds)
    columns = stats.design.columns
    factors = checked_penalty_factors(request.penalty_factor, columns)

    def standardised(data: Condensed) -> Standardised:
        return standardise(data, columns.intercept, request.standardize, factors, positive)

    problem = standardised(stats.whole)
    if l1_ratio or positive:
        compiled.for_squares(problem.a.shape, len(stats.folds), request.penalties)

    def fitted(penalties: Array) -> _Path:
        def path(problem: Standardised, stop: threading.Event | None = None) -> Array:
            if not (l1_ratio or positive):
                return spectral.ridge_path(problem, penalties)
            return sparse_path(problem, penalties, l1_ratio, stop)

        def models_of(training: Condensed, stop: threading.Event) -> Array:
            own = standardised(training)
            return own.models(path(own, stop))

        whole = partial(path, problem)
        solutions, curve = beside_folds(stats, whole, models_of) if folds else (whole(), None)
        if (l1_ratio or positive) and stats.estimate and stats.estimate.solver != "cholesky":
            solutions = polished(problem, penalties, l1_ratio, solutions)
        if request.one_out and not folds:
            curve = spectral.leave_one_out(stats.design, problem, penalties)
        elif request.one_out and curve:
            curve = _over_copies(curve, stats.whole.nobs)
        return _Path(penalties, solutions, curve)

    if request.penalties is None:
        found = _on_default_grid(problem, l1_ratio, fitted)
    else:
        found = fitted(request.penalties)
    models, data = problem.models(found.solutions), stats.whole
    sums = data.residual_sums(models[0, 1:], columns.intercept) if len(models) == 1 else None
    return Found(
        stats.design._replace(n_kept=stats.n_kept), data.nobs, data.deviations, found.penalties,
        models[:, int(not columns.intercept) :], found.curve, residual_sums=sums,
    )  # fmt: skip


def _on_default_grid(
    problem: Standardised, l1_ratio: float, fitted: Callable[[Array], _Path]
) -> _Path:
    candidates = grids.default_grids(problem, l1_ratio)
    path = fitted(next(candidates))
    while path.curve and grids.stops_short(problem, path.solutions[-1], path.curve):
        try:
            path = fitted(next(candidates))
        except (DataError, StopIteration):
            _warn_too_shallow(path.penalties)
            break
    return path


def _likelihood(opened: Opened, request: Request) -> Found:
    design, response, totals, _ = read_response(opened, request.family, request.event)
    family, columns = response.family, design.columns
    mean = _CANONICAL_MEANS.get(family.link.name) if family.is_canonical else None
    start = totals.constant - totals.offset / totals.weight
    score = family.score if np.isinf(family.bounds).all() else partial(_score_in_range, family)
    loss = Loss(response.values, partial(_expanded, family), score, start, mean)
    factors = checked_penalty_factors(request.penalty_factor, columns)
    shrinkage = Shrinkage(
        request.l1_ratio, request.standardize, factors, request.positive, columns.intercept
    )
    folds = _each_row(design) if request.one_out else request.folds
    design, folds = folds.settled(design) if folds else (design, None)
    solver = _solver(design, folds, loss, shrinkage, request.penalties)
    if (penalties := request.penalties) is not None:
        paths = solver.paths(penalties)
    else:
        # Ridge's penalty on squared errors does not depend on the units of the response.
        is_unitless = is_least_squares(family) and not request.l1_ratio
        pull = 1.0 if is_unitless else solver.largest_pull
        grid = grids.likelihood_grids(pull, request.l1_ratio, is_tall=solver.nobs > len(factors))
        for penalties in grid:
            paths = solver.paths(penalties)
            if not (paths.curve and _still_falls(paths.curve, family)):
                break
        else:
            _warn_too_shallow(penalties)
    if paths.is_unbounded or paths.has_unbounded_fold:
        warn(
            f"In {'these rows' if paths.is_unbounded else 'the training rows of some fold'}, "
            "columns without a penalty predict some responses perfectly. Their coefficients have "
            "no finite best value, and those found are only large. Give each column a penalty "
            "above 0, and each fold every kind of response."
        )
    curve = _over_copies(paths.curve, solver.nobs) if request.one_out else paths.curve
    return Found(design, solver.nobs, solver.spreads, penalties, paths.coef, curve, response.event)


def _solver(
    design: Design, folds: FoldChoice | None, loss: Loss, shrinkage: Shrinkage,
    penalties: Array | None,
) -> Solver:  # fmt: skip
    from gpureg.backend.kernels.sparse.kernels import SparseKernels
    from gpureg.search.penalised.tall import TallRows
    from gpureg.search.penalised.tracking import TallSolver
    from gpureg.search.penalised.wide import WideSolver, is_nearly_square

    split = folds.split if folds else None
    shape, kernels = (design.n_rows or 0, len(design.columns.names)), design.kernels
    n_folds = split.n_folds if split else 0
    if isinstance(kernels, SparseKernels) and compiled.writes_out(*shape, n_folds, penalties):
        design = with_blocks(design, Block.written_out)._replace(kernels=kernels.dense)
    if is_sparse_design(design) or is_wide(design) or is_nearly_square(design):
        return WideSolver(design, split, loss, shrinkage, penalties)
    rows = TallRows(condense(design, folds), split, loss, shrinkage)
    compiled.for_tall(len(rows.units), len(rows.folds), penalties)
    return TallSolver(rows)


def _still_falls(curve: Curve, family: Family) -> bool:
    if is_least_squares(family):
        return grids.squares_still_fall(curve, curve.mean[0])
    return grids.deviance_still_falls(curve)


def _expanded(family: Family, y: Array, linear: Array) -> Expanded:
    found = family.observed(y, linear)
    weight = found.working_weight
    return Expanded(found.deviance, weight * found.working_residual, weight)


def _score_in_range(family: Family, y: Array, linear: Array) -> Array:
    """A solver that sees only gradients must still notice a mean that the family cannot have."""
    xp, (least, most) = namespace(linear), family.bounds
    return xp.where((linear > least) & (linear < most), family.score(y, linear), xp.nan)


def _is_small(design: Design) -> bool:
    most_rows = min(_REFITTED_ROWS, _REFITTED_CELLS // max(len(design.columns.names), 1))
    if design.n_rows is None or design.n_rows > most_rows:
        return False
    return not design.stated.has_frequencies or np.nansum(_frequencies(design)) <= most_rows


def _each_row(design: Design) -> FoldChoice:
    """Return the folds that leave out one row each, or one of its copies."""
    n_rows = design.n_rows
    if n_rows is None or n_rows > _REFITTED_ROWS:
        raise DataError(
            f'cv="loo" refits this model for each row, and the limit is {_REFITTED_ROWS:,} rows. '
            "Pass a number of folds."
        )
    if not design.stated.has_frequencies:
        return FoldChoice(max(n_rows, 2))
    own = np.eye(n_rows)
    counts = np.stack([1 - own / np.fmax(_frequencies(design), 1.0), own], axis=1)
    return FoldChoice(split=Split(n_rows, Block.row_numbers, design.place.put(counts)))


def _frequencies(design: Design) -> Array:
    def work(block: Block) -> list[tuple[Array, Array]]:
        return [(to_host(block.row_numbers()), to_host(block.frequencies))]

    counts = np.zeros(design.n_rows or 0)
    for numbers, values in design.reduce(Pass(work, streaming=True)):
        counts[numbers] = values
    return counts


def _over_copies(curve: Any, nobs: int) -> Curve:
    """Give the standard error of a fold for each observation, where copies of a row shared one."""
    return curve._replace(se=curve.se * np.sqrt((len(curve.by_fold) - 1) / (nobs - 1)))


def _warn_at_edge(found: Found) -> None:
    if found.curve and len(found.penalties) > 1:
        best = found.curve.choice("min")
        if best in (0, len(found.penalties) - 1) and found.penalties[best]:
            warn(
                f"The best penalty, {found.penalties[best]:g}, is at the edge of those given, so a "
                f"{'smaller' if best else 'larger'} one may be better. Extend them, or pass "
                "penalty=None."
            )


def _warn_too_shallow(penalties: Array) -> None:
    warn(
        f"A penalty below {penalties[-1]:g}, the smallest that was tried, may be better. The "
        "predictors are nearly collinear, or on very different scales."
    )
