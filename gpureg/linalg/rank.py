"""The rule that decides which columns are aliased. Arrays may have a leading batch axis.

Column j is aliased when what the earlier kept columns leave of it is no larger than the noise in
the combination c that leaves it, where c_j = 1.
"""

from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import invert_upper, qr_upper
from gpureg.backend.place import UNIT_ROUNDOFF, Array, namespace, place_of, to_host
from gpureg.linalg.factor import with_diagonal

# A column is known to within this share of its norm, or its dtype's roundoff if that is more.
# The factorisation adds the second share of its norm about the centre.
NORM_NOISE = 5e-15
FACTOR_NOISE = 5e-13
# The noise in a combination is at most so many times the root sum of squares of its terms' noise.
MOST_GROWTH = 4
# Rounding is never held to account for more than this share of a column's variation, or a column
# that varies in its last few digits would pass for a constant.
MOST_OF_SPREAD = 0.1
# But values this close in float64, such as 0.3 and 0.1 + 0.2, are the same number.
LAST_DIGIT = 2 * UNIT_ROUNDOFF
# The roundoff of a column whose rows have shown that it is no constant or, for the response, that
# the fit is not exact, although its norms say so.
CONFIRMED = 0.0


class Reduced(NamedTuple):
    """The members of a `Solution` that come from leaving out the aliased columns."""

    inverse: Array
    effects: Array
    residual: Array
    dependence: Array | None = None


def stored_noise(roundoff: Array, norms: Array) -> Array:
    """Return how far columns of these norms may be from those that were meant."""
    return namespace(norms).maximum(roundoff, NORM_NOISE) * norms


def rank_noise(roundoff: Array, norms: Array, spreads: Array, scales: Array | float) -> Array:
    """Return the rule's noise, given the norms about zero, about the mean and about the centre."""
    xp = namespace(norms)
    stored = xp.minimum(stored_noise(roundoff, norms), MOST_OF_SPREAD * spreads)
    least = xp.where(roundoff == CONFIRMED, 0.0, LAST_DIGIT * norms)
    return xp.maximum(stored, least) + FACTOR_NOISE * scales


def allowed_squares(total: Array, squares: Array) -> Array:
    """Return the squared noise in combinations, given their terms' noise: its sum and its squares'.

    Rounding the stored values explains no more than the sum. Beyond two terms, the partial sums
    that made one column from the others were rounded too.
    """
    xp = namespace(total)
    n_terms = total * total / xp.where(squares > 0, squares, 1.0)
    return squares * xp.minimum(xp.maximum(n_terms, n_terms * n_terms / 2), float(MOST_GROWTH**2))


def without_aliased(r: Array, noise: Array) -> Reduced:
    """Reduce a factor with unit columns, the response last, to the columns that are kept."""
    place = place_of(r)
    reduced, aliased = _first_look(r, noise)
    if not aliased.any():
        return reduced
    if r.ndim == 2 or aliased.any(axis=1).all():
        del reduced
        return _settled(r, noise, aliased)
    # Only the fits that have an aliased column pay for a QR.
    xp, deficient = place.xp, aliased.any(axis=1)
    chosen, count = place.put(np.flatnonzero(deficient)), len(deficient)
    own = _settled(xp.take(r, chosen, axis=0), xp.take(noise, chosen, axis=0), aliased[deficient])
    if own.dependence is not None:
        reduced = reduced._replace(dependence=place.zeros(reduced.inverse.shape))
    sources = place.put(np.where(deficient, count + np.cumsum(deficient) - 1, np.arange(count)))
    pairs = (pair for pair in zip(reduced, own, strict=True) if pair[1] is not None)
    return Reduced(*(xp.take(xp.concat(pair), sources, axis=0) for pair in pairs))


def _first_look(r: Array, noise: Array) -> tuple[Reduced, Array]:
    """Return the result if no column is aliased, and flags on the host for those that seem so."""
    xp, square = namespace(r), r[..., :-1, :-1]
    pivots = xp.linalg.diagonal(square)
    tiny = xp.abs(pivots) <= noise
    inverse = invert_upper(with_diagonal(square, xp.where(tiny, 4.0, pivots)))
    # Column j of the inverse is c / R_jj, so one product clears every column.
    aliased = ~(_carried_squares(noise, inverse) < MOST_GROWTH**-2) | tiny
    return Reduced(inverse, r[..., :-1, -1], xp.abs(r[..., -1, -1])), to_host(aliased)


def _carried_squares(noise: Array, combinations: Array) -> Array:
    return ((noise * noise)[..., None, :] @ (combinations * combinations))[..., 0, :]


def _settled(r: Array, noise: Array, guess: Array) -> Reduced:
    """The first look is only a guess.

    Each round of judging against the columns that were kept settles at least one more, and nearly
    always all of them.
    """
    for _ in range(r.shape[-1]):
        reduced, aliased = _judge(r, noise, guess)
        if np.array_equal(aliased, guess):
            return reduced if guess.any() else reduced._replace(dependence=None)
        guess = aliased
        del reduced
    return _judge(r, noise, guess)[0]


def _judge(r: Array, noise: Array, guess: Array) -> tuple[Reduced, Array]:
    """Triangularise with the `guess` columns last, and judge each against the earlier kept ones.

    Every fit in a batch keeps the same shape. Matrices are let go as soon as they have served,
    because for a factor with thousands of levels they are most of a fit's memory.
    """
    place = place_of(r)
    xp, size = place.xp, r.shape[-1] - 1
    last = np.concatenate([guess, np.ones_like(guess[..., :1])], axis=-1)
    order = np.argsort(last, axis=-1, kind="stable")
    n_earlier = _reordered(np.cumsum(~last, axis=-1) - ~last, order)
    kept = place.put(np.sort(guess, axis=-1) == 0)
    back, order = place.put(np.argsort(order[..., :-1], axis=-1)), place.put(order)

    upper = qr_upper(_reordered(r, order))
    pivots = xp.linalg.diagonal(upper)[..., :-1]
    pivots = xp.where(kept & (pivots != 0), pivots, 1.0)
    rows = xp.arange(size + 1, device=place.device)[:, None]
    earlier = xp.where(rows < place.put(n_earlier)[..., None, :], upper, 0.0)
    upper -= earlier
    squares = xp.vecdot(upper, upper, axis=-2)
    del upper

    effects = _reordered(earlier[..., :-1, -1], back)
    earlier, mask = earlier[..., :-1, :-1], place.float64(kept)[..., None, :]
    inverse = invert_upper(with_diagonal(earlier * mask, pivots))
    inverse *= mask
    combination = inverse @ earlier
    del earlier
    combination *= -1
    combination = with_diagonal(combination, place.full(pivots.shape, 1.0))
    noise = _reordered(noise, order[..., :-1])
    total = (noise[..., None, :] @ xp.abs(combination))[..., 0, :]
    allowed = allowed_squares(total, _carried_squares(noise, combination))
    aliased = _reordered(~(squares[..., :-1] > allowed), back)
    combination *= 1 - mask
    for axis in (-1, -2):
        inverse = _reordered(inverse, back, axis)
        combination = _reordered(combination, back, axis)
    return Reduced(inverse, effects, xp.sqrt(squares[..., -1]), combination), to_host(aliased)


def _reordered(array: Array, order: Array, axis: int = -1) -> Array:
    """Put each fit's entries along an axis in its own `order`."""
    xp = namespace(array)
    if order.ndim == 1:
        return xp.take(array, order, axis=array.ndim + axis)
    if array.ndim > order.ndim:
        order = xp.expand_dims(order, axis=-3 - axis)
    return xp.take_along_axis(array, order, axis=axis)
