"""The folder of compiled kernels. Looking into it needs no import of Numba."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

# The name of a module of kernels, and the variant of them that a job needs.
Key = tuple[Any, ...]

_HERE = Path(__file__).parent
_thread = threading.local()


class NotCachedError(Exception):
    """A kernel would have to be compiled, and the caller will not wait for that."""


@cache
def folder() -> Path:
    # Two installations that share a folder would keep replacing each other's kernels.
    own = f"gpureg-{_digest((str(_HERE), sys.implementation.cache_tag))}"
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen, own).absolute()
    beside = _HERE / "__pycache__"
    if os.access(beside if beside.exists() else _HERE, os.W_OK):
        return beside / own
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(caches or os.path.expanduser("~/.cache"), own)


def is_writable() -> bool:
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
    return os.access(folder(), os.W_OK)


def write(name: str, content: bytes) -> None:
    """Write a whole file or none. A failure costs only the time to compile again."""
    draft = folder() / f"{name}.{threading.get_ident()}.{os.getpid()}.draft"
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(folder() / name)
        finally:
            draft.unlink(missing_ok=True)


def remove_drafts(pid: int) -> None:
    with suppress(OSError):
        for draft in folder().glob(f"*.{pid}.draft"):
            draft.unlink()


def mark(key: Key) -> None:
    if not is_marked(key):
        write(f"{_digest(key)}.ready", b"")


def is_marked(key: Key) -> bool:
    """Say whether these kernels were ever compiled. They may be stale or damaged by now."""
    return os.path.exists(folder() / f"{_digest(key)}.ready")


@contextmanager
def only_loading() -> Iterator[None]:
    _thread.only_loads = True
    try:
        yield
    finally:
        _thread.only_loads = False


def report_missing() -> None:
    if getattr(_thread, "only_loads", False):
        raise NotCachedError


def _digest(value: object) -> str:
    import hashlib

    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
