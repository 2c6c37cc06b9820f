"""Designs whose predictors are the columns of a table."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from gpureg.backend.devices import choose_kernels, choose_place
from gpureg.backend.kernels.resident import Whole
from gpureg.backend.place import HOST
from gpureg.data.design.beside import Beside, beside_of
from gpureg.data.design.design import Design, Opened, Stated
from gpureg.data.design.encoded import encoded
from gpureg.data.design.options import RowOptions
from gpureg.data.design.progress import Progress
from gpureg.data.encoding.branches import refuse_unneeded_gaps
from gpureg.data.encoding.encoding import Encoding, learn_encoding, learned_factors
from gpureg.data.encoding.scope import screened
from gpureg.data.tables.files.keeping import FileStream, keep_parsed
from gpureg.data.tables.table import (
    RESPONSE,
    Column,
    InMemory,
    Keys,
    Labels,
    Request,
    Source,
    Table,
    TableInput,
    is_blank,
    is_by_dask,
    is_timed,
    shown,
)
from gpureg.errors import DataError, FormulaError, NoRowsError
from gpureg.formula.expression import Expression
from gpureg.formula.terms import Formula, unknown_name

_NOTHING_BESIDE = Beside(Keys(), {})


def fitted_design(
    data: TableInput,
    formula: Formula,
    options: RowOptions,
    response: Any = None,
    *,
    thorough: bool = False,
) -> Opened:
    """Learn the formula's encoding from `data`, and return the design.

    A source that has to be reread, unlike files whose columns are kept, is scanned only for the
    columns that need it, unless `thorough`.
    The result then says how many rows that found complete, and how to start again if other
    columns turn out to have gaps of their own.
    """
    formula = formula.with_labels if options.labelled else formula
    if options.written_offset != formula.offset:
        options = options._replace(written_offset=formula.offset)
    left = formula.response
    every = [left, *formula.factors] if left else formula.factors
    rows = _read(
        data,
        every,
        options.learner.categorical(formula) if options.learner else (),
        options,
        response,
        left,
    )
    if not rows.first.n_rows and isinstance(rows.tables, InMemory):
        raise NoRowsError(0, 0)
    is_reread = not (isinstance(rows.tables, InMemory) or thorough or options.learner)
    scanned, needed = rows, learned_factors(formula, rows.first) if is_reread else []
    is_partial = bool(needed) and not keep_parsed(rows.tables)
    if is_partial:
        fewer = options._replace(offset=None, written_offset="", groups=())
        scanned = _read(data, needed, (), fewer, response, left)
    encoding, n_complete = (options.learner or learn_encoding)(
        formula, rows.first, scanned.tables, scanned.keys.weights
    )
    if left and left in encoding.levels and left in formula.factors:
        raise FormulaError(f"{left.text} is the response, so it cannot be a factor on the right.")
    if (formula.may_skip_gaps or options.has_vectors) and not (thorough or formula.from_frame):
        trees = [each.tree for each in (*encoding.formula.with_response, *rows.beside.offsets)]
        weights = [each.tree for each in (rows.beside.weights, rows.beside.frequencies) if each]
        refuse_unneeded_gaps(trees, weights, rows.keys.groups, rows.tables)

    stated = Stated.of(options, has_trials=formula.has_trials)

    def relearn() -> Opened:
        return fitted_design(data, formula, options, response, thorough=True)

    def reopen(groups: Any) -> Design:
        chosen = options._replace(groups=(*groups, *options.groups))
        again = _read(data, every, (), chosen, response, left)
        return _design(data, encoding, again, chosen, fitting=True)._replace(stated=stated)

    design = _design(data, encoding, rows, options, fitting=True)
    if options.labelled and (left := encoding.formula.response):
        stored = rows.first.columns.get(left.tree.value)
        is_truth = left.tree.is_logical or getattr(stored, "kind", "") == "boolean"
        design = design._replace(
            response_levels=encoding.levels.get(left, (False, True) * is_truth)
        )
    design = design._replace(n_complete=n_complete, reopen=reopen, stated=stated)
    return Opened(design, options.missing or "drop", relearn if is_partial else None)


def new_design(data: TableInput, encoding: Encoding, options: RowOptions) -> Opened:
    """Return the design of new rows, under what was learned from the fitted ones."""
    for name in encoding.formula.variables.difference(data.names):
        raise DataError(unknown_name(name, data.names, "new") + data.advice)
    rows = _read(data, encoding.formula.factors, encoding.levels, options, every_row=True)
    return Opened(_design(data, encoding, rows, options, fitting=False), "drop")


class _Tables(NamedTuple):
    """Tables with the columns that some factors need. `first` shows their kinds and dtypes."""

    tables: Source
    first: Table
    beside: Beside

    @property
    def keys(self) -> Keys:
        return self.beside.keys


def _read(
    data: TableInput,
    factors: list[Expression],
    categorical: Iterable[Expression],
    options: RowOptions,
    response: Any = None,
    left: Expression | None = None,
    every_row: bool = False,
) -> _Tables:
    """`response` holds the values if they are not a column, and `left` is the left side."""
    beside, extras, is_stored = _NOTHING_BESIDE, {RESPONSE: response}, True
    finished: Callable[..., Table] = partial(screened, weights=None)
    if options.has_vectors or (left and left.tree.operation == "cbind"):
        beside = beside_of(data, options, left)
        extras, is_stored = beside.extras | extras, beside.is_stored
        # This goes to every worker, which must not be sent whole vectors.
        beside = beside._replace(extras={})
        factors, finished = [*beside.expressions, *factors], beside.finished
    request = request_for(factors, categorical, beside.keys, extras, every_row)
    with data.place.active():
        tables = data.open(request)
    # Labels beside the rows are numbered in a pass of their own.
    if beside.keys.groups and not every_row:
        keep_parsed(tables)
    if data.outline and every_row:
        first = _probed(
            data.outline.open(request._replace(extras=dict.fromkeys(request.extras, 1.0)))
        )
    elif not isinstance(tables, InMemory):
        first = _probed(tables)
    else:
        first = tables.part
        # A NaN in a plain column shows in the first pass, which is soon enough to look for it.
        plain = is_stored and {factor.tree.operation for factor in factors} <= {"column"}
        if plain and not first.labels and Labels not in map(type, first.columns.values()):
            return _Tables(tables, first, beside)
    timed = {name: c.is_date for name, c in first.columns.items() if is_timed(c)}
    if timed and not isinstance(tables, InMemory):
        tables = tables.map(partial(_with_same_origins, timed))
    missing = options.missing or "drop"
    return _Tables(tables.map(partial(finished, missing=missing)), first, beside)


def _with_same_origins(are_dates: dict[str, bool], table: Table) -> Table:
    """Dates and durations are both days, but only dates count from 1970."""
    for name, is_date in are_dates.items():
        column = table.columns[name]
        if is_timed(column) and column.is_date != is_date and not is_blank(column):
            raise DataError(
                f"{shown(name)} holds dates in some rows, and clock times or durations in others."
            )
    return table


def _probed(tables: Source) -> Table:
    """Return an outline with each column as it is in the first part where it has a value."""
    found: dict[str, Column] = {}
    for outline, blank in tables.each(_outline):
        found |= {
            name: c
            for name, c in outline.columns.items()
            if name not in found and name not in blank
        }
        if outline.n_rows and len(found) == len(outline.columns):
            break
    return outline._replace(columns={**outline.columns, **found})


def _outline(table: Table) -> tuple[Table, set[str]]:
    """Return a table without its values, and the names of its columns that hold none."""

    def cut(column: Column) -> Column:
        with table.place.active():
            values = table.place.xp.asarray(column.array[:0], copy=True)
        return (
            Labels(values, column.levels[:100])
            if isinstance(column, Labels)
            else column.with_array(values)
        )

    blank = {name for name, column in table.columns.items() if is_blank(column)}
    return Table(
        {name: cut(c) for name, c in table.columns.items()}, {}, table.n_rows, table.place
    ), blank


def request_for(
    factors: Iterable[Expression],
    categorical: Iterable[Expression],
    keys: Keys,
    extras: dict[str, Any],
    every_row: bool = False,
) -> Request:
    """Ask for the columns of `factors`, as labels where they are known to be wanted so."""
    columns: dict[str, None] = {}
    labels, known = dict.fromkeys(keys.groups), set(categorical)
    for factor in factors:
        tree = factor.tree
        if tree.operation == "column":
            (labels if factor.coding or (known and factor in known) else columns)[tree.value] = None
            continue
        for node in tree.walk():
            for operand in node.operands:
                if operand.operation == "column":
                    as_labels = node.operation in ("is", "interaction")
                    (labels if as_labels else columns)[operand.value] = None
    used = {key: value for key, value in extras.items() if key in columns or key in labels}
    return Request(tuple(columns), tuple(labels), used, every_row)


def _design(
    data: TableInput, encoding: Encoding, rows: _Tables, options: RowOptions, *, fitting: bool
) -> Design:
    tables, first, keys = rows.tables, rows.first, rows.keys
    columns = encoding.columns(first, fitting=fitting)
    n_rows = first.n_rows if isinstance(tables, InMemory) else data.n_rows
    about_rows = tables.about_rows if isinstance(tables, FileStream) else n_rows or 0
    place = choose_place(options.device, data.place, about_rows, columns.layout.n_columns)
    streamed = not isinstance(tables, InMemory)
    kernels = choose_kernels(
        place, columns.layout, about_rows or first.n_rows, streamed=streamed,
        by_dask=is_by_dask(tables),
    )  # fmt: skip
    whole = Whole(about_rows) if streamed and fitting and about_rows else None
    chunks: Any = tables.map(
        lambda table: encoded(
            encoding, table, keys, place, fitting=fitting, whole=whole, unseen=options.unseen
        )
    )
    chunks = chunks.at(place, options.device) if data.outline else chunks
    progress = Progress(options.progress)
    home = HOST if data.outline else data.place
    return Design(columns, chunks, n_rows, place, home, kernels, progress, encoding, data.index)
