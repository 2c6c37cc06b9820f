"""How a pass over rows in memory is cut into blocks and spread over threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from gpureg.backend import cuda_fused, jit
from gpureg.backend.block import Block, Layout
from gpureg.backend.place import HOST, Place
from gpureg.backend.threads import holding_cores, in_order

# Block sizes in cells. On the host a block fits a core's cache. A fused kernel does its own
# tiling, and a device needs enough work to hide a launch.
_HOST_CELLS = 1 << 17
_FUSED_CELLS = 1 << 20
_DEVICE_CELLS = 1 << 22
# BLAS needs this many rows to reach its speed on wide blocks.
_FEWEST_ROWS = 2048
_REVISITED_ROWS = 1 << 15
_MOST_TASKS = 128
_THREADED_FACTOR = 1500


def working(place: Place, n_rows: int | None, n_columns: int) -> AbstractContextManager[object]:
    """Return the context for all the work of one call, on a design of this size.

    After a threaded call, OpenBLAS's threads spin for a tenth of a second, and would take the
    cores from the next pass. So between passes it runs on one, unless the factor is large.
    """
    small = n_rows is not None and n_rows * n_columns <= _HOST_CELLS
    if place is not HOST or small or n_columns > _THREADED_FACTOR:
        return place.active()
    return _on_one_blas_thread()


@contextmanager
def _on_one_blas_thread() -> Iterator[None]:
    with HOST.active(), holding_cores():
        yield


def add(first: Any, second: Any) -> Any:
    """Add two results, which are arrays, numbers, None or nested tuples of them."""
    if not isinstance(first, tuple):
        return None if first is None else first + second
    sums = map(add, first, second)
    return tuple(sums) if type(first) is tuple else type(first)(*sums)


class Pass(NamedTuple):
    """A function of one block, and how its results for consecutive blocks combine.

    `row_cells` is the widest array that `work` makes, in cells per row, if that is wider than
    the dense columns. `result_cells` is the size of its result. `streaming` says that `work`
    makes no copy of the block when the fused kernels run. A `serial` pass combines each
    result straight into the total, for totals too large to keep one for each thread. `products`
    says that most of the work is in that module's functions, which do well on larger blocks.
    """

    work: Callable[[Block], Any]
    combine: Callable[[Any, Any], Any] = add
    row_cells: int = 0
    result_cells: int = 0
    streaming: bool = False
    serial: bool = False
    products: bool = False


def block_size(
    job: Pass, place: Place, layout: Layout, n_rows: int, *, views: bool, revisited: bool = False
) -> tuple[int, int]:
    """Return the rows in a block and the bytes that a thread needs for one.

    The size does not depend on the number of threads, and so neither do the sums.
    """
    width = max(job.row_cells, layout.n_dense + 2 * len(layout.coded))
    if n_rows * width <= _HOST_CELLS:
        return max(n_rows, 1), 1
    fused = job.streaming and views and jit.takes(place, layout)
    cells = _HOST_CELLS if place is HOST else _DEVICE_CELLS
    copies = 1
    if job.products and not fused and jit.takes(place, layout):
        # The kernels do their own tiling, and between calls the threads wait for Python's lock.
        cells, copies = 3 * _HOST_CELLS, 2
    if job.streaming and views and cuda_fused.takes(place, layout):
        # No tile is made, so only the vectors with an entry for each row take memory.
        cells = _DEVICE_CELLS * width
    if fused:
        cells = min(max(n_rows * width // 16, _FUSED_CELLS // 2), _FUSED_CELLS)
        # A block that is read twice, with vectors made in between, must stay in cache.
        cells = min(cells, _FUSED_CELLS, _REVISITED_ROWS * width) if revisited else cells
    rows = max(cells // width, _FEWEST_ROWS, (4 if fused else 2) * job.result_cells // width)
    n_blocks = -(-n_rows // rows)
    if n_blocks > 1:
        # Equal blocks in an even number keep the last threads from idling.
        n_blocks += n_blocks % 2
    rows = -(-n_rows // n_blocks)
    return rows, 8 * ((256 if fused else copies * rows) * width + job.result_cells)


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
