"""The options of transforms: given values are used, and bad ones are named."""

import numpy as np
import pytest
from helpers import assert_close

import gpureg as gr


@pytest.fixture
def data(rng):
    x = rng.uniform(1, 9, 40)
    return {"x": x, "y": x + rng.normal(size=40), "c": np.full(40, 3.0)}


def test_a_given_centre_and_scale(data):
    fit = gr.ols("y ~ scale(x, center=2, scale=4)", data)
    assert_close(fit.coef, np.polyfit((data["x"] - 2) / 4, data["y"], 1)[::-1], 1e-12)
    assert_close(fit.predict({"x": [6.0]}), [fit.coef.sum()], 1e-12)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("scale(c)", "all the same"),
        ("poly(x, 2, raw=3)", "raw must be"),
        ("bs(x, degree=11)", "degree"),
        ("bs(x, df=5, lower_bound='a')", "bounds must be numbers"),
        ("bs(x, knots=['a'])", "knots must be"),
        ("cr(x, df=4, constraints='sum')", "constraints must be"),
    ],
)
def test_a_bad_option_is_named(term, message, data):
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        gr.ols(f"y ~ {term}", data)
