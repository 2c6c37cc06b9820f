"""Ridge and principal-component paths, which are closed forms in the singular values."""

import math
from typing import Any

import numpy as np

from gpureg.backend.decompose import qr_upper
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_ones
from gpureg.search.crossvalidation import Curve, curve_of
from gpureg.search.standardised import Standardised


def ridge_path(problem: Standardised, penalties: Array) -> Array:
    values, response, right = problem.spectrum
    return response * values / (values**2 + penalties[:, None]) @ right


def ridge_range(problem: Standardised) -> tuple[float, float]:
    """Return penalties for nearly all shrinkage of the first component, and little of the last."""
    squares = problem.spectrum[0] ** 2 if len(problem.spectrum[0]) else np.ones(1)
    return 1e3 * squares[0], min(1e-3, 0.01 * len(squares) / problem.data.nobs) * squares[-1]


def component_path(problem: Standardised, count: int) -> Array:
    """Return the fits on 1 to `count` components. Beyond the rank, the last repeats."""
    values, response, right = (each[:count] for each in problem.spectrum)
    path = np.zeros((count, right.shape[1]))
    path[: len(values)] = (response / values)[:, None] * right
    return np.cumsum(path, axis=0, out=path)


def leave_one_out(design: Design, problem: Standardised, penalties: Array) -> Curve:
    """Return ridge's errors on each row when it is left out, from one pass.

    That error is e / (1 - h) under the penalty that one row fewer would bring.
    """
    data, design = problem.data, with_ones(design)
    place, (values, _, right) = design.place, problem.spectrum
    penalties = penalties * (1 - 1 / data.nobs)
    root_weight, size = math.sqrt(data.weight), len(data.means) + 1
    # Scores on the components, whose leverage shrinks, and on the free columns, whose does not.
    shrinking = np.zeros((size, len(values)))
    shrinking[problem.penalised + 1] = right.T / problem.units[:, None]
    shrinking[problem.free + 1] = -problem.free_coef[:, :-1] @ right.T
    fixed = np.zeros((size, len(problem.free) + 1))
    fixed[0, 0] = problem.intercept
    if len(problem.free):
        inverse = np.linalg.pinv(data.as_modelled(problem.intercept)[:, problem.free] / root_weight)
        fixed[problem.free + 1, 1:] = qr_upper(inverse.T).T
    slopes = problem.models(ridge_path(problem, penalties))[:, 1:]
    residuals = np.vstack([np.zeros(len(penalties)), -slopes.T, np.ones(len(penalties))])
    shares = np.vstack(
        [1 / (values[:, None] ** 2 + penalties), np.ones((fixed.shape[1], len(penalties)))]
    )
    matrix = place.put(np.hstack([shrinking, fixed, residuals]))
    shares = place.put(shares / data.weight)
    centre = place.put(np.append(0.0, data.means * problem.intercept))
    kernels = design.kernels

    def work(block: Block) -> tuple[Any, Any]:
        product = kernels.times(block, centre, matrix)
        scores, errors = product[:, : shares.shape[0]], product[:, shares.shape[0] :]
        weights = block.row_weights()
        squares = (errors / (1 - weights[:, None] * ((scores * scores) @ shares))) ** 2
        return weights @ squares, weights @ (squares * squares)

    total, squares = map(to_host, design.reduce(Pass(work, row_cells=matrix.shape[1])))
    curve = curve_of(total, squares, data.weight, data.nobs)
    return curve._replace(mean=np.nan_to_num(curve.mean, nan=np.inf))
