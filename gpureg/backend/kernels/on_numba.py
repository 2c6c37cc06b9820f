"""The kernel interface on the CPU's vector units, through Numba."""

from gpureg.backend.kernels import sizes
from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.compiled import by_group, by_level, by_row, series, tiled
from gpureg.backend.kernels.compiled.simd import LANES
from gpureg.backend.kernels.compiled.tiles import plain
from gpureg.backend.kernels.fused import FusedKernels
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import Gram, GroupGrams
from gpureg.backend.kernels.rowwise import Reweighting, Row
from gpureg.backend.kernels.sizes import Reading
from gpureg.backend.place import HOST, Array, place_of
from gpureg.backend.quotas import usable_cores
from gpureg.backend.threads import SCRATCH_BYTES

# BLAS is slower on designs up to this wide. With AVX-512 it is on all.
_ALWAYS_FASTER = 300 if LANES == 4 else 130


def _beats_blas(layout: Layout) -> bool:
    width = layout.n_dense
    # Each worker holds a product of its own, where BLAS's threads share one.
    return width <= _ALWAYS_FASTER or (
        LANES == 8 and 16 * width**2 * usable_cores() <= SCRATCH_BYTES
    )


class _SpreadRow(Row):
    def __init__(self, block: Block, product: Array) -> None:
        """The first column of `product` is the spread."""
        super().__init__(block, product[:, 1:])
        self._spread = product[:, 0]

    @property
    def spread(self) -> Array:
        return self._spread


class NumbaKernels(FusedKernels):
    name, order = "Numba", "C"
    most_outputs, most_transposed_outputs = float("inf"), 8

    def _takes(self, block: Block) -> bool:
        is_large = block.n_rows * block.layout.n_dense >= sizes.SMALLEST_BLOCK
        return is_large and block.place is HOST and _beats_blas(block.layout)

    def block_size(self, job: Pass, reading: Reading) -> tuple[int, int]:
        return (sizes.for_numba if _beats_blas(reading.layout) else sizes.for_tiles)(job, reading)

    def _dense_gram(self, block: Block, centre: Array, *, single: bool, marked: bool) -> Gram:
        gram = by_row.gram if by_row.suits(block) else tiled.gram
        product, marks = gram(block, centre, marked=marked)
        return Gram(product, marks=(marks,) if marked else ())

    def _coded_gram(self, block: Block, centre: Array, *, single: bool, marked: bool) -> Gram:
        return by_level.gram(block, centre, marked=marked)

    def _add_coded(self, product: Array, block: Block, matrix: Array) -> Array:
        if matrix.shape[1] > 2:
            return super()._add_coded(product, block, matrix)
        return by_level.add_times(product, block, matrix)

    def _dense_times(self, block: Block, centre: Array, matrix: Array) -> Array:
        return tiled.times(block, centre, matrix)

    def spread_row(self, block: Block, reweighting: Reweighting) -> Row:
        _, centre, matrix, n_whitened = reweighting
        if not n_whitened or block.coded or not self._takes(block):
            return super().spread_row(block, reweighting)
        return _SpreadRow(block, tiled.spread_times(block, centre, matrix, n_whitened))

    def moving_sums(self, matrix: Array, length: int) -> Array:
        if place_of(matrix) is not HOST or len(matrix) < length:
            return super().moving_sums(matrix, length)
        series.to_moving_sums(matrix.T, length)
        return matrix[: len(matrix) - length + 1]

    def _dense_transposed_times(self, block: Block, centre: Array, matrix: Array) -> Array:
        return tiled.transposed_times(block, centre, matrix)

    def score_sums(self, block: Block, reweighting: Reweighting, mean: str | None = None) -> Array:
        if mean is None or block.coded or not self._takes(block):
            return super().score_sums(block, reweighting, mean)
        centre, coef = reweighting.centre, reweighting.matrix[:, 0]
        return tiled.score_sums(block, centre, coef, is_logistic=mean == "logistic")

    def _dense_sums(self, block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
        if not self._takes(block):
            return super()._dense_sums(block, centre, codes, n_groups)
        return by_group.sums(block, centre, codes, n_groups)

    def add_rows(self, totals: Array, codes: Array, matrix: Array) -> None:
        add = by_group.add_rows if place_of(matrix) is HOST else super().add_rows
        add(totals, codes, matrix)

    def grams_by(self, block: Block, centre: Array, codes: Array, n_groups: int) -> GroupGrams:
        if block.coded or not self._takes(block):
            return super().grams_by(block, centre, codes, n_groups)
        grams, n_rows, marks = by_group.grams(block, centre, codes, n_groups)
        nobs, logs = self._weight_totals_by(block, codes, n_groups) or (n_rows, 0 * n_rows)
        return GroupGrams(grams, n_rows, nobs, logs, marks)

    def _grams_by(self, block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
        if block.coded or not self._takes(block):
            return super()._grams_by(block, centre, codes, n_groups)
        return by_group.grams(block, centre, codes, n_groups)[0]

    def weight_totals(self, block: Block) -> tuple[Array, Array]:
        if block.weights is None or block.frequencies is not None or not self._takes(block):
            return super().weight_totals(block)
        return series.weight_totals(plain(block.weights))


NUMBA = NumbaKernels()
