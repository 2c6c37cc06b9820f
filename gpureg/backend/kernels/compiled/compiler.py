"""The decorator of every Numba kernel, and its cache on disk.

Numba's own cache looks only at the kernel's file for changes, runs whatever it reads, and raises
if it cannot write. Here an entry is used only if its checksum holds, and a cache that fails costs
only the time to compile.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import is_jitted

# What a kernel may take code or constants from, beside its own file.
SHARED_SOURCES = (
    *map(Path(__file__).with_name, ("simd.py", "tiled.py", "vectors.py")),
    *map(Path(__file__).parent.with_name, ("marks.py", "windows.py")),
)
# Lets sums be reordered and fused with products, and keeps the meaning of NaN and infinity.
REORDER = {"reassoc", "contract"}

inlined = numba.njit(inline="always")


def kernel(signature: str | None = None, **options: Any) -> Callable[[Any], Any]:
    """Compile with `numba.njit`'s `options`: at once for a `signature`, or else on first use."""

    def decorate(function: Any) -> Any:
        compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
        if not is_jitted(compiled):  # NUMBA_DISABLE_JIT is set.
            return compiled
        # These are what Numba raises when it finds no folder to write to.
        with suppress(OSError, RuntimeError, ValueError):
            compiled._cache = _Cache(function)
        if signature:
            compiled.compile(signature)
            compiled.disable_compile()
        return compiled

    return decorate


@cache
def _stamp(source: str) -> bytes:
    """Return a digest of the versions and files that decide the code of the kernels in `source`."""
    versions = [each.__version__ for each in (sys.modules["gpureg"], numba, llvmlite, np)]
    texts = [Path(path).read_bytes() for path in (source, __file__, *SHARED_SOURCES)]
    return hashlib.sha256(b"\0".join([repr(versions).encode(), *texts])).digest()


class _Cache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = _stamp(function.__code__.co_filename)
        self._cache_file = _Entries(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


class _Entries(IndexDataCacheFile):
    """A file for each key, which holds the argument types and the processor.

    There is no index to fall out of step. The checksum that starts a file covers the stamp and the
    key too, so one test finds an entry that is damaged, stale or misplaced.
    """

    def load(self, key: Any) -> Any:
        try:
            with open(self._path(key), "rb") as file:
                checksum, payload = file.read(hashlib.sha256().digest_size), file.read()
        except OSError:
            return None
        return pickle.loads(payload) if checksum == self._checksum(key, payload) else None

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump(data)
        with self._open_for_write(self._path(key)) as file:
            file.write(self._checksum(key, payload) + payload)

    def _path(self, key: Any) -> str:
        number = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:6])
        return self._data_path(self._data_name(number))

    def _checksum(self, key: Any, payload: bytes) -> bytes:
        return hashlib.sha256(self._source_stamp + repr(key).encode() + payload).digest()
