"""A CSV file's labels that may be numbers, or else codes in which every character counts."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from gpureg.errors import DataError


def with_decimal_point(text: str) -> str:
    return re.sub(r"^([-+]?\d*),(\d+)$", r"\1.\2", text)


def without_point_zero(text: str) -> str:
    """pandas writes the integers of a column with gaps as 3.0."""
    return text[:-2] if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal() else text


class Respelled(tuple[str, ...]):
    """Labels as numbers are spelled in any other part, and as they were `written`."""

    written: Sequence[str]
    # Whether 3 and 3.0 are both among them, since the file has shown them to be codes.
    has_both = False
    # The labels that stand for both 3 and 3.0, since the file has only numbers.
    merged: Sequence[str] = ()

    @property
    def in_full(self) -> list[str]:
        """The labels, each with any ".0" that it has lost."""
        pairs = zip(self, self.written, strict=True)
        return [own if len(own) == len(written) else f"{own}.0" for own, written in pairs]

    def among(self, known: Collection[Any]) -> tuple[str, ...]:
        """Return each label in the spelling nearest to the file's own that is `known`."""
        for label in self.merged:
            if label in known and f"{label}.0" in known:
                raise DataError(
                    f"{label!r} and '{label}.0' are two levels, but a CSV file has both among "
                    "numbers, where they are one. Read it into a frame, with that column as text."
                )
        ways = zip(self.written, self.in_full, self, strict=True)
        return tuple([a if a in known else b if b in known else c for a, b, c in ways])
