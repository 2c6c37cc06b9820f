"""Covariances that allow for unequal variances and for autocorrelation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpureg.backend.decompose import diagonal
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.portable import Gram, assemble
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row, Totals
from gpureg.backend.place import HOST, Array, place_of, row_dots, to_host
from gpureg.errors import DataError, listed
from gpureg.inference.adjusted import cr2, cr3
from gpureg.inference.clusters import clustered, with_gaps_noted
from gpureg.inference.coefficients import CLASSICAL, CLUSTERED, Covariance, CovarianceChoice
from gpureg.inference.periods import driscoll_kraay, newey_west_in_time, usual_lags
from gpureg.inference.prediction import whitening
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.inference.windows import WindowSum
from gpureg.linalg.climb import SMALL_CELLS
from gpureg.linalg.solve import Solution

# Cross-products are whitened after they are summed, if that magnifies their rounding no more.
_MOST_GROWTH = 1e4


def estimate_covariance(rows: FittedRows, choice: CovarianceChoice) -> Covariance:
    """Estimate a covariance. For clusters or periods, the design must have their labels."""
    if choice.name == "classical":
        return CLASSICAL
    if rows.df_resid <= 0:
        raise DataError("Robust errors need more rows than coefficients.")
    given = [value for _, value in choice.groups]
    if not rows.sigma or not rows.solution.factor.n_columns:
        # An exact fit has errors of 0 under any covariance, and absorbed effects alone have none.
        covariance = Covariance(choice.name, f"{choice.name} standard errors")
    elif choice.name in CLUSTERED:
        covariance = {"cluster": clustered, "CR2": cr2, "CR3": cr3}[choice.name](rows, given)
    elif choice.name == "DK":
        covariance = driscoll_kraay(rows, choice.lags)
    elif given:
        covariance = newey_west_in_time(rows, choice.lags)
    elif choice.name == "HAC":
        covariance = _newey_west(rows.whitened(), choice.lags)
    else:
        covariance = _heteroskedastic(rows, choice.name)
    n_ways = len(given) if choice.name in CLUSTERED else 0
    covariance = covariance.moved(place_of(rows.solution.coef))._replace(n_ways=n_ways)
    return with_perfect_rows_noted(rows.solution, covariance)


def with_perfect_rows_noted(solution: Solution, covariance: Covariance) -> Covariance:
    """Explain the gaps in a sum of the rows' own squares, unless their leverage does."""
    if covariance.middle is not None and covariance.df is None and covariance.unknown is None:
        cause = "The rows that determine that coefficient have no residuals."
        return with_gaps_noted(solution, covariance, cause)
    return covariance


def trailing_covariance(
    rows: FittedRows, choice: CovarianceChoice, signs: Array, solution: Solution
) -> Covariance:
    """Estimate a covariance for the rows' last columns alone, which `solution` fits by itself.

    Its whitened coordinates are the rows' last ones, times `signs`.
    """
    signs = to_host(signs)
    basis = np.eye(rows.solution.factor.n_columns, len(signs))[::-1, ::-1] * signs
    if choice.name == "CR2" and rows.sigma and rows.df_resid > 0:
        whole = cr2(rows, [value for _, value in choice.groups], basis)._replace(n_ways=1)
    else:
        whole = estimate_covariance(rows, choice).moved(HOST)
    own = whole._replace(
        middle=None if whole.middle is None else basis.T @ whole.middle @ basis,
        unknown=None if whole.unknown is None else whole.unknown @ basis,
    )
    if not np.isnan(own.variances(to_host(solution.root))).any():
        own = own._replace(notes=())
    return own.moved(place_of(solution.coef))


def _heteroskedastic(plain: FittedRows, name: str) -> Covariance:
    rows, power = plain.whitened(), {"HC2": 1, "HC3": 2}.get(name, 0)
    sigma, full = rows.sigma, rows.full_leverage if power else 1.0
    size, kernels = rows.solution.factor.n_columns, rows.design.kernels

    def weigh(part: Rows, row: Row, spread: Array = None) -> Outputs:
        xp, squares = row.place.xp, part.weighted(part.residuals / sigma) ** 2
        copies = (
            None if row.frequencies is None else xp.where(row.frequencies > 0, row.frequencies, 1.0)
        )
        squares = squares if copies is None else squares / copies
        if not power:
            return Outputs(squares)
        leverage = part.weighted(row.spread if spread is None else spread)
        leverage = leverage if copies is None else leverage / copies
        squares = xp.where(leverage < full, squares / (1 - leverage) ** power, 0.0)
        return Outputs(squares, sums=(leverage >= full,))

    def with_effects(part: Rows) -> tuple[Array, tuple[Array, ...]]:
        squares, _, (is_full,), _ = weigh(part, Row(part.block), part.spread)
        count = part.block.place.xp.count_nonzero(is_full & _moves_slopes(part))
        return kernels.matrix_gram(part.whitened, squares), (count,)

    found = None
    if power and rows.other_spread is not None:
        found = rows.reduce(with_effects, result_cells=size**2)
    elif not power or rows.design.place is HOST:
        # A GPU has the whitened rows in its registers anyway, once it needs their leverage.
        found = _whitened_afterwards(rows if power else plain, weigh)
    middle, n_full = found or rows.reduce_weighted(weigh, kernels.whitened_gram, size**2)
    if name == "HC1":
        middle = middle * (rows.nobs / rows.df_resid)
    covariance = Covariance(name, f"{name} robust standard errors", middle)
    if not any(n_full):
        return covariance

    def self_fitting(part: Rows) -> list[tuple[Array, Array]]:
        chosen = (part.single().leverage() >= full) & _moves_slopes(part)
        return [
            (to_host(part.block.row_numbers()[chosen]), part.standardised(part.whitened)[chosen])
        ]

    numbers, directions = zip(*rows.reduce(self_fitting, list.__add__), strict=True)
    named = listed([str(number) for each in numbers for number in each])
    note = (
        f"{name} is undefined for a row of leverage 1, which alone determines some coefficient: "
        f"row {named} (counting from 0). The errors that depend on it are NaN. HC1 has no such gap."
    )
    return covariance._replace(unknown=place_of(middle).xp.concat(directions), notes=(note,))


def _whitened_afterwards(
    rows: FittedRows, weigh: Callable[[Rows, Row], Outputs]
) -> tuple[Array, list[float]] | None:
    """Return the middle, and the sums of `weigh`, from the design's own cross-products.

    In those, coded columns stay coded.

    Return None where that would lose digits, or the rows are so few that it would save no time.
    """
    kernels, inverse = rows.design.kernels, rows.solution.inverse
    layout, place = rows.design.columns.layout, place_of(inverse)
    if rows.n_kept * layout.n_columns <= SMALL_CELLS:
        return None
    if not float(place.xp.max(row_dots(inverse.mT, inverse.mT))) <= _MOST_GROWTH:
        return None

    def product(block: Block, reweighting: Reweighting) -> tuple[Gram, Totals]:
        parts = kernels.gram(block, reweighting.centre, reweighting)
        return parts._replace(totals=None), parts.totals

    parts, sums = rows.reduce_weighted(weigh, product, layout.gram_cells)
    gram, matrix = place.put(assemble(parts, layout))[:-1, :-1], whitening(rows.solution)
    middle = matrix.mT @ (gram @ matrix)
    # Large residuals in a few rows can make the growth greater than the design's own.
    rounding = float(place.xp.max(diagonal(gram) @ (matrix * matrix)))
    is_sound = rounding <= _MOST_GROWTH * float(place.xp.mean(diagonal(middle))) < np.inf
    return ((middle + middle.mT) / 2, sums) if is_sound else None


def _moves_slopes(part: Rows) -> Array:
    """Flag all rows but those that absorbed effects fit by themselves."""
    return part.weighted(row_dots(part.whitened, part.whitened)) > 1e-12


def _newey_west(rows: FittedRows, lags: int | None) -> Covariance:
    """Bartlett's weights are a moving sum's autocorrelations, so one product gives all lags."""
    reach = usual_lags(rows.nobs) if lags is None else lags
    if reach >= rows.nobs:
        raise DataError(f"lags must be less than the {rows.nobs:,} rows; got {reach:,}.")
    sigma, size, kernels = rows.sigma, rows.solution.factor.n_columns, rows.design.kernels
    windows = WindowSum(reach, lambda run: kernels.matrix_gram(kernels.moving_sums(run, reach + 1)))

    def work(part: Rows) -> Any:
        # In place, since fresh memory for each block would take longer than the arithmetic.
        scores = part.whitened
        scores *= part.single().weighted(part.residuals / sigma)[:, None]
        found = windows.of(part.repeated(scores, reach + 1))
        if part.frequencies is None:
            return found
        # Each further copy of a row adds one moving sum that holds nothing but that row.
        further = place_of(scores).xp.clip(part.frequencies - (reach + 1), min=0.0)
        further = kernels.matrix_gram(scores, further * (reach + 1) ** 2)
        return found._replace(total=found.total + further)

    copies = reach + 1 if rows.design.stated.has_frequencies else 1
    cells = {"row_cells": size * copies, "result_cells": size * max(size, 2 * reach)}
    inner = rows.reduce(work, windows.combine, **cells)
    padding = windows.of(rows.design.place.zeros((reach, size)))
    middle = windows.combine(windows.combine(padding, inner), padding).total / (reach + 1)
    return Covariance("HAC", f"Newey-West (HAC) standard errors with {reach:,} lag(s)", middle)
