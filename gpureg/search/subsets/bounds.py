"""The records of the best-subset search, and the bounds that rule out a node's models."""

import math

from gpureg.backend.place import Array
from gpureg.search.subsets.nodes import (
    BY_TERM,
    FIXED,
    FIXED_DF,
    FREE,
    HIGH,
    INVERSE,
    LOW,
    MARGIN,
    N_FIXED,
    N_FREE,
    PRODUCTS,
    RANK,
    RISES,
    SIGNED,
    SORTED,
    WIDTH,
    Problem,
    Records,
    Stack,
)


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
    signed, rises, owners = stack.vectors[SIGNED], stack.vectors[RISES], stack.owners[level]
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
        sums, counts = stack.vectors[BY_TERM], stack.vectors[SORTED]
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


def narrowed(
    ceilings: Array, low: int, high: int, least: float, rss: float, sums: Array, df: int
) -> tuple[int, int]:
    """Narrow a range of df, where a model has at least `least`, and `rss` plus its rises."""
    while low <= high and max(least, rss + sums[df - low]) >= ceilings[low]:
        low += 1
    while low < high and max(least, rss + sums[df - high]) >= ceilings[high]:
        high -= 1
    return low, high


def bound(problem: Problem, records: Records, stack: Stack, level: int) -> bool:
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
    rises, sums = stack.vectors[RISES], stack.vectors[SORTED]
    if node[RANK] == width:
        _rises(problem, stack, level, inverse, width)
        _accumulate(rises, sums, width)
    else:
        for i in range(width + 1):
            sums[i], rises[i] = 0.0, products[0, i] ** 2 / products[i, i] if i else 0.0
    node[LOW], node[HIGH] = narrowed(ceilings, low, high, rss, rss, sums, df)
    return node[LOW] <= node[HIGH]
