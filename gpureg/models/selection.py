"""Choosing terms: the best subset, or forward, backward and mixed steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.reshaping import with_terms
from gpureg.data.design.splits import choose_folds
from gpureg.errors import DataError, check_choice, check_count, listed, warn
from gpureg.linalg.climb import Estimate, least_squares
from gpureg.linalg.factor import subset
from gpureg.linalg.moments import first_pass
from gpureg.linalg.solve import solve
from gpureg.models.linear import LinearFit
from gpureg.models.result import Origin, Result, on_device
from gpureg.report import paths
from gpureg.report.export import cell
from gpureg.report.summary import Summary
from gpureg.report.tables import frame
from gpureg.search.condensed import Study, condense
from gpureg.search.subsets import best
from gpureg.search.subsets.candidates import CRITERIA, Candidates
from gpureg.search.subsets.terms import Search, rules_of
from gpureg.storage.archive import Record, array, count, field, items

if TYPE_CHECKING:
    import pandas as pd

METHODS = {"best": "Best-subset", "forward": "Forward", "backward": "Backward", "mixed": "Mixed"}
_LABELS = {
    "bic": "BIC",
    "aic": "AIC",
    "cp": "Cp",
    "rsquared_adj": "adjusted R-squared",
    "cv": "cross-validated error",
}
_BY_SIZE = "This model was picked from the path by its size, and not by the criterion."
_AFTER_SEARCH = (
    "These terms were chosen by a search on the same rows. The p-values and intervals ignore that "
    "search, so they overstate the evidence."
)


def select(
    X: Any,
    y: Any,
    *,
    method: str = "best",
    criterion: str = "bic",
    max_terms: int | None = None,
    keep: Sequence[str] = (),
    start: str = "null",
    cv: Any = 10,
    seed: int = 0,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: str | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> "Selection":
    """Choose among the terms of a linear model. Whole terms move, and hierarchy is kept.

    `method` is "best", "forward", "backward" or "mixed", which begins at `start`. `criterion` is
    "bic", "aic", "cp", "rsquared_adj" or "cv". `keep` names terms that are always in.
    """
    check_choice("method", method, tuple(METHODS))
    check_choice("criterion", criterion, (*CRITERIA, "cv"))
    check_choice("start", start, ("null", "full"))
    folds = choose_folds(cv, seed) if criterion == "cv" else None
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, folds.groups if folds else ()
    )
    design = open_design(X, y, options)
    if method == "best":
        best.check_terms(len(design.columns.terms))
    rules_of(design, keep, max_terms)
    with design.active():
        study = condense(design, folds)
        candidates = Candidates(
            study.whole, rules_of(study.design, keep, max_terms), study.log_weights
        )
        search = Search(method, "bic" if folds else criterion, start == "full")
        full = search.full_model(candidates)
        with design.progress.stage(None, " models") as stage:

            def carry_on(steps: int) -> bool:
                stage.advance(steps)
                return True

            models = search.run(candidates, full, carry_on)
        df, shares = (np.array([model[i] for model in models]) for i in (1, 2))
        columns = candidates.statistics(df, shares, full)
        scores = candidates.scores(search.criterion, df, shares, full)
        if folds:
            columns["cv"], columns["cv_se"] = search.cross_validated(study, candidates, df)
            scores = columns["cv"]
        allowed = [
            len(m.terms) <= candidates.rules.most and (m.df or design.columns.intercept)
            for m in models
        ]
        if not any(allowed):
            raise DataError(
                "No term improves on the empty model, and there is no intercept to fit."
            )
        chosen = int(np.argmin(np.where(np.array(allowed, dtype=bool), scores, np.inf)))
        if full is None and not folds and models[chosen].df > candidates.most_df / 2:
            warn(
                f"With more columns than rows, {_LABELS[criterion]} tends to choose far too "
                'many. Use criterion="cv".'
            )
        # The condensed rows of wide data are a copy of it, which the result must not keep.
        study = study._replace(whole=study.whole._replace(rows=None), folds=[])

        def fit_of(number: int) -> LinearFit:
            return _fit_terms(study, models[number].terms, options)

        fit = fit_of(chosen)
    named = tuple(
        tuple(study.design.columns.terms[term].name for term in model.terms) for model in models
    )
    index = np.arange(len(models)) if method == "mixed" else df
    return Selection(
        fit._origin, fit, method, criterion, chosen, named, {"index": index, **columns}, fit_of
    )


def _fit_terms(study: Study, terms: Sequence[int], options: RowOptions) -> LinearFit:
    design, whole = with_terms(study.design, terms), study.estimate
    if whole and whole.solver == "cholesky" and design.columns.intercept:
        columns = [0, *(j for term in terms for j in study.design.columns.terms[term].columns)]
        estimate = Estimate(
            solve(subset(whole.solution.factor, columns), design.columns.roundoff), whole.solver
        )
    else:
        design, moments = first_pass(design)
        estimate = least_squares(design, moments)
    origin = Origin.of(design, options, study.n_kept)
    return replace(
        LinearFit.of(origin, estimate, study.whole.nobs, study.log_weights),
        _remarks=(_AFTER_SEARCH,),
    )


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Result, kind="select"):
    """The result of `select`. `fit` is the least-squares fit of the chosen `terms`."""

    fit: LinearFit
    method: str
    criterion: str
    _chosen: int
    _terms: tuple[tuple[str, ...], ...]
    _columns: dict[str, Array]
    _fit_of: Callable[[int], LinearFit] | None = None

    _statistics = ("method", "criterion", "terms", "n_dropped")

    @property
    def terms(self) -> tuple[str, ...]:
        return self._terms[self._chosen]

    @property
    def coef(self) -> Array:
        return self.fit.coef

    @property
    def path(self) -> "pd.DataFrame":
        """The models that were compared, by degrees of freedom or, for "mixed", by step."""
        columns = {"terms": list(self._terms), **self._columns}
        index = np.asarray(columns.pop("index")).astype(int)
        return frame(columns, index, self._along)

    @property
    def _along(self) -> str:
        return "step" if self.method == "mixed" else "df"

    def table(self) -> "pd.DataFrame":
        return self.path

    @on_device
    def with_size(self, size: int) -> Self:
        """Return the same path with another model chosen, by its entry in the index of `path`."""
        sizes = [int(each) for each in self._columns["index"]]
        if check_count("size", size, 0) not in sizes:
            raise DataError(
                f"The path has no {self._along} {size}. It has {listed([*map(str, sizes)], 30)}."
            )
        self.fit._rows().check()
        assert self._fit_of is not None
        if not size and not self._terms[0] and not self._origin.columns.intercept:
            raise DataError("That model has no columns: no terms, and no intercept.")
        fit = replace(self._fit_of(sizes.index(size)), _remarks=(_BY_SIZE, _AFTER_SEARCH))
        return replace(self, _origin=fit._origin, fit=fit, _chosen=sizes.index(size))

    def predict(self, new: Any, *, offset: Any = None) -> Array:
        """Predict with the chosen fit. A matrix may have all candidate columns, or the chosen."""
        return self.fit.predict(new, offset=offset)

    def predict_interval(
        self,
        new: Any,
        kind: str = "confidence",
        level: float = 0.95,
        weights: Any = None,
        *,
        offset: Any = None,
    ) -> Any:
        return self.fit.predict_interval(new, kind, level, weights, offset=offset)

    def summary(self) -> Summary:
        """Return the path, with what changes from each model to the next, and the chosen fit."""
        shown = {
            name: [cell(value, name) for value in self._columns[name].tolist()]
            for name in ("rsquared", "aic", "bic", self.criterion)
        }
        changes = [
            listed(
                [f"+ {t}" for t in after if t not in before]
                + [f"- {t}" for t in before if t not in after],
                5,
            )
            for before, after in zip(((), *self._terms), self._terms, strict=False)
        ]
        marks = ["chosen" if number == self._chosen else "" for number in range(len(self._terms))]
        title = f"{METHODS[self.method]} selection by {_LABELS[self.criterion]}"
        about = [f"Chosen: {listed(self.terms, 30) or 'no terms'}"]
        labels = [f"{self._along} {label:.0f}" for label in self._columns["index"]]
        return Summary(
            title,
            about,
            labels,
            {**shown, "": marks, "change": changes},
            following=self.fit.summary(),
        )

    def plot(self) -> Any:
        """Return a figure of the criterion along the path."""
        path = self.path
        along = "Step" if self.method == "mixed" else "Degrees of freedom"
        title = f"{METHODS[self.method]} selection"
        return paths.criterion(
            title,
            along,
            _LABELS[self.criterion],
            path.index.to_numpy(),
            self._columns[self.criterion],
            self._columns.get("cv_se"),
            self._chosen,
        )

    def _record(self) -> Record:
        return {
            "fit": self.fit._record(),
            "method": self.method,
            "criterion": self.criterion,
            "chosen": self._chosen,
            "path": [{"terms": list(terms)} for terms in self._terms],
            "columns": self._columns,
        }

    @classmethod
    def _read(cls, record: Record) -> Self:
        fit = LinearFit._read(record["fit"])
        terms = tuple(items(each, "terms", str) for each in record["path"])
        method = field(record, "method", str)
        criterion = field(record, "criterion", str)
        chosen = count(record, "chosen")
        if method not in METHODS or criterion not in _LABELS or chosen >= len(terms):
            raise ValueError("its search is not one that select makes.")
        names = [
            "index",
            "rss",
            "rsquared",
            "rsquared_adj",
            "cp",
            "aic",
            "bic",
            *["cv", "cv_se"] * (criterion == "cv"),
        ]
        columns = {name: array(record["columns"], name, len(terms)) for name in names}
        return cls(fit._origin, fit, method, criterion, chosen, terms, columns)
