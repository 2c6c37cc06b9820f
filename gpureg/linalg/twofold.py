"""Arrays in twice the precision of float64, with the operators of a plain array.

So an algorithm that is written with operators and `each` runs in either precision. The arithmetic
is that of Dekker (1971), A floating-point technique for extending the available precision.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpureg.backend.place import Array
from gpureg.linalg.compensated import two_product, two_sum


@dataclass(frozen=True, slots=True)
class Twofold:
    """The sum of `high` and a far smaller `low`. An operand on the right may be a plain array."""

    high: Array
    low: Array

    @classmethod
    def difference(cls, first: Array, second: Array) -> "Twofold":
        """Return `first - second` without rounding."""
        return cls(*two_sum(first, -second))

    def __getitem__(self, where: Any) -> "Twofold":
        return Twofold(self.high[where], self.low[where])

    def __neg__(self) -> "Twofold":
        return Twofold(-self.high, -self.low)

    def __add__(self, other: Any) -> "Twofold":
        total, error = two_sum(self.high, leading(other))
        rest = self.low + other.low if isinstance(other, Twofold) else self.low
        return Twofold(*two_sum(total, error + rest))

    def __sub__(self, other: Any) -> "Twofold":
        return self + -other

    def __mul__(self, other: Any) -> "Twofold":
        product, error = two_product(self.high, leading(other))
        error = error + self.low * leading(other)
        if isinstance(other, Twofold):
            error = error + self.high * other.low
        high = product + error
        return Twofold(high, error - (high - product))

    def __truediv__(self, other: "Twofold") -> "Twofold":
        first = self.high / other.high
        return Twofold(*two_sum(first, (self - other * first).high / other.high))


def leading(value: Any) -> Array:
    """Return a value of either precision in float64."""
    return value.high if isinstance(value, Twofold) else value


def each(move: Callable[..., Array], *values: Any) -> Any:
    """Apply a function that only moves, selects or zeroes entries to values of one precision."""
    if not isinstance(values[0], Twofold):
        return move(*values)
    return Twofold(move(*(v.high for v in values)), move(*(v.low for v in values)))
