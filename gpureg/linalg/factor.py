"""The small triangular factor from which every answer comes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import qr_upper
from gpureg.backend.place import Array, namespace, place_of, to_host

# A column's scale is at least this, so that its square cannot underflow.
SMALLEST_SCALE = 1e-140


class Factor(NamedTuple):
    """The R of sqrt(W) (Z - centre) / scale, for Z = [design, response].

    With an intercept, the first column of Z is ones. The first row of R then holds what remains
    of the means after the rough `centre`, and the rows below are the factor of the exactly centred
    columns. Without one, `centre` is zero. `scale` gives each non-zero column of R the norm 1, so
    nothing that is computed from R depends on units. Arrays may have leading batch axes.
    """

    r: Array
    scale: Array
    centre: Array
    intercept: bool

    @classmethod
    def normalised(cls, r: Array, centre: Array, intercept: bool, scale: Array = 1.0) -> "Factor":
        """Return the factor whose columns are those of `r` times `scale`."""
        xp = namespace(r)
        norms = column_norms(r)
        divisors = xp.where(norms > 0, norms, 1.0)
        scale = xp.where(norms > 0, norms * scale, SMALLEST_SCALE)
        return cls(r / divisors[..., None, :], scale, centre, intercept)

    @property
    def n_columns(self) -> int:
        return int(self.r.shape[-1]) - 1

    @property
    def means(self) -> Array:
        """The weighted mean of each column after the first, which must be the intercept."""
        remainder = self.r[..., 0, :] / self.r[..., 0, :1] * (self.scale / self.scale[..., :1])
        return (self.centre + remainder)[..., 1:]

    def on_host(self) -> "Factor":
        return Factor(to_host(self.r), to_host(self.scale), to_host(self.centre), self.intercept)

    def about(self, centre: Array) -> Array:
        """Return R in the data's units, for another rough centre."""
        r = self.r * self.scale[..., None, :]
        if not self.intercept:
            return r
        first = r[..., :1, :] + r[..., :1, :1] * (self.centre - centre)[..., None, :]
        return namespace(r).concat([first, r[..., 1:, :]], axis=-2)


def merge(first: Factor, second: Factor) -> Factor:
    """Return the factor of the rows of both."""
    centre = first.centre
    if first.intercept:
        share = 1 / (1 + (first.scale[..., :1] / second.scale[..., :1]) ** 2)
        centre = centre + share * (second.centre - centre)
    return Factor.normalised(
        stacked_qr(first.about(centre), second.about(centre)), centre, first.intercept
    )


def stacked_qr(top: Array, bottom: Array) -> Array:
    return qr_upper(namespace(top).concat([top, bottom], axis=-2))


def column_norms(matrix: Array) -> Array:
    """Return each column's 2-norm, without overflow or underflow."""
    xp = namespace(matrix)
    largest = xp.max(xp.abs(matrix), axis=-2)
    unit = matrix / xp.where(largest > 0, largest, 1.0)[..., None, :]
    return largest * xp.sqrt(xp.vecdot(unit, unit, axis=-2))


def with_diagonal(matrix: Array, values: Array) -> Array:
    """Return a copy of `matrix` with another diagonal, without making an identity beside it."""
    place = place_of(matrix)
    steps = place.xp.arange(matrix.shape[-1], device=place.device)
    return place.xp.where(steps[:, None] == steps, values[..., None, :], matrix)


def subset(factor: Factor, columns: Sequence[int]) -> Factor:
    """Return the factor of some design columns, which must start with the intercept if any."""
    place = place_of(factor.r)
    chosen = place.put(np.array([*columns, factor.n_columns]))
    r, scale, centre = (place.xp.take(array, chosen, axis=array.ndim - 1) for array in factor[:3])
    return Factor(qr_upper(r), scale, centre, factor.intercept)


def recoded(factor: Factor, matrix: Array) -> Factor:
    """Return the factor of the design times `matrix`, on the host. An intercept stays first."""
    whole = np.pad(matrix, (0, 1))
    whole[-1, -1] = 1
    # Sums of dummies that cancel leave rounding noise, which must not pass for a column.
    raw = factor.about(np.zeros_like(factor.centre))
    present = column_norms(raw @ whole) > 1e-12 * (column_norms(raw) @ np.abs(whole))
    whole *= present
    return Factor.normalised(
        qr_upper(factor.about(factor.centre) @ whole), factor.centre @ whole, factor.intercept
    )
