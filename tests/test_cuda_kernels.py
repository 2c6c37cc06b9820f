"""The CUDA kernels: compiled for real cards, run on the host, and run on a GPU if there is one."""

import ctypes
import shutil
import subprocess
import types
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, coefficient_error, conditioned, exact_fit
from test_kernels import STORAGE

import gpureg as gr
from gpureg.backend import cuda, cuda_fused, devices, products, staging
from gpureg.backend.block import Block, Layout
from gpureg.backend.place import HOST, to_host

needs_gpu = pytest.mark.skipif(not devices.has_gpu(), reason="there is no GPU")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("width", "single"), [(1, False), (10, True), (34, False), (128, False), (128, True)]
)
def test_the_kernels_compile(width, single, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    macros = cuda_fused.macros(width, single=single)
    options = [
        f"-arch={architecture}".encode(),
        *(f"-D{name}={value}".encode() for name, value in macros.items()),
    ]
    _, program = nvrtc.nvrtcCreateProgram(cuda_fused.SOURCE.read_bytes(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0


@pytest.fixture(scope="module")
def host_kernel(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("there is no C++ compiler")

    @cache
    def build(source, macros):
        library = tmp_path_factory.mktemp("kernel") / "kernel.so"
        defined = [f'-DKERNELS="{source}"', *(f"-D{name}={value}" for name, value in macros)]
        shim = Path(__file__).with_name("cuda_on_host.h")
        subprocess.run(
            ["g++", "-shared", "-fPIC", "-pthread", *defined, "-x", "c++", shim, "-o", library],
            check=True,
        )
        return ctypes.CDLL(str(library))

    def raw_kernel(source, name, macros):
        def launch(grid, _, arguments):
            words = np.array(
                [a.ctypes.data if isinstance(a, np.ndarray) else int(a) for a in arguments]
            )
            getattr(build(source, macros), f"launch_{name}")(
                grid[0], ctypes.c_void_p(words.ctypes.data)
            )

        return launch

    return raw_kernel


@pytest.fixture(params=["host", pytest.param("cupy", marks=needs_gpu)])
def place(request, monkeypatch):
    if request.param == "cupy":
        return devices.choose_place("cuda", HOST, 0, 0)
    monkeypatch.setattr(cuda, "raw_kernel", request.getfixturevalue("host_kernel"))
    monkeypatch.setattr(cuda, "address", lambda array: array.ctypes.data)
    monkeypatch.setattr(cuda, "multiprocessors", lambda _: 1)
    monkeypatch.setattr(cuda_fused, "variant", cuda_fused.Variant(32, 4096, 2))
    return HOST


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize(("width", "intercept"), [(1, False), (9, True), (22, True), (45, False)])
def test_the_kernels_match_the_portable_functions(width, intercept, storage, place, rng):
    n_rows, size = 700, width + intercept + 1
    dense = STORAGE[storage](rng.normal(3, 1, size=(n_rows, width)))
    weights = rng.uniform(size=n_rows)
    block = Block(
        HOST,
        Layout(size - 1, intercept),
        n_rows,
        dense,
        (),
        rng.normal(size=n_rows),
        weights if intercept else None,
    )
    centre = rng.normal(size=size) * (np.arange(size) >= intercept)
    matrix = rng.normal(size=(size, 3))
    for each in block, block.take(np.flatnonzero(weights < 0.7)), block.take(np.arange(0)):
        moved = each.moved(place), place.put(centre)
        found, expected = to_host(cuda_fused.gram(*moved)), products.gram(each, centre).dense
        assert_close(found, expected, 1e-12, 1e-10)
        assert np.array_equal(found, to_host(cuda_fused.gram(*moved)))
        assert_close(
            to_host(cuda_fused.times(*moved, place.put(matrix))),
            products.times(each, centre, matrix),
            0,
            1e-11,
        )
        if width == 9:
            assert_close(
                to_host(cuda_fused.gram(*moved, single=True)), expected, 0, 1e-6 * expected.max()
            )


@pytest.mark.parametrize(
    "stored",
    [np.asarray, np.asfortranarray, lambda a: a[::-1, ::2], lambda a: a.astype(">f4"), np.ravel],
)
def test_a_staging_buffer_is_not_refilled_before_its_copy_is_done(stored, monkeypatch, rng):
    pending, buffers = [], []

    def send(target, staged):
        # As on a device, the copy happens some time before the event is reached.
        pending.append(cache(lambda: np.copyto(target, staged)))
        return types.SimpleNamespace(synchronize=pending[-1])

    monkeypatch.setattr(cuda, "send", send)
    monkeypatch.setattr(
        cuda, "pinned_bytes", lambda size: buffers.append(np.empty(size, np.uint8)) or buffers[-1]
    )
    monkeypatch.setattr(staging, "BUFFER_BYTES", 2048)
    monkeypatch.setattr(staging, "_per_thread", types.SimpleNamespace())
    array = stored(rng.normal(size=(200, 30)))
    result = staging.upload(array, np)
    for copy in pending:
        copy()
    assert np.array_equal(result, array)
    assert len(buffers) == 4 < len(pending)


@pytest.mark.parametrize(
    ("condition", "noise", "single"),
    [(2, 1, True), (2, 0.05, True), (100, 1, False), (2, 1e-6, False)],
)
@pytest.mark.parametrize("unit", [1, 1e-25, 1e25])
def test_single_precision_keeps_its_digits_or_steps_aside(condition, noise, single, unit, xp, rng):
    X, y = conditioned(rng, 5000, 4, condition, noise)
    X, weights = (X + 1000) * [unit, 1, 1, 1], rng.uniform(size=5000)
    fit = gr.ols(xp(X), xp(y), weights=xp(weights), precision="single")
    single = single and unit == 1 and xp.place is not HOST
    coef, se, rss = exact_fit(X, y, weights)
    assert fit.precision == ("single" if single else "double")
    assert f"in {fit.precision} precision" in " ".join(str(fit).split())
    assert coefficient_error(xp.host(fit.coef), coef, se) < 1e-10
    assert_close(xp.host(fit.se), se, 1e-5 if single else 1e-10)
    assert_close([fit.rss, weights @ xp.host(fit.residuals) ** 2], rss, 1e-9)


@needs_gpu
def test_cupy_array_of_more_than_two_to_the_31_cells():
    import cupy

    if cupy.cuda.Device().mem_info[0] < 14e9:
        pytest.skip("the card has too little free memory")
    X = cupy.random.random_sample((2**28 + 5, 8), dtype=cupy.float32)
    y = 2 * X[:, 7] + cupy.random.standard_normal(len(X), dtype=cupy.float32)
    y[-1] = 1e6
    fit = gr.ols(X, y)
    assert fit.nobs == len(X)
    assert_close(fit.rss, len(X) + 1e12, 1e-4)
    assert abs(float(fit.coef[8]) - 2) < 6 * float(fit.se[8])
