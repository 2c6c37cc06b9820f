"""Worker threads for passes over host memory."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np

from gpureg.backend.quotas import usable_cores

Task = TypeVar("Task")
Result = TypeVar("Result")

# All workers' scratch memory together stays below this.
SCRATCH_BYTES = 64 << 20


@dataclass
class _Hold:
    """BLAS's thread count belongs to the process, so one caller at a time may change it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    owner: int | None = None
    user_limit: int = 1
    # The user's count for each BLAS library that is held.
    counts: dict[Any, int] = field(default_factory=dict)
    # By their number of workers. Starting threads takes as long as a short pass does.
    pools: dict[int, ThreadPoolExecutor] = field(default_factory=dict)

    def restore_counts(self) -> None:
        counts, self.counts = self.counts, {}
        for library, count in counts.items():
            library.set_num_threads(count)
        for library in counts:
            # From threadpoolctl 3.8, other threads' limits are ignored until this one lets go.
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()

    def end_pools(self) -> None:
        while self.pools:
            self.pools.popitem()[1].shutdown(cancel_futures=True)


_hold = _Hold()


def _blas() -> Any:
    # SciPy brings a BLAS of its own, and may be imported after the first fit.
    return _find_blas("scipy.linalg.lapack" in sys.modules)


@cache
def _find_blas(_has_scipy: bool) -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def blas_limits() -> list[int]:
    return [library.num_threads for library in _blas().lib_controllers]


def thread_limit() -> int:
    """Return how many threads may run: the usable cores, or fewer if BLAS is set to fewer."""
    if _hold.owner is not None:
        return _hold.user_limit
    limits = blas_limits()
    if not limits:
        # Apple's Accelerate cannot be asked.
        settings = (
            os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
        )
        limits = [int(setting) for setting in settings if setting.isdigit()]
    return max(1, min([usable_cores(), *limits]))


@contextmanager
def holding_cores() -> Iterator[bool]:
    """Hold BLAS to one thread, and say whether the cores are this caller's to use.

    They are not if another thread holds them: the cores are then busy anyway.
    """
    hold = _hold
    if hold.owner == threading.get_ident():
        yield True
        return
    with ExitStack() as stack:
        if not hold.lock.acquire(blocking=False):
            yield False
            return
        stack.callback(hold.lock.release)
        stack.callback(setattr, hold, "owner", None)
        hold.user_limit, hold.owner = thread_limit(), threading.get_ident()
        stack.callback(hold.restore_counts)
        hold.counts = {library: library.num_threads for library in _blas().lib_controllers}
        for library in hold.counts:
            library.set_num_threads(1)
        stack.callback(hold.end_pools)
        yield True


@contextmanager
def in_order(
    work: Callable[[Task, threading.Event], Result],
    tasks: Sequence[Task],
    scratch_bytes: int,
    *,
    threaded: bool,
) -> Iterator[Iterator[Result]]:
    """Give the results of `work` on each task, in task order, from threads where that helps.

    The event that `work` receives is set once its result is no longer wanted, as after Ctrl-C.
    No thread outlives the hold on the cores, so there is no pool to repair after a fork.
    """
    stop = threading.Event()
    with ExitStack() as stack:
        limit = thread_limit() if threaded and stack.enter_context(holding_cores()) else 1
        affordable = SCRATCH_BYTES // scratch_bytes
        workers = min(limit, len(tasks), affordable)
        # With blocks so large that most cores would idle, BLAS's own threads do better.
        if workers < 2 or affordable < min(limit / 2, 8):
            if limit > 1:
                stack.enter_context(_blas().limit(limits=limit))
            yield (work(task, stop) for task in tasks)
            return
        if workers not in _hold.pools:
            _hold.pools[workers] = ThreadPoolExecutor(workers, "gpureg", _start_worker, (_hold,))
        pending: deque[Future[Result]] = deque()
        stack.callback(_abandon, pending, stop)
        pending.extend(_hold.pools[workers].submit(work, task, stop) for task in tasks)
        yield _results(pending)


def _start_worker(hold: _Hold) -> None:
    """MKL and OpenMP builds keep a count for each thread, and NumPy an error state."""
    np.seterr(all="ignore")
    for library in hold.counts:
        if library.num_threads > 1:
            library.set_num_threads(1)


def _results(pending: deque[Future[Result]]) -> Iterator[Result]:
    """Let go of each result once it is taken."""
    while pending:
        pending[0].result()
        yield pending.popleft().result()


def _abandon(pending: deque[Future[Result]], stop: threading.Event) -> None:
    stop.set()
    wait([future for future in pending if not future.cancel()])


def _forget_parent_pass() -> None:
    global _hold
    parent, _hold = _hold, _Hold()
    parent.restore_counts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent_pass)
