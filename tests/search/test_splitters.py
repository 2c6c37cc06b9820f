"""Splitters and lists of splits as `cv`, against refits on each split's own rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection as ms

import gpureg as gr

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty")
PENALTIES = [0.3, 0.1, 0.01]


def resampled(n):
    rng = np.random.default_rng(1)
    return [(rng.integers(n, size=n), rng.integers(n, size=n // 3)) for _ in range(3)]


SPLITTERS = {
    "k-fold": ms.KFold(4, shuffle=True, random_state=0),
    "series": ms.TimeSeriesSplit(3, gap=2),
    "shuffle": ms.ShuffleSplit(4, train_size=0.6, test_size=0.3, random_state=0),
    "repeated": ms.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    "single": ms.PredefinedSplit(np.arange(160) // 100 - 1),
    "bootstrap": resampled(160),
}


def problem(rng, p=4, n=160):
    X = rng.normal(size=(n, p)) + 2
    return X, X[:, 0] - X[:, 1] / 2 + rng.normal(size=n), rng.uniform(0.5, 2, n)


def refitted(cv, X, y, w, losses):
    """Return the mean and standard error of `losses(training, test)`, which has a row a model."""
    splits = list(cv.split(X, y)) if hasattr(cv, "split") else cv
    errors = np.array([losses(a, b) @ w[b] / w[b].sum() for a, b in splits])
    shares = np.array([w[b].sum() for _, b in splits])
    mean = np.average(errors, axis=0, weights=shares)
    variance = np.average((errors - mean) ** 2, axis=0, weights=shares)
    return mean, np.sqrt(variance / (len(splits) - 1 or np.nan))


def path_losses(fitter, X, y, w, **options):
    def losses(a, b):
        fits = (fitter(X[a], y[a], weights=w[a], penalty=each, **options) for each in PENALTIES)
        return np.array([(y[b] - fit.predict(X[b])) ** 2 for fit in fits])

    return losses


@pytest.mark.parametrize("name", SPLITTERS)
@pytest.mark.parametrize("p", [4, 60, 200])
@pytest.mark.parametrize("intercept", [True, False])
def test_shrinkage_refits_each_split(name, p, intercept, rng):
    (X, y, w), cv = problem(rng, p), SPLITTERS[name]
    fit = gr.lasso(X, y, weights=w, penalty=PENALTIES, cv=cv, intercept=intercept, rule="1se")
    mean, se = refitted(cv, X, y, w, path_losses(gr.lasso, X, y, w, intercept=intercept))
    np.testing.assert_allclose(fit.cv_mean, mean, rtol=1e-9)
    np.testing.assert_allclose(fit.cv_se, se, rtol=1e-7)
    assert name != "single" or fit.penalty == fit.penalty_min


@pytest.mark.parametrize("name", ["k-fold", "series"])
def test_every_backend_in_many_blocks(name, xp, small_blocks, rng):
    (X, y, w), cv = problem(rng), SPLITTERS[name]
    small_blocks(300)
    fit = gr.ridge(xp(X), xp(y), weights=xp(w), penalty=PENALTIES, cv=cv)
    mean, _ = refitted(cv, X, y, w, path_losses(gr.ridge, X, y, w))
    np.testing.assert_allclose(xp.host(fit.cv_mean), mean, rtol=1e-9)


@pytest.mark.parametrize("name", SPLITTERS)
def test_other_fitters_refit_each_split(name, rng):
    (X, y, w), cv = problem(rng), SPLITTERS[name]

    def squares(fitter, y, **options):
        def losses(a, b):
            return (y[b] - fitter(X[a], y[a], weights=w[a], **options).predict(X[b])) ** 2

        return refitted(cv, X, y, w, losses)[0]

    events = (y > 1).astype(float)
    for fitter, response in ((gr.ols, y), (gr.logit, events)):
        found = fitter(X, response, weights=w).cross_validate(cv).loc["mse", "mean"]
        assert found == pytest.approx(squares(fitter, response), rel=1e-8)
    found = gr.pcr(X, y, weights=w, cv=cv).cv_mean[1]
    assert found == pytest.approx(squares(gr.pcr, y, n_components=2), rel=1e-9)
    path = gr.select(X, y, weights=w, criterion="cv", cv=cv).path
    assert np.isclose(path.select_dtypes("number").iloc[-1], squares(gr.ols, y), rtol=1e-9).any()


def test_indices_count_the_rows_of_the_input(rng, tmp_path):
    X, y, _ = problem(rng)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y)
    frame.loc[[3, 50, 121], "a"] = frame.loc[77, "y"] = np.nan
    frame.to_parquet(tmp_path / "rows.parquet")
    cv, complete = SPLITTERS["series"], frame.notna().all(axis=1).to_numpy()
    splits = [(a[complete[a]], b[complete[b]]) for a, b in cv.split(X)]
    ones = np.ones(len(y))
    mean, _ = refitted(splits, X, y, ones, path_losses(gr.ridge, X, y, ones))
    dask = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)
    for data in (frame, [frame[:70], frame[70:]], tmp_path / "rows.parquet", dask):
        for given in (cv, cv.split(X)):
            fit = gr.ridge("y ~ .", data, penalty=PENALTIES, cv=given)
            np.testing.assert_allclose(fit.cv_mean, mean, rtol=1e-9)


def test_a_stratified_splitter_sees_the_labels(rng):
    X, y, _ = problem(rng)
    labels, cv = np.where(y > 2, "high", "low"), ms.StratifiedKFold(4)
    fit = gr.logit(X, labels)
    pd.testing.assert_frame_equal(fit.cross_validate(cv), fit.cross_validate(cv.split(X, labels)))


@pytest.mark.parametrize(
    ("cv", "words"),
    [
        (ms.GroupKFold(3), "pass its splits"),
        (ms.LeavePOut(5), "limit"),
        ([([0, 1, 2], [160])], "from 0 to 159"),
        ([([0.5, 1], [3])], "from 0 to 159"),
        ([([0, 1, 2], [])], "No split"),
        ([([0, 1, 2], [3]), 4], "must be a pair"),
    ],
)
def test_bad_splits(cv, words, rng):
    with pytest.raises(gr.DataError, match=words):
        gr.ridge(*problem(rng)[:2], cv=cv)
