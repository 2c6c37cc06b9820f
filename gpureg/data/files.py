"""A path, glob or folder of files as a table. A small one is read once, and a large one streams."""

import os
from collections.abc import Generator, Iterator
from typing import Any

from gpureg.data.csv_options import ADVICE, CsvFile
from gpureg.data.folders import PARQUET, folder_columns, matching_paths
from gpureg.data.series import as_column, repeated
from gpureg.data.sources import InMemory, Source, Stream, read_ahead
from gpureg.data.stacking import streamed
from gpureg.data.suspect_text import refuse_text
from gpureg.data.table import (
    Column,
    Labels,
    Request,
    Table,
    TableInput,
    is_blank,
    read_table,
    shown,
)
from gpureg.errors import DataError, listed

# Files whose columns take less memory than this are kept, so that later passes are quick.
KEEP_BYTES = 160 << 20

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".zip", ".json", ".feather", ".dta", ".sav", ".rds")


def file_input(data: str | os.PathLike[str] | CsvFile) -> TableInput:
    options = data if isinstance(data, CsvFile) else CsvFile(os.fspath(data))
    paths = matching_paths(options.path)
    stamps = [_stamp(path) for path in paths]
    kinds: dict[str, str] = {}
    readers = [_reader(path, options, kinds) for path in paths]
    first = readers[0]
    for reader in readers:
        if differing := (set(reader.names) ^ set(first.names)) - {
            *reader.index_names,
            *first.index_names,
        }:
            raise DataError(
                f"{reader.path} does not have the columns of {first.path}: they differ in "
                f"{listed(sorted(differing))}."
            )

    is_text: dict[str, bool] = {}
    # Some writers keep the partitioning columns in the files too.
    named = {k: v for k, v in folder_columns(options.path, paths).items() if k not in first.names}

    def check_unchanged() -> None:
        for path, stamp in zip(paths, stamps, strict=True):
            if _stamp(path) != stamp:
                raise DataError(f"{path} has changed since it was first read. Fit again.")

    def open_tables(request: Request) -> Source:
        kept = sum(reader.memory_needed(len(request.names)) for reader in readers) <= KEEP_BYTES

        def each_batch(own: Request) -> Generator[Table, None, None]:
            check_unchanged()
            columns, labels = (tuple(n for n in names if n not in named) for names in own[:2])
            stored = own._replace(columns=columns, labels=labels)
            for number, reader in enumerate(readers):
                for batch in reader.batches(stored, whole=kept):
                    table = _with_constants(reader.table(batch, stored), own, named, number)
                    alone = kept and len(readers) == 1
                    yield table if alone else _like_earlier(table, is_text, reader.path)
            check_unchanged()

        if not kept:
            return streamed(request, lambda own: read_ahead(each_batch(own)))
        tables = list(streamed(request, each_batch).parts())

        def again() -> Iterator[Table]:
            check_unchanged()
            return iter(tables)

        return InMemory(tables[0], check_unchanged) if len(tables) == 1 else Stream(again)

    is_csv = not all(path.lower().endswith(PARQUET) for path in paths)
    n_rows = None if is_csv else sum(reader.n_rows for reader in readers)
    return TableInput(
        (*first.names, *named),
        open_tables,
        n_rows,
        advice=ADVICE if is_csv else "",
        index_names=first.index_names,
    )


def _with_constants(
    table: Table, request: Request, named: dict[str, list[Any]], file: int
) -> Table:
    """Add the columns that have one value in each file."""
    if not named:
        return table

    def read(name: str, as_labels: bool) -> Column:
        if name in named:
            return repeated(as_column([named[name][file]], name, as_labels), table.n_rows)
        return table.labels[name] if as_labels else table.columns[name]

    return read_table(request, read, table.n_rows)


def _like_earlier(table: Table, is_text: dict[str, bool], path: str) -> Table:
    """Check that each column holds text or numbers as it did in earlier batches."""
    for name, column in table.columns.items():
        now = isinstance(column, Labels)
        if (
            is_text.get(name) is not now
            and not is_blank(column)
            and is_text.setdefault(name, now) != now
        ):
            if isinstance(column, Labels):
                raise refuse_text(f"In {path}: {shown(name)}", column)
            raise DataError(f"In {path}: {shown(name)} holds numbers, and earlier rows hold text.")
    return table


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _reader(path: str, options: CsvFile, kinds: dict[str, str]) -> Any:
    if path.lower().endswith(_OTHER_FORMATS):
        raise DataError(
            f"{path} is neither CSV nor Parquet. Save it as one, or load it as a data frame."
        )
    if path.lower().endswith(PARQUET):
        from gpureg.data.parquet import ParquetReader

        return ParquetReader(path)
    from gpureg.data.csv_reader import CsvReader

    return CsvReader(path, options, kinds)
