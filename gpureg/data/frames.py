"""Data frames, series and mappings of arrays as tables."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from gpureg.backend.place import HOST, Place, current_gpu, place_of
from gpureg.data.arrays import as_array, is_lazy, result_place
from gpureg.data.sources import InMemory, Source, Stream
from gpureg.data.table import Column, Labels, Numbers, Request, Table, TableInput, read_table, shown
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name

_PLAIN = (np.ndarray, list, tuple, str, int, float, type(None))
# As polars and PyArrow name them.
_FLOAT_TYPES = ("Float64", "Float32", "double", "float")
_INTEGER_TYPES = ("Int64", "Int32", "int64", "int32")
_kinds: dict[type, str] = {}


def is_frame(value: Any) -> bool:
    return _kind(value) == "frame"


def is_series(value: Any) -> bool:
    return _kind(value) == "series"


def _kind(value: Any) -> str:
    """The answer is kept for each type, since narwhals takes as long over it as a small fit."""
    if isinstance(value, _PLAIN):
        return ""
    if type(value) not in _kinds:
        from narwhals import dependencies as known

        lazy = is_lazy(value) and hasattr(value, "columns") and value.ndim == 2
        frame = lazy or known.is_into_dataframe(value) or known.is_polars_lazyframe(value)
        _kinds[type(value)] = "frame" if frame else "series" if known.is_into_series(value) else ""
    return _kinds[type(value)]


def _is_pandas(value: Any) -> bool:
    return hasattr(type(value), "iloc") and not hasattr(type(value), "to_cupy")


def shared_index(values: Mapping[str, Any], index: Any = None) -> Any:
    """Return the index of those `values` that are pandas objects, which must all have the same."""
    owner = "the data"
    for name, value in values.items():
        if hasattr(value, "iloc") and not is_lazy(value):
            if index is None:
                index, owner = value.index, name.strip("\0")
            elif len(index) == len(value) and not index.equals(value.index):
                raise DataError(
                    f"{name.lstrip(chr(0))} and {owner} have different indexes, so their rows may "
                    "not match. Align them, or pass .to_numpy() to match rows by position."
                )
    return index


def as_column(value: Any, name: str, as_labels: bool = False) -> Column:
    """Convert a series, an array or a list. Plain numbers are not copied."""
    if isinstance(value, Numbers | Labels):
        return value
    value = value.compute() if is_lazy(value) else value
    if is_frame(value) and len((table := frame_input(value)).names) == 1:
        request = Request(table.names * (not as_labels), table.names * as_labels, {})
        (read,) = table.open(request).each(lambda part: part.labels if as_labels else part.columns)
        return read[table.names[0]]
    if is_series(value):
        return _from_series(value, name, as_labels)
    if hasattr(value, "__arrow_c_array__"):
        import pyarrow as pa

        return _from_series(pa.chunked_array([pa.array(value)]), name, as_labels)
    if not compat.is_array_api_obj(value) and not isinstance(value, list | tuple):
        value = np.asarray(value)
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], list | tuple)):
        from gpureg.data.arrow import from_objects

        return from_objects(value, name, as_labels)
    array = np.asarray(value) if isinstance(value, list | tuple | np.generic) else value
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim > 1:
        hint = " The order is (X, y). For many responses, use ols_many." if name == "\0y" else ""
        raise DataError(
            f"{shown(name)} must be one column, but has shape {tuple(array.shape)}.{hint}"
        )
    return _from_array(array if array.ndim else array[None], name, as_labels)


def _from_array(array: Any, name: str, as_labels: bool) -> Column:
    if type(array) is np.ndarray and array.dtype.kind == "f":
        return Numbers(array)
    masked = isinstance(array, np.ndarray) and hasattr(array, "filled")
    if masked or (isinstance(array, np.ndarray) and array.dtype.kind in "OUSTMm"):
        import pyarrow as pa

        from gpureg.data.arrow import from_arrow, from_objects

        if array.dtype.kind in "Mm":
            coarse = np.datetime_data(array.dtype)[0] not in ("s", "ms", "us", "ns")
            array = array.astype(f"{array.dtype.kind}8[s]") if coarse else array
        elif array.dtype.kind in "OUST":
            return from_objects(
                (array.astype(str) if array.dtype.kind == "S" else array).tolist(), name, as_labels
            )
        return from_arrow(pa.array(array, from_pandas=True), name, as_labels)
    array = as_array(array, shown(name))
    if isinstance(array, np.ndarray):
        return Numbers(array, {"f": "number", "b": "boolean"}.get(array.dtype.kind, "integer"))
    xp = place_of(array).xp
    if xp.isdtype(array.dtype, "real floating"):
        return Numbers(array)
    return Numbers(array, "boolean" if xp.isdtype(array.dtype, "bool") else "integer")


def _from_series(series: Any, name: str, as_labels: bool) -> Column:
    # Wrapping each of hundreds of plain columns in narwhals would take a third as long as the fit.
    if _is_pandas(series):
        if isinstance(series.dtype, np.dtype):
            return _from_array(series.values, name, as_labels)
    elif not hasattr(series, "iloc"):
        kind = str(getattr(series, "dtype", None) or series.type)
        if kind in _FLOAT_TYPES:
            return Numbers(series.to_numpy())
        if kind in _INTEGER_TYPES and not as_labels:
            return Numbers(series.to_numpy(), "integer")
    if _is_pandas(series) and hasattr(series.dtype, "fill_value"):
        return _from_array(np.asarray(series), name, as_labels)
    if _is_pandas(series) and series.dtype.name.startswith("period"):
        series = series.astype("string") if as_labels else series.dt.to_timestamp()
        return _from_series(series, name, as_labels)
    import narwhals as nw

    from gpureg.data.arrow import from_arrow, from_objects, relabelled

    if _is_pandas(series) and series.dtype.name == "category":
        levels = [
            x if isinstance(x, str | int | float) else str(x)
            for x in series.dtype.categories.tolist()
        ]
        codes = series.array.codes.astype(np.int32)
        codes[codes < 0] = len(levels)
        return relabelled(Labels(codes, (), declared=True), levels)
    wrapped = nw.from_native(series, series_only=True)
    dtype = wrapped.dtype
    if hasattr(series, "to_cupy") and (dtype.is_float() or dtype.is_integer()):
        if wrapped.null_count():
            series = (series if dtype.is_float() else series.astype("float64")).fillna(np.nan)
        return Numbers(series.to_cupy(), "number" if dtype.is_float() else "integer")
    if dtype in (nw.Object, nw.Int128):
        return from_objects(wrapped.to_list(), name, as_labels)
    return from_arrow(wrapped.to_arrow(), name, as_labels, declared=dtype == nw.Enum)


def aligned(request: Request, n_rows: int | None, index: Any) -> Request:
    """Convert the request's extras to columns, and check that each has a value for every row."""
    shared_index(request.extras, index)
    extras = {}
    for key, value in request.extras.items():
        column = as_column(value, key, key in request.labels)
        if n_rows is not None and np.isscalar(value):
            column = _repeated(column, n_rows)
        if n_rows is not None and column[0].shape[0] != n_rows:
            raise DataError(
                f"{shown(key)} has {column[0].shape[0]:,} rows, but the data has {n_rows:,}."
            )
        extras[key] = column
    return request._replace(extras=extras)


def _repeated(column: Column, n_rows: int) -> Any:
    values, *rest = column
    return type(column)(place_of(values).xp.broadcast_to(values, (n_rows,)), *rest)


def _by_name(keys: Sequence[Any]) -> dict[str, Any]:
    names = {str(key): key for key in keys}
    if len(names) < len(keys):
        repeated = Counter(map(str, keys)).most_common(1)[0][0]
        raise DataError(f"The data has more than one column named {repeated!r}.")
    return names


def frame_input(frame: Any) -> TableInput:
    """Describe a pandas, polars, PyArrow or cuDF frame."""
    import narwhals as nw

    if hasattr(frame, "iloc"):
        keys = _by_name(frame.columns.tolist())
        place = HOST if _is_pandas(frame) else current_gpu()
        return _in_memory(keys, frame.__getitem__, len(frame), place, frame.index)
    try:
        wrapped = nw.from_native(frame)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"The data has more than one column with the same name. {error}") from error
    if isinstance(wrapped, nw.DataFrame):
        keys = _by_name(wrapped.columns)
        return _in_memory(keys, frame.__getitem__, len(wrapped), HOST, None)

    every = tuple(wrapped.collect_schema().names())

    def collect(request: Request) -> Source:
        names = list(request.names)
        return frame_input(wrapped.select(names or every[:1]).collect().to_native()).open(request)

    return TableInput(every, collect, None)


def mapping_input(mapping: Mapping[Any, Any]) -> TableInput:
    """Describe a mapping of names to arrays. A single value stands for a whole column."""
    values = mapping.values()
    places = (result_place(value) for value in values if not isinstance(value, _PLAIN))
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
            return column if name in lengths else _repeated(column, n_rows)

        return InMemory(read_table(aligned(request, n_rows, index), read, n_rows, place))

    return TableInput(tuple(keys), open_table, None, place)


def _length(value: Any) -> int | None:
    value = value[0] if isinstance(value, Numbers | Labels) else value
    if hasattr(value, "shape"):
        return value.shape[0] if value.shape else None
    return len(value) if hasattr(value, "__len__") and not isinstance(value, str) else None


def _in_memory(keys: dict[str, Any], get: Any, n_rows: int, place: Place, index: Any) -> TableInput:
    def read(name: str, as_labels: bool) -> Column:
        return _from_series(get(keys[name]), name, as_labels)

    def open_table(request: Request) -> Source:
        return InMemory(read_table(aligned(request, n_rows, index), read, n_rows, place))

    return TableInput(tuple(keys), open_table, n_rows, place, index)


def one_input(data: Any) -> TableInput:
    if is_lazy(data) and hasattr(data, "divisions"):
        from gpureg.data import partitions

        return partitions.frame_input(data)
    if is_frame(data):
        return frame_input(data)
    if hasattr(data, "to_struct_array"):
        # A PyArrow record batch.
        return mapping_input(dict(zip(data.column_names, data.columns, strict=True)))
    if isinstance(data, Mapping):
        return mapping_input(data)
    if getattr(getattr(data, "dtype", None), "names", None):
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
    place = inputs[0].place

    def open_tables(request: Request) -> Source:
        for number, each in enumerate(inputs):
            for name in (
                set(request.columns + request.labels) - set(each.names) - set(request.extras)
            ):
                raise DataError(unknown_name(name, each.names, f"Frame {number} of the list"))

        indexes = [each.index for each in inputs]
        if request.extras and all(index is not None for index in indexes):
            shared_index(request.extras, indexes[0].append(indexes[1:]))

        def parts(own: Request) -> Iterator[Table]:
            for each in inputs:
                yield from each.open(own).each(lambda table: table)

        return streamed(request, parts, place)

    return TableInput(inputs[0].names, open_tables, None, place)


def streamed(request: Request, parts: Any, place: Place = HOST) -> Stream:
    """Return the tables of `parts(request)` with their rows numbered and the extras beside them."""
    single = {key for key, value in request.extras.items() if np.isscalar(value)}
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
            whole = request._replace(
                extras={k: _repeated(v, stop) if k in single else v for k, v in extras.items()}
            )

            def read(name: str, as_labels: bool, part: Table = part) -> Column:
                return part.labels[name] if as_labels else part.columns[name]

            with place.active():
                table = read_table(whole, read, part.n_rows, place, start)
            yield table
            start = stop
        check_length(start, final=True)

    return Stream(tables)
