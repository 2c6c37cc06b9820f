"""How numbers are printed."""

import re
from collections.abc import Sequence

from gpureg.inference.printing import fixed, number, probability

__all__ = ["count", "fixed", "number", "on_decimal_point", "p_equals", "probability", "stars"]

# What comes before the decimal point, or where there is none, before its place.
_WHOLE_PART = re.compile(r"<|\(?-?(?:[\d,]+|NaN|inf)|")


def p_equals(p: float) -> str:
    text = probability(p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def stars(p: float) -> str:
    return "*" * sum(p < level for level in (0.05, 0.01, 0.001))


def on_decimal_point(cells: Sequence[str]) -> list[str]:
    """Pad numbers on the right so that, aligned to the right, their decimal points line up.

    A bound such as <1e-300 starts where the other probabilities do.
    """
    tails = [len(_WHOLE_PART.sub("", cell, count=1)) for cell in cells]
    longest = max(tails, default=0)
    return [cell + " " * (longest - tail) for cell, tail in zip(cells, tails, strict=True)]


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'' if how_many == 1 else 's'}"
