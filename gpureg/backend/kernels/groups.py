"""Sums of rows by integer code and partial sorts, which the Array API lacks."""

from contextlib import suppress

import array_api_compat as compat
import numpy as np

from gpureg.backend import cuda
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.card.opening import MOST_COLUMNS, card_at
from gpureg.backend.kernels.sizes import MOST_ROWS
from gpureg.backend.place import HOST, Array, place_of, to_host
from gpureg.backend.selfcheck import KernelFaultError

# On data with few distinct values, the rounding errors of one long running sum all lean the same
# way. So runs of so many rows, or so many for each group, have sums of their own.
_RUN_ROWS = 256
_RUN_ROWS_EACH = 8
# So many cells are summed in the time that it takes to make a sparse matrix, or to call BLAS.
_SPARSE_CELLS = 20_000
_CALL_CELLS = 3_000


def group_sums(codes: Array, n_groups: int, matrix: Array, factors: Array | None = None) -> Array:
    """Sum the rows of a float64 `matrix`, each times its entry of `factors`, by their codes."""
    place, (n_rows, width) = place_of(matrix), matrix.shape
    xp = place.xp
    if place.is_cupy and n_rows > MOST_ROWS:
        first, second = (
            group_sums(codes[own], n_groups, matrix[own], None if factors is None else factors[own])
            for own in (slice(n_rows // 2), slice(n_rows // 2, None))
        )
        return first + second
    if width and n_groups <= MOST_ROWS and (card := card_at(place)):
        with suppress(KernelFaultError):
            slabs = (matrix[:, j : j + MOST_COLUMNS] for j in range(0, width, MOST_COLUMNS))
            blocks = (Block.of_matrix(slab, factors) for slab in slabs)
            sums = [card.group_sums(block, None, codes, n_groups)[0] for block in blocks]
            return sums[0] if len(sums) == 1 else xp.concat(sums, axis=1)
    run = max(_RUN_ROWS, _RUN_ROWS_EACH * n_groups)
    n_runs = -(-n_rows // run)
    if n_runs <= 4:
        return _running_sums(codes, n_groups, matrix, factors)
    firsts = xp.arange(0, n_runs * n_groups, n_groups, dtype=xp.int32, device=place.device)
    sums = _running_sums(
        codes + xp.repeat(firsts, run)[:n_rows], n_runs * n_groups, matrix, factors
    )
    return xp.reshape(place.full(n_runs, 1.0) @ xp.reshape(sums, (n_runs, -1)), (n_groups, width))


def order_by(codes: Array, largest: int) -> Array:
    """Return the positions that sort codes on the host, with ties as they came."""
    # NumPy sorts small integers by radix.
    return codes.astype(np.min_scalar_type(largest)).argsort(kind="stable")


def group_grams(codes: Array, n_groups: int, matrix: Array) -> Array:
    """Return the cross-products of the rows of a float64 `matrix` that have each code."""
    place, (n_rows, width) = place_of(matrix), matrix.shape
    if place is HOST and n_groups * _CALL_CELLS < (n_rows * width + _SPARSE_CELLS) * width:
        rows = matrix[order_by(codes, n_groups)]
        stops = np.bincount(codes, minlength=n_groups).cumsum().tolist()
        grams = np.empty((n_groups, width, width))
        for gram, start, stop in zip(grams, [0, *stops], stops, strict=False):
            np.dot(rows[start:stop].T, rows[start:stop], out=gram)
        return grams
    rows = np.ascontiguousarray(matrix) if place is HOST else matrix
    sums = [group_sums(codes, n_groups, rows, rows[:, j]) for j in range(width)]
    return place.xp.stack(sums, axis=1)


def _running_sums(codes: Array, n_groups: int, matrix: Array, factors: Array | None) -> Array:
    place = place_of(matrix)
    if place is HOST:
        return _host_sums(codes, n_groups, matrix, factors)
    if factors is not None:
        matrix = matrix * place.float64(factors)[:, None]
    totals = place.zeros((n_groups, matrix.shape[1]))
    _add_at(totals, codes, matrix)
    return totals


def _host_sums(codes: Array, n_groups: int, matrix: Array, factors: Array | None) -> Array:
    n_rows, width = matrix.shape
    if width == 1 or matrix.size <= _SPARSE_CELLS:
        values = matrix.T if factors is None else matrix.T * factors
        cells = codes if width == 1 else codes + n_groups * np.arange(width)[:, None]
        sums = np.bincount(cells.ravel(), values.ravel(), width * n_groups)
        # Without any rows, bincount gives integers.
        return sums.astype(np.float64, copy=False).reshape(width, n_groups).T
    from scipy.sparse import csc_array

    values = np.ones(n_rows) if factors is None else HOST.float64(factors)
    starts = np.arange(n_rows + 1, dtype=np.int32)
    return csc_array((values, codes, starts), shape=(n_groups, n_rows)) @ matrix


def add_group_sums(totals: Array, codes: Array, matrix: Array) -> None:
    """Add the rows of `matrix` to the rows of `totals` that `codes` name, in place."""
    place = place_of(matrix)
    if place is HOST or card_at(place):
        distinct, own = place.xp.unique(codes, return_inverse=True)
        totals[distinct] += group_sums(own, len(distinct), matrix)
    else:
        _add_at(totals, codes, matrix)


def _add_at(totals: Array, codes: Array, matrix: Array) -> None:
    place = place_of(matrix)
    if place.is_cupy:
        cuda.add_at(totals, codes, matrix)
    elif compat.is_torch_array(matrix):
        totals.index_add_(0, codes, matrix)
    else:
        totals += place.put(_host_sums(to_host(codes), totals.shape[0], to_host(matrix), None))


def largest_positions(values: Array, count: int) -> Array:
    """Return where the `count` largest of `values` are, in any order. None may be NaN."""
    place, size = place_of(values), values.shape[0]
    if place is HOST and size > count:
        return np.argpartition(values, size - count)[size - count :]
    return place.xp.argsort(values)[max(size - count, 0) :]
