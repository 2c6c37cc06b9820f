"""Absorbed effects and instruments against fixest, AER, sandwich and clubSandwich."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend
from panels import REFERENCE, quietly

import gpureg as gr

EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
DATA = pd.read_csv(REFERENCE / "panel.csv")
CASES = EXPECTED["fixest"]


def check_fixest(case, data, host):
    options = {name: case[name] for name in ("family", "link") if case[name]}
    options |= {"cluster": case["cluster"] or None, "weights": "w" if case["weighted"] else None}
    fit = quietly(getattr(gr, case["fitter"]), case["formula"], data, **options)
    order = [fit.names.index(name) for name in case["names"]]
    assert (fit.nobs, len(fit.names)) == (case["nobs"], len(order))
    assert_close(host(fit.coef)[order], case["coef"], 1e-6)
    assert_close(host(fit.se)[order], case["se"], 1e-6)
    if case["r2"]:
        assert_close([fit.rsquared, fit.rsquared_adj, fit.rsquared_within], case["r2"], 1e-6)
    if case["family"] in ("poisson", "binomial"):
        assert_close(fit.loglik, case["loglik"], 1e-8)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['formula']} {case['cluster']}")
def test_fixest(case):
    check_fixest(case, DATA, np.asarray)


@pytest.mark.parametrize("number", [2, 9, 12, 14, 16])
def test_fixest_on_each_backend(number, xp):
    check_fixest(CASES[number], on_backend(DATA, xp), xp.host)


@pytest.mark.parametrize("case", EXPECTED["aer"], ids=["plain", "weighted"])
def test_aer(case, xp):
    weights = "w" if case["weighted"] else None
    fit = gr.iv("y ~ x + sector | e1 + e2 ~ z1 + z2 + z3", on_backend(DATA, xp), weights=weights)
    assert fit.names == ["Intercept", "x", "sector[T.b]", "sector[T.c]", "e1", "e2"]
    assert_close(xp.host(fit.coef), case["coef"], 1e-9)
    assert_close([fit.rsquared, fit.rsquared_adj, fit.fvalue], [*case["r2"], case["wald"]], 1e-9)
    for name, options in {
        "classical": {},
        "HC1": {"cov": "HC1"},
        "cluster": {"cluster": "state"},
        "DK": {"cov": "DK", "time": "year", "lags": 1},
        "CR2": {"cov": "CR2", "cluster": "state"},
    }.items():
        robust = fit.with_cov(**options)
        assert_close(xp.host(robust.se), case[name], 1e-8)
    assert_close(robust.table()["df"], case["df"], 1e-8)
    tests = fit.iv_tests()
    assert list(tests.index) == ["first_stage[e1]", "first_stage[e2]", "wu_hausman", "sargan"]
    assert_close(tests.to_numpy(float), case["tests"], 1e-7)
    assert_close(fit.with_cov("HC1").iv_tests()["statistic"], case["robust_tests"], 1e-7)
    # AER's leverages ignore the weights.
    if not weights:
        assert_close(xp.host(fit.with_cov("HC3").se), case["HC3"], 1e-8)


def test_weighted_leverages_are_those_of_scaled_rows():
    scaled = DATA[["y", "x", "e1", "z1", "z2"]].assign(one=1).mul(DATA.w**0.5, axis=0)
    expected = gr.iv("y ~ 0 + one + x | e1 ~ z1 + z2", scaled, cov="HC3")
    assert_close(gr.iv("y ~ x | e1 ~ z1 + z2", DATA, weights="w", cov="HC3").se, expected.se, 1e-10)
