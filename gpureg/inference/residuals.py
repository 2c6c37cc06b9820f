"""Passes that read the fitted rows again, and notice if they are no longer the same."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpureg.backend import products
from gpureg.backend.block import Block
from gpureg.backend.passes import Pass, add
from gpureg.backend.place import UNIT_ROUNDOFF, Array
from gpureg.data.design import Design
from gpureg.errors import DataError
from gpureg.inference.prediction import Predictor, for_rows, linear_predictor, whitening
from gpureg.linalg.condition import kept_conditions
from gpureg.linalg.solve import Solution

_RSS_AGREEMENT = 1e-8


class Rows(NamedTuple):
    """A block under a fit. For a generalised model, residuals and weights are the working ones.

    `linear` is the linear predictor. `whitened` is the design in coordinates where X'WX is the
    identity, if that was asked for.
    """

    block: Block
    linear: Array
    residuals: Array
    weights: Array | None
    whitened: Array = None
    deviance: Array = None

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def standardised(self, values: Array) -> Array:
        """Return `values`, a vector or a matrix, times the roots of the weights."""
        if self.weights is None:
            return values
        roots = self.block.place.xp.sqrt(self.weights)
        return values * (roots if values.ndim == 1 else roots[:, None])

    def leverage(self) -> Array:
        return self.weighted(products.row_dots(self.whitened, self.whitened))

    def used(self, values: Array) -> Array:
        """Return `values` without the rows of weight 0."""
        if self.block.weights is None:
            return values
        return values[self.block.place.float64(self.block.weights) > 0]


@dataclass(frozen=True)
class FittedRows:
    """The rows of a least-squares fit, whose errors have the scale `sigma`."""

    design: Design
    solution: Solution
    predictor: Predictor
    sigma: float
    nobs: int
    n_kept: int

    def whitened(self) -> "FittedRows":
        """Return the rows with `whitened` blocks."""
        return replace(self, predictor=replace(self.predictor, spread=whitening(self.solution)))

    @property
    def full_leverage(self) -> float:
        """The leverage from which a row counts as fitting itself exactly."""
        return 1 - min(1e-9 + 100 * UNIT_ROUNDOFF * kept_conditions(self.solution)[0], 1e-3)

    def deletion(self) -> Callable[..., tuple[Array, ...]] | None:
        """Return how a model other than least squares standardises its residuals."""
        return None

    def map_rows(
        self, work: Callable[[Rows], tuple[Array, ...]], n_outputs: int
    ) -> tuple[Array, ...]:
        """Return the vectors that `work` makes from each block."""
        vectors, total = self.design.map_rows(self._job(work, add), n_outputs)
        if total is None:
            # The vectors are lazy, so the check takes a pass of its own.
            self.check()
        else:
            self._check(total)
        return vectors

    def reduce(
        self, work: Callable[[Rows], Any], combine: Callable[[Any, Any], Any] = add, **sizes: Any
    ) -> Any:
        """Combine the results of `work` on each block. `sizes` are those of a `Pass`."""
        job = self._job(work, lambda a, b: (combine(a[0], b[0]), add(a[1], b[1])))
        sizes["row_cells"] = max(job.row_cells, sizes.get("row_cells", 0))
        result, total = self.design.reduce(job._replace(streaming=False, **sizes))
        self._check(total)
        return result

    def check(self) -> None:
        """Raise if the rows have changed since the fit."""
        self.reduce(lambda _: None)

    def _job(self, work: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Pass:
        """Give `work` blocks under the fit, and pair its results with what `_check` needs."""
        place, predictor = self.design.place, self.predictor
        centre, matrix = place.put(predictor.centre), for_rows(predictor.matrix(), place)
        under_fit, width = self._under_fit(), matrix.shape[1]

        def checked(block: Block) -> tuple[Any, Any]:
            product = products.times(block, centre, matrix)
            rows, misfit = under_fit(block, product)
            rows = rows._replace(whitened=product[:, :-1]) if width > 1 else rows
            return work(rows), (misfit, block.n_rows)

        return Pass(checked, combine, row_cells=width, streaming=width == 1, products=True)

    def _under_fit(self) -> Callable[[Block, Array], tuple[Rows, Array]]:
        """Return the function that gives a block's rows, and its part of the measure of misfit."""
        unit, exact = float(self.solution.factor.scale[-1]), bool(self.solution.exact)
        constant = self.predictor.constant

        def under_fit(block: Block, product: Array) -> tuple[Rows, Array]:
            place = block.place
            # Both terms are centred, so that a large mean costs the residuals no digits.
            residuals = (place.float64(block.target()) - constant) - product[:, -1]
            weights = None if block.weights is None else place.float64(block.weights)
            rows = Rows(block, linear_predictor(block, product, constant), residuals, weights)
            scaled = residuals / unit
            if exact:
                # What remains is rounding noise, except in rows that had no weight in the fit.
                rows = rows._replace(
                    residuals=residuals * (0.0 if weights is None else place.float64(weights == 0))
                )
            return rows, scaled @ rows.weighted(scaled)

        return under_fit

    def _misfit(self) -> tuple[float, float]:
        """Return the root of the misfit that the fit found, and how far rounding may move it."""
        return float(self.solution.residual), 2 * float(self.solution.resolution)

    def _check(self, total: tuple[Array, int]) -> None:
        (expected, slack), found = self._misfit(), abs(float(total[0])) ** 0.5
        if (
            total[1] != self.n_kept
            or not abs(found - expected) <= _RSS_AGREEMENT * expected + slack
        ):
            raise DataError(
                "The data has changed since the model was fitted: it no longer gives the same "
                "residuals. A fit refers to its data without copying it, so fit again."
            )
