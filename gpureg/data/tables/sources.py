"""An input as an ordered series of parts, such as the batches of a file."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import Any, Protocol


class Source(Protocol):
    """The parts may be tables or chunks. A source may be read any number of times."""

    def map(self, change: Callable[[Any], Any]) -> "Source":
        """Return the source whose parts are `change` of these."""

    def fold(self, work: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
        """Combine, in order, the results of `work` on the parts."""

    def each(self, work: Callable[[Any], Any]) -> Iterator[Any]:
        """Yield `work` of each part, reading no further than the results are taken."""


@dataclass(frozen=True)
class InMemory:
    """One part, held as it is. `check` raises if what it was read from has since changed."""

    part: Any
    check: Callable[[], None] | None = None

    def map(self, change: Callable[[Any], Any]) -> "InMemory":
        return InMemory(change(self.part), self.check)

    def fold(self, work: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
        if self.check:
            self.check()
        return work(self.part)

    def each(self, work: Callable[[Any], Any]) -> Iterator[Any]:
        yield work(self.part)


@dataclass(frozen=True)
class Stream:
    """Parts that are made afresh for each pass, of which only a few are in memory at a time."""

    parts: Callable[[], Iterator[Any]]

    def map(self, change: Callable[[Any], Any]) -> "Stream":
        return Stream(lambda: map(change, self.parts()))

    def fold(self, work: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
        return reduce(combine, map(work, self.parts()))

    def each(self, work: Callable[[Any], Any]) -> Iterator[Any]:
        return map(work, self.parts())


def read_ahead(parts: Generator[Any, None, None]) -> Iterator[Any]:
    """Yield `parts`, while a thread makes the next one. Many callers want only the first."""
    with closing(parts), ThreadPoolExecutor(1, thread_name_prefix="gpureg") as reader:
        yield from islice(parts, 1)
        pending = reader.submit(next, parts, None)
        while (part := pending.result()) is not None:
            pending = reader.submit(next, parts, None)
            yield part
