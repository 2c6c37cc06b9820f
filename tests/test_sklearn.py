"""The scikit-learn estimators."""

import numpy as np
import pytest
from helpers import assert_close, conditioned
from sklearn import decomposition, linear_model, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import check_estimator

from gpureg import sklearn as ours


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.filterwarnings("ignore")
def test_check_estimator(name):
    results = check_estimator(getattr(ours, name)(), on_fail=None)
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
        ("Lasso", {"alpha": 0.05}, {"tol": 1e-13, "max_iter": 10**6}),
        ("ElasticNet", {"alpha": 0.05, "l1_ratio": 0.3}, {"tol": 1e-13, "max_iter": 10**6}),
        ("LogisticRegression", {}, {"C": np.inf, "solver": "newton-cholesky", "tol": 1e-13}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_parameters_mean_what_they_do_in_scikit_learn(
    name, options, theirs, fit_intercept, xp, rng
):
    X, y = conditioned(rng, 200, 4, 3)
    y, weights = 1.0 * (y > np.median(y)) if "Logistic" in name else y, rng.uniform(size=200)
    model = getattr(ours, name)(fit_intercept=fit_intercept, **options).fit(
        xp(X), xp(y), xp(weights)
    )
    other = getattr(linear_model, name)(fit_intercept=fit_intercept, **options, **theirs).fit(
        X, y, weights
    )
    assert_close(xp.host(model.coef_), other.coef_, 1e-7)
    assert_close(xp.host(model.predict(xp(X))), other.predict(X), 0, 1e-7)
    assert_close(model.score(xp(X), xp(y)), other.score(X, y), 1e-7)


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
