"""What kind of container a value is, told without importing its library."""

from functools import cache
from typing import Any

import numpy as np

from gpureg.errors import DataError, listed

PLAIN = (np.ndarray, list, tuple, str, int, float, type(None))
# What pandas and Dask call an index without a name, once it is stored as a column.
_INDEX_PREFIXES = ("__index_level_", "__null_dask_index__")
_kinds: dict[type, str] = {}


def container_kind(value: Any) -> str:
    """Return "frame", "series", "query", any other "dask" object, "xarray", or "" for the rest.

    A query has rows only once it is run. The kind is kept for each type, as narwhals is slow.
    """
    if isinstance(value, PLAIN):
        return ""
    if (kind := _kinds.get(type(value))) is None:
        kind = _kinds[type(value)] = _kind_of(value)
    return container_kind(value.to_native()) if kind == "wrapped" else kind


def _kind_of(value: Any) -> str:
    def has(*names: str) -> bool:
        return all(hasattr(type(value), name) for name in names)

    if is_xarray(value):
        return "frame" if has("data_vars") else "xarray"
    if has("to_native"):
        return "wrapped"
    if has("__dask_graph__"):
        return {1: "series", 2: "frame"}.get(value.ndim, "dask") if has("divisions") else "dask"
    # A lazy polars frame, a DuckDB relation, an Arrow dataset or scanner, and an Arrow reader.
    if has("explain", "select") or has("to_table", "to_batches") or has("read_next_batch"):
        return "query"
    # Arrays of other libraries come here too, and need not wait for narwhals to load.
    if has("__array_namespace__"):
        return ""
    from narwhals import dependencies as known

    if has("to_struct_array") or known.is_into_dataframe(value):
        return "frame"
    is_column = is_pandas_array(value) or has("__arrow_c_array__")
    return "series" if is_column or known.is_into_series(value) else ""


def library_of(value: Any) -> str:
    return _library_of_type(type(value))  # type: ignore[arg-type]


@cache
def _library_of_type(kind: type) -> str:
    return kind.__module__.partition(".")[0].lstrip("_")


def is_frame(value: Any) -> bool:
    return container_kind(value) == "frame"


def is_series(value: Any) -> bool:
    return container_kind(value) == "series"


def is_query(value: Any) -> bool:
    return container_kind(value) == "query"


def is_lazy(value: Any) -> bool:
    """Say whether `value` is a Dask array, frame or series."""
    kind = type(value)
    return kind is not np.ndarray and hasattr(kind, "to_delayed") and hasattr(kind, "ndim")


def is_xarray(value: Any) -> bool:
    return hasattr(type(value), "isel")


def is_pandas(value: Any) -> bool:
    return hasattr(type(value), "iloc") and not hasattr(type(value), "to_cupy")


def is_pandas_array(value: Any) -> bool:
    """Say whether `value` is a pandas column without an index, such as a Categorical."""
    return library_of(value) == "pandas" and hasattr(value, "take") and not hasattr(value, "iloc")


def native(value: Any) -> Any:
    """Return the frame or series that narwhals has wrapped, or else `value`."""
    return value.to_native() if hasattr(type(value), "to_native") else value


def column_names(frame: Any) -> list[Any]:
    if hasattr(type(frame), "column_names"):
        return list(frame.column_names)
    if hasattr(type(frame), "iloc"):
        return frame.columns.tolist()
    return list(frame.columns if hasattr(type(frame), "columns") else frame.data_vars)


def field_names(value: Any) -> tuple[str, ...]:
    """Return the fields of a structured array, and nothing for any other value."""
    return (value.dtype.names or ()) if isinstance(value, np.ndarray | np.void) else ()


def _pandas_metadata(table: Any, part: str) -> list[Any]:
    """Return a list that pandas recorded in an Arrow table's schema."""
    if library_of(table) != "pyarrow":
        return []
    try:
        described = table.schema.pandas_metadata
        return list(described.get(part, ())) if described else []
    except (AttributeError, TypeError, ValueError):
        raise DataError("The table's pandas metadata is damaged.") from None


def index_names(table: Any, names: Any) -> tuple[str, ...]:
    """Return those of a table's `names` that hold a pandas index, and so are no predictors."""
    stored = _pandas_metadata(table, "index_columns")
    return tuple([name for name in names if name in stored or name.startswith(_INDEX_PREFIXES)])


def categorical_names(table: Any) -> set[str]:
    """Return the columns of an Arrow table that were categorical in pandas."""
    return {
        each.get("field_name") or each.get("name", "")
        for each in _pandas_metadata(table, "columns")
        if isinstance(each, dict) and each.get("pandas_type") == "categorical"
    }


def has_rows(value: Any) -> bool:
    """Say whether `value` has an entry for each row, and is neither one value nor a name."""
    if type(value) is np.ndarray:
        return value.ndim > 0
    if container_kind(value) in ("frame", "series", "query"):
        return True
    if isinstance(ndim := getattr(value, "ndim", None), int):
        return ndim > 0
    return hasattr(type(value), "__len__") and not isinstance(value, str | bytes)


def unpaired(names: Any, remedy: str) -> DataError:
    shown = listed([name.strip("\0") for name in names])
    return DataError(
        f"The rows of {shown} cannot be matched with the others by position, because a join, a "
        "grouping or a shuffle may give them in another order each time. Put all the columns in "
        f"one table and use a formula, or {remedy} first and take every argument from the result."
    )
