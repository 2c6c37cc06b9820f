"""The wild cluster test and the bootstrap against refits, and frequencies against repeated rows."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend

import gpureg as gr
from gpureg.inference import bootstrap, clusters, resamples, wild

FILE = Path(__file__).parent / "data" / "clustered.csv"
PANEL = pd.read_csv(FILE).assign(few=lambda d: d.g % 7)
X = np.column_stack([np.ones(200), PANEL[["x", "z", "treated"]]])
FORMULA = "y ~ x + z + treated"


def wild_by_refitting(X, y, weights, labels, matrix, values, points=(1, -1)):
    X, y = X * np.sqrt(weights)[:, None], y * np.sqrt(weights)
    bread, member = np.linalg.inv(X.T @ X), labels == np.unique(labels)[:, None]

    def wald(response):
        coef = bread @ X.T @ response
        sums = member @ (X * (response - X @ coef)[:, None]) @ bread @ matrix.T
        return (matrix @ coef - values) @ np.linalg.solve(sums.T @ sums, matrix @ coef - values)

    coef = bread @ X.T @ y
    coef -= bread @ matrix.T @ np.linalg.solve(matrix @ bread @ matrix.T, matrix @ coef - values)
    draws = itertools.product(points, repeat=len(member))
    found = [wald(X @ coef + (y - X @ coef) * (np.array(v) @ member)) for v in draws]
    return np.mean(np.array(found) >= wald(y) * (1 - 1e-9))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("row", [[0, 0, 0, 1], [0, -1, 2, 0], [1, 0, 0, 0]])
def test_the_wild_test_and_its_interval_equal_refits(weighted, row):
    weights, matrix = PANEL.w.to_numpy() ** weighted, np.array([row], dtype=float)
    fit = gr.ols(FORMULA, PANEL, weights=weights if weighted else None, cluster="few")
    found = fit.wild_test(matrix, values=[0.1], level=0.9)

    def pvalue(value):
        return wild_by_refitting(
            X, PANEL.y.to_numpy(), weights, PANEL.few.to_numpy(), matrix, value
        )

    assert (found.draws, found.enumerated, found.pvalue) == (128, True, pvalue(0.1))
    assert_close(found.statistic, (row @ fit.coef - 0.1) / np.sqrt(row @ fit.vcov @ row), 1e-10)
    assert pvalue(found.lower - 1e-6) <= 0.1 < pvalue(found.lower + 1e-6)
    assert pvalue(found.upper + 1e-6) <= 0.1 < pvalue(found.upper - 1e-6)


def test_a_joint_wild_test_and_webbs_weights():
    fit, y, ones = gr.ols(FORMULA, PANEL, cluster="few"), PANEL.y.to_numpy(), np.ones(200)
    found = fit.wild_test("x = 0.4, z = 0.2")
    assert found.pvalue == wild_by_refitting(
        X, y, ones, PANEL.few.values, np.eye(4)[1:3], [0.4, 0.2]
    )
    assert_close(found.statistic, fit.test("x = 0.4, z = 0.2").statistic, 1e-10)
    assert np.isnan(found.lower)
    labels, points = PANEL.h.to_numpy() % 4, np.outer([1, -1], np.sqrt([0.5, 1, 1.5])).ravel()
    found = fit.with_cov(cluster=labels).wild_test("x = 0.3", distribution="webb")
    assert found.pvalue == wild_by_refitting(X, y, ones, labels, np.eye(4)[1:2], 0.3, points)


def test_a_generalised_wild_test_is_that_of_the_working_model():
    fit = gr.glm("k ~ x + z + treated", PANEL, family="poisson", cluster="few")
    mean = np.exp(X @ fit.coef)
    working = np.log(mean) + PANEL.k.to_numpy() / mean - 1
    expected = wild_by_refitting(X, working, mean, PANEL.few.to_numpy(), np.eye(4)[2:3], 0.15)
    assert fit.wild_test("z = 0.15").pvalue == expected


def test_random_draws_approach_the_enumeration_and_the_t_test(rng, monkeypatch):
    fit = gr.ols(FORMULA, PANEL, cluster="g")
    exact, drawn = fit.wild_test("x = 0.4"), fit.wild_test("x = 0.4", 4000)
    assert (exact.draws, drawn.draws, drawn.enumerated) == (4096, 4000, False)
    assert abs(exact.pvalue - drawn.pvalue) < 0.03
    assert fit.wild_test("x = 0.4", 4000) == drawn != fit.wild_test("x = 0.4", 4000, 1)
    fit = gr.ols(rng.normal(size=(3000, 2)), rng.normal(size=3000), cluster=np.arange(3000) // 5)
    found = fit.wild_test("x1")
    assert abs(found.pvalue - fit.pvalues[1]) < 0.02
    assert_close([found.lower, found.upper], fit.conf_int()[1], 0, 0.1 * fit.se[1])
    monkeypatch.setattr(clusters, "_SHARED_ABOVE", 10)
    assert_close(fit.wild_test("x1").upper, found.upper, 1e-9)


@pytest.mark.parametrize("distribution", ["rademacher", "webb"])
def test_the_route_for_many_clusters_agrees(monkeypatch, distribution):
    fit = gr.ols(FORMULA, PANEL, weights="w", cluster="m")
    expected = fit.wild_test("x = 0.4", 999, distribution=distribution)
    monkeypatch.setattr(wild, "_FEW_CLUSTERS", 0)
    monkeypatch.setattr(wild, "_NARROW", 0)
    found = fit.wild_test("x = 0.4", 999, distribution=distribution)
    assert found.pvalue == expected.pvalue
    assert_close([found.lower, found.upper], [expected.lower, expected.upper], 1e-9)
    assert "Wild p" in str(found)


def test_sorted_rows_give_the_same(rng):
    X, y, labels = rng.normal(size=(2000, 3)), rng.normal(size=2000), np.arange(2000) // 250
    order = rng.permutation(2000)
    fits = [gr.ols(X[o], y[o], cov="CR2", cluster=labels[o]) for o in (slice(None), order)]
    assert_close(fits[0].table(), fits[1].table(), 1e-9)
    assert_close(*(fit.wild_test("x1").upper for fit in fits), 1e-9)


def test_too_few_clusters_reject_nothing():
    fit = gr.ols(FORMULA, PANEL, cluster=PANEL.g % 4)
    with pytest.warns(gr.FitWarning, match="unbounded"):
        found = fit.wild_test("x = 100")
    assert (found.pvalue >= 2 / 16, found.lower, found.upper) == (True, -np.inf, np.inf)
    with pytest.warns(gr.FitWarning, match="no variance"):
        assert np.isnan(fit.wild_test(np.eye(4)).pvalue)


def test_ties_count_however_far_the_null_and_separation_is_refused():
    data = PANEL.assign(s=1.0 * (PANEL.b == 1) * (PANEL.h == 1))
    with pytest.warns(gr.FitWarning):
        fit = gr.glm("b ~ x + s", data, link="probit", cluster=PANEL.g % 5)
    with pytest.warns(gr.FitWarning, match="unbounded"):
        found = fit.wild_test("x = 50")
    assert (found.pvalue >= 2 / 32, found.lower, found.upper) == (True, -np.inf, np.inf)
    with pytest.raises(gr.DataError, match="no standard error"):
        fit.wild_test("s")


def counts_of_rows(n_draws, seed, labels=None):
    codes = np.arange(200) if labels is None else pd.factorize(labels)[0]
    group = next(resamples.resamples(resamples.Units(codes.max() + 1), n_draws, seed))
    return group.counts(0, codes.max() + 1, np.arange(n_draws)).astype(int)[:, codes]


MODELS = {
    "linear": lambda d, **more: gr.ols("y ~ x + z + f", d, **more),
    "weighted": lambda d, **more: gr.ols("y ~ x + f", d, weights="w", offset="z", **more),
    "logit": lambda d, **more: gr.logit("b ~ x + z", d, **more),
    "poisson": lambda d, **more: gr.glm(
        "k ~ x + f", d, family="poisson", weights="w", offset="z", **more
    ),
    "gamma": lambda d, **more: gr.glm("p ~ x + z", d, family="gamma", link="log", **more),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("cluster", [None, "m"])
@pytest.mark.parametrize("large", [False, True])
def test_each_draw_is_a_refit(monkeypatch, model, cluster, large):
    if large:
        monkeypatch.setattr(bootstrap, "_WIDE", 1)
        monkeypatch.setattr(bootstrap, "_GRAM_CELLS", 40)
    found = MODELS[model](PANEL, cluster=cluster).bootstrap(5, seed=3)
    counts = counts_of_rows(5, 3, cluster and PANEL[cluster])
    expected = np.array([MODELS[model](PANEL.loc[PANEL.index.repeat(c)]).coef for c in counts])
    assert_close(found.draws, expected, 1e-6, 1e-8)
    assert_close(found.se, expected.std(axis=0, ddof=1), 1e-6)
    assert_close(found.conf_int(0.5), np.quantile(expected, [0.25, 0.75], axis=0).T, 1e-6, 1e-8)


def test_counts_are_multinomial():
    groups = resamples.resamples(resamples.Units(700), 600, 0)
    counts = np.concatenate([g.counts(0, 700, np.arange(len(g.totals))) for g in groups])
    assert (counts.sum(axis=1) == 700).all()
    assert len(np.unique(counts, axis=0)) == 600
    assert_close(counts.var(), 699 / 700, 0.01)
    assert_close(counts.mean(axis=0).std(), 600**-0.5, 0.1)
    assert_close(counts[:, :256].sum(axis=1).var(), 256 * (1 - 256 / 700), 0.2)


def answers(model, data, **more):
    fit = MODELS[model](data, **more)
    by_cluster = fit.with_cov(cluster="m")
    wild = by_cluster.wild_test("x = 0.4", 99)
    tables = fit.bootstrap(4).table(), by_cluster.bootstrap(4).table()
    return np.concatenate([[wild.pvalue, wild.lower, wild.upper], *map(np.ravel, tables)])


@pytest.mark.parametrize("model", ["weighted", "poisson"])
def test_a_seed_gives_the_same_on_every_backend(xp, model):
    assert_close(answers(model, on_backend(PANEL, xp)), answers(model, PANEL), 1e-6)


@pytest.mark.parametrize("model", ["weighted", "poisson"])
@pytest.mark.parametrize("kind", ["file", "parts", "dask", "labels", "gaps"])
def test_a_seed_gives_the_same_for_every_input(tmp_path, kind, model):
    data = whole = pd.concat([PANEL] * 4, ignore_index=True)
    if kind == "file":
        whole.to_csv(data := tmp_path / "panel.csv", index=False)
    elif kind == "parts":
        data = [whole[:255], whole[255:256], whole[256:]]
    elif kind == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(whole, npartitions=3)
    elif kind == "labels":
        data = whole.assign(m=pd.Categorical(whole.m.map("m{}".format)))
    else:
        unused = PANEL[:9].assign(w=0.0, m=range(10, 19)), PANEL[:5].assign(x=np.nan)
        data = pd.concat([unused[0], whole[:300], unused[1], whole[300:], unused[0]])
    assert_close(answers(model, data), answers(model, whole), 1e-6)


def test_draws_do_not_depend_on_the_blocks(rng, request):
    X, y = rng.normal(size=(30_000, 4)), rng.normal(size=30_000)
    expected = gr.ols(X, y).bootstrap(3).draws
    request.getfixturevalue("small_blocks")
    assert_close(gr.ols(X, y).bootstrap(3).draws, expected, 1e-9)


def test_a_resample_that_lacks_a_level_has_no_estimate_for_it(tmp_path):
    data = PANEL.assign(rare=np.arange(200) == 7)
    with pytest.warns(gr.FitWarning, match="twice"):
        fit = gr.ols("y ~ x + twice + rare", data)
    with pytest.warns(gr.FitWarning, match="no estimate for some of rare"):
        found = fit.bootstrap(40)
    absent = counts_of_rows(40, 0)[:, 7] == 0
    assert (np.isnan(found.draws) == np.c_[[[0, 0, 1]] * 40, absent]).all()
    found.save(tmp_path / "draws.gpureg")
    assert str(gr.load(tmp_path / "draws.gpureg")) == str(found)
    assert "40 resamples of 200 rows" in str(found)


def test_a_separated_resample_has_no_estimate():
    x, b = np.arange(200) < 6, PANEL.b.to_numpy().copy()
    b[:6] = [0, 1, 1, 1, 1, 1]
    with pytest.warns(gr.FitWarning, match="separated"):
        draws = gr.logit(x, b).bootstrap(30).draws
    counts = counts_of_rows(30, 0)
    assert (np.isnan(draws[:, 1]) == (counts[:, 0] * counts[:, 1:6].sum(axis=1) == 0)).all()
    share = counts[:, 6:] @ b[6:] / counts[:, 6:].sum(axis=1)
    assert_close(draws[:, 0], np.log(share / (1 - share)), 1e-6, 1e-9)


COUNTS = np.random.default_rng(0).choice([0, 1, 1, 2, 3, 9], 200)
REPEATED = PANEL.loc[PANEL.index.repeat(COUNTS)]


def assert_repeats(model, data):
    counted, repeated = MODELS[model](data, frequencies="n"), MODELS[model](REPEATED)
    choices = [{"cov": name} for name in ("HC0", "HC1", "HC2", "HC3", "HAC")]
    choices += [{"cov": name, "cluster": "g"} for name in ("cluster", "CR2", "CR3")]
    choices += [{"cluster": ["g", "m"]}, {"cov": "DK", "time": "t"}, {"cov": "HAC", "lags": 0}]
    for options in choices:
        assert_close(
            counted.with_cov(**options).table(), repeated.with_cov(**options).table(), 1e-6
        )
    influence = counted.influence().to_pandas().to_numpy()
    assert_close(np.repeat(influence, COUNTS, axis=0), repeated.influence().to_pandas(), 1e-6)
    if model in ("linear", "weighted"):
        assert_close(counted.residual_tests(), repeated.residual_tests(), 1e-8)
    assert_close(answers(model, data, frequencies="n"), answers(model, REPEATED), 1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_frequencies_equal_repeated_rows(model):
    assert_repeats(model, PANEL.assign(n=COUNTS))


def test_frequencies_on_every_backend(xp):
    assert_repeats("weighted", on_backend(PANEL.assign(n=COUNTS), xp))


def test_huge_frequencies_take_no_longer():
    fit = gr.ols(FORMULA, PANEL, frequencies=COUNTS * 10**10)
    assert_close(fit.bootstrap().se, fit.with_cov("HC0").se, 0.1)
    assert_close(fit.with_cov("HAC", lags=3).se, 2 * fit.with_cov("HC0").se, 1e-6)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, lambda fit: fit.wild_test("x"), "needs clusters"),
        ({"cluster": ["g", "m"]}, lambda fit: fit.wild_test("x"), "one way"),
        ({"cluster": ["g", "m"]}, lambda fit: fit.bootstrap(), "one way"),
        ({"cov": "HAC"}, lambda fit: fit.bootstrap(), "independent"),
        ({"cluster": "g"}, lambda fit: fit.wild_test("x", 0), "draws"),
        ({"cluster": "g"}, lambda fit: fit.wild_test("x", level=95), "level"),
        ({"cluster": "y"}, lambda fit: fit.wild_test("x", 10**9), "up to"),
        ({}, lambda fit: fit.bootstrap(10**9), "up to"),
        ({}, lambda fit: fit.bootstrap(seed=-1), "seed"),
    ],
)
def test_bad_requests(options, call, message):
    with pytest.raises(gr.DataError, match=message):
        call(gr.ols("y ~ x", PANEL, **options))
