"""The classes of a response, and the deviance, score and information of their log odds.

Arrays with an entry for each class have the classes along their first axis, so that loops run
along the rows. The first class is the reference, and has no coefficients.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass, downloaded
from gpureg.backend.kernels.portable import Gram, assemble
from gpureg.backend.place import UNIT_ROUNDOFF, Array, to_host
from gpureg.data.design.design import Design
from gpureg.errors import DataError, LabelCountError
from gpureg.inference.prediction import for_rows
from gpureg.likelihood.separation import SEPARATED

MOST_CLASSES = 200
# The log odds of a class that is ruled out. Unlike -inf, 0 times this is 0.
_NEVER = -1e300


def class_weights(design: Design) -> dict[float, float]:
    """Return the total weight of each value that the response has in the used rows, in order."""
    place, xp, name = design.place, design.place.xp, design.columns.response

    def check(count: int) -> None:
        if count > MOST_CLASSES:
            raise LabelCountError(
                f"{name} has more than {MOST_CLASSES} different values, which is the limit for "
                "classes. For a number, use ols or glm."
            )

    def work(block: Block) -> dict[float, float]:
        values, weights = place.float64(block.response), block.row_weights()
        if block.weights is not None:
            values, weights = values[weights > 0], weights[weights > 0]
        distinct = xp.unique_values(values)
        check(distinct.shape[0])
        totals = place.float64(values == distinct[:, None]) @ weights
        return dict(zip(to_host(distinct).tolist(), to_host(totals).tolist(), strict=True))

    def combine(first: dict[float, float], second: dict[float, float]) -> dict[float, float]:
        both = {key: first.get(key, 0.0) + second.get(key, 0.0) for key in first | second}
        check(len(both))
        return both

    found = design.reduce(Pass(work, combine, row_cells=MOST_CLASSES // 8, streaming=True))
    if len(found) < 2:
        raise LabelCountError(f"{name} has only one class in the rows that are used.")
    if not np.isfinite(sum(found.values())):
        raise DataError("The weights are too large for float64: their sum overflows.")
    return dict(sorted(found.items()))


def log_odds(block: Block, product: Array, offset: Array | None = None) -> Array:
    """Turn `product`, as rows x classes but the first, into the log odds of all classes."""
    place, linear = block.place, product.mT
    shape = (linear.shape[0] + 1, block.n_rows)
    every = place.xp.empty(shape, dtype=place.xp.float64, device=place.device)
    every[0, :], every[1:, :] = 0.0, linear if offset is None else linear + place.float64(offset)
    return every


def lags(block: Block, moves: Array) -> Array:
    """Return how far a separating direction, which `moves` the log odds, leaves each class behind.

    That is 0 for the classes that it does not rule out.
    """
    xp, every = block.place.xp, log_odds(block, moves)
    behind = xp.max(every, axis=0) - every
    return xp.where(behind > SEPARATED, behind, 0.0)


class Softmax(NamedTuple):
    """The probabilities, whose logarithms are `shifted` less those of the `totals`."""

    probabilities: Array
    shifted: Array
    totals: Array

    @classmethod
    def of(cls, block: Block, product: Array, ruled_out: Array | None = None) -> "Softmax":
        """Start from the log odds, as rows x classes and before the offset."""
        xp, shifted = block.place.xp, log_odds(block, product, block.offset)
        if ruled_out is not None:
            shifted = xp.where(ruled_out, _NEVER, shifted)
        shifted -= xp.max(shifted, axis=0)
        probabilities = xp.exp(shifted)
        totals = xp.sum(probabilities, axis=0)
        probabilities /= totals
        return cls(probabilities, shifted, totals)


def indicators(block: Block, codes: Array) -> Array:
    """Return 1 for each row's own class and 0 for the others. `codes` are beside the rows."""
    return block.place.float64(block.place.float64(block.response) == codes[:, None])


class Sums(NamedTuple):
    """The score and the information, if that was asked for, list the coefficients by class."""

    deviance: float
    score: Array
    information: Array | None


class Model(NamedTuple):
    """The log odds of each class are (X - `centre`) `basis` times its own coefficients.

    The columns that the basis makes are orthonormal under the weights, whose sum is `weight`.
    `codes` has the value of the response for each class. All arrays are on the host. With a
    `separating` direction, the model is its limit along that, where some classes are ruled out.
    """

    design: Design
    codes: Array
    centre: Array
    basis: Array
    weight: float
    separating: Array | None = None
    # The share of a column's norm that rounding may have added, as the basis was applied.
    roundoff: float = UNIT_ROUNDOFF

    @property
    def size(self) -> int:
        return self.basis.shape[1] * (len(self.codes) - 1)

    def slopes(self, coef: Array) -> Array:
        """Return the coefficients of the centred design, with a column for each class."""
        return self.basis @ coef.reshape(len(self.codes) - 1, -1).T

    def sums(self, coef: Array, *, informed: bool) -> Sums:
        """Read the rows once, for all the sums at these coefficients."""
        design, count = self.design, len(self.codes)
        place, kernels, layout = design.place, design.kernels, design.columns.layout
        xp, centre, codes = place.xp, place.put(self.centre), place.put(self.codes)
        matrix = for_rows(self.slopes(coef), place)
        away = None if self.separating is None else for_rows(self.slopes(self.separating), place)
        pairs = list(combinations(range(count), 2)) if informed else []

        def work(block: Block) -> tuple[Any, ...]:
            block = block._replace(response=place.float64(block.response))
            out = None if away is None else lags(block, kernels.times(block, centre, away)) > 0
            found = Softmax.of(block, kernels.times(block, centre, matrix), out)
            p, own = found.probabilities, indicators(block, codes)
            losses = xp.log(found.totals) - xp.sum(own * found.shifted, axis=0)
            residuals, weighted = own[1:, :] - p[1:, :], p
            if block.weights is not None:
                weights = place.float64(block.weights)
                losses, residuals, weighted = losses * weights, residuals * weights, p * weights
            block = block._replace(offset=None)
            grams = tuple(
                kernels.gram(block._replace(weights=weighted[a, :] * p[b, :]), centre)[:4]
                for a, b in pairs
            )
            return xp.sum(losses), kernels.transposed_times(block, centre, residuals.mT), grams

        cells = len(pairs) * layout.gram_cells
        job = Pass(work, row_cells=4 * count, result_cells=cells, streaming=True)
        loss, score, grams = downloaded(design.reduce(job))
        score = (self.basis.T @ to_host(score)[:-1]).T.ravel()
        if not informed:
            return Sums(2 * float(loss), score, None)
        # Each pair of classes adds to both of their own blocks, so nothing there cancels.
        width = self.basis.shape[1]
        whole = np.zeros((count, width, count, width))
        for (a, b), parts in zip(pairs, grams, strict=True):
            gram = self.basis.T @ assemble(Gram(*parts), layout)[:-1, :-1] @ self.basis
            whole[a, :, b], whole[b, :, a] = -gram, -gram
            whole[a, :, a] += gram
            whole[b, :, b] += gram
        return Sums(2 * float(loss), score, whole[1:, :, 1:].reshape(self.size, self.size))
