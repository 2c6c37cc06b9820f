"""The scikit-learn estimators."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_close, conditioned
from sklearn import (
    config_context,
    decomposition,
    linear_model,
    model_selection,
    pipeline,
    preprocessing,
)
from sklearn.utils.estimator_checks import check_estimator

import gpureg as gr
from gpureg import sklearn as ours
from gpureg.search.penalised import softmax

TIGHT = {"tol": 1e-13, "max_iter": 10**6}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-13}


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.filterwarnings("ignore")
def test_check_estimator(name):
    quick = {"Cs": [0.1, 1], "cv": 2} if name == "LogisticRegressionCV" else {}
    results = check_estimator(getattr(ours, name)(**quick), on_fail=None)
    assert len(results) > 40
    assert not [
        (each["check_name"], each["exception"]) for each in results if each["status"] == "failed"
    ]


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "theirs"),
    [
        ("LinearRegression", {}, {}),
        ("Ridge", {"alpha": 30}, {}),
        ("LinearRegression", {"positive": True}, {}),
        ("RidgeCV", {}, {}),
        ("Lasso", {"alpha": 0.05}, TIGHT),
        ("LassoCV", {"alphas": 8, "positive": True}, TIGHT),
        ("ElasticNet", {"alpha": 0.05, "l1_ratio": 0.3}, TIGHT),
        ("LogisticRegression", {}, {"C": np.inf, **NEWTON}),
        ("LogisticRegression", {"C": 0.1, "class_weight": {0: 2}}, NEWTON),
        ("PoissonRegressor", {"alpha": 0.1}, NEWTON),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_parameters_mean_what_they_do_in_scikit_learn(
    name, options, theirs, fit_intercept, xp, rng
):
    X, y = conditioned(rng, 200, 4, 3)
    y, weights = 1.0 * (y > np.median(y)) if "Logistic" in name else y, rng.uniform(size=200)
    y = np.abs(y) if "Poisson" in name else y
    model = getattr(ours, name)(fit_intercept=fit_intercept, **options).fit(
        xp(X), xp(y), xp(weights)
    )
    other = getattr(linear_model, name)(fit_intercept=fit_intercept, **options, **theirs).fit(
        X, y, weights
    )
    assert_close(xp.host(model.coef_), other.coef_, 1e-7)
    assert_close(xp.host(model.predict(xp(X))), other.predict(X), 0, 1e-7)
    assert_close(model.score(xp(X), xp(y)), other.score(X, y), 1e-7)


def test_no_components_are_not_all_of_them(rng):
    with pytest.raises(ValueError, match="n_components"):
        ours.PCR(0).fit(rng.normal(size=(20, 3)), rng.normal(size=20))


def test_pipelines_and_grid_searches(xp, rng):
    X = rng.normal(size=(200, 6))
    y = X[:, 1] - X[:, 4] + rng.normal(size=200) / 3
    assert_close(xp.host(ours.SubsetSelector().fit_transform(xp(X), xp(y))), X[:, [1, 4]], 0)
    other = pipeline.make_pipeline(
        preprocessing.StandardScaler(), decomposition.PCA(3), linear_model.LinearRegression()
    )
    assert_close(
        xp.host(ours.PCR(3).fit(xp(X), xp(y)).predict(xp(X))), other.fit(X, y).predict(X), 0, 1e-10
    )
    steps = pipeline.make_pipeline(ours.SubsetSelector(), ours.Ridge())
    search = model_selection.GridSearchCV(steps, {"ridge__alpha": [1e-3, 1e3]}).fit(X, y)
    assert search.best_params_ == {"ridge__alpha": 1e-3}


def thinned(rng, n_rows, width):
    X = rng.normal(1, 1, (n_rows, width)) * (rng.random((n_rows, width)) < 0.3)
    return X, X[:, :4] @ rng.normal(size=(4, 3)) + rng.normal(size=(n_rows, 3))


def assert_alike(model, other, names="coef_ intercept_", tolerance=1e-8):
    for name in names.split():
        assert np.shape(getattr(model, name)) == np.shape(getattr(other, name)), name
        assert_close(getattr(model, name), getattr(other, name), tolerance, tolerance)


@pytest.mark.parametrize("width", [6, 60])
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("name", "options", "theirs", "more"),
    [
        ("LinearRegression", {}, {}, ""),
        ("Ridge", {"alpha": np.array([0.5, 3, 40])}, {}, ""),
        ("Lasso", {"alpha": 0.05, "positive": True}, TIGHT, "dual_gap_"),
        ("ElasticNet", {"alpha": 0.05}, TIGHT, "dual_gap_"),
        ("RidgeCV", {"store_cv_results": True}, {}, "alpha_ best_score_ cv_results_"),
        ("RidgeCV", {"alpha_per_target": True, "scoring": "r2"}, {}, "alpha_ best_score_"),
        ("RidgeCV", {"cv": 3}, {}, "alpha_ best_score_"),
    ],
)
def test_several_targets(name, options, theirs, more, kind, width, rng):
    (X, Y), weights = thinned(rng, 40, width), rng.uniform(0.5, 2, 40)
    model = getattr(ours, name)(**options).fit(kind(X), Y, weights)
    other = getattr(linear_model, name)(**options, **theirs).fit(X, Y, weights)
    assert_alike(model, other, f"coef_ intercept_ {more}")
    assert_close(model.predict(kind(X)), other.predict(X), 0, 1e-8)


@pytest.mark.parametrize("shape", [(40, 6), (6, 40)])
@pytest.mark.parametrize("targets", [0, slice(None)])
def test_rank_and_singular_values(shape, targets, rng):
    X, Y = rng.normal(size=shape), rng.normal(size=(shape[0], 2))[:, targets]
    model, other = (each.LinearRegression().fit(X, Y) for each in (ours, linear_model))
    assert_alike(model, other, "coef_ rank_ singular_")


def test_the_dual_gap_is_that_of_the_scaled_columns(rng):
    X, Y = thinned(rng, 80, 6)
    model = ours.Lasso(0.05, standardize=True).fit(X * [1, 10, 100, 1, 0.1, 1], Y[:, 0])
    assert model.coef_.any() and model.dual_gap_ < 1e-12


@pytest.mark.parametrize("kind", [np.asarray, sp.csc_matrix])
def test_the_elastic_net_is_validated_on_the_same_grid_and_folds(kind, rng):
    (X, Y), weights = thinned(rng, 90, 8), rng.uniform(0.5, 2, 90)
    options = {"l1_ratio": [0.2, 0.9], "alphas": 12, "cv": model_selection.GroupKFold(3)}
    metadata = {"sample_weight": weights, "groups": np.arange(90) % 7}
    with config_context(enable_metadata_routing=True):
        model = ours.ElasticNetCV(**options).fit(kind(X), Y[:, 0], **metadata)
        other = linear_model.ElasticNetCV(**options, **TIGHT).fit(X, Y[:, 0], **metadata)
    assert_alike(model, other, "coef_ intercept_ alpha_ alphas_ l1_ratio_ mse_path_")


@pytest.mark.parametrize("C", [np.inf, 0.3])
def test_several_classes(C, xp, rng):
    X, Y = thinned(rng, 200, 5)
    y, weights = Y.argmax(axis=1), rng.uniform(size=200)
    model = ours.LogisticRegression(C=C).fit(xp(X), xp(y, int), xp(weights))
    other = linear_model.LogisticRegression(C=C, **NEWTON).fit(X, y, weights)
    assert_close(xp.host(model.coef_), other.coef_, 0, 1e-8)
    assert_close(xp.host(model.predict_proba(xp(X))), other.predict_proba(X), 0, 1e-8)
    assert model.score(xp(X), xp(y, int)) == other.score(X, y)


@pytest.mark.parametrize("formed", [True, False])
@pytest.mark.parametrize("l1_ratio", [0, 0.4, 1])
@pytest.mark.parametrize(("width", "kind"), [(5, np.asarray), (70, sp.csr_array)])
def test_several_classes_meet_the_optimality_conditions(
    width, kind, l1_ratio, formed, monkeypatch, rng
):
    monkeypatch.setattr(softmax, "_FORMED_UP_TO", 1000 * formed)
    X, Y = thinned(rng, 60, width)
    X[:, 1], X[:, 2], X[:, 4] = X[:, 1] + 50, 30 * X[:, 2], 2.0
    y, C = Y.argmax(axis=1), 2.0
    model = ours.LogisticRegression(C=C, l1_ratio=l1_ratio).fit(kind(X), y)
    errors = np.eye(3)[y] - model.predict_proba(X)
    pull = C * errors.T @ (X - X.mean(axis=0)) - (1 - l1_ratio) * model.coef_
    moved = model.coef_ != 0
    slack = np.where(moved, pull - l1_ratio * np.sign(model.coef_), np.abs(pull) - l1_ratio)
    slack = np.where(moved, np.abs(slack), slack) / (C * 60 * np.maximum(X.std(axis=0), 1))
    assert moved.any() and slack.max() < 2e-9 and np.abs(errors.mean(axis=0)).max() < 2e-9


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_logistic_validation(n_classes, legacy, rng):
    X, Y = thinned(rng, 150, 5)
    y = np.array(list("abc"))[Y[:, :n_classes].argmax(axis=1)]
    options = {"Cs": [3, 0.01, 0.3], "l1_ratios": [0], "cv": 3, "scoring": "neg_log_loss"}
    options |= {"use_legacy_attributes": legacy, "class_weight": "balanced", "refit": legacy}
    model = ours.LogisticRegressionCV(**options).fit(sp.csr_array(X), y)
    other = linear_model.LogisticRegressionCV(**options, **NEWTON).fit(X, y)
    assert_close(model.score(X, y), other.score(X, y), 1e-8)
    for each in (model, other) if legacy else ():
        each.scores_, each.coefs_paths_ = each.scores_["b"], each.coefs_paths_["b"]
    assert_alike(model, other, "coef_ intercept_ C_ l1_ratio_ scores_ coefs_paths_", 1e-7)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_alpha_is_the_inverse_of_C(rng):
    X, Y = thinned(rng, 100, 4)
    y, alphas = Y[:, 0] > Y[:, 1], np.array([20, 2, 0.2])
    other = linear_model.LogisticRegression(C=0.25, **NEWTON).fit(X, y)
    assert_close(ours.LogisticRegression(alpha=4).fit(X, y).coef_, other.coef_, 1e-8)
    assert_close(
        ours.LogisticRegression(alpha=0).fit(X, y).coef_[0], gr.logit(X, y).coef[1:], 1e-12
    )
    options = {"l1_ratios": [0], "scoring": "neg_log_loss", "use_legacy_attributes": False}
    model = ours.LogisticRegressionCV(alphas=alphas, **options).fit(X, y)
    other = linear_model.LogisticRegressionCV(Cs=1 / alphas, **options, **NEWTON).fit(X, y)
    assert_alike(model, other, "coef_ C_ scores_", 1e-7)
    assert_close([model.alpha_, *model.alphas_], [1 / other.C_, *alphas], 1e-15)
    for both in ours.LogisticRegression(C=2, alpha=2), ours.LogisticRegressionCV(Cs=3, alphas=3):
        with pytest.raises(gr.DataError, match="only one"):
            both.fit(X, y)


def test_poisson_takes_a_share_of_lasso(rng):
    X = rng.normal(size=(80, 4))
    y = rng.poisson(np.exp(X[:, 0] / 2))
    model = ours.PoissonRegressor(alpha=0.4, l1_ratio=0.5).fit(X, y)
    pull, moved = (y - model.predict(X)) @ X / 80 - 0.2 * model.coef_, model.coef_ != 0
    assert_close(pull[moved], 0.2 * np.sign(model.coef_[moved]), 1e-9)
    assert 0 < moved.sum() < 4 and (np.abs(pull[~moved]) < 0.2).all()


def test_which_options_ask_for_a_penalty(rng):
    X, Y = thinned(rng, 100, 4)
    y = Y[:, 0] > Y[:, 1]

    def slopes(**options):
        return ours.LogisticRegression(**options).fit(X, y).coef_[0]

    for plain in ({}, {"penalty": None, "C": 2}, {"solver": "saga", "max_iter": 1}):
        assert_close(slopes(**plain), gr.logit(X, y).coef[1:], 1e-12)
    assert_close(slopes(penalty="l2"), slopes(C=1), 0)
    assert_close(slopes(penalty="l1"), slopes(l1_ratio=1), 0)
    assert np.abs(slopes(l1_ratio=1)).sum() < np.abs(slopes()).sum()
    with pytest.raises(gr.DataError, match="firth"):
        slopes(C=1, firth=True)
    with pytest.raises(gr.DataError, match=r"Pass C=1\.0"):
        ours.LogisticRegression().fit(sp.csr_array((100, 30_000)), y)


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("name", ["Ridge", "LinearRegression"])
def test_a_one_hot_pipeline(name, rng):
    labels = rng.integers(12, size=(300, 2))
    y = np.sin(labels).sum(axis=1) + rng.normal(size=300)
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    steps = pipeline.make_pipeline(encoder, getattr(ours, name)()).fit(labels, y)
    other = getattr(linear_model, name)().fit(encoder.transform(labels).toarray(), y)
    new = [[0, 1], [99, 3]]
    assert_close(steps.predict(new), other.predict(encoder.transform(new)), 1e-9)


def test_tall_sparse_rows_may_have_more_columns_than_a_factor(rng):
    n_rows, width = 21_000, 20_000
    columns = np.append(np.arange(width), rng.integers(width, size=n_rows - width))
    X = sp.csr_array((np.ones(n_rows), columns, np.arange(n_rows + 1)), (n_rows, width))
    Y = rng.normal(size=(n_rows, 2))
    # These are the dummies of one factor, so each slope is a shrunk mean.
    sums, counts = (X.T @ Y).T, np.bincount(columns)
    assert_close(ours.Ridge(2, fit_intercept=False).fit(X, Y).coef_, sums / (counts + 2), 1e-9)
    assert_close(ours.LinearRegression(fit_intercept=False).fit(X, Y).coef_, sums / counts, 1e-9)
    model = ours.RidgeCV([1, 50], fit_intercept=False, cv=2).fit(X, Y[:, 0])
    assert_close(model.coef_, sums[0] / (counts + 50), 1e-9)
    with pytest.raises(gr.DataError, match="cv=5"):
        ours.RidgeCV().fit(X, Y)


def test_float32_rows_give_float32_coefficients(rng):
    X, Y = thinned(rng, 50, 4)
    model = ours.Ridge().fit(X.astype(np.float32), Y[:, 0])
    assert model.coef_.dtype == model.predict(X.astype(np.float32)).dtype == np.float32
    assert model.result_.coef.dtype == np.float64
