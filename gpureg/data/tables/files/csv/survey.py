"""A look through all of a CSV file, for faults that Arrow would pass over or not locate."""

import os
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gpureg.data.csv_options import ADVICE, MISSING, CsvFile
from gpureg.data.tables.files.csv.layout import (
    ROW_NAMES,
    CsvLayout,
    explaining,
    text_of,
    whole_lines,
)
from gpureg.data.tables.files.formats import codec_of
from gpureg.errors import DataError

# So much stays in a core's cache.
_PIECE_BYTES = 1 << 18
_ANY_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_ESCAPED = re.compile(r"\\.")


class Survey(NamedTuple):
    """What one pass over a file's uncompressed bytes shows. `n_lines` is an estimate."""

    n_bytes: int
    n_lines: float
    has_line_breaks_in_cells: bool


def survey(path: str, options: CsvFile, layout: CsvLayout) -> Survey:
    """Also refuse bytes that are not UTF-8, and a stray quote, which would swallow later rows."""
    n_bytes, n_lines, plain = 0, 0.0, True
    with explaining(path, options):
        size = _PIECE_BYTES if codec_of(path) else min(_PIECE_BYTES, os.path.getsize(path) + 1)
        for piece in whole_lines(path, size):
            text: Any = piece.obj
            n_bytes, n_lines = n_bytes + len(piece), n_lines + _lines_in(text, len(piece))
            if plain and text.find(b'"', 0, len(piece)) >= 0:
                plain = _quotes_are_plain(piece, layout.separator)
            # NumPy finds a byte beyond ASCII three times as fast as `isascii` does.
            if options.is_utf8 and np.frombuffer(piece, np.uint8).max() > 127:
                str(piece, "utf-8")
    return Survey(n_bytes, n_lines, not plain and _follow_quotes(path, options, layout))


def _lines_in(text: bytearray, size: int) -> float:
    """Estimate from the first few lines, since counting all would treble the survey's time."""
    stop = text.find(b"\n", 2048, size) + 1 or size
    return (text.count(b"\n", 0, stop) or text.count(b"\r", 0, stop) or 1) * size / stop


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
