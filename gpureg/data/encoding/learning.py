"""The scans of a table from which a formula learns its levels and its transforms' state."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gpureg.backend.kernels.passes import add
from gpureg.backend.place import Array
from gpureg.data.encoding.columns import MOST_COLUMNS, check_width
from gpureg.data.encoding.encoding import Encoding, baseline
from gpureg.data.encoding.scope import fold_all, labels_in, skipping_none, used_rows, used_values
from gpureg.data.tables.levels import Seen, present_in, seen_in, some_of
from gpureg.data.tables.sources import Source
from gpureg.data.tables.suspect_text import check_is_factor, warn_of_doubtful_levels
from gpureg.data.tables.table import Labels, Table
from gpureg.errors import NO_USABLE_ROWS, DataError, NoRowsError
from gpureg.formula.evaluate import learn
from gpureg.formula.expression import Expression, Node
from gpureg.formula.terms import Formula
from gpureg.formula.text import excerpt


def categorical_factors(formula: Formula, first: Table) -> list[Expression]:
    """Return the factors that are wrapped in C(), or are columns of text in the `first` part."""

    def is_text(tree: Node) -> bool:
        return tree.operation == "column" and isinstance(first.columns.get(tree.value), Labels)

    every = [*formula.factors, *filter(None, [formula.response] * formula.labelled)]
    return [factor for factor in every if factor.coding or is_text(factor.tree)]


def learned_factors(formula: Formula, first: Table) -> list[Expression]:
    """Return the factors that need a scan."""
    return categorical_factors(formula, first) + formula.stateful


def learn_encoding(
    formula: Formula, first: Table, tables: Source, weights: str | None
) -> tuple[Encoding, int | None]:
    """Learn from the used rows of screened `tables`. Also return how many rows are complete."""
    if not learned_factors(formula, first):
        return _plain_encoding(formula, dated_columns(first)), None
    formula = _with_states(formula, tables, weights)
    found, n_used, n_complete = scan_levels(categorical_factors(formula, first), tables, weights)
    check_levels(found, n_used, formula)
    levels = {factor: factor.levels or seen.ordered() for factor, seen in found.items()}
    return Encoding(formula, levels, dated_columns(first)), n_complete


@lru_cache(maxsize=16)
def _plain_encoding(formula: Formula, dated: frozenset[str]) -> Encoding:
    """The cache serves loops of small fits, in which laying out the columns would take a third."""
    return Encoding(formula, {}, dated)


def dated_columns(table: Table) -> frozenset[str]:
    return frozenset(
        name for name, column in table.columns.items() if getattr(column, "kind", "") == "days"
    )


def scan_levels(
    factors: list[Expression], tables: Source, weights: str | None
) -> tuple[dict[Expression, Seen], int, int]:
    """Return each factor's levels in the used rows, the number of those, and of complete rows."""

    def scan(table: Table) -> tuple[Any, ...]:
        with table.place.active():
            used = used_rows(table, weights, slice(0, table.n_rows))
            n_used = table.n_rows if used is None else int(table.place.xp.count_nonzero(used))
            found = [_seen(table, factor, weights, used) for factor in factors]
        return found, n_used, table.left_out.count if table.left_out else 0, table.n_rows

    def combine(a: Any, b: Any) -> tuple[Any, ...]:
        found = list(map(Seen.merged, a[0], b[0]))
        # An identifier must be stopped before its levels fill the memory.
        for factor, seen in zip(factors, found, strict=True):
            if len(seen.levels) > MOST_COLUMNS:
                _check_kind(factor, seen, a[1] + b[1])
        return found, *add(a[1:], b[1:])

    found, n_used, n_dropped, n_rows = tables.fold(scan, combine)
    if not n_used:
        raise NoRowsError(n_rows, n_dropped)
    return dict(zip(factors, found, strict=True)), n_used, n_rows - n_dropped


def _seen(table: Table, factor: Expression, weights: str | None, used: Array | None) -> Seen:
    column = labels_in(table, factor, weights)
    seen = seen_in(column, used)
    if used is not None and not factor.coding and len(seen.levels) < len(column.levels):
        unused = present_in(column, None) - seen.levels
        seen.unused = some_of({label for label in unused if isinstance(label, str)})
    return seen


def check_levels(found: Mapping[Expression, Seen], n_used: int, formula: Formula) -> None:
    for factor, seen in found.items():
        if factor == formula.response:
            continue
        _check_kind(factor, seen, n_used)
        if factor.coding is None:
            warn_of_doubtful_levels(factor.text, seen)
        levels = factor.levels or seen.ordered()
        if len(levels) < 2:
            raise DataError(
                f"{factor.text} has only the level {excerpt(repr(levels[0]))} in the rows that are "
                "used, so it has no effect to estimate. Leave it out."
            )
        baseline(factor, levels)


def _check_kind(factor: Expression, seen: Seen, n_used: int) -> None:
    if factor.coding is None:
        check_is_factor(factor.text, seen, n_used)
    check_width(len(seen.levels))


def _with_states(formula: Formula, tables: Source, weights: str | None) -> Formula:
    def fold_values(tree: Node, statistic: Callable[..., Any], combine: Callable[..., Any]) -> Any:
        def of_table(table: Table) -> Any:
            with table.place.active():
                return fold_all(map(statistic, used_values(table, tree, weights)), combine)

        result = tables.fold(of_table, skipping_none(combine))
        if result is None:
            raise DataError(NO_USABLE_ROWS)
        return result

    def learned(factor: Expression) -> Expression:
        try:
            return replace(factor, tree=learn(factor.tree, fold_values))
        except DataError as error:
            raise DataError(f"In {excerpt(factor.text)}: {error}") from None

    new = {factor: learned(factor) for factor in formula.stateful}
    if not new:
        return formula
    terms = tuple(tuple(new.get(factor, factor) for factor in term) for term in formula.terms)
    return replace(
        formula,
        terms=terms,
        response=formula.response and new.get(formula.response, formula.response),
    )
