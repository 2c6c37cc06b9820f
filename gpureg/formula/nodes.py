"""The checked tree of one factor of a formula."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from gpureg.formula.transforms import TRANSFORMS, State

_LOGICAL = {"&", "|", "<", "<=", ">", ">=", "==", "!=", "not", "is"}
# The options of the comparisons that %in% stands for.
MEMBERSHIP = (("is_membership", True),)

Coding = Literal["treatment", "sum", "helmert", "poly"]


@dataclass(frozen=True)
class Node:
    """`operation` is "column", "number", "is" (a column equals a label), or a function's name.

    `value` is the column's name, the number or the label. `state` is what a transform has learned.
    A "choice" stands for one of the labels in its `value`, by the number that its operand gives.
    An "interaction" has the labels of its operands, joined by its `value`.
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

    @property
    def may_skip_gaps(self) -> bool:
        """Whether R can have a value for it where an operand is missing."""
        return self.operation in ("ifelse", "&", "|") or self.options == MEMBERSHIP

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
    """One variable of a term. It has a `coding` only if a function such as C() makes it a factor.

    The level without a column is the one that `reference` names, or else the one at `position`,
    which counts from 1 as in R, or is -1 for the last. `labels` rename the levels in column names.
    """

    text: str
    tree: Node
    coding: Coding | None = None
    reference: Any = None
    levels: tuple[Any, ...] | None = None
    labels: tuple[Any, ...] | None = None
    position: int | None = None
    # How many levels the contrasts were written for, as in contr.sum(3).
    n_levels: int | None = None
    # Whether interactions leave out the reference level too, as C(x, ref=) asks.
    is_pinned: bool = False
    # Whether pi in the text is the number, because the data had no such column.
    has_pi: bool = False

    def __hash__(self) -> int:
        # The text settles the rest, and hashing the tree would dominate a small fit.
        return hash(self.text)

    @property
    def is_column(self) -> bool:
        return (
            self.tree.operation == "column" and self.coding is None and self.text == self.tree.value
        )
