"""The choice of a covariance, the coefficients' errors under it, and their t statistics.

Arrays may have batch axes.
"""

from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array, Place, entry, namespace, ratios, row_dots
from gpureg.data.tables.containers import column_names, is_frame
from gpureg.errors import DataError, check_choice, check_count
from gpureg.inference.satterthwaite import Satterthwaite
from gpureg.linalg.solve import Solution

# A robust variance is only rounding below these shares: of the whole, and of its own terms.
_NOISE, _CANCELLED = 1e-16, 1e-13


class Covariance(NamedTuple):
    """With T the solution's root, the covariance is sigma^2 T `middle` T' in the factor's units.

    The middle is that of the whitened design, so it is well conditioned whatever the data. For
    classical errors it is the identity, and None. The variance along the rows of `unknown` cannot
    be estimated. `df` replaces the residual degrees of freedom in tests, unless `satterthwaite`
    gives each test its own.
    """

    name: str = "classical"
    description: str = "classical standard errors"
    middle: Array | None = None
    unknown: Array = None
    df: int | None = None
    notes: tuple[str, ...] = ()
    satterthwaite: Satterthwaite | None = None
    # The ways of clustering, and their labels unless the fit's design was opened with them.
    n_ways: int = 0
    labels: tuple[tuple[str, Any], ...] = ()
    is_along_time: bool = False

    @property
    def least_df(self) -> float | None:
        return self.df if self.satterthwaite is None else self.satterthwaite.least

    def moved(self, place: Place) -> "Covariance":
        if self.middle is None:
            return self
        middle, unknown = (None if each is None else place.put(each) for each in self[2:4])
        return self._replace(middle=middle, unknown=unknown)

    def variances(self, rows: Array) -> Array:
        """Return r `middle` r' for each row r, or NaN where that cannot be estimated."""
        if self.middle is None:
            return row_dots(rows, rows)
        xp, result = namespace(rows), row_dots(rows @ self.middle, rows)
        sizes = xp.abs(xp.linalg.diagonal(self.middle))
        # Sums over clusters may all be noise. Sums of the rows' own squares cannot.
        whole = xp.sum(sizes, axis=-1, keepdims=True) if self.df is None else 1.0
        floors = _NOISE * whole + _CANCELLED * sizes
        result = xp.where(result < ((rows * rows) @ floors[..., None])[..., 0], xp.nan, result)
        return result if self.unknown is None else xp.where(self.touches(rows), xp.nan, result)

    def touches(self, rows: Array) -> Array:
        along = rows @ self.unknown.mT
        return row_dots(along, along) > 1e-14 * row_dots(rows, rows)


CLASSICAL = Covariance()


def blank_aliased(solution: Solution, values: Array) -> Array:
    """Return `values` with NaN for each column that is aliased, or withheld because of one."""
    if solution.dependence is None:
        return values
    xp, withheld = namespace(values), solution.withheld
    blank = solution.aliased if withheld is None else solution.aliased | withheld
    return xp.where(blank, xp.nan, values)


def standard_errors(solution: Solution, sigma: Array, covariance: Covariance = CLASSICAL) -> Array:
    spread = covariance.variances(solution.root) ** 0.5
    return blank_aliased(solution, spread * ratios(sigma, solution.factor.scale[..., :-1]))


def covariance_matrix(solution: Solution, sigma: Array, covariance: Covariance) -> Array:
    xp, root, middle = namespace(solution.root), solution.root, covariance.middle
    units = blank_aliased(solution, ratios(sigma, solution.factor.scale[..., :-1]))
    if middle is not None:
        units = xp.where(xp.isnan(covariance.variances(root)), xp.nan, units)
    product = (root if middle is None else root @ middle) @ root.mT
    return (product + product.mT) / 2 * (units[..., None] * units[..., None, :])


def t_statistics(coef: Array, se: Array) -> Array:
    """Return coef / se, which an exact fit leaves undefined."""
    # 0 / 0 makes the NaN.
    return coef * (se / se) / se


def checked_level(level: float) -> float:
    try:
        valid = 0 < level < 1
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise DataError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    return float(level)


def residual_error(solution: Solution, df_resid: Array) -> Array:
    """Return sqrt(RSS / df)."""
    return solution.residual * entry(solution.factor.scale, -1) / df_resid**0.5


_NAMES = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC", "DK", "cluster", "CR2", "CR3")
CLUSTERED = ("cluster", "CR2", "CR3")
# Each way doubles the intersections, and each of those takes passes over the rows.
_MOST_WAYS = 10


class CovarianceChoice(NamedTuple):
    """The `cov`, `cluster`, `lags` and `time` options, once checked.

    `groups` is as in `RowOptions`, and holds the ways of clustering or else the time.
    """

    name: str
    groups: tuple[tuple[str, Any], ...] = ()
    lags: int | None = None


_DEFAULT = CovarianceChoice("classical")


def choose_covariance(
    cov: str | None, cluster: Any, lags: int | None, time: Any = None
) -> CovarianceChoice:
    if (
        cluster is None
        and lags is None
        and time is None
        and (cov is None or (isinstance(cov, str) and cov == "classical"))
    ):
        return _DEFAULT
    check_choice("cov", "classical" if cov is None else cov, _NAMES)
    for option, value in (("lags", lags), ("time", time)):
        if value is not None and cov not in ("HAC", "DK"):
            raise DataError(f'{option} belongs to cov="HAC" or cov="DK".')
    if lags is not None:
        lags = check_count("lags", lags, 0)
    if cluster is None:
        if cov in CLUSTERED:
            raise DataError(
                "Clustered errors need cluster=, the labels or the name of their column."
            )
        if cov == "DK" and time is None:
            raise DataError(
                "Driscoll-Kraay errors need time=, each row's period or the name of that column."
            )
        return CovarianceChoice(str(cov), () if time is None else (("time", time),), lags)
    if cov not in (None, "classical", "HC1", *CLUSTERED):
        raise DataError(f"Pass either cluster or cov={cov!r}: they are different covariances.")
    name, ways = cov if cov in CLUSTERED else "cluster", cluster_labels(cluster)
    if name != "cluster" and len(ways) > 1:
        raise DataError(f'cov="{name}" takes one way of clustering; got {len(ways)}.')
    return CovarianceChoice(str(name), tuple(("cluster", each) for each in ways))


def cluster_labels(cluster: Any) -> list[Any]:
    """Return the sets of labels that the `cluster` option gives, one for each way."""
    if is_frame(cluster):
        ways = [cluster[name] for name in column_names(cluster)]
    elif hasattr(type(cluster), "ngroup"):
        raise DataError("cluster must hold a label for each row. For a GroupBy, pass its ngroup().")
    elif isinstance(ndim := getattr(cluster, "ndim", 1), int) and ndim == 2:
        ways = [cluster[:, way] for way in range(min(cluster.shape[1], _MOST_WAYS + 1))]
    elif isinstance(cluster, list | tuple) and _lists_ways(cluster):
        ways = list(cluster)
    else:
        ways = [cluster]
    if not 1 <= len(ways) <= _MOST_WAYS:
        raise DataError(
            f"cluster must be one set of labels, a column name, or a list of up to {_MOST_WAYS} "
            "of these."
        )
    return ways


def _lists_ways(entries: list[Any] | tuple[Any, ...]) -> bool:
    """Tell a list of ways from one of labels. Labels repeat, and the names of columns do not."""
    if len(entries) < 3 or np.ndim(entries[0]):
        return True
    if len(entries) > _MOST_WAYS:
        return False
    names = [each for each in entries if isinstance(each, str)]
    return len(set(names)) == len(entries) or any(np.ndim(each) for each in entries)
