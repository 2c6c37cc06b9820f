"""Parts that are read one after another, as one table."""

from collections.abc import Callable, Iterator

from gpureg.backend.place import HOST, Place
from gpureg.data.tables.containers import has_rows
from gpureg.data.tables.frames import aligned, repeated
from gpureg.data.tables.pairing import loaded
from gpureg.data.tables.table import Request, Stream, Table, read_table, shown
from gpureg.errors import DataError


def streamed(
    request: Request, parts: Callable[[Request], Iterator[Table]], place: Place = HOST
) -> Stream[Table]:
    """Return the tables of `parts(request)` with their rows numbered and the extras beside them."""
    given = loaded(request.extras)
    single = {key for key, value in given.items() if not has_rows(value)}
    extras = aligned(request._replace(extras=given), None, None).extras

    def check_length(n_rows: int, *, final: bool) -> None:
        for key in extras.keys() - single:
            length = extras[key].array.shape[0]
            if length < n_rows or (final and length != n_rows):
                has = f"{n_rows:,}" if final else "more"
                raise DataError(f"{shown(key)} has {length:,} rows, but the data has {has}.")

    def tables() -> Iterator[Table]:
        start = 0
        for part in parts(request.without(extras)):
            stop = start + part.n_rows
            check_length(stop, final=False)
            if extras or part.place is not place:
                with place.active():
                    spread = {key: repeated(extras[key], stop, place) for key in single}
                    whole = request._replace(extras={**extras, **spread})
                    part = read_table(whole, part.read, part.n_rows, place, start)
            yield part._replace(start=start)
            start = stop
        check_length(start, final=True)

    return Stream(tables)
