"""Results whose coefficients have a covariance, and so standard errors, tests and intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from gpureg.backend import tails
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, namespace, place_of, to_host
from gpureg.data.tables.frames import shared_index
from gpureg.errors import DataError, check_choice, warn
from gpureg.inference import anova, coefficients, hypotheses, prediction
from gpureg.inference.coefficients import Covariance, CovarianceChoice, choose_covariance
from gpureg.inference.collinearity import aliasing_notes
from gpureg.inference.hypotheses import Test
from gpureg.inference.residuals import FittedRows
from gpureg.inference.restrictions import restrictions
from gpureg.inference.sandwich import estimate_covariance
from gpureg.linalg.solve import Solution
from gpureg.models import records
from gpureg.models.covariance_records import covariance_record, read_covariance
from gpureg.models.diagnostics import Diagnostics
from gpureg.models.freedom import Freedom
from gpureg.models.parameters import Cov, documented
from gpureg.models.questions import Questions
from gpureg.models.resampling import Resampling
from gpureg.models.result import EstimationSample, on_device
from gpureg.report import numbers
from gpureg.report.tables import Interval, frame
from gpureg.storage.archive import Record, count

if TYPE_CHECKING:
    import pandas as pd


class _Estimates(NamedTuple):
    coef: Array
    se: Array
    t: Array


@dataclass(frozen=True, eq=False, repr=False)
class WaldFit(Resampling, Freedom, Questions, Diagnostics):
    """A subclass gives the fitted rows, the scale of the errors and the predictions."""

    _solution: Solution
    nobs: int
    _covariance: Covariance

    def _rows(self) -> FittedRows:
        raise NotImplementedError

    if TYPE_CHECKING:
        # Each subclass has its own options.
        predict_interval: ClassVar[Callable[..., Interval]]

    @property
    def _sigma(self) -> Array:
        """The scale of the errors."""
        raise NotImplementedError

    @property
    def _df_tests(self) -> float:
        """The degrees of freedom of the t distribution for tests and intervals.

        Under CR2 each test has its own, and these are the least of any coefficient.
        """
        return self._covariance.least_df or self.df_resid

    @property
    def cov(self) -> str:
        """The covariance: "classical", "HC0" to "HC3", "HAC", "DK", "cluster", "CR2" or "CR3"."""
        return self._covariance.name

    @property
    def rank(self) -> int:
        """The number of design columns that are not aliased, with the intercept."""
        n_columns = len(self._sample.columns.names)
        return n_columns if self._solution.dependence is None else n_columns - len(self.aliased)

    @property
    def df_model(self) -> int:
        """The model's degrees of freedom: `rank`, less 1 if there is an intercept."""
        return self.rank - self._sample.columns.intercept

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom, `nobs - rank`."""
        return self.nobs - self.rank

    @property
    def aliased(self) -> list[str]:
        """The names of the columns that depend on earlier ones, and so have no estimate."""
        if self._solution.dependence is None:
            return []
        with self._sample.active():
            flags = to_host(self._solution.aliased)
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]

    @property
    def absorbed(self) -> dict[str, int]:
        """The number of levels of each absorbed effect."""
        return {}

    @property
    def n_singletons(self) -> int:
        """The number of rows that were removed because they alone fix an absorbed level."""
        return 0

    @cached_property
    def _estimates(self) -> _Estimates:
        solution = self._solution
        with self._sample.active():
            coef = coefficients.blank_aliased(solution, solution.coef)
            se = coefficients.standard_errors(solution, self._sigma, self._covariance)
            return _Estimates(coef, se, coefficients.t_statistics(coef, se))

    @property
    def coef(self) -> Array:
        """The coefficients, with shape (k,) in the order of `names`. An aliased one is NaN."""
        return self._sample.deliver(self._estimates.coef)

    @property
    def se(self) -> Array:
        """The standard errors of `coef` under the fit's covariance, with shape (k,)."""
        return self._sample.deliver(self._estimates.se)

    @property
    def tvalues(self) -> Array:
        """`coef / se`, with shape (k,). Where tests use the normal distribution, these are z."""
        return self._sample.deliver(self._estimates.t)

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values, with shape (k,). Below 1e-308 they underflow: see `log10_pvalues`."""
        return self._sample.deliver(tails.t_two_sided(self._estimates.t, self._df_coefficients))

    @property
    @on_device
    def log10_pvalues(self) -> Array:
        """The base-10 logarithms of `pvalues`, which stay finite where those underflow."""
        logs = tails.log10_t_two_sided(self._estimates.t, self._df_coefficients)
        return self._sample.deliver(logs)

    @cached_property
    @on_device
    def _vcov(self) -> Array:
        return coefficients.covariance_matrix(self._solution, self._sigma, self._covariance)

    @property
    def vcov(self) -> Array:
        """The covariance matrix of `coef`, with shape (k, k), and NaN for aliased columns."""
        return self._sample.deliver(self._vcov)

    @on_device
    @documented
    def conf_int(self, level: float = 0.95) -> Array:
        """Return the Wald confidence interval of each coefficient.

        Parameters
        ----------
        {level}

        Returns
        -------
        array, shape (k, 2)
            The lower and the upper limits.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> fit.conf_int(0.9)[1].round(3)
        array([1.815, 2.185])
        """
        coef, critical = self._estimates.coef, self._critical(level)
        if (own := self._covariance.satterthwaite) is not None:
            each = [tails.t_critical(level, df) for df in own.coefficients]
            critical = place_of(coef).asarray(each)
        margin = critical * self._estimates.se
        return self._sample.deliver(namespace(coef).stack([coef - margin, coef + margin], axis=1))

    @documented
    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the coefficients with their tests and intervals.

        Parameters
        ----------
        {level}

        Returns
        -------
        pandas.DataFrame
            The columns coef, se, t, p, lower and upper, with a row for each of `names`. Under CR2,
            df follows with Satterthwaite's degrees of freedom.
        """
        return frame(self._table_columns(level), self.names)

    def _table_columns(self, level: float) -> dict[str, Array]:
        limits = to_host(self.conf_int(level))
        values = map(to_host, (*self._estimates, self.pvalues, limits[:, 0], limits[:, 1]))
        columns = dict(zip(("coef", "se", "t", "p", "lower", "upper"), values, strict=True))
        if (own := self._covariance.satterthwaite) is not None:
            columns["df"] = np.where(np.isnan(columns["se"]), np.nan, own.coefficients)
        return columns

    def _critical(self, level: float) -> float:
        df = self._covariance.least_df or self._df_tests
        return tails.t_critical(coefficients.checked_level(level), df)

    def _summary_table(self, level: float, statistic: str) -> dict[str, list[str]]:
        columns, tail = self._table_columns(level), 50 * (1 - float(level))
        freedom = [numbers.fixed(value, 1) for value in columns.get("df", ())]
        return {
            "Estimate": [numbers.number(value, 5) for value in columns["coef"]],
            "Std. error": [numbers.number(value) for value in columns["se"]],
            f"{tail:g}%": [numbers.number(value) for value in columns["lower"]],
            f"{100 - tail:g}%": [numbers.number(value) for value in columns["upper"]],
            statistic: [numbers.fixed(value) for value in columns["t"]],
            **({"df": freedom} if freedom else {}),
            "p": [numbers.probability(value) for value in columns["p"]],
            "": [numbers.stars(value) for value in columns["p"]],
        }

    @documented
    def with_cov(
        self,
        cov: Cov | None = None,
        cluster: Any = None,
        lags: int | None = None,
        *,
        time: Any = None,
    ) -> Self:
        """Return a new fit with the same coefficients and another covariance.

        Its tests, intervals and summary all follow that covariance. Nothing is refitted, but every
        covariance other than the classical one reads the rows again.

        Parameters
        ----------
        {cov, cluster, lags, time}

        References
        ----------
        MacKinnon and White (1985). Some heteroskedasticity-consistent covariance matrix estimators
        with improved finite sample properties. Journal of Econometrics 29.

        Newey and West (1987). A simple, positive semi-definite, heteroskedasticity and
        autocorrelation consistent covariance matrix. Econometrica 55.

        Cameron, Gelbach and Miller (2011). Robust inference with multiway clustering. Journal of
        Business and Economic Statistics 29.

        Pustejovsky and Tipton (2018). Small-sample methods for cluster-robust variance estimation
        and hypothesis testing in fixed effects models. Journal of Business and Economic
        Statistics 36.

        Driscoll and Kraay (1998). Consistent covariance matrix estimation with spatially dependent
        panel data. Review of Economics and Statistics 80.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> fit.with_cov("HC0").se.round(3)
        array([0.084, 0.045])
        """
        choice = choose_covariance(cov, cluster, lags, time)
        if choice.name == "HAC" and time is None and self._covariance.is_along_time:
            warn("Without time=, these errors follow the order of the rows. Pass time= again.")
        return self._under(choice, reopen=True)

    def _with(self, covariance: Covariance) -> Self:
        return replace(self, _covariance=covariance)

    @on_device
    def _under(self, choice: CovarianceChoice, *, reopen: bool) -> Self:
        if choice.name == "classical":
            return self._with(coefficients.CLASSICAL)
        rows = self._rows_with(choice.groups if reopen else ())
        covariance = self._covariance_of(rows, choice)
        if reopen and covariance.n_ways:
            covariance = covariance._replace(labels=choice.groups)
        fit = self._with(covariance)
        for note in fit._covariance.notes:
            warn(note)
        return fit

    def _covariance_of(self, rows: FittedRows, choice: CovarianceChoice) -> Covariance:
        rows = self._with_leverage(rows) if choice.name in ("HC2", "HC3") else rows
        return estimate_covariance(rows, choice)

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
            shared_index({option: labels}, rows.design.row_labels())
        design = rows.design.reopen(groups)._replace(
            is_screened=True, fingerprint=rows.design.fingerprint, n_rows=rows.design.n_rows
        )
        rows = replace(rows, design=design)
        if (
            rows.design.reduce(Pass(lambda block: block.n_rows, row_cells=0, streaming=True))
            != rows.n_kept
        ):
            message = f"{option} is missing in rows that were fitted, or the data has changed."
            if option in ("cluster", "time"):
                message += (
                    f" Pass {option}= when fitting, so that rows without a label are dropped."
                )
            raise DataError(message)
        return rows

    @on_device
    def test(self, hypothesis: Any, values: Any = None) -> Test:
        """Make the Wald test of linear restrictions `R b = q`, under the fit's covariance.

        Parameters
        ----------
        hypothesis : str, or list of str, or array_like, shape (r, k)
            Equations such as "Income = 0, Age = 2 * Price", the name of a term whose coefficients
            are all 0, or the matrix R. The columns of a pandas R are matched by name.
        values : array_like, shape (r,), optional
            With a matrix, q. By default it is 0.

        Returns
        -------
        Test
            The statistic, its degrees of freedom and its p-value.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols("body_mass_g ~ flipper_length_mm + species", gr.datasets.PENGUINS)
        >>> found = fit.test("species")
        >>> round(found.statistic, 2), found.df_num, found.df_resid
        (18.39, 2, 338)
        """
        aliased = to_host(self._solution.aliased)
        matrix, values = restrictions(hypothesis, values, self._sample.columns, aliased)
        return self._wald(*hypotheses.restricted(self._solution, matrix, values))

    def _wald(self, distances: Array, directions: Array) -> Test:
        statistic = hypotheses.chi_squared(
            distances, directions, float(self._sigma), self._covariance
        )
        return self._test_of(statistic, directions)

    def _comparisons(self, kind: int) -> list[anova.Comparison]:
        check_choice("type", kind, (1, 2, 3))
        return list(
            anova.comparisons(self._solution, self._sample.columns, self._sample.encoding, kind)
        )

    @cached_property
    @on_device
    def _predictor(self) -> prediction.Predictor:
        return prediction.predictor_of(self._solution, self.nobs)

    def _predictor_with_errors(self) -> prediction.Predictor:
        spread = prediction.whitening(self._solution)
        # A predictor is sent to Dask's workers, which need neither of these.
        covariance = self._covariance._replace(satterthwaite=None, labels=())
        return self._predictor.with_errors(spread, covariance, float(self._sigma))

    def _about(self) -> list[str]:
        rows = numbers.count(self.nobs, "row")
        return [f"{rows}, {self._covariance.description}", *self._freedom_lines()]

    @on_device
    def _notes(self) -> list[str]:
        notes = [*self._row_notes(self.nobs), *self._warnings(), *self._covariance.notes]
        return [*notes, *self._freedom_notes(), *self._collinearity_notes()]

    def _warnings(self) -> list[str]:
        return self._aliased_notes()

    def _record(self) -> Record:
        return {
            "design": self._sample.record() | self._profiles_record(),
            "solution": records.solution_record(self._solution),
            "nobs": self.nobs,
            "covariance": covariance_record(self._covariance),
        }

    @staticmethod
    def _read_shared(
        record: Record, least_df: int = 1
    ) -> tuple[EstimationSample, Solution, int, Covariance]:
        sample = EstimationSample.read(record["design"])
        solution = records.read_solution(record["solution"], sample.columns)
        nobs = count(record, "nobs", solution.rank + least_df)
        return (
            sample,
            solution,
            nobs,
            read_covariance(record["covariance"], len(sample.columns.names)),
        )

    def _aliased_notes(self) -> list[str]:
        if self._solution.dependence is None:
            return []
        return aliasing_notes(self._solution, self._sample.columns)
