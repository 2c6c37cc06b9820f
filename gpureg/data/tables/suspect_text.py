"""Text that was not meant as a factor: spoiled numbers, dates and identifiers."""

import math
import re
import unicodedata
from collections.abc import Sequence

from gpureg.data.tables.levels import NUMBER, Seen
from gpureg.data.tables.table import MOST_COLUMNS, Labels
from gpureg.errors import DataError, warn
from gpureg.formula.text import excerpt

# Numbers and dates as people format them: 1,5 and $1,200, 12 %, (3.5) and 31/12/2024.
_FORMATTED = re.compile(
    r"[-+(\u2212]?[$€£¥]?\s?[-\u2212]?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?\s?[%$€£)]?"
)
_DATE = re.compile(r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[- ]\w{3,9}[- ]\d{2,4})([ T]\d.*)?")
_MISSING_MARKS = {
    "", " ", ".", "-", "--", "?", "na", "n/a", "nan", "null", "none", "missing", "<na>", "\\n",
    "#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#null!",
}  # fmt: skip
_IDENTIFIER_SHARE = 0.8
_FEWEST_MEASUREMENTS = 10


def check_is_factor(name: str, seen: Seen, n_rows: float = math.inf) -> None:
    """Refuse a text column that was not meant as a factor: an identifier, or spoiled numbers."""
    if seen.orders:
        return
    levels = [level for level in seen.levels if isinstance(level, str)]
    force = f"If it is a factor, write C({name}) or give it a categorical type."
    problem = why_not_numbers(levels)
    if not problem and seen.unused and all(map(NUMBER.fullmatch, levels)):
        # What made the column text is in a row that is left out.
        problem = why_not_numbers([*{*levels, *seen.unused}])
    if problem:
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
    plain = {level for level in levels if NUMBER.fullmatch(level)}
    formatted = {level for level in levels if _FORMATTED.fullmatch(level)} - plain
    words = set(levels) - plain - formatted
    # Two numbers and a word may well be a factor, such as 0, 1 and "unknown".
    fewest = 1 if {word.lower() for word in words} <= _MISSING_MARKS else max(3, len(words) + 1)
    if len(plain) + len(formatted) < fewest or not (formatted or words):
        return None
    if not formatted:
        stray = excerpt(min(words))
        return (
            f"holds numbers and also the text {stray!r}. Correct it and convert the column "
            "or, if it means missing in a "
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
    problem = (
        why_not_numbers(list(map(str, column.levels)))
        or f"must hold numbers, but holds labels such as {excerpt(first_word(column))!r}."
    )
    return DataError(f"{label} {problem}")


def first_word(column: Labels) -> str:
    """Return a label to show, if possible one that is not a number."""
    levels = list(map(str, column.levels))
    return min([level for level in levels if not NUMBER.fullmatch(level)] or levels, default="")


def warn_of_doubtful_levels(name: str, seen: Seen) -> None:
    """Point out measurements that are held as text, and one label that was typed in two ways."""
    levels = sorted(each for each in seen.levels if isinstance(each, str) and not seen.orders)
    if len(levels) >= _FEWEST_MEASUREMENTS and all(map(NUMBER.fullmatch, levels)):
        values = sorted(map(float, levels))
        # Codes mostly run without gaps.
        if values[-1] - values[0] >= 1.25 * len(values) or not all(map(float.is_integer, values)):
            warn(
                f"Column {name!r} holds numbers as text, so it is a factor with {len(levels):,} "
                "levels. For a slope convert it, as pandas.to_numeric does. Otherwise "
                f"write C({name})."
            )
    first: dict[str, str] = {}
    for level in levels:
        key = " ".join(unicodedata.normalize("NFKC", level).casefold().split()).removesuffix(".")
        if len(key) > 1 and first.setdefault(key, level) != level:
            warn(
                f"Column {name!r} has both {excerpt(first[key])!r} and {excerpt(level)!r}, which "
                f"count as different levels. Correct one or, if they do differ, write C({name})."
            )
            return
