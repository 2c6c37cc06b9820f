"""Fits that are large enough to start from a sample, against the same fits without one."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.likelihood import approach, fitting


def without_a_sample(monkeypatch, fit):
    monkeypatch.setattr(fitting, "_SAMPLE_ROWS", 0)
    monkeypatch.setattr(approach, "_HOST_COLUMNS", 10**9)
    return fit()


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, np.ascontiguousarray),
        ({"event": 0}, np.asfortranarray),
        ({"family": "poisson"}, np.asfortranarray),
        ({"family": "poisson"}, np.float32),
        ({"link": "probit"}, np.ascontiguousarray),
    ],
)
@pytest.mark.parametrize("xp", ["numpy", "numba"], indirect=True)
def test_gradient_steps_reach_the_same_fit(options, layout, xp, monkeypatch):
    rng = np.random.default_rng(0)
    X = layout(rng.normal(3, 1, (20_003, 49)))
    offset, weights = rng.normal(0, 0.2, len(X)), rng.integers(0, 3, len(X))
    signal = (X - 3) @ rng.normal(0, 0.1, 49) + offset
    y = rng.poisson(np.exp(signal)) if "family" in options else rng.logistic(signal) > 0
    X[5, 7] = np.nan
    steps, gradient_at = [], approach.gradient_at
    monkeypatch.setattr(approach, "gradient_at", lambda *a: steps.append(1) or gradient_at(*a))

    def fit():
        return gr.glm(X, 1.0 * y, weights=weights, offset=offset, missing="drop", **options)

    quick = fit()
    assert quick.iterations == len(steps) + 1
    slow = without_a_sample(monkeypatch, fit)
    assert_close(quick.coef, slow.coef, 1e-7, atol=1e-9)
    assert_close([*quick.se, quick.deviance], [*slow.se, slow.deviance], 1e-7)


def test_gradient_steps_hide_no_separation():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20_000, 50)), rng.random(20_000) < 0.5
    X[:, 3] = y * (np.arange(20_000) % 500 == 0)
    with pytest.warns(gr.FitWarning, match="Separation"):
        assert gr.logit(X, y).separated == ["x4"]


@pytest.mark.parametrize("family", ["negative_binomial", "tweedie"])
@pytest.mark.parametrize("xp", ["numpy", "numba"], indirect=True)
def test_coded_factors_give_the_fit_of_their_dummies(family, xp, monkeypatch):
    rng, n_rows = np.random.default_rng(0), 24_000
    table = pd.DataFrame({"x": rng.normal(size=n_rows), "z": rng.normal(size=n_rows)})
    table = table.assign(**{f: pd.Categorical(rng.integers(12, size=n_rows)) for f in "ab"})
    table["y"] = rng.negative_binomial(2, 2 / (2 + np.exp(table.x / 2 + table.a.cat.codes / 9)))
    options = {"family": family, "power": 1.5 if family == "tweedie" else None}
    fit = gr.glm("y ~ x + a + b + z:b", table, **options)
    a, b = (pd.get_dummies(table[f]).to_numpy(float) for f in "ab")
    X = np.column_stack([table.x, a[:, 1:], b[:, 1:], b * table[["z"]].to_numpy()])
    plain = without_a_sample(monkeypatch, lambda: gr.glm(X, table.y, **options))
    assert_close([fit.coef, fit.se], [plain.coef, plain.se], 1e-7)
