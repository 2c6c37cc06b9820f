"""The functions that learn a state from the fitted rows and reuse it on new ones."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.passes import add
from gpureg.backend.place import Array, namespace, place_of, to_host
from gpureg.errors import DataError
from gpureg.formula import splines, statistics
from gpureg.formula.functions import at_thresholds, powers
from gpureg.formula.statistics import Fold

State = tuple[tuple[float, ...], ...]
Options = dict[str, Any]

_MOST_DEGREE = 30
_MOST_KNOTS = 500
_SCRATCH_CELLS = 1 << 19


class Transform(NamedTuple):
    """`check` says what is wrong with the options. `several` gives each column's suffix."""

    defaults: Options
    check: Callable[[Options], str | None]
    learn: Callable[[Options, Fold], State]
    apply: Callable[[Array, Options, State], Array]
    several: Callable[[Options], range] | None = None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _outside(options: Options, name: str, low: int, high: int) -> str | None:
    valid = type(options[name]) is int and low <= options[name] <= high
    return None if valid else f"{name} must be a whole number from {low} to {high}."


def _summed(fold: Fold, statistic: Callable[[Array, Array], Any], width: int) -> Any:
    """Add up a statistic that makes `width` columns of its values, a few rows at a time."""
    rows = _SCRATCH_CELLS // width

    def of_part(values: Array, counts: Array) -> Any:
        size = values.shape[0]
        counts = place_of(values).full(size, 1.0) if counts is None else counts
        slabs = (slice(at, min(at + rows, size)) for at in range(0, size, rows))
        return reduce(add, (statistic(values[slab], counts[slab]) for slab in slabs))

    return fold(of_part, add)


def _check_scale(options: Options) -> str | None:
    valid = all(map(_is_number, options.values()))
    return None if valid else "the options must be numbers, True or False."


def _learn_scale(options: Options, fold: Fold) -> State:
    centre, scale = options.get("center", True), options.get("scale", False)
    if centre is not True and scale is not True:
        return ((float(centre), float(scale or 1)),)
    count, (mean, *_), steps = statistics.recurrence(fold, 1)
    centre = mean if centre is True else float(centre)
    if scale is True:
        spread = math.hypot(steps[0] if steps else 0.0, mean - centre)
        if not spread or count <= options["ddof"]:
            raise DataError("the values are all the same, so they cannot be scaled.")
        scale = spread * math.sqrt(count / (count - options["ddof"]))
    return ((centre, float(scale or 1)),)


def _apply_scale(x: Array, _: Options, state: State) -> Array:
    centre, scale = state[0]
    return (x - centre) / scale


def _summary(learn: Callable[[Fold], float]) -> Transform:
    """Return the transform that gives every row one statistic of the fitted ones."""
    return Transform(
        {}, lambda _: None, lambda _, fold: ((learn(fold),),), lambda x, _, s: 0 * x + s[0][0]
    )


def _variance(fold: Fold, ddof: int = 1) -> float:
    count, _, steps = statistics.recurrence(fold, 1)
    return steps[0] ** 2 * count / (count - ddof) if steps else 0.0


def _median(fold: Fold) -> float:
    return float(statistics.quantiles(fold, np.array([0.5]), -math.inf, math.inf)[0])


SUMMARIES = {
    "mean": _summary(lambda fold: statistics.recurrence(fold, 1).centres[0]),
    "median": _summary(_median),
    "var": _summary(_variance),
    "np.var": _summary(lambda fold: _variance(fold, ddof=0)),
    "sd": _summary(lambda fold: math.sqrt(_variance(fold))),
    "min": _summary(lambda fold: statistics.value_range(fold)[0]),
    "max": _summary(lambda fold: statistics.value_range(fold)[1]),
}


def _check_poly(options: Options) -> str | None:
    if not isinstance(options["raw"], bool):
        return "raw must be True or False."
    return _outside(options, "degree", 1, _MOST_DEGREE)


def _learn_poly(options: Options, fold: Fold) -> State:
    if options["raw"]:
        return ()
    count, centres, steps = statistics.recurrence(fold, options["degree"])
    if len(steps) < options["degree"]:
        raise DataError(
            f"the values support a degree of at most {len(steps)}: too few are distinct, or an "
            "outlier dwarfs the rest."
        )
    state = (count**-0.5,), centres[:-1], steps

    def cross_products(values: Array, counts: Array) -> Array:
        columns = _apply_poly(values, options, state)
        return to_host((columns * counts) @ columns.mT)

    # Far from the bulk of the values, each step of the recurrence magnifies its rounding.
    reach = max(centres) - min(centres) + 2 * max(steps)
    doubtful = math.prod(reach / step for step in steps) > 1e7
    if doubtful and not np.allclose(
        _summed(fold, cross_products, len(steps)), np.eye(len(steps)), 0, 1e-6
    ):
        raise DataError(
            "outliers make polynomials of this degree lose their digits. Lower the degree, "
            "transform the column, or use ns()."
        )
    return state


def _apply_poly(x: Array, options: Options, state: State) -> Array:
    if options["raw"]:
        return namespace(x).stack(powers(x, options["degree"]))
    (start,), centres, steps = state
    columns: list[Any] = [0.0, start]
    for centre, step, before in zip(centres, steps, (0.0, *steps), strict=False):
        columns.append(((x - centre) * columns[-1] - before * columns[-2]) / step)
    return namespace(x).stack(columns[2:])


def _spline(
    defaults: Options,
    fixed_columns: Callable[[Options], int],
    basis: Callable[[Options, State], splines.Piecewise],
    *,
    on_distinct: bool = False,
) -> Transform:
    """A spline has a column for each inner knot, and `fixed_columns` more."""

    def n_inner(options: Options) -> int:
        if options["df"] is None:
            return len(options["knots"] or ())
        return options["df"] - fixed_columns(options)

    def check(options: Options) -> str | None:
        knots, bounds = options["knots"], (options["lower_bound"], options["upper_bound"])
        if "degree" in options and (problem := _outside(options, "degree", 1, 10)):
            return problem
        if options.get("constraints") not in (None, "center"):
            return 'constraints must be "center".'
        if not all(bound is None or _is_number(bound) for bound in bounds):
            return "the bounds must be numbers."
        if knots is None:
            least = fixed_columns(options)
            return None if options["df"] is None else _outside(options, "df", least, _MOST_KNOTS)
        if (
            not isinstance(knots, tuple)
            or not all(map(_is_number, knots))
            or len(knots) > _MOST_KNOTS
        ):
            return f"knots must be a list of up to {_MOST_KNOTS} numbers."
        return None if options["df"] is None else "give df or knots, not both."

    def learn(options: Options, fold: Fold) -> State:
        given = options["lower_bound"], options["upper_bound"]
        found = statistics.value_range(fold) if None in given else given
        low, high = (float(b if a is None else a) for a, b in zip(given, found, strict=True))
        inner = sorted(map(float, options["knots"] or ()))
        if options["df"] is not None and n_inner(options):
            shares = np.linspace(0, 1, n_inner(options) + 2)[1:-1]
            inner = _place_knots(fold, shares, low, high, on_distinct).tolist()
        knots = (low, *inner, high)
        if not (low < high and all(low <= knot <= high for knot in inner)):
            raise DataError(
                f"the knots must lie between two different bounds, {low:g} and {high:g}."
            )
        if on_distinct and len(set(knots)) < len(knots):
            raise DataError("the knots and bounds must all differ. Lower df, or give other knots.")
        if not options.get("constraints"):
            return (knots,)

        def totals(values: Array, counts: Array) -> tuple[Array, int]:
            columns = splines.cardinal_basis(knots)(values)
            return to_host(columns @ counts), statistics.total_count(values, counts)

        sums, count = _summed(fold, totals, len(knots))
        return knots, tuple((sums / count).tolist())

    return Transform(
        {"df": None, "knots": None, **defaults, "lower_bound": None, "upper_bound": None},
        check,
        learn,
        lambda x, options, state: basis(options, state)(x),
        lambda options: range(1, n_inner(options) + fixed_columns(options) + 1),
    )


def _place_knots(fold: Fold, shares: Array, low: float, high: float, on_distinct: bool) -> Array:
    if not on_distinct:
        return statistics.quantiles(fold, shares, low, high)
    values = statistics.distinct_values(fold)
    values = values[(low <= values) & (values <= high)]
    return np.quantile(values, shares) if len(values) else shares * np.nan


def _check_cut(options: Options) -> str | None:
    breaks = options["breaks"]
    if not all(isinstance(options[name], bool) for name in ("right", "include_lowest")):
        return "right and include.lowest must be True or False."
    count = len(breaks) - 1 if isinstance(breaks, tuple) else breaks
    labels = options["labels"]
    if labels is not None and not (
        isinstance(labels, tuple) and len(set(labels)) == len(labels) == count
    ):
        return "labels must be a list with a different name for each interval."
    if not isinstance(breaks, tuple):
        return _outside(options, "breaks", 2, _MOST_KNOTS)
    numeric = all(isinstance(end, int | float) for end in breaks)
    valid = numeric and 3 <= len(set(breaks)) == len(breaks) <= _MOST_KNOTS
    return None if valid else f"breaks must be a count, or 3 to {_MOST_KNOTS} different numbers."


def _learn_cut(options: Options, fold: Fold) -> State:
    if isinstance(options["breaks"], tuple):
        # Infinite ends become the largest numbers, which JSON can hold.
        return (tuple(np.nan_to_num(sorted(map(float, options["breaks"]))).tolist()),)
    if "shares" in options:
        ends = statistics.quantiles(fold, np.array(options["shares"]), -math.inf, math.inf)
        if not (np.diff(ends) > 0).all():
            raise DataError("some of the quantiles are equal. Take fewer, or give the breaks.")
        return (tuple(ends.tolist()),)
    low, high = statistics.value_range(fold)
    if low == high:
        raise DataError("the values are all the same, so they cannot be cut.")
    breaks = np.linspace(low, high, options["breaks"] + 1)
    # As in R, the outer ends move out a little, so that the extremes are inside.
    breaks[[0, -1]] += np.array([-1, 1]) * (high - low) / 1000
    return (tuple(breaks.tolist()),)


def _apply_cut(x: Array, options: Options, state: State) -> Array:
    """Return the number of each value's interval, or NaN if it is in none."""
    place, side = place_of(x), "left" if options["right"] else "right"
    if isinstance(options["breaks"], tuple):
        x = at_thresholds(x, state[0])
    ends = place.xp.searchsorted(place.asarray(state[0]), place.xp.asarray(x, copy=True), side=side)
    if options["include_lowest"]:
        outer, inside = (0, 1) if options["right"] else (-1, len(state[0]) - 1)
        ends = place.xp.where(x == state[0][outer], inside, ends)
    return place.xp.where((ends > 0) & (ends < len(state[0])), place.float64(ends) - 1, np.nan)


def interval_labels(options: Options, state: State) -> tuple[str, ...]:
    """Name the intervals of cut(), with the fewest digits from 3 that tell their ends apart."""
    if options["labels"]:
        return tuple(map(str, options["labels"]))
    exact = isinstance(options["breaks"], tuple)
    breaks = sorted(options["breaks"]) if exact else state[0]
    for digits in range(15 if exact else 3, 18):
        ends = [f"{float(f'{end:.{digits}g}'):.{max(digits, 15)}g}" for end in breaks]
        if len(set(ends)) == len(ends):
            break
    names = [f"({a}, {b}]" if options["right"] else f"[{a}, {b})" for a, b in pairwise(ends)]
    if options["include_lowest"]:
        outer = 0 if options["right"] else -1
        names[outer] = f"[{names[outer][1:-1]}]"
    return tuple(names)


TRANSFORMS = {
    "cut": Transform(
        {"breaks": None, "right": True, "labels": None, "include_lowest": False},
        _check_cut,
        _learn_cut,
        _apply_cut,
    ),
    **SUMMARIES,
    "standardize": Transform(
        {"center": True, "scale": True, "ddof": 0}, _check_scale, _learn_scale, _apply_scale
    ),
    "center": Transform({}, _check_scale, _learn_scale, _apply_scale),
    "scale": Transform(
        {"center": True, "scale": True, "ddof": 1}, _check_scale, _learn_scale, _apply_scale
    ),
    "poly": Transform(
        {"degree": 1, "raw": False},
        _check_poly,
        _learn_poly,
        _apply_poly,
        # formulaic numbers raw powers from 0.
        lambda options: range(1 - options["raw"], options["degree"] + 1 - options["raw"]),
    ),
    "bs": _spline(
        {"degree": 3},
        lambda options: options["degree"],
        lambda options, state: splines.b_spline_basis(state[0], options["degree"]),
    ),
    "ns": _spline({}, lambda _: 1, lambda _, state: splines.natural_basis(state[0])),
    "cr": _spline(
        {"constraints": None},
        lambda options: 1 if options["constraints"] else 2,
        lambda _, state: splines.cardinal_basis(*state),
        on_distinct=True,
    ),
}
