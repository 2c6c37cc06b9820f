"""The result of two-stage least squares, with its first stages and its tests."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.errors import DataError, listed
from gpureg.inference import hypotheses
from gpureg.inference.bootstrap import resampled_grams
from gpureg.inference.coefficients import CovarianceChoice
from gpureg.inference.goodness import Goodness
from gpureg.inference.hypotheses import Test
from gpureg.inference.residuals import FittedRows
from gpureg.inference.two_stage import Stages
from gpureg.linalg.climb import least_squares
from gpureg.linalg.moments import first_pass
from gpureg.models.absorbed import by_row_number
from gpureg.models.absorbed_linear import AbsorbedFit
from gpureg.models.linear import LinearFit
from gpureg.models.parameters import documented
from gpureg.models.result import on_device
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import frame_of_rows
from gpureg.storage import archive

if TYPE_CHECKING:
    import pandas as pd

# Staiger and Stock's rule of thumb for the first stage's F.
_WEAK = 10


class Instruments(NamedTuple):
    """The first stages have `n_exogenous` columns before their `n_excluded` useful instruments.

    Once the rows are dropped `stages` is None, and `tests` has what was found from them.
    """

    first: dict[str, LinearFit]
    n_exogenous: int
    n_excluded: int
    stages: Stages | None
    choice: CovarianceChoice = CovarianceChoice("classical")
    reopen: bool = False
    tests: Array | None = None


def _refusal(what: str) -> DataError:
    return DataError(f"{what} is not available for two-stage least squares.")


@dataclass(frozen=True, eq=False, repr=False)
class InstrumentedFit(LinearFit, kind="iv"):
    """A fit from `iv`. Its residuals and predictions use the endogenous regressors themselves.

    `rsquared` may be negative, `fvalue` is a Wald statistic, and there is no likelihood.
    """

    _instruments: Instruments = field(default=None, kw_only=True)  # type: ignore[assignment]
    # The weighted norm of the response, about its mean if there is an intercept.
    _total: float = field(default=math.nan, kw_only=True)

    @property
    def first_stage(self) -> dict[str, LinearFit]:
        """For each endogenous column, its fit on the exogenous ones and the instruments."""
        return dict(self._instruments.first)

    @cached_property
    def _goodness(self) -> Goodness:
        found = super()._goodness._replace(loglik=math.nan, aic=math.nan, bic=math.nan)
        if self.absorbed:
            return found
        left = found.rss / self._total**2 if self._total else math.nan
        adjusted = 1 - left * (self.df_model + self.df_resid) / self.df_resid
        return found._replace(rsquared=1 - left, rsquared_adj=adjusted)

    @property
    def _stages(self) -> Stages:
        self._sample.rows()
        assert self._instruments.stages is not None
        return self._instruments.stages

    def _input_rows(self) -> Design:
        if self.absorbed:
            return super()._input_rows()
        self._rows().check()
        return self._stages.regressors

    @on_device
    def _under(self, choice: CovarianceChoice, *, reopen: bool) -> Self:
        fit, known = super()._under(choice, reopen=reopen), self._instruments
        first = {name: each._under(choice, reopen=reopen) for name, each in known.first.items()}
        return replace(
            fit, _instruments=known._replace(first=first, choice=choice, reopen=reopen, tests=None)
        )

    def _with_leverage(self, rows: FittedRows) -> FittedRows:
        """A row's leverage is that of its own regressors on its fitted ones, as in AER."""
        rows, stages = super()._with_leverage(rows), self._stages
        own, effects = by_row_number(stages.extra_spreads(self._solution)), rows.other_spread
        return replace(
            rows, other_spread=lambda block: own(block) + (effects(block) if effects else 0.0)
        )

    def _wild_rows(self) -> NoReturn:
        raise DataError(
            "The wild test is not available for two-stage least squares. Use bootstrap(), or "
            "test the instruments in an ols of the response less the effect under the null."
        )

    def _resampled(self, draws: int, seed: int, *, by_cluster: bool) -> tuple[Array, int]:
        """Fit both stages again in each draw."""
        self._rows().check()
        stages = self._stages
        rows = self._like_first_stage(stages.whole)._bootstrap_rows()
        grams, n_units = resampled_grams(rows, draws, seed, by_cluster=by_cluster)
        found = np.concatenate([stages.resampled(each, rows.solution) for each in grams])
        return np.where(to_host(self._solution.aliased), np.nan, found), n_units

    def _first_tests(self) -> dict[str, Test]:
        known = self._instruments
        return {
            name: _test_from(fit, known.n_exogenous)
            if fit.rse
            else Test.of(math.inf, known.n_excluded, fit.df_resid)
            for name, fit in known.first.items()
        }

    @cached_property
    @on_device
    def _row_tests(self) -> Array:
        """The statistic, the degrees of freedom and p of the two tests that read the rows."""
        known = self._instruments
        if known.tests is not None:
            return known.tests
        self._rows().check()
        augmented = self._like_first_stage(self._stages.design(with_residuals=True, own=True))
        hausman = _test_from(augmented._under(known.choice, reopen=known.reopen), len(self.names))
        return np.array([(hausman.statistic, hausman.df_num, hausman.pvalue), self._sargan()])

    def _like_first_stage(self, design: Design) -> LinearFit:
        """Fit another design of the same rows, beside the same effects."""
        design, moments = first_pass(design)
        some, estimate = (
            next(iter(self._instruments.first.values())),
            least_squares(design, moments),
        )
        sample = some._sample._replace(columns=design.columns, encoding=None, design=design)
        return replace(some, _sample=sample, _solution=estimate.solution)

    def _sargan(self) -> tuple[float, float, float]:
        """Return n times the share of the residuals' squares that the instruments explain."""
        df = self._instruments.n_excluded - len(self._instruments.first)
        if not df or not self.rse:
            return math.nan, df, math.nan
        solution = self._like_first_stage(
            self._stages.of_residuals(to_host(self._solution.coef))
        )._solution
        explained, left = map(float, solution.sums_of_squares)
        statistic = self.nobs * explained / (explained + left)
        return statistic, df, Test.of(statistic, df, math.inf).pvalue

    def iv_tests(self) -> "pd.DataFrame":
        """Test the strength of the instruments, the need for them, and their agreement.

        Returns
        -------
        pandas.DataFrame
            The columns statistic, df and p. A row first_stage[name] has the F test of the
            instruments for each endogenous column, and wu_hausman that of the first stages'
            residuals beside the regressors. Both follow the fit's covariance. sargan is a
            chi-squared test of the instruments beyond those that are needed, and assumes equal
            variances.

        References
        ----------
        Staiger and Stock (1997). Instrumental variables regression with weak instruments.
        Econometrica 65.

        Hausman (1978). Specification tests in econometrics. Econometrica 46.

        Sargan (1958). The estimation of economic relationships using instrumental variables.
        Econometrica 26.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.iv("body_mass_g ~ sex | flipper_length_mm ~ species", gr.datasets.PENGUINS)
        >>> fit.iv_tests()["df"].tolist()
        [2, 1, 1]
        """
        first = self._first_tests()
        rows = [(test.statistic, test.df_num, test.pvalue) for test in first.values()]
        rows += [(statistic, int(df), p) for statistic, df, p in self._row_tests.tolist()]
        names = [*(f"first_stage[{name}]" for name in first), "wu_hausman", "sargan"]
        return frame_of_rows(rows, ("statistic", "df", "p"), names)

    def residual_tests(self) -> NoReturn:
        """Raise, since these tests assume exogenous regressors. See `iv_tests`."""
        raise _refusal("residual_tests()")

    def influence(self) -> NoReturn:
        """Raise, since leaving out a row would change the first stages too."""
        raise _refusal("influence()")

    def _held_out_errors(self, rows: Any, folds: Any) -> NoReturn:
        raise _refusal("Cross-validation")

    def _warnings(self) -> list[str]:
        notes = super()._warnings()
        for name, test in self._first_tests().items():
            if test.statistic < _WEAK:
                notes.append(
                    f"The instruments for {name} are weak: the first stage's F is "
                    f"{numbers.number(test.statistic)}, which is below {_WEAK}. The estimates "
                    "may be biased towards those of least squares, and the intervals too short."
                )
        return notes

    @documented
    def summary(self, level: float = 0.95) -> Summary:
        """Return a report that prints as text and renders in a notebook, as the fit itself does.

        Parameters
        ----------
        {level}
        """
        summary, known = super().summary(level), self._instruments
        facts = [fact for fact in summary.facts if fact[0] != "Log-likelihood"]
        for name, test in self._first_tests().items():
            facts.append(
                (
                    f"First-stage F, {name}",
                    f"{numbers.number(test.statistic)}, {numbers.p_equals(test.pvalue)}",
                )
            )
        excluded = next(iter(known.first.values())).names[known.n_exogenous :]
        about = f"{listed(list(known.first))} instrumented by {listed(excluded)}"
        title = summary.title.replace("Linear regression", "Two-stage least squares", 1)
        title = title.replace("linear regression", "two-stage least squares", 1)
        return replace(summary, title=title, about=[*summary.about, about], facts=facts)

    def _record(self) -> archive.Record:
        known, tests = self._instruments, np.full((2, 3), math.nan)
        tests[:, 1] = len(known.first), known.n_excluded - len(known.first)
        # Rows that have changed since the fit do not keep it from being saved.
        with suppress(DataError):
            tests = self._row_tests
        first = [{"kind": fit.kind, **fit._record()} for fit in known.first.values()]
        own = {
            "first_stage": first,
            "n_excluded": known.n_excluded,
            "iv_tests": tests,
            "total": self._total,
        }
        return super()._record() | own

    @classmethod
    def _read(cls, record: archive.Record) -> Self:
        fit = super()._read(record)
        kinds = {LinearFit.kind: LinearFit, AbsorbedFit.kind: AbsorbedFit}
        first = [kinds[each["kind"]]._read(each) for each in record["first_stage"]]
        size = len(fit.names) - len(first)
        if not first or size < 0:
            raise ValueError("its first stages do not fit its columns.")
        known = Instruments(
            dict(zip(fit.names[size:], first, strict=True)), size,
            archive.count(record, "n_excluded", len(first)), None,
            tests=archive.array(record, "iv_tests", 2, 3),
        )  # fmt: skip
        return replace(fit, _instruments=known, _total=archive.field(record, "total", float))


@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedInstrumentedFit(InstrumentedFit, AbsorbedFit, kind="absorbed iv"):
    """A fit from `iv` with absorbed effects. `coef` has no intercept."""


def _test_from(fit: LinearFit, first: int) -> Test:
    """Test that the coefficients from the `first` on are all 0."""
    with fit._sample.active():
        axes = hypotheses.axes(fit._solution, range(first, len(fit.names)))
        return fit._wald(hypotheses.along(fit._solution, axes), axes)
