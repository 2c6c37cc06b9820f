"""A generalised model at given coefficients, as the weighted design of its next step."""

from collections.abc import Callable
from typing import NamedTuple

from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row
from gpureg.backend.place import Array, place_of
from gpureg.data.design.design import Design
from gpureg.inference.prediction import for_rows
from gpureg.likelihood.families.base import Evaluation, Response
from gpureg.likelihood.links import LEAST_SLOPE

# A row whose weight has reached its floor does not delay convergence. Until then it does, since
# with a large enough predictor value it still holds the information of a whole column.
_SETTLED = 2 * LEAST_SLOPE


class Point(NamedTuple):
    """Coefficients for the design less `centre`, and the step that led to them."""

    centre: Array
    coef: Array
    step: Array = None

    def moved(self, step: Array) -> "Point":
        return Point(self.centre, self.coef + step, step)


class Correction(NamedTuple):
    """`function` gives other working weights and residuals.

    It also gets the linear predictor, and each row's squared length after `whitening`.
    """

    whitening: Array
    function: Callable[[Evaluation, Array, Array], tuple[Array, Array]]


def usable_linear(row: Row, product: Array) -> Array:
    """Return the linear predictor, or 0 in a row without weight, which may hold anything."""
    linear = row.plus_offset(product)
    # A NaN must still show.
    return linear if row.weights is None else linear * row.place.float64(row.weights != 0)


def working_design(
    design: Design, response: Response, point: Point, correction: Correction | None = None
) -> Design:
    """Return the design whose least-squares fit is the Newton step from `point`.

    Its totals are the deviance and, after a step, how far that moved the linear predictor: towards
    the responses, and away from them.
    """
    family, has_step = response.family, point.step is not None

    def function(row: Row) -> Outputs:
        xp, y, prior = row.place.xp, response.values(row), row.weights
        linear = usable_linear(row, row.products[-1])
        found = family.evaluate(y, linear)
        weight, residual = found.working_weight, found.working_residual
        moves: tuple[Array, ...] = ()
        if has_step:
            counts = weight > _SETTLED if prior is None else weight * prior > _SETTLED * prior
            moved = xp.where(counts, row.products[0], 0.0)
            towards = family.separation_sign(y) * moved
            moves = towards, xp.abs(moved) - towards
        if correction is not None:
            weight, residual = correction.function(found, linear, row.spread)
        return Outputs(row.weighted(weight), residual, (row.weighted(found.deviance),), moves)

    xp = place_of(point.coef).xp
    matrix = xp.stack([point.step, point.coef], axis=1) if has_step else point.coef[:, None]
    if correction is not None:
        matrix = xp.concat([correction.whitening, matrix], axis=1)
    place, n_whitened = design.place, matrix.shape[1] - 1 - has_step
    reweighting = Reweighting(
        function, place.put(point.centre), for_rows(matrix, place), n_whitened
    )
    return design._replace(reweighting=reweighting)


def deviance_at(design: Design, response: Response, point: Point) -> float:
    job = Pass(lambda block: block.totals, streaming=True)
    return working_design(design, response, point).reduce(job).on_host()[0]
