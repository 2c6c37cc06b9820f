"""Tests between fits, and event studies, beside absorbed effects."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpureg as gr


@pytest.fixture
def panel(rng):
    d = pd.DataFrame({"id": np.repeat(range(12), 5), "t": np.tile(range(5), 12)})
    d = d.assign(x=rng.normal(size=60), e=rng.normal(size=60), y=rng.poisson(5, 60))
    return d.assign(arm=np.where(d.id < 6, "control", "treated"), treated=1.0 * (d.id >= 6))


@pytest.mark.parametrize("family", [None, "poisson"])
def test_anova_counts_absorbed_levels(panel, family):
    def table(*rights):
        fitter, options = (gr.glm, {"family": family}) if family else (gr.ols, {})
        return gr.anova(*(fitter(f"y ~ {right}", panel, **options) for right in rights))

    known = table("x", "x + C(id)", "x + e + C(id) + C(t)")
    assert_allclose(table("x", "x | id", "x + e | id + t"), known, 1e-7)
    with pytest.raises(gr.DataError, match="not nested"):
        table("x | t", "x + e | id")


@pytest.mark.filterwarnings("ignore:The instruments")
def test_anova_refuses_what_it_cannot_test(panel):
    with pytest.raises(gr.DataError, match="robust"):
        gr.anova(gr.ols("y ~ x | id", panel), gr.ols("y ~ x + e | id + t", panel, cov="HC1"))
    counts = {"data": panel, "family": "poisson"}
    with pytest.raises(gr.DataError, match="link"):
        gr.anova(gr.glm("y ~ x", link="sqrt", **counts), gr.glm("y ~ x + e", **counts))
    with pytest.raises(gr.DataError, match="Two-stage"):
        gr.anova(*(gr.iv(f"y ~ {right} | x ~ e", panel) for right in ("1", "t")))


def test_negative_binomial_fits_are_compared_by_their_likelihoods(panel, rng):
    panel["y"] = rng.poisson(np.exp(1 + panel.x) * rng.gamma(2, 0.5, 60))
    small, large = (gr.glm(f, panel, family="negative_binomial") for f in ("y ~ e", "y ~ e + x"))
    assert small.theta < 0.8 * large.theta
    assert_allclose(gr.anova(small, large).chi2[1], 2 * (large.loglik - small.loglik))


@pytest.mark.filterwarnings("ignore:No estimate")
def test_an_event_study_may_have_a_factor_for_its_groups(panel):
    known, fit = (gr.ols(f"y ~ {g}:C(t, ref=2) | id + t", panel) for g in ("treated", "arm"))
    assert fit.names[-4:] == [name.replace("treated", "arm[T.treated]") for name in known.names]
    assert_allclose(fit.coef[-4:], known.coef, 1e-9)
    for figure in fit.plot_coef(), fit.plot_coef("arm:C(t, ref=2)"):
        assert_allclose(figure.axes[0].lines[2].get_ydata(), np.insert(known.coef, 2, 0), 1e-9)


def test_compare_knows_an_effect_however_it_is_written(panel):
    rights = "x | arm:t", "x | t:arm", "x | t", "x + C(t)"
    lines = str(gr.compare([gr.ols(f"y ~ {right}", panel) for right in rights])).splitlines()
    assert [line.split() for line in lines if " effects " in line] == [
        ["arm:t", "effects", "Yes", "Yes", "No", "No"],
        ["t", "effects", "No", "No", "Yes", "Yes"],
    ]
