"""Every family and link against R's glm, glm.nb and statmod, from reference/families.R."""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend

import gpureg as gr

FOLDER = Path(__file__).with_name("reference")
TABLE = pd.read_csv(FOLDER / "families.csv")
CASES = json.loads((FOLDER / "families.json").read_text())
ROWS = "fitted", "residuals", "deviance_residuals", "pearson_residuals"


def name_of(case):
    return f"{case['family']}-{case['link']}-{case['formula'].split()[0].split('(')[0]}"


every_case = pytest.mark.parametrize("case", CASES, ids=name_of)
# Each traces other row functions into the CUDA kernels.
DISTINCT = (
    "binomial-probit-won", "binomial-cloglog-cbind", "negative_binomial-log-count",
    "gamma-inverse-size", "tweedie-log-claim", "gaussian-inverse-size",
)  # fmt: skip


def fit_of(case, data=TABLE, **options):
    chosen = {name: case[name] for name in ("family", "link", "power") if name in case}
    return gr.glm(case["formula"], data, weights="w", **chosen, **options)


def check_estimates(fit, case, host=np.asarray):
    for name in ("coef", "se"):
        assert_close(host(getattr(fit, name)), case[name], 1e-7)
    assert_close(host(fit.pvalues), case["pvalues"], 1e-6)
    for name in ("deviance", "null_deviance", "dispersion", "loglik", "aic", "theta", "theta_se"):
        if case.get(name) is not None:
            assert_close(getattr(fit, name), case[name], 1e-7 if name != "theta_se" else 1e-4)
    assert math.isnan(fit.aic) == (case["aic"] is None)


@every_case
def test_a_fit_is_that_of_r(case):
    fit = fit_of(case)
    check_estimates(fit, case)
    for name in ROWS:
        assert_close(getattr(fit, name)[:3], case[name], 1e-7)
    assert_close(fit.influence().hat[:3], case["hat"], 1e-7)
    assert_close(fit.with_cov("HC3").se, case["robust"], 1e-7)
    assert_close(fit.anova().deviance[:2], case["drops"], 1e-7)
    found = fit.predict_interval(TABLE[:3])
    assert_close([found.fit, found.se], [case["fitted"], case["linear_se"]], 1e-7)
    assert (found.lower < found.fit).all()
    assert (found.fit < found.upper).all()


@every_case
def test_profile_intervals_are_those_of_r(case):
    limits = fit_of(case).conf_int(method="profile")
    expected = np.array(case["profile"], dtype=float)
    assert np.isfinite(limits).all()
    assert_close(np.where(np.isnan(expected), np.nan, limits[1:3]), expected, 1e-6)
    if "confint" in case:
        # R interpolates between a few points of the profile.
        np.testing.assert_allclose(limits, case["confint"], atol=2e-4)


@pytest.mark.parametrize("case", [c for c in CASES if name_of(c) in DISTINCT], ids=name_of)
def test_on_every_backend(case, xp):
    fit = fit_of(case, on_backend(TABLE, xp))
    check_estimates(fit, case, xp.host)
    assert_close(xp.host(fit.pearson_residuals)[:3], case["pearson_residuals"], 1e-7)
    if case["link"] == "probit":
        assert_close(xp.host(fit.conf_int(method="profile"))[1:3], case["profile"], 1e-6)
        assert_close(xp.host(fit.with_cov("HC3").se), case["robust"], 1e-7)


@every_case
def test_a_saved_fit_is_the_same(case, tmp_path):
    fit = fit_of(case)
    fit.save(tmp_path / "fit.gpureg")
    for again in (gr.load(tmp_path / "fit.gpureg"), pickle.loads(pickle.dumps(fit))):
        check_estimates(again, case)
        assert_close(again.predict(TABLE[:3]), case["fitted"], 1e-7)
        assert str(again.summary()) == str(fit.summary())


@every_case
def test_frequencies_repeat_the_rows(case):
    counts = np.arange(len(TABLE)) % 3
    rows = np.repeat(np.arange(len(TABLE)), counts)
    fit, repeated = fit_of(case, frequencies=counts), fit_of(case, TABLE.iloc[rows])
    for name in ("coef", "se", "nobs", "deviance", "null_deviance", "dispersion", "loglik", "bic"):
        np.testing.assert_allclose(getattr(fit, name), getattr(repeated, name), rtol=1e-7)
    for name in ROWS:
        assert_close(getattr(fit, name)[rows], getattr(repeated, name), 1e-7)


@pytest.mark.parametrize("case", [c for c in CASES if name_of(c) in DISTINCT], ids=name_of)
def test_files_and_parts_give_the_same_fit(case):
    for data in (FOLDER / "families.csv", [TABLE[:40], TABLE[40:]]):
        check_estimates(fit_of(case, data), case)
