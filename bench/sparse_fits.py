"""Least squares on a sparse matrix, against scikit-learn's sparse ridge."""

import numpy as np
import scipy.sparse as sp
from harness import Entry, optional

import gpureg as gr
from gpureg.backend.place import to_host


def sparse_data(n_rows, width, density, seed=0):
    rng = np.random.default_rng(seed)
    count = int(n_rows * width * density)
    cells = (rng.integers(size, size=count, dtype=np.int32) for size in (n_rows, width))
    X = sp.csr_array((rng.random(count) + 0.5, tuple(cells)), (n_rows, width))
    return X, X @ rng.normal(size=width) + rng.normal(size=n_rows)


def entries(bench, X, y):
    given = optional("cupyx.scipy.sparse").csr_matrix(X.tocsr()) if bench.on_gpu else X
    response = bench.put(y)

    def ours(cov):
        fit = gr.ols(given, response, cov=cov)
        _ = fit.pvalues
        return to_host(fit.coef)[1:]

    yield Entry("gpureg", lambda: ours("classical"))
    yield Entry("gpureg, HC1", lambda: ours("HC1"))
    if linear := optional("sklearn.linear_model"):
        # Its conjugate gradients stop at their default tolerance, and the penalty is all but 0.
        ridge = linear.Ridge(alpha=1e-6)
        yield Entry("scikit-learn Ridge (no inference)", lambda: ridge.fit(X, y).coef_, 5e-3)


def sparse(bench):
    X, y = sparse_data(bench.rows(10**6), 1000, 0.01)
    for form in ("csr", "csc"):
        title = f"{len(y):,} x 1,000 at 1% density, {form.upper()}"
        bench.compare(title, entries(bench, X.asformat(form), y))


SUITES = {"sparse": sparse}
