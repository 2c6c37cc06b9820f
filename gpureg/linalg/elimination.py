"""Many small systems of normal equations, solved side by side in one or two float64 words.

The systems lie along the last axis, so every step is one long elementwise operation. The first axis
has the upper triangle of the cross-products of Z = [design, response], row by row.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.windows import LEAST_SQUARE, Figures, Trust, Wanted
from gpureg.backend.place import Array, place_of
from gpureg.linalg.factor import Factor
from gpureg.linalg.twofold import Twofold, each, leading

# In two words, a pivot below this share of its column's squares is mostly rounding. Its root is far
# below what the rank rule allows, so that rule would leave the column out anyway.
_LOST_PIVOT = 1e-27


class Eliminated(NamedTuple):
    """G = U' D U, where U has ones on its diagonal. `rows` has each row of U beyond that."""

    rows: list[Any]
    pivots: list[Any]


class Precise(NamedTuple):
    """Factors and coefficients that are right to their last digits, with a leading batch axis.

    A column that vanished in the elimination has a coefficient of NaN. `without` gives the
    coefficients again, leaving out the columns that it is given flags for.
    """

    factor: Factor
    coef: Array
    without: Callable[[Array], Array]

    def coef_for(self, aliased: Array) -> Array:
        """Return the coefficients of the columns that the rank rule has kept."""
        xp = place_of(aliased).xp
        return self.coef if bool(xp.all(xp.isnan(self.coef) == aliased)) else self.without(aliased)


@lru_cache(maxsize=128)
def pairs(size: int) -> tuple[Array, ...]:
    """Return the row and the column of each entry of a packed upper triangle."""
    return np.triu_indices(size)


def taken(values: Any, positions: Array, axis: int = 0) -> Any:
    xp = place_of(leading(values)).xp
    return each(lambda part: xp.take(part, positions, axis=axis), values)


def _squares(gram: Array, size: int) -> Array:
    return taken(gram, place_of(gram).put(np.flatnonzero(np.equal(*pairs(size)))))


def _eliminated(gram: Any, size: int, floors: Array | None = None) -> Eliminated:
    """A column whose pivot is not above its floor is passed over, and gets a pivot of 0."""
    place = place_of(leading(gram))
    result = Eliminated([], [])
    for j in range(size):
        row, left = gram[: size - j, :], size - j - 1
        pivot = divisor = row[0, :]
        if floors is not None:
            sound = place.float64(leading(pivot) > floors[j, :])
            row = Twofold(row.high * sound, row.low * sound)
            pivot = row[0, :]
            divisor = pivot + (1 - sound)
        result.pivots.append(pivot)
        if left:
            result.rows.append(ratios := row[1:, :] / divisor)
            first, second = map(place.put, pairs(left))
            gram = gram[size - j :, :] - taken(row[1:, :], first) * taken(ratios, second)
    return result


def _joined(parts: list[Any], join: str) -> Any:
    xp = place_of(leading(parts[0])).xp
    return each(lambda *arrays: getattr(xp, join)(arrays), *parts)


def _columns(rows: list[Any]) -> list[Any]:
    """Return the columns of U above its diagonal, from the second on."""
    packed, (_, columns) = _joined(rows, "concat"), pairs(len(rows))
    place = place_of(leading(packed))
    return [taken(packed, place.put(np.flatnonzero(columns == j))) for j in range(len(rows))]


def _solved(columns: list[Any]) -> Any:
    """Return the coefficients, by back substitution."""
    right, found = columns[-1], []
    for j in range(len(columns) - 1, 0, -1):
        found.append(right[j, :])
        right = right[:j, :] - columns[j - 1] * found[-1]
    return _joined([right[0, :], *found[::-1]], "stack")


def quick_figures(
    gram: Array, anchors: Array, last: Array, counts: Array, intercept: bool, trust: Trust,
    wanted: Wanted,
) -> Figures:  # fmt: skip
    """Solve in float64, and say which systems that is not enough for.

    `gram` is taken about `anchors`, and so is `last`, the row whose residual is given.
    """
    place, size = place_of(gram), anchors.shape[0]
    xp, squares = place.xp, _squares(gram, size)
    rows, pivots = _eliminated(gram, size)
    condition, carried = 0.0, place.zeros(anchors.shape)
    for j, pivot in enumerate(pivots):
        # As in LINPACK's estimate, each sign is the one that makes the solution grow.
        probe = carried[0, :] + xp.copysign(xp.sqrt(squares[j, :]), carried[0, :])
        condition = condition + xp.where(pivot > LEAST_SQUARE, probe * probe / pivot, xp.inf)
        if j < size - 1:
            carried = carried[1:, :] - rows[j] * probe
    offsets = 1 + xp.sum(anchors * anchors / squares, axis=0) * squares[0, :]
    doubtful = ~((condition <= trust.condition) & (condition * offsets <= trust.offset))

    columns = _columns(rows)
    coef = _solved(columns)
    sums = se = None
    if wanted.sums or wanted.se:
        variance = pivots[-1] / (counts - (size - 1))
    if wanted.sums:
        effects = columns[-1] ** 2 * xp.stack(pivots[:-1])
        explained = place.zeros(variance.shape)
        if size - 1 > intercept:
            explained = xp.sum(effects[int(intercept) :, :], axis=0)
        residual = last[-1, :] - xp.sum(last[:-1, :] * coef, axis=0)
        sums = xp.stack([xp.sqrt(variance), explained, pivots[-1], residual], axis=1)
    if wanted.se:
        inverse = place.eye(size - 1)[:, :, None] + place.zeros(variance.shape)
        for j in range(size - 2, 0, -1):
            inverse[:j, j:, :] -= columns[j - 1][:, None, :] * inverse[j, j:, :]
        if intercept:
            inverse[0, ...] -= xp.sum(anchors[:-1, None, :] * inverse, axis=0)
        se = xp.sqrt(xp.sum(inverse * inverse * (variance / xp.stack(pivots[:-1])), axis=1)).mT
    if intercept:
        coef[0, :] += anchors[-1, :] - xp.sum(anchors[:-1, :] * coef, axis=0)
    return Figures(coef.mT if wanted.coef else None, se, sums, doubtful)


def precise_fits(
    gram: Twofold, anchors: Array, units: Array, weight_unit: Array | float, intercept: bool
) -> Precise:
    """Solve in two words, which leaves the digits of float64 up to a condition of 1e8.

    `gram` is that of (Z - `anchors`) `units`, under the weights times `weight_unit` squared. Units
    are powers of 2, and that of the ones is 1.
    """
    place, size = place_of(anchors), anchors.shape[0]
    xp, count = place.xp, anchors.shape[1]
    shares = place.asarray([_LOST_PIVOT] * (size - 1) + [0.0])[:, None]
    floors = shares * _squares(gram.high, size)

    def eliminated(floors: Array) -> Eliminated:
        found = _eliminated(gram, size, floors)
        if intercept:
            found.rows[0] = found.rows[0] + anchors[1:, :] * units[1:, :]
        return found

    def coefficients(found: Eliminated) -> Array:
        coef = _solved(_columns(found.rows)).high * units[:-1, :] / units[-1:, :]
        return xp.where(xp.stack([pivot.high for pivot in found.pivots[:-1]]) > 0, coef, xp.nan).mT

    def without(aliased: Array) -> Array:
        raised = xp.where(aliased.mT, xp.inf, floors[:-1, :])
        return coefficients(eliminated(xp.concat([raised, floors[-1:, :]])))

    rows, pivots = found = eliminated(floors)
    upper, centre = [row.high for row in rows], anchors
    if intercept:
        # The factor is taken about the means, and its first row keeps what their rounding leaves.
        centre = xp.concat([anchors[:1, :], rows[0].high / units[1:, :]])
        upper[0] = rows[0].low
    roots = xp.sqrt(xp.stack([pivot.high for pivot in pivots]))
    r = place.eye(size)[:, :, None] + place.zeros(count)
    for j, row in enumerate(upper):
        r[j, j + 1 :, :] = row
    r = xp.permute_dims(r * roots[:, None, :], (2, 0, 1))
    factor = Factor.normalised(r, centre.mT, intercept, (1 / units / weight_unit).mT)
    return Precise(factor, coefficients(found), without)


def units_for(sizes: Array, exponent: int = 0) -> Array:
    """Return the powers of 2 that bring values of these sizes near 2 to the `exponent`."""
    xp = place_of(sizes).xp
    powers = exponent - xp.ceil(xp.log2(xp.where(sizes > 0, sizes, 2.0**exponent)))
    return 2.0 ** xp.clip(powers, -1000.0, 1000.0)
