"""Queries as tables. An Arrow dataset streams, and the others are run into memory."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpureg.data.tables import queries
from gpureg.data.tables.arrow import from_arrow
from gpureg.data.tables.containers import categorical_names, index_names, library_of
from gpureg.data.tables.files.columnar import gathered
from gpureg.data.tables.frames import by_name, frame_input
from gpureg.data.tables.pairing import check_has_order, loaded
from gpureg.data.tables.stacking import streamed
from gpureg.data.tables.table import (
    Column,
    Numbers,
    Request,
    Source,
    Table,
    TableInput,
    labels_of,
    read_table,
)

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
    schema, categorical = dataset.schema, categorical_names(dataset)

    def table(batch: Any, request: Request) -> Table:
        def read(name: str, as_labels: bool) -> Column:
            if name not in categorical:
                return from_arrow(batch[name], name, as_labels)
            # Parquet stores a categorical of numbers as plain numbers, and so loses its order.
            declared = pa.types.is_dictionary(schema.field(name).type)
            column = from_arrow(batch[name], name, as_labels=True, declared=declared)
            return labels_of(column) if isinstance(column, Numbers) else column

        return read_table(request, read, len(batch))

    def parts(request: Request) -> Iterator[Table]:
        # Arrow would take a name with a leading dot for a path into a struct.
        fields = {name: pc.field(name) for name in request.names or names[:1]}
        n_rows = max(_BATCH_CELLS // max(len(fields), 1), 2048)
        with queries.reading(dataset):
            scanner = dataset.scanner(
                columns=fields, batch_size=n_rows, batch_readahead=1, fragment_readahead=1
            )
            batches = gathered(scanner.to_batches(), n_rows)
            yield table(next(batches, scanner.projected_schema.empty_table()), request)
            yield from (table(batch, request) for batch in batches)

    return TableInput(
        names,
        lambda request: streamed(request, parts),
        None,
        index_names=index_names(dataset, names),
    )
