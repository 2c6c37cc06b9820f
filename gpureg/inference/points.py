"""The few thousand rows that a diagnostic plot shows, chosen where the rows are."""

from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.groups import largest_positions
from gpureg.backend.place import Array, namespace, to_host
from gpureg.inference.influence import influence_measures
from gpureg.inference.residuals import FittedRows, Rows

SAMPLE_ROWS = 4000
# Kept at each end of the residuals and the fitted values, and of leverage and Cook's distance.
EXTREME_ROWS = 40


class Points(NamedTuple):
    """Vectors on the host, for one of a row's `copies`.

    So many of them as `sampled` says are in a random sample. Rows with none are extremes.
    """

    row: Array
    sampled: Array
    fitted: Array
    residual: Array
    standard: Array
    hat: Array
    cooks: Array
    copies: Array
    # The input's index, if it had one.
    labels: Any = None

    def label(self, point: int) -> Any:
        """Return what the tables call a point's row."""
        row = int(self.row[point])
        return row if self.labels is None else self.labels[row]


def diagnostic_points(rows: FittedRows, direction: float = 1.0) -> Points:
    """`direction` is -1 under a decreasing link, whose working residuals have the other sign."""
    measures, share = influence_measures(rows), min(SAMPLE_ROWS / rows.nobs, 1.0)

    def work(part: Rows) -> Array:
        block = part.block
        hat, standard, _, cooks, _ = measures(part)
        rng, copies = np.random.default_rng(block.start), block.frequencies
        if copies is None:
            drawn, copies = rng.random(block.n_rows) < share, block.place.full(block.n_rows, 1.0)
        else:
            drawn = rng.binomial(to_host(copies).astype(np.int64), share)
        numbers, sampled = block.place.float64(block.row_numbers()), block.place.asarray(drawn)
        vectors = (
            numbers,
            sampled,
            part.linear,
            direction * part.single().standardised(part.residuals),
            standard,
            hat,
            cooks,
            block.place.float64(copies),
        )
        return _pruned([part.used(vector) for vector in vectors])

    def combine(first: Array, second: Array) -> Array:
        return _pruned(list(np.concatenate([first, second], axis=1)))

    points = Points(*rows.whitened().reduce(work, combine, row_cells=16))
    return points._replace(labels=rows.design.row_labels())


def _pruned(vectors: list[Array]) -> Array:
    points, xp = Points(*vectors), namespace(vectors[0])
    standard, cooks = (
        xp.where(xp.isnan(each), 0.0, each) for each in (points.standard, points.cooks)
    )
    criteria = (standard, -standard, points.fitted, -points.fitted, points.hat, cooks)
    extremes = [largest_positions(criterion, EXTREME_ROWS) for criterion in criteria]
    chosen = xp.unique_values(xp.concat([xp.nonzero(points.sampled)[0], *extremes]))
    return to_host(xp.stack([xp.take(vector, chosen) for vector in vectors]))
