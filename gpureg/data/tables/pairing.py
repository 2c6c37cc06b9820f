"""The lazy arguments of one call are computed together, so that their rows stay paired."""

from collections.abc import Mapping
from typing import Any

from gpureg.data.tables.containers import (
    container_kind,
    has_rows,
    is_lazy,
    is_pandas,
    is_query,
    is_xarray,
    native,
    unpaired,
)
from gpureg.errors import DataError


def check_has_order(table: Any, extras: Mapping[str, Any]) -> None:
    """Refuse `extras` that were computed apart from a `table` whose rows have no fixed order."""
    if not any(map(has_rows, extras.values())):
        return
    if is_query(table):
        from gpureg.data.tables import queries

        if queries.unordered_steps(table):
            raise unpaired(["the data"], "run the query")
    elif is_lazy(table):
        from gpureg.data.tables import graphs

        graphs.in_step({"the data": table}, has_others=True)


def loaded(values: Mapping[str, Any], *, whole: bool = False) -> Any:
    """Return `values` with the lazy ones in memory.

    Unless they are the `whole` input, they stand beside rows whose order is fixed.
    """
    if not any(map(container_kind, values.values())):
        return values
    values = without_queries(unwrapped(values), has_others=not whole)
    if any(map(is_lazy, values.values())):
        from gpureg.data.tables import graphs

        values = graphs.computed_together(values, has_others=not whole)
    return values


def unwrapped(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with each xarray as its array, having checked that their rows agree."""
    found: dict[str, Any] = {key: native(value) for key, value in values.items()}
    check_coordinates(found)
    for key, value in found.items():
        if container_kind(value) == "dask" and not is_lazy(value):
            # A delayed value has no partitions to work on.
            found[key] = value.compute()
        elif container_kind(value) == "xarray":
            found[key] = value.data
    return found


def are_aligned(first: Any, second: Any) -> bool:
    """Compare two indexes. pandas takes (origin, target) for equal to (target, origin)."""
    names = first.names
    if (
        names != second.names
        and len(set(names) & set(second.names)) == len(names) == second.nlevels
    ):
        second = second.reorder_levels(names)
    return bool(first.equals(second))


def check_coordinates(values: Mapping[str, Any], index: Any = None) -> None:
    """Compare xarrays' coordinates with each other, with pandas indexes and the data's `index`."""
    if not any(map(is_xarray, values.values())):
        return
    indexes = {} if index is None else {"the data": index}
    for key, value in values.items():
        if container_kind(value) == "xarray":
            if value.ndim and value.dims[0] in getattr(value, "indexes", ()):
                indexes[key.strip("\0")] = value.indexes[value.dims[0]]
        elif is_pandas(value) and not is_lazy(value):
            indexes[key.strip("\0")] = value.index
    for name, own in indexes.items():
        first, expected = next(iter(indexes.items()))
        if len(own) == len(expected) and not are_aligned(own, expected):
            raise DataError(
                f"{name} and {first} have different coordinates, so their rows may not match. "
                "Align them, or pass .values to match rows by position."
            )


def without_queries(values: dict[str, Any], *, has_others: bool) -> dict[str, Any]:
    """Return `values` with a frame for each query. `has_others` rows stand beside them."""
    own = {key: value for key, value in values.items() if is_query(value)}
    if not own:
        return values
    from gpureg.data.tables import queries

    if has_others or sum(map(has_rows, values.values())) > len(own):
        for key in own:
            if queries.unordered_steps(own[key]):
                raise unpaired([key], "run the query")
    if len(own) > 1 and not queries.run_in_one_order(list(own.values())):
        raise unpaired(own, "run the query")
    return values | dict(zip(own, queries.run(list(own.values())), strict=True))
