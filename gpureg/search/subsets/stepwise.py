"""Forward, backward and mixed searches, which move one whole term at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.search.subsets.basis import Basis
from gpureg.search.subsets.candidates import Candidates, Constraints, Model

Score = Callable[[Array, Array], Array]


class Moves(NamedTuple):
    """Terms that may enter or leave, with the degrees of freedom and the loss after each does."""

    terms: Array
    df: Array
    loss: Array

    def begin_with_aliased(self, model: Model) -> bool:
        return len(self.terms) > 0 and self.df[0] == model.df


class Stepper:
    """A model, and the moves from it that keep the hierarchy. A subclass fits the models."""

    def __init__(self, constraints: Constraints, terms: Iterable[int]) -> None:
        self.constraints = constraints
        self.inside = np.zeros(len(constraints.columns), dtype=bool)
        self.inside[list(terms)] = True

    @property
    def terms(self) -> tuple[int, ...]:
        return tuple(self.inside.nonzero()[0].tolist())

    @property
    def model(self) -> Model:
        raise NotImplementedError

    def toggle(self, term: int) -> None:
        self.inside[term] = not self.inside[term]

    def after_adding(self, terms: Array) -> tuple[Array, Array]:
        """Return the degrees of freedom and the loss after adding each of these by itself."""
        raise NotImplementedError

    def after_dropping(self, terms: list[int]) -> Iterator[tuple[int, float]]:
        raise NotImplementedError

    def additions(self) -> Moves:
        allowed = ~self.inside & (self.inside.sum() < self.constraints.max_terms)
        for term, needs in self.constraints.needs.items():
            allowed[term] &= self.inside[list(needs)].all()
        terms = np.flatnonzero(allowed)
        df, losses = self.after_adding(terms)
        # An aliased term adds nothing, unless it opens the way for an interaction.
        needed = [term for needs in self.constraints.needs.values() for term in needs]
        useful = (df > self.model.df) | np.isin(terms, needed)
        return Moves(terms[useful], df[useful], losses[useful])

    def removals(self) -> Moves:
        """Return the terms that may leave, the later ones first."""
        needed = self.constraints.kept.union(
            *(needs for term, needs in self.constraints.needs.items() if self.inside[term])
        )
        model, terms = self.model, [term for term in self.terms[::-1] if term not in needed]
        df, losses = np.zeros(len(terms), dtype=int), np.zeros(len(terms))
        for i, after in enumerate(self.after_dropping(terms)):
            df[i], losses[i] = after
            if df[i] == model.df:
                # As in R, a term that is wholly aliased leaves before any other.
                return Moves(np.array([terms[i]]), np.array([model.df]), np.array([model.loss]))
        return Moves(np.array(terms, dtype=int), df, losses)


class SquaresStepper(Stepper):
    """Least-squares models, which a `Basis` moves between."""

    def __init__(self, candidates: Candidates, terms: Iterable[int]) -> None:
        super().__init__(candidates.constraints, ())
        self.basis = Basis(candidates.unit_rows(), candidates.noise[:-1])
        for term in terms:
            self.toggle(term)

    @cached_property
    def firsts(self) -> Array:
        return np.array([columns.start for columns in self.constraints.columns], dtype=int)

    @cached_property
    def single(self) -> Array:
        return np.array([len(columns) == 1 for columns in self.constraints.columns], dtype=bool)

    @property
    def model(self) -> Model:
        return Model(self.terms, len(self.basis.members), self.basis.rss)

    def toggle(self, term: int) -> None:
        (self.basis.drop if self.inside[term] else self.basis.add)(self.constraints.columns[term])
        super().toggle(term)

    def after_adding(self, terms: Array) -> tuple[Array, Array]:
        df, gains = (np.append(each, 0)[self.firsts[terms]] for each in self.basis.single_gains())
        for i in np.flatnonzero(~self.single[terms]):
            df[i], gains[i] = self.basis.gain(self.constraints.columns[terms[i]])
        return len(self.basis.members) + df, self.basis.rss - gains

    def after_dropping(self, terms: list[int]) -> Iterator[tuple[int, float]]:
        singles, rank, rss = self.basis.single_losses(), len(self.basis.members), self.basis.rss
        for term in terms:
            if self.single[term] and not self.basis.aliased:
                df, rise = 1, singles[self.firsts[term]]
            else:
                df, rise = self.basis.loss(self.constraints.columns[term])
            yield rank - df, rss + rise


def one_way(stepper: Stepper, score: Score, *, forward: bool) -> Iterator[Model]:
    """Yield the models from the smallest to the largest, or back, by the best step each time."""
    while True:
        yield stepper.model
        moves = stepper.additions() if forward else stepper.removals()
        scores = score(moves.df, moves.loss)
        if not len(scores) or (forward and np.isinf(scores.min())):
            return
        stepper.toggle(moves.terms[_first_best(scores)])


def both_ways(stepper: Stepper, score: Score) -> Iterator[Model]:
    """Yield the models on the way down the criterion, until no one move improves it."""
    while True:
        yield (model := stepper.model)
        moves = stepper.removals()
        too_large = len(moves.terms) > 0 and len(model.terms) > stepper.constraints.max_terms
        forced = too_large or moves.begin_with_aliased(model)
        if not forced:
            moves = Moves(*map(np.concatenate, zip(moves, stepper.additions(), strict=True)))
        scores, current = (
            score(moves.df, moves.loss),
            score(np.array(model.df), np.array(model.loss)),
        )
        if not forced and not (
            scores.min(initial=np.inf) < current * (1 - 1e-10 * np.sign(current))
        ):
            return
        stepper.toggle(moves.terms[_first_best(scores)])


def _first_best(scores: Array) -> int:
    """Return the first of the best moves, so that rounding does not decide between twins."""
    return int(np.argmax(scores <= scores.min() + 1e-12 * abs(scores.min())))


def trimmed(stepper: Stepper, model: Model) -> Model:
    """Return the stepper's `model` without the terms that the others have made redundant."""
    while (moves := stepper.removals()).begin_with_aliased(model):
        stepper.toggle(moves.terms[0])
    return model._replace(terms=stepper.terms)
