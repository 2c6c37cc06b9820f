"""The columns less their projections on the effects, as a design that is made as it is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpureg.absorb.dummies import Dummies
from gpureg.absorb.probe import has_uneven_weights
from gpureg.absorb.solver import TOLERANCE, Solver
from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.levels import n_spans
from gpureg.backend.kernels.passes import add
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, to_host
from gpureg.backend.threads import in_order
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_ones
from gpureg.data.design.selecting import rewritten, whole_block
from gpureg.data.tables.table import InMemory, Stream
from gpureg.linalg.moments import Moments, first_pass
from gpureg.linalg.rank import LAST_DIGIT, MOST_OF_SPREAD, NORM_NOISE

# The first solution will do if every combination of the columns keeps this share of its squares.
_PLAIN_SHARE = 1e-3
_MOST_ROUNDS = 4
# What the iterations may leave of a combination of columns that the effects explain.
_ITERATED_NOISE = 1e-10


class Spread(NamedTuple):
    """For each column of Z, on the host: a centre, and its norm about that and about 0."""

    centre: Array
    norms: Array
    sizes: Array
    weight: float

    @classmethod
    def of(cls, moments: Moments, layout: Layout) -> "Spread":
        """`moments` are those of the design with ones, and `layout` is that without."""
        gram, rough = to_host(moments.gram), to_host(moments.centre)[1:]
        weight, squares = float(gram[0, 0]), np.diagonal(gram)[1:]
        shift = gram[0, 1:] / weight
        for part in layout.coded:
            shift[part] = 0.0
        norms = np.sqrt(np.maximum(squares - weight * shift**2, 0.0))
        return cls(rough + shift, norms, np.hypot(norms, (rough + shift) * weight**0.5), weight)

    def noise(self, roundoff: tuple[float, ...]) -> Array:
        """Return the norm of each column's rounding. The response is taken at face value."""
        stored = np.maximum([*roundoff[:-1], 0.0], NORM_NOISE) * self.sizes
        return np.maximum(np.minimum(stored, MOST_OF_SPREAD * self.norms), LAST_DIGIT * self.sizes)

    def of_columns(self, kept: list[int]) -> "Spread":
        return Spread(self.centre[kept], self.norms[kept], self.sizes[kept], self.weight)


def spread_pass(design: Design) -> tuple[Design, Spread]:
    """A first pass, which needs no intercept."""
    read, moments = first_pass(with_ones(design))
    design = design._replace(n_rows=read.n_rows, n_kept=read.n_kept, is_screened=True)
    return design, Spread.of(moments, design.columns.layout)


@dataclass(frozen=True, eq=False)
class Within:
    """The matrix Z - `centre` - D `table`, with zeros for the columns that are `explained`."""

    dummies: Dummies
    centre: Array
    # None stands for zeros.
    table: Array = None
    explained: tuple[int, ...] = ()

    def tile(self, block: Block, rows: slice) -> Array:
        kernels = self.dummies.kernels
        tile = kernels.tile(block, self.centre)
        if self.table is not None:
            kernels.subtract(tile, self.dummies.of_rows(rows), self.table)
        for j in self.explained:
            tile[:, j] = 0.0
        return tile

    def plus(self, table: Array) -> "Within":
        return replace(self, table=table if self.table is None else self.table + table)

    def of_columns(self, kept: list[int]) -> "Within":
        """Return it for some columns of Z, of which the last is to be the response."""
        place, size = self.dummies.place, len(kept)
        table = place.zeros((self.dummies.size, self.dummies.kernels.width(size)))
        table[:, :size] = place.xp.take(self.table, place.put(np.array(kept)), axis=1)
        centre = place.xp.take(self.centre, place.put(np.array(kept)))
        explained = tuple(at for at, j in enumerate(kept) if j in self.explained)
        return Within(self.dummies, centre, table, explained)

    def design(self, raw: Design, roundoff: tuple[float, ...] | None = None) -> Design:
        """Return the design of these columns. The response's part of the effects is its offset.

        Both are without the response's centre, which would cost their difference its digits.
        """
        size = raw.columns.layout.n_columns

        def rewrite(block: Block, rows: slice) -> Block:
            tile = self.tile(block, rows)
            response = block.place.float64(block.response) - self.centre[size]
            dense, offset = (tile[:, :size],) * bool(size), response - tile[:, size]
            return block._replace(dense=dense, coded=(), response=response, offset=offset)

        return dense_design(raw, rewrite, roundoff)


def dense_design(raw: Design, rewrite: Any, roundoff: tuple[float, ...] | None) -> Design:
    size = raw.columns.layout.n_columns
    roundoff = roundoff or (UNIT_ROUNDOFF,) * (size + 1)
    columns = replace(raw.columns, layout=Layout(size, False), roundoff=roundoff)
    return rewritten(raw, columns, rewrite, size + 3)


# For a block with all its rows: a tile, the rows' weights, and further results to be added up.
Work = Callable[[Block, slice], tuple[Array, Array | None, Any]]


def level_sums(design: Design, dummies: Dummies, work: Work, width: int = 0) -> tuple[Array, Any]:
    """Return D' W times the tiles, and the sum of the further results."""
    place, kernels = dummies.place, dummies.kernels
    width = width or kernels.width(design.columns.layout.n_columns + 1)
    step = kernels.block_rows(place, width, dummies.size)

    def add_span(chunk: Chunk, span: tuple[int, int], total: Array) -> tuple[Array, Any]:
        results = []
        for start in range(span[0], max(span[1], 1), step):
            block, rows = whole_block(chunk, slice(start, min(start + step, span[1])))
            tile, weights, result = work(block, rows)
            weights = None if weights is None else place.float64(weights)
            kernels.add_sums(total, dummies.of_rows(rows), tile, weights)
            results.append(result)
        return total, reduce(add, results)

    def add_chunk(chunk: Chunk, total: Array) -> tuple[Array, Any]:
        count = n_spans(chunk.n_rows, dummies.size) if place is HOST else 1
        cuts = [chunk.n_rows * i // count for i in range(count + 1)]

        def run(span: tuple[int, int], _: object) -> tuple[Array, Any]:
            return add_span(chunk, span, place.zeros(total.shape) if span[0] else total)

        with in_order(run, list(pairwise(cuts)), 1, threaded=count > 1) as parts:
            result = next(parts)[1]
            for own, more in parts:
                total += own
                result = add(result, more)
        return total, result

    shape = dummies.size, width
    if isinstance(design.chunks, InMemory | Stream):
        # One table serves all chunks, since it may be far larger than each.
        total = place.zeros(shape)
        result = design.chunks.fold(lambda chunk: add_chunk(chunk, total)[1], add)
    else:
        total, result = design.chunks.fold(
            lambda chunk: add_span(chunk, (0, chunk.n_rows), place.zeros(shape)), add
        )
    dummies.clear_left_out(total)
    return total, result


def padded(values: Array, dummies: Dummies) -> Array:
    """Return a host vector with an entry for each column of a table, beside the table."""
    return dummies.place.put(np.pad(values, (0, dummies.kernels.width(len(values)) - len(values))))


class Demeaned(NamedTuple):
    """`design` has the columns of `within`, and has had the first pass that gave `moments`."""

    within: Within
    design: Design
    moments: Moments


def demeaned(raw: Design, solver: Solver, spread: Spread, start: Within | None = None) -> Demeaned:
    """Project the effects out of every column, as exactly as their fit will need."""
    dummies, norms = solver.dummies, spread.norms
    within = start or Within(dummies, dummies.place.put(spread.centre))
    noise = spread.noise(raw.columns.roundoff)
    tolerance = 0.0 if has_uneven_weights(solver) else TOLERANCE
    for turn in range(_MOST_ROUNDS):
        sums, _ = level_sums(raw, dummies, _plain_work(within))
        within = within.plus(solver.solve(sums, padded(norms, dummies), tolerance))
        del sums
        design, moments = first_pass(within.design(raw))
        gram = to_host(moments.gram)
        before, norms = norms, np.sqrt(np.diagonal(gram))
        if not turn and is_plain(gram, before):
            break
        # A column that has shrunk so far may hold little but the error of this round.
        if turn and not ((norms < _PLAIN_SHARE * before) & (norms > noise)).any():
            break
    return judged(Demeaned(within, design, moments), raw, noise)


def _plain_work(within: Within) -> Work:
    return lambda block, rows: (within.tile(block, rows), block.weights, None)


def is_plain(gram: Array, norms: Array, least: float = _PLAIN_SHARE) -> bool:
    """Say whether every combination of the columns keeps a fair share of its former squares."""
    if not (norms > 0).all() or not np.isfinite(gram).all():
        return False
    return not len(norms) or bool(np.linalg.eigvalsh(gram / norms / norms[:, None])[0] > least)


def judged(found: Demeaned, raw: Design, noise: Array) -> Demeaned:
    """Zero the columns of which only `noise` is left, and tell the rank rule of the others'."""
    norms = np.sqrt(np.diagonal(to_host(found.moments.gram)))
    is_explained = norms <= noise
    iterated = _ITERATED_NOISE if len(found.within.dummies.effects) > 1 else UNIT_ROUNDOFF
    shares = np.maximum(np.where(is_explained, 0.0, noise / norms), iterated)
    roundoff = (*shares[:-1].tolist(), UNIT_ROUNDOFF)
    if not is_explained.any():
        design = found.within.design(raw, roundoff)._replace(fingerprint=found.design.fingerprint)
        return found._replace(design=design)
    within = replace(found.within, explained=tuple(np.flatnonzero(is_explained).tolist()))
    return Demeaned(within, *first_pass(within.design(raw, roundoff)))
