"""Ridge regression of many responses on one design, from one decomposition of it.

A penalty here multiplies sum(b^2) beside the weighted RSS itself, and columns are not rescaled.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass, add
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design, Opened
from gpureg.search.condensed import sufficient_statistics
from gpureg.search.standardised import standardise

# Beyond this ratio of singular values, X'Y alone loses digits that a second pass restores.
_REFINED_ABOVE = 100


@dataclass(frozen=True)
class RidgeBasis:
    """U = (Z - `centre`) `scores` has orthonormal columns under the weights.

    They are the design's left singular vectors for the squared singular values `squares`.
    `effects` are the coordinates in them of the `responses`, from which `means` have been taken.
    """

    design: Design
    centre: Array
    scores: Array
    squares: Array
    responses: Array
    means: Array
    effects: Array
    weight: float
    nobs: int

    def models(self, penalties: Array) -> tuple[Array, Array]:
        """Return the intercepts and the slopes under one penalty, or one for each response."""
        shares = self.squares[:, None] / (self.squares[:, None] + penalties)
        coef = self.scores @ (shares * self.effects)
        return self.means - self.centre @ coef, coef[self.design.columns.intercept : -1].T

    def left_out(
        self, penalties: Array, work: Callable[[Array, Array], Any], combine: Any = add
    ) -> Any:
        """Combine `work` of each block's weights and errors, each row's from a fit without it.

        The errors e / (1 - h) have the shape (rows, responses, penalties). Both are summed from
        what the penalty takes away, so that they keep their digits as they approach 0.
        """
        design, place, xp = self.design, self.design.place, self.design.place.xp
        taken = penalties / (self.squares[:, None] + penalties)
        lost = self.effects[:, :, None] * taken[:, None, :]
        lost = lost.reshape(len(taken), len(self.means) * len(penalties))
        centre, scores, effects, taken, lost = map(
            place.put, (self.centre, self.scores, self.effects, taken, lost)
        )
        intercept, n_penalties = design.columns.intercept, len(penalties)
        is_saturated = len(self.squares) + intercept >= self.nobs

        def of_block(block: Block) -> Any:
            rows, weights = (
                design.kernels.times(block, centre, scores),
                block.row_weights()[:, None],
            )
            residuals = xp.take(self.responses, block.row_numbers(), axis=0) - rows @ effects
            squares = weights * rows * rows
            free = 1 - weights * (intercept / self.weight) - xp.sum(squares, axis=1, keepdims=True)
            if is_saturated:
                residuals, free = (each * place.float64(weights == 0) for each in (residuals, free))
            errors = xp.reshape(rows @ lost, (*residuals.shape, n_penalties)) + residuals[..., None]
            return work(weights[:, 0], errors / (free + squares @ taken)[:, None, :])

        width = max(self.scores.shape[1], len(self.means) * n_penalties)
        with design.active():
            return design.reduce(Pass(of_block, combine, row_cells=width, streaming=True))


def ridge_basis(opened: Opened, responses: Array) -> RidgeBasis:
    """`responses` is a finite matrix with a column for each. The design's own is not used."""
    with opened.active():
        stats = sufficient_statistics(opened, None)
        design, data = stats.design, stats.whole
        place, xp, first = design.place, design.place.xp, int(design.columns.intercept)
        problem = standardise(data, bool(first), False, np.ones(len(data.means) - 1))
        values, right = problem.spectrum.values * data.weight**0.5, problem.spectrum.right
        centre = first * np.concatenate([np.zeros(first), data.means[:-1], [0.0]])
        scores = np.zeros((len(centre), len(values)))
        scores[first + problem.penalised] = right.T / values
        responses = place.float64(place.put(responses))

        def totals(block: Block) -> Array:
            return block.row_weights() @ xp.take(responses, block.row_numbers(), axis=0)

        means = first * to_host(design.reduce(Pass(totals, streaming=True))) / data.weight
        effects = np.zeros((len(values), len(means)))
        basis = RidgeBasis(
            design, centre, scores, values**2, responses - place.put(means), means, effects,
            data.weight, data.nobs,
        )  # fmt: skip
        for _ in range(1 + bool(len(values) and values.max() > _REFINED_ABOVE * values.min())):
            basis = replace(basis, effects=basis.effects + _unexplained(basis))
    return basis


def _unexplained(basis: RidgeBasis) -> Array:
    """Return the coordinates in U of what the effects leave of the responses."""
    design, place = basis.design, basis.design.place
    centre, is_first = place.put(basis.centre), not basis.effects.any()
    coef = place.put(basis.scores @ basis.effects)

    def work(block: Block) -> Array:
        rest = place.xp.take(basis.responses, block.row_numbers(), axis=0)
        rest = rest if is_first else rest - design.kernels.times(block, centre, coef)
        return design.kernels.transposed_times(block, centre, rest * block.row_weights()[:, None])

    count = len(basis.means)
    job = Pass(work, row_cells=count, result_cells=count * len(basis.centre), streaming=True)
    return basis.scores.T @ to_host(design.reduce(job))
