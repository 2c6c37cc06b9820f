"""Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpureg.backend.threads import thread_limit
from gpureg.data.arrow import from_arrow
from gpureg.data.table import Column, Request, Table, read_table
from gpureg.errors import DataError

_BATCH_CELLS = 1 << 22
_THREADED_ROWS = 10_000


class ParquetReader:
    def __init__(self, path: str) -> None:
        self.path = path
        with self._opened() as file:
            schema, self.n_rows = file.schema_arrow, file.metadata.num_rows
        described = schema.pandas_metadata or {}
        # pandas stores its index as columns, which a dot in a formula must not take.
        self.names = tuple(schema.names)
        self.index_names = tuple(
            name for name in self.names if name in described.get("index_columns", ())
        )
        if len(set(self.names)) < len(self.names):
            raise DataError(f"{path} has more than one column with the same name.")
        self._declared = {
            each["name"]
            for each in described.get("columns", ())
            if each["pandas_type"] == "categorical"
        }
        self._text = [
            field.name for field in schema if field.type in (pa.string(), pa.large_string())
        ]

    def memory_needed(self, n_columns: int) -> int:
        return 8 * n_columns * self.n_rows

    def batches(self, request: Request, *, whole: bool = False) -> Iterator[Any]:
        names = list(request.names or self.names[:1])
        how = {"columns": names, "use_threads": self.n_rows > _THREADED_ROWS and thread_limit() > 1}
        with self._opened(read_dictionary=[name for name in names if name in self._text]) as file:
            if whole or not self.n_rows:
                yield file.read(**how)
                return
            for batch in file.iter_batches(max(_BATCH_CELLS // len(names), 2048), **how):
                yield pa.Table.from_batches([batch])

    def table(self, batch: Any, request: Request) -> Table:
        def read(name: str, as_labels: bool) -> Column:
            return from_arrow(batch[name], name, as_labels, declared=name in self._declared)

        return read_table(request, read, len(batch))

    @contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        try:
            # By default PyArrow buffers whole row groups, several at a time.
            with pa.OSFile(self.path) as source:
                yield pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 16, **options)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"Cannot read {self.path} as Parquet: {error}") from error
