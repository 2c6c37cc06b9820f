"""Plain fits with full inference, from arrays."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import Entry, linear_data, optional

import gpureg as gr

SHAPES = [(10**7, 10), (10**6, 100), (50_000, 1000)]
GPU_SHAPES = [(10**8, 8), (2 * 10**7, 32), (10**7, 100), (10**6, 1000)]


def full_inference(*arguments, **options):
    fit = gr.ols(*arguments, **options)
    _ = fit.pvalues, fit.conf_int(), fit.f_pvalue
    return fit.coef[1:]


def cpu_peers(X, y, *, slow):
    if plds := optional("polars_ds"):
        names = [f"x{j}" for j in range(X.shape[1])]
        table = optional("polars").DataFrame({"y": y, **dict(zip(names, X.T, strict=True))})
        report = plds.lin_reg_report(*names, target="y", add_bias=True)
        yield Entry(
            "polars-ds", lambda: table.select(report).to_series().struct["beta"].to_numpy()[:-1]
        )
    if intel := optional("sklearnex.linear_model"):
        yield Entry("intelex (no inference)", lambda: intel.LinearRegression().fit(X, y).coef_)
    if slow and (linear := optional("sklearn.linear_model")):
        yield Entry(
            "scikit-learn (no inference)", lambda: linear.LinearRegression().fit(X, y).coef_
        )


def gpu_peers(X, y):
    cupy = optional("cupy")

    def by_hand():
        centred = X - (cupy.ones(len(X)) @ X) / len(X)
        gram, response = centred.T @ centred, y - y.mean()
        coef = cupy.linalg.solve(gram, centred.T @ response)
        residuals = response - centred @ coef
        _ = cupy.diag(cupy.linalg.inv(gram)) * (residuals @ residuals)
        return coef

    yield Entry("CuPy normal equations", by_hand)


def tall(bench):
    for n_rows, width in GPU_SHAPES if bench.on_gpu else SHAPES:
        X, y = linear_data(bench.rows(n_rows), width)
        for order in "CF":
            X = np.asarray(X, order=order)
            title = f"{len(y):,} x {width}, {order} order"
            bench.compare(title, tall_entries(bench, bench.put(X), bench.put(y), order))


def tall_entries(bench, X, y, order):
    yield Entry("gpureg", lambda: full_inference(X, y))
    yield Entry("bare X.T @ X", lambda: (X.T @ X, None)[1])
    single, weights = X.astype(np.float32), abs(y) + 1
    yield Entry("gpureg, float32", lambda: full_inference(single, y), 1e-4)
    yield Entry("gpureg, weights", lambda: (full_inference(X, y, weights=weights), None)[1])
    yield Entry("gpureg, view X[:, 1:]", lambda: (full_inference(X[:, 1:], y), None)[1])
    yield from gpu_peers(X, y) if bench.on_gpu else cpu_peers(X, y, slow=order == "C")


def ill_conditioned(bench):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(100, 100)))[0]
    X = rng.standard_normal((bench.rows(10**6), 100)) * np.geomspace(1, 1e-6, 100) @ rotation + 3
    y = X @ rng.normal(size=100) + rng.standard_normal(len(X))
    on_device = bench.put(X), bench.put(y)
    entries = [Entry("gpureg", lambda: full_inference(*on_device))]
    if linear := optional("sklearn.linear_model"):
        # Its default cut-off for singular values would drop a direction of this design.
        model = linear.LinearRegression(tol=1e-12)
        entries.append(Entry("scikit-learn (no inference)", lambda: model.fit(X, y).coef_))
    bench.compare(f"{len(y):,} x 100, condition number 1e6", entries)


def small(bench):
    X, y = linear_data(200, 3)
    on_device = bench.put(X), bench.put(y)
    entries = [Entry("gpureg", lambda: gr.ols(*on_device).pvalues)]
    if sm := optional("statsmodels.api"):
        entries.append(Entry("statsmodels", lambda: sm.OLS(y, sm.add_constant(X)).fit().pvalues))
    bench.compare("200 x 3, fit and p-values", entries)


def headline(bench):
    for n_rows, width in SHAPES[:2]:
        X, y = linear_data(bench.rows(n_rows), width)
        for order in "CF":
            X = np.asarray(X, order=order)
            ours = Entry("gpureg", lambda X=X, y=y: full_inference(X, y, device=bench.device))
            title = f"{len(y):,} x {width}, {order} order"
            bench.compare(title, [ours, *cpu_peers(X, y, slow=False)])
    small(bench)


_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2,+popcnt",
    "OPENBLAS_CORETYPE": "Haswell",
}


def avx2(bench):
    """Numba and OpenBLAS choose their instructions once, so this takes a new process."""
    if not optional("llvmlite.binding").get_host_cpu_features().get("avx2"):
        return
    print("\nNumba and OpenBLAS held to AVX2. Other libraries choose for themselves.", flush=True)
    command = [sys.executable, Path(__file__).with_name("run.py"), "headline", "dummies"]
    command += ["--device=cpu", f"--scale={bench.scale}", *["--no-peers"] * bench.only_gpureg]
    bench.agreed &= not subprocess.run(command, env=os.environ | _AVX2, check=False).returncode


_FIRST_CALLS = """
import time, numpy as np
rng = np.random.default_rng(0)
X = rng.standard_normal(({n_rows}, {width})) + 5
y = X.sum(axis=1) + {width} ** 0.5 * rng.standard_normal(len(X))
for _ in range(3):
    start = time.perf_counter()
    {call}
    print(time.perf_counter() - start)
"""
_COLD = {
    "gpureg": "import gpureg; gpureg.ols(X, y).pvalues",
    "sklearnex": "import sklearnex.linear_model as m; m.LinearRegression().fit(X, y)",
    "polars_ds": "import polars as pl, polars_ds as ds; t = pl.DataFrame(X); "
    "t.select(ds.lin_reg_report(*t.columns, target=pl.lit(pl.Series('y', y)), add_bias=True))",
}


def cold(bench):
    print(f"\nThe first three fits of a new process, with the imports\n{'':36}{1:10}{2:10}{3:10}")
    for n_rows, width in [(200, 3), *SHAPES]:
        for name, call in _COLD.items():
            if name == "gpureg" or (not bench.only_gpureg and optional(name)):
                code = _FIRST_CALLS.format(n_rows=bench.rows(n_rows), width=width, call=call)
                runs = [subprocess.check_output([sys.executable, "-c", code]) for _ in range(3)]
                times = np.median([list(map(float, run.split())) for run in runs], axis=0) * 1e3
                label = f"{bench.rows(n_rows):,} x {width}, {name}"
                print(f"  {label:34}", *(f"{each:9.1f}" for each in times), flush=True)
    empty_cache(bench)


_SMALL, _LARGE = (200, 10), (2 * 10**6, 10)
_WITHOUT_KERNELS = {
    "import sklearn.linear_model": (_SMALL, "import sklearn.linear_model"),
    "lasso": (_SMALL, "gr.lasso(X, y)"),
    "logistic lasso": (_SMALL, "gr.lasso(X, y > y.mean(), family='binomial')"),
    "selection": (_SMALL, "gr.select(X, y)"),
    "least squares": (_LARGE, "gr.ols(X, y).pvalues"),
}


def empty_cache(bench):
    print(f"\nThe first three calls, by the kernel cache\n{'':46}{1:10}{2:10}{3:10}")
    for name, ((n_rows, width), call) in _WITHOUT_KERNELS.items():
        is_own, n_rows = call.startswith("gr."), min(n_rows, bench.rows(_LARGE[0]))
        if not is_own and (bench.only_gpureg or not optional("sklearn")):
            continue
        code = _FIRST_CALLS.format(n_rows=n_rows, width=width, call=call)
        code = "import gpureg as gr" * is_own + code
        with tempfile.TemporaryDirectory() as folder:
            caches = {"empty": {"NUMBA_CACHE_DIR": folder}, "as it is": {}} if is_own else {"": {}}
            for state, own in caches.items():
                run = subprocess.check_output([sys.executable, "-c", code], env=os.environ | own)
                label = f"{n_rows:,} x {width}, {name}, {state}" if is_own else name
                print(f"  {label:44}", *(f"{float(s) * 1e3:9.1f}" for s in run.split()), flush=True)


SUITES = {
    "tall": tall,
    "ill-conditioned": ill_conditioned,
    "small": small,
    "headline": headline,
    "avx2": avx2,
    "cold": cold,
}
