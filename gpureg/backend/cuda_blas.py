"""Cross-products through cuBLAS, without the transposed copy that CuPy's own product makes.

cuBLAS reads a matrix in C order as its transpose, so Z'Z is its A A'.
"""

import threading
import weakref
from typing import Any

import numpy as np

# The side of the tiles in which cuBLAS makes a product, each on one multiprocessor.
_TILE = 128
_MOST_STREAMS = 8
_FEWEST_ROWS = 512
_per_thread = threading.local()


def run_products(runs: Any) -> Any:
    """Return the cross-products of each matrix of a batch, in its dtype."""
    import cupy
    from cupy.cuda import cublas, runtime

    runs, (count, n_rows, width) = cupy.ascontiguousarray(runs), runs.shape
    out = cupy.empty((count, width, width), dtype=runs.dtype)
    one, zero = np.ones(1, runs.dtype), np.zeros(1, runs.dtype)
    kind, compute = (
        (runtime.CUDA_R_64F, cublas.CUBLAS_COMPUTE_64F)
        if runs.itemsize == 8
        else (runtime.CUDA_R_32F, cublas.CUBLAS_COMPUTE_32F)
    )
    operand = runs.data.ptr, kind, width, n_rows * width
    cublas.gemmStridedBatchedEx(
        cupy.cuda.device.get_cublas_handle(), cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T, width, width,
        n_rows, one.ctypes.data, *operand, *operand, zero.ctypes.data, out.data.ptr, kind, width,
        width * width, count, compute, cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip
    return out


class _Lane:
    """A stream with a handle of its own, without which cuBLAS does not promise the same bits."""

    def __init__(self) -> None:
        import cupy

        self.stream, self.handle = cupy.cuda.Stream(non_blocking=True), cupy.cuda.cublas.create()
        weakref.finalize(self, cupy.cuda.cublas.destroy, self.handle).atexit = False


def symmetric_product(matrix: Any, multiprocessors: int) -> Any:
    """Return `matrix`' `matrix` in float64, in half the operations of a general product.

    Where the triangle has too few tiles to fill the card, several streams share the rows.
    """
    import cupy
    from cupy.cuda import cublas

    matrix, (n_rows, width) = cupy.ascontiguousarray(matrix, dtype=np.float64), matrix.shape
    across = -(-width // _TILE)
    wanted = -(-multiprocessors // (across * (across + 1) // 2))
    count = max(min(wanted, _MOST_STREAMS, n_rows // _FEWEST_ROWS), 1)
    lanes = _per_thread.__dict__.setdefault(f"lanes on {matrix.device.id}", [])
    lanes += [_Lane() for _ in range(len(lanes), count)]
    parts, one, zero = cupy.zeros((count, width, width)), np.ones(1), np.zeros(1)
    current = cupy.cuda.get_current_stream()
    ready = current.record()
    for number, lane in enumerate(lanes[:count]):
        rows = matrix[n_rows * number // count : n_rows * (number + 1) // count]
        lane.stream.wait_event(ready)
        # Leaving a `with` block would forget a stream that the caller chose by use().
        lane.stream.use()
        try:
            cublas.dsyrk(
                lane.handle, cublas.CUBLAS_FILL_MODE_LOWER, cublas.CUBLAS_OP_N, width, len(rows),
                one.ctypes.data, rows.data.ptr, width, zero.ctypes.data, parts[number].data.ptr,
                width,
            )  # fmt: skip
        finally:
            current.use()
        current.wait_event(lane.stream.record())
    upper = parts.sum(axis=0) if count > 1 else parts[0]
    return upper + cupy.triu(upper, 1).T
