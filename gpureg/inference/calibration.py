"""How all the rows of a binary outcome fall along their fitted probabilities."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.groups import group_sums
from gpureg.backend.place import Array, to_host
from gpureg.inference.points import SAMPLE_ROWS
from gpureg.inference.residuals import FittedRows, Rows


class Bins(NamedTuple):
    """Weighted sums on the host, in bins of rising probability p: of 1, y, p and w p (1 - p)."""

    weight: Array
    events: Array
    expected: Array
    variance: Array

    def merged(self, count: int) -> "Bins":
        """Join neighbours into at most `count` bins of about equal weight."""
        middles = (np.cumsum(self.weight) - self.weight / 2) / self.weight.sum()
        codes = np.unique((middles * count).astype(int), return_inverse=True)[1]
        return Bins(*(np.bincount(codes, each) for each in self))

    def roc(self) -> tuple[Array, Array]:
        """Return the shares of non-events and of events that lie above each threshold."""
        events = np.r_[0.0, np.cumsum(self.events[::-1])]
        others = np.r_[0.0, np.cumsum((self.weight - self.events)[::-1])]
        return others / others[-1], events / events[-1]

    def area(self) -> float:
        """Return the area under the ROC curve. Pairs within a bin count as ties."""
        x, y = self.roc()
        return float(np.diff(x) @ (y[1:] + y[:-1]) / 2)


def probability_bins(
    rows: FittedRows, mean: Callable[[Array], Array], outcome: Callable[[Block], Array]
) -> Bins:
    """Read the rows twice: for a sample that sets the bins' edges, and for the sums.

    Up to the size of the sample, each distinct probability has a bin of its own.
    """
    place, share = rows.design.place, SAMPLE_ROWS / rows.n_kept

    def sampled(part: Rows) -> list[Array]:
        drawn = np.random.default_rng(part.block.start).random(part.block.n_rows) < share
        return [to_host(part.linear[place.put(drawn)])]

    values = np.unique(np.concatenate(rows.reduce(sampled, list.__add__)))
    values = values[np.isfinite(values)]
    # Equal rows may differ by rounding, from one block to another.
    apart = np.diff(values) > 1e-12 * np.abs(values[1:])
    edges = place.put(np.r_[((values[1:] + values[:-1]) / 2)[apart], np.inf])

    def sums(part: Rows) -> Array:
        xp, block, weights = place.xp, part.block, part.block.row_weights()
        p, own = xp.where(weights > 0, mean(part.linear), 0.0), weights
        if block.frequencies is not None:
            own = weights / xp.maximum(place.float64(block.frequencies), 1.0)
        terms = xp.stack([0 * p + 1, outcome(block), p, own * p * (1 - p)], axis=1)
        codes = xp.searchsorted(edges, xp.where(weights > 0, part.linear, 0.0))
        return group_sums(xp.astype(codes, xp.int32), edges.shape[0], terms, weights)

    found = to_host(rows.reduce(sums, row_cells=8))
    return Bins(*found[found[:, 0] > 0].T)
