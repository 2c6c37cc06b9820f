"""Least squares from a factor, with the rule that decides which columns are aliased."""

from typing import Any, NamedTuple

from gpureg.backend.decompose import invert_upper
from gpureg.backend.place import UNIT_ROUNDOFF, Array, namespace, place_of
from gpureg.linalg.factor import Factor

# A column is known to within this share of its norm, or four times its dtype's roundoff if that
# is more, plus the second share of its spread about the centre.
_NORM_NOISE = 1e-14
_SPREAD_NOISE = 1e-12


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

    @property
    def aliased(self) -> Array:
        return namespace(self.inverse).linalg.diagonal(self.inverse) == 0

    @property
    def involved(self) -> Array:
        """Which columns take part in a dependency, so that their coefficients are arbitrary."""
        xp, offsets = namespace(self.coef), self.factor.offsets[..., None, :-1]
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
        return _noise_levels(self.factor, self.roundoff)

    @property
    def resolution(self) -> Array:
        """The residual norm at which the response would be aliased, and the fit exact."""
        # The predictors are taken at face value here, whatever their dtype.
        noise = _noise_levels(self.factor, (0.0,) * self.factor.n_columns + self.roundoff[-1:])
        xp = namespace(noise)
        carried = (self.inverse @ self.effects[..., None])[..., 0] * noise[..., :-1]
        return xp.sqrt(xp.vecdot(carried, carried) + noise[..., -1] ** 2)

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
        constant = remainders[..., -1] - xp.vecdot(remainders[..., 1:-1], slopes)
        return xp.concat([(constant / remainders[..., 0])[..., None], slopes], axis=-1)


class _Reduced(NamedTuple):
    inverse: Array
    effects: Array
    residual: Array
    aliased: Array
    dependence: Array | None = None


def solve(factor: Factor, roundoff: tuple[float, ...]) -> Solution:
    """Solve on the columns that are not aliased. `roundoff` is that of each column's dtype.

    Column j is aliased when what the earlier kept columns leave of it is no larger than the noise
    in the combination that leaves it: |R_jj| <= norm(c * noise), with c_j = 1.
    """
    reduced = _without_aliased(factor.r, _noise_levels(factor, roundoff)[..., :-1])
    return _judged_exact(_solution(factor, roundoff, factor.offsets, reduced))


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
    return _judged_exact(
        solution._replace(factor=factor, effects=effects, residual=residual, coef=coef)
    )


def _judged_exact(solution: Solution) -> Solution:
    inexact = place_of(solution.coef).float64(solution.residual > solution.resolution)
    return without_noise(solution._replace(residual=solution.residual * inexact))


def without_noise(solution: Solution) -> Solution:
    """In an exact fit, set to 0 the coefficients that cannot move the response's last digits."""
    factor, xp = solution.factor, namespace(solution.coef)
    if not bool(xp.any(solution.exact)):
        return solution
    norms = xp.hypot(factor.scale, factor.centre * factor.scale[..., :1])
    negligible = xp.abs(solution.coef) * norms[..., :-1] <= 8 * UNIT_ROUNDOFF * norms[..., -1:]
    return solution._replace(
        coef=xp.where(negligible & solution.exact[..., None], 0.0, solution.coef)
    )


def solve_inverted(
    factor: Factor, roundoff: tuple[float, ...], inverse: Array, inverse_bound: float
) -> Solution:
    """Do as `solve`, given the inverse of R and a bound on its 2-norm.

    The bound nearly always shows that no column can be aliased, which spares judging them.
    """
    offsets, r = factor.offsets, factor.r
    noise = max(4 * max(roundoff), _NORM_NOISE) * (1 + float(offsets @ offsets) ** 0.5)
    if not (noise + _SPREAD_NOISE) * inverse_bound < 0.5:
        return solve(factor, roundoff)
    reduced = _Reduced(inverse[:-1, :-1], r[:-1, -1], r[-1, -1], None)
    return _solution(factor, roundoff, offsets, reduced)


def noise_norms(roundoff: Array, offsets: Array, spreads: Array) -> Array:
    """Return how far columns may be from those that were meant, given their norms' two parts."""
    xp = namespace(offsets)
    return (
        xp.maximum(4 * roundoff, _NORM_NOISE) * xp.hypot(offsets, spreads) + _SPREAD_NOISE * spreads
    )


def _noise_levels(factor: Factor, roundoff: tuple[float, ...]) -> Array:
    place = place_of(factor.r)
    levels = noise_norms(place.asarray(roundoff), factor.offsets, place.full((), 1.0))
    # A level above 1 already aliases its column, and its square must stay finite.
    return place.xp.minimum(levels, 2.0)


def _solution(
    factor: Factor, roundoff: tuple[float, ...], offsets: Array, reduced: _Reduced
) -> Solution:
    inverse, effects, residual, _, dependence = reduced
    root = inverse
    if factor.intercept:
        root = namespace(inverse).asarray(inverse, copy=True)
        root[..., :1, :] -= offsets[..., None, :-1] @ inverse
    coef = _coefficients(factor, inverse, effects)
    return Solution(factor, roundoff, inverse, root, effects, residual, coef, dependence)


def _coefficients(factor: Factor, inverse: Array, effects: Array) -> Array:
    xp, scale = namespace(inverse), factor.scale
    coef = (inverse @ effects[..., None])[..., 0] * (scale[..., -1:] / scale[..., :-1])
    if factor.intercept:
        coef[..., 0] += factor.centre[..., -1] - xp.vecdot(factor.centre[..., :-1], coef)
    return coef


def _without_aliased(r: Array, noise: Array) -> _Reduced:
    place = place_of(r)
    xp, square = place.xp, r[..., :-1, :-1]
    tiny = xp.abs(xp.linalg.diagonal(square)) <= noise
    if bool(xp.any(tiny)):
        square = square + 4 * place.eye(square.shape[-1]) * place.float64(tiny)[..., None, :]
    inverse = invert_upper(square)
    # Column j of the inverse is c / R_jj, so one product judges every column.
    aliased = ~(((noise * noise)[..., None, :] @ (inverse * inverse))[..., 0, :] < 1) | tiny
    if not bool(xp.any(aliased)):
        return _Reduced(inverse, r[..., :-1, -1], xp.abs(r[..., -1, -1]), aliased)
    # That is only a guess beyond the first aliased column. Each round of judging against the
    # columns that were kept settles at least one more, and nearly always all of them.
    for _ in range(square.shape[-1] + 1):
        reduced = _judge(r, noise, aliased)
        if bool(xp.all(reduced.aliased == aliased)):
            break
        aliased = reduced.aliased
    return reduced if bool(xp.any(aliased)) else reduced._replace(dependence=None)


def _judge(r: Array, noise: Array, guess: Array) -> _Reduced:
    """Triangularise without the `guess` columns, then judge each against the earlier kept ones."""
    place = place_of(r)
    xp, size = place.xp, r.shape[-1] - 1
    identity, kept = place.eye(size), place.float64(~guess)[..., None, :]
    # A dropped column is replaced by a unit vector of its own, so that every fit in a batch keeps
    # the same shape.
    q, upper = xp.linalg.qr(xp.concat([r[..., :-1] * kept, identity * (1 - kept)], axis=-2))
    q = q[..., : size + 1, :] * kept
    inverse = invert_upper(upper + identity * place.float64(upper == 0)) * kept * kept.mT
    earlier = xp.triu(q.mT @ r, k=1)
    left = r - q @ earlier
    squares = xp.vecdot(left, left, axis=-2)
    combination = identity - inverse @ earlier[..., :-1]
    allowed = ((noise * noise)[..., None, :] @ (combination * combination))[..., 0, :]
    aliased = ~(squares[..., :-1] > allowed)
    return _Reduced(
        inverse, earlier[..., -1], xp.sqrt(squares[..., -1]), aliased, combination * (1 - kept)
    )
