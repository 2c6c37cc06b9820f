"""Named columns in memory, and an input as an ordered series of such parts."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeGuard, TypeVar

import numpy as np

from gpureg.backend.labelling import code_numbers
from gpureg.backend.place import HOST, Array, Place, place_of
from gpureg.data.tables.integer_levels import integer_levels
from gpureg.data.tables.integers import has_large_integers
from gpureg.data.tables.screening import RowMask

# Of a design, and so of a factor's levels.
MOST_COLUMNS = 20_000
_CACHED_ROWS = 1 << 15
# Arrays that come beside a table are held under keys that no column can have.
RESPONSE, WEIGHTS, OFFSET, DATA = "\0y", "\0weights", "\0offset", "\0the data"

Part_co = TypeVar("Part_co", covariant=True)
Value = TypeVar("Value")
Combine = Callable[[Value, Value], Value]


class Source(Protocol[Part_co]):
    """The parts may be tables or chunks. A source may be read any number of times."""

    def map(self, change: Callable[[Part_co], Any]) -> "Source[Any]":
        """Return the source whose parts are `change` of these."""

    def fold(self, work: Callable[[Part_co], Value], combine: Combine[Value]) -> Value:
        """Combine, in order, the results of `work` on the parts."""

    def each(self, work: Callable[[Part_co], Value]) -> Iterator[Value]:
        """Yield `work` of each part, reading no further than the results are taken."""


@dataclass(frozen=True, slots=True)
class InMemory(Generic[Part_co]):
    """One part, held as it is. `check` raises if what it was read from has since changed."""

    part: Part_co
    check: Callable[[], None] | None = None

    def map(self, change: Callable[[Part_co], Any]) -> Source[Any]:
        return InMemory(change(self.part), self.check)

    def fold(self, work: Callable[[Part_co], Value], combine: Combine[Value]) -> Value:
        if self.check:
            self.check()
        return work(self.part)

    def each(self, work: Callable[[Part_co], Value]) -> Iterator[Value]:
        yield work(self.part)


@dataclass(frozen=True)
class Stream(Generic[Part_co]):
    """Parts that are made afresh for each pass, of which only a few are in memory at a time."""

    parts: Callable[[], Iterator[Part_co]]

    def map(self, change: Callable[[Part_co], Any]) -> Source[Any]:
        return Stream(lambda: map(change, self.parts()))

    def fold(self, work: Callable[[Part_co], Value], combine: Combine[Value]) -> Value:
        return reduce(combine, map(work, self.parts()))

    def each(self, work: Callable[[Part_co], Value]) -> Iterator[Value]:
        return map(work, self.parts())


def is_by_dask(source: Source[Any]) -> bool:
    """Say whether the work on the parts is done in Dask's tasks."""
    return hasattr(source, "workers")


class Numbers(NamedTuple):
    """Missing values are NaN, so integers and truth values with gaps are held as floats."""

    values: Array
    kind: Literal["number", "integer", "large integer", "boolean", "days"] = "number"
    # Whether days count from 1970-01-01, unlike those of a duration or a time of day.
    is_date: bool = False

    @property
    def array(self) -> Array:
        return self.values

    def with_array(self, array: Array) -> "Numbers":
        return Numbers(array, *self[1:])


class Labels(NamedTuple):
    """Row i has `levels[codes[i]]`, and the code after the last level means missing.

    `declared` levels come in an order that the user chose. If they are the text of a CSV file,
    which may stand for numbers, `csv_path` names it. `lost_order` marks a categorical whose order
    cannot be told, and `trimmed` any text from a CSV file.
    """

    codes: Array
    levels: Sequence[Any]
    declared: bool = False
    csv_path: str | None = None
    lost_order: bool = False
    trimmed: bool = False

    @property
    def array(self) -> Array:
        return self.codes

    def with_array(self, array: Array) -> "Labels":
        return Labels(array, *self[1:])


Column = Numbers | Labels


class Table(NamedTuple):
    """`columns` are typed by what they hold, and `labels` were asked for as labels."""

    columns: Mapping[str, Column]
    labels: Mapping[str, Labels]
    n_rows: int
    place: Place = HOST
    start: int = 0
    left_out: RowMask | None = None

    def read(self, name: str, as_labels: bool) -> Column:
        return self.labels[name] if as_labels else self.columns[name]


class Keys(NamedTuple):
    """A table's keys for what comes beside the design."""

    weights: str | None = None
    offset: str | None = None
    groups: tuple[str, ...] = ()


class Request(NamedTuple):
    """The columns to read, those to read as labels, and arrays to align with the rows."""

    columns: tuple[str, ...]
    labels: tuple[str, ...]
    extras: Mapping[str, Any]
    # A prediction must line up with every row of a file, even one that is empty.
    every_row: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that must come from the table itself."""
        return tuple([n for n in dict.fromkeys(self.columns + self.labels) if n not in self.extras])

    def without(self, names: Collection[str]) -> "Request":
        """Return the request for the table's other columns, with nothing beside them."""
        columns = tuple([name for name in self.columns if name not in names])
        labels = tuple([name for name in self.labels if name not in names])
        return Request(columns, labels, {}, self.every_row)


class TableInput(NamedTuple):
    """A user's table before any of it is read. `n_rows` is None if only reading can tell.

    `advice` ends a message about an unknown column.
    """

    names: tuple[str, ...]
    open: Callable[[Request], Source[Table]]
    n_rows: int | None
    place: Place = HOST
    index: Any = None
    advice: str = ""
    # Columns that hold a stored pandas index, which a dot in a formula leaves out.
    index_names: tuple[str, ...] = ()
    # For a lazy table, an empty one with its columns.
    outline: "TableInput | None" = None
    # Whether reading one column takes a parse of them all, as in a CSV file.
    is_text: bool = False


def shown(key: str) -> str:
    """Say what a column's key refers to, for a message."""
    return key.strip("\0") if key.startswith("\0") else f"Column {key!r}"


def is_timed(column: Column) -> TypeGuard[Numbers]:
    return isinstance(column, Numbers) and column.kind == "days"


def is_blank(column: Column) -> bool:
    """Say whether a column has no value at all, in which case its kind means nothing."""
    if isinstance(column, Labels):
        return not column.levels
    with (place := place_of(column.values)).active():
        return not bool(place.xp.any(column.values == column.values))


def read_table(
    request: Request,
    read: Callable[[str, bool], Column] | None,
    n_rows: int,
    place: Place = HOST,
    start: int = 0,
) -> Table:
    """Read the columns of `request`, whose extras are already columns of the whole input."""
    is_fit, extras = not request.every_row, request.extras

    def fetch(name: str, as_labels: bool) -> Any:
        if read and name not in extras:
            column = read(name, as_labels)
        else:
            column = extras[name]
            column = column.with_array(column.array[start : start + n_rows])
        if isinstance(column, Numbers):
            if as_labels:
                column = labels_of(column)
            elif column.kind == "integer" and is_fit and has_large_integers(column.values):
                column = Numbers(column.values, "large integer")
        array = place.put(column[0])
        return column if array is column[0] else column.with_array(array)

    columns = {name: fetch(name, False) for name in request.columns}
    labels = {name: fetch(name, True) for name in request.labels}
    return Table(columns, labels, n_rows, place, start)


def labels_of(column: Numbers) -> Labels:
    """Treat each distinct number as a level."""
    values = column.values
    convert = {"integer": int, "large integer": int, "boolean": bool}.get(column.kind, float)
    with (place := place_of(values)).active():
        if place.xp.isdtype(values.dtype, "bool"):
            return Labels(place.xp.astype(values, place.xp.int32), (False, True))
        is_whole = place is HOST and len(values) and values.dtype.kind in "iu"
        if is_whole and (counted := _by_range(values)):
            return counted
        if place is HOST and len(values) > 1000:
            # Hashing is several times faster than a sort.
            hashed = _hashed(values)
            if is_whole and convert is int:
                return hashed
            return hashed._replace(levels=tuple(map(convert, hashed.levels)))
        codes, distinct = code_numbers(values)
    return Labels(codes, tuple(map(convert, distinct)))


def without_its_order(column: Column) -> Labels:
    """Return a categorical that was stored as its plain values."""
    return (column if isinstance(column, Labels) else labels_of(column))._replace(lost_order=True)


def _by_range(values: Array) -> Labels | None:
    """Code NumPy integers by their distance from the least, if they lie close together."""
    lowest, highest = int(values.min()), int(values.max())
    if highest - lowest >= min(2 * len(values), 2**31 - 1):
        return None
    codes, present = np.empty(len(values), np.int32), np.zeros(highest - lowest + 1, bool)
    for start in range(0, len(values), _CACHED_ROWS):
        rows = slice(start, start + _CACHED_ROWS)
        codes[rows] = offsets = np.subtract(
            values[rows], np.array(lowest, values.dtype), dtype=np.intp, casting="unsafe"
        )
        present[offsets] = True
    # Narrow integers may wrap around here, but their sums are right.
    distinct = np.flatnonzero(present).astype(values.dtype) + np.array(lowest, values.dtype)
    if len(distinct) < len(present):
        codes = (np.cumsum(present, dtype=np.int32) - 1)[codes]
    return Labels(codes, integer_levels(distinct))


def _hashed(values: Array) -> Labels:
    """Return NumPy numbers as labels, in the order in which they first appear."""
    import pyarrow as pa

    is_odd_float = values.dtype.kind == "f" and values.dtype.char not in "df"
    values = np.ascontiguousarray(values, "d" if is_odd_float else values.dtype.newbyteorder("="))
    kind, buffers = pa.from_numpy_dtype(values.dtype), [None, pa.py_buffer(values)]
    found = pa.Array.from_buffers(kind, len(values), buffers).dictionary_encode()
    codes = np.frombuffer(found.indices.buffers()[1], np.int32, len(values))
    distinct = np.frombuffer(found.dictionary.buffers()[1], values.dtype, len(found.dictionary))
    if values.dtype.kind != "f":
        return Labels(codes, integer_levels(distinct))
    return relabelled(Labels(codes, ()), [x if x == x else None for x in distinct.tolist()])


def relabelled(column: Labels, levels: list[Any]) -> Labels:
    """Give each code a new level. Equal levels merge, and None means missing."""
    numbers = {
        level: i for i, level in enumerate(dict.fromkeys(x for x in levels if x is not None))
    }
    if len(numbers) < len(levels):
        lookup = np.array([numbers.get(level, len(numbers)) for level in (*levels, None)], np.int32)
        column = column._replace(codes=lookup[column.codes])
    return column._replace(levels=tuple(numbers))
