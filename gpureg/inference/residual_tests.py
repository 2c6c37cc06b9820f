"""Tests of a least-squares fit's assumptions, from its weighted residuals."""

import math
from typing import Any

import numpy as np

from gpureg.backend import tails
from gpureg.backend.kernels.passes import add
from gpureg.backend.place import Array, namespace, row_dots, to_host
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.inference.windows import WindowSum, differences

NAMES = ("breusch_pagan", "durbin_watson", "jarque_bera", "reset")
_SINGULAR = 1e-10

Outcome = tuple[float, float, float]


def _bends(steps: Array) -> Array:
    """Sum the squared differences of the steps of all columns but the last, without making them."""
    xp, count = namespace(steps), max(steps.shape[0] - 1, 0)
    own, later = steps[:, :-1], slice(steps.shape[0] - count, steps.shape[0])
    squares, products = row_dots(own, own), row_dots(own[later, :], own[:count, :])
    return xp.sum(squares[later] + squares[:count] - 2 * products)


_BENDS = WindowSum(2, lambda matrix: _bends(differences(matrix)))


def residual_tests(rows: FittedRows) -> list[Outcome]:
    """Return the statistic, the degrees of freedom and the p-value of each of `NAMES`."""
    solution, sigma, n = rows.solution, rows.sigma, rows.nobs
    if not sigma:
        return [(math.nan,) * 3] * len(NAMES)
    place, xp = rows.design.place, rows.design.place.xp
    matrix_gram = rows.design.kernels.matrix_gram
    first_steps = WindowSum(1, lambda matrix: matrix_gram(differences(matrix)))
    towards_fit = place.put(_towards_fit(rows))

    def work(part: Rows) -> tuple[Any, ...]:
        q, scaled = part.whitened, part.residuals / sigma
        if part.weights is not None:
            # A row without weight may hold anything, and its powers must not overflow.
            q = xp.where(part.weights[:, None] > 0, q, 0.0)
            scaled = xp.where(part.weights > 0, scaled, 0.0)
        single, counts = part.single(), part.frequencies
        errors, fitted = single.standardised(scaled), q @ towards_fit
        squares = errors * errors
        counted = None if part.weights is None else place.float64(part.weights > 0)
        firsts, seconds = errors, squares
        if counts is not None:
            counted, firsts, seconds = counted * counts, errors * counts, squares * counts
        # One matrix serves all the tests: four columns, the design and the residuals.
        square = fitted * fitted
        added = place.full(q.shape[0], 1.0), squares, square, square * fitted
        matrix = xp.concat([xp.stack(added), q.mT, scaled[None, :]]).mT
        shape = matrix_gram(matrix, part.weights)
        spread = shape if counted is None else matrix_gram(matrix, counted)
        moments = xp.stack([xp.sum(firsts), xp.sum(seconds), seconds @ errors, seconds @ squares])
        # Further copies of a row would add only differences of 0.
        series = part.repeated(single.standardised(matrix[:, len(added) :]), 2)
        steps = differences(series)
        windows = first_steps.of(series, matrix_gram(steps)), _BENDS.of(series, _bends(steps))
        return (spread, shape, moments), *windows

    def combine(a: Any, b: Any) -> tuple[Any, ...]:
        return add(a[0], b[0]), first_steps.combine(a[1], b[1]), _BENDS.combine(a[2], b[2])

    size = solution.factor.n_columns + 5
    sums, steps, bends = rows.whitened().reduce(
        work, combine, row_cells=2 * size, result_cells=3 * size**2
    )
    spread, shape, moments = map(to_host, sums)
    design = range(4, size - 1)
    spread, shape = _among(spread, *design, 0, 1), _among(shape, *design, 2, 3, -1)
    ends = np.concatenate([np.diff(to_host(end)[:, :-1], axis=0) for end in bends[1:]])
    curvature = float(bends.total) + float((ends**2).sum())
    return [
        _breusch_pagan(spread, n),
        _durbin_watson(to_host(steps.total), curvature, moments[1], n, solution.rank),
        _jarque_bera(moments / n, n),
        _reset(shape, n, solution.rank),
    ]


def _towards_fit(rows: FittedRows) -> Array:
    """Return the whitened direction of the fitted values, in units that keep their powers near 1.

    Their mean is taken off if the model spans a constant, since it would make the powers collinear.
    """
    solution, effects = rows.solution, to_host(rows.solution.effects).copy()
    if solution.factor.intercept:
        effects[0], weight = 0.0, float(solution.factor.scale[0])
    else:

        def sums(part: Rows) -> tuple[Array, Array]:
            xp, weights = part.block.place.xp, part.block.row_weights()
            return weights @ xp.where(weights[:, None] > 0, part.whitened, 0.0), xp.sum(weights)

        constant, total = map(to_host, rows.whitened().reduce(sums))
        weight = math.sqrt(total)
        if constant @ constant > (1 - _SINGULAR) * total:
            whole, effects = effects, effects - constant * (constant @ effects / total)
            # Of equal fitted values, only rounding remains.
            effects *= np.linalg.norm(effects) > _SINGULAR * np.linalg.norm(whole)
    return effects * (weight / (np.linalg.norm(effects) or 1.0))


def _among(gram: Array, *columns: int) -> Array:
    return gram[np.ix_(columns, columns)]


def _explained(gram: Array) -> tuple[float, int]:
    """Return the sum of squares of the last column that the others explain, and their rank."""
    scale = np.sqrt(np.maximum(np.diagonal(gram)[:-1], 1e-300))
    values, vectors = np.linalg.eigh(gram[:-1, :-1] / scale / scale[:, None])
    kept = values > _SINGULAR
    effects = gram[-1, :-1] / scale @ vectors[:, kept]
    return float((effects**2 / values[kept]).sum()), int(kept.sum())


def _breusch_pagan(gram: Array, n: int) -> Outcome:
    """Koenker's form: n times the R-squared of the squared residuals on the design."""
    explained, rank = _explained(gram)
    of_mean = gram[-1, -2] ** 2 / n
    total = gram[-1, -1] - of_mean
    if rank < 2 or total <= _SINGULAR * of_mean:
        return math.nan, rank - 1, math.nan
    statistic = n * max(explained - of_mean, 0.0) / total
    return statistic, rank - 1, tails.chi2_upper(statistic, rank - 1)


def _durbin_watson(steps: Array, curvature: float, squares: float, n: int, rank: int) -> Outcome:
    """The p-value is for positive autocorrelation, from the exact mean and variance.

    With A the matrix of squared first differences and Q the design's basis, `steps` holds Q'AQ
    and `curvature` is the trace of Q'AAQ.
    """
    statistic, design, df = steps[-1, -1] / squares, steps[:-1, :-1], n - rank
    first = 2 * (n - 1) - np.trace(design)
    second = 2 * (3 * n - 4) - 2 * curvature + (design**2).sum()
    variance = 2 * (second - first**2 / df) / (df * (df + 2))
    p = tails.normal_lower((statistic - first / df) / math.sqrt(variance)) if df > 1 else math.nan
    return statistic, math.nan, p


def _jarque_bera(moments: Array, n: int) -> Outcome:
    mean, second, third, fourth = moments
    variance = second - mean**2
    skewness = (third - 3 * mean * second + 2 * mean**3) / variance**1.5
    kurtosis = (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2
    statistic = n * (skewness**2 + (kurtosis - 3) ** 2 / 4) / 6
    return statistic, 2, tails.chi2_upper(statistic, 2)


def _reset(gram: Array, n: int, rank: int) -> Outcome:
    """Ramsey's F test for adding the squares and cubes of the fitted values."""
    explained, larger = _explained(gram)
    if larger <= rank or n <= larger:
        return math.nan, max(larger - rank, 0), math.nan
    f = float(explained / (larger - rank) / (max(gram[-1, -1] - explained, 1e-300) / (n - larger)))
    return f, larger - rank, float(tails.f_upper(f, larger - rank, n - larger))
