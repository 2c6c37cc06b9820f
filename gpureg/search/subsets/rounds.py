"""The branch and bound on all cores, with an answer that does not depend on their number.

The waiting nodes are dealt into lots. In a round each lot is searched for a fixed number of
operations against its own copy of the records, and the copies are then merged in order. Neither
the lots nor the rounds know of the threads.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from gpureg.backend.kernels import background, jit
from gpureg.backend.place import Array
from gpureg.backend.threads import SCRATCH_BYTES, in_order
from gpureg.search.subsets import branch, nodes
from gpureg.search.subsets.nodes import Problem, Records, Stack

# It is told of the nodes visited and the operations spent, and may say stop.
CarryOn = Callable[[int, int], bool]

Found = TypeVar("Found")

_KERNEL = (f"{__package__}.compiled",)
_MOST_LOTS = 128
# A few milliseconds of compiled work.
_SLICE = 15_000_000
_FIRST_SLICE = 500_000
# Python takes so long for an operation.
_SECONDS = 2.5e-7
# The seconds that loading the kernel takes, and compiling it.
_SHORT, _COMPILING = 0.4, 6.0
_FEW_COLUMNS = 24
# Among so few, steps forward and backward would take as long as the search that they shorten.
_FEW_TERMS = 10


class Lot(NamedTuple):
    """Some waiting nodes: what each does with each term, and its range of df."""

    roles: Array
    ranges: Array

    def part(self, which: slice) -> "Lot":
        return Lot(self.roles[which], self.ranges[which])


class _Outcome(NamedTuple):
    rest: Lot
    records: Records
    n_visited: int
    work: int


class _KernelLoadedError(Exception):
    """Ends the searches that Python has begun."""


def on_one_path(searches: Callable[[], Found]) -> Found:
    """Run some searches either all in Python, or all compiled.

    Nobody can tell how long they will be, so Python goes on until there is a kernel. They then
    start again, since the two may choose differently among models that tie.
    """
    if not jit.obtain(*_KERNEL, seconds=0.0):
        with suppress(_KernelLoadedError):
            found = searches()
            # Another thread may have loaded it between two of them.
            if not jit.obtain(*_KERNEL, seconds=0.0):
                return found
    return searches()


def least_rss(problem: Problem, records: Records, carry_on: CarryOn) -> Records | None:
    """Return the records once no model can beat them, or None if `carry_on` says stop.

    Call it within `on_one_path`.
    """
    n_terms, scratch = len(problem.starts) - 1, _Scratch(problem)
    root = Lot(np.full((1, n_terms), nodes.FREE), np.array([[0, len(records.rss) - 1]]))
    first_records = (branch.FORWARD, branch.BACKWARD) if n_terms > _FEW_TERMS else ()
    for way in (*first_records, branch.BOTH):
        lots, budget = [root], _FIRST_SLICE
        while lots:
            outcomes = _round(scratch, records, lots, budget, way, carry_on)
            if outcomes is None:
                return None
            for outcome in outcomes:
                better = outcome.records.rss < records.rss * (1 - nodes.MARGIN)
                records.rss[better] = outcome.records.rss[better]
                records.terms[better] = outcome.records.terms[better]
            lots = [outcome.rest for outcome in outcomes if len(outcome.rest.roles)]
            lots, budget = _dealt(lots) if budget == _SLICE else lots, _SLICE
    return records


def no_records(problem: Problem) -> Records:
    size, n_terms = len(problem.scales), len(problem.starts) - 1
    return Records(np.full(size, np.inf), np.zeros((size, n_terms), dtype=bool), np.empty(size))


def _round(
    scratch: "_Scratch", records: Records, lots: list[Lot], budget: int, way: int, carry_on: CarryOn
) -> list[_Outcome] | None:
    problem, outcomes = scratch.problem, []

    def work(lot: Lot, stop: threading.Event) -> _Outcome:
        return _visit(scratch, records, lot, budget, way, stop)

    # Only the tables of the first few levels are ever touched.
    touched = min(64 * problem.columns.size, SCRATCH_BYTES // _MOST_LOTS)
    with in_order(work, lots, touched, threaded=len(lots) > 1) as each:
        for outcome in each:
            outcomes.append(outcome)
            if not carry_on(outcome.n_visited, outcome.work):
                return None
    return outcomes


def _visit(
    scratch: "_Scratch", records: Records, lot: Lot, budget: int, way: int, stop: threading.Event
) -> _Outcome:
    problem, stack, compiled = scratch.problem, scratch.stack(), jit.obtain(*_KERNEL, seconds=0.0)
    count, own = len(lot.roles), Records(*(each.copy() for each in records))
    stack.roles[:count], stack.nodes[:count, : nodes.WIDTH] = lot
    n_visited = work = 0
    if compiled:
        count, n_visited, work = compiled.search(problem, own, stack, count, budget, way)
    while not compiled and count and work < budget and not stop.is_set():
        if _loads_kernel(scratch):
            raise _KernelLoadedError
        share = min(budget - work, _FIRST_SLICE)
        count, visited, spent = branch.search(problem, own, stack, count, share, way)
        n_visited, work = n_visited + visited, work + spent
        scratch.seconds += spent * _SECONDS
    rest = Lot(stack.roles[:count].copy(), stack.nodes[:count, : nodes.WIDTH].copy())
    return _Outcome(rest, own, int(n_visited), int(work))


def _loads_kernel(scratch: "_Scratch") -> bool:
    if scratch.seconds < _SHORT and len(scratch.problem.floors) <= _FEW_COLUMNS:
        return False
    # If no other process can compile it, this one does once it has lost as much time.
    patience = math.inf if background.is_compiling(_KERNEL) else _COMPILING - scratch.seconds
    return bool(jit.obtain(*_KERNEL, seconds=_SHORT, long=_SHORT, compiling=patience))


def _dealt(lots: list[Lot]) -> list[Lot]:
    """Halve the lots that have several nodes, as far as the number of lots allows."""
    for _ in range(2):
        spare, halves = _MOST_LOTS - len(lots), []
        for lot in lots:
            if spare and len(lot.roles) > 1:
                halves += [lot.part(slice(1, None, 2)), lot.part(slice(0, None, 2))]
                spare -= 1
            else:
                halves.append(lot)
        lots = halves
    return lots


class _Scratch(threading.local):
    """A stack for each thread, and about how long Python has searched on it."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.seconds = problem, 0.0
        self._stack: Stack | None = None

    def stack(self) -> Stack:
        if self._stack is None:
            (size, n_rows), n_terms = self.problem.columns.shape, len(self.problem.starts) - 1
            depth, stride = n_terms + 2, (max(size, n_terms) + 7) // 8 * 8
            self._stack = Stack(
                roles=np.zeros((depth, n_terms), dtype=np.int8),
                nodes=np.zeros((depth, nodes.N_ENTRIES), dtype=np.int64),
                owners=np.zeros((depth, size), dtype=np.int64),
                errors=np.zeros(depth),
                tables=np.empty((2 * depth, size, stride)),
                fresh=np.empty((size, max(size, n_rows))),
                vectors=np.zeros((nodes.N_VECTORS, stride)),
            )
        return self._stack
