"""The kernel interface on CuPy, through the CUDA kernels and cuBLAS's symmetric product."""

from collections.abc import Callable
from typing import Any

from gpureg.backend.kernels import sizes
from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.card.card import Card
from gpureg.backend.kernels.card.opening import MOST_COLUMNS, card_at
from gpureg.backend.kernels.card.variants import REGISTER_COLUMNS
from gpureg.backend.kernels.fused import FusedKernels
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import Gram, GroupGrams, Result
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row, RowFunction, Totals
from gpureg.backend.kernels.sizes import Reading
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import Array, place_of
from gpureg.backend.selfcheck import KernelFaultError


def _fits(layout: Layout) -> bool:
    """The marks take a column too. On wider designs cuBLAS is at its best."""
    return layout.n_dense < MOST_COLUMNS


def _fuses(layout: Layout, reweighting: Reweighting | None) -> bool:
    """Say whether a row function can run inside the kernel that reads the columns."""
    if reweighting is None:
        return True
    if layout.coded or not _fits(layout):
        return False
    if not reweighting.n_whitened:
        return reweighting.width <= 2
    return reweighting.n_whitened + 1 == reweighting.width == layout.n_dense <= REGISTER_COLUMNS


def _card(block: Block) -> Card:
    if card := card_at(block.place):
        return card
    raise KernelFaultError


class CudaKernels(FusedKernels):
    """Once a device's self-check has failed, every method is the portable one there."""

    name = "CUDA"
    most_outputs, most_transposed_outputs = 16, 2

    def _takes(self, block: Block) -> bool:
        return _fits(block.layout) and card_at(block.place) is not None

    def _takes_whole(self, block: Block, reweighting: Reweighting | None = None) -> bool:
        return self._takes(block) and not block.coded and _fuses(block.layout, reweighting)

    def block_size(self, job: Pass, reading: Reading) -> tuple[int, int]:
        if not _fits(reading.layout) or card_at(reading.place) is None:
            return sizes.for_tiles(job, reading)
        return sizes.for_cuda(job, reading, is_fused=_fuses(reading.layout, job.reweighting))

    def run(self, whole_pass: Callable[[], Result]) -> Result:
        try:
            return whole_pass()
        except KernelFaultError:
            # The portable path needs smaller blocks, so the pass starts again.
            return whole_pass()

    def gram(
        self, block: Block, centre: Array | None, reweighting: Reweighting | None = None, *,
        single: bool = False, marked: bool = False,
    ) -> Gram:  # fmt: skip
        if reweighting and not reweighting.n_whitened and self._takes_whole(block, reweighting):
            return _as_gram(*_card(block).gram(block, centre, reweighting, marked=marked), marked)
        return super().gram(block, centre, reweighting, single=single, marked=marked)

    def _dense_gram(self, block: Block, centre: Array, *, single: bool, marked: bool) -> Gram:
        return _as_gram(*_card(block).gram(block, centre, single=single, marked=marked), marked)

    def _cross_products(self, matrix: Array) -> Array:
        card = card_at(place_of(matrix))
        if card is None or matrix.itemsize < 8 or not len(matrix):
            return super()._cross_products(matrix)
        return card.symmetric_product(matrix)

    def whitened_gram(self, block: Block, reweighting: Reweighting) -> tuple[Array, Any]:
        if not self._takes_whole(block, reweighting):
            return super().whitened_gram(block, reweighting)
        product, totals = _card(block).gram(block, None, reweighting)
        return product[:-1, :-1], totals

    def _dense_times(self, block: Block, centre: Array, matrix: Array) -> Array:
        return _card(block).times(block, centre, matrix)

    def _dense_transposed_times(self, block: Block, centre: Array, matrix: Array) -> Array:
        weighted = (block._replace(weights=column) for column in matrix.T)
        return block.place.xp.concat([self._dense_sums(each, centre, None, 1) for each in weighted])

    def mark_sums(self, block: Block, centre: Array) -> Array:
        if not self._takes_whole(block):
            return super().mark_sums(block, centre)
        return _card(block).group_sums(block, centre, None, 1, Reweighting(_marked))[0][0]

    def sums_by(
        self, block: Block, centre: Array, codes: Array, n_groups: int, reweighting: Reweighting
    ) -> tuple[Array, Any]:
        if reweighting.n_whitened or not self._takes_whole(block, reweighting):
            return super().sums_by(block, centre, codes, n_groups, reweighting)
        return _card(block).group_sums(block, centre, codes, n_groups, reweighting)

    def _dense_sums(self, block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
        if not self._takes(block):
            return super()._dense_sums(block, centre, codes, n_groups)
        return _card(block).group_sums(block, centre, codes, n_groups)[0]

    def sum_by(self, block: Block, function: RowFunction, codes: Array, n_groups: int) -> Array:
        if card_at(block.place) is None:
            return super().sum_by(block, function, codes, n_groups)
        ones = block.without_columns(intercept=True)
        return _card(block).group_sums(ones, None, codes, n_groups, Reweighting(function))[0][:, 0]

    def grams_by(self, block: Block, centre: Array, codes: Array, n_groups: int) -> GroupGrams:
        if not self._takes_whole(block):
            return super().grams_by(block, centre, codes, n_groups)
        grams, n_rows = _card(block).grams_by(block, centre, codes, n_groups, marked=True)
        n_rows = block.place.float64(n_rows)
        nobs, logs = self._weight_totals_by(block, codes, n_groups) or (n_rows, 0 * n_rows)
        return GroupGrams(grams[:, :-1, :-1], n_rows, nobs, logs, grams[:, -1, :-1].sum(axis=0))

    def _grams_by(self, block: Block, centre: Array, codes: Array, n_groups: int) -> Array:
        if block.layout.n_columns >= MOST_COLUMNS or card_at(block.place) is None:
            return super()._grams_by(block, centre, codes, n_groups)
        rows = Block.of_matrix(make_tile(block, centre).expanded())
        return _card(block).grams_by(rows, None, codes, n_groups, marked=False)[0]

    def grams_by_fold(
        self, block: Block, centre: Array, codes: Array, n_folds: int
    ) -> list[tuple[Gram, tuple[Array, Array]]]:
        if not self._takes_whole(block):
            return super().grams_by_fold(block, centre, codes, n_folds)
        grams, n_rows = _card(block).grams_by(block, centre, codes, n_folds, marked=True)
        tallies = self._weight_totals_by(block, codes, n_folds)
        tallies = tallies or (block.place.float64(n_rows), [0.0] * n_folds)
        return [
            (_as_gram(gram, None, True), (nobs, logs))
            for gram, nobs, logs in zip(grams, *tallies, strict=True)
        ]

    def totals(self, block: Block, function: RowFunction) -> Any:
        if card_at(block.place) is None:
            return super().totals(block, function)
        return _card(block).map_rows(block, Reweighting(function), None, keep=False)[1]

    def _mapped(self, block: Block, reweighting: Reweighting, row: Row) -> Block:
        if card_at(block.place) is None:
            return super()._mapped(block, reweighting, row)
        (weights, response), totals = _card(block).map_rows(block, reweighting, row, keep=True)
        return block._replace(weights=weights, response=response, offset=None, totals=totals)


CUDA = CudaKernels()


def _as_gram(product: Array, totals: Totals | None, marked: bool) -> Gram:
    if not marked:
        return Gram(product, totals=totals)
    return Gram(product[:-1, :-1], marks=(product[-1, :-1],), totals=totals)


def _marked(row: Row) -> Outputs:
    return Outputs(row.standardised(row.marks), row.target())
