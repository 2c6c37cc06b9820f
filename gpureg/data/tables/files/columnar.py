"""Parquet and Arrow files, whose columns come with their types."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpureg.backend.threads import thread_limit
from gpureg.data.tables.arrow import TEXT_TYPES, from_arrow, with_order_in_doubt
from gpureg.data.tables.containers import PandasRecord
from gpureg.data.tables.files.int96 import INT96_TIME, suspect_times, with_times_mended
from gpureg.data.tables.table import Column, Request, Table, read_table, without_its_order
from gpureg.errors import DataError, warn

_THREADED_ROWS = 10_000
# Text that cannot be read as codes is written out for this many rows at a time.
_TEXT_ROWS = 1 << 14


class ColumnarReader:
    """One file. A subclass gives `format`, `batch_cells`, `_describe` and `batches`."""

    format: str
    batch_cells: int
    advice = ""

    def __init__(self, path: str) -> None:
        self.path = path
        with self._opened() as source:
            schema, self.n_rows = self._describe(source)
            self._record = PandasRecord.of(schema)
        self.names, self.categorical = tuple(schema.names), self._record.categorical
        kinds = list(zip(self.names, schema.types, strict=True))
        others = [(name, kind) for name, kind in kinds if not pa.types.is_primitive(kind)]
        self._text = {name for name, kind in others if kind in TEXT_TYPES}
        self._decimals = {name for name, kind in others if pa.types.is_decimal(kind)}
        self._dictionaries = dictionaries_in(schema) if others else set()
        # Without Arrow's own schema in the file, a categorical's dictionary shows as plain text.
        self._dictionaries |= self._text.intersection(self.categorical)
        self.index_names = tuple(name for name in self.names if name in self._record.indexes)
        if len(set(self.names)) < len(self.names):
            raise DataError(f"{path} has more than one column with the same name.")
        if not self.names:
            raise DataError(f"{path} has no columns.")

    def _describe(self, source: Any) -> tuple[Any, int]:
        """Return the file's schema and its number of rows."""
        raise NotImplementedError

    @property
    def about_rows(self) -> int:
        return self.n_rows

    def memory_needed(self, request: Request) -> int:
        return 8 * self._cells_in_row(request.names) * self.n_rows

    def _batch_rows(self, names: Collection[str]) -> int:
        return max(self.batch_cells // self._cells_in_row(names), 2048)

    def _cells_in_row(self, names: Collection[str]) -> int:
        """Count in float64s. A decimal has two, and is converted by way of text."""
        return len(names) + 5 * len(self._decimals.intersection(names)) or 1

    def table(self, batch: Any, request: Request) -> Table:
        with self._explaining():
            return batch_table(batch, request, self._record, self._dictionaries)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with self._explaining(), pa.OSFile(os.fsencode(self.path)) as source:
            yield source

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = " ".join(str(error).split())[:300]
            raise DataError(f"Cannot read {self.path} as {self.format}: {reason}") from error


def dictionaries_in(schema: Any) -> set[str]:
    """Name the stored dictionaries, but for polars' Categoricals, which go by their text."""
    return {
        field.name
        for field in schema
        if pa.types.is_dictionary(field.type)
        and not any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ())
    }


def batch_table(
    batch: Any, request: Request, record: PandasRecord, dictionaries: Collection[str]
) -> Table:
    """Text comes as codes too, and only `dictionaries` were stored so."""

    def read(name: str, as_labels: bool) -> Column:
        declared = name in record.categorical
        # Parquet stores a categorical of numbers as plain numbers, and only says that it was one.
        if name in record.ordered and not (as_labels or pa.types.is_dictionary(batch[name].type)):
            warn(
                f"Column {name!r} was an ordered categorical, but Parquet keeps the order only of "
                f"text, so its levels are sorted. Write C({name}) to accept that, or "
                f"C({name}, levels=[...]) to give the order."
            )
        if declared and name not in dictionaries:
            return without_its_order(from_arrow(batch[name], name, as_labels=True))
        column = from_arrow(batch[name], name, as_labels, declared=declared)
        return with_order_in_doubt(column) if name in dictionaries else column

    return read_table(request, read, len(batch))


def gathered(batches: Iterable[Any], n_rows: int) -> Iterator[Any]:
    """Yield tables of up to `n_rows`, with their text as codes, from batches of any size."""
    held: list[Any] = []
    n_held = 0
    for batch in batches:
        for start in range(0, len(batch), n_rows):
            piece = _coded(batch.slice(start, n_rows))
            if n_held + len(piece) > n_rows:
                yield pa.Table.from_batches(held)
                held, n_held = [], 0
            held.append(piece)
            n_held += len(piece)
            if n_held == n_rows:
                yield pa.Table.from_batches(held)
                held, n_held = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _coded(batch: Any) -> Any:
    """Long labels compress to nothing in a file, and would fill the memory if written out."""
    columns = [
        column.cast(pa.large_string()).dictionary_encode() if column.type in TEXT_TYPES else column
        for column in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)


class ParquetReader(ColumnarReader):
    format, batch_cells = "Parquet", 1 << 22

    def _describe(self, source: Any) -> tuple[Any, int]:
        file = _parquet_file(source)
        schema, metadata = file.schema_arrow, file.metadata
        self._suspect = suspect_times(metadata) if INT96_TIME in schema.types else set()
        return schema, metadata.num_rows

    def batches(self, request: Request, *, whole: bool = False) -> Iterator[Any]:
        names = list(request.names or self.names[:1])
        how = {"columns": names, "use_threads": self.n_rows > _THREADED_ROWS and thread_limit() > 1}
        n_rows = self.n_rows if whole else self._batch_rows(names)
        text = self._text.intersection(names)
        with self._opened() as source:
            file = _parquet_file(source)
            spelled = _in_delta_encoding(file.metadata, text) if text else set()
            if coded := list(text - spelled):
                file = _parquet_file(source, metadata=file.metadata, read_dictionary=coded)
            if not self.n_rows or (whole and not spelled):
                yield file.read(**how)
            else:
                step = min(_TEXT_ROWS, n_rows) if spelled else n_rows
                yield from gathered(file.iter_batches(step, **how), n_rows)

    def table(self, batch: Any, request: Request) -> Table:
        for name in self._suspect.intersection(batch.schema.names):
            batch = with_times_mended(batch, name, self.path)
        return super().table(batch, request)


def _parquet_file(source: Any, metadata: Any = None, read_dictionary: Any = None) -> Any:
    return pq.ParquetFile(
        source,
        metadata=metadata,
        read_dictionary=read_dictionary,
        # By default PyArrow buffers whole row groups, several at a time.
        pre_buffer=False,
        buffer_size=1 << 16,
        # In nanoseconds, Spark's timestamps would wrap around outside the years 1677 to 2262.
        coerce_int96_timestamp_unit=INT96_TIME.unit,
        page_checksum_verification=True,
    )


def _in_delta_encoding(metadata: Any, names: set[str]) -> set[str]:
    """Return those of the columns that Arrow cannot read straight into a dictionary."""
    paths = ((at, metadata.schema.column(at).path) for at in range(metadata.num_columns))
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    return {
        name
        for at, name in paths
        if name in names
        and any("DELTA" in each for group in groups for each in group.column(at).encodings)
    }


class ArrowReader(ColumnarReader):
    """Also known as Feather. It is read a stored batch at a time."""

    format, batch_cells = "Arrow", 1 << 21

    def batches(self, request: Request, *, whole: bool = False) -> Iterator[Any]:
        names = list(request.names or self.names[:1])
        n_rows = sys.maxsize if whole else self._batch_rows(names)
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
