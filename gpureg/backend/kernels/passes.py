"""How a pass over rows in memory is cut into blocks and spread over threads."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.rowwise import Reweighting, Totals
from gpureg.backend.place import HOST, Array, Place, place_of, to_host_together
from gpureg.backend.threads import in_order

# A design of up to this many cells fits a core's cache, and is one block.
SMALL_CELLS = 1 << 17
_MOST_TASKS = 128

# glibc hands free memory back to the system beyond twice the largest array yet freed. Without this
# one, which is never touched, every block could fault its pages in again and take twice as long.
np.empty(8 * SMALL_CELLS)


def add(first: Any, second: Any) -> Any:
    """Add two results, which are arrays, numbers, None or nested tuples of them."""
    if not isinstance(first, tuple):
        return None if first is None else first + second
    sums = map(add, first, second)
    return tuple(sums) if type(first) is tuple else type(first)(*sums)


def downloaded(result: Any) -> Any:
    """Return a result, or a list of them, with its arrays on the host, after one wait."""
    arrays: list[Array] = []

    def mapped(part: Any, change: Callable[[Array], Any]) -> Any:
        if isinstance(part, Totals):
            return Totals(mapped(part.values, change), part.n_sums)
        if isinstance(part, tuple | list):
            parts = [mapped(each, change) for each in part]
            return type(part)(parts) if type(part) in (tuple, list) else type(part)(*parts)
        return change(part) if hasattr(part, "shape") and place_of(part) is not HOST else part

    mapped(result, arrays.append)
    if not arrays:
        return result
    copies = iter(to_host_together(arrays))
    return mapped(result, lambda _: next(copies))


class Pass(NamedTuple):
    """A function of one block, and how its results for consecutive blocks combine.

    The rest says what memory `work` needs, from which the kernels choose the size of a block.
    `row_cells` is the widest array that it makes, in cells per row, and `result_cells` the size
    of its result. It is `streaming` if it reads the columns only through the kernels, and so makes
    no tile itself. `reweighting` is the row function that it hands to them. A `serial` pass
    combines each result straight into the total, for totals too large to keep one for each thread.
    """

    work: Callable[[Block], Any]
    combine: Callable[[Any, Any], Any] = add
    row_cells: int = 1
    result_cells: int = 0
    streaming: bool = False
    serial: bool = False
    reweighting: Reweighting | None = None


def fold_spans(
    work: Callable[[slice], Any],
    combine: Callable[[Any, Any], Any],
    n_rows: int,
    size: tuple[int, int],
    place: Place,
    advance: Callable[[int], None] | None = None,
    *,
    serial: bool = False,
) -> Any:
    """Combine, in row order, the results of `work` on consecutive slices of rows."""
    rows, scratch_bytes = size
    if n_rows <= rows:
        total = work(slice(0, n_rows))
        if advance:
            advance(n_rows)
        return total
    span = rows if serial else rows * -(-n_rows // (rows * _MOST_TASKS))

    def run_span(first: int, stop: threading.Event) -> Any:
        result = work(slice(first, min(first + rows, n_rows)))
        for start in range(first + rows, min(first + span, n_rows), rows):
            if stop.is_set():
                break
            result = combine(result, work(slice(start, min(start + rows, n_rows))))
        return result

    firsts, total = range(0, n_rows, span), None
    with in_order(
        run_span, firsts, scratch_bytes, threaded=place is HOST and not serial
    ) as results:
        for first, result in zip(firsts, results, strict=True):
            total = combine(total, result) if first else result
            if advance:
                advance(min(span, n_rows - first))
    return total


def row_width(job: Pass, layout: Layout) -> int:
    return max(job.row_cells, layout.row_cells)
