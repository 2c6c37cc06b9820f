"""A formula's design together with the derivatives of its columns in one input."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.encoded import crossed_columns
from gpureg.data.encoding.scope import TableRows, labels_in
from gpureg.data.tables.levels import positions_in
from gpureg.data.tables.table import Table
from gpureg.formula.coding import Part, Piece, piece_width
from gpureg.formula.derivatives import derivative
from gpureg.formula.evaluate import evaluate
from gpureg.formula.expression import Node


def moving_columns(design: Design, name: str) -> list[int]:
    """Return the positions of the design columns that depend on an input."""
    assert design.encoding is not None
    pieces = design.encoding.pieces
    starts = accumulate(map(piece_width, pieces), initial=int(design.columns.intercept))
    return [
        start + j
        for start, piece in zip(starts, pieces, strict=False)
        if _uses(piece, name)
        for j in range(piece_width(piece))
    ]


def with_slopes(design: Design, name: str, offsets: Sequence[Node] = ()) -> Design:
    """Return the design whose blocks also carry the derivatives of the `moving_columns`.

    Those of the `offsets`, which must use the input, follow. All ride as a last dense piece, so
    that they are picked and moved with their rows. A pass must begin with `split_slopes`.
    """
    assert design.encoding is not None
    pieces = [piece for piece in design.encoding.pieces if _uses(piece, name)]

    def changed(chunk: Chunk) -> Chunk:
        assert chunk.table is not None
        table = chunk.table._replace(left_out=chunk.left_out)
        with chunk.home.active():
            readers = [[_reader(part, table, chunk.keys.weights) for part in p] for p in pieces]

        def read(rows: slice) -> Block:
            block, scope = chunk.read(rows), TableRows(table, rows)
            slopes = [
                _piece_slopes(piece, [reader(scope) for reader in own], name, scope)
                for piece, own in zip(pieces, readers, strict=True)
            ]
            slopes += [derivative(tree, name, scope)[None, :] for tree in offsets]
            return block._replace(dense=(*block.dense, table.place.xp.concat(slopes).mT))

        return chunk._replace(read=read, copied=chunk.copied + chunk.layout.n_columns, keep=None)

    return design._replace(chunks=design.chunks.map(changed))


def split_slopes(block: Block) -> tuple[Block, Array]:
    """Return a block of `with_slopes` as an ordinary one, and its derivatives as rows x columns."""
    slopes = block._replace(dense=block.dense[-1:]).dense_pieces()[0]
    return block._replace(dense=block.dense[:-1]), slopes


def _uses(piece: Piece, name: str) -> bool:
    return any(name in part.factor.tree.variables for part in piece)


def _reader(part: Part, table: Table, weights: str | None) -> Callable[[TableRows], Array]:
    """Return the function that gives a part's values, as a vector or as columns x rows."""
    if part.levels is None:
        return lambda scope: evaluate(part.factor.tree, scope)
    labels = labels_in(table, part.factor, weights)
    contrasts = table.place.put(part.contrasts()[:, positions_in(part.levels, labels.levels)])
    return lambda scope: table.place.xp.take(contrasts, labels.codes[scope.rows], axis=1)


def _piece_slopes(piece: Piece, values: list[Array], name: str, scope: TableRows) -> Array:
    """Return the derivatives of a piece as columns x rows, by the product rule."""
    return sum(
        crossed_columns([*values[:i], derivative(part.factor.tree, name, scope), *values[i + 1 :]])
        for i, part in enumerate(piece)
        if name in part.factor.tree.variables
    )
