"""Containers whose arrays are on a GPU: streams, a second device, and what crosses the bus."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.backend import cuda, devices
from gpureg.backend.place import to_host
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.report.tables import Interval

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.usefixtures("cupy_backend")
two_devices = pytest.mark.skipif(
    not devices.has_gpu() or cuda.device_count() < 2, reason="there are not two GPUs"
)


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(600, 3))
    return X, X @ [1, 2, 3] + rng.normal(size=600), np.arange(600) % 12


def on(index, *arrays):
    with cupy.cuda.Device(index):
        return [cupy.asarray(array) for array in arrays]


@pytest.mark.parametrize("lazy", ["X", "y", "both", "neither"])
def test_dask_inside_a_stream_that_does_not_block(lazy, rows):
    X, y, labels = rows
    expected = gr.ols(2 * X, 3 * y, cluster=labels)
    with cupy.cuda.Stream(non_blocking=True):
        left, right, groups = on(0, X, y, labels)
        left, right, device = 2 * left, 3 * right, None
        if lazy == "neither":
            left, device = da.from_array(2 * X, (50, 3)), "cuda"
        if lazy in ("X", "both"):
            left = da.from_array(left, (50, 3), asarray=False)
        if lazy in ("y", "both"):
            right = da.from_array(right, 70, asarray=False) + 0
        fit = gr.ols(left, right, cluster=groups, device=device)
        assert_close(to_host(fit.se), expected.se, 1e-10)
        assert_close(to_host(fit.with_cov("HC3").se), expected.with_cov("HC3").se, 1e-10)
        assert_close(fit.influence().to_pandas(), expected.influence().to_pandas(), 0, 1e-10)


def check_on_second_device(rows, device):
    X, y, labels = rows
    expected = gr.ols(X, y, cluster=labels)
    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abc")).assign(y=y, g=labels), 10)
    for fit in (
        gr.ols(da.from_array(X, (60, 3)), y, cluster=labels, device=device),
        gr.ols("y ~ a + b + c", frame, cluster="g", device=device),
    ):
        assert_close(fit.se, expected.se, 1e-10)
        assert_close(fit.residuals.compute(), expected.residuals, 0, 1e-10)
        chunks = fit._sample.design.chunks
        assert set(chunks.each(lambda chunk: cupy.cuda.Device().id)) == {1}


@two_devices
def test_dask_threads_use_the_chosen_device(rows):
    check_on_second_device(rows, "cuda:1")
    with cupy.cuda.Device(1):
        check_on_second_device(rows, "cuda")


@two_devices
@pytest.mark.filterwarnings("ignore")
def test_dask_processes_use_the_chosen_device(rows):
    from distributed import Client, LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster):
        check_on_second_device(rows, "cuda:1")
        with cupy.cuda.Device(1):
            fit = gr.ols(da.from_array(rows[0], (60, 3)), rows[1], cov="HC1", device="cuda")
    assert_close(fit.se, gr.ols(*rows[:2], cov="HC1").se, 1e-10)


@two_devices
def test_tables_with_arrays_on_a_device_that_is_not_current(rows):
    X, y, labels = rows
    x1, y1, g1 = on(1, X[:, 0], y, labels)
    expected, data = gr.ols(X[:, 0], y, cluster=labels), {"x": x1, "y": y1, "g": g1, "w": 2}
    halves = [{"x": x1[part], "y": y1[part]} for part in (slice(250), slice(250, None))]
    for fit in (
        gr.ols(pd.DataFrame({"x": X[:, 0]}), y1, cluster=g1),
        gr.ols("y ~ x", data, weights="w", cluster="g"),
        gr.ols("y ~ x", halves, weights=2, cluster=g1),
    ):
        assert_close(to_host(fit.se), expected.se, 1e-10)
    batch = gr.ols_many("y + g ~ x", data)
    assert_close(to_host(batch.coef)[0], expected.coef, 1e-10)


def test_a_device_scalar_is_a_label(rows):
    X, y, _ = rows
    left, hit = on(0, X, (y + 9 * np.sin(np.arange(600)) > 0).astype(int))
    fit = gr.logit(left, hit, event=hit.min())
    assert fit.event == 0
    assert_close(to_host(fit.coef), -to_host(gr.logit(left, hit).coef), 1e-10)


def counting():
    """Return a context that counts transfers, which only a simulated device can do."""
    return pytest.importorskip("hostcuda").counting()


def test_no_constant_column_is_sent_to_the_device(rng):
    n = 100_000
    X, Y = on(0, rng.normal(size=(n, 2)), rng.normal(size=(n, 2)))
    data = {"a": X[:, 0], "u": Y[:, 0], "v": Y[:, 1]}
    for arguments in (X, Y), ({"a": X[:, 0]}, Y), ("u + v ~ a", data):
        # The first call also runs the kernels' self-check.
        gr.ols_many(*arguments, weights=2.0)
        with counting() as cost:
            gr.ols_many(*arguments, weights=2.0)
        assert cost.bytes["to_device"] < n


class DeviceIndex:
    """Like cuDF's index, it refuses to be read on the host unless it is asked to move."""

    def __iter__(self):
        raise TypeError("Implicit conversion to a host object is not allowed")

    def __len__(self):
        return 2

    def to_pandas(self):
        return pd.Index(["p", "q"])


def test_an_index_on_the_device():
    table = Interval(*on(0, *np.ones((4, 2))), _index=DeviceIndex()).to_pandas()
    assert table.index.tolist() == ["p", "q"]


def test_a_frame_of_responses_stays_on_the_device(rows, monkeypatch):
    from gpureg.data.tables import containers, frames
    from gpureg.data.tables.table import Numbers

    class DeviceFrame(pd.DataFrame):
        def to_cupy(self):
            raise AssertionError("the columns are read one by one")

        def to_numpy(self):
            raise AssertionError("the responses were downloaded")

    X, y, _ = rows
    monkeypatch.setattr(frames, "from_series", lambda s, *_, **__: Numbers(cupy.asarray(s.values)))
    monkeypatch.setitem(containers._kinds, DeviceFrame, "frame")
    batch = gr.ols_many(*on(0, X), DeviceFrame({3: y, 5: -y}))
    assert list(batch.keys) == [3, 5]
    assert_close(to_host(batch.coef)[1], -gr.ols(X, y).coef, 1e-10)


@pytest.mark.parametrize("gap", [0.0, np.nan])
def test_learning_a_formula_downloads_nothing_for_each_row(gap, rng):
    n = 100_000
    x = rng.normal(size=n)
    x[7] += gap
    data = dict(zip("xyg", on(0, x, rng.normal(size=n), np.arange(n) % 5), strict=True))
    # The first call also runs the kernels' self-check.
    open_design("y ~ scale(x) + C(g)", data, RowOptions(weights=2))
    with counting() as cost:
        open_design("y ~ scale(x) + C(g)", data, RowOptions(weights=2))
    assert cost.bytes["to_host"] + cost.bytes["to_device"] < n / 10
