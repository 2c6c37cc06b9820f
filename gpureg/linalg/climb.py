"""Accuracy without a setting: take the cheapest step whose estimated error is small enough."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import qr_upper
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import UNIT_ROUNDOFF, Array, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_ones
from gpureg.errors import DataError, warn
from gpureg.linalg.cholesky import first_step, second_step, squared_condition
from gpureg.linalg.condition import kept_conditions, spectral_norm
from gpureg.linalg.confirm import false_constants, has_real_residual
from gpureg.linalg.factor import Factor, stacked_qr
from gpureg.linalg.moments import Moments, check_enough_rows, first_pass
from gpureg.linalg.rank import CONFIRMED
from gpureg.linalg.refine import refine, refine_root
from gpureg.linalg.solve import (
    FACTORED_ROUNDING,
    REFINED_ROUNDING,
    Solution,
    judged_exact,
    solve,
    solve_inverted,
)

SOLVERS = ("auto", "cholesky", "qr")

# The error allowed in a coefficient, relative to max(|coef|, se).
TOLERANCE = 1e-10
# Up to this many cells the last digits cost so little that the tolerance is tighter.
SMALL_CELLS = 100_000
SMALL_TOLERANCE = 1e-13
# Up to this many, one QR is quicker than the second Cholesky step.
_QUICK_QR_CELLS = 25_000
_WARN_ABOVE = 1e-6
# Cross-products of many rows are typically off by a few units of roundoff, not one.
_LONG_SUMS = 4


class Estimate(NamedTuple):
    """A solution, the step that gave its factor, and whether it was then refined."""

    solution: Solution
    solver: str
    refined: bool = False


def is_small(design: Design, moments: Moments) -> bool:
    return moments.n_kept * design.columns.layout.n_columns <= SMALL_CELLS


def least_squares(design: Design, moments: Moments, solver: str = "auto") -> Estimate:
    """Solve a design whose first pass has been made, reading its rows again only if need be."""
    small, n_columns = is_small(design, moments), design.columns.layout.n_columns
    if is_wide := moments.nobs <= n_columns:
        check_enough_rows(moments.nobs, _leading_rank(moments))
    estimate = factorise(design, moments, solver, small=small)
    if is_wide:
        check_enough_rows(moments.nobs, estimate.solution.rank)
    # Absorbed effects may be all that a model has.
    if estimate.solver == "cholesky" or not n_columns:
        return estimate
    solution = estimate.solution
    predictors, whole = (UNIT_ROUNDOFF * value for value in kept_conditions(solution))
    if not small and whole <= TOLERANCE:
        return estimate
    if solution.dependence is not None and whole * whole / UNIT_ROUNDOFF <= SMALL_TOLERANCE:
        # Without their aliased columns, these rows would have stopped at the first step.
        return estimate
    if small and predictors > SMALL_TOLERANCE / 10:
        solution = refine_root(design, solution)
    target = UNIT_ROUNDOFF / 16 if small else TOLERANCE / 100
    solution, error = refine(design, solution, max(10 * predictors, 0 if small else 1e-10), target)
    warn_of_lost_digits(error if small else max(error, predictors))
    judged = judged_exact(solution, REFINED_ROUNDING)
    if bool(judged.exact) and has_real_residual(design, solution, REFINED_ROUNDING, moments.nobs):
        judged = solution._replace(roundoff=(*solution.roundoff[:-1], CONFIRMED))
    return Estimate(judged, estimate.solver, refined=True)


def warn_of_lost_digits(error: float) -> None:
    if not error <= _WARN_ABOVE:
        digits = max(0, int(-math.log10(error))) if math.isfinite(error) else 0
        warn(
            f"The predictors are so nearly collinear that only about {digits} digits of the "
            "results can be trusted. Centre or drop some of them, or use poly() or ridge."
        )


def factorise(design: Design, moments: Moments, solver: str, *, small: bool = False) -> Estimate:
    """Climb as far as the factor itself improves, which is short of refinement."""
    estimate = _climbed(design, moments, solver, small)
    for second_look in (_predictors_roundoff, _response_roundoff):
        roundoff = second_look(design, moments, estimate.solution)
        if roundoff is not None:
            design = design._replace(columns=replace(design.columns, roundoff=roundoff))
            estimate = _climbed(design, moments, solver, small)
    return estimate


def _predictors_roundoff(
    design: Design, moments: Moments, solution: Solution
) -> tuple[float, ...] | None:
    """Return the roundoff that keeps the columns which were wrongly aliased, if any were."""
    if solution.dependence is None:
        return None
    roundoff = np.array(solution.roundoff)
    if design.columns.intercept:
        if not len(varying := false_constants(design, solution)):
            return None
        roundoff[varying] = CONFIRMED
        return tuple(roundoff.tolist())
    if roundoff[:-1].max() <= UNIT_ROUNDOFF:
        return None
    # Without an intercept the factor has no means, so a float32 column that varies in its last
    # digits passes for a multiple of a constant one. Beside an intercept, it is told apart.
    aliased = to_host(solution.aliased)
    dependent = to_host(factorise(*first_pass(with_ones(design)), "auto").solution.aliased)[1:]
    roundoff[:-1][~(aliased & dependent)] = UNIT_ROUNDOFF
    return tuple(roundoff.tolist()) if (aliased & ~dependent).any() else None


def _response_roundoff(
    design: Design, moments: Moments, solution: Solution
) -> tuple[float, ...] | None:
    """Return the roundoff that keeps the residuals, if the fit was wrongly called exact."""
    if design.reweighting is not None or not solution.exact:
        return None
    roundoff = (*solution.roundoff[:-1], CONFIRMED)
    unjudged = solve(solution.factor, roundoff)
    is_real = has_real_residual(design, unjudged, FACTORED_ROUNDING, moments.nobs)
    return roundoff if is_real else None


def _climbed(design: Design, moments: Moments, solver: str, small: bool) -> Estimate:
    columns = design.columns
    first = None if solver == "qr" else first_step(moments.gram, moments.centre, columns.intercept)
    error = math.inf
    tolerance = SMALL_TOLERANCE if small and solver == "auto" else TOLERANCE
    if first is not None and not first.shift:
        rounding = UNIT_ROUNDOFF * (1 if small else _LONG_SUMS)
        squared = squared_condition(first.factor.r, first.inverse, tolerance / rounding)
        error = rounding * squared
        if error <= tolerance:
            solution = solve_inverted(first.factor, columns.roundoff, first.inverse, squared**0.5)
            return Estimate(solution, "cholesky")
    if solver == "cholesky":
        loss = f"be wrong by {error:.0e}" if error < 1 else "have no correct digits"
        raise DataError(
            f'With solver="cholesky" the results could {loss}: the predictors are nearly '
            'collinear, or the fit is nearly exact. Use solver="auto".'
        )
    quick_qr = small and moments.n_kept * columns.layout.n_columns <= _QUICK_QR_CELLS
    if first is not None and not quick_qr and (improved := second_step(design, first)):
        return Estimate(improved, "cholesky-qr")
    del first
    return Estimate(solve(householder(design, moments.centre), columns.roundoff), "qr")


def householder_pass(design: Design, centre: Array) -> Pass:
    """Return the pass that gives R from a Householder QR of each block."""
    size, rows_centre = design.columns.layout.n_columns + 1, design.place.put(centre)

    def work(block: Block) -> Array:
        return qr_upper(make_tile(block, rows_centre).expanded())

    return Pass(work, stacked_qr, row_cells=size, result_cells=2 * size**2)


def householder(design: Design, centre: Array) -> Factor:
    r = place_of(centre).put(design.reduce(householder_pass(design, centre)))
    factor = Factor.normalised(r, centre, design.columns.intercept)
    xp = namespace(centre)
    if not bool(xp.all(xp.isfinite(factor.r))):
        raise DataError("The values are too large for float64: their sums overflow. Rescale them.")
    return factor


def _leading_rank(moments: Moments) -> int:
    """Return the number of rows if as many leading columns are plainly independent, else 0.

    This refuses most wide data without the cost of factoring all of its columns.
    """
    count = moments.nobs
    first = first_step(moments.gram[:count, :count], None, intercept=False)
    return (
        count if first is not None and not first.shift and spectral_norm(first.inverse) < 1e6 else 0
    )
