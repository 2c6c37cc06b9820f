"""What users of R and patsy type, against the same columns made with NumPy."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import on_backend
from numpy.testing import assert_allclose

import gpureg as gr

_rng, N = np.random.default_rng(1), 120
D = pd.DataFrame({"x": _rng.normal(size=N), "z": _rng.uniform(1, 9, N), "y": _rng.normal(size=N)})
D["g"], D["k"] = _rng.choice(list("abcd"), N), _rng.choice([4, 6, 8], N)
D["period"], D["treated"] = np.arange(N) % 5, np.arange(N) // 5 % 2
x, z, g, k = (D[name].to_numpy() for name in "xzgk")


def dummies(values, levels):
    return np.column_stack([values == level for level in levels])


def contrasts(matrix):
    return np.array(matrix, dtype=float)[(k - 4) // 2]


COLUMNS = {
    "factor(k)": dummies(k, [6, 8]),
    "as.factor(k)": dummies(k, [6, 8]),
    "factor(k, levels=c(8, 4, 6), labels=c('v', 'w', 'u'))": dummies(k, [4, 6]),
    "relevel(factor(k), ref='6')": dummies(k, [4, 8]),
    "relevel(factor(k), ref=2)": dummies(k, [4, 8]),
    "relevel(factor(k), 8)": dummies(k, [4, 6]),
    "relevel(g, 'c')": dummies(g, "abd"),
    "C(relevel(g, 'c'), contr.treatment(4))": dummies(g, "abd"),
    "C(g, contr.treatment(4), ref='c')": dummies(g, "abd"),
    "C(k, contr.treatment(ref=6))": dummies(k, [4, 8]),
    "C(k, contr.treatment(n=3))": dummies(k, [6, 8]),
    "C(g, base=2)": dummies(g, "acd"),
    "C(g, contr.treatment(4, base=3))": dummies(g, "abd"),
    "C(g, Treatment(reference='b'))": dummies(g, "acd"),
    "C(g, contr.SAS)": dummies(g, "abc"),
    "C(k, Sum)": contrasts([[1, 0], [0, 1], [-1, -1]]),
    "C(factor(k), sum)": contrasts([[1, 0], [0, 1], [-1, -1]]),
    "C(k, Sum(omit=4))": contrasts([[-1, -1], [1, 0], [0, 1]]),
    "C(k, contr.helmert)": contrasts([[-1, -1], [1, -1], [0, 2]]),
    "ordered(k)": contrasts([[-1, 1], [0, -2], [1, 1]]) / np.sqrt([2, 6]),
    "ifelse(x > 0, sqrt(x), z)": np.where(x > 0, np.sqrt(abs(x)), z),
    "np.where(g == 'a', 1, 0)": g == "a",
    "ifelse(x > 1, 'high', ifelse(x > 0, 'mid', 'low'))": np.c_[x <= 0, (x > 0) & (x <= 1)],
    "pmin(x, 0) + pmax(x, z - 5, 0)": np.c_[np.minimum(x, 0), np.max([x, z - 5, 0 * x], axis=0)],
    "np.clip(x, -1, None)": np.clip(x, -1, None),
    "log(z, 2) + log(z + 1, base=3)": np.c_[np.log2(z), np.log(z + 1) / np.log(3)],
    "log (z)": np.log(z),
    "sin(2 * pi * z) + cos(np.pi * z)": np.c_[np.sin(2 * np.pi * z), np.cos(np.pi * z)],
    "I(g %in% c('a', 'c'))": np.isin(g, ["a", "c"]),
    "(k %in% 5:7)": k == 6,
    "I(!g %in% 'a')": g != "a",
    "I(k not in [4]) + g.isin(['b'])": np.c_[k != 4, g == "b"],
    "I(x > 0 & z < 5)": (x > 0) & (z < 5),
    "I(x > 1 | g == 'a' & !(z > 3))": (x > 1) | (g == "a") & (z <= 3),
    "I(x > 0 && treated)": (x > 0) & (D.treated == 1),
    "z + (x > 0)": np.c_[z, x > 0],
    "I(k %% 4L) + I(z %/% 2)": np.c_[k % 4, z // 2],
    "I((x > 0) == TRUE)": x > 0,
    "as.numeric(x > 0) + as.integer(z)": np.c_[x > 0, np.trunc(z)],
    "ceiling(z) + round(x, 1)": np.c_[np.ceil(z), x.round(1)],
    "I((x - mean(x)) / sd(x))": (x - x.mean()) / x.std(ddof=1),
    "I(z > median(z)) + I(x / max(x))": np.c_[z > np.median(z), x / x.max()],
    "standardize(x)": (x - x.mean()) / x.std(),
    "plogis(x) + qlogis(z / 10)": np.c_[1 / (1 + np.exp(-x)), np.log(z / (10 - z))],
    "cut(z, quantile(z), include.lowest=TRUE)": dummies(pd.qcut(z, 4, labels=False), [1, 2, 3]),
    "stats::poly(x, 2, raw=T)": np.c_[x, x * x],
    "cut(k, seq(4, 8, by=2), include.lowest=TRUE, labels=c('lo', 'hi'))": k > 6,
}


@pytest.mark.parametrize("terms", COLUMNS)
def test_terms_are_the_columns_that_r_makes(terms):
    fit = gr.ols(f"y ~ {terms}", D)
    expected = gr.ols(np.asarray(COLUMNS[terms], dtype=float), D.y)
    assert_allclose(fit.coef, expected.coef, 1e-9)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(D[:7]), expected.fitted[:7], 1e-9)


def test_they_run_on_every_backend(xp):
    formula = (
        "y ~ ordered(k) * x + ifelse(z > 4 & g %in% c('a', 'b'), log(z, 3), plogis(x)) + "
        "ifelse(x > 0, 'up', 'down') + cut(period, c(0, 2, 4), include.lowest=T) + I(z > median(z))"
    )
    assert_allclose(xp.host(gr.ols(formula, on_backend(D, xp)).coef), gr.ols(formula, D).coef, 1e-9)


def test_names_keep_the_spelling():
    fit = gr.ols("y ~ I(x>0&!k%in%c(4,6)) + as.factor(k) + ordered(g) + I(z%in%-1:3|x>1)", D)
    assert fit.names[1:] == [
        "I(x > 0 & (!k %in% c(4, 6)))", "as.factor(k)[T.6]", "as.factor(k)[T.8]", "ordered(g)[.L]",
        "ordered(g)[.Q]", "ordered(g)[.C]", "I(z %in% -1:3 | x > 1)",
    ]  # fmt: skip
    assert gr.ols("y ~ factor(k, labels=c('s', 'm', 'l'))", D).names[1].endswith("[T.m]")


def test_marginal_effects_differentiate_them():
    fit = gr.ols("y ~ ifelse(g == 'a', log(z, 3), plogis(z)) + I((z - mean(z))^2)", D)
    up, down = (fit.predict(D.assign(z=z + step)) for step in (1e-5, -1e-5))
    assert_allclose(fit.marginal_effects().loc["z"].iloc[0], np.mean(up - down) / 2e-5, 1e-6)


def test_a_column_called_pi_is_the_column():
    assert_allclose(gr.ols("y ~ log(pi)", D.assign(pi=z)).coef, gr.ols("y ~ log(z)", D).coef)


def test_spline_bounds_in_r_spelling():
    texts = "knots=4, Boundary.knots=c(0, 10)", "knots=[4], lower_bound=0, upper_bound=10"
    assert_allclose(*(gr.ols(f"y ~ splines::ns(z, {text})", D).coef for text in texts))


def test_a_factor_may_be_a_response_of_two_classes():
    fit = gr.logit("factor(treated) ~ x", D)
    assert fit.event == 1
    assert gr.logit("relevel(factor(treated), '1') ~ x", D).event == 0
    assert_allclose(fit.coef, gr.logit("treated ~ x", D).coef)


@pytest.mark.parametrize("coding", ["poly", "helmert"])
def test_tests_and_accumulators_do_not_depend_on_the_coding(coding):
    formula = f"y ~ C(k, contr.{coding}, levels=[4, 6, 8]) * g"
    fit = gr.ols(formula, D)
    assert_allclose(fit.anova(3), gr.ols("y ~ C(k) * g", D).anova(3), 1e-9)
    chunks = gr.Accumulator(formula).update(D[g > "b"]).update(D[g <= "b"])
    assert_allclose(chunks.fit().coef, fit.coef, 1e-8)


def test_an_event_study_leaves_out_its_reference_period(tmp_path):
    fit = gr.ols("y ~ C(period) + treated:C(period, ref=3)", D)
    assert fit.names[5:] == [f"treated:C(period, ref=3)[T.{t}]" for t in (0, 1, 2, 4)]
    leads = dummies(D.period, [0, 1, 2, 4]) * D.treated.to_numpy()[:, None]
    assert_allclose(fit.coef, gr.ols(np.c_[dummies(D.period, [1, 2, 3, 4]), leads], D.y).coef)
    fit.save(tmp_path / "fit")
    assert_allclose(gr.load(tmp_path / "fit").predict(D), fit.fitted)


def test_nesting_and_other_spellings_keep_a_slope_for_every_level():
    for terms in "C(g, ref='b') / x", "g + x:relevel(g, 'b')", "g + x:C(g, Treatment('b'))":
        assert_allclose(gr.ols(f"y ~ {terms}", D).rss, gr.ols("y ~ g * x", D).rss)
    cells = gr.ols("y ~ C(treated):C(period, ref=3)", D)
    assert not [name for name in cells.names if name.endswith("ref=3)[3]")]
    assert_allclose(cells.rss, gr.ols("y ~ C(period) * treated", D).rss)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + (1 | g)", "random effects"),
        ("d$x", r"not d\$x"),
        ("interaction(g)", "two or more factors"),
        ("facter(k)", r"Did you mean factor\(\)"),
        ("besselJ(x)", r"may call\. Make that column first\.$"),
        ("I(2 * k %% 3)", "brackets"),
        ("ifelse(x > 0, 'a', 1)", "all numbers"),
        ("log(ifelse(x > 0, 'a', 'b'))", "by itself"),
        ("log(factor(k))", "by itself"),
        ("relevel(factor(period), ref=3)", "position, but it is a level too"),
        ("factor(k, labels=c('a', 'b'))", "3 levels to label"),
        ("I(k %in% 1:100000)", "10,000"),
        ("C(g, contr.poly, ref='a')", "reference"),
        ("C(k / 2, contr.treatment(n=3))", "it is a level too"),
        ("C(relevel(g, 'c'), contr.treatment(3))", "have 4 levels"),
        ("C(relevel(g, 'c'), contr.sum)", "order of all the levels"),
        ("C(relevel(g, 'd'), contr.SAS)", "order of all the levels"),
        ("C(relevel(g, 'c'), contr.treatment(4, base=2))", "order of all the levels"),
    ],
)
def test_what_is_unsupported_is_said_in_a_sentence(terms, message):
    with pytest.raises((gr.FormulaError, gr.DataError), match=message):
        gr.ols(f"y ~ {terms}", D)


def test_only_some_fitters_absorb_effects():
    with pytest.raises(gr.FormulaError, match="Only ols, glm and iv absorb"):
        gr.ridge("y ~ x | g", D)


def test_dates_compare_with_as_date_and_summaries_take_na_rm():
    d = {"day": np.arange("2020-01-01", "2020-01-07", dtype="M8[D]"), "y": [1, 2, 3, 7, 8, 12]}
    assert np.allclose(gr.ols("y ~ I(day >= as.Date('2020-01-04'))", d).coef, [2, 7])
    assert np.isclose(gr.ols("y ~ I(day - mean(day, na.rm=TRUE))", d).coef[0], 5.5)
    for right, reason in ("day > '2020-01-04'", "as.Date"), ("max(day, TRUE)", "pmax"):
        with pytest.raises(gr.FormulaError, match=reason):
            gr.ols(f"y ~ I({right})", d)
