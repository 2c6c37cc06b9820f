"""The text of a CSV column as numbers, truth values, times or labels."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse, zip_longest
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from gpureg.data.csv_options import CsvFile
from gpureg.data.tables.arrow import from_arrow
from gpureg.data.tables.files.csv.layout import CsvLayout, clean_text
from gpureg.data.tables.files.csv.survey import check_escapes
from gpureg.data.tables.files.gaps import Gaps
from gpureg.data.tables.integer_levels import IntegerLevels, integers_in
from gpureg.data.tables.levels import are_text, as_value
from gpureg.data.tables.respelled import Respelled, with_decimal_point, without_point_zero
from gpureg.data.tables.table import Column, Labels, Request, relabelled
from gpureg.errors import DataError

Batches = Callable[[Request], Iterator[Any]]

TEXT = pa.dictionary(pa.int32(), pa.string())
# For labels that look like integers. As int64 they would lose what tells 007 from 7.
DIGITS = pa.large_string()

_DECIMAL_COMMA = r"^([-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?|[-+]?,\d+)$"
_GROUPED_DIGITS = r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d{1,3})$"
# 08:30:00, and the "2 days 08:30:00" of pandas and DuckDB.
_DURATION = (
    r"^(?:(?P<days>-?\d{1,7}) days? ?)?"
    r"(?:\+?(?P<minus>-?)(?P<hours>\d{1,8}):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?))?$"
)
_INTEGERS = re.compile(r"(?:\n-?\d{1,19})+", re.ASCII)
_WORD = re.compile(r"\n(?=[^\W\d])(?!(true|false|inf|infinity|nan)$)", re.IGNORECASE | re.MULTILINE)
# Labels among which NA may be North America or Namibia.
_CODE = re.compile(
    r"(?!(NO|OK|YES|MAYBE|TRUE|FALSE|MALE|LOW|MID|HIGH|GOOD|BAD|PASS|FAIL|NONE|OTHER)$)[A-Z]{2,5}"
)
_CLEAN = re.compile(r"[-\w]*", re.ASCII)
_MOST_CODES = 26 * 26
_MOST_DIGITS = 18


@dataclass
class ColumnsSoFar:
    """What the files of a folder or a glob have shown of their columns, so that they agree."""

    kinds: dict[str, Literal["text", "typed"]] = field(default_factory=dict)
    labels: dict[str, set[str]] = field(default_factory=dict)
    # For each column in which NA was taken for missing, the first such file.
    with_na: dict[str, str] = field(default_factory=dict)

    def check_na(self) -> None:
        """Refuse an NA that may be a label. It takes all rows to tell, in whatever batches."""
        for name, path in self.with_na.items():
            codes = sorted(filter(_CODE.fullmatch, self.labels[name]))
            if codes and 2 * len(codes) >= len(self.labels[name]):
                raise DataError(
                    f"Column {name!r} of {path} has NA among codes such as {codes[0]}. If it is "
                    "a code too, pass gr.csv(path, keep_default_na=False) or "
                    '--no-default-na. If it means missing, pass na="NA" or --na NA.'
                )


class CsvCells:
    """The conversion of one file's cells."""

    def __init__(self, path: str, options: CsvFile, layout: CsvLayout, seen: ColumnsSoFar) -> None:
        self._path, self._options, self._layout, self._seen = path, options, layout, seen
        self._gaps = Gaps(options)
        self._missing = options.missing | self._gaps.whole
        self._may_group_digits = options.decimal == "," or layout.separator == ";"
        # Where text is quoted, Arrow has made a bare NA null, and any that is left is a label.
        self._na_is_label = layout.quotes_text and "NA" not in options.na
        self._guesses: dict[str, Any] = {}
        self._is_text: dict[str, bool] = {}
        self._unambiguous: set[str] = set()
        self._first_cells = list(zip_longest(*layout.rows, fillvalue=""))

    def guess(self, name: str, position: int) -> Any:
        """Return the type in which to try a column, going by the first rows."""
        if name not in self._guesses:
            self._guesses[name] = self._first_type(position)
        if self._guesses[name] is TEXT:
            self._seen.kinds.setdefault(name, "text")
        return TEXT if self._seen.kinds.get(name) == "text" else self._guesses[name]

    def label_type(self, position: int) -> Any:
        """Return the type in which to read many rows of a column that is wanted as labels."""
        return DIGITS if self._first_type(position) == pa.int64() else TEXT

    def _first_type(self, position: int) -> Any:
        cells = self._first_cells[position] if position < len(self._first_cells) else ()
        absent = self._missing | {"NA"} if self._na_is_label else self._missing
        present = list(filterfalse(absent.__contains__, cells))
        lines = "\n".join(["", *present])
        if _WORD.search(lines):
            return TEXT
        if _INTEGERS.fullmatch(lines):
            return pa.int64()
        # Dates, and numbers whose marks need a closer look, are converted from text.
        plain = self._options.decimal == "." or not self._may_group_digits
        first = as_value(present[0]) if present else None
        return pa.float64() if plain and type(first) in (int, float) else pa.string()

    def column(self, cells: Any, name: str, as_labels: bool, batches: Batches) -> Column:
        """Convert a batch's `cells`. `batches` reads the file afresh."""
        if not as_labels and self._seen.kinds.get(name) != "text":
            typed = cells if pa.types.is_primitive(cells.type) else self._converted(cells, name)
            if typed is None or len(typed) > typed.null_count:
                self._seen.kinds.setdefault(name, "text" if typed is None else "typed")
            if typed is not None:
                return from_arrow(self._without_sentinels(typed), name, as_labels)
        if as_labels and cells.type == DIGITS and (column := self._identifiers(cells, name)):
            return column
        column = labels_in(cells)
        if self._are_clean(column.levels):
            self._note_labels(name, (), column.levels)
        else:
            levels = [self._label(level) for level in column.levels]
            absent = (cell for cell, x in zip(column.levels, levels, strict=True) if x is None)
            self._note_labels(name, absent, levels)
            column = relabelled(column, levels)
            column = self._respelled(column, name, batches) if as_labels else column
        return column._replace(csv_path=self._path if as_labels else None, trimmed=True)

    def _identifiers(self, cells: Any, name: str) -> Labels | None:
        """Return the labels without a text for each, if all are plain digits or missing."""
        import pyarrow.compute as pc

        absent = self._missing - {"NA"} if self._na_is_label else self._missing
        gaps: list[str] = []
        if any(map(str.isdigit, absent)) or not _are_digits(cells):
            is_gap = pc.is_in(cells, pa.array(list(absent), DIGITS))
            gaps = cells.filter(is_gap).unique().to_pylist()
            if not _are_digits(cells := pc.if_else(is_gap, None, cells)):
                return None
        column = from_arrow(cells.cast(pa.int64()), name, as_labels=True)
        assert isinstance(column, Labels)
        if (values := integers_in(column.levels)) is None:
            return None
        levels = IntegerLevels(values, is_text=True)
        self._note_labels(name, gaps, levels)
        return Labels(column.codes, levels, csv_path=self._path, trimmed=True)

    def _are_clean(self, cells: Sequence[str]) -> bool:
        """Say whether `_label` would leave them all alone, as it does most identifiers."""
        return bool(_CLEAN.fullmatch("".join(cells))) and self._missing.isdisjoint(cells)

    def _label(self, cell: str) -> str | None:
        text = clean_text(cell)
        if text in self._missing and not (text == "NA" and self._na_is_label):
            return None
        if text in self._gaps:
            return None
        if "\\" in text and text.endswith('"'):
            check_escapes(self._path, self._options, self._layout)
        return unicodedata.normalize("NFC", text)

    def _respelled(self, column: Labels, name: str, batches: Batches) -> Labels:
        """Spell the labels that may be numbers as those of any other part are."""
        written, full = column.levels, self._with_points(column.levels)
        short = tuple(map(without_point_zero, full))
        if short == written:
            return column
        if has_both := len(set(short)) < len(short) and self._holds_text(name, batches):
            own = set(full)
            short = tuple([a if b in own else b for a, b in zip(full, short, strict=True)])
        column = relabelled(column, list(short))
        levels = Respelled(column.levels)
        levels.written = tuple(dict(zip(short, written, strict=True)).values())
        levels.has_both = has_both
        if len(levels) < len(short):
            levels.merged = sorted(
                {b for a, b in zip(full, short, strict=True) if a != b} & {*full}
            )
        return column._replace(levels=levels)

    def _with_points(self, labels: Iterable[str]) -> list[str]:
        return list(map(with_decimal_point, labels) if self._options.decimal == "," else labels)

    def _holds_text(self, name: str, batches: Batches) -> bool:
        """Read the whole column, since what shows it to be text may be in another batch."""
        if name not in self._is_text:
            cells: set[str] = set()
            for batch in batches(Request((), (name,), {})):
                cells.update(labels_in(batch[name]).levels)
            labels = self._with_points(filter(None, map(self._label, cells)))
            self._is_text[name] = are_text(set(labels))
        return self._is_text[name]

    def _note_labels(self, name: str, absent: Iterable[str], levels: Sequence[str | None]) -> None:
        """`absent` are the cells that were taken for missing."""
        labels = self._seen.labels.setdefault(name, set())
        if len(labels) <= 2 * _MOST_CODES:
            labels.update(filter(None, levels[: 4 * _MOST_CODES]))
        if "NA" not in self._options.na and "NA" in map(clean_text, absent):
            self._seen.with_na.setdefault(name, self._path)

    def _converted(self, cells: Any, name: str) -> Any:
        """Return text as the first type that every cell has, or None if there is none."""
        import pyarrow.compute as pc

        text = pc.utf8_trim(pc.utf8_trim_whitespace(cells.cast(pa.string())), ' "')
        absent = pc.or_kleene(pc.is_in(text, pa.array(list(self._missing))), pc.is_null(text))
        if pc.all(absent).as_py() and pc.any(pc.equal(text, "NA")).as_py():
            # Rows that hold nothing else may be those of one region.
            if self._na_is_label and name not in self._seen.kinds:
                return None
            self._note_labels(name, ("NA",), [None])
        text = pc.if_else(absent, None, text) if pc.any(absent).as_py() else text
        for source, kind in self._readings(text):
            with suppress(pa.ArrowInvalid):
                # A failing cast is slow, and the first cells nearly always show it.
                source.slice(0, 100).cast(kind)
                typed = source.cast(kind)
                break
        else:
            return None
        if kind == pa.float64() and self._may_group_digits and self._options.decimal is None:
            if name not in self._unambiguous and _all_match(text, _GROUPED_DIGITS):
                raise DataError(
                    f"In column {name!r} of {self._path}, the dots may be decimal points or may "
                    'separate thousands. Say which with gr.csv(path, decimal=".") or decimal=",".'
                )
            self._unambiguous.add(name)
        return typed

    def _readings(self, text: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the types to try, each with the cells in the form that Arrow casts to it."""
        import pyarrow.compute as pc

        if self._options.decimal != ",":
            yield from [(text, pa.int64()), (text, pa.float64())]
        elif _all_match(text, _DECIMAL_COMMA):
            numbers = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
            yield from [(numbers, pa.int64()), (numbers, pa.float64())]
        yield text, pa.bool_()
        yield from [(text, pa.timestamp("us")), (text, pa.timestamp("us", "UTC"))]
        if _all_match(text, r"^\d{4}-\d\d-\d\d"):
            # Nanoseconds would end in 2262, and a date in days has no room for them anyway.
            short = pc.replace_substring_regex(text, r"([.,]\d{6})\d+", r"\1")
            short = pc.replace_substring(pc.replace_substring(short, " UTC", "Z"), ",", ".")
            yield from [(short, pa.timestamp("us")), (short, pa.timestamp("us", "UTC"))]
        # With no clock time among them, "3 days" and "7 days" are more likely labels.
        if _all_match(text, _DURATION) and pc.any(pc.match_substring(text, ":")).as_py():
            yield _microseconds(text), pa.duration("us")

    def _without_sentinels(self, typed: Any) -> Any:
        """Blank the numbers that mean missing, however they are spelled."""
        if not self._gaps.numbers or typed.type not in (pa.int64(), pa.float64()):
            return typed
        import pyarrow.compute as pc

        values = typed.cast(pa.float64(), safe=False)
        return pc.if_else(pc.is_in(values, pa.array(self._gaps.numbers)), None, typed)


def labels_in(cells: Any) -> Labels:
    # Each block of a file has a dictionary of its own, and Arrow joins them far faster than Python.
    joined = cells.unify_dictionaries().combine_chunks() if cells.type == TEXT else cells
    column = from_arrow(joined, "", as_labels=True)
    assert isinstance(column, Labels)
    return column


def _are_digits(cells: Any) -> bool:
    """Say whether each cell is null, or spells an int64 with digits alone and no leading zero."""
    for chunk in filter(len, cells.drop_null().chunks):
        _, offsets, data = chunk.buffers()
        starts = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
        text, lengths = np.frombuffer(data or b"", np.uint8), np.diff(starts)
        if lengths.min() < 1 or lengths.max() > _MOST_DIGITS:
            return False
        own = text[starts[0] : starts[-1]]
        if own.min() < ord("0") or own.max() > ord("9"):
            return False
        if (lengths[text[starts[:-1]] == ord("0")] > 1).any():
            return False
    return True


def _microseconds(durations: Any) -> Any:
    import pyarrow.compute as pc

    parts = pc.extract_regex(durations, _DURATION)

    def number(name: str) -> Any:
        text = pc.struct_field(parts, name)
        return pc.if_else(pc.equal(text, ""), "0", text).cast(pa.float64()).to_numpy()

    clock = 3600 * number("hours") + 60 * number("minutes") + number("seconds")
    sign = pc.if_else(pc.equal(pc.struct_field(parts, "minus"), "-"), -1.0, 1.0).to_numpy()
    ticks = np.rint(1e6 * (86_400 * number("days") + sign * clock))
    return pa.array(ticks, from_pandas=True).cast(pa.int64(), safe=False)


def _all_match(text: Any, pattern: str) -> bool:
    import pyarrow.compute as pc

    parts = (text.slice(0, 100), text)
    return all(
        pc.all(pc.match_substring_regex(each, pattern), min_count=0).as_py() for each in parts
    )
