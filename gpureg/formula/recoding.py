"""The columns of one coding of a formula, written in terms of another's."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpureg.backend.place import Array
from gpureg.formula.coding import Part, Piece, piece_width
from gpureg.formula.expression import Expression

# For a categorical factor: where the levels of the coefficients are among those of the columns,
# and the weights of those levels at which its contrasts are all zero.
Viewpoint = Callable[[Expression], tuple[Array, Array]]


def coefficients_of(
    pieces: Sequence[Piece], columns: Sequence[Piece], viewpoint: Viewpoint
) -> Array:
    """Return the coefficients of `pieces` that reproduce each of the other pieces' `columns`."""
    width = sum(map(piece_width, columns))
    if not (pieces and columns):
        return np.zeros((sum(map(piece_width, pieces)), width))
    return np.block([[_part_of(piece, other, viewpoint) for other in columns] for piece in pieces])


def _part_of(piece: Piece, other: Piece, viewpoint: Viewpoint) -> Array:
    """A column is a product over factors, and so is its coefficient."""
    result = np.ones((piece_width(piece), piece_width(other)))
    rows, columns = _positions(piece), _positions(other)
    for factor in rows.keys() | columns.keys():
        (row_part, i), (column_part, j) = (
            each.get(factor, (None, [0])) for each in (rows, columns)
        )
        either: Part = row_part or column_part
        if either.levels is None:
            if not (row_part and column_part):
                return 0 * result
            table = np.eye(either.width)
        else:
            selection, origin = viewpoint(factor)
            values = (
                column_part.contrasts().T[selection] if column_part else np.ones((len(origin), 1))
            )
            if not row_part:
                table = origin[None, :] @ values
            elif row_part.dropped is None:
                table = values
            elif row_part.is_dense:
                # These contrasts are orthogonal, to each other and to the constant.
                contrasts = row_part.contrasts()
                table = contrasts @ values / np.sum(contrasts**2, axis=1, keepdims=True)
                table[np.abs(table) < 1e-13] = 0.0
            else:
                table = np.delete(values - origin @ values, row_part.dropped, axis=0)
        result = result * table[np.ix_(i, j)]
    return result


def _positions(piece: Piece) -> dict:
    """Return each factor's part, and which of the part's columns each column of the piece uses."""
    widths = [part.width for part in piece]
    columns, strides = np.arange(math.prod(widths)), np.cumprod([1, *widths])
    return {
        part.factor: (part, columns // max(stride, 1) % max(part.width, 1))
        for part, stride in zip(piece, strides, strict=False)
    }
