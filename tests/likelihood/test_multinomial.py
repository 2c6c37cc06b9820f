"""The multinomial logit, against nnet, sums written out by hand, and logistic regression."""

import json
import pickle
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import on_backend
from numpy.testing import assert_allclose
from scipy.special import softmax

import gpureg as gr
from gpureg.backend.place import to_host

FOLDER = Path(__file__).with_name("multinom")
D = pd.read_csv(FOLDER / "rows.csv").assign(t=np.arange(150), c=np.arange(150) % 25)
D["d"] = D.t // 15
ANSWERS = json.loads((FOLDER / "answers.json").read_text())
FORMULA = "y ~ x * g + log(z)"
COVARIANCES = [
    *({"cov": name} for name in ("HC0", "HC1", "HC2", "HC3")),
    {"cov": "HAC", "lags": 2},
    {"cov": "DK", "time": "d"},
    {"cluster": "c"},
    {"cluster": ["c", "d"]},
    {"cov": "CR2", "cluster": "c"},
    {"cov": "CR3", "cluster": "c"},
]


def by_hand(X, y, coef, weights):
    """Return each row's score and information."""
    p = softmax(np.c_[np.zeros(len(X)), X @ coef], axis=1)[:, 1:]
    own = pd.get_dummies(y).to_numpy(float)[:, 1:]
    scores = np.einsum("i,ia,ij->iaj", weights, own - p, X).reshape(len(X), -1)
    variances = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])
    each = np.einsum("i,iab,ij,ik->iajbk", weights, variances, X, X)
    return scores, each.reshape(len(X), coef.size, coef.size)


@pytest.mark.parametrize("case", ANSWERS)
def test_it_agrees_with_nnet(case, xp):
    data, known = on_backend(D, xp), ANSWERS[case]
    fit = gr.multinomial(FORMULA, data, weights="w" if case == "weighted" else None)
    assert (fit.classes, fit.nobs, fit.rank) == (["bike", "bus", "car", "walk"], 150, 21)
    assert_allclose(xp.host(fit.coef), known["coef"], 1e-6, 1e-6)
    assert_allclose(xp.host(fit.se), known["se"], 1e-6)
    found = fit.deviance, fit.aic, fit.null_deviance
    assert_allclose(found, [known[name] for name in ("deviance", "aic", "null")], 1e-10)
    for probabilities in fit.predict(data), fit.fitted:
        assert_allclose(xp.host(probabilities)[:4], known["probabilities"], 1e-6)
    if case == "plain":
        assert_allclose(fit.anova().chi2[:4], known["type2"], 1e-8)


def test_robust_errors_are_the_sandwiches_written_out(xp):
    X = np.c_[np.ones(150), D.x, D.z]
    fit = gr.multinomial(xp(X[:, 1:]), D.y.to_numpy(), weights=xp(D.w))
    scores, each = by_hand(X, D.y, xp.host(fit.coef), D.w.to_numpy())
    assert_allclose(scores.sum(axis=0), 0, atol=1e-11)
    bread, c = np.linalg.inv(total := each.sum(axis=0)), D.c.to_numpy()
    sums = np.array([scores[c == k].sum(axis=0) for k in range(25)])
    moves = np.linalg.solve(total - each, scores[..., None])[..., 0]
    jumps = np.array([np.linalg.solve(total - each[c == k].sum(0), sums[k]) for k in range(25)])
    for options, expected in [
        ({}, bread),
        ({"cov": "HC0"}, bread @ scores.T @ scores @ bread),
        ({"cov": "HC3"}, moves.T @ moves),
        ({"cluster": c}, bread @ sums.T @ sums @ bread * 25 / 24 * 149 / 141),
        ({"cov": "CR3", "cluster": c}, jumps.T @ jumps * 24 / 25),
    ]:
        assert_allclose(xp.host(fit.with_cov(**options).vcov), expected, 1e-8, 1e-12)


@pytest.mark.parametrize("options", [{}, *COVARIANCES], ids=str)
def test_two_classes_are_logistic_regression(options):
    formula = "I(y == 'car') ~ x + g + offset(z / 4)"
    fit, logit = (each(formula, D, weights="w", **options) for each in (gr.multinomial, gr.logit))
    assert_allclose(fit.null_deviance, logit.null_deviance, 1e-10)
    assert_allclose(fit.predict(D, "link")[:, 0], logit.predict(D, "link"), 1e-8)
    if options.get("cov") == "CR2":
        # The residuals are adjusted on another scale, with the same expectation.
        assert_allclose(fit.se[:, 0], logit.se, 0.02)
        return
    assert_allclose(fit.table(), logit.table(), 1e-7)
    assert_allclose(fit.anova(1), logit.anova(1), 1e-7)
    assert_allclose(fit.test("g").pvalue, logit.test("g").pvalue, 1e-7)


@pytest.mark.parametrize("options", [{}, *COVARIANCES], ids=str)
def test_frequencies_are_repeated_rows(options):
    fit = gr.multinomial("y ~ scale(x) + z", D, weights="w", frequencies="f", **options)
    long = gr.multinomial("y ~ scale(x) + z", D.loc[D.index.repeat(D.f)], weights="w", **options)
    assert (fit.nobs, fit.df_resid) == (long.nobs, long.df_resid)
    assert_allclose(fit.table(), long.table(), 1e-7)
    assert_allclose(fit.bic, long.bic)
    assert_allclose(fit.anova(), long.anova(), 1e-7)


def test_every_kind_of_input(small_blocks):
    expected = gr.multinomial("y ~ x + z", D, cluster="c")
    for data in FOLDER / "rows.csv", [D[:40], D[40:]], dd.from_pandas(D, 3):
        fit = gr.multinomial(formula="y ~ x + z", data=data, cluster=D.c.to_numpy())
        assert_allclose(fit.table(), expected.table(), 1e-8)
        assert_allclose(np.asarray(fit.predict(data)), expected.fitted, 1e-8)
    X = D[["x", "z"]].to_numpy()
    for matrix in D[["x", "z"]], da.from_array(X, 60), scipy.sparse.csr_array(X):
        fit = gr.multinomial(matrix, D.y.to_numpy(), cluster=D.c.to_numpy())
        assert_allclose(fit.table(), expected.table(), 1e-8)


def test_host_rows_on_a_device(gpu):
    options = {"frequencies": "f", "cov": "HC1"}
    fit = gr.multinomial(FORMULA, D, device=f"cuda:{gpu.device.id}", **options)
    assert_allclose(fit.se, gr.multinomial(FORMULA, D, **options).se, 1e-8)


def test_many_rows_and_levels_start_from_a_sample(rng):
    n = 30_000
    d = pd.DataFrame({"x": rng.normal(size=n) + 50, "g": rng.integers(12, size=n)})
    d["y"] = (np.c_[0 * d.x, d.x - 50, d.g / 6 - 1] + rng.gumbel(size=(n, 3))).argmax(axis=1)
    fit, X = gr.multinomial("y ~ x + C(g)", d), np.c_[np.ones(n), d.x, np.eye(12)[d.g, 1:]]
    residuals = np.eye(3)[d.y] - softmax(np.c_[np.zeros(n), X @ fit.coef], axis=1)
    assert np.abs(X.T @ residuals).max() < 1e-7
    assert fit.classes == [0, 1, 2]


def test_the_reference_changes_only_the_contrasts():
    fit = gr.multinomial("y ~ x", D)
    for other in (
        gr.multinomial("y ~ x", D, reference="car"),
        gr.multinomial("relevel(y, 'car') ~ x", D),
    ):
        assert other.classes == ["car", "bike", "bus", "walk"]
        assert_allclose(other.coef[:, 0], -fit.coef[:, 1])
        assert_allclose(other.test("bus:x").statistic, fit.test("bus:x = car:x").statistic)
        assert_allclose(other.test("x").statistic, fit.test("x").statistic)


def test_nearly_and_wholly_collinear_columns():
    plain = gr.multinomial("y ~ x + z", D)
    near = gr.multinomial("y ~ I(x + 1e4) + I(x + 1e-6 * z)", D)
    assert_allclose(near.se[2] * 1e-6, plain.se[2], 1e-7)
    with pytest.warns(gr.FitWarning, match="aliased"):
        fit = gr.multinomial("y ~ x + I(2 * x) + z", D, cov="HC2")
    assert fit.aliased == ["I(2 * x)"] and np.isnan(fit.coef[2]).all()
    assert_allclose(fit.se[[0, 1, 3]], plain.with_cov("HC2").se, 1e-8)
    assert_allclose(fit.anova(1).chi2.iloc[2], plain.with_cov("HC2").anova(1).chi2.iloc[1], 1e-8)


def test_an_empty_cell_is_named_and_the_rest_is_the_limit(xp):
    d = D[~((D.g == "r") & (D.y == "car"))]
    with pytest.warns(gr.FitWarning, match=r"car:g\[T.r\] ha"):
        fit = gr.multinomial("y ~ g", on_backend(d, xp))
    assert fit.separated == ["car:g[T.r]"]
    cells = pd.crosstab(d.g, d.y).to_numpy(float, copy=True)
    cells[2, 2] = np.nan
    odds, spread = np.log(cells[:, 1:] / cells[:, :1]), 1 / cells[:, 1:] + 1 / cells[:, :1]
    odds[1:], spread[1:] = odds[1:] - odds[0], spread[1:] + spread[0]
    assert_allclose(xp.host(fit.se), np.sqrt(spread), 1e-8)
    assert_allclose(xp.host(fit.coef) + 0 * odds, odds, 1e-8, 1e-10)
    shares = cells / np.nansum(cells, axis=1, keepdims=True)
    assert_allclose(fit.loglik, np.nansum(cells * np.log(shares)), 1e-11)
    assert fit.predict({"g": ["r"]})[0, 2] < 1e-15
    with pytest.raises(gr.DataError, match="no finite estimate"):
        fit.test("g")


def test_complete_separation():
    with pytest.warns(gr.FitWarning, match="Separation"):
        fit = gr.multinomial(np.arange(9.0), list("aaabbbccc"))
    assert np.isnan(fit.se).all() and fit.deviance < 1e-12
    assert fit.predict(np.arange(9.0), "class").tolist() == list("aaabbbccc")


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("gap", [1, 1e-4])
def test_a_class_apart_leaves_the_fit_of_the_others_in_any_order_and_units(xp, gap, rng):
    X = rng.normal(size=(120, 3))
    y = 1.0 * (rng.logistic(size=120) < X @ [8, -6, 5])
    apart = X[:, 0] > 0.7
    X[apart, 0] += X[~apart, 0].max() + gap - X[apart, 0].min()
    y[apart] = 2
    rest = gr.logit(X[~apart], y[~apart])
    assert not rest.separated
    for _ in range(6):
        order, units = rng.permutation(120), 10.0 ** rng.integers(-3, 4, 3)
        fit = gr.multinomial(xp(X[order] * units), xp(y[order]))
        assert_allclose(fit.deviance, rest.deviance, 1e-12)
        assert_allclose(to_host(fit.coef)[1:, 0] * units, rest.coef[1:], 1e-8)
        assert_allclose(to_host(fit.se)[1:, 0] * units, rest.se[1:], 1e-7)
        assert_allclose(to_host(fit.fitted)[:, 2], apart[order], atol=1e-18)


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
def test_separation_is_that_of_a_linear_programme(rng):
    from scipy.optimize import linprog

    outcomes = set()
    for _ in range(25):
        X, y = rng.integers(-2, 3, (12, 2)).astype(float), rng.permutation(12) % 3
        units, Z = np.eye(3)[:, 1:], np.c_[np.ones(12), X]
        margins = np.array(
            [np.kron(units[a] - u, z) for a, z in zip(y, Z, strict=True) for u in units]
        )
        best = linprog(-margins.sum(axis=0), -margins, np.zeros(36), bounds=(-1, 1))
        outcomes.add(is_separated := best.fun < -1e-7)
        assert bool(gr.multinomial(X, y).separated) == is_separated
    assert outcomes == {False, True}


@pytest.mark.parametrize("options", [{}, {"cov": "CR2", "cluster": "c"}], ids=str)
def test_saved_fits_answer_alike(options, tmp_path):
    fit = gr.multinomial(FORMULA, D, **options)
    fit.save(tmp_path / "fit")
    for again in gr.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit)):
        assert (str(again), again.formula, again.test("x")) == (str(fit), FORMULA, fit.test("x"))
        assert_allclose(again.predict(D), fit.fitted, 1e-12)
    assert json.loads(gr.export(fit, "json"))["classes"] == fit.classes
    assert gr.export(fit, "csv").startswith("class,name,coef")


def test_rows_that_cannot_be_predicted():
    fit, new = gr.multinomial("y ~ x + g", D), {"x": [0, None, 1], "g": ["p", "q", "new"]}
    with pytest.raises(gr.DataError, match='unseen="nan"'):
        fit.predict(new)
    assert np.isnan(fit.predict(new, unseen="nan")).all(axis=1).tolist() == [False, True, True]
    assert fit.predict(new, "class", unseen="nan")[1:].tolist() == [None, None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gr.multinomial(np.arange(500.0), np.arange(500) / 3), "more than 200"),
        (lambda: gr.multinomial("y ~ x", D[D.y == "bus"]), "only one class"),
        (lambda: gr.multinomial("y ~ x", D, reference="tram"), "has the classes"),
        (lambda: gr.multinomial("cbind(f, t) ~ x", D), "frequencies="),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        call()


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("gap", [2.0**-10, 2.0**-15, 2.0**-20])
def test_a_difference_of_nearly_equal_columns_separates_as_a_dummy_does(gap, intercept, rng):
    for n_rows in (15, 30, 100, 100):
        x, dummy = rng.normal(size=n_rows), np.arange(n_rows) < 2
        y = rng.permutation(n_rows) % 4
        plain = gr.multinomial(np.c_[x, dummy], y, intercept=intercept)
        fit = gr.multinomial(np.c_[x, x + gap * dummy], y, intercept=intercept)
        assert_allclose(fit.deviance, plain.deviance, rtol=1e-7)


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
def test_rounding_never_passes_for_a_predictor(rng):
    for _ in range(60):
        x, dummy = rng.integers(-3, 4, 15), np.arange(15) < rng.integers(1, 5)
        y = rng.permutation(15) % 5
        plain = gr.multinomial(np.c_[x, dummy], y, intercept=False)
        try:
            fit = gr.multinomial(np.c_[x, x + 2.0**-27 * dummy], y, intercept=False)
        except gr.DataError as error:
            assert "rounding errors" in str(error)
        else:
            assert_allclose(fit.deviance, plain.deviance, rtol=1e-5)
