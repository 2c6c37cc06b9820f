"""Wald tests. A hypothesis is a set of orthonormal directions in the whitened design's space."""

import math
from dataclasses import dataclass

import numpy as np

from gpureg.backend import tails
from gpureg.backend.decompose import invert_upper
from gpureg.backend.place import Array, place_of, to_host
from gpureg.errors import DataError
from gpureg.inference import printing
from gpureg.inference.coefficients import Covariance
from gpureg.linalg.solve import Solution

_SINGULAR = 1e-10


@dataclass(frozen=True, repr=False)
class Test(printing.OneRow):
    """An F test or, where `df_resid` is infinite, a chi-squared test. A fit's `test` returns it.

    Attributes
    ----------
    statistic : float
        F or chi-squared. It is NaN if the fit is exact, or if its covariance gives no variance
        for some of the restrictions, as with too few clusters.
    pvalue : float
        The probability of a larger statistic, if the hypothesis holds.
    df_num : int
        The number of independent restrictions.
    df_resid : float
        The degrees of freedom of the denominator. With clusters it is their number less 1. Under
        CR2 the test is Hotelling's, with estimated degrees of freedom (clubSandwich's HTZ).
    """

    __test__ = False

    statistic: float
    pvalue: float
    df_num: int
    df_resid: float

    def _cells(self) -> dict[str, str]:
        statistic, p = printing.number(self.statistic), printing.probability(self.pvalue)
        if math.isinf(self.df_resid):
            return {"Chi-squared": statistic, "df": f"{self.df_num:,}", "p": p}
        df = {"df": f"{self.df_num:,}", "Residual df": printing.degrees(self.df_resid)}
        return {"F": statistic, **df, "p": p}

    @classmethod
    def of(cls, chi_squared: float, df_num: int, df_resid: float) -> "Test":
        """Return the test of a Wald or likelihood-ratio statistic.

        Parameters
        ----------
        chi_squared : float
            The statistic, not yet divided by `df_num`.
        df_num : int
            The number of independent restrictions.
        df_resid : float
            The degrees of freedom of the error variance, or infinity if that is known.
        """
        if not df_num:
            return cls(math.nan, math.nan, 0, df_resid)
        f = chi_squared / df_num
        pvalue = float(tails.f_upper(f, df_num, df_resid))
        return cls(chi_squared if math.isinf(df_resid) else f, pvalue, df_num, df_resid)


def hotelling(statistic: float, df_num: int, freedom: float) -> Test:
    """Return the test of a Wald statistic whose covariance has `freedom` degrees of freedom."""
    df_resid = freedom - df_num + 1
    if not df_resid > 0:
        return Test(math.nan, math.nan, df_num, math.nan)
    return Test.of(statistic * df_resid / freedom, df_num, df_resid)


def chi_squared(distances: Array, directions: Array, sigma: float, covariance: Covariance) -> float:
    """Return the Wald statistic for the `distances` from the hypothesis along `directions`."""
    xp = place_of(distances).xp
    if not sigma or not distances.shape[0]:
        return math.nan
    distances = distances / sigma
    if covariance.middle is None:
        return float(distances @ distances)
    values, vectors = xp.linalg.eigh(directions.mT @ covariance.middle @ directions)
    # With fewer clusters than restrictions, some combination has no estimated variance.
    if not float(values[0]) > _SINGULAR * float(values[-1]):
        return math.nan
    if bool(xp.any(xp.isnan(covariance.variances((directions @ vectors).mT)))):
        return math.nan
    return float(xp.sum((distances @ vectors) ** 2 / values))


def whitened_combinations(solution: Solution, matrix: Array) -> Array:
    """Return a whitened column for each row of `matrix`, which combines the coefficients."""
    place = place_of(solution.root)
    return ((place.put(matrix) / solution.factor.scale[:-1]) @ solution.root).mT


def directions_of(solution: Solution, matrix: Array) -> tuple[Array, Array]:
    """Return Q and U of the QR that whitens the independent restrictions `matrix` on the host."""
    return place_of(solution.root).xp.linalg.qr(whitened_combinations(solution, matrix))


def restricted(solution: Solution, matrix: Array, values: Array) -> tuple[Array, Array]:
    """Return the distances from R b = q, and their directions. Repeats count once."""
    matrix, values = independent(matrix, values)
    if solution.withheld is not None:
        _check_determined(solution, matrix)
    place = place_of(solution.root)
    directions, upper = directions_of(solution, matrix)
    misses = place.put(matrix) @ solution.coef - place.put(values)
    return misses @ invert_upper(upper), directions


def _check_determined(solution: Solution, matrix: Array) -> None:
    """Refuse restrictions that would change with the withheld coefficients' arbitrary values."""
    factor = solution.factor.on_host()
    free = to_host(solution.dependence) / factor.scale[:-1, None]
    free[0] -= factor.centre[:-1] @ free
    free *= to_host(solution.withheld)[:, None]
    free *= np.abs(free) > 1e-8 * np.abs(free).max(axis=0)
    if (np.abs(matrix @ free) > 1e-8 * (np.abs(matrix) @ np.abs(free))).any():
        raise DataError(
            "The hypothesis is about a level that this fit's rows lack. Compare levels that they "
            "have, or test a whole term with anova()."
        )


def independent(matrix: Array, values: Array) -> tuple[Array, Array]:
    """Return the restrictions without those that the others imply."""
    from scipy.linalg import qr

    # Rank is judged on the restrictions as written, with rows and columns of equal size.
    unit = matrix / np.maximum(np.abs(matrix).max(axis=0), 1e-300)
    sizes = np.maximum(np.abs(unit).max(axis=1), 1e-300)
    upper, order = qr((unit / sizes[:, None]).T, mode="r", pivoting=True)
    rank = int((np.abs(np.diagonal(upper)) > 1e-12).sum())
    kept, implied = order[:rank], order[rank:]
    if len(implied):
        targets = values / sizes
        combination = np.linalg.solve(upper[:rank, :rank], upper[:rank, rank:])
        allowed = (
            1e-9 * (np.abs(targets[kept]) @ np.abs(combination))
            + 1e-14 * np.abs(targets[kept]).max()
        )
        if (np.abs(targets[kept] @ combination - targets[implied]) > allowed).any():
            raise DataError("The restrictions contradict each other.")
    return matrix[np.sort(kept)], values[np.sort(kept)]


def along(solution: Solution, directions: Array) -> Array:
    """Return the fit's distances from 0 along directions that do not involve the intercept."""
    return solution.effects @ directions * solution.factor.scale[-1]


def axes(solution: Solution, columns: range) -> Array:
    """Return the directions that the kept ones of `columns` add to all earlier columns."""
    kept = [
        j
        for j, aliased in zip(columns, to_host(solution.aliased)[columns], strict=True)
        if not aliased
    ]
    unit = np.arange(solution.factor.n_columns)[:, None] == np.array(kept, dtype=int)
    return place_of(solution.root).asarray(unit)
