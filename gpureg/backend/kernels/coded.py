"""Products with the columns that a block holds as codes."""

from gpureg.backend.kernels.block import Coded, Layout
from gpureg.backend.kernels.groups import group_sums
from gpureg.backend.place import Array, namespace, place_of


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
