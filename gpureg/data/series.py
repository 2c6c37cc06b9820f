"""One column of any kind, and its alignment with the rows of a table."""

from collections.abc import Mapping
from typing import Any

import array_api_compat as compat
import numpy as np

from gpureg.backend.place import HOST, Place, place_of
from gpureg.data.arrays import as_array, computed, is_lazy
from gpureg.data.table import Column, Labels, Numbers, Request, shown
from gpureg.errors import DataError

PLAIN = (np.ndarray, list, tuple, str, int, float, type(None))
# As polars and PyArrow name them.
_FLOAT_TYPES = ("Float64", "Float32", "double", "float")
_INTEGER_TYPES = ("Int64", "Int32", "int64", "int32")
_kinds: dict[type, str] = {}


def is_frame(value: Any) -> bool:
    return frame_kind(value) == "frame"


def is_series(value: Any) -> bool:
    return frame_kind(value) == "series"


def frame_kind(value: Any) -> str:
    """Return "frame", "series" or "". It is kept for each type, since narwhals is slow to say."""
    if isinstance(value, PLAIN):
        return ""
    if type(value) not in _kinds:
        from narwhals import dependencies as known

        lazy = is_lazy(value) and hasattr(value, "columns") and value.ndim == 2
        frame = (
            lazy
            or hasattr(type(value), "to_struct_array")
            or known.is_into_dataframe(value)
            or known.is_polars_lazyframe(value)
        )
        _kinds[type(value)] = "frame" if frame else "series" if known.is_into_series(value) else ""
    return _kinds[type(value)]


def is_pandas(value: Any) -> bool:
    return hasattr(type(value), "iloc") and not hasattr(type(value), "to_cupy")


def shared_index(values: Mapping[str, Any], index: Any = None) -> Any:
    """Return the index of those `values` that are pandas objects, which must all have the same."""
    owner = "the data"
    for name, value in values.items():
        value = value.to_native() if hasattr(type(value), "to_native") else value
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
    value = computed(value)
    if is_frame(value):
        value = value.collect() if hasattr(type(value), "collect") else value
        if len(names := column_names(value)) != 1:
            raise _not_one_column(name, (len(value), len(names)))
        value = value[names[0]]
    if is_series(value):
        return from_series(value, name, as_labels)
    if hasattr(value, "__arrow_c_array__"):
        import pyarrow as pa

        return from_series(pa.chunked_array([pa.array(value)]), name, as_labels)
    if not compat.is_array_api_obj(value) and not isinstance(value, list | tuple):
        value = np.asarray(value)
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], list | tuple)):
        from gpureg.data.arrow import from_objects

        return from_objects(value, name, as_labels)
    array = np.asarray(value) if isinstance(value, list | tuple | np.generic) else value
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim > 1:
        raise _not_one_column(name, tuple(array.shape))
    return _from_array(array if array.ndim else array[None], name, as_labels)


def _not_one_column(name: str, shape: tuple[int, ...]) -> DataError:
    hint = " The order is (X, y). For many responses, use ols_many." if name == "\0y" else ""
    return DataError(f"{shown(name)} must be one column, but has shape {shape}.{hint}")


def column_names(frame: Any) -> list[Any]:
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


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


def from_series(series: Any, name: str, as_labels: bool) -> Column:
    # Wrapping each of hundreds of plain columns in narwhals would take a third as long as the fit.
    if is_pandas(series):
        if isinstance(series.dtype, np.dtype):
            return _from_array(series.values, name, as_labels)
    elif not hasattr(type(series), "iloc"):
        kind = str(getattr(series, "dtype", None) or series.type)
        if kind in _FLOAT_TYPES:
            return Numbers(series.to_numpy())
        if kind in _INTEGER_TYPES and not as_labels:
            return Numbers(series.to_numpy(), "integer")
    if is_pandas(series) and hasattr(series.dtype, "fill_value"):
        return _from_array(np.asarray(series), name, as_labels)
    if is_pandas(series) and series.dtype.name.startswith("period"):
        series = series.astype("string") if as_labels else series.dt.to_timestamp()
        return from_series(series, name, as_labels)
    import narwhals as nw

    from gpureg.data.arrow import from_arrow, from_objects, relabelled

    if is_pandas(series) and series.dtype.name == "category":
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
    if hasattr(series, "to_cupy") and dtype == nw.Boolean and not wrapped.null_count():
        return Numbers(series.to_cupy(), "boolean")
    if dtype in (nw.Object, nw.Int128):
        return from_objects(wrapped.to_list(), name, as_labels)
    return from_arrow(wrapped.to_arrow(), name, as_labels, declared=dtype == nw.Enum)


def aligned(request: Request, n_rows: int | None, index: Any, place: Place = HOST) -> Request:
    """Convert the request's extras to columns, and check that each has a value for every row."""
    shared_index(request.extras, index)
    extras = {}
    for key, value in request.extras.items():
        column = as_column(value, key, key in request.labels)
        if n_rows is not None and np.isscalar(value):
            column = repeated(column, n_rows, place)
        if n_rows is not None and column[0].shape[0] != n_rows:
            raise DataError(
                f"{shown(key)} has {column[0].shape[0]:,} rows, but the data has {n_rows:,}."
            )
        extras[key] = column
    return request._replace(extras=extras)


def repeated(column: Column, n_rows: int, place: Place = HOST) -> Any:
    """Spread one value over the rows. It moves to `place` first, so that only one is sent."""
    values, *rest = column
    return type(column)(place.xp.broadcast_to(place.put(values), (n_rows,)), *rest)
