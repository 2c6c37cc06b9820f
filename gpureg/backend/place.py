"""Where an array lives, and every transfer from one place to another."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

from gpureg.backend import cuda, staging

Array: TypeAlias = Any
Shape: TypeAlias = int | tuple[int, ...]

UNIT_ROUNDOFF = 2.0**-53

# A factor of up to this many columns is solved on the host: its few dozen steps each take less
# time there than one launch on a device.
HOST_FACTOR_LIMIT = 256
_SMALL_UPLOAD = 1 << 16
_NO_DEVICE = nullcontext()


@dataclass(frozen=True, slots=True)
class Place:
    """An array library and one of its devices. The arrays that it makes are float64."""

    xp: Any
    device: Any
    is_cupy: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_cupy", self.xp is not np and compat.is_cupy_namespace(self.xp))

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A Dask worker has a HOST of its own, and for CuPy uses its own current device."""
        return "HOST" if self is HOST else (current_gpu, ())

    def active(self) -> AbstractContextManager[object]:
        """Make the device current, and let NaN and infinity arise without warnings."""
        return self._on_gpu() if self.is_cupy else np.errstate(all="ignore")

    def current(self) -> AbstractContextManager[object]:
        """Make the device current, which is all that making and copying arrays needs."""
        return cuda.using(self.device) if self.is_cupy else _NO_DEVICE

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        with cuda.using(self.device), np.errstate(all="ignore"):
            yield

    def put(self, array: Array) -> Array:
        """Return `array` in this place, with its dtype. It is copied only if it is elsewhere."""
        if self is HOST:
            return array if type(array) is np.ndarray else to_host(array)
        if place_of(array) == self:
            return array
        host = to_host(array)
        if self.is_cupy:
            with cuda.using(self.device):
                return self._upload(host)
        return self.xp.asarray(_plain_copy(host), device=self.device)

    def _upload(self, host: Array) -> Array:
        if host.dtype.char == "g":
            # No GPU has a long double.
            host = host.astype(np.float64)
        if host.nbytes <= _SMALL_UPLOAD:
            return self.xp.asarray(_plain_copy(host))
        if not host.strides[0]:
            return self.xp.broadcast_to(self._upload(host[:1]), host.shape)
        if staging.is_on(self.device, self.xp):
            return staging.upload(host, self.xp)
        # CuPy's asarray would pin a new buffer for each block, and wait for none of them.
        result = self.xp.empty(host.shape, dtype=host.dtype.newbyteorder("="))
        result.set(np.ascontiguousarray(host, dtype=result.dtype))
        return result

    def asarray(self, values: Any) -> Array:
        return self.put(np.asarray(values, dtype=np.float64))

    def full(self, shape: Shape, value: float) -> Array:
        return self.xp.full(shape, value, dtype=self.xp.float64, device=self.device)

    def zeros(self, shape: Shape) -> Array:
        return self.xp.zeros(shape, dtype=self.xp.float64, device=self.device)

    def eye(self, size: int) -> Array:
        return self.xp.eye(size, dtype=self.xp.float64, device=self.device)

    def float64(self, array: Array) -> Array:
        if self is HOST:
            return array.astype(np.float64, copy=False)
        return self.xp.astype(array, self.xp.float64, copy=False)


# NumPy 2 follows the Array API itself, and its wrappers would double the time of a small fit.
HOST = Place(np, "cpu")
_HOST_TYPES = (np.ndarray, np.generic)


def _plain_copy(host: Array) -> Array:
    """Other libraries refuse reversed, read-only or byte-swapped memory."""
    return np.array(host, dtype=host.dtype.newbyteorder("="), order="C")


def current_gpu() -> Place:
    return Place(*cuda.open_device(None))


def place_of(array: Array) -> Place:
    if isinstance(array, _HOST_TYPES):
        return HOST
    return Place(compat.array_namespace(array), compat.device(array))


def namespace(array: Array) -> Any:
    return np if isinstance(array, _HOST_TYPES) else compat.array_namespace(array)


def to_host(array: Array) -> Array:
    if isinstance(array, _HOST_TYPES):
        return array
    if compat.is_cupy_array(array):
        # Otherwise CuPy would not wait for the stream of the array's own device.
        with array.device:
            return array.get()
    if compat.is_torch_array(array):
        # NumPy has no bfloat16.
        narrow = array.is_floating_point() and array.element_size() < 4
        return (array.float() if narrow else array).numpy(force=True)
    if compat.is_dask_array(array):
        return to_host(array.compute())
    if compat.is_jax_array(array) or not hasattr(array, "__dlpack__"):
        # DLPack refuses an array that is sharded over several devices, and sparse rows lack it.
        return np.asarray(array)
    # NumPy 2.1 imports every array as read-only.
    return np.require(np.from_dlpack(array, device="cpu"), requirements="W")


def to_host_together(arrays: Sequence[Array]) -> list[Array]:
    """Return float64 arrays of one place on the host, after a single wait for the device."""
    place = place_of(arrays[0])
    if place is HOST:
        return list(arrays)
    joined = to_host(place.xp.concat([place.xp.reshape(each, (-1,)) for each in arrays]))
    parts = np.split(joined, np.cumsum([math.prod(each.shape) for each in arrays[:-1]], dtype=int))
    return [part.reshape(each.shape) for part, each in zip(parts, arrays, strict=True)]


def dot(first: Array, second: Array) -> Array:
    """Return `first @ second`, of two axes at most. NumPy's method starts sooner."""
    return first.dot(second) if type(first) is np.ndarray else first @ second


# These four take one problem or a batch. NumPy's general routines take twice as long to start on
# one as its `dot` does, and its arrays without axes take five times as long as its scalars.
def entry(vector: Array, index: int) -> Array:
    return vector[index] if vector.ndim == 1 else vector[..., index]


def vecdot(first: Array, second: Array) -> Array:
    if type(first) is np.ndarray and first.ndim == second.ndim == 1:
        return first.dot(second)
    return namespace(first).vecdot(first, second)


def matvec(matrix: Array, vector: Array) -> Array:
    if type(matrix) is np.ndarray and matrix.ndim + vector.ndim == 3:
        return matrix.dot(vector)
    return (matrix @ vector[..., None])[..., 0]


def ratios(value: Array, vector: Array) -> Array:
    """Return `value` divided by each entry of `vector`."""
    return (value[..., None] if value.ndim else value) / vector


def total_of(vector: Array) -> Array:
    """Return the sum. NumPy's function of that name takes as long to start as to add 5,000."""
    return np.add.reduce(vector) if type(vector) is np.ndarray else namespace(vector).sum(vector)


def row_dots(first: Array, second: Array) -> Array:
    """Return the dot product of each row of `first` with the same row of `second`."""
    if isinstance(first, np.ndarray):
        # vecdot calls BLAS once for each row, and that is slow on the rows of a block.
        return (
            np.einsum("...j,...j", first, second) if first.size > 1000 else np.vecdot(first, second)
        )
    return (first * second) @ place_of(first).full(first.shape[-1], 1.0)


def factor_place(rows_place: Place, n_columns: int, *, batched: bool = False) -> Place:
    """Decide where factor-sized work runs, given where the rows are read."""
    return HOST if n_columns <= HOST_FACTOR_LIMIT and not batched else rows_place


def roundoff(array: Array) -> float:
    """Return the relative rounding error of the array's values once they are float64."""
    if isinstance(array, _HOST_TYPES):
        coarse = array.itemsize < 8 and array.dtype.kind == "f"
        return float(np.finfo(array.dtype.char).eps) / 2 if coarse else UNIT_ROUNDOFF
    xp = namespace(array)
    if xp.isdtype(array.dtype, "real floating"):
        return float(xp.finfo(array.dtype).eps) / 2
    return UNIT_ROUNDOFF
