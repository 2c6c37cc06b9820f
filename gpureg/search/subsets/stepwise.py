"""Forward, backward and mixed searches, which move one whole term at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from gpureg.backend.place import Array
from gpureg.search.subsets.basis import Basis
from gpureg.search.subsets.candidates import Candidates, Model

Score = Callable[[Array, Array], Array]


class Stepper:
    """A model, and the moves from it that keep the hierarchy."""

    def __init__(self, candidates: Candidates, *, full: bool) -> None:
        self.rules = rules = candidates.rules
        self.basis = Basis(candidates.unit_rows(), candidates.noise[:-1])
        self.inside = np.zeros(len(rules.columns), dtype=bool)
        self.firsts = np.array([columns.start for columns in rules.columns], dtype=int)
        self.single = np.array([len(columns) == 1 for columns in rules.columns], dtype=bool)
        for term in range(len(rules.columns)) if full else sorted(rules.kept):
            self.toggle(term)

    @property
    def model(self) -> Model:
        return Model(
            tuple(np.flatnonzero(self.inside).tolist()), len(self.basis.members), self.basis.share
        )

    def toggle(self, term: int) -> None:
        (self.basis.drop if self.inside[term] else self.basis.add)(self.rules.columns[term])
        self.inside[term] = not self.inside[term]

    def additions(self) -> tuple[Array, Array, Array]:
        """Return the terms that may enter, and the degrees of freedom and RSS that each gives."""
        allowed = ~self.inside & (self.inside.sum() < self.rules.most)
        for term, needs in self.rules.needs.items():
            allowed[term] &= self.inside[list(needs)].all()
        terms = np.flatnonzero(allowed)
        df, gains = (np.append(each, 0)[self.firsts[terms]] for each in self.basis.single_gains())
        for i in np.flatnonzero(~self.single[terms]):
            df[i], gains[i] = self.basis.gain(self.rules.columns[terms[i]])
        # An aliased term adds nothing, unless it opens the way for an interaction.
        useful = (df > 0) | np.isin(
            terms, [term for needs in self.rules.needs.values() for term in needs]
        )
        return terms[useful], len(self.basis.members) + df[useful], self.basis.share - gains[useful]

    def removals(self) -> tuple[Array, Array, Array]:
        """Do as `additions` for the terms that may leave, the later ones first."""
        needed = self.rules.kept.union(
            *(needs for term, needs in self.rules.needs.items() if self.inside[term])
        )
        terms = [term for term in np.flatnonzero(self.inside)[::-1] if term not in needed]
        singles = self.basis.single_losses()

        def loss(term: int) -> tuple[int, float]:
            if self.single[term] and not self.basis.hidden:
                return 1, singles[self.firsts[term]]
            return self.basis.loss(self.rules.columns[term])

        losses = []
        for term in terms:
            losses.append(loss(term))
            if not losses[-1][0]:
                # As in R, a term that is wholly aliased leaves before any other.
                terms, losses = [term], [(0, 0.0)]
                break
        df, rises = np.array(losses).reshape(-1, 2).T
        return np.array(terms, dtype=int), len(self.basis.members) - df, self.basis.share + rises


def one_way(candidates: Candidates, score: Score, *, forward: bool) -> Iterator[Model]:
    """Yield the models from the smallest to the largest, or back, by the best step each time."""
    stepper = Stepper(candidates, full=not forward)
    while True:
        yield stepper.model
        terms, df, shares = stepper.additions() if forward else stepper.removals()
        scores = score(df, shares)
        if not len(terms) or (forward and np.isinf(scores.min())):
            return
        stepper.toggle(terms[_first_best(scores)])


def both_ways(candidates: Candidates, score: Score, *, full: bool) -> Iterator[Model]:
    """Yield the models on the way down the criterion, until no one move improves it."""
    stepper = Stepper(candidates, full=full)
    while True:
        yield (model := stepper.model)
        removals = stepper.removals()
        forced = len(removals[0]) and (
            removals[1][0] == model.df or len(model.terms) > candidates.rules.most
        )
        terms, df, shares = (
            removals
            if forced
            else map(np.concatenate, zip(removals, stepper.additions(), strict=True))
        )
        scores, current = score(df, shares), score(np.array(model.df), np.array(model.share))
        if not forced and not (len(terms) and scores.min() < current - 1e-10 * abs(current)):
            return
        stepper.toggle(terms[_first_best(scores)])


def _first_best(scores: Array) -> int:
    """Return the first of the best moves, so that rounding does not decide between twins."""
    return int(np.argmax(scores <= scores.min() + 1e-12 * abs(scores.min())))


def trimmed(candidates: Candidates, model: Model) -> Model:
    """Return a model without the terms that the others have made redundant."""
    if sum(len(candidates.rules.columns[term]) for term in model.terms) == model.df:
        return model
    stepper = Stepper(candidates, full=False)
    for term in set(model.terms) - candidates.rules.kept:
        stepper.toggle(term)
    while len((removals := stepper.removals())[0]) and removals[1][0] == model.df:
        stepper.toggle(removals[0][0])
    return model._replace(terms=stepper.model.terms)
