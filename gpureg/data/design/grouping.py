"""Labels that put rows into clusters, folds or groups, as codes that every block shares."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.encoded import encoded
from gpureg.data.encoding.scope import used_rows
from gpureg.data.tables.levels import Seen, counts_of, positions_in, seen_in
from gpureg.data.tables.screening import RowMask
from gpureg.data.tables.table import InMemory, Labels, Stream, Table


class Grouped(NamedTuple):
    """A design whose blocks carry codes, and the labels that each kind of code stands for.

    A row whose label is not among them has the code after the last.
    """

    design: Design
    levels: tuple[Sequence[Any], ...]


def grouped(design: Design, *, used_only: bool = True, ordered: bool = True) -> Grouped:
    """Number the labels of a design that was opened with `groups`."""

    def used(chunk: Chunk) -> Any:
        assert chunk.table is not None
        table = chunk.table._replace(left_out=chunk.left_out)
        return used_rows(table, chunk.keys.weights, slice(0, chunk.n_rows)) if used_only else None

    if not ordered and isinstance(design.chunks, InMemory):
        # One part's own codes will do, which spares sorting what may be millions of labels.
        chunk = design.chunks.part
        with chunk.home.active():
            present = [counts_of(labels, used(chunk)) > 0 for labels in chunk.group_labels()]
        levels = tuple(range(np.count_nonzero(flags)) for flags in present)
        lookups = [None if flags.all() else _positions(flags) for flags in present]
        return Grouped(
            design._replace(chunks=design.chunks.map(lambda c: _with(c, lookups, levels))), levels
        )

    def scan(chunk: Chunk, in_bulk: bool) -> list[Seen]:
        with chunk.home.active():
            return [seen_in(each, used(chunk), in_bulk=in_bulk) for each in chunk.group_labels()]

    for in_bulk in (True, False):
        work = partial(scan, in_bulk=in_bulk)
        found = design.chunks.fold(work, lambda a, b: list(map(Seen.merged, a, b)))
        if not any(seen.is_mixed for seen in found):
            break
    levels = tuple(seen.ordered() for seen in found)

    def numbered(chunk: Chunk) -> Chunk:
        pairs = zip(levels, chunk.group_labels(), strict=True)
        return _with(chunk, [positions_in(each, labels.levels) for each, labels in pairs], levels)

    return Grouped(design._replace(chunks=design.chunks.map(numbered)), levels)


def _positions(present: Array) -> Array:
    return np.append(np.where(present, np.cumsum(present) - 1, -1), -1)


def _with(chunk: Chunk, lookups: list[Any], levels: tuple[Sequence[Any], ...]) -> Chunk:
    def shared(lookup: Array | None, each: Sequence[Any]) -> Array | None:
        if lookup is None:
            return None
        codes = np.where(lookup < 0, len(each), lookup).astype(np.int32)
        return None if np.array_equal(codes, np.arange(len(codes))) else chunk.home.put(codes)

    return chunk._replace(group_codes=tuple(map(shared, lookups, levels)))


def group_sizes(design: Design, count: int) -> Any:
    """Count the rows of each group, those with missing values among them."""

    def of_chunk(chunk: Chunk) -> Array:
        with chunk.home.active():
            codes = chunk.shared_codes(-1, slice(0, chunk.n_rows))
            return counts_of(Labels(codes, (None,) * count), None)

    return design.chunks.fold(of_chunk, np.add)


def of_group(design: Design, code: int, n_rows: int, order: Array | None = None) -> Design:
    """Return the design of one group's rows. They are looked for only when they are read.

    For a design of one chunk, `order` may give their positions, in the order that they are to have.
    """
    encoding, chunks = design.encoding, design.chunks

    def own_rows(chunk: Chunk) -> list[Chunk]:
        assert chunk.table is not None
        home, everything = chunk.home, slice(0, chunk.n_rows)
        with home.active():
            (positions,) = home.xp.nonzero(chunk.shared_codes(-1, everything) == code)
            positions = positions if order is None else home.put(order)
            n_own, left_out = positions.shape[0], None
            if chunk.left_out:
                left_out = RowMask.of(
                    home.xp.take(chunk.left_out.flags(everything, home), positions)
                )
            if encoding is None:
                block = chunk.read(everything)
                with block.place.active():
                    block = block.take(block.place.put(positions))
                    block = block._replace(dense=block.dense_pieces(), pick=None)
                own: dict[str, Any] = {
                    "read": block.sliced,
                    "left_out": left_out,
                    "group_codes": (),
                    "keep": None,
                }
                return [chunk._replace(n_rows=n_own, **own)]

            def taken(columns: Any) -> dict[str, Any]:
                return {
                    k: c.with_array(home.xp.take(c.array, positions)) for k, c in columns.items()
                }

            table = Table(
                taken(chunk.table.columns), taken(chunk.table.labels), n_own, home, 0, left_out
            )
            return [encoded(encoding, table, chunk.keys, chunk.place, fitting=True)]

    def in_group(chunk: Chunk) -> Array:
        with chunk.home.active():
            return to_host(chunk.shared_codes(-1, slice(0, chunk.n_rows)) == code)

    def own_index() -> Any:
        if order is not None:
            return design.index[order]
        return design.index[np.concatenate(list(chunks.each(in_group)))]

    def parts() -> Iterator[Chunk]:
        return (part for found in chunks.each(own_rows) for part in found)

    return design._replace(
        chunks=Stream(parts),
        n_rows=n_rows,
        index=None if design.index is None else own_index,
        reopen=None,
        fingerprint=design.fingerprint and design.fingerprint._replace(source=design),
    )
