"""Fits that are separated, or nearly so, end alike in any order and any units."""

import numpy as np
import pytest
from scipy import optimize, stats

import gpureg as gr

pytestmark = pytest.mark.filterwarnings("ignore::gpureg.errors.FitWarning")


def steep(seed, n_rows, width):
    """Return predictors, a steep linear predictor, and two effects with small levels."""
    rng = np.random.default_rng(seed)
    X = rng.integers(-2, 3, (n_rows, width)).astype(float)
    linear = X @ rng.normal(size=width)
    return rng, X, linear / linear.std(), [rng.integers(0, n_rows // k, n_rows) for k in (8, 15)]


def with_dummies(X, effects):
    return np.column_stack([X, *(codes[:, None] == np.unique(codes)[1:] for codes in effects)])


def rearranged(rng, X, y, effects):
    rows, width = rng.permutation(len(y)), X.shape[1]
    X = X[rows][:, rng.permutation(width)] * 10 ** rng.uniform(-3, 3, width)
    return X, y[rows], [codes[rows] for codes in effects]


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("gap", [15, 60, 400])
def test_levels_that_are_all_but_separated_leave_the_other_estimates_alone(link, gap):
    rng, X, linear, (codes, _) = steep(gap, 160, 2)
    X[:, 0], codes = linear, codes % 4
    y = (rng.logistic(size=160) < 2 * linear).astype(float)
    rest = gr.glm(with_dummies(X, [codes]), y, link=link)
    # In three further levels, the labels lie far apart on either side.
    far = np.column_stack([gap * rng.uniform(1, 2, 12) * np.tile([-1, 1], 6), rng.normal(size=12)])
    X, y = np.vstack([X, far]), np.append(y, far[:, 0] > 0)
    effects = [np.append(codes, np.repeat([4, 5, 6], 4))]
    absorbed = gr.glm(X, y, link=link, absorb=effects)
    assert absorbed.coef == pytest.approx(rest.coef[1:3], rel=1e-6)
    assert absorbed.se == pytest.approx(rest.se[1:3], rel=1e-6)
    for _ in range(2):
        X, y, effects = rearranged(rng, X, y, effects)
        written = gr.glm(with_dummies(X, effects), y, link=link)
        for fit in written, gr.glm(X, y, link=link, absorb=effects):
            assert (fit.nobs, fit.separated) == (172, [])
            assert fit.deviance == pytest.approx(rest.deviance, rel=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_absorbed_counts_of_very_different_sizes_reach_the_maximum(seed):
    rng = np.random.default_rng(seed)
    X, codes = (rng.random((40, 2)) < 0.25) * 1.0, np.arange(40) % 4
    y = rng.poisson(np.exp(8 - X @ [8.5, 1]))
    fit = gr.glm(X, y, family="negative_binomial", theta=1.0, absorb=codes)
    Z = with_dummies(np.column_stack([X, np.ones(len(y))]), [codes])

    def loss(coef):
        chance = 1 / (1 + np.exp(Z @ coef))
        return -stats.nbinom.logpmf(y, 1, chance).sum(), Z.T @ (1 - (y + 1) * chance)

    best = optimize.minimize(loss, np.array([-8.5, -1, 8, 0, 0, 0]), jac=True, tol=1e-10)
    assert fit.coef == pytest.approx(best.x[:2], rel=1e-5)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_an_exact_fit_at_zero_converges_without_an_intercept(family):
    X = np.random.default_rng(0).lognormal(size=(12, 3))
    offset = np.log(y := np.linspace(0.3, 7, 12))
    fit = gr.glm(X, y, family=family, link="log", offset=offset, intercept=False)
    assert np.abs(fit.coef).max() < 1e-13


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("n_effects", [0, 2])
@pytest.mark.parametrize("seed", range(3))
def test_quasi_separation_is_found_in_any_arrangement(family, n_effects, seed):
    rng, X, _, effects = steep(seed, 120, 3)
    effects, y = effects[:n_effects], rng.integers(0, 2, 120)
    X[:, 0] = np.maximum(X[:, 0], -X[:, 1])
    on_plane = X[:, 0] + X[:, 1] == 0
    y[~on_plane] = 0
    effects = [codes % 3 for codes in effects]
    rest = gr.glm(with_dummies(X[:, 1:], effects)[on_plane], y[on_plane], family=family)
    for _ in range(3):
        X, y, effects = rearranged(rng, X, y, effects)
        fit = gr.glm(X, y, family=family, absorb=effects or None)
        assert len(fit.separated) == 2
        assert fit.deviance == pytest.approx(rest.deviance, rel=1e-9)
