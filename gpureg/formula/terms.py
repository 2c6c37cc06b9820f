"""A formula as a response, which is arithmetic, and terms, into which its operators expand."""

import difflib
import keyword
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise

from gpureg.errors import FormulaError, UnknownColumnError, listed
from gpureg.formula.dialect import QUOTED
from gpureg.formula.expression import Expression, column, column_labels, parse_expression
from gpureg.formula.text import Protected, Token, code_token, excerpt, protect, tokenise, unreadable

MOST_TERMS = 20_000
_MOST_PAIRS = 400_000

# A term is its factors in their written order, and is known by their set. The intercept has none.
Terms = dict[frozenset[Expression], tuple[Expression, ...]]
_INTERCEPT: Terms = {frozenset(): ()}
_MARKS = re.compile(rf"{QUOTED}|[][(){{}}~]")
_WORDS = re.compile(rf"`[^`]*`|{QUOTED}|[\w.]+|[{{}}]")
_COMMAS = re.compile(rf"`[^`]*`|{QUOTED}|[][(){{}},]")
_SIGNS = re.compile(rf"`[^`]*`|{QUOTED}|[][(){{}}+-]")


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
    parser = _Parser(right, names, [name for name in names if name not in taken])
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


def plain_numbers(text: str, names: Collection[str] = ()) -> Expression:
    """Read arithmetic that gives one number for each row, from that row alone."""
    expression = _expression(_as_code(text, names), names)
    if expression.coding or expression.tree.states() or expression.tree.operation == "cbind":
        raise FormulaError(
            f"{excerpt(expression.text)} must be plain arithmetic on each row, such as log(t)."
        )
    return expression


def variables_in(text: str) -> tuple[str, ...]:
    """Return the columns that an option's arithmetic uses, or the text if it is none."""
    try:
        return plain_numbers(text, ("pi",)).tree.variables
    except FormulaError:
        return (text,)


def _expression(code: str, names: Collection[str]) -> Expression:
    """Read a factor, in which pi is the number unless it is among the columns' `names`."""
    expression = parse_expression(code)
    if "pi" in expression.tree.variables and "pi" not in names:
        return parse_expression(code, pi=True)
    return expression


def unknown_name(name: str, names: Collection[str], where: str = "The data") -> str:
    """Say that a column is absent, and which one may have been meant."""
    by_lower = {each.lower(): each for each in list(names)[:5000]}
    close = difflib.get_close_matches(name.lower()[:100], by_lower, n=1)
    hint = f"Did you mean {by_lower[close[0]]!r}?" if close else ""
    columns = listed([excerpt(repr(each)) for each in names], 12)
    return f"{where} has no column {excerpt(name)!r}. {hint or f'Its columns are {columns}.'}"


class _Parser:
    """Expands operators as it reads them. From the loosest: + -, then * / %in%, :, and **."""

    def __init__(self, protected: Protected, names: Sequence[str], rest: Sequence[str]) -> None:
        """A dot stands for `rest`."""
        self.tokens = tokenise(protected)[::-1]
        self._protected, self._names, self._known = protected, names, frozenset(names)
        self._rest = rest
        # Terms from / and %in%, which ask for a column within every level.
        self.nested: set[frozenset[Expression]] = set()

    def terms(self) -> Terms:
        return self._sum(dict(_INTERCEPT), "")

    def check_known(self, variables: Iterable[str]) -> None:
        for name in variables:
            if name not in self._known:
                raise UnknownColumnError(unknown_name(name, self._names))

    def _take(self, *kinds: str) -> str | None:
        return self.tokens.pop().text if self.tokens[-1].kind in kinds else None

    def _unexpected(self, wanted: str) -> FormulaError:
        found = self.tokens[-1].text
        where = f"before {excerpt(found)!r}" if found else "at the end"
        return unreadable(self._protected, f"{wanted} is missing {where}")

    def _sum(self, terms: Terms, end: str) -> Terms:
        sign, first = self._take("+", "-") or "+", not terms
        while sign:
            zero = self.tokens[-1] == Token("number", "0") and self._take("number")
            more, adding = _INTERCEPT if zero else self._product(), (sign == "+") != bool(zero)
            if first and not adding:
                raise FormulaError(
                    "The formula has a 0 or a - with nothing before it. Put it outside brackets."
                )
            if adding:
                _join(terms, more.values())
            else:
                for key in more:
                    terms.pop(key, None)
            sign, first = self._take("+", "-") or "", False
        if self._take(end) is None:
            raise self._unexpected("an operator" if self.tokens[-1].kind else "a closing bracket")
        return terms

    def _product(self) -> Terms:
        left = self._interaction()
        while symbol := self._take("*", "/", "%in%"):
            right = self._interaction()
            _check_not_repeated(left, right)
            if symbol == "*":
                left = _join(dict(left), [*right.values(), *_cross(left, right).values()])
            else:
                outer, inner = (left, right) if symbol == "/" else (right, left)
                together = tuple(dict.fromkeys(f for term in outer.values() for f in term))
                within = _cross(_join({}, [together]), inner)
                self.nested.update(within)
                left = _join(outer, within.values())
        return left

    def _interaction(self) -> Terms:
        terms = self._power()
        while self._take(":"):
            right = self._power()
            _check_not_repeated(terms, right)
            terms = _cross(terms, right)
        return terms

    def _power(self) -> Terms:
        base = self._atom()
        return _power(base, self._take("number") or "") if self._take("**") else base

    def _atom(self) -> Terms:
        if self._take("("):
            return self._sum({}, ")")
        if self._take("."):
            return {frozenset([factor]): (factor,) for factor in map(column, self._rest)}
        if number := self._take("number"):
            if number != "1":
                raise FormulaError(f"{excerpt(number)} is not a term. Put arithmetic in I().")
            return dict(_INTERCEPT)
        if (name := self._take("name")) is not None:
            factor = column(name)
        elif code := self._take("code"):
            factor = _expression(code, self._known)
        else:
            raise self._unexpected("a term")
        self.check_known(factor.tree.variables)
        return {frozenset([factor]): (factor,)}


def _join(terms: Terms, more: Iterable[tuple[Expression, ...]]) -> Terms:
    for term in more:
        terms.setdefault(frozenset(term), term)
    return terms


def _check_not_repeated(left: Terms, right: Terms) -> None:
    """Refuse x:x, x * z * x and the like, which look like a square but would leave x as it is."""
    for one, others in ((right, left), (left, right)):
        if len(one) != 1 or len(term := next(iter(one.values()))) != 1:
            continue
        # Dummies and truth values are their own squares.
        is_dummy = term[0].coding or term[0].tree.is_logical
        if others and not is_dummy and all(key | {*term} in others for key in others):
            raise FormulaError(
                f"{excerpt(term[0].text)} is crossed with itself, which adds nothing. For the "
                "square of a column x write I(x**2), or poly(x, 2) for a polynomial."
            )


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


def _power(base: Terms, token: str) -> Terms:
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


def split_sides(text: str) -> tuple[str, Protected]:
    """Return the text on the left of the ~, and that on the right."""
    protected = protect(text)
    tildes = [found.start() for found in _outermost(_MARKS, protected.text) if found[0] == "~"]
    if len(tildes) != 1 or not tildes[0]:
        raise FormulaError(f'A formula looks like "y ~ x + z"; got {excerpt(text)!r}.')
    left, right = protected.text[: tildes[0]], protected.text[tildes[0] + 1 :]
    return protected.restore(left), protected._replace(text=right)


def _outermost(marks: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Return the matches that are outside all brackets."""
    depth, outside = 0, []
    for found in marks.finditer(text):
        if not depth:
            outside.append(found)
        depth += (found[0] in "([{") - (found[0] in ")]}")
    return outside


def several_responses(left: str, names: Collection[str]) -> list[Expression]:
    """Read "y1 + y2" as a list. Anything that could be meant in another way is refused."""
    if bound := _bound_responses(left):
        return _distinct([one_response(part, names) for part in bound], left)
    signs = [found for found in _outermost(_SIGNS, left) if found[0] in "+-"]
    plus = [found.start() for found in signs if found[0] == "+"]
    parts = [left[a + 1 : b].strip() for a, b in pairwise([-1, *plus, len(left)])]
    if (plus and len(plus) < len(signs)) or any(map(_is_ambiguous, parts)):
        raise FormulaError(
            f"In ols_many, + on the left separates responses, so {excerpt(left.strip())} is "
            "ambiguous. Put each response's arithmetic in I()."
        )
    return _distinct([one_response(part, names) for part in parts], left)


def _bound_responses(left: str) -> list[str]:
    """Return the arguments of a left side that is one call of cbind()."""
    left = left.strip()
    if not re.match(r"cbind\s*\(", left) or not left.endswith(")"):
        return []
    if len(_outermost(_SIGNS, left)) > 1:
        return []
    inner = left[left.index("(") + 1 : -1]
    commas = [found.start() for found in _outermost(_COMMAS, inner) if found[0] == ","]
    return [inner[a + 1 : b] for a, b in pairwise([-1, *commas, len(inner)])]


def _distinct(responses: list[Expression], left: str) -> list[Expression]:
    if any(response.tree.operation == "cbind" for response in responses):
        raise FormulaError("In ols_many, one cbind() lists all the responses: cbind(y1, y2) ~ x.")
    if len({response.tree for response in responses}) < len(responses):
        raise FormulaError(f"{excerpt(left.strip())} has the same response twice.")
    return responses


def _is_ambiguous(part: str) -> bool:
    """Say whether an item is only a number, or is a list or a sum in plain brackets."""
    inner = part[1:-1] if part.startswith("(") and len(_outermost(_SIGNS, part)) == 1 else ""
    has_plus = part.endswith(")") and any(found[0] == "+" for found in _outermost(_SIGNS, inner))
    return has_plus or bool(re.fullmatch(r"[0-9.]*", part))


def one_response(left: str, names: Collection[str]) -> Expression:
    name = left.strip()
    if name.isidentifier():
        return column(name)
    code = _as_code(left, names)
    response = _expression(code, names)
    if response.tree.operation == "offset":
        raise FormulaError("offset() belongs on the right of the ~.")
    if response.labels:
        raise FormulaError("A response keeps its own labels. Leave out labels=.")
    if column_labels(response.tree):
        raise FormulaError(f"A response must be one column, and {excerpt(code)} makes several.")
    is_name = (
        response.tree.operation == "column" and not code.startswith("Q(") and not response.coding
    )
    return column(response.tree.value) if is_name else response


def _as_code(left: str, names: Collection[str]) -> str:
    """Return the text as code that is spaced in one way, with odd names in backticks."""

    def spelled(found: re.Match[str]) -> str:
        word = found[0]
        plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in word.split("."))
        if plain or word not in names or re.fullmatch(r"[0-9.]+", word):
            return {"{": "(", "}": ")"}.get(word, word)
        return f"`{word}`"

    protected = protect(_WORDS.sub(spelled, left))
    return code_token(protected, f"({protected.text})").text
