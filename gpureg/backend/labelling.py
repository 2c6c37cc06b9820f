"""Codes for the distinct numbers of a vector, made where it lives."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gpureg.backend import cuda
from gpureg.backend.devices import choose_kernels
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.groups import group_sums
from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.kernels.sizes import MOST_ROWS
from gpureg.backend.place import Array, place_of, to_host


def code_numbers(values: Array) -> tuple[Array, Sequence[Any]]:
    """Return int32 codes and the sorted values that they stand for. NaN gets the next code."""
    place = place_of(values)
    if place.is_cupy and values.shape[0] and (found := _by_range(values)):
        return found
    xp = place.xp
    distinct = xp.sort(xp.unique_values(values[values == values]))
    codes = xp.searchsorted(distinct, xp.asarray(values, copy=True))
    codes = xp.astype(xp.where(values == values, codes, distinct.shape[0]), xp.int32)
    return codes, to_host(distinct).tolist()


def _extremes(row: Row) -> Outputs:
    xp, value = row.place.xp, row.response
    present = value == value
    return Outputs(maxima=(
        xp.where(present, -value, -xp.inf),
        xp.where(present, value, -xp.inf),
        xp.where(present, value - xp.floor(value), 0.0),
    ))  # fmt: skip


def _by_range(values: Array) -> tuple[Array, Sequence[Any]] | None:
    """Code whole numbers that lie close together by counting them, which spares a sort."""
    place, block = place_of(values), Block.of_matrix(values[:, None])
    kernels = choose_kernels(place, block.layout, block.n_rows)
    parts = [block.sliced(slice(i, i + MOST_ROWS)) for i in range(0, block.n_rows, MOST_ROWS)]
    totals = kernels.run(lambda: reduce(add, [kernels.totals(part, _extremes) for part in parts]))
    lowest, highest, fraction = totals.on_host()
    lowest, widest = -lowest, min(max(block.n_rows, 1000), MOST_ROWS)
    is_close = -(2**53) < lowest <= highest < min(lowest + widest, 2**53)
    if fraction != 0 or not is_close:
        return None
    span = int(highest - lowest) + 1
    offsets = cuda.offsets_from(values, lowest, span)
    ones = place.xp.broadcast_to(place.full(1, 1.0), (block.n_rows, 1))
    present = group_sums(offsets, span + 1, ones)[:, 0] > 0
    distinct = to_host(present)[:-1].nonzero()[0]
    if len(distinct) < span:
        offsets = place.xp.take(present.cumsum(dtype=np.int32) - present, offsets)
    return offsets, (distinct + int(lowest)).tolist()
