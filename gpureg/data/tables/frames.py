"""Data frames, series and mappings of arrays as tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gpureg.backend.place import HOST, Place, current_gpu
from gpureg.data.tables.arrays import result_place
from gpureg.data.tables.containers import (
    PLAIN,
    categorical_names,
    column_names,
    field_names,
    index_names,
    is_frame,
    is_lazy,
    is_pandas,
    is_query,
    is_xarray,
    native,
)
from gpureg.data.tables.pairing import has_rows, loaded
from gpureg.data.tables.series import aligned, as_column, from_series, repeated, shared_index
from gpureg.data.tables.sources import InMemory, Source
from gpureg.data.tables.table import Column, Request, TableInput, read_table
from gpureg.errors import DataError


def by_name(keys: Sequence[Any]) -> dict[str, Any]:
    names = {str(key): key for key in keys}
    if len(names) < len(keys):
        repeated = Counter(map(str, keys)).most_common(1)[0][0]
        raise DataError(f"The data has more than one column named {repeated!r}.")
    return names


def frame_input(frame: Any) -> TableInput:
    """Describe a pandas, polars, PyArrow or cuDF frame."""
    keys, declared = by_name(column_names(frame)), categorical_names(frame)
    n_rows, was_read = len(frame), False
    index = frame.index if hasattr(type(frame), "iloc") else None
    place = HOST if index is None or is_pandas(frame) else current_gpu()

    def read(name: str, as_labels: bool) -> Column:
        return from_series(frame[keys[name]], name, as_labels, declared=name in declared)

    def check_unchanged(request: Request) -> None:
        """A frame may be changed in place between a fit and a later reading of its rows."""
        if len(frame) != n_rows:
            raise _changed(f"it had {n_rows:,} rows and now has {len(frame):,}")
        counts = Counter(column_names(frame))
        for name in (name for name in request.names if counts[keys[name]] != 1):
            raise _changed(f"it no longer has one column named {name!r}")

    def open_table(request: Request) -> Source:
        nonlocal was_read
        if was_read:
            check_unchanged(request)
        was_read = True
        return InMemory(read_table(aligned(request, n_rows, index, place), read, n_rows, place))

    stored = index_names(frame, keys)
    return TableInput(tuple(keys), open_table, n_rows, place, index, index_names=stored)


def _changed(how: str) -> DataError:
    return DataError(f"The data has changed since it was first read: {how}. Fit again.")


def mapping_input(mapping: Mapping[Any, Any]) -> TableInput:
    """Describe a mapping of names to arrays. A single value stands for a whole column."""
    columns = {name: mapping[key] for name, key in by_name(list(mapping)).items()}
    places = (_home_of(value) for value in columns.values() if not isinstance(value, PLAIN))
    place = next((place for place in places if place is not HOST), HOST)

    def open_table(request: Request) -> Source:
        own = {name: columns[name] for name in request.names}
        given = loaded({**(own or columns), **request.extras}, whole=True)
        used = {name: given[name] for name in own}
        index = shared_index(used)
        lengths = {name: _length(given[name]) for name in own or columns if has_rows(given[name])}
        n_rows = max(lengths.values(), default=1)

        def read(name: str, as_labels: bool) -> Column:
            column = as_column(used[name], name, as_labels)
            if name not in lengths:
                return repeated(column, n_rows, place)
            if (length := column[0].shape[0]) != n_rows:
                longest = max(lengths, key=lengths.__getitem__)
                raise DataError(
                    f"Column {name!r} has {length:,} rows, but {longest!r} has {n_rows:,}."
                )
            return column

        if request.extras:
            request = request._replace(extras={key: given[key] for key in request.extras})
        return InMemory(read_table(aligned(request, n_rows, index, place), read, n_rows, place))

    return TableInput(tuple(columns), open_table, None, place)


def _home_of(value: Any) -> Place:
    is_cudf = hasattr(type(value), "to_cupy")
    return current_gpu() if is_cudf else result_place(value)


def _length(value: Any) -> int:
    value = value[0] if isinstance(value, Column) else value
    return value.shape[0] if hasattr(type(value), "shape") else len(value)


def one_input(data: Any) -> TableInput:
    data = native(data)
    if is_lazy(data) and hasattr(data, "divisions"):
        from gpureg.data.tables import partitions

        return partitions.frame_input(data)
    if is_query(data):
        from gpureg.data.tables.query_inputs import query_input

        return query_input(data)
    if is_frame(data) and is_xarray(data):
        from gpureg.data.tables.gridded import dataset_input

        return dataset_input(data)
    if is_frame(data):
        return frame_input(data)
    if isinstance(data, Mapping):
        return mapping_input(data)
    if field_names(data):
        return mapping_input({name: data[name] for name in data.dtype.names})
    raise DataError(
        "The data must be a data frame, a mapping of names to arrays, a path, or a list of frames; "
        f"got {type(data).__name__}."
    )
