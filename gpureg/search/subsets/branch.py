"""The branch and bound of the best-subset search, in loops that Python runs or Numba compiles."""

import math

from gpureg.search.subsets.bounds import bound, narrowed, set_ceilings
from gpureg.search.subsets.nodes import (
    DROPPED,
    FIXED,
    FIXED_DF,
    FREE,
    HIGH,
    INVERSE,
    LOW,
    N_FIXED,
    N_FREE,
    PRODUCTS,
    RANK,
    RISES,
    SORTED,
    STABLE,
    TROUBLED,
    UNFACTORED,
    WIDTH,
    Problem,
    Records,
    Stack,
)
from gpureg.search.subsets.tables import copy_first, eliminate, factor_node, to_end

# Which children are visited. Forward selection and backward elimination give the first records.
BOTH, FORWARD, BACKWARD = range(3)


def _branching_term(problem: Problem, stack: Stack, level: int, way: int) -> int:
    """Return the term that matters most or, before it, a free term that it needs."""
    node, roles, most, pick = stack.nodes[level], stack.roles[level], -math.inf, 1
    products, inverse = stack.tables[node[PRODUCTS]], stack.tables[node[INVERSE]]
    for i in range(1, node[WIDTH] + 1):
        owner = stack.owners[level, i]
        # A wide term goes early, so that few nodes carry its columns.
        worth = stack.vectors[RISES, i] * (problem.starts[owner + 1] - problem.starts[owner])
        if way == FORWARD:
            worth = products[0, i] ** 2 / products[i, i]
        elif way == BACKWARD:
            worth = -(inverse[0, i] ** 2) / inverse[i, i] if node[STABLE] else -worth
        if worth > most and (node[STABLE] or way == FORWARD or stack.vectors[TROUBLED, i]):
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
                rise += stack.vectors[RISES, i]
                most = max(most, inverse[0, i] ** 2 / inverse[i, i])
        count = to_end(stack, level, products, inverse, FIXED, width)
        df = fixed_df + width - count
        low, high = narrowed(
            records.ceilings, low, min(high, df), rss + most, rss + rise, stack.vectors[SORTED], df
        )
    fixes = way != BACKWARD and fixed_df + count <= node[HIGH]
    drops = way != FORWARD and low <= high
    if not fixes and not drops:
        return level - 1

    top = level + (fixes and drops)
    child, spare = stack.nodes[top], stack.nodes[level + 1]
    if fixes:
        if drops:
            copy_first(roles, stack.roles[top], n_terms)
            copy_first(owners, stack.owners[top], width + 1)
            copy_first(node, child, PRODUCTS)
            stack.errors[top] = stack.errors[level]
        child[N_FIXED] += 1
        child[FIXED_DF] += count
        child[WIDTH] = child[RANK] = width - count if node[STABLE] else UNFACTORED
        if count:
            eliminate(products, stack.tables[spare[PRODUCTS]], width, count)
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
            eliminate(inverse, stack.tables[spare[INVERSE]], width, count)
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
            work += factor_node(problem, stack, level)
            factoring = factoring or work
        width = stack.nodes[level, WIDTH]
        work, n_visited = work + 2 * (width + 4) ** 2, n_visited + 1
        if bound(problem, records, stack, level):
            level = _branch(problem, records, stack, level, way)
            if level >= 0 and 0 <= stack.nodes[level, WIDTH] < width:
                work += 2 * width * width * (width - stack.nodes[level, WIDTH])
        else:
            level -= 1
    return level + 1, n_visited, work
