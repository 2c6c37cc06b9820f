"""The negative binomial's shape, by maximum likelihood beside the coefficients."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.place import Array
from gpureg.errors import DataError
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.families.negative_binomial import POISSON_THETA, NegativeBinomial
from gpureg.likelihood.stages import Optimum
from gpureg.likelihood.working import totals_at

_MOST_ROUNDS = 100
# Until theta's steps are this short, and for at most so many rounds, rough fits will do.
_NEAR, _MOST_ROUGH_ROUNDS = 1e-6, 8
_TOLERANCE = 1e-9
_LONGEST_STEP = 2.0
# A theta this far above every mean changes no variance by anything that the counts could show.
_BEYOND = 1e8

Fit = Callable[[Response, Optimum | None, bool], Optimum]


def with_theta(
    response: Response, fit: Fit,
    *, is_rough: bool = False,
) -> tuple[Optimum, Response]:  # fmt: skip
    """Find the root of the profile score for log theta, by Newton's method within a bracket.

    `fit` gives the optimum for one theta, starting from the one before, and may be asked for a
    rough one. Theta and the coefficients are orthogonal in expectation, so theta's own information
    is nearly the profile's, and one step of the coefficients keeps pace with one of theta.
    """
    family = response.family
    assert isinstance(family, NegativeBinomial)
    at = math.log(100.0 if family.theta == POISSON_THETA else family.theta)
    low, high = -math.inf, math.inf
    optimum, last, passes, tolerance = None, None, 0, 0.05 if is_rough else _TOLERANCE
    # A rough step could take a mean out of its range, unless the link is the logarithm.
    n_rough = 0 if is_rough or family.link.has_units else _MOST_ROUGH_ROUNDS
    for turn in range(_MOST_ROUNDS):
        theta = math.exp(at)
        response = replace(response, family=replace(family, theta=theta))
        found = _roughly(fit, response, optimum) if turn < n_rough else None
        optimum = fit(response, optimum, is_rough) if found is None else found[0]
        score, information, largest = _terms(optimum, response) if found is None else found[1]
        passes += optimum.passes
        slope, bend = theta * score, theta * (theta * information - score)
        if last and abs(at - last[0]) < 1e-2 and (slope - last[1]) / (last[0] - at) > 0:
            # The last two slopes tell how much the coefficients give way. That only flattens the
            # profile: a far steeper secant is a rough fit's error, and would end the search early.
            bend *= min((slope - last[1]) / (last[0] - at) / ((bend + last[2]) / 2), 2.0)
        step = slope / bend if bend > 0 else math.copysign(math.inf, slope)
        if found is not None:
            # Only an exact fit can bound the root, or end the search.
            n_rough = n_rough if abs(step) > _NEAR else 0
        else:
            n_rough, (low, high) = 0, (at, high) if slope > 0 else (low, at)
            if abs(step) <= tolerance or high - low <= tolerance:
                se = information**-0.5 if information > 0 else math.nan
                family = replace(family, theta=theta, theta_se=se)
                return optimum._replace(passes=passes), replace(response, family=family)
            if high == math.inf and theta > _BEYOND * largest:
                response = replace(response, family=replace(family, theta=POISSON_THETA))
                optimum = fit(response, optimum, is_rough)
                return optimum._replace(passes=passes + optimum.passes), response
        if high == math.inf and theta > 100 * largest and step > 0.5:
            step = _LONGEST_STEP
        last = at, slope, theta * (theta * information - score)
        at += max(-_LONGEST_STEP, min(step, _LONGEST_STEP))
        at = at if low < at < high else (low + high) / 2
    raise DataError("The search for theta did not converge. Pass theta=, or use quasipoisson.")


def _roughly(
    fit: Fit, response: Response, last: Optimum | None
) -> tuple[Optimum, list[float]] | None:
    """Return a rough fit and its `_terms`, or None if it has gone astray."""
    with suppress(DataError):
        optimum = fit(response, last, True)
        if all(map(math.isfinite, terms := _terms(optimum, response))):
            return optimum, terms
    return None


def _terms(optimum: Optimum, response: Response) -> list[float]:
    """Return theta's score and information, and the largest mean."""
    family = response.family
    assert isinstance(family, NegativeBinomial)

    def outputs(row: Row, y: Array, linear: Array) -> Outputs:
        mean = family.link.mean(linear)
        return Outputs(sums=(*map(row.weighted, family.theta_terms(y, mean)),), maxima=(mean,))

    return totals_at(optimum.design, response, optimum.point, outputs)
