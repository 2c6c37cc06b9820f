"""Spline bases as piecewise polynomials, which any array library can evaluate."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array, place_of


class Piecewise(NamedTuple):
    """Piece i runs up to knots[i], and the last from the last knot on.

    There, column j is the sum over d of coefficients[d, j, i] (x - origins[i])^d.
    """

    knots: Array
    origins: Array
    coefficients: Array

    def __call__(self, x: Array) -> Array:
        """Return a columns x rows matrix."""
        place = place_of(x)
        xp = place.xp
        piece = xp.searchsorted(place.put(self.knots), xp.asarray(x, copy=True), side="right")
        distance = x - xp.take(place.put(self.origins), piece)
        result = xp.take(place.put(self.coefficients[-1]), piece, axis=1)
        for coefficients in self.coefficients[-2::-1]:
            result = result * distance + xp.take(place.put(coefficients), piece, axis=1)
        return result

    def combined(self, matrix: Array) -> "Piecewise":
        """Return the basis whose columns are these times `matrix`."""
        return self._replace(coefficients=matrix.T @ self.coefficients)


def _pieces(
    spline: Array, knots: tuple[float, ...], degree: int, *, linear_ends: bool
) -> Piecewise:
    distinct = np.unique(knots)
    origins = np.concatenate([distinct[:1], distinct])
    terms = np.stack([spline(origins, nu=d).T / math.factorial(d) for d in range(degree + 1)])
    if linear_ends:
        terms[2:, :, [0, -1]] = 0
    return Piecewise(distinct, origins, terms)


def _b_splines(knots: tuple[float, ...], degree: int) -> Array:
    from scipy.interpolate import BSpline

    # As in R, each inner knot that falls on a bound makes a B-spline that is zero everywhere.
    low, high = knots[0], knots[-1]
    inner = [knot for knot in knots if low < knot < high]
    columns = np.eye(len(inner) + degree + 1, len(knots) + degree - 1, knots.count(low) - 1)
    return BSpline(np.pad([low, *inner, high], degree, mode="edge"), columns, degree)


@lru_cache(maxsize=64)
def b_spline_basis(knots: tuple[float, ...], degree: int) -> Piecewise:
    """Return R's bs(): B-splines without the first, whose end pieces run on beyond the knots."""
    basis = _pieces(_b_splines(knots, degree), knots, degree, linear_ends=False)
    return basis._replace(coefficients=basis.coefficients[:, 1:])


@lru_cache(maxsize=64)
def natural_basis(knots: tuple[float, ...]) -> Piecewise:
    """Return R's ns(): the combinations of cubic B-splines that are straight at both ends."""
    spline = _b_splines(knots, 3)
    free = orthogonal_to(spline([knots[0], knots[-1]], nu=2)[:, 1:])
    return _pieces(spline, knots, 3, linear_ends=True).combined(np.pad(free, ((1, 0), (0, 0))))


@lru_cache(maxsize=64)
def cardinal_basis(knots: tuple[float, ...], means: tuple[float, ...] = ()) -> Piecewise:
    """Return formulaic's cr(): natural splines that are each 1 at one knot and 0 at the others.

    Given their `means`, return the combinations of them whose mean is 0.
    """
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    basis = _pieces(spline, knots, 3, linear_ends=True)
    return basis.combined(orthogonal_to(np.array([means]))) if means else basis


def orthogonal_to(rows: Array) -> Array:
    return np.linalg.qr(rows.T, mode="complete")[0][:, len(rows) :]
