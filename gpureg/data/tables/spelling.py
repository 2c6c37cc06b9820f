"""When two labels are one: a number, a truth value or a time, however it is stored or written."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TRUTH = {"true": True, "false": False}
# Python's times end at microseconds, so finer ones are left as text.
_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?(Z|[-+][\d:]+)?)?")


def plain_label(label: Any) -> Any:
    """Return a label as text or a Python number, which is how levels are compared and saved."""
    if isinstance(label, np.datetime64):
        label = label.astype("M8[us]")
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if isinstance(label, str | int | float):
        return label
    if hasattr(label, "as_integer_ratio"):
        return int(label) if label == int(label) else float(label)
    return str(label).removesuffix(" 00:00:00")


def as_value(text: Any) -> Any:
    """Return the number or truth value that a text spells, or None."""
    if not isinstance(text, str):
        return text
    if not NUMBER.fullmatch(text) or len(text) > 300:
        return _TRUTH.get(text.lower())
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def as_time(text: str) -> datetime | None:
    """Return the time in UTC that a text spells in ISO 8601, or None."""
    if _TIME.fullmatch(text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text)
            return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    return None


def as_text(number: Any) -> str:
    return str(int(number) if isinstance(number, float) and number.is_integer() else number)


def as_decimal(number: Any) -> Any:
    """Return the decimal that a float32 stands for, and any other number as it is."""
    if not isinstance(number, float) or number.is_integer():
        return number
    single = np.float32(number)
    return float(str(single)) if float(single) == number else number


def are_codes(texts: Iterable[str]) -> bool:
    """Say whether two texts spell one number. Side by side, 1.1 and 1.10 are different codes."""
    values = [value for value in map(as_value, texts) if value is not None]
    return len(set(values)) < len(values)


def unified_numbers(numbers: Collection[Any], *, mixed: bool) -> set[Any]:
    """Return one number for each label. They are `mixed` if some parts held integers."""
    if not any(isinstance(number, float) for number in numbers):
        return set(numbers)
    if mixed and all(float(number).is_integer() for number in numbers):
        return set(map(int, numbers))
    return {float(number) if float(number) == number else number for number in numbers}


def unified_text(texts: Collection[str], numbers: Collection[Any]) -> set[str]:
    """Return one text for each label. A time keeps its shortest spelling."""
    labels, times = set(texts), dict[datetime, str]()
    for text in sorted(filter(_TIME.fullmatch, texts), key=lambda text: (len(text), text)):
        if (time := as_time(text)) and times.setdefault(time, text) != text:
            labels.remove(text)
    spelled = set(map(as_value, texts)) if numbers else set()
    return labels | {
        as_text(number)
        for number in map(as_decimal, (each for each in numbers if each not in spelled))
        if number not in spelled
    }
