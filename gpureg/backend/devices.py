"""The `device=` option: where the passes over the rows run."""

import re

from gpureg.backend import cuda
from gpureg.backend.place import HOST, Place, current_gpu
from gpureg.errors import DeviceError

# Sending rows to a GPU is slower than reading them on the CPU, so it pays only where arithmetic
# dominates: on wide designs with enough work to cover CUDA's start-up.
_AUTO_COLUMNS = 200
_AUTO_OPERATIONS = 2e11


def choose_place(device: str | None, home: Place, n_rows: int, n_columns: int) -> Place:
    """Return where to work on data that lives at `home`."""
    if device is None:
        return home
    if device == "cpu":
        return HOST
    if device == "auto":
        pays = n_columns >= _AUTO_COLUMNS and n_rows * n_columns**2 >= _AUTO_OPERATIONS
        return current_gpu() if home is HOST and pays and has_gpu() else home
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", device) if isinstance(device, str) else None
    if not match:
        raise DeviceError(
            f'device must be None, "cpu", "cuda", "cuda:N" or "auto"; got {device!r}.'
        )
    index = None if match[1] is None else int(match[1])
    current = _gpu_index(home)
    if current is not None and index in (None, current):
        return home
    return Place(*cuda.open_device(index))


def has_gpu() -> bool:
    try:
        return cuda.device_count() > 0
    except DeviceError:
        return False


def report() -> list[str]:
    """Describe each GPU, or say why there is none."""
    try:
        return [cuda.describe(index) for index in range(cuda.device_count())]
    except DeviceError as error:
        return [f"GPU: none. {error}"]


def _gpu_index(place: Place) -> int | None:
    if place.is_cupy:
        return int(place.device.id)
    is_torch_gpu = getattr(place.device, "type", None) == "cuda"
    return int(place.device.index) if is_torch_gpu else None
