"""Rows whose only missing values are ones that ifelse(), &, | or %in% can do without."""

from dataclasses import replace
from functools import partial, reduce
from operator import add, and_

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.encoding.scope import TableRows
from gpureg.data.tables.table import Labels, Source, Table, shown
from gpureg.errors import DataError
from gpureg.formula.evaluate import evaluate
from gpureg.formula.nodes import MEMBERSHIP, Node

_SLAB_ROWS = 1 << 19


def refuse_unneeded_gaps(
    trees: list[Node], weights: list[Node], groups: tuple[str, ...], tables: Source[Table]
) -> None:
    """R keeps such rows, and treated & (year >= first) is written to keep the untreated.

    Here a used row has all its inputs, which adjusted means and marginal effects rely on. A row
    that one of the `weights` makes 0, or that lacks one of the `groups`, is unused either way.
    """
    branches = _only_in_branches([*trees, *weights], set(groups))
    if not branches:
        return
    counts = tables.fold(partial(_count_unneeded, branches, weights), add)
    for (name, users), count in zip(branches.items(), counts, strict=True):
        if count:
            user = "%in%" if users[0].options == MEMBERSHIP else users[0].operation
            raise DataError(
                f"{shown(name)} is missing in {count:,} row(s) where "
                f"{'ifelse()' if user == 'ifelse' else user} does not need it. To keep those rows, "
                "as R does, fill in the values or make the column first. Otherwise take them out."
            )


def _only_in_branches(waiting: list[Node], needed: set[str]) -> dict[str, list[Node]]:
    """Return the columns that only &, |, %in% and the values of ifelse() use, each with those."""
    calls: dict[str, list[Node]] = {}
    while waiting:
        node = waiting.pop()
        if node.operation == "column":
            needed.add(node.value)
        elif node.may_skip_gaps:
            waiting += node.operands[: node.operation == "ifelse"]
            for name in node.variables:
                calls.setdefault(name, []).append(node)
        else:
            waiting += node.operands
    return {name: own for name, own in calls.items() if name not in needed}


def _as_in_r(node: Node) -> Node:
    if node.options == MEMBERSHIP:
        return Node("??", (node, Node("number", value=0.0)))
    operation = node.operation * 2 if node.operation in ("&", "|") else node.operation
    return replace(node, operation=operation, operands=tuple(map(_as_in_r, node.operands)))


def _count_unneeded(branches: dict[str, list[Node]], weights: list[Node], table: Table) -> Array:
    xp, counts = table.place.xp, np.zeros(len(branches), dtype=np.int64)
    if table.left_out is None:
        return counts
    columns = {**table.columns, **table.labels}
    # Vectors that are computed beside the rows are blank in all rows that are left out.
    needed = [key for key in columns if key not in branches and not key.startswith("\0")]
    choices = {_as_in_r(choice) for own in branches.values() for choice in own}

    def is_present(key: str, rows: slice) -> Array:
        values = (column := columns[key]).array[rows]
        return values < len(column.levels) if isinstance(column, Labels) else values == values

    with table.place.active():
        for start in range(0, table.n_rows, _SLAB_ROWS):
            rows = slice(start, min(start + _SLAB_ROWS, table.n_rows))
            scope = TableRows(table, rows)
            answers = [xp.isfinite(evaluate(choice, scope)) for choice in choices]
            answers += [evaluate(_as_in_r(weight), scope) != 0 for weight in weights]
            kept = reduce(and_, [*answers, *(is_present(key, rows) for key in needed)])
            counts += [int(xp.count_nonzero(kept & ~is_present(name, rows))) for name in branches]
    return counts
