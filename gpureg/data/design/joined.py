"""The regressors, the endogenous ones and the instruments of a call with arrays, as one table."""

from collections.abc import Mapping
from typing import Any

from gpureg.backend.place import place_of
from gpureg.data.design.inputs import as_table, has_columns
from gpureg.data.tables.arrays import as_matrix
from gpureg.data.tables.containers import column_names, field_names, index_names, is_lazy, is_query
from gpureg.data.tables.pairing import unwrapped
from gpureg.errors import DataError


def named_columns(value: Any, label: str, stem: str) -> dict[str, Any]:
    """Return views of a table's columns, or of a matrix's, which are numbered after `stem`."""
    value = unwrapped({label: value})[label]
    if is_query(value):
        raise DataError(f"{label} is a query. Pass it as the data of a formula.")
    if not has_columns(value):
        matrix = value if is_lazy(value) else as_matrix(value, label)
        if hasattr(matrix, "written_out") or hasattr(matrix, "nnz"):
            raise DataError(f"{label} is sparse, and iv takes dense columns only.")
        if matrix.ndim == 1:
            return {f"{stem}1": matrix}
        return {f"{stem}{j + 1}": matrix[:, j] for j in range(matrix.shape[1])}
    table = as_table(value, f"{stem}1")
    keys = list(table if isinstance(table, Mapping) else field_names(table) or column_names(table))
    hidden = () if isinstance(table, Mapping) else index_names(table, map(str, keys))
    return {str(key): table[key] for key in keys if key not in hidden}


def joined(columns: dict[str, Any]) -> Any:
    """Return one table of the columns, which stays lazy if they all are."""
    if not all(map(is_lazy, columns.values())):
        return columns
    import dask.dataframe as dd

    from gpureg.data.tables.graphs import in_step

    own = in_step(columns)
    if all(hasattr(each, "divisions") for each in own.values()):
        first, *others = (each.to_frame(name) for name, each in own.items())
        return dd.map_partitions(_beside, first, *others, align_dataframes=False)
    if (
        any(hasattr(each, "divisions") for each in own.values())
        or place_of(next(iter(own.values()))._meta).is_cupy
    ):
        return columns
    import dask.array as da

    return dd.from_dask_array(da.stack(list(own.values()), axis=1).rechunk({1: -1}), list(own))


def _beside(first: Any, *others: Any) -> Any:
    for other in others:
        if not first.index.equals(other.index):
            raise DataError("X, endogenous and instruments have different indexes. Align them.")
    return first.assign(**{str(other.columns[0]): other.iloc[:, 0].array for other in others})
