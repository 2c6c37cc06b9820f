"""Predictors of extreme size, in whole columns and in single rows."""

import numpy as np
import pytest
from helpers import assert_close
from scipy import special

import gpureg as gr

FAMILIES = pytest.mark.parametrize("family", ["binomial", "poisson"])


def sample(family, seed=0, n_rows=200):
    """The first slope is positive, and the first response is 0."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 2))
    linear = X @ [0.8, -0.3]
    is_count = family == "poisson"
    y = rng.poisson(np.exp(linear)) if is_count else rng.binomial(1, special.expit(linear))
    y[0] = 0
    return X, y * 1.0


@FAMILIES
def test_columns_whose_squares_overflow_can_be_read_again(family, xp):
    X, y = sample(family)
    fit = gr.glm(xp(X * 1e160), xp(y), family=family)
    assert_close(xp.host(fit.residuals), gr.glm(X, y, family=family).residuals, 0, 1e-10)


@FAMILIES
@pytest.mark.parametrize("far", [1e30, 1e34, 3e38])
@pytest.mark.parametrize("seed", range(4))
def test_a_far_row_that_agrees_with_the_slope_changes_nothing(family, far, seed):
    X, y = sample(family, seed)
    X[0, 0] = -far
    fit, rest = gr.glm(X, y, family=family), gr.glm(X[1:], y[1:], family=family)
    assert_close([fit.coef, fit.se], [rest.coef, rest.se], 1e-8)


@FAMILIES
@pytest.mark.parametrize("far", [1e20, 1e25])
@pytest.mark.parametrize("seed", range(4))
def test_a_far_row_against_the_slope_balances_the_score_of_the_others(family, far, seed):
    X, y = sample(family, seed)
    rest = gr.glm(X[1:, 1], y[1:], family=family)
    X[0, 0] = far
    fit, score = gr.glm(X, y, family=family), rest.residuals @ X[1:, 0]
    slope = (np.log(score / far) - rest.coef @ [1, X[0, 1]]) / far
    assert_close([fit.coef[1], fit.se[1]], [slope, (score * far) ** -0.5], 1e-5)


@FAMILIES
@pytest.mark.parametrize(
    ("far", "n_rows"),
    [*((far, 200) for far in (-1e45, -1e100, -1e200, 3e38, 1e300)), (-1e60, 30_000)],
)
def test_a_row_too_far_out_is_refused(family, far, n_rows):
    X, y = sample(family, n_rows=n_rows)
    X[0, 0] = far
    with pytest.raises(gr.DataError, match=r"x1: some value|extreme values in the predictors"):
        gr.glm(X, y, family=family)
