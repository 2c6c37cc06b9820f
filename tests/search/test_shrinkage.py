"""Ridge, the lasso, the elastic net and principal components."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, cases, conditioned, e, formula_fit, matrices, read_table, x, y, z

import gpureg as gr
from gpureg.models import penalising

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty")


def assert_optimal(
    coef, X, y, penalty, l1_ratio, weights=None, factors=1.0, intercept=True, standardize=True
):
    """Check the conditions that only the minimiser meets, from the rows themselves."""
    w = (np.ones(len(y)) if weights is None else weights) / (
        len(y) if weights is None else weights.sum()
    )
    s = np.sqrt(w @ (X - w @ X) ** 2) if standardize else 1.0
    residuals, v = y - intercept * coef[0] - X @ coef[intercept:], s * coef[intercept:]
    pull = (w * residuals) @ (X - intercept * (w @ X)) / s - penalty * factors * (1 - l1_ratio) * v
    limit, tolerance = penalty * factors * l1_ratio, 1e-10 * y.std()
    assert not intercept or abs(w @ residuals) < tolerance
    assert (
        np.where(v == 0, np.abs(pull) - limit, np.abs(pull - limit * np.sign(v))).max() < tolerance
    )


@pytest.mark.parametrize("gap", [1e-5, 1e-6, 1e-7])
def test_nearly_collinear_columns_cost_the_lasso_no_digits(gap, rng):
    for _ in range(5):
        X = rng.normal(size=(30, 28)) + rng.normal(size=(30, 1))
        X[:, 5] = X[:, 0] + gap * X[:, 5]
        y = X[:, 1] + rng.normal(size=30)
        assert_optimal(gr.lasso(X, y, penalty=0.01).coef, X, y, 0.01, 1.0)


@cases("glmnet")
def test_elastic_net_matches_glmnet(case, xp):
    options = case["options"]
    for l1, l2, coef in zip(options["l1"], options["l2"], case["values"]["coef"], strict=True):
        fit = formula_fit(
            case,
            xp,
            gr.elastic_net,
            penalty=l1 + l2,
            l1_ratio=l1 / (l1 + l2),
            standardize=options["standardize"],
        )
        assert fit.names == case["terms"]
        assert_close(xp.host(fit.coef), coef, 1e-8)


@cases("ridge")
def test_ridge_matches_r(case, xp):
    penalties = np.array(case["options"]["lambda"]) / case["n"]
    fit = formula_fit(
        case, xp, gr.ridge, penalty=penalties[::-1], standardize=case["options"]["standardize"]
    )
    assert_close(xp.host(fit.penalties), penalties, 0)
    assert_close(xp.host(fit.coef_path), case["values"]["coef"], 1e-8)


@cases("cv_glmnet")
def test_cross_validation_matches_glmnet(case, xp):
    (X, response, *_), options, values = matrices(case), case["options"], case["values"]
    folds = np.array(options["foldid"])
    ratio = options["alpha"]
    penalties = np.array(options["lambda"], dtype=float)
    if ratio == 1:
        fit = gr.lasso(xp(X), xp(response), penalty=penalties, cv=xp(folds, None), rule="1se")
        assert_close(
            [xp.host(fit.cv_mean), xp.host(fit.cv_se)], [values["cvm"], values["cvsd"]], 1e-5
        )
        assert (fit.penalty_min, fit.penalty_1se, fit.penalty) == (
            values["lambda_min"],
            *[values["lambda_1se"]] * 2,
        )
        return
    # glmnet divides its ridge part by each training set's standard deviation of y.
    squares = np.zeros(len(penalties))
    for test in (folds == fold for fold in np.unique(folds)):
        for i, (l1, l2) in enumerate(
            np.outer(penalties, [ratio, (1 - ratio) / response[~test].std()])
        ):
            fit = gr.elastic_net(
                xp(X[~test]), xp(response[~test]), penalty=l1 + l2, l1_ratio=l1 / (l1 + l2)
            )
            squares[i] += ((response[test] - fit.predict(X[test])) ** 2).sum()
    assert_close(squares / len(X), values["cvm"], 1e-5)


@cases("pcr")
def test_pcr_matches_r(case, xp):
    fit, values = formula_fit(case, xp, gr.pcr, n_components=3), case["values"]
    assert_close(xp.host(fit.coef_path), values["coef"], 1e-8)
    assert_close(xp.host(fit.coef), values["coef"][2], 1e-8)
    assert_close(xp.host(fit.explained_variance), values["x_variance"], 1e-10)
    table = read_table(case).dropna()
    observed = table[case["formula"].split()[0]]
    assert_close(
        1 - (observed - fit.predict(table)).var() / observed.var(), values["r_squared"][2], 1e-10
    )


@pytest.mark.parametrize("seed", range(60))
def test_the_optimality_conditions_hold(seed):
    rng = np.random.default_rng(seed)
    n_rows, width = [(80, 12), (30, 60), (25, 1500), (200, 40)][seed % 4]
    X = rng.normal(size=(n_rows, width)) + rng.choice([0, 3, 30]) * rng.normal(size=(n_rows, 1)) + 1
    X[:, 1] = X[:, 0] if seed % 3 == 0 else X[:, 1] * 10
    response = X[:, :5] @ rng.normal(size=5) + rng.normal(size=n_rows)
    options = {
        "l1_ratio": rng.choice([1, 1, 0.5, 0.02, 0]),
        "weights": rng.uniform(size=n_rows) if rng.random() < 0.5 else None,
        "intercept": bool(rng.random() < 0.8),
        "standardize": bool(rng.random() < 0.7),
    }
    factors = (
        rng.uniform(0.5, 2, width) * (np.arange(width) != 3)
        if rng.random() < 0.5
        else np.ones(width)
    )
    fit = gr.elastic_net(X, response, penalty_factor=factors, cv=3, **options)
    for number in (0, 20, 60, 99):
        assert_optimal(
            fit.coef_path[number], X, response, fit.penalties[number], factors=factors, **options
        )
    alone = gr.elastic_net(
        X, response, penalty=fit.penalties[60], penalty_factor=factors, **options
    )
    assert_close(
        alone.predict(X),
        fit.coef_path[60, 0] * options["intercept"] + X @ fit.coef_path[60, options["intercept"] :],
        0,
        1e-7,
    )


def test_the_intercept_is_free_and_units_do_not_matter():
    X = np.column_stack([x, z])
    plain, shifted, rescaled = gr.lasso(X, y), gr.lasso(X, y + 100), gr.lasso(X / [1000, 1], y)
    assert_close(shifted.coef, plain.coef + [100, 0, 0], 1e-10)
    assert_close(rescaled.coef, plain.coef * [1, 1000, 1], 1e-9)
    assert_close(rescaled.penalty, plain.penalty, 1e-12)
    assert not plain.coef_path[0, 1:].any()


@pytest.mark.parametrize("penalty", [1e-3, 1e-6, 1e-10])
def test_nearly_equal_columns_with_a_tiny_penalty(penalty):
    X = np.column_stack([x, x + e / 10])
    assert_optimal(gr.lasso(X, y, penalty=penalty).coef, X, y, penalty, 1)


def test_a_badly_conditioned_lasso_is_near_its_exact_minimiser(rng):
    import mpmath

    X, response = conditioned(rng, 50, 4, 1e6)
    coef = gr.lasso(X, response, penalty=1e-9, standardize=False).coef
    with mpmath.workdps(60):
        Z = mpmath.matrix(np.column_stack([np.ones(50), X]).tolist())
        pull = mpmath.matrix([0, *(50e-9 * np.sign(coef[1:]))])
        exact = mpmath.lu_solve(Z.T * Z, Z.T * mpmath.matrix(response.tolist()) - pull)
    assert_close(coef, np.array(exact.T.tolist()[0], dtype=float), 1e-8)


@pytest.mark.parametrize("fitter", [gr.ridge, gr.lasso, gr.elastic_net])
def test_no_penalty_is_least_squares(fitter, rng):
    X, response = conditioned(rng, 100, 4, 1e4)
    fit = fitter(np.column_stack([X, np.full(100, 0.1)]), response, penalty=0)
    assert_close(fit.coef, [*gr.ols(X, response).coef, 0], 1e-9)
    assert (fit.cv_mean, fit.penalty_min) == (None, None)


def refitted_errors(fit_on, X, response, weights, folds):
    errors, sizes = [], []
    for test in (folds == fold for fold in np.unique(folds[weights > 0])):
        path = fit_on(X[~test], response[~test], weights[~test])
        sizes.append(weights[test].sum())
        errors.append(
            (response[test] - path[:, :1] - path[:, 1:] @ X[test].T) ** 2
            @ weights[test]
            / sizes[-1]
        )
    mean = np.average(errors, axis=0, weights=sizes)
    return mean, np.sqrt(np.average((errors - mean) ** 2, axis=0, weights=sizes) / (len(sizes) - 1))


@pytest.mark.parametrize("shape", ["tall", "rare dummy", "wide"])
@pytest.mark.parametrize("model", ["ridge", "elastic_net", "pcr"])
def test_folds_are_fitted_on_their_training_rows_alone(model, shape, xp, rng, small_blocks):
    X, response = (
        conditioned(rng, 400, 6, 10)
        if shape != "wide"
        else (rng.normal(size=(24, 50)), rng.normal(size=24))
    )
    weights = rng.uniform(size=len(X)) * (np.arange(len(X)) != 5)
    folds = np.arange(len(X)) * 4 // len(X)
    X[:, 0] = (np.arange(len(X)) < 3) if shape == "rare dummy" else X[:, 0] + 3 * folds
    fitter, options = getattr(gr, model), {} if model == "pcr" else {"penalty": [1, 0.1, 0.001]}
    fit = fitter(xp(X), xp(response), weights=xp(weights), cv=folds, **options)
    expected = refitted_errors(
        lambda X, y, w: fitter(X, y, weights=w, **options).coef_path[:3],
        X,
        response,
        weights,
        folds,
    )
    assert_close([xp.host(fit.cv_mean)[:3], xp.host(fit.cv_se)[:3]], expected, 1e-9)


@pytest.mark.parametrize("width", [5, 60])
@pytest.mark.parametrize("standardize", [False, True])
def test_leaving_one_out_is_exact(standardize, width, xp, rng):
    X, response = rng.normal(2, 3, size=(30, width)), rng.normal(size=30)
    options = {
        "penalty": [10, 1, 0.01],
        "standardize": standardize,
        "penalty_factor": np.arange(width) % 40,
    }
    fit = gr.ridge(xp(X), xp(response), cv="loo", **options)
    expected = refitted_errors(
        lambda X, y, _: gr.ridge(X, y, cv=2, **options).coef_path,
        X,
        response,
        np.ones(30),
        np.arange(30),
    )
    assert_close([xp.host(fit.cv_mean), xp.host(fit.cv_se)], expected, 1e-8)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_closed_form_for_many_rows_is_near_refitting(intercept, rng, monkeypatch):
    X, response = conditioned(rng, 900, 3, 10)
    options = {
        "penalty": [1, 0.01],
        "cv": "loo",
        "weights": rng.uniform(size=900),
        "intercept": intercept,
    }
    refitted = gr.ridge(X, response, **options)
    monkeypatch.setattr(penalising, "_REFITTED_CELLS", 0)
    # It keeps the scaling of all rows, which one row moves by about p / n.
    assert_close(gr.ridge(X, response, **options).cv_mean, refitted.cv_mean, 3 / 900)


def left_out_errors(X, response, penalties, factors):
    """Return each row's squared errors, from the ridge fits of least norm to the other rows."""
    errors = np.zeros((len(X), len(penalties)))
    for row, k in np.ndindex(errors.shape):
        A, b = np.delete(X, row, axis=0), np.delete(response, row)
        stacked = np.vstack([A - A.mean(axis=0), np.diag(np.sqrt(len(b) * penalties[k] * factors))])
        slopes = np.linalg.lstsq(stacked, np.append(b - b.mean(), 0 * factors), rcond=1e-11)[0]
        errors[row, k] = response[row] - b.mean() - (X[row] - A.mean(axis=0)) @ slopes
    return errors**2


@pytest.mark.filterwarnings("ignore:The best penalty")
@pytest.mark.parametrize("width", [3, 30])
def test_the_closed_form_holds_for_rows_of_leverage_one(width, xp, rng):
    X, response, penalties = rng.normal(size=(20, width)), rng.normal(size=20), [1, 1e-13, 0]
    X[:, 0] = np.arange(20) == 7
    fit = gr.ridge(xp(X), xp(response), penalty=penalties, cv="loo", standardize=False)
    expected = left_out_errors(X, response, penalties, np.ones(width))
    assert_close(xp.host(fit.cv_mean), expected.mean(axis=0), 1e-7)


@pytest.mark.filterwarnings("ignore:The best penalty")
def test_the_closed_form_tells_an_outlier_from_a_row_of_leverage_one(rng):
    X, noise = rng.normal(size=(40, 3)), rng.normal(size=40)
    X[7, 0] = 1e5
    for response in (noise, noise + X[:, 0]):
        fit = gr.ridge(X, response, penalty=[1, 0], cv="loo", standardize=False)
        expected = left_out_errors(X, response, [1, 0], np.ones(3))
        assert_close(fit.cv_mean, expected.mean(axis=0), 1e-4)


@pytest.mark.filterwarnings("ignore:The best penalty")
def test_the_closed_form_does_not_count_a_row_that_no_other_predicts(xp, rng):
    levels = np.append(0, rng.integers(1, 3, 29))
    X = np.column_stack([np.eye(3)[levels], rng.normal(size=(30, 2))])
    response, factors = rng.normal(size=30), np.array([0.0, 0, 0, 1, 1])
    options = {"penalty": [1, 0.01], "cv": "loo", "standardize": False, "penalty_factor": factors}
    with pytest.warns(gr.FitWarning, match="does not count 1 row"):
        fit = gr.ridge(xp(X), xp(response), **options)
    errors = left_out_errors(X, response, [1, 0.01], factors)[1:]
    assert_close(xp.host(fit.cv_mean), errors.mean(axis=0), 1e-9)
    assert_close(xp.host(fit.cv_se), errors.std(axis=0, ddof=1) / 29**0.5, 1e-9)
    with pytest.raises(gr.DataError, match="only rows"):
        gr.ridge(np.column_stack([np.eye(3), X[:3, 3:]]), response[:3], **options)


def test_random_folds_depend_on_the_seed_alone(rng, small_blocks):
    X, response = conditioned(rng, 1000, 3, 10)
    table = pd.DataFrame(X, columns=list("abc")).assign(y=response)
    whole = gr.ridge(X, response, seed=3).cv_mean
    assert_close(gr.ridge("y ~ .", [table[:37], table[37:]], seed=3).cv_mean, whole, 1e-10)
    assert not np.allclose(gr.ridge(X, response, seed=4).cv_mean, whole, 1e-9)


def test_a_best_penalty_at_the_edge_warns():
    with pytest.warns(gr.FitWarning, match=r"edge .* smaller"):
        gr.lasso(x, y, penalty=[5, 1, 0.5])


@pytest.mark.parametrize(
    "fitter",
    [
        gr.ridge,
        gr.lasso,
        lambda X, y, cv: gr.pcr(X, y, n_components=59),
        lambda X, y, cv: gr.select(X, y, method="forward", max_terms=4),
    ],
)
def test_far_more_columns_than_rows(fitter, rng):
    X = rng.normal(size=(60, 25_000))
    response = X[:, [7, 20_500]] @ [5, -5] + rng.normal(size=60) / 10
    fitter(X[:, :900], response, cv=2)
    tracemalloc.start()
    fit = fitter(X, response, cv=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * X.nbytes
    assert {fit.names[1:][j] for j in np.argsort(-np.abs(fit.coef[1:]))[:2]} == {"x8", "x20501"}


@pytest.mark.parametrize("fitter", [gr.ridge, gr.lasso, gr.elastic_net, gr.pcr, gr.select])
def test_reports_and_saving(fitter, tmp_path):
    penguins = gr.datasets.penguins().assign(shift=1000.0)
    fit = fitter("body_mass_g ~ . + sex:species", penguins, offset="shift")
    fit.save(tmp_path / "fit")
    assert "11 rows with missing values" in str(fit)
    assert np.nanstd(penguins.body_mass_g - fit.predict(penguins)) < 300
    for other in gr.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit)):
        assert [gr.export(other, form) for form in ("text", "json", "latex")] == [
            gr.export(fit, form) for form in ("text", "json", "latex")
        ]
        assert_close(other.predict(penguins), fit.predict(penguins), 1e-13)
        assert other.plot()._repr_png_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": -1}, "penalty must"),
        ({"penalty": []}, "penalty must"),
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"cv": 1}, "2 or more"),
        ({"cv": "loo"}, "for ridge"),
        ({"cv": np.ones(8)}, "two folds"),
        ({"cv": [1, 2]}, "cv has 2 rows"),
        ({"rule": "best"}, "rule must"),
        ({"penalty_factor": [1]}, "2 columns"),
        ({"penalty_factor": {"x3": 0}}, "no column 'x3'"),
        ({"penalty_factor": [1, -1]}, "0 or more"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.elastic_net(np.column_stack([x, z]), y, **options)


@pytest.mark.parametrize("n_rows", [300, 4])
@pytest.mark.parametrize("scale", [1e5, 1e13, 1e18])
def test_unstandardised_ridge_keeps_small_columns_beside_a_huge_one(n_rows, scale):
    import mpmath

    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 6))
    target = X @ [1, 2, 1, 0, 0, 1] + rng.normal(size=n_rows)
    X[:, 2] *= scale
    fit = gr.ridge(X, target, penalty=0.01, standardize=False, intercept=False)
    with mpmath.workdps(80):
        A = mpmath.matrix(X.tolist())
        exact = mpmath.lu_solve(
            A.T * A + 0.01 * n_rows * mpmath.eye(6), A.T * mpmath.matrix(target.tolist())
        )
    np.testing.assert_allclose(fit.coef, [float(each) for each in exact], rtol=1e-9)


@pytest.mark.parametrize("fitter", [gr.ridge, gr.lasso, gr.elastic_net])
def test_the_default_grid_reaches_weak_effects_beside_a_dominant_one(fitter):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5))
    noise = 0.1 * rng.normal(size=300)
    fit = fitter(X, X @ [1e4, 1, 1, 0, 0] + noise)
    np.testing.assert_allclose(fit.coef[1:], [1e4, 1, 1, 0, 0], atol=0.05)
    units = np.array([2e5, 0.5, 0.03, 1, 1])
    fit = fitter(X * units, X @ [0.2, 1, 1, 0, 0] + noise, standardize=False)
    np.testing.assert_allclose(fit.coef[1:] * units, [0.2, 1, 1, 0, 0], atol=0.05)


def test_the_default_grid_goes_on_while_a_wide_fit_still_improves():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 200))
    fit = gr.lasso(X, X[:, :3] @ [1e3, 1, 1] + 0.05 * rng.normal(size=60))
    np.testing.assert_allclose(fit.coef[1:4], [1e3, 1, 1], atol=0.1)


def test_a_list_of_frames_takes_the_route_of_one_frame():
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(rng.normal(size=(40, 1500))).add_prefix("c")
    tracemalloc.start()
    parts = gr.ridge("c0 ~ .", [wide[:20], wide[20:]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 8 * 1500**2
    assert_close(parts.cv_mean, gr.ridge("c0 ~ .", wide).cv_mean, 1e-10)
    whole, parts = (
        gr.ridge("c0 ~ c1 + c2", each, cv="loo") for each in (wide, [wide[:20], wide[20:]])
    )
    assert_close(parts.cv_mean, whole.cv_mean, 1e-10)
