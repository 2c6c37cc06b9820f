"""The best subset of terms for each number of degrees of freedom."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import invert_upper, qr_upper, singular_values
from gpureg.backend.place import Array
from gpureg.errors import DataError
from gpureg.search.subsets.candidates import Candidates, Model
from gpureg.search.subsets.stepwise import Stepper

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


class _Problem(NamedTuple):
    """For each free term: its width, the mask of terms that it needs, the squared norm below which
    its columns are aliased, and their curvature. A last term without columns serves the root.
    """

    widths: Array
    needs: Array
    floors: Array
    curvature: Array
    max_terms: int
    # The least df that a term adds, and whether to skip a size that a smaller one beats.
    least_step: int
    prune: bool


class _Stack(NamedTuple):
    """For each depth: the node's matrix, its free terms with their first columns, first rows and
    bounds (and then its own RSS), its columns' rises with their terms, and its state.
    """

    matrices: Array
    terms: Array
    starts: Array
    ranks: Array
    bounds: Array
    rises: Array
    owners: Array
    nodes: Array


def best_subsets(
    candidates: Candidates, full_rank: bool, carry_on: Callable[[int], bool]
) -> list[Model]:
    """Search by branch and bound. `carry_on` is told of the nodes visited, and may say stop."""
    from gpureg.search.subsets import branch

    constraints, stepper = candidates.constraints, Stepper(candidates, full=False)
    base = stepper.model
    free = [term for term in range(len(constraints.columns)) if term not in constraints.kept]
    columns = [j for term in free for j in constraints.columns[term]]
    rest = qr_upper(stepper.basis.rows[base.df :, [*columns, -1]])
    problem = _problem(candidates, free, rest[:-1, :-1] if full_rank and columns else None)

    # Depth 0 is a stand-in whose only child is the root: it drops the term without columns.
    depth, size = len(free) + 2, len(columns) + 2
    terms, starts, ranks = np.zeros((3, depth, depth), dtype=np.int64)
    stack = _Stack(
        np.zeros((depth, size, size)), terms, starts, ranks, np.zeros((depth, depth)),
        np.zeros((depth, size)), np.zeros((depth, size), np.int64), np.zeros((depth, 6), np.int64),
    )  # fmt: skip
    stack.matrices[0, : rest.shape[1], : len(rest)] = rest.T
    terms[0, : len(free) + 1] = [len(free), *range(len(free))]
    starts[0, 2:] = np.cumsum(problem.widths[:-1])
    stack.nodes[0, [branch.N_FREE, branch.N_ROWS]] = len(free) + 1, len(rest)
    best, best_sets = np.full(size, np.inf), np.zeros(size, dtype=np.int64)
    best[0], level, budget = base.rss, 0, max(1, int(_WORK_PER_CALL / size**3))
    while level >= 0:
        level = branch.search(tuple(stack), level, tuple(problem), best, best_sets, budget)
        if not carry_on(budget):
            break
    smaller = np.minimum.accumulate(np.append(np.inf, best[:-1])) if problem.prune else np.inf
    models = []
    for df in np.flatnonzero(best < smaller).tolist():
        chosen = [term for number, term in enumerate(free) if int(best_sets[df]) >> number & 1]
        models.append(Model(tuple(sorted([*base.terms, *chosen])), base.df + df, best[df]))
    return models


def _problem(candidates: Candidates, free: list[int], r: Array | None) -> _Problem:
    """`r` is the factor of the free columns if they have full rank, and otherwise None."""
    constraints, noise = candidates.constraints, candidates.noise[:-1]
    widths = np.array([*(len(constraints.columns[term]) for term in free), 0])
    bits = {term: 1 << number for number, term in enumerate(free)}
    masks = [sum(bits.get(other, 0) for other in constraints.needs.get(term, ())) for term in free]
    floors, curvature = np.zeros(len(widths)), np.zeros((len(widths), widths.max()))
    if r is None:
        own = [(noise[constraints.columns[term]] ** 2).max(initial=0) for term in free]
        floors[:-1] = 100 * (noise[noise < 1e-3] ** 2).sum() + np.array(own)
    else:
        inverse = invert_upper(r)
        lengths = np.linalg.norm(inverse, axis=1)
        largest = singular_values(inverse / lengths[:, None])[0] * (1 + 1e-9)
        curvature[np.arange(widths.max()) < widths[:, None]] = (largest * lengths) ** -2
    needs = np.array([*masks, 0], dtype=np.uint64).view(np.int64)
    return _Problem(
        widths, needs, floors, curvature, max_terms=constraints.max_terms - len(constraints.kept),
        least_step=0 if r is None else 1, prune=len(free) > _EXHAUSTIVE,
    )  # fmt: skip
