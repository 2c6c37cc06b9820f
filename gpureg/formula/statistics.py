"""Statistics of a column that merge across parts, so that no part's rows need to be kept."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import UNIT_ROUNDOFF, Array, namespace, place_of, to_host

# Applies a statistic to each non-empty part of a column and its frequencies, which may be None, and
# combines the results in order.
Fold = Callable[[Callable[[Array, Array], Any], Callable[[Any, Any], Any]], Any]

_MARKS = 1024


class Recurrence(NamedTuple):
    """The orthonormal polynomials of `n_values` values, as a three-term recurrence.

    steps[j] p[j+1] = (x - centres[j]) p[j] - steps[j-1] p[j-1]. So centres[0] is the mean and
    steps[0] the standard deviation with divisor n. It ends early if there are few distinct values.
    """

    n_values: int
    centres: tuple[float, ...]
    steps: tuple[float, ...]


def total_count(values: Array, counts: Array) -> int:
    return values.shape[0] if counts is None else int(namespace(counts).sum(counts))


def recurrence(fold: Fold, degree: int) -> Recurrence:
    def merge(first: Recurrence, second: Recurrence) -> Recurrence:
        # A Gauss rule has the moments of its data up to the degree that is needed, so it can
        # stand in for the data.
        origin = first.centres[0]
        nodes, weights = np.concatenate([_gauss_rule(r, origin) for r in (first, second)], axis=1)
        merged = _stieltjes(nodes, np.sqrt(weights / weights.sum()), degree)
        centres = tuple(origin + centre for centre in merged.centres)
        return Recurrence(first.n_values + second.n_values, centres, merged.steps)

    def of_part(values: Array, counts: Array) -> Recurrence:
        place, count = place_of(values), total_count(values, counts)
        start = place.full(count, count**-0.5) if counts is None else place.xp.sqrt(counts / count)
        return _stieltjes(values, start, degree)._replace(n_values=count)

    return fold(of_part, merge)


def _stieltjes(values: Array, start: Array, degree: int) -> Recurrence:
    origin = float((values * start) @ start)
    values = values - origin
    centres: list[float] = []
    steps: list[float] = []
    previous, current = start, start
    while True:
        following = values * current
        centres.append(float(following @ current))
        if len(steps) == degree:
            break
        following = following - centres[-1] * current - (steps[-1] if steps else 0.0) * previous
        step = math.sqrt(float(following @ following))
        if step <= (1e-8 * steps[0] if steps else 2 * UNIT_ROUNDOFF * abs(origin)):
            break
        steps.append(step)
        previous, current = current, following / step
    return Recurrence(values.shape[0], tuple(origin + c for c in centres), tuple(steps))


def _gauss_rule(rule: Recurrence, origin: float) -> Array:
    from scipy.linalg import eigh_tridiagonal

    nodes, vectors = eigh_tridiagonal(np.array(rule.centres) - origin, np.array(rule.steps))
    return np.stack([nodes, rule.n_values * vectors[0] ** 2])


def value_range(fold: Fold) -> tuple[float, float]:
    def of_part(values: Array, _: Array) -> tuple[float, float]:
        xp = namespace(values)
        return float(xp.min(values)), float(xp.max(values))

    return fold(of_part, lambda a, b: (min(a[0], b[0]), max(a[1], b[1])))


def distinct_values(fold: Fold) -> Array:
    return np.unique(
        fold(lambda values, _: to_host(namespace(values).unique_values(values)), np.union1d)
    )


def quantiles(fold: Fold, shares: Array, low: float, high: float) -> Array:
    """Return R's default quantiles of the values from `low` to `high`, exactly, in two passes.

    The first keeps evenly spaced order statistics of each part, which bracket every quantile.
    The second counts the distinct values within the brackets.
    """

    def within(values: Array, counts: Array, start: float, stop: float) -> tuple[Array, Array]:
        inside = (values >= start) & (values <= stop)
        return values[inside], None if counts is None else counts[inside]

    def marks_of(values: Array, counts: Array) -> list[Array]:
        place, (values, counts) = place_of(values), within(values, counts, low, high)
        xp, total = place.xp, total_count(values, counts)
        ranks = np.unique(np.linspace(0, total - 1, min(_MARKS, total)).round())
        if counts is None:
            marks = xp.take(xp.sort(values), place.put(ranks.astype(np.int64)))
        else:
            order = xp.argsort(values)
            reached = xp.cumulative_sum(xp.take(counts, order))
            at = xp.searchsorted(reached, place.put(ranks), side="right")
            marks = xp.take(values, xp.take(order, at))
        return [np.stack([to_host(marks), np.diff(ranks, prepend=-1)])]

    parts = fold(marks_of, list.__add__)
    marks, counts = np.concatenate(parts, axis=1)
    if not len(marks):
        return np.full(len(shares), np.nan)
    order = np.argsort(marks)
    marks, at_least = marks[order], np.cumsum(counts[order])
    doubt = sum(part[1].max(initial=0) for part in parts)
    positions = shares * (at_least[-1] - 1)
    starts = marks[np.maximum(np.searchsorted(at_least, positions - doubt) - 1, 0)]
    stops = marks[np.minimum(np.searchsorted(at_least, positions + 2), len(marks) - 1)]

    def count_part(values: Array, counts: Array) -> list[Any]:
        xp, found = namespace(values), []
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            lower = (values >= low) & (values < start)
            below = int(xp.count_nonzero(lower) if counts is None else xp.sum(counts[lower]))
            own, repeats = within(values, counts, start, stop)
            tally = xp.unique_counts(own) if counts is None else (own, repeats)
            found.append((below, *map(to_host, tally)))
        return [found]

    results = []
    for position, found in zip(
        positions, zip(*fold(count_part, list.__add__), strict=True), strict=True
    ):
        below, values, repeats = zip(*found, strict=True)
        order = np.argsort(np.concatenate(values))
        reached = sum(below) + np.cumsum(np.concatenate(repeats)[order])
        ranks = [math.floor(position), math.ceil(position)]
        under, over = np.concatenate(values)[order][np.searchsorted(reached, ranks, side="right")]
        results.append(under + (position - ranks[0]) * (over - under))
    return np.array(results)
