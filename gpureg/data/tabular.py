"""Designs whose predictors are the columns of a table."""

from collections.abc import Iterable
from typing import Any

from gpureg.backend import jit
from gpureg.backend.devices import choose_place
from gpureg.backend.place import HOST
from gpureg.data.design import Design
from gpureg.data.encoding import Encoding, Keys
from gpureg.data.learning import learn_encoding, learned_factors
from gpureg.data.options import RowOptions
from gpureg.data.progress import Progress
from gpureg.data.scope import screened
from gpureg.data.sources import InMemory, Source
from gpureg.data.table import OFFSET, RESPONSE, WEIGHTS, Labels, Request, Table, TableInput
from gpureg.errors import DataError
from gpureg.formula.expression import Expression
from gpureg.formula.terms import Formula, unknown_name


def fitted_design(
    data: TableInput,
    formula: Formula,
    options: RowOptions,
    response: Any = None,
    *,
    thorough: bool = False,
) -> Design:
    """Learn the formula's encoding from `data`, and return the design.

    A source that has to be reread is scanned only for the columns that need it, unless `thorough`.
    The design then says how many rows that found complete, and how to start again if other
    columns turn out to have gaps of their own.
    """
    keys, extras = _beside(data, options, "The data")
    extras |= {} if response is None else {RESPONSE: response}
    every = [*filter(None, [formula.response]), *formula.factors]
    tables = data.open(_request(every, (), keys, extras))
    first = tables.on_first(_outline)
    if not first.n_rows and isinstance(tables, InMemory):
        raise DataError("The data has no rows.")
    tables = _screened_if_needed(tables, first, every, keys, options)
    scanned, needed = tables, learned_factors(formula, first)
    partial = bool(needed) and not thorough and not isinstance(tables, InMemory)
    if partial:
        request = _request(needed, (), Keys(keys.weights), extras)
        scanned = _screened_if_needed(data.open(request), first, every, keys, options)
    encoding, n_complete = learn_encoding(formula, first, scanned, keys.weights)
    design = _design(data, encoding, tables, first, keys, options, fitting=True)
    if not partial:
        return design._replace(n_complete=n_complete)
    return design._replace(
        n_complete=n_complete,
        relearn=lambda: fitted_design(data, formula, options, response, thorough=True),
    )


def new_design(data: TableInput, encoding: Encoding, options: RowOptions) -> Design:
    """Return the design of new rows, under what was learned from the fitted ones."""
    keys, extras = _beside(data, options, "new")
    factors = encoding.formula.factors
    request = _request(factors, encoding.levels, keys, extras)
    for name in set(request.columns + request.labels) - set(data.names) - set(extras):
        raise DataError(unknown_name(name, data.names, "new") + data.advice)
    tables = data.open(request)
    first = tables.on_first(_outline)
    tables = _screened_if_needed(tables, first, factors, keys, options)
    return _design(data, encoding, tables, first, keys, options, fitting=False)


def _outline(table: Table) -> Table:
    """Return the kinds and dtypes of a table's columns, and its length, without its rows."""
    if table.n_rows < 1000:
        return table
    copy = table.place.xp.asarray

    def cut(column: Any) -> Any:
        values = copy(column[0][:1], copy=True)
        return (
            column._replace(codes=values, levels=column.levels[:100])
            if isinstance(column, Labels)
            else column._replace(values=values)
        )

    return table._replace(
        columns={name: cut(column) for name, column in table.columns.items()},
        labels={name: cut(column) for name, column in table.labels.items()},
    )


def _beside(data: TableInput, options: RowOptions, where: str) -> tuple[Keys, dict[str, Any]]:
    """Return the keys of the weights and the offset, and those of them that are not columns."""
    keys: list[str | None] = []
    extras = {}
    for key, value in ((WEIGHTS, options.weights), (OFFSET, options.offset)):
        if isinstance(value, str) and value not in data.names:
            raise DataError(f"For {key[1:]}={value!r}: {unknown_name(value, data.names, where)}")
        if value is not None and not isinstance(value, str):
            extras[key], value = value, key
        keys.append(value)
    return Keys(*keys), extras


def _request(
    factors: Iterable[Expression],
    categorical: Iterable[Expression],
    keys: Keys,
    extras: dict[str, Any],
) -> Request:
    """Ask for the columns of `factors`, as labels where they are known to be wanted so."""
    columns, labels, known = dict.fromkeys(filter(None, keys)), {}, set(categorical)
    for factor in factors:
        tree = factor.tree
        if tree.operation == "column":
            (labels if factor.coding or factor in known else columns)[tree.value] = None
            continue
        for node in tree.walk():
            for operand in node.operands:
                if operand.operation == "column":
                    (labels if node.operation == "is" else columns)[operand.value] = None
    used = {key: value for key, value in extras.items() if key in columns or key in labels}
    return Request(tuple(columns), tuple(labels), used)


def _screened_if_needed(
    tables: Source, first: Table, factors: list[Expression], keys: Keys, options: RowOptions
) -> Source:
    """Look for missing rows now, unless a NaN would show in the first pass and that is cheap."""
    plain = all(factor.tree.operation == "column" for factor in factors) and not first.labels
    if (
        plain
        and isinstance(tables, InMemory)
        and not any(isinstance(c, Labels) for c in first.columns.values())
    ):
        return tables
    missing = options.missing or "drop"
    return tables.map(lambda table: screened(table, keys.weights, missing))


def _design(
    data: TableInput,
    encoding: Encoding,
    tables: Source,
    first: Table,
    keys: Keys,
    options: RowOptions,
    *,
    fitting: bool,
) -> Design:
    columns = encoding.columns(first, fitting=fitting)
    n_rows = first.n_rows if isinstance(tables, InMemory) else data.n_rows
    place = choose_place(options.device, data.place, n_rows or 0, columns.layout.n_columns)
    if place is HOST and not columns.layout.coded:
        jit.note_job((n_rows or first.n_rows) * columns.layout.n_dense)
    chunks = tables.map(lambda table: encoding.chunk(table, keys, place, fitting=fitting))
    missing, progress = options.missing or "drop", Progress(options.progress)
    return Design(
        columns, chunks, n_rows, place, data.place, missing, progress, encoding, data.index
    )
