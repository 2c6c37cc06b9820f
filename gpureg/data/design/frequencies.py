"""Rows that count several times.

A block's weights include its frequencies as a factor, so weighted sums are those of the repeated
rows as they stand. Only counts of rows, and sums of squared scores, need the frequencies apart.
"""

from typing import Any

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, place_of
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.matrix import matrix_design, opened_matrix
from gpureg.data.design.options import RowOptions
from gpureg.data.encoding.scope import first_row
from gpureg.data.tables.arrays import as_vector
from gpureg.data.tables.screening import Input, rows_of
from gpureg.errors import DataError

# Beyond this, float64 cannot count.
_MOST = 2.0**53


def check_frequencies(values: Array, start: int) -> None:
    """Refuse float64 frequencies that are not counts. A missing one is left to the screening."""
    xp = place_of(values).xp
    row = first_row((values < 0) | (values > xp.floor(values)) | (values > _MOST))
    if row is not None:
        raise DataError(
            f"frequencies must be whole numbers from 0 to 2^53, but row {start + row} (counting "
            f"from 0) has {float(values[row]):.15g}. For weights of any size, pass weights=."
        )


def repeated_design(predictors: Any, response: Any, options: RowOptions, start: int = 0) -> Opened:
    """Return the design of `(X, y)`, whose rows count as often as any frequencies say."""
    if options.frequencies is None:
        return matrix_design(predictors, response, options, start)
    options.check_for_array(response)
    matrix, home = opened_matrix(predictors, "X")
    n_rows = matrix.shape[0]

    def vector(value: Any, name: str) -> Array:
        return home.float64(rows_of(as_vector(value, name, n_rows, home), slice(0, n_rows)))

    with home.active():
        weights = counts = vector(options.frequencies, "frequencies")
        check_frequencies(counts, start)
        if options.weights is not None:
            weights = vector(options.weights, "weights") * counts
    options = options._replace(weights=weights, frequencies=None)
    opened = matrix_design(predictors, response, options, start)
    return opened._replace(provisional=_with_frequencies(opened.provisional, counts))


def _with_frequencies(design: Design, counts: Array) -> Design:
    def changed(chunk: Chunk) -> Chunk:
        def read(rows: slice) -> Block:
            block = chunk.read(rows)
            return block._replace(frequencies=block.place.put(counts[rows]))

        def inputs(rows: slice) -> list[Input]:
            matrix, *others = chunk.inputs(rows)
            return [matrix, Input("frequencies", counts[rows]), *others]

        return chunk._replace(read=read, inputs=inputs)

    reopen = design.reopen
    return design._replace(
        chunks=design.chunks.map(changed),
        reopen=reopen and (lambda groups: _with_frequencies(reopen(groups), counts)),
    )
