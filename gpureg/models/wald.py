"""Results whose coefficients have a covariance, and so standard errors, tests and intervals."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gpureg.backend import tails
from gpureg.backend.place import Array, namespace, to_host
from gpureg.errors import listed
from gpureg.inference import coefficients
from gpureg.linalg.condition import condition_number
from gpureg.linalg.solve import Solution
from gpureg.models.result import Result, on_device
from gpureg.report import numbers
from gpureg.report.tables import frame

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class WaldFit(Result):
    _solution: Solution
    nobs: int

    @property
    def _sigma(self) -> Array:
        """The scale of the errors."""
        raise NotImplementedError

    @property
    def _df_tests(self) -> float:
        """The degrees of freedom of the t distribution for tests and intervals."""
        return self.df_resid

    @property
    def rank(self) -> int:
        return int(self._solution.rank)

    @property
    def df_model(self) -> int:
        return self.rank - self._origin.columns.intercept

    @property
    def df_resid(self) -> int:
        return self.nobs - self.rank

    @property
    def aliased(self) -> list[str]:
        """The columns that depend on earlier ones, and so have no estimate."""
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
        se = coefficients.standard_errors(self._solution, self._sigma)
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
        return coefficients.covariance_matrix(self._solution, self._sigma)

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

    def _row_notes(self) -> list[str]:
        notes = []
        if self.n_dropped:
            notes.append(f"{numbers.count(self.n_dropped, 'row')} with missing values left out.")
        if unweighted := self._origin.n_rows - self.n_dropped - self.nobs:
            notes.append(f"{numbers.count(unweighted, 'row')} of weight 0 left out.")
        if self._origin.encoding and (dated := sorted(self._origin.encoding.dated)):
            notes.append(
                f"Dates and times are in days (dates since 1970-01-01 UTC): "
                f"{listed([name.lstrip(chr(0)) for name in dated])}."
            )
        return notes

    def _aliased_notes(self) -> list[str]:
        if self._solution.dependence is None:
            return []
        return [
            f"No estimate for {listed(self.aliased)}: aliased, that is constant or a linear "
            "combination of earlier columns."
        ]
