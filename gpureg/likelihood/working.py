"""A generalised model at given coefficients, as the weighted design of its next step."""

from typing import Any, NamedTuple

from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row
from gpureg.backend.place import Array, place_of
from gpureg.data.design.design import Design
from gpureg.inference.prediction import for_rows
from gpureg.likelihood.families import LEAST_VARIANCE
from gpureg.likelihood.response import Response

# A row whose variance has reached its floor does not delay convergence. Until then it does, since
# with a large enough predictor value it still holds the information of a whole column.
_SETTLED = 2 * LEAST_VARIANCE


class Point(NamedTuple):
    """Coefficients for the design less `centre`, and the step that led to them."""

    centre: Array
    coef: Array
    step: Array = None


def usable_linear(row: Row, product: Array) -> Array:
    """Return the linear predictor, or 0 in a row without weight, which may hold anything."""
    linear = row.plus_offset(product)
    # A NaN must still show.
    return linear if row.weights is None else linear * row.place.float64(row.weights != 0)


def working_design(
    design: Design, response: Response, point: Point, *, firth: Any = None
) -> Design:
    """Return the design whose least-squares fit is the Newton step from `point`.

    Its totals are the deviance and, after a step, how far that moved the linear predictor: towards
    the responses, and away from them.
    `firth` is the centre and whitening of the information at `point`.
    """
    family, has_step, is_firth = response.family, point.step is not None, firth is not None

    def function(row: Row) -> Outputs:
        xp, y, prior = row.place.xp, response.values(row), row.weights
        gap, variance, deviance = family.local(y, usable_linear(row, row.products[-1]))
        moves: tuple[Array, ...] = ()
        if has_step:
            counts = variance > _SETTLED if prior is None else variance * prior > _SETTLED * prior
            moved = xp.where(counts, row.products[0], 0.0)
            towards = family.side(y) * moved
            moves = towards, xp.abs(moved) - towards
        weights, residuals = row.weighted(variance), gap / variance
        if is_firth:
            # Firth's score adds h bend / 2. Counting h as further trials keeps steps from
            # overshooting.
            spread = row.spread
            trials = 1 + variance * spread * float(family.name == "binomial")
            residuals = (residuals + spread * family.bend(y - gap) / 2) / trials
            weights = weights * trials
        return Outputs(weights, residuals, (row.weighted(deviance),), moves)

    xp = place_of(point.coef).xp
    matrix = xp.stack([point.step, point.coef], axis=1) if has_step else point.coef[:, None]
    if is_firth:
        matrix = xp.concat([_about(point.centre, *firth), matrix], axis=1)
    place, n_whitened = design.place, matrix.shape[1] - 1 - has_step
    reweighting = Reweighting(
        function, place.put(point.centre), for_rows(matrix, place), n_whitened
    )
    return design._replace(reweighting=reweighting)


def _about(centre: Array, own_centre: Array, whitening: Array) -> Array:
    """Return the whitening for another centre. They differ only if the ones come first."""
    first = whitening[:1, :] + (centre - own_centre)[None, :-1] @ whitening
    return place_of(first).xp.concat([first, whitening[1:, :]])


def deviance_at(design: Design, response: Response, point: Point) -> float:
    job = Pass(lambda block: block.totals, streaming=True)
    return working_design(design, response, point).reduce(job).on_host()[0]
