"""Two-stage least squares."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from panels import assert_same, panel, quietly

import gpureg as gr
from gpureg.cli.main import main


def test_effects_equal_dummies():
    d = panel(1, graph="islands")
    fit = gr.iv("y ~ x + g | a + b | e ~ z1 + z2", d, weights="w", offset="t")
    written = quietly(gr.iv, "y ~ x + g + C(a) + C(b) | e ~ z1 + z2", d, weights="w", offset="t")
    for options in ({}, {"cov": "HC3"}, {"cov": "CR2", "cluster": "state"}):
        own, other = fit.with_cov(**options), quietly(written.with_cov, **options)
        assert_same(own, other)
        assert_same(own.first_stage["e"], other.first_stage["e"])
        assert_close(own.iv_tests().to_numpy(float), other.iv_tests().to_numpy(float), 1e-7)
    assert_close(fit.rsquared, written.rsquared, 1e-10)
    for found in (fit.fitted, fit.predict(d.drop(columns=["z1", "z2"])), d.y - fit.residuals):
        np.testing.assert_allclose(found, written.fitted, atol=1e-8)
    first = gr.ols("e ~ x + g + z1 + z2 | a + b", d, weights="w")
    np.testing.assert_allclose(fit.first_stage["e"].predict(d), first.fitted, atol=1e-8)


def test_sargans_statistic_of_two_periods_scales_to_that_of_their_differences(rng):
    d = pd.DataFrame(rng.normal(size=(200, 4)), columns=["y", "e", "z1", "z2"])
    d["e"] += d.z1 + d.z2
    fit = gr.iv("y ~ 1 | unit | e ~ z1 + z2", d.assign(unit=d.index // 2))
    differences = gr.iv("y ~ 0 | e ~ z1 + z2", d.diff()[1::2])
    own, other = (each.iv_tests().loc["sargan", "statistic"] for each in (fit, differences))
    assert_close(own * (fit.df_resid + fit.rank) / fit.nobs, other, 1e-9)


def test_against_the_textbook_formula(xp):
    d = panel(2)
    X, Z = (d[names].assign(one=1.0).to_numpy() for names in (["x", "e"], ["x", "z1", "z2"]))
    fitted = Z @ np.linalg.lstsq(Z, X)[0]
    coef = np.linalg.lstsq(fitted, d.y)[0]
    fit = gr.iv(xp(d.x), xp(d.y), endogenous=xp(d.e), instruments=xp(d[["z1", "z2"]]))
    assert fit.names == ["Intercept", "x1", "e1"]
    assert_close(xp.host(fit.coef), np.roll(coef, 1), 1e-11)
    np.testing.assert_allclose(xp.host(fit.predict(xp(X[:, :2]))), X @ coef, atol=1e-11)
    np.testing.assert_allclose(xp.host(fit.residuals), d.y - X @ coef, atol=1e-11)


def test_every_form_of_arrays():
    import dask.dataframe as dd

    d = panel(3)
    expected, lazy = gr.iv("y ~ x | a | e ~ z1 + z2", d), dd.from_pandas(d, npartitions=3)
    blocks = [lazy[names].to_dask_array(True) for names in (["x"], "y", "e", ["z1", "z2"], "a")]
    for X, y, e, Z, a in (
        (d[["x"]], d.y, d.e, d[["z1", "z2"]], d.a),
        (d[["z1", "e", "a", "x", "z2"]], d.y, "e", ["z1", "z2"], "a"),
        (lazy[["x"]], lazy.y, lazy.e, lazy[["z1", "z2"]], lazy.a),
        blocks,
    ):
        assert_same(gr.iv(X, y, endogenous=e, instruments=Z, absorb=a, names=["x", "e"]), expected)
    with pytest.raises(gr.DataError, match="different indexes"):
        gr.iv(d[["x"]], d.y, endogenous=d.e[::-1], instruments=d.z1)


def test_large_means_and_many_dummies():
    d = panel(4)
    d[["x", "e", "z1", "y"]] = (d[["x", "e", "z1", "y"]] * 256).round()
    moved = d.assign(x=d.x + 1e10, e=d.e - 1e10, z1=d.z1 + 1e11, y=d.y + 1e10)
    fit, other = (gr.iv("y ~ x + C(b) | e ~ z1 + C(b):z2", each) for each in (d, moved))
    assert_close(other.coef[[1, -1]], fit.coef[[1, -1]], 1e-8)
    assert_close(other.se[1:], fit.se[1:], 1e-8)
    assert_close(other.iv_tests().statistic, fit.iv_tests().statistic, 1e-7)


def test_bootstrap_fits_both_stages_again():
    """In each draw, the estimate is the reduced form over the first stage."""
    d = panel(5)
    for cluster in (None, "a"):
        reduced, first = (
            gr.ols(f"{left} ~ x + z1", d, cluster=cluster).bootstrap(30) for left in "ye"
        )
        draws = gr.iv("y ~ x | e ~ z1", d, cluster=cluster).bootstrap(30).draws
        slope = reduced.draws[:, 2] / first.draws[:, 2]
        others = reduced.draws[:, :2] - slope[:, None] * first.draws[:, :2]
        assert_close(draws, np.column_stack([others, slope]), 1e-8)


def test_an_exact_first_stage():
    d = panel(6).assign(known=lambda d: 2 * d.z1 + d.x)
    tests = gr.iv("y ~ x | e + known ~ z1 + z2", d).iv_tests()
    expected = gr.iv("y ~ x + known | e ~ z2", d).iv_tests()
    assert_close(tests.loc["wu_hausman"], expected.loc["wu_hausman"], 1e-8)
    assert tests.loc["first_stage[known]", "p"] == 0


def test_weak_instruments_warn():
    with pytest.warns(gr.FitWarning, match="instruments for e are weak"):
        gr.iv("y ~ x | e ~ t", panel(6))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | e + u ~ z1", "not identified.*2 endogenous"),
        ("y ~ x | e ~ x", "not identified.*0 instrument"),
        ("y ~ x | e ~ I(2 * x)", r"not identified.*add nothing.*I\(2 \* x\)"),
        ("y ~ x | a | e ~ state", "not identified.*add nothing.*state"),
        ("y ~ x | a | state ~ z1", "not identified.*nothing of state"),
        ("y ~ x | e + I(e + x) ~ z1 + z2", "not identified.*predict nothing"),
        ("y ~ x + e | e ~ z1", "cannot also be exogenous"),
        ("y ~ 0 | g ~ C(c)", "keep the intercept"),
        ("y ~ x | a", "needs a last part"),
        ("y ~ x | e ~ z1 | a", "effects before the instruments"),
    ],
)
def test_bad_models(formula, message):
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        gr.iv(formula, panel(7))


def test_command_line(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    d = panel(8)
    d.to_csv("d.csv", index=False)

    def run(*arguments):
        assert main(arguments) == 0
        return capfd.readouterr().out

    formula = "y ~ x | a + g:c | e ~ z1"
    expected = gr.iv(formula, d, cluster="state", cov="CR2")
    flags = "--cluster", "state", "--cov", "CR2", "--format", "json"
    found = json.loads(run("fit", "d.csv", formula, *flags, "--save", "iv", "--effects", "fe.csv"))
    assert_close([row["se"] for row in found["table"]], expected.se, 1e-9)
    effects = pd.concat(expected.fixed_effects().values())
    np.testing.assert_allclose(pd.read_csv("fe.csv").estimate, effects, atol=1e-8)
    run("predict", "iv", "d.csv", "--output", "fitted.csv")
    np.testing.assert_allclose(pd.read_csv("fitted.csv").fit, expected.fitted, atol=1e-8)
    flags = "--absorb", "a", "--cluster", "state", "--save", "ols", "--format", "json"
    wild = json.loads(run("fit", "d.csv", "y ~ x + t", *flags, "--wild", "t = 0"))["table"][0]
    assert wild["pvalue"] == gr.ols("y ~ x + t | a", d, cluster="state").wild_test("t").pvalue
    assert "Poisson" in run(
        "fit",
        "d.csv",
        "k ~ x | a",
        "--family",
        "poisson",
        "--bootstrap",
        "--draws",
        "20",
        "--cluster",
        "a",
    )
    table = run("compare", "ols", "iv", "--drop", "t", "--label", "x", "Tenure")
    assert "Tenure" in table and "g:c" in table
