"""The loops over a sparse matrix's entries on a GPU, as elementwise kernels without cuSPARSE."""

from functools import cache
from typing import Any

from gpureg.backend import cuda
from gpureg.backend.kernels.sparse.entries import Entries
from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.place import Array, Place

# An atomic sum returns what it added to, from which its rounding error follows exactly. The errors
# are summed in the next cell, so neither the length of a sum nor its order costs it any digits.
_ADD = """
__device__ inline void add_to(double* cell, double term) {
    double before = atomicAdd(cell, term);
    double after = __dadd_rn(before, term), taken = after - before;
    double lost = (before - (after - taken)) + (term - taken);
    if (lost != 0 && isfinite(lost)) atomicAdd(cell + 1, lost);
}
"""
_ROWS = "raw float64 values, raw C columns, raw S starts, "
_BODIES = {
    "sparse_times": (
        "raw float64 matrix, int64 count",
        """
        long long row = i / count, m = i % count;
        double total = 0;
        for (long long k = starts[row]; k < starts[row + 1]; k++)
            total += values[k] * matrix[columns[k] * count + m];
        out[i] = total;
        """,
    ),
    "sparse_transposed_times": (
        "raw float64 matrix, int64 count",
        """
        long long row = i / count, m = i % count;
        for (long long k = starts[row]; k < starts[row + 1]; k++)
            add_to(&out[2 * (columns[k] * count + m)], __dmul_rn(values[k], matrix[i]));
        """,
    ),
    "sparse_pairs": (
        "raw R owners, int64 first, int64 stride",
        """
        long long corner = (columns[i] + first) * stride + first, stop = starts[owners[i] + 1];
        add_to(&out[2 * (corner + columns[i])], __dmul_rn(0.5 * values[i], values[i]));
        for (long long k = i + 1; k < stop; k++)
            add_to(&out[2 * (corner + columns[k])], __dmul_rn(values[i], values[k]));
        """,
    ),
}


@cache
def _kernel(name: str) -> Any:
    inputs, body = _BODIES[name]
    return cuda.elementwise_kernel(_ROWS + inputs, "raw float64 out", body, name, _ADD)


def _launch(name: str, rows: SparseRows, *arguments: Any, size: int) -> None:
    if size and rows.n_entries:
        _kernel(name)(rows.values, rows.columns, rows.starts, *arguments, size=size)


class DeviceEntries(Entries):
    def column_totals(self, rows: SparseRows, factors: Array | None) -> Array:
        place = rows.place
        factors = place.full(len(rows), 1.0) if factors is None else factors
        ones = rows.holding(place.full(rows.n_entries, 1.0))
        return self.transposed_times(ones, factors[:, None])[:, 0]

    def times(self, rows: SparseRows, matrix: Array) -> Array:
        product = rows.place.zeros((len(rows), count := matrix.shape[1]))
        _launch("sparse_times", rows, matrix.ravel(), count, product, size=product.size)
        return product

    def transposed_times(self, rows: SparseRows, matrix: Array) -> Array:
        sums = rows.place.zeros((rows.width, count := matrix.shape[1], 2))
        _launch("sparse_transposed_times", rows, matrix.ravel(), count, sums, size=matrix.size)
        return sums[..., 0] + sums[..., 1]

    def pair_sums(self, place: Place, size: int) -> Any:
        return place.zeros((size, size + 2, 2))

    def add_pairs(
        self, sums: Any, rows: SparseRows, first: int, roots: Array, beside: Array, places: Array
    ) -> None:
        owners = rows.row_of_each()
        rows = rows if roots is None else rows.holding(rows.values * roots[owners])
        _launch("sparse_pairs", rows, owners, first, sums.shape[1], sums, size=rows.n_entries)
        sums[..., 0][first : first + rows.width, places] += self.transposed_times(rows, beside)

    def some_columns(self, sums: Any, places: Array) -> Array:
        return sums[..., 0][:, places]

    def symmetric(self, sums: Any, left: Array, right: Array) -> Array:
        return super().symmetric(sums[..., 0] + sums[..., 1], left, right)


ON_DEVICE = DeviceEntries()
