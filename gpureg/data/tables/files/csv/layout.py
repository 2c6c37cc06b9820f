"""Where the table is in a CSV file, going by its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, NamedTuple

from gpureg.data.csv_options import CsvFile
from gpureg.data.tables.files.formats import EmptyFileError, codec_of, unpacked
from gpureg.data.tables.levels import NUMBER, as_value
from gpureg.errors import DataError

ROW_NAMES = (
    "If each row starts with a name that has no heading, as from R's write.table, pass "
    "gr.csv(path, row_names=True) or --row-names. If it is the last cell that has none, pass "
    "row_names=False or --no-row-names."
)

_SEPARATORS = "\t;|,"
# R's write.table puts spaces between quoted names.
_SPACED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\s*')
_SPLIT_TIME = re.compile(r"(?:^| )(\d{4}-\d\d-\d\d \d\d:[\d:.]+)")
# The header is looked for in this many lines, or in fewer if they are long.
_HEAD_LINES = 60
_HEAD_CHARACTERS = 1 << 20
_LONGEST_LINE = 1 << 26


class CsvLayout(NamedTuple):
    """`header` has a name, which may be empty, for each cell of a row. `rows` are the first few."""

    separator: str
    n_lines_above: int
    header: list[str]
    rows: list[list[str]]
    # So many bytes hold all that is above the rows, and several of them.
    least_block: int
    has_more: bool
    # Text is in quotes and numbers are not, as R writes them, so "NA" differs from NA.
    quotes_text: bool
    # The first rows end in a separator that the header lacks, and all others are taken to.
    trails: bool


@dataclass(slots=True)
class _Row:
    """A row that is not blank: its cells, its text in the file, and its last line's number."""

    cells: list[str]
    text: str
    end: int


def find_layout(path: str, options: CsvFile) -> CsvLayout:
    skipped, lines, size, n_filled = options.skip or 0, [], 0, 0
    with text_of(path, options) as file:
        n_skipped = sum(map(len, islice(file, skipped)))
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise DataError(f"Cannot read {path}: a line is past the limit of 64 MB.")
            lines.append(line)
            size, n_filled = size + len(line), n_filled + (not line.isspace())
            if n_filled >= _HEAD_LINES or (size > _HEAD_CHARACTERS and len(lines) > 5):
                break
        n_lines = len(lines) + bool(file.read(1))
    head = "".join(lines)
    if lines and "\0" in lines[0] and options.is_utf8:
        raise wrong_encoding(path, options)
    marks = [
        mark for mark in _SEPARATORS if mark in head and (mark != options.decimal or '"' in head)
    ]
    if lines and _SPACED_NAMES.fullmatch(lines[0]):
        marks = [" "]
    # The module's limit on a cell is global, and is only ever raised here.
    csv.field_size_limit(max(csv.field_size_limit(), size + 1))
    usual = ";" if options.decimal == "," else ","
    splits = [_Split.of(lines, mark, options.escape) for mark in options.sep or marks or usual]
    split = max(splits, key=lambda each: (each.agreement, each.width))
    if not split.rows:
        raise EmptyFileError(f"{path} is empty.")
    if split.separator == " " and len(split.rows[0].cells) < split.width:
        _refuse_split_times(path, split.rows)
    first = 0 if options.skip is not None else split.header_row(bool(options.row_names))
    top, *rows = split.rows[first:]
    header, trails = top.cells, False
    quotes_text = _quotes_text(top, rows, split.separator)
    if rows and len(header) == split.width - 1:
        named = options.row_names
        if named is None:
            named = _has_row_names(top, rows, split.separator, quotes_text)
            trails = named is False
        if named is not None:
            header = ["", *header] if named else [*header, ""]
    elif len(header) == split.width + 1 and not header[-1]:
        # A separator at the end of the header alone adds a cell that holds nothing.
        header = header[:-1]
    longest = max(map(len, lines[top.end :] or lines))
    least = 4 * (n_skipped + sum(map(len, lines[: top.end]))) + 8 * longest
    return CsvLayout(
        split.separator, skipped + top.end, header, [row.cells for row in rows],
        min(least, 1 << 30), n_lines > top.end, quotes_text, trails,
    )  # fmt: skip


def _unquoted(row: _Row) -> str:
    return "".join(row.text.split('"')[::2])


def _refuse_split_times(path: str, rows: list[_Row]) -> None:
    """R's write.table leaves times unquoted, so that their space shifts the cells after them."""
    for row in rows:
        if time := _SPLIT_TIME.search(_unquoted(row)):
            raise DataError(
                f"The cells of {path} are separated by spaces, and so is the time {time[1]}. "
                "Write it with another separator, as R's write.csv does."
            )


def _quotes_text(header: _Row, rows: list[_Row], separator: str) -> bool:
    if _unquoted(header).replace(separator, "").strip() or not any('"' in row.text for row in rows):
        return False
    return any(NUMBER.search(_unquoted(row)) for row in rows)


def _has_row_names(
    header: _Row, rows: list[_Row], separator: str, quotes_text: bool
) -> bool | None:
    """Say whether the cell that the header lacks is the first or the last, or None if in doubt."""
    names = [row.cells[0] for row in rows]
    counted = names == [str(number + 1) for number in range(len(rows))]
    n_open = sum(not row.cells[-1] for row in rows)
    all_open = all(not row.cells[-1] and not row.text.rstrip("\r\n").endswith('"') for row in rows)
    quoted = all(row.text.startswith('"') for row in (header, *rows))
    if quoted and len(set(names)) == len(names):
        if not n_open or (quotes_text and (counted or not all_open)):
            return True
        return False if all_open and not quotes_text else None
    # With commas, an extra cell may as well be the second half of a number.
    if counted and separator in "\t ":
        return None if n_open else True
    return False if n_open == len(rows) else None


class _Split(NamedTuple):
    """The first rows under one separator, and their usual width."""

    separator: str
    rows: list[_Row]
    width: int
    # The share of the rows that have that width.
    agreement: float

    @classmethod
    def of(cls, lines: list[str], separator: str, escape: str | None) -> "_Split":
        reader, rows, start = csv.reader(lines, delimiter=separator, escapechar=escape), [], 0
        for cells in reader:
            end = reader.line_num
            text = "".join(lines[start:end]) if end > start + 1 else lines[start]
            cells = [*map(clean_text if '"' in text else str.strip, cells)]
            if any(cells):
                rows.append(_Row(cells, text, end))
            start = end
        widths = Counter([len(row.cells) for row in rows])
        del widths[1]
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        return cls(separator, rows, width, widths[width] / max(len(rows), 1))

    def header_row(self, row_names: bool) -> int:
        """Pass over titles, which have too few cells or, from a spreadsheet, mostly empty ones."""
        filled = [len(row.cells) - row.cells.count("") for row in self.rows]
        most = min(max(filled), self.width)
        for number, row in enumerate(self.rows):
            cells = row.cells
            short = number > 0 and filled[number - 1] == self.width - 1
            # If this row holds data, the header is the one above that is a cell short.
            if short and len(cells) == self.width:
                n_numbers = sum(as_value(cell) is not None for cell in cells)
                from_r = cells[0] == "1" or (n_numbers > 0 and row.text.startswith('"'))
                if row_names or from_r or (self.width > 2 and 2 * n_numbers >= filled[number]):
                    return number - 1
            full = 2 * filled[number] > most or (filled[number] == 1 and not cells[0])
            if full and len(cells) >= self.width:
                return number
        return 0


def clean_text(cell: str) -> str:
    """Remove the space around a cell, and quotes that a space kept from being seen as such."""
    text = cell.strip()
    if cell[:1] == " " and len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1].strip()
    return text


def wrong_encoding(path: str, options: CsvFile) -> DataError:
    return DataError(
        f"Cannot read {path}: it is not {options.encoding} text. If it is compressed, or is "
        "Parquet or Arrow, its name must end in .gz, .parquet or the like. If it is text, "
        'name its encoding with gr.csv(path, encoding="cp1252") or --encoding.'
    )


@contextmanager
def explaining(path: str, options: CsvFile) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise wrong_encoding(path, options) from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error}") from error


@contextmanager
def text_of(path: str, options: CsvFile) -> Iterator[IO[str]]:
    encoding = "utf-8-sig" if options.is_utf8 else options.encoding
    with explaining(path, options), io.TextIOWrapper(bytes_of(path), encoding, newline="") as text:
        yield text


def bytes_of(path: str) -> Any:
    return io.BufferedReader(unpacked(path)) if codec_of(path) else open(path, "rb")
