"""The calls that only CuPy has. CuPy is imported when one of them is first made."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpureg.errors import DeviceError

_INSTALL = (
    'From a clone of gpureg, run pip install ".[cuda13]" (NVIDIA driver 580 or later) or '
    'pip install ".[cuda12]" (driver 525 or later, and cards older than the T4).'
)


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
