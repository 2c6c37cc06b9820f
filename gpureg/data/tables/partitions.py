"""Dask collections as sources.

Each partition is reduced where it lives, by whichever scheduler is active, and only the small
results travel.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from array_api_compat import is_array_api_obj

from gpureg.backend.place import Array, Place, place_of
from gpureg.data.tables import frames, graphs
from gpureg.data.tables.at_hand import at_hand, small_tables
from gpureg.data.tables.containers import (
    PLAIN,
    container_kind,
    has_rows,
    is_lazy,
    is_lazy_frame,
    is_xarray,
)
from gpureg.data.tables.frames import as_column
from gpureg.data.tables.pairing import unwrapped, without_queries
from gpureg.data.tables.table import DATA, Labels, Request, Table, TableInput
from gpureg.data.tables.workers import Workers, wait_for
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name

_FAN_IN = 8


@dataclass(frozen=True)
class Partitions:
    """`make` turns the computed `arguments` of a partition into a part. Lengths may be NaN."""

    arguments: Sequence[tuple[Any, ...]]
    make: Callable[..., Any]
    lengths: Sequence[float]
    meta: Array
    workers: Workers

    def map(self, change: Callable[[Any], Any]) -> "Partitions":
        make = self.make
        return replace(self, make=lambda *given: change(make(*given)))

    def at(self, place: Place, device: str | None) -> "Partitions":
        """Return the partitions whose work runs at `place`, which the option `device` chose."""
        return replace(self, workers=Workers(place, device))

    def _tasks(self, run: Callable[..., Any], work: Callable[[Any], Any]) -> list[Any]:
        wait_for(self.workers.place, place_of(self.meta))
        # Making a part and working on it are one task, so that no part is ever stored or sent.
        task = dask.delayed(partial(run, self.workers.packed((self.make, work))), pure=False)
        return [task(*given) for given in self.arguments]

    def fold(self, work: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
        workers = self.workers
        tasks = self._tasks(workers.run_packed, work)
        merge = dask.delayed(partial(workers.merge, workers.packed(combine)), pure=False)
        while len(tasks) > 1:
            tasks = [
                merge(*tasks[start : start + _FAN_IN]) for start in range(0, len(tasks), _FAN_IN)
            ]
        return workers.opened(tasks[0].compute())

    def each(self, work: Callable[[Any], Any]) -> Iterator[Any]:
        tasks = self._tasks(self.workers.run_packed, work)
        return (self.workers.opened(task.compute()) for task in tasks)

    def gather(self, work: Callable[[Any], Any], n_outputs: int) -> tuple[Array, ...]:
        """Return lazy vectors, from `work` that gives a part's own."""
        tasks = self._tasks(self.workers.run, work)
        parts = list(zip(tasks, self.lengths, strict=True))
        return tuple(
            da.concatenate([da.from_delayed(task[i], (n,), meta=self.meta) for task, n in parts])
            for i in range(n_outputs)
        )

    def __reduce__(self) -> Any:
        raise TypeError("A block function has captured its design, and would send the whole graph.")


def partition_arguments(
    rows: Any, beside: Mapping[str, Any], *, counted: bool = True
) -> tuple[list[tuple[Any, ...]], Sequence[float]]:
    """Return each partition's first row, length, rows and what comes beside them, and the lengths.

    Counting a frame's rows is a pass of its own. Unless they must be `counted`, it is put off.
    """
    beside = {key: _ready_to_cut(value, key) for key, value in beside.items()}
    lazy = {key: value for key, value in beside.items() if is_lazy(value) and has_rows(value)}
    parts, *others = graphs.partitions_of([rows, *lazy.values()])
    own = dict(zip(lazy, others, strict=True))
    # These are paired partition by partition, where their indexes are compared.
    alike = [
        key
        for key in own
        if is_lazy_frame(rows) and is_lazy_frame(lazy[key]) and len(own[key]) == len(parts)
    ]
    lengths: Any = (np.nan,) * len(parts)
    if not is_lazy_frame(rows):
        lengths = rows.chunks[0]
    elif counted or any(has_rows(value) for key, value in beside.items() if key not in alike):
        ready = at_hand(rows.expr)
        lengths = tuple(map(len, ready)) if ready else graphs.lengths_of(parts)
    vectors = [
        own[key] if key in alike else graphs.cut(value, own.get(key), key.strip("\0"), lengths)
        for key, value in beside.items()
    ]
    return list(zip(graphs.starts_of(lengths), lengths, parts, *vectors, strict=True)), lengths


def _ready_to_cut(value: Any, key: str) -> Any:
    if is_lazy(value):
        return in_row_blocks(value) if has_rows(value) else value
    has_slices = isinstance(value, PLAIN) or container_kind(value) or is_array_api_obj(value)
    if has_slices and not is_xarray(value):
        return value
    column = as_column(value, f"\0{key}")
    values = column.array if has_rows(value) else column.array[0]
    if isinstance(column, Labels):
        return np.array([*column.levels, None], object)[values]
    return values


def in_row_blocks(value: Any) -> Any:
    if is_lazy_frame(value):
        return value
    value = graphs.with_known_chunks(value)
    return value.rechunk(dict.fromkeys(range(1, value.ndim), -1)) if value.ndim > 1 else value


def paired_with(rows: Any, beside: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    values = graphs.in_step({DATA: rows} | without_queries(unwrapped(beside), has_others=True))
    return values.pop(DATA), values


def check_length(found: int, expected: float) -> None:
    if found != expected and not np.isnan(expected):
        raise DataError(
            f"The data has changed since it was first read: a partition had {expected:,} rows and "
            f"now has {found:,}. If its rows vary from run to run, call persist() on it first."
        )


def _with_columns(frame: Any, keys: list[Any]) -> Any:
    if graphs.is_computed(frame):
        return frame
    if any(frame[key].cat.known for key, kind in frame.dtypes.items() if kind == "category"):
        # Dask's optimiser fails when it pushes a choice of columns through categorize().
        frame = frame.map_partitions(lambda part: part, meta=frame._meta)
    return frame[keys]


def frame_input(frame: Any) -> TableInput:
    """Describe a Dask data frame."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    outline = frames.frame_input(frame._meta)
    keys = dict(zip(outline.names, frame.columns, strict=False))

    def open_tables(request: Request) -> Any:
        if not outline.place.is_cupy and (small := small_tables(frame, request)):
            return small
        names = request.names or outline.names[:1]
        own = _with_columns(frame, [keys[name] for name in names if name in keys])
        # A lazy prediction must compute nothing.
        arguments, lengths = partition_arguments(
            *paired_with(own, request.extras), counted=not request.every_row
        )
        bare, beside = request._replace(extras={}), list(request.extras)

        def make(start: int, n_rows: float, rows: Any, *values: Any) -> Table:
            check_length(len(rows), n_rows)
            part = frames.frame_input(rows)
            for name in set(names) - set(part.names):
                raise DataError(unknown_name(name, part.names, "A partition"))
            source = part.open(bare._replace(extras=dict(zip(beside, values, strict=True))))
            return next(source.each(lambda table: table._replace(start=start)))

        return Partitions(arguments, make, lengths, outline.place.zeros(0), Workers(outline.place))

    return outline._replace(open=open_tables, n_rows=None, index=None, outline=outline)
