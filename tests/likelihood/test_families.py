"""Families with a dispersion, against R.

R's numbers are from this script, and from the same with `Gamma("log")` for `I(y + 1)`:

    i <- 1:40
    d <- data.frame(x = (i * 7) %% 11 / 5, g = letters[i %% 3 + 1], w = i %% 4 + 1, o = i %% 5 / 10)
    d$y <- (i * i * 13) %% 17 * (1 + i %% 3)
    f <- glm(y ~ x + g, quasipoisson, d, weights = w, offset = o, epsilon = 1e-15, maxit = 99)
    for (again in 1:20) f <- update(f, start = coef(f))
    summary(f); drop1(f, test = "Chisq"); anova(f, test = "F")
    rstandard(f); rstudent(f); cooks.distance(f); dffits(f)
"""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend

import gpureg as gr


def fit_of(family, xp=None, response="y", **options):
    i = np.arange(1, 41)
    d = pd.DataFrame({"x": i * 7 % 11 / 5, "g": np.array(list("abc"))[i % 3], "w": i % 4 + 1})
    d = d.assign(o=i % 5 / 10, y=i * i * 13 % 17 * (1 + i % 3))
    data = d if xp is None else on_backend(d, xp)
    return gr.glm(f"{response} ~ x + g", data, family=family, weights="w", offset="o", **options)


def test_quasi_poisson_has_the_errors_and_tests_of_r(xp):
    fit = fit_of("quasipoisson", xp)
    se = [0.394399561132, 0.194812856071, 0.368398983049, 0.345358183761]
    p = [0.001106381996290, 0.101140155447546, 0.035726368310381, 0.000699916699675]
    assert_close([xp.host(fit.se), xp.host(fit.pvalues)], [se, p], 1e-8)
    assert_close(fit.anova(1).p[:2], [0.29916374586893, 0.00125167170161], 1e-8)
    assert math.isnan(fit.aic)
    assert "22.94" in str(fit.summary())


def test_quasi_poisson_has_the_influence_of_r():
    found = fit_of("quasipoisson").influence()
    assert_close(found.rstandard[:2], [0.715286441553, -1.927299571754], 1e-8)
    assert_close(found.rstudent[:2], [0.653436238745, -1.784095800408], 1e-8)
    assert_close(found.cooks_distance[:2], [0.0110260551204, 0.0674736038270], 1e-8)
    assert_close(found.dffits[:2], [0.174241249091, -0.617075160474], 1e-8)


@pytest.mark.parametrize("options", [{"cov": "HC3"}, {"cov": "HAC"}, {"cluster": "o"}])
def test_a_robust_covariance_does_not_depend_on_the_dispersion(options):
    assert_close(fit_of("quasipoisson", **options).se, fit_of("poisson", **options).se, 1e-10)


def test_the_dispersion_is_saved():
    fit = fit_of("quasipoisson")
    assert_close(pickle.loads(pickle.dumps(fit)).se, fit.se, 1e-14)


def test_firth_needs_a_known_dispersion():
    with pytest.raises(gr.DataError, match="dispersion is known"):
        fit_of("quasipoisson", firth=True)


def test_gamma_has_the_errors_and_deviances_of_r(xp):
    fit = fit_of("gamma", xp, "I(y + 1)", link="log")
    coef = [1.604424306091, 0.275888149811, 0.741847875581, 1.233297626605]
    se = [0.268488413266, 0.169882098259, 0.261753804923, 0.263913920831]
    assert_close([xp.host(fit.coef), xp.host(fit.se)], [coef, se], 1e-7)
    assert_close([fit.deviance, fit.null_deviance], [72.9232223500, 97.9383821987], 1e-9)


@pytest.mark.filterwarnings("ignore:No estimate")
@pytest.mark.parametrize("seed", [13, 26, 43, 50, 53])
def test_an_aliased_column_leaves_theta_as_it_is(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=100)
    y = rng.negative_binomial(1, 1 / (1 + np.exp(0.5 + x)))
    alone, twice = (gr.glm(X, y, family="negative_binomial") for X in (x, np.c_[x, 2 * x]))
    assert_close(twice.theta, alone.theta, 1e-7)
