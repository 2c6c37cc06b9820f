"""The wild cluster test, CR2, CR3 and the bootstrap, beside a plain clustered fit and the peers."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Entry, optional, unchecked

import gpureg as gr

_ESTIMATR = """
d <- read.csv(commandArgs(TRUE)[1])
f <- reformulate(setdiff(names(d), c("y", "g")), "y")
run <- function() estimatr::lm_robust(f, d, clusters = g, se_type = "CR2")
fit <- run()
cat(median(replicate(3, system.time(run())[["elapsed"]])), format(c(fit$std.error), digits = 15))
"""


def problem(bench, n_rows, n_clusters):
    sys.path.append(str(Path(__file__).resolve().parents[2] / "shared"))
    if (problems := optional("problems")) is None:
        raise SystemExit("This suite needs ../shared/problems.py.")
    made = problems.make_clustered(bench.rows(n_rows), n_clusters)
    X, y, labels = made["X"], made["y"], made["f1"]
    return X, y, labels, f"{len(y):,} x {X.shape[1]}, {n_clusters} clusters"


def as_frame(X, y, labels):
    return pd.DataFrame(X).add_prefix("x").assign(y=y, g=labels)


def wild_entries(bench, X, y, labels, draws):
    given = bench.put(X), bench.put(y)
    cluster = bench.put(labels)
    fit = gr.ols(*given, cluster=cluster)
    yield Entry("gpureg, test and interval", lambda: np.array(fit.wild_test("x1", draws).pvalue))
    yield unchecked(
        "gpureg, with the fit", lambda: gr.ols(*given, cluster=cluster).wild_test("x1", draws)
    )
    yield unchecked("gpureg, plain clustered fit", lambda: gr.ols(*given, cluster=cluster).se)
    if (peer := optional("wildboottest.wildboottest")) and (sm := optional("statsmodels.api")):
        table = as_frame(X, y, labels)
        model = sm.OLS(table.y, sm.add_constant(table.iloc[:, :-2]))

        def run():
            found = peer.wildboottest(model, draws, table.g, "x0", seed=1, show=False)
            return found["p-value"].to_numpy(float)

        # The two draw different signs.
        yield Entry("wildboottest", run, 0.1)


def adjusted_entries(bench, X, y, labels, cov):
    given, cluster = (bench.put(X), bench.put(y)), bench.put(labels)
    yield Entry("gpureg", lambda: gr.ols(*given, cov=cov, cluster=cluster).se)
    yield unchecked("gpureg, plain clustered fit", lambda: gr.ols(*given, cluster=cluster).se)
    if cov == "CR3" and (fixest := optional("pyfixest")):
        table = as_frame(X, y, labels)
        formula, count = f"y ~ {' + '.join(table.columns[:-2])}", table.g.nunique()
        plain = fixest.ssc(k_adj=False, G_adj=False)

        def run():
            found = fixest.feols(formula, table, vcov={"CRV3": "g"}, ssc=plain).se().to_numpy()
            return found * np.sqrt((count - 1) / count)

        yield Entry("pyfixest", run)


def estimatr(bench, X, y, labels):
    """R is timed by its own clock, which leaves out its start and the reading of the data."""
    if bench.only_gpureg or not shutil.which("Rscript"):
        return
    with tempfile.TemporaryDirectory() as folder:
        as_frame(X, y, labels).to_csv(path := f"{folder}/data.csv", index=False)
        done = subprocess.run(["Rscript", "-e", _ESTIMATR, path], capture_output=True, text=True)
    if done.returncode:
        return
    seconds, *se = map(float, done.stdout.split())
    gap = np.abs(gr.ols(X, y, cov="CR2", cluster=labels).se / se - 1).max()
    bench.agreed &= bool(gap <= 1e-6)
    print(f"  {'estimatr':34}{seconds * 1e3:10.1f}{gap:29.0e}")


def resampling(bench):
    *data, title = problem(bench, 10**6, 50)
    bench.compare(f"{title}, wild test with 99,999 draws", wild_entries(bench, *data, 99_999))
    *data, title = problem(bench, 50_000, 500)
    bench.compare(f"{title}, CR2 with degrees of freedom", adjusted_entries(bench, *data, "CR2"))
    estimatr(bench, *data)
    *data, title = problem(bench, 200_000, 100)
    bench.compare(f"{title}, CR3", adjusted_entries(bench, *data, "CR3"))
    X, y, labels, title = problem(bench, 100_000, 100)
    fit = gr.ols(bench.put(X), bench.put(y))
    by_cluster = fit.with_cov(cluster=bench.put(labels))
    entries = [
        unchecked("gpureg, rows", fit.bootstrap),
        unchecked("gpureg, clusters", by_cluster.bootstrap),
    ]
    bench.compare(f"{title}, bootstrap with 999 draws", entries)


SUITES = {"resampling": resampling}
