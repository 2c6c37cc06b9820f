"""Queries as tables. An Arrow dataset streams, and the others are run into memory."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpureg.data import queries
from gpureg.data.containers import index_names, library_of
from gpureg.data.frames import by_name, frame_input
from gpureg.data.pairing import check_has_order, loaded
from gpureg.data.sources import Source
from gpureg.data.stacking import streamed
from gpureg.data.table import Request, Table, TableInput

_DATA = "\0the data"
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
    first: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def open_table(request: Request) -> Source:
        extras = dict(request.extras)
        if not run_once:
            wanted = set(request.names or names[:1])
            own = queries.selected(query, [at for at, name in enumerate(names) if name in wanted])
            found = loaded({_DATA: own} | extras, whole=True)
        elif not first:
            first.append((extras, loaded({_DATA: query} | extras, whole=True)))
            found = dict(first[0][1])
        else:
            given, rows = first[0]
            known = {id(value): rows[key] for key, value in given.items()}
            later = {key: value for key, value in extras.items() if id(value) not in known}
            found = {key: known.get(id(value)) for key, value in extras.items()}
            check_has_order(query, later)
            found |= later | {_DATA: rows[_DATA]}
        return frame_input(found.pop(_DATA)).open(request._replace(extras=found))

    return TableInput(names, open_table, None, index_names=index_names(query, names))


def _dataset_input(dataset: Any) -> TableInput:
    names = tuple(by_name(dataset.schema.names))

    def batches(columns: list[str]) -> Iterator[Any]:
        n_rows = max(_BATCH_CELLS // len(columns), 2048)
        # Arrow would take a name with a leading dot for a path into a struct.
        fields = {name: pc.field(name) for name in columns}
        with queries.reading(dataset):
            scanner = dataset.scanner(
                columns=fields, batch_size=n_rows, batch_readahead=1, fragment_readahead=1
            )
            schema, held, n_held = scanner.projected_schema, list[Any](), 0
            for batch in scanner.to_batches():
                # Small row groups are joined, since each part costs a round of every pass.
                if n_held + len(batch) > n_rows:
                    yield pa.Table.from_batches(held, schema)
                    held, n_held = [], 0
                held.append(batch)
                n_held += len(batch)
            yield pa.Table.from_batches(held, schema)

    def parts(request: Request) -> Iterator[Table]:
        for batch in batches(list(request.names or names[:1])):
            rows = frame_input(batch.replace_schema_metadata(dataset.schema.metadata))
            yield from rows.open(request).each(lambda table: table)

    return TableInput(
        names,
        lambda request: streamed(request, parts),
        None,
        index_names=index_names(dataset, names),
    )
