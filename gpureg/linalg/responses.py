"""Many responses on one design, which is factored once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend import products
from gpureg.backend.block import Block
from gpureg.backend.decompose import qr_upper
from gpureg.backend.passes import Pass
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, place_of, to_host
from gpureg.backend.threads import in_order
from gpureg.backend.tile import make_tile
from gpureg.data.design import Design
from gpureg.data.screening import rows_of
from gpureg.errors import DataError
from gpureg.linalg.batches import FactorBatch, factor_each
from gpureg.linalg.climb import TOLERANCE
from gpureg.linalg.condition import kept_conditions
from gpureg.linalg.factor import SMALLEST_SCALE, stacked_qr
from gpureg.linalg.moments import check_size
from gpureg.linalg.solve import Solution

_HOST_SLAB_CELLS = 1 << 18
_DEVICE_SLAB_CELLS = 1 << 23
_SAMPLE_ROWS = 32


class Projections(NamedTuple):
    """Each response's effects and residual norm, in its `scale` and about its `centre`."""

    effects: Array
    residual: Array
    scale: Array
    centre: Array


class Responses(NamedTuple):
    """A matrix with a column for each response, beside a design's rows."""

    design: Design
    matrix: Array

    def reduce(
        self,
        prepare: Callable[[Block], Any],
        work: Callable[..., tuple[Array, ...]],
        chosen: Array | None = None,
        cells_each: int = 1,
        combine: Any = None,
    ) -> tuple[Array, ...]:
        """Run `work(prepared, values, positions)` on each block, a slab of responses at a time.

        `positions` is the slab's slice of the `chosen` responses, and the results, which have a
        leading axis over the slab, are joined.
        """
        matrix, place, home = self.matrix, self.design.place, place_of(self.matrix)
        count = matrix.shape[1] if chosen is None else len(chosen)

        def of_block(block: Block) -> tuple[Array, ...]:
            prepared = prepare(block)
            span = (
                block.n_rows if block.pick is None else int(to_host(block.pick).max(initial=-1)) + 1
            )
            cells = _HOST_SLAB_CELLS if place is HOST else _DEVICE_SLAB_CELLS
            width = max(cells // max(block.n_rows * cells_each, 1), 1 if cells_each > 1 else 32)

            def of_slab(start: int, _: object) -> tuple[Array, ...]:
                positions = slice(start, min(start + width, count))
                rows = slice(block.start, block.start + span)
                if chosen is None:
                    values = rows_of(matrix[:, positions], rows)
                elif home is HOST:
                    values = rows_of(matrix[rows, chosen[positions]], slice(None))
                else:
                    values = home.xp.take(matrix[rows, :], home.put(chosen[positions]), axis=1)
                values = place.float64(place.put(values))
                values = values if block.pick is None else place.xp.take(values, block.pick, axis=0)
                values = (
                    values
                    if block.offset is None
                    else values - place.float64(block.offset)[:, None]
                )
                return work(prepared, values, positions)

            with in_order(
                of_slab, range(0, count, width), 32 * cells, threaded=place is HOST
            ) as slabs:
                return tuple(map(place.xp.concat, zip(*slabs, strict=True)))

        size = self.design.columns.layout.n_columns
        job = Pass(
            of_block, row_cells=max(size, 64), result_cells=min(count * size, 1 << 19), serial=True
        )
        return self.design.reduce(job._replace(combine=combine) if combine else job)

    def rough_centres(self) -> Array:
        """Return the mean of each response in a few rows, or 0 where that is no help."""
        count = self.matrix.shape[1]
        if not self.design.columns.intercept:
            return self.design.place.zeros(count)

        def used(block: Block) -> Array:
            rows = np.arange(block.n_rows) if block.pick is None else to_host(block.pick)
            rows = rows if block.weights is None else rows[to_host(block.weights) > 0]
            return block.start + rows[:: max(len(rows) // _SAMPLE_ROWS, 1)]

        home = place_of(self.matrix)
        parts = self.design.reduce(Pass(lambda block: [used(block)], streaming=True))
        rows = np.concatenate(parts)
        rows = rows[:: max(len(rows) // _SAMPLE_ROWS, 1)]
        sample = (
            self.matrix[rows]
            if home is HOST
            else to_host(home.xp.take(self.matrix, home.put(rows), axis=0))
        )
        sample = rows_of(sample, slice(None)).astype(np.float64)
        present = np.isfinite(sample)
        return self.design.place.put(
            np.where(present, sample, 0).sum(axis=0) / np.maximum(present.sum(axis=0), 1)
        )


def _roots(block: Block) -> Array | None:
    return (
        None
        if block.weights is None
        else block.place.xp.sqrt(block.place.float64(block.weights))[:, None]
    )


def project(
    responses: Responses, solution: Solution, centres: Array, by_cholesky: bool
) -> Projections:
    """Project every response on the whitened design. One with a missing value gets NaN."""
    place, factor = responses.design.place, solution.factor
    xp, centre = place.xp, place.put(factor.centre)
    basis = xp.concat(
        [place.put(solution.inverse / factor.scale[:-1, None]), place.zeros((1, factor.n_columns))]
    )

    def prepare(block: Block) -> tuple[Array, Array | None]:
        whitened, roots = products.times(block, centre, basis), _roots(block)
        return whitened if roots is None else whitened * roots, roots

    def pass_over(chosen: Array | None, known: Array | None) -> tuple[Array, ...]:
        own = centres if chosen is None else xp.take(centres, place.put(chosen))

        def work(prepared: Any, values: Array, positions: slice) -> tuple[Array, ...]:
            whitened, roots = prepared
            left = values - own[positions]
            left = left if roots is None else left * roots
            left = left if known is None else left - whitened @ known[positions, :].mT
            return left.mT @ whitened, products.row_dots(left.mT, left.mT)

        return responses.reduce(prepare, work, chosen)

    effects, totals = pass_over(None, None)
    squares = totals - products.row_dots(effects, effects)
    # That difference loses digits in a close fit. Such responses are projected again, this time
    # from their residuals.
    condition = kept_conditions(solution)[0]
    error = 8 * UNIT_ROUNDOFF * condition ** (1 + by_cholesky)
    close = np.flatnonzero(to_host(error * totals > TOLERANCE * squares))
    if len(close):
        first, sources = xp.take(effects, place.put(close), axis=0), np.arange(totals.shape[0])
        sources[close] = len(sources) + np.arange(len(close))
        for _ in range(2):
            correction, left = pass_over(close, first)
            first, left = first + correction, left - products.row_dots(correction, correction)
        effects, squares = (
            xp.take(xp.concat(pair), place.put(sources), axis=0)
            for pair in ([effects, first], [squares, left])
        )
    scale = xp.maximum(xp.sqrt(totals), SMALLEST_SCALE)
    return Projections(
        effects / scale[:, None], xp.sqrt(xp.maximum(squares, 0.0)) / scale, scale, centres
    )


def own_factors(responses: Responses, chosen: Array, centre: Array, centres: Array) -> FactorBatch:
    """Return a factor for each of the `chosen` responses, over the rows in which it is present."""
    place, layout = responses.design.place, responses.design.columns.layout
    xp, size, centre = place.xp, layout.n_columns, place.put(centre)
    check_size(size, len(chosen))
    own = xp.take(centres, place.put(chosen))

    def prepare(block: Block) -> tuple[Array, ...]:
        tallies = [place.full(block.n_rows, 1.0), *block.weight_tallies()]
        return (
            make_tile(block, centre).expanded()[:, :-1],
            xp.sqrt(block.row_weights())[:, None],
            xp.stack(tallies, axis=1),
        )

    def centred(values: Array, roots: Array, middles: Array) -> tuple[Array, Array]:
        present = ~xp.isnan(values)
        return xp.where(present, values - middles, 0.0) * roots, place.float64(present)

    def cross_products(prepared: Any, values: Array, positions: slice) -> tuple[Array, ...]:
        rows, roots, tallies = prepared
        left, present = centred(values, roots, own[positions])
        among = xp.stack([present.mT @ (rows * rows[:, j : j + 1]) for j in range(size)], axis=1)
        cross, squares = left.mT @ rows, products.row_dots(left.mT, left.mT)
        last = xp.concat([cross, squares[:, None]], axis=1)
        grams = xp.concat([xp.concat([among, cross[:, :, None]], axis=2), last[:, None, :]], axis=1)
        return grams, present.mT @ tallies, place.float64(xp.any(xp.isinf(values.mT), axis=1))

    def accurate(doubtful: Array) -> Array:
        middles = xp.take(own, place.put(doubtful))

        def uppers(prepared: Any, values: Array, positions: slice) -> tuple[Array]:
            left, present = centred(values, prepared[1], middles[positions])
            return (
                qr_upper(
                    xp.concat([present.mT[:, :, None] * prepared[0], left.mT[:, :, None]], axis=2)
                ),
            )

        return responses.reduce(
            prepare, uppers, chosen[doubtful], size + 1, lambda a, b: (stacked_qr(a[0], b[0]),)
        )[0]

    grams, tallies, infinite = responses.reduce(prepare, cross_products, chosen)
    if bool(xp.any(infinite > 0)):
        raise DataError(
            f"Y has an infinite value in column {chosen[to_host(infinite).argmax()]} "
            "(counting from 0)."
        )
    whole = xp.concat([xp.broadcast_to(centre[:-1], (len(chosen), size)), own[:, None]], axis=1)
    return FactorBatch(*factor_each(grams, whole, layout.intercept, accurate), *to_host(tallies).T)
