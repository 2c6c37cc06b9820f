"""Frequencies give the design of the repeated rows, from every kind of input."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import on_backend
from numpy.testing import assert_allclose

import gpureg as gr

FORMULA = "y ~ scale(x) + poly(z, 2) + ns(u, 3) + cr(v, 4, constraints='center') + g"


@pytest.fixture
def rows(rng):
    d = pd.DataFrame(rng.normal(size=(50, 5)), columns=list("xzuvy"))
    d["g"], d["f"] = rng.choice(list("abc"), 50), rng.integers(0, 5, 50)
    d["w"] = rng.uniform(0.5, 2, 50)
    d.loc[0, ["g", "f", "u"]] = "only here", 0, 40.0
    d.loc[1, "w"] = 0.0
    return d


def repeated(rows):
    return rows.loc[rows.index.repeat(rows.f)].reset_index(drop=True)


def assert_same(fit, expected):
    assert (fit.names, fit.nobs, fit.df_resid) == (expected.names, expected.nobs, expected.df_resid)
    assert_allclose(fit.table(), expected.table(), 1e-8)
    assert_allclose((fit.loglik, fit.bic), (expected.loglik, expected.bic), 1e-11)


@pytest.mark.parametrize("weights", [None, "w"])
def test_learned_states_are_those_of_the_repeated_rows(rows, xp, weights):
    fit = gr.ols(FORMULA, on_backend(rows, xp), weights=weights, frequencies="f")
    assert_same(fit, gr.ols(FORMULA, repeated(rows), weights=weights))


def test_parts_and_gaps(rows, tmp_path):
    rows.loc[5, "x"] = np.nan
    expected = gr.ols(FORMULA, repeated(rows.drop(7)), weights="w")
    rows["f"] = rows.f.where(rows.index != 7)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for data in [rows[:9], rows[9:]], tmp_path / "rows.csv", dd.from_pandas(rows, 2):
        assert_same(gr.ols(FORMULA, data, weights="w", frequencies="f"), expected)


def test_arrays(rows, xp):
    long = repeated(rows)
    expected = gr.ols(long[["x", "z"]].to_numpy(), long.y, weights=long.w)
    X, y, w, f = xp(rows[["x", "z"]]), xp(rows.y), xp(rows.w), xp(rows.f, np.int64)
    assert_same(gr.ols(X, y, weights=w, frequencies=f), expected)


def test_dask_arrays_frames_and_accumulators(rows):
    long, X = repeated(rows), rows[["x", "z"]].to_numpy()
    expected = gr.ols(long[["x", "z"]].to_numpy(), long.y)
    lazy = [da.from_array(each, 20) for each in (X, rows.y.to_numpy(), rows.f.to_numpy())]
    assert_same(gr.ols(*lazy[:2], frequencies=lazy[2]), expected)
    assert_same(
        gr.ols(rows[["x", "z", "f"]], rows.y, frequencies="f", names=["x1", "x2"]), expected
    )
    chunks = gr.Accumulator()
    for part in slice(0, 20), slice(20, 50):
        chunks.update(X[part], rows.y[part], frequencies=rows.f[part])
    assert_same(chunks.fit(), expected)


def test_huge_counts_take_no_time_or_memory(rows):
    fit = gr.ols("y ~ bs(x, 5)", rows, frequencies="f * 1e12")
    assert fit.nobs == int(rows.f.sum()) * 10**12


@pytest.mark.parametrize("bad", [0.5, -1, np.inf])
def test_only_counts_are_taken(rows, bad):
    rows["f"] = np.where(rows.index == 7, bad, rows.f)
    with pytest.raises(gr.DataError, match="row 7"):
        gr.ols("y ~ x", rows, frequencies="f")
    with pytest.raises(gr.DataError, match=r"whole numbers .* row 7"):
        gr.ols(rows.x.to_numpy(), rows.y, frequencies=rows.f)


def test_a_missing_count_is_named(rows):
    with pytest.raises(gr.DataError, match=r"frequencies has a missing value .* row 7"):
        gr.ols(rows.x.to_numpy(), rows.y, frequencies=rows.f.where(rows.index != 7))


@pytest.mark.parametrize("options", [None, {"family": "poisson"}, {"family": "gamma"}])
def test_leaving_one_out_leaves_out_one_copy(options, xp):
    x, y, counts = np.arange(8.0), np.array([1, 3, 2, 5, 4, 9, 6, 8.0]), np.arange(8) % 4
    fitter, options = (gr.glm, options) if options else (gr.ols, {})
    short = fitter(xp(x), xp(y), frequencies=xp(counts, None), **options)
    long = fitter(np.repeat(x, counts), np.repeat(y, counts), **options)
    np.testing.assert_allclose(short.cross_validate("loo"), long.cross_validate("loo"), 1e-6)
