"""A generalised model at given coefficients, as the weighted design of its next step."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from gpureg.backend.kernels.passes import Pass, downloaded
from gpureg.backend.kernels.portable import assemble
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row, RowFunction
from gpureg.backend.place import Array, place_of
from gpureg.data.design.design import Design
from gpureg.inference.prediction import for_rows
from gpureg.likelihood.families.base import Evaluation, Response
from gpureg.likelihood.links import LEAST_SLOPE
from gpureg.linalg.moments import working_place

# A row whose weight has reached its floor does not delay convergence. Until then it does, since
# with a large enough predictor value it still holds the information of a whole column.
_SETTLED = 2 * LEAST_SLOPE

Information = Literal["expected", "observed"]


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


def usable_pair(response: Response, row: Row, product: Array) -> tuple[Array, Array]:
    """Return y and the linear predictor, with values in range for a row without weight."""
    y, linear = response.values(row), usable_linear(row, product)
    if row.weights is None:
        return y, linear
    unused, family = row.weights == 0, response.family
    if family.bounds != (-math.inf, math.inf) or family.link.has_units:
        linear = linear + row.place.float64(unused) * family.link.linear(0.5)
    return row.place.xp.where(unused, 1.0, y), linear


def working_design(
    design: Design, response: Response, point: Point, correction: Correction | None = None,
    information: Information = "expected",
) -> Design:  # fmt: skip
    """Return the design whose least-squares fit is the Newton step from `point`.

    Its sums are the deviance and then, for a link with units, the weighted squares of the linear
    predictor, or else the weights if no intercept gives their sum. Its maxima say how far a step
    moved rows towards their responses and away or, with no step, are minus the least weight.
    """
    family, has_step = response.family, point.step is not None
    has_intercept = design.columns.intercept
    evaluate = family.evaluate if information == "expected" else family.observed

    def function(row: Row) -> Outputs:
        xp, prior = row.place.xp, row.weights
        y, linear = usable_pair(response, row, row.products[-1])
        found = evaluate(y, linear)
        weight, residual = found.working_weight, found.working_residual
        sums = [row.weighted(found.deviance)]
        if family.link.has_units:
            sums.append(row.weighted(weight * linear * linear))
        elif not has_intercept:
            sums.append(row.weighted(weight))
        if has_step:
            counts = weight > _SETTLED if prior is None else weight * prior > _SETTLED * prior
            moved = xp.where(counts, family.relative_move(linear, row.products[0]), 0.0)
            towards = family.separation_sign(y) * moved
            maxima: tuple[Array, ...] = towards, xp.abs(moved) - towards
        else:
            maxima = (
                -weight if prior is None else xp.where(prior > 0, -weight * prior, -math.inf),
            )
        if correction is not None:
            weight, residual = correction.function(found, linear, row.spread)
        return Outputs(row.weighted(weight), residual, (*sums,), maxima)

    place, n_whitened = design.place, 0 if correction is None else correction.whitening.shape[1]
    # The last row is the response's, and stays 0.
    matrix = place_of(point.coef).zeros((point.centre.shape[0], n_whitened + 1 + has_step))
    matrix[:-1, -1] = point.coef
    if has_step:
        matrix[:-1, -2] = point.step
    if correction is not None:
        matrix[:-1, :n_whitened] = correction.whitening
    reweighting = Reweighting(function, place.put(point.centre), place.put(matrix), n_whitened)
    return design._replace(reweighting=reweighting)


def reweighted_gram(design: Design, reweighting: Reweighting) -> tuple[Array, list[float]]:
    """Return the cross-products about a row function's centre, under it, and its totals."""
    kernels, layout, place = design.kernels, design.columns.layout, working_place(design)
    job = Pass(
        lambda block: kernels.gram(block, reweighting.centre, reweighting),
        row_cells=reweighting.width if reweighting.n_whitened else 0,
        result_cells=layout.gram_cells,
        streaming=True,
        reweighting=reweighting,
    )
    parts = design.reduce(job) if place is design.place else downloaded(design.reduce(job))
    return place.put(assemble(parts, layout)), parts.totals.on_host()


def at_point(
    design: Design,
    response: Response,
    point: Point,
    outputs: Callable[[Row, Array, Array], Outputs],
) -> Reweighting:
    """Return the row function that gives `outputs` of a row, its y and its linear predictor."""

    def function(row: Row) -> Outputs:
        return outputs(row, *usable_pair(response, row, row.products[0]))

    return _seeing(design, point, function)


def _seeing(design: Design, point: Point, function: RowFunction) -> Reweighting:
    place = design.place
    return Reweighting(function, place.put(point.centre), for_rows(point.coef[:, None], place))


def totals_at(
    design: Design,
    response: Response,
    point: Point,
    outputs: Callable[[Row, Array, Array], Outputs],
) -> list[float]:
    """Return the sums and the maxima of some `outputs` over all rows."""
    return _totals_of(design, at_point(design, response, point, outputs))


def _totals_of(design: Design, reweighting: Reweighting) -> list[float]:
    job = Pass(lambda block: block.totals, streaming=True)
    return design._replace(reweighting=reweighting).reduce(job).on_host()


def deviance_at(design: Design, response: Response, point: Point) -> float:
    def outputs(row: Row, y: Array, linear: Array) -> Outputs:
        return Outputs(sums=(row.weighted(response.family.evaluate(y, linear).deviance),))

    return totals_at(design, response, point, outputs)[0]


def longest_move(design: Design, step: Point) -> float:
    """Return the most that a step changes the linear predictor of a row with weight."""

    def function(row: Row) -> Outputs:
        xp, move = row.place.xp, row.place.xp.abs(row.products[0])
        return Outputs(
            maxima=(move if row.weights is None else xp.where(row.weights > 0, move, 0.0),)
        )

    return _totals_of(design, _seeing(design, step, function))[0]
