"""How many rows a block has. It never depends on the number of threads, so neither do the sums.

Each function returns the rows, and the bytes that a thread needs for one block. Sizes are in cells.
"""

import math
from typing import NamedTuple

from gpureg.backend.kernels.block import Layout
from gpureg.backend.kernels.passes import SMALL_CELLS, Pass, row_width
from gpureg.backend.place import HOST, Place

# On the host a tile fits a core's cache. Numba's kernels do their own tiling.
_HOST_CELLS = SMALL_CELLS
_NUMBA_CELLS = 1 << 20
# On fewer, describing a block to those takes longer than NumPy does.
SMALLEST_BLOCK = 20_000
# A block that is read twice, with vectors made in between, must stay in cache.
_REVISITED_ROWS = 1 << 15
# All that a block takes on a device. One that takes nothing is limited by its labels' few bytes.
_DEVICE_CELLS = 6_500_000
_CUDA_ROWS = 1 << 25
# The CUDA kernels count rows and groups in an int, and a loop may step a whole grid past the last.
MOST_ROWS = (1 << 31) - (1 << 24)
# The most vectors that a row function has at once, where it runs as array calls.
_VECTORS = 12
# BLAS needs this many rows to reach its speed on wide blocks.
_FEWEST_ROWS = 2048
# A wide block's product must outlast its launches, which takes rows in proportion to its columns.
_WIDE_ROWS_EACH = 16
_WIDE_CELLS = 1 << 25
# A sparse block's pairs of entries outnumber the cells of its result by this much, if they can.
_PAIRS_EACH = 16
# The most that such a block copies of the matrix, or takes for its vectors.
_SPARSE_CELLS = 2_500_000


class Reading(NamedTuple):
    """The rows that a pass reads. Reading one makes `copied` cells, and none if it gives views.

    `revisited` blocks are changed through a product of their own before the pass sees them.
    """

    place: Place
    layout: Layout
    n_rows: int
    copied: int
    revisited: bool


def device_work_bytes(layout: Layout) -> int:
    """Return a generous bound on the device memory that a fit needs besides its rows."""
    block = max(_DEVICE_CELLS, min(3 * _WIDE_ROWS_EACH * layout.n_dense**2, _WIDE_CELLS))
    return 8 * (3 * block + 16 * layout.n_columns**2)


def for_tiles(job: Pass, reading: Reading) -> tuple[int, int]:
    job = _unfused(job)
    width = row_width(job, reading.layout)
    if reading.place is HOST:
        return _on_host(job, reading, _HOST_CELLS, width)
    makes_vectors = job.row_cells or reading.revisited
    # The products of short runs of rows take up to half as much again as the tile.
    tile = width + min(width // 2, width * width // 256)
    per_row = reading.copied + tile + 2 * job.row_cells + (_VECTORS if makes_vectors else 4)
    for_width = min(_WIDE_ROWS_EACH * reading.layout.n_dense, _WIDE_CELLS // per_row)
    return _on_device(job, reading, max(_DEVICE_CELLS // per_row, for_width), width)


def for_numba(job: Pass, reading: Reading) -> tuple[int, int]:
    job = _unfused(job)
    width = row_width(job, reading.layout)
    if not job.streaming:
        return for_tiles(job, reading)
    if reading.copied or job.row_cells > 2:
        # Between calls of the kernels, the threads wait for Python's lock.
        return _on_host(job, reading, 3 * _HOST_CELLS, width, copies=2)
    cells = min(max(reading.n_rows * width // 16, _NUMBA_CELLS // 2), _NUMBA_CELLS)
    if reading.revisited or job.reweighting or reading.layout.coded:
        cells = min(cells, _REVISITED_ROWS * width)
    rows = _even(reading.n_rows, max(cells, 4 * job.result_cells) // width, width)
    return rows, 8 * (256 * width + job.result_cells)


def for_cuda(job: Pass, reading: Reading, *, is_fused: bool) -> tuple[int, int]:
    """`is_fused` says that the pass's row function, if it has one, runs within its kernel."""
    job = job if is_fused else _unfused(job)
    if not job.streaming or job.row_cells > 2:
        return for_tiles(job, reading)
    per_row = reading.copied + (_VECTORS if job.row_cells or reading.revisited else 0)
    rows = min(_DEVICE_CELLS // per_row, _CUDA_ROWS) if per_row else _CUDA_ROWS
    return _on_device(job, reading, rows, row_width(job, reading.layout))


def for_sparse(job: Pass, reading: Reading, row_entries: float) -> tuple[int, int]:
    """The kernels work through a block in runs, so only what it has for every row limits it."""
    entries = math.ceil(row_entries) + 1
    n_products = job.reweighting.width - job.reweighting.n_whitened if job.reweighting else 0
    has_vectors = job.reweighting or reading.revisited
    per_row = reading.copied + job.row_cells + n_products + (_VECTORS if has_vectors else 2)
    if reading.place is not HOST:
        return _even(reading.n_rows, _DEVICE_CELLS // (per_row + job.row_cells), entries), 1
    for_result = 2 * _PAIRS_EACH * job.result_cells // entries**2
    wanted = max(_NUMBA_CELLS // (entries + job.row_cells), for_result)
    rows = _even(reading.n_rows, min(wanted, _SPARSE_CELLS // per_row), entries + job.row_cells)
    return rows, 8 * (rows * per_row // 2 + job.result_cells)


def run_rows(place: Place, row_cells: float, n_columns: int = 0) -> int:
    """Return the rows in a run of a sparse block, each run of which also visits every column."""
    cells = max(3 * _HOST_CELLS if place is HOST else _DEVICE_CELLS // 4, 8 * n_columns)
    return max(int(cells / (row_cells + 2)), _FEWEST_ROWS // 4, 1)


def _unfused(job: Pass) -> Pass:
    """Count the products that a row function is given, if it runs apart from the kernel."""
    if job.reweighting is None:
        return job
    return job._replace(row_cells=max(job.row_cells, job.reweighting.width, 1))


def _on_host(
    job: Pass, reading: Reading, cells: int, width: int, copies: int = 1
) -> tuple[int, int]:
    rows = _even(reading.n_rows, max(cells, 2 * job.result_cells) // width, width)
    return rows, 8 * (copies * rows * width + job.result_cells)


def _on_device(job: Pass, reading: Reading, rows: int, width: int) -> tuple[int, int]:
    return _even(reading.n_rows, max(rows, 2 * job.result_cells // width), width), 1


def _even(n_rows: int, rows: int, width: int) -> int:
    """Equal blocks in an even number keep the last threads from idling."""
    n_blocks = -(-n_rows // max(rows, _FEWEST_ROWS))
    if n_blocks < 2 or n_rows * width <= _HOST_CELLS:
        return max(n_rows, 1)
    return -(-n_rows // (n_blocks + n_blocks % 2))
