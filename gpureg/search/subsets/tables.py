"""How a node of `nodes.py` gets its two tables: from the columns, or from those of its parent."""

import math

from gpureg.backend.place import Array
from gpureg.search.subsets.nodes import (
    FIXED,
    FIXED_DF,
    FREE,
    INVERSE,
    N_FIXED,
    N_FREE,
    PRODUCTS,
    RANK,
    ROOTS,
    SIGNED,
    STABLE,
    TROUBLED,
    WIDTH,
    Problem,
    Stack,
)

# Elimination magnifies rounding by the largest variance inflation factor.
_MOST_INFLATION = 1e6
_ROUNDING = 1e-14


def _square(vector: Array) -> float:
    return _dot(vector, vector)


def _reflect(matrix: Array, column: int, last: int, rank: int, n_rows: int, floor: float) -> bool:
    """Clear a column below row `rank`, carry those up to `last` along, and say if it counts."""
    while n_rows > rank and matrix[column, n_rows - 1] == 0:
        n_rows -= 1
    mirror = matrix[column, rank:n_rows]
    square, pivot = _square(mirror), 0.0
    if square > floor:
        pivot = -math.sqrt(square) if mirror[0] > 0 else math.sqrt(square)
        mirror[0] -= pivot
        for other in range(column + 1, last + 1):
            own, factor = matrix[other, rank:n_rows], 0.0
            for row in range(len(mirror)):
                factor += mirror[row] * own[row]
            factor /= pivot * mirror[0]
            for row in range(len(mirror)):
                own[row] += factor * mirror[row]
    for row in range(len(mirror)):
        mirror[row] = pivot if row == 0 else 0.0
    return square > floor


def copy_first(source: Array, target: Array, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


def _dot(first: Array, second: Array) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


def factor_node(problem: Problem, stack: Stack, level: int) -> int:
    """Make a node's tables from the columns themselves, and return the work that took."""
    roles, node, owners = stack.roles[level], stack.nodes[level], stack.owners[level]
    matrix, floors, troubled = stack.fresh, stack.vectors[ROOTS], stack.vectors[TROUBLED]
    n_rows, count, first = problem.columns.shape[1], 0, 0
    node[N_FIXED] = node[N_FREE] = 0
    for role in (FIXED, FREE):
        first = count
        # Of twins the earlier then has no pivot, so it is branched on, and is the first recorded.
        for number in range(len(roles)):
            term = number if role == FIXED else len(roles) - 1 - number
            if roles[term] == role:
                node[N_FIXED if role == FIXED else N_FREE] += 1
                for column in range(problem.starts[term], problem.starts[term + 1]):
                    copy_first(problem.columns[column], matrix[count], n_rows)
                    floors[count], owners[count] = problem.floors[column], term
                    count += 1
    copy_first(problem.columns[-1], matrix[count], n_rows)
    work, fixed_df = count * count * n_rows, 0
    for column in range(first):
        fixed_df += _reflect(matrix, column, count, fixed_df, n_rows, floors[column])

    # A column that the fixed ones explain can add nothing to any model here, and is left out.
    width, n_rows = 0, n_rows - fixed_df
    for column in range(first, count + 1):
        rest = matrix[column, fixed_df : fixed_df + n_rows]
        if column == count or _square(rest) > floors[column]:
            copy_first(rest, matrix[width], n_rows)
            floors[width], owners[width] = floors[column], owners[column]
            width += column < count
    rank = 0
    for column in range(width):
        has_pivot = _reflect(matrix, column, width, rank, n_rows, floors[column])
        troubled[column + 1], rank = not has_pivot, rank + has_pivot
    for column in range(width, 0, -1):
        owners[column] = owners[column - 1]

    products, inverse = stack.tables[node[PRODUCTS]], stack.tables[node[INVERSE]]
    for a in range(width + 1):
        for b in range(a + 1):
            own = matrix[b, : min(b + 1, rank)]
            i, j = a + 1 if a < width else 0, b + 1 if b < width else 0
            products[i, j] = products[j, i] = _dot(own, matrix[a])
    products[0, 0], inflation = _square(matrix[width, :n_rows]), math.inf
    inverse[0, 0] = -_square(matrix[width, rank:n_rows])
    if rank == width:
        _invert(matrix, width, inverse, stack.vectors[SIGNED])
        inflation = 1.0
        for i in range(1, width + 1):
            troubled[i] = inverse[i, i] * products[i, i] > _MOST_INFLATION
            inflation = max(inflation, inverse[i, i] * products[i, i])
    node[WIDTH], node[RANK], node[FIXED_DF] = width, rank, fixed_df
    node[STABLE] = inflation <= _MOST_INFLATION
    stack.errors[level] = _ROUNDING * products[0, 0] * (inflation if node[STABLE] else 10.0)
    return work


def _invert(matrix: Array, width: int, inverse: Array, row: Array) -> None:
    """Fill in the inverse table from a triangular factor, whose upper side takes its inverse."""
    for i in range(width):
        for j in range(i, width):
            row[j] = ((1.0 if j == i else 0.0) - _dot(matrix[j, i:j], row[i:j])) / matrix[j, j]
        copy_first(row[i:width], matrix[i, i:width], width - i)
        own = matrix[i, i:width]
        inverse[0, i + 1] = inverse[i + 1, 0] = _dot(own, matrix[width, i:width])
        for j in range(i + 1):
            inverse[i + 1, j + 1] = inverse[j + 1, i + 1] = _dot(own, matrix[j, i:width])


def eliminate(source: Array, target: Array, width: int, count: int) -> None:
    """Write what is left of a table once its last `count` columns are eliminated."""
    for last in range(width, width - count, -1):
        pivot, scale = source[last], 1 / source[last, last]
        for a in range(last):
            old, new, factor = source[a], target[a], pivot[a] * scale
            for b in range(last):
                new[b] = old[b] - factor * pivot[b]
        source = target


def _swap(table: Array, i: int, j: int, width: int) -> None:
    for b in range(width + 1):
        table[i, b], table[j, b] = table[j, b], table[i, b]
    for a in range(width + 1):
        table[a, i], table[a, j] = table[a, j], table[a, i]


def to_end(stack: Stack, level: int, first: Array, second: Array, role: int, width: int) -> int:
    """Move the columns of the terms that have `role` to the end, and return how many they are."""
    owners, roles, last = stack.owners[level], stack.roles[level], width
    for i in range(width, 0, -1):
        if roles[owners[i]] == role:
            if i < last:
                _swap(first, i, last, width)
                _swap(second, i, last, width)
                owners[i], owners[last] = owners[last], owners[i]
            last -= 1
    return width - last
