"""Many responses where the design, or the responses themselves, are held by Dask."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from gpureg.backend.place import Array, place_of
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.inputs import has_columns, open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.responses import open_responses
from gpureg.data.tables.containers import is_lazy, is_lazy_frame, native
from gpureg.data.tables.pairing import check_has_order, unwrapped
from gpureg.data.tables.table import InMemory, Stream
from gpureg.errors import DataError


def open_any_responses(
    first: Any, second: Any, options: RowOptions
) -> tuple[Opened, Array, tuple[Any, ...]]:
    """Do as `open_responses`. The matrix of a Y that is held by Dask is a Dask array."""
    if isinstance(first, str):
        if is_lazy(data := native(second)):
            # The responses are read apart from the predictors.
            check_has_order(data, {"Y": data})
        return open_responses(first, second, options)
    predictors, responses = unwrapped({"X": first, "Y": second}).values()
    if not (is_lazy(predictors) or is_lazy(responses)):
        return open_responses(first, second, options)
    for each in (predictors, responses):
        check_has_order(each, {"Y": each})
    if is_lazy(responses):
        matrix, keys = _lazy_matrix(responses)
    else:
        _, matrix, keys = open_responses(np.zeros(len(responses)), responses, RowOptions())
    if has_columns(predictors):
        return open_design(predictors, 0.0, options), matrix, keys
    n_rows = predictors.shape[0] if hasattr(predictors, "shape") else len(predictors)
    if n_rows == n_rows and n_rows != matrix.shape[0]:
        raise DataError(f"Y has {matrix.shape[0]:,} rows, but X has {n_rows:,}.")
    return open_design(predictors, np.broadcast_to(0.0, matrix.shape[0]), options), matrix, keys


def _lazy_matrix(responses: Any) -> tuple[Any, tuple[Any, ...]]:
    keys = None
    if is_lazy_frame(responses):
        frame = responses.to_frame() if responses.ndim == 1 else responses
        keys = tuple(key if isinstance(key, int | str) else str(key) for key in frame.columns)
        for key, kind in zip(keys, frame.dtypes, strict=True):
            if kind.kind not in "fiub":
                raise DataError(f"Y must hold numbers, but its column {key!r} is {kind}.")
        plain = (
            all(isinstance(kind, np.dtype) for kind in frame.dtypes) and len({*frame.dtypes}) == 1
        )
        responses = (frame if plain else frame.astype("float64")).to_dask_array(lengths=True)
    if responses.ndim not in (1, 2) or responses.dtype.kind not in "fiub":
        raise DataError(
            f"Y must hold numbers in one or two dimensions, but has {responses.ndim} of "
            f"{responses.dtype}."
        )
    if np.isnan(responses.shape).any():
        responses = responses.copy().compute_chunk_sizes()
    matrix = responses[:, None] if responses.ndim == 1 else responses
    keys = tuple(range(matrix.shape[1])) if keys is None else keys
    if not keys or len(set(keys)) < len(keys):
        raise DataError("Y must have at least one column, and no two with the same name.")
    return matrix, keys


def read_here(design: Design) -> Design:
    """Return the design whose Dask partitions come to this process, one at a time and in order."""
    chunks = design.chunks
    if isinstance(chunks, InMemory | Stream):
        return design
    return design._replace(chunks=Stream(lambda: chunks.each(_itself)))


def _itself(chunk: Any) -> Any:
    return chunk


def bands(matrix: Array) -> Iterator[tuple[range, Callable[[slice], Array]]]:
    """Yield each run of columns that is stored together, and the function that gives its rows.

    A Dask array's chunk is computed once if its rows are asked for in order.
    """
    if not is_lazy(matrix):
        yield range(matrix.shape[1]), lambda rows: matrix[rows, :]
        return
    starts, tasks = np.cumsum([0, *matrix.chunks[0]]), matrix.to_delayed()
    for band, ends in enumerate(pairwise(np.cumsum([0, *matrix.chunks[1]]).tolist())):
        yield range(*ends), _reader(tasks[:, band], starts)


def _reader(tasks: Any, starts: Array) -> Callable[[slice], Array]:
    @lru_cache(maxsize=1)
    def chunk(number: int) -> Array:
        return tasks[number].compute()

    def read(rows: slice) -> Array:
        first = min(int(np.searchsorted(starts, rows.start, side="right")), len(tasks)) - 1
        parts = [
            chunk(i)[max(rows.start - starts[i], 0) : rows.stop - starts[i], :]
            for i in range(first, max(int(np.searchsorted(starts, rows.stop)), first + 1))
        ]
        return parts[0] if len(parts) == 1 else place_of(parts[0]).xp.concat(parts)

    return read


def computed_part(matrix: Array, rows: slice, columns: Any) -> Array:
    """Return some of a matrix, in memory."""
    return matrix[rows, columns].compute() if is_lazy(matrix) else matrix[rows, columns]


def outline(matrix: Array) -> Array:
    """Return an array in memory of the matrix's library, device and dtype."""
    return matrix._meta if is_lazy(matrix) else matrix
