"""P-values adjusted for having made many tests. Each column is one family, and NaN is no test."""

from collections.abc import Callable

import numpy as np

from gpureg.backend.place import Array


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
