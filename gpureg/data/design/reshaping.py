"""Designs with other columns on the same rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from gpureg.backend.kernels.block import Block, Layout, copied_cells
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, place_of
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.encoded import encoded
from gpureg.data.encoding.encoding import INTERCEPT, Columns, Encoding, Term
from gpureg.data.tables.screening import Input, rows_of
from gpureg.data.tables.table import WEIGHTS, InMemory, Table
from gpureg.formula.terms import variables_in


def with_ones(design: Design) -> Design:
    """Return the design with a leading column of ones, which gives its factor the means."""
    old = design.columns
    if old.intercept:
        return design
    coded = tuple(slice(part.start + 1, part.stop + 1) for part in old.layout.coded)
    layout = Layout(len(old.names) + 1, True, coded)
    columns = Columns((INTERCEPT, *old.names), layout, (UNIT_ROUNDOFF, *old.roundoff), old.response)

    def widened(chunk: Chunk) -> Chunk:
        before = chunk.change
        if before is None:
            return _changed(chunk, layout, lambda block: block)
        # An earlier change was written for the old columns, so the ones come after it.
        return chunk._replace(
            layout=layout, change=lambda block: before(block)._replace(layout=layout)
        )

    place, reweighting = design.place, design.reweighting
    if reweighting is not None and reweighting.matrix is not None:
        reweighting = reweighting._replace(
            centre=place.xp.concat([place.zeros(1), reweighting.centre]),
            matrix=place.xp.concat([place.zeros((1, reweighting.width)), reweighting.matrix]),
        )
    return design._replace(
        columns=columns,
        chunks=design.chunks.map(widened),
        plain=design,
        reweighting=reweighting,
        fingerprint=None,
    )


def without_ones(design: Design) -> Design:
    """Undo `with_ones`, keeping what has since been learned about the rows."""
    plain = design.plain
    if plain is None:
        return design
    known = design.fingerprint and design.fingerprint.without_ones()
    return plain._replace(
        n_rows=design.n_rows, n_kept=design.n_kept, is_screened=True, fingerprint=known
    )


def with_terms(design: Design, chosen: Sequence[int]) -> Design:
    """Return the design of some terms. It keeps the rows that all terms were complete in."""
    old, encoding = design.columns, design.encoding
    kept, start = column_numbers(old, chosen), int(old.intercept)
    positions = tuple(j - start for j in kept[start:])
    if encoding is None:
        layout = Layout(len(kept), old.intercept)
        runs = [
            [j for _, j in run]
            for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
        ]

        def cut(block: Block) -> Block:
            return block._replace(
                dense=tuple(block.dense[0][:, run[0] : run[-1] + 1] for run in runs)
            )

        def narrowed(chunk: Chunk) -> Chunk:
            def inputs(rows: slice) -> list[Input]:
                matrix, *others = chunk.inputs(rows)
                own = (
                    matrix._replace(
                        values=matrix.values[:, r[0] : r[-1] + 1],
                        column_names=matrix.column_names[r[0] :],
                    )
                    for r in runs
                )
                return [*own, *others]

            return _changed(chunk, layout, cut)._replace(inputs=inputs)

        chunks = design.chunks.map(narrowed)
    else:
        full, smaller = encoding, encoding_of_terms(encoding, chosen)
        chunks = with_table(
            design._replace(encoding=replace(smaller, dated=full.dated)), lambda table: table
        ).chunks
        encoding, layout = smaller, smaller.layout
    columns = columns_of_terms(old, chosen, layout, (len(old.names) - start, positions))
    reopen, known = design.reopen, design.fingerprint

    def reopened(groups: object) -> Design:
        assert reopen is not None
        return with_terms(reopen(groups), chosen)

    return design._replace(
        columns=columns,
        chunks=chunks,
        encoding=encoding,
        reopen=reopened,
        fingerprint=known.of_columns([*kept, -1]) if known and known.is_direct else None,
    )


def column_numbers(columns: Columns, terms: Sequence[int]) -> list[int]:
    return [*range(columns.intercept), *(j for term in terms for j in columns.terms[term].columns)]


def columns_of_terms(
    old: Columns, chosen: Sequence[int], layout: Layout,
    chosen_from: tuple[int, tuple[int, ...]] | None = None,
) -> Columns:  # fmt: skip
    terms, kept = [], list(range(old.intercept))
    for term in (old.terms[number] for number in chosen):
        terms.append(Term(term.name, range(len(kept), len(kept) + len(term.columns)), term.factors))
        kept += term.columns
    return replace(
        old,
        names=tuple(old.names[j] for j in kept),
        layout=layout,
        roundoff=tuple(old.roundoff[j] for j in [*kept, -1]),
        grouping=tuple(terms),
        chosen_from=chosen_from,
    )


def encoding_of_terms(encoding: Encoding, chosen: Sequence[int]) -> Encoding:
    formula = replace(
        encoding.formula, terms=tuple(encoding.formula.terms[number] for number in chosen)
    )
    factors = [factor for factor in (formula.response, *formula.factors) if factor]
    levels = {f: each for f, each in encoding.levels.items() if f in factors}
    variables = {name for factor in factors for name in factor.tree.variables}
    variables.update(variables_in(formula.offset) if formula.offset else ())
    return replace(encoding, formula=formula, levels=levels, dated=encoding.dated & variables)


def with_blocks(design: Design, change: Callable[[Block], Block]) -> Design:
    """Return the design whose blocks are `change` of these."""

    def changed(chunk: Chunk) -> Chunk:
        before = chunk.change
        return chunk._replace(change=(lambda block: change(before(block))) if before else change)

    return design._replace(chunks=design.chunks.map(changed))


def with_table(design: Design, change: Callable[[Table], Table]) -> Design:
    """Return the design of the same rows after `change` to their input columns.

    The weights stay as they were, even if their column is also an input.
    """
    encoding = design.encoding

    def changed(chunk: Chunk) -> Chunk:
        assert encoding is not None and chunk.table is not None
        before, keys = chunk.table._replace(left_out=chunk.left_out), chunk.keys
        with chunk.home.active():
            table = change(before)
        if keys.weights and table.columns[keys.weights] is not before.columns[keys.weights]:
            table = table._replace(columns={**table.columns, WEIGHTS: before.columns[keys.weights]})
            keys = keys._replace(weights=WEIGHTS)
        return encoded(encoding, table, keys, chunk.place, fitting=True)

    return design._replace(chunks=design.chunks.map(changed))


def with_columns(design: Design, matrix: Array) -> Design:
    """Return the design with a matrix's columns, less the offset, after its own."""
    old, count = design.columns, matrix.shape[1]
    layout = replace(old.layout, n_columns=old.layout.n_columns + count)

    def changed(chunk: Chunk) -> Chunk:
        def read(rows: slice) -> Block:
            block = chunk.read(rows)
            with place_of(matrix).active():
                values = rows_of(matrix[chunk.start : chunk.start + chunk.n_rows, :], rows)
            values = block.place.put(values)
            if block.offset is not None:
                values = block.place.float64(values) - block.place.float64(block.offset)[:, None]
            return block._replace(layout=layout, dense=(*block.dense, values))

        with chunk.home.active():
            in_place = place_of(matrix) == chunk.place and chunk.read(slice(0, 0)).offset is None
        copied = chunk.copied + (copied_cells(matrix) if in_place else count)
        return chunk._replace(layout=layout, read=read, copied=copied, keep=None)

    roundoff = (*old.roundoff[:-1], *old.roundoff[-1:] * (count + 1))
    columns = Columns((*old.names, *("",) * count), layout, roundoff)
    return design._replace(columns=columns, chunks=design.chunks.map(changed))


def projected(design: Design, centre: Array, matrix: Array) -> Design:
    """Return the design (X - centre) `matrix`, without an intercept."""
    place, kernels, size = design.place, design.kernels, matrix.shape[1]
    layout, centre = Layout(size, False), place.put(centre)
    matrix = place.xp.concat([place.put(matrix), place.zeros((1, size))])

    def change(block: Block) -> Block:
        dense = (kernels.times(block, centre, matrix),)
        return block._replace(layout=layout, dense=dense, coded=(), pick=None)

    columns = Columns(("",) * size, layout, (UNIT_ROUNDOFF,) * (size + 1))
    chunks = with_blocks(design, change).chunks.map(
        lambda chunk: chunk._replace(layout=layout, copied=chunk.copied + chunk.layout.n_dense)
    )
    return design._replace(columns=columns, chunks=chunks)


def thinned(design: Design, count: int) -> Design:
    """Return a design of about `count` rows, gathered so that passes over them are quick."""
    place = design.place
    sample = design.on_sample(lambda block: block, count)
    dense = tuple(piece.copy("K") if place is HOST else piece for piece in sample.dense_pieces())
    sample = sample._replace(dense=dense, pick=None)
    chunk = Chunk(sample.n_rows, sample.layout, place, place, sample.sliced, lambda _: [], copied=0)
    return design._replace(chunks=InMemory(chunk), n_rows=sample.n_rows)


def _changed(chunk: Chunk, layout: Layout, change: Callable[[Block], Block]) -> Chunk:
    return chunk._replace(
        layout=layout, read=lambda rows: change(chunk.read(rows))._replace(layout=layout)
    )
