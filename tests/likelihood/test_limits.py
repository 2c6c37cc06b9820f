"""Maxima that are not ordinary: separated, at the edge of a link's range, or at infinite theta."""

import math
import pickle

import numpy as np
import pytest
from helpers import assert_close
from scipy import optimize, special, stats

import gpureg as gr
from gpureg.likelihood.families.names import family_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=60)
RARE = np.arange(60) < 6
BOTH = np.column_stack([X, RARE])
COUNTS = RNG.negative_binomial(2, 2 / (2 + np.exp(1 + X / 2))) * ~RARE
LABELS = (RNG.random(60) < 0.3) * ~RARE
CHI2 = stats.chi2.ppf(0.95, 1)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        *((LABELS, {"link": link}) for link in ("probit", "cloglog", "log")),
        *((LABELS | RARE, {"link": link}) for link in ("probit", "cloglog")),
        (COUNTS, {"family": "negative_binomial"}),
        (COUNTS, {"family": "quasipoisson"}),
        (COUNTS, {"family": "gaussian", "link": "log"}),
        *((COUNTS, {"family": "tweedie", "power": power}) for power in (1.2, 1.99)),
    ],
)
def test_separated_rows_leave_the_fit_of_the_others(y, options):
    with pytest.warns(gr.FitWarning, match="Separation.*x2"):
        fit = gr.glm(BOTH, y, **options)
    rest = gr.glm(X[~RARE], y[~RARE], **options)
    assert fit.separated == ["x2"]
    assert_close([*fit.coef[:2], fit.deviance], [*rest.coef, rest.deviance], 1e-7)
    assert_close(fit.se[:2] / fit.dispersion**0.5, rest.se / rest.dispersion**0.5, 1e-7)
    assert math.isnan(fit.se[2])


def test_events_alone_do_not_separate_under_the_log_link():
    with pytest.warns(gr.FitWarning, match="edge"):
        fit = gr.glm(RARE, LABELS | RARE, link="log")
    assert not fit.separated
    assert_close(fit.predict([0, 1]), [LABELS[~RARE].mean(), 1], 1e-7)


def test_a_mean_below_zero_is_refused_under_the_log_link():
    y = np.where(RARE, np.tile([1.0, -3.0], 30), COUNTS)
    with pytest.raises(gr.DataError, match=r"no maximum|did not converge"):
        gr.glm(BOTH, y, family="gaussian", link="log")


@pytest.mark.parametrize("link", ["identity", "sqrt"])
def test_a_maximum_at_the_edge_is_the_constrained_one(link, xp):
    x, y = np.arange(8.0), np.array([0, 0, 0, 0, 1, 4, 9, 20.0])
    with pytest.warns(gr.FitWarning, match="edge"):
        fit = gr.glm(xp(x), xp(y), family="poisson", link=link)
    # The first mean is 0, and then the score of the slope has a closed form.
    slope = y.sum() / x.sum() if link == "identity" else (y.sum() / (x @ x)) ** 0.5
    assert_close(xp.host(fit.coef), [0, slope], 1e-6, atol=1e-6)
    assert "edge" in str(pickle.loads(pickle.dumps(fit)).summary())


@pytest.mark.parametrize(
    ("family", "link"), [("gamma", "inverse"), ("gamma", "identity"), ("poisson", "sqrt")]
)
def test_a_start_is_found_where_the_constant_is_out_of_range(family, link):
    y, offset = COUNTS + 1.0, 20 * X
    design = np.column_stack([np.ones(60), X])
    fit = gr.glm(design, y, family=family, link=link, offset=offset, intercept=False)
    plain = gr.glm(X, y, family=family, link=link)
    assert_close([fit.coef + np.array([0, 20]), fit.se], [plain.coef, plain.se], 1e-7)


def test_a_model_with_no_mean_in_range_is_refused():
    with pytest.raises(gr.DataError, match="No coefficients keep the mean"):
        gr.glm(X, COUNTS + 1.0, family="gamma", intercept=False)


@pytest.mark.parametrize("link", ["log", "identity", "inverse", "inverse_squared"])
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_units_of_the_response_do_not_matter(link, unit):
    fits = [
        gr.glm(X, scale * (COUNTS + 5), family="inverse_gaussian", link=link) for scale in (1, unit)
    ]
    assert_close(fits[1].fitted / unit, fits[0].fitted, 1e-9)
    assert_close(fits[1].tvalues[1], fits[0].tvalues[1], 1e-8)


def test_the_gaussian_family_is_least_squares():
    weights, y = 1 + np.arange(60) % 3, 1e6 + COUNTS
    fit, linear = gr.glm(X, y, family="gaussian", weights=weights), gr.ols(X, y, weights=weights)
    for name in ("coef", "se", "pvalues", "loglik"):
        assert_close(getattr(fit, name), getattr(linear, name), 1e-8)


def test_counts_without_overdispersion_have_an_infinite_theta():
    y = 2 + np.arange(60) % 3
    with pytest.warns(gr.FitWarning, match="theta is infinite"):
        fit = gr.glm(X, y, family="negative_binomial")
    poisson = gr.glm(X, y, family="poisson")
    assert fit.theta == math.inf
    assert_close([*fit.se, fit.loglik], [*poisson.se, poisson.loglik], 1e-9)


def test_a_given_theta_is_kept_and_not_counted():
    found = gr.glm(X, COUNTS, family="negative_binomial")
    given = gr.glm(X, COUNTS, family="negative_binomial", theta=found.theta)
    assert_close([*given.se, given.aic + 2], [*found.se, found.aic], 1e-8)


def profile_rise(fit, design, y, column, value, loss):
    """Return how far holding one coefficient raises a loss, by a general optimiser."""

    def held(rest):
        return loss(design @ np.insert(rest, column, value), y)

    start = np.delete(np.clip(fit.coef, -2, 2), column)
    return optimize.minimize(held, start, tol=1e-10).fun - loss(design @ fit.coef, y)


def logistic_deviance(linear, y):
    return -2 * special.log_expit(np.where(y, linear, -linear)).sum()


def test_a_separated_profile_has_one_infinite_end():
    with pytest.warns(gr.FitWarning, match="Separation"):
        fit = gr.logit(BOTH, LABELS)
    limits, design = fit.conf_int(method="profile"), np.column_stack([np.ones(60), BOTH])
    assert limits[2, 0] == -math.inf
    for column, side in ((2, 1), (1, 0), (0, 1)):
        rise = profile_rise(fit, design, LABELS, column, limits[column, side], logistic_deviance)
        assert_close(rise, CHI2, 1e-5)


def test_a_coefficient_that_separation_does_not_need_has_no_limits():
    with pytest.warns(gr.FitWarning, match="Separation"):
        fit = gr.logit(np.column_stack([X, X**3]), X > 0)
    assert np.isinf(fit.conf_int(method="profile")[1:]).all()


def test_firths_profile_is_that_of_the_penalised_likelihood():
    fit, design = gr.logit(BOTH, LABELS, firth=True), np.column_stack([np.ones(60), BOTH])

    def loss(linear, y):
        weights = special.expit(linear) * special.expit(-linear)
        return logistic_deviance(linear, y) - np.linalg.slogdet(design.T * weights @ design)[1]

    for end in fit.conf_int(method="profile")[2]:
        assert_close(profile_rise(fit, design, LABELS, 2, end, loss), CHI2, 1e-5)


def test_an_aliased_column_has_no_profile():
    with pytest.warns(gr.FitWarning, match="aliased"):
        fit = gr.logit(np.column_stack([X, 2 * X]), LABELS)
    plain = gr.logit(X, LABELS).conf_int(method="profile")
    assert_close(fit.conf_int(method="profile"), [*plain, [None, None]], 1e-7)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (COUNTS, {"family": "gamma"}, r"holds 0 in row 0 .*gamma family is above 0"),
        (np.where(np.arange(60) == 41, -2, 1), {"family": "tweedie", "power": 1.5}, "-2 in row 41"),
        (COUNTS, {"family": "tweedie", "power": 2.5}, "above 0"),
        (COUNTS, {"family": "tweedie", "power": 1.5, "link": "sqrt"}, "needs the log link"),
        (COUNTS, {"family": "tweedie"}, "needs power="),
        (COUNTS, {"family": "poisson", "power": 1.5}, "power belongs"),
        (COUNTS, {"family": "poisson", "theta": 2}, "theta belongs"),
        (COUNTS, {"family": "negative_binomial", "theta": 0}, "positive number"),
        (COUNTS, {"family": "poisson", "link": "logit"}, "link of the poisson family"),
        (-COUNTS, {"family": "gaussian", "link": "log"}, "cannot reach"),
        (LABELS, {"link": "probit", "firth": True}, "needs the logit link"),
    ],
)
def test_bad_input_is_named(y, options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.glm(X, y, **options)


def test_a_row_without_weight_may_be_out_of_range():
    fit = gr.glm(X, COUNTS - 0.5, family="gamma", weights=COUNTS > 0)
    assert_close(fit.se, gr.glm(X[COUNTS > 0], COUNTS[COUNTS > 0] - 0.5, family="gamma").se, 1e-8)


def test_ratios_need_their_link():
    fit = gr.glm(X, COUNTS, family="quasipoisson")
    table = fit.rate_ratios(method="profile")
    assert_close(table[["lower", "upper"]], np.exp(fit.conf_int(method="profile")), 1e-12)
    with pytest.raises(gr.DataError, match="not a ratio of odds"):
        gr.glm(X, LABELS, link="probit").odds_ratios()
    with pytest.raises(gr.DataError, match="cannot follow"):
        fit.with_cov("HC0").conf_int(method="profile")


def test_the_probit_keeps_its_digits_in_both_tails():
    linear = np.array([-1e4, -40, -30.1, -29.9, -8, 0, 8, 25])
    with np.errstate(all="ignore"):
        found = family_of("binomial", "probit").evaluate(np.ones(8), linear)
    assert_close(found.deviance, -2 * special.log_ndtr(linear), 1e-12)
    hazard = (2 / math.pi) ** 0.5 / special.erfcx(-linear / 2**0.5)
    assert_close(found.working_weight * found.working_residual, hazard, 1e-11)


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("seed", range(4))
def test_rounding_at_the_edge_is_not_taken_for_changed_data(seed, xp):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(15, 3))
    y = np.where(X[:, 0] < -0.3, rng.poisson(15, 15), 0.0)
    fit = gr.glm(xp(X), xp(y), family="poisson", link="sqrt")
    coef = xp.host(fit.coef)
    assert_close(xp.host(fit.fitted), (coef[0] + X @ coef[1:]) ** 2, 1e-10, atol=1e-10)
