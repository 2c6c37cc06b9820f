"""What makes a small call cheap must not carry anything over from one call to the next."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, exact_fit

import gpureg as gr


@pytest.fixture
def frame(rng):
    x, codes = rng.normal(size=60), np.arange(60) % 2
    return pd.DataFrame({"y": x + codes + rng.normal(size=60), "x": x, "g": codes})


def test_equal_levels_keep_their_own_spelling(frame):
    for kind, label in [(int, "1"), (float, "1.0"), (bool, "True"), (int, "1")]:
        fit = gr.ols("y ~ x + C(g)", frame.astype({"g": kind}))
        assert fit.names == ["Intercept", "x", f"C(g)[T.{label}]"]


def test_the_same_formula_follows_each_frame_s_order_of_levels(frame):
    rows = np.c_[np.ones(60), frame["x"], frame["g"]]
    slope = np.linalg.lstsq(rows, frame["y"])[0][2]
    labels = np.array(["a", "b"])[frame["g"]]
    for order, sign in [("ab", 1), ("ba", -1), ("ab", 1)]:
        fit = gr.ols("y ~ x + g", frame.assign(g=pd.Categorical(labels, list(order))))
        assert fit.names[2] == f"g[T.{order[1]}]"
        assert_close(fit.coef[2], sign * slope, 1e-12)


@pytest.mark.parametrize("kind", [int, float, bool])
def test_a_list_is_read_as_its_array_is(kind, frame):
    values = frame["g"].to_numpy().astype(kind)
    found, expected = (
        gr.ols("y ~ C(g)", {"y": frame["y"], "g": g}) for g in (values.tolist(), values)
    )
    assert found.names == expected.names
    assert_close(found.coef, expected.coef, 1e-13)


def test_a_formula_fit_in_a_loop_crosses_few_files(frame):
    frame["g"] = pd.Categorical(np.array(["a", "b"])[frame["g"]])
    package, files = Path(gr.__file__).parent, set()
    _ = gr.ols("y ~ x + g", frame).coef
    before = sys.getprofile()
    sys.setprofile(lambda called, *_: files.add(Path(called.f_code.co_filename)))
    try:
        _ = gr.ols("y ~ x + g", frame).coef
    finally:
        sys.setprofile(before)
    assert sum(package in file.parents for file in files) <= 35


@pytest.mark.parametrize("n_rows", [40, 1023, 1024])
def test_rows_that_are_their_own_sample(n_rows, rng):
    x, weights = 1e9 + rng.normal(size=n_rows), rng.uniform(0.5, 2, n_rows)
    y = 2 * (x - 1e9) + rng.normal(size=n_rows)
    x[3] = np.nan
    kept = ~np.isnan(x)
    coef, se, _ = exact_fit(x[kept], y[kept], weights[kept])
    fit = gr.ols(x, y, weights=weights, missing="drop")
    assert_close(fit.coef, coef, 1e-12)
    assert_close(fit.se, se, 1e-12)
    x[5] += 1
    with pytest.raises(gr.DataError, match="changed"):
        _ = fit.residuals
