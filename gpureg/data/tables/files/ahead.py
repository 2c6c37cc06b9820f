"""Reading on a thread, one step ahead of the work."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import TypeVar

Part = TypeVar("Part")


def read_ahead(parts: Generator[Part, None, None]) -> Iterator[Part]:
    """Yield `parts`, while a thread makes the next one. Many callers want only the first."""
    with closing(parts), ThreadPoolExecutor(1, thread_name_prefix="gpureg") as reader:
        yield from islice(parts, 1)
        pending = reader.submit(next, parts, None)
        while (part := pending.result()) is not None:
            pending = reader.submit(next, parts, None)
            yield part
