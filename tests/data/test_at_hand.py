"""Small Dask frames whose partitions are in this process."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.data.tables import workers


@pytest.fixture(autouse=True)
def local_cells(monkeypatch):
    monkeypatch.setattr(workers, "LOCAL_CELLS", 10_000)


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(rng.normal(size=(203, 3)), columns=["y", "x", "z"])
    frame.loc[[3, 150], "z"] = np.nan
    kinds = pd.Categorical(rng.choice(list("abc"), 203), list("cab"))
    return frame.assign(hit=frame.y > 0, g=kinds, firm=rng.choice(list("klmnop"), 203))


@pytest.fixture(params=["from_pandas", "persisted"])
def lazy(request, frame):
    lazy = dd.from_pandas(frame, npartitions=4)
    return lazy.persist() if request.param == "persisted" else lazy


def no_scheduler():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("A graph was run."))


@pytest.mark.parametrize(
    "fit",
    [
        lambda data: gr.ols("y ~ x + z + g", data, cov="HC3"),
        lambda data: gr.ols("y ~ poly(x, 2) + z", data, cluster="firm", weights=np.arange(203) % 4),
        lambda data: gr.logit("hit ~ x + z + firm", data),
        lambda data: gr.ols("y ~ x + z | firm", data),
        lambda data: gr.ols(data[["x", "z"]], data["y"], missing="drop"),
    ],
)
def test_no_graph_is_run_and_vectors_keep_the_partitions(fit, lazy, frame):
    with no_scheduler():
        found, expected = fit(lazy), fit(frame)
        assert found.names == expected.names
        assert_close(found.se, expected.se, 1e-10)
        residuals = found.residuals
    assert isinstance(residuals, da.Array)
    assert residuals.chunks == (tuple(lazy.map_partitions(len).compute()),)
    assert_close(residuals.compute(), expected.residuals, 1e-9, 1e-12)


def test_predictions_are_dask_arrays(lazy, frame):
    fit = gr.ols("y ~ x + z + g", frame)
    assert_close(fit.predict(lazy).compute(), fit.predict(frame), 1e-12)


def test_a_larger_frame_goes_to_the_scheduler(lazy, monkeypatch):
    monkeypatch.setattr(workers, "LOCAL_CELLS", 1000)
    with no_scheduler(), pytest.raises(pytest.fail.Exception):
        gr.ols("y ~ x", lazy)


def test_rows_beside_it_must_match(lazy, frame):
    with pytest.raises(gr.DataError, match="different indexes"):
        gr.ols("y ~ x", lazy, weights=frame.x.abs()[::-1])
    with pytest.raises(gr.DataError, match="202 rows"):
        gr.ols("y ~ x", lazy, weights=np.ones(202))


def test_partitions_of_other_types_are_not_joined(frame, monkeypatch):
    last = frame[100:].assign(g=frame.g.cat.reorder_categories(list("bac")))
    parts = [dask.delayed(part) for part in (frame[:100], last)]
    lazy = dd.from_delayed(parts, meta=frame[:0], verify_meta=False).persist()
    found = gr.ols("y ~ x + g", lazy)
    monkeypatch.setattr(workers, "LOCAL_CELLS", 0)
    assert found.names == gr.ols("y ~ x + g", lazy).names != gr.ols("y ~ x + g", frame).names
