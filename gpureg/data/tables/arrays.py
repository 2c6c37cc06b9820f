"""Checks and conversions for one array argument."""

from typing import Any

import array_api_compat as compat
import numpy as np

from gpureg.backend.place import HOST, Array, Place, place_of, to_host
from gpureg.data.tables.containers import is_lazy, is_query, is_xarray
from gpureg.data.tables.integers import check_integers
from gpureg.data.tables.sparse import is_sparse
from gpureg.data.tables.workers import wait_for
from gpureg.errors import DataError


def computed(value: Any) -> Any:
    """Return the values of an xarray or a Dask collection, and anything else as it is."""
    value = getattr(value, "data", value) if is_xarray(value) else value
    if not hasattr(type(value), "__dask_graph__"):
        return value
    wait_for(place := result_place(value._meta if is_lazy(value) else None))
    value = value.compute()
    wait_for(place)
    return value


def as_array(value: Any, name: str) -> Array:
    """Return `value` as an array of real numbers, without a copy if it is one already."""
    if type(value) is not np.ndarray:
        value = computed(value)
        if not isinstance(value, np.ndarray | np.generic) and compat.is_array_api_obj(value):
            return _checked_foreign(value, name)
        value = _to_numpy(value, name)
    if value.dtype.kind in "fiub":
        return value
    if value.dtype.kind == "c":
        raise DataError(f"{name} holds complex numbers, and regression needs real ones.")
    if value.dtype.kind != "O":
        kind = "dates or times" if value.dtype.kind in "Mm" else f"values of type {value.dtype}"
        raise DataError(
            f"{name} must hold numbers, but holds {kind}. Convert it, or pass a data frame, whose "
            "text columns become factors."
        )
    return _from_objects(value, name)


def as_vector(value: Any, name: str, n_rows: int, home: Place) -> Array:
    """Return one value for each of `n_rows`, at `home`. A single weight or offset serves all."""
    vector = as_array(value, name)
    if (shape := vector.shape) != (n_rows,):
        if not shape and name != "y":
            return home.xp.broadcast_to(home.asarray([float(vector)]), (n_rows,))
        if not shape or shape[1:] not in ((), (1,)):
            hint = " The order is (X, y). For many responses, use ols_many." if name == "y" else ""
            raise DataError(f"{name} must be one column, but has shape {tuple(shape)}.{hint}")
        if shape[0] != n_rows:
            raise DataError(f"{name} has {shape[0]:,} rows, but the predictors have {n_rows:,}.")
        vector = vector[:, 0]
    if name == "y":
        check_integers(vector, name)
    if home is not HOST and hasattr(vector, "filled"):
        vector = vector.astype(np.float64).filled(np.nan)
    return home.put(vector)


def as_matrix(value: Any, name: str) -> Array:
    if name == "new" and is_sparse(value):
        return value
    matrix = as_array(value, name)
    if matrix.ndim not in (1, 2):
        raise DataError(f"{name} must have one or two dimensions, but has {matrix.ndim}.")
    # New rows are predicted one by one, so how close together they lie is of no account.
    if name != "new":
        check_integers(matrix, name)
    return matrix[:, None] if matrix.ndim == 1 else matrix


def as_rows(value: Any, widths: set[int]) -> Any:
    """Return new rows with two dimensions. A vector is one row if its length is in `widths`."""
    if is_sparse(value):
        one_row = value.shape[0] in widths
        return value if value.ndim > 1 else value.reshape((1, -1) if one_row else (-1, 1))
    array = as_array(value, "new")
    if array.ndim >= 2:
        return value
    one_row = array.ndim == 0 or array.shape[0] in widths
    return array[None, None] if array.ndim == 0 else array[None, :] if one_row else array[:, None]


def result_place(value: Any) -> Place:
    """Return where the results for an input belong: with it, if its device has float64."""
    if isinstance(value, np.ndarray) or not compat.is_array_api_obj(value) or is_lazy(value):
        return HOST
    return place_of(value) if _has_float64(value) else HOST


def _has_float64(array: Array) -> bool:
    if compat.is_cupy_array(array):
        return True
    info = compat.array_namespace(array).__array_namespace_info__()
    return "float64" in info.dtypes(device=compat.device(array))


def _checked_foreign(array: Array, name: str) -> Array:
    if compat.array_namespace(array).isdtype(array.dtype, "complex floating"):
        raise DataError(f"{name} holds complex numbers, and regression needs real ones.")
    if compat.is_torch_array(array):
        array = array.detach()
    # The passes need float64 and write into their outputs.
    return array if _has_float64(array) and compat.is_writeable_array(array) else to_host(array)


def _to_numpy(value: Any, name: str) -> Array:
    if is_query(value):
        raise DataError(f"{name} must be an array; got {type(value).__name__}.")
    if isinstance(value, np.ndarray) and hasattr(value, "filled"):
        return value
    if is_sparse(value):
        raise DataError(f"{name} is a sparse matrix, and must be dense here. Call its toarray().")
    try:
        return np.asarray(value)
    except MemoryError:
        raise
    except Exception as error:
        # The conversion is the value's own, and each library has its own errors.
        raise DataError(f"{name} is not a rectangular array: {error}") from error


def _from_objects(objects: Array, name: str) -> Array:
    if objects.ndim == 0:
        raise DataError(f"{name} must be an array; got {type(objects.item()).__name__}.")
    try:
        import pandas as pd

        return np.where(pd.isna(objects), np.nan, objects).astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{name} must hold numbers: {error}") from error
