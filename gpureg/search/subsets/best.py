"""The best subset of terms by a criterion, or for each number of degrees of freedom."""

import math
from itertools import accumulate

import numpy as np

from gpureg.errors import DataError
from gpureg.search.subsets.candidates import Candidates, Constraints, Criterion, Model, triangular
from gpureg.search.subsets.nodes import Problem
from gpureg.search.subsets.rounds import CarryOn, least_rss, no_records
from gpureg.search.subsets.stepwise import SquaresStepper

MOST_TERMS = 256
# The search over every size takes on as many subsets as this many terms have.
MOST_FOR_EVERY_SIZE = 64
# Up to this many terms even a size that a smaller one beats is searched.
_EXHAUSTIVE = 12


def check_terms(n_terms: int, most: int = MOST_TERMS) -> None:
    if n_terms > most:
        raise DataError(
            f"There are {n_terms:,} terms, and the limit for the best-subset search is "
            f'{most}. Use method="forward" or "mixed", or the lasso.'
        )


def allows_every_size(constraints: Constraints) -> bool:
    n_free = len(constraints.columns) - len(constraints.kept)
    sizes = range(min(constraints.max_terms - len(constraints.kept), n_free) + 1)
    return sum(math.comb(n_free, size) for size in sizes) <= 2**MOST_FOR_EVERY_SIZE


def check_every_size(constraints: Constraints) -> None:
    if not allows_every_size(constraints):
        raise DataError(
            f"There are {len(constraints.columns):,} terms, and the limit for finding the best "
            f"subset of every size is {MOST_FOR_EVERY_SIZE}. The path and cross-validation need "
            'that. Pass a small max_terms, or use method="forward".'
        )


def skips_beaten_sizes(constraints: Constraints) -> bool:
    return len(constraints.columns) - len(constraints.kept) > _EXHAUSTIVE


def best_subsets(
    candidates: Candidates, full: Model | None, criterion: Criterion | None, carry_on: CarryOn
) -> list[Model] | None:
    """Return the best model for each df or, given a criterion, the one that is best by it.

    Return None if `carry_on` says stop.
    """
    constraints = candidates.constraints
    stepper = SquaresStepper(candidates, sorted(constraints.kept))
    base = stepper.model
    free = [term for term in range(len(constraints.columns)) if term not in constraints.kept]
    if not free:
        return [base]
    if full is None or full.df < len(candidates.noise) - 1:
        free = _without_twins(candidates, free)
    problem = _problem(candidates, stepper, free, full, criterion)
    records = no_records(problem)
    records.rss[0] = base.loss
    found = least_rss(problem, records, carry_on)
    if found is None:
        return None
    models, sizes = [base], 1 + np.isfinite(found.rss[1:]).nonzero()[0]
    if criterion and len(sizes):
        # Any record has beaten the base.
        values = np.maximum(found.rss, problem.least_rss) * problem.scales + problem.shifts
        models, sizes = [], sizes[[values[sizes].argmin()]]
    starts = problem.starts.tolist()
    for df in sizes.tolist():
        chosen = found.terms[df].nonzero()[0].tolist()
        terms = tuple(sorted([*base.terms, *(free[number] for number in chosen)]))
        # Each is fitted afresh, so that its digits owe nothing to the way that led to it.
        own = [j for number in chosen for j in range(starts[number], starts[number + 1])]
        if df == len(own):
            rest = np.linalg.qr(problem.columns[[*own, -1]].T, mode="raw")[0][df, df]
            models.append(Model(terms, base.df + df, float(rest * rest)))
        else:
            models.append(SquaresStepper(candidates, terms).model)
    return unbeaten(models) if problem.pruned else models


def _without_twins(candidates: Candidates, terms: list[int]) -> list[int]:
    """Leave out each term whose one column repeats an earlier term's, but for its units.

    Their models tie, and rounding would otherwise choose between them.
    """
    constraints, needs = candidates.constraints, candidates.constraints.needs
    single = [term for term in terms if len(constraints.columns[term]) == 1]
    columns = [constraints.columns[term][0] for term in single]
    rows, noise = candidates.unit_rows()[:, columns], candidates.noise[columns]
    cosines, needed, twins = rows.T @ rows, frozenset().union(*needs.values()), set()
    for i, j in np.argwhere(np.triu(np.abs(cosines) > 1 - 1e-8, 1)):
        earlier, later = single[i], single[j]
        gap = np.linalg.norm(rows[:, j] - np.sign(cosines[i, j]) * rows[:, i])
        can_stand_in = later not in needed and {*needs.get(earlier, ())} <= {*needs.get(later, ())}
        if can_stand_in and gap <= noise[i] + noise[j]:
            twins.add(later)
    return [term for term in terms if term not in twins]


def unbeaten(models: list[Model]) -> list[Model]:
    """Return those of some models, in order of size, that fit better than all smaller ones."""
    least = accumulate((model.loss for model in models), min, initial=math.inf)
    return [model for model, before in zip(models, least, strict=False) if model.loss < before]


def _problem(
    candidates: Candidates, stepper: SquaresStepper, free: list[int], full: Model | None,
    criterion: Criterion | None,
) -> Problem:  # fmt: skip
    """Return the search over the `free` terms, given those that `stepper` holds."""
    constraints, noise, base_df = candidates.constraints, candidates.noise[:-1], stepper.model.df
    columns = [j for term in free for j in constraints.columns[term]]
    widths = [len(constraints.columns[term]) for term in free]
    rest = stepper.basis.rows[base_df:, [*columns, -1]]
    rest = triangular(rest) if len(rest) else np.zeros((1, len(columns) + 1))
    floors = np.zeros(len(columns))
    if full is None or full.df < len(noise):
        floors += 100 * (noise[noise < 1e-3] ** 2).sum() + noise[columns] ** 2

    numbers = {term: number for number, term in enumerate(free)}
    needed = {
        numbers[term]: [numbers[other] for other in constraints.in_order(own) if other in numbers]
        for term, own in constraints.needs.items()
        if term in numbers
    }
    needs = np.full((len(free), max(map(len, needed.values()), default=0)), -1, dtype=np.int64)
    for number, own in needed.items():
        needs[number, : len(own)] = own

    df = np.arange(base_df, base_df + len(columns) + 1)
    scales, shifts = candidates.linear_form(criterion or "bic", df, full)
    shifts[df > candidates.max_df] = np.inf
    if criterion and not constraints.intercept:
        shifts[df == 0] = np.inf
    pruned = criterion is None and skips_beaten_sizes(constraints)
    return Problem(
        np.ascontiguousarray(rest.T), floors, np.array([0, *accumulate(widths)], np.int64), needs,
        scales, shifts, candidates.least_rss if criterion or pruned else -1.0,
        max_terms=min(constraints.max_terms - len(constraints.kept), len(free)), widest=max(widths),
        by_size=criterion is None, pruned=pruned,
    )  # fmt: skip
