"""The sparse matrices of SciPy and CuPy, read as rows. Only their arrays are used."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels import jit
from gpureg.backend.kernels.groups import group_sums
from gpureg.backend.kernels.sparse_rows import SparseRows, owners
from gpureg.backend.place import HOST, Array, Place, place_of, to_host
from gpureg.data.tables.integers import IntegerRange, has_large_integers
from gpureg.errors import DataError

# A matrix with so few entries is put into rows once. A larger one is, a block at a time.
_COPIED_ENTRIES = 1 << 21
_KERNELS = "gpureg.backend.kernels.sparse.on_numba"


def is_sparse(value: Any) -> bool:
    return hasattr(type(value), "tocsr")


class SparseMatrix(NamedTuple):
    """`read` gives a slice of the rows, and makes `copied` cells for each."""

    shape: tuple[int, int]
    values: Array
    read: Callable[[slice], SparseRows]
    copied: int = 0

    @property
    def home(self) -> Place:
        return place_of(self.values)

    @property
    def row_entries(self) -> float:
        return self.values.shape[0] / max(self.shape[0], 1)


def as_sparse(matrix: Any, name: str) -> SparseMatrix:
    """Check a matrix and return how to read it. Entries that share a cell are summed."""
    if matrix.ndim not in (1, 2):
        raise DataError(f"{name} must have one or two dimensions, but has {matrix.ndim}.")
    if matrix.dtype.kind not in "fiub":
        raise DataError(f"{name} holds complex numbers, and regression needs real ones.")
    matrix = matrix.reshape((-1, 1)) if matrix.ndim == 1 else matrix
    matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()
    with place_of(matrix.data).active():
        _check_positions(matrix, name)
        opened = _on_host(matrix) if place_of(matrix.data) is HOST else _on_device(matrix)
        if name != "new" and matrix.dtype.kind in "iu" and has_large_integers(opened.values):
            _check_integers(opened.read(slice(0, matrix.shape[0])), name)
    return opened


def _check_positions(matrix: Any, name: str) -> None:
    """The loops over entries trust these, and neither library checks them on its own."""
    n_rows, width = matrix.shape
    if matrix.format == "coo":
        lists, count, fits = [(matrix.row, n_rows), (matrix.col, width)], len(matrix.data), True
    else:
        n_runs, limit = (n_rows, width) if matrix.format == "csr" else (width, n_rows)
        starts, count = matrix.indptr, int(matrix.indptr[-1])
        lists = [(matrix.indices[:count], limit)]
        fits = len(starts) == n_runs + 1 and not starts[0] and (starts[1:] >= starts[:-1]).all()
    for positions, limit in lists:
        unsigned = positions.view(f"u{positions.itemsize}")
        fits = fits and len(positions) == count <= len(matrix.data)
        fits = fits and (not count or int(unsigned.max()) < limit)
    if not fits:
        raise DataError(f"{name} is a damaged sparse matrix: its indices do not fit its shape.")


def _check_integers(rows: SparseRows, name: str) -> None:
    """Only in a column without zeros can large integers lie close together."""
    rows = rows.moved(HOST)
    for j in np.flatnonzero(np.bincount(rows.columns) == len(rows)):
        if found := IntegerRange.of(rows.values[rows.columns == j]):
            found.check(f"Column {j} of {name} (counting from 0)")


def _of_rows(rows: SparseRows) -> SparseMatrix:
    return SparseMatrix(rows.shape, rows.values, rows.__getitem__)


def _on_host(matrix: Any) -> SparseMatrix:
    if matrix.format == "coo":
        matrix = _compressed(matrix)
    elif matrix.indices.dtype != matrix.indptr.dtype:
        matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
    if matrix.format == "csr" and matrix.has_canonical_format:
        return _of_rows(SparseRows.of(matrix))
    if matrix.nnz <= _COPIED_ENTRIES or (
        matrix.format == "csc" and not matrix.has_canonical_format
    ):
        return _of_rows(_summed(matrix.tocsr(copy=True)))
    stored = SparseRows.of(matrix if matrix.format == "csr" else matrix.T)
    read = partial(_sorted_rows if matrix.format == "csr" else _rows_of_columns, stored)
    return SparseMatrix(matrix.shape, stored.values, read, -(-3 * matrix.nnz // matrix.shape[0]))


def _compressed(entries: Any) -> Any:
    """Return a COO matrix as CSR or CSC, which needs no copy if it is in order."""
    from scipy.sparse import csc_array, csr_array

    for axis, kind in enumerate((csr_array, csc_array)):
        major, minor = entries.coords[axis], entries.coords[1 - axis]
        if (major[1:] >= major[:-1]).all() and entries.nnz <= np.iinfo(minor.dtype).max:
            starts = np.searchsorted(major, np.arange(entries.shape[axis] + 1, dtype=major.dtype))
            return kind((entries.data, minor, starts.astype(minor.dtype)), entries.shape)
    return entries.tocsr()


def _summed(own: Any) -> SparseRows:
    own.sum_duplicates()
    return SparseRows.of(own)


def _sorted_rows(stored: SparseRows, rows: slice) -> SparseRows:
    return _summed(stored[rows].copy().as_scipy())


def _rows_of_columns(stored: SparseRows, rows: slice) -> SparseRows:
    """Return rows of the matrix whose transpose is `stored`, which is in canonical form."""
    start, stop, step = rows.indices(stored.width)
    if step != 1:
        return _summed(stored.as_scipy(transposed=True)[rows].tocsr())
    stop = max(start, stop)
    firsts, lasts = _first_from(stored, start), _first_from(stored, stop)
    # Either way gives the same rows, so the kernel serves as soon as it is there.
    if _suits_kernel(stored) and (compiled := jit.obtain(_KERNELS, seconds=0.0)):
        return compiled.rows_of_columns(stored, firsts, lasts, range(start, stop))
    bounds = np.column_stack([firsts, lasts]).ravel()
    # Between these bounds, the runs that are wanted alternate with those that are not.
    wanted = SparseRows(stored.values, stored.columns, bounds, stored.width)[::2]
    np.subtract(wanted.columns, start, out=wanted.columns)
    own = SparseRows(wanted.values, wanted.columns, wanted.starts, stop - start)
    return SparseRows.of(own.as_scipy(transposed=True).tocsr())


def _suits_kernel(stored: SparseRows) -> bool:
    """Any other kind of array would have to wait for the compiler."""
    return stored.dtype == np.float64 and stored.values.flags.carray and stored.columns.flags.carray


def _first_from(stored: SparseRows, position: int) -> Array:
    """Bisect every run at once, for its first entry at `position` or beyond."""
    low, high = stored.starts[:-1], stored.starts[1:]
    while (is_open := low < high).any():
        middle = low + (high - low) // 2
        is_before = is_open & (stored.columns.take(middle, mode="clip") < position)
        low, high = np.where(is_before, middle + 1, low), np.where(is_before, high, middle)
    return low


def _on_device(matrix: Any) -> SparseMatrix:
    xp, (n_rows, width) = place_of(matrix.data).xp, matrix.shape
    if matrix.format == "coo":
        values, rows, columns = matrix.data, matrix.row, matrix.col
    else:
        stored = SparseRows.of(matrix)
        if matrix.format == "csr" and _is_in_order(stored):
            return _of_rows(stored)
        values, pair = stored.values, (owners(stored.starts, stored.n_entries), stored.columns)
        rows, columns = pair if matrix.format == "csr" else pair[::-1]
    cells, where = xp.unique(rows.astype(xp.int64) * width + columns, return_inverse=True)
    sums = place_of(values).zeros(0)
    if len(cells):
        sums = group_sums(where, len(cells), values.astype(xp.float64)[:, None])[:, 0]
    starts = xp.searchsorted(cells, xp.arange(n_rows + 1) * width).astype(columns.dtype)
    columns = (cells % max(width, 1)).astype(columns.dtype)
    return _of_rows(SparseRows(sums.astype(values.dtype), columns, starts, width))


def _is_in_order(rows: SparseRows) -> bool:
    rises = rows.place.xp.ones(rows.n_entries + 1, dtype=bool)
    rises[1:-1] = rows.columns[1:] > rows.columns[:-1]
    rises[rows.starts] = True
    return bool(rises.all())


def flaws(rows: SparseRows, names: Sequence[str]) -> tuple[Array, Sequence[str]]:
    """Return two columns that stand for sparse rows in a search for values that are not finite.

    One is infinite in each row that has such a value, and the other NaN. Each is named for the
    column of the first of them.
    """
    place, xp, found = rows.place, rows.place.xp, ["", ""]
    summary = place.zeros((len(rows), 2))
    if rows.dtype.kind == "f" and not bool(xp.all(xp.isfinite(rows.values))):
        for j, (is_flawed, value) in enumerate([(xp.isinf, np.inf), (xp.isnan, np.nan)]):
            (flawed,) = xp.nonzero(is_flawed(rows.values))
            if len(flawed):
                summary[rows.row_of_each()[flawed], j] = value
                found[j] = names[int(to_host(rows.columns[flawed[:1]])[0])]
    return summary, found
