"""A fit's rows with some of its effects written out as dummies.

Leaving out or resampling rows would change the effects. Those that are nested in the clusters need
no care, but the others must be fitted again with the regressors.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gpureg.absorb.linear import Projection
from gpureg.absorb.solver import Solver
from gpureg.absorb.within import demeaned, dense_design, spread_pass
from gpureg.backend.kernels.block import Block, Coded, Layout
from gpureg.backend.place import UNIT_ROUNDOFF, Array, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.selecting import rewritten
from gpureg.data.encoding.encoding import Columns
from gpureg.errors import DataError, listed
from gpureg.inference.prediction import predictor_of
from gpureg.inference.residuals import FittedRows
from gpureg.likelihood.fitting import solution_at
from gpureg.likelihood.stages import Optimum
from gpureg.likelihood.working import Point
from gpureg.linalg.climb import factorise
from gpureg.linalg.moments import first_pass

MOST_DUMMIES = 1500


def with_dummies(
    rows: FittedRows, projection: Projection, nested: Sequence[bool], what: str
) -> FittedRows:
    """Return the rows whose first columns are the dummies of the effects that are not `nested`."""
    if all(nested):
        return rows
    dummies = projection.panel.dummies
    weights: Array = projection.solver.weights
    written = [e for e, flag in enumerate(nested) if not flag]
    terms = [term for e in written for term in dummies.effects[e].terms()]
    stops = np.cumsum([0, *(term.size - 1 for term in terms)]).tolist()
    if stops[-1] > MOST_DUMMIES:
        names = listed([projection.panel.levels[e].name for e in written])
        raise DataError(
            f"{what} must fit the effects of {names} again, and is limited to {MOST_DUMMIES:,} of "
            f"their levels. There are {stops[-1]:,}. Use cluster= with the default covariance."
        )
    rows.check()
    old = rows.design.columns
    layout = Layout(
        stops[-1] + len(old.names), False, tuple(slice(*pair) for pair in pairwise(stops))
    )
    roundoff = (UNIT_ROUNDOFF,) * stops[-1] + old.roundoff
    columns = Columns(("",) * stops[-1] + old.names, layout, roundoff, old.response)

    def beside(block: Block, own: slice) -> Block:
        return block._replace(coded=tuple(Coded(*term.of_rows(own)[:2]) for term in terms))

    def weighted(design: Design) -> Design:
        """A generalised model's working weights are those of the solver."""
        if rows.is_linear:
            return design
        return rewritten(
            design, design.columns, lambda block, own: block._replace(weights=weights[own]), 0
        )

    design = rewritten(rows.design, columns, beside, 0)._replace(encoding=None)
    if any(nested):
        solver = Solver.of(dummies.only([e for e, flag in enumerate(nested) if flag]), weights)
        found = demeaned(weighted(design), solver, spread_pass(weighted(design))[1])
        within, size = found.within, layout.n_columns

        def less_nested(block: Block, own: slice) -> Block:
            return block._replace(dense=(within.tile(block, own)[:, :size],), coded=())

        judged = found.design.columns.roundoff[: stops[-1]]
        design = dense_design(design, less_nested, (*judged, *old.roundoff))
    read, moments = first_pass(weighted(design))
    solution = factorise(read, moments, "auto").solution
    if not rows.is_linear:
        place = place_of(solution.coef)
        coef = place.put(np.pad(to_host(rows.solution.coef), (stops[-1], 0)))
        point = Point(place.zeros(layout.n_columns + 1), coef)
        solution = solution_at(
            Optimum(design, point, np.nan, solution, "", rows.n_kept, rows.nobs, 0)
        )
    return replace(
        rows, design=design, solution=solution, predictor=predictor_of(solution, rows.nobs)
    )


def trailing_signs(rows: FittedRows, larger: FittedRows) -> Array:
    """The last whitened columns of the `larger` rows are those of `rows`, times these."""
    own, other = (np.diagonal(to_host(each.solution.inverse)) for each in (rows, larger))
    return np.where(own * other[len(other) - len(own) :] < 0, -1.0, 1.0)
