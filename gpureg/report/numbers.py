"""How numbers are printed."""

import math
from collections.abc import Sequence

_SMALLEST_P = 1e-300


def number(value: float, digits: int = 4) -> str:
    """Print `digits` significant digits, with an exponent only for extreme values."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value == 0:
        return "0"
    exponent = math.floor(math.log10(abs(value)))
    if not -4 <= exponent < 9:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{max(digits - 1 - exponent, 0)}f}"


def fixed(value: float, decimals: int = 2) -> str:
    return f"{value:.{decimals}f}" if abs(value) < 1e9 else number(value)


def probability(p: float) -> str:
    """Print a p-value. One that has underflowed is a bound, never 0."""
    if p < _SMALLEST_P:
        return f"<{_SMALLEST_P:.0e}"
    return f"{p:.1e}" if p < 1e-4 else fixed(p, 4)


def p_equals(p: float) -> str:
    text = probability(p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def stars(p: float) -> str:
    return "*" * sum(p < level for level in (0.05, 0.01, 0.001))


def on_decimal_point(cells: Sequence[str]) -> list[str]:
    """Pad numbers on the right so that, aligned to the right, their decimal points line up."""
    tails = [len(cell) - cell.index(".") if "." in cell else 0 for cell in cells]
    longest = max(tails, default=0)
    return [cell + " " * (longest - tail) for cell, tail in zip(cells, tails, strict=True)]


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'' if how_many == 1 else 's'}"
