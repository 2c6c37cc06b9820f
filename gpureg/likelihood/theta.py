"""The negative binomial's shape, by maximum likelihood beside the coefficients."""

import math
from collections.abc import Callable
from dataclasses import replace

from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.place import Array
from gpureg.errors import DataError
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.families.negative_binomial import POISSON_THETA, NegativeBinomial
from gpureg.likelihood.stages import Optimum
from gpureg.likelihood.working import totals_at

_MOST_ROUNDS = 100
_TOLERANCE = 1e-9
_LONGEST_STEP = 2.0
# A theta this far above every mean changes no variance by anything that the counts could show.
_BEYOND = 1e8


def with_theta(
    response: Response, fit: Callable[[Response, Optimum | None], Optimum],
    *, is_rough: bool = False,
) -> tuple[Optimum, Response]:  # fmt: skip
    """Find the root of the profile score for log theta, by Newton's method within a bracket.

    `fit` gives the optimum for one theta, starting from the one before. Theta and the coefficients
    are orthogonal in expectation, so theta's own information is nearly the profile's.
    """
    family = response.family
    assert isinstance(family, NegativeBinomial)
    at, low, high = (
        math.log(100.0 if family.theta == POISSON_THETA else family.theta),
        -math.inf,
        math.inf,
    )
    optimum, last, passes, tolerance = None, None, 0, 0.05 if is_rough else _TOLERANCE
    for _ in range(_MOST_ROUNDS):
        theta = math.exp(at)
        response = replace(response, family=replace(family, theta=theta))
        optimum = fit(response, optimum)
        passes += optimum.passes
        score, information, largest = _terms(optimum, response)
        slope, bend = theta * score, theta * (theta * information - score)
        if last and abs(at - last[0]) < 1e-2 and (slope - last[1]) / (last[0] - at) > 0:
            # The last two slopes tell how much the coefficients give way.
            bend = (slope - last[1]) / (last[0] - at) * bend / ((bend + last[2]) / 2)
        low, high = (at, high) if slope > 0 else (low, at)
        step = slope / bend if bend > 0 else math.copysign(math.inf, slope)
        if abs(step) <= tolerance or high - low <= tolerance:
            se = information**-0.5 if information > 0 else math.nan
            found = replace(family, theta=theta, theta_se=se)
            return optimum._replace(passes=passes), replace(response, family=found)
        if high == math.inf and theta > _BEYOND * largest:
            response = replace(response, family=replace(family, theta=POISSON_THETA))
            optimum = fit(response, optimum)
            return optimum._replace(passes=passes + optimum.passes), response
        if high == math.inf and theta > 100 * largest and step > 0.5:
            step = _LONGEST_STEP
        last = at, slope, theta * (theta * information - score)
        at += max(-_LONGEST_STEP, min(step, _LONGEST_STEP))
        at = at if low < at < high else (low + high) / 2
    raise DataError("The search for theta did not converge. Pass theta=, or use quasipoisson.")


def _terms(optimum: Optimum, response: Response) -> list[float]:
    """Return theta's score and information, and the largest mean."""
    family = response.family
    assert isinstance(family, NegativeBinomial)

    def outputs(row: Row, y: Array, linear: Array) -> Outputs:
        mean = family.link.mean(linear)
        return Outputs(sums=(*map(row.weighted, family.theta_terms(y, mean)),), maxima=(mean,))

    return totals_at(optimum.design, response, optimum.point, outputs)
