"""P-values adjusted for having made many tests. Each column is one family, and NaN is no test."""

import math
from collections.abc import Callable
from typing import Literal, get_args

import numpy as np

from gpureg.backend import tails
from gpureg.backend.place import Array
from gpureg.inference.studentised_range import range_critical, range_upper

Adjustment = Literal["tukey", "bonferroni", "sidak", "scheffe", "holm", "hochberg", "fdr", "none"]
ADJUSTMENTS = get_args(Adjustment)


def _in_order(p: Array, adjust: Callable[[Array, Array, Array], Array]) -> Array:
    order, result = np.argsort(p, axis=0), np.empty_like(p)
    ranks, count = np.arange(1, len(p) + 1)[:, None], np.count_nonzero(~np.isnan(p), axis=0)
    np.put_along_axis(
        result, order, adjust(np.take_along_axis(p, order, axis=0), ranks, count), axis=0
    )
    return np.minimum(result, 1.0)


def holm(p: Array) -> Array:
    """Control the chance of any false rejection."""
    return _in_order(
        p, lambda p, ranks, count: np.maximum.accumulate(p * (count + 1 - ranks), axis=0)
    )


def benjamini_hochberg(p: Array) -> Array:
    """Control the expected share of rejections that are false."""
    return _in_order(
        p, lambda p, ranks, count: np.fmin.accumulate((p * count / ranks)[::-1], axis=0)[::-1]
    )


def hochberg(p: Array) -> Array:
    """Control the chance of any false rejection, among tests that are not negatively dependent."""
    return _in_order(
        p, lambda p, ranks, count: np.fmin.accumulate((p * (count + 1 - ranks))[::-1], axis=0)[::-1]
    )


def adjusted_pairs(
    t: Array, df: Array, n_means: int, level: float, adjustment: Adjustment
) -> tuple[Array, Array]:
    """Return the p-values and the critical values for the differences among `n_means` means.

    The stepwise methods have no intervals of their own, and get Bonferroni's. As in emmeans, a
    difference that is not determined still counts among the tests.
    """
    p, n_tests = tails.t_two_sided(t, df), len(t)

    def by_df(critical: Callable[[float], float]) -> Array:
        distinct, which = np.unique(df, return_inverse=True)
        return np.array([critical(float(each)) for each in distinct])[which]

    if adjustment == "none" or n_tests < 2:
        return p, by_df(lambda df: tails.t_critical(level, df))
    if adjustment == "tukey":
        ranges = zip((math.sqrt(2) * np.abs(t)).tolist(), df.tolist(), strict=True)
        p = np.array([range_upper(q, n_means, own) for q, own in ranges])
        return p, by_df(lambda df: range_critical(level, n_means, df) / math.sqrt(2))
    if adjustment == "scheffe":
        rank = n_means - 1
        pairs = zip((t * t / rank).tolist(), df.tolist(), strict=True)
        p = np.array([tails.f_upper(f, rank, own) for f, own in pairs])
        return p, by_df(lambda df: math.sqrt(rank * _f_critical(level, rank, df)))
    if adjustment == "sidak":
        with np.errstate(divide="ignore"):
            p = -np.expm1(n_tests * np.log1p(-p))
        return p, by_df(lambda df: tails.t_critical(level ** (1 / n_tests), df))
    stepwise = {"holm": holm, "hochberg": hochberg, "fdr": benjamini_hochberg}.get(adjustment)
    whole = np.nan_to_num(p, nan=1.0)
    whole = stepwise(whole[:, None])[:, 0] if stepwise else np.minimum(n_tests * whole, 1.0)
    p = np.where(np.isnan(p), p, whole)
    return p, by_df(lambda df: tails.t_critical(1 - (1 - level) / n_tests, df))


def _f_critical(level: float, df_num: int, df_den: float) -> float:
    from scipy import special

    if math.isinf(df_den):
        return special.chdtri(df_num, 1 - level) / df_num
    return special.fdtri(df_num, df_den, level)
