"""An xarray Dataset as a table, with a row for each point that the used variables span."""

from typing import Any

import numpy as np
import xarray as xr

from gpureg.data.tables.containers import is_xarray
from gpureg.data.tables.frames import by_name, current_columns, mapping_input
from gpureg.data.tables.pairing import check_coordinates
from gpureg.data.tables.table import Request, Source, Table, TableInput
from gpureg.errors import DataError


def dataset_input(dataset: Any) -> TableInput:
    """Describe a Dataset. Its coordinates are columns too, which a dot in a formula leaves out."""
    keys = by_name([*dataset.data_vars, *dataset.coords])
    widest_first = sorted(dataset.variables.values(), key=lambda variable: -variable.ndim)
    order = [dim for variable in widest_first for dim in variable.dims]

    def open_table(request: Request) -> Source[Table]:
        own = current_columns(dataset, keys, request.names or list(keys)[:1])
        beside = {key: value for key, value in request.extras.items() if is_xarray(value)}
        try:
            xr.align(dataset, *beside.values(), join="exact", copy=False)
        except (ValueError, TypeError, AttributeError) as error:
            raise DataError(f"The arguments' coordinates do not match: {error}") from error
        sizes = {dim: n for each in (own | beside).values() for dim, n in each.sizes.items()}
        sizes = {dim: sizes[dim] for dim in (*order, *sizes) if dim in sizes}
        if len(sizes) == 1:
            check_coordinates(own | dict(request.extras))
        extras = {**request.extras, **{key: _flat(each, sizes) for key, each in beside.items()}}
        columns = mapping_input({name: _flat(each, sizes) for name, each in own.items()})
        return columns.open(request._replace(extras=extras))

    coordinates = tuple(map(str, dataset.coords))
    return TableInput(tuple(keys), open_table, None, index_names=coordinates)


def _flat(array: Any, sizes: dict[Any, int]) -> Any:
    """Return an array's value at each point of the grid that has these `sizes`."""
    values = array.data if array.ndim == 1 else array.data.reshape(-1)
    if array.dims == tuple(sizes):
        return values
    positions = xr.Variable(array.dims, np.arange(array.size).reshape(array.shape))
    return values[positions.set_dims(sizes).transpose(*sizes).values.ravel()]
