"""Designs whose predictors are one matrix."""

from functools import lru_cache
from typing import Any, NamedTuple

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
    vectors = {"y": response, "weights": options.weights, "offset": options.offset}
    for name, value in vectors.items():
        if value is not None:
            vectors[name] = as_vector(value, name, n_rows, home)
    given = None if options.names is None else options.given_names(width)
    stored = matrix.values if sparse else matrix
    errors = roundoff(stored), UNIT_ROUNDOFF if response is None else roundoff(vectors["y"])
    columns = _matrix_columns(width, bool(options.intercept), given, errors)
    layout, names = columns.layout, columns.names[columns.intercept :]
    if sparse:
        place = choose_place(options.device, home, n_rows, int(matrix.row_entries))
        kernels = sparse_kernels(place, n_rows, matrix.row_entries)
    else:
        place = choose_place(options.device, home, n_rows, width)
        kernels = choose_kernels(place, layout, n_rows)
    chunk = MatrixRows(
        label, names, layout, matrix, vectors["y"], vectors["weights"], vectors["offset"], start
    ).chunk(place)
    if options.groups:
        with home.active():
            chunk = _with_groups(chunk, options, vectors["weights"])
    progress = Progress(options.progress)

    def reopen(groups: Any) -> Design:
        return matrix_design(
            matrix, vectors["y"], options._replace(groups=(*groups, *options.groups))
        ).provisional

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


class MatrixRows(NamedTuple):
    label: str
    names: tuple[str, ...]
    layout: Layout
    matrix: Array
    response: Array | None
    weights: Array | None
    offset: Array | None
    start: int = 0

    def chunk(self, place: Place) -> Chunk:
        matrix, n_rows = self.matrix, self.matrix.shape[0]
        sparse = isinstance(matrix, SparseMatrix)
        home = matrix.home if sparse else place_of(matrix)
        copied = matrix.copied if sparse else copied_cells(matrix)
        chunk = Chunk(n_rows, self.layout, home, place, self.read, self.inputs, copied, self.start)
        return chunk if sparse else chunk.kept_at_place()

    def read(self, rows: slice) -> Block:
        sparse = isinstance(self.matrix, SparseMatrix)
        matrix = self.matrix.read(rows) if sparse else rows_of(self.matrix, rows)
        return Block(
            matrix.place if sparse else place_of(matrix),
            self.layout,
            matrix.shape[0],
            (matrix,),
            response=None if self.response is None else rows_of(self.response, rows),
            weights=None if self.weights is None else rows_of(self.weights, rows),
            offset=None if self.offset is None else rows_of(self.offset, rows),
            start=self.start + rows.start,
        )

    def inputs(self, rows: slice) -> list[Input]:
        block = self.read(rows)
        inputs = [
            Input(self.label, block.dense[0], self.names),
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
