"""Results whose coefficients have a covariance, and so standard errors, tests and intervals."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpureg.backend import tails
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, namespace, to_host
from gpureg.data.design.splits import FoldChoice, choose_folds, is_one_out
from gpureg.data.tables.frames import shared_index
from gpureg.errors import DataError, check_choice, listed, warn
from gpureg.formula.terms import unknown_name
from gpureg.inference import anova, coefficients, hypotheses, prediction
from gpureg.inference.coefficients import Covariance
from gpureg.inference.collinearity import collinearity_notes, inflation
from gpureg.inference.hypotheses import Test
from gpureg.inference.influence import MEASURES, influence_measures
from gpureg.inference.points import diagnostic_points
from gpureg.inference.residuals import FittedRows
from gpureg.inference.restrictions import restrictions
from gpureg.inference.sandwich import CovarianceChoice, choose_covariance, estimate_covariance
from gpureg.linalg.condition import condition_number
from gpureg.linalg.solve import Solution
from gpureg.models import records
from gpureg.models.effects import effect_of
from gpureg.models.result import Origin, Result, on_device
from gpureg.report import numbers, plots
from gpureg.report.tables import Influence, frame
from gpureg.search.crossvalidation import Curve
from gpureg.storage.archive import Record, count

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class WaldFit(Result):
    _solution: Solution
    nobs: int
    _covariance: Covariance

    def _rows(self) -> FittedRows:
        raise NotImplementedError

    @property
    def _sigma(self) -> Array:
        """The scale of the errors."""
        raise NotImplementedError

    @property
    def _df_tests(self) -> float:
        """The degrees of freedom of the t distribution for tests and intervals."""
        return self._covariance.df or self.df_resid

    @property
    def cov(self) -> str:
        """The covariance in use: "classical", "HC0" to "HC3", "HAC" or "cluster"."""
        return self._covariance.name

    @property
    def rank(self) -> int:
        if self._solution.dependence is None:
            return len(self._origin.columns.names)
        return len(self._origin.columns.names) - len(self.aliased)

    @property
    def df_model(self) -> int:
        return self.rank - self._origin.columns.intercept

    @property
    def df_resid(self) -> int:
        return self.nobs - self.rank

    @property
    def aliased(self) -> list[str]:
        """The columns that depend on earlier ones, and so have no estimate."""
        if self._solution.dependence is None:
            return []
        with self._origin.active():
            flags = to_host(self._solution.aliased)
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]

    @cached_property
    @on_device
    def condition_number(self) -> float:
        """The 2-norm condition number of the kept predictors, centred and scaled alike."""
        return condition_number(self._solution)

    @cached_property
    @on_device
    def _estimates(self) -> tuple[Array, Array, Array]:
        coef = coefficients.blank_aliased(self._solution, self._solution.coef)
        se = coefficients.standard_errors(self._solution, self._sigma, self._covariance)
        return coef, se, coefficients.t_statistics(coef, se)

    @property
    def coef(self) -> Array:
        return self._origin.deliver(self._estimates[0])

    @property
    def se(self) -> Array:
        return self._origin.deliver(self._estimates[1])

    @property
    def tvalues(self) -> Array:
        return self._origin.deliver(self._estimates[2])

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values. They underflow to 0 below about 1e-308: see `log10_pvalues`."""
        return self._origin.deliver(tails.t_two_sided(self._estimates[2], self._df_tests))

    @property
    @on_device
    def log10_pvalues(self) -> Array:
        return self._origin.deliver(tails.log10_t_two_sided(self._estimates[2], self._df_tests))

    @cached_property
    @on_device
    def _vcov(self) -> Array:
        return coefficients.covariance_matrix(self._solution, self._sigma, self._covariance)

    @property
    def vcov(self) -> Array:
        return self._origin.deliver(self._vcov)

    @on_device
    def conf_int(self, level: float = 0.95) -> Array:
        """Return the lower and upper limit for each coefficient, with shape (k, 2)."""
        coef, se, _ = self._estimates
        margin = self._critical(level) * se
        return self._origin.deliver(namespace(coef).stack([coef - margin, coef + margin], axis=1))

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the columns coef, se, t, p, lower and upper, with a row for each name."""
        return frame(self._table_columns(level), self.names)

    def _table_columns(self, level: float) -> dict[str, Array]:
        limits = to_host(self.conf_int(level))
        values = map(to_host, (*self._estimates, self.pvalues, limits[:, 0], limits[:, 1]))
        return dict(zip(("coef", "se", "t", "p", "lower", "upper"), values, strict=True))

    def _critical(self, level: float) -> float:
        coefficients.check_level(level)
        return tails.t_critical(level, self._df_tests)

    def _summary_table(self, level: float, statistic: str) -> dict[str, list[str]]:
        columns, tail = self._table_columns(level), 50 * (1 - level)
        return {
            "Estimate": [numbers.number(value, 5) for value in columns["coef"]],
            "Std. error": [numbers.number(value) for value in columns["se"]],
            f"{tail:g}%": [numbers.number(value) for value in columns["lower"]],
            f"{100 - tail:g}%": [numbers.number(value) for value in columns["upper"]],
            statistic: [numbers.fixed(value) for value in columns["t"]],
            "p": [numbers.probability(value) for value in columns["p"]],
            "": [numbers.stars(value) for value in columns["p"]],
        }

    def with_cov(
        self, cov: str | None = None, cluster: Any = None, lags: int | None = None
    ) -> Self:
        """Return the same fit with another covariance. All but the classical one reread the rows.

        `cluster` is labels, a column name, or a list of two of these. `lags` belongs to "HAC".
        """
        return self._under(choose_covariance(cov, cluster, lags), reopen=True)

    def _with(self, covariance: Covariance) -> Self:
        return replace(self, _covariance=covariance)

    @on_device
    def _under(self, choice: CovarianceChoice, *, reopen: bool) -> Self:
        if choice.name == "classical":
            return self._with(coefficients.CLASSICAL)
        rows = self._rows_with(choice.groups if reopen else ())
        fit = self._with(estimate_covariance(rows, choice))
        for note in fit._covariance.notes:
            warn(note)
        return fit

    def _rows_with(self, groups: tuple[tuple[str, Any], ...]) -> FittedRows:
        """Return the fitted rows with labels beside them, given as in `RowOptions`."""
        rows = self._rows()
        if not groups:
            return rows
        option = groups[0][0]
        if rows.design.reopen is None:
            raise DataError(
                f"A member of a batch takes no labels for {option}. Fit it by itself with ols."
            )
        for _, labels in groups:
            shared_index({option: labels}, rows.design.index)
        design = rows.design.reopen(groups)._replace(fingerprint=rows.design.fingerprint)
        rows = replace(rows, design=design if rows.design.missing else design.screened())
        if (
            rows.design.reduce(Pass(lambda block: block.n_rows, row_cells=0, streaming=True))
            != rows.n_kept
        ):
            remedy = " Pass cluster= when fitting, so that rows without a label are dropped."
            raise DataError(
                f"{option} is missing in rows that were fitted, or the data has changed."
                + remedy * (option == "cluster")
            )
        return rows

    @on_device
    def cross_validate(self, cv: Any = 10, seed: int = 0) -> "pd.DataFrame":
        """Return the mean error on rows that the model was not fitted to, and its standard error.

        `cv` is a number of folds, a label for each row, a column name, or "loo" to leave one out.
        """
        folds = None if is_one_out(cv) else choose_folds(cv, seed)
        rows = self._rows_with(folds.groups if folds else ())
        rows.check()
        names, curve = self._held_out_errors(rows, folds)
        return frame({"mean": curve.mean[: len(names)], "se": curve.se[: len(names)]}, names)

    def _held_out_errors(
        self, rows: FittedRows, folds: FoldChoice | None
    ) -> tuple[list[str], Curve]:
        raise NotImplementedError

    @on_device
    def test(self, hypothesis: Any, values: Any = None) -> Test:
        """Test restrictions under the fit's covariance.

        Give text such as "Income = 0, Age = 2 * Price", the name of a term, or R and q for R b = q.
        """
        aliased = to_host(self._solution.aliased)
        matrix, values = restrictions(hypothesis, values, self._origin.columns, aliased)
        return self._wald(*hypotheses.restricted(self._solution, matrix, values))

    def _wald(self, distances: Array, directions: Array) -> Test:
        statistic = hypotheses.chi_squared(
            distances, directions, float(self._sigma), self._covariance
        )
        return Test.of(statistic, directions.shape[1], self._df_tests)

    def _comparisons(self, kind: int) -> list[anova.Comparison]:
        check_choice("type", kind, (1, 2, 3))
        return list(
            anova.comparisons(self._solution, self._origin.columns, self._origin.encoding, kind)
        )

    @on_device
    def vif(self) -> "pd.DataFrame":
        """Return each term's generalised variance inflation factor, and gvif^(1 / (2 df))."""
        terms = self._origin.columns.terms
        logs = inflation(self._solution, self._origin.columns)
        df = np.array([len(t.columns) for t in terms])
        columns = {"gvif": np.exp(logs), "df": df, "gvif_adj": np.exp(logs / (2 * df))}
        return frame(columns, [term.name for term in terms])

    @on_device
    def influence(self) -> Influence:
        """Return each row's leverage and its effect on the fit, from one pass."""
        rows = self._rows()
        vectors = rows.whitened().map_rows(influence_measures(rows), len(MEASURES))
        return Influence(*vectors, _index=rows.design.index)

    @cached_property
    @on_device
    def _predictor(self) -> prediction.Predictor:
        return prediction.predictor_of(self._solution, self.nobs)

    def _predictor_with_errors(self) -> prediction.Predictor:
        spread = prediction.whitening(self._solution)
        return replace(
            self._predictor, spread=spread, sigma=float(self._sigma), covariance=self._covariance
        )

    @on_device
    def plot(self) -> Any:
        """Return the four standard diagnostic panels, with the most notable rows numbered."""
        points, response = diagnostic_points(self._rows()), self._origin.columns.response
        return plots.diagnostics(points, self.nobs, self.rank, response, linear=self.kind == "ols")

    def plot_coef(self, names: list[str] | None = None, level: float = 0.95) -> Any:
        """Return a figure of coefficients and their intervals, by default of the slopes."""
        every = {name: j for j, name in enumerate(self.names)}
        names = [names] if isinstance(names, str) else names
        names = names or self.names[self._origin.columns.intercept :] or self.names
        for name in set(names) - set(every):
            raise DataError(unknown_name(str(name), every, "The model"))
        chosen = [every[name] for name in names]
        return plots.coefficients(
            names, to_host(self.coef)[chosen], to_host(self.conf_int(level))[chosen], level
        )

    @on_device
    def plot_effect(self, name: str, level: float = 0.95) -> Any:
        """Return a figure of the predictions along one input, the others at typical values."""
        return plots.effect(effect_of(self, name, level))

    def _about(self) -> list[str]:
        about = [f"{numbers.count(self.nobs, 'row')}, {self._covariance.description}"]
        if self._covariance.df is not None and self._df_tests == self._covariance.df:
            about.append(
                f"Tests and intervals use t with {self._covariance.df:,} degrees of freedom"
            )
        return about

    @on_device
    def _notes(self) -> list[str]:
        origin = self._origin
        # Under separation, a few rows have all the weight and make any columns look collinear.
        settled = not getattr(self, "separated", None)
        collinear = collinearity_notes(self._solution, origin.columns, origin.encoding) * settled
        return [*self._row_notes(self.nobs), *self._warnings(), *self._covariance.notes, *collinear]

    def _warnings(self) -> list[str]:
        return self._aliased_notes()

    def _record(self) -> Record:
        return {
            "design": self._origin.record(),
            "solution": records.solution_record(self._solution),
            "nobs": self.nobs,
            "covariance": records.covariance_record(self._covariance),
        }

    @staticmethod
    def _read_shared(record: Record, least_df: int = 1) -> tuple[Origin, Solution, int, Covariance]:
        origin = Origin.read(record["design"])
        solution = records.read_solution(record["solution"], origin.columns)
        nobs = count(record, "nobs", solution.rank + least_df)
        return origin, solution, nobs, records.read_covariance(record["covariance"], origin.columns)

    def _aliased_notes(self) -> list[str]:
        if self._solution.dependence is None:
            return []
        return [
            f"No estimate for {listed(self.aliased)}: aliased, that is constant or a linear "
            "combination of earlier columns."
        ]
