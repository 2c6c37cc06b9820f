"""Many responses on one design, which is factored once."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels import jit
from gpureg.backend.kernels.block import Block, side_by_side
from gpureg.backend.kernels.marks import row_marks
from gpureg.backend.kernels.passes import Pass, add
from gpureg.backend.kernels.portable import assemble
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, place_of, row_dots, to_host
from gpureg.backend.threads import in_order
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
from gpureg.data.design.lazy_responses import bands, computed_part, outline, read_here
from gpureg.data.design.reshaping import with_columns
from gpureg.data.tables.containers import is_lazy
from gpureg.data.tables.screening import rows_of
from gpureg.errors import DataError
from gpureg.linalg.batches import FactorBatch, factor_each
from gpureg.linalg.climb import TOLERANCE
from gpureg.linalg.condition import kept_conditions
from gpureg.linalg.factor import SMALLEST_SCALE
from gpureg.linalg.moments import check_size
from gpureg.linalg.panels import Arrays, Panel, among, plain_rows
from gpureg.linalg.solve import Solution

_HOST_SLAB_CELLS = 1 << 18
_DEVICE_SLAB_CELLS = 1 << 20
_SAMPLE_ROWS = 32
# So many responses join the design as further columns, whose cross-products are one trip.
_FEW = 16
_MOST_CENTRES = 4


class Projections(NamedTuple):
    """Each response's effects and residual norm, in its `scale` and about its `centre`."""

    effects: Array
    residual: Array
    scale: Array
    centre: Array


class _Slabs(NamedTuple):
    """The `chosen` columns, or all, of those that `read` gives. They have these `positions`."""

    read: Callable[[slice], Array]
    chosen: Array | None
    positions: range
    cells_each: float

    def of_block(self, prepare: Any, work: Any, block: Block) -> Arrays:
        place, chosen, prepared = block.place, self.chosen, prepare(block)
        span = block.n_rows if block.pick is None else block.n_stored
        stored = self.read(slice(block.start, block.start + span))
        home, cells = place_of(stored), _HOST_SLAB_CELLS if place is HOST else _DEVICE_SLAB_CELLS
        width = int(max(cells / max(block.n_rows, 1), 32, self.cells_each) / self.cells_each)

        def of_slab(start: int, _: object) -> Arrays:
            own = slice(start, min(start + width, len(self.positions)))
            if chosen is None or home is HOST:
                values = rows_of(stored[:, own if chosen is None else chosen[own]], slice(0, span))
            else:
                values = home.xp.take(stored, home.put(chosen[own]), axis=1)
            values = place.float64(place.put(values))
            values = values if block.pick is None else place.xp.take(values, block.pick, axis=0)
            if block.offset is not None:
                values = values - place.float64(block.offset)[:, None]
            positions = self.positions[own]
            return work(prepared, values, slice(positions.start, positions.stop))

        starts = range(0, len(self.positions), width)
        with in_order(of_slab, starts, 32 * cells, threaded=place is HOST) as slabs:
            return tuple(map(place.xp.concat, zip(*slabs, strict=True)))


class Responses(NamedTuple):
    """A matrix with a column for each response, beside a design's rows."""

    design: Design
    matrix: Array

    def reduce(
        self,
        prepare: Callable[[Block], Any],
        work: Callable[..., tuple[Array, ...]],
        chosen: Array | None = None,
        cells_each: float = 1,
        combine: Any = None,
        row_cells: int = 0,
    ) -> tuple[Array, ...]:
        """Run `work(prepared, values, positions)` on each block, a slab of responses at a time.

        `positions` is the slab's slice of the `chosen` responses, and the results, which have a
        leading axis over the slab, are joined.
        """
        design, results, done = read_here(self.design), [], 0
        size = design.columns.layout.n_columns
        for columns, read in bands(self.matrix):
            own = None
            if chosen is not None:
                own = chosen[(chosen >= columns.start) & (chosen < columns.stop)] - columns.start
            if count := len(columns if own is None else own):
                slabs = _Slabs(read, own, range(done, done := done + count), cells_each)
                job = Pass(
                    partial(slabs.of_block, prepare, work),
                    combine or add,
                    row_cells=max(size, 64, row_cells),
                    result_cells=min(count * size, 1 << 19),
                    serial=True,
                )
                results.append(design.reduce(job))
        if len(results) == 1:
            return results[0]
        return tuple(map(design.place.xp.concat, zip(*results, strict=True)))

    def panels(
        self, chosen: Array, work: Callable[[Panel], Arrays], combine: Callable[..., Arrays]
    ) -> Arrays:
        """The `Panels` of the responses. Where one is missing, its row has the weight 0."""
        place, size = self.design.place, self.design.columns.layout.n_columns
        xp = place.xp

        def prepare(block: Block) -> tuple[Any, ...]:
            rows, copies = plain_rows(block)[:, :-1], block.frequencies
            vectors = [block.row_weights(), *([] if copies is None else [place.float64(copies)])]
            # A panel has at least one row.
            rows = xp.concat([rows, place.zeros((1, size))])
            return rows, *(xp.concat([each, place.zeros(1)]) for each in vectors)

        def of_slab(prepared: Any, values: Array, positions: slice) -> Arrays:
            rows, weights, *copies = prepared
            values = xp.concat([values, place.zeros((1, values.shape[1]))]).mT
            absent = xp.isnan(values)
            rows = xp.broadcast_to(rows, (values.shape[0], *rows.shape))
            rows = xp.concat([rows, xp.where(absent, 0.0, values)[..., None]], axis=2)
            slots = xp.arange(positions.start, positions.stop, device=place.device)
            return work(Panel(slots, rows, xp.where(absent, 0.0, weights), *copies))

        return self.reduce(prepare, of_slab, chosen, 3 * size + 1, combine)

    def rough_centres(self) -> Array:
        """Return the mean of each response in a few rows, or 0 where that is no help."""
        (n_rows, count), place = self.matrix.shape, self.design.place
        if not self.design.columns.intercept:
            return place.zeros(count)
        with place_of(outline(self.matrix)).active():
            rows = slice(0, n_rows, max(n_rows // _SAMPLE_ROWS, 1))
            sample = computed_part(self.matrix, rows, slice(None))
            sample = place.float64(place.put(rows_of(sample, slice(0, sample.shape[0]))))
        present = place.xp.isfinite(sample)
        sums = place.xp.sum(place.xp.where(present, sample, 0.0), axis=0)
        return sums / place.xp.maximum(place.xp.sum(place.float64(present), axis=0), 1.0)


class _Sums(NamedTuple):
    """For each response less its centre: its effects, its squares, and its marked sum."""

    effects: Array
    squares: Array
    marks: Array


def _joined_sums(responses: Responses, centre: Array, basis: Array, centres: Array) -> _Sums:
    """Whitening last costs no accuracy, since the sums are linear in the design's rows."""
    design, size = with_columns(read_here(responses.design), responses.matrix), basis.shape[1]
    place, kernels, layout = design.place, design.kernels, design.columns.layout
    centre = place.xp.concat([centre[:-1], centres, centre[-1:]])
    job = Pass(
        lambda block: kernels.gram(block, centre, marked=True),
        row_cells=0,
        result_cells=layout.gram_cells,
        streaming=True,
    )
    parts = design.reduce(job)
    gram = assemble(parts, layout)
    squares = place.xp.linalg.diagonal(gram)[size:-1]
    return _Sums(
        gram[size:-1, :size] @ basis[:-1, :], squares, side_by_side(layout, *parts.marks)[size:-1]
    )


def _is_by_row(matrix: Array) -> bool:
    return not isinstance(matrix, np.ndarray) or matrix.strides[1] == matrix.itemsize


def _kernels_for(responses: Responses) -> Any:
    """They run in this process, even where Dask holds the rows."""
    if responses.design.place is not HOST or not _is_by_row(responses.matrix):
        return None
    cells = math.prod(responses.matrix.shape)
    return jit.for_cells("gpureg.backend.kernels.compiled.responses", cells=cells, long=8.0)


def _slab_sums(
    responses: Responses, centre: Array, basis: Array, centres: Array,
    chosen: Array | None = None, known: Array | None = None, *, compiled: Any = None,
) -> _Sums:  # fmt: skip
    """Given the effects that are `known`, return the sums of what they leave.

    The `compiled` kernels cannot do that.
    """
    place, kernels = responses.design.place, responses.design.kernels
    own = centres if chosen is None else place.xp.take(centres, place.put(chosen))

    def prepare(block: Block) -> tuple[Array, Array | None]:
        whitened = kernels.times(block, centre, basis)
        roots = None if block.weights is None else place.xp.sqrt(block.row_weights())[:, None]
        whitened = whitened if roots is None else whitened * roots
        return place.xp.concat([whitened, row_marks(block)[:, None]], axis=1), roots

    def work(prepared: Any, values: Array, positions: slice) -> tuple[Array, ...]:
        columns, roots = prepared
        if compiled and compiled.takes(values):
            return compiled.centred_products(values, own[positions], roots, columns)
        left = values - own[positions]
        left = left if roots is None else left * roots
        left = left if known is None else left - columns[:, :-1] @ known[positions, :].mT
        return left.mT @ columns, row_dots(left.mT, left.mT)

    # The kernel makes no copy, and reads wide slabs best.
    products, squares = responses.reduce(prepare, work, chosen, 1 / 8 if compiled else 1)
    return _Sums(products[:, :-1], squares, products[:, -1])


def project(
    responses: Responses, solution: Solution, by_cholesky: bool
) -> tuple[Projections, Array]:
    """Project every response on the whitened design. One with a missing value gets NaN.

    Also return each one's entry in a fingerprint.
    """
    place, factor = responses.design.place, solution.factor
    xp, centre, centres = place.xp, place.put(factor.centre), responses.rough_centres()
    basis = xp.concat(
        [place.put(solution.inverse / factor.scale[:-1, None]), place.zeros((1, factor.n_columns))]
    )
    is_joined = responses.matrix.shape[1] <= _FEW and not is_lazy(responses.matrix)
    first_sums: Callable[..., _Sums] = (
        _joined_sums if is_joined else partial(_slab_sums, compiled=_kernels_for(responses))
    )
    effects, totals, marks = first_sums(responses, centre, basis, centres)
    for _ in range(_MOST_CENTRES * factor.intercept):
        # A sample may be far from the rows that count, whose digits its mean would then cost.
        shift = effects[:, 0] * basis[0, 0]
        far = (effects[:, 0] ** 2 > (1 - 1e-4) * totals) & (xp.abs(shift) > 1e-14 * xp.abs(centres))
        if not bool(xp.any(far)):
            break
        centres = xp.where(far, centres + shift, centres)
        effects, totals, marks = first_sums(responses, centre, basis, centres)
    squares = totals - row_dots(effects, effects)
    # That difference loses digits in a close fit. Such responses are projected again, this time
    # from their residuals.
    condition = kept_conditions(solution)[0]
    error = 8 * UNIT_ROUNDOFF * condition ** (1 + by_cholesky)
    close = np.flatnonzero(to_host(error * totals > TOLERANCE * squares))
    if len(close):
        first, sources = xp.take(effects, place.put(close), axis=0), np.arange(totals.shape[0])
        sources[close] = len(sources) + np.arange(len(close))
        for _ in range(2):
            correction, left, _ = _slab_sums(responses, centre, basis, centres, close, first)
            first, left = first + correction, left - row_dots(correction, correction)
        effects, squares = (
            xp.take(xp.concat(pair), place.put(sources), axis=0)
            for pair in ([effects, first], [squares, left])
        )
    scale = xp.maximum(xp.sqrt(totals), SMALLEST_SCALE)
    residual = xp.sqrt(xp.maximum(squares, 0.0)) / scale
    return Projections(effects / scale[:, None], residual, scale, centres), marks


def marked_sums(responses: Responses, centres: Array) -> Array:
    """Return each response's entry in a fingerprint, over the rows in which it is present."""
    place = responses.design.place
    xp, centres = place.xp, place.put(centres)

    def work(factors: Array, values: Array, positions: slice) -> tuple[Array]:
        return (factors @ xp.where(xp.isnan(values), 0.0, values - centres[positions]),)

    return responses.reduce(lambda block: row_marks(block) * xp.sqrt(block.row_weights()), work)[0]


def own_factors(
    responses: Responses, chosen: Array, centre: Array, centres: Array
) -> tuple[FactorBatch, Fingerprint]:
    """Return a factor for each of the `chosen` responses, over the rows in which it is present.

    The arrays of the fingerprint have a row for each too.
    """
    place, layout = responses.design.place, responses.design.columns.layout
    xp, size, centre = place.xp, layout.n_columns, place.put(centre)
    check_size(size, len(chosen))
    own = xp.take(centres, place.put(chosen))

    def roots_of(block: Block) -> Array:
        return xp.sqrt(block.row_weights())[:, None]

    def prepare(block: Block) -> tuple[Array, ...]:
        weights = block.row_weights()
        copies = 1.0 if block.frequencies is None else place.float64(block.frequencies)
        counted = place.float64(weights > 0) * copies
        logs = counted * xp.log(xp.where(weights > 0, weights / copies, 1.0))
        tallies = [xp.ones_like(weights), counted, logs]
        rows = make_tile(block, centre).expanded()[:, :-1]
        return rows, roots_of(block), row_marks(block)[:, None], xp.stack(tallies, axis=1)

    def cross_products(prepared: Any, values: Array, positions: slice) -> tuple[Array, ...]:
        rows, roots, marks, tallies = prepared
        left = xp.where(xp.isnan(values), 0.0, values - own[positions]) * roots
        present = place.float64(~xp.isnan(values))
        among = xp.stack([present.mT @ (rows * rows[:, j : j + 1]) for j in range(size)], axis=1)
        cross, squares = left.mT @ rows, row_dots(left.mT, left.mT)
        last = xp.concat([cross, squares[:, None]], axis=1)
        grams = xp.concat([xp.concat([among, cross[:, :, None]], axis=2), last[:, None, :]], axis=1)
        marked = xp.concat([present.mT @ (rows * marks), left.mT @ marks], axis=1)
        infinite = place.float64(xp.any(xp.isinf(values.mT), axis=1))
        return grams, marked, present.mT @ tallies, infinite

    grams, marked, tallies, infinite = responses.reduce(prepare, cross_products, chosen)
    if bool(xp.any(infinite > 0)):
        raise DataError(
            f"Y has an infinite value in column {chosen[to_host(infinite).argmax()]} "
            "(counting from 0)."
        )
    whole = xp.concat([xp.broadcast_to(centre[:-1], (len(chosen), size)), own[:, None]], axis=1)
    n_kept, nobs, log_weights = to_host(tallies).T
    panels = among(responses.panels, chosen)
    found = factor_each(grams, whole, responses.design.columns, nobs, panels)
    batch = FactorBatch(*found, n_kept, nobs, log_weights)
    return batch, Fingerprint(whole, marked, xp.linalg.diagonal(grams) * 1.0)
