"""The operators on the right of a formula, which expand into terms."""

from collections.abc import Iterable, Sequence

from gpureg.errors import FormulaError, UnknownColumnError
from gpureg.formula.expression import Expression, column, read_factor
from gpureg.formula.text import Protected, Token, excerpt, tokenise, unknown_name, unreadable

MOST_TERMS = 20_000
_MOST_PAIRS = 400_000

# A term is its factors in their written order, and is known by their set. The intercept has none.
Terms = dict[frozenset[Expression], tuple[Expression, ...]]
_INTERCEPT: Terms = {frozenset(): ()}


class Parser:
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
            # R would take the intercept out of the whole model, and patsy only out of the brackets.
            if end and not adding and frozenset() in more:
                raise FormulaError(
                    "To leave out the intercept, put the - 1 or + 0 outside all brackets. For "
                    "arithmetic, write I(x - 1)."
                )
            if adding:
                _join(terms, more.values())
            else:
                _remove(terms, more)
            sign, first = self._take("+", "-") or "", False
        if self._take(end) is None:
            raise self._unexpected("an operator" if self.tokens[-1].kind else "a closing bracket")
        return terms

    def _product(self) -> Terms:
        left = self._interaction()
        while symbol := self._take("*", "/", "%in%"):
            right = self._interaction()
            _check_crossing(left, right)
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
            _check_crossing(terms, right)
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
            factor = read_factor(code, self._known)
        else:
            raise self._unexpected("a term")
        self.check_known(factor.tree.variables)
        return {frozenset([factor]): (factor,)}


def _join(terms: Terms, more: Iterable[tuple[Expression, ...]]) -> Terms:
    for term in more:
        terms.setdefault(frozenset(term), term)
    return terms


def _remove(terms: Terms, unwanted: Terms) -> None:
    def as_in_a_dot(factor: Expression) -> Expression:
        is_name = factor.tree.operation == "column" and not factor.coding
        return column(factor.tree.value) if is_name else factor

    for key in unwanted:
        if any(factor.tree.operation == "offset" for factor in key):
            raise FormulaError("An offset cannot be removed. To subtract x, write + offset(-x).")
        terms.pop(key, None)
        terms.pop(frozenset(map(as_in_a_dot, key)), None)


def _check_crossing(left: Terms, right: Terms) -> None:
    """Refuse 1 / x, x:x, x * z * x and the like, which look like arithmetic but would leave x."""
    if _INTERCEPT in (left, right):
        raise FormulaError(
            "In a formula 1 is the intercept, and crossing it with a term changes nothing. Put "
            "arithmetic in I(), as in I(1 / x)."
        )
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
