"""Fixtures that run one suite on every backend, placement and kernel."""

import importlib.util
from dataclasses import dataclass

import numpy as np
import pytest

from gpureg.backend import devices, jit, passes, place
from gpureg.backend.place import HOST, Place


def _strict():
    import array_api_strict as strict

    # Its second device refuses to mix with NumPy, which catches stray transfers with no GPU.
    return Place(strict, strict.Device("device1"))


def _torch():
    import array_api_compat.torch as torch

    return Place(torch, torch.device("cpu"))


def _cupy():
    return devices.choose_place("cuda", HOST, 0, 0)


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
    """Keep the outcome of a test from depending on how much work ran before it."""
    monkeypatch.setattr(jit, "_kernels", None)
    monkeypatch.setattr(jit, "_cells_seen", -np.inf)


@pytest.fixture
def fused_kernels(monkeypatch, portable_kernels):
    jit.load()
    monkeypatch.setattr(jit, "SMALLEST_BLOCK", 0)


@pytest.fixture(params=list(BACKENDS))
def xp(request, monkeypatch):
    maker, resident = BACKENDS[request.param]
    if resident:
        monkeypatch.setattr(place, "HOST_FACTOR_LIMIT", 0)
    if request.param == "numba":
        request.getfixturevalue("fused_kernels")
    return Backend(request.param, maker())


@pytest.fixture
def small_blocks(monkeypatch):
    """Cut even a small input into many blocks."""

    def cut(cells=2000):
        for name in ("_HOST_CELLS", "_FUSED_CELLS", "_DEVICE_CELLS"):
            monkeypatch.setattr(passes, name, cells)
        monkeypatch.setattr(passes, "_FEWEST_ROWS", 7)

    cut()
    return cut


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)
