"""A formula's operators, expanded into a response and a list of terms."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

from gpureg.errors import FormulaError, listed
from gpureg.formula.evaluate import column_labels
from gpureg.formula.expression import Expression, column, parse_expression
from gpureg.formula.text import ODD_NAMES, Protected, excerpt, protect

MOST_TERMS = 20_000
_MOST_PAIRS = 400_000
_ONE_RESPONSE = "The left of ~ must be one column. Put arithmetic in I(), or use ols_many."

# A term is its factors in their written order, and is known by their set. The intercept has none.
Terms = dict[frozenset[Expression], tuple[Expression, ...]]
_INTERCEPT: Terms = {frozenset(): ()}


@dataclass(frozen=True)
class Formula:
    """Terms are ordered by degree, and as written within each.

    `repeats` says that terms were left out because they held the response.
    """

    response: Expression | None
    terms: tuple[tuple[Expression, ...], ...]
    intercept: bool
    repeats: bool = False
    # Whether it stands for all the columns of a frame that was passed as X.
    from_frame: bool = False
    # Whether the response may be text.
    labelled: bool = False

    @cached_property
    def factors(self) -> list[Expression]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))


@lru_cache(maxsize=64)
def parse_formula(text: str, names: tuple[str, ...], reserved: tuple[str, ...] = ()) -> Formula:
    """Read a formula over a table's `names`. A dot leaves out the response and `reserved`."""
    responses, formula = parse_sides(text, names, reserved)
    if len(responses) > 1:
        raise FormulaError(_ONE_RESPONSE)
    if responses[0].coding:
        raise FormulaError("C() is for predictors. Write the response without it.")
    return formula


def parse_sides(
    text: str, names: tuple[str, ...], reserved: tuple[str, ...]
) -> tuple[list[Expression], Formula]:
    """Return all the responses, and the formula of the first."""
    protected = protect(text)
    tree = _syntax_tree(protected)
    if getattr(getattr(tree, "operator", None), "symbol", "") != "~" or len(tree.args) != 2:
        raise FormulaError(f'A formula looks like "y ~ x + z"; got {excerpt(text)!r}.')
    known = frozenset(names)
    left = _Expander(protected, names, known, ()).expand(tree.args[0]).values()
    if not left or any(len(term) != 1 or column_labels(term[0].tree) for term in left):
        raise FormulaError(_ONE_RESPONSE)
    responses = [term[0] for term in left]
    taken = {*reserved, *(name for response in responses for name in response.tree.variables)}
    rest = tuple(name for name in names if name not in taken)
    right = _Expander(protected, names, known, rest).expand(tree.args[1])
    terms, trees = (
        [term for term in right.values() if term],
        {response.tree for response in responses},
    )
    kept = [term for term in terms if not any(factor.tree in trees for factor in term)]
    return responses, Formula(
        responses[0], tuple(sorted(kept, key=len)), frozenset() in right, len(kept) < len(terms)
    )


def unknown_name(name: str, names: Collection[str], where: str = "The data") -> str:
    """Say that a column is absent, and which one may have been meant."""
    by_lower = {each.lower(): each for each in list(names)[:5000]}
    close = difflib.get_close_matches(name.lower()[:100], by_lower, n=1)
    hint = f"Did you mean {by_lower[close[0]]!r}?" if close else ""
    columns = listed([excerpt(repr(each)) for each in names], 12)
    return f"{where} has no column {excerpt(name)!r}. {hint or f'Its columns are {columns}.'}"


@cache
def _parser() -> Any:
    from formulaic.parser import DefaultFormulaParser

    return DefaultFormulaParser(feature_flags={"twosided"})


def _syntax_tree(protected: Protected) -> Any:
    parser = _parser()
    try:
        return parser.get_ast(protected.text)
    # The parser lets through whatever Python's own raises on the code within a factor.
    except Exception as error:
        reason = protected.restore(str(getattr(error, "msg", error)).partition("\n")[0])
        if isinstance(error, RecursionError | MemoryError):
            reason = "a factor has too many operations in a row"
        shown = excerpt(protected.restore(protected.text))
        raise FormulaError(
            f"Cannot read the formula {shown!r}: {excerpt(reason)} {ODD_NAMES}"
        ) from None


@dataclass(frozen=True)
class _Expander:
    protected: Protected
    names: Sequence[str]
    known: frozenset[str]
    rest: Sequence[str]

    def expand(self, node: Any) -> Terms:
        # A sum of thousands of terms is as deep as it is long, so its spine is walked in a loop.
        spine = []
        while len(getattr(node, "args", ())) == 2:
            spine.append(node)
            node = node.args[0]
        terms = self.leaf(node)
        for step in reversed(spine):
            terms = self.apply(step.operator.symbol, terms, step.args[1])
        return terms

    def leaf(self, node: Any) -> Terms:
        if hasattr(node, "operator"):
            symbol = node.operator.symbol
            if symbol == ".":
                return {frozenset([factor]): (factor,) for factor in map(column, self.rest)}
            if symbol == "+":
                return self.expand(node.args[0])
            raise FormulaError(
                f"The formula has a 0 or a {symbol} with nothing before it. Put it outside "
                "brackets."
            )
        if node.kind.name == "VALUE":
            if node.token == "1":
                return dict(_INTERCEPT)
            raise FormulaError(f"{excerpt(node.token)} is not a term. Put arithmetic in I().")
        if node.kind.name == "NAME":
            factor = column(self.protected.names.get(node.token, node.token))
        else:
            factor = parse_expression(self.protected.restore(node.token))
        for name in factor.tree.variables:
            if name not in self.known:
                raise FormulaError(unknown_name(name, self.names))
        return {frozenset([factor]): (factor,)}

    def apply(self, symbol: str, left: Terms, node: Any) -> Terms:
        if symbol == "**":
            return _power(left, node)
        right = self.expand(node)
        if symbol == "+":
            return _join(left, right.values())
        if symbol == "-":
            for key in right:
                left.pop(key, None)
            return left
        if symbol == ":":
            return _cross(left, right)
        if symbol == "*":
            return _join(dict(left), [*right.values(), *_cross(left, right).values()])
        if symbol in ("/", "in"):
            outer, inner = (left, right) if symbol == "/" else (right, left)
            together = _join({}, [tuple(dict.fromkeys(f for term in outer.values() for f in term))])
            return _join(outer, _cross(together, inner).values())
        raise FormulaError(f"The operator {symbol} is not allowed there.")


def _join(terms: Terms, more: Iterable[tuple[Expression, ...]]) -> Terms:
    for term in more:
        terms.setdefault(frozenset(term), term)
    return terms


def _cross(left: Terms, right: Terms) -> Terms:
    terms: Terms = {}
    if len(left) * len(right) <= _MOST_PAIRS:
        for a in left.values():
            _join(terms, (tuple(dict.fromkeys(a + b)) for b in right.values()))
            if len(terms) > MOST_TERMS:
                break
        else:
            return terms
    raise FormulaError(f"The interactions make too many terms: the limit is {MOST_TERMS:,}.")


def _power(base: Terms, node: Any) -> Terms:
    token = getattr(node, "token", "")
    if not (token.isascii() and token.isdigit() and len(token) < 6 and int(token) > 0):
        raise FormulaError(
            "The right of ** must be a positive whole number. Put arithmetic in I()."
        )
    terms = [term for term in base.values() if term]
    if len(terms) == 1 and int(token) > 1:
        name = excerpt(":".join(factor.text for factor in terms[0]))
        raise FormulaError(
            f"In a formula ** crosses terms, so {name}**{token} would be just {name}. For a power "
            f"write I({name}**{token}), or poly({name}, {token}) for a polynomial."
        )
    result = base
    for _ in range(min(int(token), len(base)) - 1):
        result = _cross(result, base)
    return result
