"""A fit for each row's window."""

import copy
import tracemalloc
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, coefficient_error, exact_fit, on_backend

import gpureg as gr
from gpureg import ols_rolling
from gpureg.backend.kernels import jit, windows
from gpureg.linalg import rolling

pytestmark = pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
FIGURES = ("coef", "se", "tvalues", "pvalues", "rsquared", "rsquared_adj", "rse", "fvalue", "nobs")


def series(rng, n_rows=300, width=3):
    X = rng.normal(size=(n_rows, width)) + 1
    slope = np.linspace(0, 1, n_rows)
    return X, X @ (1 / np.arange(1, width + 1)) + slope * X[:, 0] + rng.normal(size=n_rows)


def check_windows(fits, alone, rows, host=np.asarray):
    """Compare the fits that end at `rows` with `alone(row)`."""
    found = {name: host(getattr(fits, name)) for name in FIGURES}
    for row in rows:
        fit = alone(row)
        for name, values in found.items():
            expected = getattr(fit, name)
            least = {"coef": fit.se, "tvalues": 1, "rsquared_adj": 1}.get(name, 0)
            size = np.fmax(np.fmax(np.abs(expected), least), 1e-300)
            tolerance = 1e-6 if name == "pvalues" else 1e-9
            np.testing.assert_allclose(
                values[row] / size, expected / size, 0, tolerance, True, name
            )


def ending(row, window):
    return slice(0 if window is None else max(row + 1 - window, 0), row + 1)


@pytest.mark.parametrize(("window", "intercept"), [(9, True), (100, False), (None, True)])
def test_each_window_equals_its_own_fit(window, intercept, xp, rng, monkeypatch):
    for name in ("_HOST_CELLS", "_DEVICE_CELLS"):
        monkeypatch.setattr(rolling, name, 1)
    (X, y), weights, offset = series(rng, 1200), rng.uniform(size=1200), rng.normal(size=1200)
    X[150, 1], y[700], weights[[200, 1199]] = np.nan, np.nan, 0
    options = {"intercept": intercept, "missing": "drop"}
    fits = ols_rolling(
        xp(X), xp(y), window=window, weights=xp(weights), offset=xp(offset), **options
    )

    def alone(row):
        own = ending(row, window)
        return gr.ols(X[own], y[own], weights=weights[own], offset=offset[own], **options)

    first, rows = (window or 3 + intercept + 1) - 1, [150, 151, 200, 255, 256, 700, 1024, 1199]
    check_windows(fits, alone, [first, *rows], xp.host)
    assert np.isnan(xp.host(fits.coef)[:first]).all() and np.isnan(xp.host(fits.se)[:first]).all()
    assert fits.reasons.tolist() == ["too few rows"] * first + [""] * (1200 - first)
    assert_close(xp.host(fits.residuals)[rows], [alone(i).residuals[-1] for i in rows], 0, 1e-10)
    assert_close(xp.host(fits.fitted)[rows], [alone(i).fitted[-1] for i in rows], 0, 1e-10)
    member, expected = fits[202], alone(202)
    assert_close([member.aic, member.n_dropped], [expected.aic, expected.n_dropped], 1e-10)
    assert_close(xp.host(member.with_cov("HC3").se), expected.with_cov("HC3").se, 1e-9)


@pytest.mark.parametrize("size", [1e8, 1e12])
def test_huge_rows_cost_no_digits_in_the_window_or_after_it(size, xp, rng, monkeypatch):
    # A GPU then keeps the work in two words for itself.
    monkeypatch.setattr(rolling, "_FEW_CELLS", 0)
    X, y = series(rng, 200, 4)
    X[60:70] *= size
    y[60:70] = X[60:70] @ (1 / np.arange(1, 5)) + rng.normal(size=10)
    fits = ols_rolling(xp(X), xp(y), window=40)
    coef, se = xp.host(fits.coef), xp.host(fits.se)
    # With rows 1e12 times as large inside, a window is beyond two words too.
    inside = [60, 61, 63, 69, 85, 105, 107, 108] if size == 1e8 else []
    for row in [59, *inside, 109, 110, 127, 199]:
        exact, errors, _ = exact_fit(X[ending(row, 40)], y[ending(row, 40)])
        assert coefficient_error(coef[row], exact, errors) < 1e-10
        assert_close(se[row], errors, 1e-9)


@pytest.mark.parametrize("window", [50, None])
@pytest.mark.parametrize("intercept", [True, False])
def test_timestamps_and_prices_that_drift(window, intercept, xp, rng):
    seconds = 1.7e9 + np.cumsum(rng.exponential(60, 3000))
    price = 100 * np.exp(np.cumsum(rng.normal(0.004, 0.001, 3000)))
    X, y = np.column_stack([seconds, price]), 1.5 * price + 1e-3 * seconds + rng.normal(size=3000)
    fits = ols_rolling(xp(X), xp(y), window=window, intercept=intercept)
    coef, se = xp.host(fits.coef), xp.host(fits.se)
    for row in (49, 1000, 2047, 2999):
        own = ending(row, window)
        exact, errors, _ = exact_fit(X[own], y[own], intercept=intercept)
        assert coefficient_error(coef[row], exact, errors) < 1e-9
        assert_close(se[row], errors, 1e-9)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_values_whose_squares_leave_the_range(scale, xp, rng):
    X, y = series(rng, 60, 2)
    plain, scaled = (ols_rolling(xp(X * s), xp(y * s), window=20) for s in (1, scale))
    assert_close(xp.host(scaled.coef) / [scale, 1, 1], xp.host(plain.coef), 1e-10)
    assert_close(xp.host(scaled.tvalues), xp.host(plain.tvalues), 1e-10)


@pytest.mark.parametrize("window", [37, None])
def test_no_window_depends_on_a_later_row(window, xp, rng):
    X, y = series(rng)
    before = ols_rolling(xp(X.copy()), xp(y.copy()), window=window)
    X[170:], y[171:] = X[170:] * 1e9, 1e30
    after = ols_rolling(xp(X), xp(y), window=window)
    for name in ("coef", "se"):
        assert_close(*(xp.host(getattr(fits, name))[:170] for fits in (before, after)), 0)


@pytest.mark.parametrize(
    "formula",
    [
        *(f"y ~ {right}" for right in ("scale(x)", "center(x)", "poly(x, 2)", "cut(x, 3)")),
        *(f"y ~ {right}" for right in ("bs(x, df=5)", "ns(x, knots=[1])", "exp(scale(x))")),
        "scale(y) ~ x",
    ],
)
def test_a_transform_that_learns_is_refused(formula, rng):
    X, y = series(rng)
    with pytest.raises(gr.FormulaError, match="would use later ones"):
        ols_rolling(formula, {"x": X[:, 0], "y": y}, window=50)


@pytest.mark.parametrize(
    "right",
    [
        "scale(x, center=0, scale=2)",
        "poly(x, 2, raw=True)",
        "bs(x, knots=[1], lower_bound=-5, upper_bound=7)",
    ],
)
def test_a_transform_with_its_constants_is_taken(right, rng):
    X, y = series(rng)
    data = pd.DataFrame({"x": X[:, 0], "y": y})
    fits = ols_rolling(f"y ~ {right}", data, window=80)
    check_windows(fits, lambda row: gr.ols(f"y ~ {right}", data[ending(row, 80)]), [79, 299])


def test_deficient_and_exact_windows_leave_their_neighbours_alone(xp, rng):
    X, y = series(rng, 200, 2)
    X[50:80, 0], X[100:125, 1] = 0.3, 2 * X[100:125, 0]
    y[150:175] = 1 + X[150:175] @ [2, 0]
    with pytest.warns(gr.FitWarning, match="Exact fit in 6 of 200.*Rank deficient in 17 of 200"):
        fits = ols_rolling(xp(X), xp(y), window=20)
    rows = [68, 69, 79, 80, 118, 119, 124, 125, 168, 169, 174, 175]
    check_windows(fits, lambda i: gr.ols(X[ending(i, 20)], y[ending(i, 20)]), rows, xp.host)
    assert fits.reasons[[68, 69, 169]].tolist() == ["", "rank deficient", "exact fit"]
    assert fits[69].aliased == ["x1"] and xp.host(fits.residuals)[170] == 0


@pytest.fixture
def panel(rng):
    X, y = series(rng, 400, 2)
    table = pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "y": y, "firm": rng.choice(list("ab"), 400)})
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 900, 400), "h")
    table.loc[[40, 41, 300], "x"] = np.nan
    return table.assign(region=rng.integers(0, 2, 400), w=rng.uniform(size=400))


def window_of(table, row, by, reach):
    """Find a window by its definition. `reach` is a number of rows or a duration."""
    own = table[(table[by] == table.loc[row, by]).all(axis=1)].sort_values("day", kind="stable")
    own = own.iloc[: own.index.get_loc(row) + 1]
    return own[-reach:] if isinstance(reach, int) else own[own.day > table.day[row] - reach]


@pytest.mark.parametrize("by", [[], ["firm"], ["firm", "region"]])
@pytest.mark.parametrize("reach", [25, timedelta(days=9)])
def test_windows_of_time_within_groups(by, reach, panel):
    fits = ols_rolling("y ~ x + z", panel, window=reach, by=by or None, time="day", min_rows=8)
    own = {row: window_of(panel, row, by, reach) for row in range(0, 400, 7)}
    assert fits.nobs[::7].tolist() == [rows.x.count() for rows in own.values()]
    assert ((fits.nobs < 8) == np.isnan(fits.coef[:, 0])).all()
    full = [row for row in own if fits.nobs[row] >= 8]
    check_windows(fits, lambda row: gr.ols("y ~ x + z", own[row]), full)
    assert list(fits[full[3]].influence().to_pandas().index) == list(own[full[3]].index)


def test_every_spelling_of_a_duration_and_of_times(panel):
    panel = panel.sort_values("day")[["day", "x", "y"]]
    expected = ols_rolling("y ~ .", panel, window="3D", time="day")
    assert expected.names == ["Intercept", "x"]
    assert_close(expected.nobs, panel.set_index("day").x.rolling("3D").count(), 0)
    hours = (panel.day - panel.day.min()) // pd.Timedelta("1h")
    for window, time in [
        ("2 days 24h", panel.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        (pd.Timedelta("72h"), panel.day.astype(str).to_numpy()),
        (np.timedelta64(3, "D"), panel.day.to_numpy().astype("M8[h]")),
        (72.0, hours),
        (71.5, hours * 1.0),
        ("72ns", hours.to_numpy() + np.datetime64("2024", "ns")),
    ]:  # fmt: skip
        assert_close(ols_rolling("y ~ x", panel, window=window, time=time).coef, expected.coef, 0)
    for time in (None, "day"):
        fits = ols_rolling("y ~ x", panel.set_index("day"), window="3D", time=time)
        assert_close(fits.coef, expected.coef, 0)


def test_a_row_without_a_time_or_a_group_is_in_no_window(panel):
    panel.loc[100, "day"], panel.loc[200, "firm"] = pd.NaT, None
    fits, others = (
        ols_rolling("y ~ x", data, window=30, by="firm", time="day")
        for data in (panel, panel.drop([100, 200]))
    )
    assert np.isnan(fits.coef[[100, 200]]).all() and fits.n_dropped == 5
    assert_close(np.delete(fits.coef, [100, 200], axis=0), others.coef, 1e-11)


@pytest.mark.parametrize("kind", ["polars", "lazy", "arrow", "parts", "csv", "parquet", "dask"])
def test_every_kind_of_table(kind, panel, tmp_path):
    import dask.dataframe as dd
    import polars as pl
    import pyarrow as pa

    panel.to_csv(tmp_path / "p.csv", index=False)
    panel.to_parquet(tmp_path / "p.parquet", row_group_size=90)
    data = {
        "polars": lambda: pl.from_pandas(panel),
        "lazy": lambda: pl.from_pandas(panel).lazy(),
        "arrow": lambda: pa.table(panel),
        "parts": lambda: [panel[:41], panel[41:]],
        "dask": lambda: dd.from_pandas(panel, npartitions=3),
    }.get(kind, lambda: tmp_path / f"p.{kind}")()
    options = {"window": "200h", "by": ["firm", "region"], "time": "day", "weights": "w"}
    fits, expected = (ols_rolling("y ~ x + z", each, **options) for each in (data, panel))
    for name in ("coef", "se", "nobs", "residuals"):
        assert_close(np.asarray(getattr(fits, name)), getattr(expected, name), 1e-8)
    assert_close(np.asarray(fits.predict(data)), expected.fitted, 1e-8)
    assert_close(fits[350].se, expected.se[350], 1e-8)


def test_groups_and_factors_on_every_backend(panel, xp):
    panel["kind"] = np.where(np.arange(400) < 200, np.resize(["p", "q"], 400), "r")
    data = on_backend(panel.drop(columns="day"), xp)
    fits = ols_rolling("y ~ x + kind", data, window=40, by="region")
    coef, own = xp.host(fits.coef), panel[panel.region == panel.region[190]].loc[:190][-40:]
    assert_close(coef[190], [*gr.ols("y ~ x + kind", own).coef, None], 1e-9)
    # Without the baseline level, only the slope keeps its meaning.
    assert np.isnan(coef[399]).tolist() == [True, False, True, True]


@pytest.mark.parametrize("cov", ["HC1", "HC3", "HAC"])
def test_robust_errors(cov, xp, rng):
    (X, y), weights = series(rng, 120, 2), rng.uniform(size=120) * (np.arange(120) != 50)
    fits = ols_rolling(xp(X), xp(y), window=30, min_rows=12, weights=xp(weights), cov=cov)

    def alone(row):
        own = ending(row, 30)
        return gr.ols(X[own], y[own], weights=weights[own], cov=cov)

    check_windows(fits, alone, [11, 29, 60, 119], xp.host)
    assert_close(xp.host(fits[60].vcov), alone(60).vcov, 1e-9)


@pytest.mark.parametrize("cov", ["classical", "HC3", "HAC"])
def test_frequencies_repeat_a_windows_rows(cov, rng):
    (X, y), counts = series(rng, 80, 2), rng.integers(0, 4, 80)
    fits = ols_rolling(X, y, window=20, frequencies=counts, cov=cov)

    def alone(row):
        own = np.arange(80)[ending(row, 20)].repeat(counts[ending(row, 20)])
        return gr.ols(X[own], y[own], cov=cov)

    check_windows(fits, alone, [19, 40, 79])
    assert_close(fits[40].aic, alone(40).aic, 1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_random_windows_agree_between_the_kernel_and_the_portable_code(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    n_rows, width = int(rng.integers(1, 2500)), int(rng.integers(0, 20))
    rows = windows.Series(rng.normal(size=(width, n_rows)).T, rng.normal(size=n_rows), None, True)
    ends = np.sort(rng.integers(0, n_rows + 1, (2, 300)).astype(np.int32))
    first = np.maximum(ends.min(axis=0) - int(rng.integers(0, 400)), 0)
    stop = np.where(ends.max(axis=0) - first > 3 * width + 3, ends.max(axis=0), first)
    with np.errstate(all="ignore"):
        job = rows, first, stop, (1e-16,), windows.Wanted(True, True, True)
        portable = rolling.quick_windows(*job)
        jit.load()
        compiled = rolling.quick_windows(*job)
    for ours, theirs in zip(portable, compiled, strict=True):
        assert_close(ours, theirs, 1e-10, 1e-12)
    for i in np.flatnonzero(stop > first)[::40]:
        design = np.column_stack([np.ones(n_rows), rows.predictors])[first[i] : stop[i]]
        expected = np.linalg.lstsq(design, rows.response[first[i] : stop[i]])[0]
        assert_close(compiled.coef[i], expected, 0, 1e-12)


def test_the_rows_summed_do_not_grow_with_the_window(rng, monkeypatch):
    read, taken = [], windows.Series.taken
    monkeypatch.setattr(windows.Series, "taken", lambda a, b: (read.append(len(b)), taken(a, b))[1])
    X, y = series(rng, 40_000, 1)
    for window in (20, 250, 257, 3000, 20_000, None):
        read.clear()
        ols_rolling(X, y, window=window)
        assert sum(read) < 10 * len(y)


def test_statistics_wait_until_they_are_asked_for(rng, fused_kernels):
    X, y = series(rng, 50_000, 10)
    ols_rolling(X[:100], y[:100], window=50)
    tracemalloc.start()
    fits = ols_rolling(X, y, window=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * fits.coef.nbytes
    y[70] += 1
    assert "windows have a fit" in str(fits)
    with pytest.raises(gr.DataError, match="has changed"):
        _ = fits.se


def test_predictions(panel):
    fits = ols_rolling("y ~ x + z", panel, window=50)
    assert_close(fits.predict(panel), fits.fitted, 1e-10)
    assert_close(fits.predict(panel.shift(-1))[100], fits[100].predict(panel[101:102])[0], 1e-10)
    assert_close(fits.predict({"x": [0], "z": [0]}), fits.coef[:, 0], 0)
    with pytest.raises(gr.DataError, match=r"fits\[-1\].predict"):
        fits.predict(panel[:5])


@pytest.mark.parametrize("cov", ["classical", "HAC"])
def test_saving_and_plotting(cov, panel, tmp_path):
    fits = ols_rolling("y ~ x + z", panel, window="9D", time="day", by=["firm", "region"], cov=cov)
    fits.save(tmp_path / "fits")
    for other in gr.load(tmp_path / "fits"), copy.copy(fits):
        pd.testing.assert_frame_equal(other.table(), fits.table())
        assert str(other) == str(fits)
        assert_close(other.f_pvalue, fits.f_pvalue, 0)
        assert_close(other.predict(panel), fits.predict(panel), 0)
        (axes,) = other.plot("x", groups=("a", 1)).axes
        own = panel[(panel.firm == "a") & (panel.region == 1)].sort_values("day", kind="stable")
        assert_close(axes.lines[0].get_ydata(), fits.coef[own.index, 1], 0)
        assert (axes.lines[0].get_xdata() == own.day.to_numpy()).all()
        with pytest.raises(gr.DataError, match="drop those"):
            other[300]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"window": bad}, "window must be a positive")
            for bad in (0, True, "3m", "1M", "", np.nan)
        ),
        ({"window": 2}, "more than the 2 coefficients"),
        ({"window": 9, "min_rows": 10}, "cannot exceed"),
        ({"window": 9, "min_rows": 0}, "min_rows must be"),
        ({"window": "3D"}, "pass time="),
        ({"window": 9.0, "time": "day"}, "must be a duration"),
        ({"window": "3D", "time": "z"}, "plain numbers"),
        ({"window": 9, "time": "firm"}, "numbers, dates"),
        ({"window": 9, "time": "dya"}, "day"),
        ({"window": 9, "time": np.arange(3)}, "time has 3 rows"),
        ({"window": 9, "cov": "cluster"}, "cov must be one of"),
        ({"window": 9, "cov": "HAC", "lags": 9}, "lags must be less"),
    ],
)
def test_bad_options(options, message, panel):
    with pytest.raises(gr.DataError, match=message):
        ols_rolling("y ~ x", panel, **options)


def test_a_window_longer_than_the_data_warns(panel):
    with pytest.warns(gr.FitWarning, match="No window has enough rows"):
        fits = ols_rolling("y ~ x", panel, window=10**12)
    assert np.isnan(fits.pvalues).all() and "0 of 400" in str(fits)
    with pytest.raises(gr.DataError, match="too few rows"):
        fits[-1]
