"""A formula as a response, terms and an offset, and how its text becomes these."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from gpureg.errors import FormulaError
from gpureg.formula.expression import Expression
from gpureg.formula.operators import Parser
from gpureg.formula.sides import (
    one_response,
    plain_numbers,
    several_responses,
    split_sides,
    variables_in,
)
from gpureg.formula.text import Protected, unknown_name

__all__ = [
    "Formula",
    "parse_formula",
    "parse_sides",
    "plain_numbers",
    "unknown_name",
    "variables_in",
]


@dataclass(frozen=True)
class Formula:
    """Terms are ordered by degree, and as written within each.

    `repeats` says that a term was left out because it was the response.
    """

    response: Expression | None
    terms: tuple[tuple[Expression, ...], ...]
    intercept: bool
    repeats: bool = False
    # Whether it stands for all the columns of a frame that was passed as X.
    from_frame: bool = False
    # Whether the response may be text.
    labelled: bool = False
    # The sum of its offset() terms, as text.
    offset: str = ""
    # Whether absorbed effects stand in for the intercept: factors are coded as beside one, but
    # there is no column of ones.
    absorbed: bool = False
    # The interactions in which a factor written with ref= has no column for that level, each as
    # the texts of its factors.
    pinned: frozenset[frozenset[str]] = frozenset()

    @cached_property
    def has_trials(self) -> bool:
        """Whether the response is cbind(successes, failures)."""
        return self.response is not None and self.response.tree.operation == "cbind"

    @cached_property
    def factors(self) -> list[Expression]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @cached_property
    def with_response(self) -> list[Expression]:
        return [*self.factors, self.response] if self.response else self.factors

    @cached_property
    def variables(self) -> frozenset[str]:
        """The columns that the terms use."""
        return frozenset(name for factor in self.factors for name in factor.tree.variables)

    @cached_property
    def with_labels(self) -> "Formula":
        """The formula whose response may be text."""
        return replace(self, labelled=True)

    @cached_property
    def stateful(self) -> list[Expression]:
        """The factors, and the response, that have something to learn from the rows."""
        return [factor for factor in self.with_response if factor.tree.states()]

    @cached_property
    def may_skip_gaps(self) -> bool:
        """Whether R could keep a row in which one of the columns is missing."""
        return any(node.may_skip_gaps for each in self.with_response for node in each.tree.walk())

    def spelled(self) -> str | None:
        """Return the formula with its terms written out, or None if it stands for `(X, y)`."""
        if self.from_frame or self.response is None:
            return None

        def shown(factor: Expression) -> str:
            odd = factor.is_column and not factor.text.replace(".", "_").isidentifier()
            return f"`{factor.text}`" if odd else factor.text

        terms = ["0"] * (not self.intercept) + [":".join(map(shown, term)) for term in self.terms]
        return f"{shown(self.response)} ~ {' + '.join(terms) or '1'}"

    def replacing(self, new: Mapping[Expression, Expression]) -> "Formula":
        terms = tuple(tuple(new.get(factor, factor) for factor in term) for term in self.terms)
        response = self.response and new.get(self.response, self.response)
        return replace(self, terms=terms, response=response)


@lru_cache(maxsize=64)
def parse_formula(text: str, names: tuple[str, ...], reserved: tuple[str, ...] = ()) -> Formula:
    """Read a formula over a table's `names`. A dot leaves out the response and `reserved`."""
    left, right = split_sides(text)
    return _formula([one_response(left, frozenset(names))], right, names, reserved)


def parse_sides(
    text: str, names: tuple[str, ...], reserved: tuple[str, ...]
) -> tuple[list[Expression], Formula]:
    """Return the responses of "y1 + y2 ~ x" or "cbind(y1, y2) ~ x", and the first's formula."""
    left, right = split_sides(text)
    responses = several_responses(left, frozenset(names))
    formula = _formula(responses, right, names, reserved)
    if formula.repeats:
        raise FormulaError(
            "A response also stands on the right of the formula. Leave it out there."
        )
    return responses, formula


def _formula(
    responses: list[Expression], right: Protected, names: tuple[str, ...], reserved: tuple[str, ...]
) -> Formula:
    variables = [name for response in responses for name in response.tree.variables]
    taken = {*reserved, *variables}
    parser = Parser(right, names, [name for name in names if name not in taken])
    parser.check_known(variables)
    found = parser.terms()
    terms, offsets = _without_offsets([term for term in found.values() if term])
    trees = {response.tree for response in responses}
    kept = [term for term in terms if len(term) > 1 or term[0].tree not in trees]
    return Formula(
        responses[0],
        tuple(sorted(kept, key=len)),
        frozenset() in found,
        len(kept) < len(terms),
        offset=" + ".join(each.text for each in offsets),
        pinned=frozenset(
            frozenset(factor.text for factor in term)
            for term in kept
            if len(term) > 1
            and any(factor.is_pinned for factor in term)
            and frozenset(term) not in parser.nested
        ),
    )


def _without_offsets(
    terms: list[tuple[Expression, ...]],
) -> tuple[list[tuple[Expression, ...]], list[Expression]]:
    """Return the terms that have coefficients, and the arguments of the offset() terms."""
    kept, offsets = [], []
    for term in terms:
        operations = [factor.tree.operation for factor in term]
        if "cbind" in operations:
            raise FormulaError("cbind() is for the left of the ~. On the right, join terms by +.")
        if "offset" not in operations:
            kept.append(term)
        elif len(term) > 1:
            raise FormulaError("offset() cannot be part of an interaction. Add it with +.")
        else:
            offsets.append(
                plain_numbers(term[0].text.removeprefix("offset"), term[0].tree.variables)
            )
    if len(offsets) > 1:
        offsets = [replace(each, text=f"({each.text})") for each in offsets]
    return kept, offsets
