"""Penalised generalised models: their optimality conditions, their folds, and every input kind."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, special, stats
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit

import gpureg as gr
from gpureg.backend.kernels import jit
from gpureg.backend.kernels.loops import Loop
from gpureg.search.penalised import active_set, columns, descent, least_norm, wide

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty")


def probit_score(y, eta):
    sign = 2 * y - 1
    return sign * np.exp(stats.norm.logpdf(eta) - stats.norm.logcdf(sign * eta))


# For each: its options, how to draw a response, and the derivative of a row's log-likelihood.
FAMILIES = {
    "gaussian": ({}, lambda rng, eta: eta + rng.normal(size=len(eta)), lambda y, eta: y - eta),
    "binomial": (
        {"family": "binomial"},
        lambda rng, eta: 1.0 * (rng.random(len(eta)) < special.expit(2 * eta)),
        lambda y, eta: y - special.expit(eta),
    ),
    "poisson": (
        {"family": "poisson"},
        lambda rng, eta: 1.0 * rng.poisson(np.exp(eta)),
        lambda y, eta: y - np.exp(eta),
    ),
    "probit": (
        {"family": "binomial", "link": "probit"},
        lambda rng, eta: 1.0 * (eta + rng.normal(size=len(eta)) > 0),
        probit_score,
    ),
    "gamma": (
        {"family": "gamma"},
        lambda rng, eta: rng.gamma(3, np.exp(eta / 3) / 3),
        lambda y, eta: 1 / eta - y,
    ),
    "tweedie": (
        {"family": "tweedie", "power": 1.5},
        lambda rng, eta: rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2)),
        lambda y, eta: (y - np.exp(eta)) * np.exp(-eta / 2),
    ),
    "negative binomial": (
        {"family": "negative_binomial", "theta": 2.0},
        lambda rng, eta: 1.0 * rng.poisson(rng.gamma(2, np.exp(eta) / 2)),
        lambda y, eta: (y - np.exp(eta)) / (1 + np.exp(eta) / 2),
    ),
}
CANONICAL = ["gaussian", "binomial", "poisson"]


def problem(rng, name, n=300, p=8, density=None):
    X = rng.normal(size=(n, p)) + 0.6 * rng.normal(size=(n, 1))
    if density:
        X *= rng.random((n, p)) < density
    eta = X[:, :4] @ [0.6, -0.5, 0.3, 0.2]
    X = X * rng.uniform(0.2, 5, p) + (0 if density else rng.uniform(-3, 3, p))
    return X, FAMILIES[name][1](rng, eta)


def worst_violation(name, X, y, fit, *, weights=None, offset=0.0, standardize=True, factors=1.0):
    """Return the largest error in the optimality conditions along the path."""
    w = np.ones(len(y)) if weights is None else weights
    w, first, worst = w / w.sum(), int(fit.names[0] == "Intercept"), 0.0
    scales = np.sqrt(w @ (X - w @ X) ** 2) if standardize else np.ones(X.shape[1])
    for penalty, coef in zip(fit.penalties, fit.coef_path, strict=True):
        slopes = coef[first:]
        scores = w * FAMILIES[name][2](y, first * coef[0] + X @ slopes + offset)
        l1 = penalty * fit.l1_ratio * factors * scales
        gradient = scores @ X - penalty * (1 - fit.l1_ratio) * factors * scales**2 * slopes
        at_zero = np.maximum((gradient if fit.positive else np.abs(gradient)) - l1, 0)
        errors = np.where(slopes == 0, at_zero, np.abs(gradient - l1 * np.sign(slopes)))
        worst = max(worst, errors.max(), first * abs(scores.sum()))
        assert not fit.positive or slopes.min() >= 0
    return worst


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("form", ["tall", "wide", "sparse"])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.4, 0.0])
def test_default_paths_are_optimal(name, form, l1_ratio, rng):
    X, y = problem(rng, name, *{"tall": (), "wide": (40, 90), "sparse": (80, 120, 0.15)}[form])
    given = sparse.csr_array(X) if form == "sparse" else X
    fit = gr.elastic_net(given, y, l1_ratio=l1_ratio, cv=None, **FAMILIES[name][0])
    assert worst_violation(name, X, y, fit) < 1e-9
    assert len(fit.penalties) == 100 and fit.penalty == fit.penalties[-1] and fit.cv_mean is None
    if l1_ratio:
        assert np.abs(fit.coef_path[0, 1:]).max() < 1e-12 < np.abs(fit.coef_path[1, 1:]).max()


@pytest.fixture(params=["compiled", "python"])
def loops(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(jit, "obtain", lambda *_, **__: None)
        for each in (*vars(active_set).values(), *vars(descent).values()):
            if isinstance(each, Loop):
                monkeypatch.setattr(each, "loaded", None)


@pytest.mark.parametrize("name", CANONICAL)
@pytest.mark.parametrize("shape", [(80, 12), (30, 60)])
def test_dependent_columns_are_solved(name, shape, loops, rng):
    X, y = problem(rng, name, *shape)
    X[:, 4], X[:, 5] = X[:, 0], X[:, 1] - X[:, 2]
    fit = gr.lasso(X, y, penalty=np.geomspace(0.3, 1e-4, 12), cv=None, **FAMILIES[name][0])
    assert worst_violation(name, X, y, fit) < 1e-9


@pytest.mark.filterwarnings("ignore:In the training rows")
@pytest.mark.parametrize("seed", range(60))
def test_any_mixture_of_options_is_optimal(seed, loops):
    rng, name = np.random.default_rng(seed), CANONICAL[seed % 3]
    n, p = [(150, 6), (40, 30), (30, 70), (400, 25)][rng.integers(4)]
    density = 0.3 if rng.random() < 0.4 else None
    X, y = problem(rng, name, n, p, density)
    X[:, -1] = X[:, -2] if rng.random() < 0.3 else X[:, -1]
    weights = rng.uniform(0, 2, n) * (rng.random(n) > 0.1) if rng.random() < 0.5 else None
    factors = np.append(0.0, rng.uniform(0.3, 3, p - 1)) if rng.random() < 0.5 else np.ones(p)
    shared = {"weights": weights, "standardize": bool(rng.integers(2))}
    shared |= {"offset": rng.normal(0, 0.3, n)} if rng.random() < 0.5 else {}
    fit = gr.elastic_net(
        sparse.csc_array(X) if density else X,
        y,
        penalty=np.geomspace(0.5, 1e-3, rng.choice([1, 4, 25])),
        l1_ratio=float(rng.choice([0, 0.05, 0.5, 1])),
        penalty_factor=factors,
        positive=bool(rng.integers(2)),
        intercept=bool(rng.integers(4)),
        cv=3,
        **shared,
        **FAMILIES[name][0],
    )
    assert worst_violation(name, X, y, fit, factors=factors, **shared) < 1e-9
    assert np.isfinite(fit.cv_mean).all()


def deviances(name, y, mean):
    if name == "gaussian":
        return (y - mean) ** 2
    if name == "poisson":
        return 2 * special.kl_div(y, mean)
    return 2 * (special.kl_div(y, mean) + special.kl_div(1 - y, 1 - mean))


@pytest.mark.parametrize("name", CANONICAL)
@pytest.mark.parametrize("shape", [(300, 8, None), (60, 90, None), (80, 120, 0.15)])
@pytest.mark.parametrize("cv", [None, TimeSeriesSplit(2), ShuffleSplit(2, random_state=0)])
def test_cv_is_the_held_out_deviance_of_refits(name, shape, cv, rng):
    X, y = problem(rng, name, *shape)
    X, n = sparse.csr_array(X) if shape[2] else X, len(y)
    w, offset, labels = rng.uniform(0.5, 2, n), rng.normal(0, 0.2, n), np.arange(n) % 3
    options = {"penalty": np.geomspace(0.3, 0.01, 20), **FAMILIES[name][0]}
    fit = gr.elastic_net(X, y, weights=w, offset=offset, cv=cv or labels, **options)
    errors, shares = [], []
    for a, b in cv.split(X) if cv else ((labels != k, labels == k) for k in range(3)):
        own = gr.elastic_net(X[a], y[a], weights=w[a], offset=offset[a], cv=None, **options)
        means = [own.predict(X[b], offset=offset[b], penalty=each) for each in own.penalties]
        errors.append(deviances(name, y[b], np.array(means)) @ w[b] / w[b].sum())
        shares.append(w[b].sum())
    np.testing.assert_allclose(fit.cv_folds, errors, rtol=2e-8)
    np.testing.assert_allclose(fit.cv_mean, np.average(errors, axis=0, weights=shares), rtol=1e-8)


@pytest.mark.parametrize("name", ["binomial", "poisson", "probit"])
@pytest.mark.parametrize("shape", [(90, 4), (20, 30)])
def test_every_backend(name, shape, xp, rng):
    (X, y), n = problem(rng, name, *shape), shape[0]
    w, offset = rng.uniform(0.5, 2, n), rng.normal(0, 0.2, n)
    cv = ShuffleSplit(2, random_state=0) if name == "poisson" else 3
    options = {"penalty": [0.1, 0.08, 0.06, 0.05], "cv": cv, **FAMILIES[name][0]}
    fit = gr.lasso(xp(X), xp(y), weights=xp(w), offset=xp(offset), **options)
    plain = gr.lasso(X, y, weights=w, offset=offset, **options)
    np.testing.assert_allclose(xp.host(fit.coef_path), plain.coef_path, atol=1e-9)
    np.testing.assert_allclose(xp.host(fit.cv_mean), plain.cv_mean, rtol=1e-8)
    predicted = xp.host(fit.predict(xp(X), offset=xp(offset), penalty=0.08))
    np.testing.assert_allclose(predicted, plain.predict(X, offset=offset, penalty=0.08), rtol=1e-8)


def test_sparse_rows_on_a_gpu(cupy_backend, monkeypatch, rng):
    import cupyx.cusparse
    import cupyx.scipy.sparse

    # The software CUDA has no cuSPARSE. A matrix needs it for this handle, which no fit uses.
    monkeypatch.setattr(cupyx.cusparse.MatDescriptor, "create", lambda: None)
    X, y = problem(rng, "binomial", 40, 60, 0.2)
    options = {"family": "binomial", "penalty": [0.1, 0.05], "cv": 3}
    with cupy_backend.place.active():
        on_gpu = cupyx.scipy.sparse.csr_matrix(sparse.csr_matrix(X))
    fit, plain = gr.lasso(on_gpu, cupy_backend(y), **options), gr.lasso(X, y, **options)
    np.testing.assert_allclose(cupy_backend.host(fit.coef_path), plain.coef_path, atol=1e-9)
    np.testing.assert_allclose(cupy_backend.host(fit.predict(on_gpu)), plain.predict(X), rtol=1e-8)
    sent = gr.lasso(sparse.csr_array(X), y, device="cuda", **options)
    np.testing.assert_allclose(sent.cv_mean, plain.cv_mean, rtol=1e-8)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.0])
def test_a_lone_sparse_path_in_two_parts(l1_ratio, monkeypatch, rng):
    monkeypatch.setattr(wide, "_THREADED_CELLS", 0)
    X, y = problem(rng, "binomial", 200, 300, 0.05)
    options = {"family": "binomial", "l1_ratio": l1_ratio, "standardize": False, "cv": None}
    fit = gr.elastic_net(sparse.csr_array(X), y, **options)
    assert worst_violation("binomial", X, y, fit, standardize=False) < 1e-9


@pytest.mark.parametrize("name", ["binomial", "poisson"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_compiled_gradient_in_many_blocks(name, order, small_blocks, monkeypatch, rng):
    X, y = problem(rng, name, 1100, 9)
    X, w, offset = np.array(X, order=order), rng.uniform(0, 2, 1100), rng.normal(0, 0.2, 1100)
    X[5, 0], w[6], X[6] = np.nan, 0.0, 1e6
    options = {"family": name, "weights": w, "offset": offset, "cv": 4, "missing": "drop"}
    plain = gr.lasso(X, y, **options)
    monkeypatch.setattr(jit, "SMALLEST_JOB", 0)
    small_blocks(4000)
    fit, kept = gr.lasso(X, y, **options), ~np.isin(np.arange(1100), [5, 6])
    assert worst_violation(name, X[kept], y[kept], fit, weights=w[kept], offset=offset[kept]) < 1e-9
    np.testing.assert_allclose(fit.cv_mean, plain.cv_mean, rtol=1e-8)


def test_formulas_labels_files_and_partitions(rng, tmp_path):
    X, y = problem(rng, "binomial", 400, 4)
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame["g"], frame["y"] = rng.choice(list("pqrstuvwxyz"), 400), np.where(y, "yes", "no")
    frame.loc[[4, 300], "a"] = np.nan
    frame = frame.assign(fold=np.arange(400) % 3)
    frame.to_parquet(tmp_path / "rows.parquet")
    rows = frame.dropna()
    matrix = pd.get_dummies(rows[[*"abcdg"]], drop_first=True).to_numpy(float)
    options = {"family": "binomial", "penalty": np.geomspace(0.1, 0.02, 12)}
    plain = gr.lasso(matrix, 1.0 * (rows["y"] == "no"), cv=rows["fold"].to_numpy(), **options)
    dask = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=2)
    for data in (frame, [frame[:150], frame[150:]], tmp_path / "rows.parquet", dask):
        fit = gr.lasso(formula="y ~ .", data=data, cv="fold", event="no", **options)
        assert (fit.event, fit.nobs, fit.n_dropped) == ("no", 398, 2)
        np.testing.assert_allclose(fit.coef_path, plain.coef_path, atol=1e-9)
        np.testing.assert_allclose(fit.cv_mean, plain.cv_mean, rtol=1e-8)


@pytest.mark.parametrize("name", CANONICAL)
@pytest.mark.parametrize("p", [4, 60])
def test_frequencies_repeat_rows(name, p, rng):
    (X, y), counts, labels = problem(rng, name, 25, p), rng.integers(0, 4, 25), np.arange(25) % 3
    rows, options = np.repeat(np.arange(25), counts), {"penalty": [1, 0.1], **FAMILIES[name][0]}
    for cv, repeated in ((labels, labels[rows]), ("loo", "loo")):
        fit = gr.ridge(X, y, frequencies=counts, cv=cv, **options)
        plain = gr.ridge(X[rows], y[rows], cv=repeated, **options)
        assert fit.nobs == plain.nobs
        for member in ("coef_path", "cv_mean", "cv_se"):
            np.testing.assert_allclose(getattr(fit, member), getattr(plain, member), 1e-7, 1e-10)


def test_proportions_are_weighted_rows(rng):
    X, trials = rng.normal(size=(50, 3)), rng.integers(1, 6, 50)
    events = rng.binomial(trials, special.expit(X[:, 0]))
    options = {"family": "binomial", "penalty": 0.02}
    apart = gr.lasso(
        np.vstack([X, X]), np.repeat([1, 0], 50), weights=np.r_[events, trials - events], **options
    )
    data = pd.DataFrame(X, columns=list("abc")).assign(k=events, n=trials)
    for fit in (
        gr.lasso(X, events / trials, weights=trials, **options),
        gr.lasso("cbind(k, n - k) ~ a + b + c", data, **options),
    ):
        np.testing.assert_allclose(fit.coef, apart.coef, atol=1e-10)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_no_penalty_gives_the_plain_fit(name, container, rng):
    (X, y), options = problem(rng, name), {"family": "gaussian"} | FAMILIES[name][0]
    X[:, 0] += 1e4
    fit = gr.lasso(container(X), y, penalty=[0.1, 0], cv=None, **options)
    np.testing.assert_allclose(fit.coef, gr.glm(X, y, **options).coef, rtol=1e-7)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_separation_by_unpenalised_columns_is_reported(container, rng):
    X = rng.normal(size=(60, 3))
    y, given = X[:, 0] > 0, container(X)
    fit = gr.lasso(given, y, family="binomial", penalty=1e-6)
    assert worst_violation("binomial", X, 1.0 * y, fit) < 1e-9
    for options in ({"penalty": 0}, {"penalty": 0.1, "penalty_factor": [0, 1, 1]}):
        with pytest.warns(gr.FitWarning, match="In these rows"):
            gr.lasso(given, y, family="binomial", **options)
    with pytest.warns(gr.FitWarning, match="some fold"):
        gr.lasso(given, np.arange(60) == 0, family="binomial", penalty=[0.1, 0.01], cv=3)


@pytest.mark.parametrize("name", ["binomial", "poisson"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_constant_and_removed_columns_stay_at_zero(name, container, rng):
    X, y = problem(rng, name)
    X[:, 4], X[:, 5], X[:, 6] = 0.1, 0.0, np.arange(300) == 7
    factors = [np.inf] + [1] * 7
    fit = gr.ridge(container(X), y, family=name, penalty_factor=factors, cv=3)
    fewer = gr.ridge(X[:, [1, 2, 3, 6, 7]], y, family=name, cv=3)
    assert not fit.coef_path[:, [1, 5, 6]].any()
    np.testing.assert_allclose(fit.coef_path[:, [0, 2, 3, 4, 7, 8]], fewer.coef_path, atol=1e-9)
    np.testing.assert_allclose(fit.cv_mean, fewer.cv_mean, rtol=1e-8)


def test_positive_least_squares_is_nnls(rng):
    X, y = problem(rng, "gaussian")
    fit = gr.ridge(X, y, penalty=0, positive=True, intercept=False)
    np.testing.assert_allclose(fit.coef, optimize.nnls(X, y)[0], atol=1e-12)
    assert "no negative slope" in str(fit)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.02, 1.0])
@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_positive_paths_of_very_wide_designs(name, l1_ratio, rng):
    X, y = problem(rng, name, 25, 3500)
    options = {"penalty": [3, 0.3, 0.05], "l1_ratio": l1_ratio, **FAMILIES[name][0]}
    fit = gr.elastic_net(X, y, positive=True, cv=None, **options)
    assert worst_violation(name, X, y, fit) < 1e-9


@pytest.mark.parametrize("name", CANONICAL)
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_collinear_dummies_need_no_hessian(name, l1_ratio, monkeypatch, rng):
    monkeypatch.setattr(columns, "MOST_HESSIAN", 0)
    # Ridge then has to finish by descent too.
    monkeypatch.setattr(least_norm, "_MOST_STEPS", 5)
    codes = [np.minimum(rng.geometric(2 / size, 300), size) - 1 for size in (3, 20, 300)]
    X = np.hstack([np.eye(size)[each] for size, each in zip((3, 20, 300), codes, strict=True)])
    y = FAMILIES[name][1](rng, X @ rng.normal(0, 0.4, 323))
    options = {"l1_ratio": l1_ratio, "standardize": False, **FAMILIES[name][0]}
    fit = gr.elastic_net(sparse.coo_array(X), y, penalty=1e-4, **options)
    assert worst_violation(name, X, y, fit, standardize=False) < 1e-9


@pytest.mark.parametrize("penalty", [1e-4, 1e-8, 1e-12, 0])
@pytest.mark.parametrize("options", [{}, {"standardize": False}, {"intercept": False}])
def test_tiny_penalties_on_sparse_rows_reach_the_least_norm(penalty, options, rng):
    X, y = problem(rng, "gaussian", 50, 100, 0.5)
    X[1], factors = X[0], np.append([0, 0], rng.uniform(0.5, 2, 98))
    options = options | {"penalty": penalty, "penalty_factor": factors}
    for fitter in (gr.ridge,) if penalty else (gr.ridge, gr.lasso):
        found = fitter(sparse.csr_array(X), y, **options).coef
        np.testing.assert_allclose(found, fitter(X, y, **options).coef, atol=1e-11)


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("intercept", [True, False])
def test_wide_counts_without_a_penalty_are_interpolated(copies, container, intercept, rng):
    X, y = np.tile(rng.normal(size=(4, 11)) + 3, (copies, 1)), np.tile([1.0, 4, 2, 7], copies)
    options = {"penalty": 0, "standardize": False, "intercept": intercept}
    least_norm = gr.ridge(X, np.log(y), **options).coef
    found = gr.ridge(container(X), y, family="poisson", **options).coef
    np.testing.assert_allclose(found, least_norm, atol=1e-10)
    fit = gr.lasso(container(X), y, family="poisson", **options)
    np.testing.assert_allclose(fit.predict(X), y, rtol=1e-10)


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
@pytest.mark.parametrize("fitter", [gr.lasso, gr.ridge])
def test_wide_sparse_rows_are_never_written_out(name, fitter, rng):
    X = sparse.random_array((4000, 30_000), density=5e-4, random_state=rng, format="csr")
    y = FAMILIES[name][1](rng, X @ rng.normal(0, 0.5, 30_000))
    options = {"penalty": [0.03, 0.02], "cv": 2, **FAMILIES[name][0]}
    fitter(X[:50], y[:50], **options)
    tracemalloc.start()
    fit = fitter(X, y, **options)
    predicted = fit.predict(X, "link")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6
    np.testing.assert_allclose(predicted, X @ fit.coef[1:] + fit.coef[0], atol=1e-12)


@pytest.mark.parametrize("name", FAMILIES)
def test_saved_fits_predict_alike(name, rng, tmp_path):
    X, y = problem(rng, name)
    fit = gr.lasso(X, y, penalty=[0.1, 0.03, 0.001], cv=3, positive=True, **FAMILIES[name][0])
    fit.save(tmp_path / "fit.gpureg")
    for again in (gr.load(tmp_path / "fit.gpureg"), pickle.loads(pickle.dumps(fit))):
        assert str(again) == str(fit) and again.event == fit.event
        np.testing.assert_array_equal(again.predict(X, penalty=0.1), fit.predict(X, penalty=0.1))
        np.testing.assert_array_equal(again.cv_folds, fit.cv_folds)
    linear = fit.coef_path[1, 0] + X @ fit.coef_path[1, 1:]
    np.testing.assert_allclose(fit.predict(X, "link", penalty=0.03), linear, atol=1e-12)
    assert ("Cross-validated deviance" in str(fit)) == (name != "gaussian")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"family": "multinomial"}, "family"),
        ({"family": "binomial"}, "two labels"),
        ({"family": "negative_binomial"}, "needs theta"),
        ({"event": 1}, "event belongs"),
        ({"positive": "yes"}, "positive"),
        ({"family": "poisson", "cv": "loo"}, "limit is 1,000 rows"),
        ({"family": "poisson", "link": "identity", "intercept": False}, "outside the range"),
    ],
)
def test_bad_options(options, words, rng):
    with pytest.raises(gr.DataError, match=words):
        gr.ridge(*problem(rng, "poisson", 1001), **options)


def test_only_penalties_of_the_path_predict(rng):
    X, y = problem(rng, "gaussian")
    fit = gr.ridge(X, y, penalty=[1, 0.1], cv=None)
    with pytest.raises(gr.DataError, match=r"nearest is 0\.1"):
        fit.predict(X, penalty=0.2)
    with pytest.raises(gr.DataError, match="one number"):
        fit.predict(X, penalty=[1, 0.1])
