"""Logistic and Poisson regression."""

import warnings

import numpy as np
from harness import Entry, linear_data, optional

import gpureg as gr


def logistic(bench):
    warnings.simplefilter("ignore")
    for n_rows, width in [(300_000, 100), (5 * 10**6, 10)]:
        X, signal = linear_data(bench.rows(n_rows), width)
        y = 1.0 * (np.random.default_rng(1).logistic(size=len(X)) < (signal - signal.mean()) / 2)
        # Independent, centred columns are the best case of L-BFGS, and matter little to Newton.
        X -= X.mean(axis=0)
        bench.compare(
            f"{len(y):,} x {width}, logistic, centred columns", logistic_entries(bench, X, y)
        )
        X += np.linspace(0, 2, width)
        bench.compare(
            f"{len(y):,} x {width}, logistic, means from 0 to 2", logistic_entries(bench, X, y)
        )


def logistic_entries(bench, X, y):
    on_device = bench.put(X), bench.put(y)

    def ours():
        fit = gr.logit(*on_device)
        return fit.se, fit.coef[1:]

    yield Entry("gpureg", lambda: ours()[1])
    for module, label, solvers in [
        ("sklearn", "scikit-learn", ["newton-cholesky", "lbfgs"]),
        ("sklearnex", "intelex", ["lbfgs"]),
    ]:
        if linear := optional(f"{module}.linear_model"):
            for solver in solvers:
                model = linear.LogisticRegression(
                    C=1e30 if module == "sklearnex" else np.inf,
                    solver=solver,
                    tol=1e-8,
                    max_iter=1000,
                )
                yield Entry(f"{label} {solver}", lambda model=model: model.fit(X, y).coef_, 1e-4)


SUITES = {"logistic": logistic}
