"""Frames, series, arrays and lists in memory, as the columns of a table or beside its rows."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import array_api_compat as compat
import numpy as np

from gpureg.backend.place import HOST, Place, current_gpu, place_of
from gpureg.data.tables.arrays import as_array, computed, result_place
from gpureg.data.tables.containers import (
    PLAIN,
    column_names,
    container_kind,
    has_rows,
    index_names,
    is_frame,
    is_lazy,
    is_pandas,
    is_pandas_array,
    is_series,
    library_of,
    native,
    pandas_record,
    type_has,
)
from gpureg.data.tables.levels import plain_label
from gpureg.data.tables.pairing import are_aligned, check_coordinates, loaded
from gpureg.data.tables.suspect_text import refuse_text
from gpureg.data.tables.table import (
    Column,
    InMemory,
    Labels,
    Numbers,
    Request,
    Source,
    Stream,
    Table,
    TableInput,
    read_table,
    relabelled,
    shown,
    without_its_order,
)
from gpureg.errors import DataError

# As polars and PyArrow name them.
_FLOAT_TYPES = ("Float64", "Float32", "double", "float")
_INTEGER_TYPES = ("Int64", "Int32", "int64", "int32")
_NUMBERS = ({bool}, {int}, {float})
# What NumPy, pandas and Arrow raise for values that they cannot convert.
_UNREADABLE = (ValueError, TypeError, OverflowError, NotImplementedError)
_known_levels: dict[int, Sequence[Any]] = {}


def by_name(keys: Sequence[Any]) -> dict[str, Any]:
    names = dict(zip(map(str, keys), keys, strict=True))
    if len(names) < len(keys):
        repeated = Counter(map(str, keys)).most_common(1)[0][0]
        raise DataError(f"The data has more than one column named {repeated!r}.")
    return names


def frame_input(frame: Any) -> TableInput:
    """Describe a pandas, polars, PyArrow or cuDF frame."""
    keys, declared = by_name(column_names(frame)), pandas_record(frame).categorical
    n_rows, was_read = len(frame), False
    index = frame.index if type_has(type(frame), "iloc") else None
    place = HOST if index is None or is_pandas(frame) else current_gpu()

    # The named levels of an index count as columns, unless a column has the same name.
    levels = [
        name
        for name in (() if index is None else index.names)
        if isinstance(name, str) and name not in keys
    ]

    def read(name: str, as_labels: bool) -> Column:
        try:
            if name in levels:
                return from_series(frame.index.get_level_values(name).to_series(), name, as_labels)
            return from_series(frame[keys[name]], name, as_labels, declared=name in declared)
        except _UNREADABLE as error:
            raise _unreadable(name, error) from None

    def check_unchanged(request: Request) -> None:
        """A frame may be changed in place between a fit and a later reading of its rows."""
        if len(frame) != n_rows:
            raise _changed(f"it had {n_rows:,} rows and now has {len(frame):,}")
        counts = Counter(column_names(frame))
        for name in request.names:
            if (list(frame.index.names).count(name) if name in levels else counts[keys[name]]) != 1:
                raise _changed(f"it no longer has one column named {name!r}")

    def open_table(request: Request) -> Source[Table]:
        nonlocal was_read
        if was_read:
            check_unchanged(request)
        was_read = True
        return InMemory(read_table(aligned(request, n_rows, index, place), read, n_rows, place))

    indexes = (*index_names(frame, keys), *levels)
    return TableInput((*keys, *levels), open_table, n_rows, place, index, index_names=indexes)


def _changed(how: str) -> DataError:
    return DataError(f"The data has changed since it was first read: {how}. Fit again.")


def mapping_input(mapping: Mapping[Any, Any]) -> TableInput:
    """Describe a mapping of names to arrays. A single value stands for a whole column."""
    keys = by_name(list(mapping))
    places = (_home_of(value) for value in mapping.values() if not isinstance(value, PLAIN))
    place = next((place for place in places if place is not HOST), HOST)

    def open_table(request: Request) -> Source[Table]:
        columns = current_columns(mapping, keys, request.names or keys)
        own = columns if request.names else {}
        given = loaded({**columns, **request.extras}, whole=True)
        used = {name: given[name] for name in own}
        index = shared_index(used)
        lengths = {name: _length(given[name]) for name in columns if has_rows(given[name])}
        n_rows = max(lengths.values(), default=1)

        def read(name: str, as_labels: bool) -> Column:
            column = as_column(used[name], name, as_labels)
            if name not in lengths:
                return repeated(column, n_rows, place)
            if (length := column.array.shape[0]) != n_rows:
                longest = max(lengths, key=lengths.__getitem__)
                raise DataError(
                    f"Column {name!r} has {length:,} rows, but {longest!r} has {n_rows:,}."
                )
            return column

        if request.extras:
            request = request._replace(extras={key: given[key] for key in request.extras})
        return InMemory(read_table(aligned(request, n_rows, index, place), read, n_rows, place))

    return TableInput(tuple(keys), open_table, None, place)


def current_columns(mapping: Any, keys: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Look columns up afresh, since one may be replaced between a fit and a later reading."""
    for name in names:
        if keys[name] not in mapping:
            raise _changed(f"it no longer has one column named {name!r}")
    return {name: mapping[keys[name]] for name in names}


def _home_of(value: Any) -> Place:
    return current_gpu() if hasattr(type(value), "to_cupy") else result_place(value)


def _length(value: Any) -> int:
    value = value.array if isinstance(value, Column) else value
    return value.shape[0] if hasattr(type(value), "shape") else len(value)


def shared_index(values: Mapping[str, Any], index: Any = None) -> Any:
    """Return the index of those `values` that are pandas objects, which must all have the same."""
    owner = "the data"
    for name, value in values.items():
        if isinstance(value, PLAIN):
            continue
        value = native(value)
        if type_has(type(value), "iloc") and not is_lazy(value):
            if index is None:
                index, owner = value.index, name.strip("\0")
            elif len(index) == len(value) and not are_aligned(index, value.index):
                raise DataError(
                    f"{name.lstrip(chr(0))} and {owner} have different indexes, so their rows may "
                    "not match. Align them, or pass .to_numpy() to match rows by position."
                )
    return index


def as_column(value: Any, name: str, as_labels: bool = False) -> Column:
    """Convert a series, an array or a list. Plain numbers are not copied."""
    if isinstance(value, Numbers | Labels):
        return value
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "fiub":
        return _from_array(value, name, as_labels)
    try:
        return _as_column(native(computed(value)), name, as_labels)
    except _UNREADABLE as error:
        raise _unreadable(name, error) from None


def _unreadable(name: str, error: Exception) -> Exception:
    is_ours = isinstance(error, DataError)
    return error if is_ours else DataError(f"{shown(name)} cannot be read: {error}")


def _as_column(value: Any, name: str, as_labels: bool) -> Column:
    if is_frame(value):
        return _only_column(value, name, as_labels)
    if is_series(value):
        return from_series(value, name, as_labels)
    if not compat.is_array_api_obj(value) and not isinstance(value, list | tuple):
        if isinstance(value, Mapping | Set | Iterator) or hasattr(value, "tocsr"):
            raise DataError(
                f"{shown(name)} must be an array or a list; got {type(value).__name__}."
            )
        value = np.asarray(value)
    if isinstance(value, list | tuple):
        # Plain numbers need not wait for Arrow to load.
        if set(map(type, value)) in _NUMBERS and (array := np.array(value)).dtype == type(value[0]):
            return _from_array(array, name, as_labels)
        if not (value and isinstance(value[0], list | tuple)):
            from gpureg.data.tables.arrow import from_objects

            return from_objects(value, name, as_labels)
        if all(isinstance(row, list | tuple) for row in value):
            if {len(row) for row in value} == {1}:
                return as_column([row[0] for row in value], name, as_labels)
            raise _not_one_column(name, (len(value), max(map(len, value))))
        value = as_array(value, shown(name))
    array = np.asarray(value) if isinstance(value, np.generic | np.matrix) else value
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim > 1:
        raise _not_one_column(name, tuple(array.shape))
    return _from_array(array if array.ndim else array[None], name, as_labels)


def _not_one_column(name: str, shape: tuple[int, ...]) -> DataError:
    hint = " The order is (X, y). For many responses, use ols_many." if name == "\0y" else ""
    return DataError(f"{shown(name)} must be one column, but has shape {shape}.{hint}")


def _only_column(frame: Any, name: str, as_labels: bool) -> Column:
    keys = column_names(frame)
    indexes = index_names(frame, map(str, keys))
    if len(keys := [key for key in keys if key not in indexes]) != 1:
        raise _not_one_column(name, (len(frame), len(keys)))
    if keys[0] in pandas_record(frame).categorical:
        return from_series(frame[keys[0]], name, as_labels, declared=True)
    return as_column(frame[keys[0]], name, as_labels)


def as_numbers(value: Any, name: str) -> Any:
    """Return a series or a frame of one column as an array, and anything else as it is."""
    if not container_kind(value):
        return value
    if isinstance(column := as_column(value, f"\0{name}"), Labels):
        raise refuse_text(name, column)
    return column.values


def _from_array(array: Any, name: str, as_labels: bool) -> Column:
    if type(array) is np.ndarray and array.dtype.kind == "f":
        return Numbers(array)
    masked = isinstance(array, np.ndarray) and hasattr(array, "filled")
    if masked or (isinstance(array, np.ndarray) and array.dtype.kind in "OUSTMm"):
        import pyarrow as pa

        from gpureg.data.tables.arrow import from_arrow, from_objects

        if array.dtype.kind in "Mm":
            coarse = np.datetime_data(array.dtype)[0] not in ("s", "ms", "us", "ns")
            array = array.astype(f"{array.dtype.kind}8[s]") if coarse else array
        elif array.dtype.kind in "OUST":
            array = array.astype(str) if array.dtype.kind == "S" else array
            return from_objects(array.tolist(), name, as_labels)
        return from_arrow(pa.array(array, from_pandas=True), name, as_labels)
    array = as_array(array, shown(name))
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
        return Numbers(array, "integer")
    xp = place_of(array).xp
    if xp.isdtype(array.dtype, "real floating"):
        return Numbers(array)
    return Numbers(array, "boolean" if xp.isdtype(array.dtype, "bool") else "integer")


def from_series(series: Any, name: str, as_labels: bool, *, declared: bool = False) -> Column:
    """`declared` says that an Arrow column was a categorical in pandas."""
    if declared and not hasattr(series.type, "index_type"):
        from gpureg.data.tables.arrow import from_arrow

        return without_its_order(from_arrow(series, name, as_labels=True))
    # Wrapping one column in narwhals takes longer than a small fit, so the usual types skip it.
    if is_pandas(series):
        if (column := _from_pandas(series, name, as_labels)) is not None:
            return column
    elif library_of(series) == "polars" or type_has(type(series), "num_chunks"):
        kind = str(getattr(series, "dtype", None) or series.type)
        if kind in _FLOAT_TYPES:
            return Numbers(series.to_numpy())
        if kind in _INTEGER_TYPES and not as_labels:
            return Numbers(series.to_numpy(), "integer")
        # Without nulls they are a view, which is coded by its range where that is short.
        if kind in _INTEGER_TYPES and (values := series.to_numpy()).dtype.kind == "i":
            return Numbers(values, "integer")
        if kind == "String":
            return from_series(series.to_arrow(), name, as_labels)
    elif is_pandas_array(series):
        import pandas as pd

        return from_series(pd.Series(series, copy=False), name, as_labels)
    elif hasattr(type(series), "__arrow_c_array__"):
        import pyarrow as pa

        return from_series(pa.chunked_array([pa.array(series)]), name, as_labels, declared=declared)
    if library_of(series) != "pyarrow":
        return _through_narwhals(series, name, as_labels)
    from gpureg.data.tables.arrow import from_arrow, with_order_in_doubt

    column = from_arrow(series, name, as_labels, declared=declared)
    return with_order_in_doubt(column) if hasattr(series.type, "index_type") else column


def _from_pandas(series: Any, name: str, as_labels: bool) -> Column | None:
    """Return None for a type that narwhals is to convert."""
    if isinstance(dtype := series.dtype, np.dtype):
        return _from_array(series.values, name, as_labels)
    if hasattr(dtype, "fill_value"):
        return _from_array(np.asarray(series), name, as_labels)
    if dtype.name == "category":
        return _from_categorical(series.array)
    if dtype.name in ("str", "string"):
        import pyarrow as pa

        return from_series(pa.array(series.array), name, as_labels)
    if dtype.name.startswith("period"):
        series = series.astype("string") if as_labels else series.dt.to_timestamp()
        return from_series(series, name, as_labels)
    return None


def _through_narwhals(series: Any, name: str, as_labels: bool) -> Column:
    import narwhals as nw

    from gpureg.data.tables.arrow import from_arrow, from_objects, with_order_in_doubt

    wrapped = nw.from_native(series, series_only=True)
    dtype = wrapped.dtype
    if hasattr(series, "to_cupy") and (dtype.is_float() or dtype.is_integer()):
        if wrapped.null_count():
            series = (series if dtype.is_float() else series.astype("float64")).fillna(np.nan)
        return Numbers(series.to_cupy(), "number" if dtype.is_float() else "integer")
    if hasattr(series, "to_cupy") and dtype == nw.Boolean and not wrapped.null_count():
        return Numbers(series.to_cupy(), "boolean")
    if dtype in (nw.Object, nw.Int128):
        return from_objects(wrapped.to_list(), name, as_labels)
    column = from_arrow(wrapped.to_arrow(), name, as_labels, declared=dtype == nw.Enum)
    # The order of a polars Categorical is by definition that of its text.
    in_doubt = dtype == nw.Categorical and library_of(series) != "polars"
    return with_order_in_doubt(column) if in_doubt else column


def _from_categorical(values: Any) -> Labels:
    categories, codes = values.categories, values.codes.astype(np.int32)
    codes[codes < 0] = len(categories)
    # The parts of one frame share their categories, which may be far more than a part's rows.
    if (levels := _known_levels.get(id(categories))) is not None:
        return Labels(codes, levels, declared=True)
    labels = list(map(plain_label, categories.tolist()))
    column = relabelled(Labels(codes, (), declared=True), labels)
    if len(column.levels) == len(categories):
        _known_levels[id(categories)] = column.levels
        weakref.finalize(categories, _known_levels.pop, id(categories), None)
    return column


def aligned(request: Request, n_rows: int | None, index: Any, place: Place = HOST) -> Request:
    """Convert the request's extras to columns, and check that each has a value for every row."""
    if not request.extras:
        return request
    if index is not None:
        check_coordinates(request.extras, index)
    given, extras = loaded(request.extras), {}
    shared_index(given, index)
    for key, value in given.items():
        column = as_column(value, key, key in request.labels)
        if n_rows is not None and not has_rows(value):
            column = repeated(column, n_rows, place)
        if n_rows is not None and column.array.shape[0] != n_rows:
            raise DataError(
                f"{shown(key)} has {column.array.shape[0]:,} rows, but the data has {n_rows:,}."
            )
        extras[key] = column
    return request._replace(extras=extras)


def repeated(column: Column, n_rows: int, place: Place = HOST) -> Any:
    """Spread one value over the rows. It moves to `place` first, so that only one is sent."""
    return column.with_array(place.xp.broadcast_to(place.put(column.array), (n_rows,)))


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
