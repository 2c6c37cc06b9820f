"""The verdicts of `ols` for a batch of fits: which columns are constant, and which fits are exact.

As in `confirm.py`, single rows are looked at wherever the norms leave room for doubt.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import UNIT_ROUNDOFF, Array, place_of, row_dots, to_host
from gpureg.linalg.climb import warn_of_lost_digits
from gpureg.linalg.compensated import slice_bits, slices, two_sum
from gpureg.linalg.confirm import CONSTANT_RANGE
from gpureg.linalg.elimination import Precise, pairs, precise_fits, taken, units_for
from gpureg.linalg.factor import Factor, column_norms
from gpureg.linalg.panels import Panel, Panels
from gpureg.linalg.rank import CONFIRMED, FACTOR_NOISE, LAST_DIGIT
from gpureg.linalg.solve import REFINED_ROUNDING, Solution, centre_norms, judged_exact, solve
from gpureg.linalg.twofold import Twofold, each

# One row's rounding may be so many times what the norms allow a typical row.
_ONE_ROW = CONSTANT_RANGE / (2 * LAST_DIGIT)
# Beyond this condition, a Householder QR could cost a coefficient its ninth digit.
_MOST_CONDITION = 1e5
# The rows whose products are summed exactly in one matrix product.
_EXACT_ROWS = 128
# The most cells that are read at once to confirm verdicts on overlapping windows.
_MOST_LOOKED_AT = 1 << 23


class Members(NamedTuple):
    """A factor for each fit, and what its rows have shown beyond it.

    `confirmed`, on the host, flags the columns that are no constants although their norms say so,
    and in its last column the fits that are not exact. `coef` has those of `Precise`, or a row of
    NaN. Either is None if it would say nothing.
    """

    factor: Factor
    confirmed: Array | None = None
    coef: Array | None = None

    def taken(self, numbers: Array) -> "Members":
        """Return some of the fits, whose numbers are on the host."""
        positions = place_of(self.factor.r).put(numbers)
        r, scale, centre = (taken(array, positions) for array in self.factor[:3])
        return Members(
            Factor(r, scale, centre, self.factor.intercept),
            None if self.confirmed is None else self.confirmed[numbers],
            None if self.coef is None else taken(self.coef, positions),
        )

    def with_some(self, numbers: Array, some: "Members") -> "Members":
        """Return the fits with `some` in the places `numbers`."""
        place, (count, size) = place_of(self.factor.r), self.factor.scale.shape
        sources, confirmed, coef = places_of(count, numbers), self.confirmed, self.coef
        if some.confirmed is not None:
            confirmed = np.zeros((count, size), bool) if confirmed is None else confirmed.copy()
            confirmed[numbers] = some.confirmed
        if some.coef is not None:
            coef = place.full((count, size - 1), np.nan) if coef is None else coef
            coef = picked(sources, coef, some.coef)
        r, scale, centre = (
            picked(sources, *pair) for pair in zip(self.factor[:3], some.factor, strict=False)
        )
        return Members(Factor(r, scale, centre, self.factor.intercept), confirmed, coef)


def places_of(count: int, numbers: Array) -> Array:
    """Return the sources by which `picked` puts a second array's rows in the places `numbers`."""
    sources = np.arange(count)
    sources[numbers] = count + np.arange(len(numbers))
    return sources


def picked(sources: Array, *arrays: Array) -> Array:
    """Return the rows `sources`, which are on the host, of the arrays end to end."""
    place = place_of(arrays[0])
    return place.xp.take(place.xp.concat(arrays), place.put(sources), axis=0)


def centred_coef(solution: Solution) -> Array:
    """Do as `Solution.centred_coef`, also for responses that share their design's matrices."""
    if solution.inverse.ndim == 3:
        return solution.centred_coef
    scale = solution.factor.scale
    return solution.effects @ solution.inverse.mT * (scale[:, -1:] / scale[:, :-1])


def confirmed_roundoff(roundoff: tuple[float, ...], flags: Array) -> tuple[float, ...]:
    return tuple(np.where(flags, CONFIRMED, roundoff).tolist())


def solved(members: Members, roundoff: tuple[float, ...]) -> Solution:
    """Solve every fit, under the verdicts of its rows."""
    solution = _unjudged(members, roundoff)
    return judged(solution, None if members.confirmed is None else members.confirmed[:, -1])


def judged(solution: Solution, inexact: Array | None) -> Solution:
    """Do as `judged_exact`, but for the fits that are flagged on the host as `inexact`."""
    result, place = judged_exact(solution), place_of(solution.coef)
    if inexact is None or not inexact.any():
        return result
    flags = place.put(inexact)
    return result._replace(
        residual=place.xp.where(flags, solution.residual, result.residual),
        coef=place.xp.where(flags[:, None], solution.coef, result.coef),
    )


def _unjudged(members: Members, roundoff: tuple[float, ...]) -> Solution:
    open_ended = (*roundoff[:-1], CONFIRMED)
    if members.confirmed is None or not members.confirmed[:, :-1].any():
        solution = solve(members.factor, open_ended)
    else:
        patterns, which = np.unique(members.confirmed, axis=0, return_inverse=True)
        numbers = [np.flatnonzero(which.ravel() == i) for i in range(len(patterns))]
        parts = [
            solve(members.taken(own).factor, confirmed_roundoff(open_ended, flags))
            for own, flags in zip(numbers, patterns, strict=True)
        ]
        solution = _in_order(parts, np.argsort(np.concatenate(numbers)), members.factor)
    return _with_coef(solution, members.coef)._replace(roundoff=roundoff)


def _with_coef(solution: Solution, coef: Array | None) -> Solution:
    """Precise coefficients belong to a solution only if they leave out the same columns."""
    if coef is None:
        return solution
    xp = place_of(coef).xp
    fits = xp.all(xp.isnan(coef) == solution.aliased, axis=1)[:, None] & ~solution.aliased
    return solution._replace(coef=xp.where(fits, coef, solution.coef))


def _in_order(parts: list[Solution], sources: Array, factor: Factor) -> Solution:
    names = ["inverse", "root", "effects", "residual", "coef"]
    if any(part.dependence is not None for part in parts):
        names.append("dependence")
        parts = [
            part._replace(dependence=0 * part.inverse) if part.dependence is None else part
            for part in parts
        ]
    arrays = {name: picked(sources, *(getattr(part, name) for part in parts)) for name in names}
    return parts[0]._replace(factor=factor, **arrays)


def settled(
    start: Factor | Precise, roundoff: tuple[float, ...], nobs: Array, panels: Panels, *,
    overlapping: bool = False,
) -> tuple[Members, Solution]:  # fmt: skip
    """Return the fits with their verdicts, and their solution.

    Factors from a QR are first made again in two words, where they need it.
    """
    factor = start if isinstance(start, Factor) else start.factor
    cells = nobs * len(roundoff) if overlapping else None
    confirmed = np.zeros(factor.scale.shape, dtype=bool)
    if factor.intercept:
        confirmed[:, :-1] = _false_constants(factor, panels, cells)
    members = Members(factor, confirmed)
    solution = _unjudged(members, roundoff)
    if isinstance(start, Precise):
        members = members._replace(coef=start.coef_for(solution.aliased))
        solution = _with_coef(solution, members.coef)
    elif len(weak := np.flatnonzero(is_weak(solution, nobs))):
        precise = _precise(members.taken(weak).factor, weak, panels)
        coef = precise.coef_for(taken(solution.aliased, place_of(factor.r).put(weak)))
        members = members.with_some(weak, Members(precise.factor, None, coef))
        solution = _unjudged(members, roundoff)
    xp, has_rows = place_of(solution.coef).xp, _has_rows(solution, nobs)
    squared = xp.where(has_rows, xp.sum(solution.inverse**2, axis=(1, 2)), 0.0)
    warn_of_lost_digits(UNIT_ROUNDOFF * float(xp.max(squared)) ** 0.5)
    inexact = false_exact_fits(solution, nobs, panels, cells)
    confirmed = np.column_stack([confirmed[:, :-1], inexact])
    members = members._replace(confirmed=confirmed if confirmed.any() else None)
    return members, judged(solution, inexact)


def _looked_at(chosen: Array, flags_of: Callable[[Array], Array], cells: Array | None) -> Array:
    """Return `flags_of` the `chosen` fits, which reads their rows and gives a row for each.

    Overlapping windows come with their numbers of `cells`. An exact fit in every expanding window
    would take quadratic time, but flags change only as rows enter or leave. So evenly spaced
    windows are read first, and bisection finds each change between them.
    """
    if cells is None or (step := -(-int(cells[chosen].sum()) // _MOST_LOOKED_AT)) <= 1:
        return flags_of(chosen)
    read = np.append(np.arange(0, len(chosen) - 1, step), len(chosen) - 1)
    flags = flags_of(chosen[read])
    while len(gaps := np.flatnonzero(np.diff(flags, axis=0).any(axis=1) & (np.diff(read) > 1))):
        middles = (read[gaps] + read[gaps + 1]) // 2
        read = np.insert(read, gaps + 1, middles)
        flags = np.insert(flags, gaps + 1, flags_of(chosen[middles]), axis=0)
    return flags[np.searchsorted(read, np.arange(len(chosen)))]


def _maxima(panels: Panels, chosen: Array, values: Callable[[Panel], Array]) -> Array:
    """Return, on the host, each column's largest value among a fit's rows of some weight."""

    def work(panel: Panel) -> tuple[Array]:
        xp = place_of(panel.rows).xp
        return (xp.max(xp.where(panel.weights[..., None] > 0, values(panel), -xp.inf), axis=1),)

    def combine(first: tuple[Array], second: tuple[Array]) -> tuple[Array]:
        return (place_of(first[0]).xp.maximum(first[0], second[0]),)

    return to_host(panels(chosen, work, combine)[0])


def _false_constants(factor: Factor, panels: Panels, cells: Array | None) -> Array:
    """Flag the design's columns that are constant by their norms, but not by their range."""
    xp, spreads = place_of(factor.r).xp, column_norms(factor.r[:, 1:, :-1])
    floors = 2 * LAST_DIGIT * xp.abs(centre_norms(factor)[:, :-1])
    flags = np.array(to_host((spreads > FACTOR_NOISE) & (spreads <= floors)))

    def vary(chosen: Array) -> Array:
        ends = _maxima(panels, chosen, lambda panel: xp.concat([panel.rows, -panel.rows], axis=2))
        highest, negated_lowest = (half[:, :-1] for half in np.split(ends, 2, axis=1))
        return highest + negated_lowest > CONSTANT_RANGE * np.abs(highest)

    if len(chosen := np.flatnonzero(flags.any(axis=1))):
        flags[chosen] &= _looked_at(chosen, vary, cells)
    return flags


def false_exact_fits(
    solution: Solution, nobs: Array, panels: Panels, cells: Array | None = None
) -> Array:
    """Flag, on the host, the fits that would be judged exact, although `ols` would find them not.

    `solution` is not yet judged.
    """
    place = place_of(solution.coef)
    xp, seems_exact = place.xp, judged_exact(solution).exact
    if not bool(xp.any(seems_exact)):
        return np.zeros(len(nobs), dtype=bool)
    is_exact = judged_exact(solution, REFINED_ROUNDING).exact
    may_show = solution.residual * place.asarray(np.sqrt(nobs)) > _ONE_ROW * REFINED_ROUNDING
    flags, doubtful = np.array(to_host(xp.stack([seems_exact & ~is_exact, is_exact & may_show])))
    if len(chosen := np.flatnonzero(doubtful)):
        has_noise = partial(_has_noise, solution.factor.centre, centred_coef(solution), panels)
        flags[chosen] = _looked_at(chosen, has_noise, cells)[:, 0]
    return flags


def _has_noise(centres: Array, coef: Array, panels: Panels, chosen: Array) -> Array:
    """Flag, in one column, the `chosen` fits with a row whose residual is more than rounding."""
    place = place_of(coef)
    xp, (centres, coef) = place.xp, (taken(a, place.put(chosen)) for a in (centres, coef))
    vectors = xp.concat([-coef, place.full((len(chosen), 1), 1.0)], axis=1)
    offsets = row_dots(xp.abs(centres), xp.abs(vectors))

    def residuals_and_noise(panel: Panel) -> Array:
        rows, vector = panel.about(centres), panel.own(vectors)[..., None]
        noise = (LAST_DIGIT + REFINED_ROUNDING) * (xp.abs(rows) @ xp.abs(vector))
        noise = noise + LAST_DIGIT * panel.own(offsets)[:, None, None]
        both = xp.concat([xp.abs(rows @ vector), noise], axis=2)
        return both * xp.sqrt(panel.weights)[..., None]

    residual, noise = np.split(_maxima(panels, chosen, residuals_and_noise), 2, axis=1)
    return residual > _ONE_ROW * noise


def is_weak(solution: Solution, nobs: Array) -> Array:
    """Flag, on the host, the fits whose condition is too much for a QR in float64."""
    place = place_of(solution.coef)
    xp, scaled = place.xp, (solution.inverse @ solution.effects[..., None])[..., 0]
    of_response = (1 + row_dots(scaled, scaled)) / solution.residual**2
    of_response = xp.where(judged_exact(solution, REFINED_ROUNDING).exact, 0.0, of_response)
    squared = xp.sum(solution.inverse**2, axis=(-2, -1)) + of_response
    return to_host((squared > _MOST_CONDITION**2) & _has_rows(solution, nobs))


def _has_rows(solution: Solution, nobs: Array) -> Array:
    place = place_of(solution.coef)
    return place.asarray(nobs) > place.xp.sum(place.float64(~solution.aliased), axis=-1)


def _precise(factor: Factor, chosen: Array, panels: Panels) -> Precise:
    """Factor the `chosen` fits again, from cross-products in two words. `factor` is theirs."""
    place, size = place_of(factor.r), factor.n_columns + 1
    xp, centres = place.xp, factor.centre
    root = units_for(factor.scale[:, 0]) if factor.intercept else place.full(len(chosen), 1.0)
    units = units_for(factor.scale) / root[:, None]
    upper = place.put(np.ravel_multi_index(pairs(size), (size, size)))

    def work(panel: Panel) -> tuple[Array, Array]:
        own = panel.own(units)[:, None, :]
        rows = xp.where(panel.weights[..., None] > 0, panel.rows, panel.own(centres)[:, None, :])
        centred = Twofold.difference(rows * own, panel.own(centres)[:, None, :] * own)
        gram = _exact_gram(centred * (xp.sqrt(panel.weights) * panel.own(root)[:, None])[..., None])
        packed = taken(each(lambda part: xp.reshape(part, (-1, size * size)), gram), upper, axis=1)
        return packed.high, packed.low

    def combine(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        total = Twofold(*first) + Twofold(*second)
        return total.high, total.low

    high, low = panels(chosen, work, combine)
    return precise_fits(Twofold(high.mT, low.mT), centres.mT, units.mT, root, factor.intercept)


def _exact_gram(rows: Twofold) -> Twofold:
    """Return each fit's cross-products, from slices whose products BLAS sums without rounding."""
    place, (count, n_rows, size) = place_of(rows.high), rows.high.shape
    xp, height = place.xp, min(n_rows, _EXACT_ROWS)
    padding = place.zeros((count, -n_rows % height, size))
    shape = count, -1, height, size
    rows = each(lambda part: xp.reshape(xp.concat([part, padding], axis=1), shape), rows)
    bound = xp.max(xp.abs(rows.high), axis=2, keepdims=True)
    first, second, rest = slices(rows.high, bound, slice_bits(height) - 1)
    rest = rest + rows.low
    cross, small = first.mT @ second, (first + second + rest / 2).mT @ rest
    total = Twofold(*two_sum(first.mT @ first, cross)) + cross.mT + second.mT @ second
    total = total + (small + small.mT)
    while (n_tiles := total.high.shape[1]) > 1:
        padding = place.zeros((count, n_tiles % 2, size, size))
        total = each(lambda part, padding=padding: xp.concat([part, padding], axis=1), total)
        total = total[:, ::2, ...] + total[:, 1::2, ...]
    return total[:, 0, ...]
