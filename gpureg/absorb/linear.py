"""Least squares with absorbed effects."""

from typing import NamedTuple

from gpureg.absorb.opening import Model
from gpureg.absorb.panel import Panel, read_panel
from gpureg.absorb.solver import Solver
from gpureg.absorb.within import Demeaned, Spread, Within, demeaned, spread_pass
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import column_numbers
from gpureg.data.design.selecting import of_terms


class Projection(NamedTuple):
    """`raw` has the regressors, and `within` them less the effects, under `solver`'s weights."""

    panel: Panel
    solver: Solver
    raw: Design
    spread: Spread
    within: Within


def leading_terms(design: Design, count: int) -> Design:
    """Return the design without the terms that are only slopes of the effects."""
    return design if count == len(design.columns.terms) else of_terms(design, range(count))


def projected(model: Model) -> tuple[Projection, Demeaned]:
    """Project the effects out of the response, the regressors and any instruments."""
    model.opened.expect_passes()
    design, spread = model.opened.first(spread_pass)
    panel = read_panel(design, model.effects, model.slope_columns(design))
    count = sum(model.counts)
    raw = leading_terms(panel.design, count)
    if panel.used is None:
        spread = spread.of_columns([*column_numbers(design.columns, range(count)), -1])
    else:
        spread = spread_pass(raw)[1]
    weights = None if panel.weights is None else raw.place.put(panel.weights)
    solver = Solver.of(panel.dummies, weights)
    found = demeaned(raw, solver, spread)
    return Projection(panel, solver, raw, spread, found.within), found
