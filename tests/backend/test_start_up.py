"""No fit waits for a compiler that it can do without, and none is left behind."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from scipy import sparse

import gpureg as gr
from gpureg.backend import devices
from gpureg.backend.kernels import background, jit, store
from gpureg.backend.kernels.block import Layout
from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.jit import obtain
from gpureg.backend.kernels.loops import Loop
from gpureg.backend.kernels.portable import PORTABLE
from gpureg.backend.place import HOST
from gpureg.search.penalised import active_set, descent

KEY = ("little_kernels",)
MODULE = """
import os, time
from gpureg.backend.kernels.compiled.compiler import kernel

time.sleep(float(os.environ.get("DAWDLE", 0)))

@kernel("i8(i8)")
def twice(x):
    return 2 * x
"""


@pytest.fixture
def anew(tmp_path, monkeypatch):
    """Start with an empty cache. Return a function that forgets what the process has done."""
    (tmp_path / "little_kernels.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("GPUREG_KERNELS")
    monkeypatch.setattr(jit, "obtain", obtain)

    def forget():
        background._stop_all()
        store.folder.cache_clear()
        sys.modules.pop(KEY[0], None)
        monkeypatch.setattr(background, "_started", {})
        for name in "_loaded", "_unavailable", "_spent":
            empty = getattr(jit, name).copy()
            empty.clear()
            monkeypatch.setattr(jit, name, empty)

    forget()
    yield forget
    forget()


def test_another_process_compiles_what_is_missing_or_damaged(anew):
    for _ in range(2):
        assert obtain(*KEY, seconds=1.0) is None
        assert background._started[KEY].wait() == 0
        module = obtain(*KEY, seconds=1.0)
        assert module.twice(21) == 42
        assert not module.twice.stats.cache_misses
        (entry,) = store.folder().glob("*.nbc")
        entry.write_bytes(b"damaged")
        anew()


def test_a_full_cache_is_loaded_only_once_that_pays(anew):
    jit.prepared(KEY)
    anew()
    assert not any(obtain(*KEY, seconds=0.0) for _ in range(1000))
    assert [bool(obtain(*KEY, seconds=0.2)) for _ in range(3)] == [False, False, True]
    anew()
    assert obtain(*KEY, seconds=1.0)
    assert not background._started


def test_a_load_imports_nothing_that_only_the_compiler_needs(anew, tmp_path):
    (tmp_path / "array_kernels.py").write_text(
        "import numpy as np\n"
        "from gpureg.backend.kernels.compiled.compiler import kernel\n"
        "largest = kernel('f8[:](i8)')(lambda n: np.full(n, np.arange(n * 1.0).max()))"
    )
    code = (
        "import sys, array_kernels as own\n"
        "print(own.largest(2), 'scipy.linalg' in sys.modules, 'numba.np.arraymath' in sys.modules)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) for _ in range(2)]
    assert runs[0].split() == [b"[1.", b"1.]", b"True", b"True"]
    assert runs[1].split() == [b"[1.", b"1.]", b"False", b"False"]


def test_a_cluster_takes_the_kernels_only_once_every_worker_has_them(anew, monkeypatch):
    from distributed import Client, LocalCluster

    def chosen():
        return devices.choose_kernels(HOST, Layout(3, True), 10**6, streamed=True, by_dask=True)

    # This process has its kernels. The worker's are the little ones, which its cache lacks.
    monkeypatch.setattr(jit, "for_job", lambda *_, **__: "compiled")
    monkeypatch.setattr(jit, "DENSE", KEY[0])
    assert chosen() == "compiled"
    with (
        LocalCluster(1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        assert chosen() is PORTABLE
        assert not any(client.run(lambda: "numba" in sys.modules).values())
        client.run(lambda key: background._started[key].wait(), KEY)
        assert chosen() == "compiled"


def test_without_a_cache_only_a_job_that_repays_it_waits_for_the_compiler(anew, tmp_path):
    (tmp_path / "cache").touch()
    assert not any(obtain(*KEY, seconds=1.0, compiling=3.0) for _ in range(5))
    assert not background._started
    assert obtain(*KEY, seconds=4.0, compiling=3.0).twice(1) == 2


def test_the_setting_pins_the_path(anew, monkeypatch):
    monkeypatch.setenv("GPUREG_KERNELS", "compiled")
    assert obtain(*KEY, seconds=0.0)
    monkeypatch.setenv("GPUREG_KERNELS", "portable")
    assert obtain(*KEY, seconds=1e9, compiling=1.0) is None
    monkeypatch.setenv("GPUREG_KERNELS", "fast")
    with pytest.raises(gr.DeviceError, match="GPUREG_KERNELS must be"):
        obtain(*KEY, seconds=0.0)


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_the_compiler_ends_with_its_parent_and_not_with_a_fork(anew, tmp_path, ending):
    # The compiler inherits a pipe, which reaches its end only when that process is gone.
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import functools, os, subprocess, sys\n"
        "from gpureg.backend.kernels import background, jit\n"
        "subprocess.Popen = functools.partial(subprocess.Popen, pass_fds=[os.dup(1)])\n"
        f"assert jit.obtain(*{KEY}, seconds=1.0) is None\n"
        "if not os.fork():\n"
        "    sys.exit()\n"
        "os.wait()\n"
        f"print(background.is_compiling({KEY}), flush=True)\n{ending}"
    )
    start, environment = time.monotonic(), os.environ | {"DAWDLE": "300"}
    run = subprocess.run([sys.executable, script], capture_output=True, env=environment, check=True)
    assert (run.stdout, run.stderr) == (b"True\n", b"")
    assert time.monotonic() - start < 200
    assert not list(store.folder().iterdir())


def test_small_searches_need_no_compiler(anew):
    code = (
        "import sys, numpy as np, gpureg as gr\n"
        "X = np.random.default_rng(0).normal(size=(200, 6))\n"
        "X, y = X[:, 1:], X[:, :3].sum(axis=1)\n"
        "gr.lasso(X, y), gr.lasso(X, y > 0, family='binomial'), gr.select(X, y)\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not store.folder().exists()


LOOPS = [
    each for own in (active_set, descent) for each in vars(own).values() if isinstance(each, Loop)
]


@pytest.mark.filterwarnings("ignore:The best penalty")
@pytest.mark.parametrize(
    ("family", "shape", "kind"),
    [
        ("gaussian", (60, 8), np.asarray),
        ("binomial", (60, 8), np.asarray),
        ("poisson", (20, 30), np.asarray),
        ("binomial", (60, 8), sparse.csr_array),
    ],
)
def test_python_and_the_compiled_loops_agree(family, shape, kind, rng, monkeypatch):
    X = rng.normal(size=shape) * (rng.random(shape) < 0.4)
    y = (X[:, :2].sum(axis=1) + rng.normal(size=len(X)) > 0) * 1.0
    options = {"family": family, "penalty": [0.1, 0.03, 0.01], "cv": 3, "l1_ratio": 0.8}
    compiled = gr.elastic_net(kind(X), y, **options)
    # No call has needed a version beyond those that were prepared.
    assert len(active_set.solve_path.version(kernel).signatures) <= 1
    assert len(active_set.newton_steps.version(kernel).signatures) <= 1
    assert len(descent.descend.version(kernel).signatures) <= 2
    monkeypatch.setattr(jit, "obtain", lambda *_, **__: None)
    for each in LOOPS:
        monkeypatch.setattr(each, "loaded", None)
    plain = gr.elastic_net(kind(X), y, **options)
    np.testing.assert_allclose(plain.coef, compiled.coef, atol=1e-9)
    np.testing.assert_allclose(plain.cv_mean, compiled.cv_mean, rtol=1e-7)
