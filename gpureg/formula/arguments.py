"""The names, options and constants in Python's syntax tree of a factor."""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpureg.errors import FormulaError
from gpureg.formula.dialect import RANGE

TRUTHS = {"TRUE": True, "FALSE": False}
# As options, where no column can stand.
CONSTANTS: dict[Any, Any] = TRUTHS | {"T": True, "F": False, "NULL": None}
_INFINITY = ("Inf", "inf", "np.inf")
_SPELLED = {
    "Boundary_knots": "Boundary.knots", "include_lowest": "include.lowest",
    "length_out": "length.out", "na_rm": "na.rm",
}  # fmt: skip
MOST_ITEMS = 10_000


@dataclass(frozen=True)
class Arguments:
    """Reads whatever in a call is not arithmetic. `shown` is the factor's text for messages."""

    shown: str

    def refuse(self, reason: str) -> FormulaError:
        return FormulaError(f"In {self.shown}: {reason}")

    def name(self, syntax: ast.AST) -> str | None:
        """Return the name that `syntax` spells, which may have dots in it as R's do."""
        parts = []
        while isinstance(syntax, ast.Attribute):
            parts.append(syntax.attr)
            syntax = syntax.value
        return ".".join([syntax.id, *reversed(parts)]) if isinstance(syntax, ast.Name) else None

    def function(self, syntax: ast.Call) -> str:
        name = self.name(syntax.func) or ""
        return name.removeprefix("np.").removeprefix("numpy.").removeprefix("math.")

    def bind(self, name: str, syntax: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
        """Return the arguments after the first, by name."""
        given: dict[Any, ast.expr] = dict(zip(parameters, syntax.args[1:], strict=False))
        given |= {keyword.arg: keyword.value for keyword in syntax.keywords}
        if len(given) < len(syntax.args) - 1 + len(syntax.keywords) or set(given) - set(parameters):
            known = ", ".join(_SPELLED.get(each, each) for each in parameters) or "none"
            raise self.refuse(f"the options of {dotted(name)}() are {known}.")
        return given

    def constants(self, syntax: ast.AST) -> tuple[Any, ...]:
        """Return a list of constants, for which one alone may stand, as in R."""
        found = self.constant(syntax)
        return found if isinstance(found, tuple) else (found,)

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
            case ast.Name(id=name) if name in CONSTANTS:
                return CONSTANTS[name]
            case (
                ast.List(elts=items)
                | ast.Tuple(elts=items)
                | ast.Call(func=ast.Name(id="c"), args=items)
            ):
                found: list[Any] = []
                for item in items:
                    found += self.constants(item)
                    if len(found) > 10 * MOST_ITEMS:
                        raise self.refuse(f"a list may have {10 * MOST_ITEMS:,} items.")
                return tuple(found)
            case ast.Call(func=ast.Name(id=name), args=[_, *_]) if name in ("seq", RANGE):
                return self.sequence(syntax)
        raise self.refuse("a constant must be a finite number, quoted text, True, False or a list.")

    def sequence(self, syntax: ast.Call) -> tuple[Any, ...]:
        """Return R's seq(from, to, by) or from:to."""
        given = {"from": syntax.args[0], **self.bind("seq", syntax, ["to", "by", "length_out"])}
        values = {name: self.constant(each) for name, each in given.items()}
        finite = all(type(each) in (int, float) and math.isfinite(each) for each in values.values())
        if not finite or "to" not in values or len(values) > 3:
            raise self.refuse("write seq(from, to, by), or seq(from, to, length.out=n).")
        start, span = values["from"], values["to"] - values["from"]
        step = values.get("by", 1 if span >= 0 else -1)
        if "length_out" in values:
            step = span / max(values["length_out"] - 1, 1e-300)
        if not (step and 0 <= span / step < MOST_ITEMS) or values.get("length_out", 2) < 2:
            raise self.refuse(f"a sequence must reach its end within {MOST_ITEMS:,} steps.")
        return tuple(start + i * step for i in range(int(span / step + 1e-10) + 1))


def is_text(syntax: ast.AST) -> bool:
    return isinstance(syntax, ast.Constant) and isinstance(syntax.value, str)


def dotted(name: str) -> str:
    return name.replace("_", ".") if name.startswith(("as_", "is_")) else name
