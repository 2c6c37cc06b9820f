"""A whole search over terms: its constraints, its path of models, and its cross-validation."""

import threading
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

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


class Search(NamedTuple):
    method: Method
    criterion: Criterion
    from_full: bool

    def full_model(self, candidates: Candidates) -> Model | None:
        """Return the model of all terms, or None if it leaves no degree of freedom."""
        n_rows, width = candidates.data.rows.shape
        if width <= 2 * n_rows + best.MOST_TERMS:
            full = stepwise.Stepper(candidates, full=True).model
            if full.df <= candidates.max_df:
                return full
        from_full = self.method == "backward" or (self.method == "mixed" and self.from_full)
        if from_full or self.criterion == "cp":
            raise DataError(
                "The model of all terms needs more rows than columns, and here (or in a training "
                f"fold) there are {candidates.data.nobs:,} rows. Cp and searches that start from "
                'it need that model. Use method="forward" with another criterion.'
            )
        return None

    def run(
        self, candidates: Candidates, full: Model | None, carry_on: Callable[[int], bool]
    ) -> list[Model]:
        """Return the path: one model for each df or, for the mixed search, for each step."""

        def score(df: Array, rss: Array) -> Array:
            return candidates.scores(self.criterion, df, rss, full)

        models = []
        if self.method == "best":
            full_rank = full is not None and full.df == candidates.data.rows.shape[1] - 1
            models = best.best_subsets(candidates, full_rank, carry_on)
        else:
            if self.method == "mixed":
                steps = stepwise.both_ways(candidates, score, full=self.from_full)
            else:
                steps = stepwise.one_way(candidates, score, forward=self.method == "forward")
            for model in steps:
                models.append(model)
                if not carry_on(1):
                    break
        if self.method != "mixed":
            # Models of one df differ by aliased terms. The one with the fewest is written last.
            by_df = {
                model.df: model
                for model in sorted(models, key=lambda model: -len(model.terms))
                if len(model.terms) <= candidates.constraints.max_terms
                and model.df <= candidates.max_df
            }
            models = [stepwise.trimmed(candidates, by_df[df]) for df in sorted(by_df)]
        if not models:
            raise DataError(
                f"{candidates.data.nobs:,} rows are too few for the terms that must be in "
                "the model."
            )
        return models

    def cross_validated(
        self, stats: SufficientStatistics, candidates: Candidates, sizes: Array
    ) -> Curve:
        """Repeat the search in each fold, and test its models of up to each of `sizes` or steps."""
        tiebreak = tiebreak_of(stats)

        def models_of(training: Condensed, stop: threading.Event) -> Array:
            own = Candidates(training, candidates.constraints)
            models = self.run(own, self.full_model(own), lambda _: not stop.is_set())
            if self.method == "mixed":
                positions = np.minimum(np.arange(len(sizes)), len(models) - 1)
            else:
                found = [model.df for model in models]
                positions = np.maximum(np.searchsorted(found, sizes, "right") - 1, 0)
            return own.coefficients(models, tiebreak)[positions]

        return cross_validate(stats, models_of)
