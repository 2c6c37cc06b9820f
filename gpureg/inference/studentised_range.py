"""The upper tail and the quantiles of the studentised range, which Tukey's method needs.

The range W of k standard normals exceeds w with the probability

    k * integral of phi(z) (Phi(z)^(k-1) - (Phi(z) - Phi(z - w))^(k-1)) dz,

and the studentised range is W / s, where df s^2 is chi-squared. Both integrands are smooth and
vanish at both ends, so the trapezoid rule converges geometrically. Integrating the tail itself
keeps the digits of small p-values.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from gpureg.backend import tails
from gpureg.backend.place import Array

# The tail of the range is near 1e-290 here, and is taken as 0 beyond.
_WIDEST = 51.5


@lru_cache(maxsize=8)
def _log_range_tail(n_means: int) -> Callable[[Array], Array]:
    from scipy import special
    from scipy.interpolate import make_interp_spline

    widths, step = np.linspace(0, _WIDEST, 1200), 0.08
    z = widths[:, None] / 2 + np.arange(-9, 9, step)
    below = special.log_ndtr(z)
    share = np.exp(special.log_ndtr(z - widths[:, None]) - below)
    with np.errstate(divide="ignore"):
        outside = -np.expm1((n_means - 1) * np.log1p(-np.minimum(share, 1.0)))
    density = np.exp((n_means - 1) * below - z * z / 2) * (n_means / math.sqrt(2 * math.pi))
    spline = make_interp_spline(widths, np.log(step * (density * outside).sum(axis=1)), k=7)
    return lambda w: np.where(w < _WIDEST, spline(np.minimum(w, _WIDEST)), -np.inf)


def range_upper(q: float, n_means: int, df: float) -> float:
    """Return the chance that the studentised range of `n_means` means exceeds `q`."""
    if math.isnan(q) or math.isnan(df):
        return math.nan
    if n_means == 2 or math.isinf(q):
        return float(tails.t_two_sided(np.float64(q / math.sqrt(2)), df))
    log_tail = _log_range_tail(n_means)
    if math.isinf(df):
        return min(float(np.exp(log_tail(np.float64(q)))), 1.0)

    def log_density(log_s: Array) -> Array:
        return df * (log_s - np.expm1(2 * log_s) / 2)

    spread = 1 / math.sqrt(2 * df)
    reach = 10 * spread + 35 / df
    steps = np.arange(-reach, reach, min(spread / 2, 0.025))
    # The tail falls as exp(-w^2 / 4), which moves the integrand's peak below s = 1.
    log_s = steps - math.log(math.hypot(1, q * spread))
    total = np.exp(log_density(log_s) + log_tail(q * np.exp(log_s))).sum()
    return min(float(total / np.exp(log_density(steps)).sum()), 1.0)


def range_critical(level: float, n_means: int, df: float) -> float:
    """Return the value that the studentised range stays below with the probability `level`."""
    from scipy.optimize import brentq

    if math.isnan(df):
        return math.nan
    # Bonferroni's bound over all pairs lies above it.
    most = 1.5 * tails.t_critical(1 - (1 - level) / math.comb(n_means, 2), df)
    return brentq(lambda q: range_upper(q, n_means, df) - (1 - level), 0, most, xtol=1e-13)
