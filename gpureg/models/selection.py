"""Choosing terms: the best subset, or forward, backward and mixed steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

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
from gpureg.models.parameters import Missing, documented
from gpureg.models.result import EstimationSample, Result, on_device
from gpureg.report import paths
from gpureg.report.export import cell
from gpureg.report.summary import Summary
from gpureg.report.tables import frame
from gpureg.search.condensed import SufficientStatistics, sufficient_statistics
from gpureg.search.subsets import best
from gpureg.search.subsets.candidates import Candidates, Criterion
from gpureg.search.subsets.terms import Method, Search, constraints_of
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


@documented
def select(
    X: Any,
    y: Any,
    *,
    method: Method = "best",
    criterion: Criterion = "bic",
    max_terms: int | None = None,
    keep: Sequence[str] = (),
    start: Literal["null", "full"] = "null",
    cv: Any = 10,
    seed: int = 0,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> "Selection":
    """Choose the terms of a linear model that minimise a criterion.

    ``BIC = -2 log L + k log n`` and ``AIC = -2 log L + 2 k``, where k counts the coefficients and
    the error variance. ``Cp = RSS / s^2 - n + 2 p``, where p counts the coefficients and s^2 is
    from the model of all terms. Whole terms move, an interaction needs the terms that it
    contains, and all models use the same rows.

    Parameters
    ----------
    {X, y}
    method : {"best", "forward", "backward", "mixed"}, default "best"
        "best" finds the best subset of each size, among at most 64 terms. "forward" adds and
        "backward" removes one term at a time, all the way. "mixed" does either, until no step
        improves the criterion.
    criterion : {"bic", "aic", "cp", "rsquared_adj", "cv"}, default "bic"
        What chooses among the models. Adjusted R-squared is maximised. "cv" repeats the search
        by BIC in each fold, and takes the size with the least mean squared error.
    max_terms : int, optional
        The most terms in the chosen model, those of `keep` included.
    keep : sequence of str, optional
        The names of terms that are in every model.
    start : {"null", "full"}, default "null"
        Whether "mixed" begins with the terms of `keep` alone, or with all.
    {cv, seed}
    {weights, offset, intercept, names, missing, device, progress}

    Returns
    -------
    Selection
        It has the models that were compared, and the fit of the chosen one.

    References
    ----------
    James, Witten, Hastie and Tibshirani (2021), An Introduction to Statistical Learning,
    2nd edition, section 6.1.

    Furnival and Wilson (1974), Regressions by leaps and bounds, Technometrics 16(4).

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> select(X, y).terms
    ('x1',)
    """
    check_choice("method", method, tuple(METHODS))
    check_choice("criterion", criterion, tuple(_LABELS))
    check_choice("start", start, ("null", "full"))
    folds = choose_folds(cv, seed) if criterion == "cv" else None
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, folds.groups if folds else ()
    )
    opened = open_design(X, y, options)
    if method == "best":
        best.check_terms(len(opened.provisional.columns.terms))
    constraints_of(opened.provisional, keep, max_terms)
    with opened.active():
        stats = sufficient_statistics(opened, folds)
        constraints = constraints_of(stats.design, keep, max_terms)
        candidates = Candidates(stats.whole, constraints, stats.log_weights)
        search = Search(method, "bic" if folds else criterion, start == "full")
        full = search.full_model(candidates)
        with stats.design.progress.stage(None, " models") as stage:

            def carry_on(steps: int) -> bool:
                stage.advance(steps)
                return True

            models = search.run(candidates, full, carry_on)
        df, rss = np.array([m.df for m in models]), np.array([m.rss for m in models])
        columns = candidates.statistics(df, rss, full)
        scores = candidates.scores(search.criterion, df, rss, full)
        if folds:
            curve = search.cross_validated(stats, candidates, df)
            scores, columns = curve.mean, columns | {"cv": curve.mean, "cv_se": curve.se}
        allowed = np.array([len(m.terms) <= constraints.max_terms for m in models])
        if not stats.design.columns.intercept:
            allowed &= df > 0
        if not allowed.any():
            raise DataError(
                "No term improves on the empty model, and there is no intercept to fit."
            )
        chosen = int(np.argmin(np.where(allowed, scores, np.inf)))
        if full is None and not folds and models[chosen].df > candidates.max_df / 2:
            warn(
                f"With more columns than rows, {_LABELS[criterion]} tends to choose far too "
                'many. Use criterion="cv".'
            )
        # The condensed rows of wide data are a copy of it, which the result must not keep.
        stats = stats._replace(whole=stats.whole._replace(rows=None), folds=[])

        def fit_of(number: int) -> LinearFit:
            return _fit_terms(stats, models[number].terms, options)

        fit = fit_of(chosen)
    terms = stats.design.columns.terms
    named = tuple(tuple(terms[term].name for term in model.terms) for model in models)
    index = np.arange(len(models)) if method == "mixed" else df
    return Selection(
        fit._sample, fit, method, criterion, chosen, named, {"index": index, **columns}, fit_of
    )


def _fit_terms(stats: SufficientStatistics, terms: Sequence[int], options: RowOptions) -> LinearFit:
    design, whole = with_terms(stats.design, terms), stats.estimate
    if whole and whole.solver == "cholesky" and design.columns.intercept:
        columns = [0, *(j for term in terms for j in stats.design.columns.terms[term].columns)]
        roundoff = tuple(whole.solution.roundoff[j] for j in [*columns, -1])
        estimate = Estimate(solve(subset(whole.solution.factor, columns), roundoff), whole.solver)
    else:
        design, moments = first_pass(design)
        estimate = least_squares(design, moments)
    sample = EstimationSample.of(design, options, stats.n_kept)
    return replace(
        LinearFit._of(sample, estimate, stats.whole.nobs, stats.log_weights),
        _remarks=(_AFTER_SEARCH,),
    )


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Result, kind="select"):
    """The result of `select`: the models that were compared, and the fit of the chosen one.

    Attributes
    ----------
    fit : LinearFit
        The least-squares fit of `terms`. Its p-values and intervals ignore the search.
    method, criterion : str
        The options of the search.
    """

    fit: LinearFit
    method: Method
    criterion: Criterion
    _chosen: int
    _terms: tuple[tuple[str, ...], ...]
    _columns: dict[str, Array]
    _fit_of: Callable[[int], LinearFit] | None = None

    _statistics = ("method", "criterion", "terms", "n_dropped")

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the chosen terms, without the intercept."""
        return self._terms[self._chosen]

    @property
    def coef(self) -> Array:
        """The coefficients of `fit`, shape (p,), in the order of `names`."""
        return self.fit.coef

    @property
    def path(self) -> "pd.DataFrame":
        """The models that were compared, by degrees of freedom or, for "mixed", by step.

        The columns are `terms`, `rss`, `rsquared`, `rsquared_adj`, `cp`, `aic` and `bic`, and
        under cross-validation also `cv` and `cv_se`.
        """
        columns = {"terms": list(self._terms), **self._columns}
        index = np.asarray(columns.pop("index")).astype(int)
        return frame(columns, index, self._along)

    @property
    def _along(self) -> str:
        return "step" if self.method == "mixed" else "df"

    def table(self) -> "pd.DataFrame":
        """Return `path`."""
        return self.path

    @on_device
    def with_size(self, size: int) -> Self:
        """Return the same path with another model chosen. It needs the rows.

        Parameters
        ----------
        size : int
            The model's entry in the index of `path`: its degrees of freedom, or its step.
        """
        sizes = [int(each) for each in self._columns["index"]]
        if check_count("size", size, 0) not in sizes:
            raise DataError(
                f"The path has no {self._along} {size}. It has {listed([*map(str, sizes)], 30)}."
            )
        self.fit._rows().check()
        assert self._fit_of is not None
        if not size and not self._terms[0] and not self._sample.columns.intercept:
            raise DataError("That model has no columns: no terms, and no intercept.")
        fit = replace(self._fit_of(sizes.index(size)), _remarks=(_BY_SIZE, _AFTER_SEARCH))
        return replace(self, _sample=fit._sample, fit=fit, _chosen=sizes.index(size))

    @documented
    def predict(self, new: Any, *, offset: Any = None) -> Array:
        """Predict with the chosen fit. A matrix may have all candidate columns, or the chosen.

        Parameters
        ----------
        {new, new_offset}

        Returns
        -------
        array, shape (m,)
            NaN where a row has a missing value.
        """
        return self.fit.predict(new, offset=offset)

    @documented
    def predict_interval(
        self,
        new: Any,
        kind: Literal["confidence", "prediction"] = "confidence",
        level: float = 0.95,
        weights: Any = None,
        *,
        offset: Any = None,
    ) -> Any:
        """Return the intervals of `fit` for new rows. They ignore the search, so are too narrow.

        Parameters
        ----------
        {new}
        kind : {"confidence", "prediction"}, default "confidence"
            For the mean response, or for a new one.
        {level, new_weights, new_offset}

        Returns
        -------
        Interval
            Each of its arrays has shape (m,).
        """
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
        columns = {**shown, "": marks, "change": changes}
        return Summary(title, about, labels, columns, following=self.fit.summary())

    def plot(self) -> Any:
        """Return a figure of the criterion along the path."""
        along = "Step" if self.method == "mixed" else "Degrees of freedom"
        title, label = f"{METHODS[self.method]} selection", _LABELS[self.criterion]
        sizes, values = self.path.index.to_numpy(), self._columns[self.criterion]
        se = self._columns.get("cv_se")
        return paths.criterion(title, along, label, sizes, values, se, self._chosen)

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
        names = ["index", "rss", "rsquared", "rsquared_adj", "cp", "aic", "bic"]
        if criterion == "cv":
            names += ["cv", "cv_se"]
        columns = {name: array(record["columns"], name, len(terms)) for name in names}
        return cls(fit._sample, fit, method, criterion, chosen, terms, columns)
