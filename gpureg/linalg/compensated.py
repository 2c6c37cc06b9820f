"""Sums and matrix products in about twice the precision of float64.

A product is made exact by splitting both sides into slices with so few significant bits that
BLAS adds them without rounding (Ozaki's scheme). So it runs at BLAS's speed on any device.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpureg.backend.place import Array, place_of


class Double(NamedTuple):
    """The unevaluated sum of two float64 values."""

    high: Array
    low: Array

    def plus(self, other: "Double") -> "Double":
        total = two_sum(self.high, other.high)
        return two_sum(total.high, total.low + (self.low + other.low))


def two_sum(a: Array, b: Array) -> Double:
    total = a + b
    from_b = total - a
    return Double(total, (a - (total - from_b)) + (b - from_b))


def two_product(a: Array, b: Array) -> Double:
    product = a * b
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    return Double(product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2)


def _halves(value: Array) -> tuple[Array, Array]:
    spread = (2.0**27 + 1) * value
    high = spread - (spread - value)
    return high, value - high


def slice_bits(n_terms: int) -> int:
    """Return how many bits slices may have for a sum of `n_terms` products to be exact."""
    return (52 - math.ceil(math.log2(max(n_terms, 2)))) // 2


def largest(arrays: Sequence[Array]) -> Array:
    """Return the largest magnitude in any of `arrays`, which stays on their device."""
    place = place_of(arrays[0])
    result = place.zeros(())
    for array in arrays:
        if array.shape[0]:
            result = place.xp.maximum(result, place.xp.max(place.xp.abs(array)))
    return result


def slices(values: Array, bound: Array, bits: int) -> tuple[Array, Array, Array]:
    """Split `values`, none above `bound`, into two slices of `bits` bits and the remainder."""
    # Adding a far larger number and taking it away again rounds to that number's last place.
    coarse = bound * 2.0 ** (54 - bits)
    fine = coarse * 2.0 ** (2 - bits)
    first = values + coarse
    first -= coarse
    rest = values - first
    second = rest + fine
    second -= fine
    rest -= second
    return first, second, rest


def product(left: Sequence[Callable[[Array], Array]], right: Double, bits: int) -> Double:
    """Return A `right`, given the functions that multiply by each of the three slices of A."""
    first, second, rest = slices(right.high, largest([right.high]), bits)
    rest = rest + right.low
    leading = two_sum(left[0](first), left[0](second))
    total = two_sum(leading.high, left[1](first))
    small = left[0](rest) + left[1](second + rest) + left[2](right.high)
    return two_sum(total.high, leading.low + total.low + small)
