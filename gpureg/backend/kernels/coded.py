"""Products with the columns that a block holds as codes, and how they join the dense ones."""

from itertools import combinations
from typing import Any, NamedTuple

from gpureg.backend.kernels.block import Coded, Layout
from gpureg.backend.kernels.groups import group_sums
from gpureg.backend.place import Array, Place, namespace, place_of


class Gram(NamedTuple):
    """A block's cross-products, kept in parts that grow with the levels, not their square.

    For each coded part, `cross` has its products with the dense columns and `squares` its
    diagonal. `pairs` has the products of every two coded parts. `marks` has the products of the
    rows' marks with the dense columns and then with each coded part, if they were asked for.
    """

    dense: Array
    cross: tuple[Array, ...] = ()
    squares: tuple[Array, ...] = ()
    pairs: tuple[Array, ...] = ()
    marks: tuple[Array, ...] = ()
    # Those of the row function that made the weights, if one did.
    totals: Any = None


def assemble(parts: Gram, layout: Layout) -> Array:
    """Return the cross-products as one matrix, in the order of the columns of Z."""
    if not layout.coded:
        return parts.dense
    place = place_of(parts.dense)
    whole = place.zeros((layout.n_columns + 1,) * 2)

    def put(rows: slice, columns: slice, values: Array) -> None:
        whole[rows, columns] = values
        whole[columns, rows] = values.mT

    for rows, own_rows in layout.dense_runs:
        for columns, own_columns in layout.dense_runs:
            whole[rows, columns] = parts.dense[own_rows, own_columns]
        for part, cross in zip(layout.coded, parts.cross, strict=True):
            put(part, rows, cross[:-1, own_rows])
    for (first, second), pair in zip(combinations(layout.coded, 2), parts.pairs, strict=True):
        put(first, second, pair[:-1, :-1])
    cells, step = place.xp.reshape(whole, (-1,)), layout.n_columns + 2
    for part, squares in zip(layout.coded, parts.squares, strict=True):
        cells[part.start * step : part.stop * step : step] = squares[:-1]
    return place.xp.reshape(cells, whole.shape)


def dense_rows(layout: Layout, array: Array, place: Place) -> Array:
    """Return the entries of `array`, along its first axis, that belong to dense columns."""
    if not layout.coded or array is None:
        return array
    return place.xp.concat([array[whole, ...] for whole, _ in layout.dense_runs])


def side_by_side(layout: Layout, dense: Array, *coded: Array) -> Array:
    """Join values for the dense columns and for each part's codes, along their last axis."""
    if not coded:
        return dense
    parts = {whole.start: dense[..., own] for whole, own in layout.dense_runs}
    parts |= {part.start: each[..., :-1] for part, each in zip(layout.coded, coded, strict=True)}
    return namespace(dense).concat([parts[start] for start in sorted(parts)], axis=-1)


def product_of(first: Array | None, second: Array | None) -> Array | None:
    """Multiply two vectors in float64. None stands for ones."""
    if first is None or second is None:
        return second if first is None else first
    place = place_of(first)
    return place.float64(first) * place.float64(second)


def add_times(product: Array, layout: Layout, coded: tuple[Coded, ...], matrix: Array) -> Array:
    """Add to `product` that of the coded columns with their rows of `matrix`."""
    place = place_of(product)
    for part, (codes, values) in zip(layout.coded, coded, strict=True):
        rows = place.xp.concat([matrix[part, :], place.zeros((1, matrix.shape[1]))])
        taken = place.xp.take(rows, codes, axis=0)
        product += taken if values is None else taken * values[:, None]
    return product


def transposed_times(layout: Layout, coded: tuple[Coded, ...], matrix: Array) -> list[Array]:
    """Return the transpose of `matrix`, which has a row for each row, times each coded part."""
    return [
        group_sums(codes, size, matrix, values).mT
        for size, (codes, values) in zip(layout.coded_sizes, coded, strict=True)
    ]


def sums_by(
    layout: Layout, coded: tuple[Coded, ...], codes: Array, n_groups: int, factors: Array
) -> list[Array]:
    """Return the sums of each coded part's rows, each times its entry of `factors`, by `codes`."""
    xp, column = namespace(codes), place_of(codes).float64(factors)[:, None]
    return [
        xp.reshape(
            group_sums(crossed(codes, own, size), n_groups * size, column, values), (n_groups, size)
        )
        for size, (own, values) in zip(layout.coded_sizes, coded, strict=True)
    ]


def crossed(first: Array, second: Array, size: int) -> Array:
    """Return a code for each pair of codes. The second are below `size`."""
    cells = first * size
    cells += second
    return cells
