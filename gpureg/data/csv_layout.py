"""Where the table is in a CSV file: its separator, its header, and the line that spoils it."""

import csv
import gzip
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any, NamedTuple

from gpureg.data.csv_options import ADVICE, CsvFile
from gpureg.errors import DataError

_SEPARATORS = "\t;|,"
# The header is looked for in this many lines, or in fewer if they are long.
_HEAD_LINES = 60
_HEAD_CHARACTERS = 1 << 20
_NOT_QUOTE_OR_LINE_END = bytes(set(range(256)) - set(b'"\r\n'))


class CsvLayout(NamedTuple):
    """`header` has a name, which may be empty, for each cell of a row. `rows` are the first few."""

    separator: str
    n_lines_above: int
    header: list[str]
    rows: list[list[str]]
    longest_line: int
    mean_line: float
    has_more: bool


def find_layout(path: str, options: CsvFile) -> CsvLayout:
    skipped, lines, size = options.skip or 0, [], 0
    with _text(path, options) as file:
        for line in islice(file, skipped, skipped + _HEAD_LINES):
            lines.append(line)
            if (size := size + len(line)) > _HEAD_CHARACTERS and len(lines) > 5:
                break
        n_lines = len(lines) + bool(file.read(1))
    marks = options.sep or [mark for mark in _SEPARATORS if any(mark in line for line in lines)]
    try:
        splits = [_Split.of(lines, mark) for mark in marks or ","]
    except csv.Error as error:
        raise DataError(f"Cannot read {path} as CSV: {error}.") from None
    # The separator is the one under which most rows have the same number of cells.
    split = max(splits, key=lambda each: (each.agreeing, each.width))
    if not split.rows:
        raise DataError(f"{path} is empty.")
    first = 0 if options.skip is not None else split.header_row()
    (end, header), rows = split.rows[first], [row for _, row in split.rows[first + 1 :]]
    if len(header) == split.width - 1 > 0:
        # Either each row ends in a separator, or it starts with a name as R writes them.
        header = ["", *header] if any(row[-1] for row in rows) else [*header, ""]
    elif len(header) == split.width + 1 and not header[-1]:
        header = header[:-1]
    lengths = [len(line) for line in lines[end:] or lines]
    mean = sum(lengths) / len(lengths)
    return CsvLayout(
        split.separator, skipped + end, header, rows, max(map(len, lines)), mean, n_lines > end
    )


class _Split(NamedTuple):
    """The rows that are not blank, each with its last line's number, and their usual width."""

    separator: str
    rows: list[tuple[int, list[str]]]
    width: int
    agreeing: int

    @classmethod
    def of(cls, lines: list[str], separator: str) -> "_Split":
        reader = csv.reader(lines, delimiter=separator)
        cells = ((reader.line_num, list(map(clean_text, row))) for row in reader)
        rows = [(line, row) for line, row in cells if any(row)]
        widths = Counter(len(row) for _, row in rows if len(row) > 1)
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        return cls(separator, rows, width, widths[width])

    def header_row(self) -> int:
        """Pass over titles, which have too few cells or, from a spreadsheet, mostly empty ones."""
        filled = [sum(map(bool, row)) for _, row in self.rows]
        most = min(max(filled), self.width)
        for number, (_, row) in enumerate(self.rows):
            full = 2 * filled[number] > most or (filled[number] == 1 and not row[0])
            if full and len(row) >= self.width:
                above = number and filled[number - 1] == len(self.rows[number - 1][1])
                short = above and 1 < filled[number - 1] == self.width - 1
                return number - 1 if short and any(map(_has_digit_first, row)) else number
        return 0


def _has_digit_first(cell: str) -> bool:
    return cell.lstrip("-")[:1].isdigit()


def clean_text(cell: str) -> str:
    """Remove the space around a cell, and quotes that a space kept from being seen as such."""
    text = cell.strip()
    if cell[:1] == " " and len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1].strip()
    return text


def has_line_breaks_in_cells(path: str, options: CsvFile, layout: CsvLayout) -> bool:
    """Also refuse a quote that is never closed, which would swallow the rows after it."""
    with _opened(path, "rb") as file:
        while text := file.read(1 << 18) + file.readline(1 << 20):
            if b'"' in text and b'"' in text.translate(None, _NOT_QUOTE_OR_LINE_END).replace(
                b'""', b""
            ):
                break
        else:
            return False
    with _text(path, options, "replace") as file:
        lines = islice(file, layout.n_lines_above, None)
        reader, start = csv.reader(lines, delimiter=layout.separator, strict=True), 0
        while True:
            try:
                start = reader.line_num
                next(reader)
            except StopIteration:
                return True
            except csv.Error as error:
                # A quote within one line, as in "Big" Joe, harms no other row.
                if reader.line_num > start + 1 or "end of data" in str(error):
                    raise DataError(
                        f"Line {layout.n_lines_above + start + 1:,} of {path} opens a quote that "
                        "is not closed. Close it, or remove it."
                    ) from None


def ragged_line(path: str, options: CsvFile, layout: CsvLayout, text: str, width: int) -> DataError:
    """Return the error for a row of `width` cells, which is found by its `text`."""
    wanted = text.splitlines()[0].strip()
    with _text(path, options, "replace") as file:
        lines = islice(enumerate(file, 1), layout.n_lines_above, None)
        where = next((f"Line {n:,}" for n, line in lines if line.strip() == wanted), "A line")
    return DataError(
        f"{where} of {path} has {width} cell(s), and the header has {len(layout.header)}. Correct "
        f"or remove it.{ADVICE}"
    )


def text_size(path: str) -> int:
    """Return about how many bytes the file has once it is unpacked."""
    return os.path.getsize(path) * (4 if path.endswith(".gz") else 1)


def wrong_encoding(path: str, options: CsvFile) -> DataError:
    return DataError(
        f"Cannot read {path}: it is not {options.encoding}. Name its encoding with gr.csv(path, "
        'encoding="cp1252") or --encoding.'
    )


@contextmanager
def _text(path: str, options: CsvFile, errors: str = "strict") -> Iterator[IO[str]]:
    encoding = "utf-8-sig" if options.is_utf8 else options.encoding
    try:
        with _opened(path, "rt", encoding=encoding, errors=errors, newline="") as file:
            yield file
    except UnicodeError as error:
        raise wrong_encoding(path, options) from error


@contextmanager
def _opened(path: str, mode: str, **how: Any) -> Iterator[Any]:
    opener: Any = gzip.open if path.endswith(".gz") else open
    try:
        with opener(path, mode, **how) as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}") from error
