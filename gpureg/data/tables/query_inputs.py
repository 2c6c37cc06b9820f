"""Queries as tables. An Arrow dataset streams, and the others are run into memory."""

from collections.abc import Iterator
from typing import Any

import pyarrow.compute as pc

from gpureg.data.tables import queries
from gpureg.data.tables.containers import index_names, library_of, pandas_record
from gpureg.data.tables.files.columnar import batch_table, dictionaries_in, gathered
from gpureg.data.tables.frames import by_name, frame_input, streamed
from gpureg.data.tables.pairing import check_has_order, loaded
from gpureg.data.tables.table import DATA, Request, Source, Table, TableInput

_BATCH_CELLS = 1 << 21


def query_input(query: Any) -> TableInput:
    if library_of(query) in ("polars", "duckdb"):
        return _planned_input(query)
    if hasattr(type(query), "scanner"):
        return _dataset_input(query)
    return frame_input(queries.run([query])[0])


def _planned_input(query: Any) -> TableInput:
    names = tuple(by_name(queries.query_names(query)))
    # Run again, such a query may give its rows in another order. So it is run once, and whole.
    run_once = bool(queries.unordered_steps(query, trust_sorts=False))
    # The arguments of that one run, and their rows.
    given: dict[str, Any] = {}
    rows: dict[str, Any] = {}

    def open_table(request: Request) -> Source[Table]:
        extras = dict(request.extras)
        if not run_once:
            wanted = set(request.names or names[:1])
            own = queries.selected(query, [at for at, name in enumerate(names) if name in wanted])
            found = loaded({DATA: own} | extras, whole=True)
        else:
            if not rows:
                rows.update(loaded({DATA: query} | extras, whole=True))
                given.update(extras)
            known = {id(value): rows[key] for key, value in given.items()}
            check_has_order(query, {k: v for k, v in extras.items() if id(v) not in known})
            found = {key: known.get(id(value), value) for key, value in extras.items()}
            found[DATA] = rows[DATA]
        return frame_input(found.pop(DATA)).open(request._replace(extras=found))

    return TableInput(names, open_table, None, index_names=index_names(query, names))


def _dataset_input(dataset: Any) -> TableInput:
    names = tuple(by_name(dataset.schema.names))
    record, dictionaries = pandas_record(dataset), dictionaries_in(dataset.schema)

    def parts(request: Request) -> Iterator[Table]:
        # Arrow would take a name with a leading dot for a path into a struct.
        fields = {name: pc.field(name) for name in request.names or names[:1]}
        n_rows = max(_BATCH_CELLS // max(len(fields), 1), 2048)
        with queries.reading(dataset):
            scanner = dataset.scanner(
                columns=fields, batch_size=n_rows, batch_readahead=1, fragment_readahead=1
            )
            batches = gathered(scanner.to_batches(), n_rows)
            first = next(batches, scanner.projected_schema.empty_table())
            yield batch_table(first, request, record, dictionaries)
            yield from (batch_table(batch, request, record, dictionaries) for batch in batches)

    indexes = index_names(dataset, names)
    return TableInput(names, lambda request: streamed(request, parts), None, index_names=indexes)
