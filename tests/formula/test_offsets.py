"""offset() in a formula, arithmetic in options, cbind(), and the keywords of fitters."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpureg as gr
from gpureg.models.parameters import fitter


@pytest.fixture
def rows():
    rng, n = np.random.default_rng(0), 60
    d = pd.DataFrame({"x": rng.normal(size=n), "t": rng.uniform(1, 3, n), "u": rng.normal(size=n)})
    d["g"], d["n"] = rng.choice(list("abc"), n), rng.integers(0, 9, n)
    d["k"] = rng.binomial(d.n, 1 / (1 + np.exp(-d.x)))
    d["y"] = d.x + np.log(d.t) + rng.normal(size=n)
    return d


@pytest.mark.parametrize(
    ("terms", "option"),
    [
        ("offset(log(t) + u)", None),
        ("offset(log(t)) + offset(u)", None),
        ("offset(log(t))", "u"),
        ("1", "log(t) + u"),
    ],
)
def test_offsets_add_up_and_follow_into_predictions(rows, terms, option, tmp_path):
    rows.loc[3, "t"] = np.nan
    total = np.log(rows.t) + rows.u
    expected = gr.ols("y ~ x + g", rows, offset=total, weights="n")
    rows.to_parquet(tmp_path / "rows.parquet")
    for data in rows, [rows[:20], rows[20:]], tmp_path / "rows.parquet":
        fit = gr.ols(f"y ~ x + g + {terms}", data, offset=option, weights="n")
        assert (fit.names, fit.n_dropped) == (expected.names, 1)
        assert_allclose(fit.coef, expected.coef, 1e-12)
        again = pickle.loads(pickle.dumps(fit))
        assert again.formula == f"y ~ x + g + {terms}"
        assert_allclose(again.predict(data), expected.predict(rows, offset=total), 1e-12)


def test_new_offsets_replace_the_option_or_else_the_terms(rows):
    both = gr.ols("y ~ x + offset(log(t))", rows, offset=rows.u)
    assert_allclose(both.predict(rows, offset=rows.u), both.fitted)
    alone = gr.ols("y ~ x + offset(log(t))", rows)
    assert_allclose(alone.predict(rows[["x"]], offset=0), alone.fitted - np.log(rows.t))
    with pytest.raises(gr.DataError, match="no column 't'"):
        alone.predict(rows[["x"]])


def test_weights_may_be_arithmetic(rows):
    fit, expected = (gr.ols("y ~ x", rows, weights=w) for w in ("1 / t^2", 1 / rows.t**2))
    assert_allclose(fit.se, expected.se, 1e-13)
    assert_allclose(
        fit.predict_interval(rows, "prediction").upper,
        expected.predict_interval(rows, "prediction", weights=1 / rows.t**2).upper,
    )


def test_a_dot_leaves_out_the_columns_of_options_but_not_those_of_offset_terms(rows):
    rows = rows[["y", "x", "t", "u"]]
    assert gr.ols("y ~ .", rows, offset="log(t)", weights="exp(u)").names == ["Intercept", "x"]
    assert gr.ols("y ~ . + offset(log(t))", rows).names == ["Intercept", "x", "t", "u"]
    assert gr.ols("y ~ . - t + offset(log(t))", rows).names == ["Intercept", "x", "u"]


def test_counts_of_successes_and_failures_are_proportions_of_trials(rows, xp):
    data = {name: xp(rows[name]) for name in ("k", "n", "x")}
    fit = gr.glm("cbind(k, n - k) ~ x", data)
    some = rows[rows.n > 0]
    expected = gr.glm("I(k / n) ~ x", some, weights="n")
    assert fit.nobs == len(some)
    assert_allclose(fit.table(), expected.table(), 1e-9)
    assert_allclose(fit.loglik, expected.loglik, 1e-12)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(rows[["x"]]), expected.predict(rows))


def test_cbind_lists_many_responses(rows):
    fits = gr.ols_many("cbind(y, log(t), x + u) ~ g", rows)
    assert list(fits.keys) == ["y", "log(t)", "x + u"]
    assert_allclose(fits.coef[2], gr.ols("x + u ~ g", rows).coef)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: gr.ols("y ~ x:offset(t)", d), "interaction"),
        (lambda d: gr.ols("y ~ I(2 * offset(t))", d), "by itself"),
        (lambda d: gr.ols("y ~ offset(scale(t))", d), "plain arithmetic"),
        (lambda d: gr.ols("y ~ offset(log(u))", d), r"offset log\(u\) has an undefined .* row"),
        (lambda d: gr.ols("y ~ x", d, offset="log(n)"), "infinite value in row"),
        (lambda d: gr.ols("y ~ x", d, weights="2 * u"), "negative value in row"),
        (lambda d: gr.ols("y ~ x", d, weights="1 / tt"), "no column 'tt'"),
        (lambda d: gr.ols("cbind(k, n) ~ x", d), "ols_many"),
        (lambda d: gr.glm("cbind(k, n) ~ x", d, family="poisson"), "binomial"),
        (lambda d: gr.glm("cbind(n, k - n) ~ x", d), "failures .* negative value in row"),
        (lambda d: gr.glm("cbind(n, k, t) ~ x", d), "successes, failures"),
    ],
)
def test_misuse_is_named(rows, call, message):
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        call(rows)


def test_keywords_stand_for_the_first_two_arguments():
    pair = fitter(lambda X, y, *, other=0: (X, y, other))
    assert pair(formula="f", data=1) == pair("f", data=1) == pair(1, formula="f") == ("f", 1, 0)
    for arguments, options in [((), {"data": 1}), (("f", 1), {"data": 1})]:
        with pytest.raises(TypeError, match="once each"):
            pair(*arguments, **options)
