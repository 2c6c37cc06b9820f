"""Robust and Newey-West covariances for many fits at once, as `sandwich.py` has them for one."""

from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.decompose import cholesky_each, invert_upper
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import add
from gpureg.backend.place import UNIT_ROUNDOFF, Array, place_of, row_dots, to_host
from gpureg.errors import DataError
from gpureg.inference.coefficients import Covariance, CovarianceChoice, choose_covariance
from gpureg.linalg.elimination import pairs, taken
from gpureg.linalg.panels import Arrays, Panel, Panels, plain_rows
from gpureg.linalg.responses import Responses
from gpureg.linalg.solve import Solution
from gpureg.linalg.verdicts import centred_coef

NAMES = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC")
_LEVERAGE_POWERS = {"HC2": 1, "HC3": 2}
# As for one fit, a covariance with a larger condition has no Wald test.
_MOST_CONDITION = 1e10


class Middles(NamedTuple):
    """For each fit, the `middle` of a `Covariance`, and for HC2 and HC3 the projection on the
    directions that rows of leverage 1 leave unknown.
    """

    middle: Array
    unknown: Array | None = None

    def covariance(self) -> Covariance:
        return Covariance(middle=self.middle, unknown=self.unknown)


def choose_batch_covariance(cov: Any, lags: int | None) -> CovarianceChoice:
    if cov is not None and not (isinstance(cov, str) and cov in NAMES):
        raise DataError(
            f"For many fits at once, cov must be one of {', '.join(map(repr, NAMES))}; got "
            f"{cov!r}. For clusters, call ols on each fit's rows."
        )
    return choose_covariance(cov, None, lags)


def lags_of(choice: CovarianceChoice, nobs: Array) -> Array:
    """Return each fit's longest lag, on the host."""
    if choice.name != "HAC":
        return np.zeros(len(nobs))
    if choice.lags is None:
        return np.floor(4 * (nobs / 100) ** (2 / 9))
    return np.full(len(nobs), float(choice.lags))


def check_lags(choice: CovarianceChoice, nobs: Array) -> None:
    if choice.lags is not None and choice.lags >= max(nobs.max(), 1):
        raise DataError(
            f"lags must be less than the {nobs.max():,.0f} rows of the largest fit; got "
            f"{choice.lags:,}."
        )


def middles(solution: Solution, nobs: Array, choice: CovarianceChoice, panels: Panels) -> Middles:
    """Estimate the covariances, in one reading of the rows. Fits may share their design."""
    place, factor, count = place_of(solution.coef), solution.factor, len(nobs)
    xp, centres = place.xp, factor.centre
    whitening = solution.inverse / factor.scale[:, :-1, None]
    vectors = xp.concat([-centred_coef(solution), place.full((count, 1), 1.0)], axis=1)
    vectors = vectors / _sigmas(solution, nobs)[:, None]
    full = xp.broadcast_to(_full_leverage(solution), (count,))
    lags = np.minimum(lags_of(choice, nobs), nobs)
    reach, lags, power = int(lags.max()), place.put(lags), _LEVERAGE_POWERS.get(choice.name, 0)

    def work(panel: Panel) -> Arrays:
        rows = panel.about(centres)
        whitened = rows[..., :-1] @ panel.own(whitening)
        errors = (rows @ panel.own(vectors)[..., None])[..., 0] * panel.weights
        if reach:
            scores, used = whitened * errors[..., None], panel.weights > 0
            if panel.copies is None:
                return _lagged(scores, used, panel.own(lags), reach)
            return _lagged_copies(scores, xp.where(used, panel.copies, 0.0), panel.own(lags), reach)
        factors, lone = _factors(
            whitened, panel.weights, panel.copies, power, panel.own(full)[:, None]
        )
        weightings = (errors * errors * factors, *lone)
        return tuple(whitened.mT @ (whitened * each[..., None]) for each in weightings)

    found = panels(np.arange(count), work, _joined if reach else add)
    return _finished(Middles(*found[: 2 if power else 1]), solution, nobs, choice)


def shared_middles(
    solution: Solution, nobs: Array, choice: CovarianceChoice, responses: Responses
) -> Middles:
    """Do as `middles` without lags, for all of a design's responses, by one matrix product."""
    place, factor, size = responses.design.place, solution.factor, solution.factor.n_columns
    xp, power = place.xp, _LEVERAGE_POWERS.get(choice.name, 0)
    centre, whitening = factor.centre[0, :-1], solution.inverse / factor.scale[0, :-1, None]
    effects, centres = solution.effects * factor.scale[:, -1:], factor.centre[:, -1]
    sigmas, full = _sigmas(solution, nobs), _full_leverage(solution)
    left, right = map(place.put, pairs(size))

    def prepare(block: Block) -> tuple[Array, ...]:
        whitened, weights = (plain_rows(block)[:, :-1] - centre) @ whitening, block.row_weights()
        whitened = xp.where(weights[:, None] > 0, whitened, 0.0)
        copies = None if block.frequencies is None else place.float64(block.frequencies)
        factors, lone = _factors(whitened, weights, copies, power, full)
        products = taken(whitened, left, axis=1) * taken(whitened, right, axis=1)
        return whitened, weights[:, None], products * factors[:, None], [a @ products for a in lone]

    def work(prepared: Any, values: Array, positions: slice) -> Arrays:
        whitened, weights, products, lone = prepared
        errors = values - centres[positions] - whitened @ effects[positions, :].mT
        errors = errors * weights / sigmas[positions]
        sums = (errors * errors).mT @ products
        return sums, *(xp.broadcast_to(each, sums.shape) for each in lone)

    cells = np.empty((size, size), dtype=np.int64)
    cells[pairs(size)] = cells[pairs(size)[::-1]] = np.arange(len(pairs(size)[0]))
    found = (
        xp.reshape(taken(packed, place.put(cells.ravel()), axis=1), (-1, size, size))
        for packed in responses.reduce(prepare, work, row_cells=size * size // 2)
    )
    return _finished(Middles(*found), solution, nobs, choice)


def _df_resid(solution: Solution, nobs: Array) -> Array:
    place = place_of(solution.coef)
    return place.asarray(nobs) - place.xp.sum(place.float64(~solution.aliased), axis=-1)


def _sigmas(solution: Solution, nobs: Array) -> Array:
    """Return the scales of the errors, or 1 for a fit that has none."""
    sigmas = solution.residual * solution.factor.scale[:, -1] / _df_resid(solution, nobs) ** 0.5
    xp = place_of(sigmas).xp
    return xp.where((sigmas > 0) & xp.isfinite(sigmas), sigmas, 1.0)


def _full_leverage(solution: Solution) -> Array:
    xp = place_of(solution.inverse).xp
    condition = xp.sqrt(xp.sum(solution.inverse**2, axis=(-2, -1)))
    return 1 - xp.minimum(1e-9 + 100 * UNIT_ROUNDOFF * condition, 1e-3)


def _factors(
    whitened: Array, weights: Array, copies: Array | None, power: int, full: Array
) -> tuple[Array, Arrays]:
    """Return what multiplies each row's squared score and, under a `power` of the leverage, the
    weights of the rows that fit themselves.
    """
    xp = place_of(weights).xp
    factors = xp.ones_like(weights) if copies is None else 1 / xp.maximum(copies, 1.0)
    if not power:
        return factors, ()
    leverage = weights * factors * row_dots(whitened, whitened)
    factors = xp.where(leverage < full, factors / (1 - leverage) ** power, 0.0)
    return factors, (xp.where(leverage < full, 0.0, weights),)


def _finished(found: Middles, solution: Solution, nobs: Array, choice: CovarianceChoice) -> Middles:
    place = place_of(found.middle)
    xp, middle = place.xp, found.middle
    if choice.name == "HC1":
        middle = middle * (place.asarray(nobs) / _df_resid(solution, nobs))[:, None, None]
    middle = xp.where(place.put(lags_of(choice, nobs) >= nobs)[:, None, None], xp.nan, middle)
    # An exact fit has errors of 0 under any covariance.
    exact, unknown = solution.exact[:, None, None], found.unknown
    middle = xp.where(exact, place.eye(middle.shape[-1]), middle)
    return Middles(middle, None if unknown is None else xp.where(exact, 0.0, unknown))


def _bartlett(distances: Array, lags: Array) -> Array:
    return place_of(lags).xp.maximum(1 - distances / (lags[:, None, None] + 1), 0.0)


def _rows_at(scores: Array, positions: Array) -> Array:
    """Return each fit's rows at its own positions, and zeros where there is no such row."""
    xp, n_rows = place_of(scores).xp, scores.shape[1]
    positions = positions[..., None]
    found = xp.take_along_axis(scores, xp.clip(positions, 0, n_rows - 1), axis=1)
    return xp.where((positions >= 0) & (positions < n_rows), found, 0.0)


def _lagged(scores: Array, used: Array, lags: Array, reach: int) -> Arrays:
    """Return the sum within some rows, the `reach` scores at each end, their number and `lags`."""
    place = place_of(scores)
    xp = place.xp
    # Rows without weight leave no gap.
    if bool(xp.any(used[:, 1:] & ~used[:, :-1])):
        scores = _rows_at(scores, xp.argsort(xp.astype(~used, xp.int8), axis=1, stable=True))
    earlier = scores / 2
    for lag in range(1, min(reach + 1, scores.shape[1])):
        earlier[:, lag:, :] += scores[:, :-lag, :] * _bartlett(lag, lags)
    half, steps = scores.mT @ earlier, xp.arange(reach, device=place.device)
    counts = xp.sum(xp.astype(used, xp.int64), axis=1)[:, None]
    ends = _rows_at(scores, steps + 0 * counts), _rows_at(scores, counts - reach + steps)
    return half + half.mT, *ends, counts, lags


def _lagged_copies(scores: Array, copies: Array, lags: Array, reach: int) -> Arrays:
    """Do as `_lagged` where each row stands for a run of `copies`, whose scores it has the sum of.

    Only `reach` of a run are written out. Each further one meets its equals at every lag.
    """
    place = place_of(scores)
    xp, counts = place.xp, np.minimum(to_host(copies), reach).astype(int)
    scores = scores / xp.maximum(copies, 1.0)[..., None]
    totals = counts.sum(axis=1)
    used = np.arange(max(totals.max(), 1)) < totals[:, None]
    positions = np.full(used.shape, -1)
    positions[used] = np.repeat(np.indices(counts.shape)[1], counts.ravel())
    total, *rest = _lagged(_rows_at(scores, place.put(positions)), place.put(used), lags, reach)
    further = xp.maximum(copies - reach, 0.0) * (lags[:, None] + 1)
    return total + scores.mT @ (scores * further[..., None]), *rest


def _joined(first: Arrays, second: Arrays) -> Arrays:
    """Combine what `_lagged` gives for consecutive rows."""
    (total, head, tail, count, lags), (more, next_head, next_tail, next_count, _) = first, second
    place = place_of(total)
    steps = place.xp.arange(head.shape[1], device=place.device)
    distances = place.float64(head.shape[1] - steps[:, None] + steps)
    across = tail.mT @ _bartlett(distances, lags) @ next_head
    return (
        total + more + across + across.mT,
        head + _rows_at(next_head, steps - count),
        next_tail + _rows_at(tail, steps + next_count),
        count + next_count,
        lags,
    )


def wald_statistics(solution: Solution, found: Middles, nobs: Array) -> Array:
    """Return each fit's Wald statistic for all coefficients but the intercept."""
    place, first = place_of(found.middle), int(solution.factor.intercept)
    xp, size = place.xp, solution.factor.n_columns - first
    if not size:
        return place.full(len(nobs), np.nan)
    # In the whitened design, the slopes are 0 where the effects after the first are.
    aliased = place.float64(solution.aliased[..., first:])[..., None]
    middle = found.middle[:, first:, first:] + place.eye(size) * aliased
    largest = xp.max(xp.linalg.diagonal(middle), axis=1)
    inverse = invert_upper(cholesky_each(middle / largest[:, None, None]))
    distances = (solution.effects[:, None, first:] @ inverse)[:, 0, :] / solution.residual[:, None]
    known = (xp.sum(inverse**2, axis=(1, 2)) < _MOST_CONDITION) & (solution.residual > 0)
    if found.unknown is not None:
        known &= xp.sum(xp.linalg.diagonal(found.unknown)[:, first:], axis=1) <= 1e-14
    statistics = row_dots(distances, distances) / largest * _df_resid(solution, nobs)
    return xp.where(known, statistics, xp.nan)
