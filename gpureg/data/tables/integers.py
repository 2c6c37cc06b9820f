"""Integers beyond 2^53, such as epoch nanoseconds, which float64 has too few digits to hold."""

import math
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array, place_of, to_host
from gpureg.errors import DataError

_LARGEST_EXACT = 2**53
_MOST_ROUNDING = 1e-6
_SAMPLE_ROWS = 8


def has_large_integers(values: Array) -> bool:
    """Look at a few rows of integers. Rounding matters only if all of a column's are large."""
    sample = values[:: values.shape[0] // _SAMPLE_ROWS or 1, ...]
    if type(sample) is not np.ndarray:
        with (place := place_of(values)).active():
            if (
                place.xp.isdtype(values.dtype, "integral")
                and place.xp.iinfo(values.dtype).bits < 64
            ):
                return False
            sample = np.asarray(to_host(sample))
    largest = np.fmax.reduce(np.abs(sample, dtype=float), axis=None, initial=np.nan)
    # Integers with gaps are held as floats, and the sample may have met only gaps.
    if math.isnan(largest) and sample.size:
        with (place := place_of(values)).active():
            return bool(place.xp.any(place.xp.abs(values) >= _LARGEST_EXACT))
    return bool(largest >= _LARGEST_EXACT)


class IntegerRange(NamedTuple):
    """`is_exact` if float64 holds every value. Integers that had gaps are rounded already."""

    low: int
    high: int
    is_exact: bool
    is_rounded: bool

    @classmethod
    def of(cls, values: Array) -> "IntegerRange | None":
        with (place := place_of(values)).active():
            xp = place.xp
            is_rounded = not xp.isdtype(values.dtype, "integral")
            values = values[xp.isfinite(values)] if is_rounded else values
            if not values.shape[0]:
                return None
            low, high = int(xp.min(values)), int(xp.max(values))
            is_exact = not is_rounded and not bool(xp.any(values % _spacing(low, high)))
        return cls(low, high, is_exact, is_rounded)

    def merged(self, other: "IntegerRange") -> "IntegerRange":
        low, high = min(self.low, other.low), max(self.high, other.high)
        is_exact, is_rounded = self.is_exact and other.is_exact, self.is_rounded or other.is_rounded
        return IntegerRange(low, high, is_exact, is_rounded)

    def check(self, label: str) -> None:
        """Refuse values that rounding would move by more than a millionth of their range."""
        spacing, is_constant = _spacing(self.low, self.high), self.low == self.high
        if spacing == 1 or self.is_exact or (is_constant and not self.is_rounded):
            return
        if spacing > _MOST_ROUNDING * (self.high - self.low):
            raise DataError(
                f"{label} holds integers beyond 2^53, which float64 rounds to multiples of "
                f"{spacing}, and they lie too close together for that. Subtract a constant such "
                f"as {self.low} from them first, outside the formula."
            )


def _spacing(low: int, high: int) -> int:
    return math.ceil(math.ulp(max(-low, high)))


def check_integers(array: Array, name: str) -> None:
    """Check each column of a vector or a matrix."""
    if isinstance(array, np.ndarray):
        is_integer = array.dtype.kind in "iu"
    else:
        is_integer = place_of(array).xp.isdtype(array.dtype, "integral")
    if not is_integer or not has_large_integers(array):
        return
    matrix = array[:, None] if array.ndim == 1 else array
    for j in range(matrix.shape[1]):
        values = matrix[:, j].compressed() if np.ma.isMaskedArray(matrix) else matrix[:, j]
        if found := IntegerRange.of(values):
            found.check(name if array.ndim == 1 else f"Column {j} of {name} (counting from 0)")
