"""Robust errors, diagnostics, prediction and plots."""

import io

import numpy as np
import pandas as pd
from harness import Entry, linear_data, optional, unchecked

import gpureg as gr


def robust(bench):
    X, y = linear_data(bench.rows(300_000), 100)
    labels = np.random.default_rng(1).integers(0, 1000, len(y))
    bench.compare(f"{len(y):,} x 100, HC3", robust_entries(bench, X, y, None))
    bench.compare(f"{len(y):,} x 100, 1,000 clusters", robust_entries(bench, X, y, labels))


def robust_entries(bench, X, y, labels):
    on_device = bench.put(X), bench.put(y)
    options = {"cov": "HC3"} if labels is None else {"cluster": bench.put(labels)}
    yield Entry("gpureg", lambda: gr.ols(*on_device, **options).se)
    if sm := optional("statsmodels.api"):
        kind = ("HC3", None) if labels is None else ("cluster", {"groups": labels})
        with_ones = sm.add_constant(X)
        yield Entry("statsmodels", lambda: sm.OLS(y, with_ones).fit("pinv", *kind).bse)
    if fixest := optional("pyfixest"):
        table = pd.DataFrame(X).add_prefix("x").assign(y=y, g=labels if labels is not None else 0)
        formula = f"y ~ {' + '.join(table.columns[:-2])}"
        vcov = "HC3" if labels is None else {"CRV1": "g"}
        yield Entry(
            "pyfixest", lambda: fixest.feols(formula, table, vcov=vcov).se().to_numpy(), 1e-3
        )


def diagnostics(bench):
    for n_rows, width in [(300_000, 100), (2 * 10**6, 10)]:
        X, y = map(bench.put, linear_data(bench.rows(n_rows), width))
        bench.compare(f"{len(y):,} x {width}, after the fit", diagnostic_entries(X, y))


def diagnostic_entries(X, y):
    fit = gr.ols(X, y)
    yield unchecked("gpureg, plain fit", lambda: gr.ols(X, y).pvalues)
    yield unchecked("gpureg, predict", lambda: fit.predict(X))
    yield unchecked("gpureg, residuals", lambda: fit.residuals)
    yield unchecked("gpureg, influence", fit.influence)
    yield unchecked("gpureg, prediction intervals", lambda: fit.predict_interval(X, "prediction"))
    yield unchecked("gpureg, Newey-West", lambda: fit.with_cov("HAC"))
    yield unchecked("gpureg, residual tests", fit.residual_tests)


def plots(bench):
    fit = gr.ols(*map(bench.put, linear_data(bench.rows(10**7), 10)))
    figures = {
        "plot": fit.plot,
        "plot_coef": fit.plot_coef,
        "plot_effect": lambda: fit.plot_effect("x1"),
    }
    entries = [
        unchecked(f"gpureg, {name}", lambda make=make: make().savefig(io.BytesIO()))
        for name, make in figures.items()
    ]
    bench.compare(f"{fit.nobs:,} x 10, drawn as PNG", entries)


SUITES = {"robust": robust, "diagnostics": diagnostics, "plots": plots}
