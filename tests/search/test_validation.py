"""Cross-validation of one model, against refits by statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import assert_close, on_backend

import gpureg as gr

FAMILIES = {"y": sm.families.Gaussian, "won": sm.families.Binomial, "count": sm.families.Poisson}


def make_table(rng, n=60):
    table = pd.DataFrame({"x": rng.normal(size=n), "g": np.resize(list("abc"), n)})
    table["y"], table["won"] = table.x + rng.normal(size=n), 1 * (rng.logistic(size=n) < table.x)
    table["count"], table["w"] = rng.poisson(np.exp(table.x)), rng.uniform(0.5, 2, n)
    table.loc[7, "x"] = np.nan
    return table.assign(fold=rng.integers(0, 4, n), o=rng.normal(size=n) / 4)


def fit(response, data):
    if response == "y":
        return gr.ols("y ~ x + g", data, weights="w", offset="o")
    family = "binomial" if response == "won" else "poisson"
    return gr.glm(f"{response} ~ x + g", data, family=family, weights="w", offset="o")


def refitted(response, table, labels):
    family, losses, weights = FAMILIES[response](), [], []
    for _, held in table.groupby(labels):
        rest = table.drop(held.index)
        model = sm.GLM.from_formula(
            f"{response} ~ x + g", rest, family=family, var_weights=rest.w, offset=rest.o
        )
        mean, y = (
            model.fit(tol=1e-13).predict(held, offset=held.o).to_numpy(),
            held[response].to_numpy(),
        )
        each = [(y - mean) ** 2, family.resid_dev(y, mean) ** 2, (mean > 0.5) != y]
        losses.append(np.average(each, axis=1, weights=held.w))
        weights.append(held.w.sum())
    mean = np.average(losses, axis=0, weights=weights)
    spread = np.average((losses - mean) ** 2, axis=0, weights=weights)
    return np.column_stack([mean, np.sqrt(spread / (len(losses) - 1))])


@pytest.mark.parametrize(("response", "n_measures"), [("y", 1), ("count", 2), ("won", 3)])
def test_folds_equal_refits(response, n_measures, xp, rng):
    table = make_table(rng)
    found = fit(response, on_backend(table, xp)).cross_validate("fold")
    assert list(found.index) == ["mse", "deviance", "error_rate"][:n_measures]
    assert_close(found, refitted(response, table.dropna(), "fold")[:n_measures], 1e-8)


@pytest.mark.parametrize("response", FAMILIES)
def test_leaving_one_out(response, rng):
    table = make_table(rng, 40)
    found = fit(response, table).cross_validate("loo")
    assert_close(found, refitted(response, table.dropna(), lambda row: row)[: len(found)], 1e-8)


@pytest.mark.parametrize("response", FAMILIES)
def test_random_folds_depend_on_the_seed_alone(response, rng):
    table = make_table(rng)
    whole, parts = fit(response, table), fit(response, [table[:25], table[25:]])
    assert_close(parts.cross_validate(5, seed=3), whole.cross_validate(5, seed=3), 1e-9)
    assert not np.allclose(whole.cross_validate(5, seed=4), whole.cross_validate(5, seed=3))
    with pytest.raises(gr.DataError, match="two folds"):
        whole.cross_validate(np.zeros(len(table)))
    columns = {name: np.array(column) for name, column in table.items()}
    before = fit(response, columns)
    columns["x"] *= 2
    with pytest.raises(gr.DataError, match="has changed"):
        before.cross_validate()


@pytest.mark.parametrize(("response", "fitter"), [("y", gr.ols), ("won", gr.logit)])
def test_a_fit_s_clusters_are_not_its_folds(response, fitter, rng):
    table = make_table(rng)
    plain, clustered = (fitter(f"{response} ~ x", table, cluster=each) for each in (None, "g"))
    assert_close(clustered.cross_validate("fold"), plain.cross_validate("fold"), 1e-12)


@pytest.mark.parametrize("formula", ["y ~ g + x", "y ~ 0 + g + x"])
def test_a_level_that_a_training_set_lacks_gets_the_average_of_the_others(formula, rng):
    table = make_table(rng).dropna()
    table.loc[0, "g"] = "rare"
    X = pd.get_dummies(table[["x", "g"]]).to_numpy(float)
    errors = np.zeros(len(table))
    for held in (table.fold.to_numpy() == fold for fold in range(4)):
        coef = np.linalg.lstsq(X[~held], table.y[~held])[0]
        if held[0]:
            coef[-1] = (X[1:, 1:] @ coef[1:]).mean()
        errors[held] = table.y[held] - X[held] @ coef
    assert_close(gr.ols(formula, table).cross_validate("fold")["mean"], [np.mean(errors**2)], 1e-9)


HELD_OUT = {
    "ols": lambda right, data: gr.ols(f"y ~ {right}", data).cross_validate("fold"),
    "poisson": lambda right, data: gr.glm(
        f"count ~ {right}", data, family="poisson"
    ).cross_validate("fold"),
    "select": lambda right, data: gr.select(f"y ~ {right}", data, criterion="cv", cv="fold").path[
        ["cv", "cv_se"]
    ],
}


@pytest.mark.parametrize("fitter", HELD_OUT)
@pytest.mark.parametrize("right", ["x + {}", "x * {}", "h + {} + x", "0 + h + {} + x"])
@pytest.mark.filterwarnings("ignore:.* is tried only beside h")
def test_errors_do_not_depend_on_how_a_rare_level_is_spelled_or_coded(fitter, right, xp, rng):
    table = make_table(rng, 120).dropna()
    table = table.assign(h=rng.choice(["u", "v"], len(table)), count=table["count"] + 1)
    table["y"] += 3 * (table.g == "b")
    found = []
    for name, factor in [("z", "g"), ("A", "g"), ("A", "C(g, contr.sum)")]:
        table.loc[[0, 1, 2], ["g", "fold"]] = name, 2
        found.append(HELD_OUT[fitter](right.format(factor), on_backend(table, xp)))
    assert_close(found[1:], [found[0]] * 2, 1e-8)
