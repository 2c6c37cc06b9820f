"""The exceptions and the warning that gpureg raises."""

import sys
import warnings
from numbers import Integral
from types import FrameType
from typing import Any

NO_USABLE_ROWS = "There are no rows to fit: every row has a missing value or the weight 0."


class DataError(ValueError):
    """The data, or an option that describes it, cannot give the result that was asked for."""


class NoRowsError(DataError):
    """None of `n_rows` can be fitted. `n_dropped` of them have a missing value."""

    def __init__(self, n_rows: int, n_dropped: int) -> None:
        super().__init__(n_rows, n_dropped)
        self.n_rows, self.n_dropped = n_rows, n_dropped

    def __str__(self) -> str:
        if not self.n_rows:
            return "The data has no rows."
        cause = (
            "every row has a missing value"
            if self.n_dropped == self.n_rows
            else "every weight is 0"
        )
        return f"There are no rows to fit: {cause}."


class TooFewRowsError(DataError):
    """There are no more rows than independent columns."""


class LabelCountError(DataError):
    """A binary response does not have two labels."""


class FormulaError(ValueError):
    """A formula or a restriction cannot be understood."""


class UnknownColumnError(FormulaError):
    """A formula names a column that the data lacks."""


class DeviceError(RuntimeError):
    """The requested device is absent or cannot do the work."""


class FitWarning(UserWarning):
    """A result was returned, but part of it is undefined or needs care."""


def warn(message: str) -> None:
    """Issue a `FitWarning` at the user's own line, however deep the call is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("gpureg", "functools"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise unless the option called `name` is one of `choices`."""
    if type(value) is str and value in choices:
        return
    # A NumPy scalar counts as its value.
    value = value.item() if getattr(value, "ndim", 1) == 0 and hasattr(value, "item") else value
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise DataError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def listed(names: list[str] | tuple[str, ...], most: int = 8) -> str:
    """Join names for a message, which stays short when there are thousands."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def check_count(name: str, value: Any, least: int) -> int:
    """Return the option called `name`, which must be a whole number from `least` up."""
    if not isinstance(value, Integral) or int(value) < least:
        raise DataError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)
