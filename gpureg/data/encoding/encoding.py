"""What a formula learns from a table, and the design's columns and terms that follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import filterfalse, groupby, starmap
from typing import Any, NamedTuple

from gpureg.backend.kernels.block import Layout
from gpureg.backend.place import UNIT_ROUNDOFF, Array, roundoff
from gpureg.data.encoding.scope import (
    count_used,
    fold_all,
    labels_in,
    numbers_in,
    screened,
    skipping_none,
    used_rows,
    used_values,
)
from gpureg.data.tables.integers import IntegerRange
from gpureg.data.tables.levels import Seen, positions_in, present_in, seen_in, some_of
from gpureg.data.tables.suspect_text import check_is_factor, warn_of_doubtful_levels
from gpureg.data.tables.table import MOST_COLUMNS, Labels, Numbers, Source, Table, is_timed, shown
from gpureg.errors import NO_USABLE_ROWS, DataError, FormulaError, NoRowsError, listed
from gpureg.formula.coding import MOST_CONTRASTS, Piece, code_terms, piece_names, piece_width
from gpureg.formula.evaluate import learn
from gpureg.formula.expression import Expression, Node
from gpureg.formula.terms import Formula
from gpureg.formula.text import excerpt

INTERCEPT = "Intercept"
# Up to this many dummies are quicker written out than kept as codes.
MOST_DENSE_DUMMIES = 8
# Columns of days, each with whether it counts them from 1970, as dates do and durations do not.
Origins = frozenset[tuple[str, bool]]


@dataclass(frozen=True)
class Term:
    """Columns that enter and leave a model together, and the factors that they are made of."""

    name: str
    columns: range
    factors: frozenset[str]

    def is_within(self, other: "Term") -> bool:
        """Say whether `other` is an interaction that contains this term."""
        return self.factors < other.factors


@dataclass(frozen=True)
class Columns:
    """`roundoff` is the rounding error of each column of Z as it was stored, the response last."""

    names: tuple[str, ...]
    layout: Layout
    roundoff: tuple[float, ...]
    response: str = "y"
    grouping: tuple[Term, ...] | None = None
    # Whether the names are the user's, and not x1, x2 and so on.
    named: bool = True
    # After a selection: how many predictor columns there were, and which these are.
    chosen_from: tuple[int, tuple[int, ...]] | None = None

    @property
    def intercept(self) -> bool:
        return self.layout.intercept

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms, without the intercept. Each column is one unless `grouping` says otherwise."""
        if self.grouping is not None:
            return self.grouping
        numbered = list(enumerate(self.names))[self.intercept :]
        return tuple(Term(name, range(j, j + 1), frozenset([name])) for j, name in numbered)


def check_width(n_columns: int, *, at_least: bool = False) -> None:
    if n_columns > MOST_COLUMNS:
        count = f"at least {n_columns:,}" if at_least else f"{n_columns:,}"
        raise DataError(
            f"The design has {count} columns and the limit is {MOST_COLUMNS:,}. "
            "With more columns than rows, use ridge, lasso or forward selection."
        )


@dataclass(frozen=True, eq=False)
class Encoding:
    """`levels` has the categorical factors, and `dated` the columns that were counted in days.

    `origins` says of each of those whether it held dates. The first version did not save that.
    """

    formula: Formula
    levels: Mapping[Expression, tuple[Any, ...]] = field(default_factory=dict)
    dated: frozenset[str] = frozenset()
    origins: Origins = frozenset()

    @classmethod
    def of(
        cls, formula: Formula, levels: Mapping[Expression, tuple[Any, ...]], origins: Origins
    ) -> "Encoding":
        return cls(formula, levels, frozenset([name for name, _ in origins]), origins)

    def check_origin(self, name: str, is_date: bool) -> None:
        if (name, not is_date) in self.origins:
            kinds = "clock times or durations", "dates"
            raise DataError(
                f"Column {name!r} held {kinds[not is_date]}, but now holds {kinds[is_date]}."
            )

    @cached_property
    def baselines(self) -> dict[Expression, int]:
        """For each categorical factor, the level that has no column where one is dropped."""
        return {f: baseline(f, self.levels[f]) for f in self.formula.factors if f in self.levels}

    @cached_property
    def term_pieces(self) -> list[list[Piece]]:
        terms, intercept = self.formula.terms, self.formula.intercept
        pieces, width = [], 0
        absorbed, pinned = self.formula.absorbed, self.formula.pinned
        for own in code_terms(
            terms, intercept, self.levels, self.baselines, pinned, absorbed=absorbed
        ):
            pieces.append(own)
            width += sum(map(piece_width, own))
            # A term for each of many columns is for the fitter to judge, but a blow-up is refused
            # now, before the coding of its other terms has taken time and memory.
            if width > 2 * len(terms):
                check_width(width + intercept, at_least=len(pieces) < len(terms))
        return pieces

    @property
    def term_widths(self) -> list[int]:
        return [sum(map(piece_width, pieces)) for pieces in self.term_pieces]

    @cached_property
    def pieces(self) -> list[Piece]:
        return [piece for each in self.term_pieces for piece in each]

    @cached_property
    def is_dummy(self) -> list[bool]:
        """For each design column, whether a categorical factor is part of it."""
        flags = [False] if self.formula.intercept else []
        for piece in self.pieces:
            flags += [any(part.levels is not None for part in piece)] * piece_width(piece)
        return flags

    @cached_property
    def layout(self) -> Layout:
        position, coded = int(self.formula.intercept), []
        for piece in self.pieces:
            start, position = position, position + piece_width(piece)
            if _is_coded(piece):
                coded.append(slice(start, position))
        return Layout(position, self.formula.intercept, tuple(coded))

    @cached_property
    def coded_pieces(self) -> list[Piece]:
        return list(filter(_is_coded, self.pieces))

    @cached_property
    def dense_runs(self) -> list[tuple[bool, list[Piece]]]:
        """The other pieces in runs, and whether each run is of columns that are used as stored."""
        runs = groupby(filterfalse(_is_coded, self.pieces), _is_plain)
        return [(plain, list(pieces)) for plain, pieces in runs]

    @cached_property
    def computed_cells(self) -> int:
        """The cells that are made for each row. The few bytes of a code do not count."""
        dense = [piece for plain, pieces in self.dense_runs if not plain for piece in pieces]
        values = [part for piece in self.coded_pieces for part in piece if part.levels is None]
        return sum(map(piece_width, dense)) + 2 * len(values)

    @cached_property
    def _stored(self) -> list[str | None]:
        """For each column of Z, the input that it is, or None if it is computed."""
        stored: list[str | None] = [None] if self.formula.intercept else []
        for piece in self.pieces:
            name = piece[0].factor.tree.value if _is_plain(piece) else None
            stored += [name] * piece_width(piece)
        response = self.formula.response
        plain = response and response.tree.operation == "column" and response not in self.levels
        return [*stored, response.tree.value if response and plain else None]

    def columns(self, table: Table, *, fitting: bool) -> Columns:
        """Name the columns. `table` shows the dtypes."""
        errors = [
            UNIT_ROUNDOFF if name is None else roundoff(numbers_in(table, name).values)
            for name in (self._stored if fitting else [*self._stored[:-1], None])
        ]
        (names, terms), response = self.named, self.formula.response
        title = response.text if response and fitting else "y"
        return Columns(names, self.layout, tuple(errors), title, terms)

    @cached_property
    def named(self) -> tuple[tuple[str, ...], tuple[Term, ...]]:
        """The columns' names and the terms. Odd names get backticks if two would clash."""
        for quote in (False, True):
            names, terms = self._named(quote=quote)
            if len(set(names)) == len(names):
                return names, terms
        raise FormulaError("Two design columns have the same name. Rename a column or a level.")

    def _named(self, *, quote: bool) -> tuple[tuple[str, ...], tuple[Term, ...]]:
        def show(factor: Expression) -> str:
            odd = factor.text == INTERCEPT or (quote and not factor.text.isidentifier())
            return f"`{factor.text}`" if factor.is_column and odd else factor.text

        texts = {factor: show(factor) for factor in self.formula.factors}
        names, terms = [INTERCEPT] if self.formula.intercept else [], []
        for term, pieces in zip(self.formula.terms, self.term_pieces, strict=True):
            start, parts = len(names), [texts[factor] for factor in term]
            names += [name for piece in pieces for name in piece_names(piece, texts)]
            terms.append(Term(":".join(parts), range(start, len(names)), frozenset(parts)))
        return tuple(names), tuple(terms)


def baseline(factor: Expression, levels: tuple[Any, ...]) -> int:
    """Return the level that has no column, having checked that the coding suits the levels."""

    def refuse(reason: str) -> DataError:
        known = listed([excerpt(repr(level)) for level in factor.labels or levels])
        return DataError(f"In {factor.text}: {reason}. The levels are {known}.")

    if factor.labels and len(factor.labels) != len(levels):
        raise DataError(f"In {factor.text}: the used rows have {len(levels)} levels to label.")
    if factor.coding in ("helmert", "poly") and len(levels) > MOST_CONTRASTS:
        raise refuse(f"these contrasts take at most {MOST_CONTRASTS} levels")
    if factor.position == -1 or (factor.coding == "sum" and factor.reference is None):
        return len(levels) - 1
    if factor.reference is None and factor.position is None:
        return 0
    named = counted = -1
    if factor.reference is not None:
        named = int(positions_in(factor.labels or levels, (factor.reference,))[0])
    if factor.position is not None and factor.position <= len(levels):
        counted = factor.position - 1
    elif named < 0 and factor.reference == factor.n_levels == len(levels):
        counted = 0
    if named != counted and min(named, counted) >= 0:
        raise refuse(
            f"R takes the number {factor.position} for a position, but it is a level too. Put the "
            "level that you mean in quotes"
        )
    if max(named, counted) < 0:
        raise refuse("no used row has the reference level")
    return max(named, counted)


def _is_plain(piece: Piece) -> bool:
    return (
        len(piece) == 1 and piece[0].levels is None and piece[0].factor.tree.operation == "column"
    )


def _is_coded(piece: Piece) -> bool:
    sparse = all(
        part.width == 1 if part.levels is None else not (part.sums_to_zero or part.is_dense)
        for part in piece
    )
    return sparse and piece_width(piece) > MOST_DENSE_DUMMIES


def categorical_factors(formula: Formula, first: Table) -> list[Expression]:
    """Return the factors that are wrapped in C(), or are columns of text in the `first` part."""
    texts = {name for name, column in first.columns.items() if isinstance(column, Labels)}
    return [
        factor
        for factor in (formula.with_response if formula.labelled else formula.factors)
        if factor.coding
        or (texts and factor.tree.operation == "column" and factor.tree.value in texts)
    ]


def learned_factors(formula: Formula, first: Table) -> list[Expression]:
    """Return the factors that need a scan."""
    factors = categorical_factors(formula, first) + formula.stateful
    if large := _columns_of_kind(first, "large integer"):
        factors += [f for f in formula.with_response if large.intersection(f.tree.variables)]
    return factors


def learn_encoding(
    formula: Formula, first: Table, tables: Source[Table], weights: str | None
) -> tuple[Encoding, int | None]:
    """Learn from the used rows of screened `tables`. Also return how many rows are complete."""
    if not learned_factors(formula, first):
        return _shared_encoding(formula, origins_in(first)), None
    check_large_integers(formula, first, tables, weights)
    if formula.stateful:
        formula = _with_states(formula, tables, weights)
    found, n_used, n_complete = scan_levels(categorical_factors(formula, first), tables, weights)
    levels = check_levels(found, n_used, formula)
    if (left := formula.response) and left.coding:
        # The first of a response's classes is its reference.
        first_class = levels[left][baseline(left, levels[left])]
        if first_class != levels[left][0]:
            levels[left] = (first_class, *(each for each in levels[left] if each != first_class))
    if formula.stateful:
        return Encoding.of(formula, levels, origins_in(first)), n_complete
    spelled = repr([(own, getattr(own, "is_order_unknown", False)) for own in levels.values()])
    return _shared_encoding(formula, origins_in(first), (*levels.items(),), spelled), n_complete


@lru_cache(maxsize=16)
def _shared_encoding(
    formula: Formula, origins: Origins, levels: tuple[Any, ...] = (), _spelled: str = ""
) -> Encoding:
    """The cache serves loops of small fits, in which laying out the columns would take a third.

    The levels' spelling is in its key, because 1, 1.0 and True are equal but name other columns.
    """
    return Encoding.of(formula, dict(levels), origins)


def origins_in(table: Table) -> Origins:
    columns = table.columns.items()
    return frozenset([(name, c.is_date) for name, c in columns if is_timed(c)])


def _columns_of_kind(table: Table, kind: str) -> frozenset[str]:
    columns = table.columns.items()
    return frozenset([name for name, c in columns if isinstance(c, Numbers) and c.kind == kind])


def check_large_integers(
    formula: Formula, first: Table, tables: Source[Table], weights: str | None
) -> None:
    """Refuse a column whose used rows, in all parts together, differ too little for float64."""

    def range_in(name: str, table: Table) -> IntegerRange | None:
        # A table of plain numbers has not been searched for gaps yet.
        table = table if table.left_out else screened(table, weights, "drop")
        with table.place.active():
            values = numbers_in(table, name).values
            used = used_rows(table, weights, slice(0, table.n_rows))
            return IntegerRange.of(values if used is None else values[used])

    for name in sorted(_columns_of_kind(first, "large integer")):
        if any(name in factor.tree.variables for factor in formula.with_response) and (
            found := tables.fold(partial(range_in, name), skipping_none(IntegerRange.merged))
        ):
            found.check(shown(name))
            if not found.is_exact:
                _refuse_remainders(formula, name)


def _refuse_remainders(formula: Formula, name: str) -> None:
    for factor in formula.with_response:
        for node in factor.tree.walk():
            if node.operation == "%" and node.operands[0] == Node("column", value=name):
                raise DataError(
                    f"{shown(name)} holds integers beyond 2^53, whose last digits float64 loses. "
                    f"Compute the remainder in {excerpt(factor.text)} outside the formula."
                )


class _Scan(NamedTuple):
    found: list[Seen]
    n_used: int
    n_dropped: int
    n_rows: int


def scan_levels(
    factors: list[Expression], tables: Source[Table], weights: str | None
) -> tuple[dict[Expression, Seen], int, int]:
    """Return each factor's levels in the used rows, the number of those, and of complete rows."""

    def scan(table: Table) -> _Scan:
        with table.place.active():
            used = used_rows(table, weights, slice(0, table.n_rows))
            n_used = count_used(table, used)
            found = [_seen(table, factor, weights, used) for factor in factors]
        return _Scan(found, n_used, table.left_out.count if table.left_out else 0, table.n_rows)

    def combine(a: _Scan, b: _Scan) -> _Scan:
        found, n_used = list(map(Seen.merged, a.found, b.found)), a.n_used + b.n_used
        # An identifier must be stopped before its levels fill the memory.
        for factor, seen in zip(factors, found, strict=True):
            if len(seen.levels) > MOST_COLUMNS:
                _check_kind(factor, seen, n_used)
        return _Scan(found, n_used, a.n_dropped + b.n_dropped, a.n_rows + b.n_rows)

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


def check_levels(
    found: Mapping[Expression, Seen], n_used: int, formula: Formula
) -> dict[Expression, tuple[Any, ...]]:
    """Return each factor's levels in their order, having checked that they make a factor."""
    ordered = {}
    for factor, seen in found.items():
        if factor == formula.response:
            ordered[factor] = factor.levels or seen.ordered()
            continue
        _check_kind(factor, seen, n_used)
        if factor.coding is None and not seen.orders:
            warn_of_doubtful_levels(factor.text, seen)
        levels = ordered[factor] = factor.levels or seen.ordered()
        if len(levels) < 2:
            raise DataError(
                f"{factor.text} has only the level {excerpt(repr(levels[0]))} in the rows that are "
                "used, so it has no effect to estimate. Leave it out."
            )
        _check_count(factor, len(levels), baseline(factor, levels))
    return ordered


def _check_count(factor: Expression, count: int, base: int) -> None:
    """Check the 3 of contr.sum(3). Saved models are spared, in which such a number was a level."""
    if factor.n_levels is None:
        return
    if factor.reference != factor.n_levels != count:
        raise DataError(f"In {factor.text}: the used rows have {count} levels.")
    if factor.reference == factor.n_levels == count and base:
        raise DataError(
            f"In {factor.text}: R takes {count} for the number of levels, but it is a level too. "
            f"Write contr.treatment for the first level as the reference, or Treatment({count})."
        )


def _check_kind(factor: Expression, seen: Seen, n_used: int) -> None:
    # The user has said of a categorical, too, that it is a factor.
    if factor.coding is None and not seen.orders:
        check_is_factor(factor.text, seen, n_used)
    check_width(len(seen.levels))


def _with_states(formula: Formula, tables: Source[Table], weights: str | None) -> Formula:
    def fold_values(tree: Node, statistic: Callable[..., Any], combine: Callable[..., Any]) -> Any:
        def of_table(table: Table) -> Any:
            with table.place.active():
                return fold_all(starmap(statistic, used_values(table, tree, weights)), combine)

        result = tables.fold(of_table, skipping_none(combine))
        if result is None:
            raise DataError(NO_USABLE_ROWS)
        return result

    def learned(factor: Expression) -> Expression:
        try:
            return replace(factor, tree=learn(factor.tree, fold_values))
        except DataError as error:
            raise DataError(f"In {excerpt(factor.text)}: {error}") from None

    return formula.replacing({factor: learned(factor) for factor in formula.stateful})
