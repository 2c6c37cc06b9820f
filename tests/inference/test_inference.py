"""Tests, covariances and diagnostics against R, statsmodels and exact arithmetic."""

import itertools

import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import assert_close, cases, conditioned, formula_fit, on_backend, x, y, z
from scipy import stats
from statsmodels.stats import diagnostic, sandwich_covariance, stattools

import gpureg as gr
from gpureg.inference import clusters

RTOL = 1e-8


def covariance_options(case):
    options = case["options"]
    if options["cov"] == "cluster":
        return {"cluster": options["cluster"]}
    return {"cov": options["cov"], "lags": options.get("lag")}


@cases("anova")
def test_anova_matches_r(case, xp):
    table, values = formula_fit(case, xp).anova(case["options"]["type"]), case["values"]
    assert list(table.index) == [*case["terms"], "Residuals"]
    for name in ("df", "ss", "f", "p"):
        assert_close(table[name].iloc[:-1], values[name], RTOL)
    assert_close(table.iloc[-1][["df", "ss"]], [values["df_resid"], values["ss_resid"]], RTOL)


@cases("nested")
def test_nested_matches_r(case, xp, tmp_path):
    small, large = formula_fit(case, xp, formula=case["options"]["reduced"]), formula_fit(case, xp)
    small.save(tmp_path / "small")
    for table in gr.anova(small, large), gr.anova(gr.load(tmp_path / "small"), large):
        found = {**table.iloc[1], "df_num": table["df"][1], "rss_reduced": table["rss"][0]}
        assert_close([found[name] for name in case["values"]], list(case["values"].values()), RTOL)


@cases("hypothesis")
def test_hypothesis_matches_r(case, xp):
    options, values = case["options"], case["values"]
    test = formula_fit(case, xp, cov=options["cov"]).test(xp(options["R"]), xp(options["q"]))
    assert_close([test.statistic, test.pvalue], [values["f"], values["p"]], RTOL)
    assert (test.df_num, test.df_resid) == (values["df_num"], values["df_resid"])


@cases("robust")
def test_robust_matches_r(case, xp, small_blocks):
    small_blocks(300)
    options = covariance_options(case)
    for fit in formula_fit(case, xp, **options), formula_fit(case, xp).with_cov(**options):
        assert_close(xp.host(fit.se), case["values"]["se"], RTOL)
        assert_close(xp.host(fit.vcov), case["values"]["vcov"], RTOL)


@cases("vif")
def test_vif_matches_r(case, xp):
    table = formula_fit(case, xp).vif()
    assert list(table.index) == case["terms"]
    for name, expected in case["values"].items():
        assert_close(table[name], expected, RTOL)


@cases("influence")
def test_influence_matches_r(case, xp):
    influence, values = formula_fit(case, xp).influence(), case["values"]
    xp.host(influence.hat)
    for name, column in influence.to_pandas().dropna().items():
        assert_close(column[:10], values[name], RTOL)
        assert_close(column.abs().sum(), values[f"{name}_sum_abs"], RTOL)
        assert_close(column.sum(), values[f"{name}_sum"], 0, RTOL * values[f"{name}_sum_abs"])


@cases("residual_tests")
def test_residual_tests_match_r(case, xp, small_blocks):
    small_blocks(400)
    table, values = formula_fit(case, xp).residual_tests(), case["values"]
    assert_close(table.loc["breusch_pagan"], [values["bp"], values["bp_df"], values["bp_p"]], RTOL)
    assert_close(table.loc["durbin_watson", "statistic"], values["durbin_watson"], RTOL)


@pytest.fixture
def table(rng):
    n = 400
    table = pd.DataFrame(
        {
            "a": rng.choice(list("pqr"), n, p=[0.6, 0.3, 0.1]),
            "b": rng.choice(list("st"), n, p=[0.7, 0.3]),
            "c": rng.choice(list("uvw"), n),
            "x": rng.normal(3, 1, n),
            "z": rng.normal(size=n),
            "firm": rng.integers(0, 30, n),
            "year": rng.integers(2000, 2020, n),
            "w": rng.uniform(0.2, 3, n),
        }
    )
    noise = rng.normal(size=n) * table.x + rng.normal(size=30)[table.firm]
    return table.assign(y=table.x * (1 + (table.a == "q")) + (table.b == "t") + noise)


@pytest.mark.parametrize(
    "right", ["{a} * {b}", "{a} * x + {b}", "{a} * {b} * {c}", "{a} * {b} * x + z", "{a} / {b} + x"]
)
def test_type_3_is_that_of_sum_coding_whatever_the_coding(right, table, xp):
    summed = "y ~ " + right.format(**{name: f"C({name}, Sum)" for name in "abc"})
    expected = sm.stats.anova_lm(smf.ols(summed, table).fit(), typ=3).drop("Intercept")
    for a in ("a", "C(a, ref='r')", "C(a, Sum)"):
        found = gr.ols("y ~ " + right.format(a=a, b="b", c="c"), on_backend(table, xp)).anova(3)
        assert_close(sorted(found["ss"]), sorted(expected["sum_sq"]), RTOL)
        assert_close(np.sort(found["p"]), np.sort(expected["PR(>F)"]), RTOL)


def test_type_1_keeps_the_written_order_within_each_degree(table):
    found = gr.ols("y ~ z:x + x + b + z + a + b:a", table).anova(1)
    assert list(found.index) == ["x", "b", "z", "a", "z:x", "b:a", "Residuals"]
    steps = ["1", "x", "x + b", "x + b + z"]
    assert_close(
        found["ss"][:3], -np.diff([smf.ols(f"y ~ {s}", table).fit().ssr for s in steps]), RTOL
    )


def test_anova_with_an_empty_cell(table, xp):
    table = table[(table.a != "r") | (table.b != "t")]
    with pytest.warns(gr.FitWarning, match="aliased"):
        fit = gr.ols("y ~ a * b + x + I(2 * x)", on_backend(table, xp))

    def rss(right):
        X = pd.get_dummies(table[right], dtype=float).assign(one=1.0)
        return ((table.y - X @ np.linalg.lstsq(X, table.y)[0]) ** 2).sum()

    found = fit.anova(2)
    assert found["df"].tolist()[:-1] == [2, 1, 0, 0, 1]
    additive = rss(["a", "b", "x"])
    assert_close(found["ss"][["a", "a:b"]], [rss(["b", "x"]) - additive, additive - fit.rss], RTOL)
    assert np.isinf(fit.vif()["gvif"]["x"])
    with pytest.raises(gr.DataError, match="cell is empty"):
        fit.anova(3)


def test_everything_follows_the_covariance(table, xp):
    fit = gr.ols("y ~ a + x + z", on_backend(table, xp), cov="HC3")
    other = smf.ols("y ~ a + x + z", table).fit(cov_type="HC3", use_t=True)
    assert_close(xp.host(fit.pvalues), other.pvalues, RTOL)
    assert_close(xp.host(fit.conf_int()), other.conf_int(), RTOL)
    assert_close([fit.fvalue, fit.f_pvalue], [other.fvalue, other.f_pvalue], RTOL)
    assert_close(fit.predict_interval(table[:5]).se, other.get_prediction(table[:5]).se_mean, RTOL)
    expected = other.f_test("a[T.q] = 0, a[T.r] = 0").fvalue
    nested = gr.anova(gr.ols("y ~ x + z", table), fit)["f"][1]
    assert_close([fit.test("a").statistic, fit.anova()["f"]["a"], nested], [expected] * 3, RTOL)
    assert "HC3" in str(fit)
    assert_close(xp.host(fit.with_cov().se), smf.ols("y ~ a + x + z", table).fit().bse, RTOL)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + z + C(year)"])
def test_clusters(formula, shared, table, xp, small_blocks, monkeypatch):
    if shared:
        monkeypatch.setattr(clusters, "_SHARED_ABOVE", 1)
        monkeypatch.setattr(clusters, "_CODED_SHARED_ABOVE", 1)
    table.loc[table.firm == 3, "x"] = np.nan
    table.loc[::50, "w"] = 0
    used = table.dropna().query("w > 0")
    other = smf.wls(formula, used, weights=used.w).fit()
    order = [other.model.exog_names.index(name) for name in ("x", "z")]
    fit = gr.ols(
        formula, on_backend(table, xp), weights="w", cluster=table.firm.astype(str).tolist()
    )
    expected = sandwich_covariance.cov_cluster(other, used.firm.to_numpy())
    assert_close(xp.host(fit.vcov)[1:3, 1:3], expected[np.ix_(order, order)], RTOL)
    assert_close(xp.host(fit.pvalues), 2 * stats.t.sf(np.abs(xp.host(fit.tvalues)), 28), RTOL)
    assert "29 clusters" in str(fit)
    assert "t with 28 degrees of freedom" in str(fit)
    assert fit.test("x").df_resid == 28
    if "year" not in formula:
        both = fit.with_cov(cluster=["firm", xp(table.year, None)])
        expected = sandwich_covariance.cov_cluster_2groups(
            other, used.firm.to_numpy(), used.year.to_numpy()
        )[0]
        assert_close(xp.host(both.vcov), expected, RTOL)
        assert both.test("x").df_resid == 19


def test_clusters_beside_a_matrix(table, xp):
    expected = gr.ols("y ~ x", table, cluster=["firm", "year"])
    pairs = xp(table[["firm", "year"]], None)
    assert_close(xp.host(gr.ols(xp(table.x), xp(table.y), cluster=pairs).se), expected.se, 1e-12)
    assert_close(
        gr.ols(table.x.to_numpy(), table.y).with_cov(cluster=table[["firm", "year"]]).se,
        expected.se,
        1e-12,
    )


def test_missing_cluster_labels(table):
    table["firm"] = table.firm.where(table.index >= 5)
    fit = gr.ols("y ~ x", table, cluster="firm")
    assert fit.n_dropped == 5
    assert_close(fit.se, gr.ols("y ~ x", table[5:], cluster="firm").se, 1e-12)
    assert_close(
        fit.with_cov(cluster="year").se, gr.ols("y ~ x", table[5:], cluster="year").se, 1e-12
    )
    with pytest.raises(gr.DataError, match="cluster is missing"):
        gr.ols("y ~ x", table).with_cov(cluster="firm")
    with pytest.raises(gr.DataError, match=r"cluster has a missing value .* row 0"):
        gr.ols(table.x.to_numpy(), table.y, cluster=table.firm)


def test_too_few_clusters_for_the_overall_test(table):
    fit = gr.ols("y ~ x + z + c", table, cluster="a")
    assert np.isnan(fit.fvalue)
    assert "too few clusters" in str(fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "HC4"}, "cov must be"),
        ({"lags": 2}, "lags belongs"),
        ({"cov": "HAC", "lags": -1}, "whole number"),
        ({"cov": "HAC", "lags": 8}, "less than"),
        ({"cov": "HC3", "cluster": z}, "either"),
        ({"cov": "cluster"}, "need cluster"),
        ({"cluster": np.ones(8)}, "two clusters"),
        ({"cluster": z[:5]}, "cluster has 5 rows"),
        ({"cluster": [np.arange(8)] * 11}, "list of up to 10"),
        ({"cluster": "g"}, "names a column"),
    ],
)
def test_bad_covariance_options(options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.ols(x, y, **options)


@pytest.mark.parametrize("lags", [0, 3, 60, None])
def test_newey_west_across_blocks(lags, table, xp, small_blocks):
    small_blocks(100)
    table.loc[::7, "w"] = 0
    used = table.query("w > 0")
    fit = gr.ols("y ~ x + z", on_backend(table, xp), weights="w", cov="HAC", lags=lags)
    other = smf.wls("y ~ x + z", used, weights=used.w).fit()
    assert_close(
        xp.host(fit.vcov), sandwich_covariance.cov_hac(other, lags, use_correction=False), RTOL
    )


@pytest.mark.parametrize("cov", ["HC2", "HC3"])
def test_a_row_of_leverage_one(cov, table, xp):
    table["lone"] = (table.index == 17) * 1.0
    with pytest.warns(gr.FitWarning, match="row 17"):
        fit = gr.ols("y ~ x + lone", on_backend(table, xp), cov=cov)
    rest = gr.ols("y ~ x", table.drop(17), cov=cov)
    assert_close(xp.host(fit.se), [*rest.se, np.nan], RTOL)
    assert_close(fit.test("x").pvalue, rest.pvalues[1], RTOL)
    assert np.isnan([fit.fvalue, *xp.host(fit.vcov)[2]]).all()
    assert np.isnan(fit.influence().to_pandas().loc[17]).tolist() == [False, True, True, True, True]


def test_weighted_leverages_sum_to_the_rank(table, xp):
    table.loc[::9, "w"] = 0
    with pytest.warns(gr.FitWarning):
        fit = gr.ols("y ~ C(firm) + x + I(2 * x)", on_backend(table, xp), weights="w")
    assert_close(xp.host(fit.influence().hat).sum(), 31, 1e-11)


def test_robust_errors_and_leverage_on_a_badly_conditioned_design(xp, rng):
    X, response = conditioned(rng, 60, 4, 1e8)
    labels = np.arange(60) % 12
    with mpmath.workdps(60):
        Z = mpmath.matrix(np.column_stack([np.ones(60), X]).tolist())
        v = mpmath.matrix(response.tolist())
        pull = (Z.T * Z) ** -1 * Z.T
        hat = np.array([(Z[i, :] * pull[:, i])[0] for i in range(60)], dtype=float)
        moves = np.array(pull.tolist(), dtype=float) * np.array(
            (v - Z * (pull * v)).T.tolist(), dtype=float
        )
    fit = gr.ols(xp(X), xp(response), cov="HC3")
    assert_close(xp.host(fit.influence().hat), hat, 1e-6)
    assert_close(xp.host(fit.se), np.linalg.norm(moves / (1 - hat), axis=1), 1e-6)
    expected = np.linalg.norm(moves @ np.eye(12)[labels], axis=1) * (12 / 11 * 59 / 55) ** 0.5
    assert_close(xp.host(fit.with_cov(cluster=labels).se), expected, 1e-6)


@pytest.mark.parametrize("right", ["x + z + a", "0 + x + z"])
def test_residual_tests_match_statsmodels(right, table, xp, small_blocks):
    small_blocks(200)
    found = gr.ols(f"y ~ {right}", on_backend(table, xp)).residual_tests()
    other = smf.ols(f"y ~ {right}", table).fit()
    reset, X = diagnostic.linear_reset(other, 3, use_f=True), other.model.exog
    assert_close(found.loc["reset"], [reset.fvalue, 2, reset.pvalue], RTOL)
    assert_close(
        found.loc["jarque_bera"][["statistic", "p"]], stattools.jarque_bera(other.resid)[:2], RTOL
    )
    expected = diagnostic.het_breuschpagan(other.resid, sm.add_constant(X))[:2]
    assert_close(found.loc["breusch_pagan"][["statistic", "p"]], expected, RTOL)
    steps = np.diff(np.eye(400) - X @ np.linalg.pinv(X), axis=0)
    roots, df = np.linalg.eigvalsh(steps.T @ steps)[X.shape[1] :], other.df_resid
    statistic = stattools.durbin_watson(other.resid)
    if "0 +" not in right:
        p = stats.norm.cdf(statistic, roots.mean(), (2 * roots.var() / (df + 2)) ** 0.5)
        assert_close(found.loc["durbin_watson"], [statistic, np.nan, p], RTOL)


@pytest.mark.parametrize(
    ("text", "R", "q"),
    [
        ("x = 0, z = 2 * a[T.q]", [[0, 0, 0, 1, 0, 0], [0, -2, 0, 0, 1, 0]], [0, 0]),
        ("(x + `z`) / 2 - 1 == -I(x ** 2)", [[0, 0, 0, 0.5, 0.5, 1]], [1]),
        (
            "a[T.q] = a[T.r] = 1e-1; 2 x",
            [[0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0]],
            [0.1, 0.1, 0],
        ),
        ("x = 1, z = 1, x = z", [[0, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, 0]], [1, 1]),
        (["a", "Intercept"], np.eye(6)[:3], [0, 0, 0]),
    ],
)
def test_restrictions_as_text(text, R, q, table):
    formula = "y ~ a + x + z + I(x ** 2)"
    test, other = gr.ols(formula, table).test(text), smf.ols(formula, table).fit().f_test((R, q))
    assert_close(
        [test.statistic, test.pvalue, test.df_num], [other.fvalue, other.pvalue, len(q)], RTOL
    )


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("xx = 0", "Did you mean 'x'"),
        ("x * z = 0", "by numbers"),
        ("x / 0", "by numbers"),
        ("x = ", "missing"),
        ("", "missing"),
        ("x z", "did not expect"),
        ("a = 1", "whole term"),
        ("x = a", "whole term"),
        ("1 = 1", "no coefficient"),
        ("x = 1,000", "comma separates"),
        (pd.DataFrame([[1, 1]], columns=["x", "x"]), "of one name"),
        ("x = 1, x = 2", "contradict"),
        ("I(2 * x) = 0", "aliased"),
        ([[1, 2]], "a column for each"),
        ("-" * 99 + "x", "nesting"),
    ],
)
def test_bad_restrictions(hypothesis, message, table):
    with pytest.warns(gr.FitWarning):
        fit = gr.ols("y ~ a + x + z + I(2 * x)", table)
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        fit.test(hypothesis)


def test_nesting_is_checked(table):
    line, curve = gr.ols("y ~ x", table), gr.ols("y ~ ns(x, 3) + z", table)
    expected = sm.stats.anova_lm(
        *(smf.ols(f, table).fit() for f in ("y ~ 1", "y ~ x", "y ~ x + I(x**2)"))
    )
    found = gr.anova(gr.ols("y ~ 1", table), line, gr.ols("y ~ poly(x, 2)", table))
    assert_close(found["f"], expected["F"], RTOL)
    assert gr.anova(curve, line)["df"][1] == -3
    for other, message in [
        (gr.ols("y ~ z + a", table), "not nested"),
        (gr.ols(table[["z", "w"]].to_numpy(), table.y), "not nested"),
        (gr.ols("y ~ x + z", table[1:]), "different rows"),
        (gr.ols("w ~ x + z", table), "responses"),
        (gr.ols("y ~ x + z", table, weights="w"), "weights"),
    ]:
        with pytest.raises(gr.DataError, match=message):
            gr.anova(line, other)
    with pytest.raises(gr.DataError, match="different rows"):
        gr.anova(gr.ols("y ~ x", table[1:]), gr.ols("y ~ x + z", table[:-1]))


def test_summary_notes(table, rng):
    assert not gr.ols("y ~ x * a + z", table).summary().notes
    table["twin"] = table.x + rng.normal(size=400) / 20
    assert "Nearly collinear: x, twin" in str(gr.ols("y ~ x + z + twin", table))
    noise = (np.random.default_rng(seed).normal(size=(100, 31)) for seed in itertools.count())
    fits = (gr.ols(each[:, 1:], each[:, 0]) for each in noise)
    lucky = next(fit for fit in fits if fit.f_pvalue > 0.05 and fit.pvalues[1:].min() < 0.05)
    assert "overall F test is not significant" in str(lucky)


def test_intervals_cover_and_tests_hold_their_level(rng):
    X = rng.normal(size=(12, 3))
    weights = rng.uniform(0.5, 2, 12)
    new = [[1.0, -2, 0.5]]
    trials = 2000
    hits = []
    for _ in range(trials):
        fit = gr.ols(X, 1 + 2 * X[:, 0] + rng.normal(size=12) / np.sqrt(weights), weights=weights)
        mean, single = fit.predict_interval(new), fit.predict_interval(new, "prediction", weights=4)
        low, high = fit.conf_int()[1]
        hits.append(
            [
                low < 2 < high,
                mean.lower[0] < 3 < mean.upper[0],
                single.lower[0] < 3 + rng.normal() / 2 < single.upper[0],
                fit.test("x1 = 2, x2, x3").pvalue > 0.05,
            ]
        )
    # Three binomial standard errors.
    assert_close(np.mean(hits, axis=0), [0.95] * 4, 0, 3 * (0.05 * 0.95 / trials) ** 0.5)


def test_clusters_that_the_model_fits_exactly_give_nan_and_not_noise(table, xp):
    with pytest.warns(gr.FitWarning, match="cannot be estimated"):
        fit = gr.ols("y ~ a", on_backend(table, xp), cluster="a")
    assert np.isnan([*xp.host(fit.se), *xp.host(fit.vcov).ravel(), fit.test("a").pvalue]).all()


@pytest.mark.parametrize(
    "options", [{"cov": "HC1"}, {"cov": "HC3"}, {"cov": "HAC"}, {"cluster": "c"}]
)
def test_a_group_without_residuals_gives_nan_and_not_noise(options, xp, rng):
    g = np.arange(240) // 80
    y = np.where(g == 0, 1.0, 1e3 * rng.normal(size=240) + 50 * (np.arange(240) % 6))
    data = on_backend(pd.DataFrame({"y": y, "g": g, "c": np.arange(240) % 6}), xp)
    with pytest.warns(gr.FitWarning, match="cannot be estimated"):
        fit = gr.ols("y ~ C(g)", data, **options)
    assert np.isnan(xp.host(fit.se)).tolist() == [True, False, False]
    assert np.isnan(fit.means("g").se).tolist() == [True, False, False]
    assert np.isnan(fit.test("Intercept").pvalue)
    assert fit.test("g").pvalue > 0


def test_residual_tests_do_not_depend_on_how_the_constant_is_coded(table, xp):
    data = on_backend(table.assign(y=table.y + 1e4, w=np.arange(len(table)) % 4), xp)
    fits = [gr.ols(f"y ~ {first} + a + x", data, weights="w") for first in "01"]
    np.testing.assert_allclose(*(fit.residual_tests() for fit in fits), rtol=1e-6)


def test_values_must_be_in_the_order_of_a_labelled_matrix(table):
    fit, R = gr.ols("y ~ x + z", table), pd.DataFrame({"x": [1, 0], "z": [0, 1]}, ["a", "b"])
    assert fit.test(R, pd.Series({"a": 1, "b": 0})) == fit.test("x = 1, z = 0")
    with pytest.raises(gr.DataError, match="different indexes"):
        fit.test(R, pd.Series({"b": 0, "a": 1}))


def test_restrictions_as_they_were_typed(table):
    fit = gr.ols("y ~ poly(z,2) + I(x^2) + x:b", table)
    assert fit.test("poly(z,2), I(x^2) = 0, b:x").df_num == 5
    named = pd.DataFrame({"I(x ** 2)": [1], "Intercept": [2]})
    assert fit.test(named) == fit.test("2 * Intercept + I(x ** 2)")


def test_a_prediction_interval_without_weights_is_for_the_weight_1():
    fit = gr.ols(x, y)
    assert (
        fit.predict_interval(3, "prediction", weights=None).upper
        == fit.predict_interval(3, "prediction").upper
    )


def test_rows_without_weight_may_hold_anything(table):
    table.loc[5, ["x", "w"]] = 1e110, 0
    assert_close(
        gr.ols("y ~ x", table, weights="w").residual_tests(),
        gr.ols("y ~ x", table.drop(5), weights="w").residual_tests(),
        RTOL,
    )


def test_a_factor_is_tested_by_the_name_of_its_column():
    fit = gr.ols("body_mass_g ~ C(species, contr.sum) + sex", gr.datasets.penguins())
    assert_close(fit.test("species").statistic, fit.anova()["f"].iloc[0], 1e-10)
