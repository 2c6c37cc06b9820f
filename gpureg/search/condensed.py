"""A few rows on the host that have the cross-products of the data, or of its training folds.

For tall data they are the rows of the factor. With more columns than rows, they are the rows.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass, downloaded
from gpureg.backend.kernels.portable import assemble
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import UNIT_ROUNDOFF, Array, to_host
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.reshaping import with_ones, without_ones
from gpureg.data.design.splits import FoldChoice, Split, check_folds
from gpureg.data.encoding.encoding import check_width
from gpureg.data.tables.table import MOST_COLUMNS
from gpureg.errors import NO_USABLE_ROWS, DataError
from gpureg.linalg.cholesky import first_step, squared_condition
from gpureg.linalg.climb import TOLERANCE, Estimate, factorise, householder_pass
from gpureg.linalg.condition import kept_conditions
from gpureg.linalg.confirm import CONSTANT_RANGE
from gpureg.linalg.factor import Factor, column_norms, stacked_qr
from gpureg.linalg.moments import Moments, check_size, first_pass
from gpureg.linalg.rank import CONFIRMED, LAST_DIGIT, rank_noise
from gpureg.linalg.solve import FACTORED_ROUNDING

# Up to this many columns, a factor costs less than a look at whether the rows are fewer.
_CHEAP_WIDTH = 100
# The cross-products of a Cholesky QR factor are off by the roundoff times the condition number.
# Least squares is refined from the rows, but a search has only the factor.
_MOST_CONDITION = 1e5


class Condensed(NamedTuple):
    """`rows` has the cross-products of the weighted [X, y] about its `means`, without the ones.

    `spreads` are the norms of its columns, and `noise` is the norm below which a column
    cannot be told from zero.
    """

    rows: Array
    means: Array
    weight: float
    nobs: int
    spreads: Array
    noise: Array

    @property
    def varies(self) -> Array:
        return (self.spreads > self.noise)[:-1]

    @property
    def deviations(self) -> Array:
        """The predictors' standard deviations with divisor n, and 0 for those that are constant."""
        return np.where(self.varies, self.spreads[:-1] / math.sqrt(self.weight), 0.0)

    def is_present(self, intercept: bool) -> Array:
        """Say of each predictor whether it can change a model's fit."""
        if intercept:
            return self.varies
        return self.varies | (math.sqrt(self.weight) * np.abs(self.means) > self.noise)[:-1]

    def intercept_of(self, slopes: Array) -> Array:
        return self.means[-1] - slopes @ self.means[:-1]

    def residual_sums(self, slopes: Array, intercept: bool) -> tuple[Array, float]:
        """Return X'Wr and r'Wr, each over the total weight."""
        rows = self.as_modelled(intercept)
        residuals = rows[:, -1] - rows[:, :-1] @ slopes
        sums = residuals @ rows[:, :-1]
        return sums / self.weight, float(residuals @ residuals) / self.weight

    def as_modelled(self, intercept: bool) -> Array:
        """Return the rows about the means if an intercept takes those up, else about zero."""
        return (
            self.rows if intercept else np.vstack([self.rows, math.sqrt(self.weight) * self.means])
        )


class Fold(NamedTuple):
    """`training` makes the other folds' rows. `squares` takes a matrix with a row for each model,
    holding its intercept and slopes, and returns each one's weighted squared errors in this fold.
    `number` is the fold's in its `Split`, since folds without rows are left out.
    """

    training: Callable[[], Condensed]
    squares: Callable[[Array], Array]
    weight: float
    number: int


class SufficientStatistics(NamedTuple):
    """All that a search needs. `estimate` is the full least-squares fit, if the data is tall."""

    design: Design
    whole: Condensed
    folds: list[Fold]
    n_kept: int
    log_weights: float
    estimate: Estimate | None = None


def host_norms(matrix: Array) -> Array:
    """Return `column_norms` in one read, but for columns whose squares may be out of range."""
    with np.errstate(over="ignore", under="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
    if (is_extreme := ~((norms > 1e-140) & (norms < 1e140))).any():
        norms[is_extreme] = column_norms(matrix[:, is_extreme])
    return norms


def is_wide(design: Design) -> bool:
    width = design.columns.layout.n_columns
    return width > MOST_COLUMNS if design.n_rows is None else width > design.n_rows


def sufficient_statistics(opened: Opened, choice: FoldChoice | None) -> SufficientStatistics:
    def read(design: Design) -> tuple[Design, SufficientStatistics]:
        stats = condense(design, choice)
        return stats.design, stats

    return opened.first(read)[1]


def condense(design: Design, choice: FoldChoice | None) -> SufficientStatistics:
    """Read the rows once, or more if they are badly conditioned."""
    if (width := design.columns.layout.n_columns) > _CHEAP_WIDTH:
        design = design.counted_up_to(width)
    reduce = _from_rows if is_wide(design) else _from_factors
    design = with_ones(design)
    design, choice = choice.settled(design) if choice else (design, None)
    stats = reduce(design, choice)
    if choice and choice.split:
        check_folds(choice.split, len(stats.folds))
    return stats._replace(design=without_ones(stats.design))


def _from_factors(design: Design, choice: FoldChoice | None) -> SufficientStatistics:
    split = choice.split if choice else None
    design, moments = first_pass(design, choice if split and split.is_partition else None)
    estimate = factorise(design, moments, "auto")
    if estimate.solver == "cholesky-qr" and kept_conditions(estimate.solution)[0] > _MOST_CONDITION:
        estimate = factorise(design, moments, "qr")
    roundoff = np.array(estimate.solution.roundoff[1:])
    whole = _of_factor(estimate.solution.factor.on_host(), moments.nobs, roundoff)
    from_grams = estimate.solver == "cholesky"
    folds = _factor_folds(design, moments, split, roundoff, from_grams) if split else []
    return SufficientStatistics(design, whole, folds, moments.n_kept, moments.log_weights, estimate)


def _of_factor(factor: Factor, nobs: int, roundoff: Array) -> Condensed:
    root_weight, means = abs(float(factor.r[0, 0] * factor.scale[0])), factor.means
    unit, scale = factor.r[1:, 1:], factor.scale[1:]
    spreads = np.sqrt(np.vecdot(unit.T, unit.T)) * scale
    noise = _noise(roundoff, root_weight * means, spreads, scale)
    return Condensed(unit * scale, means, root_weight**2, nobs, spreads, noise)


def _noise(roundoff: Array, offsets: Array, spreads: Array, scales: Array) -> Array:
    """Return the predictors' noise by the rank rule, and the response's by that for exact fits."""
    norms = np.hypot(offsets, spreads)
    noise = rank_noise(roundoff, norms, spreads, scales)
    noise[-1] = (
        LAST_DIGIT * norms[-1] * (roundoff[-1] != CONFIRMED) + FACTORED_ROUNDING * scales[-1]
    )
    return noise


def all_but_each(parts: Sequence[Any], combine: Callable[[Any, Any], Any]) -> list[Any]:
    """Combine all parts but one, for each in turn. Nothing is ever subtracted."""
    before = list(accumulate(parts[:-1], combine))
    after = list(accumulate(parts[:0:-1], combine))[::-1]
    return [after[0], *map(combine, before, after[1:]), before[-1]]


def _factor_folds(
    design: Design, moments: Moments, split: Split, roundoff: Array, from_grams: bool
) -> list[Fold]:
    if split.is_partition:
        tested, counts = moments.folds, [moments.nobs - nobs for _, nobs in moments.folds]
    else:
        check_size(design.columns.layout.n_columns, 2 * split.n_folds)
        tested, trained = (_grams_of(design, moments, split, held_out=h) for h in (True, False))
        counts = [nobs for _, nobs in trained]
    present = [number for number, (_, nobs) in enumerate(tested) if nobs and counts[number]]
    if not present:
        return []
    centre, held_out = to_host(moments.centre), [to_host(tested[number][0]) for number in present]
    weights, factors = [float(gram[0, 0]) for gram in held_out], None
    if from_grams and split.is_partition:
        factors = _accurate_factors(all_but_each(held_out, np.add), centre)
    elif from_grams:
        factors = _accurate_factors([trained[number][0] for number in present], centre)
    if not (from_grams := factors is not None):

        def uppers(*, held_out: bool) -> list[Array]:
            job = split.each(householder_pass(design, moments.centre), held_out=held_out)
            each = design.reduce(job)
            return [to_host(each[number]) for number in present]

        held_out = uppers(held_out=True)
        others = all_but_each(held_out, stacked_qr) if split.is_partition else None
        factors = [Factor.normalised(r, centre, True) for r in others or uppers(held_out=False)]

    def squares(matrix: Array, training: Factor, models: Array) -> Array:
        if design.plain is None:
            # Each model passes through the training means. Taken about the centre, they keep the
            # digits that an intercept loses to a column far from zero.
            means = training._replace(centre=0.0).means
            constants = models[:, 1:] @ means[:-1] - means[-1]
        else:
            constants = centre[-1] - models[:, 1:] @ centre[1:-1]
        vectors = np.column_stack([constants, -models[:, 1:], np.ones(len(models))])
        product = vectors @ matrix.T
        return np.vecdot(product, vectors if from_grams else product)

    return [
        Fold(
            partial(_of_factor, factor, counts[number], roundoff),
            partial(squares, matrix, factor),
            weight,
            number,
        )
        for number, factor, matrix, weight in zip(
            present, factors or (), held_out, weights, strict=True
        )
    ]


def _grams_of(
    design: Design, moments: Moments, split: Split, *, held_out: bool
) -> Sequence[tuple[Array, int]]:
    """Return the cross-products of each fold's test or training rows, and their number."""
    kernels, layout = design.kernels, design.columns.layout
    centre = design.place.put(moments.centre)

    def work(block: Block) -> tuple[Any, Any]:
        return kernels.gram(block, centre), kernels.weight_totals(block)[0]

    job = Pass(work, result_cells=layout.gram_cells, streaming=True)
    each = downloaded(design.reduce(split.each(job, held_out=held_out)))
    return [(assemble(gram, layout), int(nobs)) for gram, nobs in each]


def _accurate_factors(grams: list[Array], centre: Array) -> list[Factor] | None:
    """Return each one's Cholesky factor, or None if one would lose accuracy."""
    factors, enough = [], TOLERANCE / UNIT_ROUNDOFF
    for gram in grams:
        first = first_step(gram, centre, True)
        if first is None or first.shift:
            return None
        if not squared_condition(first.factor.r, first.inverse, enough) <= enough:
            return None
        factors.append(first.factor)
    return factors


def _from_rows(design: Design, choice: FoldChoice | None) -> SufficientStatistics:
    design, split = (
        choice.apply(design) if choice else (design, Split(1, lambda block: np.zeros(block.n_rows)))
    )
    width = design.columns.layout.n_columns

    def work(block: Block) -> list[tuple[Array, ...]]:
        rows = make_tile(block._replace(weights=None), None).expanded()
        counts = block._replace(weights=block.frequencies).row_weights()
        return [tuple(map(to_host, (rows, block.row_weights(), counts, split.codes(block))))]

    def combine(first: list[Any], second: list[Any]) -> list[Any]:
        if sum(len(part[1]) for part in first + second) > width:
            check_width(width)
        return first + second

    design, parts = design.counted(Pass(work, combine, row_cells=width))
    rows, weights, counts, codes = (
        each[0] if len(each) == 1 else np.concatenate(each) for each in zip(*parts, strict=True)
    )
    design.confirm(is_finite=bool(np.isfinite(np.sqrt(weights) @ rows).all()))
    design = design._replace(n_kept=len(rows), is_screened=True)
    used, roundoff = weights > 0, np.array(design.columns.roundoff[1:])
    if not used.any():
        raise DataError(NO_USABLE_ROWS)

    def condensed(weights: Array) -> Condensed:
        chosen = weights > 0
        own, values = weights[chosen], rows[chosen, 1:]
        means = own @ values / own.sum()
        values -= means
        # The rounding of a mean would otherwise remain in a constant column, as if it varied.
        remainders = own @ values / own.sum()
        values -= remainders
        means += remainders
        values *= np.sqrt(own)[:, None]
        spreads, offsets = host_norms(values), math.sqrt(own.sum()) * means
        (doubtful,) = np.nonzero(spreads <= 2 * LAST_DIGIT * np.abs(offsets))
        ranges, levels = np.ptp(rows[np.ix_(chosen, doubtful + 1)], axis=0), roundoff.copy()
        levels[doubtful[ranges > CONSTANT_RANGE * np.abs(means[doubtful])]] = CONFIRMED
        noise = _noise(levels, offsets, spreads, spreads)
        nobs = int(counts[chosen].sum())
        return Condensed(values, means, float(own.sum()), nobs, spreads, noise)

    def squares(weights: Array, models: Array) -> Array:
        chosen = weights > 0
        (support,) = np.nonzero(models.any(axis=0))
        own = support if 4 * len(support) < width else slice(0, width)
        return (rows[chosen, -1] - models[:, own] @ rows[chosen][:, own].T) ** 2 @ weights[chosen]

    folds = [
        Fold(partial(condensed, training), partial(squares, test), test.sum(), number)
        for number, training, test in (split.weights_by_fold(codes, weights) if choice else ())
    ]
    log_weights = float(counts[used] @ np.log(weights[used] / counts[used]))
    return SufficientStatistics(design, condensed(weights), folds, len(rows), log_weights)
