"""Combinations, adjusted means and their differences, against emmeans and by brute force."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend
from scipy import stats

import gpureg as gr
from gpureg.inference.studentised_range import range_critical, range_upper

FOLDER = Path(__file__).with_name("emmeans")
CASES = json.loads((FOLDER / "answers.json").read_bytes())
pytestmark = pytest.mark.filterwarnings("ignore:No estimate:gpureg.FitWarning")


@pytest.fixture
def d():
    return pd.read_csv(FOLDER / "trial.csv")


def check_case(case, data, after=lambda fit: fit):
    options = case["options"] or {}
    fit = after((gr.glm if "family" in options else gr.ols)(case["formula"], data, **options))
    by = case["by"][::-1] if isinstance(case["by"], list) else case["by"]
    means = fit.means(case["name"], by, case["at"])
    expected = np.array(case["means"], dtype=float)
    # Under a decreasing link, emmeans may leave the ends in the link's order.
    expected[:, 2:].sort(axis=1)
    assert_close(means, expected, 1e-6)
    pairs = fit.pairwise(case["name"], by, case["adjust"], at=case["at"], scale=case["scale"])
    expected = np.array(case["pairs"], dtype=float)
    assert list(pairs) == ["estimate", "se", "t", "p", "lower", "upper"]
    assert_close(pairs.iloc[:, :3], expected[:, :3], 1e-6)
    # R takes the studentised range's tail as 1 less the rest, and its quantile to 1e-4.
    is_tukey = case["adjust"] == "tukey"
    assert_close(pairs.p, expected[:, 3], 1e-6, 1e-9 * is_tukey)
    assert_close(pairs.iloc[:, 4:], expected[:, 4:], 1e-6, 1e-6 * pairs.se.max() * is_tukey)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_emmeans(case, d):
    check_case(case, d)
    check_case(case, d, lambda fit: pickle.loads(pickle.dumps(fit)))


@pytest.mark.parametrize("case", ["by_two", "empty_cell_by", "cluster", "counts", "gamma"])
def test_emmeans_on_any_backend(case, d, xp, small_blocks):
    check_case(CASES[case], on_backend(d, xp))


@pytest.mark.parametrize(("k", "df", "q"), [(3, 1, 5), (4, 2.5, 30), (10, 100, 0.7), (300, 3, 7)])
def test_the_studentised_range(k, df, q):
    assert_close(range_upper(q, k, df), stats.studentized_range.sf(q, k, df), 1e-8)
    assert_close(stats.studentized_range.cdf(range_critical(0.9, k, df), k, df), 0.9, 1e-9)


def test_far_in_the_tail_only_one_pair_differs():
    assert_close(range_upper(40, 4, np.inf), 6 * 2 * stats.norm.sf(40 / np.sqrt(2)), 1e-9)
    assert range_upper(1e200, 4, 50) == 0


@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"cluster": "ward"}])
def test_estimate(options, d, xp):
    fit = gr.ols("y ~ age + t + arm", on_backend(d, xp), **options)
    found = fit.estimate("age + 2 * t, Intercept - 1, age = t", 0.9)
    assert list(found.index) == ["age + 2 * t", "Intercept - 1", "age = t"]
    matrix = np.zeros((3, 6))
    matrix[:, :3] = [[0, 1, 2], [1, 0, 0], [0, 1, -1]]
    assert_close(found.estimate, matrix @ xp.host(fit.coef) - [0, 1, 0], 1e-12)
    assert_close(found.se**2, np.diag(matrix @ xp.host(fit.vcov) @ matrix.T), 1e-11)
    assert_close(found.p.iloc[2], fit.test("age = t").pvalue, 1e-10)
    assert_close(fit.estimate(matrix).se, found.se, 0)
    assert_close(fit.estimate("arm", 0.9), fit.table(0.9).iloc[3:], 1e-11)


def test_each_difference_has_its_own_satterthwaite_df(d):
    fit = gr.ols("y ~ arm + age", d, cov="CR2", cluster="ward")
    assert_close(
        fit.estimate(np.eye(5)), fit.table()[["coef", "se", "t", "p", "lower", "upper", "df"]], 1e-8
    )
    other = gr.ols('y ~ C(arm, ref="usual") + age', d, cov="CR2", cluster="ward").table()
    found = fit.pairwise("arm", adjust="none").loc["low - usual"]
    assert_close(
        found[["estimate", "se", "df", "p"]], other.iloc[2][["coef", "se", "df", "p"]], 1e-8
    )


def test_what_aliasing_leaves_open_is_nan(d):
    fit = gr.ols("y ~ age + months + t + one + arm", d.assign(months=12 * d.age, one=0.1))
    found = fit.estimate("age, months, age + 12 * months, t, Intercept").estimate
    plain = gr.ols("y ~ age + t + arm", d)
    assert_close(found, [None, None, *plain.coef[1:3], None], 1e-10)
    assert_close(fit.means("arm"), plain.means("arm"), 1e-10)
    assert fit.means("arm", at={"age": 40}).isna().all(axis=None)
    assert_close(fit.pairwise("arm", at={"age": 40}), plain.pairwise("arm"), 1e-9)


def test_a_separated_level_has_a_limit_and_no_error(d):
    d["cured"] *= d.arm != "low"
    with pytest.warns(gr.FitWarning, match="Separation"):
        fit = gr.logit("cured ~ arm + site", d)
    means, rest = fit.means("arm"), gr.logit("cured ~ arm + site", d[d.arm != "low"])
    assert_close(means.loc["low"], [0, None, None, None], 0, 1e-10)
    assert_close(means.drop("low"), rest.means("arm"), 1e-7)
    pairs = fit.pairwise("arm", adjust="none").dropna(how="all")
    assert_close(pairs, rest.pairwise("arm", adjust="none"), 1e-7)
    assert fit.means("site").isna().all(axis=None)


@pytest.mark.parametrize(
    "right",
    [
        "arm * site * smoker", "C(arm, Sum) * C(site, Helmert) + age:t", "arm + site:bs(age, df=4)",
        'arm + I(age * (site == "A")):smoker', "site / arm + t:C(ward)", "arm * age * I(age > 50)",
    ],
)  # fmt: skip
def test_means_are_those_of_the_whole_grid(right, d):
    fit = gr.ols(f"y ~ {right}", pd.concat([d, d.assign(smoker=~d.smoker)], ignore_index=True))
    factors = ["arm", "site", "smoker", "ward"]
    grid = pd.DataFrame(itertools.product(*(d[name].unique() for name in factors)), columns=factors)
    grid["y"] = fit.predict(grid.assign(age=d.age.mean(), t=d.t.mean()))
    assert_close(fit.means("arm").estimate, grid.groupby("arm").y.mean(), 1e-10)


def test_a_vast_grid_is_never_formed(rng):
    d = pd.DataFrame({f"g{j}": rng.choice(list("abcdef"), 400) for j in range(30)})
    fit = gr.ols("y ~ .", d.assign(y=rng.normal(size=400)))
    assert_close(fit.means("g0").estimate["a"], fit.coef[0] + fit.coef[6:].sum() / 6, 1e-11)


def test_other_kinds_of_factor(d):
    d = d.assign(treated=1 * (d.arm == "high"), band=pd.cut(d.age, [0, 50, 60, 99]))
    fit, plain = (
        gr.ols("y ~ treated + cut(age, [0, 50, 60, 99])", d),
        gr.ols("y ~ C(treated) + band", d),
    )
    assert_close(fit.means("treated"), plain.means("treated"), 1e-11)
    assert_close(fit.pairwise("age", by="treated"), plain.pairwise("band", by="treated"), 1e-10)
    assert_close(
        fit.means("age", "treated", {"age": 55}), plain.means("band", "treated")[1::3], 1e-11
    )
    named = gr.ols('y ~ factor(treated, labels=c("no", "yes")) + site', d)
    assert list(named.pairwise("treated").index) == ["no - yes"]
    assert_close(
        named.means("site", at={"treated": "yes"}), named.means("site", at={"treated": 1}), 0
    )


def test_differences_beside_absorbed_effects(d):
    found, expected = (gr.ols(f"y ~ arm * age {each}", d) for each in ("| ward", "+ C(ward)"))
    assert_close(found.pairwise("arm"), expected.pairwise("arm"), 1e-8)
    assert_close(found.marginal_effects(), expected.marginal_effects()[:4], 1e-8)


@pytest.mark.parametrize(
    ("right", "name"),
    [("age:arm | arm", "arm"), ("age:arm | ward^arm", "arm"), ("age:t | ward[log(t)]", "t")],
)
def test_an_input_that_is_also_absorbed_has_no_known_effect(right, name, d):
    fit = gr.ols(f"y ~ {right}", d)
    effects = fit.marginal_effects()
    assert effects.drop("age").isna().all(axis=None)
    slope = fit.predict(d.assign(age=d.age + 1), unseen="nan") - fit.fitted
    assert_close(effects.effect["age"], np.nanmean(slope), 1e-9)
    for each in fit, pickle.loads(pickle.dumps(fit)):
        with pytest.raises(gr.DataError, match="include absorbed effects"):
            each.pairwise(name, at={"t": [1, 2]} if name == "t" else None)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ t + C(w) + offset(2 * t + w)", {}),
        ("y ~ t + C(w) + offset(w) | ward", {"offset": "t"}),
        ("visits ~ log(t) + C(w) + offset(log(t))", {"family": "poisson"}),
        ("visits ~ t + C(w) + offset(t / 9)", {"family": "poisson", "offset": "log(t * w)"}),
    ],
)
def test_an_offset_moves_with_its_inputs(formula, options, d, xp):
    fitter = gr.glm if "family" in options else gr.ols
    found = fitter(formula, on_backend(d, xp), **options).marginal_effects().effect
    fit, levels = fitter(formula, d, **options), sorted(set(d.w))
    slope = np.mean(fit.predict(d.assign(t=d.t + 1e-5)) - fit.predict(d.assign(t=d.t - 1e-5)))
    means = np.array([fit.predict(d.assign(w=level)).mean() for level in levels])
    assert_close(found, [slope / 2e-5, *(means[1:] - means[0])], 1e-6)


@pytest.mark.parametrize(("right", "at"), [("C(w) * age", None), ("w * age", {"w": 0})])
def test_setting_an_input_leaves_the_weights_that_it_gives(right, at, d, xp):
    data = on_backend(d.assign(copy=d.w), xp)
    fits = [gr.logit(f"cured ~ {right}", data, weights=name) for name in ("w", "copy")]
    assert_close(*(fit.marginal_effects(at=at) for fit in fits), 1e-9)


def test_setting_an_input_of_the_response(d, xp):
    data, formulas = on_backend(d.assign(rate=d.visits / d.t), xp), ("I(visits / t)", "rate")
    fits = [gr.glm(f"{left} ~ t + arm", data, family="quasipoisson") for left in formulas]
    assert_close(*(fit.marginal_effects(at={"t": 0}) for fit in fits), 1e-9)


def test_the_error_of_a_slope_through_an_offset(d):
    found = gr.glm("visits ~ log(t) + offset(log(t))", d, family="poisson").marginal_effects()
    assert_close(found, gr.glm("visits ~ log(t)", d, family="poisson").marginal_effects(), 1e-7)


def test_a_matrix(d, xp):
    d = d.assign(treated=1.0 * (d.arm == "high"), w=d.w - 1)
    X, options = d[["treated", "age"]].to_numpy(), {"weights": xp(d.w), "offset": xp(d.t)}
    found = gr.ols(xp(X), xp(d.y), **options).means("x1")
    expected = gr.ols("y ~ C(treated) + age", d[d.w > 0], weights="w", offset="t")
    assert_close(found, expected.means("treated"), 1e-11)
    at = {"treated": [0, 1], "age": d.age[d.w > 0].mean()}
    assert_close(found.estimate, expected.predict(at, offset=d.t[d.w > 0].mean()), 1e-12)


def test_offsets(d):
    written = gr.glm("visits ~ arm + offset(log(t))", d, family="poisson")
    option = gr.glm("visits ~ arm", d, family="poisson", offset="log(t)")
    rates = d.groupby("arm").visits.sum() / d.groupby("arm").t.sum()
    for fit in written, option:
        assert_close(fit.means("arm", offset=0).estimate, rates, 1e-9)
        assert_close(fit.means("arm", at={"t": 10}).estimate, 10 * rates, 1e-9)
        assert_close(fit.marginal_effects(at={"t": 1}).effect, rates[1:] - rates.iloc[0], 1e-8)
        assert_close(fit.means("arm").estimate, rates * np.exp(np.log(d.t).mean()), 1e-9)


def test_frequencies_are_repeated_rows(d, xp):
    d = d.assign(w=d.w - 1, age=d.age.mask(d.index % 17 == 0))
    formula = "cured ~ arm * age + smoker"
    found = gr.logit(formula, on_backend(d, xp), frequencies="w")
    expected = gr.logit(formula, d.loc[d.index.repeat(d.w)])
    assert_close(found.means("arm"), expected.means("arm"), 1e-8)
    assert_close(found.marginal_effects(), expected.marginal_effects(), 1e-7)


def test_dates(d):
    d["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(d.ward, "D")
    fit, plain = gr.ols("y ~ arm * day", d), gr.ols("y ~ arm * ward", d)
    assert_close(fit.means("arm"), plain.means("arm"), 1e-10)
    for day in "2020-01-04", np.datetime64("2020-01-04"), pd.Timestamp("2020-01-04 01:00+01:00"):
        assert_close(fit.means("arm", at={"day": day}), plain.means("arm", at={"ward": 3}), 1e-10)
    effects = fit.marginal_effects(at={"day": "2020-01-04"})
    assert_close(effects, plain.marginal_effects(at={"ward": 3}), 1e-8)


def test_files_and_what_is_saved_of_them(d, tmp_path):
    for i, part in enumerate((d[:40], d[40:])):
        part.to_csv(tmp_path / f"{i}.csv", index=False)
    fit, expected = (
        gr.ols("y ~ arm + age + smoker", each) for each in (str(tmp_path / "*.csv"), d)
    )
    fit.save(tmp_path / "before")
    assert_close(fit.means("arm"), expected.means("arm"), 1e-12)
    fit.save(tmp_path / "after")
    assert_close(gr.load(tmp_path / "after").means("arm"), expected.means("arm"), 1e-12)
    bare = gr.load(tmp_path / "before")
    assert_close(bare.pairwise("arm"), expected.pairwise("arm"), 1e-10)
    assert_close(bare.marginal_effects(), expected.marginal_effects(), 1e-10)
    at = {"age": d.age.mean(), "smoker": [False, True]}
    assert_close(bare.means("arm", at=at), expected.means("arm"), 1e-12)
    with pytest.raises(gr.DataError, match="value with at="):
        bare.means("arm")


def test_changed_rows_are_noticed_but_can_be_saved(d, tmp_path):
    data = {"y": d.y.to_numpy(), "arm": d.arm.to_numpy(), "age": d.age.to_numpy(copy=True)}
    fit = gr.ols("y ~ arm + age", data)
    data["age"][3] += 1
    fit.save(tmp_path / "fit")
    with pytest.raises(gr.DataError, match="changed"):
        fit.means("arm")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: fit.means("Arm"), "Did you mean 'arm'"),
        (lambda fit: fit.means("age"), "age is a number"),
        (lambda fit: fit.means("arm", by="arm"), "named twice"),
        (lambda fit: fit.means("arm", at={"arm": "none"}), "has no level 'none'"),
        (lambda fit: fit.means("arm", at={"age": "old"}), "finite numbers for age"),
        (lambda fit: fit.means("arm", at={"age": []}), "needs a value"),
        (lambda fit: fit.means("arm", at=[50]), "maps inputs"),
        (lambda fit: fit.means("arm", level=95), "between 0 and 1"),
        (lambda fit: fit.means("arm", offset="t"), "one number"),
        (lambda fit: fit.pairwise("arm", adjust="dunn"), "adjust must be"),
        (lambda fit: fit.pairwise("arm", at={"arm": "low"}), "two values"),
        (lambda fit: fit.pairwise("arm", scale="ratio"), "identity link"),
        (lambda fit: fit.pairwise("age", at={"age": range(6000)}), "the limit"),
        (lambda fit: fit.estimate("3"), "involve a coefficient"),
    ],
)
def test_bad_questions(ask, message, d):
    with pytest.raises(gr.DataError, match=message):
        ask(gr.ols("y ~ arm + age", d))
