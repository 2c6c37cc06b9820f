"""The linear predictor of new rows, and its standard error."""

import math
from dataclasses import dataclass
from typing import Any

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, Place, place_of, total_of
from gpureg.data.design.design import Design, Opened
from gpureg.errors import warn
from gpureg.inference.coefficients import CLASSICAL, Covariance
from gpureg.linalg.solve import Solution


@dataclass(frozen=True)
class Predictor:
    """The function `constant` + (X - `centre`) `coef` + offset.

    `spread` has a row for each design column. With it, the standard error of a prediction is the
    root of the variance of (X - `centre`) `spread` under `covariance`, times `sigma`.
    """

    centre: Array
    coef: Array
    constant: float
    spread: Array | None = None
    covariance: Covariance = CLASSICAL
    sigma: float = 1.0
    # Combinations of columns that were zero in every fitted row, and how nearly.
    dependence: Array | None = None
    slack: Array | None = None

    def with_errors(
        self, spread: Array, covariance: Covariance = CLASSICAL, sigma: float = 1.0
    ) -> "Predictor":
        line = self.centre, self.coef, self.constant
        return Predictor(*line, spread, covariance, sigma, self.dependence, self.slack)

    def matrix(self) -> Array:
        """Return `spread`, if there is one, with `coef` as a further column."""
        column = self.coef[:, None]
        if self.spread is None:
            return column
        return place_of(column).xp.concat([self.spread, column], axis=1)


def for_rows(matrix: Array, place: Place) -> Array:
    """Move a matrix to where the rows are, and add a row of zeros for the response."""
    # On the host the row costs no launch.
    own = HOST if place_of(matrix) is HOST else place
    return place.put(own.xp.concat([own.put(matrix), own.zeros((1, matrix.shape[1]))]))


def linear_predictor(block: Block, product: Array, constant: float) -> Array:
    """Finish the predictions from the block's product with a predictor's matrix."""
    prediction = product[:, -1] + constant
    return prediction if block.offset is None else prediction + block.place.float64(block.offset)


def whitening(solution: Solution) -> Array:
    """Return the matrix that turns the centred design into orthonormal columns."""
    return solution.inverse / solution.factor.scale[:-1, None]


def predictor_of(solution: Solution, nobs: int) -> Predictor:
    factor, xp = solution.factor, place_of(solution.coef).xp
    dependence = slack = None
    if solution.dependence is not None:
        dependence = xp.take(solution.dependence, xp.nonzero(solution.aliased)[0], axis=1)
        # One row may be some way further from the dependency than the typical one.
        per_row = 10 / (factor.scale[0] if factor.intercept else math.sqrt(nobs))
        slack = per_row * (solution.noise[:-1] @ xp.abs(dependence))
        dependence = dependence / factor.scale[:-1, None]
    constant = float(factor.centre[-1])
    return Predictor(
        factor.centre, solution.centred_coef, constant, dependence=dependence, slack=slack
    )


def predict(new: Opened, predictor: Predictor, finish: Any, n_outputs: int) -> tuple[Array, ...]:
    """Return the vectors that `finish(block, prediction, se)` makes of each block.

    A row with a missing value gives NaN, and so does one that the fitted rows do not determine.
    """

    def read(design: Design) -> tuple[Design, Any]:
        vectors, totals = design.map_rows(_job(design, predictor, finish), n_outputs)
        design.confirm(is_finite=not totals or math.isfinite(float(totals[0])))
        return design, (vectors, totals)

    with new.active(factors=False):
        vectors, totals = new.first(read)[1]
    n_broken = totals[1] if totals else 0
    if int(n_broken):
        warn(
            f"{int(n_broken):,} new row(s) break a dependency among the predictors that held in "
            "the fitted rows, so the model cannot predict them. They are NaN."
        )
    return vectors


def _job(design: Design, predictor: Predictor, finish: Any) -> Pass:
    place, xp, kernels = design.place, design.place.xp, design.kernels
    centre, matrix = place.put(predictor.centre), for_rows(predictor.matrix(), place)
    covariance = predictor.covariance.moved(place)
    dependence = None if predictor.dependence is None else for_rows(predictor.dependence, place)
    if dependence is not None:
        # New rows bring rounding of their own, in proportion to their size.
        rounding = place.asarray(design.columns.roundoff)[:, None] + 1e6 * UNIT_ROUNDOFF
        noise = 4 * rounding * xp.abs(dependence)
        stored = 4 * place.asarray(design.columns.roundoff) * xp.abs(centre)
        slack = place.put(predictor.slack) + stored @ xp.abs(dependence)

    def work(block: Block) -> tuple[Any, Any]:
        product = kernels.times(block, centre, matrix)
        prediction, se, n_broken = linear_predictor(block, product, predictor.constant), None, 0
        total = total_of(prediction)
        if block.weights is not None:
            total = total + xp.sum(xp.sqrt(place.float64(block.weights)))
        if predictor.spread is not None:
            se = predictor.sigma * xp.sqrt(covariance.variances(product[:, :-1]))
        # Few rows come near the slack, and only for those does their own rounding matter.
        if dependence is not None and bool(
            xp.any(xp.abs(kernels.times(block, centre, dependence)) > slack)
        ):
            tile = make_tile(block._replace(weights=None), centre)
            sizes = tile.holding([xp.abs(array) for array in tile.arrays()])
            broken = xp.any(xp.abs(tile.times(dependence)) > sizes.times(noise) + slack, axis=1)
            prediction, n_broken = xp.where(broken, xp.nan, prediction), xp.count_nonzero(broken)
            se = None if se is None else xp.where(broken, xp.nan, se)
        return finish(block, prediction, se), (total, n_broken)

    width = max(matrix.shape[1], 0 if dependence is None else dependence.shape[1])
    return Pass(work, row_cells=width, streaming=dependence is None)
