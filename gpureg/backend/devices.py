"""The `device=` option: where the passes over the rows run."""

import re
import warnings

import numpy as np

from gpureg.backend import cuda, selfcheck
from gpureg.backend.kernels.block import Layout
from gpureg.backend.kernels.choice import choose_kernels
from gpureg.backend.place import HOST, Place, current_gpu
from gpureg.errors import DeviceError, FitWarning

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
        if home is not HOST or not pays or not has_gpu():
            return home
        # Where float64 is slow, as on a T4, two CPU cores win even at 1,000 columns.
        gpu = current_gpu()
        return gpu if cuda.facts(gpu.device.id).float64_is_fast else home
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
    """Describe each GPU and the path that a fit takes on it, or say why there is none."""
    try:
        indexes = range(cuda.device_count())
        return [line for i in indexes for line in (cuda.describe(i), f"  {_path_on(i)}")]
    except DeviceError as error:
        return [f"GPU: none. {error}"]


def _path_on(index: int) -> str:
    place = Place(*cuda.open_device(index))
    with place.active(), warnings.catch_warnings(action="ignore", category=FitWarning):
        rows = place.put(np.ones((1 << 12, 4)))
        choose_kernels(place, Layout(3, False), len(rows)).matrix_gram(rows)
    if cause := selfcheck.why_portable(place.device):
        return f"Path: portable, because {cause}."
    units = (
        "from registers with float64 tensor cores"
        if cuda.facts(index).has_float64_cores
        else "in tiles, because this card has no fast float64 tensor cores"
    )
    return f"Path: CUDA kernels, which passed their self-check. Cross-products are made {units}."


def _gpu_index(place: Place) -> int | None:
    if place.is_cupy:
        return int(place.device.id)
    is_torch_gpu = getattr(place.device, "type", None) == "cuda"
    return int(place.device.index) if is_torch_gpu else None
