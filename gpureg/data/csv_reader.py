"""CSV files. Arrow splits and converts the cells, and each column's type is decided here.

Arrow's own types come from the first block alone. Here the first rows give only a guess, under
which a clean file is converted as it is split. If any cell disagrees, the rest is read as text.
"""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gpureg.backend.threads import thread_limit
from gpureg.data import csv_checks, csv_layout
from gpureg.data.arrow import from_arrow, relabelled
from gpureg.data.csv_options import ADVICE, MISSING, CsvFile
from gpureg.data.levels import as_value
from gpureg.data.table import Column, Labels, Request, Table, read_table
from gpureg.errors import DataError

# Arrow gives a thread one block at a time, and its stream reads up to 32 of them ahead.
_BLOCK_BYTES = 1 << 20
_SLAB_BYTES = 1 << 25
_TEXT = pa.dictionary(pa.int32(), pa.string())
_DECIMAL_COMMA = r"^([-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?|[-+]?,\d+)$"
_GROUPED_DIGITS = r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d{1,3})$"
_INTEGERS = re.compile(r"(?:-?\d{1,18}\n)+", re.ASCII)
_WORD = re.compile(r"^(?!(true|false|inf|infinity|nan)$)[^\W\d]", re.IGNORECASE | re.MULTILINE)


class CsvReader:
    """One file. `kinds` is shared by the files of a glob, so that they agree on the types."""

    index_names = ()

    def __init__(self, path: str, options: CsvFile, kinds: dict[str, str]) -> None:
        self.path, self._options, self._kinds = path, options, kinds
        self._layout = csv_layout.find_layout(path, options)
        self._missing = {*MISSING, *options.na, *(f"{text}.0" for text in options.na)}
        self._unambiguous: set[str] = set()
        self._irregular: set[tuple[str, ...]] = set()
        self._positions: dict[str, int] = {}
        for position, name in enumerate(self._layout.header):
            if name and self._positions.setdefault(name, position) != position:
                raise DataError(f"{path} has more than one column named {name!r}.{ADVICE}")
        self.names = tuple(self._positions)

    def memory_needed(self, n_columns: int) -> int:
        return int(8 * n_columns * csv_layout.text_size(self.path) / self._layout.mean_line)

    def batches(self, request: Request, *, whole: bool = False) -> Iterator[Any]:
        """Yield Arrow tables with a column for each of the request's names, or one for all rows.

        Rows whose cells are all empty are left out, unless `every_row` is wanted.
        """
        names = request.names or self.names[:1]
        types = {name: _TEXT if name in request.labels else self._guess(name) for name in names}
        n_given = 0
        if names not in self._irregular:
            with suppress(pa.ArrowInvalid):
                for batch in self._read(types, whole=whole):
                    if not request.every_row and self._may_have_empty_rows(batch):
                        break
                    yield batch
                    n_given += len(batch)
                else:
                    return
        self._irregular.add(names)
        rest = self._as_text(names, n_given, request.every_row)
        yield from [pa.concat_tables(rest)] if whole else rest

    def _guess(self, name: str) -> Any:
        """Return the type in which to try a column."""
        position = self._positions[name]
        cells = (row[position] for row in self._layout.rows if position < len(row))
        present = "".join([f"{cell}\n" for cell in cells if cell not in self._missing])
        if _WORD.search(present) and self._kinds.setdefault(name, "text") == "text":
            return _TEXT
        if self._kinds.get(name) == "text":
            return _TEXT
        if _INTEGERS.fullmatch(present):
            return pa.int64()
        # Dates, and numbers whose marks need a closer look, are converted from text.
        plain = self._options.decimal == "." or not self._may_group_digits
        first = as_value(present.partition("\n")[0])
        return pa.float64() if plain and type(first) in (int, float) else pa.string()

    @property
    def _may_group_digits(self) -> bool:
        return self._options.decimal == "," or self._layout.separator == ";"

    def _may_have_empty_rows(self, batch: Any) -> bool:
        if any(not each.null_count and pa.types.is_primitive(each.type) for each in batch.columns):
            return False
        empty = np.ones(len(batch), dtype=bool)
        for cells in batch.columns:
            if pa.types.is_primitive(cells.type):
                empty &= np.isnan(from_arrow(cells, "", as_labels=False)[0])
            else:
                codes, levels, *_ = _labels(cells)
                empty &= np.array([not level.strip() for level in (*levels, "")])[codes]
            if not empty.any():
                return False
        return bool(empty.any())

    def _as_text(self, names: tuple[str, ...], n_given: int, every_row: bool) -> Iterator[Any]:
        """Yield the rows after the first `n_given`. All columns are read, to find empty rows."""
        import pyarrow.compute as pc

        ragged = []

        def judge(row: Any) -> str:
            ragged.extend([row] * bool(row.text.replace(self._layout.separator, "").strip()))
            return "error" if ragged else "skip"

        types = dict.fromkeys(self.names, pa.binary()) | dict.fromkeys(names, pa.string())
        try:
            for batch in self._read(types, judge=judge):
                batch, n_given = batch.slice(min(n_given, len(batch))), max(n_given - len(batch), 0)
                filled = every_row
                for cells in batch.columns:
                    if filled is True or (filled is not False and pc.all(filled).as_py()):
                        break
                    filled = pc.or_(filled, pc.match_substring_regex(cells, r"\S"))
                else:
                    batch = batch.select(names).filter(filled)
                yield batch.select(names)
        except pa.ArrowInvalid as error:
            if ragged:
                row = ragged[0].text, ragged[0].actual_columns
                raise csv_checks.ragged_line(self.path, self._options, self._layout, *row) from None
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
        size = csv_layout.text_size(self.path)
        slab_bytes = max(min(_SLAB_BYTES, size + 1), layout.least_block)
        block_bytes = min(_SLAB_BYTES // 2, size + 1) if whole else _BLOCK_BYTES
        reading = pyarrow.csv.ReadOptions(
            use_threads=not judge and size > _SLAB_BYTES // 4 and thread_limit() > 1,
            block_size=max(block_bytes, layout.least_block),
            skip_rows=layout.n_lines_above,
            column_names=[name or f"\0{i}" for i, name in enumerate(layout.header)],
            encoding="utf8" if options.is_utf8 else options.encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=self._has_line_breaks,
            # In a file of one column, an empty line is a missing value.
            ignore_empty_lines=len(layout.header) > 1,
            invalid_row_handler=judge,
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types=types, include_columns=list(types), null_values=list(self._missing)
        )
        with self._explaining():
            if whole:
                yield pyarrow.csv.read_csv(self.path, reading, parsing, converting)
            elif options.is_utf8 and not judge and not self._has_line_breaks:
                # Arrow's own stream uses one thread.
                for slab in _slabs(self.path, max(_BLOCK_BYTES, layout.least_block), slab_bytes):
                    yield pyarrow.csv.read_csv(pa.BufferReader(slab), reading, parsing, converting)
                    reading.skip_rows = 0
            else:
                with pyarrow.csv.open_csv(self.path, reading, parsing, converting) as stream:
                    step = max(_SLAB_BYTES // 2 // reading.block_size, 1)
                    while blocks := list(islice(stream, step)):
                        yield pa.Table.from_batches(blocks)
                    yield pa.Table.from_batches([], stream.schema)

    @cached_property
    def _has_line_breaks(self) -> bool:
        return csv_checks.has_line_breaks_in_cells(self.path, self._options, self._layout)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise csv_layout.wrong_encoding(self.path, self._options) from error
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error}") from error

    def table(self, batch: Any, request: Request) -> Table:
        def read(name: str, as_labels: bool) -> Column:
            return self._column(batch[name], name, as_labels)

        return read_table(request, read, len(batch))

    def _column(self, cells: Any, name: str, as_labels: bool) -> Column:
        if not as_labels and self._kinds.get(name) != "text":
            typed = cells if pa.types.is_primitive(cells.type) else self._converted(cells, name)
            if typed is None or len(typed) > typed.null_count:
                self._kinds.setdefault(name, "text" if typed is None else "typed")
            if typed is not None:
                return from_arrow(self._without_sentinels(typed), name, as_labels)
        column = _labels(cells)
        levels = [self._label(level, as_labels) for level in column.levels]
        return relabelled(column, levels)._replace(loose=as_labels)

    def _label(self, cell: str, may_be_number: bool) -> str | None:
        text = csv_layout.clean_text(cell)
        if text in self._missing:
            return None
        if may_be_number and self._options.decimal == ",":
            text = re.sub(r"^([-+]?\d*),(\d+)$", r"\1.\2", text)
        # pandas writes the integers of a column with gaps as 3.0.
        if may_be_number and text.endswith(".0") and text[:-2].removeprefix("-").isdecimal():
            return text[:-2]
        return unicodedata.normalize("NFC", text)

    def _converted(self, cells: Any, name: str) -> Any:
        """Return text as the first type that every cell has, or None if there is none."""
        import pyarrow.compute as pc

        text = pc.utf8_trim(pc.utf8_trim_whitespace(cells.cast(pa.string())), ' "')
        absent = pc.is_in(text, pa.array(list(self._missing)))
        numbers = text = pc.if_else(absent, None, text) if pc.any(absent).as_py() else text
        if self._options.decimal == ",":
            numbers = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
            numbers = numbers if _all_match(text, _DECIMAL_COMMA) else None
        attempts = [(numbers, pa.int64()), (numbers, pa.float64()), (text, pa.bool_())]
        attempts += [(text, pa.timestamp("us")), (text, pa.timestamp("us", "UTC"))]
        for source, kind in attempts:
            with suppress(pa.ArrowInvalid):
                if source is not None:
                    # A failing cast is slow, and the first cells nearly always show it.
                    source.slice(0, 100).cast(kind)
                    typed = source.cast(kind)
                    break
        else:
            return None
        if kind == pa.float64() and self._may_group_digits and self._options.decimal is None:
            if name not in self._unambiguous and _all_match(text, _GROUPED_DIGITS):
                raise DataError(
                    f"In column {name!r} of {self.path}, the dots may be decimal points or may "
                    'separate thousands. Say which with gr.csv(path, decimal=".") or decimal=",".'
                )
            self._unambiguous.add(name)
        return typed

    def _without_sentinels(self, typed: Any) -> Any:
        """Blank the numbers that mean missing, however they are spelled."""
        sentinels = [value for value in map(as_value, self._options.na) if value is not None]
        if not sentinels or typed.type not in (pa.int64(), pa.float64()):
            return typed
        import pyarrow.compute as pc

        values = typed.cast(pa.float64(), safe=False)
        return pc.if_else(pc.is_in(values, pa.array(list(map(float, sentinels)))), None, typed)


def _slabs(path: str, first_size: int, size: int) -> Iterator[Any]:
    """Yield a file's bytes in pieces that end at line ends. The first is a quick sample."""
    with csv_layout.opened(path, "rb") as file:
        text, kept = bytearray(min(first_size, size)), 0
        while count := file.readinto(memoryview(text)[kept:]):
            stop = kept + count
            cut = (text.rfind(b"\n", 0, stop) + 1) or (text.rfind(b"\r", 0, stop) + 1)
            if cut:
                yield memoryview(text)[:cut]
            rest, kept = text[cut:stop], stop - cut
            if len(text) < max(size, 2 * kept):
                text = bytearray(max(size, 2 * kept))
            text[:kept] = rest
        if kept:
            yield memoryview(text)[:kept]


def _labels(cells: Any) -> Labels:
    column = from_arrow(cells, "", as_labels=True)
    assert isinstance(column, Labels)
    return column


def _all_match(text: Any, pattern: str) -> bool:
    import pyarrow.compute as pc

    parts = (text.slice(0, 100), text)
    return all(
        pc.all(pc.match_substring_regex(each, pattern), min_count=0).as_py() for each in parts
    )
