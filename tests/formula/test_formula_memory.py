"""A formula takes the memory that the limits state, and none if it is refused."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.data.encoding import scope
from gpureg.linalg import moments


@contextmanager
def taking_under(n_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < n_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("factor", ["cut(x, [0, 0.5, 1])", "C(x > 0.5)"])
def test_a_computed_factor_takes_four_bytes_a_row(factor, rng, monkeypatch, small_blocks):
    small_blocks(1 << 15)
    monkeypatch.setattr(scope, "_STATISTIC_ROWS", 10_000)
    x, y = np.sort(rng.random(3_000_000)), rng.random(3_000_000)
    gr.ols(f"y ~ {factor}", {"x": x[::1000], "y": y[::1000]})
    with taking_under(4 * len(x) + 12e6):
        fit = gr.ols(f"y ~ {factor}", {"x": x, "y": y})
    assert_close(np.cumsum(fit.coef), [y[x <= 0.5].mean(), y[x > 0.5].mean()], 1e-10)


@pytest.mark.parametrize("right", ["C(g, contr.sum)", "C(g):poly(x, 2)"])
def test_dense_dummies_are_not_made_before_the_size_is_checked(right, rng, monkeypatch):
    def refuse(n_columns, *_):
        raise gr.DataError(f"{n_columns} columns")

    monkeypatch.setattr(moments, "check_size", refuse)
    data = {"g": np.arange(20_000) % 5000, "x": rng.random(20_000), "y": rng.random(20_000)}
    with taking_under(50e6), pytest.raises(gr.DataError, match="columns"):
        gr.ols(f"y ~ {right}", data)
