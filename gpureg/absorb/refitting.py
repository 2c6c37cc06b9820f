"""The bootstrap of a fit with many absorbed levels, whose effects are found anew in each draw."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gpureg.absorb.generalised import maximum_of
from gpureg.absorb.linear import Projection
from gpureg.absorb.panel import Panel
from gpureg.absorb.solver import Solver
from gpureg.absorb.within import demeaned, spread_pass
from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.selecting import rewritten, selection
from gpureg.data.encoding.encoding import Columns
from gpureg.errors import DataError
from gpureg.inference.bootstrap import row_counts
from gpureg.inference.residuals import FittedRows
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.rows import LikelihoodRows
from gpureg.linalg.climb import factorise
from gpureg.linalg.moments import first_pass
from gpureg.linalg.solve import Solution

# With up to so many dummies, it is faster to write them out and to refit all draws together.
FEW_DUMMIES = 100


def refits(
    rows: FittedRows, projection: Projection, draws: int, seed: int, *, by_cluster: bool
) -> tuple[Array, int]:
    """Return what `bootstrap` does for the model with all its dummies, less their columns."""
    panel, raw = projection.panel, projection.raw
    kept = np.flatnonzero(~to_host(rows.solution.aliased)).tolist()
    counts, n_units = row_counts(rows, draws, seed, by_cluster=by_cluster)
    fit: Callable[[Panel], Array] = _least_squares
    if isinstance(rows, LikelihoodRows):
        fit = partial(_likeliest, rows.response, float(to_host(projection.within.centre)[-1]))
    found = np.full((draws, len(raw.columns.names)), np.nan)
    for coef, factors in zip(found, counts if kept else (), strict=False):
        try:
            coef[kept] = fit(_resample(panel, raw, kept, factors))
        except DataError:
            # No rows are left, or there is no maximum. The bootstrap reports such draws.
            continue
    return found, n_units


def _resample(panel: Panel, raw: Design, kept: list[int], factors: Array) -> Panel:
    """Return the panel of the `kept` columns in which each row counts `factors` times as much."""
    frequencies = factors if panel.frequencies is None else np.rint(factors * panel.frequencies)
    weights = factors if panel.weights is None else factors * panel.weights
    own_weights, own_frequencies = raw.place.put(weights), raw.place.put(frequencies)
    layout, cut = selection(raw.columns.layout, kept)
    roundoff = tuple(raw.columns.roundoff[j] for j in (*kept, -1))

    def rewrite(block: Block, rows: slice) -> Block:
        return cut(block)._replace(weights=own_weights[rows], frequencies=own_frequencies[rows])

    columns = Columns(("",) * len(kept), layout, roundoff, raw.columns.response)
    design = rewritten(raw, columns, rewrite, 0)._replace(encoding=None)
    panel = replace(panel, design=design, weights=weights, frequencies=frequencies)
    return panel.without(factors == 0)


def _least_squares(panel: Panel) -> Array:
    raw = panel.design
    solver = Solver.of(panel.dummies, raw.place.put(panel.weights))
    found = demeaned(raw, solver, spread_pass(raw)[1])
    solution = factorise(found.design, found.moments, "auto").solution
    return np.where(_undetermined(solution), np.nan, to_host(solution.coef))


def _likeliest(response: Response, constant: float, panel: Panel) -> Array:
    search, found = maximum_of(panel, panel.design, response, constant)
    while found.separated is not None:
        panel = panel.without(found.separated)
        search, found = maximum_of(panel, panel.design, response, constant)
    if len(search.kept) == len(found.point.coef):
        return found.point.coef
    design, moments = first_pass(found.point.design(search.raw, found.roundoff))
    solution = factorise(design, moments, "auto").solution
    return np.where(_undetermined(solution), np.nan, found.point.coef)


def _undetermined(solution: Solution) -> Array:
    flags = to_host(solution.aliased)
    return flags if solution.dependence is None else flags | to_host(solution.involved)
