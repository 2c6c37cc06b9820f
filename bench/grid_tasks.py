"""How gpureg does each feature of the grid: by its functions, its estimators and its commands."""

import subprocess
import sys
from functools import cache, partial
from importlib import import_module

import numpy as np
from grid_data import OTHERS, Arrays
from grid_peers import COMPONENTS, PENALTY, SMALL_PENALTY, WINDOW, pickled

import gpureg as gr


def formula(response="y"):
    return f"{response} ~ . - " + " - ".join(name for name in OTHERS if name != response)


def absorbing(width):
    return f"y ~ {' + '.join(f'x{j}' for j in range(1, width + 1))} | g + other"


def instrumenting(width):
    return f"y ~ {' + '.join(f'x{j}' for j in range(1, width))} | x{width} ~ other"


def slopes(fit):
    """Ask for the p-values too, which several peers do not give."""
    _ = fit.pvalues
    return fit.coef[..., 1:]


def chosen_slopes(selection, width):
    found = dict(zip(selection.names, selection.coef.tolist(), strict=True))
    return [found.get(f"x{j}", 0.0) for j in range(1, width + 1)]


def with_functions(given, width, path):
    if isinstance(given, Arrays):
        X, y, other, g = given
        data, outcome, new = (X, y), (X, other), X
        absorbed = partial(gr.ols, X, y, absorb=[g, other])

        def instrumented():
            return gr.iv(X[:, :-1], y, endogenous=X[:, -1], instruments=other)
    else:
        data, outcome, new, g = (formula(), given), (formula("other"), given), given, "g"
        absorbed = partial(gr.ols, absorbing(width), given)

        def instrumented():
            return gr.iv(instrumenting(width), given)

    def multinomial():
        fit = gr.multinomial(*outcome)
        return (fit.pvalues, fit.coef[1:])[1]

    def rolling():
        fits = gr.ols_rolling(*data, window=WINDOW)
        return (fits.se, fits.coef[WINDOW:, 1:])[1]

    fit, shrink = cache(lambda: gr.ols(*data)), {"standardize": False}
    return {
        "fit": lambda: slopes(gr.ols(*data)),
        "HC3 errors": lambda: gr.ols(*data, cov="HC3").se[1:],
        "influence": lambda: np.asarray(gr.ols(*data).influence().cooks_distance),
        "prediction": lambda: np.asarray(fit().predict(new)),
        "intervals": lambda: np.asarray(fit().predict_interval(new, "prediction").lower),
        "selection": lambda: chosen_slopes(gr.select(*data), width),
        "lasso": lambda: gr.lasso(*data, penalty=PENALTY, **shrink).coef[1:],
        "ten-fold lasso": lambda: gr.lasso(*data, **shrink).coef[1:],
        "logistic": lambda: slopes(gr.logit(*outcome)),
        "groups": lambda: slopes(gr.ols_by(*data, by=g)),
        "save and load": lambda: fit().save(path) or gr.load(path).coef[1:],
        "clusters": lambda: gr.ols(*data, cluster=g).se[1:],
        "absorbed effects": lambda: absorbed(cluster=g).se,
        "instruments": lambda: slopes(instrumented()),
        "Poisson": lambda: slopes(gr.glm(*outcome, family="poisson")),
        "negative binomial": lambda: slopes(gr.glm(*outcome, family="negative_binomial")),
        "multinomial": multinomial,
        "logistic lasso": lambda: gr.lasso(
            *outcome, family="binomial", penalty=SMALL_PENALTY, **shrink
        ).coef[1:],
        "PLS": lambda: gr.pls(*data, n_components=COMPONENTS).coef[1:],
        "rolling": rolling,
    }


def with_estimators(given, width, path):
    X, y, other, _ = given
    own = import_module("gpureg.sklearn")
    model = cache(lambda: own.LinearRegression().fit(X, y))
    lasso = {"C": 1 / (SMALL_PENALTY * len(y)), "l1_ratio": 1}

    def multinomial():
        coef = own.LogisticRegression().fit(X, other).coef_
        return (coef[1:] - coef[0]).T

    return {
        "fit": lambda: own.LinearRegression().fit(X, y).coef_,
        "HC3 errors": lambda: own.LinearRegression(cov="HC3").fit(X, y).result_.se[1:],
        "prediction": lambda: model().predict(X),
        "selection": lambda: chosen_slopes(own.SubsetSelector().fit(X, y).result_, width),
        "lasso": lambda: own.Lasso(PENALTY).fit(X, y).coef_,
        "logistic": lambda: own.LogisticRegression().fit(X, other).coef_,
        "save and load": lambda: pickled(model(), path).coef_,
        "Poisson": lambda: own.PoissonRegressor(alpha=0).fit(X, other).coef_,
        "multinomial": multinomial,
        "logistic lasso": lambda: own.LogisticRegression(**lasso).fit(X, other).coef_,
    }


def process(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def with_commands(source, width, path):
    gr.ols(formula(), source).save(path)
    fit, outcome = (["fit", source, formula(name)] for name in ("y", "other"))
    predict = ["predict", path, source, "--output", path.with_name("out.csv")]
    commands = {
        "fit": fit,
        "HC3 errors": [*fit, "--cov", "HC3"],
        "prediction": predict,
        "intervals": [*predict, "--interval", "prediction"],
        "selection": ["select", source, formula()],
        "lasso": [*fit, "--model", "lasso", "--penalty", PENALTY],
        "ten-fold lasso": [*fit, "--model", "lasso"],
        "logistic": [*outcome, "--model", "logit"],
        "groups": [*fit, "--by", "g"],
        "clusters": [*fit, "--cluster", "g"],
        "absorbed effects": ["fit", source, absorbing(width), "--cluster", "g"],
        "instruments": ["fit", source, instrumenting(width)],
        "Poisson": [*outcome, "--model", "poisson"],
        "negative binomial": [*outcome, "--family", "negative_binomial"],
        "multinomial": [*outcome, "--model", "multinomial"],
        "logistic lasso": [
            *outcome, "--model", "lasso", "--family", "binomial", "--penalty", SMALL_PENALTY
        ],
        "PLS": [*fit, "--model", "pls", "--n-components", COMPONENTS],
        "rolling": [*fit, "--window", WINDOW],
    }  # fmt: skip
    return {name: partial(process, "-m", "gpureg", *each) for name, each in commands.items()}


def tasks(interface, given, width, folder):
    """Return gpureg's task for each feature that an interface has."""
    make = {"estimator": with_estimators, "command": with_commands}.get(interface, with_functions)
    found = make(given.data, width, folder / f"{interface}.gpureg")
    if "path" not in given.forms:
        found.pop("save and load", None)
    return found
