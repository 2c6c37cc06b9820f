"""When the Numba kernels are loaded.

Loading takes about half a second, and several the first time on a machine. So a process starts
on NumPy, and loads them only when it comes back for more after a large amount of work.
"""

import os
import threading
from typing import Any

# All in cells, that is rows times columns.
SMALLEST_JOB = 200_000
LOAD_AFTER = 20_000_000
# One job that is this large repays the load. For a stream the cores are shared with the reading.
LOAD_AT_ONCE = 4_000_000_000
LOAD_FOR_STREAM = 300_000_000

_kernels: Any = None
_cells_seen = 0
_loading = threading.Lock()


def for_job(cells: int, *, streamed: bool = False) -> Any:
    """Record that a job of this size starts on the host. Return the kernels, once it is time."""
    global _cells_seen
    if _kernels is None and cells >= SMALLEST_JOB:
        if _cells_seen >= LOAD_AFTER or cells >= (LOAD_FOR_STREAM if streamed else LOAD_AT_ONCE):
            load()
        _cells_seen += cells
    return _kernels


def load() -> None:
    global _kernels
    with _loading:
        from gpureg.backend.kernels.on_numba import NUMBA

        _kernels = NUMBA


if hasattr(os, "register_at_fork"):
    # A child forked during the load would inherit a half-imported module and its locks.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )
