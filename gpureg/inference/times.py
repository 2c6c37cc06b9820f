"""The times that the labels of periods stand for, and the steps between them."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.tables.levels import as_time, as_value
from gpureg.errors import DataError

_DAY, _MICROSECOND = timedelta(days=1), timedelta(microseconds=1)
# In days: the length of a period, and how far a time may move within it. A working day at the
# turn of a month moves by some days, and a clock by an hour for the summer.
_MONTHS, _DAYS = (365.2425 / 12, 10.0), (1.0, 1.001 / 24)
# The share of a step by which a fractional time may miss its period: 1/12 is often 0.083.
_OFF_GRID = 0.02
# 2024-03, 2024m3, 2024Q1 or 2024-q1.
_PART_OF_YEAR = re.compile(r"(\d{4})(?:-|[- ]?([mq]))(\d\d?)", re.ASCII | re.IGNORECASE)
# 202403 or 20240331.
_PACKED = re.compile(r"(1[6-9]\d\d|2[01]\d\d)(\d\d)(\d\d)?(?:\.0)?", re.ASCII)
# A year and a number within it, whose unit is not written: 20244, 202452, 2024.4 or 2024-4.
_NUMBERED = re.compile(r"(1[6-9]\d\d|2[01]\d\d)[-.]?(\d{1,3})(?:\.0)?", re.ASCII)
_PARTS_IN_A_YEAR = (2, 3, 4, 12, 52, 53, 365, 366)


def times_of(labels: Sequence[Any]) -> Sequence[Any] | None:
    """Return the labels as numbers, as dates or as durations, or None if they are other text."""
    if isinstance(labels[0], str):
        if times := _read_all(labels, _spelled_time):
            return times if len(set(map(type, times))) == 1 else None
        if not (numbers := _read_all(labels, as_value)):
            return None
        if list(labels) != sorted(labels) and numbers != sorted(numbers):
            # The order was declared, as for the months of a year that starts in April.
            return None
        labels = numbers
    if not np.isfinite(np.array(labels, dtype=float)).all():
        raise DataError("time must be finite.")
    is_packed = len(str(labels[0])) == len(str(labels[-1]))
    return (is_packed and _read_all(labels, _packed_date)) or _unpadded(labels) or labels


def _read_all(labels: Sequence[Any], read: Callable[[str], Any]) -> list[Any] | None:
    """Return what `read` makes of the labels, if that is a different value for each."""
    values = _each_read(labels, read)
    return values if values and len(set(values)) == len(values) else None


def _each_read(labels: Sequence[Any], read: Callable[[str], Any]) -> list[Any] | None:
    values = []
    for label in labels:
        if (value := read(str(label))) is None:
            return None
        values.append(value)
    return values


def _spelled_time(text: str) -> datetime | timedelta | None:
    if found := _PART_OF_YEAR.fullmatch(text):
        year, mark, part = found.groups("m")
        return _date(year, int(part) * (3 if mark in "qQ" else 1), 1)
    # A week is written as its first and its last day.
    return as_time(text.partition("/")[0])


def _packed_date(text: str) -> datetime | None:
    found = _PACKED.fullmatch(text)
    return _date(*found.groups("1")) if found else None


def _unpadded(labels: Sequence[Any]) -> list[Any] | None:
    """Read 20241 to 20244 as quarters, and 20241 to 202412 as months.

    Other codes of several lengths are padded, or the week 202410 would come after 20251.
    """
    if not (codes := _read_all(labels, _year_and_part)) or any(label % 1 for label in labels):
        return None
    parts = [part for _, part in codes]
    if (most := max(parts)) in (4, 12) and min(parts) > 0:
        return [datetime(year, part * 12 // most, 1) for year, part in codes]
    if len({len(str(int(label))) for label in labels}) == 1:
        return None
    return [year * 10 ** len(str(most)) + part for year, part in codes]


def _year_and_part(text: str) -> tuple[int, int] | None:
    found = _NUMBERED.fullmatch(text)
    return (int(found[1]), int(found[2])) if found else None


def gap_at_new_year(labels: Sequence[Any], steps: Array) -> int | None:
    """Find a label that seems to end its year, as 202452 does, yet has a gap after it.

    The labels ascend, and `steps` counts them.
    """
    codes = _each_read(labels, _year_and_part)
    if codes is None:
        return None
    most = max(part for _, part in codes)
    for at, ((year, part), later) in enumerate(pairwise(codes)):
        is_last = part in _PARTS_IN_A_YEAR and part in (most, 52, 365)
        if is_last and later in ((year + 1, 0), (year + 1, 1)) and steps[at + 1] - steps[at] > 1:
            return at
    return None


def _date(*parts: str | int) -> datetime | None:
    year, month, day = map(int, parts)
    try:
        return datetime(year, month, day)
    except ValueError:
        return None


def is_alphabetical(labels: Sequence[Any]) -> bool:
    """Say whether nothing but the alphabet speaks for the order of some texts.

    Texts that differ only in one number of a fixed width, as w01 to w52 do, are in its order.
    """
    shapes = {re.sub(r"\d", "0", label) for label in labels}
    is_numbered = len(shapes) == 1 and len(re.findall("0+", shapes.pop())) == 1
    return not is_numbered and all(a < b for a, b in pairwise(labels))


def steps_of(times: Sequence[Any]) -> Array:
    """Count ascending times from the first, in the longest step that divides all their distances.

    Dates near one day of the month count in months, and times near one hour of the day in days.
    """
    first = times[0]
    if isinstance(first, datetime | timedelta):
        ticks = np.array([(time - first) // _MICROSECOND for time in times])
        days = ticks / (_DAY / _MICROSECOND)
        for length, slack in (_MONTHS, _DAYS) if isinstance(first, datetime) else (_DAYS,):
            whole = np.rint(days / length).astype(np.int64)
            if np.diff(whole).all() and np.ptp(days - whole * length) <= slack:
                ticks = whole
                break
    elif all(time == int(time) for time in times) and times[-1] - first < 1 << 62:
        ticks = np.array([int(time) - int(first) for time in times])
    else:
        ticks = _on_grid(np.array(times, dtype=float))
    return ticks // np.gcd.reduce(ticks)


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
