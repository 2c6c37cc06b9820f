"""The coefficients' covariance and their t statistics. Arrays may have batch axes.

With T the solution's root, the covariance is sigma^2 T M T' in the factor's units. The middle M
is the identity for classical errors, and is then passed as None.
"""

from gpureg.backend.place import Array, namespace
from gpureg.errors import DataError
from gpureg.linalg.solve import Solution


def blank_aliased(solution: Solution, values: Array) -> Array:
    """Return `values` with NaN for each aliased column."""
    if solution.dependence is None:
        return values
    xp = namespace(values)
    return xp.where(solution.aliased, xp.nan, values)


def quadratic_forms(rows: Array, middle: Array | None) -> Array:
    """Return r M r' for each row r."""
    return namespace(rows).vecdot(rows if middle is None else rows @ middle, rows)


def standard_errors(solution: Solution, sigma: Array, middle: Array | None = None) -> Array:
    spread = quadratic_forms(solution.root, middle) ** 0.5
    return blank_aliased(solution, spread * (sigma[..., None] / solution.factor.scale[..., :-1]))


def covariance_matrix(solution: Solution, sigma: Array, middle: Array | None = None) -> Array:
    units = blank_aliased(solution, sigma[..., None] / solution.factor.scale[..., :-1])
    root = solution.root
    product = (root if middle is None else root @ middle) @ root.mT
    return (product + product.mT) / 2 * (units[..., None] * units[..., None, :])


def t_statistics(coef: Array, se: Array) -> Array:
    """Return coef / se, which an exact fit leaves undefined."""
    # 0 / 0 makes the NaN.
    return coef * (se / se) / se


def check_level(level: float) -> None:
    try:
        valid = 0 < level < 1
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise DataError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
