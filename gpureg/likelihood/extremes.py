"""Predictor values so far beyond the rest of their column that float64 cannot fit them."""

from itertools import compress

from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError, NoRowsError, listed
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.links import LEAST_SLOPE
from gpureg.likelihood.stages import Optimum
from gpureg.likelihood.steps import next_centre
from gpureg.likelihood.working import at_point
from gpureg.linalg.moments import first_pass

# A row that adds 1e-4 of a column's weighted norm changes the eighth digit of a standard error.
_SWAYS_AT_FLOOR = LEAST_SLOPE**0.5 / 1e-4
# A step of a row whose root weight is below this is lost in the rounding of the other rows.
_LEAST_ROOT_WEIGHT = 1e-13
# A row whose linear predictor is beyond this no longer holds the slope near 0.
_RELEASED = 1e6


def check_far_values(
    optimum: Optimum, response: Response, magnitudes: Array, weight: float
) -> None:
    """Raise if a row of next to no weight still decides a slope or its error.

    `magnitudes` has the size of a sum of each column, and `weight` is a typical working weight.
    """
    solution = optimum.solution
    norms = to_host(solution.factor.scale)[:-1]
    is_far = magnitudes * (_LEAST_ROOT_WEIGHT * min(weight, 1.0) ** 0.5) > norms
    if not is_far.any():
        return
    holds_slope = abs(to_host(optimum.point.coef)) * magnitudes < _RELEASED
    errors = abs(to_host(solution.inverse).diagonal()) / norms
    is_far &= (holds_slope | (magnitudes * errors * _SWAYS_AT_FLOOR > 1)) & ~to_host(
        solution.aliased
    )
    if is_far.any() and (is_far := is_far & _varies(optimum, response, weight)).any():
        raise DataError(
            f"{listed(list(compress(optimum.design.columns.names, is_far)))}: some value is over "
            "1e25 times the others, which is too far out to fit. If it is a code for a "
            "missing value, replace it by NaN."
        )


def _varies(optimum: Optimum, response: Response, weight: float) -> Array:
    """Flag the columns that vary among the rows that have kept some weight.

    Any other, such as the dummy of a level that is all but separated, has no value that is far
    beyond the rest, and its huge standard error is right.
    """
    design, least = optimum.design, 1e-16 * min(weight, 1.0)

    def outputs(row: Row, y: Array, linear: Array) -> Outputs:
        has_weight = response.family.evaluate(y, linear).working_weight > least
        return Outputs(row.weighted(row.place.float64(has_weight)), 0 * y)

    working = design._replace(reweighting=at_point(design, response, optimum.point, outputs))
    try:
        # About a centre that a far row has pulled away, the others could pass for constant.
        centre = next_centre(*first_pass(working, centre=0 * optimum.point.centre))
    except NoRowsError:
        return True
    gram = to_host(first_pass(working, centre=centre)[1].gram)
    squares, sums = gram.diagonal()[:-1], gram[0, :-1] * design.columns.intercept
    return ~(squares - sums * (sums / (gram[0, 0] or 1.0)) <= 1e-12 * squares)
