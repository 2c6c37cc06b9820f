"""Least squares from a factor, with the rule that decides which columns are aliased."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gpureg.backend.decompose import invert_upper
from gpureg.backend.place import Array, namespace, place_of
from gpureg.linalg.factor import Factor

# A column is known to within this share of its norm, or four times its dtype's roundoff if that
# is more, plus the second share of its spread about the centre.
_NORM_NOISE = 1e-14
_SPREAD_NOISE = 1e-12


@dataclass(frozen=True)
class Solution:
    """The fit of the last column of a factor on the others. Arrays may have leading batch axes.

    Only `coef` is in the data's units, and the rest in the factor's. An aliased column has zeros
    throughout.
    """

    factor: Factor
    aliased: Array
    # The noise in each column, and the residual norm at which the response would be aliased.
    noise: Array
    resolution: Array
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
    def rank(self) -> Any:
        """The number of kept columns: an int, or an array for a batch."""
        if self.aliased.ndim > 1:
            return namespace(self.aliased).count_nonzero(~self.aliased, axis=-1)
        if self.dependence is None:
            return self.aliased.shape[0]
        return int(namespace(self.aliased).count_nonzero(~self.aliased))

    @property
    def exact(self) -> Array:
        return self.residual == 0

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


def noise_levels(factor: Factor, roundoff: Array) -> Array:
    """Return how far each column may be from the one that was meant, in the factor's units."""
    xp = namespace(factor.r)
    norms = xp.hypot(factor.offsets, place_of(factor.r).full((), 1.0))
    # A level above 1 already aliases its column, and its square must stay finite.
    return xp.minimum(xp.maximum(4 * roundoff, _NORM_NOISE) * norms + _SPREAD_NOISE, 2.0)


def solve(factor: Factor, roundoff: tuple[float, ...], inverse: Array | None = None) -> Solution:
    """Solve on the columns that are not aliased. `inverse` is that of R, if it is at hand.

    Column j is aliased when what the earlier kept columns leave of it is no larger than the noise
    in the combination that leaves it: |R_jj| <= norm(c * noise), with c_j = 1.
    """
    place = place_of(factor.r)
    xp = place.xp
    noise = noise_levels(factor, place.asarray(roundoff))
    reduced = _without_aliased(factor.r, noise[..., :-1], inverse)
    scaled = (reduced.inverse @ reduced.effects[..., None])[..., 0]

    # The response is judged with the predictors taken at face value, whatever their dtype.
    fine = noise
    if max(roundoff[:-1]) > _NORM_NOISE / 4:
        fine = noise_levels(factor, place.asarray([0.0] * factor.n_columns + [roundoff[-1]]))
    carried = scaled * fine[..., :-1]
    resolution = xp.sqrt(xp.vecdot(carried, carried) + fine[..., -1] ** 2)

    coef = scaled * (factor.scale[..., -1:] / factor.scale[..., :-1])
    root = reduced.inverse
    if factor.intercept:
        shift = factor.centre[..., -1] - xp.vecdot(factor.centre[..., :-1], coef)
        coef[..., 0] += shift
        root = xp.asarray(root, copy=True)
        root[..., :1, :] -= factor.offsets[..., None, :-1] @ root
    residual = reduced.residual * place.float64(reduced.residual > resolution)
    return Solution(
        factor, reduced.aliased, noise, resolution, reduced.inverse, root, reduced.effects,
        residual, coef, reduced.dependence,
    )  # fmt: skip


def _without_aliased(r: Array, noise: Array, inverse: Array | None) -> _Reduced:
    place = place_of(r)
    xp, square = place.xp, r[..., :-1, :-1]
    if inverse is None:
        tiny = xp.abs(xp.linalg.diagonal(square)) <= noise
        patch = place.eye(square.shape[-1]) * place.float64(tiny)[..., None, :]
        inverse = invert_upper(square + 4 * patch)
    else:
        tiny, inverse = False, inverse[..., :-1, :-1]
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
    return reduced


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
