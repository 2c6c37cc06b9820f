"""Rows that are in memory together, and the passes over them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.block import Block, Layout
from gpureg.backend.passes import Pass, block_size, fold_spans
from gpureg.backend.place import Array, Place
from gpureg.data.screening import Input, RowMask, screen
from gpureg.data.table import Keys, Labels, Table

Advance = Callable[[int], None] | None


class Chunk(NamedTuple):
    """`read` gives a slice of rows as a block, and `inputs` the raw values that it is made from.

    Both stay at `home`, and blocks are then sent to `place`. `views` says that reading copies
    nothing. `start` numbers the first row in the whole input.
    """

    n_rows: int
    layout: Layout
    home: Place
    place: Place
    read: Callable[[slice], Block]
    inputs: Callable[[slice], Sequence[Input]]
    views: bool
    start: int = 0
    left_out: RowMask | None = None
    # The columns behind the blocks, and the shared code for each of their group labels.
    table: Table | None = None
    keys: Keys = Keys()
    group_codes: tuple[Array, ...] = ()
    # Applied to each block last, once it is at `place`.
    change: Callable[[Block], Block] | None = None

    def group_labels(self) -> list[Labels]:
        return [self.table.labels[key] for key in self.keys.groups] if self.table else []

    def screened(self, missing: str) -> "Chunk":
        with self.home.active():
            found = screen(self.inputs, self.n_rows, self.home, self.start, missing)
        return self if found is None else self._replace(left_out=found.either(self.left_out))

    def block(self, rows: slice) -> Block:
        if self.home == self.place:
            block = self._block_at_home(rows)
        else:
            with self.home.active():
                block = self._block_at_home(rows).moved(self.place)
        return self.change(block) if self.change else block

    def _block_at_home(self, rows: slice) -> Block:
        block = self.read(rows)
        if self.group_codes:
            pairs = zip(self.group_codes, self.group_labels(), strict=True)
            take = self.home.xp.take
            block = block._replace(
                groups=tuple(take(codes, own.codes[rows]) for codes, own in pairs)
            )
        if self.left_out is not None and (flags := self.left_out.within(rows)).any():
            block = block.take(self.home.put(np.flatnonzero(~flags)))
        return block

    def on_sample(self, work: Callable[[Block], Any], count: int) -> Any:
        """Return `work` of about `count` rows, evenly spaced."""
        return work(self.block(slice(0, self.n_rows, max(self.n_rows // count, 1))))

    def reduce(self, job: Pass, advance: Advance = None) -> Any:
        return self._fold(lambda rows: job.work(self.block(rows)), job, advance)

    def map_rows(
        self, job: Pass, n_outputs: int, advance: Advance = None
    ) -> tuple[tuple[Array, ...], Any]:
        """Run a pass whose `work` returns vectors with an entry for each row, and a total.

        Return the whole vectors, with NaN for the rows that are left out, and the combined total.
        """
        xp, device = self.home.xp, self.home.device
        with self.home.active():
            outputs = [
                xp.empty(self.n_rows, dtype=xp.float64, device=device) for _ in range(n_outputs)
            ]

        def work(rows: slice) -> Any:
            block = self.block(rows)
            vectors, total = job.work(block)
            with self.home.active():
                for output, vector in zip(outputs, vectors, strict=True):
                    output[rows] = self._spread(self.home.put(vector), rows, block)
            return total

        return tuple(outputs), self._fold(work, job, advance)

    def _spread(self, vector: Array, rows: slice, block: Block) -> Array:
        if self.left_out is None or block.pick is None:
            return vector
        flags = self.left_out.within(rows)
        sources = self.home.put(np.where(flags, block.n_rows, np.cumsum(~flags) - 1))
        xp = self.home.xp
        return xp.take(xp.concat([vector, self.home.full(1, np.nan)]), sources)

    def _fold(self, work: Callable[[slice], Any], job: Pass, advance: Advance) -> Any:
        views = self.views and self.home == self.place
        size = block_size(
            job,
            self.place,
            self.layout,
            self.n_rows,
            views=views,
            revisited=self.change is not None,
        )
        return fold_spans(
            work, job.combine, self.n_rows, size, self.place, advance, serial=job.serial
        )
