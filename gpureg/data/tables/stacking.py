"""Parts that are read one after another, as one table."""

from collections.abc import Iterator
from typing import Any

from gpureg.backend.place import HOST, Place
from gpureg.data.tables.containers import has_rows
from gpureg.data.tables.frames import aligned, repeated
from gpureg.data.tables.pairing import loaded
from gpureg.data.tables.table import Column, Request, Stream, Table, read_table, shown
from gpureg.errors import DataError


def streamed(request: Request, parts: Any, place: Place = HOST) -> Stream:
    """Return the tables of `parts(request)` with their rows numbered and the extras beside them."""
    request = request._replace(extras=loaded(request.extras))
    single = {key for key, value in request.extras.items() if not has_rows(value)}
    extras = aligned(request, None, None).extras
    columns, labels = (tuple(name for name in names if name not in extras) for names in request[:2])
    own = Request(columns, labels, {}, request.every_row)

    def check_length(n_rows: int, *, final: bool) -> None:
        for key in extras.keys() - single:
            length = extras[key][0].shape[0]
            if length < n_rows or (final and length != n_rows):
                has = f"{n_rows:,}" if final else "more"
                raise DataError(f"{shown(key)} has {length:,} rows, but the data has {has}.")

    def tables() -> Iterator[Table]:
        start = 0
        for part in parts(own):
            stop = start + part.n_rows
            check_length(stop, final=False)

            def read(name: str, as_labels: bool, part: Table = part) -> Column:
                return part.labels[name] if as_labels else part.columns[name]

            with place.active():
                whole = {
                    k: repeated(v, stop, place) if k in single else v for k, v in extras.items()
                }
                table = read_table(request._replace(extras=whole), read, part.n_rows, place, start)
            yield table
            start = stop
        check_length(start, final=True)

    return Stream(tables)
