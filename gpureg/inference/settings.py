"""The inputs of a model, and the values at which a question sets them."""

import datetime
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.profile import Profile
from gpureg.data.encoding.encoding import Encoding
from gpureg.data.tables.levels import positions_in
from gpureg.errors import DataError, listed
from gpureg.formula.expression import Expression, Node
from gpureg.formula.terms import unknown_name
from gpureg.formula.text import excerpt


class Setting(NamedTuple):
    """Values of one input as the data has them, and as numbers, which for text are None."""

    labels: tuple[Any, ...]
    numbers: Array
    is_factor: bool = False

    @classmethod
    def of_levels(cls, levels: tuple[Any, ...]) -> "Setting":
        are_numbers = all(isinstance(level, Real) for level in levels)
        return cls(tuple(levels), np.array(levels, dtype=float) if are_numbers else None, True)

    @classmethod
    def of_numbers(cls, values: Any, *, as_dates: bool = False) -> "Setting":
        numbers = np.array(values, dtype=float)
        if not as_dates:
            return cls(tuple(numbers.tolist()), numbers)
        return cls(tuple(np.rint(numbers * 86_400e6).astype("datetime64[us]").tolist()), numbers)

    def one(self, which: int) -> "Setting":
        own = slice(which, which + 1)
        numbers = None if self.numbers is None else self.numbers[own]
        return Setting(self.labels[own], numbers, self.is_factor)


@dataclass(frozen=True)
class Inputs:
    """The columns of the data that a model uses.

    `offsets` has the arithmetic of each part of the offset, or None for an array, by its key in the
    `survey`. That may read the rows, so it is called only for what the encoding cannot say.
    """

    encoding: Encoding
    offsets: Mapping[str, Node | None]
    survey: Callable[[], Mapping[str, Profile]]

    @cached_property
    def users(self) -> dict[str, list[Expression]]:
        """The factors that use each predictor."""
        found: dict[str, list[Expression]] = {}
        for factor in self.encoding.formula.factors:
            for name in factor.tree.variables:
                found.setdefault(name, []).append(factor)
        return found

    @cached_property
    def names(self) -> list[str]:
        """The predictors, and then what only the offset uses."""
        beside = (name for tree in self.offsets.values() if tree for name in tree.variables)
        return list(dict.fromkeys([*self.users, *beside]))

    @cached_property
    def computed(self) -> dict[str, Expression]:
        """By their text, factors such as cut(age, 3) whose columns the model uses nowhere else."""
        return {
            factor.text: factor
            for factor in self.encoding.formula.factors
            if factor in self.encoding.levels
            and factor.tree.operation != "column"
            and all(len(self.users[name]) == 1 for name in factor.tree.variables)
        }

    def offsets_with(self, name: str) -> list[Node]:
        """Return the parts of the offset that are computed from an input."""
        return [tree for tree in self.offsets.values() if tree and name in tree.variables]

    def columns_of(self, name: str) -> tuple[str, ...]:
        """Return the columns from which an input is computed, or else the input itself."""
        return self.computed[name].tree.variables if name in self.computed else (name,)

    def named(self, given: Any) -> str:
        """Return the input that a column's name, or a factor as the formula has it, stands for."""
        if not isinstance(given, str):
            raise DataError(f"An input goes by its name; got {excerpt(repr(given))}.")
        if given in self.names:
            return given
        for factor in self.encoding.formula.factors:
            if _tight(factor.text) == _tight(given):
                if factor.tree.operation == "column":
                    return factor.tree.value
                if factor.text in self.computed:
                    return factor.text
        raise DataError(unknown_name(given, [*self.names, *self.computed], "The model"))

    def _factor(self, name: str) -> Expression | None:
        plain = (f for f in self.users.get(name, ()) if f.tree.operation == "column")
        return self.computed.get(name) or next(
            (f for f in plain if f in self.encoding.levels), None
        )

    def levels(self, name: str) -> tuple[Any, ...] | None:
        """Return the levels of an input that the model codes as a factor."""
        factor = self._factor(name)
        return None if factor is None else self.encoding.levels[factor]

    def _renamed(self, name: str) -> dict[Any, Any]:
        factor = self._factor(name)
        if factor is None or not factor.labels:
            return {}
        return dict(zip(self.encoding.levels[factor], factor.labels, strict=True))

    def titles(self, name: str, setting: Setting) -> tuple[Any, ...]:
        """Return what to call an input's values: those that factor(labels=) gave, if any."""
        renamed = self._renamed(name)
        return tuple(renamed.get(label, label) for label in setting.labels)

    def typical(self, name: str) -> Setting:
        """Return all levels of a factor, or the mean of a number."""
        if levels := self.levels(name) or self.survey()[name].levels:
            return Setting.of_levels(levels)
        profile = self.survey()[name]
        return Setting.of_numbers([profile.mean], as_dates=profile.is_date)

    def read(self, at: Any) -> dict[str, Setting]:
        """Check the option `at`, which gives one value or several for some inputs."""
        if at is None:
            return {}
        if not isinstance(at, Mapping):
            raise DataError('at maps inputs to their values, as in at={"age": [40, 60]}.')
        named = {self.named(given): values for given, values in at.items()}
        return {name: self._setting(name, _each(name, values)) for name, values in named.items()}

    def read_columns(self, at: Any) -> dict[str, Setting]:
        """Check an `at` that changes the rows themselves, and so cannot set a computed factor."""
        given = self.read(at)
        for name in given.keys() & self.computed.keys():
            raise DataError(f"at takes the columns from which {name} is computed.")
        return given

    def _setting(self, name: str, values: tuple[Any, ...]) -> Setting:
        levels = self.levels(name)
        if levels is None and name in self.encoding.dated:
            return Setting(values, np.array([_days(name, value) for value in values]))
        if levels is None and any(isinstance(value, str) for value in values):
            levels = self.survey()[name].levels if name in self.users else None
        if levels is None:
            if not all(isinstance(value, Real) and math.isfinite(value) for value in values):
                raise DataError(f"at needs finite numbers for {name}; got {excerpt(repr(values))}.")
            return Setting(values, np.array(values, dtype=float))
        meant = {title: level for level, title in self._renamed(name).items()}
        positions = [int(positions_in(levels, (meant.get(x, x),))[0]) for x in values]
        if -1 in positions:
            raise DataError(
                f"{name} has no level {excerpt(repr(values[positions.index(-1)]))}. Its levels are "
                f"{listed([excerpt(repr(level)) for level in levels])}."
            )
        return Setting.of_levels(tuple(levels[at] for at in dict.fromkeys(positions)))


def _tight(text: str) -> str:
    return text.replace(" ", "").replace('"', "'")


def _each(name: str, values: Any) -> tuple[Any, ...]:
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        values = to_host(values)
    if isinstance(values, str) or not np.iterable(values):
        values = [values[()] if isinstance(values, np.ndarray) else values]
    plain = [
        x.item() if isinstance(x, np.generic) and x.dtype.kind not in "mM" else x for x in values
    ]
    if not plain or any(np.ndim(value) for value in plain):
        raise DataError(f"at needs a value, or a list of values, for {name}.")
    return tuple(dict.fromkeys(plain))


def _days(name: str, value: Any) -> float:
    """Count days as the fit did: from 1970-01-01 UTC for a date."""
    import pandas as pd

    if isinstance(value, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(value) / pd.Timedelta(days=1)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    try:
        moment = pd.Timestamp(value)
        since = moment - pd.Timestamp(0, unit="s", tz=None if moment.tz is None else "UTC")
    except (TypeError, ValueError):
        since = pd.NaT
    if since is pd.NaT:
        raise DataError(f"at needs dates or times for {name}; got {excerpt(repr(value))}.")
    return since.total_seconds() / 86_400
