"""Which implementation of the kernels a fit uses. It chooses once."""

import numpy as np

from gpureg.backend.kernels import jit
from gpureg.backend.kernels.block import Layout
from gpureg.backend.kernels.portable import PORTABLE, Kernels
from gpureg.backend.place import HOST, Array, Place
from gpureg.backend.selfcheck import why_portable


def choose_kernels(place: Place, layout: Layout, n_rows: int, *, streamed: bool = False) -> Kernels:
    """Return the fastest kernels that are worth having for so many rows at `place`."""
    if place is HOST:
        return jit.for_job(n_rows * layout.n_dense, streamed=streamed) or PORTABLE
    if not place.is_cupy or why_portable(place.device):
        return PORTABLE
    from gpureg.backend.kernels.on_cuda import CUDA

    return CUDA


def copied_cells(piece: Array) -> int:
    """Return how many cells of a matrix's row are converted before the kernels can read them."""
    if isinstance(piece, np.ndarray):
        in_place = type(piece) is np.ndarray and piece.dtype.char in "df" and piece.dtype.isnative
    else:
        # The CUDA kernels also read integers. The portable ones convert straight into their tile.
        in_place = getattr(piece.dtype, "char", "d") in "df?bBhilq"
    return 0 if in_place else piece.shape[1]
