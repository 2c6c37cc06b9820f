"""The calls that only CuPy has. CuPy is imported when one of them is first made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

from gpureg.backend.cuda_cache import import_cupy
from gpureg.errors import DeviceError

_OLDEST = 14
_INSTALL = (
    'From a clone of gpureg, run pip install ".[cuda13]" (NVIDIA driver 580 or later) or '
    'pip install ".[cuda12]" (driver 525 or later, and cards older than the T4).'
)
# What the CUDA libraries and RAPIDS' allocator say when memory runs out.
_NO_MEMORY = ("cudaErrorMemoryAllocation", "OUT_OF_MEMORY", "ALLOC_FAILED", "out_of_memory")


class Facts(NamedTuple):
    """A card's float64 is `fast` if it has a quarter of the float32 rate or more."""

    multiprocessors: int
    # The shared memory of each.
    shared_bytes: int
    float64_is_fast: bool
    has_float64_cores: bool


def _cupy() -> Any:
    try:
        cupy = import_cupy()
    except ImportError as error:
        raise DeviceError(f"A GPU needs CuPy, which cannot be imported. {_INSTALL}") from error
    return cupy


def _recent_cupy() -> Any:
    cupy = _cupy()
    if int(cupy.__version__.split(".")[0]) < _OLDEST:
        raise DeviceError(
            f"gpureg needs CuPy {_OLDEST} or later, and this is {cupy.__version__}. Upgrade the "
            "package that pip list shows, such as cupy-cuda12x. Do not install a second one."
        )
    return cupy


def device_count() -> int:
    """Return the number of GPUs, or raise a `DeviceError` that says what is missing."""
    cupy = _cupy()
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
    device = _recent_cupy().cuda.Device(index)
    import array_api_compat.cupy as xp

    return xp, device


@cache
def facts(index: int) -> Facts:
    known = _cupy().cuda.Device(index).attributes
    is_fast = known["SingleToDoublePrecisionPerfRatio"] <= 4
    has_cores = is_fast and int(_cupy().cuda.Device(index).compute_capability) >= 80
    return Facts(
        known["MultiProcessorCount"], known["MaxSharedMemoryPerBlockOptin"], is_fast, has_cores
    )


def describe(index: int) -> str:
    cupy = _cupy()
    card = cupy.cuda.runtime.getDeviceProperties(index)
    memory = card["totalGlobalMem"] / 2**30
    return f"cuda:{index}: {card['name'].decode()}, {memory:.0f} GiB, CuPy {cupy.__version__}"


def is_kernel_error(error: Exception) -> bool:
    """Say whether an error is that of a kernel that cannot be compiled, loaded or launched."""
    # The errors of NVRTC, the driver and cuBLAS are all RuntimeErrors.
    kinds = _cupy().cuda.compiler.CompileException | RuntimeError
    return isinstance(error, kinds) and not is_out_of_memory(error)


def is_out_of_memory(error: BaseException) -> bool:
    """A plain `MemoryError` may be the host's, or that of an allocator such as RAPIDS'."""
    if isinstance(error, _cupy().cuda.memory.OutOfMemoryError):
        return True
    if isinstance(error, MemoryError) and "bad_alloc" in str(error):
        return True
    return isinstance(error, MemoryError | RuntimeError) and any(
        words in str(error) for words in _NO_MEMORY
    )


@contextmanager
def using(device: Any) -> Iterator[None]:
    """Make `device` current: CuPy runs on the current device, wherever its operands are."""
    try:
        with _recent_cupy().cuda.Device(device.id):
            yield
    except DeviceError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceError(
            f"cuda:{device.id} ran out of memory ({error}). Free other arrays on it, or pass "
            'device="cpu". Data that is left in host memory needs room for one block at a time.'
        ) from error


@contextmanager
def pooling() -> Iterator[None]:
    """Reuse memory within a call. Importing cuDF makes each allocation wait for the device."""
    cuda = _cupy().cuda
    with ExitStack() as stack:
        if not _is_pooled(cuda.get_allocator()):
            pool = cuda.MemoryPool(cuda.get_allocator())
            stack.callback(pool.free_all_blocks)
            stack.enter_context(cuda.using_allocator(pool.malloc))
        yield


def _is_pooled(allocator: Any) -> bool:
    memory = _cupy().cuda.memory
    if isinstance(getattr(allocator, "__self__", None), memory.MemoryPool | memory.MemoryAsyncPool):
        return True
    return _gives_pooled_memory(allocator)


@cache
def _gives_pooled_memory(allocator: Any) -> bool:
    return isinstance(allocator(1).mem, _cupy().cuda.memory.PooledMemory)


def free_bytes() -> int:
    """Return what the current device can still allocate, within any limit on CuPy's pool."""
    cupy = _cupy()
    pool = cupy.get_default_memory_pool()
    free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free


def cholesky_lower(matrix: Any) -> Any:
    """Factor `matrix`, or raise `LinAlgError`. By default CuPy returns garbage instead."""
    import cupyx

    with cupyx.errstate(linalg="raise"):
        return _cupy().linalg.cholesky(matrix)


def solve_upper(upper: Any, right: Any) -> Any:
    from cupyx.scipy.linalg import solve_triangular

    return solve_triangular(upper, right)


def qr_upper(matrix: Any) -> Any:
    """Return the R of a QR. array-api-compat's wrapper breaks this mode."""
    return _cupy().linalg.qr(matrix, mode="r")


def add_at(totals: Any, codes: Any, values: Any) -> None:
    _cupy().add.at(totals, codes, values)


def log_gamma(values: Any) -> Any:
    from cupyx.scipy.special import gammaln

    return gammaln(values)


def raw_kernel(source: str, name: str) -> Any:
    return _cupy().RawKernel(source, name)


def elementwise_kernel(inputs: str, outputs: str, body: str, name: str, preamble: str) -> Any:
    return _cupy().ElementwiseKernel(inputs, outputs, body, name, preamble=preamble)


@cache
def _offsets_kernel() -> Any:
    return _cupy().ElementwiseKernel(
        "T value, float64 lowest, int32 absent",
        "int32 offset",
        "offset = value == value ? (int)((double)value - lowest) : absent",
        "offsets_from",
    )


def offsets_from(values: Any, lowest: float, absent: int) -> Any:
    """Return `values` less `lowest` as int32, with `absent` for NaN, without a temporary."""
    return _offsets_kernel()(values, lowest, absent)


def pinned_bytes(size: int) -> Any:
    import cupyx

    return cupyx.empty_pinned(size, dtype="uint8")


def send(target: Any, pinned: Any) -> Any:
    """Queue a copy to the device, and return the event that marks its end."""
    stream = _cupy().cuda.get_current_stream()
    target.set(pinned, stream=stream)
    return stream.record()
