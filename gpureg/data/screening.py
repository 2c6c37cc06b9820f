"""The search for missing and invalid values, and the one mask of rows that results from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpureg.backend.passes import fold_spans
from gpureg.backend.place import HOST, Array, Place, to_host
from gpureg.errors import DataError

_CELLS = 1 << 18


class Input(NamedTuple):
    """An array of the user's, one or two-dimensional, and how a message refers to it.

    Integer codes are missing where they equal `missing_code`. `computed` values come from the
    other inputs, and must be finite wherever those are present.
    """

    label: str
    values: Array
    column_names: Sequence[str] = ()
    is_weights: bool = False
    missing_code: int | None = None
    computed: bool = False


@dataclass(frozen=True)
class RowMask:
    """Which rows are left out, at one bit each."""

    bits: Array
    count: int

    @classmethod
    def of(cls, left_out: Array) -> "RowMask | None":
        count = int(np.count_nonzero(left_out))
        return cls(np.packbits(left_out), count) if count else None

    def either(self, other: "RowMask | None") -> "RowMask":
        """Return the rows that this or `other` leaves out."""
        bits = self.bits if other is None else self.bits | other.bits
        return RowMask(bits, int(np.bitwise_count(bits).sum()))

    def within(self, rows: slice) -> Array:
        """Return a boolean for each row of `rows`."""
        if (rows.step or 1) > 1:
            numbers = np.arange(rows.start, rows.stop, rows.step)
            return (self.bits[numbers >> 3] << (numbers & 7)) & 128 > 0
        first = rows.start // 8
        flags = np.unpackbits(self.bits[first : -(-rows.stop // 8)]).view(bool)
        return flags[rows.start - 8 * first : rows.stop - 8 * first]


def rows_of(array: Array, rows: slice) -> Array:
    """Return a view of some rows or, of a masked array, a copy with NaN under the mask."""
    view = array[rows, ...]
    if type(view) is not np.ndarray and isinstance(view, np.ndarray):
        return np.ma.filled(view.astype(np.float64), np.nan)
    return view


def screen(
    read: Callable[[slice], Sequence[Input]], n_rows: int, place: Place, start: int, missing: str
) -> RowMask | None:
    """Return the rows that have a missing value. Raise at the first invalid value.

    A missing value is itself invalid if `missing` is "raise". `start` numbers the first row.
    """

    def work(rows: slice) -> list[Array]:
        inputs = read(rows)
        suspect = np.zeros(rows.stop - rows.start, dtype=bool)
        for each in inputs:
            flags = _suspect_rows(each, place)
            if flags is not None:
                suspect |= to_host(flags)
        if suspect.any():
            _refuse_invalid(inputs, np.flatnonzero(suspect), place, start + rows.start, missing)
        return [np.packbits(suspect)]

    width = 1
    if n_rows > 1000:
        width = max(
            math.prod(each.values.shape[1:])
            for each in read(slice(0, 1)) or [Input("", np.zeros(1))]
        )
    cells = _CELLS if place is HOST else 32 * _CELLS
    # Inputs are looked at one by one. Each block fills whole bytes of the mask.
    size = max(cells // max(width, 1) // 8 * 8, 8)
    bits = np.concatenate(fold_spans(work, list.__add__, n_rows, (size, 8 * size), place))
    count = int(np.bitwise_count(bits).sum())
    return RowMask(bits, count) if count else None


def _suspect_rows(each: Input, place: Place) -> Array | None:
    xp, values = place.xp, each.values
    if each.missing_code is not None:
        return values == each.missing_code
    if each.is_weights:
        return ~(place.float64(values) >= 0) | xp.isinf(place.float64(values))
    if not xp.isdtype(values.dtype, "real floating"):
        return None
    if (
        place is HOST
        and values.ndim == 1
        and values.itemsize >= 4
        and math.isfinite(values @ values)
    ):
        return None
    if values.ndim == 1:
        return ~xp.isfinite(values)
    if place is HOST and values.dtype.char in "df":
        # NumPy reduces along short rows slowly. This mean cannot overflow.
        return ~np.isfinite(
            values @ np.full(values.shape[1], 0.5 / max(values.shape[1], 1), values.dtype)
        )
    return ~xp.all(xp.isfinite(values), axis=1)


def _refuse_invalid(
    inputs: Sequence[Input], rows: Array, place: Place, first_row: int, missing: str
) -> None:
    problems = []
    incomplete = np.zeros((len(rows), 1), dtype=bool)
    for each in sorted(inputs, key=lambda each: each.computed):
        if place is HOST:
            values = each.values[rows]
        else:
            values = to_host(place.xp.take(each.values, place.put(rows), axis=0))
        values = values.reshape(len(rows), -1)
        absent = np.isnan(values) if each.missing_code is None else values == each.missing_code
        if each.computed:
            remedy = " Check the function's domain, or leave such rows out first."
            checks = [(np.isinf(values) & ~incomplete, "an infinite value", remedy)]
            checks.append((absent & ~incomplete, "an undefined value (NaN)", remedy))
        else:
            incomplete |= absent.any(axis=1, keepdims=True)
            checks = [(np.isinf(values), "an infinite value", "")]
        if each.is_weights:
            checks.append((values < 0, "a negative value", ""))
        if missing == "raise" and not each.computed:
            remedy = ' Pass missing="drop" to leave such rows out.'
            checks.append((absent, "a missing value (NaN)", remedy))
        for found, what, remedy in checks:
            if found.any():
                row, column = np.argwhere(found)[0]
                where = f"column {each.column_names[column]}, " if each.column_names else ""
                number = first_row + rows[row]
                message = f"{each.label} has {what} in {where}row {number} (counting from 0)."
                problems.append((number, message + remedy))
    if problems:
        raise DataError(min(problems, key=lambda problem: problem[0])[1])
