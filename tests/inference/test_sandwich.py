"""HC0 and HC1 of large fits, whose cross-products are whitened only after they are summed."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, conditioned, on_backend

import gpureg as gr
from gpureg.inference import sandwich


@pytest.fixture
def shortcuts(monkeypatch):
    """List, for each covariance, whether it came from the design's own cross-products."""
    taken, original = [], sandwich._whitened_afterwards

    def recorded(*arguments):
        middle = original(*arguments)
        taken.append(middle is not None)
        return middle

    monkeypatch.setattr(sandwich, "_whitened_afterwards", recorded)
    return taken


def by_qr(X, weights, scores):
    q, r = np.linalg.qr(X * weights[:, None] ** 0.5)
    influence = np.linalg.solve(r, q.T * (scores / weights**0.5))
    return influence @ influence.T


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_factors_stay_coded(family, shortcuts, xp, rng):
    n = 3000
    f, g, x, w = rng.integers(25, size=n), rng.integers(15, size=n), *rng.random((2, n))
    y = rng.poisson(np.exp(x + f / 25)).astype(float)
    table = pd.DataFrame({"y": y, "x": x + 1e3, "f": f, "g": g, "w": w + 0.5})
    X = np.column_stack([np.ones(n), x + 1e3, np.eye(25)[f, 1:], np.eye(15)[g, 1:]])
    arguments, options = ("y ~ x + C(f) + C(g)", on_backend(table, xp)), {"weights": "w"}
    if family == "gaussian":
        fit = gr.ols(*arguments, cov="HC0", **options)
        mean, variance = X @ xp.host(fit.coef), 1.0
    else:
        fit = gr.glm(*arguments, family=family, cov="HC0", **options)
        mean = variance = np.exp(X @ xp.host(fit.coef))
    expected = by_qr(X, (w + 0.5) * variance, (w + 0.5) * (y - mean))
    sizes = np.outer(*[np.diag(expected) ** 0.5] * 2)
    assert_close(xp.host(fit.vcov) / sizes, expected / sizes, 0, 1e-9)
    assert shortcuts == [True]


@pytest.mark.parametrize(("condition", "is_taken"), [(10, True), (1e5, False)])
def test_collinear_columns_are_whitened_first(condition, is_taken, shortcuts, rng):
    X, y = conditioned(rng, 12_000, 10, condition)
    fit, X = gr.ols(X, y, cov="HC1"), np.column_stack([np.ones(len(y)), X])
    expected = by_qr(X, np.ones(len(y)), y - X @ fit.coef) * len(y) / fit.df_resid
    assert_close(fit.se, np.diag(expected) ** 0.5, 1e-9)
    assert shortcuts == [is_taken]
