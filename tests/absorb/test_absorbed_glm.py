"""Generalised models with absorbed effects, and their separation."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend
from panels import assert_same, panel, quietly

import gpureg as gr
from gpureg.absorb import newton


@pytest.mark.parametrize(
    ("left", "options"),
    [
        ("k", {"family": "poisson", "offset": "u"}),
        ("k", {"family": "quasipoisson", "weights": "w"}),
        ("k", {"family": "negative_binomial"}),
        ("k", {"family": "tweedie", "power": 1.5}),
        ("I(k + 9)", {"family": "poisson", "link": "sqrt"}),
        ("I(k + 9)", {"family": "poisson", "link": "identity"}),
        ("I(k + 9)", {"family": "gamma"}),
        ("I(k + 9)", {"family": "inverse_gaussian", "link": "log"}),
        ("y", {"family": "gaussian"}),
        ("cbind(k, 4)", {"family": "binomial"}),
        ("cbind(k, 4)", {"family": "quasibinomial", "link": "cloglog"}),
    ],
)
def test_equals_dummies(left, options):
    d = panel(1, graph="islands")
    fit = gr.glm(f"{left} ~ x + g | a + b[t]", d, **options)
    written = quietly(gr.glm, f"{left} ~ x + g + C(a) + C(b) + C(b):t", d, **options)
    assert_same(fit, written)
    for name in ("deviance", "null_deviance", "loglik", "aic", "bic", "dispersion", "df_resid"):
        assert_close(getattr(fit, name), getattr(written, name), 1e-8)
    assert_close(fit.predict(d), written.fitted, 1e-7)
    assert_same(fit.with_cov("HC3"), written.with_cov("HC3"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["gaussian", "inverse_gaussian"])
def test_a_likelihood_that_is_not_concave_keeps_its_digits(family, seed):
    rng = np.random.default_rng(seed)
    X, levels = rng.normal(size=(400, 2)), rng.integers(0, 20, 400)
    y = np.exp(X @ [0.5, -0.3] + rng.normal(size=20)[levels] / 2) * rng.gamma(2, 0.5, 400)
    fit = gr.glm(X, y, absorb=levels, family=family, link="log")
    written = gr.glm(np.c_[X, levels[:, None] == np.arange(1, 20)], y, family=family, link="log")
    assert_close(fit.coef, written.coef[1:3], 1e-9)
    assert_close(fit.se, written.se[1:3], 1e-9)


@pytest.mark.parametrize("cov", ["CR2", "CR3"])
def test_few_clusters(cov):
    d, options = panel(2), {"family": "poisson", "cov": cov, "cluster": "state"}
    written = quietly(gr.glm, "k ~ x + u + C(a) + C(c)", d, **options)
    assert_same(gr.glm("k ~ x + u | a + c", d, **options), written)


@pytest.mark.parametrize("scale", [1e-9, 1e12])
def test_any_scale_of_counts(scale):
    d, options = panel(3, graph="chain"), {"family": "poisson", "cluster": "a"}
    fit = gr.glm("k ~ x | a + b", d.assign(k=d.k * scale), **options)
    assert_same(fit, gr.glm("k ~ x | a + b", d, **options))


def test_steps_that_close_in_do_not_start_a_search_for_separation(monkeypatch):
    """Beside large counts, the last steps of the small ones gain less than the rounding."""
    d = panel(5)
    d["k"] = np.random.default_rng(0).poisson(np.exp(4 * (d.x + np.sin(d.a) + np.cos(d.b))))
    expected = quietly(gr.glm, "k ~ x + C(a) + C(b)", d, family="poisson")
    monkeypatch.delattr(newton, "of_margins")
    fit = quietly(gr.glm, "k ~ x | a + b", d, family="poisson")
    assert_close(fit.coef[0], expected.coef[1], 1e-8)


def test_separation_by_an_effect():
    d = panel(4)
    d.loc[d.b == 3, "k"] = 0
    with pytest.warns(gr.FitWarning, match=rf"{(d.b == 3).sum()} rows left out.*1 level of b"):
        fit = gr.glm("k ~ x | a + b", d, family="poisson")
    expected = gr.glm("k ~ x | a + b", d[d.b != 3], family="poisson")
    assert_same(fit, expected)
    assert_close([fit.loglik, fit.null_deviance], [expected.loglik, expected.null_deviance], 1e-10)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
@pytest.mark.parametrize("how", ["alone", "with the effects", "with another", "graded"])
def test_separation_by_a_regressor(how, scale):
    d = panel(5)
    chosen = d.index < 9
    d["k"] = np.where(chosen, 0, d.k * scale)
    d["s"] = chosen * (1 + 30 * d.w * d.index if how == "graded" else 1.0)
    d["s"] += {"with the effects": np.sin(d.a) + d.b, "with another": 2 * d.x}.get(how, 0)
    with pytest.warns(gr.FitWarning, match="9 rows left out, being predicted perfectly by (x, )?s"):
        fit = gr.glm("k ~ u + x + s | a + b", d, family="poisson", cov="HC1")
    assert fit.separated == (["x", "s"] if how == "with another" else ["s"])
    assert [name for name in fit.names if np.isnan(fit.table().coef[name])] == fit.separated
    rest = gr.glm("k ~ u + x | a + b", d[~chosen], family="poisson", cov="HC1")
    assert_close([fit.coef[0], fit.se[0]], [rest.coef[0], rest.se[0]], 1e-8)


def test_separation_by_two_effects():
    """Two islands are joined only by zeros, so one of them can sink for ever."""
    d = panel(6, graph="islands")
    bridge = d[d.b < 3][:2].assign(b=4, k=0)
    with pytest.warns(gr.FitWarning, match="2 rows left out.*combination of the effects"):
        fit = gr.glm("k ~ x | a + b", pd.concat([d, bridge]), family="poisson")
    assert_same(fit, gr.glm("k ~ x | a + b", d, family="poisson"))


def test_complete_separation_and_firth():
    d = panel(7)
    with pytest.raises(gr.DataError, match="predict every row perfectly"):
        gr.logit("I(x > 0) ~ x | c", d)
    with pytest.raises(gr.DataError, match="Firth"):
        gr.logit("I(y > 0) ~ x | c", d, firth=True)


def test_explained_and_collinear_regressors():
    d = panel(8).assign(school=lambda d: np.sqrt(d.a + 21.0))
    with pytest.warns(gr.FitWarning, match="school: explained"):
        fit = gr.glm("k ~ school + x | a + b", d, family="poisson")
    assert_same(gr.glm("k ~ x | a + b", d, family="poisson"), fit)
    powers = "I(t + 300) + I((t + 300)**2) + I((t + 300)**3) + x"
    hard = gr.glm(f"k ~ {powers} | a + b", d, family="poisson")
    easy = gr.glm("k ~ poly(t, 3) + x | a + b", d, family="poisson")
    assert_close([hard.coef[-1], hard.se[-1]], [easy.coef[-1], easy.se[-1]], 1e-7)


def test_what_would_hold_the_effects_fixed_is_refused():
    d = panel(9)
    fit = gr.glm("k ~ x + g | a", d, family="poisson")
    assert_close(fit.anova().loc["g", "p"], fit.test("g").pvalue, 1e-10)
    for call in (fit.marginal_effects, lambda: fit.conf_int(method="profile"), fit.cross_validate):
        with pytest.raises(gr.DataError, match="absorbed effects"):
            call()


@pytest.mark.parametrize("family", ["gaussian", "gamma", "inverse_gaussian"])
@pytest.mark.parametrize("options", [{}, {"weights": "w"}])
def test_the_likelihood_does_not_count_singletons(family, options, rng):
    d = pd.DataFrame({"x": rng.normal(size=60), "y": rng.gamma(5, size=60)})
    d = d.assign(w=rng.uniform(1, 3, 60), a=np.r_[np.arange(50) % 5, 5:15])
    fit = gr.glm("y ~ x | a", d, family=family, link="log", **options)
    written = gr.glm("y ~ x + C(a)", d[:50], family=family, link="log", **options)
    assert fit.n_singletons == 10
    for name in ("loglik", "aic", "bic"):
        assert_close(getattr(fit, name), getattr(written, name), 1e-8)


@pytest.mark.parametrize(
    ("left", "options"),
    [
        ("k", {"family": "poisson", "link": "identity", "offset": "100 + 8 * t"}),
        ("cbind(hits, 40 - hits)", {"link": "log", "offset": "log(t) - 5"}),
        ("cbind(hits, 40 - hits)", {"link": "log", "offset": "3 * log(t)"}),
    ],
)
def test_an_offset_does_not_take_the_start_out_of_range(left, options, rng, xp):
    d = pd.DataFrame({"x": rng.random(90), "t": rng.uniform(0.3, 1, 90), "a": np.arange(90) % 5})
    d = d.assign(k=rng.poisson(20 + 5 * d.x), hits=rng.binomial(40, d.t * (0.3 + 0.2 * d.x)))
    fit = gr.glm(f"{left} ~ x | a", on_backend(d, xp), **options)
    written = gr.glm(f"{left} ~ x + C(a)", d, **options)
    assert_close(xp.host(fit.coef), written.coef[1:2], 1e-7)
    assert_close([fit.deviance, fit.null_deviance], [written.deviance, written.null_deviance], 1e-8)


def test_a_maximum_at_an_edge_is_refused_with_its_remedy():
    d = pd.DataFrame({"x": np.tile(range(5), 2), "a": np.repeat([0, 1], 5)})
    d["y"] = [0, 0, 1, 5, 9, 3, 4, 6, 8, 12]
    with pytest.raises(gr.DataError, match="write the effects as factors"):
        gr.glm("y ~ x | a", d, family="poisson", link="identity")


@pytest.mark.parametrize("seed", [19, 45, 57, 105])
def test_a_shape_beside_few_rows_in_each_level(seed):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"x": rng.normal(size=45)})
    d = d.assign(u=1.0 * (rng.random(45) < 0.12), v=1.0 * (rng.random(45) < 0.15))
    d = d.assign(a=rng.integers(0, 7, 45), b=rng.integers(0, 4, 45), o=rng.normal(size=45))
    d["y"], options = rng.poisson(np.exp(d.x / 2 - 0.6)), {"family": "negative_binomial"}
    fit = quietly(gr.glm, "y ~ x + u + v + offset(o) | a + b", d, **options)
    kept = d[~np.isnan(fit.fitted)]
    written = quietly(gr.glm, "y ~ x + u + v + offset(o) + C(a) + C(b)", kept, **options)
    assert_close(fit.theta, written.theta, 1e-6)
