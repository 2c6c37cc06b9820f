"""Rows whose only missing values are in the branch of an ifelse() that they do not take."""

from functools import partial
from operator import add

from gpureg.backend.place import Array
from gpureg.data.encoding.scope import TableRows
from gpureg.data.tables.table import Labels, Source, Table, shown
from gpureg.errors import DataError
from gpureg.formula.evaluate import evaluate
from gpureg.formula.terms import Formula

_SLAB_ROWS = 1 << 19


def refuse_unneeded_gaps(formula: Formula, tables: Source[Table]) -> None:
    """R and patsy keep such rows, and ifelse(employed, hours, 0) is written to keep them.

    Here a used row has all its inputs, which adjusted means and marginal effects rely on.
    """
    for name in formula.only_in_branches:
        if count := tables.fold(partial(_count_unneeded, name, formula), add):
            raise DataError(
                f"{shown(name)} is missing in {count:,} row(s) where ifelse() does not need it. "
                "To keep those rows, as R does, fill in the values or make the column first. "
                "Otherwise take them out."
            )


def _count_unneeded(name: str, formula: Formula, table: Table) -> int:
    xp, count, branches = table.place.xp, 0, formula.only_in_branches
    if table.left_out is None:
        return 0
    columns = {**table.columns, **table.labels}
    # Vectors that are computed beside the rows are blank in all rows that are left out.
    needed = [key for key in columns if key not in branches and not key.startswith("\0")]

    def is_present(key: str, rows: slice) -> Array:
        values = (column := columns[key]).array[rows]
        return values < len(column.levels) if isinstance(column, Labels) else values == values

    with table.place.active():
        for start in range(0, table.n_rows, _SLAB_ROWS):
            rows = slice(start, min(start + _SLAB_ROWS, table.n_rows))
            unneeded = ~is_present(name, rows)
            for key in needed:
                unneeded = unneeded & is_present(key, rows)
            for choice in {choice for own in branches.values() for choice in own}:
                unneeded = unneeded & xp.isfinite(evaluate(choice, TableRows(table, rows)))
            count += int(xp.count_nonzero(unneeded))
    return count
