"""CSV files. DuckDB finds the dialect and splits the cells, and the types are decided here.

DuckDB's own types come from a sample, and it would round a later 1.5 into an integer column.
"""

import codecs
import glob
import gzip
import os
import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from csv import Error as CsvError
from csv import reader as csv_rows
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from gpureg.backend.threads import thread_limit
from gpureg.data.levels import as_value
from gpureg.data.table import Column, Labels, Request, Table, read_table
from gpureg.errors import DataError, check_choice

MISSING = ("NA", "?", "NaN", "nan")
ADVICE = (
    " If those are not the file's columns, say how it is laid out with gr.csv(path, sep=, skip=), "
    "or with --sep and --skip."
)
_HEADER_SEARCH = 50
_SNIFFED_LINES = 25_000
_BATCH_CELLS = 1 << 20
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?|[-+]?,\d+")
_GROUPED_DIGITS = r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d{1,3})$"
_SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class CsvFile:
    """A CSV path or glob, and how to read it. Made by `csv`."""

    path: str
    sep: str | None = None
    decimal: str | None = None
    skip: int | None = None
    na: tuple[str, ...] = ()
    encoding: str = "utf-8"


def csv(
    path: str | os.PathLike[str],
    sep: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    na: str | float | Sequence[str | float] | None = None,
    encoding: str = "utf-8",
) -> CsvFile:
    """Say how to read a CSV file that is ambiguous, and pass the result as the data.

    `decimal` is "." (the default) or ",". `skip` is the number of lines above the header. `na`
    lists further spellings of a missing value, beside an empty cell, NA, NaN and ?.
    """
    check_choice("decimal", decimal, (None, ".", ","))
    if sep is not None and not (isinstance(sep, str) and 1 <= len(sep.encode()) <= 4):
        raise DataError(f'sep must be a character such as ";" or "\\t"; got {sep!r}.')
    if skip is not None and (type(skip) is not int or not 0 <= skip < 2**31):
        raise DataError(f"skip must be a number of lines; got {skip!r}.")
    try:
        "".encode(encoding)
    except (LookupError, TypeError) as error:
        raise DataError(f"encoding must be the name of one, such as cp1252: {error}.") from None
    spellings = [] if na is None else np.atleast_1d(np.array(na, dtype=object)).tolist()
    return CsvFile(os.fspath(path), sep, decimal, skip, tuple(map(str, spellings)), encoding)


class CsvReader:
    """One file. `kinds` is shared by the files of a glob, so that they agree on the types."""

    index_names = ()

    def __init__(self, path: str, options: CsvFile, kinds: dict[str, str]) -> None:
        self.path, self._options, self._kinds = path, options, kinds
        self._unambiguous: set[str] = set()
        is_utf8 = codecs.lookup(options.encoding).name in ("utf-8", "utf-8-sig")
        self._location = os.path.abspath(path) if is_utf8 else self._transcoded()
        with self._cells() as cells:
            head = [
                [(cell or "").strip() for cell in row]
                for row in cells.limit(_HEADER_SEARCH).fetchall()
            ]
        if not any(map(any, head)):
            raise DataError(f"{path} is empty.")
        if len(head[0]) == 1 and options.sep is None:
            self._check_rectangular()
        # A spreadsheet pads a title with separators, which leaves a row that is mostly empty.
        filled = [sum(map(bool, row)) for row in head]
        full = [
            i
            for i, count in enumerate(filled)
            if 2 * count > max(filled) or (count == 1 and not head[i][0])
        ]
        self._header_row = (
            full[0] if options.skip is None and full else [*map(bool, filled)].index(True)
        )
        self._filled_above = sum(map(bool, filled[: self._header_row]))
        self._positions: dict[str, int] = {}
        for position, name in enumerate(head[self._header_row]):
            if name and self._positions.setdefault(name, position) != position:
                raise DataError(f"{path} has more than one column named {name!r}.{ADVICE}")
        self.names = tuple(self._positions)

    def memory_needed(self, n_columns: int) -> int:
        text = os.path.getsize(self._location) * (4 if self._location.endswith(".gz") else 1)
        return text * n_columns // max(len(self.names), 1)

    def batches(self, names: Sequence[str], every_row: bool) -> Iterator[Any]:
        """Yield Arrow tables of trimmed text, with nulls for missing cells.

        Rows whose cells are all empty are left out, unless `every_row` is wanted.
        """
        import pyarrow as pa
        import pyarrow.compute as pc

        extra = self._options.na
        missing = pa.array(["", *MISSING, *extra, *(f"{text}.0" for text in extra)])

        # DuckDB could do this too, but would take minutes to plan it for thousands of columns.
        def cleaned(text: Any) -> Any:
            text = pc.utf8_trim(text, " \t\r\xa0")
            absent = pc.is_in(text, missing)
            return pc.if_else(absent, None, text) if absent.true_count else text

        with self._cells() as cells:
            # These are DuckDB's own names, column0 and so on.
            own = cells.columns
            if not every_row:
                joined = f"concat({', '.join(own)})"
                cells = cells.filter(
                    f"CASE WHEN trim({own[0]}) <> '' THEN true ELSE trim({joined}) <> '' END"
                )
            chosen = [own[self._positions[name]] for name in names or self.names[:1]]
            reader = cells.project(", ".join(chosen)).to_arrow_reader(
                max(_BATCH_CELLS // len(chosen), 2048)
            )
            above = (self._header_row if every_row else self._filled_above) + 1
            for batch in reader:
                table = pa.table(list(map(cleaned, batch.columns)), names=list(names or ["-"]))
                yield table.slice(min(above, len(table)))
                above = max(above - len(table), 0)

    def table(self, batch: Any, request: Request) -> Table:
        def read(name: str, as_labels: bool) -> Column:
            return self._column(batch[name], name, as_labels)

        return read_table(request, read, len(batch))

    def _column(self, text: Any, name: str, as_labels: bool) -> Column:
        import pyarrow.compute as pc

        from gpureg.data.arrow import from_arrow

        if not as_labels and self._kinds.get(name) != "text":
            typed = _typed(text, self._options.decimal)
            if len(text) > text.null_count:
                self._kinds.setdefault(name, "text" if typed is None else "typed")
            if typed is not None:
                return from_arrow(self._checked(typed, text, name), name, as_labels)
        if as_labels and self._options.decimal == ",":
            text = pc.replace_substring_regex(text, r"^([-+]?\d*),(\d+)$", r"\1.\2")
        if as_labels:
            # pandas writes the integers of a column with gaps as 3.0.
            text = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
        column = from_arrow(text, name, as_labels=True)
        assert isinstance(column, Labels)
        return column._replace(loose=as_labels)

    def _checked(self, typed: Any, text: Any, name: str) -> Any:
        """Blank the numbers that mean missing, and refuse those that could be read two ways."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if typed.type not in (pa.int64(), pa.float64()):
            return typed
        if typed.type == pa.float64() and self._options.decimal is None:
            parts = (text.slice(0, 100), text)
            grouped = all(
                pc.all(pc.match_substring_regex(each, _GROUPED_DIGITS)).as_py() for each in parts
            )
            if grouped and name not in self._unambiguous and self._separator(self._lines()) == ";":
                raise DataError(
                    f"In column {name!r} of {self.path}, the dots may be decimal points or may "
                    'separate thousands. Say which with gr.csv(path, decimal=".") or decimal=",".'
                )
            self._unambiguous.add(name)
        for sentinel in filter(lambda value: value is not None, map(as_value, self._options.na)):
            typed = pc.if_else(
                pc.equal(typed.cast(pa.float64(), safe=False), float(sentinel)), None, typed
            )
        return typed

    @contextmanager
    def _cells(self) -> Iterator[Any]:
        """Give the file's rows as a relation of text, the header among them."""
        import duckdb

        options = self._options
        chosen: dict[str, Any] = {"sep": options.sep, "skiprows": options.skip}
        settings: dict[str, Any] = {
            "threads": thread_limit(),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        try:
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET enable_progress_bar = false")
                cells = connection.read_csv(
                    glob.escape(self._location), header=False, all_varchar=True, quotechar='"',
                    comment="", hive_partitioning=False,
                    **{name: value for name, value in chosen.items() if value is not None},
                )  # fmt: skip
                yield cells
        except (duckdb.Error, OSError, UnicodeDecodeError) as error:
            if "sniffing" in str(error):
                self._check_rectangular()
            raise DataError(f"Cannot read {self.path}: {_explained(error)}") from error

    def _lines(self) -> list[str]:
        opener: Any = gzip.open if self._location.endswith(".gz") else open
        with opener(
            self._location, "rt", encoding="utf-8-sig", errors="replace", newline=""
        ) as file:
            return list(islice(file, self._options.skip or 0, _SNIFFED_LINES))

    def _separator(self, lines: list[str]) -> str:
        return self._options.sep or max(
            _SEPARATORS, key=lambda mark: sum(mark in line for line in lines)
        )

    def _check_rectangular(self) -> None:
        """Name the line that keeps DuckDB from finding the columns, which it does not say."""
        with suppress(OSError, EOFError, CsvError, TypeError):
            lines = self._lines()
            rows = csv_rows(lines, delimiter=self._separator(lines))
            widths = {}
            for row in filter(None, rows):
                widths[rows.line_num + (self._options.skip or 0)] = len(row)
            usual = Counter(widths.values()).most_common(1)[0][0] if widths else 1
            start = next((line for line, width in widths.items() if width == usual), 0)
            for line, width in widths.items():
                if usual > 1 and line > start and width != usual:
                    raise DataError(
                        f"Line {line:,} of {self.path} has {width} cell(s), and the others have "
                        f"{usual}. Correct or remove it, or name the separator with sep= or --sep."
                    )

    def _transcoded(self) -> str:
        """Return the path of a temporary copy in UTF-8, which lasts as long as this reader."""
        handle, copy = tempfile.mkstemp(suffix=".csv")
        weakref.finalize(self, os.remove, copy)
        opener: Any = gzip.open if self.path.endswith(".gz") else open
        try:
            with (
                open(handle, "w", encoding="utf-8", newline="") as target,
                opener(self.path, "rt", encoding=self._options.encoding, newline="") as source,
            ):
                shutil.copyfileobj(source, target)
        except (OSError, EOFError, UnicodeError) as error:
            raise DataError(
                f"Cannot read {self.path} as {self._options.encoding}: {error}"
            ) from error
        return copy


def _typed(text: Any, decimal: str | None) -> Any:
    """Return the text as the first type that every cell has, or None if there is none."""
    import pyarrow as pa
    import pyarrow.compute as pc

    numbers = text
    if decimal == ",":
        matches = pc.match_substring_regex(text, f"^({_DECIMAL_COMMA.pattern})$")
        numbers = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
        numbers = numbers if pc.all(matches, min_count=0).as_py() else None
    attempts = [(numbers, pa.int64()), (numbers, pa.float64()), (text, pa.bool_())]
    attempts += [(text, pa.timestamp("us")), (text, pa.timestamp("us", "UTC"))]
    for cells, kind in attempts:
        try:
            if cells is not None:
                # A failing cast is slow, and the first cells nearly always show it.
                cells.slice(0, 100).cast(kind)
                return cells.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def _explained(error: Exception) -> str:
    message = str(error)
    if isinstance(error, UnicodeDecodeError) or re.search(
        "invalid unicode|not utf-8 encoded", message.partition("Possible")[0], re.I
    ):
        return (
            'it is not UTF-8. Name its encoding with gr.csv(path, encoding="cp1252") or --encoding.'
        )
    # The rest of DuckDB's message is about its own options.
    lines = re.split(r"\n\s*(?:Possible|The search space|file ?=|LINE)", message)[0].splitlines()
    reason = " ".join(line.strip()[:200] for line in lines[:4]).removeprefix(
        "Invalid Input Error: "
    )
    return (
        f"{reason.rstrip('. ')}. Every row must have as many cells as the header. Name the "
        "separator and the lines above the header with gr.csv(path, sep=, skip=), or --sep "
        "and --skip."
    )
