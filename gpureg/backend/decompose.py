"""The factorisations that the Array API lacks. All but `cholesky` take leading batch axes."""

import math
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

# The routines behind np.linalg, whose wrappers would add a tenth to a small fit. Failure gives NaN.
from numpy.linalg import _umath_linalg as routines

from gpureg.backend import cuda
from gpureg.backend.kernels.card.opening import card_at
from gpureg.backend.place import HOST, Array, place_of
from gpureg.backend.selfcheck import KernelFaultError

# Larger matrices fill a card one at a time.
_BATCHED_QR_CELLS = 1 << 15
# On the host, matrices up to this size are inverted side by side, so many cells at a time.
_SMALL_SIZE, _SMALL_CELLS = 32, 1 << 16
# Up to this size NumPy is about as fast as SciPy, whose import takes a tenth of a second.
MOST_FOR_NUMPY = 32


@cache
def lapack() -> Any:
    from scipy.linalg import lapack

    return lapack


def cholesky(gram: Array) -> Array | None:
    """Return the upper triangular R with R'R = `gram`, or None if there is none."""
    place = place_of(gram)
    if place is HOST and len(gram) <= MOST_FOR_NUMPY:
        upper = routines.cholesky_up(gram, signature="d->d")
        return upper if not upper.size or upper[-1, -1] > 0 else None
    if place is HOST:
        # The transpose is the same matrix in LAPACK's order, which saves a strided copy.
        lower, info = lapack().dpotrf(gram.T, lower=1)
        return None if info else lower.T
    try:
        lower = cuda.cholesky_lower(gram) if place.is_cupy else place.xp.linalg.cholesky(gram)
    except (np.linalg.LinAlgError, getattr(place.xp.linalg, "LinAlgError", np.linalg.LinAlgError)):
        return None
    return lower.mT if bool(place.xp.all(place.xp.isfinite(lower))) else None


def invert_upper(upper: Array) -> Array:
    """Invert an upper triangular matrix that has no zero on its diagonal."""
    place = place_of(upper)
    if not upper.shape[-1]:
        return upper
    if place is HOST and upper.ndim == 2:
        if len(upper) <= MOST_FOR_NUMPY:
            return routines.inv(upper, signature="d->d")
        return lapack().dtrtri(upper.T, lower=1)[0].T
    if place.is_cupy:
        return cuda.solve_upper(upper, place.zeros(upper.shape) + place.eye(upper.shape[-1]))
    if place is HOST and upper.ndim == 3 and upper.shape[-1] <= _SMALL_SIZE < len(upper):
        return _invert_small(upper)
    # Elimination finds nothing below the diagonal to pivot on, so this is back substitution.
    return place.xp.linalg.inv(upper)


def _invert_small(uppers: Array) -> Array:
    """Substitute back with the batch as the last axis. A call for each would cost more."""
    result, size = np.empty(uppers.shape), uppers.shape[-1]
    step = _SMALL_CELLS // size**2
    for part in (slice(start, start + step) for start in range(0, len(uppers), step)):
        upper = uppers[part].transpose(1, 2, 0).copy()
        inverse = np.zeros(upper.shape)
        for i in range(size - 1, -1, -1):
            later = np.einsum("jb,jkb->kb", upper[i, i + 1 :], inverse[i + 1 :, i + 1 :])
            inverse[i, i], inverse[i, i + 1 :] = 1 / upper[i, i], later / -upper[i, i]
        result[part] = inverse.transpose(2, 0, 1)
    return result


def qr_upper(matrix: Array) -> Array:
    """Return the square R of a Householder QR, padded with zeros if `matrix` is short."""
    place = place_of(matrix)
    *batch, n_rows, n_columns = matrix.shape
    if n_rows < n_columns:
        padding = place.zeros((*batch, n_columns - n_rows, n_columns))
        matrix = place.xp.concat([matrix, padding], axis=-2)
    if place is HOST:
        return np.linalg.qr(matrix, mode="r")
    # CuPy's QR of a batch is a loop on the host.
    if (
        len(batch) == 1
        and 0 < math.prod(matrix.shape) <= batch[0] * _BATCHED_QR_CELLS
        and (card := card_at(place))
    ):
        with suppress(KernelFaultError):
            return card.qr_each(matrix)
    return cuda.qr_upper(matrix) if place.is_cupy else place.xp.linalg.qr(matrix)[1]


def singular_values(matrix: Array) -> Array:
    """Return the singular values, largest first."""
    place = place_of(matrix)
    if place is HOST:
        return routines.svd(matrix, signature="d->d")
    return place.xp.linalg.svdvals(matrix)


def diagonal(matrix: Array) -> Array:
    """Return the diagonal of one matrix, without the overhead of NumPy's general function."""
    place = place_of(matrix)
    return matrix.diagonal() if place is HOST else place.xp.linalg.diagonal(matrix)


def cholesky_each(grams: Array) -> Array:
    """Factor a batch of unit-diagonal matrices. One that has no factor gets a tiny pivot.

    The libraries' own batched routines fail as a whole, or silently.
    """
    place = place_of(grams)
    if grams.shape[0] and (card := card_at(place)):
        with suppress(KernelFaultError):
            return card.cholesky_each(grams)
    if place is HOST and grams.shape[0] <= _SMALL_SIZE:
        # The loop below is nearly all overhead for a few matrices.
        with suppress(np.linalg.LinAlgError):
            upper = np.linalg.cholesky(grams).mT
            if (upper.diagonal(axis1=1, axis2=2) > 1e-8).all():
                return upper
    xp, upper = place.xp, place.zeros(grams.shape)
    for j in range(grams.shape[-1]):
        row = grams[:, j, j:] - (upper[:, :j, j][:, None, :] @ upper[:, :j, j:])[:, 0, :]
        sound = row[:, :1] > 1e-16
        upper[:, j, j:] = xp.where(sound, row / xp.sqrt(row[:, :1]), 0.0)
        upper[:, j, j] = xp.where(sound[:, 0], upper[:, j, j], 1e-8)
    # Squares that overflowed leave NaN beyond the pivots too.
    return xp.where(xp.isfinite(upper), upper, 0.0)
