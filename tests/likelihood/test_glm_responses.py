"""Labels, proportions and counts as responses, and their deviances at any scale."""

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close, b, x
from scipy import stats
from scipy.special import expit

import gpureg as gr

DEAD = np.array([0, 1, 4, 3, 9, 10, 14, 12])
ANIMALS = np.array([10, 12, 15, 9, 16, 13, 15, 12])


def declared(container, values, order):
    codes = [order.index(value) for value in values]
    return {
        "categorical": lambda: pd.Categorical(values, order),
        "series": lambda: pd.Series(pd.Categorical(values, order, ordered=True)),
        "enum": lambda: pl.Series(values, dtype=pl.Enum(order)),
        "arrow": lambda: pa.DictionaryArray.from_arrays(codes, order, ordered=True),
    }[container]()


@pytest.mark.parametrize("container", ["categorical", "series", "enum", "arrow"])
@pytest.mark.parametrize("order", [["well", "ill"], ["ill", "well"], ["well", "unused", "ill"]])
def test_the_event_is_the_second_declared_label(container, order):
    y = declared(container, np.where(b, "ill", "well").tolist(), order)
    slope = gr.logit(x, b).coef[1] * (1 if order[-1] == "ill" else -1)
    for fit in gr.logit(x, y), gr.logit({"x": x}, y), gr.logit("y ~ x", {"x": x, "y": y}):
        assert fit.event == order[-1]
        assert_close(fit.coef[1], slope, 1e-12)
    assert gr.logit(x, y, event=order[0]).event == order[0]


@pytest.mark.parametrize("labels", [("b", "a"), ("a", "b"), (2, 1), (1, -1), (True, False)])
def test_without_a_declared_order_the_labels_are_sorted(labels):
    y = [labels[int(each)] for each in b]
    for each in y, np.array(y), pd.Series(y), pl.Series(y):
        assert (
            gr.logit(x, each).event == gr.logit("y ~ x", {"x": x, "y": each}).event == max(labels)
        )


def test_an_order_may_be_declared_for_numbers():
    y = pd.Series(pd.Categorical(b.astype(int), [1, 0]))
    assert gr.logit("y ~ x", pd.DataFrame({"x": x, "y": y})).event == gr.logit(x, y).event == 0


def test_the_classes_of_the_estimator_stay_sorted():
    pytest.importorskip("sklearn")
    from gpureg.sklearn import LogisticRegression

    y = declared("series", np.where(b, "ill", "well").tolist(), ["well", "ill"])
    model = LogisticRegression().fit(x[:, None], y)
    assert model.classes_.tolist() == ["ill", "well"]
    assert_close(model.predict_proba(x[:, None])[:, 0], gr.logit(x, b).fitted, 1e-10)


def test_the_event_may_be_an_element_of_the_response(xp):
    y = xp(b + 1)
    fit = gr.logit(xp(x), y, event=y[0])
    assert (fit.event, type(fit.event)) == (1, int)
    assert_close(xp.host(fit.coef), -gr.logit(x, b).coef, 1e-10)


def test_proportions_match_r(xp):
    """glm(dead / animals ~ x, binomial, weights = animals), restarted from its own estimates."""
    fit = gr.logit(xp(x), xp(DEAD / ANIMALS), weights=xp(ANIMALS))
    assert_close(
        [xp.host(fit.coef), xp.host(fit.se)],
        [[-3.453174016731084, 0.977470161188103], [0.701060736380283, 0.177840472124314]],
        1e-9,
    )
    assert_close(
        [fit.deviance, fit.null_deviance, fit.loglik, fit.aic, fit.bic],
        [2.45909735879906, 62.1830849546314, -8.91702069829012, 21.8340413965802, 21.9929244799399],
        1e-12,
    )
    influence = fit.influence()
    found = fit.deviance_residuals, fit.pearson_residuals, influence.cooks_distance
    assert_close(
        [xp.host(each)[:3] for each in found],
        [
            [-0.7893623945640099, 0.0736968561213069, 0.8003038866896093],
            [-0.562539198072916, 0.074514839930574, 0.841703033751907],
            [0.03171422784679089, 0.00125702879026915, 0.31051696644427818],
        ],
        1e-9,
    )


@pytest.mark.parametrize("firth", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_proportions_fit_as_their_trials_do(seed, firth, small_blocks):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"x": rng.normal(size=40), "n": rng.integers(0, 9, 40)})
    d = d.assign(k=rng.binomial(d.n, expit(d.x)), o=rng.normal(size=40))
    trials = d.loc[d.index.repeat(d.n)]
    trials["y"] = trials.groupby(level=0).cumcount() < trials.k
    d["share"] = (d.k / d.n).fillna(-7)
    fit = gr.logit("share ~ x", d, weights="n", offset="o", firth=firth)
    other = gr.logit("y ~ x", trials, offset="o", firth=firth)
    assert_close([fit.coef, fit.se], [other.coef, other.se], 1e-8)
    assert_close(fit.null_deviance - fit.deviance, other.null_deviance - other.deviance, 1e-8)
    assert_close(fit.loglik, stats.binom.logpmf(d.k, d.n, fit.fitted).sum(), 1e-8)
    assert_close(fit.marginal_effects(), other.marginal_effects(), 1e-6)


def test_two_proportions_are_no_labels(tmp_path):
    fit = gr.logit(b, np.where(b, 0.7, 0.2))
    assert_close(fit.fitted, np.where(b, 0.7, 0.2), 1e-12)
    assert fit.event is None
    assert "error_rate" not in fit.cross_validate("loo").index
    fit.save(tmp_path / "fit")
    assert str(gr.load(tmp_path / "fit")) == str(fit)
    assert "probability of" not in str(fit)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.where(b, 0.5, 2), {}, "also holds 2"),
        (np.where(b, 0.5, -1), {}, "also holds -1"),
        (np.where(b, 0.7, 0.2), {"event": 0.7}, "holds proportions"),
        (b, {"event": [0, 1]}, "event is"),
        (b, {"weights": 0 * b}, "[Nn]o .*rows"),
        (b, {"weights": np.full(8, 1e308)}, "too large"),
    ],
)
def test_what_is_neither_labels_nor_proportions(y, options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.logit(x, y, **options)


def test_a_proportion_in_a_dropped_row_does_not_count():
    fit = gr.logit("y ~ x", {"x": [*x, np.nan], "y": [*b, 0.5]})
    assert (fit.event, fit.loglik) == (1, pytest.approx(gr.logit(x, b).loglik))


@pytest.mark.parametrize("size", [3, 150, 1e6, 1e14])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_deviances_and_likelihoods_keep_their_digits(family, size, xp, rng):
    """One dummy makes the fitted values group means, which are exact in many digits."""
    group, n = np.arange(60) % 2, int(4 * size)
    counts = rng.poisson(size, 60) if family == "poisson" else rng.binomial(n, 0.25, 60)
    y, weights = (counts, None) if family == "poisson" else (counts / n, np.full(60, n))
    fit = gr.glm(xp(group), xp(y), family=family, weights=xp(weights))

    def loglik(part):
        part = [mpmath.mpf(int(k)) for k in part]
        mean = mpmath.fsum(part) / len(part)
        if family == "poisson":
            return sum(mpmath.log(mean**k) - mean - mpmath.loggamma(k + 1) for k in part)
        p = mean / n
        return sum(mpmath.log(mpmath.binomial(n, k) * p**k * (1 - p) ** (n - k)) for k in part)

    with mpmath.workdps(50):
        best, fitted = sum(loglik([k]) for k in counts), loglik(counts[::2]) + loglik(counts[1::2])
        exact = [fitted, 2 * (best - fitted), 2 * (best - loglik(counts))]
    # The rounding of one mean is that share of its standard deviation.
    assert_close([fit.loglik, fit.deviance, fit.null_deviance], exact, 1e-12 + 1e-15 * size**0.5)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_the_unit_of_the_weights_does_not_matter(family, intercept, unit, rng):
    X, weights = rng.normal(size=(200, 2)), rng.uniform(1, 2, 200)
    y = rng.random(200) < expit(2 * X[:, 0])
    plain, fit = (
        gr.glm(X, y, family=family, intercept=intercept, weights=weights * each)
        for each in (1, unit)
    )
    assert_close([fit.coef, fit.se * unit**0.5], [plain.coef, plain.se], 1e-9)
    assert_close(fit.anova().deviance / unit, plain.anova().deviance, 1e-9)
    assert_close(fit.null_deviance / unit, plain.null_deviance, 1e-12)


def test_one_label_may_have_nearly_all_the_weight():
    fit = gr.logit(np.empty((8, 0)), b, weights=np.where(b, 1e18, 1))
    assert_close([*fit.coef, fit.null_deviance], [np.log(1e18), 8 * (np.log(1e18) + 1)], 1e-12)


def test_the_order_of_rows_does_not_matter_to_a_start_from_a_sample(rng):
    X = np.c_[rng.normal(size=30_000), np.arange(30_000) % 3000 == 1]
    y = rng.random(30_000) < expit(X[:, 0] - 5 + 5 * X[:, 1])
    fit, order = gr.logit(X, y), np.argsort(y)
    for rows in order, np.roll(np.arange(30_000), -1):
        other = gr.logit(X[rows], y[rows])
        assert_close([other.coef, other.se], [fit.coef, fit.se], 1e-9)
