"""Separation, against linear programming, and the fit in its limit."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend
from scipy import linalg, optimize, special

import gpureg as gr
from gpureg.likelihood import control

pytestmark = pytest.mark.filterwarnings("ignore:Separation:gpureg.FitWarning")


def separated_rows(Z, side):
    """Flag the rows that some direction improves while it harms none, by a linear program."""
    sided, width = side != 0, Z.shape[1]
    count, flags = sided.sum(), sided.copy()
    if count:
        best = optimize.linprog(
            np.r_[np.zeros(width), -np.ones(count)],
            np.c_[-(Z * side[:, None])[sided], np.eye(count)],
            np.zeros(count),
            np.c_[Z, np.zeros((len(Z), count))][~sided],
            np.zeros(len(Z) - count),
            [(None, None)] * width + [(0, 1)] * count,
        )
        flags[sided] = best.x[width:] > 0.5
    return flags


def planted(rng, kind):
    """Return a design of full rank with its ones, and a response that is often separated."""
    n, width = rng.choice([12, 30, 100]), rng.integers(1, 5)
    X = [
        rng.integers(-2, 3, (n, width)),
        rng.standard_t(2, (n, width)),
        np.maximum(rng.normal(size=(n, width)), 0),
        np.c_[rng.normal(size=n), np.eye(width + 1)[rng.integers(0, width + 1, n), 1:]],
    ][rng.integers(4)]
    Z = np.c_[np.ones(n), X]
    linear = Z @ rng.normal(size=Z.shape[1])
    if kind == "counts":
        y = rng.poisson(rng.choice([0.3, 3, 1e4, 1e14]) * np.exp(np.clip(linear, -8, 2))) * 1.0
    else:
        trials = 1 if kind == "labels" else 3
        y = rng.binomial(trials, special.expit(linear * rng.choice([1, 3, 10]))) / trials
    if rng.random() < 0.5:
        along = Z @ (rng.integers(-1, 2, Z.shape[1]) * (rng.random(Z.shape[1]) < 0.5))
        along = along - along.max() * (kind == "counts")
        y = np.where(along < 0, 0, np.where(along > 0, 1, y))
    usable = np.ptp(y) and np.linalg.matrix_rank(Z) == Z.shape[1]
    return (Z, y) if usable else planted(rng, kind)


@pytest.mark.parametrize("kind", ["labels", "proportions", "counts"])
def test_the_separated_columns_are_those_of_linear_programming(kind):
    n_separated, n_problems = 0, 150
    for seed in range(n_problems):
        rng = np.random.default_rng(seed)
        Z, y = planted(rng, kind)
        flags = separated_rows(Z, (kind != "counts") * (y == 1) - 1.0 * (y == 0))
        null = np.eye(Z.shape[1]) if flags.all() else linalg.null_space(Z[~flags])
        X = Z[:, 1:] * 10.0 ** rng.integers(-6, 7, Z.shape[1] - 1)
        weights = 10.0 ** (rng.integers(-20, 21) + rng.uniform(-1, 1, len(y)))
        fit = gr.glm(X, y, family="poisson" if kind == "counts" else "binomial", weights=weights)
        unbounded = np.abs(null).sum(axis=1) > 1e-9
        assert np.isin(fit.names, fit.separated).tolist() == unbounded.tolist(), seed
        assert np.isnan(fit.se).tolist() == unbounded.tolist(), seed
        assert_close(fit.fitted[flags], y[flags], 0, 1e-15)
        scores = weights * fit.residuals
        assert (np.abs(scores @ Z) <= 1e-9 * (weights * (y + 1)) @ np.abs(Z)).all(), seed
        n_separated += flags.any()
    assert 0.15 < n_separated / n_problems < 0.85


@pytest.mark.parametrize("scale", [1e-20, 1, 1e4, 1e12])
@pytest.mark.parametrize("baseline", [False, True])
def test_a_group_of_zeros_at_any_scale(scale, baseline, xp, rng):
    x, closed = rng.normal(size=300), np.arange(300) % 15 == 3
    y = rng.poisson(max(scale, 2) * np.exp(0.3 * x)) * min(scale, 1) * ~closed
    fit = gr.glm(xp(np.c_[x, closed ^ baseline]), xp(y), family="poisson")
    rest = gr.glm(x[~closed], y[~closed], family="poisson")
    assert fit.separated == ["Intercept"] * baseline + ["x2"]
    assert_close(
        [xp.host(fit.coef)[1], xp.host(fit.se)[1], fit.deviance, fit.anova().chi2["x1"]],
        [rest.coef[1], rest.se[1], rest.deviance, rest.anova().chi2["x1"]],
        1e-7,
    )
    assert np.isnan(xp.host(fit.with_cov("HC1").pvalues)).tolist() == [baseline, False, True]


@pytest.mark.parametrize("scale", [1e4, 1e14])
def test_one_count_in_the_group_is_enough(scale, rng):
    closed = np.arange(300) < 20
    y = np.r_[1, np.zeros(19), rng.poisson(scale, 280)]
    fit = gr.glm(~closed, y, family="poisson")
    assert not fit.separated
    assert_close([fit.coef[0], fit.se[0]], [np.log(1 / 20), 1], 1e-6)


@pytest.mark.parametrize("right", ["x + C(g)", "0 + C(g) + x", "x + I(g == 12)"])
def test_a_level_of_events_among_rare_events(right, rng):
    """The first step sends that level so far that its rows have no weight left."""
    d = pd.DataFrame({"x": rng.normal(size=6000), "g": np.r_[12, 12, np.arange(5998) % 12]})
    d["y"] = (d.g == 12) | (d.index % 491 == 5)
    (name,) = gr.logit(f"y ~ {right}", d).separated
    assert "12" in name


@pytest.mark.parametrize("shift", [-300, -30, 60])
def test_an_offset_hides_nothing(shift, rng):
    x, closed = rng.normal(size=200), np.arange(200) < 10
    y = (rng.random(200) < special.expit(x)) & ~closed
    assert gr.logit(np.c_[x, closed], y, offset=shift * closed).separated == ["x2"]


def test_a_combination_separates_beside_an_aliased_column(xp, rng, small_blocks):
    d = pd.DataFrame({name: rng.integers(0, 10, 400) / 10 for name in "abx"})
    total = np.round(10 * (d.a + d.b))
    d = d.assign(y=np.where(total == 9, rng.random(400) < 0.5, total > 9), twice=2 * d.a)
    d.loc[::37, "x"] = np.nan
    with pytest.warns(gr.FitWarning, match="aliased"):
        fit = gr.logit("y ~ x + a + b + twice", on_backend(d, xp))
    rest = gr.logit("y ~ x + a", d[total == 9])
    assert (fit.separated, fit.aliased) == (["Intercept", "a", "b"], ["twice"])
    assert_close([xp.host(fit.coef)[1], xp.host(fit.se)[1]], [rest.coef[1], rest.se[1]], 1e-8)
    assert_close(fit.test("a - b").statistic, rest.tvalues[2] ** 2, 1e-8)


def test_steps_with_an_old_hessian_hide_nothing(rng, monkeypatch):
    monkeypatch.setattr(control, "pays", lambda design: True)
    X = np.c_[np.arange(3000) < 1, rng.normal(size=(3000, 2))]
    assert gr.logit(X, (rng.random(3000) < special.expit(X[:, 1])) | (X[:, 0] > 0)).separated == [
        "x1"
    ]


@pytest.mark.parametrize("gap", [1e-3, 1e-10])
def test_the_narrowest_overlap_decides(gap, rng):
    x = np.r_[gap, -gap, rng.normal(size=200)]
    assert gr.logit(x, x > 0).separated
    assert not gr.logit(x, (x > 0) ^ (np.arange(202) < 2)).separated


@pytest.mark.parametrize("far", [1e9, 1e15, 1e25])
def test_a_far_row_on_its_own_side_changes_nothing(far, rng):
    x = np.r_[far, rng.normal(size=200)]
    y = rng.random(201) < special.expit(x)
    fit, rest = gr.logit(x, y), gr.logit(x[1:], y[1:])
    assert_close([fit.coef, fit.se], [rest.coef, rest.se], 1e-8)


def test_partitions_give_the_same_limit(rng):
    dd = pytest.importorskip("dask.dataframe")
    d = pd.DataFrame({"x": rng.normal(size=90), "g": np.repeat(list("abc"), 30)})
    d["k"] = rng.poisson(1e5, 90) * (d.g != "b")
    fits = [gr.glm("k ~ x + g", each, family="poisson") for each in (d, dd.from_pandas(d, 3))]
    assert fits[1].separated == ["g[T.b]"]
    assert_close(*([fit.coef, fit.se] for fit in fits), 1e-8)
    assert_close(*(fit.marginal_effects() for fit in fits), 1e-7)


@pytest.mark.parametrize("scale", [1, 1e9])
@pytest.mark.parametrize("seed", range(5))
def test_the_analysis_of_deviance_is_that_of_the_smaller_fits(seed, scale):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"x": rng.normal(size=90), "g": list("abc") * 30, "s": list("pq") * 45})
    d["k"] = rng.poisson(scale, 90) * (d.g != "a")

    def fit(right):
        return gr.glm(f"k ~ {right}", d, family="poisson")

    pairs = ("g * s", "x + g * s"), ("x + s", "x + g + s"), ("x + g", "x + g + s")
    drops = [fit(small).deviance - fit(large).deviance for small, large in pairs]
    assert_close(fit("x + g * s").anova().chi2[:3], drops, 1e-9, 1e-6)


def test_the_limit_does_not_depend_on_which_level_is_the_baseline(rng):
    """One fold holds the only event of a level, so the fit to the other folds is separated."""
    x, level = rng.normal(size=90), np.arange(90) // 30
    y = np.where(level == 2, np.arange(90) == 70, rng.random(90) < 0.1 + 0.3 * level)
    errors = [
        gr.logit("y ~ x + g", {"x": x, "y": y, "g": np.array(list(names))[level]}).cross_validate(
            np.arange(90) % 3
        )
        for names in ("abc", "bca", "bac")
    ]
    assert_close(errors[1:], [errors[0]] * 2, 1e-8)
