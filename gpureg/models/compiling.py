"""Compile the CPU kernels ahead of their use."""

from pathlib import Path

from gpureg.backend.kernels import jit, store
from gpureg.search.penalised import compiled

_KERNELS = "gpureg.backend.kernels"
_MOST_EFFECTS = 4


def compile_kernels() -> Path:
    """Compile whatever the cache lacks for this processor, and return the cache's folder.

    That is every kernel but those for absorbed slopes, or for more than four absorbed effects.
    """
    if not store.is_writable():
        raise OSError(f"Cannot write to {store.folder()}. Set NUMBA_CACHE_DIR to another folder.")
    keys: list[store.Key] = [
        (jit.DENSE,),
        (f"{_KERNELS}.compiled.responses",),
        (f"{_KERNELS}.compiled.rolling",),
        (f"{_KERNELS}.sparse.on_numba",),
        ("gpureg.search.subsets.compiled",),
        *((compiled.__name__, kind) for kind in (*compiled.SIGNATURES, "passes")),
        *((f"{_KERNELS}.levels_on_numba", *[0] * n) for n in range(1, _MOST_EFFECTS + 1)),
    ]
    for key in keys:
        jit.prepared(key)
    return store.folder()
