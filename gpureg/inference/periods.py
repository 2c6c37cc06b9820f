"""Covariances for scores that are correlated over time, when each row has a period."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.grouping import grouped
from gpureg.errors import DataError, listed
from gpureg.inference.clusters import codes_of_way, score_sums, with_gaps_noted
from gpureg.inference.coefficients import Covariance
from gpureg.inference.residuals import FittedRows
from gpureg.inference.times import gap_at_new_year, is_alphabetical, steps_of, times_of

_WINDOW_CELLS = 1 << 20


def usual_lags(nobs: int) -> int:
    return int(4 * (nobs / 100) ** (2 / 9))


def driscoll_kraay(rows: FittedRows, lags: int | None) -> Covariance:
    """Apply Newey and West's weights to the periods' sums of scores. Periods are consecutive."""
    rows, labels = _by_period(rows)
    count = len(labels)
    reach = int(count**0.25) if lags is None else lags
    if reach >= count:
        raise DataError(f"lags must be less than the {count:,} periods; got {reach:,}.")
    times = times_of(labels)
    order = np.arange(count) if times is None else np.array(_ranking(times))
    notes: tuple[str, ...] = ()
    if reach and count > 2 and times is None and is_alphabetical(labels):
        notes = (
            f"The periods are text, taken in alphabetical order: {listed(list(labels), 4)}. "
            "If that is not their order in time, pass dates or numbers.",
        )
    middle = _bartlett(rows, order, np.arange(count), reach)
    description = f"Driscoll-Kraay standard errors over {count:,} periods with {reach:,} lag(s)"
    covariance = Covariance(
        "DK", description, middle, df=count - 1, notes=notes, is_along_time=True
    )
    return with_gaps_noted(rows.solution, covariance, "The model fits each period's mean exactly.")


def newey_west_in_time(rows: FittedRows, lags: int | None) -> Covariance:
    """Return the HAC covariance of one series, whose rows may be in any order and have gaps."""
    rows, labels = _by_period(rows)
    if len(labels) < rows.nobs:
        raise DataError(
            f'With cov="HAC" each row needs a time of its own, but {rows.nobs:,} rows have '
            f'{len(labels):,} times. For a panel, use cov="DK" or cluster by unit.'
        )
    if (times := times_of(labels)) is None:
        raise DataError(
            'With cov="HAC", time must hold numbers, dates or durations, which give the gaps; '
            f"got {labels[0]!r} and other text."
        )
    order = _ranking(times)
    steps = steps_of([times[at] for at in order])
    reach, span = usual_lags(rows.nobs) if lags is None else lags, int(steps[-1]) + 1
    if reach >= span:
        raise DataError(f"lags must be less than the {span:,} periods; got {reach:,}.")
    description = f"Newey-West (HAC) standard errors with {reach:,} lag(s)"
    if span > len(labels):
        description += f", in {span:,} periods of which {span - len(labels):,} have no row"
    notes: tuple[str, ...] = ()
    if reach and np.median(np.diff(steps)) > reach:
        notes = (
            f"Most neighbouring times are more than {reach:,} lag(s) apart, where a lag is the "
            "step that divides all their distances, so the errors allow for little "
            "autocorrelation. Round the times to periods, or pass their ranks.",
        )
    labels = [labels[at] for at in order]
    if reach and (at := gap_at_new_year(labels, steps)) is not None:
        notes += (
            f"The times {labels[at]} and {labels[at + 1]} count as "
            f"{steps[at + 1] - steps[at]:,} periods apart. If they are the end of one year and "
            "the start of the next, pass dates or number the periods consecutively.",
        )
    middle = _bartlett(rows, np.array(order), steps, reach)
    return Covariance("HAC", description, middle, notes=notes, is_along_time=True)


def _by_period(rows: FittedRows) -> tuple[FittedRows, Sequence[Any]]:
    design, levels = grouped(rows.design)
    if len(levels[0]) < 2:
        raise DataError("time needs at least two periods.")
    return replace(rows, design=design), levels[0]


def _ranking(times: Sequence[Any]) -> list[int]:
    return sorted(range(len(times)), key=times.__getitem__)


def _bartlett(rows: FittedRows, order: Array, steps: Array, reach: int) -> Array:
    """Bartlett's weights are a moving sum's autocorrelations, so one product gives all lags.

    The moving sum changes only where a period enters or leaves it, so gaps cost nothing.
    """
    sums = to_host(score_sums(rows, partial(codes_of_way, 0), len(order)))
    running = np.zeros((len(order) + 1, sums.shape[1]))
    np.cumsum(np.take(sums, order, axis=0, out=running[1:]), axis=0, out=running[1:])
    leaving = steps + (reach + 1)
    changes = np.union1d(steps, leaving)
    entered, left = (np.searchsorted(each, changes[:-1], side="right") for each in (steps, leaving))
    shares = np.sqrt(np.diff(changes) / (reach + 1))
    step = _WINDOW_CELLS // max(sums.shape[1], 1) + 1
    middle = np.zeros((sums.shape[1],) * 2)
    for run in (slice(start, start + step) for start in range(0, len(shares), step)):
        windows = (running[entered[run]] - running[left[run]]) * shares[run, None]
        middle += windows.T @ windows
    return middle
