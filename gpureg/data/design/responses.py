"""A design together with a matrix of many responses."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, namespace, place_of
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.inputs import as_table, has_columns, open_design, reserved, table_input
from gpureg.data.design.options import RowOptions
from gpureg.data.design.tabular import fitted_design, request_for
from gpureg.data.encoding.scope import TableRows, first_row
from gpureg.data.tables.arrays import as_matrix, result_place
from gpureg.data.tables.containers import is_pandas, is_series
from gpureg.data.tables.frames import shared_index
from gpureg.data.tables.integers import IntegerRange, check_integers
from gpureg.data.tables.opening import one_input
from gpureg.data.tables.pairing import unwrapped, without_queries
from gpureg.data.tables.screening import Input, rows_of
from gpureg.data.tables.table import RESPONSE, Keys, Labels, Table, TableInput, shown
from gpureg.data.tables.together import read_together
from gpureg.errors import DataError, FormulaError
from gpureg.formula.expression import Expression, Node, column
from gpureg.formula.terms import parse_sides


def open_responses(
    first: Any, second: Any, options: RowOptions
) -> tuple[Opened, Array, tuple[Any, ...]]:
    """Return a design whose response is 0, the matrix of responses, and their keys."""
    if not isinstance(first, str):
        first, second, options = _in_memory(first, second, options)
    if isinstance(first, str):
        options.check_for_formula()
        data = table_input(second)
        responses, formula = parse_sides(
            first, data.names, reserved(options, data.names) + data.index_names
        )
        if any(response.tree.states() or response.coding for response in responses):
            raise FormulaError("Several responses must each be a column, or plain arithmetic.")
        data = read_together(data, request_for(responses, (), Keys(), {}))
        zero = replace(formula, response=Expression("y", Node("column", value=RESPONSE)))
        return (
            fitted_design(data, zero, options._replace(formula=first), 0.0),
            _stacked(data, responses),
            tuple(r.text for r in responses),
        )
    if is_series(second):
        second = second.to_frame() if hasattr(second, "to_frame") else as_table(second, 0)
    if not has_columns(second):
        matrix = as_matrix(second, "Y")
        keys: tuple[Any, ...] = tuple(range(matrix.shape[1]))
    elif hasattr(second, "iloc") and all(
        isinstance(kind, np.dtype) and kind.kind in "fiub" for kind in second.dtypes
    ):
        matrix = _of_pandas(second) if is_pandas(second) else _of_frame(second)[0]
        keys = tuple(
            key if isinstance(key, int | str) else str(key) for key in second.columns.tolist()
        )
    else:
        matrix, keys = _of_frame(second)
    if not keys or len(set(keys)) < len(keys):
        raise DataError("Y must have at least one column, and no two with the same name.")
    index = shared_index({"X": first, "Y": second} | options.beside(None))
    if (
        not has_columns(first)
        and hasattr(type(first), "shape")
        and first.shape[:1] != matrix.shape[:1]
    ):
        raise DataError(f"Y has {matrix.shape[0]:,} rows, but X has shape {tuple(first.shape)}.")
    opened = open_design(first, _zeros_beside(first, matrix.shape[0]), options)
    return opened.changed(index=index), matrix, keys


def _in_memory(predictors: Any, responses: Any, options: RowOptions) -> tuple[Any, Any, RowOptions]:
    """Run the queries among the arguments together, since Y is read apart from the others."""
    given = unwrapped({"X": predictors} | options.beside(responses))
    given = without_queries(given, has_others=False)
    return given.pop("X"), *options.with_beside(given)


def _zeros_beside(predictors: Any, n_rows: int) -> Any:
    """Return a response of 0 that takes no memory, where the predictors live."""
    if has_columns(predictors):
        return 0.0
    with (home := result_place(predictors)).active():
        return home.xp.broadcast_to(home.zeros(1), (n_rows,))


def _of_pandas(frame: Any) -> Array:
    # Beside floats, integers would be rounded on their way into the matrix.
    for at, kind in enumerate(frame.dtypes):
        if kind.kind in "iu" and kind.itemsize == 8:
            check_integers(frame.iloc[:, at].to_numpy(), shown(str(frame.columns[at])))
    return frame.to_numpy()


def _of_frame(frame: Any) -> tuple[Array, tuple[str, ...]]:
    data = one_input(frame)
    if not (names := tuple(name for name in data.names if name not in data.index_names)):
        raise DataError("Y must have at least one column.")
    return _stacked(data, list(map(column, names))), names


def _stacked(data: TableInput, responses: list[Expression]) -> Array:
    ranges: dict[str, IntegerRange] = {}

    def of_table(table: Table) -> list[Array]:
        scope, place = TableRows(table, slice(0, table.n_rows)), table.place
        for name, own in table.columns.items():
            is_large = getattr(own, "kind", "") == "large integer"
            if is_large and (found := IntegerRange.of(own.array)):
                ranges[name] = found.merged(ranges.get(name, found))

        def values_of(response: Expression) -> Array:
            values = place.float64(scope.values(response.tree))
            if response.tree.operation != "column":
                undefined = values != values
                for name in response.tree.variables:
                    given = table.columns.get(name) or table.labels[name]
                    undefined &= (
                        given[0] != len(given.levels)
                        if isinstance(given, Labels)
                        else given[0] == given[0]
                    )
                if (row := first_row(undefined)) is not None:
                    raise DataError(
                        f"{response.text} is undefined in row {table.start + row:,}, whose "
                        "values are not missing. Leave such rows out, or change the transform."
                    )
            return values

        with place.active():
            return [place.xp.stack(list(map(values_of, responses))).mT]

    with data.place.active():
        parts = data.open(request_for(responses, (), Keys(), {})).fold(of_table, list.__add__)
        for name, found in ranges.items():
            found.check(shown(name))
        return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)


def with_response(design: Design, vector: Array, *, has_gaps: bool) -> Design:
    """Return the design with another response."""

    def changed(chunk: Chunk) -> Chunk:
        own = vector[chunk.start : chunk.start + chunk.n_rows]

        def values(rows: slice) -> Array:
            with place_of(own).active():
                return chunk.home.put(rows_of(own, rows))

        def read(rows: slice) -> Block:
            return chunk.read(rows)._replace(response=values(rows))

        result = chunk._replace(read=read, inputs=lambda rows: [Input("Y", values(rows))])
        return result.screened("drop") if has_gaps else result

    return design._replace(chunks=design.chunks.map(changed), reopen=None)
