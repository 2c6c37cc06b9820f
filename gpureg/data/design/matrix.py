"""Designs whose predictors are one matrix."""

from functools import lru_cache
from typing import Any

from gpureg.backend.devices import choose_kernels, choose_place, sparse_kernels
from gpureg.backend.kernels.block import Block, Layout, copied_cells
from gpureg.backend.kernels.sparse_rows import SparseRows
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, Place, place_of, roundoff
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.options import RowOptions
from gpureg.data.design.progress import Progress
from gpureg.data.encoding.encoding import INTERCEPT, Columns
from gpureg.data.encoding.scope import screened
from gpureg.data.tables.arrays import as_matrix, as_vector, result_place
from gpureg.data.tables.frames import aligned
from gpureg.data.tables.screening import Input, rows_of
from gpureg.data.tables.sparse import SparseMatrix, as_sparse, is_sparse
from gpureg.data.tables.table import WEIGHTS, InMemory, Keys, Request, read_table


def opened_matrix(value: Any, label: str) -> tuple[Any, Place]:
    """Return X as an array or a `SparseMatrix`, and where it lives."""
    value = as_sparse(value, label) if is_sparse(value) else value
    if isinstance(value, SparseMatrix):
        return value, value.home
    matrix = as_matrix(value, label)
    return matrix, place_of(matrix)


def matrix_design(predictors: Any, response: Any, options: RowOptions, start: int = 0) -> Opened:
    """Return the design of `(X, y)`. `response` is None for new rows."""
    label = "new" if response is None else "X"
    matrix, home = opened_matrix(predictors, label)
    sparse, (n_rows, width) = isinstance(matrix, SparseMatrix), matrix.shape
    options.check_for_array(response)
    weights, offset = options.weights, options.offset
    y = None if response is None else as_vector(response, "y", n_rows, home)
    weights = None if weights is None else as_vector(weights, "weights", n_rows, home)
    offset = None if offset is None else as_vector(offset, "offset", n_rows, home)
    given = None if options.names is None else options.given_names(width)
    stored = matrix.values if sparse else matrix
    errors = roundoff(stored), UNIT_ROUNDOFF if y is None else roundoff(y)
    columns = _matrix_columns(width, bool(options.intercept), given, errors)
    layout = columns.layout
    if sparse:
        place = choose_place(options.device, home, n_rows, int(matrix.row_entries))
        kernels, copied = sparse_kernels(place, n_rows, matrix.row_entries), matrix.copied
    else:
        place = choose_place(options.device, home, n_rows, width)
        kernels, copied = choose_kernels(place, layout, n_rows), copied_cells(matrix)

    def read(rows: slice) -> Block:
        piece = matrix.read(rows) if sparse else rows_of(matrix, rows)
        return Block(
            home, layout, piece.shape[0], (piece,), (),
            None if y is None else rows_of(y, rows),
            None if weights is None else rows_of(weights, rows),
            None if offset is None else rows_of(offset, rows),
            (), start + rows.start,
        )  # fmt: skip

    def inputs(rows: slice) -> list[Input]:
        return _inputs_of(read(rows), label, columns)

    chunk = Chunk(n_rows, layout, home, place, read, inputs, copied, start)
    chunk = chunk if sparse else chunk.kept_at_place()
    if options.groups:
        with home.active():
            chunk = _with_groups(chunk, options, weights)
    progress = Progress(options.progress)

    def reopen(groups: Any) -> Design:
        chosen = options._replace(groups=(*groups, *options.groups))
        return matrix_design(matrix, y, chosen).provisional

    result = home if sparse else result_place(predictors)
    chunks = InMemory(chunk)
    design = Design(columns, chunks, n_rows, place, result, kernels, progress, reopen=reopen)
    return Opened(design, options.missing or "raise")


def _with_groups(chunk: Chunk, options: RowOptions, weights: Array | None) -> Chunk:
    """Put the labels of `options.groups` beside a matrix's rows."""
    keys = Keys(None if weights is None else WEIGHTS, None, tuple(options.group_keys()))
    extras = dict(zip(keys.groups, (value for _, value in options.groups), strict=True))
    beside = {} if weights is None else {WEIGHTS: weights}
    request = Request(tuple(beside), keys.groups, extras | beside)
    table = read_table(aligned(request, chunk.n_rows, None), None, chunk.n_rows, chunk.home)
    unlabelled = screened(
        table._replace(columns={}, start=chunk.start), None, options.missing or "raise"
    ).left_out
    return chunk._replace(table=table, keys=keys, left_out=unlabelled)


def _inputs_of(block: Block, label: str, columns: Columns) -> list[Input]:
    inputs = [
        Input(label, block.dense[0], columns.names[columns.intercept :]),
        Input("y", block.response),
        Input("weights", block.weights, is_weights=True),
        Input("offset", block.offset),
    ]
    return [each for each in inputs if each.values is not None]


def is_sparse_design(design: Design) -> bool:
    return design.kernels.name == "sparse"


def sparse_predictors(block: Block) -> Any:
    """Return the rows of a sparse design's block as a float64 CSR array on the host."""
    from scipy.sparse import csr_array, hstack

    pieces = [
        piece.float64().moved(HOST).as_scipy()
        if isinstance(piece, SparseRows)
        else csr_array(HOST.float64(HOST.put(piece)))
        for piece in block.dense_pieces()
    ]
    return pieces[0] if len(pieces) == 1 else hstack(pieces, format="csr")


def with_chosen(block: Block, chosen: Array) -> Block:
    """Return a sparse matrix's block with only the predictors whose rising numbers are `chosen`."""
    (rows,), intercept = block.dense, block.layout.intercept
    layout = Layout(len(chosen) + intercept, intercept)
    return block._replace(layout=layout, dense=(rows.of_columns(chosen),))


@lru_cache(maxsize=16)
def _matrix_columns(
    width: int, intercept: bool, given: tuple[str, ...] | None, errors: tuple[float, float]
) -> Columns:
    """Describe a matrix's columns. The cache serves loops of small fits."""
    names = (INTERCEPT,) * intercept + (given or tuple(f"x{j}" for j in range(1, width + 1)))
    every = (UNIT_ROUNDOFF,) * intercept + errors[:1] * width + errors[1:]
    return Columns(names, Layout(width + intercept, intercept), every, named=given is not None)
