"""Data frames, series and mappings of arrays as tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gpureg.backend.place import HOST, Place, current_gpu
from gpureg.data.arrays import is_lazy, result_place
from gpureg.data.series import (
    PLAIN,
    aligned,
    as_column,
    column_names,
    from_series,
    is_frame,
    is_pandas,
    repeated,
    shared_index,
)
from gpureg.data.sources import InMemory, Source
from gpureg.data.table import Column, Labels, Numbers, Request, TableInput, read_table
from gpureg.errors import DataError


def _by_name(keys: Sequence[Any]) -> dict[str, Any]:
    names = {str(key): key for key in keys}
    if len(names) < len(keys):
        repeated = Counter(map(str, keys)).most_common(1)[0][0]
        raise DataError(f"The data has more than one column named {repeated!r}.")
    return names


def frame_input(frame: Any) -> TableInput:
    """Describe a pandas, polars, PyArrow or cuDF frame."""
    frame = frame.to_native() if hasattr(type(frame), "to_native") else frame
    if hasattr(type(frame), "column_names") and not hasattr(frame, "to_batches"):
        import pyarrow as pa

        frame = pa.table(frame)
    if hasattr(type(frame), "iloc"):
        keys = _by_name(frame.columns.tolist())
        place = HOST if is_pandas(frame) else current_gpu()
        return _in_memory(keys, frame.__getitem__, len(frame), place, frame.index)
    if hasattr(type(frame), "__len__"):
        keys = _by_name(column_names(frame))
        return _in_memory(keys, frame.__getitem__, len(frame), HOST, None)
    import narwhals as nw

    wrapped = nw.from_native(frame)
    every = tuple(wrapped.collect_schema().names())

    def collect(request: Request) -> Source:
        names = list(request.names)
        return frame_input(wrapped.select(names or every[:1]).collect().to_native()).open(request)

    return TableInput(every, collect, None)


def mapping_input(mapping: Mapping[Any, Any]) -> TableInput:
    """Describe a mapping of names to arrays. A single value stands for a whole column."""
    values = mapping.values()
    places = (result_place(value) for value in values if not isinstance(value, PLAIN))
    place = next((place for place in places if place is not HOST), HOST)
    keys = _by_name(list(mapping))

    def open_table(request: Request) -> Source:
        used = {
            name: mapping[keys[name]] for name in request.columns + request.labels if name in keys
        }
        index = shared_index(used)
        lengths = {
            name: length
            for name, value in (used or mapping).items()
            if (length := _length(value)) is not None
        }
        n_rows = max(lengths.values(), default=1)
        if short := [name for name, length in lengths.items() if length != n_rows and used]:
            longest = max(lengths, key=lengths.__getitem__)
            raise DataError(
                f"Column {short[0]!r} has {lengths[short[0]]:,} rows, but {longest!r} has "
                f"{n_rows:,}."
            )

        def read(name: str, as_labels: bool) -> Column:
            column = as_column(used[name], name, as_labels)
            return column if name in lengths else repeated(column, n_rows, place)

        return InMemory(read_table(aligned(request, n_rows, index, place), read, n_rows, place))

    return TableInput(tuple(keys), open_table, None, place)


def _length(value: Any) -> int | None:
    value = value[0] if isinstance(value, Numbers | Labels) else value
    if hasattr(value, "shape"):
        return value.shape[0] if value.shape else None
    return len(value) if hasattr(value, "__len__") and not isinstance(value, str) else None


def _in_memory(keys: dict[str, Any], get: Any, n_rows: int, place: Place, index: Any) -> TableInput:
    def read(name: str, as_labels: bool) -> Column:
        return from_series(get(keys[name]), name, as_labels)

    def open_table(request: Request) -> Source:
        return InMemory(read_table(aligned(request, n_rows, index, place), read, n_rows, place))

    return TableInput(tuple(keys), open_table, n_rows, place, index)


def one_input(data: Any) -> TableInput:
    if is_lazy(data) and hasattr(data, "divisions"):
        from gpureg.data import partitions

        return partitions.frame_input(data)
    if is_frame(data):
        return frame_input(data)
    if isinstance(data, Mapping):
        return mapping_input(data)
    if getattr(getattr(data, "dtype", None), "names", None):
        return mapping_input({name: data[name] for name in data.dtype.names})
    raise DataError(
        "The data must be a data frame, a mapping of names to arrays, a path, or a list of frames; "
        f"got {type(data).__name__}."
    )
