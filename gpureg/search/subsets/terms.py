"""A whole search over terms: its constraints, its path of models, and its cross-validation."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple, Protocol

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.design import Design
from gpureg.errors import DataError, check_count
from gpureg.formula.coding import coding_needs
from gpureg.formula.terms import unknown_name
from gpureg.search.condensed import Condensed, SufficientStatistics
from gpureg.search.crossvalidation import Curve, cross_validate
from gpureg.search.subsets import best, stepwise
from gpureg.search.subsets.candidates import Candidates, Constraints, Criterion, Model
from gpureg.search.subsets.rounds import CarryOn, Found, on_one_path
from gpureg.search.undetermined import Tiebreak

Method = Literal["best", "forward", "backward", "mixed"]


def constraints_of(design: Design, keep: Sequence[str], max_terms: int | None) -> Constraints:
    terms, first = design.columns.terms, int(design.columns.intercept)
    needs = _needs(design, bool(first))
    numbers = {term.name: number for number, term in enumerate(terms)}
    kept: set[int] = set()
    for name in [keep] if isinstance(keep, str) else () if keep is None else keep:
        if name not in numbers:
            unknown = unknown_name(str(name), numbers, "the model").replace("column", "term")
            raise DataError(f"For keep: {unknown}")
        kept |= {numbers[name], *needs.get(numbers[name], ())}
    most = len(terms) if max_terms is None else check_count("max_terms", max_terms, len(kept))
    columns = [range(term.columns.start - first, term.columns.stop - first) for term in terms]
    return Constraints(columns, needs, frozenset(kept), most, bool(first))


def _needs(design: Design, intercept: bool) -> dict[int, frozenset[int]]:
    """Return the terms that each term contains or that its coding relies on, if it has any."""
    terms = design.columns.terms
    needs: dict[int, frozenset[int]] = {}
    if encoding := design.encoding:
        coded = coding_needs(encoding.formula.terms, intercept, encoding.levels)
        for number, term in enumerate(terms):
            direct = set(coded[number])
            if len(term.factors) > 1:
                direct |= {i for i, other in enumerate(terms) if other.is_within(term)}
            if direct:
                needs[number] = frozenset(direct.union(*(needs.get(other, ()) for other in direct)))
    return needs


def tiebreak_of(stats: SufficientStatistics) -> Tiebreak:
    # The terms are centred there, as if beside an intercept.
    columns = constraints_of(stats.design, (), None).columns
    return Tiebreak(stats.whole, columns, _needs(stats.design, intercept=True))


class Space(Protocol):
    """The models that a search chooses among, and how they are fitted and scored."""

    @property
    def constraints(self) -> Constraints: ...

    @property
    def nobs(self) -> int: ...

    @property
    def full(self) -> Model | None:
        """The model of all terms, or None if it leaves no degree of freedom."""

    def stepper(self, terms: Iterable[int]) -> stepwise.Stepper: ...

    def scores(self, criterion: Criterion, df: Array, loss: Array) -> Array:
        """Return the criterion, lower being better, and infinity for a model that is too large."""

    def statistics(self, models: Sequence[Model]) -> dict[str, Array]:
        """Return the columns of a path."""

    def best_subsets(self, criterion: Criterion | None, carry_on: CarryOn) -> list[Model] | None:
        """Return what `best.best_subsets` does."""


def max_df(space: Space) -> int:
    """Return the most degrees of freedom that leave one for the error."""
    return space.nobs - space.constraints.intercept - 1


@dataclass(frozen=True)
class Squares:
    """The space of least-squares models."""

    candidates: Candidates

    @property
    def constraints(self) -> Constraints:
        return self.candidates.constraints

    @property
    def nobs(self) -> int:
        return self.candidates.data.nobs

    @cached_property
    def full(self) -> Model | None:
        if not self.candidates.may_fit_all:
            return None
        full = self.candidates.of_full_rank()
        full = full or self.stepper(range(len(self.constraints.columns))).model
        return full if full.df <= max_df(self) else None

    def stepper(self, terms: Iterable[int]) -> stepwise.Stepper:
        return stepwise.SquaresStepper(self.candidates, terms)

    def scores(self, criterion: Criterion, df: Array, loss: Array) -> Array:
        return self.candidates.scores(criterion, df, loss, self.full)

    def statistics(self, models: Sequence[Model]) -> dict[str, Array]:
        df, rss = np.array([m.df for m in models]), np.array([m.loss for m in models])
        return self.candidates.statistics(df, rss, self.full)

    def best_subsets(self, criterion: Criterion | None, carry_on: CarryOn) -> list[Model] | None:
        return best.best_subsets(self.candidates, self.full, criterion, carry_on)


class Search(NamedTuple):
    method: Method
    criterion: Criterion
    from_full: bool

    def run(self, space: Space, carry_on: CarryOn, *, every_size: bool) -> list[Model] | None:
        """Return the path: one model for each df or, for the mixed search, for each step.

        Without `every_size`, the best-subset search gives only some models, among them its best.
        Return None if `carry_on` says stop.
        """
        constraints = space.constraints
        from_full = self.method == "backward" or (self.method == "mixed" and self.from_full)
        if (from_full or self.criterion == "cp") and space.full is None:
            raise DataError(
                "The model of all terms needs more rows than columns, and here (or in a training "
                f"fold) there are {space.nobs:,} rows. Cp and searches that start from "
                'it need that model. Use method="forward" with another criterion.'
            )
        if self.method == "best":
            models = space.best_subsets(None if every_size else self.criterion, carry_on)
        else:
            models = self._steps(space, from_full, carry_on)
        if models is None:
            return None
        if self.method != "mixed":
            # Models of one df differ by aliased terms. The one with the fewest is written last.
            by_df = {
                model.df: model
                for model in sorted(models, key=lambda model: -len(model.terms))
                if len(model.terms) <= constraints.max_terms and model.df <= max_df(space)
            }
            models = [_trimmed(space, by_df[df]) for df in sorted(by_df)]
        if not models:
            raise DataError(
                f"{space.nobs:,} rows are too few for the terms that must be in the model."
            )
        return models

    def on_one_path(self, space: Space, searches: Callable[[], Found]) -> Found:
        """Call a function that runs this search, once or more."""
        has_kernel = self.method == "best" and isinstance(space, Squares)
        return on_one_path(searches) if has_kernel else searches()

    def _steps(self, space: Space, from_full: bool, carry_on: CarryOn) -> list[Model] | None:
        constraints, score = space.constraints, partial(space.scores, self.criterion)
        start = range(len(constraints.columns)) if from_full else sorted(constraints.kept)
        if self.method == "mixed":
            steps = stepwise.both_ways(space.stepper(start), score)
        else:
            steps = stepwise.one_way(space.stepper(start), score, forward=not from_full)
        models = []
        for model in steps:
            models.append(model)
            if not carry_on(1, 0):
                return None
        return models

    def positions(self, models: Sequence[Model], sizes: Array) -> Array:
        """Return which of a fold's models stands for each of the `sizes`, or steps, of a path."""
        if self.method == "mixed":
            return np.minimum(np.arange(len(sizes)), len(models) - 1)
        found = [model.df for model in models]
        return np.maximum(np.searchsorted(found, sizes, "right") - 1, 0)

    def cross_validated(
        self, stats: SufficientStatistics, constraints: Constraints, sizes: Array
    ) -> Curve:
        """Repeat the search in each fold, and test its models of up to each of `sizes` or steps."""
        tiebreak = tiebreak_of(stats)

        def models_of(training: Condensed, stop: threading.Event) -> Array:
            own = Candidates(training, constraints)
            models = self.run(Squares(own), lambda *_: not stop.is_set(), every_size=True)
            if models is None:
                raise CancelledError
            return own.coefficients(models, tiebreak)[self.positions(models, sizes)]

        return cross_validate(stats, models_of)


def _trimmed(space: Space, model: Model) -> Model:
    if sum(len(space.constraints.columns[term]) for term in model.terms) == model.df:
        return model
    return stepwise.trimmed(space.stepper(model.terms), model)
