"""Reading on threads, ahead of the work."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import TypeVar

Part = TypeVar("Part")
Made = TypeVar("Made")


def read_ahead(parts: Generator[Part, None, None]) -> Iterator[Part]:
    """Yield `parts`, while a thread makes the next one. Many callers want only the first."""
    with closing(parts), ThreadPoolExecutor(1, thread_name_prefix="gpureg") as reader:
        yield from islice(parts, 1)
        pending = reader.submit(next, parts, None)
        while (part := pending.result()) is not None:
            pending = reader.submit(next, parts, None)
            yield part


def mapped_ahead(
    work: Callable[[Part], Made], parts: Iterable[Part], n_threads: int
) -> Generator[Made, None, None]:
    """Yield `work` of each part in order, while threads do it for the next few."""
    if n_threads == 1:
        yield from map(work, parts)
        return
    pool = ThreadPoolExecutor(n_threads, thread_name_prefix="gpureg")

    def submitted() -> Iterator[Future[Made]]:
        try:
            yield from (pool.submit(work, part) for part in parts)
        except Exception as error:
            # It waits its turn, so that what comes before it does not depend on the threads.
            (failed := Future[Made]()).set_exception(error)
            yield failed

    try:
        futures = submitted()
        pending = deque(islice(futures, n_threads + 2))
        while pending:
            made = pending.popleft().result()
            pending.extend(islice(futures, 1))
            yield made
    finally:
        pool.shutdown(cancel_futures=True)
