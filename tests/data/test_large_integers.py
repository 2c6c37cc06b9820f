"""Integers beyond 2^53 are fitted where float64 holds enough of them, and refused elsewhere."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.data.tables.files import inputs

EPOCH = 1_700_000_000_000_000_123
N_ROWS = 60
REFUSAL = r"beyond 2\^53"


def written(suffix):
    def write(frame):
        name = f"rows.{suffix}"
        getattr(frame, f"to_{suffix}")(name, index=False)
        return name

    return write


CONTAINERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "list": lambda frame: [frame[:2], frame[2:]],
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
    "csv": written("csv"),
    "parquet": written("parquet"),
}


@pytest.fixture(params=CONTAINERS.values(), ids=CONTAINERS)
def container(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inputs, "KEEP_BYTES", 0)
    return request.param


def rows(rng, step):
    """Return rows whose first two times are neighbours, whatever the step between the others."""
    ticks = np.append([0, 1], step * np.arange(2, N_ROWS))
    return pd.DataFrame({"t": EPOCH + ticks, "x": rng.normal(size=N_ROWS) + ticks / step})


@pytest.mark.parametrize("formula", ["x ~ t", "t ~ x", "x ~ center(t)"])
@pytest.mark.parametrize("gap", [False, True])
def test_close_integers_are_refused(container, formula, gap, rng):
    frame = rows(rng, 1)
    if gap:
        frame["t"] = frame.t.astype("Int64").mask(frame.index == 0)
    with pytest.raises(gr.DataError, match=f"Column 't' holds integers {REFUSAL}"):
        gr.ols(formula, container(frame))


def test_a_wide_range_is_judged_over_all_parts(container, rng):
    frame = rows(rng, 10**9)
    frame.loc[5, "x"] = np.nan
    fit, exact = gr.ols("x ~ t", container(frame)), gr.ols("x ~ t", frame.assign(t=frame.t - EPOCH))
    assert_close(fit.coef[1] / exact.coef[1], 1, 1e-7)
    assert_close(fit.se[1] / exact.se[1], 1, 1e-6)
    assert_close(fit.predict(frame[:2]), exact.predict({"t": [0, 1]}), 1e-5)


def test_only_the_used_rows_count(rng):
    frame = rows(rng, 1)
    frame.loc[0, ["t", "x"]] = 0, np.nan
    with pytest.raises(gr.DataError, match=REFUSAL):
        gr.ols("x ~ t", frame)


@pytest.mark.parametrize("sign", [1, -1])
def test_arrays(xp, sign, rng):
    frame = rows(rng, 1)
    t, x = sign * frame.t.to_numpy(), xp(frame.x.to_numpy(copy=True))
    with pytest.raises(gr.DataError, match=f"Column 1 of X .* {REFUSAL}"):
        gr.ols(xp(np.column_stack([np.arange(N_ROWS) % 3, t]), np.int64), x)
    with pytest.raises(gr.DataError, match=f"y holds integers {REFUSAL}"):
        gr.ols(x, xp(t, np.int64))
    with pytest.raises(gr.DataError, match=REFUSAL):
        gr.ols("x ~ t", {"x": x, "t": xp(t, np.int64)})


def test_dask_arrays_masked_arrays_and_accumulators(rng):
    frame = rows(rng, 1)
    t, x = frame.t.to_numpy(), frame.x.to_numpy()
    for predictor in da.from_array(t, 20), np.ma.masked_array(t, np.arange(N_ROWS) == 0):
        with pytest.raises(gr.DataError, match=REFUSAL):
            gr.ols(predictor, x, missing="drop")
    with pytest.raises(gr.DataError, match=REFUSAL):
        gr.Accumulator("x ~ t").update(frame)


def test_integers_that_float64_holds_exactly_are_fitted(rng):
    ticks, noise = 2**20 * np.arange(N_ROWS), rng.normal(size=N_ROWS)
    assert_close(gr.ols(2**60 + ticks, noise).coef[1] / np.polyfit(ticks, noise, 1)[0], 1, 1e-9)


def test_a_constant_is_aliased_and_labels_are_exact(rng):
    frame = rows(rng, 1).assign(c=EPOCH, g=EPOCH + np.arange(N_ROWS) % 2)
    with pytest.warns(gr.FitWarning):
        fit = gr.ols("x ~ C(g) + c", frame)
    assert fit.names[1] == f"C(g)[T.{EPOCH + 1}]"
    assert np.isnan(fit.coef[2])


def test_many_responses():
    x = np.arange(8.0)
    table = pd.DataFrame({"x": x, "u": x**2, "t": 2**60 + 3 * np.arange(8)})
    for given in [
        ("t + u ~ x", table),
        ("t + u ~ x", [table[:4], table[4:]]),
        (x, table[["t", "u"]]),
        (x, {"t": table.t, "u": table.u}),
    ]:
        with pytest.raises(gr.DataError, match="'t' holds integers beyond"):
            gr.ols_many(*given)
    fits = gr.ols_many("t + u ~ x", table.assign(t=table.t - 2**60 + table.u))
    assert_close(fits["t"].coef, [-7, 10], 1e-12)
