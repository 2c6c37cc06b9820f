"""What a fit remembers of its rows, to notice if they are changed or put in another order.

For each column it is the sum of the centred values, each times a number that marks its row. The
first pass makes it along with the cross-products.
"""

from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.marks import row_marks
from gpureg.backend.kernels.rowwise import Reweighting
from gpureg.backend.place import Array, place_of, to_host
from gpureg.errors import DataError

# How far rounding may move a sum, as a share of its column's norm.
ROUNDING = 2e-12
SINGLE_ROUNDING = 2e-5


class Fingerprint(NamedTuple):
    """`sums` are those of the marked rows of sqrt(W) (Z - `centre`), and `squares` the columns'.

    They are those of the design that holds them, under a `reweighting` if there is one. A design
    that has only some rows of a `source` is checked through that one.
    """

    centre: Array
    sums: Array
    squares: Array
    rounding: float = ROUNDING
    reweighting: Reweighting | None = None
    source: Any = None

    def on_host(self) -> "Fingerprint":
        if type(self.sums) is type(self.centre) is np.ndarray:
            return self
        centre, sums, squares = map(to_host, self[:3])
        return self._replace(centre=centre, sums=sums, squares=squares)

    @property
    def slack(self) -> Array:
        """How far each sum may be from its value on the same rows. It must be on the host."""
        in_range = (self.squares > 1e-280) & (self.squares < np.inf)
        return np.where(in_range, self.rounding * np.sqrt(self.squares), 1e-4 * np.abs(self.sums))

    def about(self, centre: Array) -> "Fingerprint":
        """Return the fingerprint for another centre. They differ only if the ones come first."""
        own = self.on_host()
        if centre is own.centre or not (shift := own.centre - centre).any():
            return own
        sums, squares = own.sums + shift * own.sums[0], own.squares + shift**2 * own.squares[0]
        return own._replace(centre=centre, sums=sums, squares=squares)

    @property
    def is_direct(self) -> bool:
        return self.reweighting is None and self.source is None

    def of_columns(self, kept: list[int]) -> "Fingerprint":
        own = self.on_host()
        return own._replace(centre=own.centre[kept], sums=own.sums[kept], squares=own.squares[kept])

    def without_ones(self) -> "Fingerprint":
        size = self.centre.shape[0]
        return self.about(np.zeros(size)).of_columns([*range(1, size)])

    def check(self, sums: Array) -> None:
        """Raise unless `sums` are these. It must be on the host."""
        if not (np.abs(sums - self.sums) <= self.slack).all():
            raise changed()

    def probe(self, centre: Array, combination: Array, *, intercept: bool) -> "Probe | None":
        """Return the probe of a combination of the columns, if a change to any shows in it."""
        known = self.about(centre)
        parts = (np.abs(combination) * known.slack).tolist()
        slack = sum(parts)
        shows = self.is_direct and min(parts[intercept:]) > 1e-7 * slack
        return Probe(float(known.sums.dot(combination)), slack) if shows else None


class Probe(NamedTuple):
    """The marked sum of one combination of the columns, and how far rounding may move it."""

    total: float
    slack: float

    def check(self, total: float) -> None:
        if not abs(total - self.total) <= self.slack:
            raise changed()


def of_vector(vector: Array) -> Fingerprint:
    """Return the fingerprint of one column. Values that are not finite count as 0."""
    place = place_of(vector)
    with place.active():
        values = place.xp.where(place.xp.isfinite(vector), vector, 0.0)
        sums = row_marks(Block.of_matrix(values[:, None])) @ values
        return Fingerprint(np.zeros(()), to_host(sums), to_host(values @ values))


def changed() -> DataError:
    return DataError(
        "The data has changed since the model was fitted: its values or their order differ. A fit "
        "refers to its data without copying it, so fit again."
    )
