"""The bootstrap and the wild cluster test, as methods of a fit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError, listed, warn
from gpureg.inference.coefficients import CLUSTERED, Covariance, checked_level
from gpureg.inference.hypotheses import whitened_combinations
from gpureg.inference.residuals import FittedRows
from gpureg.inference.restrictions import restrictions
from gpureg.inference.wild import Distribution, WildTest, wild_test
from gpureg.linalg.solve import Solution
from gpureg.models.parameters import documented
from gpureg.models.result import EstimationSample, Result, on_device
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import frame
from gpureg.storage.archive import Record, array, count, field

if TYPE_CHECKING:
    import pandas as pd


class Resampling(Result):
    """The part of `WaldFit` that draws other samples."""

    if TYPE_CHECKING:
        _solution: Solution
        _covariance: Covariance

        @property
        def coef(self) -> Array: ...
        def _rows_with(self, groups: tuple[tuple[str, Any], ...]) -> FittedRows: ...

    def _cluster_rows(self) -> FittedRows:
        """Return the fitted rows, whose first labels are any clusters of the covariance."""
        return self._rows_with(self._covariance.labels)

    def _wild_rows(self) -> FittedRows:
        return self._cluster_rows()

    def _bootstrap_rows(self) -> FittedRows:
        return self._cluster_rows()

    def _resampled(self, draws: int, seed: int, *, by_cluster: bool) -> tuple[Array, int]:
        """Return draws whose last columns are the coefficients, and the units in a resample."""
        from gpureg.inference.bootstrap import bootstrap

        return bootstrap(self._bootstrap_rows(), draws, seed, by_cluster=by_cluster)

    def _check_one_way(self, method: str) -> None:
        if (n_ways := self._covariance.n_ways) > 1:
            raise DataError(
                f"{method} draws the clusters of one way, and this fit has {n_ways}. Choose one, "
                f"usually that with the fewest clusters: fit.with_cov(cluster=...).{method}(...)."
            )

    @on_device
    @documented
    def wild_test(
        self,
        hypothesis: Any,
        draws: int = 9999,
        seed: int = 0,
        *,
        values: Any = None,
        level: float = 0.95,
        distribution: Distribution = "rademacher",
    ) -> WildTest:
        """Test restrictions by the wild cluster bootstrap with the null imposed.

        It holds its level with far fewer clusters than a clustered t test does. A generalised
        model is taken as its last weighted least-squares step.

        Parameters
        ----------
        hypothesis : str, or list of str, or array_like, shape (r, k)
            As in `test`. One restriction also gets an interval, by inverting the test.
        draws : int, default 9999
            The number of draws. If that covers all the possible ones, each is made once.
        seed : int, default 0
            Decides the draws.
        values : array_like, shape (r,), optional
            With a matrix, the right-hand sides. By default they are 0.
        {level}
        distribution : {"rademacher", "webb"}, default "rademacher"
            Multiply each cluster's residuals by a sign, or by one of Webb's six numbers, which
            give finer p-values with fewer than about 12 clusters.

        Returns
        -------
        WildTest
            The statistic, its p-value and the interval.

        References
        ----------
        Roodman, MacKinnon, Nielsen and Webb (2019). Fast and wild: bootstrap inference in Stata
        using boottest. Stata Journal 19.

        Examples
        --------
        >>> import gpureg as gr
        >>> x, y = [0, 1, 0, 2, 1, 3, 0, 1, 2, 4, 1, 2], [1, 3, 0, 3, 2, 7, 1, 1, 5, 8, 2, 5]
        >>> found = gr.ols(x, y, cluster=[i // 2 for i in range(12)]).wild_test("x1 = 0")
        >>> found.draws, found.pvalue
        (64, 0.03125)
        """
        if self._covariance.name not in CLUSTERED:
            raise DataError(
                "wild_test needs clusters. Pass cluster= when fitting, or call "
                "with_cov(cluster=...) first."
            )
        self._check_one_way("wild_test")
        aliased = to_host(self._solution.aliased)
        matrix, values = restrictions(hypothesis, values, self._sample.columns, aliased)
        if self._covariance.unknown is not None:
            along = whitened_combinations(self._solution, matrix).mT
            if to_host(self._covariance.touches(along)).any():
                raise DataError(
                    "The hypothesis involves a coefficient that has no standard error, so it has "
                    "no wild test either. The summary says why."
                )
        rows = self._wild_rows()
        # Columns that the rows have beyond the fit's own come first, and are not restricted.
        matrix = np.pad(matrix, [(0, 0), (rows.solution.factor.n_columns - matrix.shape[1], 0)])
        found = wild_test(rows, matrix, values, draws, seed, level, distribution)
        if np.isnan(found.statistic):
            warn("The clusters give these restrictions no variance, so the wild test is NaN.")
        elif np.isinf(found.lower) or np.isinf(found.upper):
            warn(
                f"With {found.draws:,} draws of {found.n_clusters:,} clusters the wild test cannot "
                f"reject at {100 * (1 - found.level):g}%, so its interval is unbounded. "
                + ('Try distribution="webb".' if found.enumerated else "Try more draws.")
            )
        return found

    @on_device
    def bootstrap(self, draws: int = 999, seed: int = 0) -> "Bootstrap":
        """Refit the model to resamples of its rows, or of its clusters if it has them.

        Every draw keeps the levels, knots and breaks of all rows. A seed gives the same draws for
        every kind of input and every device.

        Parameters
        ----------
        draws : int, default 999
            The number of resamples.
        seed : int, default 0
            Decides the resamples.

        Returns
        -------
        Bootstrap
            The coefficients of each draw, with their standard errors and percentile intervals.

        References
        ----------
        Efron and Tibshirani (1993). An Introduction to the Bootstrap, chapters 9 and 13. Chapman
        and Hall.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols("body_mass_g ~ flipper_length_mm", gr.datasets.PENGUINS)
        >>> fit.bootstrap(200).draws.shape
        (200, 2)
        """
        self._check_one_way("bootstrap")
        if self._covariance.name in ("HAC", "DK"):
            raise DataError(
                f'bootstrap takes rows as independent, which cov="{self._covariance.name}" denies. '
                "Call with_cov() to resample rows, or with_cov(cluster=...) for runs of periods."
            )
        by_cluster, coef = bool(self._covariance.n_ways), np.array(to_host(self.coef))
        if not len(coef):
            raise DataError("The model has only absorbed effects, so no coefficient to resample.")
        found, n_units = self._resampled(draws, seed, by_cluster=by_cluster)
        found = np.where(np.isnan(coef), np.nan, found[:, -len(coef) :])
        unit = "cluster" if by_cluster else "row"
        result = Bootstrap(self._sample.without_rows(), coef, found, unit, n_units)
        for note in result._notes():
            warn(note)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Result, kind="bootstrap"):
    """A fit's coefficients in resamples of its rows or clusters, from its `bootstrap`.

    Attributes
    ----------
    unit : {"row", "cluster"}
        What was resampled.
    n_units : int
        How many of them each resample has.
    """

    _coef: Array
    _draws: Array
    unit: str
    n_units: int

    _statistics = ("unit", "n_units")

    @property
    def coef(self) -> Array:
        """The coefficients of the fit itself, with shape (k,)."""
        return self._sample.deliver(self._coef)

    @property
    def draws(self) -> Array:
        """The coefficients, with shape (draws, k), and NaN where a resample determines none."""
        return self._sample.deliver(self._draws)

    def _columns(self) -> list[Array]:
        return [column[~np.isnan(column)] for column in self._draws.T]

    @property
    def se(self) -> Array:
        """The standard deviation of each coefficient over the draws that have it."""
        # The squares of very large or small coefficients would leave the range of float64.
        spreads = [
            np.hypot.reduce(own - own.mean()) / (len(own) - 1) ** 0.5 if len(own) > 1 else np.nan
            for own in self._columns()
        ]
        return self._sample.deliver(np.array(spreads))

    @documented
    def conf_int(self, level: float = 0.95) -> Array:
        """Return the percentile interval of each coefficient.

        Parameters
        ----------
        {level}

        Returns
        -------
        array, shape (k, 2)
            The lower and the upper quantiles of the draws, with linear interpolation.
        """
        tail = (1 - checked_level(level)) / 2
        limits = [
            np.quantile(own, [tail, 1 - tail]) if len(own) > 1 else [np.nan] * 2
            for own in self._columns()
        ]
        return self._sample.deliver(np.array(limits))

    def _table_columns(self, level: float) -> dict[str, Array]:
        lower, upper = to_host(self.conf_int(level)).T
        return {"coef": self._coef, "se": to_host(self.se), "lower": lower, "upper": upper}

    @documented
    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the coefficients with their bootstrap errors and intervals.

        Parameters
        ----------
        {level}

        Returns
        -------
        pandas.DataFrame
            The columns coef, se, lower and upper, with a row for each of `names`.
        """
        return frame(self._table_columns(level), self.names)

    @documented
    def summary(self, level: float = 0.95) -> Summary:
        """Return a report that prints as text and renders in a notebook.

        Parameters
        ----------
        {level}
        """
        columns, tail = self._table_columns(level).values(), 50 * (1 - float(level))
        titles = "Estimate", "Std. error", f"{tail:g}%", f"{100 - tail:g}%"
        table = {
            title: [numbers.number(value, 5 if title == "Estimate" else 4) for value in column]
            for title, column in zip(titles, columns, strict=True)
        }
        title = f"Bootstrap of the regression of {self._sample.columns.response}"
        about = f"{len(self._draws):,} resamples of {numbers.count(self.n_units, self.unit)}"
        return Summary(
            title, [f"{about}, percentile intervals"], self.names, table, [], self._notes()
        )

    def _notes(self) -> list[str]:
        is_lost = np.isnan(self._draws) & ~np.isnan(self._coef)
        if not is_lost.any():
            return []
        names = [self.names[at] for at in np.flatnonzero(is_lost.any(axis=0))]
        return [
            f"{is_lost.any(axis=1).sum():,} of {len(is_lost):,} resamples give no estimate for "
            f"some of {listed(names)}, as when they lack a level or are separated. Those draws "
            "are NaN, and the errors and intervals come from the others."
        ]

    def _record(self) -> Record:
        own = {"coef": self._coef, "draws": self._draws, "unit": self.unit, "n_units": self.n_units}
        return {"design": self._sample.record(), **own}

    @classmethod
    def _read(cls, record: Record) -> "Bootstrap":
        sample = EstimationSample.read(record["design"])
        size = len(sample.columns.names)
        arrays = array(record, "coef", size), array(record, "draws", None, size)
        return cls(sample, *arrays, field(record, "unit", str), count(record, "n_units", 1))
