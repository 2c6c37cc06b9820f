"""The search for missing and invalid values, and the one mask of rows that results from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels.passes import fold_spans
from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.place import HOST, Array, Place, place_of, to_host
from gpureg.data.tables.sparse import flaws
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
    """Which rows are left out: a bit for each on the host, and a boolean for each on a device."""

    bits: Array
    count: int

    @classmethod
    def of(cls, left_out: Array) -> "RowMask | None":
        place = place_of(left_out)
        if not (count := int(place.xp.count_nonzero(left_out))):
            return None
        return cls(np.packbits(left_out) if place is HOST else left_out, count)

    def either(self, other: "RowMask | None") -> "RowMask":
        """Return the rows that this or `other` leaves out."""
        if other is None:
            return self
        place = place_of(self.bits)
        if place is not HOST:
            flags = self.bits | other.flags(slice(0, self.bits.shape[0]), place)
            return RowMask(flags, int(place.xp.count_nonzero(flags)))
        if place_of(other.bits) is not HOST:
            return other.either(self)
        bits = self.bits | other.bits
        return RowMask(bits, int(np.bitwise_count(bits).sum()))

    def flags(self, rows: slice, place: Place) -> Array:
        """Return a boolean for each row of `rows`, at `place`."""
        if place_of(self.bits) is not HOST:
            return place.put(self.bits[rows])
        if (rows.step or 1) > 1:
            numbers = np.arange(rows.start, rows.stop, rows.step)
            return place.put((self.bits[numbers >> 3] << (numbers & 7)) & 128 > 0)
        first = rows.start // 8
        flags = np.unpackbits(self.bits[first : -(-rows.stop // 8)]).view(bool)
        return place.put(flags[rows.start - 8 * first : rows.stop - 8 * first])

    def within(self, rows: slice) -> Array:
        """Return a boolean for each row of `rows`, on the host."""
        return self.flags(rows, HOST)


def rows_of(array: Array, rows: slice) -> Array:
    """Return a view of some rows or, of a masked array, a copy with NaN under the mask."""
    if type(array) is np.ndarray:
        return array[rows]
    view = array[rows, ...]
    if isinstance(view, np.ndarray):
        return np.ma.filled(view.astype(np.float64), np.nan)
    return view


def screen(
    given: Callable[[slice], Sequence[Input]], n_rows: int, place: Place, start: int, missing: str
) -> RowMask | None:
    """Return the rows that have a missing value. Raise at the first invalid value.

    A missing value is itself invalid if `missing` is "raise". `start` numbers the first row.
    """

    def read(rows: slice) -> list[Input]:
        return [
            Input(each.label, *flaws(each.values, each.column_names))
            if isinstance(each.values, SparseRows)
            else each
            for each in given(rows)
        ]

    def on_host(rows: slice) -> list[Array]:
        inputs = read(rows)
        suspect = np.zeros(rows.stop - rows.start, dtype=bool)
        for each in inputs:
            flags = _suspect_rows(each)
            if flags is not None:
                suspect |= flags
        if suspect.any():
            _refuse_invalid(inputs, np.flatnonzero(suspect), place, start + rows.start, missing)
        return [np.packbits(suspect)]

    def on_device(rows: slice) -> list[Array]:
        inputs = read(rows)
        absent, invalid = _flawed_rows(inputs, rows.stop - rows.start, place)
        invalid = invalid | absent if missing == "raise" else invalid
        if bool(place.xp.any(invalid)):
            first = to_host(place.xp.nonzero(invalid)[0][:1])
            _refuse_invalid(inputs, first, place, start + rows.start, missing)
        return [absent]

    width, cells = 1, _CELLS if place is HOST else 16 * _CELLS
    if n_rows > 1000 or (n_rows and place is not HOST):
        outline = read(slice(0, 1))
        computed = [math.prod(each.values.shape[1:]) for each in outline if each.computed]
        width = max([sum(computed), *(math.prod(each.values.shape[1:]) for each in outline)])
        if place is not HOST and not computed and _are_clean(read(slice(0, n_rows)), place):
            return None
    # Inputs are looked at one by one. Each block fills whole bytes of the mask.
    size = max(cells // max(width, 1) // 8 * 8, 8)
    parts = fold_spans(
        on_host if place is HOST else on_device, list.__add__, n_rows, (size, 8 * size), place
    )
    if place is not HOST:
        return RowMask.of(place.xp.concat(parts))
    bits = np.concatenate(parts)
    count = int(np.bitwise_count(bits).sum())
    return RowMask(bits, count) if count else None


def _are_clean(inputs: Sequence[Input], place: Place) -> bool:
    """Say whether no row is suspect, from sums and extremes, which take no memory."""
    xp, signs = place.xp, [place.zeros(())]
    for each in inputs:
        if each.missing_code is not None:
            # Each sign is finite unless something is amiss.
            signs.append(1 / (place.float64(xp.max(each.values)) - each.missing_code))
        elif xp.isdtype(each.values.dtype, "real floating"):
            signs.append(place.float64(xp.sum(_row_major(each.values))))
        if each.is_weights and not xp.isdtype(each.values.dtype, "bool"):
            signs.append(xp.sqrt(place.float64(xp.min(each.values))))
    return bool(np.isfinite(to_host(xp.stack(signs))).all())


def _row_major(values: Array) -> Array:
    """CuPy's fast sum copies a column-major matrix. It is also skipped if the sum must convert."""
    return values.T if getattr(getattr(values, "flags", None), "f_contiguous", False) else values


def _flawed_rows(inputs: Sequence[Input], n_rows: int, place: Place) -> tuple[Array, Array]:
    """Return which rows have a missing value, and which an invalid one."""
    xp = place.xp
    absent = invalid = undefined = xp.zeros(n_rows, dtype=xp.bool, device=place.device)

    def in_row(flags: Array) -> Array:
        return flags if flags.ndim == 1 else xp.any(flags, axis=1)

    for each in inputs:
        if each.missing_code is not None:
            absent = absent | (each.values == each.missing_code)
        elif each.computed:
            undefined = undefined | in_row(~xp.isfinite(place.float64(each.values)))
        elif xp.isdtype(each.values.dtype, "real floating"):
            absent = absent | in_row(xp.isnan(each.values))
            invalid = invalid | in_row(xp.isinf(each.values))
        if each.is_weights:
            invalid = invalid | (place.float64(each.values) < 0)
    return absent, invalid | (undefined & ~absent)


def _suspect_rows(each: Input) -> Array | None:
    values = each.values
    if each.missing_code is not None:
        return values == each.missing_code
    if each.is_weights:
        return ~(values >= 0) | np.isinf(values)
    if values.dtype.kind != "f":
        return None
    if values.ndim == 1:
        clean = values.itemsize >= 4 and math.isfinite(values @ values)
        return None if clean else ~np.isfinite(values)
    if values.dtype.char in "df":
        # NumPy reduces along short rows slowly. This mean cannot overflow.
        return ~np.isfinite(
            values @ np.full(values.shape[1], 0.5 / max(values.shape[1], 1), values.dtype)
        )
    return ~np.all(np.isfinite(values), axis=1)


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
