"""Factors merge exactly, and the solve and the inference take batches."""

import numpy as np
from helpers import U, assert_close, conditioned, exact_fit

from gpureg.data.design.matrix import matrix_design
from gpureg.data.design.options import RowOptions
from gpureg.inference import coefficients
from gpureg.inference.coefficients import residual_error
from gpureg.inference.goodness import goodness
from gpureg.linalg.climb import factorise
from gpureg.linalg.factor import Factor, merge
from gpureg.linalg.moments import first_pass
from gpureg.linalg.solve import solve


def factor_of(X, y):
    design, moments = matrix_design(X, y, RowOptions()).first(first_pass)
    with design.place.active():
        return factorise(design, moments, "qr").solution.factor


def test_merging_short_and_distant_chunks(rng):
    X, y = conditioned(rng, 300, 4, 1e4)
    X[:, 0] += 1.7e9 + 60 * np.arange(300)
    total = factor_of(X[:2], y[:2])
    for rows in (slice(2, 3), slice(3, 200), slice(200, 300)):
        total = merge(total, factor_of(X[rows], y[rows]))
    coef, _, rss = exact_fit(X, y)
    solution = solve(total, (U,) * 6)
    assert_close(solution.coef, coef, 1e-9)
    assert_close((solution.residual * total.scale[-1]) ** 2, rss, 1e-12)
    assert_close(total.means, [*X.mean(axis=0), y.mean()], 1e-14)


def test_a_batch_with_an_aliased_member(xp, rng):
    problems = [conditioned(rng, 50, 3, 10) for _ in range(3)]
    problems[1][0][:, 1] = 3 * problems[1][0][:, 0]
    factors = [factor_of(X, y) for X, y in problems]
    arrays = (xp([getattr(f, name) for f in factors]) for name in ("r", "scale", "centre"))
    with xp.place.active():
        solution = solve(Factor(*arrays, intercept=True), (U,) * 5)
        rank, nobs = xp.place.float64(solution.rank), xp([50, 50, 50])
        se = coefficients.standard_errors(solution, residual_error(solution, nobs - rank))
        rss = goodness(solution, nobs, rank, 0.0).rss
    assert xp.host(rank).tolist() == [4, 3, 4]
    for i, (X, y) in enumerate(problems):
        kept = ~np.isnan(xp.host(se)[i])
        expected = exact_fit(X[:, kept[1:]], y)
        assert_close(xp.host(solution.coef)[i, kept], expected[0], 1e-11)
        assert_close(xp.host(se)[i, kept], expected[1], 1e-12)
        assert_close(xp.host(rss)[i], expected[2], 1e-12)
