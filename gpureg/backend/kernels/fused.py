"""What the tuned implementations share: they multiply the dense columns where those lie."""

from itertools import combinations

from gpureg.backend.kernels import coded
from gpureg.backend.kernels.block import Block, dense_rows, side_by_side
from gpureg.backend.kernels.coded import product_of
from gpureg.backend.kernels.portable import Gram, Kernels
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row, RowFunction
from gpureg.backend.place import Array


class FusedKernels(Kernels):
    """Adds the coded columns to a subclass's products, which take only the dense ones."""

    # A product with more columns than these goes through a tile and BLAS.
    most_outputs: float
    most_transposed_outputs: int

    def _takes(self, block: Block) -> bool:
        raise NotImplementedError

    def _dense_gram(self, block: Block, centre: Array, *, single: bool, marked: bool) -> Gram:
        raise NotImplementedError

    def _dense_times(self, block: Block, centre: Array, matrix: Array) -> Array:
        raise NotImplementedError

    def _dense_transposed_times(self, block: Block, centre: Array, matrix: Array) -> Array:
        """Return `matrix`' (Z - centre)."""
        raise NotImplementedError

    def gram(
        self, block: Block, centre: Array | None, reweighting: Reweighting | None = None, *,
        single: bool = False, marked: bool = False,
    ) -> Gram:  # fmt: skip
        if not self._takes(block):
            return super().gram(block, centre, reweighting, single=single, marked=marked)
        block = self.reweighted(block, reweighting) if reweighting else block
        centre = dense_rows(block.layout, centre, block.place)
        product = self._coded_gram if block.layout.coded else self._dense_gram
        return product(block, centre, single=single, marked=marked)._replace(totals=block.totals)

    def _coded_gram(self, block: Block, centre: Array, *, single: bool, marked: bool) -> Gram:
        """Do as `gram` for a block with coded columns. `centre` is that of the dense ones."""
        layout, dense = block.layout, block.dense_part()
        gram = self._dense_gram(dense, centre, single=single, marked=marked)

        def sum_by(function: RowFunction, codes: Array, size: int, values: Array) -> Array:
            return self.sum_by(block._replace(response=values, offset=None), function, codes, size)

        parts = list(zip(block.coded, layout.coded_sizes, strict=True))
        cross = tuple(
            self._dense_sums(dense._replace(weights=product_of(block.weights, v)), centre, codes, n)
            for (codes, v), n in parts
        )
        squares = tuple(
            sums[:, 0]
            if layout.intercept and v is None
            else sum_by(_weighted_value, codes, n, product_of(v, v))
            for ((codes, v), n), sums in zip(parts, cross, strict=True)
        )
        pairs = tuple(
            sum_by(_weighted_value, coded.crossed(a, b, n_b), n_a * n_b, product_of(u, v)).reshape(
                n_a, n_b
            )
            for ((a, u), n_a), ((b, v), n_b) in combinations(parts, 2)
        )
        marks = (sum_by(_marked_value, codes, n, v) for (codes, v), n in parts if marked)
        return Gram(gram.dense, cross, squares, pairs, (*gram.marks, *marks))

    def times(self, block: Block, centre: Array | None, matrix: Array) -> Array:
        if matrix.shape[1] > self.most_outputs or not self._takes(block):
            return super().times(block, centre, matrix)
        if not block.coded:
            return self._dense_times(block, centre, matrix)
        centre, own = (dense_rows(block.layout, each, block.place) for each in (centre, matrix))
        product = self._dense_times(block.dense_part(), centre, own)
        return self._add_coded(product, block, matrix)

    def _add_coded(self, product: Array, block: Block, matrix: Array) -> Array:
        return coded.add_times(product, block.layout, block.coded, matrix)

    def transposed_times(self, block: Block, centre: Array, matrix: Array) -> Array:
        if matrix.shape[1] > self.most_transposed_outputs or not self._takes(block):
            return super().transposed_times(block, centre, matrix)
        centre = dense_rows(block.layout, centre, block.place)
        dense = self._dense_transposed_times(block.dense_part(), centre, matrix)
        parts = coded.transposed_times(block.layout, block.coded, matrix)
        return side_by_side(block.layout, dense, *parts).mT


# In these two a coded part's values stand in the place of the response, and None is for ones.
def _weighted_value(row: Row) -> Outputs:
    if row.response is None:
        return Outputs(row.weights)
    return Outputs(row.weighted(row.response))


def _marked_value(row: Row) -> Outputs:
    marks = row.standardised(row.marks)
    return Outputs(marks if row.response is None else marks * row.response)
