"""Training rows on the host, standardised and stored by column, for wide or sparse designs.

If there is an intercept, column 0 is its ones. A solver names the columns that it works on, and
never forms cross-products of more than a bounded number of them.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpureg.backend.place import Array
from gpureg.linalg.rank import LAST_DIGIT
from gpureg.search.penalised import compiled, descent
from gpureg.search.penalised.active_set import newton_step
from gpureg.search.penalised.objective import Penalty
from gpureg.search.penalised.sparse_step import sparse_step

# The most columns whose Hessian is formed.
MOST_HESSIAN = 1500


class DenseColumns:
    def __init__(self, matrix: Array, intercept: bool) -> None:
        self.matrix, self.intercept = matrix, intercept
        self._chosen = self._part = np.zeros(0)
        self._stored: SparseColumns | None = None

    def copy(self) -> "DenseColumns":
        """Return the same columns with scratch memory of their own, for another thread."""
        return DenseColumns(self.matrix, self.intercept)

    def absolute_sums(self) -> Array:
        return np.abs(self.matrix).sum(axis=0)

    def _of(self, chosen: Array) -> Array:
        if chosen is not self._chosen:
            self._chosen, self._part = chosen, self.matrix[:, chosen]
        return self._part

    def times(self, chosen: Array, v: Array) -> Array:
        return self._of(chosen) @ v

    def transposed_times(self, chosen: Array, vector: Array) -> Array:
        if 4 * len(chosen) > self.matrix.shape[1]:
            return (vector @ self.matrix)[chosen]
        return vector @ (self._part if chosen is self._chosen else self.matrix[:, chosen])

    def step(
        self, chosen: Array, gradient: Array, weights: Array, penalty: Penalty, v: Array,
        tolerance: float,
    ) -> None:  # fmt: skip
        """Move `v` to the minimum of the quadratic model in which the rows have `weights`."""
        if len(chosen) <= MOST_HESSIAN:
            rows = self._of(chosen) * np.sqrt(weights)[:, None]
            newton_step(np.ascontiguousarray(rows.T @ rows), gradient, *penalty, v, tolerance)
            return
        if not self._stored:
            compiled.for_descent()
            self._stored = SparseColumns(sparse.csc_array(self.matrix), self.intercept)
        self._stored.step(chosen, gradient, weights, penalty, v, tolerance)


class SparseColumns:
    def __init__(self, matrix: Any, intercept: bool) -> None:
        self.matrix, self.intercept = matrix, intercept
        rows = matrix.indices.view(f"u{matrix.indices.itemsize}")
        self._arrays = matrix.indptr.astype(np.uint64), rows, matrix.data
        # Once descent has been slow, it will be so for the smaller penalties too.
        self._is_slow = False

    def copy(self) -> "SparseColumns":
        return SparseColumns(self.matrix, self.intercept)

    def absolute_sums(self) -> Array:
        return np.ones(self.matrix.shape[0]) @ abs(self.matrix)

    def times(self, chosen: Array, v: Array) -> Array:
        return descent.times(self._arrays, chosen, v, self.matrix.shape[0])

    def transposed_times(self, chosen: Array, vector: Array) -> Array:
        return descent.transposed_times(self._arrays, chosen, vector)

    def step(
        self, chosen: Array, gradient: Array, weights: Array, penalty: Penalty, v: Array,
        tolerance: float,
    ) -> None:  # fmt: skip
        """Move `v` to the minimum of the quadratic model in which the rows have `weights`."""
        is_small = len(chosen) <= MOST_HESSIAN
        if not (is_small and self._is_slow):
            point, first = v.copy(), int(self.intercept)
            own = gradient, np.sqrt(weights), penalty, point, tolerance
            converged = sparse_step(self._arrays, chosen, first, *own, persists=not is_small)
            if converged or not is_small:
                v[:] = point
                return
        self._is_slow = True
        newton_step(self.hessian(chosen, weights), gradient, *penalty, v, tolerance)

    def hessian(self, chosen: Array, weights: Array) -> Array:
        rows = self.matrix[:, chosen]
        rows.data = rows.data * np.sqrt(weights[rows.indices])
        return (rows.T @ rows).toarray(order="C")


class Scaled(NamedTuple):
    """`columns` holds (X - `centre`) / `units`. The `spreads` of constant columns are 0."""

    columns: DenseColumns | SparseColumns
    centre: Array
    units: Array
    spreads: Array
    is_present: Array


def scaled(matrix: Any, weights: Array, intercept: bool) -> Scaled:
    """Standardise a dense or a CSC matrix, whose rows have weights that sum to 1."""
    is_sparse, (n_rows, width) = sparse.issparse(matrix), matrix.shape
    means = weights @ matrix
    if is_sparse:
        # A column that is mostly filled may lie far from 0. Centring it adds few entries.
        variances = weights @ matrix.power(2) - means**2
        is_filled = (variances < means**2) & (4 * np.diff(matrix.indptr) > n_rows)
        variances[is_filled] = _variances(matrix[:, is_filled].toarray(), means[is_filled], weights)
    else:
        is_filled, variances = np.ones(width, bool), _variances(matrix, means, weights)
    spreads = np.sqrt(np.maximum(variances, 0.0))
    spreads[spreads <= LAST_DIGIT * np.abs(means)] = 0.0
    units = spreads if intercept else np.hypot(spreads, means)
    is_present, centre = units > 0, np.where(is_filled & intercept, means, 0.0)
    units = np.where(is_present, units, 1.0)
    if not is_sparse:
        whole = np.ones((n_rows, width + intercept), order="F")
        own = np.subtract(matrix, centre, out=whole[:, int(intercept) :])
        own /= units
        return Scaled(DenseColumns(whole, intercept), centre, units, spreads, is_present)
    ones = sparse.csc_array(np.ones((n_rows, 1)))
    if centre.any():
        matrix = matrix - ones @ sparse.csc_array(centre[None, :])
    values = matrix.data / np.repeat(units, np.diff(matrix.indptr))
    matrix = sparse.csc_array((values, matrix.indices, matrix.indptr), matrix.shape)
    whole = sparse.hstack([ones, matrix], format="csc") if intercept else matrix
    return Scaled(SparseColumns(whole, intercept), centre, units, spreads, is_present)


def _variances(matrix: Array, means: Array, weights: Array) -> Array:
    """The rounding of a mean would otherwise remain in a constant column, as if it varied."""
    centred = matrix - means
    centred -= weights @ centred
    return weights @ np.square(centred, out=centred)
