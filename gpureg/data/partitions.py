"""Dask collections as sources.

Each partition is reduced where it lives, by whichever scheduler is active, and only the small
results travel.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpureg.backend.devices import choose_place
from gpureg.backend.place import Array, Place, place_of
from gpureg.data import frames
from gpureg.data.arrays import is_lazy, result_place
from gpureg.data.chunk import Chunk
from gpureg.data.design import Design
from gpureg.data.matrix import matrix_design
from gpureg.data.options import RowOptions
from gpureg.data.table import Request, Table, TableInput, shown
from gpureg.data.workers import Workers, wait_for
from gpureg.errors import DataError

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
        return tuple(
            da.concatenate(
                [
                    da.from_delayed(task[i], (n,), meta=self.meta)
                    for task, n in zip(tasks, self.lengths, strict=True)
                ]
            )
            for i in range(n_outputs)
        )

    def __reduce__(self) -> Any:
        raise TypeError("A block function has captured its design, and would send the whole graph.")


def _aligned(value: Any, name: str, lengths: Sequence[float], like: Any) -> list[Any]:
    """Cut a vector that comes beside the rows into the same partitions."""
    if value is None or np.isscalar(value):
        return [value] * len(lengths)
    wait_for(result_place(getattr(value, "_meta", value)))
    indexed = hasattr(value, "divisions") and hasattr(like, "divisions")
    if indexed and value.npartitions == like.npartitions:
        return value.to_delayed()
    lengths = _lengths(like) if np.isnan(lengths).any() else lengths
    if indexed and sum(own := _lengths(value)) == sum(lengths):
        return _recut(value, own, lengths)
    if is_lazy(value):
        value = _with_known_chunks(value)
    else:
        value = (
            value
            if hasattr(value, "shape")
            else np.asarray(
                value,
                dtype=None if np.isscalar(value[0]) and not isinstance(value[0], str) else object,
            )
        )
    if value.shape[0] != sum(lengths):
        raise DataError(f"{name} has {value.shape[0]:,} rows, but the data has {sum(lengths):,}.")
    if is_lazy(value):
        return (
            value.rechunk((tuple(lengths), *[-1] * (value.ndim - 1))).to_delayed().ravel().tolist()
        )
    stops, rows = np.cumsum(lengths).tolist(), getattr(value, "iloc", value)
    return [
        dask.delayed(getitem(rows, slice(stop - n, stop)), traverse=False)
        for stop, n in zip(stops, lengths, strict=True)
    ]


def _recut(series: Any, old: Sequence[float], new: Sequence[float]) -> list[Any]:
    """Cut a series into partitions of other lengths. It keeps its index, so that is checked."""
    from dask.dataframe.dispatch import concat

    parts, starts = series.to_delayed(), _starts(old)

    def rows(start: int, stop: int) -> Any:
        first = bisect_right(starts, start) - 1
        last = max(bisect_left(starts, stop), first + 1)
        pieces = [
            parts[i].iloc[max(start - starts[i], 0) : stop - starts[i]] for i in range(first, last)
        ]
        return dask.delayed(concat)(pieces)

    return [rows(start, start + int(n)) for start, n in zip(_starts(new), new, strict=True)]


def _with_known_chunks(value: Any) -> Any:
    if hasattr(value, "divisions"):
        return value.to_dask_array(lengths=True)
    return value.copy().compute_chunk_sizes() if np.isnan(value.shape).any() else value


def _lengths(frame: Any) -> tuple[int, ...]:
    return dask.compute(*map(dask.delayed(len), frame.to_delayed()))


def _starts(lengths: Sequence[float]) -> list[int]:
    return np.nan_to_num(np.cumsum(lengths) - lengths).astype(int).tolist()


def lazy_design(matrix: Any, response: Any, options: RowOptions) -> Design:
    """Return the design of a Dask array. `response` is None for new rows."""
    matrix = _with_known_chunks(matrix[:, None] if matrix.ndim == 1 else matrix)
    matrix = matrix.rechunk({1: -1}) if matrix.ndim == 2 else matrix
    lengths, meta = matrix.chunks[0], matrix._meta
    beside = {"y": response, "weights": options.weights, "offset": options.offset}
    options.check_for_array(response)
    vectors = [
        _aligned(value, name, lengths, matrix) for name, value in [*beside.items(), *options.groups]
    ]
    home = place_of(meta)
    place = choose_place(options.device, home, matrix.shape[0], matrix.shape[-1])
    bare = options._replace(weights=None, offset=None, groups=(), device=None, progress=False)
    kinds, missing = [name for name, _ in options.groups], options.missing or "raise"

    def make(start: int, rows: Array, y: Any, weights: Any, offset: Any, *groups: Any) -> Chunk:
        y, weights, offset = (getattr(each, "values", each) for each in (y, weights, offset))
        own = bare._replace(
            weights=weights,
            offset=offset,
            groups=tuple(zip(kinds, groups, strict=True)),
            device=f"cuda:{place.device.id}" if place.is_cupy else "cpu",
        )
        (chunk,) = matrix_design(rows, y, own, start).chunks.each(lambda part: part)
        return chunk.screened(missing) if y is None else chunk

    def reopen(groups: Any) -> Design:
        return lazy_design(matrix, response, options._replace(groups=(*groups, *options.groups)))

    y_type = getattr(response, "dtype", np.float64)
    outline = matrix_design(
        np.empty((0, *matrix.shape[1:]), matrix.dtype),
        None if response is None else np.empty(0, y_type),
        bare,
    )
    arguments = list(zip(_starts(lengths), matrix.to_delayed().ravel(), *vectors, strict=True))
    with home.active():
        chunks = Partitions(arguments, make, lengths, home.zeros(0), Workers(place, options.device))
    return outline._replace(
        chunks=chunks,
        n_rows=matrix.shape[0],
        place=place,
        missing=None if response is None else missing,
        reopen=reopen,
        response_levels=(False, True) * (np.dtype(y_type).kind == "b"),
    )


def frame_input(frame: Any) -> TableInput:
    """Describe a Dask data frame."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    outline = frames.frame_input(frame._meta)
    keys = dict(zip(outline.names, frame.columns, strict=True))
    if any(frame[key].cat.known for key, kind in frame.dtypes.items() if kind == "category"):
        # Dask's optimiser fails when it pushes a choice of columns through categorize().
        frame = frame.map_partitions(lambda part: part, meta=frame._meta)

    def open_tables(request: Request) -> Partitions:
        names = request.names or outline.names[:1]
        others = frame.dtypes.drop([keys[name] for name in names])
        # Choosing columns spares reading the others from a file, but copies those in memory.
        few_others = 4 * len(others) <= len(names) and all(kind.kind in "fiub" for kind in others)
        own = frame if few_others else frame[[keys[name] for name in names]]
        # Counting rows is a pass of its own, which a lazy prediction must not make.
        lengths = (
            (np.nan,) * own.npartitions if request.every_row else _lengths(own[keys[names[0]]])
        )
        vectors = [
            _aligned(value, shown(key), lengths, own) for key, value in request.extras.items()
        ]
        bare, beside = request._replace(extras={}), list(request.extras)

        def make(start: int, rows: Any, *values: Any) -> Table:
            source = frames.frame_input(rows).open(
                bare._replace(extras=dict(zip(beside, values, strict=True)))
            )
            return next(source.each(lambda table: table._replace(start=start)))

        arguments = list(zip(_starts(lengths), own.to_delayed(), *vectors, strict=True))
        return Partitions(arguments, make, lengths, outline.place.zeros(0), Workers(outline.place))

    return TableInput(outline.names, open_tables, None, outline.place, outline=outline)
