"""What is kept for as long as one call of the user's lasts, and no longer.

A result refers to its design. Whatever only makes passes quicker belongs to the call instead, so
that a list of results does not fill the memory.
"""

import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast


class _Closable(Protocol):
    def close(self) -> None: ...


Kept = TypeVar("Kept", bound=_Closable)


class _Calls(threading.local):
    """Marks out each thread's calls. A generator would take three times as long to do it."""

    def __init__(self) -> None:
        self.depth = 0
        self.kept: dict[Any, _Closable] = {}

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth and self.kept:
            kept, self.kept = self.kept, {}
            for each in kept.values():
                each.close()


_calls = _Calls()


def one_call() -> _Calls:
    """Mark out a call. One within another is part of it."""
    return _calls


def for_this_call(key: Any, make: Callable[[], Kept]) -> Kept | None:
    """Return what this thread's call has under `key`, which is closed when the call ends."""
    if not _calls.depth:
        return None
    if key not in (kept := _calls.kept):
        kept[key] = make()
    return cast(Kept, kept[key])
