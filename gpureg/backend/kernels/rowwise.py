"""Row functions: what a model computes from each row by itself.

A row function is written once, in elementwise Array API calls. The portable kernels call it on a
block's vectors, and the CUDA kernels trace it into C and run it while the row is in registers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.marks import row_marks
from gpureg.backend.place import HOST, Array, Place, namespace, row_dots


def row_vectors(block: Block) -> tuple[Array, ...]:
    return block.response, block.weights, block.offset, block.frequencies, block.trials


class Row:
    """What a row function sees: float64 vectors, or None for those that the block lacks.

    `products` are those of the centred design with each vector of a `Reweighting`, and `spread`
    is the squared norm of the whitened row. `weights` has `frequencies` and `trials` as factors.
    """

    def __init__(self, block: Block, product: Array = None, n_whitened: int = 0) -> None:
        self.place, self._block, float64 = block.place, block, block.place.float64
        vectors: list[Array] = [None if v is None else float64(v) for v in row_vectors(block)]
        self.response, self.weights, self.offset, self.frequencies, self.trials = vectors
        width = 0 if product is None else product.shape[1]
        self.products = [product[:, j] for j in range(n_whitened, width)]
        self.whitened = product[:, :n_whitened] if n_whitened else None

    @property
    def spread(self) -> Array:
        return row_dots(self.whitened, self.whitened)

    @property
    def marks(self) -> Array:
        return row_marks(self._block)

    def target(self) -> Array:
        """Return the response less the offset."""
        return self.response if self.offset is None else self.response - self.offset

    def plus_offset(self, values: Array) -> Array:
        return values if self.offset is None else values + self.offset

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def standardised(self, values: Array) -> Array:
        """Return `values` times the roots of the weights."""
        return values if self.weights is None else values * self.place.xp.sqrt(self.weights)


class Outputs(NamedTuple):
    """What a row function returns: new weights and a new response, and values to be totalled."""

    weights: Array = None
    response: Array = None
    sums: tuple[Array, ...] = ()
    maxima: tuple[Array, ...] = ()


RowFunction = Callable[[Row], Outputs]


class Reweighting(NamedTuple):
    """A row function, and the `matrix` whose product with Z - `centre` it sees.

    The first `n_whitened` columns of the matrix whiten the design, and its last row is zeros.
    """

    function: RowFunction
    centre: Array = None
    matrix: Array = None
    n_whitened: int = 0

    @property
    def width(self) -> int:
        return 0 if self.matrix is None else self.matrix.shape[1]


@dataclass(frozen=True)
class Totals:
    """The sums and then the maxima of a row function over some rows. A NaN is never lost."""

    values: Array
    n_sums: int

    @classmethod
    def of(cls, outputs: Outputs, place: Place, n_rows: int) -> "Totals":
        xp, (sums, maxima) = place.xp, outputs[2:]
        # NumPy's functions take longer to start than to reduce a small block.
        total, largest = (np.add.reduce, np.maximum.reduce) if place is HOST else (xp.sum, xp.max)
        values = [xp.count_nonzero(each) if each.dtype == xp.bool else total(each) for each in sums]
        values += [largest(each) if n_rows else place.full((), -xp.inf) for each in maxima]
        if place is HOST or not values:
            return cls(place.asarray(values), len(sums))
        return cls(xp.stack([place.float64(each) for each in values]), len(sums))

    def __add__(self, other: "Totals") -> "Totals":
        values, count = self.values + other.values, self.n_sums
        if count < values.shape[0]:
            values[count:] = namespace(values).maximum(self.values[count:], other.values[count:])
        return Totals(values, count)

    def on_host(self) -> list[float]:
        return HOST.put(self.values).tolist()
