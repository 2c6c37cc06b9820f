"""The behaviour of a result: its rows, its devices and its reports."""

import dataclasses
import sys
import types
from functools import partial

import numpy as np
import pytest
from helpers import assert_close, conditioned, exact_fit, x, y, z

import gpureg as gr
from gpureg.backend import devices
from gpureg.backend.place import HOST


def test_public_names():
    assert all(hasattr(gr, name) for name in gr.__all__)
    assert issubclass(gr.DataError, ValueError)
    assert issubclass(gr.FormulaError, ValueError)
    assert issubclass(gr.DeviceError, RuntimeError)


def test_missing_rows_across_blocks(xp, rng, small_blocks):
    X, response = conditioned(rng, 3001, 3, 1e4)
    weights = rng.uniform(size=3001)
    X[rng.random(X.shape) < 0.02] = np.nan
    response[1000:1900] = weights[-1] = np.nan
    used = np.isfinite(X.sum(axis=1) + response + weights)
    fit = gr.ols(xp(X), xp(response), weights=xp(weights), missing="drop")
    coef, se, _ = exact_fit(X[used], response[used], weights[used])
    assert (fit.nobs, fit.n_dropped) == (used.sum(), (~used).sum())
    assert_close(xp.host(fit.se), se, 1e-10)
    line = coef[0] + X @ coef[1:]
    assert_close(xp.host(fit.fitted), np.where(used, line, np.nan), 0, 1e-10)
    assert_close(xp.host(fit.predict(xp(X))), line, 0, 1e-10)
    assert f"{fit.n_dropped:,} rows with missing values dropped" in str(fit)


def test_results_are_immutable(xp):
    fit = gr.ols(xp(x), xp(y))
    for name in ("nobs", "coef", "rss"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(fit, name, 0)
    if xp.place is HOST:
        assert not fit.coef.flags.writeable
    else:
        with xp.place.active():
            fit.coef[0] = 99.0
    fit.names.clear()
    assert_close(xp.host(fit.coef), [1, 2], 1e-14)
    assert len(fit.names) == 2
    assert {type(value) for value in (fit.rss, fit.rse, fit.f_pvalue, fit.condition_number)} == {
        float
    }
    assert {type(value) for value in (fit.nobs, fit.rank, fit.df_model, fit.df_resid)} == {int}


@pytest.mark.parametrize("value", [5.01, np.nan])
def test_changed_data_is_noticed(value, xp):
    predictors = xp(x.copy())
    fit = gr.ols(predictors, xp(y))
    with xp.place.active():
        predictors[5] = value
    for member in ("residuals", "fitted"):
        with pytest.raises(gr.DataError, match="changed"):
            getattr(fit, member)


def test_intercept_only(xp):
    fit = gr.ols(xp(np.empty((8, 0))), xp(y))
    assert_close([*xp.host(fit.coef), *xp.host(fit.se)], [y.mean(), y.std(ddof=1) / 8**0.5], 1e-14)
    assert (fit.rsquared, fit.df_model) == (0, 0)
    assert np.isnan(fit.fvalue)


def test_shapes_of_new_rows():
    fit = gr.ols(np.column_stack([x, z]), y)
    assert_close(fit.predict([2, 4]), fit.fitted[2:3], 1e-14)
    assert_close(gr.ols(x, y).predict(10), [21], 1e-14)
    assert fit.predict(np.empty((0, 2))).shape == (0,)
    for new, message in [(np.ones((2, 3)), "3 columns"), ([[1, np.inf]], "new has an infinite")]:
        with pytest.raises(gr.DataError, match=message):
            fit.predict(new)
    for options in ({"kind": "both"}, {"level": 95}, {"kind": "prediction", "weights": -1}):
        with pytest.raises(gr.DataError, match=list(options)[-1]):
            fit.predict_interval([[1, 2]], **options)


def test_an_offset_is_never_dropped_silently():
    fit = gr.ols(x, y + z, offset=z)
    with pytest.raises(gr.DataError, match="offset="):
        fit.predict(x)
    assert_close(fit.predict(x, offset=z), fit.fitted, 1e-14)


def test_device_cpu_returns_results_to_the_input(xp):
    fit = gr.ols(xp(x), xp(y), device="cpu")
    assert_close(xp.host(fit.coef), [1, 2], 1e-14)
    assert_close(xp.host(fit.fitted), 1 + 2 * x, 1e-14)


def test_host_data_on_another_device(cupy_backend, rng, small_blocks):
    device = f"cuda:{cupy_backend.place.device.id}"
    X, response = conditioned(rng, 2000, 3, 1e8)
    X[7, 1] = np.nan
    fit = gr.ols(X[::-1], response[::-1], device=device, missing="drop")
    expected = gr.ols(X, response, missing="drop")
    assert type(fit.coef) is type(fit.residuals) is np.ndarray
    assert_close(fit.coef, expected.coef, 1e-12)
    assert_close(fit.residuals[::-1], expected.residuals, 0, 1e-7)


def test_cuda_without_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gr.DeviceError, match=r"pip install .*cuda13"):
        gr.ols(x, y, device="cuda")
    assert devices.choose_place("auto", HOST, 10**8, 1000) is HOST
    with pytest.raises(gr.DeviceError, match="device must be"):
        gr.ols(x, y, device="gpu")


def test_cuda_without_a_driver_or_with_too_few_gpus(monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    runtime = types.SimpleNamespace(getDeviceCount=no_driver)
    monkeypatch.setitem(
        sys.modules, "cupy", types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
    )
    with pytest.raises(gr.DeviceError, match="NVIDIA driver"):
        devices.choose_place("cuda", HOST, 8, 1)
    runtime.getDeviceCount = lambda: 1
    with pytest.raises(gr.DeviceError, match="no cuda:3"):
        devices.choose_place("cuda:3", HOST, 8, 1)


def test_summary_and_table(xp):
    fit = gr.ols(xp(x), xp(y), names=["dose"])
    row = next(line for line in str(fit.summary()).splitlines() if line.startswith("dose"))
    assert row.split() == [
        "dose",
        "2.0000",
        "0.01782",
        "1.956",
        "2.044",
        "112.25",
        "3.4e-11",
        "***",
    ]
    assert "0.1155 on 6 degrees of freedom" in repr(fit)
    table = fit.table()
    assert list(table.index) == ["Intercept", "dose"]
    assert_close(table[["lower", "upper"]], xp.host(fit.conf_int()), 0)


def test_names_stay_text_in_reports():
    fit = gr.ols(x, y, names=["<b>$1$\x1b[2J\n"])
    assert "<b>" not in fit._repr_html_()
    assert "&lt;b&gt;" in fit.summary()._repr_html_()
    assert "$1$" not in fit._repr_html_()
    assert "<b>$1$\\x1b[2J\\n" in str(fit)


def test_a_prediction_interval_takes_the_new_rows_weights(xp, rng, tmp_path):
    table = {"x": xp(x), "y": xp(y), "w": xp(np.full(8, 100))}
    plain = gr.ols(x, y).predict_interval([[3], [9]], "prediction")
    named, given = (gr.ols("y ~ x", table, weights=each) for each in ("w", table["w"]))
    named.save(tmp_path / "fit")
    new = {"x": [3, 9], "w": [100, 100]}
    others = [
        gr.load(tmp_path / "fit"),
        gr.select("y ~ x", table, weights="w"),
        gr.ols_many("y ~ x", table, weights="w")["y"],
        gr.Accumulator("y ~ x").update(table, weights="w").fit(),
    ]
    for fit in named, *others:
        assert_close(fit.predict_interval(new, "prediction").lower, plain.lower, 1e-12)
        with pytest.raises(gr.DataError, match="weights='w'"):
            fit.predict_interval({"x": [3]}, "prediction")
    with pytest.raises(gr.DataError, match="weight of each new row"):
        given.predict_interval(new, "prediction")
    assert_close(given.predict_interval(new, "prediction", weights=100).upper, plain.upper, 1e-12)
    assert_close(named.predict_interval({"x": [3, 9]}).se, plain.se, 1e-12)


@pytest.mark.parametrize("fitter", [gr.ols, partial(gr.glm, family="poisson")])
def test_plots_label_rows_by_the_index(fitter, rng):
    import pandas as pd

    table = pd.DataFrame({"x": rng.normal(size=60), "y": rng.integers(0, 2, 60)})
    table = table.rename(index=lambda i: f"row {3 * i}").mask(rng.random((60, 2)) < 0.1)
    fit = fitter("y ~ x", table)
    worst = fit.influence().to_pandas().cooks_distance.nlargest(3).index
    assert [text.get_text() for text in fit.plot().axes[3].texts] == list(worst)
