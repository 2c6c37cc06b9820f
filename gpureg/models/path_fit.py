"""What the results of shrinkage and of principal components share: a path of coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.options import RowOptions
from gpureg.inference import prediction
from gpureg.models.parameters import Unseen, documented
from gpureg.models.result import EstimationSample, Result
from gpureg.report import numbers, paths
from gpureg.report.summary import Summary
from gpureg.report.tables import frame
from gpureg.search.condensed import SufficientStatistics
from gpureg.search.crossvalidation import RULES, Curve, Rule
from gpureg.storage.archive import Record, array, count, optional_array

if TYPE_CHECKING:
    import pandas as pd

_RULE_WORDS = {"min": "the minimum", "1se": "within one standard error of the minimum"}


@dataclass(frozen=True, eq=False, repr=False)
class PathFit(Result):
    """A path of k models from the simplest, of which one is chosen to predict.

    Attributes
    ----------
    nobs : int
        The number of rows that were used.
    """

    nobs: int
    _path: Array
    _chosen: int
    _curve: Curve | None
    _rule: Rule
    # The predictors' standard deviations, for the plot. The first saved format lacks them.
    _spreads: Array | None = field(default=None, kw_only=True)

    @classmethod
    def _of(
        cls, stats: SufficientStatistics, options: RowOptions, models: Array, curve: Curve | None,
        rule: Rule, chosen: int = 0, **own: Any,
    ) -> Self:  # fmt: skip
        """`chosen` holds if there is no `curve`, and `own` has the fields of the subclass."""
        sample = EstimationSample.of(stats.design, options, stats.n_kept)._replace(design=None)
        path = models if sample.columns.intercept else models[:, 1:]
        chosen = curve.choice(rule) if curve else chosen
        spreads = stats.whole.deviations
        return cls(sample, stats.whole.nobs, path, chosen, curve, rule, **own, _spreads=spreads)

    @property
    def coef(self) -> Array:
        """The chosen coefficients, shape (p,), in the data's units and the order of `names`."""
        return self._sample.deliver(self._path[self._chosen])

    @property
    def coef_path(self) -> Array:
        """The coefficients of every model on the path, shape (k, p)."""
        return self._sample.deliver(self._path)

    @property
    def cv_mean(self) -> Array:
        """Each model's cross-validated mean squared error, shape (k,), or None without folds.

        With a family, it is the deviance for each row.
        """
        return self._curve and self._sample.deliver(self._curve.mean)

    @property
    def cv_se(self) -> Array:
        """The standard error of `cv_mean` over the folds, as in glmnet, shape (k,), or None."""
        return self._curve and self._sample.deliver(self._curve.se)

    @property
    def cv_folds(self) -> Array:
        """Each fold's part in `cv_mean`, shape (folds, k), or None if no folds were refitted."""
        by_fold = self._curve.by_fold if self._curve else None
        return None if by_fold is None else self._sample.deliver(by_fold)

    @documented
    def predict(self, new: Any, *, offset: Any = None, unseen: Unseen = "raise") -> Array:
        """Return X b + offset for new rows, where b is `coef`.

        Parameters
        ----------
        {new, new_offset, unseen}

        Returns
        -------
        array, shape (m,)
            NaN where a row has a missing value.
        """
        return self._predicted(self._chosen, new, offset, unseen)

    def _predicted(
        self, position: int, new: Any, offset: Any, unseen: Unseen,
        mean: Callable[[Array], Array] | None = None,
    ) -> Array:  # fmt: skip
        def finish(_: Any, linear: Array, se: None) -> tuple[Array]:
            return (mean(linear) if mean else linear,)

        coef, design = self._path[position], self._sample.new_design(new, offset, unseen=unseen)
        predictor = prediction.Predictor(np.zeros(len(coef) + 1), coef, 0.0)
        return prediction.predict(design, predictor, finish, 1)[0]

    def table(self) -> "pd.DataFrame":
        """Return the chosen coefficients as the column `coef`, indexed by `names`."""
        return frame({"coef": self._path[self._chosen]}, self.names)

    def _summary(self, title: str, facts: list[tuple[str, str]], loss: str = "error") -> Summary:
        coef, names = self._path[self._chosen], self.names
        shown = np.flatnonzero(coef)
        notes = self._row_notes(self.nobs)
        if len(shown) < len(coef):
            notes.append(f"{numbers.count(len(coef) - len(shown), 'coefficient')} of 0 not shown.")
        if self._curve:
            error = numbers.number(self._curve.mean[self._chosen])
            se, rule = numbers.number(self._curve.se[self._chosen]), _RULE_WORDS[self._rule]
            facts = [*facts, (f"Cross-validated {loss}", f"{error} (standard error {se}), {rule}")]
        return Summary(
            f"{title} of {self._sample.columns.response}",
            [numbers.count(self.nobs, "row")],
            [names[j] for j in shown],
            {"Estimate": [numbers.number(value, 5) for value in coef[shown]]},
            facts,
            notes,
        )

    def _plot(
        self, along: Array, label: str, *, logarithmic: bool, measure: str = "Mean squared error"
    ) -> Any:
        first = int(self._sample.columns.intercept)
        axis, slopes = paths.Axis(along, label, logarithmic), self._path[:, first:]
        return paths.coefficient_path(
            axis,
            self.names[first:],
            slopes,
            self._curve,
            self._chosen,
            spreads=self._spreads,
            measure=measure,
        )

    def _record(self) -> Record:
        mean, se, by_fold = self._curve or (None, None, None)
        return {
            "design": self._sample.record(), "nobs": self.nobs, "path": self._path,
            "chosen": self._chosen, "cv_mean": mean, "cv_se": se, "rule": self._rule,
            "cv_folds": by_fold, "spreads": self._spreads,
        }  # fmt: skip

    @classmethod
    def _read_path(cls, record: Record, **own: Any) -> Self:
        sample = EstimationSample.read(record["design"])
        path = array(record, "path", None, len(sample.columns.names))
        chosen = count(record, "chosen")
        if chosen >= len(path) or record["rule"] not in RULES:
            raise ValueError("its choice is not on its path.")
        mean = optional_array(record, "cv_mean", len(path))
        record = {"cv_folds": None, "spreads": None} | record
        by_fold = optional_array(record, "cv_folds", None, len(path))
        n_slopes = path.shape[1] - sample.columns.intercept
        own["_spreads"] = optional_array(record, "spreads", n_slopes)
        curve = None if mean is None else Curve(mean, array(record, "cv_se", len(path)), by_fold)
        return cls(sample, count(record, "nobs"), path, chosen, curve, record["rule"], **own)
