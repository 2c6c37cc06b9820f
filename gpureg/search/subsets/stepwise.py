"""Forward, backward and mixed searches, which move one whole term at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.search.subsets.basis import Basis
from gpureg.search.subsets.candidates import Candidates, Model

Score = Callable[[Array, Array], Array]


class Moves(NamedTuple):
    """Terms that may enter or leave, with the degrees of freedom and the RSS after each does."""

    terms: Array
    df: Array
    rss: Array

    def begin_with_aliased(self, model: Model) -> bool:
        return len(self.terms) > 0 and self.df[0] == model.df


class Stepper:
    """A model, and the moves from it that keep the hierarchy."""

    def __init__(self, candidates: Candidates, *, full: bool) -> None:
        self.constraints = constraints = candidates.constraints
        self.basis = Basis(candidates.unit_rows(), candidates.noise[:-1])
        self.inside = np.zeros(len(constraints.columns), dtype=bool)
        self.firsts = np.array([columns.start for columns in constraints.columns], dtype=int)
        self.single = np.array([len(columns) == 1 for columns in constraints.columns], dtype=bool)
        for term in range(len(constraints.columns)) if full else sorted(constraints.kept):
            self.toggle(term)

    @property
    def model(self) -> Model:
        terms = tuple(np.flatnonzero(self.inside).tolist())
        return Model(terms, len(self.basis.members), self.basis.rss)

    def toggle(self, term: int) -> None:
        (self.basis.drop if self.inside[term] else self.basis.add)(self.constraints.columns[term])
        self.inside[term] = not self.inside[term]

    def additions(self) -> Moves:
        allowed = ~self.inside & (self.inside.sum() < self.constraints.max_terms)
        for term, needs in self.constraints.needs.items():
            allowed[term] &= self.inside[list(needs)].all()
        terms = np.flatnonzero(allowed)
        df, gains = (np.append(each, 0)[self.firsts[terms]] for each in self.basis.single_gains())
        for i in np.flatnonzero(~self.single[terms]):
            df[i], gains[i] = self.basis.gain(self.constraints.columns[terms[i]])
        # An aliased term adds nothing, unless it opens the way for an interaction.
        needed = [term for needs in self.constraints.needs.values() for term in needs]
        useful, rank = (df > 0) | np.isin(terms, needed), len(self.basis.members)
        return Moves(terms[useful], rank + df[useful], self.basis.rss - gains[useful])

    def removals(self) -> Moves:
        """Return the terms that may leave, the later ones first."""
        needed = self.constraints.kept.union(
            *(needs for term, needs in self.constraints.needs.items() if self.inside[term])
        )
        terms = [term for term in np.flatnonzero(self.inside)[::-1] if term not in needed]
        singles, rank = self.basis.single_losses(), len(self.basis.members)
        df, rises = np.ones(len(terms), dtype=int), np.zeros(len(terms))
        for i, term in enumerate(terms):
            if self.single[term] and not self.basis.aliased:
                rises[i] = singles[self.firsts[term]]
            else:
                df[i], rises[i] = self.basis.loss(self.constraints.columns[term])
            if not df[i]:
                # As in R, a term that is wholly aliased leaves before any other.
                return Moves(np.array([term]), np.array([rank]), np.array([self.basis.rss]))
        return Moves(np.array(terms, dtype=int), rank - df, self.basis.rss + rises)


def one_way(candidates: Candidates, score: Score, *, forward: bool) -> Iterator[Model]:
    """Yield the models from the smallest to the largest, or back, by the best step each time."""
    stepper = Stepper(candidates, full=not forward)
    while True:
        yield stepper.model
        moves = stepper.additions() if forward else stepper.removals()
        scores = score(moves.df, moves.rss)
        if not len(scores) or (forward and np.isinf(scores.min())):
            return
        stepper.toggle(moves.terms[_first_best(scores)])


def both_ways(candidates: Candidates, score: Score, *, full: bool) -> Iterator[Model]:
    """Yield the models on the way down the criterion, until no one move improves it."""
    stepper = Stepper(candidates, full=full)
    while True:
        yield (model := stepper.model)
        moves = stepper.removals()
        too_large = len(moves.terms) > 0 and len(model.terms) > candidates.constraints.max_terms
        forced = too_large or moves.begin_with_aliased(model)
        if not forced:
            moves = Moves(*map(np.concatenate, zip(moves, stepper.additions(), strict=True)))
        scores, current = score(moves.df, moves.rss), score(np.array(model.df), np.array(model.rss))
        if not forced and not (scores.min(initial=np.inf) < current - 1e-10 * abs(current)):
            return
        stepper.toggle(moves.terms[_first_best(scores)])


def _first_best(scores: Array) -> int:
    """Return the first of the best moves, so that rounding does not decide between twins."""
    return int(np.argmax(scores <= scores.min() + 1e-12 * abs(scores.min())))


def trimmed(candidates: Candidates, model: Model) -> Model:
    """Return a model without the terms that the others have made redundant."""
    if sum(len(candidates.constraints.columns[term]) for term in model.terms) == model.df:
        return model
    stepper = Stepper(candidates, full=False)
    for term in set(model.terms) - candidates.constraints.kept:
        stepper.toggle(term)
    while (moves := stepper.removals()).begin_with_aliased(model):
        stepper.toggle(moves.terms[0])
    return model._replace(terms=stepper.model.terms)
