"""The rows that an estimator is given, in any array library, dense or sparse."""

from dataclasses import dataclass, replace
from typing import Any

import array_api_compat as compat
import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import HOST, Array, Place, namespace, place_of, to_host
from gpureg.data.design.design import Opened
from gpureg.data.design.inputs import open_design
from gpureg.data.design.matrix import matrix_design, sparse_predictors
from gpureg.data.design.options import RowOptions
from gpureg.data.tables.arrays import result_place
from gpureg.data.tables.containers import is_lazy, library_of
from gpureg.data.tables.sparse import is_sparse
from gpureg.models.penalising import SPARSE_GRAM_COLUMNS
from gpureg.search.penalised.softmax import column_moments


def is_foreign(value: Any) -> bool:
    """Say whether `value` is an array that scikit-learn's own checks would move or refuse."""
    if isinstance(value, np.ndarray):
        return False
    return library_of(value) == "cupyx" if is_sparse(value) else compat.is_array_api_obj(value)


def home_of(X: Any) -> Place:
    """Return where the results for X belong."""
    return result_place(X.data if is_sparse(X) and is_foreign(X) else X)


def on_host(value: Any) -> Any:
    return to_host(value) if is_foreign(value) else value


def is_single(X: Any) -> bool:
    dtype = X.dtype
    return dtype == np.float32 if isinstance(dtype, np.dtype) else str(dtype).endswith("float32")


def like_x(values: Array, X: Any) -> Array:
    """Return a new array beside X, in float32 if X is."""
    return home_of(X).put(np.array(values, dtype=np.float32 if is_single(X) else np.float64))


def times(X: Any, coef: Array) -> Array:
    """Return X `coef`, for a vector or a matrix of floats."""
    home = home_of(X)
    if is_sparse(X) and is_foreign(X):
        design = matrix_design(X, None, RowOptions(intercept=False)).provisional
        matrix = home.float64(home.put(coef)).reshape(X.shape[1], -1)
        matrix = home.xp.concat([matrix, home.zeros((1, matrix.shape[1]))])
        job = Pass(
            lambda block: [design.kernels.times(block, None, matrix)],
            list.__add__, row_cells=matrix.shape[1], streaming=True,
        )  # fmt: skip
        return home.xp.concat(design.reduce(job)).reshape(X.shape[0], *coef.shape[1:])
    X, coef = X if is_lazy(X) or home is not HOST else on_host(X), home.put(coef)
    if home is HOST or (is_single(X) and is_single(coef)):
        return X @ coef
    return home.float64(X) @ home.float64(coef)


def host_sparse(X: Any) -> Any:
    """Return a sparse matrix of either library as SciPy's CSR in float64."""
    from scipy.sparse import vstack

    design = matrix_design(X, None, RowOptions(intercept=False)).provisional
    job = Pass(lambda block: [sparse_predictors(block)], list.__add__, streaming=True)
    with design.active():
        return vstack(design.reduce(job), format="csr")


def scorable(X: Any) -> Any:
    """Return X as scikit-learn's own functions take it."""
    return host_sparse(X) if is_sparse(X) and is_foreign(X) else on_host(X)


def taken(X: Any, rows: Array) -> Any:
    """Return the rows with these numbers."""
    if is_sparse(X):
        return scorable(X).tocsr()[rows]
    if is_lazy(X) or not is_foreign(X):
        return X[rows]
    return namespace(X).take(X, place_of(X).put(rows), axis=0)


@dataclass(frozen=True)
class Rows:
    """The checked arguments of `fit`, and the options that every fitter takes."""

    X: Any
    y: Array
    weights: Array | None
    intercept: bool
    names: Any
    device: str | None

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("weights", "intercept", "names", "device")}

    @property
    def total_weight(self) -> float:
        if self.weights is None:
            return float(self.X.shape[0])
        return float(namespace(self.weights).sum(place_of(self.weights).float64(self.weights)))

    @property
    def is_wide_and_sparse(self) -> bool:
        return is_sparse(self.X) and self.X.shape[1] >= self.X.shape[0]

    @property
    def needs_descent(self) -> bool:
        """Whether X is sparse, with too many columns for a decomposition of it to pay."""
        is_large = is_sparse(self.X) and self.X.shape[1] > SPARSE_GRAM_COLUMNS
        return is_large or self.is_wide_and_sparse

    def host_weights(self) -> Array:
        if self.weights is None:
            return np.ones(self.X.shape[0])
        return HOST.float64(to_host(self.weights))

    def each_target(self) -> list["Rows"]:
        if self.y.ndim == 1:
            return [self]
        return [replace(self, y=self.y[:, j]) for j in range(self.y.shape[1])]

    def training(self, numbers: Array) -> "Rows":
        """Return all the rows, with the weight 0 for those that are not among `numbers`."""
        counts = np.bincount(numbers, minlength=self.X.shape[0])
        return replace(self, weights=self.host_weights() * counts)

    def opened(self) -> Opened:
        """Return the design, with the first target as its response."""
        y = self.y if self.y.ndim == 1 else self.y[:, 0]
        return open_design(self.X, y, RowOptions(**self.options))

    def gradient(self, model: Array) -> tuple[Array, float]:
        """Return X'Wr and r'Wr, each over the total weight, for an intercept and slopes."""
        opened, first = self.opened(), int(self.intercept)
        design, place = opened.provisional, opened.provisional.place
        vector = np.concatenate([-model[1 - first :], [1.0]])
        vector, zeros = place.put(vector[:, None]), place.zeros(len(vector))

        def work(block: Block) -> tuple[Array, Array]:
            residuals = design.kernels.times(block, zeros, vector)[:, 0]
            weighted = residuals * block.row_weights()
            return design.kernels.column_sums(block, zeros, weighted), weighted @ residuals

        with opened.active():
            sums, squares = map(to_host, design.reduce(Pass(work, streaming=True)))
            if not np.isfinite(sums).all():
                # This names the value that is at fault.
                opened.settled()
        return sums[first:-1] / self.total_weight, float(squares) / self.total_weight

    def spreads(self) -> Array:
        """Return each column's weighted standard deviation, or 1 where that is 0."""
        design = replace(self, intercept=True).opened().provisional
        with design.active():
            squares = column_moments(design)[2][1:]
        return np.sqrt(np.where(squares > 0, squares, 1.0))
