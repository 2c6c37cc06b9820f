"""No answer depends on the rows that a centre was sampled from, or on a neighbour's scale."""

import numpy as np
import pytest
from helpers import assert_close, exact_fit

import gpureg as gr


@pytest.mark.parametrize("step", [2, 25, 50, 64])
def test_gaps_in_step_with_the_sample(step, xp, rng):
    x = 3e11 + rng.normal(size=512 * step)
    y = 2 * (x - 3e11) + rng.normal(size=len(x))
    x[::step] = np.nan
    kept = ~np.isnan(x)
    coef, se, _ = exact_fit(x[kept], y[kept])
    fit = gr.ols(xp(x), xp(y), missing="drop")
    assert_close(xp.host(fit.coef), coef, 1e-10)
    assert_close(xp.host(fit.se), se, 1e-10)
    ridge = gr.ridge(xp(x), xp(y), penalty=1e-12, missing="drop")
    assert_close(xp.host(ridge.coef)[1], coef[1], 1e-8)


@pytest.mark.parametrize("size", [1e6, 1e12])
def test_each_group_keeps_its_digits(size, xp, rng):
    x, group = rng.uniform(1, 2, 300), np.arange(300) % 3
    y, scale = 3 * x + rng.normal(size=300), size**group
    batch = gr.ols_by(xp(x * scale), xp(y * scale), by=xp(group, int))
    for code in range(3):
        own = group == code
        coef, se, _ = exact_fit((x * scale)[own], (y * scale)[own])
        assert_close(xp.host(batch.coef)[code], coef, 1e-10)
        assert_close(xp.host(batch.se)[code], se, 1e-10)


def test_responses_whose_large_rows_have_no_weight(xp, rng):
    x, weights = rng.normal(size=400), np.tile([1, 1e-30], 200)
    Y = x[:, None] + rng.normal(size=(400, 2)) + 1e11 * (weights < 1)[:, None]
    batch = gr.ols_many(xp(x), xp(Y), weights=xp(weights))
    for j in range(2):
        coef, se, _ = exact_fit(x, Y[:, j], weights)
        assert_close(xp.host(batch.coef)[j], coef, 0, 1e-10)
        assert_close(xp.host(batch.se)[j], se, 1e-10)
