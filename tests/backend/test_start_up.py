"""No fit waits for a compiler that it can do without, and none is left behind."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
from scipy import sparse

import gpureg as gr
from gpureg.backend.kernels import background, jit, store
from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.jit import obtain
from gpureg.backend.kernels.loops import Loop
from gpureg.search.penalised import active_set, columns, descent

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


@contextmanager
def cluster_of(n_workers):
    from distributed import Client, LocalCluster

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=n_workers, **settings) as cluster, Client(cluster) as client:
        yield client


def test_a_cluster_takes_the_kernels_only_once_every_worker_has_them(anew, monkeypatch):
    def chosen():
        return jit.for_cells(*KEY, cells=10**6, by_dask=True)

    # This process has its kernels. The worker's are the little ones, which its cache lacks.
    monkeypatch.setattr(jit, "obtain", lambda *_, **__: "compiled")
    assert chosen() == "compiled"
    with cluster_of(2) as client:
        assert chosen() is None
        assert not any(client.run(lambda: "numba" in sys.modules).values())
        client.run(lambda key: background._started[key].wait(), KEY)
        assert chosen() == "compiled"
    with cluster_of(0):
        assert chosen() is None


@pytest.mark.filterwarnings("ignore:The best penalty")
def test_no_fit_makes_a_worker_compile(rng, tmp_path, monkeypatch):
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd

    n_rows = 10_000
    X, Y = rng.normal(size=(n_rows, 4)), rng.normal(size=(n_rows, 20))
    frame = pd.DataFrame(X, columns=list("abcd")).assign(
        y=rng.poisson(np.exp(X[:, 0] / 2)), g=rng.integers(30, size=n_rows), h=np.arange(n_rows) % 7
    )
    path = {"family": "poisson", "penalty": [0.1, 0.01], "cv": 2}

    def fits(frame, X, Y):
        return [
            gr.ols("y ~ a + b + c + d | g + h", frame, cluster="g").se,
            gr.glm("y ~ a + b + c + d | g + h", frame, family="poisson").coef,
            gr.lasso("y ~ a + b + c + d", frame, **path).coef,
            gr.ols_many(X, Y).coef,
            gr.ols_rolling("y ~ a + b", frame, window=50).coef,
        ]

    def check():
        for found, wanted in zip(fits(*lazy), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-10)

    def watch():
        store.asked, store.missed = [], []
        background.start = lambda key: store.asked.append(key) or True
        store.report_missing = lambda: store.missed.append(True)

    expected = fits(frame, X, Y)
    lazy = dd.from_pandas(frame, 2), *(da.from_array(each, (5000, -1)) for each in (X, Y))
    # This process has every kernel, in a cache that the worker does not share at first.
    full = store.folder()
    monkeypatch.setattr(jit, "obtain", lambda *key, **_: jit.prepared(key))
    monkeypatch.setattr(jit, "SMALLEST_JOB", 0)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("GPUREG_KERNELS")
    with cluster_of(1) as client:
        client.run(watch)
        check()
        ((asked, has_numba),) = client.run(lambda: (store.asked, "numba" in sys.modules)).values()
        assert not has_numba
        assert len(set(asked)) == 3
        client.run(lambda: setattr(store, "folder", lambda: full))
        check()
        ((loaded, missed),) = client.run(lambda: (list(jit._loaded), store.missed)).values()
        assert (set(loaded), missed) == (set(asked), [])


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


@pytest.mark.parametrize(
    ("family", "shape"),
    [("binomial", (200, 200)), ("binomial", (200, 190)), ("gaussian", (800, 900)),
     ("binomial", (3000, 3000))],
)  # fmt: skip
def test_lapack_serves_where_the_compiler_would_not_be_repaid(family, shape, rng, monkeypatch):
    class AskedError(Exception):
        pass

    def ask(*key, seconds, compiling=np.inf, **_):
        assert seconds < compiling
        if key[0] == "gpureg.search.penalised.compiled":
            raise AskedError(key[1])

    monkeypatch.setattr(jit, "obtain", ask)
    X = rng.random(shape, np.float32)
    with pytest.raises(AskedError, match="squares" if family == "gaussian" else "wide"):
        gr.lasso(X, 1.0 * (X[:, 0] > 0.5), family=family)


def test_dense_columns_beyond_a_hessian_take_the_compiled_descent(rng, monkeypatch):
    monkeypatch.setattr(columns, "MOST_HESSIAN", 5)
    monkeypatch.setattr(jit, "_loaded", {})
    for each in LOOPS:
        monkeypatch.setattr(each, "loaded", None)
    X = rng.normal(size=(10, 30))
    gr.elastic_net(X, X[:, 0] > 0, family="binomial", l1_ratio=0.1, penalty=0.1)
    assert descent.descend.loaded
