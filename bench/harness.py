"""Timing, memory and the printed table, for every benchmark."""

import gc
import importlib
import os
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from gpureg.backend.place import to_host

_SECONDS_PER_ENTRY = 1.0
_FEWEST_RUNS = 3
# Work that takes this long is run only once.
SLOW_SECONDS = 8.0


@dataclass(frozen=True)
class Entry:
    """`run` does the work and returns the answer to compare, or None if it has none."""

    name: str
    run: Callable[[], object]
    tolerance: float = 1e-6


def unchecked(name, run):
    """Return an entry whose answer is of another kind than the first's."""
    return Entry(name, lambda: (run(), None)[1])


def optional(module):
    """Return a peer's module, or None if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def shared_problems():
    """Return the module of the seeded problems on which the speed targets are stated."""
    sys.path.append(str(Path(__file__).resolve().parents[2] / "shared"))
    return optional("problems") or sys.exit("This suite needs ../shared/problems.py.")


def median_time(run, synchronise, budget=_SECONDS_PER_ENTRY):
    """Return the median time of runs after a first that is not counted, and the answer."""
    times = []
    while len(times) < _FEWEST_RUNS or sum(times[1:]) < budget:
        start = time.perf_counter()
        answer = run()
        synchronise()
        times.append(time.perf_counter() - start)
        if times[0] > SLOW_SECONDS:
            return times[0], answer
        if len(times) > 1 and (min(times) > _SECONDS_PER_ENTRY or len(times) > 3000):
            break
    return float(np.median(times[1:])), answer


def disagreement(answer, expected):
    answer, expected = (np.ravel(each).astype(float) for each in (answer, expected))
    return np.nanmax(np.abs(answer - expected)) / np.nanmax(np.abs(expected))


def peak_bytes(run, on_gpu):
    """Return the most memory that one run adds: the greater of traced and resident growth.

    What Arrow allocates counts as traced.
    """
    if on_gpu:
        pool = importlib.import_module("cupy").get_default_memory_pool()
        pool.free_all_blocks()
        before = pool.total_bytes()
        run()
        return pool.total_bytes() - before
    process, done = psutil.Process(), threading.Event()
    gc.collect()
    resident, arrow = [process.memory_info().rss], [pa.total_allocated_bytes()]

    def watch():
        while not done.wait(0.002):
            resident.append(process.memory_info().rss)
            arrow.append(pa.total_allocated_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    tracemalloc.start()
    try:
        run()
        traced = tracemalloc.get_traced_memory()[1] + max(arrow) - arrow[0]
        return max(traced, max(resident) - resident[0])
    finally:
        tracemalloc.stop()
        done.set()
        watcher.join()


class Bench:
    """Prints a table for each comparison, and remembers whether all answers agreed."""

    def __init__(self, *, on_gpu, scale, only_gpureg, cells=(), first=()):
        self.on_gpu, self.scale, self.only_gpureg = on_gpu, scale, only_gpureg
        self.device = "cuda" if on_gpu else None
        self.agreed, self.cells = True, set(cells)
        # The interfaces whose first calls are timed. Every call of a command is a first one.
        self.first = set(first) - {"command"}
        # The fastest peer's time over gpureg's, for each cell of the grid: warm, and at first.
        self.ratios, self.first_ratios = {}, {}
        # That of the last comparison's first entry, for a peer that is timed by its own clock.
        self.first_time = None

    def wants(self, name, among):
        """Say whether to time one of the grid's features or interfaces."""
        return name in self.cells or not self.cells.intersection(among)

    def rows(self, count):
        return max(int(count * self.scale), min(count, 3000))

    def put(self, array):
        return importlib.import_module("cupy").asarray(array) if self.on_gpu else array

    def synchronise(self):
        if self.on_gpu:
            importlib.import_module("cupy").cuda.Device().synchronize()

    def compare(self, title, entries):
        """Time the entries. Ratios and differences are against the first."""
        print(f"\n{title}\n  {'':34}{'ms':>10}{'ratio':>8}{'peak MB':>9}{'difference':>12}")
        first_time = first_answer = None
        for entry in entries:
            if self.only_gpureg and not entry.name.startswith(("gpureg", "bare")):
                continue
            # Threads that a library leaves spinning would be charged to the next one.
            time.sleep(0.2)
            seconds, answer = median_time(entry.run, self.synchronise)
            self.first_time = first_time = first_time or seconds
            note = ""
            if answer is not None:
                answer = to_host(answer)
                first_answer = answer if first_answer is None else first_answer
                gap = disagreement(answer, first_answer)
                self.agreed &= bool(gap <= entry.tolerance)
                note = f"{gap:12.0e}" + ("" if gap <= entry.tolerance else "  DISAGREES")
            memory = peak_bytes(entry.run, self.on_gpu) / 1e6 if seconds < 6 else np.nan
            digits = 3 if seconds < 1e-3 else 1
            print(
                f"  {entry.name:34}{seconds * 1e3:10.{digits}f}{seconds / first_time:8.2f}"
                f"{memory:9.0f}{note}",
                flush=True,
            )


def describe_machine():
    import threadpoolctl

    pools = {
        f"{pool['internal_api']} ({pool.get('architecture')}, {pool['num_threads']} threads)"
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    }
    return f"{os.cpu_count()} cores, NumPy {np.__version__}, {', '.join(sorted(pools))}"


def linear_data(n_rows, width, seed=0):
    """Return columns with means from 1 to 10, and a response with an R-squared near 0.9."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, width))
    X += rng.uniform(1, 10, width)
    return X, X @ rng.normal(size=width) * (3 / width**0.5) + rng.standard_normal(n_rows)
