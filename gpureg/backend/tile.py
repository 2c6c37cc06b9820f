"""A block in float64, centred and weighted, and the portable products with it."""

from typing import NamedTuple

import numpy as np

from gpureg.backend.block import Block, Coded, Layout
from gpureg.backend.groups import group_sums
from gpureg.backend.place import HOST, Array, Place

# NumPy's loops are fast along long axes only, so narrower tiles are stored by column.
_NARROW = 24


class Tile(NamedTuple):
    """The matrix sqrt(W) (Z - centre) of one block. Coded columns are never centred."""

    place: Place
    layout: Layout
    dense: Array
    coded: tuple[Coded, ...]

    def times(self, matrix: Array) -> Array:
        """Return this tile times `matrix`, which has a row for each column of Z."""
        xp = self.place.xp
        product = self.dense @ dense_rows(self.layout, matrix, self.place)
        for part, (codes, values) in zip(self.layout.coded, self.coded, strict=True):
            rows = xp.concat([matrix[part, :], self.place.zeros((1, matrix.shape[1]))])
            product += xp.take(rows, codes, axis=0) * xp.expand_dims(values, axis=1)
        return product

    def transposed_times(self, matrix: Array) -> Array:
        """Return the transpose of this tile times `matrix`, which has a row for each row."""
        coded = [
            group_sums(codes, part.stop - part.start + 1, matrix, values)[:-1, :].mT
            for part, (codes, values) in zip(self.layout.coded, self.coded, strict=True)
        ]
        return self._in_order(matrix.mT @ self.dense, coded).mT

    def group_sums(self, codes: Array, n_groups: int, factors: Array) -> Array:
        """Return the sums of the rows, each times its entry of `factors`, by `codes`."""
        xp, sums = self.place.xp, group_sums(codes, n_groups, self.dense, factors)
        coded = []
        for part, (own, values) in zip(self.layout.coded, self.coded, strict=True):
            size = part.stop - part.start + 1
            cells = group_sums(
                codes * size + own, n_groups * size, xp.expand_dims(values, axis=1), factors
            )
            coded.append(xp.reshape(cells, (n_groups, size))[:, :-1])
        return self._in_order(sums, coded)

    def _in_order(self, dense: Array, coded: list[Array]) -> Array:
        """Join the columns for the dense and for each coded part in the order of Z."""
        if not coded:
            return dense
        parts = {whole.start: dense[:, own] for whole, own in self.layout.dense_runs}
        parts |= {part.start: each for part, each in zip(self.layout.coded, coded, strict=True)}
        return self.place.xp.concat([parts[start] for start in sorted(parts)], axis=1)

    def expanded(self) -> Array:
        """Return the tile as one matrix, with its coded columns written out."""
        xp, coded = self.place.xp, []
        for part, (codes, values) in zip(self.layout.coded, self.coded, strict=True):
            columns = xp.arange(part.stop - part.start, dtype=codes.dtype, device=self.place.device)
            coded.append(
                self.place.float64(codes[:, None] == columns) * xp.expand_dims(values, axis=1)
            )
        return self._in_order(self.dense, coded)

    def arrays(self) -> list[Array]:
        """Return the arrays that hold the tile's values."""
        return [self.dense, *(part.values for part in self.coded)]

    def holding(self, arrays: list[Array]) -> "Tile":
        """Return a tile of the same pattern with other values, given as `arrays` lists them."""
        coded = zip(self.coded, arrays[1:], strict=True)
        return Tile(
            self.place, self.layout, arrays[0], tuple(Coded(c.codes, new) for c, new in coded)
        )


def dense_rows(layout: Layout, array: Array, place: Place) -> Array:
    """Return the entries of `array`, along its first axis, that belong to dense columns."""
    if not layout.coded:
        return array
    return place.xp.concat([array[whole, ...] for whole, _ in layout.dense_runs])


def make_tile(block: Block, centre: Array | None) -> Tile:
    """Convert, centre and weight a block. `centre` has an entry for each column of Z."""
    place = block.place
    dense = pack(block)
    if centre is not None:
        dense -= dense_rows(block.layout, centre, place)
    roots = None
    if block.weights is not None:
        roots = place.xp.sqrt(place.float64(block.weights))
        dense *= roots[:, None]
    if not block.coded:
        return Tile(place, block.layout, dense, ())
    roots = place.full(block.n_rows, 1.0) if roots is None else roots
    coded = tuple(
        Coded(codes, roots if values is None else roots * values) for codes, values in block.coded
    )
    return Tile(place, block.layout, dense, coded)


def pack(block: Block) -> Array:
    """Return the dense columns of Z as one new float64 matrix."""
    place = block.place
    if place is HOST or place.is_cupy:
        return _pack_in_place(block)
    ones = [place.full((block.n_rows, 1), 1.0)] if block.layout.intercept else []
    pieces = [*ones, *block.dense_pieces(), block.target()[:, None]]
    return place.xp.concat([place.float64(piece) for piece in pieces], axis=1)


def _pack_in_place(block: Block) -> Array:
    """Do as `pack` with one copy instead of two, in the memory order that is fastest."""
    width = block.layout.n_dense
    by_row = width > _NARROW and any(
        piece.shape[1] > _NARROW and abs(piece.strides[0]) > abs(piece.strides[1])
        for piece in block.dense
    )
    dense = block.place.xp.empty((block.n_rows, width), dtype=np.float64, order="FC"[by_row])
    column = int(block.layout.intercept)
    if column:
        dense[:, 0] = 1.0
    for piece in block.dense_pieces():
        dense[:, column : column + piece.shape[1]] = piece
        column += piece.shape[1]
    dense[:, column] = block.target()
    return dense
