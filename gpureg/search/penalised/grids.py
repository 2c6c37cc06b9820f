"""The penalties that are tried when none are given."""

from collections.abc import Iterator

import numpy as np

from gpureg.backend.place import Array
from gpureg.search.crossvalidation import Curve
from gpureg.search.penalised import lasso, spectral
from gpureg.search.standardised import Standardised

GRID_SIZE = 100


def default_grids(problem: Standardised, l1_ratio: float) -> Iterator[Array]:
    """Yield the usual grid, and then ones that reach further and further down."""
    if l1_ratio:
        highest = lasso.largest_penalty(problem, l1_ratio)
        lowest = highest * (1e-4 if problem.data.nobs > problem.a.shape[1] else 1e-2)
    else:
        highest, lowest = spectral.ridge_range(problem)
    for depth in range(8):
        yield np.geomspace(highest, lowest / 100.0**depth, GRID_SIZE)


def stops_short(problem: Standardised, last: Array, curve: Curve) -> bool:
    """Say whether a smaller penalty than that of the solution `last` may fit clearly better."""
    total, spare = problem.b @ problem.b, problem.data.nobs - problem.a.shape[1] - 1
    if spare <= 0:
        mean = curve.mean
        falling = 1e-14 * total < mean[-1] < mean[-5] / 1.1
        return bool(falling) and curve.choice("min") == len(mean) - 1
    # The curve can be flat above a predictor on a small scale, so least squares is the judge:
    # noise alone lets it gain p / (n - p) of its error.
    least = spectral.ridge_path(problem, np.zeros(1))[0]
    left, gained = problem.b - problem.a @ least, problem.a @ (least - last)
    return bool(gained @ gained > left @ left * problem.a.shape[1] / spare + 1e-14 * total)
