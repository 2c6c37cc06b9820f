"""What an effect plot shows: adjusted means along one input, and some rows beside them."""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.sampling import RawSample
from gpureg.data.tables.levels import positions_in
from gpureg.data.tables.table import Column, Labels
from gpureg.errors import DataError, listed
from gpureg.inference.reference_grid import shown_settings
from gpureg.inference.settings import Inputs, Setting
from gpureg.models.result import WholeOffset
from gpureg.report import numbers

SAMPLE_ROWS = 2000
_GRID_POINTS = 200


def axis_of(inputs: Inputs, given: str, at: Mapping[str, Setting]) -> tuple[str, Setting]:
    """Return an input's levels, or a fine grid over its range. Values in `at` set that range."""
    name = inputs.named(given)
    own = at.get(name)
    if name not in inputs.users and name not in inputs.computed and own is None:
        raise DataError(f"{name} is only in the offset. Give its range with at=.")
    if own is not None and (own.is_factor or own.numbers is None or len(own.labels) < 2):
        return name, own._replace(is_factor=True)
    if own is None and (typical := inputs.typical(name)).is_factor:
        return name, typical
    if own is not None:
        ends = own.numbers.min(), own.numbers.max()
        is_date = name in inputs.encoding.dated and inputs.survey()[name].is_date
    elif (profile := inputs.survey()[name]).is_binary:
        return name, shown_settings(inputs, [name], at).popitem()[1]._replace(is_factor=True)
    else:
        ends, is_date = (profile.least, profile.most), profile.is_date
    return name, Setting.of_numbers(np.linspace(*ends, _GRID_POINTS), as_dates=is_date)


def groups_of(inputs: Inputs, given: str, at: Mapping[str, Setting]) -> tuple[str, Setting]:
    """Return the values that each get a curve. A number has three, unless `at` gives them."""
    name = inputs.named(given)
    is_banded = any(factor.text in inputs.computed for factor in inputs.users.get(name, ()))
    if name in inputs.users and not (name in at or is_banded or inputs.typical(name).is_factor):
        own = inputs.survey()[name]
        if not own.is_binary:
            values = [(own.least + own.mean) / 2, own.mean, (own.mean + own.most) / 2]
            return name, Setting.of_numbers(values, as_dates=own.is_date)
    return shown_settings(inputs, [name], at).popitem()


def shown_value(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return f"{value:%Y-%m-%d}"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else numbers.number(value)
    return str(value)


def held_text(others: Mapping[str, tuple[Any, ...]], *, has_offset: bool) -> str:
    """Say where the inputs are that a figure does not show."""
    single = {name: own[0] for name, own in others.items() if len(own) == 1}
    held = [f"{name} = {shown_value(value)}" for name, value in single.items()]
    averaged = [name for name in others if name not in single]
    held += ["the mean offset"] * has_offset
    parts = [f"Held at {listed(held, 6)}."] if held else []
    return " ".join([*parts, *([f"Averaged over {listed(averaged, 6)}."] if averaged else [])])


def positions_of(column: Column, setting: Setting) -> Array:
    """Return each row's value of a number, or the position of its level, or NaN."""
    if isinstance(column, Labels):
        found = positions_in(setting.labels, column.levels)[column.codes]
    elif setting.is_factor:
        matches = column.values[:, None] == setting.numbers
        found = np.where(matches.any(axis=1), matches.argmax(axis=1), -1)
    else:
        return column.values.astype(float)
    return np.where(found < 0, np.nan, found)


def residuals_of(observed: RawSample, predict: Callable[..., Array]) -> Array:
    return observed.response - to_host(
        predict(observed.columns, offset=WholeOffset(observed.offset))
    )


def partial_residuals(x: Array, residuals: Array, axis: Setting, fit: Array) -> tuple[Array, Array]:
    """Return the rows that lie along the axis, each as the curve there plus its residual."""
    grid = np.arange(len(fit)) if axis.is_factor else axis.numbers
    inside = (x >= grid[0]) & (x <= grid[-1])
    return x[inside], np.interp(x[inside], grid, fit) + residuals[inside]
