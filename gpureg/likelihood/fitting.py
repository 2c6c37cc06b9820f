"""A whole fit: the null model, a start from a sample, the optimum, and smaller models within it."""

import math
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.place import Array, place_of
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.reshaping import projected, thinned, with_blocks, with_terms
from gpureg.errors import NO_USABLE_ROWS, DataError
from gpureg.inference.prediction import for_rows, linear_predictor, whitening
from gpureg.likelihood.approach import approach, pays
from gpureg.likelihood.control import TOLERANCE
from gpureg.likelihood.edges import OutOfRangeError, start_in_range
from gpureg.likelihood.extremes import check_far_values
from gpureg.likelihood.families.base import Family, Response, Totals
from gpureg.likelihood.families.negative_binomial import NegativeBinomial
from gpureg.likelihood.newton import Goal, maximise
from gpureg.likelihood.stages import Fallback, Optimum
from gpureg.likelihood.steps import recentred
from gpureg.likelihood.survey import Survey, Terms, reduce_terms, survey_of
from gpureg.likelihood.theta import with_theta
from gpureg.likelihood.working import Point, deviance_at, usable_pair
from gpureg.linalg.factor import Factor
from gpureg.linalg.moments import check_size, rough_centre, working_place
from gpureg.linalg.solve import Solution

_SAMPLE_CELLS = 3_000_000
_SAMPLE_ROWS = 150_000
_CANCELLED = 1e-4
# Gradient steps gain only a digit or two each, so they stop at this root mean square error of the
# linear predictor. The information there has 7 or 8 digits, and the last step gives coef all.
_APPROACHED = 1e-6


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
    if firth and family.estimates_dispersion:
        raise DataError("Firth's correction needs a family whose dispersion is known.")
    if firth and not family.is_canonical:
        raise DataError("Firth's correction needs the logit link, or Poisson's log link.")
    design, response, totals, survey = read_response(opened, family, event)
    constant, null_deviance = null_fit(design, response, totals, has_offset)
    null = _safe_start(design, response, constant, null_deviance)
    optimum, response = _from_sample(design, response, null, firth)
    check_far_values(optimum, response, survey.magnitudes, family.typical_weight(totals))
    if _estimates_theta(response):
        null_deviance = null_fit(design, response, totals, has_offset)[1]
    return Fitted(optimum, response, null_deviance, saturated_loglik(design, response, totals))


def read_response(
    opened: Opened, family: Family, event: object
) -> tuple[Design, Response, Totals, Survey]:
    """Make the first pass, which settles the design, and check the response."""
    if event is not None and not family.has_trials:
        raise DataError("event belongs to the binomial family.")
    opened.expect_passes()
    design, survey = opened.first(lambda design: survey_of(design, family.survey_terms))
    if not survey.weight:
        raise DataError(NO_USABLE_ROWS)
    family.check(design, survey)
    if not survey.is_finite:
        raise DataError("The values are too large for float64: their sums overflow. Rescale them.")
    return design, *family.read(design, survey, event), survey


def search_from(
    design: Design, response: Response, totals: Totals, start: Point | None = None,
    goal: Goal = "estimates",
) -> tuple[Optimum, Response, float]:  # fmt: skip
    """Fit a design whose response has been read. Also return the saturated log-likelihood."""
    null = _safe_start(design, response, totals.constant - totals.offset / totals.weight, math.inf)
    optimum, response = _maximised(design, response, start or null.point, null, goal=goal)
    return optimum, response, saturated_loglik(design, response, totals)


def saturated_loglik(design: Design, response: Response, totals: Totals) -> float:
    family = response.family
    if not isinstance(family, NegativeBinomial):
        return totals.loglik
    found = reduce_terms(design, lambda rows: Terms((rows.weighted(family.saturated(rows.y)),)))
    return found.sums[0]


def _estimates_theta(response: Response) -> bool:
    return isinstance(response.family, NegativeBinomial) and response.family.estimates_theta


def _maximised(
    design: Design, response: Response, start: Point, null: Fallback, *, goal: Goal, **options: Any
) -> tuple[Optimum, Response]:
    def fit(response: Response, last: Optimum | None, is_rough: bool = False) -> Optimum:
        is_usable = last is not None and last.unbounded is None and not last.at_edge
        point = last.point._replace(step=None) if last and is_usable else start
        fallback = None if point is null.point else null
        own = "start" if is_rough else goal
        return maximise(design, response, point, fallback=fallback, goal=own, **options)

    if not _estimates_theta(response):
        return fit(response, None), response
    # Deviances under different thetas cannot be compared.
    null = null._replace(deviance=math.inf)
    return with_theta(response, fit, is_rough=goal == "start")


def null_fit(
    design: Design, response: Response, totals: Totals, has_offset: bool
) -> tuple[float, float]:
    """Return the intercept (or 0) and the deviance of the model without predictors."""
    family, intercept = response.family, design.columns.intercept
    constant = totals.constant - totals.offset / totals.weight if intercept else 0.0
    if not has_offset:
        terms = totals.kernel, -totals.y * constant, totals.weight * family.cumulant(constant)
        # With large counts these sums cancel, and the rows' own deviances have to be added up.
        # So they do for a family without a cumulant, whose terms are NaN.
        if sum(terms) > _CANCELLED * sum(map(abs, terms)):
            return constant, 2 * sum(terms)
    if not (intercept and has_offset):
        return constant, _deviance_of_constant(design, response, constant)
    alone = with_terms(design, []) if design.columns.layout.n_columns > 1 else design
    small = working_place(alone)
    optimum = maximise(alone, response, Point(small.zeros(2), small.full(1, constant)))
    return float(optimum.point.coef[0]), optimum.deviance


def _deviance_of_constant(design: Design, response: Response, constant: float) -> float:
    def function(row: Row) -> Outputs:
        y, linear = usable_pair(response, row, row.place.full(row.response.shape, constant))
        return Outputs(sums=(row.weighted(response.family.evaluate(y, linear).deviance),))

    job = Pass(partial(design.kernels.totals, function=function), row_cells=0, streaming=True)
    return design.reduce(job).on_host()[0]


def _safe_start(design: Design, response: Response, constant: float, deviance: float) -> Fallback:
    """Return the null model or, where that may be far off or out of range, the nearest constant."""
    centre, family = working_place(design).put(rough_centre(design)), response.family
    size, intercept = centre.shape[0] - 1, design.columns.intercept
    coef = [constant * intercept, *[0.0] * size][:size]
    point = Point(centre, place_of(centre).asarray(coef))
    if size and not intercept and (family.link.has_units or not family.is_canonical):
        return Fallback(start_in_range(design, response, point, maximise), math.inf, size)
    return Fallback(point, deviance, size)


def _from_sample(
    design: Design, response: Response, null: Fallback, firth: bool
) -> tuple[Optimum, Response]:
    """Start from the fit to a sample of the rows, which spares the first passes over all of them.

    On a wide design, that fit's information also steers steps by the gradient alone.
    """
    layout, n_rows = design.columns.layout, design.n_rows or 0
    count = min(
        n_rows // 10, _SAMPLE_ROWS, max(_SAMPLE_CELLS // layout.n_dense, 20 * layout.n_columns)
    )
    start, tolerance, passes, sample = null.point, TOLERANCE, 0, None
    if count >= max(20 * layout.n_columns, 2000):
        with suppress(DataError):
            few = thinned(design, count)
            sample, response = _maximised(few, response, null.point, null, goal="start")
            start = sample.point._replace(step=None)
    if sample and pays(design) and not (firth or response.family.link.has_units):
        factor, scale = sample.solution.factor, (design.n_kept / sample.n_kept) ** 0.5
        if factor.intercept and sample.solution.dependence is None:
            basis = recentred(whitening(sample.solution), factor.centre, start.centre) / scale
            enough = _APPROACHED * float(factor.scale[0]) * scale / 2
            start, passes = approach(design, response, start, basis, enough)
            start, tolerance = start._replace(step=None), _APPROACHED
    optimum, response = _maximised(
        design, response, start, null, goal="estimates", firth=firth, tolerance=tolerance
    )
    return optimum._replace(passes=optimum.passes + passes), response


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
    design: Design, response: Response, solution: Solution, directions: Array, n_unbounded: int,
    held: Array = None,
) -> float:  # fmt: skip
    """Return the least deviance among the models that whitened `directions` span.

    `n_unbounded` counts the directions in which the whole model is separated. `held` is a whitened
    vector at right angles to the directions, which is added to every model.
    """
    place, factor, basis = place_of(directions), solution.factor, whitening(solution)
    size, fixed = directions.shape[1], 0 * solution.coef if held is None else basis @ held
    if not size:
        deviance = deviance_at(design, response, Point(factor.centre, fixed))
        return math.inf if math.isnan(deviance) else deviance
    if held is not None:
        design = _with_offset(design, Point(factor.centre, fixed))
    within = projected(design, factor.centre, basis @ directions)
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
    try:
        point = point if held is None else start_in_range(within, response, point, maximise)
        return maximise(within, response, point, goal=goal).deviance
    except OutOfRangeError:
        return math.inf


def _with_offset(design: Design, point: Point) -> Design:
    """Return the design whose offset is the linear predictor at a point."""
    kernels, centre = design.kernels, design.place.put(point.centre)
    matrix = for_rows(point.coef[:, None], design.place)

    def change(block: Block) -> Block:
        offset = linear_predictor(block, kernels.times(block, centre, matrix), 0.0)
        return block._replace(offset=offset)

    return with_blocks(design, change)
