"""Which dummies each term needs for the design to have full rank, and what they are called."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, product
from typing import Any

import numpy as np

from gpureg.backend.place import Array
from gpureg.errors import FormulaError
from gpureg.formula.expression import Expression, column_labels

_MOST_CROSSED = 14
MOST_CONTRASTS = 500
_MARKS = {"treatment": "T.", "sum": "S.", "helmert": "H."}
_DEGREES = {1: ".L", 2: ".Q", 3: ".C"}


@dataclass(frozen=True)
class Part:
    """A factor as one term codes it. `levels` is None for numbers.

    `dropped` is the level that has no column of its own, or None if all have one.
    """

    factor: Expression
    levels: tuple[Any, ...] | None = None
    dropped: int | None = None

    @cached_property
    def width(self) -> int:
        if self.levels is None:
            return len(column_labels(self.factor.tree) or [0])
        return len(self.levels) - (self.dropped is not None)

    @cached_property
    def sums_to_zero(self) -> bool:
        return self.factor.coding == "sum" and self.dropped is not None

    @cached_property
    def is_dense(self) -> bool:
        """Whether its contrasts are other than dummies, and than their differences."""
        return self.factor.coding in ("helmert", "poly") and self.dropped is not None

    def names(self, shown: str) -> list[str]:
        if self.levels is None:
            labels = column_labels(self.factor.tree)
            return [shown] if labels is None else [f"{shown}[{label}]" for label in labels]
        if self.is_dense and self.factor.coding == "poly":
            degrees = range(1, len(self.levels))
            return [f"{shown}[{_DEGREES.get(degree, f'^{degree}')}]" for degree in degrees]
        mark = "" if self.dropped is None else _MARKS[self.factor.coding or "treatment"]
        levels = self.factor.labels or self.levels
        return [f"{shown}[{mark}{level}]" for i, level in enumerate(levels) if i != self.dropped]

    @cached_property
    def column_of_level(self) -> Array:
        """Each level's column, or -1 for the dropped one."""
        columns = np.arange(len(self.levels or ()))
        if self.dropped is None:
            return columns
        return np.where(columns == self.dropped, -1, columns - (columns > self.dropped))

    def contrasts(self) -> Array:
        """Return the columns x levels matrix of the values that each level takes."""
        if self.is_dense:
            return (_polynomials if self.factor.coding == "poly" else _helmert)(self.width + 1)
        matrix = (np.arange(self.width)[:, None] == self.column_of_level).astype(np.float64)
        if self.sums_to_zero:
            matrix[:, self.dropped] = -1
        return matrix


def _helmert(count: int) -> Array:
    """Compare each level with the mean of those before it."""
    columns, levels = np.arange(1.0, count)[:, None], np.arange(count)
    return np.where(levels == columns, columns, 0.0) - (levels < columns)


def _polynomials(count: int) -> Array:
    """Return the orthonormal polynomials on equally spaced levels, but for the constant.

    They are the eigenvectors' entries for their recurrence, which is stable at any degree.
    """
    degrees = np.arange(1.0, count)
    steps = degrees / 2 * np.sqrt((count**2 - degrees**2) / (4 * degrees**2 - 1))
    vectors = np.linalg.eigh(np.diag(steps, -1))[1]
    return (vectors * np.sign(vectors[0]))[1:]


# Columns that are all the products of one column from each part. The first part varies fastest.
Piece = tuple[Part, ...]


def piece_width(piece: Piece) -> int:
    return math.prod(part.width for part in piece)


def piece_names(piece: Piece, shown: Mapping[Expression, str]) -> list[str]:
    each = [part.names(shown[part.factor]) for part in reversed(piece)]
    return [":".join(reversed(names)) for names in product(*each)]


def code_terms(
    terms: Sequence[tuple[Expression, ...]],
    intercept: bool,
    levels: Mapping[Expression, tuple[Any, ...]],
    baselines: Mapping[Expression, int],
    pinned: Collection[frozenset[str]] = (),
    *,
    absorbed: bool = False,
) -> Iterator[list[Piece]]:
    """Yield the pieces of each term. The factors in `levels` are categorical.

    A term spans one subspace for each subset of its categorical factors, made of their contrasts.
    It gets those that no earlier term has spanned.

    In a `pinned` term, a factor with ref= always has its contrasts. If only numbers multiply it,
    the term is then zero at that level. Otherwise it spans what it would have spanned. Beside
    `absorbed` effects all its factors have contrasts, so that what the effects explain of the
    margins leaves the interaction's own columns whole.
    """
    spanned = {frozenset[Expression]()} if intercept or absorbed else set()
    for term in terms:
        numeric = frozenset(factor for factor in term if factor not in levels)
        fresh = sorted(
            (subset for subset in _subspaces(term, levels) if subset not in spanned), key=len
        )
        fixed = frozenset[Expression]()
        if pinned and frozenset(factor.text for factor in term) in pinned:
            fixed = frozenset(factor for factor in term if factor.is_pinned)
            if len(numeric) + 1 == len(term):
                fresh = [subset for subset in fresh if subset >= fixed]
            fixed = frozenset(term) if absorbed else fixed
        spanned.update(fresh)
        yield [
            tuple(
                Part(factor, levels.get(factor), baselines[factor] if factor in reduced else None)
                for factor in term
                if factor in factors
            )
            for factors, reduced in _merged(fresh, numeric, fixed)
        ]


def coding_needs(
    terms: Sequence[tuple[Expression, ...]], intercept: bool, levels: Mapping[Expression, Any]
) -> list[set[int]]:
    """Return, for each term, the earlier ones that its coding relies on to span a part of it."""
    owners = {frozenset[Expression](): -1} if intercept else {}
    return [
        {owners.setdefault(subset, number) for subset in _subspaces(term, levels)} - {number, -1}
        for number, term in enumerate(terms)
    ]


def _subspaces(
    term: tuple[Expression, ...], levels: Mapping[Expression, Any]
) -> Iterator[frozenset[Expression]]:
    categorical = [factor for factor in term if factor in levels]
    if len(categorical) > _MOST_CROSSED:
        raise FormulaError(f"A term crosses too many factors: the limit is {_MOST_CROSSED}.")
    for flags in product((False, True), repeat=len(categorical)):
        yield frozenset(term).difference(compress(categorical, flags))


def _merged(
    subsets: list[frozenset[Expression]],
    numeric: frozenset[Expression],
    fixed: frozenset[Expression],
) -> list[tuple[frozenset[Expression], frozenset[Expression]]]:
    """Return pieces as their factors and those of them that drop a level.

    A piece with a factor's contrasts, and the same piece without that factor, are together the
    piece with all of its dummies. A `fixed` factor keeps its contrasts.
    """
    order: dict[tuple[frozenset[Expression], frozenset[Expression]], int] = {}
    for position, factors in enumerate(subsets):
        reduced = factors - numeric
        while partners := [f for f in reduced - fixed if (factors - {f}, reduced - {f}) in order]:
            first = min(partners, key=lambda f: order[factors - {f}, reduced - {f}])
            reduced -= {first}
            del order[factors - {first}, reduced]
        order[factors, reduced] = position
    return list(order)
