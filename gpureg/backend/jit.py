"""When the Numba kernels are loaded, and which blocks they take.

Loading takes about half a second, and several the first time on a machine. So a process starts
on NumPy, and loads them only when it comes back for more after a large amount of work.
"""

import os
import threading
from types import ModuleType

from gpureg.backend.block import Block, Layout
from gpureg.backend.place import HOST, Place
from gpureg.backend.threads import SCRATCH_BYTES

# All in cells, that is rows times columns.
SMALLEST_BLOCK = 20_000
SMALLEST_JOB = 200_000
LOAD_AFTER = 20_000_000
# One job that is this large repays the load. For a stream the cores are shared with the reading.
LOAD_AT_ONCE = 4_000_000_000
LOAD_FOR_STREAM = 300_000_000

# BLAS is poor on designs up to this wide, whatever the processor.
_ALWAYS_FASTER = 130

_kernels: ModuleType | None = None
_cells_seen = 0
_loading = threading.Lock()


def note_job(cells: int, *, streamed: bool = False) -> None:
    """Record that a job of this size starts on the host, and load the kernels if it is time."""
    global _cells_seen
    if _kernels is None and cells >= SMALLEST_JOB:
        if _cells_seen >= LOAD_AFTER or cells >= (LOAD_FOR_STREAM if streamed else LOAD_AT_ONCE):
            load()
        _cells_seen += cells


def load() -> None:
    global _kernels
    with _loading:
        from gpureg.backend import fused

        _kernels = fused


def takes(place: Place, layout: Layout) -> bool:
    """Say whether the kernels are loaded and beat BLAS on this layout."""
    if _kernels is None or place is not HOST or layout.coded:
        return False
    width = layout.n_dense
    if width <= _ALWAYS_FASTER:
        return True
    # Each worker holds a product of its own, where BLAS's threads share one.
    return _kernels.LANES == 8 and 16 * width**2 * (os.cpu_count() or 1) <= SCRATCH_BYTES


def kernels_for(block: Block) -> ModuleType | None:
    if _kernels is None or block.n_rows * block.layout.n_dense < SMALLEST_BLOCK:
        return None
    return _kernels if takes(block.place, block.layout) else None


if hasattr(os, "register_at_fork"):
    # A child forked during the load would inherit a half-imported module and its locks.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )
