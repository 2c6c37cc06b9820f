"""Reading on threads, ahead of the work."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
    parts, pool = iter(parts), ThreadPoolExecutor(n_threads, thread_name_prefix="gpureg")
    try:
        pending = deque(pool.submit(work, part) for part in islice(parts, 2 * n_threads + 4))
        while pending:
            made = pending.popleft().result()
            pending.extend(pool.submit(work, part) for part in islice(parts, 1))
            yield made
    finally:
        pool.shutdown(cancel_futures=True)
