"""Nothing in a formula is dropped or read in another way than it was meant."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, exact_fit, on_backend

import gpureg as gr


@pytest.fixture
def table(rng):
    names = ["a", "b", "x", "z", "class", "y.1", "a b"]
    return pd.DataFrame(rng.uniform(1, 3, size=(40, len(names))), columns=names)


ARITHMETIC = {
    "a - b": lambda t: t.a - t.b,
    "a + b": lambda t: t.a + t.b,
    "a*b": lambda t: t.a * t.b,
    "a * a": lambda t: t.a**2,
    "a + a": lambda t: 2 * t.a,
    "a - 1": lambda t: t.a - 1,
    "-a^2": lambda t: -(t.a**2),
    "100/a": lambda t: 100 / t.a,
    "(a - b) / 1e-3": lambda t: (t.a - t.b) * 1000,
    "log(a) - log(b)": lambda t: np.log(t.a / t.b),
    "{a + b} / 2": lambda t: (t.a + t.b) / 2,
    "a > 2": lambda t: t.a > 2,
    "class": lambda t: t["class"],
    "class - y.1 - `a b`": lambda t: t["class"] - t["y.1"] - t["a b"],
    "scale(a) - b": lambda t: (t.a - t.a.mean()) / t.a.std() - t.b,
}


@pytest.mark.parametrize("left", ARITHMETIC)
def test_the_left_is_arithmetic(left, table, xp, tmp_path):
    fit = gr.ols(f"{left} ~ x", on_backend(table, xp))
    assert_close(xp.host(fit.coef), exact_fit(table.x, ARITHMETIC[left](table))[0], 1e-10)
    fit.save(tmp_path / "fit")
    assert str(gr.load(tmp_path / "fit")) == str(fit)


def test_every_fitter_reads_it_so(table):
    table["d"] = table.a - table.b
    for fitter in (gr.ridge, gr.lasso, gr.pcr, gr.select):
        assert_close(fitter("a - b ~ x + z", table).coef, fitter("d ~ x + z", table).coef, 1e-12)
    expected = gr.ols("d ~ x", table).coef
    assert_close(gr.Accumulator("a - b ~ x").update(table).fit().coef, expected, 1e-12)
    assert_close(gr.ols_many("a - b ~ x", table).coef, [expected], 1e-12)
    assert_close(gr.logit("a > b ~ x", table).coef, gr.logit(table.x, table.d > 0).coef, 1e-12)


def test_its_columns_are_left_out_of_a_dot_but_may_be_predictors(table):
    assert gr.ols("a - b ~ .", table[["a", "b", "x"]]).names == ["Intercept", "x"]
    assert gr.ols("a - b ~ b", table).names == ["Intercept", "b"]
    assert gr.ols("a ~ x + x:a", table).names == ["Intercept", "x", "x:a"]


def test_many_responses_are_separated_by_plus(table):
    batch = gr.ols_many("a + I(a - b) + log(b) + a/b + {a + b} + class ~ x", table)
    assert batch.keys == ["a", "I(a - b)", "log(b)", "a / b", "a + b", "class"]
    t = table
    responses = [t.a, t.a - t.b, np.log(t.b), t.a / t.b, t.a + t.b, t["class"]]
    assert_close(batch.coef, [exact_fit(t.x, each)[0] for each in responses], 1e-10)


@pytest.mark.parametrize(
    "left", ["a + b - z", "a - b + z", "a + 10", "(a + b)", "a + a", "a + x", "a:b", "a + ", "."]
)
def test_an_unclear_list_of_responses_is_refused(left, table):
    with pytest.raises(gr.FormulaError):
        gr.ols_many(f"{left} ~ x", table)


@pytest.mark.parametrize("left", ["a:b", "a b", "3", "a # - b", "a, b", "a - nothing", "a ~ b"])
def test_what_is_not_arithmetic_is_refused(left, table):
    with pytest.raises(gr.FormulaError):
        gr.ols(f"{left} ~ x", table)


@pytest.mark.parametrize(
    "right", ["x:x", "x * x", "x / x", "x %in% x", "x:z:x", "x * z * x", "z + log(x):log( x )"]
)
def test_a_column_crossed_with_itself_is_refused(right, table):
    with pytest.raises(gr.FormulaError, match=r"crossed with itself.*\*\*2"):
        gr.ols(f"a ~ {right}", table)


def test_sums_that_overlap_may_be_crossed(table):
    assert gr.ols("a ~ (x + z) * (x + z)", table).names == ["Intercept", "x", "z", "x:z"]
    assert gr.ols("a ~ x * .", table[["a", "x", "z"]]).names == ["Intercept", "x", "z", "x:z"]


@pytest.mark.parametrize("code", ["x > 2 & z", "z | x > 2"])
def test_a_comparison_binds_as_in_r(code, table):
    table = table.assign(z=table.z > table.z.median(), x=table.x - table.x.median() + 2)
    bracketed = code.replace("x > 2", "(x > 2)")
    assert_close(*(gr.ols(f"a ~ I({each})", table).coef for each in (code, bracketed)), 0)
