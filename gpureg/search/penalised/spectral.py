"""The paths of ridge, principal components and partial least squares, from the singular values."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.decompose import qr_upper
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_ones
from gpureg.search.crossvalidation import Curve, curve_of
from gpureg.search.standardised import Standardised

# What is left of the response below this share is rounding, and gives no further component.
_EXHAUSTED = 1e-14


def ridge_path(problem: Standardised, penalties: Array) -> Array:
    values, effects, right = problem.spectrum
    return effects * values / (values**2 + penalties[:, None]) @ right


def ridge_range(problem: Standardised) -> tuple[float, float]:
    """Return penalties for nearly all shrinkage of the first component, and little of the last."""
    squares = problem.spectrum.values**2 if len(problem.spectrum.values) else np.ones(1)
    return 1e3 * squares[0], min(1e-3, 0.01 * len(squares) / problem.data.nobs) * squares[-1]


class Components(NamedTuple):
    """The fits on 1, 2, ... components, and each component's share of the predictors' variance."""

    solutions: Array
    shares: Array


def component_path(problem: Standardised, count: int) -> Components:
    """Return the fits on 1 to `count` components. Beyond the rank, the last repeats."""
    values, effects, right = (each[:count] for each in problem.spectrum)
    path, shares = np.zeros((count, right.shape[1])), np.zeros(count)
    path[: len(values)] = (effects / values)[:, None] * right
    shares[: len(values)] = values**2 / np.sum(problem.spectrum.values**2)
    return Components(np.cumsum(path, axis=0, out=path), shares)


def latent_path(problem: Standardised, count: int) -> Components:
    """Return `count` fits by partial least squares. Once one is least squares, it repeats.

    The fit on k components is the best within the first k weight vectors, which come from the
    bidiagonalisation of Golub and Kahan. In the singular vectors' coordinates A is diagonal. Both
    bases are orthogonalised anew and the response is deflated, as Bjorck and Indahl (2017) advise.
    """
    values, effects, right = problem.spectrum
    size, rest = min(count, len(values)), effects.copy()
    weights, scores, directions = np.zeros((3, size, len(values)))
    steps, shares = np.zeros((count, len(values))), np.zeros(count)
    for k in range(size):
        weight = _orthogonal(values * rest, weights[:k])[0]
        if np.linalg.norm(rest) <= _EXHAUSTED * np.linalg.norm(effects) or not weight.any():
            break
        weights[k] = weight / np.linalg.norm(weight)
        score, along = _orthogonal(values * weights[k], scores[:k])
        if (norm := np.linalg.norm(score)) <= _EXHAUSTED * values[-1]:
            break
        scores[k], directions[k] = score / norm, (weights[k] - along @ directions[:k]) / norm
        effect = scores[k] @ rest
        rest -= effect * scores[k]
        steps[k], shares[k] = effect * directions[k], np.sum((values * scores[k]) ** 2)
    return Components(np.cumsum(steps, axis=0) @ right, shares / np.sum(values**2))


def _orthogonal(vector: Array, basis: Array) -> tuple[Array, Array]:
    """Return what orthonormal rows leave of a vector, and its coordinates along them."""
    first = basis @ vector
    vector = vector - first @ basis
    second = basis @ vector
    return vector - second @ basis, first + second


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
        weights = own = block.row_weights()
        if block.frequencies is not None:
            # A leverage belongs to one copy of a row.
            own = weights / place.xp.clip(place.float64(block.frequencies), 1.0, None)
        squares = (errors / (1 - own[:, None] * ((scores * scores) @ shares))) ** 2
        return weights @ squares, weights @ (squares * squares)

    total, squares = map(to_host, design.reduce(Pass(work, row_cells=matrix.shape[1])))
    curve = curve_of(total, squares, data.weight, data.nobs)
    return curve._replace(mean=np.nan_to_num(curve.mean, nan=np.inf))
