"""Multiway clustering, CR2, CR3 and covariances over time, against R and brute force."""

import itertools
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend

import gpureg as gr
from gpureg.inference import adjusted, cluster_rows, clusters, powers, satterthwaite
from gpureg.inference.coefficients import choose_covariance
from gpureg.inference.sandwich import trailing_covariance

DATA = Path(__file__).parent / "data"
PANEL = pd.read_csv(DATA / "clustered.csv")
CASES = {case["id"]: case for case in json.loads((DATA / "clustered.json").read_text())}

pytestmark = pytest.mark.filterwarnings("ignore:No estimate for:gpureg.FitWarning")


def fit_of(case, data=PANEL, **options):
    options |= {"weights": "w"} if case["weighted"] else {}
    if case["family"] is None:
        return gr.ols(case["formula"], data, **options)
    return gr.glm(case["formula"], data, family=case["family"], link=case["link"], **options)


def assert_cr2(fit, case):
    table = fit.table().drop(index=fit.aliased)
    assert_close(table["se"], case["se"], 1e-6)
    # clubSandwich inverts an eigenvalue that is only rounding, which spoils its df for the dummies.
    own = slice(1, 3) if case["id"].endswith("-dummies") else slice(None)
    for column in ("df", "p", "upper"):
        assert_close(table[column][own], case[column][own], 1e-6, 1e-12)
    for key, text in (("joint", "x = 0, z = 0"), ("single", "x = 2 * z")):
        found = fit.test(text)
        assert_close([found.statistic, found.df_resid, found.pvalue], case[key], 1e-6)


def kept(fit, matrix):
    keep = [name not in fit.aliased for name in fit.names]
    return matrix[np.ix_(keep, keep)]


@pytest.mark.parametrize("name", CASES)
def test_cr2_equals_clubsandwich(name):
    assert_cr2(fit_of(CASES[name], cov="CR2", cluster="g"), CASES[name])


@pytest.mark.filterwarnings("ignore:Some clustered variance:gpureg.FitWarning")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case["dummies"]])
def test_the_other_covariances_equal_rs(name):
    case, fit = CASES[name], fit_of(CASES[name])
    choices = {
        "cr3": {"cov": "CR3", "cluster": "g"},
        "three": {"cluster": ["g", "h", "m"]},
        "dk": {"cov": "DK", "time": "t"},
        "dk5": {"cov": "DK", "time": "t", "lags": 5},
    }
    for key, options in choices.items():
        expected = np.array(case[key])
        negative = np.diag(expected) < 0
        expected[negative, :] = expected[:, negative] = np.nan
        assert_close(kept(fit, fit.with_cov(**options).vcov), expected, 1e-6, 1e-8)


@pytest.mark.filterwarnings("ignore:Some clustered variance:gpureg.FitWarning")
@pytest.mark.parametrize("name", ["plain", "weighted", "poisson"])
def test_on_every_backend(xp, name):
    case = CASES[name]
    fit = fit_of(case, on_backend(PANEL, xp), cov="CR2", cluster="g")
    assert_cr2(fit, case)
    assert_close(kept(fit, xp.host(fit.with_cov("CR3", "g").vcov)), case["cr3"], 1e-6, 1e-8)
    if name == "plain":
        assert_close(xp.host(fit.with_cov("DK", time="t").vcov), case["dk"], 1e-6)
    if name == "weighted":
        assert_close(
            xp.host(fit.with_cov(cluster=["g", "h", "m"]).vcov)[1, 1], case["three"][1][1], 1e-6
        )


@pytest.mark.parametrize("name", ["plain", "weighted", "poisson"])
@pytest.mark.parametrize("kind", ["file", "parts", "dask"])
def test_on_every_kind_of_input(kind, name):
    data = DATA / "clustered.csv" if kind == "file" else [PANEL[:70], PANEL[70:71], PANEL[71:]]
    if kind == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(PANEL, npartitions=3)
    fit = fit_of(CASES[name], data, cov="CR2", cluster="g")
    assert_cr2(fit, CASES[name])
    assert_close(kept(fit, fit.with_cov("DK", time="t").vcov), CASES[name]["dk"], 1e-6, 1e-8)


@pytest.mark.parametrize("name", ["plain", "weighted-dummies", "poisson-dummies", "logit"])
def test_the_routes_for_large_problems_agree(monkeypatch, name):
    monkeypatch.setattr(cluster_rows, "_LEAST_HELD", 40)
    monkeypatch.setattr(cluster_rows, "_BATCH_CELLS", 1)
    monkeypatch.setattr(cluster_rows, "_WIDE", 1)
    monkeypatch.setattr(satterthwaite, "_HEAVY", 0.7)
    monkeypatch.setattr(powers, "_FEW_ROWS", 0)
    monkeypatch.setattr(adjusted, "is_affordable", lambda *_: False)
    monkeypatch.setattr(adjusted, "_SWEEP_CELLS", 300)
    fit = fit_of(CASES[name], cov="CR2", cluster="g")
    assert_cr2(fit, CASES[name])
    loaded = pickle.loads(pickle.dumps(fit))
    assert loaded.table().equals(fit.table())
    with pytest.warns(gr.FitWarning, match="least of any coefficient"):
        assert loaded.test("x = z").df_resid == pytest.approx(fit.table()["df"].min())


@pytest.mark.parametrize("name", ["plain", "weighted", "logit"])
def test_cr2_survives_saving(tmp_path, name):
    fit = fit_of(CASES[name], cov="CR2", cluster="g")
    fit.save(tmp_path / "fit.gpureg")
    loaded = gr.load(tmp_path / "fit.gpureg")
    assert_cr2(loaded, CASES[name])
    assert str(loaded) == str(fit)
    assert "Satterthwaite" in str(fit)
    assert "df" not in fit.with_cov("CR3", "g").table()


def cr2_by_definition(X, y, labels):
    bread = np.linalg.inv(X.T @ X)
    basis = np.linalg.qr(X)[0]
    maker, parts = np.eye(len(y)) - basis @ basis.T, []
    for own in (labels == label for label in np.unique(labels)):
        values, vectors = np.linalg.eigh(maker[np.ix_(own, own)])
        parts.append(maker[:, own] @ (vectors / np.sqrt(values)) @ vectors.T @ X[own] @ bread)
    parts = np.array(parts)
    products = np.einsum("gnj,hnj->jgh", parts, parts)
    df = np.trace(products, axis1=1, axis2=2) ** 2 / (products**2).sum(axis=(1, 2))
    return np.sqrt(((y @ parts) ** 2).sum(axis=0)), df


@pytest.mark.parametrize(("n_clusters", "outlier"), [(3, 1), (40, 1), (250, 1), (40, 2e4)])
def test_cr2_by_its_definition(rng, monkeypatch, n_clusters, outlier):
    monkeypatch.setattr(satterthwaite, "_KEPT_CELLS", 2000)
    X, y = rng.normal(size=(400, 2)), rng.normal(size=400)
    X[0, 0] = outlier
    labels = rng.integers(n_clusters, size=400)
    se, df = cr2_by_definition(np.column_stack([np.ones(400), X]), y, labels)
    table = gr.ols(X, y, cov="CR2", cluster=labels).table()
    assert_close(table["se"], se, 1e-6)
    assert_close(table["df"], df, 1e-6)


@pytest.mark.parametrize("name", ["weighted-dummies", "poisson-dummies"])
def test_the_degrees_of_freedom_of_dummies_by_their_definition(name):
    fit = fit_of(CASES[name], cov="CR2", cluster="g")
    X = np.column_stack([np.ones(200), PANEL.x, PANEL.z, pd.get_dummies(PANEL.g).iloc[:, 1:]])
    weights, variances = PANEL.w.to_numpy(), np.ones(200)
    if name == "poisson-dummies":
        variances = np.exp(X @ fit.coef)
        X, weights = X * variances[:, None], 1 / variances
    estimator, roots = np.linalg.solve(X.T * weights @ X, X.T * weights), np.sqrt(variances)
    maker, parts = (np.eye(200) - X @ estimator) * roots, []
    for own in (PANEL.g.to_numpy() == label for label in range(1, 13)):
        scaled = roots[own, None] * maker[own]
        values, vectors = np.linalg.eigh(scaled @ scaled.T)
        inverse_root = vectors / np.sqrt(np.where(values > 1e-9, values, np.inf)) @ vectors.T
        parts.append(scaled.T @ inverse_root @ (estimator[:, own] * roots[own]).T)
    products = np.einsum("gnj,hnj->jgh", parts, parts)
    df = np.trace(products, axis1=1, axis2=2) ** 2 / (products**2).sum(axis=(1, 2))
    assert_close(fit.table()["df"], df, 1e-6)


@pytest.mark.parametrize("cov", ["CR2", "CR3"])
def test_the_covariance_of_the_last_columns_alone(cov):
    within = PANEL[["x", "z", "y"]] - PANEL.groupby("g")[["x", "z", "y"]].transform("mean")
    whole = gr.ols("y ~ C(g) + x + z", within.assign(g=PANEL.g))
    expected = gr.ols("y ~ 0 + x + z", within.assign(g=PANEL.g), cov=cov, cluster="g")
    choice = choose_covariance(cov, "g", None)
    signs = np.sign(np.diag(whole._solution.root)[-2:] * np.diag(expected._solution.root))
    rows = replace(whole._rows_with(choice.groups), sigma=expected.rse)
    with np.errstate(all="ignore"):
        found = expected._with(trailing_covariance(rows, choice, signs, expected._solution))
    found = pickle.loads(pickle.dumps(found))
    assert_close(found.table(), expected.table(), 1e-8)
    assert_close(found.test("x = z").pvalue, expected.test("x = z").pvalue, 1e-8)
    assert "NaN" not in str(found)


def test_rows_as_clusters_give_hc2_and_hc3(rng):
    X, y = rng.normal(size=(3000, 3)), rng.normal(size=3000)
    fit, labels = gr.ols(X, y), np.arange(3000)
    assert_close(fit.with_cov("CR2", labels).se, fit.with_cov("HC2").se, 1e-11)
    assert_close(fit.with_cov("CR3", labels).vcov, fit.with_cov("HC3").vcov * 2999 / 3000, 1e-9)


def test_cr3_with_cluster_dummies_is_the_jackknife_of_the_slopes():
    formula = "y ~ x + z + C(g)"
    with pytest.warns(gr.FitWarning, match="cannot be left out"):
        fit = gr.ols(formula, PANEL, weights="w", cov="CR3", cluster="g")
    changes = np.array(
        [gr.ols(formula, PANEL[PANEL.g != g], weights="w").coef[1:3] for g in range(1, 13)]
    )
    changes -= fit.coef[1:3]
    assert_close(fit.vcov[1:3, 1:3], changes.T @ changes * 11 / 12, 1e-8)
    assert np.isnan(fit.se[[0, *range(3, 14)]]).all()


@pytest.mark.parametrize("name", ["plain", "weighted", "poisson"])
def test_rows_that_are_left_out_do_not_count(name):
    extra = PANEL[:30].assign(g=np.arange(30), t=99, w=0.0 if CASES[name]["weighted"] else 1.0)
    extra.loc[: 9 if CASES[name]["weighted"] else None, "x"] = np.nan
    fit = fit_of(CASES[name], pd.concat([extra, PANEL], ignore_index=True), cov="CR2", cluster="g")
    assert_cr2(fit, CASES[name])
    assert_close(kept(fit, fit.with_cov("DK", time="t").vcov), CASES[name]["dk"], 1e-6, 1e-8)


def scores_of(X, y):
    X = np.column_stack([np.ones(len(y)), X])
    return X @ np.linalg.inv(X.T @ X) * (y - X @ np.linalg.lstsq(X, y)[0])[:, None]


@pytest.mark.parametrize("largest_key", [1 << 62, 1])
def test_four_ways_by_inclusion_and_exclusion(rng, monkeypatch, largest_key):
    monkeypatch.setattr(clusters, "_LARGEST_KEY", largest_key)
    ways = rng.integers([30, 20, 25, 40], size=(2000, 4))
    X, y = rng.normal(size=(2000, 2)), rng.normal(size=2000) + np.sin(ways).sum(axis=1)
    scores, expected = pd.DataFrame(scores_of(X, y)), 0
    for size in range(1, 5):
        for chosen in itertools.combinations(ways.T, size):
            sums = scores.groupby(list(chosen)).sum().to_numpy()
            expected -= (-1) ** size * sums.T @ sums * len(sums) / (len(sums) - 1)
    fit = gr.ols(X, y, cluster=ways)
    assert_close(fit.vcov, expected * 1999 / 1997, 1e-9)
    assert fit.test("x1").df_resid == 19


def test_a_negative_variance_is_nan_and_said_so():
    a, b, c = np.indices((4, 4, 4)).reshape(3, -1)
    with pytest.warns(gr.FitWarning, match="multiway estimate is negative"):
        fit = gr.ols("y ~ 1", {"y": (-1.0) ** (a + b)}, cluster=[a, b, c])
    assert np.isnan(fit.se[0])


STEPS = np.array([0, 1, 2, 4, 5, 9, 10, 11, 12, 14, 15, 16, 30, 31, 33, 34, 35, 36, 38, 39])
MONTHS = pd.period_range("2019-11", periods=40, freq="M")[STEPS]
TIMES = {
    "integers": STEPS - 7,
    "every-fifth-year": 1800.0 + 5 * STEPS,
    "fractions": np.round(2001 + STEPS / 12, 4),
    "days": np.datetime64("2020-02-20") + STEPS,
    "hours": pd.Timestamp("2021-03-27", tz="Europe/Paris") + pd.to_timedelta(STEPS, "h"),
    "month-starts": MONTHS.to_timestamp(),
    "month-ends": MONTHS.to_timestamp(how="end").normalize(),
    "months": MONTHS,
    "quarters": pd.period_range("2019Q3", periods=40, freq="Q")[STEPS],
    "durations": pd.to_timedelta(STEPS * 6, "h"),
    "text": (np.datetime64("2020-02-20") + 7 * STEPS).astype(str),
    "summer-time-days": pd.date_range("2021-03-20", periods=40, tz="Europe/London")[STEPS],
    "summer-time-months": MONTHS.to_timestamp().tz_localize("Europe/London"),
    "working-days-in-tokyo": pd.date_range("2020", periods=40, freq="BMS", tz="Asia/Tokyo")[STEPS],
    "third-fridays": pd.date_range("2020", periods=40, freq="WOM-3FRI")[STEPS],
    "weeks": pd.period_range("2019-11", periods=40, freq="W")[STEPS],
    "four-weeks": np.datetime64("2020-02-20") + 28 * STEPS,
    "years": pd.period_range("1990", periods=40, freq="Y")[STEPS],
    "numbers-as-text": (STEPS - 3).astype(str),
    "2019m11": [f"{month.year}m{month.month}" for month in MONTHS],
    "2019-q3": pd.period_range("2019Q3", periods=40, freq="Q")[STEPS].strftime("%Y-q%q"),
    "201911": MONTHS.strftime("%Y%m").astype(int),
    "20191130": MONTHS.strftime("%Y%m%d").astype(float),
    "20193": pd.period_range("2019Q3", periods=40, freq="Q")[STEPS].strftime("%Y%q").astype(int),
    "20201-to-202012": [float(f"{month.year}{month.month}") for month in MONTHS],
    "a-counter-like-months": 200001 + STEPS,
    "a-counter-like-quarters": 20191 + STEPS,
}


@pytest.mark.parametrize("kind", TIMES)
def test_time_gives_the_order_and_the_gaps(rng, kind):
    x, y = rng.normal(size=(2, 20))
    data = pd.DataFrame({"x": x, "y": y, "t": TIMES[kind]}).sample(frac=1, random_state=0)
    scores, fit = scores_of(x, y), gr.ols("y ~ x", data)
    for cov, steps in (("HAC", STEPS), ("DK", np.arange(20))):
        weights = np.maximum(1 - np.abs(steps[:, None] - steps) / 4, 0)
        assert_close(fit.with_cov(cov, time="t", lags=3).vcov, scores.T @ weights @ scores, 1e-10)


def test_periods_in_the_order_of_the_alphabet_are_not_taken_quietly(rng):
    fit, period = gr.ols(*rng.normal(size=(2, 60))), np.arange(60) % 20
    expected, names = fit.with_cov("DK", time=period).se, list(MONTHS.strftime("%b %Y"))
    for labels in names, [f"wave {i}" for i in range(20)]:
        with pytest.warns(gr.FitWarning, match="alphabetical order"):
            fit.with_cov("DK", time=np.array(labels)[period])
    orders = names, np.roll(np.arange(20), 7).astype(str)
    declared = [pd.Categorical.from_codes(period, order) for order in orders]
    for labels in *declared, [f"wave {i:02}" for i in period]:
        assert_close(fit.with_cov("DK", time=labels).se, expected, 1e-12)


@pytest.mark.parametrize(
    ("spelling", "kind", "in_a_year"),
    [
        ("{}{}", int, 2),
        ("{}{}", int, 52),
        ("{}{}", float, 365),
        ("{}{:02}", int, 4),
        ("{}{:02}", int, 52),
        ("{}{:03}", int, 365),
        ("{}.{}", float, 4),
        ("{}.{:02}", float, 12),
        ("{}-{}", str, 4),
    ],
)
def test_a_gap_at_each_new_year_is_not_taken_quietly(rng, spelling, kind, in_a_year):
    years, parts = np.divmod(np.arange(3 * in_a_year), in_a_year)
    time = [kind(spelling.format(*each)) for each in zip(2018 + years, 1 + parts, strict=True)]
    with pytest.warns(gr.FitWarning, match=f"{time[in_a_year - 1]} and {time[in_a_year]} count"):
        gr.ols(*rng.normal(size=(2, len(time))), cov="HAC", time=time, lags=1)


@pytest.mark.parametrize("parts", [range(1, 12), range(1, 53), range(53), range(1, 366)])
def test_codes_without_padding_are_in_the_order_of_time(rng, parts):
    time = [int(f"{year}{part}") for year in (2018, 2019, 2020) for part in parts]
    x, y = rng.normal(size=(2, len(time)))
    scores, steps = scores_of(x, y), np.arange(len(time))
    weights = np.maximum(1 - np.abs(steps[:, None] - steps) / 4, 0)
    fit = gr.ols(x, y, cov="DK", time=time, lags=3)
    assert_close(fit.vcov, scores.T @ weights @ scores, 1e-10)


def test_other_lags_do_not_drop_the_time_quietly(rng):
    fit = gr.ols(*rng.normal(size=(2, 20)), cov="HAC", time=rng.permutation(20))
    with pytest.warns(gr.FitWarning, match="Pass time= again"):
        fit.with_cov("HAC", lags=3)


def test_times_without_a_common_step_are_not_taken_quietly(rng):
    fit = gr.ols(*rng.normal(size=(2, 20)))
    with pytest.warns(gr.FitWarning, match="little autocorrelation"):
        fit.with_cov("HAC", time=np.arange(20) * 3600 + rng.integers(60, size=20))
    with pytest.raises(gr.DataError, match="multiples of one step"):
        fit.with_cov("HAC", time=rng.random(20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "CR2"}, "need cluster="),
        ({"cov": "CR3", "cluster": ["g", "h"]}, "one way"),
        ({"cov": "CR2", "cluster": np.zeros(200)}, "two clusters"),
        ({"cluster": np.zeros((200, 11))}, "up to 10"),
        ({"cov": "DK"}, "need time="),
        ({"cov": "DK", "time": "t", "cluster": "g"}, "either"),
        ({"cov": "DK", "time": "t", "lags": 19}, "19 periods"),
        ({"cov": "DK", "time": np.ones(200)}, "two periods"),
        ({"time": "t"}, "belongs to"),
        ({"cov": "HAC", "time": "t"}, "time of its own"),
        ({"cov": "HAC", "time": [f"day {i}" for i in range(200)]}, "numbers, dates"),
        ({"cov": "HAC", "time": np.r_[np.nan, 1:200]}, "missing"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.ols("y ~ x", PANEL).with_cov(**options)


def test_the_summary_points_to_better_tests_when_clusters_are_few():
    fit = gr.ols("y ~ x", PANEL)
    assert "wild_test" in str(fit.with_cov(cluster="g"))
    assert "wild_test" not in str(fit.with_cov(cluster=np.arange(200) // 2))
    assert "wild_test" not in str(fit.with_cov("CR2", "g"))


@pytest.mark.parametrize("order", ["sorted", "in turns", "shuffled"])
def test_sums_of_many_clusters_in_any_order(xp, monkeypatch, order):
    monkeypatch.setattr(clusters, "_SHARED_ABOVE", 10)
    monkeypatch.setattr(clusters, "_CODED_SHARED_ABOVE", 10)
    rng, n, count = np.random.default_rng(0), 150_000, 30_000
    X, y, rows = rng.normal(size=(n, 3)), rng.normal(size=n), np.arange(n)
    labels = {"sorted": rows // 5, "in turns": rows, "shuffled": rng.permutation(n)}[order] % count
    Z = np.c_[np.ones(n), X]
    bread = np.linalg.inv(Z.T @ Z)
    sums = np.zeros((count, 4))
    np.add.at(sums, labels, Z * (y - Z @ (bread @ (Z.T @ y)))[:, None])
    expected = bread @ sums.T @ sums @ bread * count / (count - 1) * (n - 1) / (n - 4)
    found = xp.host(gr.ols(xp(X), xp(y), cluster=labels).se)
    np.testing.assert_allclose(found, np.sqrt(np.diag(expected)), rtol=1e-11)


@pytest.mark.parametrize("cov", ["cluster", "CR2"])
def test_an_absorbed_fit_of_a_dask_frame_takes_other_clusters(cov):
    dd = pytest.importorskip("dask.dataframe")
    rng, rows = np.random.default_rng(0), np.arange(120)
    d = pd.DataFrame({"x": rng.normal(size=120), "y": rng.normal(size=120)})
    d = d.assign(unit=rows // 5, state=rows // 10, year=rows % 5)
    d.loc[7, "x"] = np.nan
    fit = gr.ols("y ~ x | unit + year", dd.from_pandas(d, 3)).with_cov(cov, "state")
    expected = gr.ols("y ~ x | unit + year", d, cov=cov, cluster="state")
    np.testing.assert_allclose(fit.table(), expected.table(), rtol=1e-9)
