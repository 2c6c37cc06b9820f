"""Rows that are dropped for a missing value in the branch of an ifelse() that they do not take."""

from functools import partial
from operator import add

from gpureg.data.encoding.scope import TableRows
from gpureg.data.tables.table import Source, Table, shown
from gpureg.errors import warn
from gpureg.formula.evaluate import evaluate
from gpureg.formula.expression import Node
from gpureg.formula.terms import Formula

_SLAB_ROWS = 1 << 19


def warn_of_unneeded_gaps(formula: Formula, tables: Source[Table]) -> None:
    """R and patsy keep such rows, and ifelse(employed, hours, 0) is written to keep them."""
    for name, choices in formula.only_in_branches.items():
        if count := tables.fold(partial(_count_unneeded, name, choices), add):
            warn(
                f"{shown(name)} is missing in {count:,} row(s) where ifelse() does not need it. "
                "Such rows are dropped all the same. To keep them, fill in those values, or make "
                "the column first."
            )


def _count_unneeded(name: str, choices: list[Node], table: Table) -> int:
    xp, count = table.place.xp, 0
    if table.left_out is None:
        return 0
    with table.place.active():
        for start in range(0, table.n_rows, _SLAB_ROWS):
            scope = TableRows(table, slice(start, min(start + _SLAB_ROWS, table.n_rows)))
            is_label = name in table.labels
            unneeded = xp.isnan(scope.has_label(name, "") if is_label else scope.numbers(name))
            for choice in choices:
                unneeded = unneeded & xp.isfinite(evaluate(choice, scope))
            count += int(xp.count_nonzero(unneeded))
    return count
