"""How an encoding turns a table's rows into blocks."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block, Coded, copied_cells
from gpureg.backend.kernels.resident import Whole
from gpureg.backend.place import Array, Place, namespace
from gpureg.data.design.chunk import Chunk
from gpureg.data.encoding.encoding import Encoding
from gpureg.data.encoding.scope import (
    FREQUENCIES,
    TRIALS,
    TableRows,
    labels_in,
    numbers_in,
    used_rows,
)
from gpureg.data.tables.levels import counts_of, positions_in
from gpureg.data.tables.screening import Input, RowMask
from gpureg.data.tables.table import Keys, Numbers, Table, is_blank
from gpureg.errors import DataError, listed
from gpureg.formula.coding import Part, Piece, piece_width
from gpureg.formula.evaluate import evaluate
from gpureg.formula.expression import Expression
from gpureg.formula.text import excerpt


def encoded(
    encoding: Encoding,
    table: Table,
    keys: Keys,
    place: Place,
    *,
    fitting: bool,
    whole: Whole | None = None,
    unseen: str = "raise",
) -> Chunk:
    """Bind an encoding to a table, whose mask must be set if it has labels."""
    for name, column in table.columns.items():
        if isinstance(column, Numbers):
            is_dated = column.kind == "days"
            if is_dated != (name in encoding.dated) and not is_blank(column):
                was, now = ("numbers", "dates") if is_dated else ("dates", "numbers")
                raise DataError(f"Column {name!r} held {was}, but now holds {now}.")
            if is_dated and (name, column.is_date) not in encoding.origins and not is_blank(column):
                encoding.check_origin(name, column.is_date)
    response, factors = encoding.formula.response, {}
    with table.place.current():
        for factor, levels in encoding.levels.items():
            if fitting or factor != response:
                factors[factor], table = _matched(
                    factor,
                    levels,
                    table,
                    keys.weights if fitting else None,
                    None if fitting else unseen,
                )
        reader = _Reader(encoding, table, keys, factors, response if fitting else None)
    return Chunk(
        table.n_rows, encoding.layout, table.place, place, reader.read, reader.inputs,
        reader.copied, table.start, table.left_out, table, keys,
    ).kept_at_place(whole)  # fmt: skip


def _matched(
    factor: Expression,
    levels: tuple[Any, ...],
    table: Table,
    weights: str | None,
    unseen: str | None,
) -> tuple[tuple[Array, Array], Table]:
    """Return a factor's codes, and the level that each code stands for.

    A row of weight 0 may have a level that the fit lacks. It is then left out, and so is a new
    row with such a level if `unseen` is "nan". That is None for the fitted rows.
    """
    column = labels_in(table, factor, weights)
    positions = positions_in(levels, column.levels)
    if -1 in positions[:-1]:
        used = used_rows(table, weights, slice(0, table.n_rows))
        counts = counts_of(column, used)
        if unseen != "nan" and (absent := (positions[:-1] < 0) & (counts > 0)).any():
            level, known = column.levels[absent.argmax()], [excerpt(repr(x)) for x in levels]
            remedy = ' Pass unseen="nan" to predict NaN for such rows.' if unseen else ""
            raise DataError(
                f"{factor.text} has the level {excerpt(repr(level))}, which the model does not. "
                f"Its levels are {listed(known)}.{remedy}"
            )
        if unknown := RowMask.of(table.place.xp.take(table.place.put(positions < 0), column.codes)):
            table = table._replace(left_out=unknown.either(table.left_out))
    return (column.codes, positions), table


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
        self._computed = [
            factor
            for factor in (*encoding.formula.factors, response)
            if factor and factor.tree.operation != "column" and factor not in factors
        ]
        self._dense: list[Callable[[TableRows], list[Array]]] = []
        self._coded = [self._coded_piece(piece) for piece in encoding.coded_pieces]
        self.copied = encoding.computed_cells + (response in (*self._computed, *factors))
        for plain, pieces in encoding.dense_runs:
            if not plain:
                self._dense += map(self._dense_piece, pieces)
                continue
            vectors = [numbers_in(table, piece[0].factor.tree.value).values for piece in pieces]
            matrices = _side_by_side(vectors)
            self._dense.append(partial(_rows_of, matrices))
            self.copied += sum(map(copied_cells, matrices))

    def read(self, rows: slice) -> Block:
        table, (weights, offset, _) = self._table, self._keys
        scope, columns = TableRows(table, rows), table.columns
        return Block(
            table.place,
            self._layout,
            len(range(table.n_rows)[rows]),
            tuple([piece for run in self._dense for piece in run(scope)]),
            tuple([piece(scope) for piece in self._coded]),
            response=None if self._response is None else self._response_in(scope, self._response),
            weights=None if weights is None else scope.stored(weights),
            offset=None if offset is None else scope.stored(offset),
            start=table.start + rows.start,
            frequencies=scope.stored(FREQUENCIES) if FREQUENCIES in columns else None,
            trials=scope.stored(TRIALS) if TRIALS in columns else None,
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
        """Return the function that gives a part as a vector, or as columns x rows."""
        place = self._table.place
        if part.levels is None:
            return partial(evaluate, part.factor.tree)
        codes, positions = self._factors[part.factor]
        if part.is_dense:
            table = place.asarray(part.contrasts()[:, positions])
            return lambda scope: place.xp.take(table, codes[scope.rows], axis=1)
        columns = place.asarray(part.column_of_level[positions])
        steps = place.asarray(np.arange(part.width)[:, None])

        def dummies(scope: TableRows) -> Array:
            # A table of every level's contrasts would grow with the square of the levels.
            own = place.xp.take(columns, codes[scope.rows])
            ones = place.float64(own == steps)
            return ones - place.float64(own < 0) if part.sums_to_zero else ones

        return dummies

    def _dense_piece(self, piece: Piece) -> Callable[[TableRows], list[Array]]:
        parts = list(map(self._dense_part, piece))
        return lambda scope: [crossed_columns([part(scope) for part in parts]).mT]

    def _coded_piece(self, piece: Piece) -> Callable[[TableRows], Coded]:
        place, width = self._table.place, piece_width(piece)
        lookups, stride = [], 1
        for part in piece:
            if part.levels is not None:
                codes, positions = self._factors[part.factor]
                columns = part.column_of_level[positions]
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


def crossed_columns(parts: list[Array]) -> Array:
    """Return all products of one column from each part. The first part varies fastest."""
    product, *others = (part if part.ndim > 1 else part[None, :] for part in parts)
    for other in others:
        shape = other.shape[0] * product.shape[0], product.shape[1]
        product = namespace(product).reshape(other[:, None, :] * product[None, :, :], shape)
    return product


def _rows_of(matrices: list[Array], scope: TableRows) -> list[Array]:
    return list(map(itemgetter((scope.rows, ...)), matrices))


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
