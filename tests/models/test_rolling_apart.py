"""What other rows, and the order of the rows, must not do to a window."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from scipy import sparse

import gpureg as gr
from gpureg.linalg import verdicts

pytestmark = pytest.mark.filterwarnings("ignore::gpureg.FitWarning")


@pytest.fixture
def frame(rng):
    x, f = rng.normal(size=120), np.tile(["b", "c"], 60)
    days = pd.date_range("2024-01-01", periods=120)
    return pd.DataFrame({"x": x, "f": f, "y": x + rng.normal(size=120), "day": days})


@pytest.mark.parametrize("column", range(3))
def test_a_vast_value_spoils_no_other_window(column, xp, rng):
    table = 1e-6 * rng.uniform(1, 2, size=(90, 4))
    # A constant stretch sends its windows to two words, along with those of the vast value.
    table[:40, 3], table[50, column] = 1e-6, 1e300
    X, y, weights = table[:, [0, 3]], table[:, 1], table[:, 2]
    fits = gr.ols_rolling(xp(X), xp(y), window=12, weights=xp(weights))
    coef, se = xp.host(fits.coef), xp.host(fits.se)
    for row in (11, 30, 49, 62, 89):
        own = slice(row - 11, row + 1)
        alone = gr.ols(X[own], y[own], weights=weights[own])
        np.testing.assert_allclose([coef[row], se[row]], [alone.coef, alone.se], 1e-9)


@pytest.mark.parametrize("level", ["a", "z"])
def test_a_later_level_leaves_earlier_predictions_alone(level, frame):
    frame.loc[80:, "f"], frame["w"] = level, np.arange(120) % 7
    options = {"window": 20, "weights": "w", "time": "day"}
    early = gr.ols_rolling("y ~ x + f", frame[:80], **options)
    fits = gr.ols_rolling("y ~ x + f", frame[::-1], **options)
    with pytest.warns(gr.FitWarning, match="1 new row"):
        ahead = fits.predict(frame.shift(-1)[::-1])[::-1]
    np.testing.assert_allclose(ahead[:80], early.predict(frame[:80].shift(-1)), 1e-9)
    assert np.isfinite(ahead[19:79]).all() and np.isnan(ahead[79])
    np.testing.assert_allclose(fits.residuals[::-1][:80], early.residuals, 1e-9)


def test_deficient_windows_predict_what_they_determine(xp, rng):
    X, y = rng.normal(size=(60, 2)), rng.normal(size=60)
    X[:40, 1] = 2.5
    fits = gr.ols_rolling(xp(X), xp(y), window=10)
    found = xp.host(fits.predict(xp(np.array([[1.0, 2.5]]))))
    assert_close(found[30], gr.ols(X[21:31, 0], y[21:31]).predict([1.0])[0], 1e-10)
    found = xp.host(fits.predict(xp(np.array([[1.0, 2.6]]))))
    assert np.isnan(found[:40]).all() and np.isfinite(found[40:]).all()


def test_deficient_windows_predict_lazy_rows(frame):
    lazy = pytest.importorskip("dask.dataframe").from_pandas
    frame.loc[80:, "f"] = "z"
    fits = gr.ols_rolling("y ~ x + f", frame, window=20)
    found = fits.predict(lazy(frame, npartitions=3)).compute()
    np.testing.assert_allclose(found, fits.fitted, 1e-9)


@pytest.mark.parametrize("with_formula", [True, False])
def test_a_member_has_its_rows_in_the_order_of_time(with_formula, frame):
    frame.loc[110, "x"] = np.nan
    mixed = frame.sample(frac=1, random_state=0)
    inputs = ("y ~ x", mixed) if with_formula else (mixed[["x"]], mixed.y)
    fits = gr.ols_rolling(*inputs, window=30, time=mixed.day, missing="drop")
    member, alone = fits[int(mixed.day.argmax())], gr.ols("y ~ x", frame[-30:])
    assert_close(member.with_cov("HAC").se, alone.with_cov("HAC").se, 1e-10)
    pd.testing.assert_frame_equal(member.residual_tests(), alone.residual_tests())
    pd.testing.assert_frame_equal(member.influence().to_pandas(), alone.influence().to_pandas())


def test_a_member_of_unsorted_parts_says_so(frame):
    lazy = pytest.importorskip("dask.dataframe").from_pandas
    parts = lazy(frame[::-1].reset_index(drop=True), npartitions=2)
    with pytest.warns(gr.FitWarning, match="sort the data"):
        member = gr.ols_rolling("y ~ x", parts, window=30, time="day")[0]
    assert_close(member.coef, gr.ols("y ~ x", frame[-30:]).coef, 1e-10)


def test_sparse_rows_that_are_left_out_keep_their_places(rng):
    X, y = rng.normal(size=(60, 2)) * (rng.random((60, 2)) < 0.6), rng.normal(size=60)
    y[20], options = np.nan, {"window": 15, "weights": np.arange(60) != 4, "missing": "drop"}
    fits, dense = (gr.ols_rolling(each, y, **options) for each in (sparse.csr_array(X), X))
    np.testing.assert_allclose([fits.coef, fits.se], [dense.coef, dense.se], 1e-10)
    np.testing.assert_allclose(fits.residuals, dense.residuals, 1e-9)


def test_offsets_of_pandas_are_durations(frame):
    assert gr.ols_rolling("y ~ x", frame, window=pd.offsets.Day(9), time="day").nobs[-1] == 9
    for offset in (pd.offsets.MonthEnd(2), pd.offsets.BDay(9), pd.DateOffset(months=1)):
        with pytest.raises(gr.DataError, match="fixed duration"):
            gr.ols_rolling("y ~ x", frame, window=offset, time="day")


def test_times_beyond_signed_integers_are_refused(frame):
    time = np.arange(120, dtype=np.uint64) + np.uint64(2**63 - 60)
    with pytest.raises(gr.DataError, match="Subtract the earliest"):
        gr.ols_rolling("y ~ x", frame, window=10.0, time=time)


@pytest.mark.parametrize(
    ("time", "window", "n_rows"),
    [
        (np.arange(120) / 10, 1.0, 10),
        (np.arange(120) * 0.1 - 6, 0.7, 7),
        (np.arange(2040, 2050, 1 / 12)[:120], 1.0, 12),
        (1.7e9 + np.arange(120) / 10, 0.7, 7),
        ((2000 + np.arange(120) / 10).astype(np.float32), 0.7, 7),
        (np.arange(120) / 10, 0.7001, 8),
        (2.0**52 + np.arange(120), 1e3, 1000),
        ((2**23 + np.arange(120)).astype(np.float32), 100.5, 101),
    ],
)
def test_rounding_does_not_change_the_length_of_a_window(time, window, n_rows, frame):
    expected = np.minimum(np.arange(1, 121), n_rows)
    mixed = frame.assign(t=time, one=0).sample(frac=1, random_state=0)
    for options in ({"time": "t"}, {"time": mixed.t, "by": "one"}):
        fits = gr.ols_rolling("y ~ x", mixed, window=window, **options)
        np.testing.assert_array_equal(fits.nobs, expected[mixed.index])


def test_categories_that_are_numbers_serve_as_times(frame):
    years = pd.Series(np.arange(120)[::-1] // 2).mask(frame.index == 50)
    expected = gr.ols_rolling("y ~ x", frame, window=5.0, time=years)
    for kind in ("Int64", "float64"):
        time = years.astype(kind).astype("category")
        np.testing.assert_array_equal(
            gr.ols_rolling("y ~ x", frame, window=5.0, time=time).coef, expected.coef
        )


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("odd", ["predictor", "response"])
def test_a_verdict_changes_just_as_a_row_enters_and_leaves(odd, xp, rng, monkeypatch):
    monkeypatch.setattr(verdicts, "_MOST_LOOKED_AT", 40_000)
    x = rng.integers(-9, 10, 1500).astype(float)
    if odd == "predictor":
        level = 1 + 2.0**-52 * rng.integers(0, 2, 1500)
        level[701] += 24 * 2.0**-52
        X, y = np.column_stack([x, level]), x + rng.normal(size=1500)
    else:
        X, y = x[:, None], 0.1 * x + 100
        y[701] += 4e-13
    fits = gr.ols_rolling(xp(X), xp(y), window=600)
    errors = xp.host(fits.se)[:, -1]
    for last in 599, 700, 701, 702, 1000, 1299, 1300, 1301, 1499:
        rows = slice(last - 599, last + 1)
        has_error = bool(gr.ols(X[rows], y[rows]).se[-1] > 0)
        assert (errors[last] > 0) == has_error == (701 <= last <= 1300), last
