"""Partial least squares, against R's pls and against its definition in exact arithmetic."""

import json
import pickle
from pathlib import Path

import mpmath
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, conditioned

import gpureg as gr

CASES = json.loads(Path(__file__).with_name("pls.json").read_text())


def problem(n, p):
    i, j = np.arange(1, n + 1)[:, None], np.arange(1, p + 1)
    X = j * (np.sin(i * i * j / 7 + j) + np.cos(i)) + j % 3
    return X, X[:, 0] - X[:, 2] / 2 + np.sin(i[:, 0] ** 2)


@pytest.mark.parametrize("case", CASES, ids=["scaled", "centred", "raw", "wide"])
def test_matches_r(case, xp):
    (X, y), count = problem(case["n"], case["p"]), len(case["cv"])
    options = {name: case[name] for name in ("standardize", "intercept")}
    fit = gr.pls(xp(X), xp(y), cv=xp(np.arange(len(y)) % 5), **options)
    expected = np.array(case["coef"])[:, not case["intercept"] :]
    assert_close(xp.host(fit.coef_path)[:count], expected, 1e-9, 1e-12)
    assert_close(xp.host(fit.explained_variance)[:count], case["explained"], 1e-10)
    assert_close(xp.host(fit.cv_mean)[:count], case["cv"], 1e-10)
    assert fit.n_components == np.argmin(xp.host(fit.cv_mean)) + 1


def test_every_fit_is_least_squares_on_a_krylov_space(rng):
    X, y = conditioned(rng, 30, 9, 1e4, noise=0.1)
    path = gr.pls(X, y, n_components=1, standardize=False, intercept=False).coef_path
    with mpmath.workdps(250):
        A, b = mpmath.matrix(X), mpmath.matrix(y)
        gram, vectors = A.T * A, [A.T * b]
        for coef in path:
            basis = mpmath.matrix([list(vector) for vector in vectors]).T
            exact = basis * mpmath.lu_solve(basis.T * gram * basis, basis.T * vectors[0])
            exact = np.array(exact, dtype=float).ravel()
            assert_close(coef, exact, 0, 1e-9 * np.abs(exact).max())
            vectors.append(gram * vectors[-1])


def test_the_path_stays_at_least_squares_once_it_is_there(rng):
    X = np.linalg.qr(rng.normal(size=(40, 6)))[0]
    y = rng.normal(size=40)
    path = gr.pls(X, y, n_components=1, standardize=False, intercept=False).coef_path
    assert_close(path, np.tile(y @ X, (6, 1)), 1e-12)
    assert_close(gr.pls(X, np.full(40, 2.5)).coef, [2.5, *np.zeros(6)], 1e-14)


def test_weights_and_frequencies_are_repeats(rng):
    X, y = problem(40, 6)
    counts = rng.integers(0, 4, 40)
    expected = gr.pls(X.repeat(counts, axis=0), y.repeat(counts), n_components=2).coef_path
    for name in "weights", "frequencies":
        assert_close(gr.pls(X, y, n_components=2, **{name: counts}).coef_path, expected, 1e-10)


def test_a_file_with_a_factor_and_a_twin(rng, tmp_path):
    X, y = problem(60, 4)
    table = pd.DataFrame(X, columns=list("abcd")).assign(y=y, g=rng.choice(list("pqr"), 60))
    table.assign(twin=table.a).to_parquet(tmp_path / "rows.parquet")
    fit = gr.pls("y ~ .", tmp_path / "rows.parquet", n_components=6)
    assert_close(fit.predict(tmp_path / "rows.parquet"), gr.ols("y ~ .", table).fitted, 1e-10)
    with pytest.raises(gr.DataError, match="only 6 components"):
        gr.pls("y ~ .", tmp_path / "rows.parquet", n_components=7)
    fit.with_components(2).save(tmp_path / "fit")
    for copy in gr.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit.with_components(2))):
        assert str(copy).startswith("Partial least squares regression of y")
        assert_close(copy.coef, fit.coef_path[1], 0)
