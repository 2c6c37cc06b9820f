"""The kernel interface, in the Array API. The tuned implementations override parts of it."""

from collections.abc import Callable
from itertools import combinations
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from gpureg.backend import cuda_blas
from gpureg.backend.kernels import coded, sizes
from gpureg.backend.kernels.block import Block, Layout, dense_rows, side_by_side
from gpureg.backend.kernels.groups import add_group_sums, group_grams, group_sums
from gpureg.backend.kernels.marks import row_marks
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row, RowFunction, Totals
from gpureg.backend.kernels.sizes import Reading
from gpureg.backend.kernels.tile import Tile, make_tile, pack, weighted_tile
from gpureg.backend.place import HOST, Array, dot, place_of, to_host

Result = TypeVar("Result")

_RUN_ROWS = 256


class Gram(NamedTuple):
    """A block's cross-products, kept in parts that grow with the levels, not their square.

    For each coded part, `cross` has its products with the dense columns and `squares` its
    diagonal. `pairs` has the products of every two coded parts. `marks` has the products of the
    rows' marks with the dense columns and then with each coded part, if they were asked for.
    """

    dense: Array
    cross: tuple[Array, ...] = ()
    squares: tuple[Array, ...] = ()
    pairs: tuple[Array, ...] = ()
    marks: tuple[Array, ...] = ()
    # Those of the row function that made the weights, if one did.
    totals: Any = None


class GroupGrams(NamedTuple):
    """For each group: its cross-products, its rows, those with a weight, and their logs' sum."""

    grams: Array
    n_rows: Array
    nobs: Array
    log_weights: Array
    # Of all the groups' rows together.
    marks: Array


class Kernels:
    """The products of a block, whose columns are Z = [design, response] and whose weights are W.

    `centre` has an entry for each column of Z. A `reweighting` replaces the weights and the
    response first, which a tuned kernel does within the same read of the rows.
    """

    name = "portable"
    # That in which `add_rows` is quickest on the host.
    order: Literal["C", "F"] = "F"

    def block_size(self, job: Pass, reading: Reading) -> tuple[int, int]:
        """Return the rows in a block and the bytes that a thread needs for one."""
        return sizes.for_tiles(job, reading)

    def run(self, whole_pass: Callable[[], Result]) -> Result:
        """Run a pass, including its choice of a block size."""
        return whole_pass()

    def gram(
        self, block: Block, centre: Array | None, reweighting: Reweighting | None = None, *,
        single: bool = False, marked: bool = False,
    ) -> Gram:  # fmt: skip
        """Return (Z - centre)' W (Z - centre), and if `marked` what `mark_sums` gives.

        `single` allows dense products in float32.
        """
        if reweighting is None:
            tile = make_tile(block, centre)
        else:
            block, tile = self._reweighted_tile(block, centre, reweighting)
        return self.tile_gram(block, tile, single=single, marked=marked)

    def tile_gram(self, block: Block, tile: Tile, *, single: bool, marked: bool) -> Gram:
        """Do as `gram`, given the block's tile."""
        xp, rows, marks = block.place.xp, tile.dense, row_marks(block) if marked else None
        dense = self._cross_products(xp.astype(rows, xp.float32) if single else rows)
        gram = Gram(dense, (), (), (), () if marks is None else (dot(marks, rows),), block.totals)
        return _with_coded(gram, block, tile, marks) if block.coded else gram

    def _reweighted_tile(
        self, block: Block, centre: Array, reweighting: Reweighting
    ) -> tuple[Block, Tile]:
        """A row function about the same centre takes its products from the same tile."""
        if reweighting.matrix is None or reweighting.centre is not centre or block.coded:
            block = self.reweighted(block, reweighting)
            return block, make_tile(block, centre)
        dense = pack(block, centre)
        row = Row(block, dense @ reweighting.matrix, reweighting.n_whitened)
        block = self._mapped(block, reweighting, row)
        dense[:, -1] = block.target() - centre[-1]
        return block, weighted_tile(block, dense)

    def _cross_products(self, matrix: Array) -> Array:
        """Return `matrix`' `matrix`, summed in short runs of rows.

        On data with few distinct values, the rounding errors of one long running sum all lean the
        same way. The host's BLAS sums in runs by itself, and its blocks are short.
        """
        if type(matrix) is np.ndarray:
            return matrix.T.dot(matrix)
        place, (n_rows, width) = place_of(matrix), matrix.shape
        xp, run = place.xp, max(_RUN_ROWS, 2 * width)
        count = n_rows // run
        whole = count * run
        total = (
            place.float64(matrix[whole:, :].mT @ matrix[whole:, :])
            if whole < n_rows
            else place.zeros((width, width))
        )
        if count:
            runs = xp.reshape(matrix[:whole, :], (count, run, width))
            each = cuda_blas.run_products(runs) if place.is_cupy else runs.mT @ runs
            each = place.float64(xp.reshape(each, (count, width * width)))
            total += xp.reshape(place.full(count, 1.0) @ each, (width, width))
        return total

    def matrix_gram(self, matrix: Array, weights: Array | None = None) -> Array:
        """Return `matrix`' W `matrix`."""
        if not matrix.shape[1]:
            return matrix.mT @ matrix
        return self.run(lambda: self.gram(Block.of_matrix(matrix, weights), None).dense)

    def whitened_gram(self, block: Block, reweighting: Reweighting) -> tuple[Array, Totals]:
        """Return the cross-products of the whitened design under a row function's weights."""
        row = self._row(block, reweighting)
        weighted = self._mapped(block, reweighting, row)
        return self.matrix_gram(row.whitened, weighted.weights), weighted.totals

    def times(self, block: Block, centre: Array | None, matrix: Array) -> Array:
        """Return (Z - centre) `matrix`, without the weights."""
        return make_tile(block._replace(weights=None), centre).times(matrix)

    def transposed_times(self, block: Block, centre: Array, matrix: Array) -> Array:
        """Return (Z - centre)' `matrix`, without the weights."""
        return make_tile(block._replace(weights=None), centre).transposed_times(matrix)

    def column_sums(self, block: Block, centre: Array, factors: Array) -> Array:
        """Return the sum of the rows of Z - centre, each times its entry of `factors`."""
        return self.transposed_times(block, centre, factors[:, None])[:, 0]

    def score_sums(self, block: Block, reweighting: Reweighting, mean: str | None = None) -> Array:
        """Return the `column_sums` under a row function's weights, about its centre.

        If those are the block's weights times y less a `mean`, "logistic" or "exp", of the one
        product plus the offset, a kernel may make them itself while the rows are in cache.
        """
        weights = self.reweighted(block, reweighting).weights
        return self.column_sums(block, reweighting.centre, weights)

    def squares(self, block: Block, centre: Array) -> Array:
        """Return the diagonal of `gram`."""
        tile, ones = make_tile(block, centre), block.place.full((block.n_rows, 1), 1.0)
        return tile.holding([each * each for each in tile.arrays()]).transposed_times(ones)[:, 0]

    def mark_sums(self, block: Block, centre: Array) -> Array:
        """Return the sum of the rows of sqrt(W) (Z - centre), each times its mark."""
        return self.column_sums(block, centre, Row(block).standardised(row_marks(block)))

    def sums_by(
        self, block: Block, centre: Array, codes: Array, n_groups: int, reweighting: Reweighting
    ) -> tuple[Array, Totals]:
        """Sum the rows of Z - centre by their codes, under weights that may be negative."""
        block = self.reweighted(block, reweighting)
        layout, own_centre = block.layout, dense_rows(block.layout, centre, block.place)
        dense = self._dense_sums(block.dense_part(), own_centre, codes, n_groups)
        parts = coded.sums_by(layout, block.coded, codes, n_groups, block.weights)
        return side_by_side(layout, dense, *parts), block.totals

    def _dense_sums(self, block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
        """Sum the weighted rows of a block without coded columns by their codes."""
        tile = make_tile(block._replace(weights=None), centre)
        return group_sums(codes, n_groups, tile.dense, block.weights)

    def add_rows(self, totals: Array, codes: Array, matrix: Array) -> None:
        """Add each row of `matrix` to the one that its code names among very many `totals`."""
        if place_of(matrix) is not HOST:
            add_group_sums(totals, codes, matrix)
            return
        for j in range(matrix.shape[1]):
            np.add.at(totals[:, j], codes, matrix[:, j])

    def sum_by(self, block: Block, function: RowFunction, codes: Array, n_groups: int) -> Array:
        """Sum the weights that a row function makes by the rows' codes."""
        values = block._replace(weights=function(Row(block)).weights).row_weights()
        return group_sums(codes, n_groups, values[:, None])[:, 0]

    def grams_by(self, block: Block, centre: Array, codes: Array, n_groups: int) -> GroupGrams:
        """Return (Z - centre)' W (Z - centre) over the rows with each code."""
        place, ones = block.place, block.place.full((block.n_rows, 1), 1.0)
        n_rows = group_sums(codes, n_groups, ones)[:, 0]
        tallies = self._weight_totals_by(block, codes, n_groups)
        nobs, log_weights = tallies or (n_rows, place.zeros(n_groups))
        grams = self._grams_by(block, centre, codes, n_groups)
        return GroupGrams(grams, n_rows, nobs, log_weights, self.mark_sums(block, centre))

    def _grams_by(self, block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
        return group_grams(codes, n_groups, make_tile(block, centre).expanded())

    def _weight_totals_by(self, block: Block, codes: Array, n_groups: int) -> tuple[Array, ...]:
        functions = () if block.weights is None else (_observations, _log_weight)
        return tuple(self.sum_by(block, function, codes, n_groups) for function in functions)

    def grams_by_fold(
        self, block: Block, centre: Array, codes: Array, n_folds: int
    ) -> list[tuple[Gram, tuple[Array, Array]]]:
        """Return the marked `gram` and the `weight_totals` of each of a few large groups."""
        return [
            (self.gram(part, centre, marked=True), self.weight_totals(part))
            for part in split_rows(block, codes, n_folds)
        ]

    def weight_totals(self, block: Block) -> tuple[Array, Array]:
        """Return how many observations have a positive weight, and the sum of its logs."""
        if block.weights is None:
            return block.n_rows, 0.0
        values = self.totals(block._replace(response=None, offset=None), _weight_tallies).values
        return values[0], values[1]

    def totals(self, block: Block, function: RowFunction) -> Totals:
        """Return the totals of a row function that needs no product with the columns."""
        return Totals.of(function(Row(block)), block.place, block.n_rows)

    def reweighted(self, block: Block, reweighting: Reweighting) -> Block:
        """Return the block with the weights, the response and the totals of a row function."""
        return self._mapped(block, reweighting, self.spread_row(block, reweighting))

    def spread_row(self, block: Block, reweighting: Reweighting) -> Row:
        """Return what a row function sees. It has the `spread`, but may lack `whitened`."""
        return self._row(block, reweighting)

    def moving_sums(self, matrix: Array, length: int) -> Array:
        """Return the sum of each run of `length` rows. `matrix` may be overwritten."""
        running = place_of(matrix).xp.cumulative_sum(matrix.mT, axis=1, include_initial=True).mT
        count = max(running.shape[0] - length, 0)
        return running[running.shape[0] - count :, :] - running[:count, :]

    def _row(self, block: Block, reweighting: Reweighting) -> Row:
        _, centre, matrix, n_whitened = reweighting
        return Row(block, None if matrix is None else self.times(block, centre, matrix), n_whitened)

    def _mapped(self, block: Block, reweighting: Reweighting, row: Row) -> Block:
        outputs = reweighting.function(row)
        totals = Totals.of(outputs, block.place, block.n_rows)
        return block._replace(
            weights=outputs.weights, response=outputs.response, offset=None, totals=totals
        )


PORTABLE = Kernels()


def _with_coded(gram: Gram, block: Block, tile: Tile, marks: Array | None) -> Gram:
    """Add the products of a tile's coded columns to those of its dense ones."""

    def sum_by(codes: Array, size: int, first: Array, second: Array) -> Array:
        return group_sums(codes, size, first[:, None], second)[:, 0]

    parts = list(zip(tile.coded, block.layout.coded_sizes, strict=True))
    cross = tuple(group_sums(codes, n, tile.dense, values) for (codes, values), n in parts)
    squares = tuple(
        sums[:, 0] if block.layout.intercept and own.values is None else sum_by(codes, n, v, v)
        for ((codes, v), n), own, sums in zip(parts, block.coded, cross, strict=True)
    )
    pairs = tuple(
        block.place.xp.reshape(sum_by(coded.crossed(a, b, n_b), n_a * n_b, u, v), (n_a, n_b))
        for ((a, u), n_a), ((b, v), n_b) in combinations(parts, 2)
    )
    marked = () if marks is None else [sum_by(codes, n, marks, v) for (codes, v), n in parts]
    return Gram(gram.dense, cross, squares, pairs, (*gram.marks, *marked), gram.totals)


def split_rows(block: Block, codes: Array, n_groups: int) -> list[Block]:
    """Return the rows with each code."""
    place = block.place
    if place is HOST:
        # NumPy sorts small integers by radix.
        order = np.argsort(codes.astype(np.min_scalar_type(n_groups)), kind="stable")
        stops = np.cumsum(np.bincount(codes, minlength=n_groups)[:n_groups]).tolist()
    else:
        xp, order = place.xp, place.xp.argsort(codes, stable=True)
        groups = xp.arange(n_groups, dtype=codes.dtype, device=place.device)
        stops = to_host(xp.searchsorted(xp.take(codes, order), groups, side="right")).tolist()
    return [block.take(order[start:stop]) for start, stop in zip([0, *stops], stops, strict=False)]


# A row is as many observations as its frequency says, and its weight has that as a factor.
def _observations(row: Row) -> Outputs:
    used = row.weights > 0
    if row.frequencies is None:
        return Outputs(row.place.float64(used))
    return Outputs(row.place.xp.where(used, row.frequencies, 0.0))


def _log_weight(row: Row) -> Outputs:
    xp, used = row.place.xp, row.weights > 0
    weights = xp.where(used, row.weights, 1.0)
    if row.frequencies is None:
        return Outputs(xp.log(weights))
    return Outputs(row.frequencies * xp.log(weights / xp.where(used, row.frequencies, 1.0)))


def _weight_tallies(row: Row) -> Outputs:
    return Outputs(sums=(_observations(row).weights, _log_weight(row).weights))


def assemble(parts: Gram, layout: Layout) -> Array:
    """Return the cross-products as one matrix, in the order of the columns of Z."""
    if not layout.coded:
        return parts.dense
    place = place_of(parts.dense)
    whole = place.zeros((layout.n_columns + 1,) * 2)

    def put(rows: slice, columns: slice, values: Array) -> None:
        whole[rows, columns] = values
        whole[columns, rows] = values.mT

    for rows, own_rows in layout.dense_runs:
        for columns, own_columns in layout.dense_runs:
            whole[rows, columns] = parts.dense[own_rows, own_columns]
        for part, cross in zip(layout.coded, parts.cross, strict=True):
            put(part, rows, cross[:-1, own_rows])
    for (first, second), pair in zip(combinations(layout.coded, 2), parts.pairs, strict=True):
        put(first, second, pair[:-1, :-1])
    cells, step = place.xp.reshape(whole, (-1,)), layout.n_columns + 2
    for part, squares in zip(layout.coded, parts.squares, strict=True):
        cells[part.start * step : part.stop * step : step] = squares[:-1]
    return place.xp.reshape(cells, whole.shape)
