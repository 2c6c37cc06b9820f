"""The `time` and the `window` of rolling fits, as whole ticks of one clock."""

import math
import re
from datetime import datetime, timedelta
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array, roundoff, to_host
from gpureg.data.design.inputs import PATHS, table_input
from gpureg.data.tables.containers import is_pandas, library_of, native
from gpureg.data.tables.frames import as_column
from gpureg.data.tables.levels import as_time
from gpureg.data.tables.table import Column, Labels, Numbers, Request, Table
from gpureg.data.tables.together import read_together
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name

_SECOND = 10**9
_DAY = 86_400 * _SECOND
# In nanoseconds. A lone "m" is a minute to some libraries and a month to others, so it is absent.
_UNITS = {
    name: size
    for names, size in {
        "ns nanosecond": 1,
        "us microsecond": 10**3,
        "ms millisecond": 10**6,
        "s sec second": _SECOND,
        "min minute": 60 * _SECOND,
        "h H hour": 3600 * _SECOND,
        "d D day": _DAY,
        "w W week": 7 * _DAY,
    }.items()
    for word in names.split()
    for name in ((word, f"{word}s") if len(word) > 2 else (word,))
}
_PART = r"(\d{1,18}(?:\.\d{1,18})?) *([A-Za-z]+) *"


class Window(NamedTuple):
    """How far back a window goes: in rows, nanoseconds or the units of `time`, or all the way."""

    rows: int | None = None
    nanoseconds: int | None = None
    span: float | None = None
    text: str = "an expanding window"


class Times(NamedTuple):
    """Each row's time on the host, and whether it has one. Dates count `tick` nanoseconds each.

    `roundoff` is the relative rounding of times that came as floats.
    """

    values: Array
    present: Array
    tick: int | None = None
    roundoff: float = 0.0

    def length(self, window: Window) -> float:
        """Return the length of a window of time, in the units of `values`."""
        if window.nanoseconds is None:
            if self.tick is not None:
                raise DataError('time holds dates, so window must be a duration such as "30D".')
            assert window.span is not None
            return window.span if self.values.dtype.kind == "f" else math.ceil(window.span)
        if self.tick is None:
            raise DataError(
                "A window that is a duration needs dates or times, but time holds plain numbers. "
                "For a span in their own units, pass a float such as window=30.0."
            )
        return -(-window.nanoseconds // self.tick)


def read_window(window: Any) -> Window:
    if window is None:
        return Window()
    if library_of(window) == "pandas" and hasattr(window, "rollforward"):
        # An offset, such as pd.offsets.Day(3).
        window = str(window.n) + window.freqstr.lstrip("-0123456789")
    found = None
    if isinstance(window, np.timedelta64):
        unit, count = np.datetime_data(window.dtype)
        if unit in ("m", *_UNITS) and not np.isnat(window):
            found = int(window.astype(np.int64)) * count * _UNITS["min" if unit == "m" else unit]
    elif isinstance(window, timedelta):
        whole = (window.days * 86_400 + window.seconds) * _SECOND + window.microseconds * 1000
        found = whole + getattr(window, "nanoseconds", 0)
    elif isinstance(window, str):
        if re.fullmatch(f"(?:{_PART})+", window):
            parts = re.findall(_PART, window)
            if all(unit in _UNITS for _, unit in parts):
                found = math.ceil(sum(Fraction(count) * _UNITS[unit] for count, unit in parts))
    elif isinstance(window, Integral):
        if not isinstance(window, bool) and int(window) > 0:
            return Window(rows=int(window), text=f"a window of {int(window):,} rows")
    elif isinstance(window, Real) and 0 < float(window) < math.inf:
        return Window(span=float(window), text=f"a window that spans {float(window):g}")
    if found is None or found <= 0:
        raise DataError(
            "window must be a positive number of rows, None for an expanding window, or a fixed "
            f'duration in ns, us, ms, s, min, h, D or W, such as "90D"; got {window!r}.'
        )
    return Window(nanoseconds=found, text=f"a window of {window}")


def with_times(data: Any, time: str) -> Any:
    """Return the data such that a file's `time` comes from the same parse as its other columns."""
    if not isinstance(data, PATHS):
        return data
    return read_together(table_input(data), Request((time,), (), {}))


def read_times(time: Any, data: Any) -> Times:
    """Read an array of times, or the column or index level that `time` names in `data`."""
    if not isinstance(time, str):
        return _exactly(native(time)) or _of_column(as_column(time, "\0time"))
    table = table_input(data)
    if time in getattr(table.index, "names", ()) and time not in getattr(data, "columns", ()):
        return read_times(table.index.get_level_values(time), None)
    if time not in table.names:
        raise DataError(f"For time={time!r}: {unknown_name(time, table.names)}")
    is_in_memory = table.n_rows is not None and library_of(data) in ("pandas", "polars", "pyarrow")
    if (is_in_memory or isinstance(data, dict)) and (times := _exactly(_named(data, time))):
        return times

    def of_table(part: Table) -> list[Times]:
        return [_of_column(part.columns[time])]

    with table.place.active():
        parts = table.open(Request((time,), (), {})).fold(of_table, list.__add__)
    # A part without any value has no kind.
    ticks = {part.tick for part in parts if part.present.any()}
    if len(ticks) > 1:
        raise DataError(f"Column {time!r} holds dates in some rows and numbers in others.")
    values = np.concatenate([a.values if a.present.any() else a.present * 0 for a in parts])
    present = np.concatenate([part.present for part in parts])
    return Times(values, present, next(iter(ticks), None), max(part.roundoff for part in parts))


def _named(data: Any, name: str) -> Any:
    try:
        return data[name]
    except (KeyError, TypeError):
        # The name is the text of a number, or the table is a reader.
        return None


def _exactly(values: Any) -> Times | None:
    """Return dates in memory at their own resolution. As a table's days, they lose nanoseconds."""
    if is_pandas(values) and values.dtype.kind in "Mm":
        # Dates with a time zone give their UTC.
        unit = getattr(values.dtype, "unit", None)
        values = values.to_numpy(f"M8[{unit}]") if unit else values.to_numpy()
    elif library_of(values) in ("polars", "pyarrow") and str(
        getattr(values, "dtype", None) or getattr(values, "type", "")
    ).lower().startswith(("datetime", "timestamp", "duration")):
        values = values.to_numpy()
    if not (type(values) is np.ndarray and values.dtype.kind in "Mm" and values.ndim == 1):
        return None
    unit, count = np.datetime_data(values.dtype)
    if unit not in ("s", "ms", "us", "ns") or count != 1:
        values, unit = values.astype(f"{values.dtype.kind}8[s]"), "s"
    return Times(values.astype(np.int64), ~np.isnat(values), _UNITS[unit])


def _of_column(column: Column) -> Times:
    values = to_host(column.array)
    if isinstance(column, Labels):
        if column.levels and all(isinstance(level, Real) for level in column.levels):
            numbers = _of_column(Numbers(np.array(column.levels)))
            present = values < len(column.levels)
            return numbers._replace(values=numbers.values[values * present], present=present)
        ticks = np.array([*map(_microseconds, column.levels), 0], dtype=np.int64)
        return Times(ticks[values], values < len(column.levels), 1000)
    if values.dtype.kind != "f":
        if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
            raise DataError("time has an integer of 2^63 or more. Subtract the earliest.")
        return Times(values.astype(np.int64), np.ones(len(values), dtype=bool))
    if np.isinf(values).any():
        raise DataError("time has an infinite value.")
    values, present = values.astype(np.float64, copy=False), ~np.isnan(values)
    if column.kind != "days":
        return Times(values, present, roundoff=roundoff(column.array))
    fractions, days = np.modf(np.where(present, values, 0.0))
    ticks = days.astype(np.int64) * (_DAY // 1000) + np.rint(fractions * (_DAY // 1000)).astype(int)
    return Times(ticks, present, 1000)


def _microseconds(label: Any) -> int:
    time = as_time(label) if isinstance(label, str) else None
    if time is None:
        raise DataError(
            f"time must hold numbers, dates, or text such as 2024-03-31, but has {label!r:.60}."
        )
    since = time - datetime(1970, 1, 1) if isinstance(time, datetime) else time
    return since // timedelta(microseconds=1)
