"""Covariances that allow for unequal variances and for autocorrelation."""

from typing import Any

from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.place import Array, place_of, to_host
from gpureg.errors import DataError, listed
from gpureg.inference.clusters import clustered
from gpureg.inference.coefficients import CLASSICAL, Covariance, CovarianceChoice
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.inference.windows import WindowSum, differences


def estimate_covariance(rows: FittedRows, choice: CovarianceChoice) -> Covariance:
    """Estimate a covariance. For clusters, the design must have been opened with their labels."""
    if choice.name == "classical":
        return CLASSICAL
    if rows.df_resid <= 0:
        raise DataError("Robust errors need more rows than coefficients.")
    if not rows.sigma:
        # An exact fit has errors of 0 under any covariance.
        return Covariance(choice.name, f"{choice.name} standard errors")
    if choice.name == "cluster":
        covariance = clustered(rows, [value for _, value in choice.groups])
    elif choice.name == "HAC":
        covariance = _newey_west(rows.whitened(), choice.lags)
    else:
        covariance = _heteroskedastic(rows.whitened(), choice.name)
    return covariance.moved(place_of(rows.solution.coef))


def _heteroskedastic(rows: FittedRows, name: str) -> Covariance:
    power = {"HC2": 1, "HC3": 2}.get(name, 0)
    sigma, full = rows.sigma, rows.full_leverage if power else 1.0

    def weigh(part: Rows, row: Row) -> Outputs:
        squares = part.weighted(part.residuals / sigma) ** 2
        if not power:
            return Outputs(squares)
        leverage = part.weighted(row.spread)
        squares = row.place.xp.where(leverage < full, squares / (1 - leverage) ** power, 0.0)
        return Outputs(squares, sums=(leverage >= full,))

    size = rows.solution.factor.n_columns
    middle, n_full = rows.reduce_weighted(weigh, rows.design.kernels.whitened_gram, size**2)
    if name == "HC1":
        middle = middle * (rows.nobs / rows.df_resid)
    covariance = Covariance(name, f"{name} robust standard errors", middle)
    if not any(n_full):
        return covariance

    def self_fitting(part: Rows) -> list[tuple[Array, Array]]:
        chosen = part.leverage() >= full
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


def _newey_west(rows: FittedRows, lags: int | None) -> Covariance:
    """Bartlett's weights are a moving sum's autocorrelations, so one product gives all lags."""
    reach = int(4 * (rows.nobs / 100) ** (2 / 9)) if lags is None else lags
    if reach >= rows.nobs:
        raise DataError(f"lags must be less than the {rows.nobs:,} rows; got {reach:,}.")
    sigma, size, kernels = rows.sigma, rows.solution.factor.n_columns, rows.design.kernels

    def of_moving_sums(scores: Array) -> Array:
        running = place_of(scores).xp.cumulative_sum(scores.mT, axis=1, include_initial=True).mT
        return kernels.matrix_gram(differences(running, reach + 1))

    windows = WindowSum(reach, of_moving_sums)

    def work(part: Rows) -> Any:
        return windows.of(part.used(part.whitened * part.weighted(part.residuals / sigma)[:, None]))

    inner = rows.reduce(work, windows.combine, result_cells=size * max(size, 2 * reach))
    padding = windows.of(rows.design.place.zeros((reach, size)))
    middle = windows.combine(windows.combine(padding, inner), padding).total / (reach + 1)
    return Covariance("HAC", f"Newey-West (HAC) standard errors with {reach:,} lag(s)", middle)
