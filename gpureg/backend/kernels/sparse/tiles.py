"""Uncentred tiles that keep their sparse rows, for the exact products of refinement."""

from typing import NamedTuple

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.sparse.entries import ON_HOST, Entries
from gpureg.backend.kernels.sparse.on_cupy import ON_DEVICE
from gpureg.backend.kernels.sparse.parts import Parts
from gpureg.backend.kernels.tile import pack
from gpureg.backend.place import HOST, Array


class SparseTile(NamedTuple):
    """Does for a sparse block what a `Tile` does. Z has `size` columns."""

    parts: Parts
    dense: Array
    size: int
    entries: Entries

    @classmethod
    def scaled(cls, block: Block, units: Array) -> "SparseTile":
        """Return Z / `units`, with zeros in the rows that have no weight."""
        place, entries = block.place, ON_HOST if block.place is HOST else ON_DEVICE
        parts, used = Parts.of(block, entries), place.float64(block.row_weights() > 0)
        own_units, rows = parts.dense_rows(units), parts.rows
        dense = pack(parts.dense) * used[:, None] / place.xp.where(own_units > 0, own_units, 1.0)
        values = rows.values * used[rows.row_of_each()] / units[parts.span][rows.columns]
        return cls(parts, dense, len(units), entries).holding([dense, values])

    def arrays(self) -> list[Array]:
        return [self.dense, self.parts.rows.values]

    def holding(self, arrays: list[Array]) -> "SparseTile":
        parts = self.parts._replace(rows=self.parts.rows.holding(arrays[1]))
        return self._replace(parts=parts, dense=arrays[0])

    def times(self, matrix: Array) -> Array:
        sparse = self.entries.times(self.parts.rows, matrix[self.parts.span])
        return sparse + self.dense @ self.parts.dense_rows(matrix)

    def transposed_times(self, matrix: Array) -> Array:
        sparse = self.entries.transposed_times(self.parts.rows, matrix)
        return self.parts.merged(sparse, self.dense.mT @ matrix, None, self.size)
