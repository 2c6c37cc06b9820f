"""Fixtures that run one suite on every backend, placement and kernel.

With GPUREG_TEST_DEVICE=1, CuPy's arrays are on that device while device 0 is current. With
GPUREG_TEST_STREAM=1, its tests run on a non-blocking stream. With GPUREG_REQUIRE_CUPY=1, a run
fails if a test on CuPy is skipped, or none passes.
"""

import importlib.util
import os
import signal
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest

from gpureg.backend import devices, place
from gpureg.backend.kernels import jit, sizes
from gpureg.backend.place import HOST, Place
from gpureg.data.tables import workers


def _strict():
    import array_api_strict as strict

    # Its second device refuses to mix with NumPy, which catches stray transfers with no GPU.
    return Place(strict, strict.Device("device1"))


def _torch():
    import array_api_compat.torch as torch

    return Place(torch, torch.device("cpu"))


def _cupy():
    return devices.choose_place(f"cuda:{os.environ.get('GPUREG_TEST_DEVICE', 0)}", HOST, 0, 0)


# Each name gives the place, and whether factor-sized work stays there too.
BACKENDS = {"numpy": (lambda: HOST, False), "numba": (lambda: HOST, False)}
for name, maker, present in [
    ("strict", _strict, True),
    ("torch", _torch, importlib.util.find_spec("torch") is not None),
    ("cupy", _cupy, devices.has_gpu()),
]:
    if present:
        BACKENDS[name] = (maker, False)
        BACKENDS[f"{name}-resident"] = (maker, True)


@dataclass
class Backend:
    name: str
    place: Place

    def __call__(self, values, dtype=np.float64):
        """Return `values` as an array of this backend."""
        return None if values is None else self.place.put(np.asarray(values, dtype=dtype))

    def host(self, array):
        """Check that a result is float64 and on this backend's device, and return it as NumPy."""
        assert place.place_of(array) == self.place
        assert array.dtype == self.place.xp.float64
        return place.to_host(array)


@pytest.fixture(autouse=True)
def portable_kernels(monkeypatch):
    """Keep the outcome of a test from depending on the work before it, or on the kernel cache.

    Searches are compiled, and all else is portable until `jit.load()`. No compiler is started,
    by the processes that a test starts either.
    """

    def obtain(*key, **_):
        is_wanted = jit._is_pinned or key[0].startswith("gpureg.search")
        return jit.prepared(key) if is_wanted else None

    monkeypatch.setattr(jit, "obtain", obtain)
    monkeypatch.setattr(jit, "_is_pinned", False)
    monkeypatch.setenv("GPUREG_KERNELS", "portable")


@pytest.fixture(autouse=True)
def dask_frames_use_graphs(monkeypatch):
    """The tests' frames are so small that they would otherwise never reach a scheduler."""
    monkeypatch.setattr(workers, "LOCAL_CELLS", 0)


@pytest.fixture
def fused_kernels(monkeypatch, portable_kernels):
    jit.load()
    monkeypatch.setattr(sizes, "SMALLEST_BLOCK", 0)


@pytest.fixture(params=["cupy"])
def _on_cupy():
    """Puts "cupy" in a test's name, by which it can be chosen."""


@pytest.fixture
def cupy_backend(_on_cupy, gpu):
    """For a test that runs on CuPy alone."""
    return Backend("cupy", gpu)


@pytest.fixture
def on(cupy_backend, monkeypatch):
    """CuPy with the tuned path, whatever the environment says, and its device current."""
    monkeypatch.delenv("GPUREG_CUDA_KERNELS", raising=False)
    with cupy_backend.place.active():
        yield cupy_backend


@pytest.fixture
def gpu():
    if "cupy" not in BACKENDS:
        pytest.skip("there is no GPU")
    import cupy

    with ExitStack() as stack:
        own = _cupy()
        if os.environ.get("GPUREG_TEST_STREAM"):
            with own.device:
                stream = cupy.cuda.Stream(non_blocking=True)
                stream.use()
            stack.callback(_back_to_the_default_stream, own.device, stream)
        yield own


def _back_to_the_default_stream(device, stream):
    with device:
        stream.synchronize()
        type(stream).null.use()


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if not os.environ.get("GPUREG_REQUIRE_CUPY") or hasattr(session.config, "workerinput"):
        return
    passed, skipped = (
        [report.nodeid for report in reporter.stats.get(outcome, []) if "cupy" in report.nodeid]
        for outcome in ("passed", "skipped")
    )
    if skipped or not passed:
        reporter.write_line(
            f"Tests on CuPy: {len(passed)} passed, and these were skipped: {skipped}"
        )
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(params=list(BACKENDS))
def xp(request, monkeypatch):
    maker, resident = BACKENDS[request.param]
    if resident:
        monkeypatch.setattr(place, "HOST_FACTOR_LIMIT", 0)
    if request.param == "numba":
        request.getfixturevalue("fused_kernels")
    if request.param.startswith("cupy"):
        request.getfixturevalue("gpu")
    return Backend(request.param, maker())


@pytest.fixture
def small_blocks(monkeypatch):
    """Cut even a small input into many blocks."""

    def cut(cells=2000):
        limits = {"_HOST_CELLS": cells, "_NUMBA_CELLS": cells, "_DEVICE_CELLS": 3 * cells}
        limits |= {"_CUDA_ROWS": cells // 6, "_FEWEST_ROWS": 7, "_WIDE_ROWS_EACH": 0}
        for name, limit in limits.items():
            monkeypatch.setattr(sizes, name, limit)

    cut()
    return cut


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores interrupts."""
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, former)
