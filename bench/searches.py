"""Shrinkage and principal components."""

import warnings

import numpy as np
from harness import Entry, linear_data, optional, unchecked

import gpureg as gr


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


SUITES = {"shrinkage": shrinkage, "wide": wide}
