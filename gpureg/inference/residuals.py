"""Passes that read the fitted rows again, and notice if they are no longer the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpureg.backend import products
from gpureg.backend.block import Block
from gpureg.backend.passes import Pass
from gpureg.backend.place import Array
from gpureg.data.design import Design
from gpureg.errors import DataError
from gpureg.inference.prediction import Predictor, for_rows, linear_predictor
from gpureg.linalg.solve import Solution

_RSS_AGREEMENT = 1e-8


class Rows(NamedTuple):
    """A block under a fit. `whitened` is the design in coordinates where X'WX is the identity."""

    block: Block
    fitted: Array
    residuals: Array
    weights: Array | None
    whitened: Array | None


def check_unchanged(found: float, expected: float, slack: float) -> None:
    """Raise unless a norm that was recomputed from the rows is the one from the fit."""
    if not abs(found - expected) <= _RSS_AGREEMENT * expected + slack:
        raise DataError(
            "The data has changed since the model was fitted: it no longer gives the same "
            "residuals. A fit refers to its data without copying it, so fit again."
        )


@dataclass(frozen=True)
class FittedRows:
    """The rows of a least-squares fit. Blocks are whitened if the predictor has a `spread`."""

    design: Design
    solution: Solution
    predictor: Predictor

    def residuals(self) -> Array:
        return self.map_rows(lambda rows: (rows.residuals,), 1)[0]

    def fitted(self) -> Array:
        return self.map_rows(lambda rows: (rows.fitted,), 1)[0]

    def map_rows(
        self, work: Callable[[Rows], tuple[Array, ...]], n_outputs: int
    ) -> tuple[Array, ...]:
        """Return the vectors that `work` makes from each block."""
        vectors, squares = self.design.map_rows(self._checking(Pass(work)), n_outputs)
        self._check(squares)
        return vectors

    def _checking(self, job: Pass) -> Pass:
        """Give `job` blocks under the fit, and pair its results with their sums of squares."""
        place, predictor = self.design.place, self.predictor
        centre, matrix = place.put(predictor.centre), for_rows(predictor.matrix(), place)
        unit, exact = float(self.solution.factor.scale[-1]), bool(self.solution.exact)
        constant, work = predictor.constant, job.work

        def checked(block: Block) -> tuple[Any, Array]:
            product = products.times(block, centre, matrix)
            # Both terms are centred, so that a large mean costs the residuals no digits.
            residuals = (place.float64(block.target()) - constant) - product[:, -1]
            scaled = residuals / unit
            weights = None if block.weights is None else place.float64(block.weights)
            squares = scaled @ (scaled if weights is None else scaled * weights)
            if exact:
                # What remains is rounding noise, except in rows that had no weight in the fit.
                unfitted = False if weights is None else weights == 0
                residuals = place.xp.where(place.xp.isnan(residuals) | unfitted, residuals, 0.0)
            fitted = linear_predictor(block, product, constant)
            whitened = product[:, :-1] if matrix.shape[1] > 1 else None
            return work(Rows(block, fitted, residuals, weights, whitened)), squares

        width = max(job.row_cells, matrix.shape[1])
        return job._replace(work=checked, row_cells=width, streaming=width == 1)

    def _check(self, squares: Array) -> None:
        expected, slack = float(self.solution.residual), 2 * float(self.solution.resolution)
        check_unchanged(float(squares) ** 0.5, expected, slack)
