"""The values that `na=` names, as numbers and as labels, in whatever holds or spells them."""

import re
from typing import Any

import numpy as np

from gpureg.data.csv_options import CsvFile
from gpureg.data.tables.levels import as_decimal, as_value
from gpureg.data.tables.respelled import with_decimal_point
from gpureg.data.tables.table import Column, Labels, Numbers, relabelled

# As a label, 099 is a code of its own.
_PADDED = re.compile(r"[-+]?0\d")


class Gaps:
    """`numbers` are missing among numbers, and `whole` has those that digits alone spell."""

    def __init__(self, options: CsvFile) -> None:
        self._texts, self._has_commas = options.na, options.decimal == ","
        values = {text: self._number(text) for text in options.na}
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
        return (
            bool(self._labels) and self._number(label) in self._labels and not _PADDED.match(label)
        )

    def blanked(self, column: Column) -> Column:
        """Return a column that came with its type, without these values."""
        if isinstance(column, Labels):
            levels = [None if label in self else label for label in column.levels]
            return relabelled(column, levels) if None in levels else column
        if column.kind in ("boolean", "days"):
            return column
        values = column.values
        # A float32 holds -9.9 as its own nearest number.
        kind = values.dtype if values.dtype.kind == "f" else float
        with np.errstate(over="ignore"):
            absent = np.isin(values, np.array(self.numbers).astype(kind))
        return Numbers(np.where(absent, np.nan, values), column.kind) if absent.any() else column
