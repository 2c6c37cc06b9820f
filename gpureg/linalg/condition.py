"""Condition numbers in the 2-norm."""

import math
from collections.abc import Callable

from gpureg.backend.decompose import singular_values
from gpureg.backend.place import Array, namespace, place_of
from gpureg.linalg.factor import Factor
from gpureg.linalg.solve import Solution

_SVD_IS_FASTER = 24
_SVD_IS_AFFORDABLE = 1000


def spectral_norm(matrix: Array, steps: int = 4) -> float:
    """Return the largest singular value, by power iteration unless the matrix is tiny."""
    if matrix.shape[1] <= _SVD_IS_FASTER:
        return float(singular_values(matrix)[0]) if matrix.shape[1] else 0.0
    norm = _power_iteration(lambda vector: (matrix @ vector) @ matrix, matrix, steps)
    return 0.0 if math.isnan(norm) and not bool(namespace(matrix).any(matrix != 0)) else norm


def product_norm(left: Array, first: Array, middle: Array, second: Array) -> float:
    """Return the 2-norm of diag(left) first diag(middle) second, without forming a large one."""
    if second.shape[1] <= _SVD_IS_FASTER:
        return spectral_norm(left[:, None] * (first * middle) @ second)

    def squared(vector: Array) -> Array:
        image = left * (first @ (middle * (second @ vector)))
        return ((left * image) @ first * middle) @ second

    return _power_iteration(squared, second, 4)


def _power_iteration(squared: Callable[[Array], Array], like: Array, steps: int) -> float:
    """Return the norm of the A for which `squared` multiplies by A'A. It is as wide as `like`."""
    place = place_of(like)
    xp = place.xp
    # A fixed start with no pattern, so that it is not orthogonal to any structure in the data.
    vector = xp.sin(place.float64(xp.arange(1, like.shape[1] + 1, device=place.device)) ** 2)
    for _ in range(steps):
        vector = squared(vector / xp.linalg.vector_norm(vector))
    return math.sqrt(float(xp.linalg.vector_norm(vector)))


def kept_conditions(solution: Solution) -> tuple[float, float]:
    """Return the condition of the kept columns, without and with the response."""
    xp = namespace(solution.inverse)
    largest, smallest = spectral_norm(solution.factor.r), spectral_norm(solution.inverse)
    if bool(solution.exact):
        return largest * smallest, math.inf
    scaled = solution.inverse @ solution.effects
    response = math.sqrt(1 + float(xp.vecdot(scaled, scaled))) / float(solution.residual)
    return largest * smallest, largest * max(smallest, response)


def condition_number(solution: Solution) -> float:
    """Return the condition of the kept predictors, centred and scaled to equal norms."""
    xp, first = namespace(solution.inverse), int(solution.factor.intercept)
    kept = xp.nonzero(~solution.aliased[first:])[0]
    if kept.shape[0] < 2:
        return 1.0
    r = xp.take(solution.factor.r[first:, first:], kept, axis=1)
    unit = Factor.normalised(r, None, intercept=False)
    if kept.shape[0] <= _SVD_IS_AFFORDABLE:
        values = singular_values(unit.r)
        return float(values[0] / values[-1])
    inverse = xp.take(solution.inverse[first:, first:], kept, axis=0) * unit.scale[:, None]
    return spectral_norm(unit.r, 30) * spectral_norm(inverse, 30)
