"""A formula with all that it has learned, and the columns that follow from that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse, groupby
from typing import Any

from gpureg.backend.kernels.block import Layout
from gpureg.backend.place import UNIT_ROUNDOFF, roundoff
from gpureg.data.encoding.columns import INTERCEPT, Columns, Term, check_width
from gpureg.data.encoding.scope import numbers_in
from gpureg.data.tables.levels import positions_in
from gpureg.data.tables.table import Table
from gpureg.errors import DataError, FormulaError, listed
from gpureg.formula.coding import Piece, code_terms, piece_names, piece_width
from gpureg.formula.expression import Expression
from gpureg.formula.terms import Formula
from gpureg.formula.text import excerpt

# Up to this many dummies are quicker written out than kept as codes.
MOST_DENSE_DUMMIES = 8


@dataclass(frozen=True, eq=False)
class Encoding:
    """`levels` has the categorical factors, and `dated` the columns that were counted in days."""

    formula: Formula
    levels: Mapping[Expression, tuple[Any, ...]] = field(default_factory=dict)
    dated: frozenset[str] = frozenset()

    @cached_property
    def baselines(self) -> dict[Expression, int]:
        """For each categorical factor, the level that has no column where one is dropped."""
        return {factor: baseline(factor, levels) for factor, levels in self.levels.items()}

    @cached_property
    def term_pieces(self) -> list[list[Piece]]:
        terms, intercept = self.formula.terms, self.formula.intercept
        pieces, width = [], 0
        for own in code_terms(terms, intercept, self.levels, self.baselines):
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
        flags = [False] * self.formula.intercept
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
    def _stored(self) -> list[str | None]:
        """For each column of Z, the input that it is, or None if it is computed."""
        stored: list[str | None] = [None] * self.formula.intercept
        for piece in self.pieces:
            stored += (
                [piece[0].factor.tree.value] if _is_plain(piece) else [None] * piece_width(piece)
            )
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

        shown = {factor: show(factor) for factor in self.formula.factors}
        names, terms = [INTERCEPT] * self.formula.intercept, []
        for term, pieces in zip(self.formula.terms, self.term_pieces, strict=True):
            start, parts = len(names), [shown[factor] for factor in term]
            names += [name for piece in pieces for name in piece_names(piece, shown)]
            terms.append(Term(":".join(parts), range(start, len(names)), frozenset(parts)))
        return tuple(names), tuple(terms)


def baseline(factor: Expression, levels: tuple[Any, ...]) -> int:
    if factor.reference is None:
        return len(levels) - 1 if factor.coding == "sum" else 0
    position = int(positions_in(levels, (factor.reference,))[0])
    if position < 0:
        known = listed([excerpt(repr(level)) for level in levels])
        raise DataError(
            f"In {factor.text}: no used row has the reference level. The levels are {known}."
        )
    return position


def _is_plain(piece: Piece) -> bool:
    return (
        len(piece) == 1 and piece[0].levels is None and piece[0].factor.tree.operation == "column"
    )


def _is_coded(piece: Piece) -> bool:
    sparse = all(
        part.width == 1 if part.levels is None else not part.sums_to_zero for part in piece
    )
    return sparse and piece_width(piece) > MOST_DENSE_DUMMIES
