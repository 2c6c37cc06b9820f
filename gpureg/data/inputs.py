"""From a fitter's first two arguments to a design."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpureg.data import frames
from gpureg.data.arrays import is_lazy
from gpureg.data.csv_options import CsvFile
from gpureg.data.design import Design
from gpureg.data.files import file_input
from gpureg.data.matrix import matrix_design
from gpureg.data.options import RowOptions
from gpureg.data.series import as_column, frame_kind, is_frame, is_series, shared_index
from gpureg.data.stacking import list_input
from gpureg.data.suspect_text import refuse_text
from gpureg.data.table import RESPONSE, Labels, TableInput
from gpureg.data.tabular import fitted_design
from gpureg.errors import DataError, FormulaError, NoRowsError, UnknownColumnError, warn
from gpureg.formula.expression import Expression, Node, column
from gpureg.formula.terms import Formula, parse_formula


def open_design(first: Any, second: Any, options: RowOptions) -> Design:
    options.check()
    if second is None:
        raise DataError("The second argument is None. Pass (X, y), or (formula, data).")
    if isinstance(first, str):
        design = _formula_design(first, table_input(second), options)
    elif type(first) is not np.ndarray and (
        isinstance(first, Mapping) or is_frame(first) or is_series(first)
    ):
        design = _frame_design(first, second, options)
    else:
        design = (_labelled_design if options.labelled else array_design)(first, second, options)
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
        return list_input(data)
    return frames.one_input(data)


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
    except UnknownColumnError as error:
        raise FormulaError(f"{error}{data.advice}") from None
    if formula.repeats:
        warn("The response also stands on the right of the formula, and was left out there.")
    return fitted_design(data, formula, options)


def _frame_design(predictors: Any, response: Any, options: RowOptions) -> Design:
    if is_series(predictors):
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
        return array_design(predictors, response, options)
    column = as_column(response, RESPONSE)
    index = shared_index(
        {"y": response, "weights": options.weights, "offset": options.offset} | dict(options.groups)
    )
    if isinstance(column, Labels):
        values = np.where(column.codes == len(column.levels), np.nan, column.codes)
        levels = column.levels
    else:
        values, levels = column.values, (False, True) * (column.kind == "boolean")
    return array_design(predictors, values, options)._replace(index=index, response_levels=levels)


def array_design(predictors: Any, response: Any, options: RowOptions) -> Design:
    if is_lazy(predictors):
        from gpureg.data import partitions

        return partitions.lazy_design(predictors, response, options)
    vectors = {"y": response, "weights": options.weights, "offset": options.offset}
    series = {name: value for name, value in vectors.items() if frame_kind(value)}
    if not series:
        return matrix_design(predictors, response, options)
    index = shared_index(series | dict(options.groups))
    for name, value in series.items():
        read = as_column(value, f"\0{name}")
        if isinstance(read, Labels):
            raise refuse_text(name, read)
        vectors[name] = read.values
    options = options._replace(weights=vectors["weights"], offset=vectors["offset"])
    return matrix_design(predictors, vectors["y"], options)._replace(index=index)
