"""The degrees of freedom of a fit's tests, which under CR2 differ from one test to another."""

from typing import TYPE_CHECKING

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.errors import warn
from gpureg.inference import hypotheses
from gpureg.inference.adjusted import cr2_joint, cr2_singles
from gpureg.inference.coefficients import Covariance
from gpureg.inference.residuals import FittedRows
from gpureg.inference.satterthwaite import is_affordable
from gpureg.linalg.solve import Solution
from gpureg.models.result import Result

_NO_ROWS = (
    "This CR2 fit is too large to save what gives each test its degrees of freedom, and has no "
    "rows. The test takes the least of any coefficient. Fit again for its own."
)
_FEW_CLUSTERS = 50


class Freedom(Result):
    """The part of `WaldFit` that gives a test its reference distribution."""

    if TYPE_CHECKING:
        _solution: Solution
        _covariance: Covariance

        @property
        def _df_tests(self) -> float: ...
        def _cluster_rows(self) -> FittedRows: ...

    @property
    def _df_coefficients(self) -> Array:
        """One number for all coefficients, or under CR2 an array on the host."""
        own = self._covariance.satterthwaite
        return self._df_tests if own is None else own.coefficients

    def _df_of(self, matrix: Array) -> Array:
        """Return the degrees of freedom for each row's combination of `coef`, on the host."""
        return self._df_along(hypotheses.whitened_combinations(self._solution, matrix))

    def _df_along(self, directions: Array) -> Array:
        """Return the degrees of freedom for each column of whitened `directions`, on the host."""
        own, result = self._covariance.satterthwaite, np.full(directions.shape[1], np.nan)
        if own is None:
            return np.full(len(result), float(self._df_tests))
        directions = to_host(directions)
        sizes = np.abs(directions).max(axis=0)
        known = np.isfinite(sizes) & (sizes > 0)
        directions = directions[:, known] / sizes[known]
        if own.moments is not None:
            result[known] = own.moments.singles(directions)
        elif self._sample.design is None:
            warn(_NO_ROWS)
            result[known] = own.least
        elif known.any():
            result[known] = cr2_singles(*self._cr2_rows(directions))
        return result

    def _test_of(self, statistic: float, directions: Array) -> hypotheses.Test:
        """Return the test of a Wald statistic along orthonormal `directions`."""
        own, size = self._covariance.satterthwaite, directions.shape[1]
        if own is None or not size:
            return hypotheses.Test.of(statistic, size, self._df_tests)
        if np.isnan(statistic):
            freedom = np.nan
        elif own.moments is not None:
            freedom = float(own.moments.along(to_host(directions)[None]).freedom()[0])
        elif not self._has_own_df(size):
            freedom = own.typical
        elif self._sample.design is None:
            warn(_NO_ROWS)
            freedom = own.least
        else:
            freedom = cr2_joint(*self._cr2_rows(to_host(directions)))
        return hypotheses.hotelling(statistic, size, freedom)

    def _cr2_rows(self, directions: Array) -> tuple[FittedRows, Array]:
        """Return the rows from which CR2 was estimated, and `directions` in their coordinates."""
        return self._cluster_rows(), directions

    def _has_own_df(self, n_restrictions: int) -> bool:
        own, df = self._covariance.satterthwaite, self._covariance.df or 0
        return (
            own is None or n_restrictions == 1 or is_affordable(df + 1, own.n_links, n_restrictions)
        )

    def _freedom_lines(self) -> list[str]:
        covariance = self._covariance
        if covariance.satterthwaite is not None:
            return ["Tests and intervals use t with Satterthwaite's degrees of freedom"]
        if covariance.df is None or self._df_tests != covariance.df:
            return []
        return [f"Tests and intervals use t with {covariance.df:,} degrees of freedom"]

    def _freedom_notes(self) -> list[str]:
        covariance, own = self._covariance, self._covariance.satterthwaite
        count = covariance.df + 1 if covariance.df and covariance.n_ways else _FEW_CLUSTERS
        if covariance.name == "cluster" and count < _FEW_CLUSTERS:
            where = ", one way at a time," if covariance.n_ways > 1 else ""
            resampling = "bootstrap" if self.kind.endswith("iv") else "wild_test"
            return [
                f"With only {count} clusters these errors may be too small. Check them"
                f'{where} with cov="CR2" or "CR3", or with {resampling}().'
            ]
        if own is None or own.moments is not None:
            return []
        most = sum(map(self._has_own_df, range(1, len(own.coefficients))))
        return [
            f"A joint test of more than {most:,} restrictions takes approximate degrees of "
            "freedom: the harmonic mean of the coefficients'."
        ]
