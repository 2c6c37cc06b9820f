"""Which levels a factor has, in what order, and how a part's own labels map to them."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.groups import group_sums
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.columns import MOST_COLUMNS
from gpureg.data.table import Labels
from gpureg.errors import DataError
from gpureg.formula.text import excerpt

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# Numbers and dates as people format them: 1,5 and $1,200, 12 %, (3.5) and 31/12/2024.
_FORMATTED = re.compile(
    r"[-+(\u2212]?[$€£¥]?\s?[-\u2212]?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?\s?[%$€£)]?"
)
_DATE = re.compile(r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[- ]\w{3,9}[- ]\d{2,4})([ T]\d.*)?")
_TRUTH = {"true": True, "false": False}
_MISSING_MARKS = {
    "", " ", ".", "-", "--", "?", "na", "n/a", "nan", "null", "none", "missing", "<na>", "\\n",
    "#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#null!",
}  # fmt: skip
_IDENTIFIER_SHARE = 0.8


class Seen(NamedTuple):
    """The levels that used rows have. `order` is the declared one, if all parts agree on it."""

    levels: set[Any]
    order: tuple[Any, ...] | None
    loose: bool

    def merged(self, other: "Seen") -> "Seen":
        if not (self.levels and other.levels):
            return self if self.levels else other
        self.levels.update(other.levels)
        return self._replace(order=self.order if self.order == other.order else None)

    def ordered(self) -> tuple[Any, ...]:
        if self.order is not None:
            return tuple(level for level in self.order if level in self.levels)
        levels = self.levels
        # Codes such as 1.1 and 1.10, or 01 and 1, are different however alike as numbers.
        if (
            self.loose
            and None not in (values := {as_value(level) for level in levels})
            and len(values) == len(levels)
        ):
            whole = all(isinstance(value, int) for value in values)
            levels = values if whole else {float(value) for value in values}
        return tuple(sorted(levels, key=lambda level: (isinstance(level, str), level)))


def counts_of(column: Labels, used: Array | None) -> Array:
    """Count the `used` rows, given as ones and zeros, that have each level."""
    size = len(column.levels) + 1
    if isinstance(column.codes, np.ndarray):
        return np.bincount(column.codes, weights=used, minlength=size)[:-1]
    used = place_of(column.codes).full(column.codes.shape[0], 1.0) if used is None else used
    return to_host(group_sums(column.codes, size, used[:, None]))[:-1, 0]


def seen_in(column: Labels, used: Array | None) -> Seen:
    present = {column.levels[code] for code in np.flatnonzero(counts_of(column, used)).tolist()}
    return Seen(present, column.levels if column.declared else None, column.loose)


def as_value(text: Any) -> Any:
    """Return the number or truth value that a text spells, or None."""
    if not isinstance(text, str):
        return text
    if not _NUMBER.fullmatch(text) or len(text) > 300:
        return _TRUTH.get(text.lower())
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def positions_in(levels: Sequence[Any], labels: Sequence[Any]) -> Array:
    """Return where each label is among `levels`, or -1, and a last -1 for missing rows.

    A number matches the text that spells it.
    """
    if labels == levels:
        return np.array([*range(len(levels)), -1])
    exact = {level: position for position, level in enumerate(levels)}
    found = [exact.get(label, -1) for label in labels]
    if -1 in found:
        numbers = {level: at for level, at in exact.items() if not isinstance(level, str)}
        spelled = {as_value(level): at for level, at in exact.items() if isinstance(level, str)}
        for i, label in enumerate(labels):
            if found[i] < 0 and f"{label}.0" in exact:
                found[i] = exact[f"{label}.0"]
            elif found[i] < 0:
                found[i] = (
                    numbers.get(as_value(label), -1)
                    if isinstance(label, str)
                    else spelled.get(label, -1)
                )
    return np.array([*found, -1])


def check_is_factor(name: str, seen: Seen, n_rows: float = math.inf) -> None:
    """Refuse a text column that was not meant as a factor: an identifier, or spoiled numbers."""
    if seen.order is not None:
        return
    levels = [level for level in seen.levels if isinstance(level, str)]
    force = f"If it is a factor, write C({name}) or give it a categorical type."
    if problem := why_not_numbers(levels):
        raise DataError(f"Column {name!r} {problem} {force}")
    if levels and len(levels) > max(4, min(_IDENTIFIER_SHARE * n_rows, MOST_COLUMNS)):
        limit = (
            f" The limit is {MOST_COLUMNS:,} design columns." if len(levels) > MOST_COLUMNS else ""
        )
        raise DataError(
            f"Column {name!r} is text with {len(levels):,} different values, such as "
            f"{excerpt(min(levels))!r}, which is too many for a factor of these rows.{limit} "
            f"Leave it out (- {name}), or convert it to numbers. {force}"
        )


def why_not_numbers(levels: Sequence[str]) -> str | None:
    """Say what spoils text that looks like numbers or dates, or return None if it does not."""
    dates = [level for level in levels if _DATE.fullmatch(level)]
    if len(dates) > max(2, len(levels) / 2):
        example = min(set(levels) - set(dates) or dates)
        return (
            f"looks like dates, but is text, such as {excerpt(example)!r}. Write all dates as "
            "2024-12-31, or convert the column."
        )
    plain = {level for level in levels if _NUMBER.fullmatch(level)}
    formatted = {level for level in levels if _FORMATTED.fullmatch(level)} - plain
    words = set(levels) - plain - formatted
    # Two numbers and a word may well be a factor, such as 0, 1 and "unknown".
    fewest = 1 if {word.lower() for word in words} <= _MISSING_MARKS else max(3, len(words) + 1)
    if len(plain) + len(formatted) < fewest or not (formatted or words):
        return None
    if not formatted:
        stray = excerpt(min(words))
        return (
            f"holds numbers and also the text {stray!r}. Correct it or, if it means missing in a "
            f"file, pass gr.csv(path, na={stray!r}) or --na."
        )
    example = excerpt(min(formatted))
    remedy = "Remove the symbols and separators."
    if "," in example:
        remedy = (
            'For decimal commas in a file, pass gr.csv(path, decimal=",") or --decimal ",". '
            "Thousands separators and symbols must be removed."
        )
    return f"holds numbers in a form that is ambiguous, such as {example!r}. {remedy}"


def refuse_text(label: str, column: Labels) -> DataError:
    """Return the error for text where numbers are needed."""
    levels = sorted(map(str, column.levels))
    words = [level for level in levels if not _NUMBER.fullmatch(level)] or levels or [""]
    problem = (
        why_not_numbers(levels)
        or f"must hold numbers, but holds labels such as {excerpt(words[0])!r}."
    )
    return DataError(f"{label} {problem}")
