"""Named columns in memory, whatever they were read from."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpureg.backend.kernels.labelling import code_numbers
from gpureg.backend.place import HOST, Array, Place, place_of
from gpureg.data.tables.screening import RowMask
from gpureg.data.tables.sources import Source

# Of a design, and so of a factor's levels.
MOST_COLUMNS = 20_000
# Arrays that come beside a table are held under keys that no column can have.
RESPONSE, WEIGHTS, OFFSET = "\0y", "\0weights", "\0offset"


class Numbers(NamedTuple):
    """`kind` is "number", "integer", "boolean" or "days". Missing values are NaN."""

    values: Array
    kind: str = "number"


class Labels(NamedTuple):
    """Row i has `levels[codes[i]]`, and the code after the last level means missing.

    `declared` levels come in an order that the user chose. `loose` ones are the text of a file,
    which may stand for numbers, and `loose` is then its path.
    """

    codes: Array
    levels: tuple[Any, ...]
    declared: bool = False
    loose: bool | str = False


Column = Numbers | Labels


class Table(NamedTuple):
    """`columns` are typed by what they hold, and `labels` were asked for as labels."""

    columns: Mapping[str, Column]
    labels: Mapping[str, Labels]
    n_rows: int
    place: Place = HOST
    start: int = 0
    left_out: RowMask | None = None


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
        return tuple(n for n in dict.fromkeys(self.columns + self.labels) if n not in self.extras)


class TableInput(NamedTuple):
    """A user's table before any of it is read. `n_rows` is None if only reading can tell.

    `advice` ends a message about an unknown column.
    """

    names: tuple[str, ...]
    open: Callable[[Request], Source]
    n_rows: int | None
    place: Place = HOST
    index: Any = None
    advice: str = ""
    # Columns that hold a stored pandas index, which a dot in a formula leaves out.
    index_names: tuple[str, ...] = ()
    # For a lazy table, an empty one with its columns.
    outline: "TableInput | None" = None


def shown(key: str) -> str:
    """Say what a column's key refers to, for a message."""
    return key.strip("\0") if key.startswith("\0") else f"Column {key!r}"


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

    def fetch(name: str, as_labels: bool) -> Any:
        if read and name not in request.extras:
            column = read(name, as_labels)
        else:
            values, *rest = column = request.extras[name]
            column = type(column)(values[start : start + n_rows], *rest)
        if as_labels and isinstance(column, Numbers):
            column = labels_of(column)
        return type(column)(place.put(column[0]), *column[1:])

    columns = {name: fetch(name, False) for name in request.columns}
    labels = {name: fetch(name, True) for name in request.labels}
    return Table(columns, labels, n_rows, place, start)


def labels_of(column: Numbers) -> Labels:
    """Treat each distinct number as a level."""
    values = column.values
    with (place := place_of(values)).active():
        if place.xp.isdtype(values.dtype, "bool"):
            return Labels(place.xp.astype(values, place.xp.int32), (False, True))
        if place is HOST and len(values) > 1000:
            from gpureg.data.tables.arrow import hashed

            # Hashing is several times faster than a sort.
            found: Any = hashed(values)
        else:
            found = code_numbers(values)
    codes, distinct, *_ = found
    convert = {"integer": int, "boolean": bool}.get(column.kind, float)
    return Labels(codes, tuple(map(convert, distinct)))
