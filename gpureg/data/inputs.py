"""From a fitter's first two arguments to a design, and from new rows to one like it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpureg.data import frames
from gpureg.data.arrays import as_matrix, as_rows, is_lazy
from gpureg.data.columns import Columns
from gpureg.data.csv_options import CsvFile
from gpureg.data.design import Design
from gpureg.data.encoding import Encoding
from gpureg.data.files import file_input
from gpureg.data.levels import as_value, refuse_text
from gpureg.data.matrix import matrix_design
from gpureg.data.options import RowOptions
from gpureg.data.reshaping import with_terms
from gpureg.data.table import RESPONSE, Labels, TableInput
from gpureg.data.tabular import fitted_design, new_design
from gpureg.errors import DataError, FormulaError, NoRowsError, warn
from gpureg.formula.expression import Expression, Node, column
from gpureg.formula.terms import Formula, parse_formula


def open_design(first: Any, second: Any, options: RowOptions) -> Design:
    options.check()
    if second is None:
        raise DataError("The second argument is None. Pass (X, y), or (formula, data).")
    if isinstance(first, str):
        design = _formula_design(first, table_input(second), options)
    elif type(first) is not np.ndarray and (
        isinstance(first, Mapping) or frames.is_frame(first) or frames.is_series(first)
    ):
        design = _frame_design(first, second, options)
    else:
        design = (_labelled_design if options.labelled else _matrix_design)(first, second, options)
        if design.n_rows == 0:
            raise NoRowsError(0, 0)
    if not design.columns.names:
        raise DataError("The model has no columns: no predictors, and no intercept.")
    return design


def table_input(data: Any) -> TableInput:
    if isinstance(data, str | os.PathLike | CsvFile):
        return file_input(data)
    if isinstance(data, list | tuple):
        if any(isinstance(each, str | os.PathLike) for each in data):
            raise DataError(
                'A list must hold frames. For several files, pass a glob such as "*.csv".'
            )
        return frames.list_input(data)
    return frames.one_input(data)


def _is_table(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and (frames.is_frame(value[0]) or isinstance(value[0], Mapping))
    structured = getattr(getattr(value, "dtype", None), "names", None)
    return (
        hasattr(value, "to_struct_array")
        or isinstance(value, str | os.PathLike | CsvFile | Mapping)
        or bool(structured)
        or frames.is_frame(value)
    )


def reserved(options: RowOptions) -> tuple[str, ...]:
    """Return the columns that a dot leaves out. A cluster may well be a predictor too."""
    others = [value for option, value in options.groups if option != "cluster"]
    return tuple(
        name for name in (options.weights, options.offset, *others) if isinstance(name, str)
    )


def _formula_design(text: str, data: TableInput, options: RowOptions) -> Design:
    options.check_for_formula()
    try:
        formula = parse_formula(text, data.names, reserved(options) + data.index_names)
    except FormulaError as error:
        if "The data has no column" not in str(error):
            raise
        raise FormulaError(f"{error}{data.advice}") from None
    if formula.repeats:
        warn("The response also stands on the right of the formula, and was left out there.")
    return fitted_design(data, formula, options)


def _frame_design(predictors: Any, response: Any, options: RowOptions) -> Design:
    if frames.is_series(predictors):
        name = getattr(predictors, "name", None)
        predictors = {"x1" if name in (None, "") else name: predictors}
    data = frames.one_input(predictors)
    if isinstance(response, str):
        raise DataError(
            f'y must hold the values. To name a column, use a formula: "{response} ~ .".'
        )
    beside = {*reserved(options), *(value for _, value in options.groups if isinstance(value, str))}
    names = [name for name in data.names if name not in beside]
    factors = list(map(column, names))
    if options.names is not None:
        given = options.given_names(len(names))
        factors = [
            Expression(text, Node("column", value=name))
            for text, name in zip(given, names, strict=True)
        ]
    title = getattr(response, "name", None)
    left = Expression(
        title if isinstance(title, str) and title else "y", Node("column", value=RESPONSE)
    )
    formula = Formula(
        left, tuple((factor,) for factor in factors), bool(options.intercept), from_frame=True
    )
    return fitted_design(
        data, formula, options._replace(missing=options.missing or "raise"), response
    )


def _labelled_design(predictors: Any, response: Any, options: RowOptions) -> Design:
    """Return the design of a matrix and a response that may hold text or truth values."""
    if (
        is_lazy(predictors)
        and is_lazy(response)
        and getattr(response, "dtype", np.dtype(float)).kind in "fiub"
    ):
        return _matrix_design(predictors, response, options)
    column = frames.as_column(response, RESPONSE)
    index = frames.shared_index(
        {"y": response, "weights": options.weights, "offset": options.offset} | dict(options.groups)
    )
    if isinstance(column, Labels):
        values = np.where(column.codes == len(column.levels), np.nan, column.codes)
        levels = column.levels
    else:
        values, levels = column.values, (False, True) * (column.kind == "boolean")
    return _matrix_design(predictors, values, options)._replace(index=index, response_levels=levels)


def _matrix_design(predictors: Any, response: Any, options: RowOptions) -> Design:
    if is_lazy(predictors):
        from gpureg.data import partitions

        return partitions.array_design(predictors, response, options)
    vectors = {"y": response, "weights": options.weights, "offset": options.offset}
    series = {
        name: value
        for name, value in vectors.items()
        if frames.is_series(value) or frames.is_frame(value)
    }
    index = frames.shared_index(series | dict(options.groups)) if series else None
    if not series:
        return matrix_design(predictors, response, options)
    for name, value in series.items():
        read = frames.as_column(value, f"\0{name}")
        if isinstance(read, Labels):
            raise refuse_text(name, read)
        vectors[name] = read.values
    options = options._replace(weights=vectors["weights"], offset=vectors["offset"])
    return matrix_design(predictors, vectors["y"], options)._replace(index=index)


def open_new(new: Any, columns: Columns, encoding: Encoding | None, options: RowOptions) -> Design:
    """Return the design of new rows. They are matched by name when both sides have names."""
    names = columns.names[columns.intercept :]
    options = options._replace(intercept=columns.intercept, missing="drop")
    if frames.is_series(new) and getattr(new, "name", None) in names:
        new = {new.name: new}
    elif frames.is_series(new) and hasattr(new, "iloc") and new.index.inferred_type == "string":
        new = {name: [value] for name, value in new.items()}
    if _is_table(new):
        data = table_input(new)
        if encoding is None:
            if not columns.named and not set(names) <= set(data.names):
                others = [name for name in data.names if name not in reserved(options)]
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
    matrix = (new[:, None] if new.ndim == 1 else new) if is_lazy(new) else as_matrix(new, "new")
    positions = _positions(matrix.shape[1], columns)
    design = _matrix_design(new, None, options)
    return design if len(positions) == matrix.shape[1] else with_terms(design, positions)


def _under_given_names(encoding: Encoding, available: tuple[str, ...]) -> Encoding:
    """Let new rows use the `names=` of a fit on a frame, in place of the frame's own."""
    factors = encoding.formula.factors
    if {factor.tree.value for factor in factors} <= set(available):
        return encoding
    new = {factor: column(factor.text) for factor in factors}
    formula = replace(encoding.formula, terms=tuple((new[factor],) for factor in factors))
    dated = frozenset(factor.text for factor in factors if factor.tree.value in encoding.dated)
    return Encoding(
        formula, {new[factor]: levels for factor, levels in encoding.levels.items()}, dated
    )


def _positions(found: int, columns: Columns) -> Sequence[int]:
    """Return which of so many unnamed columns the model's are. A selection takes all candidates."""
    expected = len(columns.names) - columns.intercept
    if columns.chosen_from and found == columns.chosen_from[0]:
        return columns.chosen_from[1]
    if found != expected:
        among = f", chosen from {columns.chosen_from[0]}" if columns.chosen_from else ""
        raise DataError(f"new has {found} columns, but the model was fitted on {expected}{among}.")
    return range(found)
