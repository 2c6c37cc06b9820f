"""What each type of analysis of variance tests, from the factor alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.encoding.encoding import Columns, Encoding, Term
from gpureg.errors import DataError
from gpureg.formula.expression import Expression
from gpureg.formula.recoding import coefficients_of
from gpureg.inference.hypotheses import axes, directions_of
from gpureg.linalg.factor import subset
from gpureg.linalg.solve import Solution, solve


class Comparison(NamedTuple):
    """A term's test: the `directions` that it adds within the model of the columns `within`."""

    term: Term
    directions: Array
    within: Sequence[int]


def comparisons(
    solution: Solution, columns: Columns, encoding: Encoding | None, kind: int
) -> Iterator[Comparison]:
    """Yield each term's test: after the earlier terms, those not containing it, or all others."""
    size, terms = len(columns.names), columns.terms
    entangled = dependent_columns(solution)
    interactions = [term for term in terms if len(term.factors) > 1]
    for number, term in enumerate(terms):
        if kind == 1:
            yield Comparison(term, axes(solution, term.columns), range(term.columns.stop))
            continue
        containing = [other for other in interactions if term.is_within(other)]
        if kind == 3 and encoding is not None and encoding.levels and interactions:
            matrix = _marginal_contrasts(encoding, number)
            if np.count_nonzero(matrix.any(axis=0)) > len(term.columns):
                if matrix[:, entangled].any():
                    raise DataError(
                        f"The type 3 test of {term.name} is undefined, because columns that it "
                        "averages over are aliased, as when a cell is empty. Use type=2."
                    )
                yield Comparison(term, directions_of(solution, matrix)[0], range(size))
                continue
        left_out = {j for other in containing for j in other.columns} if kind == 2 else set()
        within = [j for j in range(size) if j not in left_out] if left_out else range(size)
        if left_out or entangled[term.columns].any():
            others = [j for j in within if j not in term.columns]
            yield Comparison(term, added(solution, others, term.columns), within)
        else:
            rows = solution.inverse[term.columns.start : term.columns.stop, :]
            yield Comparison(term, place_of(rows).xp.linalg.qr(rows.mT)[0], within)


def dependent_columns(solution: Solution) -> Array:
    """Say, on the host, which columns are aliased or help to alias another."""
    if solution.dependence is None:
        return np.zeros(solution.factor.n_columns, dtype=bool)
    return (np.abs(to_host(solution.dependence)) > 1e-8).any(axis=1)


def added(solution: Solution, first: Sequence[int], then: Sequence[int]) -> Array:
    """Return the directions that the columns `then` add to the columns `first`."""
    place, order = place_of(solution.root), [*first, *then]
    roundoff = tuple(solution.roundoff[j] for j in [*order, -1])
    inverse = solve(subset(solution.factor, order), roundoff).inverse
    kept = np.flatnonzero(to_host(place.xp.linalg.diagonal(inverse)))
    steps = place.xp.take(inverse, place.put(kept[kept >= len(first)]), axis=1)
    del inverse
    return solution.coordinates(
        place.xp.take(solution.factor.r, place.put(np.array(order)), axis=1) @ steps
    )


def spanned(solution: Solution, columns: Sequence[int]) -> Array:
    """Return orthonormal directions that span the whitened `columns`."""
    return added(solution, [], columns)


def without(larger: Array, directions: Array) -> Array:
    """Return the part of the span of `larger` that is orthogonal to `directions` within it."""
    xp = place_of(larger).xp
    return (
        larger @ xp.linalg.qr(larger.mT @ directions, mode="complete")[0][:, directions.shape[1] :]
    )


def _marginal_contrasts(encoding: Encoding, number: int) -> Array:
    """Return the restrictions that a term has no effect, averaged equally over other factors.

    They are the term's coefficients under sum coding, written for the coding that was fitted.
    """

    def viewpoint(factor: Expression) -> tuple[Array, Array]:
        count = len(encoding.levels[factor])
        return np.arange(count), np.full(count, 1 / count)

    columns = [*[()] * encoding.formula.intercept, *encoding.pieces]
    matrix = coefficients_of(encoding.term_pieces[number], columns, viewpoint)
    return np.where(np.abs(matrix) > 1e-14, matrix, 0.0)
