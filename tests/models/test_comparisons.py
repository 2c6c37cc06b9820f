"""Tests between fits, and event studies, beside absorbed effects."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers import on_backend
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


@pytest.mark.parametrize("kept", [lambda fit: fit, copy.deepcopy])
def test_fits_of_different_events_are_not_nested(panel, kept):
    d = panel.assign(y=panel.y > 4)
    small = gr.glm("y ~ x", d, link="cloglog", event=False)
    with pytest.raises(gr.DataError, match=r"different rows, responses|cannot be checked"):
        gr.anova(kept(small), kept(gr.glm("y ~ x + e", d, link="cloglog")))


@pytest.mark.parametrize(("family", "unit"), [("gaussian", 1e-7), ("inverse_gaussian", 1e12)])
def test_nesting_is_judged_in_any_unit(panel, family, unit):
    def table(unit, *rights):
        d = panel.assign(y=(panel.y + 1) * unit)
        return gr.anova(*(gr.glm(f"y ~ {right}", d, family=family, link="log") for right in rights))

    assert_allclose(table(unit, "x", "x + e").F, table(1, "x", "x + e").F, 1e-6)
    with pytest.raises(gr.DataError, match="not nested"):
        table(unit, "t", "x + e")


@pytest.mark.filterwarnings("ignore:Separation", "ignore:The maximum is at the edge")
@pytest.mark.parametrize(
    ("left", "options"),
    [("I(y * treated)", {"family": "poisson", "link": "identity"}), ("treated", {})],
)
def test_nesting_is_judged_at_an_edge_and_under_separation(panel, left, options, xp):
    d = panel.assign(x=panel.x.where(panel.index != 3), w=1.0 * (panel.index != 7))
    small, large, other = (
        gr.glm(f"{left} ~ {right}", on_backend(d, xp), weights="w", **options)
        for right in ("x", "x + arm + t", "x:e")
    )
    assert_allclose(gr.anova(small, large).chi2[1], small.deviance - large.deviance)
    with pytest.raises(gr.DataError, match="not nested"):
        gr.anova(other, large)
