"""A look through all of a CSV file, for faults that Arrow would pass over or not locate."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from gpureg.data.csv_options import ADVICE, MISSING, CsvFile
from gpureg.data.tables.files.csv.layout import ROW_NAMES, CsvLayout, bytes_of, explaining, text_of
from gpureg.data.tables.files.formats import codec_of
from gpureg.errors import DataError

# So much stays in a core's cache.
_PIECE_BYTES = 1 << 18
_SAMPLE_BYTES, _MOST_SAMPLES = 1 << 11, 256
_ANY_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_ESCAPED = re.compile(r"\\.")


class LineBreaksError(Exception):
    """Some cells hold line breaks, so the file cannot be cut at any line end."""


class Survey:
    """The checks of one file, for bytes that are not UTF-8 and for a quote that would swallow rows.

    They are made as the text goes to the parser, since reading it costs more than they do.
    """

    def __init__(self, path: str, options: CsvFile, layout: CsvLayout) -> None:
        self._path, self._options, self._layout = path, options, layout
        # None while all quotes have been plain.
        self.has_line_breaks: bool | None = None
        self._is_complete = False

    def pieces(self, size: int) -> Generator[memoryview, None, None]:
        """Yield checked pieces of whole rows, or raise `LineBreaksError`."""
        for piece in whole_lines(self._path, size):
            self._check(piece)
            if self.has_line_breaks:
                raise LineBreaksError
            yield piece
        self._is_complete = True

    def complete(self) -> None:
        """Check the whole file now, for a parser that reads it by itself."""
        if not self._is_complete:
            with explaining(self._path, self._options):
                for piece in whole_lines(self._path, _PIECE_BYTES):
                    self._check(piece)
            self._is_complete = True

    def _check(self, piece: memoryview) -> None:
        if self._is_complete:
            return
        # NumPy finds a byte beyond ASCII three times as fast as `isascii` does.
        if self._options.is_utf8 and np.frombuffer(piece, np.uint8).max() > 127:
            str(piece, "utf-8")
        buffer: Any = piece.obj
        has_quotes = self.has_line_breaks is None and buffer.find(b'"', 0, len(piece)) >= 0
        if has_quotes and not _quotes_are_plain(piece, self._layout.separator):
            self.has_line_breaks = _follow_quotes(self._path, self._options, self._layout)


def measure(path: str, options: CsvFile, layout: CsvLayout) -> tuple[int, float]:
    """Return a file's size unpacked, and its lines as estimated from samples throughout it."""
    window = min(max(layout.least_block, _SAMPLE_BYTES), _PIECE_BYTES)

    def lines_per_byte(text: bytes) -> float:
        return (text.count(b"\n") or text.count(b"\r") or 1) / max(len(text), 1)

    size, n_lines = 0, 0.0
    with explaining(path, options), bytes_of(path) as file:
        if codec_of(path):
            while text := file.read(_PIECE_BYTES):
                size += len(text)
                n_lines += len(text) * lines_per_byte(text[:window])
            return size, n_lines
        size = file.seek(0, os.SEEK_END)
        n_samples = min(size // (16 * window) + 1, _MOST_SAMPLES)
        for number in range(n_samples):
            file.seek(size * number // n_samples)
            n_lines += size / n_samples * lines_per_byte(file.read(window))
    return size, n_lines


def whole_lines(path: str, size: int) -> Iterator[memoryview]:
    """Yield a file's bytes in pieces of about `size`, which end at line ends.

    Each is a view of the start of one buffer, since fresh memory costs more than the reading.
    """
    text, kept = bytearray(size), 0
    with bytes_of(path) as file:
        while (stop := kept + file.readinto(memoryview(text)[kept:])) == len(text):
            if cut := (text.rfind(b"\n") + 1) or (text.rfind(b"\r") + 1):
                yield memoryview(text)[:cut]
                kept = stop - cut
                text[:kept] = text[cut:]
            else:
                text, kept = text + bytes(stop), stop
        if stop:
            yield memoryview(text)[:stop]


def _quotes_are_plain(text: memoryview, separator: str) -> bool:
    """Say whether every quote opens a cell or closes one on the same line."""
    codes = np.frombuffer(text, np.uint8)
    # One comparison of all the bytes leaves few to be told apart.
    marks = np.flatnonzero(codes <= ord('"'))
    low = codes[marks]
    marks = marks[(low == ord('"')) | (low == ord("\n")) | (low == ord("\r"))]
    quotes = np.flatnonzero(codes[marks] == ord('"'))
    # No line end is between the two of a pair if they are neighbours among the marks.
    if len(quotes) % 2 or (quotes[1::2] - quotes[::2] > 1).any():
        return False
    opening = marks[quotes[::2]]
    before = codes[opening[opening > 0] - 1].tobytes()
    return not before.translate(None, f'{separator}\r\n"'.encode())


def _follow_quotes(path: str, options: CsvFile, layout: CsvLayout) -> bool:
    mark, width = re.escape(layout.separator), len(layout.header)
    cell = rf'(?:"(?:[^"]++|"")*+"|(?!"))[^{mark}]*+'
    closed = re.compile(rf"{cell}(?:{mark}{cell})*+").fullmatch
    # The quote that would close the cell is one that opens another.
    runs_on = re.compile(rf'(?:[^"]++|"")*+" *+[^{mark}\r\n]').match
    columns = zip(*(row for row in layout.rows if len(row) == width), strict=True)
    numeric = [j for j, cells in enumerate(columns) if _are_numbers(cells)]

    def looks_like_a_row(line: str) -> bool:
        cells = line.split(layout.separator)
        return len(cells) >= width and _are_numbers(cells[j].strip().strip('"') for j in numeric)

    def is_swallowed(line: str) -> bool:
        # A quote at the end of some text is the proper end of a cell.
        ends_text = '"' in line and f'{layout.separator}"' not in line
        return not ends_text and looks_like_a_row(line) and looks_like_a_row(opening)

    found, opened_at, opening = False, 0, ""
    with text_of(path, options) as file:
        for number, line in islice(enumerate(file, 1), layout.n_lines_above, None):
            line = _ESCAPED.sub("_", line) if options.escape else line
            if not opened_at:
                if '"' in line and not closed(line):
                    found, opened_at, opening = True, number, line
            elif runs_on(line) or is_swallowed(line):
                break
            elif closed(f'"{line}'):
                opened_at = 0
    if opened_at:
        check_escapes(path, options, layout)
        raise DataError(
            f"Line {opened_at:,} of {path} opens a quote that runs over the rows after it. Close "
            "or remove it or, if a cell really holds such lines, load the file as a data frame."
        )
    return found


def check_escapes(path: str, options: CsvFile, layout: CsvLayout) -> None:
    """Refuse a line whose quotes pair up only if backslashes escape some of them."""
    if options.escape:
        return
    mark = re.escape(layout.separator)
    cell = rf'(?:"(?:[^"]++|"")*+"|[^"{mark}]*+)'
    is_proper = re.compile(rf"{cell}(?:{mark}{cell})*+\s*").fullmatch
    with text_of(path, options) as file:
        for number, line in enumerate(file, 1):
            if '\\"' in line and not is_proper(line) and is_proper(_ESCAPED.sub("_", line)):
                raise DataError(
                    f'Line {number:,} of {path} has a quote written as \\", as Spark and R do. '
                    'Pass gr.csv(path, escape="\\\\") or --backslash-escapes.'
                )


def _are_numbers(cells: Iterable[str]) -> bool:
    present = [cell for cell in cells if cell not in MISSING]
    return bool(present) and all(map(_ANY_NUMBER.fullmatch, present))


def ragged_line(path: str, options: CsvFile, layout: CsvLayout, text: str, width: int) -> DataError:
    """Return the error for a row of `width` cells, which is found by its `text`."""
    check_escapes(path, options, layout)
    wanted = text.splitlines()[0].strip()
    with text_of(path, options) as file:
        lines = islice(enumerate(file, 1), layout.n_lines_above, None)
        where = next((f"Line {n:,}" for n, line in lines if line.strip() == wanted), "A line")
    remedy = "Correct or remove it."
    if all(len(row) == len(layout.header) + 1 for row in layout.rows):
        remedy = ROW_NAMES
    if f'{layout.separator} "' in text:
        remedy = "Quotes hold a cell together only if no space comes before them."
    return DataError(
        f"{where} of {path} has {width} cell(s), and the header has {len(layout.header)}. "
        f"{remedy}{ADVICE}"
    )
