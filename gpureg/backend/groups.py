"""Sums of rows by integer code and partial sorts, which the Array API lacks."""

import array_api_compat as compat
import numpy as np

from gpureg.backend import cuda
from gpureg.backend.place import HOST, Array, place_of, to_host


def group_sums(codes: Array, n_groups: int, matrix: Array, factors: Array | None = None) -> Array:
    """Sum the rows of a float64 `matrix`, each times its entry of `factors`, by their codes."""
    place = place_of(matrix)
    if place is HOST:
        return _host_sums(codes, n_groups, matrix, factors)
    if factors is not None:
        matrix = matrix * factors[:, None]
    totals = place.zeros((n_groups, matrix.shape[1]))
    add_group_sums(totals, codes, matrix)
    return totals


def _host_sums(codes: Array, n_groups: int, matrix: Array, factors: Array | None) -> Array:
    n_rows, width = matrix.shape
    if width == 1:
        values = matrix[:, 0] if factors is None else matrix[:, 0] * factors
        # Without any rows, bincount gives integers.
        return np.bincount(codes, values, n_groups).astype(np.float64, copy=False)[:, None]
    from scipy.sparse import csc_array

    values = np.ones(n_rows) if factors is None else factors
    starts = np.arange(n_rows + 1, dtype=np.int32)
    return csc_array((values, codes, starts), shape=(n_groups, n_rows)) @ matrix


def add_group_sums(totals: Array, codes: Array, matrix: Array) -> None:
    """Add the rows of `matrix` to the rows of `totals` that `codes` name, in place."""
    place = place_of(matrix)
    if place is HOST:
        distinct, own = np.unique(codes, return_inverse=True)
        totals[distinct] += _host_sums(own, len(distinct), matrix, None)
    elif place.is_cupy:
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
