"""The best subset of terms for each number of degrees of freedom."""

from collections.abc import Callable

import numpy as np

from gpureg.errors import DataError
from gpureg.search.candidates import Candidates, Model
from gpureg.search.stepwise import Stepper

MOST_TERMS = 64
# Up to this many terms every subset is visited, so even a size that a smaller one beats is right.
_EXHAUSTIVE = 12
_WORK_PER_CALL = 3e8


def check_terms(n_terms: int) -> None:
    if n_terms > MOST_TERMS:
        raise DataError(
            f"There are {n_terms:,} terms, and the limit for the best-subset search is "
            f'{MOST_TERMS}. Use method="forward" or "mixed", or the lasso.'
        )


def best_subsets(
    candidates: Candidates, full_rank: bool, carry_on: Callable[[int], bool]
) -> list[Model]:
    """Search by branch and bound. `carry_on` is told of the nodes visited, and may say stop."""
    from gpureg.search import branch

    rules, stepper = candidates.rules, Stepper(candidates, full=False)
    base, free = (
        stepper.model,
        [term for term in range(len(rules.columns)) if term not in rules.kept],
    )
    columns = [j for term in free for j in rules.columns[term]]
    rest = np.linalg.qr(stepper.basis.rows[base.df :, [*columns, -1]], mode="r")
    depth, size = len(free) + 2, len(columns) + 2
    matrices = np.zeros((depth, size, size))
    matrices[0, : rest.shape[1], : len(rest)] = rest.T

    widths = np.array([*(len(rules.columns[term]) for term in free), 0])
    bits = {term: 1 << number for number, term in enumerate(free)}
    masks = [sum(bits.get(other, 0) for other in rules.needs.get(term, ())) for term in free]
    needs = np.array([*masks, 0], dtype=np.uint64).view(np.int64)
    # A design of full rank has no aliased subset. Otherwise, the noise of the whole serves.
    aliased = not full_rank
    noise = candidates.noise[:-1]
    shared = 100 * (noise[noise < 1e-3] ** 2).sum()
    floors = np.array(
        [aliased * (shared + (noise[rules.columns[term]] ** 2).max(initial=0)) for term in free]
        + [0.0]
    )

    terms, starts, ranks = np.zeros((3, depth, depth), dtype=np.int64)
    terms[0, : len(free) + 1] = [len(free), *range(len(free))]
    starts[0, 2:] = np.cumsum(widths[:-1])
    nodes = np.zeros((depth, 6), dtype=np.int64)
    nodes[0, [branch.N_FREE, branch.N_ROWS]] = len(free) + 1, len(rest)
    best, best_sets = np.full(size, np.inf), np.zeros(size, dtype=np.int64)
    best[0] = base.share
    bounds, prune, level = np.zeros((depth, depth)), len(free) > _EXHAUSTIVE, 0
    most, budget = rules.most - len(rules.kept), max(1, int(_WORK_PER_CALL / size**3))
    while level >= 0:
        level = branch.search(
            matrices, terms, starts, ranks, bounds, nodes, level, widths, needs, floors, most,
            int(not aliased), prune, best, best_sets, budget,
        )  # fmt: skip
        if not carry_on(budget):
            break
    record = np.minimum.accumulate(np.append(np.inf, best[:-1])) if prune else np.inf
    return [
        Model(
            tuple(sorted([*base.terms, *(t for t in free if int(best_sets[df]) & bits[t])])),
            base.df + df,
            best[df],
        )
        for df in np.flatnonzero(best < record).tolist()
    ]
