"""The decorator of every Numba kernel, and its cache on disk.

Numba's own cache looks only at the kernel's file for changes, runs whatever it reads, and raises
if it cannot write. Here an entry is used only if its checksum holds, and a cache that fails costs
only the time to compile.
"""

import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.environment import Environment
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import is_jitted

from gpureg.backend.kernels import store
from gpureg.backend.kernels.loops import REORDER

__all__ = ["REORDER", "inlined", "kernel"]

_ROOT = Path(__file__).parents[4]
_IMPORT = re.compile(rb"^from (gpureg[\w.]*) import (\([^)]*|.*)", re.MULTILINE)

inlined = numba.njit(inline="always")


def kernel(signature: str | None = None, **options: Any) -> Callable[[Any], Any]:
    """Compile with `numba.njit`'s `options`: at once for a `signature`, or else on first use."""

    def decorate(function: Any) -> Any:
        compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
        if not is_jitted(compiled):  # NUMBA_DISABLE_JIT is set.
            return compiled
        with suppress(OSError):  # A frozen program has no source to stamp the entries with.
            compiled._cache = _Cache(function)
        if signature:
            compiled.compile(signature)
            compiled.disable_compile()
        return compiled

    return decorate


@cache
def _imports(source: Path) -> list[Path]:
    names = []
    for module, members in _IMPORT.findall(source.read_bytes()):
        package = module.decode().replace(".", "/")
        names += [package, *(f"{package}/{name}" for name in re.findall(r"\w+", members.decode()))]
    return [path for name in names if (path := _ROOT / f"{name}.py").is_file()]


def _sources(source: Path) -> set[Path]:
    """Return the files from which a kernel in `source` can take code or constants."""
    found, waiting = set(), [source, Path(__file__)]
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _imports(path)
    return found


@cache
def _stamp(source: str) -> bytes:
    """Return a digest of the versions and files that decide the code of the kernels in `source`."""
    versions = [each.__version__ for each in (sys.modules["gpureg"], numba, llvmlite, np)]
    texts = [path.read_bytes() for path in sorted(_sources(Path(source)))]
    return hashlib.sha256(b"\0".join([repr(versions).encode(), *texts])).digest()


class _Cache(FunctionCache):
    """Numba's own set-up is left out, because it refuses a folder that it cannot write to."""

    def __init__(self, function: Any) -> None:
        self._name, self._py_func, self._impl = repr(function), function, _Results()
        self._cache_path, self._cache_file = str(store.folder()), _Entries(function)
        self.enable()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import and register all that it can compile, which takes longer than
        # the load. Code that is compiled already needs only the runtime.
        rtsys.initialize(context)
        found = self._load_overload(signature, context)
        if found is None:
            store.report_missing()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._impl.check_cachable(compiled):
            key = self._index_key(signature, compiled.codegen)
            self._cache_file.save(key, self._impl.reduce(compiled))


class _Results(CompileResultCacheImpl):
    def __init__(self) -> None:
        pass

    def check_cachable(self, compiled: Any) -> bool:
        return not compiled.library.has_dynamic_globals

    def reduce(self, compiled: Any) -> tuple[Any, ...]:
        *parts, environments = super().reduce(compiled)
        return *parts, tuple(map(_without_globals, environments))


def _without_globals(environment: Any) -> Any:
    """Return a callee's constants alone. Only object mode reads its globals.

    To restore those, a load would import the callee's module, and `numba.np` imports SciPy.
    """
    bare = Environment({"__name__": "builtins"})
    bare.consts[:], bare.env_name = environment.consts, environment.env_name
    return bare


class _Entries:
    """A file for each key, which holds the argument types and the processor.

    There is no index to fall out of step. The checksum that starts a file covers the stamp and the
    key too, so one test finds an entry that is damaged, stale or misplaced.
    """

    def __init__(self, function: Any) -> None:
        source = function.__code__.co_filename
        self._stem = f"{function.__module__.removeprefix('gpureg.')}.{function.__name__}"
        self._stamp = _stamp(source)

    def load(self, key: Any) -> Any:
        try:
            with open(store.folder() / self._name(key), "rb") as file:
                checksum, payload = file.read(hashlib.sha256().digest_size), file.read()
        except OSError:
            return None
        return pickle.loads(payload) if checksum == self._checksum(key, payload) else None

    def save(self, key: Any, data: Any) -> None:
        payload = dumps(data)
        store.write(self._name(key), self._checksum(key, payload) + payload)

    def _name(self, key: Any) -> str:
        return f"{self._stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.nbc"

    def _checksum(self, key: Any, payload: bytes) -> bytes:
        return hashlib.sha256(self._stamp + repr(key).encode() + payload).digest()
