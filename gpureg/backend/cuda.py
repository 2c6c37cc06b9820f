"""The calls that only CuPy has. CuPy is imported when one of them is first made."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from gpureg.errors import DeviceError

_INSTALL = (
    'From a clone of gpureg, run pip install ".[cuda13]" (NVIDIA driver 580 or later) or '
    'pip install ".[cuda12]" (driver 525 or later, and cards older than the T4).'
)


def tuned() -> bool:
    """Say whether to use the fused kernels, the symmetric product and pinned uploads.

    They are off until they have passed the tests, and won, on a real card.
    """
    return os.environ.get("GPUREG_CUDA_KERNELS") == "1"


def device_count() -> int:
    """Return the number of GPUs, or raise a `DeviceError` that says what is missing."""
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(f"A GPU needs CuPy, which cannot be imported. {_INSTALL}") from error
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise DeviceError(
            f"CuPy is installed but finds no usable GPU ({error}). Install the NVIDIA driver and "
            f'check it with nvidia-smi, or pass device="cpu". {_INSTALL}'
        ) from error


def open_device(index: int | None) -> tuple[Any, Any]:
    """Return the namespace and the device numbered `index`, by default the current one."""
    count = device_count()
    if (index or 0) >= count:
        raise DeviceError(f"There is no cuda:{index or 0}: this machine has {count} GPU(s).")
    import array_api_compat.cupy as xp
    import cupy

    return xp, cupy.cuda.Device(index)


def describe(index: int) -> str:
    import cupy

    card = cupy.cuda.runtime.getDeviceProperties(index)
    memory = card["totalGlobalMem"] / 2**30
    return f"cuda:{index}: {card['name'].decode()}, {memory:.0f} GiB, CuPy {cupy.__version__}"


@contextmanager
def using(device: Any) -> Iterator[None]:
    """Make `device` current: CuPy runs on the current device, wherever its operands are."""
    import cupy

    try:
        with cupy.cuda.Device(device.id):
            yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise DeviceError(
            f"cuda:{device.id} ran out of memory ({error}). Free other arrays on it, or keep the "
            'data in host memory and pass device="cuda", which sends one block at a time.'
        ) from error


def cholesky_lower(matrix: Any) -> Any:
    """Factor `matrix`, or raise `LinAlgError`. By default CuPy returns garbage instead."""
    import cupy
    import cupyx

    with cupyx.errstate(linalg="raise"):
        return cupy.linalg.cholesky(matrix)


def solve_upper(upper: Any, right: Any) -> Any:
    from cupyx.scipy.linalg import solve_triangular

    return solve_triangular(upper, right)


def qr_upper(matrix: Any) -> Any:
    """Return the R of a QR. array-api-compat's wrapper breaks this mode."""
    import cupy

    return cupy.linalg.qr(matrix, mode="r")


def add_at(totals: Any, codes: Any, values: Any) -> None:
    import cupy

    cupy.add.at(totals, codes, values)


def log_gamma(values: Any) -> Any:
    from cupyx.scipy.special import gammaln

    return gammaln(values)


def symmetric_product(matrix: Any) -> Any:
    """Return `matrix`' `matrix` in half the operations of CuPy's own product."""
    import cupy
    from cupy import cublas

    # syrk is right, and makes no copy, only for an operand in Fortran order.
    if matrix.flags.c_contiguous:
        upper = cublas.syrk("N", matrix.T)
    else:
        upper = cublas.syrk("T", cupy.asfortranarray(matrix))
    return upper + cupy.triu(upper, 1).T


@cache
def raw_kernel(source: Path, name: str, macros: tuple[tuple[str, Any], ...]) -> Any:
    import cupy

    options = tuple(f"-D{macro}={value}" for macro, value in macros)
    return cupy.RawKernel(source.read_text(), name, options=options)


def address(array: Any) -> int:
    return int(array.data.ptr)


def multiprocessors(device: Any) -> int:
    return _multiprocessors(device.id)


@cache
def _multiprocessors(index: int) -> int:
    import cupy

    return int(cupy.cuda.Device(index).attributes["MultiProcessorCount"])


def pinned_bytes(size: int) -> Any:
    import cupyx

    return cupyx.empty_pinned(size, dtype="uint8")


def send(target: Any, pinned: Any) -> Any:
    """Queue a copy to the device, and return the event that marks its end."""
    import cupy

    stream = cupy.cuda.get_current_stream()
    target.set(pinned, stream=stream)
    return stream.record()
