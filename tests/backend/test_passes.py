"""Threads, forks, interrupts, memory and start-up."""

import _thread
import multiprocessing
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, conditioned
from threadpoolctl import threadpool_info, threadpool_limits

import gpureg as gr
from gpureg.backend import threads
from gpureg.backend.kernels.passes import Pass
from gpureg.data.design import progress
from gpureg.data.design.matrix import matrix_design
from gpureg.data.design.options import RowOptions

needs_two_cores = pytest.mark.skipif(threads.thread_limit() < 2, reason="one core")


@pytest.fixture
def data(rng):
    return conditioned(rng, 100_000, 10, 10)


@pytest.fixture
def design(data, small_blocks):
    return matrix_design(*data, RowOptions()).provisional


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_blocks_combine_in_row_order(design):
    numbers = design.reduce(Pass(lambda block: list(block.row_numbers())))
    assert numbers == list(range(100_000))


@needs_two_cores
@pytest.mark.skipif(not threads.blas_limits(), reason="Apple's Accelerate cannot be limited")
def test_thread_limits_are_respected_and_restored(design):
    job = Pass(lambda _: {(threading.get_ident(), *threads.blas_limits())}, set.union)
    before = blas_threads()
    seen = design.reduce(job)
    assert threading.get_ident() not in {each[0] for each in seen}
    assert {count for each in seen for count in each[1:]} == {1}
    assert blas_threads() == before
    with threadpool_limits(1):
        assert {each[0] for each in design.reduce(job)} == {threading.get_ident()}


@pytest.mark.parametrize("xp", ["numpy", "numba"], indirect=True)
def test_the_thread_count_does_not_change_a_bit(xp, data):
    with threadpool_limits(1):
        alone = gr.ols(*data)
    assert np.array_equal(alone.vcov, gr.ols(*data).vcov)


@pytest.mark.parametrize("xp", ["numpy", "numba"], indirect=True)
def test_fits_from_several_threads(xp, data):
    X, y = data
    before, expected = blas_threads(), gr.ols(X, y).coef
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: gr.ols(X, k * y).coef / k, range(1, 13)))
    assert_close(found, [expected] * 12, 1e-11)
    assert blas_threads() == before


def fit_in_child(data, expected, limits):
    assert blas_threads() == limits
    assert_close(gr.ols(*data).coef, expected, 1e-12)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_fork_during_a_pass(data, design):
    arguments = (data, gr.ols(*data).coef, blas_threads())
    inside, release = threading.Event(), threading.Event()

    def hold(_):
        inside.set()
        release.wait(60)

    parent = threading.Thread(target=design.reduce, args=(Pass(hold),))
    parent.start()
    inside.wait(60)
    child = multiprocessing.get_context("fork").Process(target=fit_in_child, args=arguments)
    child.start()
    child.join(60)
    release.set()
    parent.join()
    child.kill()
    assert child.exitcode == 0


def test_an_interrupt_stops_the_pass(design, interruptible):
    before, started = blas_threads(), []

    def work(block):
        started.append(block.start)
        if block.start == 0:
            _thread.interrupt_main()
        time.sleep(0.005)

    with pytest.raises(KeyboardInterrupt):
        design.reduce(Pass(work))
    assert len(started) < design.reduce(Pass(lambda _: 1)) / 2
    for thread in threading.enumerate():
        if thread.name.startswith("gpureg"):
            thread.join(10)
            assert not thread.is_alive()
    assert blas_threads() == before


@pytest.mark.parametrize("xp", ["numpy", "numba"], indirect=True)
@pytest.mark.parametrize("solver", ["auto", "qr"])
def test_memory_does_not_grow_with_the_rows(solver, xp, rng, monkeypatch):
    monkeypatch.setattr(threads, "thread_limit", lambda: 2)
    X, y = rng.random((3_000_000, 4), dtype=np.float32), rng.random(3_000_000)
    X[::1000, 1] = np.nan
    tracemalloc.start()
    fit = gr.ols(X, y, weights=y, missing="drop", solver=solver)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.n_dropped == 3000
    assert peak < y.nbytes / 2


def test_a_first_fit_loads_nothing_heavy():
    code = (
        "import sys, numpy as np, gpureg as gr\n"
        "data = np.random.default_rng(0).normal(size=(200, 4))\n"
        "str(gr.ols(data[:, 1:], data[:, 0]))\n"
        "heavy = {'pandas', 'numba', 'cupy', 'scipy.stats', 'tqdm', 'pyarrow'}\n"
        "heavy &= set(sys.modules)\n"
        "assert not heavy, heavy"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("wanted", "terminal", "delay", "shown"),
    [
        (None, True, 0, True),
        (None, True, 60, False),
        (None, False, 0, False),
        (True, False, 60, True),
        (False, True, 0, False),
    ],
)
def test_progress_bar(wanted, terminal, delay, shown, data, capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setattr(progress, "_watched", lambda: terminal)
    gr.ols(*data, progress=wanted)
    assert ("gpureg" in capsys.readouterr().err) == shown
