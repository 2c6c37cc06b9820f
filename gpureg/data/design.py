"""The one way in which a model reads rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpureg.backend.block import Block
from gpureg.backend.passes import Pass
from gpureg.backend.place import Array, Place
from gpureg.data.chunk import Advance, Chunk
from gpureg.data.columns import Columns
from gpureg.data.progress import Progress
from gpureg.data.sources import Source


class Design(NamedTuple):
    """Named columns over a source of chunks. Passes run at `place`, and results go to `home`.

    `missing` is what to do with missing values, or None once they have been looked for. Most data
    has none, so a fit looks only after its first pass has produced a NaN.
    """

    columns: Columns
    chunks: Source
    n_rows: int
    place: Place
    home: Place
    missing: str | None
    progress: Progress

    def screened(self) -> "Design":
        """Return the design without its missing rows. Raise if it holds an invalid value."""
        missing = self.missing
        if missing is None:
            return self
        chunks = self.chunks.map(lambda chunk: chunk.screened(missing))
        return self._replace(chunks=chunks, missing=None)

    def on_sample(self, work: Callable[[Block], Any], count: int) -> Any:
        """Return `work` of about `count` rows."""
        return self.chunks.on_first(lambda chunk: work(chunk.sample(count)))

    def reduce(self, job: Pass) -> Any:
        """Return the combination, in row order, of `job`'s results on every block."""
        return self._run(self.chunks.fold, lambda chunk, advance: chunk.reduce(job, advance), job)

    def map_rows(self, job: Pass, n_outputs: int) -> tuple[tuple[Array, ...], Any]:
        """Return `job`'s vectors, with an entry for every input row, and its combined total."""
        vectors, total = self._run(
            self.chunks.gather, lambda chunk, advance: chunk.map_rows(job, n_outputs, advance), job
        )
        return tuple(map(self.home.put, vectors)), total

    def _run(
        self, over: Callable[..., Any], work: Callable[[Chunk, Advance], Any], job: Pass
    ) -> Any:
        if self.n_rows * self.columns.layout.n_columns < 100_000 and not self.progress.wanted:
            return over(lambda chunk: work(chunk, None), job.combine)
        with self.progress.stage(self.n_rows) as stage:
            return over(lambda chunk: work(chunk, stage.advance), job.combine)
