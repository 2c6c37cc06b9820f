"""The blocks that Arrow parses, joined into batches of many rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa


def joined(blocks: Iterable[Any], n_rows: int, n_bytes: float) -> Iterator[Any]:
    """Yield tables of up to `n_rows` and about `n_bytes`. A block is never cut.

    Null floats become NaN.
    """
    batch = None
    for block in blocks:
        if batch and not batch.has_room(len(block), n_bytes):
            yield batch.taken()
            batch = None
        batch = batch or _Batch(block.schema, max(n_rows, len(block)))
        batch.add(block)
    if batch:
        yield batch.taken()


class _Batch:
    """Floats go to their places as each block comes, so that its memory is used again.

    Joining them afterwards would touch twice as much fresh memory, while the parser stands idle.
    """

    def __init__(self, schema: Any, most_rows: int) -> None:
        self._names, self._most_rows = schema.names, most_rows
        self._floats = [field.name for field in schema if field.type == pa.float64()]
        self._others = [field.name for field in schema if field.type != pa.float64()]
        memory = pa.allocate_buffer(8 * len(self._floats) * most_rows)
        self._matrix = np.frombuffer(memory).reshape(len(self._floats), most_rows)
        self._held: list[Any] = []
        self._n_rows = self._n_bytes = 0

    def has_room(self, n_rows: int, n_bytes: float) -> bool:
        return self._n_rows + n_rows <= self._most_rows and self._n_bytes < n_bytes

    def add(self, block: Any) -> None:
        self._held.append(block.select(self._others))
        self._n_bytes += block.get_total_buffer_size()
        at, self._n_rows = self._n_rows, self._n_rows + len(block)
        for part in block.select(self._floats).to_batches() if self._floats else ():
            if len(part):
                values = part.to_tensor(null_to_nan=True, row_major=False).to_numpy()
                self._matrix[:, at : (at := at + len(part))] = values.T

    def taken(self) -> Any:
        """Return the table, and let go of its memory."""
        columns = dict(zip(self._others, pa.concat_tables(self._held).columns, strict=True))
        for name, row in zip(self._floats, self._matrix, strict=True):
            columns[name] = pa.Array.from_buffers(
                pa.float64(), self._n_rows, [None, pa.py_buffer(row)]
            )
        del self._held, self._matrix
        return pa.Table.from_arrays([columns[name] for name in self._names], self._names)
