"""Least squares from a factor, with the rule that decides whether a fit is exact."""

from typing import Any, NamedTuple

from gpureg.backend.place import (
    UNIT_ROUNDOFF,
    Array,
    dot,
    entry,
    matvec,
    namespace,
    place_of,
    ratios,
    vecdot,
)
from gpureg.linalg.factor import Factor
from gpureg.linalg.rank import (
    CONFIRMED,
    FACTOR_NOISE,
    LAST_DIGIT,
    MOST_GROWTH,
    NORM_NOISE,
    rank_noise,
    stored_noise,
    without_aliased,
)

# Residuals may be rounding up to the columns' last digits, plus a share of their norms about the
# centre: the first for a residual that is read from a factor, and the second once it is refined.
FACTORED_ROUNDING = 3e-14
REFINED_ROUNDING = 2e-15
# Whatever the rounding, a fit that leaves more than this share of the response's spread is inexact.
MOST_IF_EXACT = 1e-6


class Solution(NamedTuple):
    """The fit of the last column of a factor on the others. Arrays may have leading batch axes.

    Only `coef` is in the data's units, and the rest in the factor's. An aliased column has zeros
    throughout.
    """

    factor: Factor
    roundoff: tuple[float, ...]
    # T, for which the centred and scaled design times T has orthonormal columns, and the same
    # for the design without its centring: (X'WX)^-1 is root root' / (scale scale').
    inverse: Array
    root: Array
    # The response's coordinates in those columns, and the norm of what they leave.
    effects: Array
    residual: Array
    coef: Array
    # Column j holds the combination of columns that is zero if j is aliased. None if none is.
    dependence: Array | None = None
    # Flags for coefficients that are not reported although their columns are kept, or None.
    withheld: Array | None = None

    @property
    def aliased(self) -> Array:
        return namespace(self.inverse).linalg.diagonal(self.inverse) == 0

    @property
    def involved(self) -> Array:
        """Which columns take part in a dependency, so that their coefficients are arbitrary."""
        xp, offsets = namespace(self.coef), centre_norms(self.factor)[..., None, :-1]
        assert self.dependence is not None
        flags = xp.abs(self.dependence) > 1e-8
        if self.factor.intercept:
            constant = self.dependence[..., :1, :] - offsets @ self.dependence
            flags[..., :1, :] = xp.abs(constant) > 1e-8 * (
                1 + xp.abs(offsets) @ xp.abs(self.dependence)
            )
        return xp.any(flags, axis=-1)

    @property
    def noise(self) -> Array:
        """How far each column may be from the one that was meant."""
        return _stored_levels(self.factor, self.roundoff)

    @property
    def resolution(self) -> Array:
        """A generous bound on how far rounding may move the residual norm."""
        # The predictors are taken at face value here, whatever their dtype.
        roundoff = (0.0,) * self.factor.n_columns + self.roundoff[-1:]
        return _carried(self, _stored_levels(self.factor, roundoff))

    @property
    def sums_of_squares(self) -> tuple[Array, Array]:
        """What the predictors explain of the response, about its mean if there is an intercept,
        and what they leave.
        """
        effects = self.effects[..., int(self.factor.intercept) :]
        return namespace(effects).vecdot(effects, effects), self.residual**2

    @property
    def constant_noise(self) -> Array:
        """The spread up to which the response is a constant."""
        factor, xp = self.factor, namespace(self.coef)
        offset = factor.centre[..., -1] * (factor.scale[..., 0] / factor.scale[..., -1])
        return LAST_DIGIT * xp.abs(offset) + FACTORED_ROUNDING

    @property
    def rank(self) -> Any:
        """The number of kept columns: an int, or an array for a batch."""
        if self.dependence is None and self.coef.ndim == 1:
            return self.coef.shape[0]
        count = namespace(self.coef).count_nonzero(~self.aliased, axis=-1)
        return count if count.ndim else int(count)

    @property
    def exact(self) -> Array:
        return self.residual == 0

    def coordinates(self, vectors: Array) -> Array:
        """Turn columns in the space of the factor's rows into those of the whitened design."""
        if self.dependence is None:
            return vectors[:-1, :]
        return self.inverse.mT @ (self.factor.r[:, :-1].mT @ vectors)

    @property
    def centred_coef(self) -> Array:
        """The coefficients of the columns less `centre`, for the response less its centre."""
        factor, xp = self.factor, namespace(self.coef)
        if not factor.intercept:
            return self.coef
        slopes, remainders = self.coef[..., 1:], factor.r[..., 0, :] * factor.scale
        constant = entry(remainders, -1) - vecdot(remainders[..., 1:-1], slopes)
        coef = xp.asarray(self.coef, copy=True)
        coef[..., 0] = constant / entry(remainders, 0)
        return coef


def solve(factor: Factor, roundoff: tuple[float, ...]) -> Solution:
    """Solve on the columns that are not aliased. `roundoff` is that of each column's dtype."""
    place, offsets = place_of(factor.r), centre_norms(factor)
    xp, varying = place.xp, factor.r[..., int(factor.intercept) :, :-1]
    norms = xp.hypot(offsets[..., :-1], place.full((), 1.0))
    spreads = xp.sqrt(xp.vecdot(varying, varying, axis=-2))
    noise = _bounded(rank_noise(place.asarray(roundoff[:-1]), norms, spreads, 1.0))
    return judged_exact(_solution(factor, roundoff, offsets, *without_aliased(factor.r, noise)))


def for_responses(
    solution: Solution, effects: Array, residual: Array, scale: Array, centre: Array
) -> Solution:
    """Return the solution of the same design for another response, or for a batch of them.

    A batch shares the design's matrices, so its `factor.r` does not hold the responses.
    """
    old, xp = solution.factor, namespace(effects)

    def beside(shared: Array, own: Array) -> Array:
        return xp.concat([xp.broadcast_to(shared[:-1], effects.shape), own[..., None]], axis=-1)

    factor = old._replace(scale=beside(old.scale, scale), centre=beside(old.centre, centre))
    if effects.ndim == 1:
        column = old.r[:, :-1] @ (solution.inverse @ effects)
        column = xp.concat([column[:-1], residual[None]])
        factor = factor._replace(r=xp.concat([old.r[:, :-1], column[:, None]], axis=1))
    coef = _coefficients(factor, solution.inverse, effects)
    return judged_exact(
        solution._replace(factor=factor, effects=effects, residual=residual, coef=coef)
    )


def judged_exact(solution: Solution, rounding: float = FACTORED_ROUNDING) -> Solution:
    """Set the residual to 0 where it is only the rounding of float64, whatever the data's dtype.

    In such a fit, coefficients that cannot move the response's last digits become 0 too.
    """
    factor, place, floor = solution.factor, place_of(solution.coef), solution.constant_noise
    xp = place.xp
    if solution.roundoff[-1] == CONFIRMED:
        return solution
    if not bool(xp.any(solution.residual <= floor + MOST_IF_EXACT)):
        return solution
    explained, unexplained = solution.sums_of_squares
    spread = xp.sqrt(explained + unexplained)
    most = xp.where(spread <= floor, xp.inf, MOST_IF_EXACT * spread)
    noise = _carried(solution, _bounded(LAST_DIGIT * xp.abs(centre_norms(factor)) + rounding))
    exact = solution.residual <= xp.minimum(noise, most)
    norms = xp.hypot(factor.scale, factor.centre * factor.scale[..., :1])
    least = xp.minimum(8 * UNIT_ROUNDOFF * norms[..., -1], most * factor.scale[..., -1])
    negligible = xp.abs(solution.coef) * norms[..., :-1] <= least[..., None]
    return solution._replace(
        residual=solution.residual * place.float64(~exact),
        coef=xp.where(negligible & exact[..., None], 0.0, solution.coef),
    )


def solve_inverted(
    factor: Factor, roundoff: tuple[float, ...], inverse: Array, inverse_bound: float
) -> Solution:
    """Do as `solve`, given the inverse of R and a bound on its 2-norm.

    The bound nearly always shows that no column can be aliased, which spares judging them.
    """
    offsets, r = centre_norms(factor), factor.r
    noise = max(*roundoff, NORM_NOISE) * (1 + float(dot(offsets, offsets)) ** 0.5)
    if not MOST_GROWTH * (noise + FACTOR_NOISE) * inverse_bound < 0.5:
        return solve(factor, roundoff)
    return _solution(factor, roundoff, offsets, inverse[:-1, :-1], r[:-1, -1], r[-1, -1])


def _stored_levels(factor: Factor, roundoff: tuple[float, ...]) -> Array:
    place = place_of(factor.r)
    norms = place.xp.hypot(centre_norms(factor), place.full((), 1.0))
    # More generous than the rank rule, since a value may have been rounded more than once.
    return _bounded(2 * (stored_noise(2 * place.asarray(roundoff), norms) + FACTOR_NOISE))


def _bounded(noise: Array) -> Array:
    # A level above 1 already hides its column, and its square must stay finite.
    return namespace(noise).minimum(noise, 2.0)


def _carried(solution: Solution, noise: Array) -> Array:
    """Return the noise in the residuals, given that in each column."""
    xp = namespace(noise)
    carried = matvec(solution.inverse, solution.effects) * noise[..., :-1]
    return xp.sqrt(xp.vecdot(carried, carried) + noise[..., -1] ** 2)


def _solution(
    factor: Factor, roundoff: tuple[float, ...], offsets: Array, inverse: Array, effects: Array,
    residual: Array, dependence: Array | None = None,
) -> Solution:  # fmt: skip
    root = namespace(inverse).asarray(inverse, copy=True) if factor.intercept else inverse
    # The copy is contiguous, so NumPy need not make another for each product.
    coef = _coefficients(factor, root, effects)
    if factor.intercept:
        root[..., 0, :] = root[..., 0, :] - matvec(root.mT, offsets[..., :-1])
    return Solution(factor, roundoff, inverse, root, effects, residual, coef, dependence)


def _coefficients(factor: Factor, inverse: Array, effects: Array) -> Array:
    _, scale, centre, intercept = factor
    coef = matvec(inverse, effects) * ratios(entry(scale, -1), scale[..., :-1])
    if intercept:
        first = 0 if coef.ndim == 1 else (..., 0)
        coef[first] += entry(centre, -1) - vecdot(centre[..., :-1], coef)
    return coef


def centre_norms(factor: Factor) -> Array:
    """Return the norm of the constant `centre` in each column, signed, in units of `scale`."""
    return factor.centre * ratios(entry(factor.scale, 0), factor.scale)
