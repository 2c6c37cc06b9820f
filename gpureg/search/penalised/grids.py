"""The penalties that are tried when none are given."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from gpureg.backend.place import Array
from gpureg.search.crossvalidation import Curve
from gpureg.search.penalised import lasso, spectral
from gpureg.search.standardised import Standardised

GRID_SIZE = 100
_DEPTHS, _LIKELIHOOD_DEPTHS = 8, 4


def default_grids(problem: Standardised, l1_ratio: float) -> Iterator[Array]:
    """Yield the usual grid, and then ones that reach further and further down."""
    if l1_ratio:
        highest = lasso.largest_penalty(problem, l1_ratio)
        lowest = highest * (1e-4 if problem.data.nobs > problem.a.shape[1] else 1e-2)
    else:
        highest, lowest = spectral.ridge_range(problem)
    return _deepening(highest, lowest)


def likelihood_grids(pull: float, l1_ratio: float, *, is_tall: bool) -> Iterator[Array]:
    """Yield glmnet's grid, and then deeper ones. `pull` is the lasso's largest penalty.

    Ridge starts a thousand times higher, so it goes on until it is as low as the lasso ends.
    """
    pull = pull or 1.0
    highest, share = pull / max(l1_ratio, 1e-3), 1e-4 if is_tall else 1e-2
    return islice(_deepening(highest, (highest if l1_ratio else pull) * share), _LIKELIHOOD_DEPTHS)


def _deepening(highest: float, lowest: float) -> Iterator[Array]:
    for depth in range(_DEPTHS):
        yield np.geomspace(highest, lowest / 100.0**depth, GRID_SIZE)


def deviance_still_falls(curve: Curve) -> bool:
    """Say whether the held-out deviance falls at the end, by a share of the first that matters."""
    mean = curve.mean
    return curve.choice("min") == len(mean) - 1 and bool(mean[-5] - mean[-1] > 2e-3 * mean[0])


def squares_still_fall(curve: Curve, total: float) -> bool:
    """Say whether held-out squared errors fall at the end, and exceed the rounding of `total`."""
    mean = curve.mean
    return bool(1e-14 * total < mean[-1] < mean[-5] / 1.1) and curve.choice("min") == len(mean) - 1


def stops_short(problem: Standardised, last: Array, curve: Curve) -> bool:
    """Say whether a smaller penalty than that of the solution `last` may fit clearly better."""
    total, spare = problem.b @ problem.b, problem.data.nobs - problem.a.shape[1] - 1
    if spare <= 0 or problem.positive:
        return squares_still_fall(curve, total)
    # The curve can be flat above a predictor on a small scale, so least squares is the judge:
    # noise alone lets it gain p / (n - p) of its error.
    least = spectral.ridge_path(problem, np.zeros(1))[0]
    left, gained = problem.b - problem.a @ least, problem.a @ (least - last)
    return bool(gained @ gained > left @ left * problem.a.shape[1] / spare + 1e-14 * total)
