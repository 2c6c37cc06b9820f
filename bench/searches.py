"""Selection, shrinkage and principal components."""

import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
from harness import Entry, linear_data, optional, unchecked

import gpureg as gr

_LEAPS = """
d <- as.matrix(read.csv(commandArgs(TRUE)[1], header = FALSE)); p <- ncol(d) - 1
took <- system.time(s <- leaps::regsubsets(d[, 1:p], d[, p + 1], nvmax = p, really.big = TRUE))
cat(took[["elapsed"]], format(summary(s)$rss, digits = 15))
"""


def weak_effects(width):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, width)) + 0.8 * rng.normal(size=(5000, 1))
    return X, X @ rng.normal(scale=0.02, size=width) + rng.normal(size=5000)


def subsets(bench):
    for width in (40, 55):
        X, y = weak_effects(width if bench.scale >= 1 else width // 2)
        entries = [Entry("gpureg", lambda X=X, y=y: gr.select(X, y).path["rss"].to_numpy()[1:])]
        if width == 40 and shutil.which("Rscript"):
            entries.append(Entry("R leaps, with R's start-up", lambda X=X, y=y: with_leaps(X, y)))
        bench.compare(f"5,000 x {X.shape[1]}, the best subset of every size", entries)


def with_leaps(X, y):
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder) / "data.csv", np.column_stack([X, y]), delimiter=",")
        run = subprocess.run(
            ["Rscript", "-e", _LEAPS, f"{folder}/data.csv"], capture_output=True, text=True
        )
    return np.array(run.stdout.split()[1:], dtype=float) if not run.returncode else None


def lasso_entries(bench, X, y, tolerances):
    on_device, folds = (bench.put(X), bench.put(y)), np.arange(len(y)) % 10
    penalties = gr.lasso(X, y, standardize=False).penalties
    options = {"penalty": penalties, "standardize": False, "cv": folds}
    yield Entry("gpureg", lambda: gr.lasso(*on_device, **options).cv_mean)
    if linear := optional("sklearn.linear_model"):
        splits = optional("sklearn.model_selection").PredefinedSplit(folds)
        for tolerance in tolerances:
            model = linear.LassoCV(
                alphas=penalties,
                cv=splits,
                tol=tolerance,
                max_iter=1000 if tolerance > 1e-5 else 100_000,
            )
            yield Entry(
                f"LassoCV, tol={tolerance:g}",
                lambda m=model: m.fit(X, y).mse_path_.mean(axis=1),
                1e3 * tolerance,
            )


def shrinkage(bench):
    warnings.simplefilter("ignore")
    X, y = linear_data(bench.rows(300_000), 100)
    bench.compare(
        f"{len(y):,} x 100, ten-fold lasso over 100 penalties", lasso_entries(bench, X, y, [1e-4])
    )
    data = bench.put(X), bench.put(y)
    fitters = {
        "plain fit": gr.ols,
        "ridge": gr.ridge,
        "PCR": gr.pcr,
        "lasso": gr.lasso,
        "elastic net": gr.elastic_net,
    }
    entries = [
        unchecked(f"gpureg, {name}", lambda f=fitter: f(*data)) for name, fitter in fitters.items()
    ]
    entries.append(
        unchecked("gpureg, forward selection", lambda: gr.select(*data, method="forward"))
    )
    bench.compare(f"{len(y):,} x 100, with the default cross-validation", entries)


def wide(bench):
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, bench.rows(20_000)))
    y = X[:, :10] @ rng.normal(size=10) + rng.normal(size=200)
    bench.compare(
        f"200 x {X.shape[1]:,}, ten-fold lasso over 100 penalties",
        lasso_entries(bench, X, y, [1e-4, 1e-8]),
    )
    fitters = {"ridge": gr.ridge, "PCR": gr.pcr, "elastic net": gr.elastic_net}
    entries = [
        unchecked(f"gpureg, {name}", lambda f=fitter: f(X, y)) for name, fitter in fitters.items()
    ]
    bench.compare(f"200 x {X.shape[1]:,}, with the default cross-validation", entries)


SUITES = {"subsets": subsets, "shrinkage": shrinkage, "wide": wide}
