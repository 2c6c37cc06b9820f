"""Python's syntax tree of some arithmetic, checked and turned into nodes."""

import ast
import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from gpureg.formula.arguments import CONSTANTS, MOST_ITEMS, TRUTHS, Arguments, dotted, is_text
from gpureg.formula.functions import BINARY, UNARY
from gpureg.formula.nodes import MEMBERSHIP, Node
from gpureg.formula.text import Protected, excerpt
from gpureg.formula.transforms import SUMMARIES, TRANSFORMS

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.FloorDiv: "//",
    ast.Mod: "%", ast.BitAnd: "&", ast.BitOr: "|", ast.And: "&", ast.Or: "|", ast.Lt: "<",
    ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
    ast.USub: "negative", ast.UAdd: "I", ast.Not: "not", ast.Invert: "not",
}  # fmt: skip
_PI = ("np.pi", "numpy.pi", "math.pi")
_SYNONYMS = {
    "ceiling": "ceil", "as_numeric": "I", "as_double": "I", "as_integer": "trunc", "pow": "power",
    "pmin": "minimum", "pmax": "maximum", "where": "ifelse", "if_else": "ifelse",
    "absolute": "abs", "logit": "qlogis", "expit": "plogis",
}  # fmt: skip
FACTORS = (
    "C", "factor", "as_factor", "ordered", "as_ordered", "relevel", "droplevels", "interaction",
)  # fmt: skip
_HINTS = {
    "unclass": "For the scores of a factor's levels, make a column of numbers first.",
    "paste": "For the cells of two factors, write interaction(a, b).",
    "rcs": "For a restricted cubic spline, write ns(x, df=4).",
    "Surv": "For rates, fit the events with family='poisson' and offset(log(time)).",
    "is_na": "Rows with a missing value are dropped, so make that column first.",
    "as_character": "Write factor(x).",
    "i": "Write x:C(g, ref=level).",
    "s": "For a smooth curve of fixed size, write ns(x, df=4).",
    "Error": "For rows that belong together, pass cluster=.",
}
# Deeper than the nesting limit, because a + b + c is two levels without any brackets.
_MOST_DEPTH = 200


@dataclass(frozen=True)
class Checker(Arguments):
    """Turns arithmetic into nodes. With `pi`, that name is not a column's."""

    protected: Protected
    pi: bool = False

    def node(self, syntax: ast.AST, depth: int) -> Node:
        if depth > _MOST_DEPTH:
            raise self.refuse(f"the limit is {_MOST_DEPTH} operations in a row.")

        def apply(operator: ast.AST, *operands: ast.AST) -> Node:
            if type(operator) not in _OPERATORS:
                raise self.refuse("this operator is not allowed in a formula.")
            return Node(
                _OPERATORS[type(operator)], tuple(self.node(o, depth + 1) for o in operands)
            )

        if (name := self.name(syntax)) is not None:
            return self.named(name)
        match syntax:
            case ast.Constant(value=int() | float()):
                return _number(self.constant(syntax))
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
                return _number(self.constant(syntax))
            case ast.UnaryOp(op=operator, operand=operand):
                return apply(operator, operand)
            case (
                ast.BinOp(left=left, op=ast.MatMult(), right=right)
                | ast.Compare(left=left, ops=[ast.In()], comparators=[right])
            ):
                return self.membership(left, right, depth)
            case ast.Compare(left=left, ops=[ast.NotIn()], comparators=[right]):
                return Node("not", (self.membership(left, right, depth),))
            case ast.BinOp(left=left, op=operator, right=right):
                return apply(operator, left, right)
            case ast.BoolOp(op=operator, values=[first, *rest]):
                others = rest[0] if len(rest) == 1 else ast.BoolOp(operator, rest)
                return apply(operator, first, others)
            case ast.Compare(
                left=left, ops=[ast.Eq() | ast.NotEq() as operator], comparators=[right]
            ) if is_text(left) or is_text(right):
                subject, label = (right, left) if is_text(left) else (left, right)
                test = self.equals(self.node(subject, depth + 1), self.constant(label))
                return test if isinstance(operator, ast.Eq) else Node("not", (test,))
            case ast.Compare(left=left, ops=[operator], comparators=[right]):
                if is_text(left) or is_text(right):
                    raise self.refuse(
                        'text has no order. Write x %in% c("a", "b"), or as.Date("2020-01-31").'
                    )
                return apply(operator, left, right)
            case ast.Compare():
                raise self.refuse("write each comparison in brackets, as in (0 < x) & (x < 1).")
            case ast.Call():
                return self.call(syntax, depth)
        raise self.refuse(
            "only columns, numbers, arithmetic and the documented functions are allowed."
        )

    def named(self, name: str) -> Node:
        if name in _PI or (name == "pi" and self.pi):
            return _number(math.pi)
        if name in TRUTHS:
            return _number(TRUTHS[name])
        return Node("column", value=self.protected.names.get(name, name))

    def equals(self, subject: Node, value: Any) -> Node:
        if isinstance(value, int | float):
            return Node("==", (subject, _number(value)))
        if not isinstance(value, str):
            raise self.refuse("the values to look for must be numbers or quoted text.")
        if subject.operation != "column":
            raise self.refuse("only a column can be compared with text.")
        return Node("is", (subject,), value)

    def membership(self, subject: ast.AST, values: ast.AST, depth: int) -> Node:
        node, listed = self.node(subject, depth + 1), self.constants(values)
        # Each test holds the subject, so nested tests would multiply in size.
        if not listed or len(listed) * sum(1 for _ in node.walk()) > MOST_ITEMS:
            raise self.refuse(f"%in% takes from 1 to {MOST_ITEMS:,} comparisons.")
        tests = _folded("|", [self.equals(node, value) for value in listed])
        return replace(tests, options=MEMBERSHIP)

    def call(self, syntax: ast.Call, depth: int) -> Node:
        written = self.function(syntax)
        name, arguments = _SYNONYMS.get(written, written), syntax.args
        if name == "var" and self.name(syntax.func) != name:
            # NumPy divides by n, and R by n - 1.
            name = "np.var"
        if name == "Q" and len(arguments) == 1 and is_text(arguments[0]):
            return Node("column", value=self.constant(arguments[0]))
        if name.endswith(".isin") and len(arguments) == 1 and not syntax.keywords:
            assert isinstance(syntax.func, ast.Attribute)
            return self.membership(syntax.func.value, arguments[0], depth)
        if name in FACTORS or (name in ("offset", "cbind") and depth):
            raise self.refuse(f"{dotted(name)}() must stand by itself.")
        if name in TRANSFORMS and arguments:
            return self.transform(name, syntax, depth)
        if name in _COMPOSED and arguments:
            return _COMPOSED[name](self, written, syntax, depth)
        if name == "cbind" and len(arguments) != 2:
            raise self.refuse(
                "a binomial response is cbind(successes, failures). For several responses, use "
                "ols_many."
            )
        if name not in _KNOWN:
            close = difflib.get_close_matches(name[:50], sorted(_KNOWN), n=1, cutoff=0.75)
            hint = f"Did you mean {dotted(close[0])}()?" if close else "Make that column first."
            raise self.refuse(
                f"{excerpt(dotted(name)) or 'this'} is not a function that a formula may call. "
                f"{_HINTS.get(name, hint)}"
            )
        if name == "cbind":
            arguments = [*arguments, *(keyword.value for keyword in syntax.keywords)]
        arity = 2 if name in BINARY else 1
        if len(arguments) != arity or (syntax.keywords and name != "cbind"):
            raise self.refuse(f"{dotted(written)}() takes {arity} argument(s).")
        return Node(name, tuple(self.node(argument, depth + 1) for argument in arguments))

    def transform(self, name: str, syntax: ast.Call, depth: int) -> Node:
        transform = TRANSFORMS[name]
        is_spline = "knots" in transform.defaults
        if name == "poly" and any(
            self.name(each) not in (None, *CONSTANTS) for each in syntax.args[1:]
        ):
            raise self.refuse(
                "the degree must be a constant. For two columns, write poly(x, 2) * poly(z, 2)."
            )
        more = ["Boundary_knots"] * is_spline + ["na_rm"] * (name in SUMMARIES)
        given = self.bind(name, syntax, [*transform.defaults, *more])
        # The used rows have no missing value. A second number would be R's max(x, 0).
        if "na_rm" in given and (syntax.args[1:] or self.constant(given.pop("na_rm")) is not True):
            raise self.refuse(f"{name}() takes one column. For each row, write pmin() or pmax().")
        options = dict(transform.defaults)
        breaks = given.get("breaks")
        if isinstance(breaks, ast.Call) and self.function(breaks) == "quantile":
            shares = self.shares(breaks, syntax.args[0])
            options |= {"breaks": len(shares) - 1, "shares": shares}
            del given["breaks"]
        options |= {key: self.constant(value) for key, value in given.items()}
        if "Boundary_knots" in options:
            bounds = options.pop("Boundary_knots")
            if not isinstance(bounds, tuple) or len(bounds) != 2:
                raise self.refuse("Boundary.knots must be a list of two numbers.")
            options["lower_bound"], options["upper_bound"] = bounds
        if is_spline and isinstance(options["knots"], int | float):
            options["knots"] = (options["knots"],)
        if problem := transform.check(options):
            raise self.refuse(problem)
        node = Node(name, (self.operand(syntax.args[0], depth),), options=tuple(options.items()))
        if transform.several and depth:
            raise self.refuse(f"{name}() makes several columns, so it must stand by itself.")
        return node

    def shares(self, syntax: ast.Call, subject: ast.AST) -> tuple[float, ...]:
        """Return the probabilities of the quantile() that gives cut() its breaks."""
        given = self.bind("quantile", syntax, ["probs"])
        shares = self.constants(given["probs"]) if given else (0, 0.25, 0.5, 0.75, 1)
        valid = all(isinstance(each, int | float) and 0 <= each <= 1 + 1e-12 for each in shares)
        if not (valid and syntax.args and ast.dump(syntax.args[0]) == ast.dump(subject)):
            raise self.refuse("write cut(x, quantile(x, probs)), with probs from 0 to 1.")
        return tuple(sorted(min(float(each), 1.0) for each in shares))

    def operand(self, syntax: ast.AST, depth: int) -> Node:
        node = self.node(syntax, depth + 1)
        if not node.variables:
            raise self.refuse("the first argument must use a column of the data.")
        return node


def _number(value: Any) -> Node:
    return Node("number", value=float(value))


def _folded(operation: str, nodes: list[Node]) -> Node:
    """Join nodes in a balanced tree, which stays shallow however many they are."""
    if len(nodes) == 1:
        return nodes[0]
    half = len(nodes) // 2
    return Node(operation, (_folded(operation, nodes[:half]), _folded(operation, nodes[half:])))


def _log(checker: Checker, name: str, syntax: ast.Call, depth: int) -> Node:
    given, x = checker.bind(name, syntax, ["base"]), checker.node(syntax.args[0], depth + 1)
    if not given:
        return Node("log", (x,))
    base = checker.node(given["base"], depth + 1)
    if base in (_number(2), _number(10)):
        return Node(f"log{base.value:g}", (x,))
    return Node("/", (Node("log", (x,)), Node("log", (base,))))


def _round(checker: Checker, name: str, syntax: ast.Call, depth: int) -> Node:
    given, x = checker.bind(name, syntax, ["digits"]), checker.node(syntax.args[0], depth + 1)
    digits = checker.constant(given["digits"]) if given else 0
    if type(digits) is not int or abs(digits) > 22:
        raise checker.refuse("digits must be a whole number from -22 to 22.")
    if not digits:
        return Node("round", (x,))
    unit, (there, back) = _number(10 ** abs(digits)), "*/" if digits > 0 else "/*"
    return Node(back, (Node("round", (Node(there, (x, unit)),)), unit))


def _extreme(checker: Checker, name: str, syntax: ast.Call, depth: int) -> Node:
    if len(syntax.args) < 2 or syntax.keywords:
        raise checker.refuse(f"{name}() takes two or more arguments, and no options.")
    nodes = [checker.node(argument, depth + 1) for argument in syntax.args]
    return _folded(_SYNONYMS.get(name, name), nodes)


def _clip(checker: Checker, name: str, syntax: ast.Call, depth: int) -> Node:
    given, x = checker.bind(name, syntax, ["min", "max"]), checker.node(syntax.args[0], depth + 1)
    for end, operation in ("min", "maximum"), ("max", "minimum"):
        if end in given and getattr(given[end], "value", 0) is not None:
            x = Node(operation, (x, checker.node(given[end], depth + 1)))
    return x


def _logical(checker: Checker, name: str, syntax: ast.Call, depth: int) -> Node:
    checker.bind(name, syntax, [])
    return Node("!=", (checker.node(syntax.args[0], depth + 1), _number(0)))


def _date(checker: Checker, name: str, syntax: ast.Call, depth: int) -> Node:
    """Count days from 1970-01-01, as columns of dates do."""
    checker.bind(name, syntax, [])
    try:
        text = checker.constant(syntax.args[0]) if is_text(syntax.args[0]) else ""
        return _number((date.fromisoformat(text) - date(1970, 1, 1)).days)
    except ValueError:
        raise checker.refuse('as.Date() takes one date in quotes, such as "2020-01-31".') from None


def _ifelse(checker: Checker, name: str, syntax: ast.Call, depth: int) -> Node:
    """Between texts, it chooses by number among the labels that all its branches name."""
    labels: dict[str, int] = {}
    n_other = 0

    def branch(syntax: ast.expr, depth: int) -> Node:
        nonlocal n_other
        if is_text(syntax):
            return _number(labels.setdefault(checker.constant(syntax), len(labels)))
        inner = checker.function(syntax) if isinstance(syntax, ast.Call) else ""
        if not (isinstance(syntax, ast.Call) and _SYNONYMS.get(inner, inner) == "ifelse"):
            n_other += 1
            return checker.node(syntax, depth + 1)
        given = checker.bind(name, syntax, ["yes", "no"])
        if len(given) < 2 or not syntax.args:
            raise checker.refuse(f"{name}() takes a test and two values.")
        yes, no = (branch(given[key], depth + 1) for key in ("yes", "no"))
        return Node("ifelse", (checker.node(syntax.args[0], depth + 1), yes, no))

    node = branch(syntax, depth)
    if labels and n_other:
        raise checker.refuse(f"the values of {name}() must be all numbers, or all quoted text.")
    return Node("choice", (node,), tuple(labels)) if labels else node


# Functions that are written in terms of others.
_COMPOSED: dict[str, Callable[[Checker, str, ast.Call, int], Node]] = {
    "log": _log, "round": _round, "minimum": _extreme, "maximum": _extreme, "clip": _clip,
    "as_logical": _logical, "as_Date": _date, "ifelse": _ifelse,
}  # fmt: skip
_KNOWN = {
    name
    for name in (*UNARY, *BINARY, *TRANSFORMS, *_COMPOSED, *_SYNONYMS, *FACTORS)
    if name[0].isalpha()
}
