"""The functions of `branch.py`, compiled by Numba."""

from inspect import isfunction
from typing import Any

import numpy as np
from numba import typeof
from numba.extending import register_jitable

from gpureg.backend.kernels.compiled.compiler import REORDER, kernel
from gpureg.backend.kernels.loops import compile_for
from gpureg.search.subsets import branch

# Nothing there allocates, and counting the references to each row would cost more than its sums.
_OPTIONS: dict[str, Any] = {"fastmath": REORDER, "_nrt": False}

for _function in filter(isfunction, vars(branch).values()):
    if _function.__module__ == branch.__name__:
        register_jitable(error_model="numpy", **_OPTIONS)(_function)

search = kernel(**_OPTIONS)(branch.search)


def prepare() -> None:
    """Only the types of these values matter."""
    vector, matrix, table = np.zeros(2), np.zeros((2, 2)), np.zeros((2, 2), np.int64)
    problem = branch.Problem(matrix, vector, table[0], table, vector, vector, 0.0, 0, 0, True, True)
    records = branch.Records(vector, matrix > 0, vector)
    stack = branch.Stack(table.astype(np.int8), table, table, vector, matrix[None], matrix, matrix)
    compile_for(search, tuple(map(typeof, (problem, records, stack, 0, 0, 0))))
