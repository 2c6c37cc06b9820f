"""Least squares against R, the textbook and NIST."""

import json
import warnings

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import (
    REFERENCE,
    assert_close,
    assert_printed,
    cases,
    formula_fit,
    matrices,
    on_backend,
    read_table,
)

import gpureg as gr

SCALARS = {
    "sigma": "rse",
    "r_squared": "rsquared",
    "adj_r_squared": "rsquared_adj",
    "f": "fvalue",
    "f_p": "f_pvalue",
    **{
        name: name
        for name in ("rss", "df_model", "df_resid", "rank", "nobs", "loglik", "aic", "bic")
    },
}


def lm_values(fit, host=np.asarray):
    limits = host(fit.conf_int())
    arrays = {"coef": fit.coef, "se": fit.se, "t": fit.tvalues, "p": fit.pvalues}
    return {
        **{name: host(values) for name, values in arrays.items()},
        **{name: getattr(fit, member) for name, member in SCALARS.items()},
        "ci_low": limits[:, 0],
        "ci_high": limits[:, 1],
    }


def predict_values(fit, new, case, host=np.asarray, **options):
    level = case["options"]["level"]
    mean = fit.predict_interval(new, level=level, **options)
    # R was left to assume a weight of 1 for each new row.
    single = fit.predict_interval(new, "prediction", level, weights=1, **options)
    assert_close(host(fit.predict(new, **options)), host(mean.fit), 1e-13)
    assert_close(host(single.se), host(mean.se), 0)
    arrays = (mean.fit, mean.se, mean.lower, mean.upper, single.lower, single.upper)
    names = ("fit", "se_fit", "ci_low", "ci_high", "pi_low", "pi_high")
    return dict(zip(names, map(host, arrays), strict=True))


def check_case(found, case):
    for name, expected in case["values"].items():
        if "r_call" not in case or "kind" in case["options"]:
            assert_printed(found[name], expected)
        elif not name.endswith("_with_offset"):
            assert_close(found[name], expected, 1e-9)


def array_values(case, xp):
    X, y, options, spec = matrices(case)
    for name in {"weights", "offset"} & set(options):
        options[name] = xp(options[name])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = gr.ols(xp(X), xp(y), **options)
    assert len(caught) == case["id"].startswith("aliased")
    assert fit.names == case["terms"]
    if "newdata" not in case["options"]:
        return lm_values(fit, xp.host)
    table = pd.DataFrame(case["options"]["newdata"])
    new = spec.get_model_matrix(table).to_numpy(float)[:, options["intercept"] :]
    offset = {"offset": xp(table[case["options"]["offset"]])} if "offset" in options else {}
    return predict_values(fit, xp(new), case, xp.host, **offset)


@cases("lm")
def test_lm_matches_r(case, xp):
    check_case(array_values(case, xp), case)


@cases("predict")
def test_predict_matches_r(case, xp):
    check_case(array_values(case, xp), case)


@cases("book", lambda case: case["options"]["kind"] in ("lm", "predict"))
def test_matches_the_book(case, xp):
    check_case(array_values(case, xp), case)


def table_values(case, data, host=np.asarray, new=None):
    beside = {
        name: case["options"][name] for name in ("weights", "offset") if name in case["options"]
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = gr.ols(case["formula"], data, **beside)
    assert len(caught) == case["id"].startswith("aliased")
    assert fit.names == case["terms"]
    if "newdata" not in case["options"]:
        return lm_values(fit, host)
    rows = case["options"]["newdata"]
    return predict_values(fit, new(pd.DataFrame(rows)) if new else rows, case, host)


def check_every_input(case, xp):
    table = read_table(case)
    check_case(
        table_values(case, on_backend(table, xp), xp.host, lambda rows: on_backend(rows, xp)), case
    )
    if xp.name == "numpy":
        path, arrow = REFERENCE / case["data"], pa.Table.from_pandas(table)
        for data in (path, str(path), table, arrow, pl.from_arrow(arrow), table.to_dict("list")):
            check_case(table_values(case, data), case)


@cases("lm")
def test_lm_from_formulas(case, xp):
    check_every_input(case, xp)


@cases("predict")
def test_predict_from_formulas(case, xp):
    check_every_input(case, xp)


@cases("book", lambda case: case["options"]["kind"] in ("lm", "predict"))
def test_the_book_from_formulas(case, xp):
    check_every_input(case, xp)


@cases("nist")
@pytest.mark.filterwarnings("ignore:The fit is exact")
def test_nist_from_formulas(case, xp):
    check_nist(formula_fit(case), case)
    check_nist(formula_fit(case, xp), case, xp.host)


def digits(found, certified):
    """Return the correct digits of the worst value. A certified zero is compared absolutely."""
    with mpmath.workdps(40):
        pairs = zip(found, map(mpmath.mpf, certified), strict=True)
        worst = max(
            abs(mpmath.mpf(float(value)) - true) / (abs(true) or 1) for value, true in pairs
        )
        return min(15.0, float(-mpmath.log10(worst))) if worst else 15.0


def nist_fit(case, xp):
    table, degree = read_table(case), case["options"]["degree"]
    X = table.drop(columns="y").to_numpy(float)
    X = X ** np.arange(1, degree + 1) if degree > 1 else X
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = gr.ols(xp(X), xp(table["y"]), intercept=case["options"]["intercept"])
    assert len(caught) == (case["values"]["f"] == "Infinity")
    return fit


def check_nist(fit, case, host=np.asarray):
    values, needed = case["values"], 7 if case["id"] == "Filip" else 12
    assert digits(host(fit.coef), values["coef"]) >= needed
    assert digits(host(fit.se), values["se"]) >= needed
    assert digits([fit.rse, fit.rsquared], [values["sigma"], values["r_squared"]]) >= needed


@cases("nist")
def test_nist_digits(case, xp):
    check_nist(nist_fit(case, xp), case, xp.host)


@cases("nist", lambda case: case["id"] == "Norris")
def test_nist_mean_digits(case, xp):
    every = json.loads((REFERENCE / "nist/certified.json").read_text())["cases"]
    found = [digits(xp.host(nist_fit(each, xp).coef), each["values"]["coef"]) for each in every]
    assert len(found) == 11
    assert np.mean(found) >= 13


@pytest.mark.parametrize("intercept", [True, False])
def test_matches_statsmodels(intercept, xp, rng):
    import statsmodels.api as sm

    X, weights = rng.normal(2, 3, size=(60, 4)), rng.uniform(0.1, 4, size=60)
    y, offset = X @ [1, 0, -2, 0.1] + rng.normal(size=60), rng.normal(size=60)
    fit = gr.ols(xp(X), xp(y + offset), weights=xp(weights), offset=xp(offset), intercept=intercept)
    other = sm.WLS(y, sm.add_constant(X) if intercept else X, weights).fit()
    assert_close(xp.host(fit.vcov), other.cov_params(), 1e-10)
    assert_close(xp.host(fit.conf_int(0.8)), other.conf_int(0.2), 1e-10)
    assert_close(xp.host(fit.residuals), other.resid, 0, 1e-12)
    assert_close(xp.host(fit.fitted), other.fittedvalues + offset, 0, 1e-12)
    assert_close(xp.host(fit.log10_pvalues), np.log10(other.pvalues), 1e-9)
    assert_close([fit.loglik, fit.fvalue], [other.llf, other.fvalue], 1e-11)
    assert_close(fit.rsquared_adj, other.rsquared_adj, 1e-12)
    single = fit.predict_interval(xp(X[:3]), "prediction", weights=xp(weights[:3]), offset=0)
    expected = other.get_prediction(other.model.exog[:3], weights=weights[:3]).conf_int(obs=True)
    assert_close(single.to_pandas()[["lower", "upper"]], expected, 1e-10)
