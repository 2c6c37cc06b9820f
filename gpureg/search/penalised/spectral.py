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
    values, effects, right = problem.spectrum
    return effects * values / (values**2 + penalties[:, None]) @ right


def ridge_range(problem: Standardised) -> tuple[float, float]:
    """Return penalties for nearly all shrinkage of the first component, and little of the last."""
    squares = problem.spectrum.values**2 if len(problem.spectrum.values) else np.ones(1)
    return 1e3 * squares[0], min(1e-3, 0.01 * len(squares) / problem.data.nobs) * squares[-1]


def component_path(problem: Standardised, count: int) -> Array:
    """Return the fits on 1 to `count` components. Beyond the rank, the last repeats."""
    values, effects, right = (each[:count] for each in problem.spectrum)
    path = np.zeros((count, right.shape[1]))
    path[: len(values)] = (effects / values)[:, None] * right
    return np.cumsum(path, axis=0, out=path)


def leave_one_out(design: Design, problem: Standardised, penalties: Array) -> Curve:
    """Return ridge's errors on each row when it is left out, from one pass.

    That error is e / (1 - h) under the penalty that one row fewer would bring.
    """
    data, design = problem.data, with_ones(design)
    place, values, right = design.place, problem.spectrum.values, problem.spectrum.right
    penalties = penalties * (1 - 1 / data.nobs)
    root_weight, size = math.sqrt(data.weight), len(data.means) + 1
    # Scores on the components, whose leverage shrinks, and on the unpenalised columns.
    shrinking = np.zeros((size, len(values)))
    shrinking[problem.penalised + 1] = right.T / problem.units[:, None]
    shrinking[problem.unpenalised + 1] = -problem.unpenalised_coef[:, :-1] @ right.T
    fixed = np.zeros((size, len(problem.unpenalised) + 1))
    centre = np.zeros(size)
    if problem.intercept:
        fixed[0, 0], centre[1:] = 1.0, data.means
    if len(problem.unpenalised):
        columns = data.as_modelled(problem.intercept)[:, problem.unpenalised]
        fixed[problem.unpenalised + 1, 1:] = qr_upper(np.linalg.pinv(columns / root_weight).T).T
    slopes = problem.models(ridge_path(problem, penalties))[:, 1:]
    residuals = np.vstack([np.zeros(len(penalties)), -slopes.T, np.ones(len(penalties))])
    shares = np.vstack(
        [1 / (values[:, None] ** 2 + penalties), np.ones((fixed.shape[1], len(penalties)))]
    )
    matrix = place.put(np.hstack([shrinking, fixed, residuals]))
    shares = place.put(shares / data.weight)
    centre, kernels = place.put(centre), design.kernels

    def work(block: Block) -> tuple[Any, Any]:
        product = kernels.times(block, centre, matrix)
        scores, errors = product[:, : shares.shape[0]], product[:, shares.shape[0] :]
        weights = block.row_weights()
        squares = (errors / (1 - weights[:, None] * ((scores * scores) @ shares))) ** 2
        return weights @ squares, weights @ (squares * squares)

    total, squares = map(to_host, design.reduce(Pass(work, row_cells=matrix.shape[1])))
    curve = curve_of(total, squares, data.weight, data.nobs)
    return curve._replace(mean=np.nan_to_num(curve.mean, nan=np.inf))
