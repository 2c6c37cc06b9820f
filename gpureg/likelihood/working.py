"""A generalised model at given coefficients, as the weighted design of its next step."""

from typing import Any, NamedTuple

from gpureg.backend import products
from gpureg.backend.block import Block
from gpureg.backend.passes import Pass
from gpureg.backend.place import Array
from gpureg.data.design import Design
from gpureg.data.reshaping import with_blocks
from gpureg.inference.prediction import for_rows, linear_predictor
from gpureg.likelihood.response import Response

# A row that is fitted this well has no say in anything, so it does not delay convergence.
_SETTLED = 1e-40


class Point(NamedTuple):
    """Coefficients for the design less `centre`, and the step that led to them."""

    centre: Array
    coef: Array
    step: Array = None


def working_design(
    design: Design, response: Response, point: Point, *, drop_below: float = 0.0, firth: Any = None
) -> Design:
    """Return the design whose least-squares fit is the Newton step from `point`.

    Its blocks' totals are the deviance, and a list of how far the last step moved the linear
    predictor: towards the responses, and away from them. Rows whose gap is under `drop_below` lose
    their weight. `firth` is the centre and whitening of the information at `point`.
    """
    place, xp, family = design.place, design.place.xp, response.family
    columns = [point.coef] if point.step is None else [point.step, point.coef]
    centre = place.put(point.centre)
    matrix = for_rows(xp.stack([*map(place.put, columns)], axis=1), place)
    if firth is not None:
        own_centre, whitening = place.put(firth[0]), for_rows(firth[1], place)

    def change(block: Block) -> Block:
        y, product = response.values(block), products.times(block, centre, matrix)
        linear = linear_predictor(block, product, 0.0)
        prior = None if block.weights is None else place.float64(block.weights)
        if prior is not None:
            # A row without weight may hold anything. A NaN must still show.
            linear = linear * place.float64(prior != 0)
        gap, variance, deviance = family.local(y, linear)
        moves = []
        if point.step is not None and block.n_rows:
            counts = variance > _SETTLED if prior is None else variance * prior > _SETTLED * prior
            moved, side = xp.where(counts, product[:, 0], 0.0), family.side(y)
            towards = side * moved
            moves = [xp.stack([xp.max(towards), xp.max(xp.abs(moved) - towards)])]
        weights = variance if prior is None else variance * prior
        residuals = gap / variance
        if firth is not None:
            whitened = products.times(block, own_centre, whitening)
            spread = products.row_dots(whitened, whitened)
            # Firth's score adds h bend / 2. Counting h as further trials keeps steps from
            # overshooting.
            trials = 1 + variance * spread * float(family.name == "binomial")
            residuals = (residuals + spread * family.bend(y - gap) / 2) / trials
            weights = weights * trials
        if drop_below:
            weights = xp.where((xp.abs(gap) < drop_below) & (family.side(y) != 0), 0.0, weights)
        total = xp.sum(deviance) if prior is None else deviance @ prior
        return block._replace(
            response=residuals, weights=weights, offset=None, totals=(total, moves)
        )

    return with_blocks(design, change)


def deviance_at(design: Design, response: Response, point: Point) -> float:
    return float(
        working_design(design, response, point).reduce(Pass(lambda block: block.totals[0]))
    )
