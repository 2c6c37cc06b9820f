"""The products of blocks that hold sparse rows, in time that grows with their entries."""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce

from gpureg.backend.kernels import sizes
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.groups import group_sums
from gpureg.backend.kernels.marks import row_marks
from gpureg.backend.kernels.passes import Pass, add
from gpureg.backend.kernels.portable import Gram, Kernels, Result
from gpureg.backend.kernels.rowwise import Reweighting, Row, RowFunction, Totals
from gpureg.backend.kernels.sizes import Reading
from gpureg.backend.kernels.sparse.entries import Entries
from gpureg.backend.kernels.sparse.parts import Parts, full_columns, is_sparse, runs
from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import Array, row_dots

# Cross-products are whitened after they are summed, if that magnifies their rounding no more.
_MOST_GROWTH = 1e5


class SparseKernels(Kernels):
    """`dense` multiplies the columns that are written out, and blocks that have no sparse rows.

    The matrix has `row_entries` entries in a typical row.
    """

    name = "sparse"

    def __init__(self, dense: Kernels, entries: Entries, row_entries: float) -> None:
        self.dense, self.entries, self.row_entries = dense, entries, row_entries

    def block_size(self, job: Pass, reading: Reading) -> tuple[int, int]:
        if not job.streaming:
            return sizes.for_tiles(job, reading)
        return sizes.for_sparse(job, reading, self.row_entries)

    def run(self, whole_pass: Callable[[], Result]) -> Result:
        return self.dense.run(whole_pass)

    def _run_rows(self, block: Block) -> int:
        """Return how many rows are worked on at once. Their own entries may be far from typical."""
        cells = 0.0
        for piece in block.dense:
            is_own = isinstance(piece, SparseRows)
            cells += piece.n_entries / max(len(piece), 1) if is_own else piece.shape[1]
        return sizes.run_rows(block.place, cells, block.layout.n_columns)

    def _parts(self, block: Block, centre: Array | None) -> Iterator[tuple[slice, Parts]]:
        size = self._run_rows(block)
        full = () if centre is None else full_columns(block, self.entries, size)
        for rows, run in runs(block, size):
            yield rows, Parts.of(run, self.entries, full)

    def gram(
        self, block: Block, centre: Array | None, reweighting: Reweighting | None = None, *,
        single: bool = False, marked: bool = False,
    ) -> Gram:  # fmt: skip
        if not is_sparse(block):
            return self.dense.gram(block, centre, reweighting, single=single, marked=marked)
        block = self.reweighted(block, reweighting) if reweighting else block
        place, xp, size = block.place, block.place.xp, block.layout.n_columns + 1
        centre = place.zeros(size) if centre is None else centre
        sums, marks = self.entries.pair_sums(place, size), row_marks(block)
        dense: Array = 0.0
        # The marks are one more dense column, which takes no weights.
        for rows, parts in self._parts(block, centre):
            tile = make_tile(parts.dense, parts.dense_rows(centre)).dense
            beside = xp.concat([tile.mT, marks[None, rows]]).mT
            places = xp.concat([parts.places, xp.full(1, size + 1)])
            roots = None if block.weights is None else tile[:, 0].copy()
            self.entries.add_pairs(sums, parts.rows, parts.first, roots, beside, places)
            dense = dense + self.dense.matrix_gram(beside)

        implicit, own = parts.implicit(centre), slice(int(not block.layout.intercept), -1)
        ends = self.entries.some_columns(sums, places[:: len(places) - 1])
        ends[places[own]] = dense[own, :: len(places) - 1]
        gram = self.entries.symmetric(sums, ends[:, 0] - dense[0, 0] / 2 * implicit, implicit)
        gram[places[own, None], places[own]] = dense[own, own]
        marked_sums = (ends[:, 1] - dense[0, -1] * implicit,) if marked else ()
        return Gram(gram, marks=marked_sums, totals=block.totals)

    def times(self, block: Block, centre: Array | None, matrix: Array) -> Array:
        if not is_sparse(block):
            return self.dense.times(block, centre, matrix)
        products = []
        for _, parts in self._parts(block, centre):
            own, own_centre = parts.dense_rows(matrix), None
            if centre is not None:
                own[0] -= parts.implicit(centre) @ matrix
                own_centre = parts.dense_rows(centre)
            product = self.entries.times(parts.rows, matrix[parts.span])
            product += self.dense.times(parts.dense, own_centre, own)
            products.append(product)
        return products[0] if len(products) == 1 else block.place.xp.concat(products)

    def transposed_times(self, block: Block, centre: Array | None, matrix: Array) -> Array:
        if not is_sparse(block):
            return self.dense.transposed_times(block, centre, matrix)
        total, matrix = 0.0, block.place.float64(matrix)
        for rows, parts in self._parts(block, centre):
            own_centre = None if centre is None else parts.dense_rows(centre)
            dense = self.dense.transposed_times(parts.dense, own_centre, matrix[rows])
            sparse = self.entries.transposed_times(parts.rows, matrix[rows])
            total = total + parts.merged(sparse, dense, centre, block.layout.n_columns + 1)
        return total

    def squares(self, block: Block, centre: Array) -> Array:
        if not is_sparse(block):
            return self.dense.squares(block, centre)
        total = 0.0
        for _, parts in self._parts(block, centre):
            dense = self.dense.squares(parts.dense, parts.dense_rows(centre))[:, None]
            # The square of x - c is x (x - 2 c) + c^2, of which the first part is sparse.
            values, own = parts.rows.values, centre[parts.span][parts.rows.columns]
            rows, weights = (
                parts.rows.holding(values * (values - 2 * own)),
                parts.dense.row_weights(),
            )
            sparse = self.entries.transposed_times(rows, weights[:, None])
            total = total + parts.merged(sparse, dense, -centre * centre, len(centre))[:, 0]
        return total

    def _dense_sums(self, block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
        if not is_sparse(block):
            return self.dense._dense_sums(block, centre, codes, n_groups)
        total, xp = 0.0, block.place.xp
        for rows, parts in self._parts(block, centre):
            own_centre = None if centre is None else parts.dense_rows(centre)
            dense = self.dense._dense_sums(parts.dense, own_centre, codes[rows], n_groups)
            owners, width = parts.rows.row_of_each(), parts.rows.width
            cells = codes[rows].astype(xp.int64)[owners] * width + parts.rows.columns
            values = parts.rows.values * parts.dense.row_weights()[owners]
            sparse = group_sums(cells, n_groups * width, values[:, None]).reshape(n_groups, width)
            total = total + parts.merged(sparse.mT, dense.mT, centre, block.layout.n_columns + 1).mT
        return total

    def _grams_by(self, block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
        return sum(
            self.dense._grams_by(run.written_out(), centre, codes[rows], n_groups)
            for rows, run in runs(block, sizes.run_rows(block.place, block.layout.n_dense))
        )

    def whitened_gram(self, block: Block, reweighting: Reweighting) -> tuple[Array, Totals]:
        if not is_sparse(block):
            return self.dense.whitened_gram(block, reweighting)
        _, centre, matrix, n_whitened = reweighting
        weighted, xp = self.reweighted(block, reweighting), block.place.xp
        whitening, gram = matrix[:, :n_whitened], self.gram(weighted, centre).dense
        middle = whitening.mT @ (gram @ whitening)
        rounding = xp.linalg.diagonal(gram) @ (whitening * whitening)
        if (
            not float(xp.max(rounding))
            <= _MOST_GROWTH * float(xp.linalg.trace(middle)) / n_whitened
        ):
            middle = reduce(add, (
                self.matrix_gram(self.times(run, centre, whitening), weighted.row_weights()[rows])
                for rows, run in runs(block, sizes.run_rows(block.place, n_whitened))
            ))  # fmt: skip
        return (middle + middle.mT) / 2, weighted.totals

    def _row(self, block: Block, reweighting: Reweighting) -> Row:
        if not reweighting.n_whitened:
            return super()._row(block, reweighting)
        return _RowOfRuns(self, block, reweighting)

    def matrix_gram(self, matrix: Array, weights: Array | None = None) -> Array:
        return self.dense.matrix_gram(matrix, weights)

    def sum_by(self, block: Block, function: RowFunction, codes: Array, n_groups: int) -> Array:
        return self.dense.sum_by(block.without_columns(), function, codes, n_groups)

    def weight_totals(self, block: Block) -> tuple[Array, Array]:
        return self.dense.weight_totals(block.without_columns())


class _RowOfRuns(Row):
    """Whitened rows are dense, so they are made only for `spread`, and a few at a time."""

    def __init__(self, kernels: Kernels, block: Block, reweighting: Reweighting) -> None:
        _, centre, matrix, n_whitened = reweighting
        super().__init__(block, kernels.times(block, centre, matrix[:, n_whitened:].copy()))
        self._kernels, self._centre, self._whitening = kernels, centre, matrix[:, :n_whitened]

    @cached_property
    def spread(self) -> Array:
        whitening, block = self._whitening.copy(), self._block
        size = sizes.run_rows(block.place, whitening.shape[1])
        each = (self._kernels.times(run, self._centre, whitening) for _, run in runs(block, size))
        return block.place.xp.concat([row_dots(rows, rows) for rows in each])
