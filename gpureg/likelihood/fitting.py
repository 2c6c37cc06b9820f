"""A whole fit: the null model, a start from a sample, the optimum, and smaller models within it."""

from contextlib import suppress
from typing import NamedTuple

from gpureg.backend.place import Array, place_of
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.reshaping import projected, thinned, with_terms
from gpureg.errors import NO_USABLE_ROWS, DataError
from gpureg.inference.prediction import whitening
from gpureg.likelihood.extremes import check_far_values
from gpureg.likelihood.families.base import Family, Response, Totals
from gpureg.likelihood.newton import Goal, maximise
from gpureg.likelihood.stages import Fallback, Optimum
from gpureg.likelihood.survey import Survey, survey_of
from gpureg.likelihood.working import Point, deviance_at
from gpureg.linalg.factor import Factor
from gpureg.linalg.moments import check_size, rough_centre, working_place
from gpureg.linalg.solve import Solution

_SAMPLE_CELLS = 3_000_000
_SAMPLE_ROWS = 150_000
_CANCELLED = 1e-4


class Fitted(NamedTuple):
    optimum: Optimum
    response: Response
    null_deviance: float
    saturated_loglik: float


def fit_likelihood(
    opened: Opened, family: Family, event: object, *, firth: bool, has_offset: bool
) -> Fitted:
    # Newton's steps hold as many further matrices as one fold would.
    check_size(opened.provisional.columns.layout.n_columns, n_folds=1)
    if event is not None and not family.has_trials:
        raise DataError("event belongs to the binomial family.")
    if firth and family.estimates_dispersion:
        raise DataError("Firth's correction needs a family whose dispersion is known.")
    design, survey = opened.first(lambda design: survey_of(design, family.survey_terms))
    _check_response(design, family, survey)
    response, totals = family.read(design, survey, event)
    centre = working_place(design).put(rough_centre(design))
    constant, null_deviance = _null_fit(design, response, totals, has_offset)
    null = Point(centre, place_of(centre).asarray([constant] + [0.0] * (centre.shape[0] - 2)))
    start = _sample_start(design, response, null)
    fallback = None if start is null else Fallback(null, null_deviance, null.coef.shape[0])
    optimum = maximise(design, response, start, firth=firth, fallback=fallback)
    check_far_values(optimum, survey.magnitudes, totals.y / totals.weight)
    return Fitted(optimum, response, null_deviance, totals.loglik)


def _check_response(design: Design, family: Family, survey: Survey) -> None:
    if not survey.weight:
        raise DataError(NO_USABLE_ROWS)
    family.check(design, survey)
    if not survey.is_finite:
        raise DataError("The values are too large for float64: their sums overflow. Rescale them.")


def _null_fit(
    design: Design, response: Response, totals: Totals, has_offset: bool
) -> tuple[float, float]:
    """Return the intercept (or 0) and the deviance of the model without predictors."""
    family, intercept, place = response.family, design.columns.intercept, working_place(design)
    constant = totals.constant - totals.offset / totals.weight if intercept else 0.0
    if not has_offset:
        terms = totals.kernel, -totals.y * constant, totals.weight * family.cumulant(constant)
        # With large counts these sums cancel, and the rows' own deviances have to be added up.
        # So they do for a family without a cumulant, whose terms are NaN.
        if sum(terms) > _CANCELLED * sum(map(abs, terms)):
            return constant, 2 * sum(terms)
    if not intercept:
        size = design.columns.layout.n_columns
        return 0.0, deviance_at(design, response, Point(place.zeros(size + 1), place.zeros(size)))
    alone = with_terms(design, [])
    small = working_place(alone)
    optimum = maximise(alone, response, Point(small.zeros(2), small.full(1, constant)))
    return float(optimum.point.coef[0]), optimum.deviance


def _sample_start(design: Design, response: Response, null: Point) -> Point:
    """Return the fit to a sample of the rows, which spares the first passes over all of them."""
    layout, n_rows = design.columns.layout, design.n_rows or 0
    count = min(
        n_rows // 10, _SAMPLE_ROWS, max(_SAMPLE_CELLS // layout.n_dense, 20 * layout.n_columns)
    )
    if count >= max(20 * layout.n_columns, 2000):
        with suppress(DataError):
            optimum = maximise(thinned(design, count), response, null, goal="start")
            return optimum.point._replace(step=None)
    return null


def solution_at(optimum: Optimum) -> Solution:
    """Return the optimum as the least-squares solution whose response is the linear predictor."""
    solution, point, old = optimum.solution, optimum.point, optimum.solution.factor
    place, coef = place_of(point.coef), point.coef
    xp = place.xp

    def about(centre: Array) -> Array:
        shift = (centre - point.centre)[:-1] @ coef
        return xp.concat([coef[:1] + shift, coef[1:]]) if old.intercept else coef

    column = old.r[:, :-1] @ (about(old.centre) * old.scale[:-1])
    # The working residuals have no part in any result, so a residual of norm 1 stands in.
    norm = xp.sqrt(column @ column + 1)
    r = xp.concat(
        [old.r[:, :-1], (column + place.eye(column.shape[0])[-1, :])[:, None] / norm], axis=1
    )
    scale = xp.concat([old.scale[:-1], norm[None]])
    centre = xp.concat([old.centre[:-1], place.zeros(1)])
    return solution._replace(
        factor=Factor(r, scale, centre, old.intercept),
        effects=solution.coordinates(column[:, None])[:, 0] / norm,
        residual=1 / norm,
        coef=about(0 * old.centre),
    )


def deviance_within(
    design: Design, response: Response, solution: Solution, directions: Array, n_unbounded: int
) -> float:
    """Return the least deviance among the models that whitened `directions` span.

    `n_unbounded` counts the directions in which the whole model is separated.
    """
    place, factor = place_of(directions), solution.factor
    size = directions.shape[1]
    if not size:
        return deviance_at(design, response, Point(factor.centre, 0 * solution.coef))
    within = projected(design, factor.centre, whitening(solution) @ directions)
    # The search starts from a constant: the mean linear predictor of the rows that have weight.
    null = float(solution.centred_coef[0]) if n_unbounded < solution.rank else 0.0
    start = (
        directions[0, :] * (null * factor.scale[0] / solution.inverse[0, 0])
        if factor.intercept
        else place.zeros(size)
    )
    small = working_place(within)
    point = Point(small.zeros(size + 1), small.put(start))
    # The projection leaves rounding noise where a separated column is 0, so no rank can be judged.
    goal: Goal = "deviance" if n_unbounded else "maximum"
    return maximise(within, response, point, goal=goal).deviance
