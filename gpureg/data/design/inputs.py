"""From a fitter's first two arguments to a design."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gpureg.data.csv_options import CsvFile
from gpureg.data.design.design import Design, Opened, Stated
from gpureg.data.design.frequencies import repeated_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.tabular import fitted_design
from gpureg.data.tables.containers import container_kind, field_names, is_lazy, is_series, native
from gpureg.data.tables.files.inputs import file_input
from gpureg.data.tables.frames import as_column, as_numbers, shared_index
from gpureg.data.tables.levels import positions_in, seen_in
from gpureg.data.tables.opening import list_input, one_input
from gpureg.data.tables.pairing import loaded, unwrapped
from gpureg.data.tables.sparse import is_sparse
from gpureg.data.tables.table import RESPONSE, Labels, TableInput
from gpureg.errors import DataError, FormulaError, NoRowsError, UnknownColumnError, warn
from gpureg.formula.expression import Expression, Node, column
from gpureg.formula.parts import split_parts
from gpureg.formula.terms import Formula, parse_formula, variables_in

PATHS = (str, os.PathLike, CsvFile)


def absorbs(first: Any, absorb: Any) -> bool:
    """Say whether a call of `ols` or `glm` asks for more than a plain design."""
    has_bar = isinstance(first, str) and "|" in first
    return absorb is not None or (has_bar and split_parts(first).main != first)


def open_design(first: Any, second: Any, options: RowOptions) -> Opened:
    options.check()
    if second is None:
        raise DataError("The second argument is None. Pass (X, y), or (formula, data).")
    if isinstance(first, str):
        opened = _formula_design(first, table_input(second), options)
    elif (type(first) is not np.ndarray or first.dtype.names) and has_columns(first):
        opened = _frame_design(first, second, options)
    else:
        opened = (_labelled_design if options.labelled else array_design)(first, second, options)
        if opened.provisional.n_rows == 0:
            raise NoRowsError(0, 0)
        if options.has_vectors or options.formula:
            opened = opened._replace(provisional=_stating(opened.provisional, Stated.of(options)))
    check_columns(opened)
    return opened


def check_columns(opened: Opened) -> None:
    if not opened.provisional.columns.names:
        raise DataError("The model has no columns: no predictors, and no intercept.")


def _stating(design: Design, stated: Stated) -> Design:
    reopen = design.reopen
    return design._replace(
        stated=stated, reopen=reopen and (lambda groups: _stating(reopen(groups), stated))
    )


def has_columns(value: Any) -> bool:
    """Say whether `value` is a table or a series, whose columns have names and types."""
    return (
        container_kind(value) in ("frame", "series", "query")
        or (isinstance(value, Mapping) and not is_sparse(value))
        or bool(field_names(value))
    )


def as_table(value: Any, name: Any = None) -> Any:
    """Return a series as a table of one column, which is called `name` if it has no name."""
    if not is_series(value := native(value)):
        return value
    name = name if getattr(value, "name", None) in (None, "") else value.name
    return value.to_frame(name) if is_lazy(value) else {name: value}


def table_input(data: Any) -> TableInput:
    if isinstance(data, TableInput):
        return data
    if isinstance(data, PATHS):
        return file_input(data)
    if isinstance(data, list | tuple):
        if any(isinstance(each, str | os.PathLike) for each in data):
            raise DataError(
                'A list must hold frames. For several files, pass a glob such as "*.csv".'
            )
        return list_input(data)
    return one_input(data)


def reserved(options: RowOptions, known: Collection[str] = ()) -> tuple[str, ...]:
    """Return the columns that a dot leaves out. A cluster may well be a predictor too."""
    names: list[str] = []
    for text in (options.weights, options.offset, options.frequencies):
        if isinstance(text, str):
            names += (text,) if text in known else variables_in(text)
    for option, name in options.groups:
        if isinstance(name, str) and option not in ("cluster", "time"):
            names.append(name)
    return (*names, *options.apart)


def _formula_design(text: str, data: TableInput, options: RowOptions) -> Opened:
    options.check_for_formula()
    try:
        formula = parse_formula(text, data.names, reserved(options, data.names) + data.index_names)
    except UnknownColumnError as error:
        raise FormulaError(f"{error}{data.advice}") from None
    check_response(formula, options)
    return fitted_design(data, formula, options._replace(formula=options.formula or text))


def check_response(formula: Formula, options: RowOptions) -> None:
    """Refuse a left side that is for another kind of model."""
    if formula.repeats:
        warn("The response also stands on the right of the formula, and was left out there.")
    if formula.response and formula.response.coding and not options.labelled:
        raise FormulaError(
            "C(), factor() and cut() are for predictors, and for the classes of logit and "
            "multinomial. Write this response without them."
        )
    if formula.has_trials and not options.labelled:
        raise FormulaError(
            "cbind(successes, failures) is a response for the binomial families of glm. For "
            "several responses, use ols_many."
        )


def _frame_design(predictors: Any, response: Any, options: RowOptions) -> Opened:
    data, formula = frame_formula(predictors, response, options)
    return fitted_design(
        data, formula, options._replace(missing=options.missing or "raise"), response
    )


def frame_formula(
    predictors: Any, response: Any, options: RowOptions
) -> tuple[TableInput, Formula]:
    """Return a frame that was passed as X, and the formula of all its columns."""
    data = one_input(as_table(predictors, "x1"))
    if isinstance(response, str):
        raise DataError(
            f'y must hold the values. To name a column, use a formula: "{response} ~ .".'
        )
    beside = {
        *reserved(options, data.names),
        *(value for _, value in options.groups if isinstance(value, str)),
    }
    names = [name for name in data.names if name not in beside and name not in data.index_names]
    factors = list(map(column, names))
    if options.names is not None:
        given = options.given_names(len(names))
        factors = [
            Expression(text, Node("column", value=name))
            for text, name in zip(given, names, strict=True)
        ]
    title = (
        None if container_kind(response) in ("frame", "query") else getattr(response, "name", None)
    )
    left = Expression(
        title if isinstance(title, str) and title else "y", Node("column", value=RESPONSE)
    )
    formula = Formula(
        left, tuple((factor,) for factor in factors), bool(options.intercept), from_frame=True
    )
    return data, formula


def _labelled_design(predictors: Any, response: Any, options: RowOptions) -> Opened:
    """Return the design of a matrix and a response that may hold text or truth values."""
    predictors, beside = _unwrapped(predictors, options.beside(response))
    if not is_lazy(predictors):
        beside = loaded(beside)
    elif is_lazy(beside["y"]) and getattr(beside["y"], "dtype", np.dtype("O")).kind in "fiub":
        return array_design(predictors, *options.with_beside(beside))
    else:
        beside["y"] = loaded({"y": beside["y"]})["y"]
    response, options = options.with_beside(beside)
    column, index = as_column(response, RESPONSE), shared_index(beside)
    levels: tuple[Any, ...]
    if isinstance(column, Labels):
        levels = seen_in(column, None).ordered()
        positions = positions_in(levels, column.levels)
        values = np.where(positions < 0, np.nan, positions)[column.codes]
    else:
        values, levels = column.values, (False, True) * (column.kind == "boolean")
    return array_design(predictors, values, options).changed(index=index, response_levels=levels)


def _unwrapped(predictors: Any, beside: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if not any(map(container_kind, (predictors, *beside.values()))):
        return predictors, beside
    values = unwrapped({"X": predictors} | beside)
    return values.pop("X"), values


def array_design(predictors: Any, response: Any, options: RowOptions) -> Opened:
    given = options.beside(response).values() if options.has_vectors else (response,)
    if not (container_kind(predictors) or any(map(container_kind, given))):
        return repeated_design(predictors, response, options)
    predictors, beside = _unwrapped(predictors, options.beside(response))
    if is_lazy(predictors):
        from gpureg.data.design.lazy import lazy_design

        return lazy_design(predictors, *options.with_beside(beside))
    beside = loaded(beside)
    index = shared_index(beside)
    vectors = "y", "weights", "offset", "frequencies"
    numbers = {name: as_numbers(beside[name], name) for name in vectors}
    return repeated_design(predictors, *options.with_beside(beside | numbers)).changed(index=index)
