"""Tails and quantiles of the t, F and chi-squared distributions.

There is one value per coefficient or test, never per row, so they are computed on the host and
returned where the statistic lives.
"""

import numpy as np
from scipy import special

from gpureg.backend import cuda
from gpureg.backend.place import Array, place_of, to_host

_SMALLEST_ACCURATE = 1e-290
_FRACTION_TERMS = 40


def t_two_sided(t: Array, df: float | Array) -> Array:
    """Return P(|T| > |t|)."""
    return place_of(t).put(2 * special.stdtr(_on_host(df), -np.abs(to_host(t))))


def t_critical(level: float, df: float) -> float:
    """Return the q for which P(|T| < q) is `level`."""
    return -float(special.stdtrit(df, (1 - level) / 2))


def t_criticals(level: float, df: Array) -> Array:
    """Do as `t_critical` for each of many degrees of freedom, few of which are distinct."""
    distinct, which = np.unique(to_host(df), return_inverse=True)
    return place_of(df).put(-special.stdtrit(distinct, (1 - level) / 2)[which])


def f_upper(f: float | Array, df_num: float | Array, df_den: float | Array) -> Array:
    """Return P(F > f)."""
    if isinstance(df_den, float) and df_den == np.inf:
        return special.chdtrc(df_num, f * df_num)
    tail = special.fdtrc(_on_host(df_num), _on_host(df_den), _on_host(f))
    return tail if isinstance(f, float) else place_of(f).put(np.asarray(tail))


def chi2_upper(statistic: float, df: float) -> float:
    return float(special.chdtrc(df, statistic))


def normal_lower(z: float) -> float:
    return float(special.ndtr(z))


def normal_quantiles(shares: Array) -> Array:
    return special.ndtri(shares)


def log10_t_two_sided(t: Array, df: float | Array) -> Array:
    """Return log10 P(|T| > |t|), which stays finite where the probability underflows."""
    size, df = np.broadcast_arrays(np.abs(to_host(t)), np.asarray(_on_host(df), dtype=float))
    tail = t_two_sided(size, df)
    result = np.log10(np.maximum(tail, _SMALLEST_ACCURATE))
    far = tail < _SMALLEST_ACCURATE
    result[far] = _log_far_tail(size[far], df[far]) / np.log(10)
    return place_of(t).put(result)


def _log_far_tail(t: Array, df: Array) -> Array:
    """Return log I_x(df/2, 1/2) at x = df / (df + t^2), by the continued fraction DLMF 8.17.22."""
    if np.isinf(df).all():
        return special.log_ndtr(-t) + np.log(2)
    a, b = df / 2, 0.5
    log_odds = 2 * np.log(t) - np.log(df)
    log_x, log_rest = -np.logaddexp(0, log_odds), -np.logaddexp(0, -log_odds)
    x = np.exp(log_x)
    fraction = np.ones_like(x)
    for m in range(_FRACTION_TERMS, -1, -1):
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        fraction = 1 + odd / (1 + even / fraction)
    return a * log_x + b * log_rest - np.log(a) - special.betaln(a, b) - np.log(fraction)


def _on_host(value: float | Array) -> Array:
    return value if isinstance(value, (int, float)) else to_host(value)


def log_gamma(values: Array) -> Array:
    """Return log |gamma| of each value, on its own device: there is one for every row."""
    place = place_of(values)
    if place.is_cupy:
        return cuda.log_gamma(values)
    return (
        values.lgamma()
        if hasattr(values, "lgamma")
        else place.put(special.gammaln(to_host(values)))
    )
