"""The fitted rows of a generalised model, as the passes of the linear model see them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gpureg.backend.block import Block
from gpureg.backend.place import Array
from gpureg.inference.prediction import linear_predictor
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.likelihood.response import Response


@dataclass(frozen=True)
class LikelihoodRows(FittedRows):
    response: Response
    deviance: float

    def _under_fit(self) -> Callable[[Block, Array], tuple[Rows, Array]]:
        response = self.response

        def under_fit(block: Block, product: Array) -> tuple[Rows, Array]:
            place, linear = block.place, linear_predictor(block, product, 0.0)
            prior = None if block.weights is None else place.float64(block.weights)
            usable = linear if prior is None else linear * place.float64(prior > 0)
            gap, variance, deviance = response.family.local(response.values(block), usable)
            if prior is not None:
                variance, gap, deviance = variance * prior, gap * prior, deviance * prior
            residuals = gap / (
                variance if prior is None else place.xp.where(prior > 0, variance, 1.0)
            )
            return Rows(block, linear, residuals, variance, deviance=deviance), place.xp.sum(
                deviance
            )

        return under_fit

    def _misfit(self) -> tuple[float, float]:
        # The second term is the rounding of the linear predictor, which large counts magnify.
        slack = 1e-5 + 1e-13 * float(self.solution.factor.scale[-1])
        return math.sqrt(max(self.deviance, 0.0)), slack

    def deletion(self) -> Callable[..., tuple[Array, ...]]:
        deviance, df = self.deviance, self.nobs - self.solution.rank

        def measures(
            part: Rows, pearson: Array, remainder: Array, odds: Array
        ) -> tuple[Array, ...]:
            xp = part.block.place.xp
            standard = deviance_residuals(part) / xp.sqrt(remainder)
            student = xp.sign(standard) * xp.sqrt(
                part.deviance + (1 - remainder) * pearson * pearson
            )
            without = xp.sqrt((deviance - standard * standard) / (df - 1))
            return standard, student, standard * xp.sqrt(odds) / without

        return measures


def deviance_residuals(part: Rows) -> Array:
    xp = part.block.place.xp
    return xp.sign(part.residuals) * xp.sqrt(xp.maximum(part.deviance, 0.0))
