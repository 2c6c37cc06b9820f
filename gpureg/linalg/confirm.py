"""A look at single rows, after norms have called a column constant or a fit exact.

The rounding in a norm grows with the number of rows, until it hides a row that plainly differs.
"""

import math
from collections.abc import Callable

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.linalg.factor import column_norms
from gpureg.linalg.rank import FACTOR_NOISE, LAST_DIGIT
from gpureg.linalg.solve import Solution, centre_norms

# One row's rounding may be so many times what the norms allow a typical row.
_ONE_ROW = 8
# A constant's values span no more than this share of their size.
CONSTANT_RANGE = 2 * _ONE_ROW * LAST_DIGIT


def false_constants(design: Design, solution: Solution) -> Array:
    """Return the numbers of the columns that are constant by their norms but not by their range."""
    factor, place = solution.factor.on_host(), design.place
    floors = 2 * LAST_DIGIT * np.abs(centre_norms(factor)[:-1])
    if not floors.max() > FACTOR_NOISE:
        return np.zeros(0, dtype=int)
    spreads = column_norms(factor.r[1:, :-1])
    (doubtful,) = np.nonzero((spreads > FACTOR_NOISE) & (spreads <= floors))
    if not len(doubtful):
        return doubtful
    chosen = place.put(np.float64(np.arange(len(factor.centre))[:, None] == doubtful))
    centre, xp = place.put(factor.centre), place.xp

    def both_ways(block: Block) -> Array:
        values = design.kernels.times(block, centre, chosen)
        used = block.row_weights()[:, None] > 0
        return xp.where(used, xp.concat([values, -values], axis=1), -math.inf)

    ranges = _maxima(design, both_ways, 2 * len(doubtful)).reshape(2, -1).sum(axis=0)
    return doubtful[ranges > CONSTANT_RANGE * np.abs(factor.centre[doubtful])]


def has_real_residual(design: Design, solution: Solution, rounding: float, nobs: int) -> bool:
    """Say whether some row's residual is beyond rounding. `solution` is not yet judged exact.

    `rounding` is as for `judged_exact`.
    """
    if not float(solution.residual) * math.sqrt(nobs) > _ONE_ROW * rounding:
        return False
    place, xp = design.place, design.place.xp
    vector = np.append(-to_host(solution.centred_coef), 1.0)[:, None]
    offset = float(np.abs(to_host(solution.factor.centre)) @ np.abs(vector[:, 0]))
    centre, vector = place.put(solution.factor.centre), place.put(vector)

    def residuals_and_noise(block: Block) -> Array:
        tile = make_tile(block, centre)
        sizes = tile.holding([xp.abs(array) for array in tile.arrays()]).times(xp.abs(vector))
        offsets = offset * xp.sqrt(block.row_weights())[:, None]
        noise = LAST_DIGIT * offsets + (LAST_DIGIT + rounding) * sizes
        return xp.concat([xp.abs(tile.times(vector)), noise], axis=1)

    residual, noise = _maxima(design, residuals_and_noise, 2)
    return bool(residual > _ONE_ROW * noise)


def _maxima(design: Design, values: Callable[[Block], Array], width: int) -> Array:
    """Return, on the host, the largest entry in each column of `values` over all rows."""
    place, xp = design.place, design.place.xp

    def work(block: Block) -> Array:
        return xp.max(values(block), axis=0) if block.n_rows else place.full(width, -math.inf)

    cells = max(width, 2 * design.columns.layout.n_dense)
    return to_host(design.reduce(Pass(work, xp.maximum, row_cells=cells)))
