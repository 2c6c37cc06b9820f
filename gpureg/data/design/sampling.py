"""A small sample of a design's raw inputs, on the host."""

from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.tables.levels import positions_in
from gpureg.data.tables.table import Column, Labels, Numbers


class RawSample(NamedTuple):
    """Used rows of each input column, with their responses and offsets."""

    columns: dict[str, Column]
    response: Array
    offset: Array


def raw_sample(design: Design, count: int) -> RawSample:
    names = design.columns.names[design.columns.intercept :]
    step = max((design.n_rows or 0) // count, 1) | 1
    encoded = design.encoding is not None

    def of_chunk(chunk: Chunk) -> list[RawSample]:
        rows = slice(0, chunk.n_rows, step)
        with chunk.home.active():
            block = chunk.read(rows)
        used = (
            np.ones(block.n_rows, bool) if chunk.left_out is None else ~chunk.left_out.within(rows)
        )
        used &= True if block.weights is None else to_host(block.weights) > 0
        if encoded and chunk.table:
            every = {**chunk.table.labels, **chunk.table.columns}
            columns = {
                name: type(c)(to_host(c[0][rows])[used], *c[1:]) for name, c in every.items()
            }
        else:
            columns = dict(
                zip(
                    names,
                    map(Numbers, (v for piece in block.dense for v in to_host(piece)[used].T)),
                    strict=True,
                )
            )
        offset = np.zeros(block.n_rows) if block.offset is None else to_host(block.offset)
        return [RawSample(columns, to_host(block.response)[used], offset[used])]

    parts = design.chunks.fold(of_chunk, list.__add__)
    parts = [part for part in parts if len(part.response)] or parts
    columns = {name: _joined([part.columns[name] for part in parts]) for name in parts[0].columns}
    return RawSample(columns, *(np.concatenate([part[i] for part in parts]) for i in (1, 2)))


def _joined(parts: list) -> Column:
    if isinstance(parts[0], Numbers):
        return parts[0].with_array(np.concatenate([part.values for part in parts]))
    levels = tuple(
        dict.fromkeys(part.levels[code] for part in parts for code in np.unique(part.codes))
    )
    codes = [positions_in(levels, part.levels)[part.codes] for part in parts]
    return Labels(np.concatenate(codes), levels)
