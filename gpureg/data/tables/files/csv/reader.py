"""CSV files. Arrow splits and converts the cells, and each column's type is decided here.

Arrow's own types come from the first block alone. Here the first rows give only a guess, under
which a clean file is converted as it is split. If any cell disagrees, the rest is read as text.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gpureg.backend.threads import thread_limit
from gpureg.data.csv_options import ADVICE, CsvFile
from gpureg.data.tables.arrow import from_arrow
from gpureg.data.tables.files.ahead import mapped_ahead
from gpureg.data.tables.files.csv.cells import DIGITS, TEXT, ColumnsSoFar, CsvCells, labels_in
from gpureg.data.tables.files.csv.joining import joined
from gpureg.data.tables.files.csv.layout import ROW_NAMES, explaining, find_layout
from gpureg.data.tables.files.csv.survey import LineBreaksError, Survey, measure, ragged_line
from gpureg.data.tables.files.formats import codec_of, unpacked
from gpureg.data.tables.levels import NUMBER
from gpureg.data.tables.table import Column, Request, Table, read_table
from gpureg.errors import DataError

_Blocks = Generator[Any, None, None]

# The text that a thread parses at a time. Each call of Arrow has a cost, so for a large file it is
# up to `_MOST_BLOCKS` times as much.
_BLOCK_BYTES, _MOST_BLOCKS = 1 << 20, 4
# What the columns of a batch take.
_BATCH_BYTES = 1 << 25
# One thread reads for them all.
_MOST_THREADS = 16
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
        self._layout = layout = find_layout(path, options)
        self._cells = CsvCells(path, options, layout, seen)
        self._survey = Survey(path, options, layout)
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
        return int(self._extent[1])

    def memory_needed(self, request: Request) -> int:
        return int(self._row_bytes(self._types(request)) * self._extent[1])

    def _types(self, request: Request) -> dict[str, Any]:
        def type_of(name: str) -> Any:
            if name not in request.labels:
                return self._cells.guess(name, self._positions[name])
            # A small file's labels take less time than importing Arrow's casts does.
            is_large = self._extent[0] > _BLOCK_BYTES
            return self._cells.label_type(self._positions[name]) if is_large else TEXT

        return {name: type_of(name) for name in request.names or self.names[:1]}

    def _row_bytes(self, types: dict[str, Any]) -> int:
        """Text that is converted later has an offset, its digits, and copies of both meanwhile."""
        kinds = list(types.values())
        return 8 * len(types) + 40 * kinds.count(pa.string()) + 16 * kinds.count(DIGITS)

    def batches(self, request: Request, *, whole: bool = False) -> Iterator[Any]:
        """Yield Arrow tables with a column for each of the request's names, or one for all rows.

        Rows whose cells are all empty are left out, unless `every_row` is wanted.
        """
        types = self._types(request)
        names = tuple(types)
        # Under this type, Arrow refuses any value after the separator that ends a row.
        trailing = {self._headings[-1]: pa.null()} if self._layout.trails else {}
        n_given = 0
        while names not in self._irregular:
            try:
                for batch in _after(self._read(types | trailing, whole=whole), n_given):
                    batch = batch.select(names) if trailing else batch
                    if not request.every_row and self._may_have_empty_rows(batch):
                        break
                    yield batch
                    n_given += len(batch)
                else:
                    return
            except LineBreaksError:
                continue
            except pa.ArrowInvalid:
                pass
            self._irregular.add(names)
        rest = self._as_text(names, n_given, request.every_row)
        yield from [pa.concat_tables(rest)] if whole else rest

    def _may_have_empty_rows(self, batch: Any) -> bool:
        empty = np.ones(len(batch), dtype=bool)
        # Numbers are the quickest to look at, and one column of them nearly always settles it.
        numbers = [at for at, kind in enumerate(batch.schema.types) if pa.types.is_primitive(kind)]
        for at in dict.fromkeys([*numbers, *range(batch.num_columns)]):
            cells = batch.column(at)
            if pa.types.is_primitive(cells.type):
                empty &= np.isnan(from_arrow(cells, "", as_labels=False).array)
            else:
                column = labels_in(cells)
                empty &= np.array([not text.strip() for text in (*column.levels, "")])[column.codes]
            if not empty.any():
                return False
        return True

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
            for batch in _after(self._read(types, judge=judge), n_given):
                if self._layout.trails and pc.any(is_filled(batch[every[-1]])).as_py():
                    raise DataError(
                        f"The rows of {self.path} have one cell more than the header, and the "
                        f"last is not always empty. {ROW_NAMES}"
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
                raise ragged_line(self.path, self._options, self._layout, *row) from None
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
        size, n_lines = self._extent
        by_lines = options.is_utf8 and not judge and not self._survey.has_line_breaks
        if not by_lines:
            self._survey.complete()
        parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            escape_char=options.escape or False,
            newlines_in_values=bool(self._survey.has_line_breaks),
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
        n_threads = min(thread_limit(), _MOST_THREADS) if size > 2 * _BLOCK_BYTES else 1
        if by_lines:
            blocks = self._by_lines(self._row_bytes(types), n_threads, parsing, converting)
        # Arrow unpacks ahead of its parser without limit.
        elif whole and not (codec_of(self.path) and size > _BATCH_BYTES):
            blocks = self._at_once(n_threads > 1, parsing, converting)
        else:
            blocks = self._as_stream(n_threads > 1 and not judge, parsing, converting)
        with explaining(self.path, options), closing(blocks):
            if whole and size < _BLOCK_BYTES:
                yield pa.concat_tables(blocks)
            elif whole:
                # The number of lines is an estimate, and memory that is not used costs nothing.
                yield pa.concat_tables(joined(blocks, int(1.1 * n_lines), math.inf))
            else:
                # The first block is a quick sample.
                yield from islice(blocks, 1)
                yield from joined(blocks, _BATCH_BYTES // self._row_bytes(types), _BATCH_BYTES)

    def _by_lines(self, row_bytes: int, n_threads: int, *how: Any) -> _Blocks:
        """Give each thread its own lines, where Arrow's stream would parse on one."""
        size, n_lines = self._extent
        # Short cells take several times as much room as columns as they do as text.
        growth = max(row_bytes * n_lines / size, 1)
        n_blocks = max(min(size / _BLOCK_BYTES / _MOST_THREADS, _MOST_BLOCKS / growth), 1)
        block_bytes = max(min(int(n_blocks * _BLOCK_BYTES), size + 1), self._layout.least_block)

        def parse(numbered: tuple[int, Any]) -> Any:
            number, text = numbered
            reading = self._reading(len(text) + 1, threaded=False, from_top=not number)
            if size < block_bytes:
                # This wakes fewer of Arrow's threads, which a small file notices.
                return pyarrow.csv.open_csv(pa.BufferReader(text), reading, *how).read_all()
            return pyarrow.csv.read_csv(pa.BufferReader(text), reading, *how)

        with closing(self._survey.pieces(block_bytes)) as pieces:
            yield from mapped_ahead(parse, enumerate(map(_owned_by_arrow, pieces)), n_threads)

    def _at_once(self, threaded: bool, *how: Any) -> _Blocks:
        reading = self._reading(max(_BATCH_BYTES // 2, self._layout.least_block), threaded=threaded)
        yield pyarrow.csv.read_csv(unpacked(self.path), reading, *how)

    def _as_stream(self, threaded: bool, *how: Any) -> _Blocks:
        reading = self._reading(max(_BLOCK_BYTES, self._layout.least_block), threaded=threaded)
        with pyarrow.csv.open_csv(unpacked(self.path), reading, *how) as stream:
            yield from (pa.Table.from_batches([block]) for block in stream)
            yield pa.Table.from_batches([], stream.schema)

    def _reading(self, block_bytes: int, *, threaded: bool, from_top: bool = True) -> Any:
        return pyarrow.csv.ReadOptions(
            use_threads=threaded,
            block_size=block_bytes,
            skip_rows=self._layout.n_lines_above if from_top else 0,
            column_names=self._headings,
            encoding="utf8" if self._options.is_utf8 else self._options.encoding,
        )

    @cached_property
    def _extent(self) -> tuple[int, float]:
        return measure(self.path, self._options, self._layout)

    def table(self, batch: Any, request: Request) -> Table:
        def read(name: str, as_labels: bool) -> Column:
            return self._cells.column(batch[name], name, as_labels, self.batches)

        return read_table(request, read, len(batch))


def _owned_by_arrow(text: memoryview) -> Any:
    """Copy text. A thread of Arrow's that let go of Python's memory at exit would abort."""
    copy = pa.allocate_buffer(len(text))
    memoryview(copy).cast("B")[:] = text
    return copy


def _after(batches: Iterator[Any], n_rows: int) -> Iterator[Any]:
    """Pass over the first rows."""
    for batch in batches:
        yield batch.slice(min(n_rows, len(batch))) if n_rows else batch
        n_rows = max(n_rows - len(batch), 0)
