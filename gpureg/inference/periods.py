"""Covariances for scores that are correlated over time, when each row has a period."""

import calendar
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.grouping import grouped
from gpureg.data.tables.levels import as_time
from gpureg.errors import DataError
from gpureg.inference.clusters import codes_of_way, score_sums, with_gaps_noted
from gpureg.inference.coefficients import Covariance
from gpureg.inference.residuals import FittedRows

_WINDOW_CELLS = 1 << 20
_MICROSECOND = timedelta(microseconds=1)
# The share of a step by which a fractional time may miss its period: 1/12 is often 0.083.
_OFF_GRID = 0.02


def usual_lags(nobs: int) -> int:
    return int(4 * (nobs / 100) ** (2 / 9))


def driscoll_kraay(rows: FittedRows, lags: int | None) -> Covariance:
    """Apply Newey and West's weights to the periods' sums of scores. Periods are consecutive."""
    rows, labels = _by_period(rows)
    count = len(labels)
    reach = int(count**0.25) if lags is None else lags
    if reach >= count:
        raise DataError(f"lags must be less than the {count:,} periods; got {reach:,}.")
    times = _times(labels)
    order = np.arange(count) if times is None else np.array(_ranking(times))
    middle = _bartlett(rows, order, np.arange(count), reach)
    description = f"Driscoll-Kraay standard errors over {count:,} periods with {reach:,} lag(s)"
    covariance = Covariance("DK", description, middle, df=count - 1)
    return with_gaps_noted(rows, covariance, "The model fits each period's mean exactly.")


def newey_west_in_time(rows: FittedRows, lags: int | None) -> Covariance:
    """Return the HAC covariance of one series, whose rows may be in any order and have gaps."""
    rows, labels = _by_period(rows)
    if len(labels) < rows.nobs:
        raise DataError(
            f'With cov="HAC" each row needs a time of its own, but {rows.nobs:,} rows have '
            f'{len(labels):,} times. For a panel, use cov="DK" or cluster by unit.'
        )
    if (times := _times(labels)) is None:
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
    middle = _bartlett(rows, np.array(order), steps, reach)
    return Covariance("HAC", description, middle, notes=notes)


def _by_period(rows: FittedRows) -> tuple[FittedRows, Sequence[Any]]:
    design, levels = grouped(rows.design)
    if len(levels[0]) < 2:
        raise DataError("time needs at least two periods.")
    return replace(rows, design=design), levels[0]


def _times(labels: Sequence[Any]) -> Sequence[Any] | None:
    """Return the labels as numbers, as dates or as durations, or None if they are other text."""
    if not any(isinstance(label, str) for label in labels):
        if not np.isfinite(np.array(labels, dtype=float)).all():
            raise DataError("time must be finite.")
        return labels
    # A month or a quarter is written 2024-03 or 2024Q1.
    times = [as_time(label) or _other_time(label) for label in map(str, labels)]
    return times if times[0] is not None and len(set(map(type, times))) == 1 else None


def _other_time(text: str) -> datetime | timedelta | None:
    year, mark, part = text[:4], text[4:5], text[5:]
    if year.isdecimal() and int(year) and mark in ("-", "Q") and part.isdecimal():
        month = int(part) if mark == "-" else 3 * int(part)
        return datetime(int(year), month, 1) if 1 <= month <= 12 else None
    # A duration of zero is false.
    return as_time(text)


def _ranking(times: Sequence[Any]) -> list[int]:
    return sorted(range(len(times)), key=times.__getitem__)


def steps_of(times: Sequence[Any]) -> Array:
    """Count ascending times from the first, in the longest step that divides all their distances.

    Dates on one day of the month, or on the last, are counted in months.
    """
    first = times[0]
    if isinstance(first, datetime) and _are_monthly(times):
        ticks = np.array([12 * time.year + time.month for time in times])
    elif isinstance(first, datetime | timedelta):
        ticks = np.array([(time - first) // _MICROSECOND for time in times])
    elif all(time == int(time) for time in times) and times[-1] - first < 1 << 62:
        ticks = np.array([int(time) - int(first) for time in times])
    else:
        ticks = _on_grid(np.array(times, dtype=float))
    ticks = ticks - ticks[0]
    return ticks // np.gcd.reduce(ticks)


def _are_monthly(times: Sequence[datetime]) -> bool:
    if len({(time.year, time.month) for time in times}) < len(times):
        return False
    # The last or the first working day of a month moves by a few days.
    from_start = [time.day for time in times]
    from_end = [calendar.monthrange(time.year, time.month)[1] - time.day for time in times]
    return min(np.ptp(from_start), np.ptp(from_end)) <= 3


def _on_grid(times: Array) -> Array:
    gaps = np.diff(times)
    multiples = gaps / gaps[gaps < 1.5 * gaps.min()].mean()
    whole = np.rint(multiples)
    if not (np.abs(multiples - whole).max() <= _OFF_GRID and whole.sum() < 1 << 62):
        raise DataError(
            "time has fractions whose distances are not multiples of one step. Number the "
            "periods with whole numbers."
        )
    return np.concatenate([[0], np.cumsum(whole.astype(np.int64))])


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
