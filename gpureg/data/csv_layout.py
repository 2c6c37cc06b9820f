"""Where the table is in a CSV file: its separator and its header."""

import csv
import gzip
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any, NamedTuple

from gpureg.data.csv_options import CsvFile
from gpureg.data.levels import as_value
from gpureg.errors import DataError

_SEPARATORS = "\t;|,"
# The header is looked for in this many lines, or in fewer if they are long.
_HEAD_LINES = 60
_HEAD_CHARACTERS = 1 << 20


class CsvLayout(NamedTuple):
    """`header` has a name, which may be empty, for each cell of a row. `rows` are the first few."""

    separator: str
    n_lines_above: int
    header: list[str]
    rows: list[list[str]]
    # So many bytes hold all that is above the rows, and several of them.
    least_block: int
    mean_line: float
    has_more: bool


def find_layout(path: str, options: CsvFile) -> CsvLayout:
    skipped, lines, size, n_filled = options.skip or 0, [], 0, 0
    with text_of(path, options) as file:
        n_skipped = sum(map(len, islice(file, skipped)))
        for line in file:
            lines.append(line)
            size, n_filled = size + len(line), n_filled + (not line.isspace())
            if n_filled >= _HEAD_LINES or (size > _HEAD_CHARACTERS and len(lines) > 5):
                break
        n_lines = len(lines) + bool(file.read(1))
    head = "".join(lines)
    marks = [
        mark for mark in _SEPARATORS if mark in head and (mark != options.decimal or '"' in head)
    ]
    # The module's limit on a cell is global, and is only ever raised here.
    csv.field_size_limit(max(csv.field_size_limit(), size + 1))
    splits = [
        _Split.of(lines, mark) for mark in options.sep or marks or ";,"[options.decimal != ","]
    ]
    split = max(splits, key=lambda each: (each.agreement, each.width))
    if not split.rows:
        raise DataError(f"{path} is empty.")
    first = 0 if options.skip is not None else split.header_row()
    (end, header), rows = split.rows[first], [row for _, row in split.rows[first + 1 :]]
    # A separator at the end of each row, or of the header alone, adds a cell that holds nothing.
    if len(header) == split.width - 1 and not any(row[-1] for row in rows):
        header = [*header, ""]
    elif len(header) == split.width + 1 and not header[-1]:
        header = header[:-1]
    lengths = [len(line) for line in lines[end:] or lines]
    least = 4 * (n_skipped + sum(map(len, lines[:end]))) + 8 * max(lengths)
    mean = sum(lengths) / len(lengths)
    return CsvLayout(split.separator, skipped + end, header, rows, least, mean, n_lines > end)


class _Split(NamedTuple):
    """The rows that are not blank, each with its last line's number, and their usual width."""

    separator: str
    rows: list[tuple[int, list[str]]]
    width: int
    # The share of the rows that have that width.
    agreement: float

    @classmethod
    def of(cls, lines: list[str], separator: str) -> "_Split":
        reader = csv.reader(lines, delimiter=separator)
        cells = ((reader.line_num, list(map(clean_text, row))) for row in reader)
        rows = [(line, row) for line, row in cells if any(row)]
        widths = Counter(len(row) for _, row in rows if len(row) > 1)
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        return cls(separator, rows, width, widths[width] / max(len(rows), 1))

    def header_row(self) -> int:
        """Pass over titles, which have too few cells or, from a spreadsheet, mostly empty ones."""
        filled = [sum(map(bool, row)) for _, row in self.rows]
        most = min(max(filled), self.width)
        for number, (_, row) in enumerate(self.rows):
            full = 2 * filled[number] > most or (filled[number] == 1 and not row[0])
            if full and len(row) >= self.width:
                # If this row is mostly numbers, the header is the one above that is a cell short.
                short = number and 1 < filled[number - 1] == self.width - 1
                numbers = sum(as_value(cell) is not None for cell in row)
                return number - 1 if short and 2 * numbers >= filled[number] else number
        return 0


def clean_text(cell: str) -> str:
    """Remove the space around a cell, and quotes that a space kept from being seen as such."""
    text = cell.strip()
    if cell[:1] == " " and len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1].strip()
    return text


def text_size(path: str) -> int:
    """Return about how many bytes the file has once it is unpacked."""
    return os.path.getsize(path) * (4 if path.endswith(".gz") else 1)


def wrong_encoding(path: str, options: CsvFile) -> DataError:
    return DataError(
        f"Cannot read {path}: it is not {options.encoding}. Name its encoding with gr.csv(path, "
        'encoding="cp1252") or --encoding.'
    )


@contextmanager
def text_of(path: str, options: CsvFile) -> Iterator[IO[str]]:
    encoding = "utf-8-sig" if options.is_utf8 else options.encoding
    try:
        with opened(path, "rt", encoding=encoding, newline="") as file:
            yield file
    except UnicodeError as error:
        raise wrong_encoding(path, options) from error


@contextmanager
def opened(path: str, mode: str, **how: Any) -> Iterator[Any]:
    opener: Any = gzip.open if path.endswith(".gz") else open
    try:
        with opener(path, mode, **how) as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}") from error
