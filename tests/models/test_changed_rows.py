"""A result that reads its rows again notices any change to them, and nothing else."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr

# Each gives a result of (X, y, events) that has yet to read its rows again.
FITS = {
    "ols": lambda X, y, events: gr.ols(X, y),
    "no intercept": lambda X, y, events: gr.ols(X, y, intercept=False),
    "qr": lambda X, y, events: gr.ols(X, y, solver="qr"),
    "logit": lambda X, y, events: gr.logit(X, events),
    "select": lambda X, y, events: gr.select(X, y).fit,
    "group": lambda X, y, events: gr.ols_by(X, y, by=events)[1.0],
}


def make_rows(rng, n_rows=300):
    X = rng.normal(size=(n_rows, 3))
    y = X @ [1, -1, 2] + rng.normal(size=n_rows)
    return X, y, 1.0 * (y + 3 * rng.normal(size=n_rows) > 0)


def swap(arrays):
    # Whole rows trade places, so every sum of the fit stays as it was.
    for array in arrays:
        first = array[3, ...] * 1
        array[3, ...] = array[200, ...]
        array[200, ...] = first


def nudge(arrays):
    arrays[0][17, 1] += 1e-6


@pytest.mark.parametrize("change", [swap, nudge])
@pytest.mark.parametrize("name", FITS)
def test_a_change_is_noticed(name, change, xp, rng):
    arrays = [xp(each) for each in make_rows(rng)]
    fit = FITS[name](*arrays)
    with xp.place.active():
        change(arrays)
    with pytest.raises(gr.DataError, match="has changed"):
        _ = fit.residuals


@pytest.mark.parametrize(
    "read",
    [
        lambda fit: fit.fitted,
        lambda fit: fit.influence(),
        lambda fit: fit.with_cov("HC3"),
        lambda fit: fit.with_cov(cluster=np.arange(300) % 20),
        lambda fit: fit.cross_validate(),
        lambda fit: fit.plot_effect("x1"),
    ],
)
def test_every_reader_checks(read, rng):
    arrays = make_rows(rng)
    fit = gr.ols(*arrays[:2])
    swap(arrays)
    with pytest.raises(gr.DataError, match="has changed"):
        read(fit)


def test_a_part_that_is_sorted_after_the_fit(rng):
    X, y, _ = make_rows(rng)
    frame = pd.DataFrame({"x": X[:, 0], "y": y})
    parts = [frame[:150].copy(), frame[150:].copy()]
    fit = gr.ols("y ~ x", parts)
    parts[0].iloc[:] = parts[0].sort_values("x").to_numpy()
    with pytest.raises(gr.DataError, match="has changed"):
        _ = fit.residuals


def test_lazy_residuals_check_when_they_are_computed(rng):
    X, y, _ = make_rows(rng)
    lazy = da.arange(300, chunks=100).map_blocks(lambda rows: y[rows], dtype=float)
    residuals = gr.ols(da.from_array(X, chunks=(100, 3)), lazy).residuals
    y[5] += 1
    with pytest.raises(gr.DataError, match="has changed"):
        residuals.compute()


@pytest.mark.parametrize("seed", range(12))
def test_unchanged_rows_raise_no_alarm(seed, xp):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.integers(20, 6000))
    units, shifts = 10.0 ** rng.integers(-30, 30, 3), rng.choice([0, 1e3, 1e7], 3)
    X, y, _ = make_rows(rng, n_rows)
    weights = rng.exponential(size=n_rows) ** 4 if seed % 2 else None
    fit = gr.ols(xp((X + shifts) * units), xp(y), weights=xp(weights))
    assert_close(xp.host(fit.residuals), gr.ols(X, y, weights=weights).residuals, 0, 1e-5)
