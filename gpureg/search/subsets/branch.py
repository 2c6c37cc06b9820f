"""The branch and bound of the best-subset search, in loops that Python runs or Numba compiles.

A node has fixed terms and free ones, and stands for the models between the fixed terms and all of
them. It branches on one free term, which one child fixes and the other drops. It has two symmetric
tables over its free columns, with the response at index 0:

- `products`, the cross-products given the fixed columns, with their RSS in the corner;
- `inverse`, the inverse of those, with the coefficients of the largest model on its edge and minus
  that model's RSS in the corner.

Fixing a column is a step of elimination on the first, and dropping it the same step on the second
(Furnival and Wilson, 1974). Those steps lose digits if the free columns are nearly dependent. The
children of such a node are factored afresh by reflections, until branching has parted the columns.

A model matters only if its RSS is below the ceiling for its degrees of freedom. Each node narrows
the range of df in which that may happen, and is done when the range is empty.
"""

import math
from typing import NamedTuple

from gpureg.backend.place import Array

# What a node does with a term.
DROPPED, FREE, FIXED = range(3)
# The entries of a node's state. Its tables have WIDTH columns, or it is yet to be factored.
LOW, HIGH, WIDTH, RANK, FIXED_DF, N_FIXED, N_FREE, STABLE, PRODUCTS, INVERSE = range(10)
N_ENTRIES, UNFACTORED = 10, -1
# Which children are visited. Forward selection and backward elimination give the first records.
BOTH, FORWARD, BACKWARD = range(3)
# Elimination magnifies rounding by the largest variance inflation factor.
_MOST_INFLATION = 1e6
_ROUNDING = 1e-14
# A model displaces the record only by this share, so that rounding does not decide between twins.
MARGIN = 1e-12


class Problem(NamedTuple):
    """`columns` has a row for each column, and the response last. A column is aliased below its
    squared norm in `floors`. Term t has the columns from `starts[t]` to `starts[t + 1]`, and needs
    the terms in its row of `needs`, up to the first -1.

    The criterion is max(RSS, least_rss) * scales[df] + shifts[df]. If `by_size`, each df has a
    record of its own instead, which if `pruned` must also beat those of fewer df.
    """

    columns: Array
    floors: Array
    starts: Array
    needs: Array
    scales: Array
    shifts: Array
    least_rss: float
    max_terms: int
    widest: int
    by_size: bool
    pruned: bool


class Records(NamedTuple):
    """For each df: the least RSS found, which terms give it, and the RSS that is of use."""

    rss: Array
    terms: Array
    ceilings: Array


class Stack(NamedTuple):
    """The nodes that wait. `roles` and the first two entries of `nodes` define them.

    The rest is scratch. `owners` has the term of each column of a node's tables, `errors` bounds
    the rounding of an RSS from its `products`, and `fresh` and `vectors` serve one node at a time.
    """

    roles: Array
    nodes: Array
    owners: Array
    errors: Array
    tables: Array
    fresh: Array
    vectors: Array


# The rows of `vectors`. The last has an entry for each term.
_SIGNED, _ROOTS, _RISES, _SORTED, _TROUBLED, _BY_TERM = range(6)
N_VECTORS = 6


def set_ceilings(problem: Problem, records: Records) -> None:
    best = math.inf
    if not problem.by_size:
        for df in range(len(records.rss)):
            rss = max(records.rss[df], problem.least_rss)
            best = min(best, rss * problem.scales[df] + problem.shifts[df])
    for df in range(len(records.rss)):
        if problem.shifts[df] == math.inf:
            ceiling = 0.0
        elif problem.by_size:
            ceiling = best = min(best, records.rss[df]) if problem.pruned else records.rss[df]
        else:
            ceiling = (best - problem.shifts[df]) / problem.scales[df]
        ceiling *= 1 - MARGIN
        records.ceilings[df] = ceiling if ceiling > problem.least_rss else -math.inf


def _record(
    problem: Problem, records: Records, roles: Array, least_role: int, df: int, rss: float
) -> None:
    records.rss[df] = rss
    for term in range(len(roles)):
        records.terms[df, term] = roles[term] >= least_role
    set_ceilings(problem, records)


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


def _copy(source: Array, target: Array, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


def _dot(first: Array, second: Array) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


def _factor(problem: Problem, stack: Stack, level: int) -> int:
    """Make a node's tables from the columns themselves, and return the work that took."""
    roles, node, owners = stack.roles[level], stack.nodes[level], stack.owners[level]
    matrix, floors, troubled = stack.fresh, stack.vectors[_ROOTS], stack.vectors[_TROUBLED]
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
                    _copy(problem.columns[column], matrix[count], n_rows)
                    floors[count], owners[count] = problem.floors[column], term
                    count += 1
    _copy(problem.columns[-1], matrix[count], n_rows)
    work, fixed_df = count * count * n_rows, 0
    for column in range(first):
        fixed_df += _reflect(matrix, column, count, fixed_df, n_rows, floors[column])

    # A column that the fixed ones explain can add nothing to any model here, and is left out.
    width, n_rows = 0, n_rows - fixed_df
    for column in range(first, count + 1):
        rest = matrix[column, fixed_df : fixed_df + n_rows]
        if column == count or _square(rest) > floors[column]:
            _copy(rest, matrix[width], n_rows)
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
        _invert(matrix, width, inverse, stack.vectors[_SIGNED])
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
        _copy(row[i:width], matrix[i, i:width], width - i)
        own = matrix[i, i:width]
        inverse[0, i + 1] = inverse[i + 1, 0] = _dot(own, matrix[width, i:width])
        for j in range(i + 1):
            inverse[i + 1, j + 1] = inverse[j + 1, i + 1] = _dot(own, matrix[j, i:width])


def _eliminate(source: Array, target: Array, width: int, count: int) -> None:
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


def _to_end(stack: Stack, level: int, first: Array, second: Array, role: int, width: int) -> int:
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


def _may_gain(products: Array, width: int, count: int, needed: float, error: float) -> bool:
    """Say whether adding some `count` columns, which is 1 or 2, may lower the RSS by `needed`."""
    edge = products[0]
    for a in range(1, width + 1):
        row, own, found = products[a], products[a, a], False
        if count == 1:
            found = edge[a] * edge[a] > (needed - error) * own
        else:
            for b in range(1, a):
                both = own * products[b, b]
                gain = edge[a] * (edge[a] * products[b, b] - 2 * edge[b] * row[b])
                gain += edge[b] * edge[b] * own + error * both
                found |= gain > needed * (both - row[b] * row[b])
        if found:
            return True
    return False


def _rises(problem: Problem, stack: Stack, level: int, inverse: Array, width: int) -> None:
    """Give each column a rise, so that dropping any terms raises the RSS by at least their sum.

    With t the coefficients over their standard errors and C their correlations, dropping a set
    costs max 2 u't - u'C u over the u that are 0 outside it. For u with the signs of t, u'C u is at
    most sum u_i^2 s_i, where s_i sums the positive C_ij sign(t_i t_j). That leaves sum t_i^2 / s_i.
    """
    signed, rises, owners = stack.vectors[_SIGNED], stack.vectors[_RISES], stack.owners[level]
    signed[0] = 0.0
    for i in range(1, width + 1):
        signed[i] = math.copysign(1 / math.sqrt(inverse[i, i]), inverse[0, i])
    for a in range(1, width + 1):
        row, own, total = inverse[a], signed[a], 0.0
        for b in range(width + 1):
            value = own * signed[b] * row[b]
            total += value if value > 0 else 0.0
        rises[a] = (row[0] * own) ** 2 / total
    if problem.widest > 1:
        # A term leaves as a whole, so its columns may share their sum equally.
        sums, counts = stack.vectors[_BY_TERM], stack.vectors[_SORTED]
        for i in range(1, width + 1):
            sums[owners[i]] = counts[owners[i]] = 0.0
        for i in range(1, width + 1):
            sums[owners[i]] += rises[i]
            counts[owners[i]] += 1
        for i in range(1, width + 1):
            rises[i] = sums[owners[i]] / counts[owners[i]]


def _accumulate(rises: Array, sums: Array, width: int) -> None:
    """Put in `sums[d]` the sum of the d least rises."""
    for d in range(width + 1):
        sums[d] = -1.0
    for a in range(1, width + 1):
        own, place = rises[a], 1
        for b in range(1, width + 1):
            place += rises[b] < own
        sums[place] = own
    # Equal rises took the same place, and left the next ones empty.
    sums[0] = latest = 0.0
    for d in range(1, width + 1):
        latest = max(latest, sums[d])
        sums[d] = sums[d - 1] + latest


def _narrowed(
    ceilings: Array, low: int, high: int, least: float, rss: float, sums: Array, df: int
) -> tuple[int, int]:
    """Narrow a range of df, where a model has at least `least`, and `rss` plus its rises."""
    while low <= high and max(least, rss + sums[df - low]) >= ceilings[low]:
        low += 1
    while low < high and max(least, rss + sums[df - high]) >= ceilings[high]:
        high -= 1
    return low, high


def _bound(problem: Problem, records: Records, stack: Stack, level: int) -> bool:
    """Record a node's two models, narrow its range of df, and say whether any is left."""
    roles, node, ceilings = stack.roles[level], stack.nodes[level], records.ceilings
    products, inverse = stack.tables[node[PRODUCTS]], stack.tables[node[INVERSE]]
    width, fixed_df, df = node[WIDTH], node[FIXED_DF], node[FIXED_DF] + node[RANK]
    rss, fixed_rss, error = -inverse[0, 0], products[0, 0], stack.errors[level]
    room = problem.max_terms - node[N_FIXED]
    if rss < ceilings[df] and (width == 0 or node[N_FREE] <= room):
        _record(problem, records, roles, FREE if width else FIXED, df, rss)
    if width == 0:
        return False
    # An RSS in doubt is recorded as a bound, and its df stays in range until it is factored.
    doubt = error if error > 10 * MARGIN * fixed_rss else 0.0
    if fixed_rss + doubt < ceilings[fixed_df]:
        _record(problem, records, roles, FIXED, fixed_df, fixed_rss + doubt)

    low, high = max(node[LOW], fixed_df), min(node[HIGH], df, fixed_df + room * problem.widest)
    while low <= high and rss >= ceilings[low]:
        low += 1
    if low == fixed_df and fixed_rss - doubt >= ceilings[low]:
        low += 1
    for count in (1, 2):
        if low == fixed_df + count and low <= high:
            needed = fixed_rss - ceilings[low]
            low += rss >= ceilings[low] or (
                needed > error and not _may_gain(products, width, count, needed, error)
            )
    if low > high:
        return False
    rises, sums = stack.vectors[_RISES], stack.vectors[_SORTED]
    if node[RANK] == width:
        _rises(problem, stack, level, inverse, width)
        _accumulate(rises, sums, width)
    else:
        for i in range(width + 1):
            sums[i], rises[i] = 0.0, products[0, i] ** 2 / products[i, i] if i else 0.0
    node[LOW], node[HIGH] = _narrowed(ceilings, low, high, rss, rss, sums, df)
    return node[LOW] <= node[HIGH]


def _branching_term(problem: Problem, stack: Stack, level: int, way: int) -> int:
    """Return the term that matters most or, before it, a free term that it needs."""
    node, roles, most, pick = stack.nodes[level], stack.roles[level], -math.inf, 1
    products, inverse = stack.tables[node[PRODUCTS]], stack.tables[node[INVERSE]]
    for i in range(1, node[WIDTH] + 1):
        owner = stack.owners[level, i]
        # A wide term goes early, so that few nodes carry its columns.
        worth = stack.vectors[_RISES, i] * (problem.starts[owner + 1] - problem.starts[owner])
        if way == FORWARD:
            worth = products[0, i] ** 2 / products[i, i]
        elif way == BACKWARD:
            worth = -(inverse[0, i] ** 2) / inverse[i, i] if node[STABLE] else -worth
        if worth > most and (node[STABLE] or way == FORWARD or stack.vectors[_TROUBLED, i]):
            most, pick = worth, i
    term = stack.owners[level, pick]
    if way == BACKWARD:
        return term
    # A term's needs are in an order in which none comes before one of its own.
    for other in problem.needs[term]:
        if other >= 0 and roles[other] == FREE:
            return other
    return term


def _branch(problem: Problem, records: Records, stack: Stack, level: int, way: int) -> int:
    """Replace a node by its children, with the one that fixes on top. Return the top's level."""
    roles, node, owners = stack.roles[level], stack.nodes[level], stack.owners[level]
    width, fixed_df, n_terms = node[WIDTH], node[FIXED_DF], len(roles)
    if node[HIGH] == fixed_df:
        for term in range(n_terms):
            roles[term] = FIXED if roles[term] == FIXED else DROPPED
        node[WIDTH] = UNFACTORED
        return level
    term = _branching_term(problem, stack, level, way)
    products, inverse = stack.tables[node[PRODUCTS]], stack.tables[node[INVERSE]]
    low, high, roles[term], count = node[LOW], node[HIGH], FIXED, 0
    node[N_FREE] -= 1
    if node[STABLE]:
        rss, rise, most = -inverse[0, 0], 0.0, 0.0
        for i in range(1, width + 1):
            if owners[i] == term:
                rise += stack.vectors[_RISES, i]
                most = max(most, inverse[0, i] ** 2 / inverse[i, i])
        count = _to_end(stack, level, products, inverse, FIXED, width)
        df = fixed_df + width - count
        low, high = _narrowed(
            records.ceilings, low, min(high, df), rss + most, rss + rise, stack.vectors[_SORTED], df
        )
    fixes = way != BACKWARD and fixed_df + count <= node[HIGH]
    drops = way != FORWARD and low <= high
    if not fixes and not drops:
        return level - 1

    top = level + (fixes and drops)
    child, spare = stack.nodes[top], stack.nodes[level + 1]
    if fixes:
        if drops:
            _copy(roles, stack.roles[top], n_terms)
            _copy(owners, stack.owners[top], width + 1)
            _copy(node, child, PRODUCTS)
            stack.errors[top] = stack.errors[level]
        child[N_FIXED] += 1
        child[FIXED_DF] += count
        child[WIDTH] = child[RANK] = width - count if node[STABLE] else UNFACTORED
        if count:
            _eliminate(products, stack.tables[spare[PRODUCTS]], width, count)
            if not drops:
                node[PRODUCTS], spare[PRODUCTS] = spare[PRODUCTS], node[PRODUCTS]
        elif drops:
            child[WIDTH] = UNFACTORED
    if drops:
        roles[term], node[LOW], node[HIGH], n_orphans = DROPPED, low, high, 0
        if problem.needs.shape[1]:
            for other in range(n_terms):
                for needed in problem.needs[other]:
                    if needed == term and roles[other] == FREE:
                        roles[other], n_orphans = DROPPED, n_orphans + 1
        if n_orphans or not count:
            node[WIDTH] = UNFACTORED
        else:
            _eliminate(inverse, stack.tables[spare[INVERSE]], width, count)
            node[WIDTH] = node[RANK] = width - count
        node[INVERSE], spare[INVERSE] = spare[INVERSE], node[INVERSE]
    return top


def search(
    problem: Problem, records: Records, stack: Stack, n_nodes: int, budget: int, way: int
) -> tuple[int, int, int]:
    """Visit nodes from the top of the stack, until none is left or `budget` operations are spent.

    Return how many nodes wait, how many were visited, and the operations that took.
    """
    for level in range(len(stack.nodes)):
        node = stack.nodes[level]
        node[WIDTH], node[PRODUCTS], node[INVERSE] = UNFACTORED, 2 * level, 2 * level + 1
    set_ceilings(problem, records)
    level, n_visited, work, factoring = n_nodes - 1, 0, 0, 0
    # What it takes to factor the first node is not counted, so that each call gets beyond it.
    while level >= 0 and work < budget + 4 * factoring:
        if stack.nodes[level, WIDTH] == UNFACTORED:
            work += _factor(problem, stack, level)
            factoring = factoring or work
        width = stack.nodes[level, WIDTH]
        work, n_visited = work + 2 * (width + 4) ** 2, n_visited + 1
        if _bound(problem, records, stack, level):
            level = _branch(problem, records, stack, level, way)
            if level >= 0 and 0 <= stack.nodes[level, WIDTH] < width:
                work += 2 * width * width * (width - stack.nodes[level, WIDTH])
        else:
            level -= 1
    return level + 1, n_visited, work
