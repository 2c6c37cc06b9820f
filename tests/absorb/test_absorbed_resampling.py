"""Cluster errors and resampling beside absorbed effects, against the same models with dummies."""

import numpy as np
import pandas as pd
import pytest

import gpureg as gr
from gpureg.absorb import refitting
from gpureg.backend.place import to_host

pytestmark = pytest.mark.filterwarnings("ignore:.*(resamples give no|Separation|One cluster alone)")

MODELS = {
    "ols": (gr.ols, "y ~ x + e {}", {}),
    "iv": (gr.iv, "y ~ x {} | e ~ z", {}),
    "poisson": (gr.glm, "count ~ x + e {}", {"family": "poisson"}),
    "gamma": (gr.glm, "size ~ x + e {}", {"family": "gamma", "link": "log"}),
}


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 240
    unit, shock = np.arange(n) // 10, rng.normal(size=n)
    d = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "s"])
    d = d.assign(unit=unit, state=unit // 2, year=np.arange(n) % 5, f=rng.integers(1, 4, n))
    d["e"] = 2 * d.z + shock + rng.normal(size=n)
    d["y"] = 0.2 * d.x + unit % 5 + shock
    d["count"] = rng.poisson(np.exp(0.2 * d.x + unit % 2 + 1))
    d["size"] = rng.gamma(3, np.exp(0.2 * d.x + unit % 2))
    d["w"] = rng.uniform(0.3, 3, n) * (np.arange(n) % 17 != 3)
    d.loc[[4, 50], "x"] = np.nan
    return d


def both(model, data, **options):
    fitter, formula, own = MODELS[model]
    sides = "| unit + year", "+ C(unit) + C(year)"
    return [fitter(formula.format(side), data, **own, **options) for side in sides]


def slope_draws(fit, draws=4):
    return to_host(fit.bootstrap(draws).draws)[:, [fit.names.index("x"), fit.names.index("e")]]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("cov", ["CR2", "CR3"])
def test_small_sample_errors_equal_those_with_dummies(data, model, cov):
    fits = both(model, data, weights="w", cov=cov, cluster="state")
    np.testing.assert_allclose(*(fit.table().loc[["x", "e"]] for fit in fits), rtol=1e-7)


@pytest.mark.parametrize("cluster", ["state", "f"])
def test_the_wild_statistic_is_the_clustered_t(data, cluster):
    fit = gr.ols("y ~ x | unit + year", data, cluster=cluster)
    found = fit.wild_test("x", distribution="webb")
    np.testing.assert_allclose(found.statistic, fit.tvalues[0], rtol=1e-7)


@pytest.mark.parametrize("options", [{"cov": "HC1"}, {"cov": "CR2", "cluster": "state"}])
def test_effects_alone_take_any_covariance(data, options):
    fit = gr.ols("y ~ 1 | unit", data, **options)
    assert (fit.cov, fit.se.shape, len(fit.table())) == (options["cov"], (0,), 0)


def test_wild_test_equals_that_with_dummies(data):
    found = [fit.wild_test("x", 499) for fit in both("ols", data, cluster="state")]
    np.testing.assert_allclose(*((t.pvalue, t.lower, t.upper) for t in found), rtol=1e-7)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("few", [0, 100])
@pytest.mark.parametrize(
    "options", [{"cluster": "state", "weights": "w"}, {"frequencies": "f"}, {"weights": "w"}]
)
def test_draws_equal_those_with_dummies(data, monkeypatch, model, few, options):
    monkeypatch.setattr(refitting, "FEW_DUMMIES", few)
    absorbed, dummies = map(slope_draws, both(model, data, **options))
    assert np.isfinite(dummies).all()
    np.testing.assert_allclose(absorbed, dummies, atol=1e-8)


def test_refitted_draws_are_the_same_on_a_device(xp, data, monkeypatch):
    d = data.dropna()
    X, y, labels = (d[names].to_numpy(float) for names in (["x", "e"], "count", "unit"))
    options = {"family": "poisson", "absorb": [labels], "cluster": labels // 2, "names": ["x", "e"]}
    expected = slope_draws(gr.glm(X, y, **options), 2)
    monkeypatch.setattr(refitting, "FEW_DUMMIES", 0)
    found = slope_draws(gr.glm(xp.place.put(X), xp.place.put(y), **options), 2)
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.filterwarnings("ignore:No estimate")
@pytest.mark.parametrize("options", [{}, {"family": "poisson"}])
def test_a_draw_without_the_treated_state_has_no_estimate_of_it(data, monkeypatch, options):
    d = data.assign(treated=(data.state == 3) * (data.year > 2) * 1.0, twice=2 * data.x)
    fitter = gr.glm if options else gr.ols
    fit = fitter("count ~ x + twice + treated | unit + year", d, cluster="state", **options)
    expected = fit.bootstrap(8).draws
    assert 0 < np.isnan(expected[:, 2]).sum() < 8
    assert np.isfinite(expected[:, 0]).all()
    monkeypatch.setattr(refitting, "FEW_DUMMIES", 0)
    np.testing.assert_allclose(fit.bootstrap(8).draws, expected, atol=1e-8)


def test_draws_converge_where_fisher_scoring_is_slow(data):
    d = data.dropna().assign(size=data["size"] ** 3)
    fit = gr.glm("size ~ x + C(unit) * s", d, family="gamma", link="log", cluster="state")
    assert np.isfinite(fit.bootstrap(6).draws[:, fit.names.index("x")]).all()


def test_few_clusters_of_an_instrumented_fit_point_to_what_it_has(data):
    for fit in both("iv", data, cluster="state"):
        assert "bootstrap()" in str(fit)
        assert "wild_test" not in str(fit)
