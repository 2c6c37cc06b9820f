"""How well a least-squares solution fits, by R's conventions. Arrays may have batch axes."""

import math
from typing import NamedTuple

from gpureg.backend.place import Array, namespace
from gpureg.linalg.solve import Solution


class Goodness(NamedTuple):
    rss: Array
    rsquared: Array
    rsquared_adj: Array
    fvalue: Array
    loglik: Array
    aic: Array
    bic: Array


def variation(solution: Solution) -> tuple[Array, Array]:
    """Return the explained and residual sums of squares. The first is NaN for a constant."""
    explained, unexplained = solution.sums_of_squares
    constant = solution.exact & (explained <= solution.constant_noise**2)
    return namespace(explained).where(constant, math.nan, explained), unexplained


def variance_ratios(
    explained: Array, unexplained: Array, df_model: Array, df_resid: Array
) -> tuple[Array, Array, Array]:
    """Return R-squared, its adjusted form, and F."""
    total, undefined = explained + unexplained, (unexplained == 0) | (df_model == 0)
    fvalue = explained / unexplained * df_resid / df_model
    return (
        explained / total,
        1 - unexplained / total * (df_model + df_resid) / df_resid,
        namespace(total).where(undefined, math.nan, fvalue),
    )


def goodness(solution: Solution, nobs: Array, rank: Array, log_weights: Array) -> Goodness:
    """`nobs` and `rank` are float64 arrays. Without an intercept, R-squared and F are uncentred."""
    xp, df_model = namespace(solution.effects), rank - int(solution.factor.intercept)
    norm = solution.residual * solution.factor.scale[..., -1]
    loglik = xp.where(solution.exact, xp.nan, log_likelihood(norm, nobs, log_weights))
    ratios = variance_ratios(*variation(solution), df_model, nobs - rank)
    # The error variance counts as a parameter.
    return Goodness(norm**2, *ratios, loglik, *information_criteria(loglik, rank + 1, xp.log(nobs)))


def log_likelihood(residual_norm: Array, nobs: Array, log_weights: Array) -> Array:
    """Return the Gaussian log-likelihood at its maximum, given sqrt(RSS)."""
    xp = namespace(residual_norm)
    log_variance = 2 * xp.log(residual_norm) - xp.log(nobs)
    return (log_weights - nobs * (math.log(2 * math.pi) + 1 + log_variance)) / 2


def information_criteria(
    loglik: Array, n_parameters: Array, log_nobs: Array
) -> tuple[Array, Array]:
    """Return AIC and BIC."""
    return 2 * n_parameters - 2 * loglik, log_nobs * n_parameters - 2 * loglik
