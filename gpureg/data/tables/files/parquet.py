"""Parquet files."""

from collections.abc import Iterator
from typing import Any

import pyarrow.parquet as pq

from gpureg.backend.threads import thread_limit
from gpureg.data.tables.arrow import TEXT_TYPES
from gpureg.data.tables.files.columnar import ColumnarReader, gathered
from gpureg.data.tables.table import Request

_BATCH_CELLS = 1 << 22
_THREADED_ROWS = 10_000
# Text that cannot be read as codes is written out for this many rows at a time.
_TEXT_ROWS = 1 << 14


class ParquetReader(ColumnarReader):
    format = "Parquet"

    def _describe(self, source: Any) -> tuple[Any, int]:
        file = _parquet_file(source)
        schema = file.schema_arrow
        self._text = {field.name for field in schema if field.type in TEXT_TYPES}
        return schema, file.metadata.num_rows

    def batches(self, request: Request, *, whole: bool = False) -> Iterator[Any]:
        names = list(request.names or self.names[:1])
        how = {"columns": names, "use_threads": self.n_rows > _THREADED_ROWS and thread_limit() > 1}
        n_rows = self.n_rows if whole else max(_BATCH_CELLS // self._cells_in_row(names), 2048)
        text = self._text.intersection(names)
        with self._opened() as source:
            metadata = pq.read_metadata(source)
            spelled = _in_delta_encoding(metadata, text)
            file = _parquet_file(source, metadata=metadata, read_dictionary=list(text - spelled))
            if not self.n_rows or (whole and not spelled):
                yield file.read(**how)
            else:
                step = min(_TEXT_ROWS, n_rows) if spelled else n_rows
                yield from gathered(file.iter_batches(step, **how), n_rows)


def _parquet_file(source: Any, metadata: Any = None, read_dictionary: Any = None) -> Any:
    return pq.ParquetFile(
        source,
        metadata=metadata,
        read_dictionary=read_dictionary,
        # By default PyArrow buffers whole row groups, several at a time.
        pre_buffer=False,
        buffer_size=1 << 16,
        # In nanoseconds, Spark's timestamps would wrap around outside the years 1677 to 2262.
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )


def _in_delta_encoding(metadata: Any, names: set[str]) -> set[str]:
    """Return those of the columns that Arrow cannot read straight into a dictionary."""
    if not names:
        return names
    paths = ((at, metadata.schema.column(at).path) for at in range(metadata.num_columns))
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    return {
        name
        for at, name in paths
        if name in names
        and any("DELTA" in each for group in groups for each in group.column(at).encodings)
    }
