"""Logistic and Poisson regression."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import (
    assert_close,
    assert_printed,
    b,
    cases,
    conditioned,
    formula_fit,
    on_backend,
    x,
    z,
)
from scipy import optimize, special

import gpureg as gr
from gpureg.backend.place import to_host
from gpureg.likelihood import control, newton

RTOL = 1e-8


def reference_fit(case, xp):
    return formula_fit(
        case, xp, gr.glm, family=case["options"]["family"], event=case["options"].get("positive")
    )


def glm_values(fit, xp):
    limits = xp.host(fit.conf_int())
    arrays = {"coef": fit.coef, "se": fit.se, "z": fit.tvalues, "p": fit.pvalues}
    return {name: xp.host(each) for name, each in arrays.items()} | {
        "ci_low": limits[:, 0],
        "ci_high": limits[:, 1],
    }


@cases("glm")
def test_glm_matches_r(case, xp):
    fit = reference_fit(case, xp)
    found = glm_values(fit, xp)
    assert fit.names == case["terms"]
    for name, expected in case["values"].items():
        assert_close(found[name] if name in found else getattr(fit, name), expected, 1e-7)


@cases("glm_predict")
def test_predictions_match_r(case, xp):
    fit, values = reference_fit(case, xp), case["values"]
    new = on_backend(pd.DataFrame(case["options"]["newdata"]), xp)
    interval = fit.predict_interval(new).to_pandas()
    assert_close(to_host(fit.predict(new, scale="link")), values["link"], 1e-7)
    assert_close(interval[["fit", "se"]].T, [values["response"], values["se_link"]], 1e-7)
    inverse = special.expit if fit.family == "binomial" else np.exp
    assert_close(
        interval["upper"],
        inverse(np.array(values["link"]) + 1.959963984540054 * np.array(values["se_link"])),
        1e-7,
    )


@cases("book", lambda case: case["options"]["kind"] == "glm")
def test_glm_matches_the_book(case, xp):
    found = glm_values(reference_fit(case, xp), xp)
    for name, printed in case["values"].items():
        assert_printed(found[name], printed)


@pytest.fixture
def table(rng):
    n = 500
    table = pd.DataFrame(
        {
            "x": rng.normal(3, 1, n),
            "z": rng.normal(size=n),
            "a": rng.choice(list("pqr"), n),
            "flag": rng.random(n) < 0.4,
            "w": rng.integers(1, 4, n) * 1.0,
            "o": rng.normal(size=n) / 3,
            "firm": rng.integers(0, 25, n),
        }
    )
    linear = 0.6 * table.x - 2 + (table.a == "q") * table.z + table.o
    return table.assign(
        binomial=1.0 * (rng.random(n) < special.expit(linear)), poisson=rng.poisson(np.exp(linear))
    )


def statsmodels_fit(formula, table, family, fit=None, **options):
    kind = sm.families.Binomial() if family == "binomial" else sm.families.Poisson()
    return smf.glm(formula, table, family=kind, **options).fit(tol=1e-14, **(fit or {}))


both_families = pytest.mark.parametrize("family", ["binomial", "poisson"])


@both_families
@pytest.mark.parametrize("right", ["a + x + z", "0 + x + z"])
def test_weights_offsets_and_rows(right, family, table, xp, small_blocks):
    table.loc[:4, "x"], table.loc[5:9, ["w", "z"]] = np.nan, [0, 1e6]
    formula, used = f"{family} ~ {right}", table[10:]
    fit = gr.glm(formula, on_backend(table, xp), family=family, weights="w", offset="o")
    other = statsmodels_fit(formula, used, family, freq_weights=used.w, offset=used.o)
    null = statsmodels_fit(f"{family} ~ 1", used, family, freq_weights=used.w, offset=used.o)
    at_zero = other.family.deviance(
        used[family], other.family.link.inverse(used.o), freq_weights=used.w
    )
    assert (fit.nobs, fit.n_dropped) == (490, 5)
    assert_close([xp.host(fit.coef), xp.host(fit.se)], [other.params, other.bse], RTOL)
    assert_close(
        [fit.deviance, fit.loglik, fit.null_deviance],
        [other.deviance, other.llf, at_zero if "0" in right else null.deviance],
        1e-11,
    )
    assert_close(xp.host(fit.fitted)[10:], other.fittedvalues, RTOL)
    assert_close(xp.host(fit.residuals)[10:], other.resid_response, 0, RTOL)
    assert_close(
        xp.host(fit.deviance_residuals)[10:], other.resid_deviance * np.sqrt(used.w), 0, RTOL
    )
    assert_close(
        xp.host(fit.pearson_residuals)[10:], other.resid_pearson * np.sqrt(used.w), 0, RTOL
    )


@both_families
def test_inference_beyond_the_table(family, table, xp):
    formula = f"{family} ~ a + x + z"
    fit = gr.glm(formula, on_backend(table, xp), family=family)
    other = statsmodels_fit(formula, table, family)
    for ours, theirs in [
        ({"cov": "HC0"}, {"cov_type": "HC0"}),
        (
            {"cluster": "firm"},
            {"cov_type": "cluster", "cov_kwds": {"groups": table.firm}, "use_t": True},
        ),
    ]:
        robust = statsmodels_fit(formula, table, family, theirs)
        assert_close(xp.host(fit.with_cov(**ours).pvalues), robust.pvalues, 1e-7)
        assert_close(fit.with_cov(**ours).anova().loc["x"].iloc[2], robust.tvalues["x"] ** 2, RTOL)
    wald = other.wald_test("a[T.q] = 0, a[T.r] = x", scalar=True)
    test = fit.test("a[T.q] = 0, a[T.r] = x")
    assert_close([test.statistic, test.pvalue], [wald.statistic, wald.pvalue], RTOL)
    influence = other.get_influence(observed=False)
    assert_close(
        fit.influence().to_pandas()[["hat", "cooks_distance"]].T,
        [influence.hat_matrix_diag, influence.cooks_distance[0]],
        1e-7,
    )
    assert_close(fit.odds_ratios()[["lower", "upper"]], np.exp(other.conf_int()), RTOL)


@both_families
def test_analysis_of_deviance(family, table, xp):
    def deviance(right):
        return statsmodels_fit(f"{family} ~ {right}", table, family).deviance

    fit = gr.glm(f"{family} ~ a * z + x", on_backend(table, xp), family=family)
    steps = [deviance(right) for right in ("1", "a", "a + z", "a + z + x", "a * z + x")]
    assert_close(fit.anova(1)["deviance"], [*-np.diff(steps), steps[-1]], RTOL)
    assert_close(fit.anova(2)["deviance"]["a"], deviance("z + x") - steps[3], RTOL)
    summed = sm.GLM(
        table[family],
        smf.ols("x ~ C(a, Sum) * z + x", table).exog,
        getattr(sm.families, family.title())(),
    )
    assert_close(
        fit.anova(3)["deviance"]["z"],
        sm.GLM(summed.endog, np.delete(summed.exog, 3, axis=1), summed.family)
        .fit(tol=1e-14)
        .deviance
        - steps[-1],
        RTOL,
    )
    small = gr.glm(f"{family} ~ a + z", table, family=family)
    for pair in (small, fit), pickle.loads(pickle.dumps((small, fit))):
        assert_close(gr.anova(*pair).iloc[1][["df", "chi2"]], [3, steps[2] - steps[-1]], RTOL)
    with pytest.raises(gr.DataError, match="not nested"):
        gr.anova(gr.glm(f"{family} ~ o", table, family=family), fit)


@both_families
def test_marginal_effects(family, table, xp):
    plain = {"binomial": smf.logit, "poisson": smf.poisson}[family](f"{family} ~ x + z", table).fit(
        disp=0, tol=1e-14
    )
    found = gr.glm(xp(table[["x", "z"]]), xp(table[family]), family=family).marginal_effects()
    assert_close(
        found[["effect", "se"]].T,
        [plain.get_margeff().margeff, plain.get_margeff().margeff_se],
        1e-7,
    )

    formula = f"{family} ~ a * z + np.log(x + 2) + flag + o"
    found = gr.glm(formula, on_backend(table, xp), family=family, weights="w").marginal_effects()
    other = statsmodels_fit(formula, table, family, freq_weights=table.w)
    changes = {
        name: ({name: table[name] + 1e-4}, {name: table[name] - 1e-4}, 2e-4)
        for name in ("z", "x", "o")
    }
    changes |= {"a[T.r]": ({"a": "r"}, {"a": "p"}, 1), "flag": ({"flag": True}, {"flag": False}, 1)}
    for name, (after, before, step) in changes.items():

        def effect(coef, after=after, before=before, step=step):
            means = [
                other.model.predict(coef, other._transform_predict_exog(table.assign(**each))[0])
                for each in (after, before)
            ]
            return np.average(means[0] - means[1], weights=table.w) / step

        gradient = np.array(
            [
                (effect(other.params + h) - effect(other.params - h)) / 2e-4
                for h in 1e-4 * np.eye(len(other.params))
            ]
        )
        assert_close(
            found.loc[name, ["effect", "se"]],
            [effect(other.params), (gradient @ other.cov_params() @ gradient) ** 0.5],
            1e-6,
        )


@pytest.mark.parametrize(
    ("response", "event"),
    [
        (b, 1),
        (b > 0, True),
        (np.where(b, "Yes", "No"), "Yes"),
        (b * 5 - 2, 3),
        (pd.Series(np.where(b, "Yes", "No"), dtype="category"), "Yes"),
    ],
)
def test_the_event_is_the_later_label(response, event):
    for fit in (
        gr.logit(x, response),
        gr.logit("y ~ x", {"x": x, "y": response}),
        gr.logit(pd.DataFrame({"x": x}), response),
    ):
        assert (round(fit.coef[1], 3), fit.event, type(fit.event)) == (0.594, event, type(event))
        assert f"probability of {event}" in str(fit)
    assert round(gr.logit(x, response, event=response[0]).coef[1], 3) == -0.594


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        (x % 3, {}, "holds 2 in row .*two labels"),
        (list("abcabcab"), {}, "two labels"),
        (b * 0, {}, "two labels"),
        (b, {"event": "Yes"}, "event is"),
        (z - 2, {"family": "poisson"}, "negative count -1"),
        (b * 0, {"family": "poisson"}, "0 in every row"),
        (list("abababab"), {"family": "poisson"}, "numbers"),
        ([*b[:7], np.nan], {}, "missing"),
        (b, {"weights": z - 2}, "negative"),
        (b, {"family": "cauchy"}, "family must"),
        ([*b[:7], np.inf], {}, "infinite"),
    ],
)
def test_bad_responses(response, options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.glm(x, response, **options)
    with pytest.raises(gr.DataError, match=message):
        gr.glm("y ~ x", {"x": x, "y": response}, missing="raise", **options)


def test_complete_separation(xp):
    with pytest.warns(gr.FitWarning, match=r"x1.*firth=True"):
        fit = gr.logit(xp(x), xp(x > 3))
    assert fit.separated == ["Intercept", "x1"]
    assert np.isnan([*xp.host(fit.se), *xp.host(fit.pvalues), fit.test("x1").pvalue]).all()
    assert_close(xp.host(fit.fitted), x > 3, 0, 1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quasi_separation(dtype, xp):
    with pytest.warns(gr.FitWarning, match="Separation"):
        fit = gr.logit(xp(x > 5, dtype), xp(b))
    rest = gr.logit(np.empty((6, 0)), b[:6])
    assert fit.separated == ["x1"]
    assert_close([xp.host(fit.coef)[0], *xp.host(fit.se)], [*rest.coef, *rest.se, np.nan], RTOL)
    assert np.isnan(xp.host(fit.with_cov("HC0").se)).tolist() == [False, True]
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)


@both_families
@pytest.mark.parametrize("level", ["p", "r"])
def test_a_level_with_no_events(level, family, table, small_blocks):
    table.loc[table.a == level, family] = 0
    with pytest.warns(gr.FitWarning, match="Separation"):
        fit = gr.glm(f"{family} ~ x + a", table, family=family)
    rest = gr.glm(f"{family} ~ x + a", table[table.a != level], family=family)
    assert fit.separated == (["a[T.r]"] if level == "r" else ["Intercept", "a[T.q]", "a[T.r]"])
    assert_close(
        [fit.coef[1], fit.se[1], fit.deviance], [rest.coef[1], rest.se[1], rest.deviance], RTOL
    )
    assert_close(fit.anova()["chi2"]["x"], rest.anova()["chi2"]["x"], 1e-7)


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
def test_separation_is_that_of_linear_programming(seed):
    rng = np.random.default_rng(seed)
    n_rows, width = rng.integers(8, 60), rng.integers(1, 6)
    X = rng.integers(-1, 2, (n_rows, width)) if seed % 2 else rng.standard_t(2, (n_rows, width))
    response = rng.random(n_rows) < special.expit(
        X @ rng.normal(size=width) * rng.choice([1, 3, 10])
    )
    response[:2] = (True, False) if len(set(response)) < 2 else response[:2]
    signed = np.column_stack([np.ones(n_rows), X]) * (2 * response - 1)[:, None]
    reach = -optimize.linprog(-signed.sum(axis=0), -signed, np.zeros(n_rows), bounds=(-1, 1)).fun
    assert bool(gr.logit(X * 10.0 ** rng.integers(-4, 4, width), response).separated) == (
        reach > 1e-7
    )


@pytest.mark.parametrize("case", ["narrow overlap", "far row", "far and wrong", "strong"])
def test_strong_but_finite_effects_raise_no_alarm(case, rng):
    values = rng.normal(size=400)
    response = rng.random(400) < special.expit(values * (60 if case == "strong" else 1))
    if case == "narrow overlap":
        values[:2] = 1e-5, -1e-5
        response = (values > 0) ^ (np.arange(400) < 2)
    elif case != "strong":
        values[0], response[0] = 1e9, case == "far row"
    fit = gr.logit(values, response)
    gaps = np.where(response, special.expit(-fit.predict(values, "link")), -fit.predict(values))
    assert not fit.separated
    assert abs(gaps @ values) < 1e-9 * (np.abs(gaps) @ np.abs(values))


@both_families
def test_firth_maximises_the_penalised_likelihood(family, xp):
    Z = np.column_stack([np.ones(8), x, z])
    response = (x > 3) * (1.0 if family == "binomial" else z)
    inverse = special.expit if family == "binomial" else np.exp

    def penalised(coef):
        linear, mean = Z @ coef, inverse(Z @ coef)
        variance, cumulant = (
            (mean * (1 - mean), np.logaddexp(0, linear)) if family == "binomial" else (mean, mean)
        )
        return response @ linear - cumulant.sum() + np.linalg.slogdet(Z.T * variance @ Z)[1] / 2

    coef = xp.host(gr.glm(xp(Z[:, 1:]), xp(response), family=family, firth=True).coef)
    assert_close(
        [(penalised(coef + h) - penalised(coef - h)) / 2e-5 for h in 1e-5 * np.eye(3)], 0, 0, 1e-6
    )


def test_firth_on_a_two_by_two_table_adds_a_half_to_each_cell():
    assert_close(gr.logit(x > 5, b, firth=True).coef[1], np.log(2.5 / 0.5 / (2.5 / 4.5)), RTOL)


@both_families
def test_units_offsets_and_collinearity_do_not_matter(family, xp, rng):
    X, _ = conditioned(rng, 400, 3, 1)
    response = rng.random(400) < special.expit(X[:, 0] - X[:, 0].mean())
    X[:, 2] = np.round(X[:, 2] * 100)
    plain = gr.glm(X, response, family=family)
    odd = np.column_stack(
        [X[:, 0] * 1e9, (X[:, 0] + X[:, 1] * 1e-6) * 1e-9, 1.7e12 + X[:, 2], 2 * X[:, 0]]
    )
    with pytest.warns(gr.FitWarning, match="x4"):
        fit = gr.glm(xp(odd), xp(response), family=family)
    assert_close(xp.host(fit.tvalues)[2:4], plain.tvalues[2:], 1e-7)
    assert_close(xp.host(fit.fitted), plain.fitted, 1e-7)


def test_enormous_counts(rng):
    values = rng.uniform(0, 10, 200)
    counts = rng.poisson(np.exp(3 * values))
    fit = gr.glm(values, counts, family="poisson")
    assert abs(fit.coef[1] - 3) < 4 * fit.se[1]
    assert 100 < fit.deviance < 300


@both_families
@pytest.mark.parametrize("reused", [False, True])
def test_cheap_steps_reach_the_same_optimum(reused, family, xp, rng, monkeypatch):
    if reused:
        monkeypatch.setattr(control, "pays", lambda design: True)
    X = rng.normal(1, 1, size=(30_000, 3))
    response = rng.random(30_000) < special.expit(X @ [1, -1, 0.3])
    X[12_345, 0] = np.nan
    fit = gr.glm(xp(X), xp(response), family=family, missing="drop")
    other = sm.GLM(
        response * 1.0, sm.add_constant(X), getattr(sm.families, family.title())(), missing="drop"
    ).fit(tol=1e-14)
    assert_close([xp.host(fit.coef), xp.host(fit.se)], [other.params, other.bse], RTOL)
    assert_close(fit.null_deviance, other.null_deviance, 1e-10)
    assert fit.iterations <= 5


def test_failure_to_converge_raises(monkeypatch):
    monkeypatch.setattr(newton, "MOST_PASSES", 2)
    with pytest.raises(gr.DataError, match="did not converge"):
        gr.logit(x, b)


def test_reports_and_saving(tmp_path):
    penguins = gr.datasets.penguins()
    fit = gr.logit("sex ~ species + poly(body_mass_g, 2)", gr.datasets.PENGUINS, cov="HC1")
    fit.save(tmp_path / "fit")
    other = gr.load(tmp_path / "fit")
    assert (other.event, gr.export(other, "json")) == ("male", gr.export(fit, "json"))
    assert_close(
        other.predict(penguins.drop(columns="sex"))[penguins.sex.notna()],
        fit.fitted[penguins.sex.notna()],
        1e-12,
    )
    for figure in fit.plot(), fit.plot_coef(), fit.plot_effect("body_mass_g"):
        assert figure._repr_png_()


def binary_table():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "x": rng.normal(size=300),
            "g": rng.choice(list("abc"), 300),
            "s": rng.choice(["p", "q"], 300),
        }
    )
    return data.assign(b=rng.random(300) < 0.5 + 0.3 * np.tanh(data.x))


@pytest.mark.parametrize("terms", ["g * s", "g:s"])
def test_an_empty_cell_leaves_only_the_estimable_marginal_effects(terms):
    data = binary_table().query("not (g == 'c' and s == 'q')")
    with pytest.warns(gr.FitWarning, match="aliased"):
        effects = gr.logit(f"b ~ x + {terms}", data).marginal_effects()["effect"]
    assert effects.index[effects.isna()].tolist() == ["g[T.c]", "s[T.q]"]
    cells = gr.logit("b ~ x + cell", data.assign(cell=data.g + data.s))
    assert_close(effects["x"], cells.marginal_effects()["effect"]["x"], 1e-8)


def test_the_marginal_effect_through_the_logarithm_of_a_skewed_input():
    data = binary_table().assign(price=lambda d: np.exp(2.5 * d.x + 10))
    fit = gr.logit("b ~ log(price)", data)
    exact = np.mean(fit.fitted * (1 - fit.fitted) * fit.coef[1] / data.price)
    assert fit.marginal_effects()["effect"]["price"] == pytest.approx(exact, rel=1e-8)


def test_clustered_tests_use_t_with_one_less_than_the_clusters():
    from scipy import stats

    fit = gr.logit("b ~ x", binary_table(), cluster="g")
    assert_close(fit.pvalues, 2 * stats.t.sf(np.abs(fit.tvalues), 2), 1e-10)
    assert fit.anova().loc["x", "F"] == pytest.approx(fit.tvalues[1] ** 2)
    assert "t with 2 degrees of freedom" in str(fit.summary())
