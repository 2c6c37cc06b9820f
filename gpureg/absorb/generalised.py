"""A generalised fit with absorbed effects: its separated rows, its shape and its null model."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.absorb.linear import Projection, leading_terms
from gpureg.absorb.newton import Maximum, Search
from gpureg.absorb.opening import Model
from gpureg.absorb.panel import Panel, read_panel
from gpureg.absorb.solver import Solver
from gpureg.absorb.within import spread_pass
from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.place import UNIT_ROUNDOFF, Array, to_host
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.selecting import rewritten
from gpureg.data.encoding.encoding import INTERCEPT, Columns
from gpureg.errors import DataError
from gpureg.likelihood import edges, working
from gpureg.likelihood.families.base import Family, Response, Totals
from gpureg.likelihood.fitting import Fitted, null_fit, read_response, search_from
from gpureg.likelihood.newton import maximise
from gpureg.linalg.moments import check_size, working_place

# With few rows in each level, a turn may remove only a tenth of the shape's error.
_MOST_SHAPES = 300


class Found(NamedTuple):
    """The columns `separating` separated `n_separated` observations, and so have no estimate."""

    projection: Projection
    fitted: Fitted
    separating: tuple[int, ...]
    n_separated: int


def fit_absorbed(model: Model, family: Family, event: Any) -> Found:
    check_size(model.opened.provisional.columns.layout.n_columns, n_folds=1)
    design, response, totals, _ = read_response(model.opened, family, event)
    panel = read_panel(
        design, model.effects, model.slope_columns(design), partial(_signs, response)
    )
    n_separated, first_kept, steps = 0, None, 0
    while True:
        raw = leading_terms(panel.design, model.counts[0])
        if panel.used is not None:
            totals = read_response(Opened(_ones(raw)), family, event)[2]
            response = replace(response, size=totals.size)
        search, found = maximum_of(
            panel, raw, response, totals.constant - totals.offset / totals.weight
        )
        first_kept, steps = search.kept if first_kept is None else first_kept, steps + found.steps
        if found.separated is None:
            break
        counts = (
            found.separated if panel.frequencies is None else panel.frequencies[found.separated]
        )
        n_separated += int(counts.sum())
        panel = _without(panel, found.separated)
    search.steps = steps
    found, fitted = _with_shape(search, found, totals)
    response = fitted.response
    null_deviance = null_fit(_ones(raw), response, totals, raw.stated.has_offset)[1]
    projection = Projection(panel, found.solver, raw, search.spread, found.point.within)
    separating = tuple(np.setdiff1d(first_kept, search.kept).tolist()) if n_separated else ()
    return Found(projection, fitted._replace(null_deviance=null_deviance), separating, n_separated)


def _signs(response: Response, block: Block) -> Array:
    xp, y = block.place.xp, response.values(block)
    return response.family.separation_sign(xp.where(xp.isnan(y), 1.0, y))


def _without(panel: Panel, separated: Array) -> Panel:
    try:
        return panel.without(separated)
    except DataError:
        raise DataError(
            "Separation: the regressors and the absorbed effects predict every row perfectly, so "
            "there are no finite estimates."
        ) from None


def _ones(raw: Design) -> Design:
    """Return the design of an intercept alone, on the same rows."""
    roundoff = (UNIT_ROUNDOFF, raw.columns.roundoff[-1])
    columns = Columns((INTERCEPT,), Layout(1, True), roundoff, raw.columns.response)
    alone = rewritten(raw, columns, lambda block, _: block._replace(dense=(), coded=()), 0)
    return alone._replace(encoding=None)


def maximum_of(
    panel: Panel, raw: Design, response: Response, constant: float
) -> tuple[Search, Maximum]:
    dummies, place, size = panel.dummies, raw.place, raw.columns.layout.n_columns
    spread = spread_pass(raw)[1]
    weights = None if panel.weights is None else place.put(panel.weights)
    solver = Solver(dummies, weights, [], None)
    search = Search(
        raw, response, spread, solver, place.put(panel.signs), panel.used is None, np.arange(size)
    )
    if raw.stated.has_offset and response.family.bounds != (-math.inf, math.inf):
        constant = _in_range(raw, response, constant)
    return search, search.maximise(search.origin(constant), is_start=True)


def _in_range(raw: Design, response: Response, constant: float) -> float:
    """Return a constant that keeps every mean in range beside the offset, if there is one.

    A first step that leaves the range is shortened towards it.
    """
    alone = _ones(raw)
    small = working_place(alone)
    with suppress(edges.OutOfRangeError):
        point = working.Point(small.zeros(2), small.zeros(1))
        return float(edges.start_in_range(alone, response, point, maximise).coef[0])
    return constant


def _with_shape(search: Search, found: Maximum, totals: Totals) -> tuple[Maximum, Fitted]:
    """Take the information at the maximum. Any shape is found in turns with it."""
    for _ in range(_MOST_SHAPES):
        design, point = found.point.design(search.raw, found.roundoff), found.point
        place, before = working_place(design), search.response.family
        start = working.Point(place.zeros(len(point.coef) + 1), place.put(point.coef))
        optimum, response, saturated = search_from(design, search.response, totals, start)
        change = 1 / getattr(response.family, "theta", 1) - 1 / getattr(before, "theta", 1)
        if abs(change) * getattr(before, "theta", 1) < 1e-9:
            optimum = optimum._replace(passes=search.steps)
            return found, Fitted(optimum, response, np.nan, saturated)
        search.response = response
        found = search.maximise(point._replace(coef=to_host(optimum.point.coef)), is_start=False)
    raise DataError("The negative binomial's shape did not converge. Try the Poisson family.")
