"""A path, glob or folder of files as a table. A small one is read once, and a large one streams."""

import os
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from gpureg.data.csv_options import CsvFile
from gpureg.data.tables.files.folders import folder_columns, matching_paths
from gpureg.data.tables.files.formats import EmptyFileError, format_of
from gpureg.data.tables.files.gaps import Gaps
from gpureg.data.tables.files.keeping import Parsed, Tables
from gpureg.data.tables.files.room import fits_in_memory
from gpureg.data.tables.frames import as_column, repeated, streamed
from gpureg.data.tables.suspect_text import first_word, refuse_text, why_not_numbers
from gpureg.data.tables.table import (
    Column,
    InMemory,
    Labels,
    Request,
    Source,
    Stream,
    Table,
    TableInput,
    is_blank,
    read_table,
    shown,
    without_its_order,
)
from gpureg.errors import DataError, listed
from gpureg.formula.text import excerpt

if TYPE_CHECKING:
    from gpureg.data.tables.files.csv.cells import ColumnsSoFar

# Files whose columns take less memory than this are read whole, and stay with the result.
KEEP_BYTES = 160 << 20


class _LateTextError(DataError):
    """The column called `name` holds numbers in one part, and likely labels in another."""

    name: str


def file_input(data: str | os.PathLike[str] | CsvFile) -> TableInput:
    # Here, since it loads Arrow.
    from gpureg.data.tables.files.csv.cells import ColumnsSoFar

    options = data if isinstance(data, CsvFile) else CsvFile(os.fsdecode(data))
    stamps = {path: _stamp(path) for path in matching_paths(options.path)}
    seen = ColumnsSoFar()
    readers = _readers(list(stamps), options, seen)
    first = readers[0]
    is_text: dict[str, bool] = {}
    large: dict[Any, Parsed] = {}
    keys = folder_columns(options, [reader.path for reader in readers])
    # Some writers keep the partitioning columns in the files too.
    named = {name: values for name, values in keys.items() if name not in first.names}
    categorical = getattr(first, "categorical", ())

    def check_unchanged() -> None:
        for path, stamp in stamps.items():
            if _stamp(path) != stamp:
                raise DataError(f"{path} has changed since it was first read. Fit again.")

    def parse(stored: Request, *, whole: bool = False) -> Tables:
        check_unchanged()
        for number, reader in enumerate(readers):
            for batch in reader.batches(stored.without(named), whole=whole):
                table = reader.table(batch, stored.without(named))
                if options.na and format_of(reader.path) != "CSV":
                    table = _without(table, Gaps(options))
                table = _with_constants(table, stored, named, number, categorical)
                alone = whole and len(readers) == 1
                yield table if alone else _like_earlier(table, is_text, reader.path)
        check_unchanged()
        seen.check_na()

    def open_tables(request: Request) -> Source[Table]:
        own = request.without(request.extras)
        stored = own.without(named)
        for reader in readers:
            if absent := set(stored.names) - set(reader.names):
                raise DataError(f"{reader.path} lacks the column {listed(sorted(absent))}.")
        size = sum(reader.memory_needed(stored) for reader in readers)
        if size > KEEP_BYTES or not fits_in_memory(size):
            n_rows = sum(reader.about_rows for reader in readers)
            key = own.columns, own.labels, own.every_row
            if key not in large:
                n_bytes = n_rows * (8 * len(own.columns) + 4 * len(own.labels))
                large[key] = Parsed(lambda: parse(own), check_unchanged, n_bytes)
            return large[key].stream(streamed(request, lambda _: large[key].tables()), n_rows)
        try:
            tables = list(streamed(request, lambda _: parse(own, whole=True)).parts())
        except _LateTextError as error:
            if seen.kinds.get(error.name) != "typed":
                raise
            # The column is text, as it would have been with the files in another order.
            seen.kinds[error.name] = "text"
            del is_text[error.name]
            return open_tables(request)

        def again() -> Iterator[Table]:
            check_unchanged()
            return iter(tables)

        return InMemory(tables[0], check_unchanged) if len(tables) == 1 else Stream(again)

    counts = [reader.n_rows for reader in readers]
    names, n_rows = (*first.names, *named), None if None in counts else sum(counts)
    return TableInput(
        names,
        open_tables,
        n_rows,
        advice=first.advice,
        index_names=first.index_names,
        is_text=n_rows is None,
    )


def _without(table: Table, gaps: Gaps) -> Table:
    def blanked(columns: Any) -> dict[str, Any]:
        return {name: gaps.blanked(column) for name, column in columns.items()}

    return table._replace(columns=blanked(table.columns), labels=blanked(table.labels))


def _with_constants(
    table: Table,
    request: Request,
    named: dict[str, list[Any]],
    file: int,
    categorical: Collection[str],
) -> Table:
    """Add the columns that have one value in each file."""
    if not named:
        return table

    def read(name: str, as_labels: bool) -> Column:
        if name not in named:
            return table.read(name, as_labels)
        column = as_column([named[name][file]], name, as_labels or name in categorical)
        return repeated(without_its_order(column) if name in categorical else column, table.n_rows)

    return read_table(request, read, table.n_rows)


def _like_earlier(table: Table, is_text: dict[str, bool], path: str) -> Table:
    """Check that each column holds text or numbers as it did in earlier batches."""
    for name, column in table.columns.items():
        now = isinstance(column, Labels)
        if is_text.get(name) is now or is_blank(column):
            continue
        if is_text.setdefault(name, now) != now:
            where = f"In {path}: {shown(name)}"
            if not isinstance(column, Labels):
                message = f"{where} holds numbers, and earlier rows hold text."
            elif why_not_numbers(list(map(str, column.levels))):
                raise refuse_text(where, column)
            else:
                stray = excerpt(first_word(column))
                message = f"{where} holds numbers in earlier rows, and then the text {stray!r}."
                if column.trimmed:
                    message += f" If that means missing, pass gr.csv(path, na={stray!r}) or --na."
                message += f" For a factor, write C({name})."
            error = _LateTextError(message)
            error.name = name
            raise error
    return table


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _readers(paths: list[str], options: CsvFile, seen: "ColumnsSoFar") -> list[Any]:
    """Open files that must have the same columns. Spark leaves an empty one for an empty part."""
    readers: list[Any] = []
    for path in paths:
        try:
            readers.append(reader := _reader(path, options, seen))
        except EmptyFileError:
            if readers or path != paths[-1]:
                continue
            raise
        first = readers[0]
        indexes = {*reader.index_names, *first.index_names}
        if differing := (set(reader.names) ^ set(first.names)) - indexes:
            raise DataError(
                f"{path} does not have the columns of {first.path}: they differ in "
                f"{listed(sorted(differing))}.{reader.advice}"
            )
    return readers


def _reader(path: str, options: CsvFile, seen: "ColumnsSoFar") -> Any:
    """The readers are imported here, since they load Arrow."""
    format = format_of(path)
    if format == "CSV":
        from gpureg.data.tables.files.csv.reader import CsvReader

        return CsvReader(path, options, seen)
    from gpureg.data.tables.files.columnar import ArrowReader, ParquetReader

    return ParquetReader(path) if format == "Parquet" else ArrowReader(path)
