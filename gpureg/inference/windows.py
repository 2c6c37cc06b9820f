"""Sums over every run of consecutive rows, from blocks that each see only their own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpureg.backend.kernels.passes import add
from gpureg.backend.place import Array, namespace


class Windows(NamedTuple):
    """The `total` over the runs that lie within some rows, and the rows at their two ends."""

    total: Any
    head: Array
    tail: Array


class WindowSum(NamedTuple):
    """`statistic` sums over all runs of `reach` + 1 rows of a matrix, of which it may have none.

    It may overwrite the matrix.
    """

    reach: int
    statistic: Callable[[Array], Any]

    def of(self, matrix: Array, total: Any = None) -> Windows:
        """`total` is the matrix's statistic, if that is known."""
        ends = self._ends(matrix, matrix)
        return Windows(self.statistic(matrix) if total is None else total, *ends)

    def combine(self, first: Windows, second: Windows) -> Windows:
        concat = namespace(first.head).concat
        across = self.statistic(concat([first.tail, second.head]))
        ends = self._ends(concat([first.head, second.head]), concat([first.tail, second.tail]))
        return Windows(add(add(first.total, second.total), across), *ends)

    def _ends(self, start: Array, end: Array) -> tuple[Array, Array]:
        head = start[: min(self.reach, start.shape[0]), :]
        tail = end[max(end.shape[0] - self.reach, 0) :, :]
        return namespace(head).asarray(head, copy=True), namespace(tail).asarray(tail, copy=True)


def differences(matrix: Array) -> Array:
    """Return each row less the one before it."""
    count = max(matrix.shape[0] - 1, 0)
    return matrix[matrix.shape[0] - count :, :] - matrix[:count, :]
