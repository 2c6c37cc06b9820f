"""Sums and extremes of the response, from which a family checks it and starts its fit."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass, downloaded
from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.kernels.rowwise import Totals as RowTotals
from gpureg.backend.place import HOST, Array, namespace, to_host
from gpureg.data.design.design import Design
from gpureg.errors import DataError


class Survey(NamedTuple):
    """Weighted sums of 1, of y, of the offset and of the family's `own` terms, and y's range.

    `magnitudes` has the size of a sum of each design column, which one extreme value dominates.
    """

    weight: float
    y: float
    offset: float
    own: tuple[float, ...]
    lowest: float
    highest: float
    has_fractions: bool
    magnitudes: Array

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, (self.weight, self.y, self.offset, *self.own, self.lowest)))


class Terms(NamedTuple):
    """Elementwise expressions of the rows, whose sums and maxima a pass is to find."""

    sums: tuple[Array, ...]
    maxima: tuple[Array, ...] = ()


class Vectors(NamedTuple):
    """The vectors of a block. A row without weight counts in nothing, whatever it holds."""

    y: Array
    weights: Array | None
    offset: Array | None
    frequencies: Array | None = None
    trials: Array | None = None

    @property
    def copies(self) -> Array:
        return 0 * self.y + 1 if self.frequencies is None else self.frequencies

    def used(self, values: Array, otherwise: float) -> Array:
        if self.weights is None:
            return values
        return namespace(values).where(self.weights > 0, values, otherwise)

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * self.used(values, 0.0)


def survey_of(
    design: Design, own_terms: Callable[[Array], tuple[Array, ...]]
) -> tuple[Design, Survey]:
    """Make the first pass. Any missing value shows in it, so it also confirms the predictors."""
    totals_of, kernels = _totals_of(design, partial(_first_terms, own_terms)), design.kernels
    zeros = design.place.zeros(design.columns.layout.n_columns + 1)

    def work(block: Block) -> tuple[Any, ...]:
        return totals_of(block), kernels.mark_sums(block, zeros), block.n_rows

    design, found = design.counted(Pass(work, row_cells=0, streaming=True))
    totals, sums, n_kept = found if design.place is HOST else downloaded(found)
    design.confirm(is_finite=bool(np.isfinite(sums).all()))
    (weight, y, offset, *own), (below, highest, inside) = _on_host(totals)
    survey = Survey(weight, y, offset, (*own,), 0.0 - below, highest, inside > 0, abs(sums[:-1]))
    return design._replace(n_kept=n_kept, is_screened=True), survey


def _first_terms(own_terms: Callable[[Array], tuple[Array, ...]], rows: Vectors) -> Terms:
    """Give the maxima of -y and y, and one that is positive if some y lies between 0 and 1.

    A negative weight, and a NaN in y or the weights, make a sum NaN.
    """
    y, xp = rows.y, namespace(rows.y)
    zero = 0 * y
    return Terms(
        (
            zero + (1 if rows.weights is None else xp.sqrt(rows.weights) ** 2),
            rows.weighted(y),
            zero if rows.offset is None else rows.weighted(rows.offset),
            *map(rows.weighted, own_terms(y)),
        ),
        (rows.used(-y, -math.inf), rows.used(y, -math.inf), rows.used(xp.minimum(y, 1 - y), 0.0)),
    )


def refuse_outside(
    design: Design, is_outside: Callable[[Array], Array], holds: str, rule: str,
    error: type[DataError] = DataError,
) -> None:  # fmt: skip
    """Raise at the first row with weight whose response `is_outside`."""

    def work(block: Block) -> list[tuple[int, float]]:
        y = block.place.float64(block.response)
        rows = np.flatnonzero(to_host(is_outside(y) & (block.row_weights() > 0)))[:1]
        return [(int(block.row_numbers()[int(i)]), float(y[int(i)])) for i in rows]

    for row, value in design.reduce(Pass(work, lambda first, second: first or second)):
        name = design.columns.response
        raise error(f"{name} {holds} {value:g} in row {row:,} (counting from 0). {rule}")


def reduce_terms(design: Design, terms: Callable[[Vectors], Terms]) -> Terms:
    """Reduce each of the terms over all rows, to a float."""
    return _on_host(design.reduce(Pass(_totals_of(design, terms), row_cells=0, streaming=True)))


def _totals_of(design: Design, terms: Callable[[Vectors], Terms]) -> Callable[[Block], RowTotals]:
    def function(row: Row) -> Outputs:
        vectors = Vectors(row.response, row.weights, row.offset, row.frequencies, row.trials)
        return Outputs(None, None, *terms(vectors))

    return partial(design.kernels.totals, function=function)


def _on_host(totals: RowTotals) -> Terms:
    values = totals.on_host()
    return Terms(tuple(values[: totals.n_sums]), tuple(values[totals.n_sums :]))
