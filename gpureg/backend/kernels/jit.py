"""When the Numba kernels are loaded, and where they are compiled.

Loading takes about 0.3 s, and compiling many seconds. So a process starts on NumPy, and loads a
module of kernels once it has spent as long without them. What the cache lacks is compiled by
another process meanwhile. A fit asks once, at its start, and keeps the answer. Kernels that Dask's
workers would run are taken only once all of those have them too.
"""

import math
import os
import threading
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from gpureg.backend.kernels import background, store
from gpureg.errors import DeviceError

DENSE = "gpureg.backend.kernels.on_numba"
# In cells, that is rows times columns.
SMALLEST_JOB = 200_000
CELLS_PER_SECOND = 500_000_000

# All in seconds of portable work, as estimated from sizes. No clock has a say in the path.
_LOAD = 0.3
_COMPILE_AFTER = 0.04
# One plain fit this long repays the load. For a stream the cores are shared with the reading.
_LONG_FIT, _LONG_STREAM = 8.0, 0.6

_loaded: dict[store.Key, Any] = {}
_unavailable: set[store.Key] = set()
# The sum of the jobs that have run without each module, and the longest of them.
_spent: dict[store.Key, tuple[float, float]] = {}
_is_pinned = False
_loading = threading.Lock()


def setting() -> str:
    value = "compiled" if _is_pinned else os.environ.get("GPUREG_KERNELS") or "auto"
    if value not in ("auto", "compiled", "portable"):
        raise DeviceError(f"GPUREG_KERNELS must be auto, compiled or portable; got {value!r}.")
    return value


def load() -> None:
    """Take the compiled path from now on, and wait for the compiler wherever that is needed."""
    global _is_pinned
    _is_pinned = True
    prepared((DENSE,))


def for_job(cells: int, *, streamed: bool = False, by_dask: bool = False) -> Any:
    """Record that a job of this size starts on the host. Return the dense kernels, if due."""
    long = _LONG_STREAM if streamed else _LONG_FIT
    module = for_cells(DENSE, cells=cells, long=long, by_dask=by_dask)
    return module and module.NUMBA


def for_cells(*key: Any, cells: float, long: float = _LONG_STREAM, by_dask: bool = False) -> Any:
    """Call `obtain` for a job that takes as long as a plain fit of so many cells.

    With `by_dask`, the kernels will run in Dask's tasks.
    """
    module = obtain(*key, seconds=cells / CELLS_PER_SECOND * (cells >= SMALLEST_JOB), long=long)
    return module if module and (not by_dask or _workers_have(key)) else None


def _workers_have(key: store.Key) -> bool:
    """Say whether every worker of a Dask cluster has loaded them. The others start to compile."""
    from dask.base import get_scheduler

    client: Any = getattr(get_scheduler(), "__self__", None)
    if not hasattr(client, "run") or setting() == "compiled":
        return True
    # A worker that is lost just now must not fail the fit.
    answers = client.run(_is_ready, *key, on_error="return")
    # An adaptive cluster may have no workers yet, and those that come may have empty caches.
    return bool(answers) and all(answer is True for answer in answers.values())


def _is_ready(*key: Any) -> bool:
    """Load these kernels if the cache has them, and otherwise have them compiled meanwhile."""
    return obtain(*key, seconds=_LOAD) is not None


def obtain(*key: Any, seconds: float, long: float = _LOAD, compiling: float = math.inf) -> Any:
    """Return a module of kernels, or None if this job is better done without it.

    `key` is the module's name, and the arguments of its `prepare`, if it has one. The job takes
    `seconds` on the portable path. From `long` it repays the load alone, and from `compiling` it
    repays the wait for the compiler.
    """
    path = setting()
    if path == "portable":
        return None
    if path == "compiled" or key in _loaded or seconds >= compiling:
        return prepared(key)
    if not seconds or key in _unavailable or background.is_compiling(key):
        return None
    spent, longest = _spent.get(key, (0.0, 0.0))
    _spent[key] = spent + seconds, max(longest, seconds)
    if _loaded:
        # Most of the first load is Numba's own import.
        is_due = spent + seconds >= _LOAD / 10
    else:
        # A script that makes one fit, or compares two, would not get the time back.
        is_due = seconds >= long or spent >= max(_LOAD, 2 * longest)
    if store.is_marked(key):
        if not is_due:
            return None
        try:
            return prepared(key, may_compile=False)
        except store.NotCachedError:
            pass
    if (is_due or spent >= _COMPILE_AFTER) and not background.start(key):
        _unavailable.add(key)
    return None


def prepared(key: store.Key, *, may_compile: bool = True) -> Any:
    """Import a module of kernels, and have it load every version of them that the job can call."""
    if key not in _loaded:
        if may_compile:
            background.stop(key)
        with _loading, nullcontext() if may_compile else store.only_loading():
            module = import_module(key[0])
            if hasattr(module, "prepare"):
                module.prepare(*key[1:])
            store.mark(key)
            _loaded[key] = module
    return _loaded[key]


if hasattr(os, "register_at_fork"):
    # A child forked during the load would inherit a half-imported module and its locks.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )
