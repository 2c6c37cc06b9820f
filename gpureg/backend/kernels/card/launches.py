"""The launches of the CUDA kernels on blocks without coded columns. None of them waits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.cuda import Facts
from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.card import variants
from gpureg.backend.kernels.card.arguments import Packer, Sorted
from gpureg.backend.kernels.card.tracing import Traced
from gpureg.backend.kernels.card.variants import Variant
from gpureg.backend.kernels.rowwise import Reweighting, Totals
from gpureg.backend.place import Array, Place

# A warp's table of sums in shared memory. More groups than fit it are sorted.
_TABLE_CELLS = 1536


@dataclass(frozen=True)
class Launcher:
    """`kernel` compiles a variant. A self-check narrows the grid and shortens the runs."""

    place: Place
    facts: Facts
    kernel: Callable[[Variant, str], Any]
    most_blocks: int | None = None
    run: int | None = None

    def n_blocks(self, variant: Variant, n_rows: int, shared_bytes: int = 0) -> int:
        """The grid is persistent: it has no more blocks than the card runs at once."""
        room = self.facts.shared_bytes // (variant.shared_bytes + shared_bytes + 1)
        most = self.most_blocks or self.facts.multiprocessors * min(variant.resident, room)
        return min(max(-(-n_rows // (variant.tile_rows * variant.teams)), 1), most)

    def empty(self, shape: Any, dtype: Any = np.float64) -> Array:
        array = self.place.xp.empty(shape, dtype=dtype)
        if self.most_blocks:
            # So that the self-check notices a cell that is never written.
            array.fill(np.nan if array.dtype.kind == "f" else 0)
        return array

    def __call__(
        self, variant: Variant, n_blocks: int, *arguments: Any, name: str = "",
        shape: tuple[int, ...] = (), shared_bytes: int = 0,
    ) -> None:  # fmt: skip
        typed = tuple(
            np.uint64(0) if each is None else np.int32(each) if type(each) is int else each
            for each in arguments
        )
        kernel = self.kernel(variant, name or variant.file)
        kernel((n_blocks,), shape or (variant.threads,), typed, shared_mem=shared_bytes)


class Job(NamedTuple):
    """A kernel variant, and the row function that it was compiled with."""

    variant: Variant
    reweighting: Reweighting | None = None
    traced: Traced | None = None

    def row_arguments(self) -> dict[str, Any]:
        if self.reweighting is None or self.traced is None:
            return {}
        _, centre, matrix, _ = self.reweighting
        return {"row_centre": centre, "matrix": matrix, "constants": self.traced.constants}


def gram(
    launch: Launcher, job: Job, block: Block, centre: Array | None, *, marked: bool = False,
    groups: tuple[Array, int, Sorted] | None = None,
) -> tuple[Array, Totals | None]:  # fmt: skip
    """Return the cross-products, with the marks as a last column, or those of each group."""
    variant, packer = job.variant, Packer(launch.place)
    codes, n_groups, (order, starts) = groups or (None, 1, (None, None))
    n_blocks, width = launch.n_blocks(variant, block.n_rows), block.layout.n_dense + marked
    n_teams = n_blocks * variant.teams
    span = _span(block.n_rows, n_teams, variant.tile_rows)
    rows = packer.rows(
        block, packer.design(block, marked=marked), variant.columns, centre=centre, codes=codes,
        n_groups=n_groups, order=order, span=span, run=launch.run or variant.run,
        **job.row_arguments(),
    )  # fmt: skip
    n_slots = n_teams * variant.copies + (n_groups if groups else 0)
    parts = launch.empty((n_slots, variant.columns * (variant.columns + 8) // 2))
    totals = _row_totals(launch, job, n_blocks)
    launch(variant, n_blocks, rows, starts, parts, totals)
    out = launch.empty((n_groups, width, width))
    _merge(launch, parts, out, starts=starts, span=span, width=width)
    return out if groups else out[0], _merged_totals(launch, job, totals)


def group_sums(
    launch: Launcher, job: Job, block: Block, centre: Array | None, codes: Array | None,
    n_groups: int, by_code: Sorted | None,
) -> tuple[Array, Totals | None]:  # fmt: skip
    """Return the weighted rows' sums by their codes. `by_code` is for groups that `need_sort`."""
    variant, packer, width = job.variant, Packer(launch.place), block.layout.n_dense
    order, starts = by_code or (None, None)
    n_cells = 0 if by_code else n_groups * width
    n_blocks = launch.n_blocks(variant, block.n_rows, 8 * n_cells)
    span = _span(block.n_rows, n_blocks, variant.tile_rows)
    rows = packer.rows(
        block, packer.design(block), variant.columns, centre=centre, codes=codes,
        n_groups=n_groups, order=order, span=span, run=launch.run or max(n_groups // 4, 8),
        **job.row_arguments(),
    )  # fmt: skip
    parts = launch.place.zeros((n_blocks + n_groups, width) if by_code else (n_blocks, n_cells))
    totals = _row_totals(launch, job, n_blocks)
    launch(variant, n_blocks, rows, width, parts, totals, shared_bytes=8 * n_cells)
    out = launch.empty((n_groups, width))
    _merge(launch, parts, out if by_code else out.reshape(1, -1), starts=starts, span=span)
    return out, _merged_totals(launch, job, totals)


def need_sort(n_groups: int, width: int) -> bool:
    # A wide tile leaves less of the 48 KB of shared memory.
    return n_groups * width > (_TABLE_CELLS if width <= 96 else _TABLE_CELLS // 2)


def times(launch: Launcher, job: Job, block: Block, centre: Array | None, matrix: Array) -> Array:
    variant, packer = job.variant, Packer(launch.place)
    rows = packer.rows(block, packer.design(block), variant.columns, centre=centre, matrix=matrix)
    out = launch.empty((matrix.shape[1], block.n_rows))
    launch(variant, launch.n_blocks(variant, block.n_rows), rows, matrix.shape[1], out)
    return out.T


def map_rows(
    launch: Launcher, job: Job, block: Block, given: tuple[Array, ...], *, keep: bool
) -> tuple[Array, Totals | None]:
    """Run the row function, `given` the spread and the products. `keep` its two vectors."""
    assert job.traced is not None
    variant, packer = job.variant, Packer(launch.place)
    block.check_lengths(*given)
    columns = b"".join(map(packer.columns, given))
    rows = packer.rows(block, columns, variant.columns, constants=job.traced.constants)
    n_blocks = launch.n_blocks(variant, block.n_rows)
    vectors = launch.empty((2, block.n_rows)) if keep else None
    totals = _row_totals(launch, job, n_blocks)
    launch(variant, n_blocks, rows, vectors, totals)
    return vectors, _merged_totals(launch, job, totals)


def sort_codes(launch: Launcher, codes: Array, n_groups: int) -> Sorted:
    """Sort the rows by code. Those whose code is `n_groups` come last, in no group."""
    variant, n_rows = variants.SORT_CODES, codes.shape[0]
    block, packer = Block(launch.place, Layout(0, False), n_rows, ()), Packer(launch.place)
    n_blocks = launch.n_blocks(variant, n_rows // 8)
    span = _span(n_rows, n_blocks, variant.tile_rows)

    def rows_in(order: Array | None) -> Any:
        return packer.rows(
            block, b"", variant.columns, codes=codes, n_groups=n_groups, order=order, span=span
        )

    n_passes = -(-n_groups.bit_length() // variants.SORT_BITS)
    bits, order = -(-n_groups.bit_length() // n_passes), None
    for shift in range(0, n_passes * bits, bits):
        rows, counts = rows_in(order), launch.empty(n_blocks << bits, np.int32)
        launch(variant, n_blocks, rows, shift, 1 << bits, counts, None)
        counts, order = counts.cumsum(dtype=np.int32), launch.empty(n_rows, np.int32)
        launch(variant, n_blocks, rows, shift, 1 << bits, counts, order)
    starts = launch.empty(n_groups + 1, np.int32)
    launch(variant, n_groups // variant.threads + 1, rows_in(order), starts, name="find_starts")
    return Sorted(order, starts)


def cholesky_each(launch: Launcher, grams: Array) -> Array:
    count, size, _ = grams.shape
    grams, out = launch.place.xp.ascontiguousarray(grams, np.float64), launch.empty(grams.shape)
    launch(variants.FACTOR_EACH, count, grams, size, out, name="cholesky_each")
    return out


def qr_each(launch: Launcher, matrices: Array) -> Array:
    count, height, size = matrices.shape
    matrices, out = matrices.astype(np.float64, order="C"), launch.empty((count, size, size))
    launch(variants.FACTOR_EACH, count, matrices, height, size, out, name="qr_each")
    return out


def _span(n_rows: int, n_teams: int, tile_rows: int) -> int:
    return max(-(-n_rows // (n_teams * tile_rows)), 1) * tile_rows


def _row_totals(launch: Launcher, job: Job, n_blocks: int) -> Array | None:
    if job.traced is None:
        return None
    n_warps = n_blocks * job.variant.threads // 32
    return launch.empty((n_warps, job.traced.n_sums + job.traced.n_maxima))


def _merged_totals(launch: Launcher, job: Job, parts: Array | None) -> Totals | None:
    if job.traced is None or parts is None:
        return None
    out = launch.empty((1, parts.shape[1]))
    _merge(launch, parts, out, n_sums=job.traced.n_sums)
    return Totals(out[0], job.traced.n_sums)


def _merge(
    launch: Launcher, parts: Array, out: Array, *, starts: Array = None, span: int = 0,
    width: int = 0, n_sums: int | None = None,
) -> None:  # fmt: skip
    if not out.size:
        return
    (n_slots, part_cells), n_groups = parts.shape, len(out)
    n_cells = out.size // n_groups
    sharers = min(1 << (n_slots // n_groups).bit_length() // 2, 64)
    shape = variants.MERGE.threads // sharers, sharers
    launch(
        variants.MERGE, -(-out.size // shape[0]), parts, part_cells, n_slots, starts, span,
        n_groups, n_cells, width, n_cells if n_sums is None else n_sums, out, shape=shape,
    )  # fmt: skip
