"""The fitted rows of a generalised model, as the passes of the linear model see them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpureg.backend.kernels.rowwise import Row
from gpureg.backend.place import Array
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.working import usable_pair


@dataclass(frozen=True)
class LikelihoodRows(FittedRows):
    response: Response
    deviance: float
    is_observed: bool = False

    def observed(self) -> "LikelihoodRows":
        return replace(self, is_observed=True)

    def _under_fit(self) -> Callable[[Row], Rows]:
        response = self.response
        evaluate = response.family.observed if self.is_observed else response.family.evaluate

        def under_fit(row: Row) -> Rows:
            found = evaluate(*usable_pair(response, row, row.products[0]))
            residuals = found.working_residual
            if row.weights is not None:
                residuals = row.place.xp.where(row.weights > 0, residuals, 0.0)
            linear = row.plus_offset(row.products[0])
            return Rows(
                linear, residuals, row.weighted(found.working_weight), row.weighted(found.deviance)
            )

        return under_fit

    def deletion(self) -> Callable[..., tuple[Array, ...]]:
        deviance, df, sigma = self.deviance, self.df_resid, self.sigma
        direction = self.response.family.link.direction
        estimates_dispersion = self.response.family.estimates_dispersion

        def measures(
            part: Rows, pearson: Array, remainder: Array, odds: Array
        ) -> tuple[Array, ...]:
            xp = part.block.place.xp
            standard = deviance_residuals(direction, part) / xp.sqrt(remainder)
            student = xp.sign(standard) * xp.sqrt(
                _of_one_copy(part, part.deviance) + (1 - remainder) * (sigma * pearson) ** 2
            )
            without = xp.sqrt((deviance - standard * standard) / (df - 1))
            if estimates_dispersion:
                student = student / without
            return standard / sigma, student, standard * xp.sqrt(odds) / without

        return measures

    def unit_variances(self, part: Rows) -> Array:
        """Return the variance function at each row's mean."""
        family = self.response.family
        return family.variance(family.link.mean(part.linear))

    def pearson_statistic(self) -> float:
        def work(part: Rows) -> Array:
            return part.block.place.xp.sum(part.weighted(part.residuals**2))

        return float(self.reduce(work))


def deviance_residuals(direction: int, part: Rows) -> Array:
    xp = part.block.place.xp
    return xp.sign(direction * part.residuals) * xp.sqrt(
        xp.maximum(_of_one_copy(part, part.deviance), 0.0)
    )


def pearson_residuals(direction: int, part: Rows) -> Array:
    return direction * part.residuals * part.block.place.xp.sqrt(_of_one_copy(part, part.weights))


def _of_one_copy(part: Rows, values: Array) -> Array:
    place, counts = part.block.place, part.block.frequencies
    return values if counts is None else values / place.xp.maximum(place.float64(counts), 1.0)
