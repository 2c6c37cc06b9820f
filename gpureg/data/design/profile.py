"""What each input is like in the used rows: its levels, or its mean and range."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.encoding.scope import FREQUENCIES, TableRows, skipping_none, used_rows
from gpureg.data.tables.levels import Seen, seen_in
from gpureg.data.tables.table import OFFSET, Labels, Numbers, Table
from gpureg.formula.evaluate import evaluate
from gpureg.formula.expression import Node

_SLAB_CELLS = 1 << 19
# The key of the sum of a formula's offset() terms. OFFSET is that of the option.
WRITTEN = "\0offset()"


class Profile(NamedTuple):
    """One input. Text and truth values have `levels`. Frequencies count, and weights do not."""

    levels: tuple[Any, ...] | None = None
    mean: float = np.nan
    least: float = np.nan
    most: float = np.nan
    # Whether it takes no value between the least and the most, as a dummy does.
    is_binary: bool = False
    is_date: bool = False


class _Spread(NamedTuple):
    """Vectors on the host, with an entry for each column of numbers."""

    count: Array
    mean: Array
    least: Array
    most: Array
    is_binary: Array

    @classmethod
    def of(cls, columns: Array, counts: Array | None) -> "_Spread | None":
        """`columns` has a row for each input, and `counts` the frequency of each of its columns."""
        place, n_rows = place_of(columns), columns.shape[1]
        if not n_rows:
            return None
        xp, counts = place.xp, place.full(n_rows, 1.0) if counts is None else place.float64(counts)
        least, most = xp.min(columns, axis=1), xp.max(columns, axis=1)
        above = columns - least[:, None]
        at_ends = xp.all((above == 0) | (columns == most[:, None]), axis=1)
        total = xp.broadcast_to(xp.sum(counts), least.shape)
        found = [total, least + above @ counts / total, least, most, place.float64(at_ends)]
        return cls(*to_host(xp.stack(found)))

    def merged(self, other: "_Spread") -> "_Spread":
        count = self.count + other.count
        mean = self.mean + (other.mean - self.mean) * (other.count / count)
        least, most = np.minimum(self.least, other.least), np.maximum(self.most, other.most)
        ends = np.array([self.least, self.most, other.least, other.most])
        at_ends = ((ends == least) | (ends == most)).all(axis=0)
        return _Spread(count, mean, least, most, self.is_binary * other.is_binary * at_ends)

    def profiles(self) -> list[Profile]:
        return [
            Profile(None, mean, least, most, bool(is_binary))
            for _, mean, least, most, is_binary in np.array(self).T.tolist()
        ]


_merged = skipping_none(_Spread.merged)


def profiles_of(design: Design, names: Sequence[str], written: Node | None) -> dict[str, Profile]:
    """Describe the inputs, the formula's `written` offset, and the rest of the offset."""
    if design.encoding is None:
        return dict(zip([*names, OFFSET], _of_matrix(design).profiles(), strict=True))

    def of_chunk(chunk: Chunk) -> _Found:
        assert chunk.table is not None
        with chunk.table.place.active():
            return _of_table(chunk.table._replace(left_out=chunk.left_out), chunk, names, written)

    found = design.chunks.fold(of_chunk, _Found.merged)
    assert found.spread is not None
    profiles = dict(zip([*names, WRITTEN, OFFSET], found.spread.profiles(), strict=True))
    for name, column in found.kinds.items():
        levels = (False, True) if column.kind == "boolean" else None
        profiles[name] = profiles[name]._replace(levels=levels, is_date=column.is_date)
    labelled = {name: seen for name, seen in found.labels.items() if seen.levels}
    return profiles | {name: Profile(tuple(seen.ordered())) for name, seen in labelled.items()}


class _Found(NamedTuple):
    spread: _Spread | None
    labels: dict[str, Seen]
    # Columns of numbers without their values.
    kinds: dict[str, Numbers]

    def merged(self, other: "_Found") -> "_Found":
        both = self.labels.keys() & other.labels.keys()
        joined = {name: self.labels[name].merged(other.labels[name]) for name in both}
        spread, labels = _merged(self.spread, other.spread), self.labels | other.labels | joined
        return _Found(spread, labels, other.kinds | self.kinds)


def _of_table(table: Table, chunk: Chunk, names: Sequence[str], written: Node | None) -> _Found:
    every, keys, place = {**table.labels, **table.columns}, chunk.keys, table.place

    def of_slab(rows: slice) -> _Spread | None:
        scope, used = TableRows(table, rows), used_rows(table, keys.weights, rows)
        zeros = place.zeros(rows.stop - rows.start)
        offset = zeros if keys.offset is None else scope.numbers(keys.offset)
        vectors = [scope.numbers(n) if isinstance(every.get(n), Numbers) else zeros for n in names]
        own = zeros if written is None else zeros + evaluate(written, scope)
        vectors += [own, offset - own]
        counts = scope.numbers(FREQUENCIES) if FREQUENCIES in table.columns else None
        if used is not None:
            vectors = [vector[used] for vector in vectors]
            counts = None if counts is None else counts[used]
        return _Spread.of(place.xp.stack(vectors), counts)

    size = max(_SLAB_CELLS // (len(names) + 1), 1000)
    slabs = (slice(at, min(at + size, table.n_rows)) for at in range(0, table.n_rows, size))
    spread = reduce(_merged, map(of_slab, slabs), None)
    used = used_rows(table, keys.weights, slice(0, table.n_rows))
    columns = [(name, every.get(name)) for name in names] if spread else []
    labels = {name: seen_in(c, used) for name, c in columns if isinstance(c, Labels)}
    kinds = {name: c.with_array(None) for name, c in columns if isinstance(c, Numbers)}
    return _Found(spread, labels, kinds)


def _of_matrix(design: Design) -> _Spread:
    # The work goes to workers, which must not be sent the design.
    first = int(design.columns.intercept)

    def work(block: Block) -> _Spread | None:
        place, counts = block.place, block.frequencies
        columns = make_tile(block._replace(weights=None), None).expanded()
        columns[:, -1] = 0.0 if block.offset is None else place.float64(block.offset)
        columns = columns[:, first:]
        if block.weights is not None:
            used = place.float64(block.weights) > 0
            columns, counts = columns[used], None if counts is None else counts[used]
        return _Spread.of(columns.mT, counts)

    return design.reduce(Pass(work, _merged, row_cells=2 * design.columns.layout.n_columns))
