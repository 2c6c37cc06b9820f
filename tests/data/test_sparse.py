"""Sparse X gives what the same matrix gives when it is written out."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_close, exact_fit

import gpureg as gr
from gpureg.backend.kernels import sizes, sparse_rows
from gpureg.backend.kernels.sparse import entries
from gpureg.backend.place import HOST, Place
from gpureg.data.tables import sparse as reading

KINDS = [f"{form}_{kind}" for form in ("csr", "csc", "coo") for kind in ("matrix", "array")]


class Sparse:
    """Makes the sparse matrices and the vectors of one library."""

    def __init__(self, place: Place, library):
        self.place, self.library = place, library

    def __call__(self, matrix, kind="csr_array"):
        matrix = matrix if sp.issparse(matrix) else getattr(sp, kind)(matrix)
        if self.place is HOST:
            return matrix
        with self.place.active():
            if matrix.format == "coo":
                parts = self.put(matrix.data), tuple(map(self.put, matrix.coords))
            else:
                parts = tuple(map(self.put, (matrix.data, matrix.indices, matrix.indptr)))
            return getattr(self.library, type(matrix).__name__)(parts, shape=matrix.shape)

    def put(self, values):
        return self.place.put(np.asarray(values))

    def host(self, result):
        assert isinstance(result, np.ndarray) == (self.place is HOST)
        return HOST.put(result)


@pytest.fixture(params=["numpy", "numba", "cupy"])
def sparse(request, monkeypatch):
    if request.param == "numba":
        request.getfixturevalue("fused_kernels")
    if request.param != "cupy":
        return Sparse(HOST, sp)
    place = request.getfixturevalue("gpu")
    import cupyx.cusparse
    import cupyx.scipy.sparse

    # The software CUDA has no cuSPARSE. A matrix needs it for this handle, which no fit uses.
    monkeypatch.setattr(cupyx.cusparse.MatDescriptor, "create", lambda: None)
    return Sparse(place, cupyx.scipy.sparse)


@pytest.fixture
def many_blocks(small_blocks, monkeypatch):
    """Several blocks, each of several runs, and no matrix small enough to be copied."""
    small_blocks(300)
    monkeypatch.setattr(sizes, "_NUMBA_CELLS", 1500)
    monkeypatch.setattr(sizes, "_DEVICE_CELLS", 3000)
    monkeypatch.setattr(reading, "_COPIED_ENTRIES", 0)


def problem(rng, n_rows=600, width=12):
    """Mostly rare columns, with a half-full one, a full one and some empty rows."""
    X = rng.normal(1, 1, (n_rows, width)) * (rng.random((n_rows, width)) < 0.1)
    X[:, 3] = rng.normal(size=n_rows) * (rng.random(n_rows) < 0.5)
    X[:, 7] = rng.normal(5, 1, n_rows)
    X[:3] = 0
    return X, X @ rng.normal(size=width) / 3 + rng.normal(size=n_rows)


def assert_same(sparse, fit, expected, tolerance=1e-10):
    for name in ("coef", "se"):
        assert_close(sparse.host(getattr(fit, name)), getattr(expected, name), tolerance)


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("span", [(0, 600), (17, 330), (599, 600), (40, 40)])
def test_the_kernel_puts_columns_into_rows(span, index, fused_kernels, monkeypatch, rng):
    from gpureg.backend.kernels.sparse import on_numba

    monkeypatch.setattr(on_numba, "_STRIP_ENTRIES", 1)
    monkeypatch.setattr(reading, "_COPIED_ENTRIES", 0)
    matrix = sp.csc_array(X := problem(rng)[0])
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    found, expected = (
        reading.as_sparse(matrix, "X").read(slice(*span)),
        sp.csr_array(X[slice(*span)]),
    )
    for own, theirs in ("values", "data"), ("columns", "indices"), ("starts", "indptr"):
        np.testing.assert_array_equal(getattr(found, own), getattr(expected, theirs))


@pytest.mark.parametrize("cells_per_pair", [0, 10**6])
def test_pairs_are_summed_for_rows_of_any_length(cells_per_pair, monkeypatch, rng):
    monkeypatch.setattr(entries, "_CELLS_PER_PAIR", cells_per_pair)
    X = rng.normal(size=(500, 40)) * (rng.random((500, 40)) < rng.random((500, 1)) ** 6)
    y, weights = rng.normal(size=500), rng.uniform(0.5, 2, 500)
    found, expected = (gr.ols(each, y, weights=weights) for each in (sp.csr_array(X), X))
    assert_same(Sparse(HOST, sp), found, expected)


def scrambled(X, rng, kind):
    """Return X with each entry in two parts, in no order, and with some stored zeros."""
    rows, columns = np.nonzero((X != 0) | (rng.random(X.shape) < 0.02))
    values = np.concatenate([X[rows, columns] / 4, X[rows, columns] * 0.75])
    order = rng.permutation(len(values))
    values, rows, columns = values[order], np.tile(rows, 2)[order], np.tile(columns, 2)[order]
    if kind.startswith("coo"):
        return getattr(sp, kind)((values, (rows, columns)), X.shape)
    by_row = kind.startswith("csr")
    major, minor = (rows, columns) if by_row else (columns, rows)
    order = np.argsort(major, kind="stable")
    starts = np.searchsorted(major[order], np.arange(X.shape[1 - by_row] + 1))
    return getattr(sp, kind)((values[order], minor[order], starts), X.shape)


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_in_and_out_of_order(kind, sparse, many_blocks, rng):
    X, y = problem(rng, 300)
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y)[0]
    messy = scrambled(X, rng, kind)
    before = pickle.dumps([messy.data, messy.col if "coo" in kind else messy.indices])
    for matrix in (sparse(X, kind), sparse(messy)):
        fit = gr.ols(matrix, sparse.put(y))
        assert_close(sparse.host(fit.coef), expected, 1e-10)
        assert_close(sparse.host(fit.predict(matrix)), expected[0] + X @ expected[1:], 0, 1e-11)
    assert before == pickle.dumps([messy.data, messy.col if "coo" in kind else messy.indices])


@pytest.mark.parametrize("kind", ["dok_array", "lil_array", "dia_matrix", "bsr_array"])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_other_formats_are_converted(kind, rng):
    X, y = problem(rng, 100)
    assert_close(gr.ols(getattr(sp, kind)(X), y).coef, gr.ols(X, y).coef, 1e-10)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float32])
def test_types_of_values(dtype, fused_kernels, rng):
    X, y = problem(rng)
    X = (3 * X).astype(dtype)
    assert_close(gr.ols(sp.csr_array(X), y).se, gr.ols(X, y).se, 1e-10)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "cov", ["classical", "HC1", "HC3", "HAC", "one way", "two ways", "CR2", "CR3"]
)
def test_weights_and_covariances(cov, intercept, sparse, many_blocks, rng):
    X, y = problem(rng)
    weights, offset = rng.random(len(y)) * (rng.random(len(y)) < 0.9), rng.normal(size=len(y))
    ways = list(rng.integers(30, size=(1 + (cov == "two ways"), len(y))))
    options = {"cluster": ways} if " " in cov else {"cov": cov}
    options |= {"cluster": ways[0]} if "CR" in cov else {}
    options |= {"weights": weights, "offset": offset, "intercept": intercept}
    fit, expected = gr.ols(sparse(X), y, **options), gr.ols(X, y, **options)
    assert_same(sparse, fit, expected)
    if cov == "HC1":
        assert_close(sparse.host(fit.residuals), expected.residuals, 0, 1e-11)
        found = fit.predict_interval(sparse(X[:9]), offset=0)
        assert_close(sparse.host(found.se), expected.predict_interval(X[:9], offset=0).se, 1e-10)


@pytest.mark.parametrize(
    "options", [{"family": "poisson", "cov": "HC0"}, {"family": "binomial", "firth": True}]
)
def test_generalised_models(options, sparse, many_blocks, rng):
    X, y = problem(rng)
    y = rng.poisson(np.exp(y / 4 - y.mean() / 4))
    y = np.minimum(y, 1) if options["family"] == "binomial" else y
    options = options | {"offset": rng.normal(size=len(y)) / 9}
    fit, expected = gr.glm(sparse(X, "csc_array"), y, **options), gr.glm(X, y, **options)
    assert_same(sparse, fit, expected, 1e-8)
    assert_close(fit.null_deviance, expected.null_deviance, 1e-10)
    assert_close(sparse.host(fit.fitted), expected.fitted, 1e-8)


@pytest.mark.parametrize("fitter", [gr.ridge, gr.lasso, gr.pcr])
def test_cross_validated_fits(fitter, sparse, many_blocks, rng):
    X, y = problem(rng, 300)
    fit, expected = fitter(sparse(X), y, cv=3), fitter(X, y, cv=3)
    assert_close(sparse.host(fit.coef), expected.coef, 0, 1e-9)
    assert_close(HOST.put(fit.cv_mean), expected.cv_mean, 1e-9)


def test_selection_and_batches(sparse, rng):
    X, y = problem(rng)
    found, expected = gr.select(sparse(X), y).fit, gr.select(X, y).fit
    assert 2 < len(expected.names) < 13 and found.names == expected.names
    assert_close(sparse.host(found.residuals), expected.residuals, 0, 1e-11)
    assert_close(sparse.host(found.predict(sparse(X))), expected.fitted, 0, 1e-11)
    Y, by = np.column_stack([y, y**2]), rng.integers(2, size=len(y))
    assert_same(sparse, gr.ols_many(sparse(X), sparse.put(Y)), gr.ols_many(X, Y))
    assert_same(sparse, gr.ols_by(sparse(X), y, by=by), gr.ols_by(X, y, by=by))


@pytest.mark.parametrize("hazard", ["large mean", "mean of the weighted rows", "collinear"])
@pytest.mark.parametrize("small", [True, False])
def test_accuracy(hazard, small, sparse, monkeypatch, rng):
    X, y = problem(rng, 300, 8)
    weights = np.ones(len(y))
    if hazard == "large mean":
        X[:, 7] = 1e9 + rng.normal(size=len(y))
    elif hazard == "collinear":
        X[:, 1] = X[:, 0] * (1 + 1e-7 * rng.normal(size=len(y)))
    else:
        # A rare column, but a full one among the rows that count.
        weights = 1.0 * (np.arange(len(y)) % 5 == 0)
        X[:, 0] = weights * (1e9 + rng.normal(size=len(y)))
    if not small:
        monkeypatch.setattr("gpureg.linalg.climb.SMALL_CELLS", 0)
    fit, (coef, se, _) = gr.ols(sparse(X), y, weights=weights), exact_fit(X, y, weights)
    assert (np.abs(sparse.host(fit.coef) - coef) <= 1e-10 * np.maximum(np.abs(coef), se)).all()
    assert_close(sparse.host(fit.se), se, 1e-8 if hazard == "collinear" else 1e-11)
    robust, expected = (gr.ols(each, y, weights=weights, cov="HC1") for each in (sparse(X), X))
    assert_close(sparse.host(robust.se), expected.se, 1e-7 if hazard == "collinear" else 1e-10)


def test_long_sums_of_one_value_do_not_drift(sparse, rng):
    n_rows = 200_000
    X = sp.csr_array(0.1 * (np.arange(n_rows)[:, None] // 40_000 == np.arange(4)))
    fit = gr.ols(sparse(X), rng.normal(size=n_rows))
    expected = fit.rse * np.sqrt(np.array([1, 200, 200, 200, 200]) / 40_000)
    assert fit.solver == "cholesky"
    assert_close(sparse.host(fit.se), expected, 1e-13)


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
def test_aliased_dummies_and_empty_columns(sparse, rng):
    codes = rng.integers(12, size=9000)
    X = np.column_stack([codes[:, None] == np.arange(12), np.zeros(9000), np.full(9000, 0.1)])
    y = np.sin(codes) + rng.normal(size=9000)
    fit, expected = gr.ols(sparse(X), y, cov="HC1"), gr.ols(X, y, cov="HC1")
    assert list(fit.aliased) == ["x12", "x13", "x14"]
    assert_same(sparse, fit, expected)
    new = np.vstack([X[:2], np.zeros(14)])
    assert_close(sparse.host(fit.predict(sparse(new))), expected.predict(new), 1e-10)
    assert gr.ols(sparse(X), np.sin(codes)).rss == 0
    assert_close(sparse.host(gr.ols(sparse(0 * X), y).coef)[0], y.mean(), 1e-12)


@pytest.mark.parametrize("kind", KINDS[1::2])
def test_missing_and_infinite_values(kind, sparse, many_blocks, rng):
    X, y = problem(rng)
    X[[40, 41, 500], [5, 2, 7]], y[90] = np.nan, np.nan
    with pytest.raises(gr.DataError, match=r"X has a missing value \(NaN\) in column x6, row 40"):
        gr.ols(sparse(X, kind), y)
    fit, expected = (gr.ols(each, y, missing="drop", cov="HC3") for each in (sparse(X, kind), X))
    assert fit.nobs == 596
    assert_same(sparse, fit, expected)
    assert_close(sparse.host(fit.residuals), expected.residuals, 0, 1e-11)
    assert_close(sparse.host(fit.predict(sparse(X, kind))), expected.predict(X), 0, 1e-11)
    X[77, 1] = -np.inf
    with pytest.raises(gr.DataError, match="infinite value in column x2, row 77"):
        gr.ols(sparse(X, kind), y, missing="drop")


def test_bad_matrices_are_refused(rng):
    X, y = problem(rng)
    for position in (12, -1):
        damaged = sp.csr_array(X)
        damaged.indices[5] = position
        with pytest.raises(gr.DataError, match="damaged sparse matrix"):
            gr.ols(damaged, y)
    with pytest.raises(gr.DataError, match="complex"):
        gr.ols(sp.csr_array(X * 1j), y)
    with pytest.raises(gr.DataError, match="y is a sparse matrix"):
        gr.ols(X, sp.csr_array(y[:, None]))
    with pytest.raises(gr.DataError, match=r"Column 0 of X .* beyond 2\^53"):
        gr.ols(sp.csr_array(2**60 + np.arange(600)[:, None]), y)
    with pytest.raises(gr.DataError, match="new has 5 columns"):
        gr.ols(X, y).predict(sp.csr_array(X[:, :5]))


def test_a_fit_is_saved_and_notices_changed_rows(tmp_path, rng):
    X, y = problem(rng)
    fit = gr.ols(matrix := sp.csr_array(X), y)
    fit.save(tmp_path / "fit.gpureg")
    for again in (gr.load(tmp_path / "fit.gpureg"), pickle.loads(pickle.dumps(fit))):
        assert_close(again.predict(matrix[[4]]), fit.predict(X[4]), 1e-12)
    matrix.data[9] += 1
    with pytest.raises(gr.DataError, match="has changed"):
        _ = fit.residuals


def test_host_rows_are_sent_to_a_gpu(cupy_backend, many_blocks, rng):
    X, y = problem(rng)
    y[5] = np.nan
    device = f"cuda:{cupy_backend.place.device.id}"
    fit = gr.ols(sp.csc_array(X), y, device=device, cov="HC1", missing="drop")
    assert_same(Sparse(HOST, sp), fit, gr.ols(X, y, cov="HC1", missing="drop"))


@pytest.mark.parametrize("kind", KINDS[1::2])
def test_the_matrix_is_never_written_out(kind, monkeypatch, fused_kernels, rng):
    X = sp.random_array((60_000, 200), density=0.02, format=kind[:3], random_state=rng)
    y = rng.poisson(np.exp(X @ rng.normal(size=200) / 4))
    gr.ols(X, y)
    cells, written_out = [], sparse_rows.SparseRows.written_out

    def counted(rows):
        cells.append(len(rows) * rows.width)
        return written_out(rows)

    monkeypatch.setattr(sparse_rows.SparseRows, "written_out", counted)
    tracemalloc.start()
    try:
        fits = (
            gr.ols(X, y, cov="HC1"),
            gr.glm(X, y, family="poisson", cluster=np.arange(60_000) % 9),
        )
        assert all(np.isfinite(fit.se).all() and len(fit.predict(X)) for fit in fits)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Only the samples that give a rough centre are.
    assert sum(cells) < 0.05 * 60_000 * 200
    assert peak < 8 * 60_000 * 200 / 4


@pytest.mark.parametrize("name", ["RidgeCV", "LassoCV", "LogisticRegressionCV"])
def test_estimators(name, sparse, rng):
    estimator = getattr(pytest.importorskip("gpureg.sklearn"), name)
    X, y = problem(rng, 200)
    options = {"Cs": [0.1, 1], "cv": 2} if "Logistic" in name else {"alphas": [0.1, 1]}
    y = np.argsort(np.argsort(y)) // 70 if "Logistic" in name else y
    model, expected = estimator(**options).fit(sparse(X), y), estimator(**options).fit(X, y)
    assert_close(sparse.host(model.coef_), expected.coef_, 0, 1e-9)
    assert_close(model.score(sparse(X), y), expected.score(X, y), 1e-9)


def test_frequencies(sparse, many_blocks, rng):
    X, y = problem(rng, 300)
    counts = rng.integers(4, size=300)
    fit = gr.ols(sparse(X), y, frequencies=counts, cov="HC2")
    assert_same(sparse, fit, gr.ols(X.repeat(counts, axis=0), y.repeat(counts), cov="HC2"))
