"""One factor of a formula as a checked tree. Whatever is not listed here is refused."""

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from gpureg.errors import FormulaError, listed
from gpureg.formula.functions import BINARY, UNARY
from gpureg.formula.text import Protected, excerpt, protect
from gpureg.formula.transforms import TRANSFORMS, State

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.FloorDiv: "//",
    ast.Mod: "%", ast.BitAnd: "&", ast.BitOr: "|", ast.And: "&", ast.Or: "|", ast.Lt: "<",
    ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
    ast.USub: "negative", ast.UAdd: "I", ast.Not: "not", ast.Invert: "not",
}  # fmt: skip
_LOGICAL = {"&", "|", "<", "<=", ">", ">=", "==", "!=", "not", "is"}
_SUM_CODING = {"contr.sum", "Sum"}
_TREATMENT_CODING = {"contr.treatment", "Treatment"}
_R_CONSTANTS = {"TRUE": True, "FALSE": False}
_INFINITY = ("Inf", "inf", "np.inf")
_HINTS = {"factor": "Write C(x)."}
# Deeper than the nesting limit, because a + b + c is two levels without any brackets.
_MOST_DEPTH = 200

Coding = Literal["treatment", "sum"]


@dataclass(frozen=True)
class Node:
    """`operation` is "column", "number", "is" (a column equals a label), or a function's name.

    `value` is the column's name, the number or the label. `state` is what a transform has learned.
    """

    operation: str
    operands: tuple["Node", ...] = ()
    value: Any = None
    options: tuple[tuple[str, Any], ...] = ()
    state: State | None = None

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(node.value for node in self.walk() if node.operation == "column")
        )

    @property
    def is_logical(self) -> bool:
        return self.operation in _LOGICAL or (self.operation == "I" and self.operands[0].is_logical)

    def walk(self) -> Iterator["Node"]:
        """Yield every node, each after its operands."""
        for operand in self.operands:
            yield from operand.walk()
        yield self

    def states(self) -> list[State | None]:
        return [node.state for node in self.walk() if node.operation in TRANSFORMS]

    def with_states(self, states: Iterator[State]) -> "Node":
        """Return the tree with its transforms' states filled in, in the order of `states()`."""
        operands = tuple(operand.with_states(states) for operand in self.operands)
        state = next(states) if self.operation in TRANSFORMS else None
        return replace(self, operands=operands, state=state)


@dataclass(frozen=True)
class Expression:
    """One variable of a term. It has a `coding` only if it is C() or cut()."""

    text: str
    tree: Node
    coding: Coding | None = None
    reference: Any = None
    levels: tuple[Any, ...] | None = None

    def __hash__(self) -> int:
        # The text settles the rest, and hashing the tree would dominate a small fit.
        return hash(self.text)

    @property
    def is_column(self) -> bool:
        return (
            self.tree.operation == "column" and self.coding is None and self.text == self.tree.value
        )


def column(name: str) -> Expression:
    return Expression(name, Node("column", value=name))


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> Expression:
    """Check the text of one factor."""
    protected = protect(text)
    try:
        syntax = ast.parse(protected.text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FormulaError(
            f"Cannot read {excerpt(text)}: {getattr(error, 'msg', error)}."
        ) from None
    checker = _Checker(excerpt(text), protected)
    if isinstance(syntax, ast.Call) and checker.name(syntax.func) == "C":
        expression = checker.categorical(text, syntax)
    else:
        tree = checker.node(syntax, 0)
        expression = Expression(text, tree, "treatment" if tree.operation == "cut" else None)
    if any(
        node.operation == "cut" and node is not expression.tree for node in expression.tree.walk()
    ):
        raise checker.refuse("cut() makes a factor, so it must stand by itself or in C().")
    if not expression.tree.variables:
        raise FormulaError(f"{excerpt(text)} uses no column of the data.")
    return expression


@dataclass(frozen=True)
class _Checker:
    shown: str
    protected: Protected

    def refuse(self, reason: str) -> FormulaError:
        return FormulaError(f"In {self.shown}: {reason}")

    def name(self, syntax: ast.AST) -> str | None:
        """Return the name that `syntax` spells, which may have dots in it as R's do."""
        parts = []
        while isinstance(syntax, ast.Attribute):
            parts.append(syntax.attr)
            syntax = syntax.value
        return ".".join([syntax.id, *reversed(parts)]) if isinstance(syntax, ast.Name) else None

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
            return Node("column", value=self.protected.names.get(name, name))
        match syntax:
            case ast.Constant(value=int() | float()):
                return Node("number", value=self.number(syntax))
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
                return Node("number", value=self.number(syntax))
            case ast.UnaryOp(op=operator, operand=operand):
                return apply(operator, operand)
            case ast.BinOp(left=left, op=operator, right=right):
                return apply(operator, left, right)
            case ast.BoolOp(op=operator, values=[first, *rest]):
                others = rest[0] if len(rest) == 1 else ast.BoolOp(operator, rest)
                return apply(operator, first, others)
            case ast.Compare(
                left=left, ops=[ast.Eq() | ast.NotEq() as operator], comparators=[right]
            ) if _is_text(left) or _is_text(right):
                return self.label_test(
                    operator, *((right, left) if _is_text(left) else (left, right))
                )
            case ast.Compare(left=left, ops=[operator], comparators=[right]):
                return apply(operator, left, right)
            case ast.Compare():
                raise self.refuse("write each comparison in brackets, as in (0 < x) & (x < 1).")
            case ast.Call():
                return self.call(syntax, depth)
        raise self.refuse(
            "only columns, numbers, arithmetic and the documented functions are allowed."
        )

    def label_test(self, operator: ast.AST, subject: ast.AST, label: ast.AST) -> Node:
        if self.name(subject) is None:
            raise self.refuse("only a column can be compared with text.")
        test = Node("is", (self.node(subject, 0),), self.constant(label))
        return test if isinstance(operator, ast.Eq) else Node("not", (test,))

    def call(self, syntax: ast.Call, depth: int) -> Node:
        name = (self.name(syntax.func) or "").removeprefix("np.").removeprefix("numpy.")
        if name == "Q" and len(syntax.args) == 1 and _is_text(syntax.args[0]):
            return Node("column", value=self.constant(syntax.args[0]))
        if name in TRANSFORMS and syntax.args:
            transform = TRANSFORMS[name]
            given = self.bind(name, syntax, list(transform.defaults))
            options = {**transform.defaults, **{k: self.constant(v) for k, v in given.items()}}
            if problem := transform.check(options):
                raise self.refuse(problem)
            node = Node(
                name, (self.operand(syntax.args[0], depth),), options=tuple(options.items())
            )
            if transform.several and depth:
                raise self.refuse(f"{name}() makes several columns, so it must stand by itself.")
            return node
        if name in ("offset", "cbind") and depth:
            raise self.refuse(f"{name}() must stand by itself.")
        arity = 1 if name in UNARY or name in TRANSFORMS else 2 if name in BINARY else None
        if name == "C":
            raise self.refuse("C() must stand by itself.")
        if arity is None:
            known = listed(
                sorted(n for n in ("C", *UNARY, *BINARY, *TRANSFORMS) if n[0].isalpha()), 99
            )
            hint = _HINTS.get(name, f"The functions are {known}.")
            raise self.refuse(
                f"{excerpt(name) or 'this'} is not a function that a formula may call. {hint}"
            )
        if name == "cbind" and (len(syntax.args) != arity or syntax.keywords):
            raise self.refuse(
                "a binomial response is cbind(successes, failures). For several responses, use "
                "ols_many."
            )
        if len(syntax.args) != arity or syntax.keywords:
            raise self.refuse(f"{name}() takes {arity} argument(s).")
        return Node(name, tuple(self.node(argument, depth + 1) for argument in syntax.args))

    def operand(self, syntax: ast.AST, depth: int) -> Node:
        node = self.node(syntax, depth + 1)
        if not node.variables:
            raise self.refuse("the first argument must use a column of the data.")
        return node

    def bind(self, name: str, syntax: ast.Call, parameters: list[str]) -> dict[str, ast.AST]:
        """Return the arguments after the first, by name."""
        given: dict[Any, ast.AST] = dict(zip(parameters, syntax.args[1:], strict=False))
        given |= {keyword.arg: keyword.value for keyword in syntax.keywords}
        if len(given) < len(syntax.args) - 1 + len(syntax.keywords) or set(given) - set(parameters):
            raise self.refuse(f"the options of {name}() are {', '.join(parameters) or 'none'}.")
        return given

    def number(self, syntax: ast.AST) -> float:
        return float(self.constant(syntax))

    def constant(self, syntax: ast.AST) -> Any:
        """Return a number, text, a truth value, None, or a tuple of numbers or texts."""
        match syntax:
            case ast.Constant(value=str() | bool() | None as value):
                return value
            case ast.Constant(value=int() | float() as value) if value < 1e308 and math.isfinite(
                value
            ):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float()) as operand):
                return -self.constant(operand)
            case ast.UnaryOp(op=ast.USub(), operand=operand) if self.name(operand) in _INFINITY:
                return -math.inf
            case _ if self.name(syntax) in _INFINITY:
                return math.inf
            case ast.Name(id=name) if name in _R_CONSTANTS:
                return _R_CONSTANTS[name]
            case (
                ast.List(elts=items)
                | ast.Tuple(elts=items)
                | ast.Call(func=ast.Name(id="c"), args=items)
            ):
                return tuple(map(self.constant, items))
        raise self.refuse("a constant must be a finite number, quoted text, True, False or a list.")

    def categorical(self, text: str, syntax: ast.Call) -> Expression:
        if not syntax.args:
            raise self.refuse("C() needs a column.")
        given = self.bind("C", syntax, ["contrasts", "levels", "ref"])
        coding: Coding = "treatment"
        reference = given.get("ref")
        if contrast := given.get("contrasts"):
            arguments: list[ast.expr] = []
            if isinstance(contrast, ast.Call):
                arguments = [*contrast.args, *(keyword.value for keyword in contrast.keywords)]
                contrast = contrast.func
            name = self.name(contrast)
            if name in _SUM_CODING and not arguments:
                coding = "sum"
            elif name in _TREATMENT_CODING and len(arguments) + (reference is not None) <= 1:
                reference = arguments[0] if arguments else reference
            else:
                raise self.refuse('the coding must be contr.sum, or contr.treatment("level").')
        levels = self.constant(given["levels"]) if "levels" in given else None
        if levels is not None and (not isinstance(levels, tuple) or len(set(levels)) < len(levels)):
            raise self.refuse("levels must be a list of different values.")
        chosen = None if reference is None else self.constant(reference)
        return Expression(text, self.operand(syntax.args[0], 0), coding, chosen, levels)


def _is_text(syntax: ast.AST) -> bool:
    return isinstance(syntax, ast.Constant) and isinstance(syntax.value, str)


def column_labels(node: Node) -> list[int] | None:
    """Return the suffix of each column of a transform that makes several, or None."""
    transform = TRANSFORMS.get(node.operation)
    if transform is None or transform.several is None:
        return None
    return list(transform.several(dict(node.options)))
