"""From new rows to a design like the fitted one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpureg.data.design.design import Opened
from gpureg.data.design.inputs import (
    PATHS,
    array_design,
    as_table,
    has_columns,
    reserved,
    table_input,
)
from gpureg.data.design.options import RowOptions
from gpureg.data.design.reshaping import with_terms
from gpureg.data.design.tabular import new_design
from gpureg.data.encoding.encoding import Columns, Encoding
from gpureg.data.tables.arrays import as_matrix, as_rows
from gpureg.data.tables.containers import is_frame, is_lazy, is_series, native
from gpureg.data.tables.levels import as_value
from gpureg.data.tables.pairing import unwrapped
from gpureg.errors import DataError
from gpureg.formula.expression import column
from gpureg.formula.terms import Formula


def _is_table(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and has_columns(value[0]) and not is_series(value[0])
    return isinstance(value, PATHS) or (has_columns(value) and not is_series(value))


def _with_names(new: Any, names: Sequence[str], encoding: Encoding | None) -> Any:
    """Return a series as a table, if it is one of the model's columns or one labelled row."""
    factors = encoding.formula.factors if encoding else ()
    inputs = {name for factor in factors for name in factor.tree.variables}
    if getattr(new, "name", None) in {*names, *inputs}:
        return as_table(new)
    if is_lazy(new):
        return as_table(new, "x1")
    if hasattr(new, "iloc") and new.index.inferred_type == "string":
        return {name: [value] for name, value in new.items()}
    if encoding and encoding.formula.from_frame and encoding.levels and len(inputs) == 1:
        return {inputs.pop(): new}
    return new


def open_new(new: Any, columns: Columns, encoding: Encoding | None, options: RowOptions) -> Opened:
    """Return the design of new rows. They are matched by name when both sides have names."""
    names = columns.names[columns.intercept :]
    options = options._replace(intercept=columns.intercept, missing="drop")
    if type(new) is not np.ndarray and not is_frame(new):
        new = native(new)
        new = _with_names(new, names, encoding) if is_series(new) else new
        new = unwrapped({"new": new})["new"]
    if (type(new) is not np.ndarray or new.dtype.names) and _is_table(new):
        data = table_input(new)
        if encoding is None:
            if not columns.named and not set(names) <= set(data.names):
                beside = reserved(options, data.names) + data.index_names
                others = [name for name in data.names if name not in beside]
                if (
                    data.advice
                    and others != list(map(str, range(len(others))))
                    and None not in map(as_value, others)
                ):
                    raise DataError(
                        "The file has no header: its first line holds numbers. Add one."
                    )
                names = tuple(others[j] for j in _positions(len(others), columns))
            encoding = Encoding(
                Formula(None, tuple((column(name),) for name in names), columns.intercept)
            )
        elif encoding.formula.from_frame:
            encoding = _under_given_names(encoding, data.names)
        return new_design(data, encoding, options)
    if encoding is not None and not (encoding.formula.from_frame and not encoding.levels):
        raise DataError(
            "The model was fitted on named columns, so new must have names too: pass a data frame, "
            "a mapping of names to values, or a path."
        )
    if not is_lazy(new):
        new = as_rows(
            new, {len(names), columns.chosen_from[0] if columns.chosen_from else len(names)}
        )
    if is_lazy(new) and new.ndim == 1:
        new = new[:, None]
    matrix = new if is_lazy(new) and new.ndim == 2 else as_matrix(new, "new")
    positions = _positions(matrix.shape[1], columns)
    opened = array_design(new, None, options)
    if len(positions) == matrix.shape[1]:
        return opened
    # A value that is missing from a column that was not chosen must not count.
    return opened._replace(provisional=with_terms(opened.provisional, positions))


def _under_given_names(encoding: Encoding, available: tuple[str, ...]) -> Encoding:
    """Let new rows use the `names=` of a fit on a frame, in place of the frame's own."""
    factors = encoding.formula.factors
    if {factor.tree.value for factor in factors} <= set(available):
        return encoding
    new = {factor: column(factor.text) for factor in factors}
    formula = replace(encoding.formula, terms=tuple((new[factor],) for factor in factors))
    dated = frozenset(factor.text for factor in factors if factor.tree.value in encoding.dated)
    origins = frozenset(
        (f.text, is_date)
        for f in factors
        for name, is_date in encoding.origins
        if name == f.tree.value
    )
    levels = {new[factor]: own for factor, own in encoding.levels.items()}
    return Encoding(formula, levels, dated, origins)


def _positions(found: int, columns: Columns) -> Sequence[int]:
    """Return which of so many unnamed columns the model's are. A selection takes all candidates."""
    expected = len(columns.names) - columns.intercept
    if columns.chosen_from and found == columns.chosen_from[0]:
        return columns.chosen_from[1]
    if found != expected:
        among = f", chosen from {columns.chosen_from[0]}" if columns.chosen_from else ""
        raise DataError(f"new has {found} columns, but the model was fitted on {expected}{among}.")
    return range(found)
