"""The values that `na=` names, as numbers and as labels, in whatever holds or spells them."""

import re
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from gpureg.data.csv_options import CsvFile
from gpureg.data.tables.levels import as_decimal, as_time, as_value
from gpureg.data.tables.respelled import with_decimal_point
from gpureg.data.tables.table import Column, Labels, relabelled

# As a label, 099 is a code of its own.
_PADDED = re.compile(r"[-+]?0\d")
# So is 0E12, which identifiers in hexadecimal digits may spell by chance.
_CODE = re.compile(rf"{_PADDED.pattern}|-?\d+[eE]-?\d+$")
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_EPOCH, _DAY = datetime(1970, 1, 1), timedelta(days=1)


class Gaps:
    """`numbers` are missing among numbers, and `whole` has those that digits alone spell."""

    def __init__(self, options: CsvFile) -> None:
        self._texts, self._has_commas = options.na, options.decimal == ","
        values = {text: self._number(text) for text in options.na}
        values |= {text: float(text) for text in filter(_INFINITE.fullmatch, options.na)}
        self._times = [time for time in map(as_time, options.na) if time is not None]
        self.numbers = [float(x) for x in values.values() if x is not None]
        self._labels = {x for text, x in values.items() if not _PADDED.match(text)} - {None}
        self.whole = {str(int(x)) for x in self._labels if x % 1 == 0}

    def _number(self, text: str) -> Any:
        value = as_value(with_decimal_point(text) if self._has_commas else text)
        return None if isinstance(value, bool) else value

    def __contains__(self, label: Any) -> bool:
        if not isinstance(label, str):
            return not isinstance(label, bool) and as_decimal(label) in self._labels
        if label in self._texts:
            return True
        return bool(self._labels) and self._number(label) in self._labels and not _CODE.match(label)

    def _is_time(self, label: Any) -> bool:
        return bool(self._times) and isinstance(label, str) and as_time(label) in self._times

    def _days(self, are_dates: bool) -> list[float]:
        if are_dates:
            return [(time - _EPOCH) / _DAY for time in self._times if isinstance(time, datetime)]
        return [time / _DAY for time in self._times if isinstance(time, timedelta)]

    def blanked(self, column: Column) -> Column:
        """Return a column that came with its type, without these values."""
        if isinstance(column, Labels):
            levels = [None if x in self or self._is_time(x) else x for x in column.levels]
            return relabelled(column, levels) if None in levels else column
        if column.kind == "boolean":
            return column
        values = column.values
        if column.kind == "days":
            absent = np.zeros(len(values), dtype=bool)
            for day in self._days(column.is_date):
                # Nanoseconds are rounded twice on their way to days.
                absent |= np.abs(values - day) <= 2 * np.spacing(abs(day))
        else:
            # A float32 holds -9.9 as its own nearest number.
            kind = values.dtype if values.dtype.kind == "f" else float
            with np.errstate(over="ignore"):
                absent = np.isin(values, np.array(self.numbers).astype(kind))
        return column.with_array(np.where(absent, np.nan, values)) if absent.any() else column
