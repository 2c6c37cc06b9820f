"""Formulas that could be taken for another model than the one that their writer means."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend

import gpureg as gr


@pytest.fixture
def rows(rng):
    d = pd.DataFrame(rng.normal(size=(60, 4)), columns=["y", "x", "z", "a b"])
    d["k"], d["works"] = np.resize([1, 2, 3, 4, 5], 60), np.arange(60) % 3 > 0
    return d


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("(x - 1)", "outside all brackets"),
        ("(x + z + 0)^2", "outside all brackets"),
        ("z + C(k):(x - 1)", "outside all brackets"),
        ("z + 1 / x", r"I\(1 / x\)"),
        ("1:x", "1 is the intercept"),
        ("x * (1)", "1 is the intercept"),
        ("k %in% 1", "1 is the intercept"),
        ("x - offset(z)", r"offset\(-x\)"),
        ("I(k %in% -(1:3))", "a constant must be"),
        ("C(k, levels=c(-(1:3), 4, 5))", "a constant must be"),
    ],
)
def test_what_would_be_misread_is_refused(rows, right, message):
    with pytest.raises(gr.FormulaError, match=message):
        gr.ols(f"y ~ {right}", rows)


def test_an_intercept_may_be_added_in_brackets(rows):
    assert gr.ols("y ~ (1 + x):z - 1", rows).names == ["z", "x:z"]


def test_a_column_leaves_a_dot_however_it_is_quoted(rows):
    assert gr.ols('y ~ . - Q("a b") - {k}', rows).names == ["Intercept", "x", "z", "works"]
    assert gr.ols('y ~ x + Q("a b") - Q("a b")', rows).names == ["Intercept", "x"]


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I((2 * k) %in% c(2, 4))", lambda d: d.k < 3),
        ("I((k / 2) %/% 1 + (k %in% -1:3))", lambda d: d.k // 2 + (d.k < 4)),
        ("I(x / np.var(x))", lambda d: d.x / d.x.var(ddof=0)),
        ("I(x / var(x))", lambda d: d.x / d.x.var(ddof=1)),
    ],
)
def test_arithmetic_keeps_its_meaning_in_a_saved_model(rows, term, values, tmp_path):
    fit, expected = gr.ols(f"y ~ {term}", rows), gr.ols(values(rows).to_numpy(float), rows.y)
    assert_close(fit.coef, expected.coef, 1e-10)
    fit.save(tmp_path / "model")
    assert_close(gr.load(tmp_path / "model").predict(rows[:7]), expected.fitted[:7], 1e-10)


@pytest.mark.parametrize(
    "term",
    [
        "ifelse(works, hours, 0)",
        "x:I(1 + np.where(works, log(hours) - mean(hours), 0))",
        'ifelse(works, ifelse(job == "a", "a", "b"), "none")',
    ],
)
@pytest.mark.parametrize("from_file", [False, True])
def test_rows_that_a_choice_would_keep_are_not_dropped_in_silence(rows, term, from_file, tmp_path):
    rows["hours"] = np.exp(rows.z).where(rows.works)
    rows["job"] = pd.Series(np.resize(["a", "b"], 60)).where(rows.works)
    rows.loc[1, ["hours", "job"]] = np.nan
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for options in {}, {"weights": "exp(z)"}:
        with pytest.raises(gr.DataError, match=r"missing in 20 row\(s\) where ifelse"):
            gr.ols(f"y ~ {term}", tmp_path / "rows.csv" if from_file else rows, **options)
    # R too drops a row whose response is missing.
    assert gr.ols(f"y ~ {term}", rows.assign(y=rows.y.where(rows.works))).nobs == 39


@pytest.mark.parametrize(
    "term",
    [
        "I(works & hours > 1)",
        "x:I(hours > 1 | !works)",
        "I((hours > 1 & works) | x > 0)",
        "I(hours %in% c(1, 2))",
        "ifelse(works & hours > 1, x, 0)",
        "x + offset(ifelse(works, log(hours), 0))",
    ],
)
def test_rows_that_r_s_logic_would_keep_are_not_dropped_in_silence(rows, term, xp):
    rows["hours"] = np.exp(rows.z).where(rows.works)
    with pytest.raises(gr.DataError, match=r"missing in 20 row\(s\) where"):
        gr.ols(f"y ~ {term}", on_backend(rows, xp))


@pytest.mark.parametrize(
    "right",
    [
        "ifelse(works, hours, 0) + I(hours**2)",
        "ifelse(hours > 1, hours, 0)",
        "I(works & hours > 1) + hours",
        "I((works | hours > 1) * x)",
        "I(hours > 1 & hours < 2)",
    ],
)
def test_a_gap_that_the_model_needs_is_dropped(rows, right):
    assert gr.ols(f"y ~ {right}", rows.assign(hours=np.exp(rows.z).where(rows.works))).nobs == 40


@pytest.mark.parametrize(
    ("term", "chosen"),
    [
        ("I(dose > 0.2)", [3, 4, 5]),
        ("I(0.2 >= dose)", [1, 2]),
        ("I(-dose < -0.2)", [3, 4, 5]),
        ("I(dose %in% c(0.1, 0.3, 0.5))", [1, 3, 5]),
        ("cut(dose, c(0.1, 0.3, Inf), include.lowest=TRUE)", [4, 5]),
    ],
)
def test_a_float32_at_a_threshold_is_on_it(rows, term, chosen, xp):
    data = pd.DataFrame({"y": rows.y, "dose": (rows.k / 10).astype(np.float32)})
    fit = gr.ols(f"y ~ {term}", on_backend(data, xp))
    inside = rows.k.isin(chosen)
    assert_close(xp.host(fit.coef)[1], rows.y[inside].mean() - rows.y[~inside].mean(), 1e-10)


def test_the_last_digits_of_a_long_integer_are_not_made_up(rows, rng):
    rows["id"] = rng.integers(2**60, 2**62, 60)
    with pytest.raises(gr.DataError, match="remainder"):
        gr.ols("y ~ C(id %% 10)", rows)


@pytest.mark.parametrize(
    "options", [{"offset": "log(hours)"}, {"weights": "hours"}, {"weights": "works"}]
)
def test_a_gap_in_a_row_that_is_unused_anyway(rows, options):
    rows["hours"] = np.exp(rows.z).where(rows.works)
    fit = gr.ols("y ~ I(works & hours > 1)", rows, **options)
    assert_close(fit.coef, gr.ols("y ~ I(hours > 1)", rows[rows.works], **options).coef, 1e-10)


def test_weights_that_a_choice_would_keep(rows):
    rows["hours"] = np.exp(rows.z).where(rows.works)
    assert gr.ols("y ~ x", rows, weights="ifelse(works, hours, 0)").nobs == 40
    with pytest.raises(gr.DataError, match=r"missing in 20 row\(s\) where"):
        gr.ols("y ~ x", rows, weights="ifelse(works, hours, 1)")
