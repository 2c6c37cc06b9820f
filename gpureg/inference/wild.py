"""The wild cluster bootstrap with the null imposed, from each cluster's sums.

A draw multiplies each cluster's restricted residuals by one random number. Its statistic is
linear algebra on sums of scores, and for one restriction a ratio of polynomials in the distance
from the null. So the work on the rows does not grow with the draws or the nulls.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError, check_choice, check_count
from gpureg.inference import hypotheses, printing
from gpureg.inference.adjusted import standardised_columns
from gpureg.inference.cluster_rows import appearance_order, cluster_grams
from gpureg.inference.clusters import codes_of_way, numbered, score_sums
from gpureg.inference.coefficients import checked_level
from gpureg.inference.residuals import FittedRows

Distribution = Literal["rademacher", "webb"]

_POINTS = {
    "rademacher": np.array([1.0, -1.0]),
    "webb": np.sqrt([0.5, 1.0, 1.5, 1.5, 1.0, 0.5]) * [1, 1, 1, -1, -1, -1],
}
_MOST_DRAWS = 10_000_000
_MOST_CELLS = 1 << 27
_CHUNK_CELLS, _FEWEST_AT_ONCE = 1 << 16, 16
_FEW_CLUSTERS = 32
# Up to this width and this many cells, the clusters' cross-products are the cheapest sums.
_NARROW, _GRAM_CELLS = 24, 1 << 16
# A draw that treats all clusters alike gives the statistic itself, and must count despite rounding.
_TIE = 1e-9


@dataclass(frozen=True, repr=False)
class WildTest(printing.OneRow):
    """A wild cluster bootstrap test with the null imposed. A fit's `wild_test` returns it.

    Attributes
    ----------
    statistic : float
        The clustered t, or F for several restrictions. It is NaN if the clusters give the
        restrictions no variance.
    pvalue : float
        The share of the draws whose statistic is at least as large in size. Random draws count the
        data as one more, so it is never 0.
    estimate : float
        The combination of coefficients that is tested, or NaN for several.
    lower : float
        The least value of that combination that the test does not reject, or NaN for several.
        It is infinite where the clusters are too few to reject anything.
    upper : float
        The greatest such value.
    level : float
        The coverage of the interval.
    draws : int
        The number of draws that were made.
    enumerated : bool
        Whether they are all the possible ones, so that no seed matters.
    n_clusters : int
        The number of clusters.
    """

    statistic: float
    pvalue: float
    estimate: float
    lower: float
    upper: float
    level: float
    draws: int
    enumerated: bool
    n_clusters: int

    def _cells(self) -> dict[str, str]:
        statistic, tail = printing.number(self.statistic), 50 * (1 - self.level)
        cells = {"F": statistic}
        if not math.isnan(self.estimate):
            titles = "Estimate", f"{tail:g}%", f"{100 - tail:g}%", "t"
            values = self.estimate, self.lower, self.upper, self.statistic
            cells = dict(zip(titles, map(printing.number, values), strict=True))
        draws = f"all {self.draws:,}" if self.enumerated else f"{self.draws:,}"
        p = printing.probability(self.pvalue)
        return cells | {"Wild p": p, "Clusters": f"{self.n_clusters:,}", "Draws": draws}


class _Draws(NamedTuple):
    points: Array
    n_clusters: int
    size: int
    enumerated: bool
    seed: int

    def chunks(self) -> Iterator[Array]:
        """Yield the multipliers, with a row for each draw and a column for each cluster."""
        rng, base = np.random.default_rng(self.seed), len(self.points)
        step = max(_CHUNK_CELLS // self.n_clusters, _FEWEST_AT_ONCE)
        for start in range(0, self.size, step):
            shape = min(step, self.size - start), self.n_clusters
            if self.enumerated:
                numbers = np.arange(start, start + shape[0])[:, None]
                yield self.points[numbers // base ** np.arange(shape[1]) % base]
            elif base == 2:
                words = rng.bit_generator.random_raw((shape[0], -(-shape[1] // 64)))
                bits = np.unpackbits(words.astype("<u8").view(np.uint8), axis=1, count=shape[1])
                yield (1 - 2 * bits.view(np.int8)).astype(np.float64)
            else:
                yield self.points[rng.integers(base, size=shape)]

    def pvalue(self, n_beyond: Array) -> float:
        own = not self.enumerated
        return (int(n_beyond) + own) / (self.size + own)


def wild_test(
    rows: FittedRows,
    matrix: Array,
    values: Array,
    draws: int = 9999,
    seed: int = 0,
    level: float = 0.95,
    distribution: Distribution = "rademacher",
) -> WildTest:
    """Test `matrix` b = `values`. The first labels of the rows' design are the clusters."""
    draws, seed = check_count("draws", draws, 1), check_count("seed", seed, 0)
    level = checked_level(level)
    check_choice("distribution", distribution, tuple(_POINTS))
    rows, (count,) = numbered(rows, 1)
    points = _POINTS[distribution]
    enumerated = count < 64 and len(points) ** count <= draws
    plan = _Draws(points, count, len(points) ** count if enumerated else draws, enumerated, seed)
    if plan.size > _MOST_DRAWS:
        raise DataError(f"wild_test makes up to {_MOST_DRAWS:,} draws; got {draws:,}.")
    matrix, values = hypotheses.independent(matrix, values)
    distances, directions = map(to_host, hypotheses.restricted(rows.solution, matrix, values))
    size, nan = len(distances), math.nan
    estimate = float(matrix[0] @ to_host(rows.solution.coef)) if size == 1 else nan
    undefined = WildTest(nan, nan, estimate, nan, nan, level, plan.size, enumerated, count)
    if not rows.sigma or size >= count:
        return undefined
    if count * directions.size > _MOST_CELLS:
        raise DataError(
            f"A wild test of {size:,} restriction(s) on {len(directions):,} columns in {count:,} "
            f"clusters needs more than {_MOST_CELLS:,} sums. With so many clusters, use test()."
        )
    scores, *pulls = _cluster_sums(rows, count, directions)
    # The sums miss their known totals by what convergence left, which would break the ties.
    shares: Array = sum(pull @ along for pull, along in zip(pulls, directions.T, strict=True))
    shares = shares[:, None] / (shares.sum() or 1.0)
    for sums, total in zip([scores, *pulls], [0.0, *directions.T], strict=True):
        sums -= shares * (sums.sum(axis=0) - total)
    distances, along = distances / rows.sigma, scores @ directions
    variances = np.linalg.eigvalsh(along.T @ along)
    if not variances[0] > max(1e-10 * variances[-1], 1e-16):
        return undefined
    wald = float(distances @ np.linalg.solve(along.T @ along, distances))
    statistic = wald * (count - 1) / count * rows.df_resid / (rows.nobs - 1) / size
    if size > 1:
        restricted = scores + np.tensordot(distances, pulls, 1)
        pvalue = plan.pvalue(_joint_beyond(plan, restricted, pulls, directions, wald))
        return replace(undefined, statistic=statistic, pvalue=pvalue)
    spread = math.sqrt(variances[0])
    scores /= spread
    terms = _polynomials(plan, scores, pulls[0], directions[:, 0])
    # The combination moves by `unit` for each unit of the unadjusted t.
    whitened = to_host(hypotheses.whitened_combinations(rows.solution, matrix))
    unit = float(whitened[:, 0] @ directions[:, 0]) * rows.sigma * spread
    limits = sorted(estimate - unit * _limit(plan, terms, side, 1 - level) for side in (1.0, -1.0))
    return replace(
        undefined,
        statistic=math.copysign(math.sqrt(statistic), estimate - float(values[0])),
        pvalue=plan.pvalue(np.count_nonzero(_is_beyond(terms, float(distances[0]) / spread))),
        lower=limits[0],
        upper=limits[1],
    )


def _cluster_sums(rows: FittedRows, count: int, directions: Array) -> list[Array]:
    """Return each cluster's scores, and how they change as the fit moves in each direction."""
    order, width = appearance_order(rows, count), len(directions) + 1
    if width <= _NARROW and count * width**2 <= _GRAM_CELLS:
        grams = cluster_grams(rows, count, order, partial(standardised_columns, rows.sigma), width)
        return [grams[:, -1, :-1], *(grams[:, :-1, :-1] @ along for along in directions.T)]
    sums = partial(score_sums, rows, partial(codes_of_way, 0), count)
    return [to_host(sums(along))[order] for along in (None, *directions.T)]


def _joint_beyond(
    plan: _Draws, scores: Array, pulls: list[Array], directions: Array, wald: float
) -> int:
    n_beyond, along = 0, scores @ directions
    for multipliers in plan.chunks():
        moved = multipliers @ scores
        left = [
            multipliers * own - moved @ pull.T for own, pull in zip(along.T, pulls, strict=True)
        ]
        stack = np.stack(left, axis=1)
        values, vectors = np.linalg.eigh(stack @ stack.mT)
        distances = ((moved @ directions)[:, None, :] @ vectors)[:, 0]
        statistics = (distances**2 / np.maximum(values, 1e-300)).sum(axis=1)
        n_beyond += int(np.count_nonzero(statistics >= wald * (1 - _TIE)))
    return n_beyond


def _polynomials(plan: _Draws, scores: Array, pull: Array, direction: Array) -> Array:
    """Return for each draw the coefficients in t of its numerator, and of its variance.

    At the null that is t from the estimate, the restricted scores are `scores` + t `pull`.
    """
    (count, size), both = pull.shape, (scores, pull)
    along, terms, start = np.stack([each @ direction for each in both]), np.empty((5, plan.size)), 0
    # A draw's scores are (diag(along) - pull both') times its multipliers. With many clusters,
    # their products are expanded into ones of the model's width. With few, that would round ties.
    is_direct = count <= max(2 * size, _FEW_CLUSTERS)
    maps = np.empty((2 + (2 * count if is_direct else 4 * size), count))
    maps[:2], blocks = along, maps[2:].reshape(-1, count if is_direct else size, count)
    for at, each in enumerate(both):
        if is_direct:
            blocks[at] = np.diag(along[at]) - pull @ each.T
        else:
            blocks[at] = each.T
            np.matmul(pull.T @ pull / 2, each.T, out=blocks[at + 2])
            blocks[at + 2] -= along[at] * pull.T
    squares = along[[0, 0, 1]] * along[[0, 1, 1]]
    for multipliers in plan.chunks():
        own, product = terms[:, start : (start := start + len(multipliers))], maps @ multipliers.T
        own[:2] = product[:2]
        parts = product[2:].reshape(*blocks.shape[:2], -1)
        dots = np.einsum("ajd,bjd->abd", parts[:2], parts[-2:])
        own[2:] = dots[0, 0], (dots[0, 1] + dots[1, 0]) / 2, dots[1, 1]
        if not is_direct:
            own[2:] *= 2
            is_signs = len(plan.points) == 2
            own[2:] += squares.sum(axis=1)[:, None] if is_signs else squares @ multipliers.T**2
    terms[3] *= 2
    return terms


def _is_beyond(terms: Array, t: float) -> Array:
    """Say for each draw whether its statistic is at least t in size, under the null at t."""
    numerator = terms[0] + t * terms[1]
    return numerator * numerator >= (t * t * (1 - _TIE)) * (
        terms[2] + t * (terms[3] + t * terms[4])
    )


def _limit(plan: _Draws, terms: Array, side: float, alpha: float) -> float:
    """Return the t, of the sign of `side`, at which the p-value falls to `alpha`."""

    def rejects(n_beyond: Array) -> bool:
        return plan.pvalue(n_beyond) <= alpha * (1 + 1e-12)

    inner, outer, at_inner = 0.0, 2 * side, np.ones(plan.size, dtype=bool)
    while not rejects(np.count_nonzero(at_outer := _is_beyond(terms, outer))):
        if abs(outer) > 1e6:
            return side * math.inf
        inner, outer, at_inner = outer, 2 * outer, at_outer
    n_settled: Array = 0
    for halving in range(50):
        if halving == 6:
            # Within so narrow a bracket, only the draws that differ at its ends are in doubt.
            n_settled, terms = np.count_nonzero(at_inner & at_outer), terms[:, at_inner != at_outer]
        flags = _is_beyond(terms, middle := (inner + outer) / 2)
        if rejects(n_settled + np.count_nonzero(flags)):
            outer, at_outer = middle, flags
        else:
            inner, at_inner = middle, flags
    return inner
