"""The one way in which a model reads rows: an `Opened` input, which settles into a `Design`.

Most data has no missing values, and looking for them would double the time of a plain fit. So the
first pass runs on the rows as they are, and again on the screened ones only if it meets a NaN.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gpureg.backend.calls import one_call
from gpureg.backend.devices import working
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import Kernels
from gpureg.backend.kernels.rowwise import Reweighting
from gpureg.backend.place import Array, Place, to_host
from gpureg.data.design.chunk import Advance, Chunk
from gpureg.data.design.fingerprint import Fingerprint, changed, of_vector
from gpureg.data.design.options import Missing, RowOptions
from gpureg.data.design.progress import Progress
from gpureg.data.encoding.encoding import Columns, Encoding
from gpureg.data.tables.files.keeping import FileStream, keep_parsed
from gpureg.data.tables.table import InMemory, Source, Stream, is_by_dask
from gpureg.errors import DataError

_TRACKED_CELLS = 100_000
_EAGER = (InMemory, Stream)


class NotFiniteError(Exception):
    """A first pass met a value that is missing or invalid. `Opened.first` catches this."""


class Stated(NamedTuple):
    """What a fitter's call asked for, in its formula and its options together."""

    formula: str | None = None
    # The sum of the formula's offset() terms.
    written_offset: str = ""
    # Whether blocks have each of these. Frequencies and trials both make weights.
    has_offset: bool = False
    has_weights: bool = False
    has_frequencies: bool = False
    has_trials: bool = False

    @classmethod
    def of(cls, options: RowOptions, *, has_trials: bool = False) -> "Stated":
        has_offset = options.offset is not None or bool(options.written_offset)
        has_frequencies = options.frequencies is not None
        has_weights = options.weights is not None or has_frequencies or has_trials
        texts = options.formula, options.written_offset
        return cls(*texts, has_offset, has_weights, has_frequencies, has_trials)


class Design(NamedTuple):
    """Named columns over a source of chunks. Passes run at `place`, and results go to `home`."""

    columns: Columns
    chunks: Source
    # None until a source whose length is unknown has been read once.
    n_rows: int | None
    place: Place
    home: Place
    kernels: Kernels
    progress: Progress
    # How a table became these columns, and its pandas index. A matrix has neither.
    # An index that takes work to find is a function that returns it.
    encoding: Encoding | None = None
    index: Any = None
    # The rows without missing values from which the encoding was learned, if any was, and those
    # that the first pass saw, which include most of those of weight 0.
    n_complete: int | None = None
    n_kept: int = 0
    # Whether missing rows have been left out, or a first pass has shown that there are none.
    is_screened: bool = False
    # Opens the same rows again with other `groups` beside them.
    reopen: Callable[[Any], "Design"] | None = None
    # The design without an intercept that this one adds a column of ones to.
    plain: "Design | None" = None
    # The label for each code of a response that holds text or truth values.
    response_levels: tuple[Any, ...] = ()
    # The row function that gives each block its weights and its response, after all other changes.
    reweighting: Reweighting | None = None
    # That of the rows as the fit's first pass saw them.
    fingerprint: Fingerprint | None = None
    stated: Stated = Stated()

    @property
    def by_dask(self) -> bool:
        return is_by_dask(self.chunks)

    def active(self, *, factors: bool = True) -> AbstractContextManager[object]:
        context = working(self.place, self.n_rows, self.columns.layout.n_columns, factors=factors)
        return _in_one_call(context) if type(self.chunks) is FileStream else context

    def row_labels(self) -> Any:
        return self.index() if callable(self.index) else self.index

    def confirm(self, *, is_finite: bool) -> None:
        """Let a first pass report on its sums. After screening, they can only have overflowed."""
        if not (is_finite or self.is_screened):
            raise NotFiniteError

    def on_sample(self, work: Callable[[Block], Any], count: int) -> Any:
        """Return `work` of about `count` rows, from the first chunk that has any."""
        work = self._reweighted(Pass(work)).work if self.reweighting else work
        if type(chunks := self.chunks) is InMemory:
            return chunks.part.on_sample(work, count, self.kernels)
        for has_rows, result in chunks.each(partial(_sampled, work, count, self.kernels)):
            if has_rows:
                return result
        return result

    def pieces(self) -> Iterator["Design"]:
        """Yield a design for each chunk."""
        return self.chunks.each(
            lambda chunk: self._replace(chunks=InMemory(chunk), n_rows=chunk.n_rows)
        )

    def reduce(self, job: Pass) -> Any:
        """Return the combination, in row order, of `job`'s results on every block."""
        return self.counted(job)[1]

    def counted(self, job: Pass) -> tuple["Design", Any]:
        """Do as `reduce`, and also return the design with its number of rows."""
        job = self._reweighted(job) if self.reweighting else job
        total, n_rows = self._run(partial(_reduced, job, self.kernels), job)
        return self._replace(n_rows=n_rows) if self.n_rows is None else self, total

    def _reweighted(self, job: Pass) -> Pass:
        kernels, reweighting, work = self.kernels, self.reweighting, job.work
        if reweighting is None:
            return job
        return job._replace(
            work=lambda block: work(kernels.reweighted(block, reweighting)),
            row_cells=max(job.row_cells, reweighting.width, 1),
            reweighting=job.reweighting or reweighting,
        )

    def check_unchanged(self) -> None:
        """Read the rows, and raise unless they have the fingerprint that the fit took."""
        if self.fingerprint is None:
            return
        known = self.fingerprint.on_host()
        design = (known.source or self)._replace(reweighting=known.reweighting)
        kernels, centre = design.kernels, design.place.put(known.centre)
        job = Pass(lambda block: kernels.mark_sums(block, centre), row_cells=0, streaming=True)
        known.check(to_host(design.reduce(job)))

    def counted_up_to(self, limit: int) -> "Design":
        """Return the design with its number of rows, unless that is found to exceed `limit`."""
        if self.n_rows is not None:
            return self
        n_rows = 0
        for length in self.chunks.each(lambda chunk: chunk.n_rows):
            if (n_rows := n_rows + length) > limit:
                return self
        return self._replace(n_rows=n_rows)

    def map_rows(
        self, job: Pass, n_outputs: int, *, guarded: bool = False
    ) -> tuple[tuple[Array, ...], Any]:
        """Return `job`'s vectors, with an entry for every input row, and its combined total.

        For Dask the vectors are lazy, and the total is None. If they are `guarded`, a pass is made
        for the total, and computing them later raises unless they come out as they did then.
        """
        kernels, job = self.kernels, self._reweighted(job)
        if not isinstance(self.chunks, _EAGER):
            return _lazy_rows(self.chunks, job, n_outputs, kernels, guarded)
        vectors = _Vectors(self.home, n_outputs, self.n_rows)

        def work(chunk: Chunk, advance: Advance = None) -> tuple[Any, int]:
            own, total = chunk.map_rows(job, n_outputs, kernels, advance)
            vectors.add(own, chunk.n_rows)
            return total, chunk.n_rows

        total, _ = self._run(work, job)
        return vectors.whole(), total

    def _run(self, work: Callable[..., tuple[Any, int]], job: Pass) -> tuple[Any, int]:
        """Combine the result and the rows of `work` on each chunk, which may show progress."""
        chunks, known, combine = self.chunks, self.n_rows, partial(_with_rows, job.combine)
        small = (
            type(chunks) is InMemory
            and chunks.part.n_rows * self.columns.layout.n_columns < _TRACKED_CELLS
        )
        # Dask has progress displays of its own.
        if (small and not self.progress.wanted) or not isinstance(chunks, _EAGER):
            total, n_rows = chunks.fold(work, combine)
        else:
            with self.progress.stage(known) as stage:
                total, n_rows = chunks.fold(partial(work, advance=stage.advance), combine)
        if known is not None and known != n_rows:
            raise DataError(
                f"The data has changed since it was first read: it had {known:,} rows and "
                f"now has {n_rows:,}. Fit again."
            )
        return total, n_rows


def _sampled(work: Any, count: int, kernels: Kernels, chunk: Chunk) -> tuple[bool, Any]:
    """Say whether the chunk has any rows, and return `work` of a sample of them."""
    n_left_out = chunk.left_out.count if chunk.left_out else 0
    return chunk.n_rows > n_left_out, chunk.on_sample(work, count, kernels)


def _reduced(job: Pass, kernels: Kernels, chunk: Chunk, advance: Advance = None) -> tuple[Any, int]:
    return chunk.reduce(job, kernels, advance), chunk.n_rows


def _with_rows(combine: Any, first: tuple[Any, int], second: tuple[Any, int]) -> tuple[Any, int]:
    return combine(first[0], second[0]), first[1] + second[1]


class _Vectors:
    """Joins the vectors of consecutive chunks at `home`, in place if `n_rows` is known."""

    def __init__(self, home: Place, count: int, n_rows: int | None) -> None:
        self._home, self._count, self._n_rows, self._filled = home, count, n_rows, 0
        self._parts: list[list[Array]] = []

    def add(self, vectors: tuple[Array, ...], length: int) -> None:
        home, n_rows, start = self._home, self._n_rows, self._filled
        self._filled += length
        own = list(map(home.put, vectors))
        if n_rows is None or (length == n_rows and not start):
            self._parts.append(own)
        elif length and self._filled <= n_rows:
            with home.current():
                self._parts = self._parts or [[home.zeros(n_rows) for _ in own]]
                for whole, vector in zip(self._parts[0], own, strict=True):
                    whole[start : self._filled] = vector

    def whole(self) -> tuple[Array, ...]:
        if len(parts := self._parts) == 1:
            return tuple(parts[0])
        with self._home.current():
            # Each vector's parts are let go before the next is joined.
            each = ([own.pop(0) for own in parts] for _ in range(self._count))
            return tuple(map(self._home.xp.concat, each))


@contextmanager
def _in_one_call(context: AbstractContextManager[object]) -> Iterator[None]:
    with one_call(), context:
        yield


def _lazy_rows(
    chunks: Any, job: Pass, n_outputs: int, kernels: Kernels, guarded: bool
) -> tuple[tuple[Array, ...], Any]:
    if hasattr(chunks, "as_collections"):
        # The rows are at hand, so the vectors are computed now, and need no guard.
        own, total = chunks.fold(lambda chunk: chunk.map_rows(job, n_outputs, kernels))
        return chunks.as_collections(own), total if guarded else None

    def first(chunk: Chunk) -> tuple[Any, dict[tuple[int, int], Any]]:
        vectors, total = chunk.map_rows(job, n_outputs, kernels)
        return total, {(chunk.start, chunk.n_rows): list(map(of_vector, vectors))}

    total, known = None, {}
    if guarded:
        total, known = chunks.fold(first, lambda a, b: (job.combine(a[0], b[0]), a[1] | b[1]))

    def later(chunk: Chunk) -> tuple[Array, ...]:
        vectors = chunk.map_rows(job, n_outputs, kernels)[0]
        if guarded:
            if (key := (chunk.start, chunk.n_rows)) not in known:
                raise changed()
            for fingerprint, vector in zip(known[key], vectors, strict=True):
                fingerprint.check(of_vector(vector).sums)
        return vectors

    return chunks.gather(later, n_outputs), total


Result = TypeVar("Result")


class Opened(NamedTuple):
    """`provisional` names the columns, but may hold NaN. Only a settled design can be derived from.

    `missing` says what to do with missing values, or is None if they have been looked for. If the
    levels were learned from only some columns, `relearn` opens the input again from all of them.
    """

    provisional: Design
    missing: Missing | None = None
    relearn: Callable[[], "Opened"] | None = None

    def active(self, *, factors: bool = True) -> AbstractContextManager[object]:
        return self.provisional.active(factors=factors)

    def expect_passes(self) -> None:
        """Announce more than one pass, so that the first keeps what it parses of large files."""
        keep_parsed(self.provisional.chunks)

    def first(self, read: Callable[[Design], tuple[Design, Result]]) -> tuple[Design, Result]:
        """Return the settled design, and what `read` found in its first pass over it.

        `read` calls the design's `confirm` with whether its sums are finite, and may be run again.
        It returns the design with `n_kept` set.
        """
        try:
            design, result = read(self.provisional)
        except NotFiniteError:
            design, result = read(self._screened())
        if self.relearn and design.n_complete != design.n_kept:
            return self.relearn().first(read)
        return design, result

    def settled(self) -> Design:
        """Return the design without its missing rows, at the cost of a pass to find them."""
        self.expect_passes()
        design, n_kept = self._screened().counted(Pass(_n_rows, row_cells=0, streaming=True))
        if self.relearn and design.n_complete != n_kept:
            return self.relearn().settled()
        return design._replace(n_kept=n_kept)

    def _screened(self) -> Design:
        return screened(self.provisional, self.missing) if self.missing else self.provisional

    def changed(self, **fields: Any) -> "Opened":
        """Set fields of the design that do not depend on how it was learned."""
        relearn = self.relearn
        return Opened(
            self.provisional._replace(**fields),
            self.missing,
            relearn and (lambda: relearn().changed(**fields)),
        )

    def counted_up_to(self, limit: int) -> "Opened":
        return self._replace(provisional=self.provisional.counted_up_to(limit))

    def pieces(self) -> Iterator["Opened"]:
        """Yield each chunk as an input of its own."""
        return (Opened(piece, self.missing) for piece in self.provisional.pieces())


def _n_rows(block: Any) -> int:
    return block.n_rows


def screened(design: Design, missing: Missing) -> Design:
    """Return the design without its missing rows. Reading it raises at an invalid value."""
    reopen = design.reopen
    return design._replace(
        chunks=design.chunks.map(lambda chunk: chunk.screened(missing)),
        reopen=reopen and (lambda groups: screened(reopen(groups), missing)),
        is_screened=True,
    )
