"""Functions of the coefficients: their errors by the delta method, and whether they are known."""

from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array, place_of, to_host
from gpureg.inference.coefficients import Covariance
from gpureg.inference.prediction import Predictor, whitening
from gpureg.linalg.solve import Solution


class Combinations(NamedTuple):
    """Estimates, each with its gradient in the coefficients of the centred design, on the host."""

    values: Array
    gradients: Array

    def differences(self, first: Array, second: Array) -> "Combinations":
        return Combinations(*(each[first] - each[second] for each in self))


class Errors(NamedTuple):
    """Vectors on the host, in units of the residual error. `whitened` stays with the solution.

    `determined` is false where the value depends on which aliased column was left out, and
    `unbounded` true where it runs off with a separated coefficient.
    """

    se: Array
    determined: Array
    unbounded: Array
    whitened: Array


def centred(solution: Solution, matrix: Array) -> Array:
    """Turn combinations of the coefficients into those of the centred design's."""
    if not solution.factor.intercept:
        return matrix
    return matrix - matrix[:, :1] * to_host(solution.factor.centre)[:-1]


def predictions(predictor: Predictor, rows: Array, offset: Array | float) -> Combinations:
    """Return the linear predictor of some rows of the design."""
    gradients = rows - to_host(predictor.centre)[:-1]
    values = gradients @ to_host(predictor.coef) + predictor.constant + offset
    return Combinations(values, gradients)


def errors_of(
    gradients: Array, solution: Solution, covariance: Covariance, unbounded: Array | None
) -> Errors:
    determined = np.isfinite(gradients).all(axis=1)
    gradients = np.where(determined[:, None], gradients, 0.0)
    if solution.dependence is not None:
        determined &= ~_moves_with_aliased(gradients, solution)
    basis = whitening(solution)
    whitened = place_of(basis).put(gradients) @ basis
    running = np.zeros(len(gradients), dtype=bool)
    if unbounded is not None:
        running = to_host(Covariance(unknown=unbounded).touches(whitened))
    # Rounding may leave a variance of 0 just below it.
    se = np.sqrt(np.maximum(to_host(covariance.variances(whitened)), 0.0))
    return Errors(np.where(determined & ~running, se, np.nan), determined, running, whitened)


def _moves_with_aliased(gradients: Array, solution: Solution) -> Array:
    scale, centre = (to_host(each)[:-1] for each in (solution.factor.scale, solution.factor.centre))
    free = to_host(solution.dependence)[:, to_host(solution.aliased)]
    scaled = gradients / scale
    noise = 1e-6 * np.outer(np.linalg.norm(scaled, axis=1), np.linalg.norm(free, axis=0))
    if solution.factor.intercept:
        # Taking off a large centre leaves its rounding error.
        rounding = 8 * np.array(solution.roundoff[:-1]) * np.abs(centre) / scale
        noise += np.outer(np.abs(gradients[:, 0]), rounding @ np.abs(free))
    return (np.abs(scaled @ free) > noise).any(axis=1)
