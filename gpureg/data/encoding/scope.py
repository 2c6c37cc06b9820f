"""A table's rows as a formula sees them."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array, Place, namespace
from gpureg.data.encoding.cells import crossed
from gpureg.data.tables.levels import positions_in
from gpureg.data.tables.screening import Input, screen
from gpureg.data.tables.suspect_text import refuse_text
from gpureg.data.tables.table import Labels, Numbers, Table, labels_of, shown
from gpureg.errors import DataError
from gpureg.formula.evaluate import evaluate
from gpureg.formula.expression import Expression, Node
from gpureg.formula.transforms import interval_labels

_STATISTIC_ROWS = 1 << 19
# The keys of two factors of a table's weights, if it has them.
FREQUENCIES, TRIALS = "\0frequencies", "\0trials"


class TableRows(NamedTuple):
    table: Table
    rows: slice

    @property
    def place(self) -> Place:
        return self.table.place

    def stored(self, name: str) -> Array:
        """Return a view of a column of numbers."""
        return numbers_in(self.table, name).values[self.rows]

    def numbers(self, name: str) -> Array:
        return self.place.float64(self.stored(name))

    def has_label(self, name: str, label: str) -> Array:
        column = self.table.labels[name]
        matches = np.append(positions_in((label,), column.levels)[:-1] == 0, np.nan)
        return self.place.xp.take(self.place.put(matches), column.codes[self.rows])

    def values(self, tree: Node) -> Array:
        """Evaluate a tree. A plain column keeps its dtype, and is not copied."""
        return self.stored(tree.value) if tree.operation == "column" else evaluate(tree, self)

    def inputs(self, weights: str | None) -> list[Input]:
        every = [*self.table.columns.items(), *self.table.labels.items()]
        return [
            Input(shown(name), column.values[self.rows], is_weights=name == weights)
            if isinstance(column, Numbers)
            else Input(shown(name), column.codes[self.rows], missing_code=len(column.levels))
            for name, column in every
        ]


def numbers_in(table: Table, name: str) -> Numbers:
    column = table.columns[name]
    if isinstance(column, Numbers):
        return column
    if column.levels:
        raise refuse_text(shown(name), column)
    return Numbers(table.place.xp.broadcast_to(table.place.full(1, np.nan), (table.n_rows,)))


def labels_in(table: Table, factor: Expression, weights: str | None) -> Labels:
    """Return a categorical factor's labels for all of the table's rows."""
    tree = factor.tree
    if tree.operation == "column":
        column = table.labels.get(tree.value) or table.columns[tree.value]
        return column if isinstance(column, Labels) else labels_of(column)
    if tree.operation == "interaction":
        parts = [labels_in(table, Expression(factor.text, each), weights) for each in tree.operands]
        return crossed(parts, tree.value, factor.text)
    # A slab at a time, so that only the codes have an entry for every row.
    place, xp, numbers = table.place, table.place.xp, dict[Any, int]()
    codes = xp.empty(table.n_rows, dtype=xp.int32, device=place.device)
    starts = range(0, max(table.n_rows, 1), _STATISTIC_ROWS)
    slabs = [slice(start, min(start + _STATISTIC_ROWS, table.n_rows)) for start in starts]
    for rows in slabs:
        own = _computed_labels(table, factor, _defined_values(table, factor, weights, rows))
        shared = [numbers.setdefault(level, len(numbers)) for level in own.levels]
        codes[rows] = xp.take(place.put(np.array([*shared, -1], dtype=np.int32)), own.codes)
    for rows in slabs:
        codes[rows] = xp.where(codes[rows] < 0, len(numbers), codes[rows])
    # A row that is undefined but has no weight gets a level that no fit has, and is left out.
    return own._replace(codes=codes, levels=(*numbers, "\0") if weights else tuple(numbers))


def _defined_values(table: Table, factor: Expression, weights: str | None, rows: slice) -> Array:
    values, used = evaluate(factor.tree, TableRows(table, rows)), used_rows(table, weights, rows)
    undefined = table.place.xp.isnan(values)
    if (row := first_row(undefined if used is None else undefined & used)) is not None:
        cause = "outside its breaks" if factor.tree.operation == "cut" else "undefined"
        row += table.start + rows.start
        raise DataError(f"{factor.text} is {cause} in row {row} (counting from 0).")
    return values


def first_row(flags: Array) -> int | None:
    """Return where the first true flag is, without moving the flags to the host."""
    xp = namespace(flags)
    return int(xp.nonzero(flags)[0][0]) if bool(xp.any(flags)) else None


def _computed_labels(table: Table, factor: Expression, values: Array) -> Labels:
    tree, xp = factor.tree, table.place.xp
    if tree.operation in ("cut", "choice"):
        names = interval_labels(dict(tree.options), tree.state) if tree.state else tree.value
        codes = xp.astype(xp.where(xp.isnan(values), len(names), values), xp.int32)
        return Labels(codes, names, declared=tree.operation == "cut")
    # Sums and quotients of integers are named as integers.
    whole = all(
        node.operation in ("+", "-", "*", "//", "%", "I", "abs", "ifelse")
        or (node.operation == "number" and node.value.is_integer())
        or (
            node.operation == "column"
            and getattr(table.columns.get(node.value), "kind", "").endswith("integer")
        )
        for node in tree.walk()
    )
    if whole and bool(xp.any(xp.isinf(values))):
        raise DataError(f"{factor.text} has an infinite value.")
    return labels_of(
        Numbers(values, "boolean" if tree.is_logical else "integer" if whole else "number")
    )


def screened(table: Table, weights: str | None, missing: str) -> Table:
    """Return the table with its mask of missing rows."""

    def read(rows: slice) -> list[Input]:
        return TableRows(table, rows).inputs(weights)

    with table.place.active():
        left_out = screen(read, table.n_rows, table.place, table.start, missing)
    return table._replace(left_out=left_out)


def used_rows(table: Table, weights: str | None, rows: slice) -> Array | None:
    """Say for each row whether it is present and has weight. None means that all do."""
    used = None if table.left_out is None else ~table.left_out.flags(rows, table.place)
    if weights is None:
        return used
    positive = TableRows(table, rows).numbers(weights) > 0
    return positive if used is None else used & positive


def count_used(table: Table, used: Array | None) -> int:
    """Return how many observations the `used` rows stand for."""
    xp = table.place.xp
    if FREQUENCIES in table.columns:
        return int(xp.sum(xp.where(used, table.columns[FREQUENCIES].array, 0.0)))
    return table.n_rows if used is None else int(xp.count_nonzero(used))


def used_values(table: Table, tree: Node, weights: str | None) -> Iterator[tuple[Array, Array]]:
    """Yield a tree's values on the used rows and their frequencies or None, in parts with rows."""
    is_counted = FREQUENCIES in table.columns
    for start in range(0, table.n_rows, _STATISTIC_ROWS):
        rows = slice(start, min(start + _STATISTIC_ROWS, table.n_rows))
        values, used = evaluate(tree, TableRows(table, rows)), used_rows(table, weights, rows)
        values = values if used is None else values[used]
        if not bool(table.place.xp.all(table.place.xp.isfinite(values))):
            raise DataError("its argument is infinite or undefined in some rows.")
        if values.shape[0]:
            counts = TableRows(table, rows).stored(FREQUENCIES) if is_counted else None
            yield values, None if counts is None else counts[used]


def skipping_none(combine: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Let None stand for the result of no rows."""
    return lambda a, b: b if a is None else a if b is None else combine(a, b)


def fold_all(results: Iterable[Any], combine: Callable[[Any, Any], Any]) -> Any:
    return reduce(skipping_none(combine), results, None)
