"""What kind of container a value is, told without importing its library."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from gpureg.errors import DataError, listed

PLAIN = (np.ndarray, list, tuple, str, int, float, type(None))
# What pandas and Dask call an index without a name, once it is stored as a column.
_INDEX_PREFIXES = ("__index_level_", "__null_dask_index__")
# A query has rows only once it is run, and "dask" is a Dask object that is no frame or series.
Kind = Literal["frame", "series", "query", "dask", "xarray", "narwhals", ""]
_kinds: dict[type, Kind] = {}
# Asking a type for a name that it lacks takes as long as reading a column does.
type_has: Callable[[Any, str], bool] = cache(hasattr)


def container_kind(value: Any) -> Kind:
    """Return "" for arrays and plain values. Each type's kind is kept, as narwhals is slow."""
    if isinstance(value, PLAIN):
        return ""
    if (kind := _kinds.get(type(value))) is None:
        kind = _kinds[type(value)] = _kind_of(value)
    return container_kind(value.to_native()) if kind == "narwhals" else kind


def _kind_of(value: Any) -> Kind:
    def has(*names: str) -> bool:
        return all(type_has(type(value), name) for name in names)

    if is_xarray(value):
        return "frame" if has("data_vars") else "xarray"
    if has("to_native"):
        return "narwhals"
    if has("__dask_graph__"):
        n_axes = value.ndim if has("divisions") else 0
        return "series" if n_axes == 1 else "frame" if n_axes == 2 else "dask"
    # A lazy polars frame, a DuckDB relation, an Arrow dataset or scanner, and an Arrow reader.
    if has("explain", "select") or has("to_table", "to_batches") or has("read_next_batch"):
        return "query"
    # Files and other libraries' arrays come here too, and need not wait for narwhals to load.
    if has("__array_namespace__") or library_of(value) in ("gpureg", "pathlib"):
        return ""
    from narwhals import dependencies as known

    if has("to_struct_array") or known.is_into_dataframe(value):
        return "frame"
    is_column = is_pandas_array(value) or has("__arrow_c_array__")
    return "series" if is_column or known.is_into_series(value) else ""


def library_of(value: Any) -> str:
    return _package(type(value).__module__)


@cache
def _package(module: str) -> str:
    return module.partition(".")[0].lstrip("_")


def is_frame(value: Any) -> bool:
    return container_kind(value) == "frame"


def is_series(value: Any) -> bool:
    return container_kind(value) == "series"


def is_query(value: Any) -> bool:
    return container_kind(value) == "query"


def is_lazy(value: Any) -> bool:
    """Say whether `value` is a Dask array, frame or series."""
    kind = type(value)
    return kind is not np.ndarray and type_has(kind, "to_delayed") and type_has(kind, "ndim")


def is_xarray(value: Any) -> bool:
    return type_has(type(value), "isel")


def is_pandas(value: Any) -> bool:
    return type_has(type(value), "iloc") and not type_has(type(value), "to_cupy")


def is_pandas_array(value: Any) -> bool:
    """Say whether `value` is a pandas column without an index, such as a Categorical."""
    return library_of(value) == "pandas" and hasattr(value, "take") and not hasattr(value, "iloc")


def native(value: Any) -> Any:
    """Return the frame or series that narwhals has wrapped, or else `value`."""
    return value.to_native() if type_has(type(value), "to_native") else value


def column_names(frame: Any) -> list[Any]:
    if type_has(type(frame), "column_names"):
        return list(frame.column_names)
    if type_has(type(frame), "iloc"):
        return frame.columns.tolist()
    return list(frame.columns if type_has(type(frame), "columns") else frame.data_vars)


def field_names(value: Any) -> tuple[str, ...]:
    """Return the fields of a structured array, and nothing for any other value."""
    return (value.dtype.names or ()) if isinstance(value, np.ndarray | np.void) else ()


class PandasRecord(NamedTuple):
    """The columns of an Arrow table that were the index in pandas, categorical, and ordered.

    A polars Enum counts as categorical, since polars 1 does not mark its dictionary as ordered.
    """

    indexes: Collection[Any] = ()
    categorical: Collection[str] = ()
    ordered: Collection[str] = ()

    @classmethod
    def of(cls, schema: Any) -> "PandasRecord":
        try:
            record = schema.pandas_metadata or {}
            ordered = {
                c.get("field_name") or c.get("name"): (c.get("metadata") or {}).get("ordered")
                for c in record.get("columns", ())
                if c.get("pandas_type") == "categorical"
            }
            indexes = list(record.get("index_columns", ()))
        except (AttributeError, TypeError, ValueError):
            raise ValueError("its pandas metadata is damaged.") from None
        enums = [
            field.name
            for field in schema
            if any(key.startswith(b"_PL_ENUM_VALUES") for key in field.metadata or ())
        ]
        return cls(indexes, {*ordered, *enums}, set(filter(ordered.get, ordered)))


_NO_RECORD = PandasRecord()


def pandas_record(table: Any) -> PandasRecord:
    try:
        return PandasRecord.of(table.schema) if library_of(table) == "pyarrow" else _NO_RECORD
    except ValueError:
        raise DataError("The table's pandas metadata is damaged.") from None


def index_names(table: Any, names: Any) -> tuple[str, ...]:
    """Return those of a table's `names` that hold a pandas index, and so are no predictors."""
    indexes = pandas_record(table).indexes
    return tuple([name for name in names if name in indexes or name.startswith(_INDEX_PREFIXES)])


def has_rows(value: Any) -> bool:
    """Say whether `value` has an entry for each row, and is neither one value nor a name."""
    if type(value) is np.ndarray:
        return value.ndim > 0
    if container_kind(value) in ("frame", "series", "query"):
        return True
    if isinstance(ndim := getattr(value, "ndim", None), int):
        return ndim > 0
    return type_has(type(value), "__len__") and not isinstance(value, str | bytes)


def unpaired(names: Any, remedy: str) -> DataError:
    shown = listed([name.strip("\0") for name in names])
    return DataError(
        f"The rows of {shown} cannot be matched with the others by position, because a join, a "
        "grouping, a shuffle or a sort with ties may give them in another order each time. Put all "
        f"the columns in one table and use a formula, or {remedy} first and take every argument "
        "from the result."
    )


def is_lazy_frame(value: Any) -> bool:
    return is_lazy(value) and type_has(type(value), "divisions")
