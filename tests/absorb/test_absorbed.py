"""Absorbed effects equal dummies, whatever the graph, the units and the input."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend
from panels import assert_same, panel, quietly

import gpureg as gr
from gpureg.absorb import solver

MODELS = [
    ("a", "C(a)"),
    ("a + b", "C(a) + C(b)"),
    ("b + a + c", "C(a) + C(b) + C(c)"),
    ("a + g^c", "C(a) + g:C(c)"),
    ("a[t] + c", "C(a) + C(a):t + C(c)"),
    ("a + b[t, z1]", "C(a) + C(b) + C(b):t + C(b):z1"),
    ("state[c] + c", "C(state) + C(state):c + C(c)"),
]
COVARIANCES = [
    {"cov": "HC1"},
    {"cov": "HC2"},
    {"cov": "HC3"},
    {"cov": "HAC", "lags": 2},
    {"cov": "DK", "time": "c", "lags": 1},
    {"cov": "CR2", "cluster": "state"},
    {"cov": "CR3", "cluster": "state"},
]


@pytest.fixture(params=["portable", "numba"])
def kernels(request):
    if request.param == "numba":
        request.getfixturevalue("fused_kernels")


@pytest.mark.parametrize("graph", ["random", "islands", "chain"])
@pytest.mark.parametrize(("effects", "dummies"), MODELS)
def test_equals_dummies(effects, dummies, graph, kernels):
    d, weights = panel(len(effects), graph=graph), "w" if len(effects) % 2 else None
    fit = gr.ols(f"y ~ x + u | {effects}", d, weights=weights)
    written = quietly(gr.ols, f"y ~ x + u + {dummies}", d, weights=weights)
    assert fit.df_resid == written.df_resid
    assert_same(fit, written)
    for name in ("rsquared", "rsquared_adj", "loglik", "aic", "bic", "rss"):
        assert_close(getattr(fit, name), getattr(written, name), 1e-9)
    for found in (fit.fitted, d.y - fit.residuals, fit.predict(d)):
        np.testing.assert_allclose(found, written.fitted, atol=1e-8)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("options", COVARIANCES, ids=lambda options: options["cov"])
def test_every_covariance(options, weights):
    d = panel(1, graph="islands")
    fit = gr.ols("y ~ x + g | a + b + c", d, weights=weights, **options)
    written = quietly(gr.ols, "y ~ x + g + C(a) + C(b) + C(c)", d, weights=weights, **options)
    assert_same(fit, written)
    assert_close(fit.pvalues, written.table()["p"][fit.names], 1e-7)
    assert_close(fit.test("g").pvalue, written.test("g").pvalue, 1e-7)


def test_covariances_on_each_backend(xp):
    d = panel(2)
    d.loc[[3, 50], "x"] = np.nan
    fit = gr.ols("y ~ x + g | a + b[t]", on_backend(d, xp), weights="w")
    written = gr.ols("y ~ x + g + C(a) + C(b) + C(b):t", d, weights="w")
    for options in ({}, {"cov": "HC3"}, {"cov": "CR3", "cluster": "state"}):
        assert_same(fit.with_cov(**options), quietly(written.with_cov, **options))
    for found in (fit.fitted, fit.predict(on_backend(d, xp))):
        np.testing.assert_allclose(xp.host(found), written.fitted, atol=1e-8)


def test_influence_and_resampling():
    d = panel(3)
    fit = gr.ols("y ~ x + u | a + c", d, cluster="state")
    written = quietly(gr.ols, "y ~ C(a) + C(c) + x + u", d, cluster="state")
    for name in ("hat", "rstudent", "cooks_distance"):
        assert_close(getattr(fit.influence(), name), getattr(written.influence(), name), 1e-8)
    own, other = (each.wild_test("x = 1") for each in (fit, written))
    assert own.pvalue == other.pvalue
    assert_close([own.lower, own.upper], [other.lower, other.upper], 1e-6)
    assert_close(fit.bootstrap(40).se, quietly(written.bootstrap, 40).se[-2:], 1e-7)


@pytest.mark.parametrize("scale", [1e-60, 1e-6, 1e9, 1e60])
def test_units_do_not_matter(scale):
    d = panel(4, graph="chain")
    fit = gr.ols("y ~ x + u | a + b + c", d, weights="w")
    scaled = d.assign(y=d.y * scale, x=d.x * scale, u=d.u * scale, w=d.w / scale)
    assert_same(gr.ols("y ~ x + u | a + b + c", scaled, weights="w"), fit, 1e-10)


def test_effects_that_dwarf_the_regressor():
    d = panel(5, graph="chain")
    d["x"], d["y"] = (d.x * 1024).round() / 1024, (d.y * 1024).round() / 1024
    moved = d.assign(x=d.x + 1e7 * d.a + 3e6 * d.b, y=d.y + 1e6 * d.b + 1e9)
    assert_same(gr.ols("y ~ x | a + b", moved), gr.ols("y ~ x | a + b", d), 1e-7)


def test_a_large_mean_costs_no_digits():
    d = panel(5).assign(y=lambda d: (d.y * 1024).round() / 1024)
    fit, moved = (gr.ols("y ~ x | a + b", d.assign(y=d.y + c), cov="HC1") for c in (0, 1e12))
    assert_same(moved, fit, 1e-10)
    np.testing.assert_allclose(moved.fitted - 1e12, fit.fitted, atol=1e-3)


def test_a_slope_that_is_only_rounding():
    d = panel(5).assign(t=lambda d: (0.3 + 0.1 * (d.a % 5)) * (1 + 2e-16 * (d.c % 2)))
    assert_same(gr.ols("y ~ x | a[t]", d), gr.ols("y ~ x | a", d))


def test_rows_of_almost_no_weight():
    d = panel(5, graph="chain")
    is_link = d.b != (d.a + 20) // 14
    light = d.assign(w=np.where(is_link, 1e-7, 2))
    expected = quietly(gr.ols, "y ~ x + C(a) + C(b)", light, weights="w").fitted
    np.testing.assert_allclose(
        gr.ols("y ~ x | a + b", light, weights="w").fitted, expected, atol=1e-6
    )
    with pytest.warns(gr.FitWarning, match="almost no weight"):
        gr.ols("y ~ x | a + b", d.assign(w=np.where(is_link, 1e-15, 1)), weights="w")


def ring(n_firms, rng):
    n = 30 * n_firms
    d = pd.DataFrame({"a": np.arange(n) // 3, "b": np.arange(n) % n_firms, "c": np.arange(n) % 7})
    d["x"] = rng.standard_normal(n) + np.cos(d.b * 2 * np.pi / n_firms)
    return d.assign(y=d.x + 5 * np.sin(d.b * 2 * np.pi / n_firms + 1) + rng.standard_normal(n))


def test_hard_graph(rng, kernels):
    d = ring(200, rng)
    means = pd.get_dummies(d[["b", "c"]].astype(str), dtype=float).assign(x=d.x, y=d.y)
    means -= means.groupby(d.a).transform("mean")
    exact = np.linalg.lstsq(means.drop(columns="y"), means.y, rcond=1e-10)[0]
    fit = gr.ols("y ~ x | a + b + c", d)
    assert fit._projection.solver.better is not None
    np.testing.assert_allclose(fit.residuals, means.y - means.drop(columns="y") @ exact, atol=1e-8)


@pytest.mark.parametrize("weights", [None, "w"])
def test_hard_graph_of_long_spells(weights, rng):
    d = ring(200, rng).loc[lambda d: d.index.repeat(4)]
    d = d.assign(y=d.y + rng.standard_normal(len(d)), w=rng.uniform(1, 9, len(d)))
    fit, shuffled = (
        gr.ols("y ~ x | a + b", rows, weights=weights)
        for rows in (d, d.sample(frac=1, random_state=0))
    )
    assert fit._projection.solver.explicit is not None
    assert_same(fit, shuffled)
    assert_close(fit.rss, shuffled.rss, 1e-12)


def test_failure_to_converge_raises(rng, monkeypatch):
    monkeypatch.setattr(solver, "MOST_STEPS", 3)
    with pytest.raises(gr.DataError, match="did not converge"):
        gr.ols("y ~ x | a + b", ring(200, rng))


def test_explained_regressors_are_named(kernels):
    d = panel(6, graph="chain")
    d["school"], d["age"] = np.sqrt(d.a + 21.0), d.c - np.log(d.a + 30.0)
    d["sum"] = d.x + 0.3 * d.b
    with pytest.warns(gr.FitWarning) as caught:
        fit = gr.ols("y ~ school + x + age + sum | a + b + c", d)
    said = " ".join(str(each.message) for each in caught)
    assert "school, age: explained by the effects of a, b, c" in said
    assert "sum: aliased, that is a linear combination of x and the effects" in said
    assert fit.aliased == ["school", "age", "sum"]
    assert_same(gr.ols("y ~ x | a + b + c", d), fit)
    np.testing.assert_allclose(fit.predict(d), fit.fitted, atol=1e-8)
    with pytest.warns(gr.FitWarning, match="do not determine 3"):
        assert np.isnan(fit.predict(d[:3].assign(school=d.school[:3] + 1))).all()


def test_singletons_are_removed_repeatedly():
    d = panel(7)
    steps = np.arange(1, 61)
    tail = d[:60].assign(a=1000 + (steps + 1) // 2, b=np.where(steps > 1, 100 + steps // 2, 0))
    fit = gr.ols("y ~ x | a + b", pd.concat([d, tail], ignore_index=True), cov="HC1")
    assert (fit.n_singletons, fit.nobs, fit.n_dropped) == (60, len(d), 0)
    assert fit.absorbed == {"a": 40, "b": 12}
    assert_same(fit, gr.ols("y ~ x | a + b", d, cov="HC1"), 1e-10)
    assert np.isnan(fit.residuals[len(d) :]).all()
    assert "60 singletons removed" in str(fit) and "weight 0" not in str(fit)
    with pytest.raises(gr.DataError, match="every row is alone"):
        gr.ols("y ~ x | u", d)


@pytest.mark.parametrize("fitter", [gr.ols, gr.glm])
def test_frequencies_equal_repeated_rows(fitter, rng):
    d = panel(8).assign(f=rng.integers(4, size=400))
    options = {"family": "poisson"} if fitter is gr.glm else {}
    fit = quietly(fitter, "k ~ x | a + b", d, frequencies="f", **options)
    repeated = quietly(fitter, "k ~ x | a + b", d.loc[d.index.repeat(d.f)], **options)
    assert (fit.nobs, fit.n_singletons) == (repeated.nobs, repeated.n_singletons)
    for own in ({}, {"cov": "HC3"}, {"cluster": "state"}):
        assert_same(fit.with_cov(**own), repeated.with_cov(**own))


def test_the_effects_themselves():
    d = panel(9)
    effects = gr.ols("y ~ x | a + b[t]", d).fixed_effects()
    written = gr.ols("y ~ 0 + C(a) + C(b) + C(b):t + x", d).coef
    assert list(effects) == ["a", "b", "b[t]"]
    assert list(effects["a"].index) == sorted(set(d.a))
    np.testing.assert_allclose(effects["a"], written[:40], atol=1e-8)
    np.testing.assert_allclose(effects["b"], [0, *written[40:51]], atol=1e-8)
    np.testing.assert_allclose(effects["b[t]"], written[-12:], atol=1e-8)
    cells = gr.ols("y ~ 1 | g:c", d).fixed_effects()["g:c"]
    pd.testing.assert_series_equal(cells, d.groupby(["g", "c"]).y.mean(), check_names=False)


def test_rows_that_are_not_determined():
    d = panel(10, graph="islands")
    fit = gr.ols("y ~ x | a + b", d)
    new = pd.DataFrame({"x": 0.0, "a": [-20, -20, -20, 5], "b": [2, 11, None, 2]})
    with pytest.raises(gr.DataError, match=r'a has the level 5.*unseen="nan"'):
        fit.predict(new)
    with pytest.warns(gr.FitWarning, match="do not determine 1 new"):
        assert np.isnan(fit.predict(new, unseen="nan")).tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    "make",
    [
        lambda d: gr.ols("y ~ x + g | a + g:c + b[t]", d, cluster="state", offset="u"),
        lambda d: gr.glm("k ~ x + offset(log(w)) | a + g", d, family="negative_binomial"),
        lambda d: gr.iv("y ~ x | a + b[t] | e ~ z1 + z2", d, cov="HC1"),
        lambda d: gr.iv("y ~ x + g | e ~ z1 + z2", d, cluster="a"),
        lambda d: gr.ols("y ~ 1 | a + b", d),
    ],
)
def test_saving(make, tmp_path):
    d = panel(11)
    fit = quietly(make, d)
    fit.save(tmp_path / "fit.gpureg")
    for loaded in (gr.load(tmp_path / "fit.gpureg"), pickle.loads(pickle.dumps(fit))):
        assert type(loaded) is type(fit) and str(loaded) == str(fit)
        assert gr.export(loaded, "json") == gr.export(fit, "json")
        np.testing.assert_allclose(loaded.predict(d), fit.fitted, rtol=1e-7, atol=1e-8)
        if isinstance(fit, gr.InstrumentedFit):
            pd.testing.assert_frame_equal(loaded.iv_tests(), fit.iv_tests())


@pytest.mark.parametrize("kind", ["csv", "parquet", "polars", "dask", "list", "index", "text"])
@pytest.mark.parametrize(
    ("fitter", "formula", "options"),
    [
        (gr.ols, "y ~ x + g | a + b[t] + g:c", {"weights": "w"}),
        (gr.glm, "k ~ x | a + b", {"family": "poisson"}),
        (gr.iv, "y ~ x | a + b | e ~ z1 + z2", {}),
    ],
    ids=["ols", "glm", "iv"],
)
def test_every_input(kind, fitter, formula, options, tmp_path, small_blocks):
    import dask.dataframe as dd
    import polars as pl

    d = panel(12)
    d.loc[[5, 300], "x"], d.loc[9, "a"], d.loc[20, "w"] = np.nan, 999, 0.0
    d.to_csv(tmp_path / "d.csv", index=False)
    d.to_parquet(tmp_path / "d.parquet", row_group_size=90)
    data = {
        "csv": tmp_path / "d.csv",
        "parquet": tmp_path / "d.parquet",
        "polars": pl.from_pandas(d),
        "dask": dd.from_pandas(d, npartitions=3),
        "list": [d[:150], d[150:]],
        "index": d.set_index(["a", "state"]),
        "text": d.assign(a="w" + d.a.astype(str), b=d.b.astype("category")),
    }[kind]
    fit, expected = (
        quietly(fitter, formula, each, cluster="state", **options) for each in (data, d)
    )
    assert (fit.nobs, fit.n_singletons, fit.n_dropped) == (expected.nobs, 1, 2)
    assert_same(fit, expected)
    assert_same(quietly(fit.with_cov, "HC3"), quietly(expected.with_cov, "HC3"))
    for found in (fit.fitted, fit.predict(data, unseen="nan")):
        used = np.isfinite(expected.fitted)
        np.testing.assert_allclose(
            np.asarray(found)[used], expected.fitted[used], rtol=1e-6, atol=1e-7
        )


def test_arrays(xp):
    d = panel(13)
    X, labels = xp(d[["x", "u"]]), [xp(d.a, None), xp(d.b, None)]
    fit = gr.ols(X, xp(d.y), absorb=labels, names=["x", "u"], cluster=labels[0])
    expected = gr.ols("y ~ x + u | a + b", d, cluster="a")
    assert_same(fit, expected)
    np.testing.assert_allclose(xp.host(fit.predict(X, absorb=labels)), expected.fitted, atol=1e-8)
    with pytest.raises(gr.DataError, match="Pass absorb="):
        fit.predict(X)


def test_other_ways_to_name_effects():
    import dask.array as da
    from scipy import sparse

    d = panel(14)
    expected, X = gr.ols("y ~ x + u | a + b", d), d[["x", "u"]]
    lazy = [da.from_array(each.to_numpy(), 150) for each in (X, d.y, d.a, d.b)]
    for fit in (
        gr.ols("y ~ x + u", d, absorb=["a", "b"]),
        gr.ols("y ~ . | C(a) + `b`", d[["y", "x", "u", "a", "b"]]),
        gr.ols(d[["x", "a", "u", "b"]], d.y, absorb=["a", "b"]),
        gr.ols(X, d.y, absorb=d[["a", "b"]]),
        gr.ols(sparse.csr_array(X), d.y, absorb=[d.a, d.b], names=["x", "u"]),
        gr.ols(*lazy[:2], absorb=lazy[2:], names=["x", "u"]),
    ):
        assert fit.names == ["x", "u"]
        assert_same(fit, expected)


def test_changed_rows_are_noticed():
    d = panel(15)
    X, y = d[["x", "u"]].to_numpy().copy(), d.y.to_numpy().copy()
    fits = gr.ols(X, y, absorb=d.a), gr.glm(X, d.k, absorb=d.a, family="poisson")
    X[7, 1] += 0.5
    for fit in fits:
        with pytest.raises(gr.DataError, match="has changed"):
            fit.with_cov("HC1")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | a * b", "Cannot absorb"),
        ("y ~ x | a[[t]]", "Cannot absorb"),
        ("y ~ x | a[g]", "holds labels"),
        ("y ~ x | firm", "no column 'firm'"),
        ("y ~ x | a | state", "Clusters go in cluster="),
        ("y ~ x |", "Cannot read"),
        ("y ~ x | e ~ z1", "gr.iv"),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        gr.ols(formula, panel())


def test_event_study():
    d = panel(16).assign(treated=lambda d: d.state % 2)
    fit = gr.ols("y ~ treated:C(c, ref=2001) | a + c", d)
    own = {f"t{year}": d.treated * (d.c == year) for year in (2000, 2002, 2003)}
    assert_close(fit.coef, gr.ols("y ~ t2000 + t2002 + t2003 | a + c", d.assign(**own)).coef, 1e-9)
    assert fit.plot_coef().axes


def test_questions():
    d = panel(17)
    fit, written = gr.ols("y ~ x * g | a + b", d), gr.ols("y ~ x * g + C(a) + C(b)", d)
    for kind in (2, 3):
        terms = ["x", "g", "x:g"]
        assert_close(fit.anova(kind).f[terms], written.anova(kind).f[terms], 1e-8)
    assert_close(fit.pairwise("g").to_numpy(float), written.pairwise("g").to_numpy(float), 1e-7)
    own = fit.marginal_effects()
    assert_close(
        own.to_numpy(float), written.marginal_effects().loc[own.index].to_numpy(float), 1e-7
    )
    assert fit.plot().axes
    smaller = gr.ols("y ~ x | a + b", d), gr.ols("y ~ x + C(a) + C(b)", d)
    pd.testing.assert_frame_equal(gr.anova(smaller[0], fit), gr.anova(smaller[1], written))
    for call in (lambda: fit.means("g"), fit.cross_validate, lambda: fit.predict_interval(d)):
        with pytest.raises(gr.DataError, match="not available with absorbed effects"):
            call()


def test_iterations_stay_on_the_device(on, monkeypatch):
    hostcuda = pytest.importorskip("hostcuda")
    data, searches, search = on_backend(panel(18, graph="chain"), on), [], solver.Solver._search
    gr.ols("y ~ x | a + b + c", data)

    def counted(*arguments):
        with hostcuda.counting() as cost:
            found = search(*arguments)
        searches.append((found.steps, cost))
        return found

    monkeypatch.setattr(solver.Solver, "_search", counted)
    gr.ols("y ~ x | a + b + c", data)
    steps, cost = searches[0]
    assert steps > 10
    assert sum(cost.syncs.values()) <= steps + 1
    assert cost.bytes["to_host"] <= 8 * (steps + 1)
