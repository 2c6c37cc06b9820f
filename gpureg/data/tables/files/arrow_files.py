"""Arrow files, also known as Feather. They are read a stored batch at a time."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from gpureg.backend.threads import thread_limit
from gpureg.data.tables.files.columnar import ColumnarReader, gathered
from gpureg.data.tables.table import Request

_BATCH_CELLS = 1 << 21


class ArrowReader(ColumnarReader):
    format = "Arrow"

    def batches(self, request: Request, *, whole: bool = False) -> Iterator[Any]:
        names = list(request.names or self.names[:1])
        n_rows = sys.maxsize if whole else max(_BATCH_CELLS // self._cells_in_row(names), 2048)
        with self._opened() as source:
            if self.n_rows:
                yield from gathered(self._stored(source, names), n_rows)
            else:
                yield self._schema.empty_table()

    def _describe(self, source: Any) -> tuple[Any, int]:
        # Arrow's streams go by the same names as its files.
        self._is_file = source.read_at(6, 0) == b"ARROW1"
        if source.read_at(4, 0) == b"FEA1":
            raise ValueError("it is in version 1 of Feather. Save it in version 2.")
        self._schema = self._reader(source, []).schema
        # No header gives the number of rows, so a column that is quick to unpack is counted.
        plain = [field.name for field in self._schema if pa.types.is_primitive(field.type)]
        return self._schema, sum(map(len, self._stored(source, plain[:1] or self._schema.names)))

    def _stored(self, source: Any, names: list[str]) -> Iterator[Any]:
        """Yield these columns of each batch in the file."""
        wanted = set(names)
        fields = [at for at, name in enumerate(self._schema.names) if name in wanted]
        stored = self._reader(source, fields)
        if self._is_file:
            stored = map(stored.get_batch, range(stored.num_record_batches))
        for batch in stored:
            # Arrow takes a file's offsets and codes on trust.
            batch.validate(full=True)
            yield batch

    def _reader(self, source: Any, fields: list[int]) -> Any:
        source.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=thread_limit() > 1)
        return (pa.ipc.open_file if self._is_file else pa.ipc.open_stream)(source, options=options)
