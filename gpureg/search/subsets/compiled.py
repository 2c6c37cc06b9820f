"""The functions of `branch.py`, compiled by Numba."""

from inspect import isfunction
from typing import Any

from numba.extending import register_jitable

from gpureg.backend.kernels.compiled.compiler import REORDER, kernel
from gpureg.search.subsets import branch

# Nothing there allocates, and counting the references to each row would cost more than its sums.
_OPTIONS: dict[str, Any] = {"fastmath": REORDER, "_nrt": False}

for _function in filter(isfunction, vars(branch).values()):
    if _function.__module__ == branch.__name__:
        register_jitable(error_model="numpy", **_OPTIONS)(_function)

search = kernel(**_OPTIONS)(branch.search)
