"""CSV files. Arrow splits and converts the cells, and each column's type is decided here.

Arrow's own types come from the first block alone. Here the first rows give only a guess, under
which a clean file is converted as it is split. If any cell disagrees, the rest is read as text.
"""

from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gpureg.backend.threads import thread_limit
from gpureg.data.csv_options import ADVICE, CsvFile
from gpureg.data.tables.arrow import from_arrow
from gpureg.data.tables.files.ahead import read_ahead
from gpureg.data.tables.files.csv import layout as csv_layout
from gpureg.data.tables.files.csv.cells import TEXT, ColumnsSoFar, CsvCells, labels_in
from gpureg.data.tables.files.formats import codec_of, unpacked
from gpureg.data.tables.levels import NUMBER
from gpureg.data.tables.table import Column, Request, Table, read_table
from gpureg.errors import DataError

# Arrow gives a thread one block at a time, and its stream reads up to 32 of them ahead.
_BLOCK_BYTES = 1 << 20
# The most text in a batch. Its columns take up to half as much.
_SLAB_BYTES = 1 << 25
_NO_HEADER = (
    " The first line holds numbers, so the file may have no header. It needs one, which Spark "
    "writes with header=True."
)


class CsvReader:
    """One file. `seen` is shared by the files of a glob, so that they agree on the types."""

    index_names = ()
    n_rows = None

    def __init__(self, path: str, options: CsvFile, seen: ColumnsSoFar) -> None:
        self.path, self._options = path, options
        self._layout = layout = csv_layout.find_layout(path, options)
        self._cells = CsvCells(path, options, layout, seen)
        self._irregular: set[tuple[str, ...]] = set()
        self.advice = _NO_HEADER + ADVICE if any(map(NUMBER.fullmatch, layout.header)) else ADVICE
        self._headings = [name or f"\0{at}" for at, name in enumerate(layout.header)]
        self._positions: dict[str, int] = {}
        for position, name in enumerate(layout.header):
            if name and self._positions.setdefault(name, position) != position:
                raise DataError(f"{path} has more than one column named {name!r}.{self.advice}")
        self.names = tuple(self._positions)
        if not self.names:
            raise DataError(f"The header of {path} names no column.{ADVICE}")

    @property
    def about_rows(self) -> int:
        return int(self._survey.n_lines)

    def memory_needed(self, request: Request) -> int:
        return int(self._row_bytes(self._types(request)) * self._survey.n_lines)

    def _types(self, request: Request) -> dict[str, Any]:
        return {
            name: TEXT if name in request.labels else self._cells.guess(name, self._positions[name])
            for name in request.names or self.names[:1]
        }

    def _row_bytes(self, types: dict[str, Any]) -> int:
        """Text that is converted later has an offset, its digits, and copies of both meanwhile."""
        return 8 * len(types) + 40 * list(types.values()).count(pa.string())

    def batches(self, request: Request, *, whole: bool = False) -> Iterator[Any]:
        """Yield Arrow tables with a column for each of the request's names, or one for all rows.

        Rows whose cells are all empty are left out, unless `every_row` is wanted.
        """
        types = self._types(request)
        names = tuple(types)
        # Under this type, Arrow refuses any value after the separator that ends a row.
        trailing = {self._headings[-1]: pa.null()} if self._layout.trails else {}
        n_given = 0
        if names not in self._irregular:
            with suppress(pa.ArrowInvalid):
                for batch in self._read(types | trailing, whole=whole):
                    batch = batch.select(names) if trailing else batch
                    if not request.every_row and self._may_have_empty_rows(batch):
                        break
                    yield batch
                    n_given += len(batch)
                else:
                    return
        self._irregular.add(names)
        rest = self._as_text(names, n_given, request.every_row)
        yield from [pa.concat_tables(rest)] if whole else rest

    def _may_have_empty_rows(self, batch: Any) -> bool:
        if any(not each.null_count and pa.types.is_primitive(each.type) for each in batch.columns):
            return False
        empty = np.ones(len(batch), dtype=bool)
        for cells in batch.columns:
            if pa.types.is_primitive(cells.type):
                empty &= np.isnan(from_arrow(cells, "", as_labels=False).array)
            else:
                column = labels_in(cells)
                empty &= np.array([not text.strip() for text in (*column.levels, "")])[column.codes]
            if not empty.any():
                return False
        return bool(empty.any())

    def _as_text(self, names: tuple[str, ...], n_given: int, every_row: bool) -> Iterator[Any]:
        """Yield the rows after the first `n_given`. All columns are read, to find empty rows."""
        import pyarrow.compute as pc

        ragged = []

        def judge(row: Any) -> str:
            if row.text.replace(self._layout.separator, "").strip():
                ragged.append(row)
            return "error" if ragged else "skip"

        def is_filled(cells: Any) -> Any:
            # Here a null is a bare NA.
            return pc.match_substring_regex(cells, r"\S").fill_null(True)

        every = self._headings if self._layout.trails else self.names
        types = dict.fromkeys(every, pa.binary()) | dict.fromkeys(names, pa.string())
        try:
            for batch in self._read(types, judge=judge):
                batch, n_given = batch.slice(min(n_given, len(batch))), max(n_given - len(batch), 0)
                if self._layout.trails and pc.any(is_filled(batch[every[-1]])).as_py():
                    raise DataError(
                        f"The rows of {self.path} have one cell more than the header, and the "
                        f"last is not always empty. {csv_layout.ROW_NAMES}"
                    )
                filled = every_row
                for cells in batch.columns:
                    if filled is True or (filled is not False and pc.all(filled).as_py()):
                        break
                    filled = pc.or_(filled, is_filled(cells))
                else:
                    batch = batch.select(names).filter(filled)
                yield batch.select(names)
        except pa.ArrowInvalid as error:
            if ragged:
                row = ragged[0].text, ragged[0].actual_columns
                raise csv_layout.ragged_line(self.path, self._options, self._layout, *row) from None
            long_row = "a row is past the limit of 1 MB. Load the file as a data frame."
            reason = long_row if "straddl" in str(error) else str(error)[:300]
            raise DataError(f"Cannot read {self.path}: {reason}") from error

    def _read(
        self, types: dict[str, Any], *, whole: bool = False, judge: Any = None
    ) -> Iterator[Any]:
        """Yield the columns in `types`. `judge` decides on rows with the wrong number of cells."""
        layout, options = self._layout, self._options
        if not layout.has_more:
            yield pa.schema(types).empty_table()
            return
        size, n_lines, has_line_breaks = self._survey
        # Short cells take several times as much room as columns as they do as text.
        growth = max(2 * self._row_bytes(types) * n_lines / size, 1)
        slab_bytes = max(min(int(_SLAB_BYTES / growth), size + 1), layout.least_block)
        block_bytes = min(_SLAB_BYTES // 2, slab_bytes) if whole else _BLOCK_BYTES
        reading = pyarrow.csv.ReadOptions(
            use_threads=not judge and size > _SLAB_BYTES // 4 and thread_limit() > 1,
            block_size=max(block_bytes, layout.least_block),
            skip_rows=layout.n_lines_above,
            column_names=self._headings,
            encoding="utf8" if options.is_utf8 else options.encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            escape_char=options.escape or False,
            newlines_in_values=has_line_breaks,
            # In a file of one column, an empty line is a missing value.
            ignore_empty_lines=len(layout.header) > 1,
            invalid_row_handler=judge,
        )
        nulls = {"NA"} if layout.quotes_text else set()
        converting = pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=list(nulls if judge else nulls | options.missing),
            strings_can_be_null=layout.quotes_text,
            quoted_strings_can_be_null=not layout.quotes_text,
        )
        how = reading, parsing, converting
        # Arrow unpacks ahead of its parser without limit.
        if whole and not (codec_of(self.path) and size > _SLAB_BYTES):
            with csv_layout.explaining(self.path, options):
                yield pyarrow.csv.read_csv(unpacked(self.path), *how)
            return
        if options.is_utf8 and not judge and not has_line_breaks:
            pieces = self._by_slabs(slab_bytes, *how)
        else:
            pieces = self._by_blocks(slab_bytes, *how)
        with csv_layout.explaining(self.path, options):
            yield from [pa.concat_tables(pieces)] if whole else pieces

    def _by_slabs(self, size: int, reading: Any, parsing: Any, converting: Any) -> Iterator[Any]:
        """Read on all threads, where Arrow's own stream uses one."""
        reading.block_size = max(_BLOCK_BYTES, self._layout.least_block)
        for slab in read_ahead(_slabs(self.path, reading.block_size, size)):
            yield pyarrow.csv.read_csv(pa.BufferReader(slab), reading, parsing, converting)
            reading.skip_rows = 0

    def _by_blocks(self, size: int, reading: Any, parsing: Any, converting: Any) -> Iterator[Any]:
        reading.block_size = max(_BLOCK_BYTES, self._layout.least_block)
        with pyarrow.csv.open_csv(unpacked(self.path), reading, parsing, converting) as stream:
            while blocks := list(islice(stream, max(size // 2 // reading.block_size, 1))):
                yield pa.Table.from_batches(blocks)
            yield pa.Table.from_batches([], stream.schema)

    @cached_property
    def _survey(self) -> csv_layout.Survey:
        return csv_layout.survey(self.path, self._options, self._layout)

    def table(self, batch: Any, request: Request) -> Table:
        def read(name: str, as_labels: bool) -> Column:
            return self._cells.column(batch[name], name, as_labels)

        return read_table(request, read, len(batch))


def _slabs(path: str, first_size: int, size: int) -> Generator[Any, None, None]:
    """Yield a file's bytes in pieces that end at line ends. The first is a quick sample.

    Two buffers take turns, so a piece stays as it is while the next one is read.
    """
    with csv_layout.bytes_of(path) as file:
        text, other, kept = bytearray(min(first_size, size)), bytearray(), 0
        while count := file.readinto(memoryview(text)[kept:]):
            stop = kept + count
            cut = (text.rfind(b"\n", 0, stop) + 1) or (text.rfind(b"\r", 0, stop) + 1)
            rest, kept = text[cut:stop], stop - cut
            if cut:
                yield memoryview(text)[:cut]
                text, other = other, text
            if len(text) < max(size, 2 * kept):
                text = bytearray(max(size, 2 * kept))
            text[:kept] = rest
        if kept:
            yield memoryview(text)[:kept]
