"""A Newton step, as the coefficients of a weighted least-squares fit, and changes of centre."""

import math

import numpy as np

from gpureg.backend.place import Array, dot, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.errors import DataError
from gpureg.inference.prediction import whitening
from gpureg.linalg.climb import Estimate, factorise, is_small
from gpureg.linalg.moments import Moments, predictor_means
from gpureg.linalg.solve import Solution


def solved(working: Design, moments: Moments, *, is_rough: bool = False) -> Estimate:
    """A factor that gives only a step, and no standard errors, `is_rough`."""
    return factorise(working, moments, "auto", small=not is_rough and is_small(working, moments))


def next_centre(working: Design, moments: Moments) -> Array:
    """Return the weighted means. A centre that follows them loses no digits to a far row."""
    layout = working.columns.layout
    return predictor_means(moments, layout) if layout.intercept else moments.centre


def step_of(solution: Solution, centre: Array) -> Array:
    """Return a working fit's coefficients, for the design less `centre`."""
    factor = solution.factor
    if not factor.intercept:
        return solution.coef
    return recentred(solution.centred_coef, factor.centre, centre, factor.centre[-1])


def sized_step(solution: Solution) -> tuple[Array, float]:
    """Return the step about the factor's centre, and its length in standard errors.

    The square of the length is the deviance that the step promises.
    """
    whitened = whitened_step(solution)
    step = dot(solution.inverse, whitened) / solution.factor.scale[:-1]
    return step, math.sqrt(float(dot(whitened, whitened)))


def recentred(coef: Array, old: Array, new: Array, constant: Array = 0.0) -> Array:
    """Turn coefficients about the centre `old` into those about `new`, and add a constant.

    Without an intercept both centres are 0. `coef` may be a matrix, with a column for each model.
    """
    shift = constant + dot((new - old)[:-1], coef)
    return namespace(coef).concat([coef[:1, ...] + shift, coef[1:, ...]])


def whitened_step(solution: Solution) -> Array:
    factor = solution.factor
    effects = solution.effects * factor.scale[-1]
    if factor.intercept:
        effects[0] += factor.centre[-1] * factor.scale[0] / solution.inverse[0, 0]
    return effects


def reach_of(step: Array, centre: Array, first: Solution) -> float:
    """Return how far a step moves the linear predictor, under the weights of the `first` pass."""
    factor = first.factor
    moves = factor.r[:, :-1] @ (recentred(step, centre, factor.centre) * factor.scale[:-1])
    return float(namespace(step).linalg.vector_norm(moves))


def step_within(reach: float, solution: Solution, centre: Array, first: Solution) -> Array:
    """Return the best step of a limited reach (Levenberg and Marquardt).

    Where the information has all but vanished in one direction, Newton's step runs off along it,
    and a share of that step would make no progress in the others.
    """
    xp, basis = namespace(centre), whitening(first)
    r = solution.factor.about(first.factor.centre)
    left, values, right = xp.linalg.svd(r[:, :-1] @ basis, full_matrices=False)
    gradient, curvature = to_host(values * (r[:, -1] @ left)), to_host(values) ** 2
    damping = np.linalg.norm(gradient) / reach
    for _ in range(100):
        if np.linalg.norm(gradient / (curvature + damping / 2)) > reach:
            break
        damping /= 2
    whitened = place_of(centre).put(gradient / (curvature + damping))
    return recentred(basis @ (whitened @ right), first.factor.centre, centre)


def not_converged() -> DataError:
    return DataError(
        "The fit did not converge. Look for extreme values in the predictors, the offset or the "
        "weights. A logistic or Poisson model may also take firth=True."
    )
