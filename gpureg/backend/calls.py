"""What is kept for as long as one call of the user's lasts, and no longer.

A result refers to its design. Whatever only makes passes quicker belongs to the call instead, so
that a list of results does not fill the memory.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar, cast


class _Closable(Protocol):
    def close(self) -> None: ...


Kept = TypeVar("Kept", bound=_Closable)

_calls = threading.local()


@contextmanager
def one_call() -> Iterator[None]:
    """Mark out a call. One within another is part of it."""
    if hasattr(_calls, "kept"):
        yield
        return
    _calls.kept = kept = dict[Any, _Closable]()
    try:
        yield
    finally:
        del _calls.kept
        for each in kept.values():
            each.close()


def for_this_call(key: Any, make: Callable[[], Kept]) -> Kept | None:
    """Return what this thread's call has under `key`, which is closed when the call ends."""
    if (kept := getattr(_calls, "kept", None)) is None:
        return None
    if key not in kept:
        kept[key] = make()
    return cast(Kept, kept[key])
