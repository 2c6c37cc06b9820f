"""What the readers of Parquet and Arrow files share: their columns come with types."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from gpureg.data.tables.arrow import TEXT_TYPES, from_arrow
from gpureg.data.tables.containers import PandasRecord
from gpureg.data.tables.table import Column, Numbers, Request, Table, labels_of, read_table
from gpureg.errors import DataError, warn


class ColumnarReader:
    """One file. A subclass gives `format`, `_describe` and `batches`."""

    format: str
    advice = ""

    def __init__(self, path: str) -> None:
        self.path = path
        with self._opened() as source:
            schema, self.n_rows = self._describe(source)
            self.names = tuple(schema.names)
            self._record = PandasRecord.of(schema)
        self.index_names = tuple(name for name in self.names if name in self._record.indexes)
        if len(set(self.names)) < len(self.names):
            raise DataError(f"{path} has more than one column with the same name.")
        if not self.names:
            raise DataError(f"{path} has no columns.")
        self._decimals = {field.name for field in schema if pa.types.is_decimal(field.type)}

    def _describe(self, source: Any) -> tuple[Any, int]:
        """Return the file's schema and its number of rows."""
        raise NotImplementedError

    def memory_needed(self, request: Request) -> int:
        return 8 * self._cells_in_row(request.names) * self.n_rows

    def _cells_in_row(self, names: Iterable[str]) -> int:
        """Count in float64s. A decimal has two, and is converted by way of text."""
        return sum(6 if name in self._decimals else 1 for name in names) or 1

    def table(self, batch: Any, request: Request) -> Table:
        with self._explaining():
            return batch_table(batch, request, self._record)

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


def batch_table(batch: Any, request: Request, record: PandasRecord) -> Table:
    def read(name: str, as_labels: bool) -> Column:
        declared = name in record.categorical
        # Parquet stores a categorical of numbers as plain numbers, and only says that it was one.
        if name in record.ordered and not (as_labels or pa.types.is_dictionary(batch[name].type)):
            warn(
                f"Column {name!r} was an ordered categorical, but Parquet keeps the order only of "
                f"text, so its levels are sorted. Write C({name}) to accept that, or "
                f"C({name}, levels=[...]) to give the order."
            )
        column = from_arrow(batch[name], name, as_labels or declared, declared=declared)
        return labels_of(column) if declared and isinstance(column, Numbers) else column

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
