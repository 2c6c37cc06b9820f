"""The models that a selection compared, or the search that will find them when they are wanted."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.progress import Progress
from gpureg.search.condensed import Condensed
from gpureg.search.subsets import best
from gpureg.search.subsets.candidates import Candidates, Constraints, Model
from gpureg.search.subsets.rounds import CarryOn
from gpureg.search.subsets.terms import Search, Space, Squares
from gpureg.storage.archive import Record, array, count, field, items

# The operations that a summary may spend on the path: about a tenth of a second on one core.
_FOR_SUMMARY = 400_000_000


class Compared(NamedTuple):
    """Each model's terms and statistics. The column "index" has its df, or its step."""

    terms: tuple[tuple[str, ...], ...]
    columns: dict[str, Array]

    @classmethod
    def of(cls, space: Space, models: Sequence[Model], names: Sequence[str]) -> Self:
        terms = tuple(tuple(names[term] for term in model.terms) for model in models)
        index = np.array([model.df for model in models])
        return cls(terms, {"index": index, **space.statistics(models)})

    @property
    def sizes(self) -> list[int]:
        return [int(size) for size in self.columns["index"]]


def searched(search: Search, space: Space, progress: Progress, *, every_size: bool) -> list[Model]:
    """Run a search to its end, with a progress bar if it is long."""
    with progress.stage(None, " models") as stage:

        def carry_on(n_models: int, _: int) -> bool:
            stage.advance(n_models)
            return True

        models = search.run(space, carry_on, every_size=every_size)
    assert models is not None
    return models


@dataclass
class EverySize:
    """The search for the best subset of every size, in which `chosen` is known to be one.

    `active` makes ready the rows, if `space` needs them.
    """

    space: Space
    names: tuple[str, ...]
    chosen: Model
    progress: bool | None = None
    active: Callable[[], AbstractContextManager[object]] = nullcontext
    found: Compared | None = None
    _is_slow: bool = False

    def run(self) -> Compared:
        if self.found is None:
            best.check_every_size(self.space.constraints)
            with self.active(), np.errstate(all="ignore"):
                run = partial(searched, _BEST, self.space, Progress(self.progress), every_size=True)
                self.found = self._with_chosen(_BEST.on_one_path(self.space, run))
        return self.found

    def if_quick(self) -> Compared | None:
        """Return the path if it is known, or takes few operations and no pass over the rows."""
        space = self.space
        if self.found is None and not self._is_slow and isinstance(space, Squares):
            with np.errstate(all="ignore"):
                models = best.allows_every_size(space.constraints) and _BEST.on_one_path(
                    space, lambda: _BEST.run(space, _within(_FOR_SUMMARY), every_size=True)
                )
                self.found = self._with_chosen(models) if models else None
                self._is_slow = not models
        return self.found

    def _with_chosen(self, models: list[Model]) -> Compared:
        # Between models that tie, the two searches need not have made the same choice.
        by_df = {model.df: model for model in [*models, self.chosen]}
        return Compared.of(self.space, [by_df[df] for df in sorted(by_df)], self.names)

    def record(self) -> Record | None:
        """Return what the search needs, or None if that is the rows."""
        if not isinstance(self.space, Squares):
            return None
        candidates, constraints = self.space.candidates, self.space.constraints
        terms = [
            {"name": name, "width": len(own), "needs": sorted(constraints.needs.get(number, ()))}
            for number, (name, own) in enumerate(zip(self.names, constraints.columns, strict=True))
        ]
        data = candidates.data
        return {
            "terms": terms, "keep": sorted(constraints.kept), "max_terms": constraints.max_terms,
            "factor": data.rows, "means": data.means, "spreads": data.spreads, "noise": data.noise,
            "weight": float(data.weight), "nobs": int(data.nobs),
            "log_weights": float(candidates.log_weights), "loss": float(self.chosen.loss),
        }  # fmt: skip

    @classmethod
    def read(cls, record: Record, intercept: bool, terms: tuple[str, ...], df: int) -> Self:
        """`terms` and `df` are those of the chosen model."""
        entries = items(record, "terms", dict)
        names = tuple(field(entry, "name", str) for entry in entries)
        ends = np.cumsum([0, *(count(entry, "width") for entry in entries)]).tolist()
        needs = [frozenset(items(entry, "needs", int)) for entry in entries]
        kept, every = frozenset(items(record, "keep", int)), set(range(len(names)))
        if len(names) > best.MOST_TERMS or not kept.union(*needs) <= every:
            raise ValueError("its search is not one that select makes.")
        constraints = Constraints(
            list(map(range, ends, ends[1:])),
            {number: own for number, own in enumerate(needs) if own},
            kept, count(record, "max_terms", len(kept)), intercept,
        )  # fmt: skip
        size = ends[-1] + 1
        data = Condensed(
            array(record, "factor", None, size), array(record, "means", size),
            field(record, "weight", float), count(record, "nobs", 1),
            array(record, "spreads", size), array(record, "noise", size),
        )  # fmt: skip
        space = Squares(Candidates(data, constraints, field(record, "log_weights", float)))
        chosen = Model(tuple(map(names.index, terms)), df, field(record, "loss", float))
        return cls(space, names, chosen)


_BEST = Search("best", "bic", from_full=False)


def _within(budget: int) -> CarryOn:
    spent = 0

    def carry_on(_: int, work: int) -> bool:
        nonlocal spent
        spent += work
        return spent <= budget

    return carry_on
