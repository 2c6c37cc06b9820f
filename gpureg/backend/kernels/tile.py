"""A block in float64, centred and weighted, and the portable products with it."""

from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels import coded
from gpureg.backend.kernels.block import Block, Coded, Layout, dense_rows, side_by_side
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
        dense = self.dense
        if self.coded:
            product = dense @ dense_rows(self.layout, matrix, self.place)
            return coded.add_times(product, self.layout, self.coded, matrix)
        # The product is stored as the tile is, and for the same reason.
        is_by_column = self.place is HOST and dense.flags.f_contiguous
        return matrix.T.dot(dense.T).T if is_by_column else dense @ matrix

    def transposed_times(self, matrix: Array) -> Array:
        """Return the transpose of this tile times `matrix`, which has a row for each row."""
        parts = coded.transposed_times(self.layout, self.coded, matrix)
        return side_by_side(self.layout, matrix.mT @ self.dense, *parts).mT

    def expanded(self) -> Array:
        """Return the tile as one matrix, with its coded columns written out."""
        xp, parts = self.place.xp, []
        for size, (codes, values) in zip(self.layout.coded_sizes, self.coded, strict=True):
            columns = xp.arange(size, dtype=codes.dtype, device=self.place.device)
            parts.append(
                self.place.float64(codes[:, None] == columns) * xp.expand_dims(values, axis=1)
            )
        return side_by_side(self.layout, self.dense, *parts)

    def arrays(self) -> list[Array]:
        """Return the arrays that hold the tile's values."""
        return [self.dense, *(part.values for part in self.coded)]

    def holding(self, arrays: list[Array]) -> "Tile":
        """Return a tile of the same pattern with other values, given as `arrays` lists them."""
        parts = zip(self.coded, arrays[1:], strict=True)
        return Tile(
            self.place, self.layout, arrays[0], tuple(Coded(c.codes, new) for c, new in parts)
        )


def make_tile(block: Block, centre: Array | None) -> Tile:
    """Convert, centre and weight a block. `centre` has an entry for each column of Z."""
    own = dense_rows(block.layout, centre, block.place) if block.coded else centre
    return weighted_tile(block, pack(block, own))


def weighted_tile(block: Block, dense: Array) -> Tile:
    """Finish a tile from the block's packed and centred columns, which are weighted in place."""
    place, roots = block.place, None
    if block.weights is not None:
        roots = place.xp.sqrt(place.float64(block.weights))
        dense *= roots[:, None]
    if not block.coded:
        return Tile(place, block.layout, dense, ())
    roots = place.full(block.n_rows, 1.0) if roots is None else roots
    parts = tuple(
        Coded(codes, roots if values is None else roots * values) for codes, values in block.coded
    )
    return Tile(place, block.layout, dense, parts)


def pack(block: Block, centre: Array | None = None) -> Array:
    """Return the dense columns of Z, less `centre`, as one new float64 matrix."""
    place = block.place
    if place is HOST:
        dense = _pack_on_host(block)
    elif place.is_cupy:
        return _pack_on_gpu(block.written_out(), centre)
    else:
        ones = [place.full((block.n_rows, 1), 1.0)] if block.layout.intercept else []
        pieces = [*ones, *block.dense_pieces(), block.target()[:, None]]
        dense = place.xp.concat([place.float64(piece) for piece in pieces], axis=1)
    if centre is not None:
        dense -= centre
    return dense


def _pack_on_host(block: Block) -> Array:
    """Make one copy instead of two, in the memory order that is fastest."""
    layout, pieces = block.layout, block.written_out().dense_pieces()
    width, column = layout.n_dense, int(layout.intercept)
    by_row = width > _NARROW and any(map(_has_long_rows, pieces))
    dense = np.empty((block.n_rows, width), order="C" if by_row else "F")
    columns = dense.T
    if column:
        columns[0] = 1.0
    for piece in pieces:
        columns[column : (column := column + piece.shape[1])] = piece.T
    columns[column] = 0.0 if block.response is None else block.target()
    return dense


def _has_long_rows(piece: Array) -> bool:
    return piece.shape[1] > _NARROW and abs(piece.strides[0]) > abs(piece.strides[1])


def _pack_on_gpu(block: Block, centre: Array | None) -> Array:
    """Convert and centre in one trip. CuPy's kernels walk in C order, so the tile has it too."""
    xp, column = block.place.xp, int(block.layout.intercept)
    dense = xp.empty((block.n_rows, block.layout.n_dense), dtype=np.float64)
    if column:
        dense[:, 0] = 1.0
    for piece in (*block.dense_pieces(), block.target()[:, None]):
        own = slice(column, column := column + piece.shape[1])
        if centre is None:
            dense[:, own] = piece
        else:
            xp.subtract(piece, centre[own], out=dense[:, own])
    return dense
