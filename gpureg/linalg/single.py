"""`precision="single"`: cross-products in float32, and coefficients refined in float64."""

import math
from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, Place, place_of
from gpureg.data.design.design import Design
from gpureg.linalg.cholesky import first_step
from gpureg.linalg.climb import TOLERANCE, Estimate
from gpureg.linalg.condition import kept_conditions
from gpureg.linalg.moments import Moments
from gpureg.linalg.solve import Solution, solve

# Products of float32 values, summed in short runs, are off by a few units of its roundoff.
_ROUNDING = 4 * 2.0**-24
_ERRORS_TOLERANCE = 1e-5
_MOST_STEPS = 5


def has_true_single(place: Place) -> bool:
    """Say whether float32 products keep their digits. Under the setting TF32 they lose half."""
    probe = place.put(np.eye(64, dtype=np.float32) * np.float32(1 + 2.0**-20))
    return float((probe @ probe)[0, 0]) > 1


def from_single(design: Design, moments: Moments) -> Estimate | None:
    """Solve from float32 moments, or return None if standard errors would have under 5 digits."""
    first = first_step(moments.gram, moments.centre, design.columns.intercept)
    if first is None or first.shift or moments.nobs <= design.columns.layout.n_columns:
        return None
    solution = solve(first.factor, design.columns.roundoff)
    predictors, whole = (_ROUNDING * value * value for value in kept_conditions(solution))
    # Squares below float32's range lose their digits without any other sign.
    in_range = float(place_of(moments.gram).xp.min(first.factor.scale)) > 1e-15 * math.sqrt(
        moments.nobs
    )
    if (
        solution.dependence is not None
        or not in_range
        or predictors > _ERRORS_TOLERANCE
        or whole > 0.1
    ):
        return None
    for _ in range(_MOST_STEPS):
        solution, size = _corrected(design, solution)
        if size * predictors <= TOLERANCE * float(solution.residual) / math.sqrt(moments.nobs):
            return Estimate(solution, "cholesky-single", refined=True)
    return None


def _corrected(design: Design, solution: Solution) -> tuple[Solution, float]:
    """Take one step of refinement, and return its size in the factor's units."""
    factor, place, rows_place = solution.factor, place_of(solution.coef), design.place
    kernels = design.kernels
    xp, scale, coef = place.xp, factor.scale, solution.centred_coef
    centre = rows_place.put(factor.centre)
    vector = rows_place.put(xp.concat([-coef, place.full(1, 1.0)]))

    def work(block: Block) -> tuple[Any, Array]:
        residuals = kernels.times(block, centre, vector[:, None])[:, 0]
        weighted = (
            residuals if block.weights is None else residuals * block.place.float64(block.weights)
        )
        return kernels.column_sums(block, centre, weighted), residuals @ weighted

    gradient, squares = map(place.put, design.reduce(Pass(work, streaming=True)))
    step = (gradient / scale)[:-1] @ solution.inverse / scale[-1]
    coef = coef + solution.inverse @ step * (scale[-1] / scale[:-1])
    residual = xp.sqrt(squares / scale[-1] ** 2 - step @ step)
    # The response's column of R must agree with the new coefficients, which fixes their intercept.
    effects = factor.r[:-1, :-1] @ (coef * scale[:-1] / scale[-1])
    r = xp.concat([factor.r[:, :-1], xp.concat([effects, residual[None]])[:, None]], axis=1)
    return solve(factor._replace(r=r), solution.roundoff), float(xp.linalg.vector_norm(step))
