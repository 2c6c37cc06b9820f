"""The functions of `branch.py`, `bounds.py` and `tables.py`, compiled by Numba."""

from inspect import isfunction
from typing import Any

import numpy as np
from numba import typeof
from numba.extending import register_jitable

from gpureg.backend.kernels.compiled.compiler import REORDER, kernel
from gpureg.backend.kernels.loops import compile_for
from gpureg.search.subsets import bounds, branch, tables
from gpureg.search.subsets.nodes import Problem, Records, Stack

# Nothing there allocates, and counting the references to each row would cost more than its sums.
_OPTIONS: dict[str, Any] = {"fastmath": REORDER, "_nrt": False}

for _module in branch, bounds, tables:
    for _function in filter(isfunction, vars(_module).values()):
        if _function.__module__ == _module.__name__:
            register_jitable(error_model="numpy", **_OPTIONS)(_function)

search = kernel(**_OPTIONS)(branch.search)


def prepare() -> None:
    """Only the types of these values matter."""
    vector, matrix, table = np.zeros(2), np.zeros((2, 2)), np.zeros((2, 2), np.int64)
    problem = Problem(matrix, vector, table[0], table, vector, vector, 0.0, 0, 0, True, True)
    records = Records(vector, matrix > 0, vector)
    stack = Stack(table.astype(np.int8), table, table, vector, matrix[None], matrix, matrix)
    compile_for(search, tuple(map(typeof, (problem, records, stack, 0, 0, 0))))
