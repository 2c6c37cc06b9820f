"""Where a call's passes run, by its input and `device=`, and with which kernels."""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from gpureg.backend import cuda, decompose, selfcheck
from gpureg.backend.kernels import jit, sizes
from gpureg.backend.kernels.block import Layout
from gpureg.backend.kernels.passes import SMALL_CELLS
from gpureg.backend.kernels.portable import PORTABLE, Kernels
from gpureg.backend.kernels.resident import keeping_uploads
from gpureg.backend.place import HOST, Place, current_gpu
from gpureg.backend.selfcheck import why_portable
from gpureg.backend.threads import holding_cores
from gpureg.errors import DeviceError, FitWarning

# Sending rows to a GPU is slower than reading them on the CPU, so it pays only where arithmetic
# dominates: on wide designs with enough work to cover CUDA's start-up.
_AUTO_COLUMNS = 200
_AUTO_OPERATIONS = 2e11
_THREADED_FACTOR = 1500
# Without a kernel, a pair of sparse entries takes about as long as so many dense cells.
_PAIR_WORK = 8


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


def working(
    place: Place, n_rows: int | None, n_columns: int, *, factors: bool = True
) -> AbstractContextManager[object]:
    """Return the context for all the work of one call, on a design of this size that it `factors`.

    After a threaded call, OpenBLAS's threads spin for a tenth of a second, and would take the
    cores from the next pass. So between passes it runs on one, unless the factor is large. A small
    design needs that only if SciPy factors it: its BLAS and NumPy's would spin against each other.
    """
    if place.is_cupy:
        return _on_gpu(place)
    small = n_rows is not None and n_rows * n_columns <= SMALL_CELLS
    needs_scipy = factors and n_columns >= decompose.MOST_FOR_NUMPY
    if place is not HOST or (small and not needs_scipy) or n_columns > _THREADED_FACTOR:
        return place.active()
    if needs_scipy:
        # SciPy has a BLAS of its own, which can be held only once it is loaded.
        decompose.lapack()
    return _on_one_blas_thread()


@contextmanager
def _on_gpu(place: Place) -> Iterator[None]:
    with place.active(), cuda.pooling(), keeping_uploads():
        yield


@contextmanager
def _on_one_blas_thread() -> Iterator[None]:
    with HOST.active(), holding_cores():
        yield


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


def choose_kernels(
    place: Place, layout: Layout, n_rows: int, *, streamed: bool = False, by_dask: bool = False
) -> Kernels:
    """Return the fastest kernels that are worth having for so many rows at `place`."""
    if place is HOST:
        cells = n_rows * layout.n_dense
        if cells < sizes.SMALLEST_BLOCK and not streamed:
            return PORTABLE
        return jit.for_job(cells, streamed=streamed, by_dask=by_dask) or PORTABLE
    if not place.is_cupy or why_portable(place.device):
        return PORTABLE
    from gpureg.backend.kernels.on_cuda import CUDA

    return CUDA


def sparse_kernels(place: Place, n_rows: int, row_entries: float) -> Kernels:
    """Return the kernels for a sparse matrix, whose work is in the pairs of a row's entries."""
    from gpureg.backend.kernels.sparse.kernels import SparseKernels

    if place is not HOST:
        from gpureg.backend.kernels.sparse.on_cupy import ON_DEVICE

        return SparseKernels(choose_kernels(place, Layout(1, True), n_rows), ON_DEVICE, row_entries)
    cells = n_rows * (row_entries + 2) ** 2
    work = cells * _PAIR_WORK if cells >= jit.SMALLEST_JOB else 0
    if compiled := jit.for_cells("gpureg.backend.kernels.sparse.on_numba", cells=work):
        return SparseKernels(compiled.NUMBA, compiled.COMPILED, row_entries)
    from gpureg.backend.kernels.sparse.entries import ON_HOST

    return SparseKernels(PORTABLE, ON_HOST, row_entries)
