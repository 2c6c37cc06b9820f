"""Parts that are read one after another, as one table."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpureg.backend.place import HOST, Place
from gpureg.data.tables.frames import one_input
from gpureg.data.tables.pairing import check_has_order, has_rows, loaded
from gpureg.data.tables.series import aligned, repeated, shared_index
from gpureg.data.tables.sources import Source, Stream
from gpureg.data.tables.table import Column, Request, Table, TableInput, read_table, shown
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name


def list_input(frames: Sequence[Any]) -> TableInput:
    """Describe frames that are read one after another, as if they were stacked."""
    if not frames:
        raise DataError("The list of frames is empty.")
    inputs = [one_input(frame) for frame in frames]
    place, stored = inputs[0].place, inputs[0].index_names

    def open_tables(request: Request) -> Source:
        for number, each in enumerate(inputs):
            for name in (
                set(request.columns + request.labels) - set(each.names) - set(request.extras)
            ):
                raise DataError(unknown_name(name, each.names, f"Frame {number} of the list"))

        for frame in frames:
            check_has_order(frame, request.extras)
        indexes = [each.index for each in inputs]
        if request.extras and all(index is not None for index in indexes):
            shared_index(request.extras, indexes[0].append(indexes[1:]))

        def parts(own: Request) -> Iterator[Table]:
            for each in inputs:
                with each.place.active():
                    tables = each.open(own)
                yield from tables.each(lambda table: table)

        return streamed(request, parts, place)

    return TableInput(inputs[0].names, open_tables, None, place, index_names=stored)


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
