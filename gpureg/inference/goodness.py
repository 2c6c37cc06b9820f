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


def residual_error(solution: Solution, df_resid: Array) -> Array:
    """Return sqrt(RSS / df)."""
    return solution.residual * solution.factor.scale[..., -1] / df_resid**0.5


def goodness(solution: Solution, nobs: Array, rank: Array, log_weights: Array) -> Goodness:
    """`nobs` and `rank` are float64 arrays. Without an intercept, R-squared and F are uncentred."""
    xp, first = namespace(solution.effects), int(solution.factor.intercept)
    effects = solution.effects[..., first:]
    explained, unexplained = xp.vecdot(effects, effects), solution.residual**2
    total = explained + unexplained
    total = xp.where(solution.exact & (total <= solution.noise[..., -1] ** 2), xp.nan, total)
    df_model, df_resid = rank - first, nobs - rank
    undefined = solution.exact | (df_model == 0)
    norm = solution.residual * solution.factor.scale[..., -1]
    loglik = log_likelihood(norm, nobs, log_weights)
    loglik = xp.where(solution.exact, xp.nan, loglik)
    # The error variance counts as a parameter.
    aic, bic = information_criteria(loglik, rank + 1, xp.log(nobs))
    return Goodness(
        rss=norm**2,
        rsquared=explained / total,
        rsquared_adj=1 - unexplained / total * (nobs - first) / df_resid,
        fvalue=xp.where(undefined, xp.nan, explained / unexplained * df_resid / df_model),
        loglik=loglik,
        aic=aic,
        bic=bic,
    )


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
