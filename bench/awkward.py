"""Shapes and data that nothing was tuned to, and the scikit-learn interface."""

import warnings

import numpy as np
from harness import Entry, linear_data, optional, unchecked

import gpureg as gr


def peers(X, y):
    """Neither gives inference, and both refuse missing values."""
    for module, label in [("sklearnex", "intelex"), ("sklearn", "scikit-learn")]:
        if linear := optional(f"{module}.linear_model"):
            yield unchecked(label, lambda linear=linear: linear.LinearRegression().fit(X, y))


def awkward(bench):
    warnings.simplefilter("ignore")
    for n_rows, width in [
        (7 * 10**6, 1),
        (1_300_000, 17),
        (700_000, 33),
        (90_000, 257),
        (3000, 17),
    ]:
        X, y = linear_data(bench.rows(n_rows), width, seed=width)
        aliased, gaps = X.copy(), X.copy()
        aliased[:, -1] = X[:, 0] * 3 if width > 1 else 2.0
        gaps[np.random.default_rng(0).random(len(X)) < 0.03, 0] = np.nan
        plain, aliased, gaps, target = map(bench.put, (X, aliased, gaps, y))
        entries = [
            Entry("gpureg", lambda a=plain, b=target: gr.ols(a, b).pvalues),
            unchecked(
                "gpureg, an aliased column", lambda a=aliased, b=target: gr.ols(a, b).pvalues
            ),
            unchecked(
                "gpureg, 3% of rows missing",
                lambda a=gaps, b=target: gr.ols(a, b, missing="drop").pvalues,
            ),
        ]
        if optional("sklearn"):
            estimator = optional("gpureg.sklearn").LinearRegression()
            entries.append(
                unchecked(
                    "gpureg, as an estimator", lambda a=plain, b=target, e=estimator: e.fit(a, b)
                )
            )
        bench.compare(f"{len(y):,} x {width}", [*entries, *peers(X, y)])


SUITES = {"awkward": awkward}
