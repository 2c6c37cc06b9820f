"""The result of a search over terms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from gpureg.backend.place import Array
from gpureg.errors import DataError, check_count, listed
from gpureg.models.generalised import GeneralisedFit
from gpureg.models.linear import LinearFit
from gpureg.models.parameters import Unseen, documented
from gpureg.models.result import Result, on_device
from gpureg.models.selection_path import Compared, EverySize
from gpureg.report import paths
from gpureg.report.export import cell
from gpureg.report.summary import Summary
from gpureg.report.tables import frame
from gpureg.search.subsets.best import allows_every_size
from gpureg.search.subsets.candidates import Criterion
from gpureg.search.subsets.terms import Method
from gpureg.storage.archive import Record, array, count, field, items

if TYPE_CHECKING:
    import pandas as pd

Fit = LinearFit | GeneralisedFit

METHODS = {"best": "Best-subset", "forward": "Forward", "backward": "Backward", "mixed": "Mixed"}
LABELS = {
    "bic": "BIC",
    "aic": "AIC",
    "cp": "Cp",
    "rsquared_adj": "adjusted R-squared",
    "cv": "cross-validated error",
}
_BY_SIZE = "This model was picked from the path by its size, and not by the criterion."
AFTER_SEARCH = (
    "These terms were chosen by a search on the same rows. The p-values and intervals ignore that "
    "search, so they overstate the evidence."
)
_BEST_OF_ALL = "No other size has a better criterion."
_ASK = "To find the best model of each, ask for `path`."
_TOO_MANY = "There are too many terms to find the best model of each."
_NOT_SAVED = "The best model of each was not asked for before saving."


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Result, kind="select"):
    """The result of `select`: the models that were compared, and the fit of the chosen one.

    Attributes
    ----------
    fit : LinearFit or GeneralisedFit
        The fit of `terms`. Its p-values and intervals ignore the search.
    method, criterion : str
        The options of the search.
    """

    fit: Fit
    method: Method
    criterion: Criterion
    # The chosen model's entry in the index of the path.
    _size: int
    # The path or, if `_every_size` is yet to find that, the chosen model alone.
    _compared: Compared
    _is_whole: bool = True
    _every_size: EverySize | None = None
    _fit_of: Callable[[tuple[str, ...]], Fit] | None = None

    _statistics = ("method", "criterion", "terms", "n_dropped")

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the chosen terms, without the intercept."""
        return self._compared.terms[self._compared.sizes.index(self._size)]

    @property
    def coef(self) -> Array:
        """The coefficients of `fit`, shape (p,), in the order of `names`."""
        return self.fit.coef

    @property
    def path(self) -> "pd.DataFrame":
        """The models that were compared, by degrees of freedom or, for "mixed", by step.

        The columns are `terms`, `rss`, `rsquared`, `rsquared_adj`, `cp`, `aic` and `bic`. For a
        generalised model they are `terms`, `deviance`, `loglik`, `aic` and `bic`. Cross-validation
        adds `cv` and `cv_se`.

        The best subsets of the sizes that were not chosen are searched for on first access, which
        can take far longer than the choice did.
        """
        return self._frame(self._whole())

    def _frame(self, compared: Compared) -> "pd.DataFrame":
        columns = {"terms": list(compared.terms), **compared.columns}
        index = np.asarray(columns.pop("index")).astype(int)
        return frame(columns, index, self._along)

    def _whole(self) -> Compared:
        if self._is_whole:
            return self._compared
        if self._every_size is None:
            raise DataError(
                "The path of a selection by likelihood needs the rows, which saving, pickling and "
                "copying drop. Ask for `path` before any of those."
            )
        return self._every_size.run()

    @property
    def _obstacle(self) -> str | None:
        """Why there can be no path, if that is so."""
        if self._is_whole:
            return None
        if self._every_size is None:
            return _NOT_SAVED
        return None if allows_every_size(self._every_size.space.constraints) else _TOO_MANY

    @property
    def _along(self) -> str:
        return "step" if self.method == "mixed" else "df"

    def table(self) -> "pd.DataFrame":
        """Return `path` or, where that cannot be found, its row for the chosen model."""
        return self._frame(self._compared) if self._obstacle else self.path

    @on_device
    def with_size(self, size: int) -> Self:
        """Return the same path with another model chosen. It needs the rows.

        Parameters
        ----------
        size : int
            The model's entry in the index of `path`: its degrees of freedom, or its step.
        """
        compared = self._whole()
        sizes = compared.sizes
        if check_count("size", size, 0) not in sizes:
            raise DataError(
                f"The path has no {self._along} {size}. It has {listed([*map(str, sizes)], 30)}."
            )
        self.fit._rows().check()
        assert self._fit_of is not None
        terms = compared.terms[sizes.index(size)]
        if not terms and not self._sample.columns.intercept:
            raise DataError("That model has no columns: no terms, and no intercept.")
        fit = replace(self._fit_of(terms), _remarks=(_BY_SIZE, AFTER_SEARCH))
        whole: dict[str, Any] = {"_compared": compared, "_is_whole": True, "_every_size": None}
        return replace(self, _sample=fit._sample, fit=fit, _size=int(size), **whole)

    @documented
    def predict(self, new: Any, *, offset: Any = None, unseen: Unseen = "raise") -> Array:
        """Predict with the chosen fit. A matrix may have all candidate columns, or the chosen.

        A generalised model gives the mean or the probability. `fit.predict` has other scales.

        Parameters
        ----------
        {new, new_offset, unseen}

        Returns
        -------
        array, shape (m,)
            NaN where a row has a missing value.
        """
        return self.fit.predict(new, offset=offset, unseen=unseen)

    @documented
    def predict_interval(
        self,
        new: Any,
        kind: Literal["confidence", "prediction"] = "confidence",
        level: float = 0.95,
        weights: Any = None,
        *,
        offset: Any = None,
        unseen: Unseen = "raise",
    ) -> Any:
        """Return the intervals of `fit` for new rows. They ignore the search, so are too narrow.

        Parameters
        ----------
        {new}
        kind : {"confidence", "prediction"}, default "confidence"
            For the mean response, or for a new one.
        {level, new_weights, new_offset, unseen}

        Returns
        -------
        Interval
            Each of its arrays has shape (m,).
        """
        if isinstance(self.fit, LinearFit):
            return self.fit.predict_interval(
                new, kind, level, weights, offset=offset, unseen=unseen
            )
        if kind != "confidence" or weights is not None:
            raise DataError("A generalised model has intervals only for the mean of new rows.")
        return self.fit.predict_interval(new, kind, level, offset=offset, unseen=unseen)

    def summary(self) -> Summary:
        """Return the path, with what changes from each model to the next, and the chosen fit.

        Where the path would take a long search, only the chosen model is listed.
        """
        found = self._every_size and self._every_size.if_quick()
        compared = found or self._compared
        first = "rsquared" if isinstance(self.fit, LinearFit) else "deviance"
        shown = {
            name: [cell(value, name) for value in compared.columns[name].tolist()]
            for name in (first, "aic", "bic", self.criterion)
        }
        changes = [
            listed(
                [f"+ {t}" for t in after if t not in before]
                + [f"- {t}" for t in before if t not in after],
                5,
            )
            for before, after in zip(((), *compared.terms), compared.terms, strict=False)
        ]
        marks = ["chosen" if size == self._size else "" for size in compared.sizes]
        title = f"{METHODS[self.method]} selection by {LABELS[self.criterion]}"
        about = [f"Chosen: {listed(self.terms, 30) or 'no terms'}"]
        labels = [f"{self._along} {size}" for size in compared.sizes]
        columns = {**shown, "": marks, "change": changes}
        notes = [] if found or self._is_whole else [f"{_BEST_OF_ALL} {self._obstacle or _ASK}"]
        return Summary(title, about, labels, columns, notes=notes, following=self.fit.summary())

    def plot(self) -> Any:
        """Return a figure of the criterion along the path."""
        along = "Step" if self.method == "mixed" else "Degrees of freedom"
        title, label = f"{METHODS[self.method]} selection", LABELS[self.criterion]
        compared = self._whole()
        values, se = compared.columns[self.criterion], compared.columns.get("cv_se")
        chosen = compared.sizes.index(self._size)
        return paths.criterion(title, along, label, np.array(compared.sizes), values, se, chosen)

    def _record(self) -> Record:
        found = self._every_size and self._every_size.found
        compared = found or self._compared
        record: Record = {
            "fit": self.fit._record(),
            "method": self.method,
            "criterion": self.criterion,
            "chosen": compared.sizes.index(self._size),
            "path": [{"terms": list(terms)} for terms in compared.terms],
            "columns": compared.columns,
        }
        if isinstance(self.fit, GeneralisedFit):
            record["generalised"] = True
        if not (found or self._is_whole):
            record["search"] = self._every_size and self._every_size.record()
        return record

    @classmethod
    def _read(cls, record: Record) -> Self:
        generalised = "generalised" in record and field(record, "generalised", bool)
        fit = (GeneralisedFit if generalised else LinearFit)._read(record["fit"])
        terms = tuple(items(each, "terms", str) for each in record["path"])
        method = field(record, "method", str)
        criterion = field(record, "criterion", str)
        chosen = count(record, "chosen")
        names = ["deviance", "loglik"] if generalised else ["rss", "rsquared", "rsquared_adj", "cp"]
        names = ["index", *names, "aic", "bic", *(["cv", "cv_se"] if criterion == "cv" else [])]
        if method not in METHODS or criterion not in {*names} & {*LABELS} or chosen >= len(terms):
            raise ValueError("its search is not one that select makes.")
        columns = {name: array(record["columns"], name, len(terms)) for name in names}
        if not np.isfinite(columns["index"]).all():
            raise ValueError("its path has no index.")
        compared, rest = Compared(terms, columns), None
        size, intercept = compared.sizes[chosen], fit._sample.columns.intercept
        if record.get("search") is not None:
            rest = EverySize.read(record["search"], intercept, terms[chosen], size)
        return cls(
            fit._sample, fit, method, criterion, size, compared, "search" not in record, rest
        )
