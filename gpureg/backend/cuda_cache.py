"""CuPy, with a kernel cache that cannot fail a fit.

CuPy checks its cached kernels against a checksum and names them by their source. But it raises if
it cannot make the folder when it is imported, or read or write a file when it compiles.
"""

import os
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any


def import_cupy() -> Any:
    """Import CuPy, and have it compile in memory once the disk has failed it."""
    if "cupy" not in sys.modules and find_spec("cupy"):
        folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:
            # The import needs a folder that exists, even if it is never used.
            os.environ.update(CUPY_CACHE_DIR=sys.prefix, CUPY_CACHE_IN_MEMORY="1")
    import cupy

    _retry_in_memory(sys.modules.get("cupy.cuda.compiler"))
    return cupy


@cache
def _retry_in_memory(compiler: Any) -> None:
    # Every kernel, CuPy's own too, is compiled through this private function.
    compile_module = getattr(compiler, "_compile_module_with_cache", None)
    if compile_module is None:
        return

    def tolerant(*arguments: Any, **options: Any) -> Any:
        try:
            return compile_module(*arguments, **options)
        except OSError:
            os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
            return compile_module(*arguments, **options)

    compiler._compile_module_with_cache = tolerant
