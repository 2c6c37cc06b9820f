"""The products with absorbed effects' dummies, through Numba."""

from collections.abc import Callable, Sequence
from itertools import combinations, pairwise

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.compiled import levels as loops
from gpureg.backend.kernels.compiled.lanes import WIDTH
from gpureg.backend.kernels.levels import LevelKernels, Sweep, Term, n_spans, of_rows, product
from gpureg.backend.place import Array, Place
from gpureg.backend.threads import in_order

_TILE_CELLS = 1 << 17


def _plain(vector: Array | None, dtype: type = np.float64) -> Array:
    """Give every vector one type for Numba, which would compile each of its kinds apart."""
    if vector is None:
        return None
    view: Array = np.ascontiguousarray(vector, dtype).view()
    view.flags.writeable = False
    return view


def _codes(codes: Array) -> Array:
    return _plain(codes, np.int32).view(np.uint32)


def _vectors(terms: Sequence[Term]) -> tuple[tuple[Array, ...], tuple[Array, ...] | None]:
    codes = tuple(_codes(term.codes) for term in terms)
    if all(term.values is None for term in terms):
        return codes, None
    ones = np.ones(len(codes[0]))
    return codes, tuple(_plain(ones if term.values is None else term.values) for term in terms)


def _parts(table: Array, terms: Sequence[Term]) -> tuple[Array, ...]:
    return tuple(table[term.span] for term in terms)


class NumbaLevelKernels(LevelKernels):
    def width(self, n_columns: int) -> int:
        return -(-n_columns // WIDTH) * WIDTH

    def block_rows(self, place: Place, width: int, n_dummies: int) -> int:
        return max(_TILE_CELLS // width, 2048)

    def tile(self, block: Block, centre: Array) -> Array:
        block, size = block.written_out(), block.layout.n_columns + 1
        tile = np.empty((self.width(size), block.n_rows))
        tile[size:] = 0.0
        if block.coded or block.layout.intercept:
            tile[:size] = super().tile(block, centre).T
            return tile.T
        column = 0
        for piece in (*block.dense_pieces(), block.target()[:, None]):
            own = slice(column, column := column + piece.shape[1])
            np.subtract(piece.T, centre[own, None], out=tile[own])
        return tile.T

    def totals(self, codes: Array, size: int, weights: Array | None) -> Array:
        out = np.zeros(size)
        loops.totals(_codes(codes), _plain(weights), out)
        return out

    def add_sums(
        self, table: Array, terms: Sequence[Term], tile: Array, weights: Array | None
    ) -> None:
        columns = np.ascontiguousarray(tile.T)
        for term in terms:
            factors = _plain(product(term.values, weights))
            loops.add_sums(table[term.span], _codes(term.codes), factors, columns)

    def subtract(self, tile: Array, terms: Sequence[Term], table: Array) -> None:
        if len(tile):
            loops.subtract(tile.T, *_vectors(terms), _parts(np.ascontiguousarray(table), terms))

    def sweeper(
        self, first: Sequence[Term], others: Sequence[Term]
    ) -> Callable[[Array | None, Array], Sweep]:
        own_codes, size = _codes(first[0].codes), first[0].size
        starts, n_rows = np.zeros(size + 1, np.int64), len(own_codes)
        order: slice | Array = slice(None)
        if not loops.starts_of(own_codes, starts):
            order = np.empty(n_rows, np.min_scalar_type(max(n_rows, 2**16)))
            loops.sorting_order(own_codes, starts, order)
        codes, values = _vectors([term.of_rows(order) for term in others])
        slopes = tuple(_plain(of_rows(term.values, order)) for term in first[1:]) or None
        count = n_spans(n_rows, others[-1].span.stop)
        cuts = np.searchsorted(starts, np.arange(count) * (n_rows // count)).tolist()
        spans = list(pairwise([*cuts, size]))

        def under(weights: Array | None, inverse: Array) -> Sweep:
            weights = _plain(of_rows(weights, order))

            def sweep(table: Array, sums: Array | None) -> tuple[Array, Array | None]:
                tables = _parts(np.ascontiguousarray(table), others)
                own = None if sums is None else sums.copy()

                def work(levels: tuple[int, int], _: object) -> Array:
                    out = np.zeros(table.shape)
                    given = codes, values, tables, _parts(out, others), own
                    loops.sweep(levels, starts, weights, slopes, inverse, *given)
                    return out

                with in_order(work, spans, 1, threaded=True) as results:
                    total = next(results)
                    for result in results:
                        total += result
                return total, own

            return sweep

        return under

    def components(self, first: Array, second: Array, sizes: tuple[int, int]) -> int:
        if sizes[0] < sizes[1]:
            first, second, sizes = second, first, sizes[::-1]
        return int(loops.components(_codes(first), _codes(second), *sizes))


NUMBA = NumbaLevelKernels()


def prepare(*n_slopes: int) -> None:
    """Run every version of the loops that effects with so many slopes can need, on two rows.

    A fit also solves for some of its effects alone, and any of them may be the largest.
    """
    codes, ones = np.array([1, 0], np.int32), np.ones(2)
    tile = np.zeros((WIDTH, 2)).T

    def terms(counts: Sequence[int]) -> list[Term]:
        values = [each for count in counts for each in (None, *[ones] * count)]
        return [Term(codes, own, 2 * k, 2) for k, own in enumerate(values)]

    NUMBA.components(codes, codes, (2, 2))
    for weights in None, ones:
        NUMBA.totals(codes, 2, weights)
        NUMBA.add_sums(np.zeros((2, WIDTH)), terms([0]), tile, weights)
    for size in range(1, len(n_slopes) + 1):
        for counts in set(combinations(n_slopes, size)):
            NUMBA.subtract(tile, terms(counts), np.zeros((2 * len(terms(counts)), WIDTH)))
            for own in set(counts) if size > 1 else ():
                at = counts.index(own)
                first, others = terms([own]), terms(counts[:at] + counts[at + 1 :])
                for weights in None, ones:
                    sweep = NUMBA.sweeper(first, others)(weights, np.zeros((own + 1, own + 1, 2)))
                    for sums in None, np.zeros((2 * len(first), WIDTH)):
                        sweep(np.zeros((2 * len(others), WIDTH)), sums)
