"""Whether one fit's columns are among another's, judged from their factors."""

import numpy as np

from gpureg.backend.place import Array
from gpureg.linalg.factor import Factor

_AGREEMENT = 1e-9


def matching_columns(small: Factor, large: Factor) -> list[int] | None:
    """Return the column of `large` that each of `small`'s is, or None if some has none.

    Names are no guide: x1 may be anything. Columns match when all their cross-products do, with
    the response among them, so the rows and the weights match too.
    """
    small, large = small.on_host(), large.on_host()
    if small.intercept and not large.intercept:
        return None
    # Both are taken about the means if they can be, so that a large mean cannot hide a difference.
    (a, a_scale), (b, b_scale) = (_centred(factor, small.intercept) for factor in (small, large))

    def marks(r: Array, scale: Array, factor: Factor) -> Array:
        means = np.append(1.0, factor.means) if small.intercept else 0 * scale
        return np.stack(
            [np.log(scale), r[:, -1] @ r, np.arcsinh(means * (scale[0] / scale))], axis=1
        )

    own, others = marks(a, a_scale, small), marks(b, b_scale, large)
    gaps = [np.abs(others[:-1] - mark).max(axis=1) for mark in own[:-1]]
    chosen = [*(int(gap.argmin()) for gap in gaps), -1]
    same = np.abs(others[chosen] - own).max() <= _AGREEMENT
    same = same and np.abs(a.T @ a - b[:, chosen].T @ b[:, chosen]).max() <= _AGREEMENT
    return chosen[:-1] if same else None


def _centred(factor: Factor, about_means: bool) -> tuple[Array, Array]:
    centre = np.append(0.0, factor.means) if about_means else np.zeros_like(factor.centre)
    unit = Factor.normalised(factor.about(centre), centre, factor.intercept)
    return unit.r, unit.scale
