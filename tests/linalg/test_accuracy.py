"""The climb and the rank rule on problems too large to be refined as a matter of course."""

import numpy as np
import pytest
from helpers import U, assert_close, coefficient_error, conditioned, exact_fit

import gpureg as gr
from gpureg.linalg import climb


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch, small_blocks):
    monkeypatch.setattr(climb, "SMALL_CELLS", 0)
    small_blocks(8000)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("condition", "noise", "solver", "refined"),
    [
        (10, 1, "cholesky", False),
        (1e4, 1, "cholesky-qr", False),
        (10, 1e-4, "cholesky-qr", False),
        (1e7, 1, "cholesky-qr", True),
        (10, 1e-9, "cholesky-qr", True),
        (1e9, 1, "cholesky-qr", True),
    ],
)
def test_climb_stops_at_the_first_accurate_step(
    condition, noise, solver, refined, weighted, xp, rng
):
    X, y = conditioned(rng, 3000, 6, condition, noise)
    weights = rng.uniform(0, 2, 3000) * (rng.random(3000) > 0.1) if weighted else None
    fit = gr.ols(xp(X), xp(y), weights=xp(weights))
    coef, se, rss = exact_fit(X, y, weights)
    assert (fit.solver, fit.refined) == (solver, refined)
    assert coefficient_error(xp.host(fit.coef), coef, se) < 1e-10
    assert_close(xp.host(fit.se), se, max(1e-10, 100 * U * condition))
    assert_close(fit.rss, rss, 1e-10)
    assert xp.host(fit.residuals).shape == (3000,)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("condition", [10, 1e8])
def test_householder(condition, intercept, xp, rng):
    X, y = conditioned(rng, 3000, 5, condition)
    fit = gr.ols(xp(X), xp(y), solver="qr", intercept=intercept)
    coef, se, _ = exact_fit(X, y, intercept=intercept)
    assert fit.solver == "qr"
    assert coefficient_error(xp.host(fit.coef), coef, se) < 1e-10
    assert_close(xp.host(fit.se), se, max(1e-10, 100 * U * condition))


def test_normal_equations_refuse_to_lose_accuracy(xp, rng):
    assert gr.ols(*map(xp, conditioned(rng, 500, 4, 10)), solver="cholesky").solver == "cholesky"
    with pytest.raises(gr.DataError, match='solver="auto"'):
        gr.ols(*map(xp, conditioned(rng, 500, 4, 1e5)), solver="cholesky")


def test_warns_when_few_digits_remain(rng):
    with pytest.warns(gr.FitWarning, match="digits"):
        gr.ols(*conditioned(rng, 3000, 3, 1e11))


@pytest.mark.parametrize("condition", [1, 1e3, 1e6, 1e9])
def test_backends_agree(condition, xp, rng):
    X, y = conditioned(rng, 2000, 30, condition)
    fit, other = gr.ols(xp(X), xp(y)), gr.ols(X[::-1], y[::-1])
    bound = max(1e-10, 100 * U * other.condition_number)
    assert coefficient_error(xp.host(fit.coef), other.coef, other.se) < 1e-10
    assert_close(xp.host(fit.se), other.se, bound)
    assert_close([fit.rss, fit.fvalue, fit.aic], [other.rss, other.fvalue, other.aic], bound)
    assert_close(
        xp.host(fit.predict_interval(xp(X[:5])).se), other.predict_interval(X[:5]).se, bound
    )


def test_condition_number(xp, rng):
    X, y = conditioned(rng, 500, 5, 1e3)
    expected = np.linalg.cond((X - X.mean(axis=0)) / X.std(axis=0))
    assert_close(gr.ols(xp(X), xp(y)).condition_number, expected, 1e-9)


def test_wide_ordinary_data_takes_one_pass(rng, small_blocks):
    small_blocks(1 << 20)
    X = rng.normal(5, 1, size=(4000, 1100))
    fit = gr.ols(X, X @ rng.normal(size=1100) + rng.normal(size=4000))
    assert fit.solver == "cholesky"
    # The extreme singular values of a Gaussian matrix are near sqrt(n) +- sqrt(p).
    assert_close(fit.condition_number, (4000**0.5 + 1100**0.5) / (4000**0.5 - 1100**0.5), 0.05)


def test_a_poor_rough_centre_costs_no_accuracy(rng):
    X, y = conditioned(rng, 4096, 3, 10)
    X += 1e7
    weights = (np.arange(4096) % 8 > 0) * 1.0
    coef, se, _ = exact_fit(X, y, weights)
    fit = gr.ols(X, y, weights=weights)
    assert coefficient_error(fit.coef, coef, se) < 1e-10
    assert_close(fit.se, se, 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_rows", [8, 300, 100_000])
def test_sums_with_large_offsets_are_aliased(n_rows, dtype, rng):
    a, b, c = (rng.normal(size=(3, n_rows)) + [[1000], [-300], [0]]).astype(dtype)
    X, y = np.column_stack([a, b, a + b, c]), rng.normal(size=n_rows)
    with pytest.warns(gr.FitWarning, match="x3"):
        fit = gr.ols(X, y)
    reduced = gr.ols(X[:, [0, 1, 3]], y)
    assert fit.aliased == ["x3"]
    assert_close(np.delete(fit.se, 3), reduced.se, 1e-10)
    assert coefficient_error(np.delete(fit.coef, 3), reduced.coef, reduced.se) < 1e-10
    assert np.isfinite(fit.predict(X)).all()


@pytest.mark.parametrize("seed", range(60))
def test_planted_dependencies_are_found_in_any_units(seed):
    rng = np.random.default_rng(seed)
    n_rows, width = rng.choice([16, 200, 3000]), rng.integers(3, 12)
    X, y = conditioned(rng, n_rows, width, 10.0 ** rng.integers(0, 6))
    lost = sorted(rng.choice(np.arange(1, width), rng.integers(1, 3), replace=False))
    for j in lost:
        X[:, j] = X[:, :j] @ rng.integers(-2, 3, size=j) + rng.integers(0, 3)
    X *= 10.0 ** rng.integers(-8, 8, size=width)
    with pytest.warns(gr.FitWarning, match="aliased"):
        fit = gr.ols(X, y)
    assert fit.aliased == [f"x{j + 1}" for j in lost]
    coef, se, _ = exact_fit(np.delete(X, lost, axis=1), y)
    kept = ~np.isnan(fit.coef)
    assert coefficient_error(fit.coef[kept], coef, se) < 3e-10
    assert_close(fit.se[kept], se, max(1e-10, 100 * U * fit.condition_number))
    assert_close(fit.predict(X), y - fit.residuals, 0, 1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_small_problems_get_every_digit(seed, monkeypatch):
    monkeypatch.setattr(climb, "SMALL_CELLS", 100_000)
    rng = np.random.default_rng(seed)
    X, y = conditioned(rng, 40, 5, 10.0 ** rng.integers(2, 11), 10.0 ** rng.integers(-6, 3))
    weights = rng.uniform(0.1, 9, size=40) if seed % 2 else None
    fit, (coef, se, _) = gr.ols(X, y, weights=weights), exact_fit(X, y, weights)
    assert_close(fit.coef, coef, 1e-14)
    assert_close(fit.se, se, 1e-13)


def test_long_sums_of_few_distinct_values(xp, rng, small_blocks):
    small_blocks(1 << 22 if xp.name != "numpy" else 1 << 17)
    X = rng.integers(0, 2, size=(400_000, 3)) * 0.1
    y = X @ [10, 20, 30] + rng.choice([-0.013, 0.013], size=400_000)
    fit, (_, se, _) = gr.ols(xp(X), xp(y)), exact_fit(X, y)
    assert fit.solver == "cholesky"
    assert_close(xp.host(fit.se), se, 1e-10)
