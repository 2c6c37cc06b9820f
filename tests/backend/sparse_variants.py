"""The sparse matrices' elementwise kernels as whole kernels, which need no CuPy to be compiled."""

from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.sparse import csr_array

from gpureg.backend.kernels.sparse import on_cupy
from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.place import HOST
from gpureg.backend.selfcheck import compare


class SparseVariant(NamedTuple):
    """Each body stands in a loop like CuPy's. `index` is the C type of the matrix's indices."""

    index: str
    threads: int = 32

    def source(self):
        types = {"float64": "double", "int64": "long long", "R": "long long"}
        types |= {"C": self.index, "S": self.index}
        parts = [f"typedef {c_type} {name};" for name, c_type in types.items()] + [on_cupy._ADD]
        for name, (inputs, body) in on_cupy._BODIES.items():
            parameters = (on_cupy._ROWS + inputs).split(", ")
            declared = ", ".join(
                "const {1}* {2}".format(*each.split()) if each.startswith("raw ") else each
                for each in parameters
            )
            parts += [
                f'extern "C" __global__ void {name}({declared}, double* out, int64 size) {{',
                "int64 i = blockIdx.x * blockDim.x + threadIdx.x;",
                f"for (; i < size; i += gridDim.x * blockDim.x) {{ {body} }} }}",
            ]
        return "\n".join(parts)


def check_sparse(launch, variant):
    """Take rows of small integers, among them empty and full ones, through every kernel."""

    def kernel(name):
        def run(*arguments, size):
            typed = [np.int64(each) if type(each) is int else each for each in (*arguments, size)]
            launch(variant, 2, *typed, name=name)

        return run

    rng, entries = np.random.default_rng(0), on_cupy.ON_DEVICE
    dense = rng.integers(1, 5, (70, 9)) * (rng.random((70, 9)) < 0.4) * 1.0
    dense[[0, 30]], dense[-1] = 0.0, 3.0
    matrix, dtype = csr_array(dense), np.int32 if variant.index == "int" else np.int64
    rows = SparseRows(matrix.data, matrix.indices.astype(dtype), matrix.indptr.astype(dtype), 9)
    right, beside = rng.integers(-3, 4, (9, 3)) * 1.0, rng.integers(-3, 4, (70, 2)) * 1.0
    roots, sums = rng.integers(0, 3, 70) * 1.0, entries.pair_sums(HOST, 10)
    with mock.patch.object(on_cupy, "_kernel", kernel):
        compare(entries.times(rows, right), dense @ right)
        compare(entries.transposed_times(rows, beside), dense.T @ beside)
        entries.add_pairs(sums, rows, 1, roots, beside, np.array([10, 11]))
    half, weighted = sums.sum(axis=-1)[1:, 1:10], dense * roots[:, None]
    compare(half + half.T, weighted.T @ weighted)
