"""Rows that come from a pipe, and tables that go to one or to a file."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gpureg.data.tables.files.formats import codec_of, format_of, suffix_of
from gpureg.errors import DataError, FormulaError
from gpureg.report.export import csv_text
from gpureg.storage.files import replacing_packed


@contextmanager
def pipe_as_file(options: Namespace) -> Iterator[None]:
    """If the data is a pipe, put a temporary copy in its place, since rows are read repeatedly."""
    name = getattr(options, "data", "")
    if name != "-" and (not os.path.exists(name) or os.path.isfile(name) or os.path.isdir(name)):
        yield
        return
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory(prefix="gpureg-") as folder:
        options.data = os.path.join(folder, os.path.basename(name))
        with ExitStack() as stack, open(options.data, "wb") as copy:
            pipe = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            shutil.copyfileobj(pipe, copy)
        try:
            yield
        except (DataError, FormulaError) as error:
            shown = "standard input" if name == "-" else name
            raise DataError(str(error).replace(options.data, shown)) from error


def write_tables(parts: Iterator[dict[str, Any]], path: str | None) -> None:
    """Write tables of numbers as one, in the format that `path` names, or print it as CSV."""
    format = format_of(path) if path else "CSV"
    if path and format != "CSV" and codec_of(path):
        raise DataError(f"Cannot write {path}: {format} files are not compressed as a whole.")
    tables = map(_arrow_table, parts)
    first = next(tables)
    with ExitStack() as stack:
        file = stack.enter_context(replacing_packed(path)) if path else sys.stdout.buffer
        writer = stack.enter_context(_writer(file, first.schema, format, suffix_of(path or "")))
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _arrow_table(columns: dict[str, Any]) -> Any:
    """Arrow's own conversion from NumPy would import pandas."""
    import pyarrow as pa

    def viewed(values: Any) -> Any:
        buffer = pa.py_buffer(np.ascontiguousarray(values, dtype=np.float64))
        return pa.Array.from_buffers(pa.float64(), len(values), [None, buffer])

    return pa.Table.from_arrays(list(map(viewed, columns.values())), list(columns))


def _writer(file: Any, schema: Any, format: str, suffix: str) -> Any:
    import pyarrow as pa
    import pyarrow.csv

    if format == "Parquet":
        import pyarrow.parquet

        return pyarrow.parquet.ParquetWriter(file, schema)
    if format == "Arrow":
        return (pa.ipc.new_stream if suffix == ".arrows" else pa.ipc.new_file)(file, schema)
    separator = "\t" if suffix in (".tsv", ".tab") else ","
    # Arrow would put every name in quotes.
    file.write(f"{separator.join(map(csv_text, schema.names))}\n".encode())
    style = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    return pyarrow.csv.CSVWriter(file, schema, write_options=style)
