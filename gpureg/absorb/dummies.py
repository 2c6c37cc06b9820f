"""The matrix D of all the effects' dummies, held as a code for each row and effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels import jit
from gpureg.backend.kernels.levels import PORTABLE, LevelKernels, Term, product
from gpureg.backend.place import HOST, Array, Place
from gpureg.data.design.design import Design

# Within a level, a slope that the earlier ones explain to this share of its squares is redundant.
_REDUNDANT = 1e-13
# Absorbing a cell takes about as long as the cross-products of so many.
_CELL_WORK = 30


class Codes(NamedTuple):
    """One effect on every row of the input. Rows that are left out have a level of their own.

    That level comes last, and is counted in `size`. Each slope is measured from a value that it
    takes in the row's level, so that it is exactly 0 where it does not vary.
    """

    codes: Array
    size: int
    slopes: tuple[Array, ...] = ()

    @property
    def n_dummies(self) -> int:
        return self.size * (1 + len(self.slopes))

    def terms(self, start: int = 0) -> list[Term]:
        return [
            Term(self.codes, values, start + k * self.size, self.size)
            for k, values in enumerate((None, *self.slopes))
        ]

    def moved(self, place: Place) -> "Codes":
        return Codes(place.put(self.codes), self.size, tuple(map(place.put, self.slopes)))


@dataclass(frozen=True, eq=False)
class Dummies:
    """In a table the largest effect comes first, since that is the one that is eliminated."""

    effects: tuple[Codes, ...]
    place: Place
    kernels: LevelKernels

    def __reduce__(self) -> tuple[Any, ...]:
        return Dummies, (self.effects, self.place, self.kernels)

    @property
    def n_rows(self) -> int:
        return int(self.effects[0].codes.shape[0])

    @cached_property
    def order(self) -> list[int]:
        return sorted(range(len(self.effects)), key=lambda e: -self.effects[e].n_dummies)

    @cached_property
    def spans(self) -> list[slice]:
        """Each effect's rows of a table."""
        stops = np.cumsum([self.effects[e].n_dummies for e in self.order]).tolist()
        spans = dict(zip(self.order, map(slice, [0, *stops], stops), strict=False))
        return [spans[e] for e in range(len(self.effects))]

    @cached_property
    def size(self) -> int:
        return sum(effect.n_dummies for effect in self.effects)

    @cached_property
    def terms(self) -> list[Term]:
        return [term for e in self.order for term in self.effects[e].terms(self.spans[e].start)]

    @property
    def first(self) -> list[Term]:
        return self.effects[self.order[0]].terms()

    @property
    def others(self) -> list[Term]:
        """The other effects' terms, in a table of their own."""
        shift = self.spans[self.order[0]].stop
        return [term._replace(start=term.start - shift) for term in self.terms[len(self.first) :]]

    @cached_property
    def sweeper(self) -> Any:
        return self.kernels.sweeper(self.first, self.others)

    def of_rows(self, rows: slice | Array) -> list[Term]:
        return [term.of_rows(rows) for term in self.terms]

    def only(self, chosen: Sequence[int]) -> "Dummies":
        return Dummies(tuple(self.effects[e] for e in chosen), self.place, self.kernels)

    def clear_left_out(self, table: Array) -> None:
        """The rows that are left out may hold anything, and so may their sums."""
        for term in self.terms:
            table[term.span.stop - 1, :] = 0.0

    def squares(self, weights: Array | None) -> Array:
        """Return the diagonal of D2' W D2, which is that of the effects that are not eliminated."""
        factors = (product(product(term.values, term.values), weights) for term in self.others)
        pairs = zip(self.others, factors, strict=True)
        each = [self.kernels.totals(term.codes, term.size, own) for term, own in pairs]
        for own in each:
            own[-1] = 0.0
        return self.place.xp.concat(each)

    def level_inverses(self, weights: Array | None) -> list[Array]:
        """Return the inverse of each level's cross-products, as (q, q, levels) for each effect."""
        return [self._inverses(effect, weights) for effect in self.effects]

    def _inverses(self, effect: Codes, weights: Array | None) -> Array:
        xp, vectors = self.place.xp, (None, *effect.slopes)
        count = len(vectors)
        cells: dict[tuple[int, int], Array] = {}
        for i in range(count):
            for j in range(i + 1):
                factors = product(product(vectors[i], vectors[j]), weights)
                cells[i, j] = cells[j, i] = self.kernels.totals(effect.codes, effect.size, factors)
                cells[i, j][-1] = 0.0
        # Gauss-Jordan elimination on all levels at once. A redundant slope gets zeros.
        least = [_REDUNDANT * cells[k, k] for k in range(count)]
        for k in range(count):
            pivot = xp.where(cells[k, k] > least[k], 1 / cells[k, k], 0.0)
            rest = [i for i in range(count) if i != k]
            cells |= {
                (i, j): cells[i, j] - cells[i, k] * cells[k, j] * pivot for i in rest for j in rest
            }
            for i in rest:
                cells[i, k], cells[k, i] = -cells[i, k] * pivot, cells[k, i] * pivot
            cells[k, k] = pivot
        flat = xp.stack([cells[i, j] for i in range(count) for j in range(count)])
        return xp.reshape(flat, (count, count, effect.size))


def choose_level_kernels(design: Design, effects: Sequence[Codes]) -> LevelKernels:
    if design.place is not HOST:
        return PORTABLE
    cells = len(effects[0].codes) * (design.columns.layout.n_columns + 1) * len(effects)
    slopes = sorted(len(effect.slopes) for effect in effects)
    module = "gpureg.backend.kernels.levels_on_numba"
    compiled = jit.for_cells(module, *slopes, cells=cells * _CELL_WORK, by_dask=design.by_dask)
    return compiled.NUMBA if compiled else PORTABLE
