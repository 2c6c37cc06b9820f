"""Averages of one class's probability and of its slopes, for marginal effects.

Gradients are in the coefficients of the centred design, one class after another.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.data.design.slopes import moving_columns, split_slopes, with_slopes
from gpureg.inference.prediction import for_rows
from gpureg.inference.settings import Setting
from gpureg.likelihood.margins import Average
from gpureg.likelihood.multinomial.sums import Softmax


@dataclass(frozen=True)
class _Probability:
    """One class's probability in some rows, times their weights, and its derivatives.

    `others` has the probabilities of the classes that have log odds, as rows x classes, and `gaps`
    has 1 for the class itself and 0 for any other, less those.
    """

    weights: Array
    own: Array
    others: Array
    gaps: Array

    @property
    def slopes(self) -> Array:
        """The derivative in each of the log odds."""
        return self.own[:, None] * self.gaps

    def bends(self, moves: Array, xp: Array) -> Array:
        """Return the derivative of the `slopes` as the log odds change by `moves`."""
        along, mean = (xp.sum(each * moves, axis=1)[:, None] for each in (self.gaps, self.others))
        return self.own[:, None] * (along * self.gaps - self.others * (moves - mean))


@dataclass(frozen=True)
class ClassAverage(Average):
    """Its predictor has a column of coefficients for each class but the first."""

    chosen: int

    def _probability(self) -> Callable[[Block], _Probability]:
        place, kernels, chosen = self._design.place, self._design.kernels, self.chosen
        coef, constants = np.array(self.coef), np.zeros(self.coef.shape[1])
        for j, value in self._fixed.items():
            constants, coef[j] = constants + coef[j] * value, 0.0
        centre, matrix = place.put(self.predictor.centre), for_rows(coef, place)
        constants = place.put(constants)
        marks = place.put(1.0 * (np.arange(1, coef.shape[1] + 1) == chosen))

        def read(block: Block) -> _Probability:
            weights, product = block.row_weights(), kernels.times(block, centre, matrix)
            p = Softmax.of(block, product + constants).probabilities
            p = place.xp.where(weights > 0, p, 0.0)
            return _Probability(weights, weights * p[chosen, :], p[1:, :].mT, marks - p[1:, :].mT)

        return read

    def _summer(self) -> Callable[[Block, Array], Array]:
        """Return what multiplies a block's centred columns by a matrix with a row for each row."""
        kernels, centre = self._design.kernels, self._design.place.put(self.predictor.centre)
        return lambda block, matrix: kernels.transposed_times(block, centre, matrix)[:-1, :]

    @cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        """The average slope in each of the log odds, and the gradient of each."""
        place, read, summed = self._design.place, self._probability(), self._summer()
        xp, units = place.xp, place.put(np.eye(count := self.coef.shape[1]))

        def work(block: Block) -> tuple[Array, ...]:
            found = read(block)
            each = (found.bends(units[c : c + 1, :], xp) for c in range(count))
            sums, totals = zip(*((summed(block, b), xp.sum(b, axis=0)) for b in each), strict=True)
            return (
                xp.sum(found.weights),
                xp.sum(found.slopes, axis=0),
                *map(xp.stack, (sums, totals)),
            )

        job = Pass(work, row_cells=8 * count, result_cells=count * self.coef.size, streaming=True)
        weight, slopes, sums, totals = map(to_host, self._design.reduce(job))
        gradients = sums / weight
        for j, value in self._fixed.items():
            gradients[:, j] = value * totals / weight
        return slopes / weight, gradients

    def slope_of_column(self, j: int) -> tuple[float, Array]:
        slopes, gradients = self._derivatives
        gradient = np.tensordot(self.coef[j], gradients, 1)
        gradient[j] += slopes
        return float(self.coef[j] @ slopes), gradient.T.ravel()

    def slope_in(self, name: str) -> tuple[float, Array]:
        design, read, summed = self._design, self._probability(), self._summer()
        xp, columns = design.place.xp, moving_columns(design, name)
        offsets = self.inputs.offsets_with(name)
        factors = np.vstack([self.coef[columns], np.ones((len(offsets), self.coef.shape[1]))])
        coef = design.place.put(factors)

        def work(whole: Block) -> tuple[Array, ...]:
            block, moves = split_slopes(whole)
            found = read(block)
            moves = xp.where((found.weights > 0)[:, None], moves, 0.0)
            bends = summed(block, found.bends(moves @ coef, xp))
            return xp.sum(found.weights), moves.mT @ found.slopes, bends

        cells = design.columns.layout.n_dense + len(factors) + 8 * coef.shape[1]
        sums = with_slopes(design, name, offsets).reduce(Pass(work, row_cells=cells))
        weight, direct, gradient = map(to_host, sums)
        gradient = gradient / weight
        gradient[columns] += direct[: len(columns)] / weight
        return float(np.sum(direct * factors) / weight), gradient.T.ravel()

    def mean_at(self, name: str, level: Setting) -> tuple[float, Array]:
        changed = replace(self, at={**self.at, name: level})
        design, read, summed = changed._design, changed._probability(), changed._summer()
        xp = design.place.xp

        def work(block: Block) -> tuple[Array, ...]:
            found = read(block)
            return xp.sum(found.weights), xp.sum(found.own), summed(block, found.slopes)

        job = Pass(work, row_cells=8 * self.coef.shape[1], streaming=True)
        weight, mean, gradient = map(to_host, design.reduce(job))
        return float(mean / weight), gradient.T.ravel() / weight
