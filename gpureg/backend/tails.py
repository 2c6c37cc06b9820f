"""Tails and quantiles of the t, F and chi-squared distributions.

There is one value per coefficient or test, never per row, so they are computed on the host and
returned where the statistic lives.
"""

import math
from functools import cache, lru_cache

import numpy as np

from gpureg.backend import cuda
from gpureg.backend.place import HOST, Array, place_of, to_host
from gpureg.backend.special import from_scipy
from gpureg.backend.threads import in_order

_SMALLEST_ACCURATE = 1e-290
_FRACTION_TERMS = 40
# From so many tails on, a series replaces SciPy's function. Within the next two limits, so many
# terms of it leave an error below that of rounding t.
_MANY = 2000
_LEAST_DF, _MOST_LOG, _TERMS = 20, 1.2, 10
_SLAB_CELLS = 1 << 15


def t_two_sided(t: Array, df: float | Array) -> Array:
    """Return P(|T| > |t|)."""
    values, df = to_host(t), _on_host(df)
    if values.size < _MANY or values.ndim != 2 or np.shape(df) != (len(values), 1):
        lower = from_scipy().stdtr(df, -abs(values))
        return lower + lower if values is t else place_of(t).put(lower + lower)
    tails, step = np.empty(values.shape), max(_SLAB_CELLS // values.shape[1], 1)

    def work(start: int, _: object) -> None:
        rows = slice(start, start + step)
        tails[rows] = _rows_of_tails(values[rows], df[rows])

    starts = range(0, len(values), step)
    with HOST.active(), in_order(work, starts, 1, threaded=len(starts) > 1) as results:
        list(results)
    return place_of(t).put(tails)


@cache
def _series() -> Array:
    """Return the matrix that turns powers of 1 / T^2 into the polynomial of `_rows_of_tails`."""
    # The coefficients of (sinh(v / 2) / (v / 2))^(-1/2) in v^2, by Miller's rule for a power.
    inner, outer = [1 / (4**n * math.factorial(2 * n + 1)) for n in range(_TERMS + 1)], [1.0]
    for n in range(1, _TERMS + 1):
        outer.append(sum((j / 2 - n) * inner[j] * outer[n - j] for j in range(1, n + 1)) / n)
    # Gamma(m + 1/2, u) = Gamma(m + 1/2) (erfc(sqrt u) + exp(-u) sum u^(j + 1/2) / Gamma(j + 3/2)),
    # over j < m. The last column has the factors of erfc.
    matrix = np.zeros((_TERMS + 1, 2 * _TERMS + 1))
    for n, coefficient in enumerate(outer):
        matrix[n, -1] = coefficient * math.gamma(2 * n + 0.5)
        matrix[n, : 2 * n] = [matrix[n, -1] / math.gamma(j + 1.5) for j in range(2 * n)]
    return matrix


def _rows_of_tails(t: Array, df: Array) -> Array:
    """Return P(|T| > |t|) for a matrix whose rows each have their `df`, several times as fast.

    With T = df/2 - 1/4 and s = log(1 + t^2 / df), the tail is proportional to the integral from s
    of exp(-T v) (2 sinh(v / 2))^(-1/2). Term by term, that is the normal tail at u = T s plus
    exp(-u) sqrt(u) times a polynomial in u.
    """
    df = df[:1] if (df == df[0]).all() else df
    rate, logs = df / 2 - 0.25, np.log1p(t * t / df)
    terms = np.vander(rate[:, 0] ** -2, _TERMS + 1, increasing=True) @ _series()
    terms = (terms[:, :-1] / terms[:, -1:]).T[..., None]
    exponents = logs * rate
    polynomial = terms[-1] * exponents
    for term in terms[-2:0:-1]:
        polynomial += term
        polynomial *= exponents
    roots = np.sqrt(exponents)
    tails = (from_scipy().erfcx(roots) + roots * (polynomial + terms[0])) * np.exp(-exponents)
    # Past an exponent of 750 the tail underflows, whatever the series says.
    tails[exponents > 750] = 0.0
    beyond = ((logs > _MOST_LOG) & (exponents <= 750)) | (df < _LEAST_DF) | (df == np.inf)
    if beyond.any():
        tails[beyond] = 2 * from_scipy().stdtr(
            np.broadcast_to(df, t.shape)[beyond], -np.abs(t[beyond])
        )
    return np.minimum(tails, 1.0)


def _t_quantile(df: float | Array, tail: float) -> Array:
    """Take a Newton step from SciPy's quantile, which in its older releases has only ten digits."""
    t, nu = from_scipy().stdtrit(df, tail), np.minimum(df, 1e12)
    with np.errstate(all="ignore"):
        density = np.exp(-from_scipy().betaln(nu / 2, 0.5) - (nu + 1) / 2 * np.log1p(t * t / nu))
        step = (from_scipy().stdtr(df, t) - tail) * np.sqrt(nu) / density
    return np.where(np.abs(step) < 1e-6 * np.abs(t), t - step, t)


@lru_cache
def t_critical(level: float, df: float) -> float:
    """Return the q for which P(|T| < q) is `level`."""
    return -float(_t_quantile(df, (1 - level) / 2))


def t_criticals(level: float, df: Array) -> Array:
    """Do as `t_critical` for each of many degrees of freedom, few of which are distinct."""
    distinct, which = np.unique(to_host(df), return_inverse=True)
    return place_of(df).put(-_t_quantile(distinct, (1 - level) / 2)[which])


def f_upper(f: float | Array, df_num: float | Array, df_den: float | Array) -> Array:
    """Return P(F > f)."""
    if isinstance(df_den, float) and df_den == np.inf:
        return from_scipy().chdtrc(df_num, f * df_num)
    tail = from_scipy().fdtrc(_on_host(df_num), _on_host(df_den), _on_host(f))
    return tail if isinstance(f, float) else place_of(f).put(np.asarray(tail))


def chi2_upper(statistic: float, df: float) -> float:
    return float(from_scipy().chdtrc(df, statistic))


def normal_lower(z: float) -> float:
    return float(from_scipy().ndtr(z))


def normal_quantiles(shares: Array) -> Array:
    return from_scipy().ndtri(shares)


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
        return from_scipy().log_ndtr(-t) + np.log(2)
    a, b = df / 2, 0.5
    log_odds = 2 * np.log(t) - np.log(df)
    log_x, log_rest = -np.logaddexp(0, log_odds), -np.logaddexp(0, -log_odds)
    x = np.exp(log_x)
    fraction = np.ones_like(x)
    for m in range(_FRACTION_TERMS, -1, -1):
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        fraction = 1 + odd / (1 + even / fraction)
    return a * log_x + b * log_rest - np.log(a) - from_scipy().betaln(a, b) - np.log(fraction)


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
        else place.put(from_scipy().gammaln(to_host(values)))
    )
