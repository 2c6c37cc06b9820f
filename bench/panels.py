"""Absorbed effects and instruments beside fixest, and beside the bare solver of within."""

import os
import shutil
import subprocess
import tempfile
import warnings

import numpy as np
import pandas as pd
from harness import Entry, optional, shared_problems, unchecked

import gpureg as gr

# R is timed by its own clock, which leaves out its start and the reading of the data.
_FIXEST = """
given <- commandArgs(TRUE)
n <- as.integer(given[4])
d <- list2DF(sapply(dir(given[1]), simplify = FALSE, function(name) {
  readBin(file.path(given[1], name), if (startsWith(name, "f")) "integer" else "double", n)
}))
fixest::setFixest_nthreads(parallel::detectCores())
fixest::setFixest_notes(FALSE)
run <- function() getExportedValue("fixest", given[2])(as.formula(given[3]), d, cluster = ~f1)
status <- function(key) {
  as.numeric(gsub("[^0-9]", "", grep(key, readLines("/proc/self/status"), value = TRUE)))
}
before <- status("VmRSS")
first <- system.time(fit <- run())[["elapsed"]]
peak <- (status("VmHWM") - before) / 1e3
seconds <- if (first > 8) first else median(replicate(3, system.time(run())[["elapsed"]]))
own <- order(startsWith(names(coef(fit)), "fit_"))
cat(seconds, peak, format(c(coef(fit)[own], fixest::se(fit)[own]), digits = 15))
"""


def as_frame(made):
    columns = {f"x{j}": column for j, column in enumerate(made["X"].T)}
    columns |= {f"z{j}": column for j, column in enumerate(made.get("Z", np.empty((0, 0))).T)}
    return pd.DataFrame(columns | {name: made[name] for name in made if name not in "XZ"})


def regressors(table):
    return " + ".join(name for name in table if name.startswith("x"))


def fixest(bench, table, function, formula, answer):
    program = shutil.which(os.environ.get("GPUREG_RSCRIPT", "Rscript"))
    if bench.only_gpureg or not program:
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, column in table.items():
            column.to_numpy(np.int32 if name.startswith("f") else float).tofile(f"{folder}/{name}")
        command = [program, "-e", _FIXEST, folder, function, formula, str(len(table))]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"  fixest did not run: {done.stderr.strip()[-200:]}")
        return
    seconds, peak, *found = map(float, done.stdout.split())
    gap = np.abs(answer / found - 1).max()
    # By default fixest stops early on the hard panels.
    bench.agreed &= bool(gap <= 1e-2)
    ratio = seconds / bench.first_time
    print(f"  {'fixest':34}{seconds * 1e3:10.1f}{ratio:8.2f}{peak:9.0f}{gap:12.0e}", flush=True)


def compare(bench, title, table, fitter, function, formula, others=(), **options):
    def run():
        with warnings.catch_warnings(action="ignore"):
            fit = fitter(formula, table, cluster="f1", device=bench.device, **options)
        return np.concatenate([fit.coef, fit.se])

    bench.compare(f"{title}, {len(table):,} rows: {formula}", [Entry("gpureg", run), *others])
    fixest(bench, table, function, formula, run())


def linear(bench, design, n_rows, width, *, with_within=True):
    made = shared_problems().make_panel(bench.rows(n_rows), width, design, seed=3)
    table, others = as_frame(made), []
    if with_within and (within := optional("within")):
        labels = np.asfortranarray(table[["f1", "f2", "f3"]].to_numpy(np.uint32))
        columns = np.asfortranarray(np.column_stack([made["X"], made["y"]]))
        others = [unchecked("within, solver alone", lambda: within.solve_batch(labels, columns))]
    del made
    compare(
        bench, design, table, gr.ols, "feols", f"y ~ {regressors(table)} | f1 + f2 + f3", others
    )


def panels(bench):
    problems = shared_problems()
    linear(bench, "simple", 2 * 10**6, 5)
    linear(bench, "difficult", 10**6, 2)
    linear(bench, "akm", 10**6, 2)
    for title, made in {
        "gravity Poisson": problems.make_gravity(bench.rows(500_000), seed=3),
        "difficult Poisson": problems.make_panel(
            bench.rows(200_000), 2, "difficult", outcome="count", seed=3
        ),
    }.items():
        formula = f"y ~ {regressors(table := as_frame(made))} | f1 + f2 + f3"
        compare(bench, title, table, gr.glm, "fepois", formula, family="poisson")
    table = as_frame(problems.make_iv(bench.rows(10**6), seed=3))
    for effects in ("", "f1 + f2 + f3 | "):
        formula = f"y ~ {regressors(table)} | {effects}e ~ z0 + z1"
        compare(bench, "2SLS", table, gr.iv, "feols", formula)


def large_panels(bench):
    for design in ("simple", "akm"):
        for n_rows in (2 * 10**6, 2 * 10**7):
            linear(bench, design, n_rows, 2, with_within=False)


SUITES = {"panels": panels, "large-panels": large_panels}
