"""Dask collections as delayed partitions, whose rows come in the same order in every pass."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import dask
import numpy as np

from gpureg.data.tables.arrays import result_place
from gpureg.data.tables.containers import has_rows, is_lazy, is_lazy_frame, unpaired
from gpureg.data.tables.workers import wait_for
from gpureg.errors import DataError

# Steps of a frame's expression, by the names of Dask's classes. These work row by row.
_ROW_WISE = {"Elemwise", "Filter", "ReadParquet", "FromPandas", "FromGraph"}
_SORTS = {"SortValues", "SetIndex"}
# These write rows in the order in which their tasks happen to finish.
_RACING = {"DiskShuffle", "P2PShuffle", "HashJoinP2P"}
# The keys that they leave in the graph of an array that was made from a frame.
_RACING_KEYS = ("zpartd-", "shuffle-barrier-")
# Dask's configuration belongs to the process.
_configuring = threading.Lock()


def _is_a(step: Any, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(step).__mro__)


def _is_row_wise(frame: Any) -> bool:
    return all(_is_a(step, _ROW_WISE) for step in frame.expr.walk())


def is_computed(frame: Any) -> bool:
    """Say whether a frame's partitions exist already, so that choosing columns would only copy."""
    return _is_a(frame.expr, {"FromGraph", "FromPandas"})


def _races(value: Any) -> set[str]:
    """Name the steps after which, left to Dask, the order of the rows varies between runs."""
    if not is_lazy(value):
        return set()
    if not is_lazy_frame(value):
        layers = (layer for layer in value.dask.layers.values() if layer.is_materialized())
        names = (key[0] if isinstance(key, tuple) else key for layer in layers for key in layer)
        return {name for name in names if str(name).startswith(_RACING_KEYS)}
    if _is_row_wise(value):
        return set()
    # However it shuffles, a sort leaves its ties in an order that depends on how it is run.
    sorts = {step._name for step in value.expr.walk() if _is_a(step, _SORTS)}
    lowered = value.expr.lower_completely().walk()
    return sorts | {step._name for step in lowered if _is_a(step, _RACING)}


def in_step(values: Mapping[str, Any], *, has_others: bool = False) -> dict[str, Any]:
    """Return `values` such that each pass gives their rows in one order, or refuse them.

    `has_others` says that further rows, in a fixed order, stand beside them.
    """
    own = {key: value for key, value in values.items() if has_rows(value)}
    wait_for(*(result_place(value._meta if is_lazy(value) else value) for value in own.values()))
    if len(own) == 1 and not has_others and all(map(is_lazy_frame, own.values())):
        return dict(values)
    races = {key: _races(value) for key, value in own.items()}
    racing = [key for key in own if races[key]]
    if racing and (has_others or len(racing) < len(own)):
        raise unpaired(racing, "call persist() on the frame")
    if all(is_lazy_frame(own[key]) for key in racing):
        return dict(values)
    # An array's graph is final, so its shuffle cannot be replaced by one that keeps an order.
    if any(races[key] != races[racing[0]] for key in racing):
        raise unpaired(racing, "call persist() on the frame")
    persisted = dask.persist(*own.values(), optimize_graph=False)
    return {**values, **dict(zip(own, persisted, strict=True))}


def partitions_of(values: Sequence[Any]) -> list[list[Any]]:
    """Return each collection's partitions. A step that several share runs once in a pass."""
    layers = [name for value in values if not is_lazy_frame(value) for name in value.dask.layers]
    frames = list(filter(is_lazy_frame, values))
    # Optimised one by one, each would get a copy of its own of such a step.
    arrays_apart = len(set(layers)) == len(layers)
    frames_apart = len(frames) < 2 or all(map(_is_row_wise, frames))
    return [
        _frame_partitions(value, simplify=frames_apart)
        if is_lazy_frame(value)
        else value.to_delayed(optimize_graph=arrays_apart).ravel().tolist()
        for value in values
    ]


def _frame_partitions(frame: Any, *, simplify: bool) -> list[Any]:
    """Dask's full optimiser is left out: it joins files by how many of their columns are read."""
    if is_computed(frame):
        return frame.to_delayed(optimize_graph=False)
    with _configuring, dask.config.set({"dataframe.shuffle.method": "tasks"}):
        frame = type(frame)(_shuffled_by_tasks(frame.expr))
        return (frame.simplify() if simplify else frame).to_delayed(optimize_graph=False)


def _shuffled_by_tasks(expr: Any) -> Any:
    """Of Dask's ways to shuffle, only this one gives the rows in the same order each time."""
    for step in expr.walk():
        for name in {"shuffle_method", "method"} & set(step._parameters):
            if isinstance(method := step.operand(name), str) and method in ("disk", "p2p"):
                steady = step.substitute_parameters({name: "tasks"})
                return _shuffled_by_tasks(expr.substitute(step, steady))
    return expr


def computed_together(values: Mapping[str, Any], *, has_others: bool) -> dict[str, Any]:
    """Return `values` with the Dask collections among them in memory."""
    values = in_step(values, has_others=has_others)
    lazy = {
        key: value if is_lazy_frame(value) else with_known_chunks(value).rechunk(-1)
        for key, value in values.items()
        if is_lazy(value)
    }
    (found,) = dask.compute(partitions_of(list(lazy.values())))
    wait_for(*(result_place(parts[0]) for parts in found))
    return values | dict(zip(lazy, map(_joined, found), strict=True))


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if not hasattr(parts[0], "iloc"):
        from dask.array.core import concatenate_lookup

        return concatenate_lookup.dispatch(type(parts[0]))(parts)
    from dask.dataframe.dispatch import concat

    return concat(parts)


def with_known_chunks(array: Any) -> Any:
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def lengths_of(parts: list[Any]) -> tuple[int, ...]:
    return dask.compute(*map(dask.delayed(len), parts))


def starts_of(lengths: Sequence[float]) -> list[int]:
    return np.nan_to_num(np.cumsum(lengths) - lengths).astype(int).tolist()


def cut(value: Any, parts: Any, name: str, lengths: Sequence[int]) -> list[Any]:
    """Cut what comes beside the rows into partitions of these lengths.

    A Dask collection comes with its own `parts`. A series keeps its index, so that is checked.
    """
    if not has_rows(value):
        return [value.compute() if is_lazy(value) else value] * len(lengths)
    own: Sequence[int]
    if not is_lazy(value):
        own = (len(value),)
    else:
        own = lengths_of(parts) if is_lazy_frame(value) else value.chunks[0]
    if sum(own) != sum(lengths):
        raise DataError(f"{name} has {sum(own):,} rows, but the data has {sum(lengths):,}.")
    spans = [(start, start + n) for start, n in zip(starts_of(lengths), lengths, strict=True)]
    if parts is None:
        return [dask.delayed(_rows(value, *span), traverse=False) for span in spans]
    if tuple(own) == tuple(lengths):
        return parts
    starts = starts_of(own)

    def piece(start: int, stop: int) -> Any:
        first = bisect_right(starts, start) - 1
        last = max(bisect_left(starts, stop), first + 1)
        return dask.delayed(_stacked)(
            start - starts[first], stop - starts[first], *parts[first:last]
        )

    return [piece(*span) for span in spans]


def _rows(value: Any, start: int, stop: int) -> Any:
    return getattr(value, "iloc", value)[start:stop]


def _stacked(start: int, stop: int, *parts: Any) -> Any:
    """Return these rows of consecutive partitions."""
    starts = starts_of([len(part) for part in parts])
    pieces = [_rows(p, max(start - at, 0), stop - at) for p, at in zip(parts, starts, strict=True)]
    return _joined(pieces)
