"""The exact derivative of a checked tree in one column, by the chain rule."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpureg.backend.place import Array, namespace
from gpureg.formula import splines
from gpureg.formula.evaluate import Scope, evaluate
from gpureg.formula.expression import Node
from gpureg.formula.functions import powers
from gpureg.formula.transforms import SUMMARIES

_INVERSES: dict[str, Callable[[Any, Array], Array]] = {
    "cos": lambda xp, a: -1 / xp.sqrt((1 - a) * (1 + a)),
    "cosh": lambda xp, a: 1 / xp.sqrt((a - 1) * (a + 1)),
    "sin": lambda xp, a: 1 / xp.sqrt((1 - a) * (1 + a)),
    "sinh": lambda xp, a: 1 / xp.sqrt(a * a + 1),
    "tan": lambda _, a: 1 / (1 + a * a),
    "tanh": lambda _, a: 1 / ((1 - a) * (1 + a)),
}
_UNARY: dict[str, Callable[[Any, Array], Array]] = {
    "I": lambda xp, a: xp.ones_like(a),
    "negative": lambda xp, a: -xp.ones_like(a),
    "abs": lambda xp, a: xp.sign(a),
    "square": lambda _, a: 2 * a,
    "sqrt": lambda xp, a: 0.5 / xp.sqrt(a),
    "exp": lambda xp, a: xp.exp(a),
    "expm1": lambda xp, a: xp.exp(a),
    "plogis": lambda xp, a: 0.25 / xp.cosh(a / 2) ** 2,
    "qlogis": lambda _, a: 1 / (a * (1 - a)),
    "exp2": lambda _, a: math.log(2) * 2.0**a,
    "log": lambda _, a: 1 / a,
    "log1p": lambda _, a: 1 / (1 + a),
    "log2": lambda _, a: 1 / (math.log(2) * a),
    "log10": lambda _, a: 1 / (math.log(10) * a),
    "sin": lambda xp, a: xp.cos(a),
    "cos": lambda xp, a: -xp.sin(a),
    "tan": lambda xp, a: 1 / xp.cos(a) ** 2,
    "sinh": lambda xp, a: xp.cosh(a),
    "cosh": lambda xp, a: xp.sinh(a),
    "tanh": lambda xp, a: 1 / xp.cosh(a) ** 2,
    **{f"{prefix}{name}": rule for name, rule in _INVERSES.items() for prefix in ("a", "arc")},
}


def _of_power(xp: Any, a: Array, b: Array) -> tuple[Array, Array]:
    return xp.where(b == 0, 0.0, b * a ** (b - 1)), xp.where(a == 0, 0.0, xp.log(a) * a**b)


# The derivatives in the first and in the second operand. At a kink, that is the mean of both sides.
_BINARY: dict[str, Callable[[Any, Array, Array], tuple[Array, Array]]] = {
    "+": lambda *_: (1.0, 1.0),
    "-": lambda *_: (1.0, -1.0),
    "*": lambda _, a, b: (b, a),
    "/": lambda _, a, b: (1 / b, -a / b / b),
    "**": _of_power,
    "power": _of_power,
    "maximum": lambda xp, a, b: ((1 + xp.sign(a - b)) / 2, (1 - xp.sign(a - b)) / 2),
    "minimum": lambda xp, a, b: ((1 - xp.sign(a - b)) / 2, (1 + xp.sign(a - b)) / 2),
}


def _of_poly(x: Array, options: dict[str, Any], state: Any) -> Array:
    xp = namespace(x)
    if options["raw"]:
        lower = [xp.ones_like(x), *powers(x, options["degree"])][:-1]
        return xp.stack([(degree + 1) * power for degree, power in enumerate(lower)])
    (start,), centres, steps = state
    values, slopes = [0 * x, 0 * x + start], [0 * x, 0 * x]
    for centre, step, before in zip(centres, steps, (0.0, *steps), strict=False):
        slopes.append((values[-1] + (x - centre) * slopes[-1] - before * slopes[-2]) / step)
        values.append(((x - centre) * values[-1] - before * values[-2]) / step)
    return xp.stack(slopes[2:])


def _of_spline(x: Array, basis: splines.Piecewise) -> Array:
    terms = basis.coefficients
    return basis._replace(coefficients=terms[1:] * np.arange(1, len(terms))[:, None, None])(x)


_TRANSFORMS: dict[str, Callable[[Array, dict[str, Any], Any], Array]] = {
    "center": lambda x, _, state: 0 * x + 1 / state[0][1],
    "scale": lambda x, _, state: 0 * x + 1 / state[0][1],
    "standardize": lambda x, _, state: 0 * x + 1 / state[0][1],
    **dict.fromkeys(SUMMARIES, lambda x, *_: 0 * x),
    "poly": _of_poly,
    "bs": lambda x, own, state: _of_spline(x, splines.b_spline_basis(state[0], own["degree"])),
    "ns": lambda x, _, state: _of_spline(x, splines.natural_basis(state[0])),
    "cr": lambda x, _, state: _of_spline(x, splines.cardinal_basis(*state)),
}


def is_differentiable(tree: Node, name: str) -> bool:
    """Say whether a column reaches the tree's value through no step, such as a comparison."""
    smooth = {"column", "ifelse", *_UNARY, *_BINARY, *_TRANSFORMS}
    return all(node.operation in smooth for node in tree.walk() if name in node.variables)


def derivative(node: Node, name: str, scope: Scope) -> Array:
    """Return the derivative in a column that the tree uses, in the shape that `evaluate` gives."""
    xp, operation = scope.place.xp, node.operation
    if operation == "column":
        return xp.ones_like(scope.numbers(name))
    values = [evaluate(operand, scope) for operand in node.operands]
    if operation == "ifelse":
        yes, no = (
            derivative(each, name, scope) if name in each.variables else 0 * values[0]
            for each in node.operands[1:]
        )
        return xp.where(values[0] != 0, yes, no) + 0 * scope.numbers(name)
    if operation in _TRANSFORMS:
        outer: tuple[Array, ...] = (
            _TRANSFORMS[operation](values[0], dict(node.options), node.state),
        )
    elif operation in _UNARY:
        outer = (_UNARY[operation](xp, values[0]),)
    else:
        outer = _BINARY[operation](xp, *values)
    return sum(
        slope * derivative(operand, name, scope)
        for slope, operand in zip(outer, node.operands, strict=True)
        if name in operand.variables
    )
