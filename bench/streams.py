"""Files larger than the memory that is used, and Dask clusters."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Entry, linear_data, optional

import gpureg as gr

_IN_NEW_PROCESS = """
import glob, sys, time, pyarrow.parquet as pq, gpureg as gr
for _ in range(2):
    start = time.perf_counter()
    if sys.argv[2] == "fit":
        gr.ols("y ~ .", sys.argv[1]).pvalues
    else:
        for path in glob.glob(sys.argv[1]):
            file = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)
            for _ in file.iter_batches(100_000):
                pass
    print(time.perf_counter() - start)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def in_new_process(pattern, job):
    """Return the medians of the first call's time, the second's, and the process's peak in kB."""
    command = [sys.executable, "-c", _IN_NEW_PROCESS, pattern, job]
    runs = [list(map(float, subprocess.check_output(command).split())) for _ in range(3)]
    return np.median(runs, axis=0)


def parquet(bench):
    X, y = linear_data(bench.rows(2_400_000), 20)
    table = pa.table({"y": y, **{f"x{j}": X[:, j] for j in range(20)}})
    with tempfile.TemporaryDirectory() as folder:
        for number in range(10):
            pq.write_table(table, Path(folder) / f"{number}.parquet")
        size = (Path(folder) / "0.parquet").stat().st_size / 1e9
        print(f"\n{'Parquet files of 21 columns':36}  first ms second ms  process MB")
        for count, pattern in (1, f"{folder}/0*"), (10, f"{folder}/*"):
            for name, job in {"PyArrow, reading alone": "read", "gpureg": "fit"}.items():
                first, second, peak = in_new_process(pattern, job)
                label = f"{count * size:.1f} GB, {name}"
                print(f"  {label:34}{first * 1e3:10.0f}{second * 1e3:10.0f}{peak / 1024:12.0f}")


def paths(bench):
    """Fits from the path of a large file, beside the same fits of what polars loads from it."""
    if not (pl := optional("polars")):
        return
    X, y = linear_data(bench.rows(2_000_000), 10)
    rng = np.random.default_rng(0)
    won = (rng.logistic(size=len(y)) < (y - y.mean()) / y.std()).astype(int)
    columns = {f"x{j}": X[:, j] for j in range(10)}
    labels = {
        "firm": rng.integers(0, 5000, len(y)),
        "worker": rng.integers(0, len(y) // 10, len(y)),
    }
    frame = pl.DataFrame(columns | labels | {"y": y, "won": won})
    terms = " + ".join(columns)
    fits = {
        "least squares": lambda data: gr.ols(f"y ~ {terms}", data).se,
        "logistic": lambda data: gr.logit(f"won ~ {terms}", data).se,
        "absorbed effects": lambda data: gr.ols(f"y ~ {terms} | firm", data).se,
        "many levels": lambda data: (
            gr.ols(f"y ~ {terms} | worker + firm", data, cluster="worker").se
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("csv", "parquet"):
            getattr(frame, f"write_{kind}")(path := Path(folder) / f"rows.{kind}")
            load = partial(getattr(pl, f"read_{kind}"), path)
            for name, fit in fits.items():
                entries = [
                    Entry("gpureg", partial(fit, path)),
                    Entry("polars, then gpureg", lambda fit=fit, load=load: fit(load())),
                ]
                bench.compare(f"{name}, {path.stat().st_size / 1e6:.0f} MB of {kind}", entries)


def cluster(bench):
    if not (distributed := optional("distributed")):
        return
    da = optional("dask.array")
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "silence_logs": 50,
    }
    with distributed.LocalCluster(**settings) as workers, distributed.Client(workers):
        for n_rows, width in [(4 * 10**6, 20), (10**6, 100)]:
            n_rows, rng = bench.rows(n_rows), da.random.default_rng(0)
            X = rng.standard_normal((n_rows, width), chunks=(n_rows // 8, -1)).persist()
            y = (X @ np.ones(width) + rng.standard_normal(n_rows, chunks=n_rows // 8)).persist()
            distributed.wait([X, y])
            bench.compare(
                f"{n_rows:,} x {width} on two worker processes", cluster_entries(da, X, y)
            )


def cluster_entries(da, X, y):
    yield Entry("gpureg", lambda: gr.ols(X, y, intercept=False).coef)
    yield Entry("dask.array.linalg.lstsq", lambda: da.linalg.lstsq(X, y)[0].compute())
    if linear := optional("dask_ml.linear_model"):
        model = linear.LinearRegression(fit_intercept=False, C=1e12)
        yield Entry("dask-ml", lambda: np.asarray(model.fit(X, y).coef_), 1e-2)


SUITES = {"parquet": parquet, "paths": paths, "cluster": cluster}
