"""An encoding whose levels grow as rows arrive."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.encoding.encoding import (
    Encoding,
    Origins,
    categorical_factors,
    check_large_integers,
    check_levels,
    origins_in,
    scan_levels,
)
from gpureg.data.tables.levels import Seen, positions_in
from gpureg.data.tables.suspect_text import check_is_factor
from gpureg.data.tables.table import Source, Table
from gpureg.errors import DataError, FormulaError, listed
from gpureg.formula.evaluate import learn
from gpureg.formula.expression import Expression
from gpureg.formula.recoding import coefficients_of
from gpureg.formula.terms import Formula, unknown_name


class GrowingEncoding:
    """Learns a chunk's encoding in place of `learn_encoding`, as an extension of the `known` one.

    Afterwards `seen` has the levels of the known rows and the chunk's together.
    """

    def __init__(
        self,
        declared: Mapping[str, tuple[Any, ...]],
        known: Encoding | None,
        seen: tuple[Seen, ...],
    ) -> None:
        self._declared, self._known, self.seen = declared, known, seen

    def categorical(self, formula: Formula) -> list[Expression]:
        """Return the factors whose columns are to be read as labels."""
        columns = {
            factor.tree.value for factor in formula.factors if factor.tree.operation == "column"
        }
        for name in self._declared.keys() - columns:
            raise DataError(f"For levels: {unknown_name(name, sorted(columns), 'the model')}")
        known = {factor.text for factor in self._known.levels} if self._known else set()
        return [
            f
            for f in formula.factors
            if f.text in known or (f.tree.operation == "column" and f.tree.value in self._declared)
        ]

    def __call__(
        self, formula: Formula, first: Table, tables: Source[Table], weights: str | None
    ) -> tuple[Encoding, int | None]:
        formula = _with_fixed_states(formula)
        check_large_integers(formula, first, tables, weights)
        wanted = {*self.categorical(formula), *categorical_factors(formula, first)}
        # Without factors the rows may not be screened yet, and the first pass counts them.
        factors = [f for f in formula.factors if f in wanted]
        found, _, n_complete = scan_levels(factors, tables, weights) if factors else ({}, 0, None)
        for factor, seen in found.items():
            if declared := self._declared.get(factor.tree.value):
                labels = list(seen.levels)
                positions = positions_in(declared, labels)[:-1]
                if -1 in positions:
                    raise DataError(
                        f"{factor.text} has the level {labels[positions.argmin()]!r}, which "
                        "levels= does not list."
                    )
                levels = {declared[at] for at in positions}
                found[factor] = Seen(levels, [declared], {x for x in levels if isinstance(x, str)})
        encoding, seen_here = _encoding(formula, found, origins_in(first)), tuple(found.values())
        if self._known:
            encoding, seen_here = joined(self._known, self.seen, encoding, seen_here)
        self.seen = seen_here
        for factor, seen in zip(encoding.levels, self.seen, strict=True):
            if factor.coding is None:
                check_is_factor(factor.text, seen)
        return encoding, n_complete

    def check_final(self, nobs: int) -> None:
        """Make the checks that wait until all rows are in."""
        assert self._known is not None
        check_levels(
            dict(zip(self._known.levels, self.seen, strict=True)), nobs, self._known.formula
        )
        for (factor, levels), seen in zip(self._known.levels.items(), self.seen, strict=True):
            # The 3 of contr.treatment(3) was given a place as a level, and no row has it.
            if factor.n_levels and not factor.levels and len(levels) > len(seen.levels):
                raise _needs_levels(factor)


def _needs_levels(factor: Expression) -> FormulaError:
    return FormulaError(
        f"{factor.text} depends on the order of all the levels, which an accumulator "
        "learns only at the end. List them in the call, as levels=[...]."
    )


def _with_fixed_states(formula: Formula) -> Formula:
    def fixed(factor: Expression) -> Expression:
        def refuse(*_: object) -> None:
            raise FormulaError(
                f"{factor.text} depends on all the rows, which an accumulator never has. Give it "
                "fixed values: raw=True, center= and scale=, knots= with both bounds, or breaks."
            )

        return replace(factor, tree=learn(factor.tree, refuse))

    for factor in formula.factors:
        by_order = factor.coding in ("helmert", "poly") or factor.position or factor.labels
        if by_order and not factor.levels:
            raise _needs_levels(factor)
    return formula.replacing({factor: fixed(factor) for factor in formula.stateful})


def _encoding(formula: Formula, found: Mapping[Expression, Seen], origins: Origins) -> Encoding:
    def levels_of(factor: Expression, seen: Seen) -> tuple[Any, ...]:
        # A reference level has its place even before a row has it.
        levels = seen.ordered()
        absent = factor.reference is not None and positions_in(levels, [factor.reference])[0] < 0
        return factor.levels or ((*levels, factor.reference) if absent else tuple(levels))

    return Encoding.of(
        formula, {factor: levels_of(factor, seen) for factor, seen in found.items()}, origins
    )


def joined(
    first: Encoding, first_seen: tuple[Seen, ...], second: Encoding, second_seen: tuple[Seen, ...]
) -> tuple[Encoding, tuple[Seen, ...]]:
    """Return the encoding with the levels of both, and the terms in the order of the first."""

    def outline(encoding: Encoding) -> list[str]:
        def described(factor: Expression) -> str:
            text = f"{factor.text} (a factor)" if factor in encoding.levels else factor.text
            return f"{text} (dates)" if factor.tree.value in encoding.dated else text

        formula = encoding.formula
        terms = sorted(":".join(map(described, term)) for term in formula.terms)
        if formula.response and formula.intercept:
            terms.insert(0, "1")
        if formula.response and not formula.from_frame:
            terms.insert(0, formula.response.text)
        return terms

    if outline(first) != outline(second):
        raise DataError(
            f"The model had {listed(outline(first))}, and these rows give "
            f"{listed(outline(second))}."
        )
    for name, is_date in second.origins:
        first.check_origin(name, is_date)
    others = {factor.text: seen for factor, seen in zip(second.levels, second_seen, strict=True)}
    found = {
        factor: seen.copy().merged(others[factor.text].copy())
        for factor, seen in zip(first.levels, first_seen, strict=True)
    }
    encoding = _encoding(first.formula, found, first.origins | second.origins)
    encoding = replace(encoding, dated=first.dated)
    new = {factor.text: levels for factor, levels in encoding.levels.items()}
    for old, old_seen in (first, first_seen), (second, second_seen):
        for (factor, levels), seen in zip(old.levels.items(), old_seen, strict=True):
            _check_same_labels(factor.text, list(seen.levels), levels, new[factor.text])
    return encoding, tuple(found.values())


def _check_same_labels(
    name: str, labels: list[Any], old: tuple[Any, ...], new: tuple[Any, ...]
) -> None:
    """Refuse `new` levels that tell apart what the rows under the `old` ones did not."""
    if old == new:
        return
    moved = positions_in(new, old)[positions_in(old, labels)] != positions_in(new, labels)
    if moved.any():
        raise DataError(
            f"{name} had the label {labels[moved.argmax()]!r}, which was read as a number, and "
            "other rows show that it is text. List the labels in levels=, and start again."
        )


def recoding(old: Encoding, new: Encoding) -> Array:
    """Return the M for which the `new` design is the `old` one times M, on the old rows."""

    def viewpoint(factor: Expression) -> tuple[Array, Array]:
        levels = old.levels[factor]
        if factor.coding in ("helmert", "poly"):
            return np.arange(len(levels)), np.full(len(levels), 1 / len(levels))
        origin = (
            np.full(len(levels), 1 / len(levels))
            if factor.coding == "sum"
            else np.eye(len(levels))[old.baselines[factor]]
        )
        return positions_in(new.levels[factor], levels)[:-1], origin

    constant = [()] if old.formula.intercept else []
    return coefficients_of([*constant, *old.pieces], [*constant, *new.pieces], viewpoint)
