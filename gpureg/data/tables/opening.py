"""From a user's table, or a list of them, to the code that reads its kind of container."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpureg.data.tables.containers import (
    container_kind,
    field_names,
    is_lazy_frame,
    is_xarray,
    native,
)
from gpureg.data.tables.frames import frame_input, mapping_input, shared_index, streamed
from gpureg.data.tables.pairing import check_coordinates, check_has_order
from gpureg.data.tables.table import Request, Source, Table, TableInput
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name


def one_input(data: Any) -> TableInput:
    kind = container_kind(data := native(data))
    if is_lazy_frame(data):
        from gpureg.data.tables import partitions

        return partitions.frame_input(data)
    if kind == "query":
        from gpureg.data.tables.query_inputs import query_input

        return query_input(data)
    if kind == "frame" and is_xarray(data):
        from gpureg.data.tables.gridded import dataset_input

        return dataset_input(data)
    if kind == "frame":
        return frame_input(data)
    if isinstance(data, Mapping):
        return mapping_input(data)
    if field_names(data):
        return mapping_input({name: data[name] for name in data.dtype.names})
    raise DataError(
        "The data must be a data frame, a mapping of names to arrays, a path, or a list of frames; "
        f"got {type(data).__name__}."
    )


def list_input(frames: Sequence[Any]) -> TableInput:
    """Describe frames that are read one after another, as if they were stacked."""
    if not frames:
        raise DataError("The list of frames is empty.")
    inputs = [one_input(frame) for frame in frames]
    place, stored = inputs[0].place, inputs[0].index_names

    def open_tables(request: Request) -> Source[Table]:
        for number, each in enumerate(inputs):
            for name in set(request.names) - set(each.names):
                raise DataError(unknown_name(name, each.names, f"Frame {number} of the list"))

        for frame in frames:
            check_has_order(frame, request.extras)
        indexes = [each.index for each in inputs]
        if request.extras and all(index is not None for index in indexes):
            stacked = indexes[0].append(indexes[1:])
            shared_index(request.extras, stacked)
            check_coordinates(request.extras, stacked)

        def parts(own: Request) -> Iterator[Table]:
            for each in inputs:
                with each.place.active():
                    tables = each.open(own)
                yield from tables.each(lambda table: table)

        return streamed(request, parts, place)

    counts = [each.n_rows for each in inputs if each.n_rows is not None]
    n_rows = sum(counts) if len(counts) == len(inputs) else None
    return TableInput(inputs[0].names, open_tables, n_rows, place, index_names=stored)
