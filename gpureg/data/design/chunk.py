"""Rows that are in memory together, and the passes over them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.passes import SMALL_CELLS, Pass, fold_spans
from gpureg.backend.kernels.portable import Kernels
from gpureg.backend.kernels.resident import Uploaded, Whole
from gpureg.backend.kernels.sizes import Reading
from gpureg.backend.place import HOST, Array, Place
from gpureg.data.tables.screening import Input, RowMask, screen
from gpureg.data.tables.table import Keys, Labels, Table

Advance = Callable[[int], None] | None

# What it takes to leave rows out of a block: their positions, and its vectors without them.
_PICKED_CELLS = 5


class Chunk(NamedTuple):
    """`read` gives a slice of rows as a block, and `inputs` the raw values that it is made from.

    Both stay at `home`, and blocks are then sent to `place`. Reading a row makes `copied` cells,
    and none if it gives views. `start` numbers the first row in the whole input.
    """

    n_rows: int
    layout: Layout
    home: Place
    place: Place
    read: Callable[[slice], Block]
    inputs: Callable[[slice], Sequence[Input]]
    copied: int
    start: int = 0
    left_out: RowMask | None = None
    # The columns behind the blocks, and the shared code for each of their group labels,
    # or None where it is the label's own.
    table: Table | None = None
    keys: Keys = Keys()
    group_codes: tuple[Array | None, ...] = ()
    # Applied to each block last, once it is at `place`.
    change: Callable[[Block], Block] | None = None
    # Sends all the rows to `place` for the rest of the call, and says whether they fit there.
    keep: Callable[[], bool] | None = None

    def kept_at_place(self, whole: Whole | None = None) -> "Chunk":
        """Return the chunk whose host rows, if it has such, cross to a GPU once for all passes.

        The chunks of a stream share a `whole`.
        """
        if self.home is not HOST or not self.place.is_cupy:
            return self
        rows = range(self.start, self.start + self.n_rows)
        uploaded = Uploaded(self.read, rows, whole or Whole(self.n_rows), self.place)
        return self._replace(read=uploaded.read, keep=uploaded.keep)

    def group_labels(self) -> list[Labels]:
        return [self.table.labels[key] for key in self.keys.groups] if self.table else []

    def screened(self, missing: str) -> "Chunk":
        with self.home.active():
            found = screen(self.inputs, self.n_rows, self.home, self.start, missing)
        return self if found is None else self._replace(left_out=found.either(self.left_out))

    def block(self, rows: slice) -> Block:
        if self.home is self.place or self.home == self.place:
            block = self._labelled(rows) if self.group_codes else self.read(rows)
        else:
            with self.home.active():
                block = self._labelled(rows)
            block = block.moved(self.place)
        if self.left_out is not None:
            (kept,) = self.place.xp.nonzero(~self.left_out.flags(rows, self.place))
            block = block if kept.shape[0] == block.n_rows else block.take(kept)
        return self.change(block) if self.change else block

    def _labelled(self, rows: slice) -> Block:
        return self.read(rows)._replace(
            groups=tuple(self.shared_codes(i, rows) for i in range(len(self.group_codes)))
        )

    def shared_codes(self, which: int, rows: slice) -> Array:
        """Return, at home, the codes of one of the group labels that every chunk shares."""
        own, lookup = self.group_labels()[which].codes[rows], self.group_codes[which]
        return own if lookup is None else self.home.xp.take(lookup, own)

    def on_sample(self, work: Callable[[Block], Any], count: int, kernels: Kernels) -> Any:
        """Return `work` of about `count` rows, evenly spaced."""
        rows = slice(0, self.n_rows, max(self.n_rows // count, 1))
        return kernels.run(partial(self._on_block, work, rows))

    def reduce(self, job: Pass, kernels: Kernels, advance: Advance = None) -> Any:
        if advance is None and self._is_one_block(job):
            return job.work(self.block(slice(0, self.n_rows)))
        return self._fold(partial(self._on_block, job.work), job, kernels, advance)

    def _on_block(self, work: Callable[[Block], Any], rows: slice) -> Any:
        return work(self.block(rows))

    def _is_one_block(self, job: Pass) -> bool:
        """Say whether the rows are so few that no kernels would cut them."""
        width = max(job.row_cells, self.layout.row_cells)
        return self.n_rows * width <= SMALL_CELLS and self.place is HOST

    def map_rows(
        self, job: Pass, n_outputs: int, kernels: Kernels, advance: Advance = None
    ) -> tuple[tuple[Array, ...], Any]:
        """Run a pass whose `work` returns vectors with an entry for each row, and a total.

        Return the whole vectors, with NaN for the rows that are left out, and the combined total.
        """
        home, n_rows, xp = self.home, self.n_rows, self.home.xp
        with home.current():
            outputs = [
                xp.empty(n_rows, dtype=xp.float64, device=home.device) for _ in range(n_outputs)
            ]

        def work(rows: slice) -> Any:
            block = self.block(rows)
            vectors, total = job.work(block)
            has_gaps = self.left_out is not None and block.pick is not None
            with home.current():
                for output, vector in zip(outputs, map(home.put, vectors), strict=True):
                    output[rows] = self._spread(vector, rows, block) if has_gaps else vector
            return total

        if advance is None and self._is_one_block(job):
            return tuple(outputs), work(slice(0, n_rows))
        return tuple(outputs), self._fold(work, job, kernels, advance)

    def _spread(self, vector: Array, rows: slice, block: Block) -> Array:
        assert self.left_out is not None
        xp, flags = self.home.xp, self.left_out.flags(rows, self.home)
        sources = xp.where(flags, block.n_rows, xp.cumulative_sum(xp.astype(~flags, xp.int64)) - 1)
        return xp.take(xp.concat([vector, self.home.full(1, np.nan)]), sources)

    def _fold(
        self, work: Callable[[slice], Any], job: Pass, kernels: Kernels, advance: Advance
    ) -> Any:
        copied = self.copied
        if self.home != self.place:
            copied = 0 if self.keep and self.keep() else self.layout.n_dense + 2
        if self.left_out is not None and self.place is not HOST:
            copied += _PICKED_CELLS
        reading = Reading(self.place, self.layout, self.n_rows, copied, self.change is not None)

        def whole_pass() -> Any:
            size = kernels.block_size(job, reading)
            return fold_spans(
                work, job.combine, self.n_rows, size, self.place, advance, serial=job.serial
            )

        return kernels.run(whole_pass)
