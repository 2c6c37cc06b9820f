"""Designs that are made of another's blocks before any of their rows are left out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.place import Array
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import column_numbers, columns_of_terms, encoding_of_terms
from gpureg.data.encoding.encoding import Columns

# Takes a block with all of its rows, and where those are in the whole input.
Rewrite = Callable[[Block, slice], Block]


def whole_block(chunk: Chunk, rows: slice) -> tuple[Block, slice]:
    """Read rows at the chunk's place, those that are left out too, and number them in the input."""
    if chunk.keep:
        chunk.keep()
    if chunk.home is chunk.place:
        block = chunk.read(rows)
    else:
        with chunk.home.active():
            block = chunk.read(rows)
        block = block.moved(chunk.place)
    return block, slice(chunk.start + rows.start, chunk.start + rows.stop, rows.step)


def with_each_chunk(design: Design, change: Callable[[Chunk], Chunk]) -> Design:
    """Change the chunks, also where the rows are opened again."""
    reopen = design.reopen
    return design._replace(
        chunks=design.chunks.map(change),
        reopen=reopen and (lambda groups: with_each_chunk(reopen(groups), change)),
        fingerprint=None,
    )


def rewritten(design: Design, columns: Columns, rewrite: Rewrite, copied: int) -> Design:
    """Return the design of other `columns`, whose blocks take `copied` cells a row to make."""
    layout, reopen = columns.layout, design.reopen

    def changed(chunk: Chunk) -> Chunk:
        def read(rows: slice) -> Block:
            with chunk.place.active():
                return rewrite(*whole_block(chunk, rows))._replace(layout=layout)

        return chunk._replace(layout=layout, read=read, copied=chunk.copied + copied, keep=None)

    return design._replace(
        columns=columns,
        chunks=design.chunks.map(changed),
        reopen=reopen and (lambda groups: rewritten(reopen(groups), columns, rewrite, copied)),
        fingerprint=None,
    )


def of_terms(design: Design, terms: Sequence[int], response: int | None = None) -> Design:
    """Return the design of some terms. One of the columns may become its `response`."""
    old = design.columns
    layout, cut = selection(old.layout, column_numbers(old, terms))
    columns = columns_of_terms(old, terms, layout)
    design = design._replace(encoding=design.encoding and encoding_of_terms(design.encoding, terms))
    if response is None:
        return rewritten(design, columns, lambda block, _: cut(block), 0)
    roundoff = (*columns.roundoff[:-1], old.roundoff[response])
    columns = replace(columns, response=old.names[response], roundoff=roundoff)

    def rewrite(block: Block, _: slice) -> Block:
        return cut(block)._replace(response=column_of(block, response), offset=None)

    return rewritten(design, columns, rewrite, 0)


def column_of(block: Block, j: int) -> Array:
    """Return one design column of a block, which is not the intercept."""
    layout = block.layout
    for part, (codes, values) in zip(layout.coded, block.coded, strict=True):
        if part.start <= j < part.stop:
            ones = block.place.float64(codes == j - part.start)
            return ones if values is None else ones * values
    at = _dense_numbers(layout).index(j)
    for piece in block.dense:
        if at < piece.shape[1]:
            break
        at -= piece.shape[1]
    return piece[:, at]


def _dense_numbers(layout: Layout) -> list[int]:
    """Return the design's columns that the dense pieces hold."""
    numbers = [j for whole, _ in layout.dense_runs for j in range(whole.start, whole.stop)]
    return numbers[layout.intercept : -1]


def selection(old: Layout, kept: list[int]) -> tuple[Layout, Callable[[Block], Block]]:
    """Return the layout of some columns, in their order, and what cuts a block down to them."""
    position = {j: at for at, j in enumerate(kept)}
    parts = [i for i, part in enumerate(old.coded) if part.start in position]
    coded = tuple(
        slice(position[part.start], position[part.stop - 1] + 1)
        for part in (old.coded[i] for i in parts)
    )
    wanted = [j in position for j in _dense_numbers(old)]

    def cut(block: Block) -> Block:
        dense, flags = [], iter(wanted)
        for piece in block.dense:
            start = 0
            for is_kept, run in groupby([next(flags) for _ in range(piece.shape[1])]):
                own = slice(start, start := start + len(list(run)))
                dense += [piece[:, own]] * is_kept
        return block._replace(dense=tuple(dense), coded=tuple(block.coded[i] for i in parts))

    return Layout(len(kept), old.intercept, coded), cut
