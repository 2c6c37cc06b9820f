"""Rounding explains a dependency, a constant or an exact fit only if it could have made it."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, exact_fit

import gpureg as gr

pytestmark = pytest.mark.filterwarnings("ignore::gpureg.FitWarning")

GENERALISED = {
    "logit": lambda X, k: gr.logit(X, k, intercept=False),
    "firth": lambda X, k: gr.logit(X, k, intercept=False, firth=True),
    "poisson": lambda X, k: gr.glm(X, k, family="poisson", intercept=False),
}


@pytest.mark.parametrize("model", GENERALISED)
@pytest.mark.parametrize("multiple", [0, 2])
def test_a_generalised_model_without_an_intercept_aliases_float32(model, multiple, xp, rng):
    e, k = rng.normal(size=200).astype(np.float32), rng.poisson(1.5, 200)
    k = k if model == "poisson" else 1.0 * (k > 1)
    fit = GENERALISED[model](xp(np.c_[e, multiple * e], np.float32), xp(k))
    alone = GENERALISED[model](e.astype(float), k)
    assert_close(xp.host(fit.coef), [alone.coef[0], np.nan], 1e-8)
    assert_close(xp.host(fit.se), [alone.se[0], np.nan], 1e-8)


@pytest.mark.parametrize("separated", [False, True])
def test_so_does_one_with_a_factor(separated, rng):
    level = np.arange(300) % 3
    k = rng.poisson(2, 300) * ((level > 0) | (not separated))
    table = pd.DataFrame({"k": k, "g": np.array(list("abc"))[level], "u": np.float32(level == 1)})
    fit = gr.glm("k ~ 0 + g + u", table, family="poisson")
    assert_close(fit.coef[1:], [*np.log([k[1::3].mean(), k[2::3].mean()]), np.nan], 1e-9)
    assert len(fit.separated) == separated


def _starts_and_ends(rng):
    start, duration = 1.2e7 + 1000 * np.arange(600), rng.integers(0, 8, 600)
    return np.c_[start, start + duration], duration + rng.normal(size=600) / 2


def test_float32_columns_a_few_digits_apart_are_kept(xp, rng):
    X, y = _starts_and_ends(rng)
    assert_close(xp.host(gr.ols(xp(X, np.float32), xp(y)).coef), exact_fit(X, y)[0], 1e-8)


FITTERS = {
    "ridge": lambda X, y: gr.ridge(X, y, penalty=1e-20).coef,
    "pcr": lambda X, y: gr.pcr(X, y, n_components=X.shape[1]).coef,
    "best": lambda X, y: gr.select(X, y).fit.coef,
    "forward": lambda X, y: gr.select(X, y, method="forward").fit.coef,
    "backward": lambda X, y: gr.select(X, y, method="backward").fit.coef,
    "many": lambda X, y: gr.ols_many(X, y).coef[0],
    "by": lambda X, y: gr.ols_by(X, y, by=np.zeros(len(y))).coef[0],
    "accumulator": lambda X, y: gr.Accumulator().update(X, y).fit().coef,
}


@pytest.mark.parametrize("fitter", FITTERS)
def test_every_fitter_keeps_them(fitter, rng):
    X, y = _starts_and_ends(rng)
    assert_close(FITTERS[fitter](X.astype(np.float32), y)[1:], exact_fit(X, y)[0][1:], 1e-6)


@pytest.mark.parametrize("width", [2, 3, 5, 8, 12])
@pytest.mark.parametrize("n_rows", [30, 2000])
def test_sums_and_shares_computed_in_float32_stay_aliased(width, n_rows, rng):
    for shift in (0, 1, 1000):
        parts, y = np.float32(shift + rng.random((n_rows, width))), rng.normal(size=n_rows)
        total = parts.cumsum(axis=1)[:, -1:]
        assert gr.ols(np.hstack([parts, total]), y).aliased == [f"x{width + 1}"]
        assert gr.ols(parts / total, y).aliased == [f"x{width}"]


def _bumped(values):
    bumped = values.copy()
    bumped[7] += 1e-4
    return bumped, bumped[7] - values[7]


@pytest.mark.parametrize("n_rows", [1000, 100_000])
def test_one_row_that_differs_makes_a_column_vary(n_rows, xp):
    x, bump = _bumped(np.full(n_rows, 1.7e9))
    flag = (x > 1.7e9) * 1.0
    assert_close(xp.host(gr.ols(xp(x), xp(flag)).coef)[1], 1 / bump, 1e-9)
    assert_close(xp.host(gr.ridge(xp(x), xp(flag), penalty=1e-9).coef)[1], 1 / bump, 1e-8)
    assert_close(xp.host(gr.select(xp(x), xp(flag)).fit.coef)[1], 1 / bump, 1e-8)


def test_that_row_counts_only_if_it_has_weight(rng):
    angle, y = rng.normal(size=(2, 100_000))
    x, _ = _bumped(1.7e9 * (np.sin(angle) ** 2 + np.cos(angle) ** 2))
    assert gr.ols(x, y, weights=np.arange(100_000) != 7).aliased == ["x1"]


def test_it_counts_with_more_columns_than_rows(rng):
    X, y = rng.normal(size=(400, 401)), rng.normal(size=400)
    X[:, 0] = np.arange(400) == 7
    expected = gr.ridge(X, y, penalty=1).coef[1:]
    X[:, 0] = 2.0**52 + 18 * X[:, 0]
    assert_close(gr.ridge(X, y, penalty=1).coef[1:] * np.r_[18, np.ones(400)], expected, 1e-8)


@pytest.mark.parametrize("slope", [0, 60, 6000])
@pytest.mark.parametrize("n_rows", [1000, 100_000])
def test_one_row_off_the_line_makes_a_fit_inexact(slope, n_rows, xp):
    x = np.arange(float(n_rows))
    y, bump = _bumped(1.7e9 + slope * x)
    leverage = 1 / n_rows + (7 - x.mean()) ** 2 / (n_rows * x.var())
    assert_close(gr.ols(xp(x), xp(y)).rss / bump**2, 1 - leverage, 1e-7)
    assert gr.ols(xp(x), xp(1.7e9 + slope / 7 * x)).rss == 0
