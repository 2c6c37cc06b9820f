"""Columns that a fitter reads apart from its design, from the same parse of a CSV file."""

from gpureg.data.tables.files.keeping import keep_parsed
from gpureg.data.tables.table import Request, Source, Table, TableInput


def read_together(data: TableInput, apart: Request) -> TableInput:
    """Return the input that reads `apart` with the design's columns, and has it when asked."""
    if not data.is_text or not set(apart.names) <= set(data.names):
        return data
    shared: list[Source[Table]] = []

    def open_tables(request: Request) -> Source[Table]:
        def own(table: Table) -> Table:
            return table._replace(
                columns={name: table.columns[name] for name in request.columns},
                labels={name: table.labels[name] for name in request.labels},
            )

        if shared and not request.extras and request == apart:
            return shared[0].map(own)
        columns = tuple(dict.fromkeys(request.columns + apart.columns))
        labels = tuple(dict.fromkeys(request.labels + apart.labels))
        shared[:] = [data.open(request._replace(columns=columns, labels=labels))]
        keep_parsed(shared[0])
        return shared[0].map(own)

    return data._replace(open=open_tables)
