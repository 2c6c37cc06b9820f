"""The Numba kernel of the best-subset search.

A node has some fixed terms, and an ordered list of free ones with their triangular factor. That
gives the RSS of every prefix of the list. Child j fixes the first j free terms and drops the next,
and no model below it can fit better than all that it has left. Each node puts the terms whose loss
would hurt most first, so that the largest subtrees get the worst bounds.

A second bound counts how many columns a model of each size must still drop. The inverse
cross-products of any subset are at most a fixed diagonal matrix, so dropping columns raises the
RSS by at least the sum of their squared coefficients times their `curvature`.

A node's matrix is stored by column, with the response last. Sets of terms are bit masks.
"""

from typing import Any

import numpy as np

from gpureg.backend.kernels.compiled.compiler import REORDER, kernel
from gpureg.backend.place import Array

# The entries of a node's state.
N_FREE, NEXT_CHILD, N_FIXED, FIXED_DF, FIXED, N_ROWS = range(6)


@kernel(fastmath=REORDER)
def _gather(
    source: Array, starts: Array, positions: Array, first_row: int, n_rows: int, target: Array
) -> None:
    """Copy the columns of the terms at `positions`, and the response, from `first_row` on."""
    count = 0
    for i in range(len(positions) + 1):
        start = starts[positions[i]] if i < len(positions) else starts[-1]
        for column in range(start, starts[positions[i] + 1] if i < len(positions) else start + 1):
            for row in range(n_rows):
                target[count, row] = source[column, first_row + row]
            count += 1


@kernel(fastmath=REORDER)
def _triangularise(
    matrix: Array,
    n_rows: int,
    terms: Array,
    widths: Array,
    floors: Array,
    starts: Array,
    ranks: Array,
) -> float:
    """Reflect into echelon form, note each term's first column and row, and return the RSS."""
    starts[0] = ranks[0] = rank = 0
    for i in range(len(terms)):
        starts[i + 1] = starts[i] + widths[terms[i]]
    last = starts[len(terms)]
    for i in range(len(terms)):
        for column in range(starts[i], starts[i + 1]):
            stop = n_rows
            while stop > rank and matrix[column, stop - 1] == 0:
                stop -= 1
            mirror, square = matrix[column, rank:stop], 0.0
            for value in mirror:
                square += value * value
            pivot = 0.0
            if square > floors[terms[i]]:
                pivot = -np.sqrt(square) if mirror[0] > 0 else np.sqrt(square)
                mirror[0] -= pivot
                for other in range(column + 1, last + 1):
                    own, factor = matrix[other, rank:stop], 0.0
                    for row in range(len(mirror)):
                        factor += mirror[row] * own[row]
                    factor /= pivot * mirror[0]
                    for row in range(len(mirror)):
                        own[row] += factor * mirror[row]
                rank += 1
            for row in range(len(mirror)):
                mirror[row] = pivot if row == 0 else 0.0
        ranks[i + 1] = rank
    rss = 0.0
    for row in range(rank, n_rows):
        rss += matrix[last, row] ** 2
    matrix[last, rank] = np.sqrt(rss)
    for column in range(last):
        matrix[column, rank] = 0.0
    return rss


@kernel(fastmath=REORDER)
def _losses(
    matrix: Array, starts: Array, n_terms: int, inverse: Array, out: Array, coefs: Array
) -> None:
    """Bound the rise in RSS from dropping each term, by that for its most useful column."""
    size = starts[n_terms]
    for term in range(n_terms):
        out[term] = 0.0
        for i in range(starts[term], starts[term + 1]):
            coef = norm = 0.0
            for j in range(i, size):
                value, own, known = 1.0 if j == i else 0.0, matrix[j, i:j], inverse[i:j]
                for k in range(j - i):
                    value -= own[k] * known[k]
                inverse[j] = value / matrix[j, j]
                coef += inverse[j] * matrix[size, j]
                norm += inverse[j] ** 2
            out[term] = max(out[term], coef * coef / norm)
            coefs[i] = coef


@kernel(fastmath=REORDER)
def _may_improve(
    incumbents: Array,
    least: float,
    rss: float,
    rises: Array,
    owners: Array,
    child: int,
    df: int,
    least_df: int,
) -> bool:
    """Say whether a child may beat an incumbent. `rises` ascend, and `owners` are their terms."""
    for i in range(len(rises)):
        if owners[i] == child:
            rss, df = rss + rises[i], df - 1
    for i in range(len(rises)):
        if owners[i] > child:
            if max(rss, least) < incumbents[max(df, least_df)]:
                return True
            rss, df = rss + rises[i], df - 1
    return False


@kernel(fastmath=REORDER)
def search(stack: Any, depth: int, problem: Any, best: Array, best_sets: Array, budget: int) -> int:
    """Visit up to `budget` nodes, and return the depth to go on from, or -1 at the end.

    `best` has the least RSS for each df. The types of `stack` and `problem` are in `best.py`.
    """
    matrices, terms, starts, ranks, bounds, rises, owners, nodes = stack
    widths, needs, floors, curvature, max_terms, least_step, prune = problem
    size = matrices.shape[1]
    scratch, inverse, coefs = np.empty_like(matrices[0]), np.empty(size), np.empty(size)
    positions, own_terms, losses = np.empty(66, np.int64), np.empty(66, np.int64), np.empty(66)
    own_starts = np.empty(67, np.int64)
    own_ranks = np.empty(67, np.int64)
    incumbents = np.empty(size + 1)
    improved = True
    while depth >= 0 and budget > 0:
        if improved:
            for df in range(size + 1):
                least = min(best[min(df, size - 1)], incumbents[df - 1]) if df else best[0]
                incumbents[df] = least if prune else np.inf
            improved = False
        node = nodes[depth]
        j, n_free = node[NEXT_CHILD], node[N_FREE]
        if j < 0:
            depth -= 1
            continue
        node[NEXT_CHILD] -= 1
        fixed_df, width = node[FIXED_DF] + ranks[depth, j], starts[depth, n_free]
        if node[N_FIXED] + j >= max_terms or bounds[depth, j] >= incumbents[fixed_df + least_step]:
            continue
        rss, df = bounds[depth, n_free], node[FIXED_DF] + ranks[depth, n_free]
        least_df = fixed_df + least_step
        if depth and not _may_improve(
            incumbents, bounds[depth, j], rss, rises[depth, :width], owners[depth], j, df, least_df
        ):
            continue

        fixed, needed = node[FIXED], 0
        for i in range(j):
            fixed |= 1 << terms[depth, i]
        available = fixed
        for i in range(j + 1, n_free):
            available |= 1 << terms[depth, i]
        for term in range(len(widths) - 1):
            needed |= needs[term] if fixed >> term & 1 else 0
        count = 0
        for i in range(j + 1, n_free):
            if needs[terms[depth, i]] & ~available == 0:
                positions[count], own_terms[count] = i, terms[depth, i]
                count += 1
        if needed & ~available or not count:
            continue

        budget -= 1
        first_row, node_starts = ranks[depth, j], starts[depth, : n_free + 1]
        n_rows = node[N_ROWS] - first_row
        _gather(matrices[depth], node_starts, positions[:count], first_row, n_rows, scratch)
        rss = _triangularise(
            scratch, n_rows, own_terms[:count], widths, floors, own_starts, own_ranks
        )
        if rss >= incumbents[least_df]:
            continue
        n_rows = own_ranks[count] + 1
        losses[:], coefs[:] = 0.0, 0.0
        if own_ranks[count] == own_starts[count]:
            _losses(scratch, own_starts, count, inverse, losses, coefs)
        depth += 1
        bounds[depth, count], width = rss, 0
        for i in range(count):
            pick = np.argmax(losses[:count])
            positions[i], terms[depth, i] = pick, own_terms[pick]
            bounds[depth, i], losses[pick] = rss + losses[pick] * (1 - 1e-9), -1.0
        for i in range(count - 1, -1, -1):
            for column in range(widths[terms[depth, i]]):
                coef = coefs[own_starts[positions[i]] + column]
                rise = curvature[terms[depth, i], column] * coef**2
                at = width
                while at and rises[depth, at - 1] > rise:
                    rises[depth, at] = rises[depth, at - 1]
                    owners[depth, at] = owners[depth, at - 1]
                    at -= 1
                rises[depth, at], owners[depth, at], width = rise, i, width + 1
        matrix, child = matrices[depth], nodes[depth]
        _gather(scratch, own_starts[: count + 1], positions[:count], 0, n_rows, matrix)
        _triangularise(
            matrix, n_rows, terms[depth, :count], widths, floors, starts[depth], ranks[depth]
        )
        child[N_FREE], child[NEXT_CHILD], child[N_FIXED] = count, count - 2, node[N_FIXED] + j
        child[FIXED_DF], child[FIXED], child[N_ROWS] = fixed_df, fixed, ranks[depth, count] + 1

        for i in range(min(count, max_terms - child[N_FIXED])):
            fixed |= 1 << terms[depth, i]
            needed |= needs[terms[depth, i]]
            rss, df = 0.0, fixed_df + ranks[depth, i + 1]
            for row in range(ranks[depth, i + 1], child[N_ROWS]):
                rss += matrix[starts[depth, count], row] ** 2
            if needed & ~fixed == 0 and rss < best[df] * (1 - 1e-12):
                best[df], best_sets[df], improved = rss, fixed, True
    return depth
