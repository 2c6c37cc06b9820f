"""Widths and data that nothing was tuned to: aliased columns and missing values."""

import warnings

import numpy as np
from harness import Entry, linear_data, optional

import gpureg as gr
from gpureg.backend.place import to_host

SHAPES = [(7 * 10**6, 1), (1_300_000, 17), (700_000, 33), (90_000, 257), (3000, 17)]


def entries(bench, X, y, has_gaps):
    """An aliased design has no unique coefficients, so the answers are a few fitted values."""
    data, sample = (bench.put(X), bench.put(y)), X[:50][~np.isnan(X[:50, 0])]

    def fitted():
        fit = gr.ols(*data, missing="drop")
        _, coef = fit.pvalues, np.nan_to_num(to_host(fit.coef))
        return sample @ coef[1:] + coef[0]

    yield Entry("gpureg", fitted)
    for module, label in [("sklearnex", "intelex"), ("sklearn", "scikit-learn")]:
        if linear := optional(f"{module}.linear_model"):

            def theirs(linear=linear):
                # Both refuse missing values, so a user must take those rows out first.
                rows = ~np.isnan(X.sum(axis=1)) if has_gaps else slice(None)
                model = linear.LinearRegression().fit(X[rows], y[rows])
                return sample @ model.coef_ + model.intercept_

            yield Entry(f"{label} (no inference)", theirs)


def awkward(bench):
    warnings.simplefilter("ignore")
    for n_rows, width in SHAPES:
        X, y = linear_data(bench.rows(n_rows), width, seed=width)
        aliased, gaps = X.copy(), X.copy()
        aliased[:, -1] = X[:, 0] * 3 if width > 1 else 2.0
        gaps[np.random.default_rng(0).random(len(X)) < 0.03, 0] = np.nan
        for label, each in {
            "clean": X,
            "an aliased column": aliased,
            "3% of rows missing": gaps,
        }.items():
            bench.compare(f"{len(y):,} x {width}, {label}", entries(bench, each, y, each is gaps))


SUITES = {"awkward": awkward}
