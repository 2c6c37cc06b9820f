"""A multinomial logit's marginal effects, against differences of its probabilities."""

from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import on_backend
from numpy.testing import assert_allclose
from scipy.special import softmax

import gpureg as gr

D = pd.read_csv(Path(__file__).with_name("multinom") / "rows.csv")
D = D.assign(c=np.arange(150) % 25, u=np.cos(np.arange(150)), o=np.sin(np.arange(150)) / 3)
LEVELS = sorted(set(D.g))
FORMULA = "y ~ x * g + log(z) + u + offset(o)"


def by_differences(coef, d):
    def mean(d):
        dummies = np.array([d.g == level for level in LEVELS[1:]]).T
        X = np.c_[np.ones(150), d.x, dummies, np.log(d.z), d.u, dummies * d.x.to_numpy()[:, None]]
        odds = X @ coef.reshape(3, -1).T + d.o.to_numpy()[:, None]
        return np.average(softmax(np.c_[np.zeros(150), odds], axis=1), 0, d.w)

    def slope(name):
        up, down = (mean(d.assign(**{name: d[name] + step})) for step in (1e-5, -1e-5))
        return (up - down) / 2e-5

    changes = [mean(d.assign(g=level)) - mean(d.assign(g=LEVELS[0])) for level in LEVELS[1:]]
    return np.array([slope("x"), *changes, slope("z"), slope("u")]).T.ravel()


@pytest.mark.parametrize(("options", "at"), [({}, {}), ({"cluster": "c"}, {"u": 0.7})])
def test_effects_and_errors_are_those_of_differences(options, at, xp):
    fit = gr.multinomial(FORMULA, on_backend(D, xp), weights="w", **options)
    found, coef, d = fit.marginal_effects(at=at), xp.host(fit.coef).T.ravel(), D.assign(**at)
    assert found.index[0] == ("bike", "x")
    assert_allclose(found.effect, by_differences(coef, d), 1e-6, 1e-9)
    steps = 1e-4 * np.eye(len(coef))
    jacobian = np.array([by_differences(coef + s, d) - by_differences(coef - s, d) for s in steps])
    variances = np.diag(jacobian.T @ xp.host(fit.vcov) @ jacobian) / 4e-8
    assert_allclose(found.se, np.sqrt(variances), 1e-4)


def test_a_matrix_with_a_large_mean_and_partitions_agree_with_a_frame(xp):
    known = gr.multinomial("y ~ x + u", D).marginal_effects(at={"u": [0, 1]})
    fit = gr.multinomial(xp(D[["x", "u"]].to_numpy() + np.array([1e6, 0])), D.y.to_numpy())
    assert_allclose(fit.marginal_effects(at={"x2": [0, 1]}), known, 1e-6)
    lazy = gr.multinomial("y ~ x + u", dd.from_pandas(D, 2))
    assert_allclose(lazy.marginal_effects(at={"u": [0, 1]}), known, 1e-6)


def test_two_classes_give_the_effects_of_logit():
    d = D.assign(y=D.y == "car", x=D.x + 5)
    fit, known = (f("y ~ x * g", d, cov="CR3", cluster="c") for f in (gr.multinomial, gr.logit))
    assert_allclose(fit.marginal_effects().loc[True], known.marginal_effects(), 1e-6)


@pytest.mark.filterwarnings("ignore")
def test_what_aliasing_or_separation_leaves_open_is_nan():
    d = D.assign(twice=2 * D.u, never=(D.y != "car") & (D.c < 5))
    effects = gr.multinomial("y ~ x + u + twice + never", d).marginal_effects().loc["bus"]
    assert effects.effect.isna().tolist() == effects.se.isna().tolist() == [False, True, True, True]


def test_coefficients_are_drawn_for_each_class():
    fit = gr.multinomial("y ~ x + g", D)
    assert len(fit.plot_coef().axes[0].get_yticks()) == 9
    axes = fit.plot_coef("x", scale="ratio").axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["bus:x", "car:x", "walk:x"]
    assert_allclose(axes.lines[-1].get_xdata(), np.exp(fit.coef[1]))


@pytest.mark.parametrize(("written", "offset"), [(" + offset(log(z))", None), ("", "log(z)")])
def test_an_offset_moves_with_its_input(written, offset, xp):
    fit = gr.multinomial(f"y ~ x + z{written}", on_backend(D, xp), weights="w", offset=offset)

    def slopes(coef):
        def mean(z):
            odds = np.c_[np.ones(150), D.x, z] @ coef.reshape(3, -1).T + np.log(z)[:, None]
            return np.average(softmax(np.c_[np.zeros(150), odds], axis=1), 0, D.w)

        return (mean(D.z.to_numpy() + 1e-5) - mean(D.z.to_numpy() - 1e-5)) / 2e-5

    found, coef = fit.marginal_effects().xs("z", level=1), xp.host(fit.coef).T.ravel()
    assert_allclose(found.effect, slopes(coef), 1e-6, 1e-9)
    jacobian = np.array([slopes(coef + s) - slopes(coef - s) for s in 1e-4 * np.eye(9)]) / 2e-4
    assert_allclose(found.se, np.sqrt(np.diag(jacobian.T @ xp.host(fit.vcov) @ jacobian)), 1e-4)
