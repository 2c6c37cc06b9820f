"""The values of a checked tree on some rows, and the learning of its transforms' state."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from gpureg.backend.place import Array, Place
from gpureg.formula.expression import Node
from gpureg.formula.functions import BINARY, UNARY, at_thresholds, powers
from gpureg.formula.statistics import Fold
from gpureg.formula.transforms import TRANSFORMS

_MOST_PRODUCTS = 64
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class Scope(Protocol):
    """Some rows of a table."""

    @property
    def place(self) -> Place: ...

    def numbers(self, name: str) -> Array:
        """Return a column in float64."""

    def has_label(self, name: str, label: str) -> Array:
        """Return 1 where a column has this label, 0 where it has another, and NaN elsewhere."""


def evaluate(node: Node, scope: Scope) -> Array:
    """Return a vector or, for a transform that makes several columns, a columns x rows matrix."""
    operation = node.operation
    if operation == "column":
        return scope.numbers(node.value)
    if operation == "number":
        return scope.place.full((), node.value)
    if operation == "is":
        return scope.has_label(node.operands[0].value, node.value)
    first = evaluate(node.operands[0], scope)
    if operation == "choice":
        return first
    if operation == "ifelse":
        yes, no = (evaluate(operand, scope) for operand in node.operands[1:])
        # The last term keeps a test that is undefined from counting as true.
        return scope.place.xp.where(first != 0, yes, no) + first * 0
    if operation in TRANSFORMS:
        assert node.state is not None
        return TRANSFORMS[operation].apply(first, dict(node.options), node.state)
    if operation in UNARY:
        return UNARY[operation](scope.place.xp, first)
    second = node.operands[1]
    is_power = operation in ("**", "power") and second.operation == "number"
    if is_power and second.value.is_integer() and 0 < abs(second.value) <= _MOST_PRODUCTS:
        power = powers(first, int(abs(second.value)))[-1]
        return power if second.value > 0 else 1 / power
    other = evaluate(second, scope)
    if operation in _COMPARISONS and second.operation == "number":
        first = at_thresholds(first, [second.value])
    elif operation in _COMPARISONS and node.operands[0].operation == "number":
        other = at_thresholds(other, [node.operands[0].value])
    return BINARY[operation](scope.place.xp, first, other)


def learn(node: Node, fold_values: Callable[..., object]) -> Node:
    """Return the tree with the state of its transforms, the inner ones learned first.

    `fold_values(node, statistic, combine)` folds a statistic over a node's values on the used rows.
    """
    if not node.states():
        return node
    node = replace(node, operands=tuple(learn(operand, fold_values) for operand in node.operands))
    if node.operation not in TRANSFORMS:
        return node
    fold: Fold = partial(fold_values, node.operands[0])
    return replace(node, state=TRANSFORMS[node.operation].learn(dict(node.options), fold))
