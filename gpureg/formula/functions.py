"""The operators and plain functions of a formula, on float64 arrays of any library."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpureg.backend.place import Array, namespace

Unary = Callable[[Any, Array], Array]
Binary = Callable[[Any, Array, Array], Array]


def _standard(name: str) -> Callable[..., Array]:
    return lambda xp, *operands: getattr(xp, name)(*operands)


def _arithmetic(apply: Callable[[Array, Array], Array]) -> Binary:
    return lambda _, a, b: apply(a, b)


def _logical(apply: Callable[[Array, Array], Array]) -> Binary:
    # The second term is 0, or NaN if an operand is not finite, which must not turn into False.
    return lambda xp, a, b: xp.astype(apply(a, b), xp.float64) + (a * 0 + b * 0)


def _decided_by(value: bool, otherwise: Binary) -> Binary:
    """As in R, one operand with this truth value is the answer, even if the other is missing."""

    def apply(xp: Any, a: Array, b: Array) -> Array:
        is_decided = (xp.abs(xp.sign(a)) == float(value)) | (xp.abs(xp.sign(b)) == float(value))
        return xp.where(is_decided, float(value), otherwise(xp, a, b))

    return apply


_SAME_NAME = (
    "abs", "ceil", "cos", "cosh", "exp", "expm1", "floor", "log", "log10", "log1p", "log2",
    "negative", "round", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc",
)  # fmt: skip
_INVERSES = ("cos", "cosh", "sin", "sinh", "tan", "tanh")

UNARY: dict[str, Unary] = {
    "I": lambda _, a: a,
    "offset": lambda _, a: a,
    "not": lambda xp, a: xp.astype(a == 0, xp.float64) + a * 0,
    "exp2": lambda _, a: 2.0**a,
    "plogis": lambda xp, a: xp.exp(-xp.logaddexp(0 * a, -a)),
    "qlogis": lambda xp, a: xp.log(a) - xp.log1p(-a),
    **{name: _standard(name) for name in _SAME_NAME},
    **{f"{prefix}{name}": _standard(f"a{name}") for name in _INVERSES for prefix in ("a", "arc")},
}

BINARY: dict[str, Binary] = {
    "+": _arithmetic(operator.add),
    "-": _arithmetic(operator.sub),
    "*": _arithmetic(operator.mul),
    "/": _arithmetic(operator.truediv),
    "//": _arithmetic(operator.floordiv),
    "%": _arithmetic(operator.mod),
    "**": _arithmetic(operator.pow),
    "power": _arithmetic(operator.pow),
    "<": _logical(operator.lt),
    "<=": _logical(operator.le),
    ">": _logical(operator.gt),
    ">=": _logical(operator.ge),
    "==": _logical(operator.eq),
    "!=": _logical(operator.ne),
    "&": _logical(lambda a, b: (a != 0) & (b != 0)),
    "|": _logical(lambda a, b: (a != 0) | (b != 0)),
    "cbind": lambda xp, a, b: a / xp.where(a + b == 0, 1.0, a + b),
    "minimum": _standard("minimum"),
    "maximum": _standard("maximum"),
}
# R's own & and |, and a value for a missing one. No formula can name them: they show which rows R
# would keep.
BINARY |= {
    "&&": _decided_by(False, BINARY["&"]),
    "||": _decided_by(True, BINARY["|"]),
    "??": lambda xp, a, b: xp.where(xp.isnan(a), b, a),
}


def at_thresholds(values: Array, thresholds: Iterable[float]) -> Array:
    """Take the float32 of a short decimal for that decimal, or 0.1 in float32 would exceed 0.1."""
    xp = namespace(values)
    for threshold in thresholds:
        is_short = abs(threshold) < 1e5 and float(f"{threshold:.6g}") == threshold
        if is_short and (single := float(np.float32(threshold))) not in (threshold, 0):
            values = xp.where(values == single, threshold, values)
    return values


def powers(values: Array, degree: int) -> list[Array]:
    """Return the powers from 1 to `degree`. Products give the same bits on every backend."""
    result = [values]
    for _ in range(degree - 1):
        result.append(result[-1] * values)
    return result
