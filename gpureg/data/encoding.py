"""A formula with all that it has learned, and how it turns a table's rows into blocks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np

from gpureg.backend.block import Block, Coded, Layout
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, Place, roundoff
from gpureg.data.chunk import Chunk
from gpureg.data.columns import INTERCEPT, Columns, Term, check_width
from gpureg.data.levels import counts_of, positions_in
from gpureg.data.scope import TableRows, labels_in, numbers_in, used_rows
from gpureg.data.screening import Input, RowMask
from gpureg.data.table import Keys, Numbers, Table, is_blank
from gpureg.errors import DataError, FormulaError, listed
from gpureg.formula.coding import Part, Piece, code_terms, piece_names, piece_width
from gpureg.formula.evaluate import evaluate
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
        terms = self.formula.terms
        pieces = list(code_terms(terms, self.formula.intercept, self.levels, self.baselines))
        width = sum(piece_width(piece) for each in pieces for piece in each)
        # A term for each of many columns is for the fitter to judge, but a blow-up is refused now.
        if width > 2 * len(terms):
            check_width(width + self.formula.intercept)
        return pieces

    @property
    def term_widths(self) -> list[int]:
        return [sum(map(piece_width, pieces)) for pieces in self.term_pieces]

    @cached_property
    def pieces(self) -> list[Piece]:
        return [piece for each in self.term_pieces for piece in each]

    @cached_property
    def layout(self) -> Layout:
        position, coded = int(self.formula.intercept), []
        for piece in self.pieces:
            start, position = position, position + piece_width(piece)
            if _is_coded(piece):
                coded.append(slice(start, position))
        return Layout(position, self.formula.intercept, tuple(coded))

    def columns(self, table: Table, *, fitting: bool) -> Columns:
        """Name the columns. `table` shows the dtypes."""
        names, terms = self.named()

        def error(factor: Expression | None) -> float:
            plain = (
                factor is not None
                and factor.tree.operation == "column"
                and factor not in self.levels
            )
            return (
                roundoff(numbers_in(table, factor.tree.value).values)
                if factor and plain
                else UNIT_ROUNDOFF
            )

        errors = [UNIT_ROUNDOFF] * self.formula.intercept
        for piece in self.pieces:
            errors += [error(piece[0].factor if _is_plain(piece) else None)] * piece_width(piece)
        response = self.formula.response if fitting else None
        return Columns(
            names,
            self.layout,
            (*errors, error(response)),
            response.text if response else "y",
            terms,
        )

    def named(self) -> tuple[tuple[str, ...], tuple[Term, ...]]:
        """Return the columns' names and the terms. Odd names get backticks if two would clash."""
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

    def chunk(self, table: Table, keys: Keys, place: Place, *, fitting: bool) -> Chunk:
        """Bind the encoding to a table, whose mask must be set if it has labels."""
        for name, column in table.columns.items():
            is_dated = getattr(column, "kind", None) == "days"
            if (
                is_dated != (name in self.dated)
                and isinstance(column, Numbers)
                and not is_blank(column)
            ):
                was, now = ("numbers", "dates") if is_dated else ("dates", "numbers")
                raise DataError(f"Column {name!r} held {was}, but now holds {now}.")
        with table.place.active():
            factors = {}
            for factor in (f for f in self.levels if fitting or f != self.formula.response):
                factors[factor], table = self._matched(
                    factor, table, keys.weights if fitting else None
                )
            reader = _Reader(self, table, keys, factors, self.formula.response if fitting else None)
        return Chunk(
            table.n_rows, self.layout, table.place, place, reader.read, reader.inputs, reader.views,
            table.start, table.left_out, table, keys,
        )  # fmt: skip

    def _matched(
        self, factor: Expression, table: Table, weights: str | None
    ) -> tuple[tuple[Array, Array], Table]:
        """Return a factor's codes, and the level that each code stands for.

        A row of weight 0 may have a level that the fit lacks. It is then left out.
        """
        column, levels = labels_in(table, factor), self.levels[factor]
        positions = positions_in(levels, column.levels)
        if -1 in positions[:-1]:
            place, everything = table.place, slice(0, table.n_rows)
            used = used_rows(table, weights, everything)
            unseen = (positions[:-1] < 0) & (
                counts_of(column, None if used is None else place.float64(used)) > 0
            )
            if unseen.any():
                raise DataError(
                    f"{factor.text} has the level "
                    f"{excerpt(repr(column.levels[unseen.argmax()]))}, which "
                    "the model does not. Its levels are "
                    f"{listed([excerpt(repr(x)) for x in levels])}."
                )
            unknown = RowMask.of(positions[HOST.put(column.codes)] < 0)
            table = table._replace(
                left_out=unknown.either(table.left_out) if unknown else table.left_out
            )
        return (column.codes, positions), table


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


class _Reader:
    """Makes the blocks of one table. Whatever does not depend on the rows is done once, here."""

    def __init__(
        self,
        encoding: Encoding,
        table: Table,
        keys: Keys,
        factors: Mapping[Expression, tuple[Array, Array]],
        response: Expression | None,
    ) -> None:
        self._layout, self._table, self._keys = encoding.layout, table, keys
        self._factors, self._response = factors, response
        numeric = [factor for factor in encoding.formula.factors if factor not in factors]
        self._computed = [f for f in (*numeric, response) if f and f.tree.operation != "column"]
        self._dense: list[Callable[[TableRows], Array]] = []
        self._coded = [self._coded_piece(piece) for piece in encoding.pieces if _is_coded(piece)]
        self.views = (table.place is HOST or table.place.is_cupy) and not self._coded
        for plain, pieces in groupby((p for p in encoding.pieces if not _is_coded(p)), _is_plain):
            if not plain:
                self._dense += map(self._dense_piece, pieces)
                self.views = False
                continue
            vectors = [numbers_in(table, piece[0].factor.tree.value).values for piece in pieces]
            for matrix in _side_by_side(vectors):
                self._dense.append(partial(_rows_of, matrix))
                self.views = self.views and matrix.dtype.char in "df"

    def read(self, rows: slice) -> Block:
        scope, (weights, offset, _) = TableRows(self._table, rows), self._keys
        return Block(
            scope.place,
            self._layout,
            len(range(*rows.indices(self._table.n_rows))),
            tuple([piece(scope) for piece in self._dense]),
            tuple([piece(scope) for piece in self._coded]),
            response=None if self._response is None else self._response_in(scope, self._response),
            weights=None if weights is None else scope.stored(weights),
            offset=None if offset is None else scope.stored(offset),
            start=self._table.start + rows.start,
        )

    def _response_in(self, scope: TableRows, response: Expression) -> Array:
        if response not in self._factors:
            return scope.values(response.tree)
        codes, positions = self._factors[response]
        return scope.place.xp.take(scope.place.put(positions), codes[scope.rows])

    def inputs(self, rows: slice) -> list[Input]:
        scope = TableRows(self._table, rows)
        values = ((factor.text, evaluate(factor.tree, scope)) for factor in self._computed)
        computed = [Input(text, v.mT if v.ndim > 1 else v, computed=True) for text, v in values]
        return scope.inputs(self._keys.weights) + computed

    def _dense_part(self, part: Part) -> Callable[[TableRows], Array]:
        """Return the function that gives a part as columns x rows, so that loops run along rows."""
        place = self._table.place
        if part.levels is None:

            def numbers(scope: TableRows) -> Array:
                values = evaluate(part.factor.tree, scope)
                return values if values.ndim > 1 else values[None, :]

            return numbers
        codes, positions = self._factors[part.factor]
        contrasts = place.put(np.ascontiguousarray(part.contrasts()[:, positions]))
        return lambda scope: place.xp.take(contrasts, codes[scope.rows], axis=1)

    def _dense_piece(self, piece: Piece) -> Callable[[TableRows], Array]:
        xp, (first, *others) = self._table.place.xp, map(self._dense_part, piece)

        def columns(scope: TableRows) -> Array:
            product = first(scope)
            for other in others:
                product = other(scope)[:, None, :] * product[None, :, :]
                product = xp.reshape(
                    product, (product.shape[0] * product.shape[1], product.shape[2])
                )
            return product.mT

        return columns

    def _coded_piece(self, piece: Piece) -> Callable[[TableRows], Coded]:
        place, width = self._table.place, piece_width(piece)
        lookups, stride = [], 1
        for part in piece:
            if part.levels is not None:
                codes, positions = self._factors[part.factor]
                columns = part.column_of_level()[positions]
                steps = np.where(columns < 0, width, columns * stride).astype(np.int32)
                lookups.append((codes, place.put(steps)))
                stride *= part.width
        trees = [part.factor.tree for part in piece if part.levels is None]

        def coded(scope: TableRows) -> Coded:
            first, *others = (place.xp.take(steps, codes[scope.rows]) for codes, steps in lookups)
            codes = place.xp.minimum(sum(others, first), width) if others else first
            values = [place.xp.reshape(evaluate(tree, scope), (-1,)) for tree in trees]
            return Coded(codes, math.prod(values[1:], start=values[0]) if values else None)

        return coded


def _rows_of(matrix: Array, scope: TableRows) -> Array:
    return matrix[scope.rows, :]


def _side_by_side(vectors: list[Array]) -> list[Array]:
    """Return the vectors as matrices. Those at equal steps in one allocation share a view.

    pandas stores its columns so, and one wide piece costs less per block than many narrow ones.
    """
    if not isinstance(vectors[0], np.ndarray) or len(vectors[0]) < 10_000:
        return [vector[:, None] for vector in vectors]
    matrices = []
    for _, group in groupby(
        vectors, lambda v: (id(v if v.base is None else v.base), v.dtype, v.strides)
    ):
        run = list(group)
        steps = np.diff([vector.ctypes.data for vector in run])
        start = 0
        while start < len(run):
            count = 1 + len(next((list(same) for _, same in groupby(steps[start:])), []))
            strides = (*run[start].strides, int(steps[start]) if count > 1 else 0)
            matrices.append(
                np.lib.stride_tricks.as_strided(
                    run[start], (len(run[0]), count), strides, writeable=False
                )
            )
            start += count
    return matrices
