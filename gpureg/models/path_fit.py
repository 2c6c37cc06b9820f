"""What the results of shrinkage and of principal components share: a path of coefficients."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.options import RowOptions
from gpureg.inference import prediction
from gpureg.models.result import Origin, Result
from gpureg.report import numbers, paths
from gpureg.report.summary import Summary
from gpureg.report.tables import frame
from gpureg.search.condensed import Study
from gpureg.search.crossvalidation import RULES, Curve
from gpureg.storage.archive import Record, array, count, optional_array

if TYPE_CHECKING:
    import pandas as pd

Shared = tuple[Origin, int, Array, int, Curve | None, str]


@dataclass(frozen=True, eq=False, repr=False)
class PathFit(Result):
    """The path runs from the simplest model, and `_chosen` is the row that predicts."""

    nobs: int
    _path: Array
    _chosen: int
    _curve: Curve | None
    _rule: str

    @staticmethod
    def _shared(
        study: Study,
        options: RowOptions,
        models: Array,
        curve: Curve | None,
        rule: str,
        chosen: int = 0,
    ) -> Shared:
        origin = Origin.of(study.design, options, study.n_kept)._replace(design=None)
        path = models[:, 1 - origin.columns.intercept :]
        return origin, study.whole.nobs, path, curve.choice(rule) if curve else chosen, curve, rule

    @property
    def coef(self) -> Array:
        """The chosen coefficients, in the data's units."""
        return self._origin.deliver(self._path[self._chosen])

    @property
    def coef_path(self) -> Array:
        return self._origin.deliver(self._path)

    @property
    def cv_mean(self) -> Array:
        """The cross-validated mean squared error along the path, or None if there was no choice."""
        return self._curve and self._origin.deliver(self._curve.mean)

    @property
    def cv_se(self) -> Array:
        return self._curve and self._origin.deliver(self._curve.se)

    def predict(self, new: Any, *, offset: Any = None) -> Array:
        """Return the prediction for each row of `new`, or NaN where a value is missing."""
        predictor = prediction.Predictor(
            np.zeros(self._path.shape[1] + 1), self._path[self._chosen], 0.0
        )
        return prediction.predict(
            self._origin.new_design(new, offset), predictor, lambda _, mean, se: (mean,), 1
        )[0]

    def table(self) -> "pd.DataFrame":
        return frame({"coef": self._path[self._chosen]}, self.names)

    def _summary(self, title: str, facts: list[tuple[str, str]]) -> Summary:
        coef, names = self._path[self._chosen], self.names
        shown = np.flatnonzero(coef)
        notes = self._row_notes(self.nobs)
        if len(shown) < len(coef):
            notes.append(f"{numbers.count(len(coef) - len(shown), 'coefficient')} of 0 not shown.")
        if self._curve:
            error, se = (numbers.number(each[self._chosen]) for each in self._curve)
            rule = (
                "the minimum" if self._rule == "min" else "within one standard error of the minimum"
            )
            facts = [*facts, ("Cross-validated error", f"{error} (standard error {se}), {rule}")]
        return Summary(
            f"{title} of {self._origin.columns.response}",
            [numbers.count(self.nobs, "row")],
            [names[j] for j in shown],
            {"Estimate": [numbers.number(value, 5) for value in coef[shown]]},
            facts,
            notes,
        )

    def _plot(self, along: Array, label: str, *, logarithmic: bool) -> Any:
        first = int(self._origin.columns.intercept)
        return paths.coefficient_path(
            paths.Axis(along, label, logarithmic),
            self.names[first:],
            self._path[:, first:],
            self._curve,
            self._chosen,
        )

    def _record(self) -> Record:
        mean, se = self._curve or (None, None)
        return {
            "design": self._origin.record(), "nobs": self.nobs, "path": self._path,
            "chosen": self._chosen, "cv_mean": mean, "cv_se": se, "rule": self._rule,
        }  # fmt: skip

    @staticmethod
    def _read_shared(record: Record) -> Shared:
        origin = Origin.read(record["design"])
        path = array(record, "path", None, len(origin.columns.names))
        chosen = count(record, "chosen")
        if chosen >= len(path) or record["rule"] not in RULES:
            raise ValueError("its choice is not on its path.")
        mean = optional_array(record, "cv_mean", len(path))
        curve = None if mean is None else Curve(mean, array(record, "cv_se", len(path)))
        return origin, count(record, "nobs"), path, chosen, curve, record["rule"]
