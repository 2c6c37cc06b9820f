"""Selection among generalised models, against R's stepAIC and against brute force."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import assert_close, on_backend
from scipy.special import expit, logit, xlogy

import gpureg as gr
from gpureg.search.subsets import best

CASES = json.loads(Path(__file__).with_name("step.json").read_text())
RIGHT = "u * g + v + s + t"
METHODS = ["best", "forward", "backward", "mixed"]


def problem():
    i = np.arange(1, 151)
    waves = {name: np.sin(i * i * j / 7 + j) + np.cos(i) / 2 for j, name in enumerate("uvst", 1)}
    d = pd.DataFrame(waves).assign(g=np.array([*"abc"])[i % 3], w=1 + i % 2, o=np.cos(3 * i) / 4)
    eta, noise = 0.8 * d.u - 0.3 * d.v + 0.7 * d.u * (d.g == "b"), (i * i * 37 % 101 + 0.5) / 101
    counts = np.floor(-4 * np.exp(eta) * np.log(noise))
    return d.assign(b=1.0 * (eta > logit(noise)), k=counts, z=np.exp(eta) * (0.2 + noise))


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['family']}-{case['link']}")
def test_mixed_steps_match_r(case):
    options = {"family": case["family"], "link": case["link"], "weights": "w", "offset": "o"}
    for expected in case["searches"]:
        found = gr.select(
            f"{case['response']} ~ {RIGHT}", problem(), method="mixed", start=expected["start"],
            criterion=expected["criterion"], **options,
        )  # fmt: skip
        names = {frozenset(term.split(":")) for term in found.terms}
        assert names == {frozenset(term.split(":")) for term in expected["terms"]}
        assert len(found.path) == expected["steps"]
        last = found.path.iloc[-1]
        assert_close([last.aic, found.fit.aic], [expected["aic"]] * 2, 1e-9)
        assert_close([last.deviance, last.bic], [expected["deviance"], found.fit.bic], 1e-7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(8))
def test_best_subset_is_that_of_brute_force(seed, monkeypatch):
    monkeypatch.setattr(best, "_EXHAUSTIVE", 12 * (seed % 2))
    rng, d = np.random.default_rng(seed), problem()
    d["t"] = d.u - d.s if seed % 3 == 0 else d.t + 3 * d.s
    eta = d[["u", "v", "s"]] @ rng.normal(size=3) / 2 + d.u * (d.g == "c") * (seed % 2)
    name, criterion = ["binomial", "poisson"][seed // 4], ["bic", "aic"][seed // 2 % 2]
    d["y"] = rng.poisson(np.exp(eta)) if seed // 4 else rng.binomial(1, expit(eta))
    keep, most = {"v"} if seed % 3 == 1 else set(), 3 if seed % 4 == 2 else 6
    found = gr.select(
        f"y ~ {RIGHT}", d, family=name, criterion=criterion, keep=keep, max_terms=most
    )

    dummies = pd.get_dummies(d.g, dtype=float).to_numpy()[:, 1:]
    columns = {term: d[term] for term in "uvst"} | {"g": dummies, "u:g": dummies * d[["u"]].values}
    family, fits = getattr(sm.families, name.title())(), []
    for size in range(most + 1):
        for terms in map(set, itertools.combinations(columns, size)):
            if keep <= terms and all({*term.split(":")} <= terms for term in terms):
                X = np.column_stack([np.ones(150), *(columns[term] for term in terms)])
                left, values, _ = np.linalg.svd(X, full_matrices=False)
                X = left[:, values > 1e-9]
                fits.append((X.shape[1], sm.GLM(d.y.to_numpy(), X, family).fit(tol=1e-11).llf))
    loglik = pd.DataFrame(fits).groupby(0)[1].max()
    scores = loglik.index * (2 if criterion == "aic" else np.log(150)) - 2 * loglik
    assert_close(getattr(found.fit, criterion), scores.min(), 1e-10)
    assert_close(found.path["loglik"], loglik[found.path.index + 1], 1e-10)
    record = loglik > loglik.cummax().shift(fill_value=-np.inf) + 1e-8
    assert list(found.path.index + 1) == list(loglik.index if seed % 2 else loglik.index[record])


@pytest.mark.parametrize("method", METHODS)
def test_every_backend_gives_the_fit_of_glm(method, xp):
    d = problem()
    d.loc[:4, "s"] = np.nan
    found = gr.select("b ~ u + s + g", on_backend(d, xp), family="binomial", method=method)
    expected = gr.glm("b ~ u", d[5:])
    assert (found.terms, found.n_dropped) == (("u",), 5)
    assert_close(xp.host(found.coef), expected.coef, 1e-9)
    assert_close(found.path["bic"].min(), expected.bic, 1e-11)
    assert_close(found.predict(d), expected.predict(d), 1e-9)
    assert_close(found.predict_interval(d).lower, expected.predict_interval(d).lower, 1e-8)


def test_cross_validation_on_every_backend(xp):
    d = problem()
    X, y, folds = d[["u", "v"]].to_numpy(), d.k.to_numpy(), np.arange(150) % 2
    options = {"family": "poisson", "criterion": "cv"}
    found = gr.select(xp(X), xp(y), cv=xp(folds), offset=xp(d.o.to_numpy()), **options)
    assert_close(found.path.cv, gr.select(X, y, cv=folds, offset=d.o, **options).path.cv, 1e-8)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("method", ["best", "backward"])
def test_cross_validation_repeats_the_search(method, intercept):
    d, folds, totals = problem(), np.arange(150) % 3, np.zeros(4)
    X, y, w = d[["u", "v", "s"]].to_numpy(), d.k.to_numpy(), d.w.to_numpy()
    options = {"method": method, "intercept": intercept}
    found = gr.select(X, y, family="quasipoisson", criterion="cv", cv=folds, weights=w, **options)
    for test in (folds == fold for fold in range(3)):
        own = gr.select(X[~test], y[~test], family="poisson", weights=w[~test], **options)
        for size, terms in own.path["terms"].items():
            Z = np.column_stack([np.full(150, intercept), X[:, [int(t[1:]) - 1 for t in terms]]])
            Z, mean = Z[:, not intercept :], np.ones(150)
            if Z.size:
                model = sm.GLM(y[~test], Z[~test], sm.families.Poisson(), var_weights=w[~test])
                mean = model.fit(tol=1e-12).predict(Z)
            totals[size] += 2 * (w * (xlogy(y, y / mean) - y + mean))[test].sum()
    assert_close(found.path["cv"], totals / w.sum(), 1e-7)
    assert len(found.terms) == totals.argmin()
    assert found.path["bic"].isna().all()


def test_a_level_that_a_fold_lacks_is_predicted_whatever_its_name():
    d, curves = problem().assign(fold=np.arange(150) // 50), []
    for name in "A", "z":
        d.loc[:7, "g"] = name
        options = {"family": "negative_binomial", "criterion": "cv", "cv": "fold"}
        curves.append(gr.select("k ~ u + g", d, keep="g", **options).path["cv"])
    assert_close(*curves, 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_separating_term_is_chosen_with_a_warning(method):
    d = problem().assign(b=lambda d: np.where(d.u + d.v > 0, "yes", "no"))
    with pytest.warns(gr.FitWarning, match="perfect"):
        found = gr.select("b ~ s + u + v + t", d, family="binomial", event="no", method=method)
    assert (found.terms, found.fit.event) == (("u", "v"), "no")
    for row in found.path.itertuples():
        if not {"u", "v"} <= set(row.terms):
            other = gr.glm(f"b ~ {' + '.join(('1', *row.terms))}", d)
            assert_close(row.deviance, other.deviance, 1e-10)


def test_frequencies_trials_and_files(tmp_path):
    d = problem()
    d.to_csv(tmp_path / "rows.csv", index=False)
    expected = gr.select("b ~ u + v + g", d.loc[d.index.repeat(d.w)], family="binomial").path
    found = gr.select("b ~ u + v + g", tmp_path / "rows.csv", family="binomial", frequencies="w")
    assert_close(found.path["bic"], expected["bic"], 1e-10)
    found = gr.select("cbind(k, 3 * w) ~ u + s", d, family="binomial")
    assert_close(found.path["aic"][2], gr.glm("cbind(k, 3 * w) ~ u + s", d).aic, 1e-10)


def test_dask_and_sparse_input():
    import dask.array as da
    from scipy.sparse import csr_array

    d = problem()
    X, y = d[["u", "v"]].clip(lower=0).to_numpy(), d.k.to_numpy()
    options = {"family": "poisson", "criterion": "cv", "cv": 2}
    expected = gr.select(X, y, **options).path["cv"]
    for data in (da.from_array(X, 80), da.from_array(y, 80)), (csr_array(X), y):
        assert_close(gr.select(*data, **options).path["cv"], expected, 1e-8)


def test_a_long_path_waits_and_needs_the_rows(rng, tmp_path):
    X = rng.normal(size=(200, 13))
    y = rng.poisson(np.exp(X[:, 2] - X[:, 7] / 2))
    found = gr.select(X, y, family="poisson", max_terms=3)
    found.save(tmp_path / "found")
    loaded = gr.load(tmp_path / "found")
    assert (loaded.terms, str(loaded.fit)) == (found.terms, str(found.fit))
    assert "ignore that search" in " ".join(str(loaded).split())
    with pytest.raises(gr.DataError, match="needs the rows"):
        _ = loaded.path
    assert loaded.table()["terms"].tolist() == [found.terms]
    assert_close(loaded.table()["bic"].iloc[0], found.fit.bic, 1e-10)
    assert "before saving" in gr.export(loaded, "json")
    X[:, 0] *= -1
    with pytest.raises(gr.DataError, match="has changed"):
        found.table()
    X[:, 0] *= -1
    assert_close(found.with_size(1).coef, gr.glm(X[:, 2], y, family="poisson").coef, 1e-10)
    assert pickle.loads(pickle.dumps(found)).path.equals(found.path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poisson", "criterion": "cp"}, "for least squares"),
        ({"family": "quasipoisson"}, "no likelihood"),
        ({"family": "tweedie", "power": 1.5, "criterion": "aic"}, "no likelihood"),
        ({"family": "cauchy"}, "family must"),
        ({"event": 1}, "event belongs"),
        ({"family": "binomial"}, "k"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.select("k ~ u + v", problem(), **options)
