"""How each peer does each feature of the grid.

A peer takes the form of data that suits it, and imports only what it needs. So this file is also
the script that a user of that peer would run, which is timed beside gpureg's command:

    python grid_peers.py FEATURE PEER DATA.csv MODEL OUTPUT
"""

import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

PENALTY = 0.05
OTHERS = ("y", "won", "g")


class Arrays(NamedTuple):
    X: object
    y: object
    won: object
    g: object


class Peer(NamedTuple):
    """`run` takes data in `form`, which is "arrays", "polars" or "dask", and gives the answer.

    With `prepare`, it first takes the model that this has fitted, outside the timing.
    """

    form: str
    run: Callable
    tolerance: float = 1e-6
    prepare: Callable | None = None


def predictors(table):
    return [name for name in table.columns if name not in OTHERS]


def as_arrays(table):
    """Take the arrays from a pandas or polars frame."""
    return Arrays(table[predictors(table)].to_numpy(), *(table[name].to_numpy() for name in OTHERS))


def fitted(package, name="LinearRegression", response="y", **options):
    def fit(data):
        model = getattr(import_module(f"{package}.linear_model"), name)(**options)
        return model.fit(data.X, getattr(data, response))

    return fit


def estimator(*which, form="arrays", tolerance=1e-6, **options):
    return Peer(form, lambda data: fitted(*which, **options)(data).coef_, tolerance)


def with_ones(data):
    return import_module("statsmodels.api").add_constant(data.X, has_constant="add")


def statsmodels(data, **options):
    return import_module("statsmodels.api").OLS(data.y, with_ones(data)).fit(**options)


def statsmodels_logistic(data):
    return import_module("statsmodels.api").Logit(data.won, with_ones(data)).fit(disp=0).params[1:]


def report(table, **options):
    expression = import_module("polars_ds").lin_reg_report
    return expression(*predictors(table), target="y", add_bias=True, **options).alias("report")


def polars_ds(field, **options):
    def run(table):
        return table.select(report(table, **options))["report"].struct[field].to_list()[:-1]

    return Peer("polars", run)


def polars_ds_slopes(name, tolerance, **options):
    def run(table):
        fit = getattr(import_module("polars_ds"), name)(
            *predictors(table), add_bias=True, **options
        )
        return table.select(fit).item().to_list()[:-1]

    return Peer("polars", run, tolerance)


def polars_ds_groups(table):
    found = table.group_by("g").agg(report(table)).sort("g")["report"]
    return found.explode().struct["beta"].to_numpy().reshape(len(found), -1)[:, :-1]


def abess(data):
    sizes = range(data.X.shape[1] + 1)
    model = import_module("abess").LinearRegression(support_size=sizes, ic_type="bic", thread=0)
    return model.fit(data.X, data.y).coef_


def predicting(package):
    return Peer("arrays", lambda model, data: model.predict(data.X), prepare=fitted(package))


def statsmodels_intervals(model, data):
    return model.get_prediction(with_ones(data)).conf_int(obs=True)[:, 0]


def pickled(model, path):
    with open(path, "wb") as file:
        pickle.dump(model, file)
    with open(path, "rb") as file:
        return pickle.load(file)


def statsmodels_without_rows(data):
    fit = statsmodels(data)
    _ = fit.summary()
    fit.remove_data()
    return fit


_LOGISTIC = {"response": "won", "tol": 1e-8, "max_iter": 1000, "tolerance": 1e-3}
_LASSO = {"alpha": PENALTY, "tolerance": 1e-2}
PEERS = {
    "fit": {
        "intelex": estimator("sklearnex"),
        "polars-ds": polars_ds("beta"),
        "scikit-learn": estimator("sklearn"),
        "statsmodels": Peer("arrays", lambda data: statsmodels(data).params[1:]),
        "dask-ml": estimator("dask_ml", form="dask", C=1e12, tolerance=1e-2),
    },
    "HC3 errors": {
        "polars-ds": polars_ds("hc3_se", std_err="hc3"),
        "statsmodels": Peer("arrays", lambda data: statsmodels(data, cov_type="HC3").bse[1:]),
    },
    "influence": {
        "statsmodels": Peer(
            "arrays", lambda data: statsmodels(data).get_influence().cooks_distance[0]
        )
    },
    "prediction": {"intelex": predicting("sklearnex"), "scikit-learn": predicting("sklearn")},
    "intervals": {"statsmodels": Peer("arrays", statsmodels_intervals, prepare=statsmodels)},
    # abess is a heuristic, and need not find the best subset.
    "selection": {"abess": Peer("arrays", abess, 0.05)},
    "lasso": {
        "scikit-learn": estimator("sklearn", "Lasso", precompute=True, **_LASSO),
        "polars-ds": polars_ds_slopes("lin_reg", 1e-2, target="y", l1_reg=PENALTY, max_iter=10**5),
    },
    # The folds differ, and so a little does the chosen penalty.
    "ten-fold lasso": {
        "scikit-learn": estimator("sklearn", "LassoCV", cv=10, eps=1e-4, tolerance=0.05)
    },
    "logistic": {
        "intelex": estimator("sklearnex", "LogisticRegression", C=1e30, **_LOGISTIC),
        "scikit-learn": estimator(
            "sklearn", "LogisticRegression", C=float("inf"), solver="newton-cholesky", **_LOGISTIC
        ),
        "statsmodels": Peer("arrays", statsmodels_logistic),
        "polars-ds": polars_ds_slopes("logistic_reg", 1e-3, target="won", tol=1e-8),
    },
    "groups": {"polars-ds": Peer("polars", polars_ds_groups)},
    "save and load": {
        "scikit-learn": Peer("path", lambda *both: pickled(*both).coef_, prepare=fitted("sklearn")),
        "statsmodels": Peer(
            "path", lambda *both: pickled(*both).params[1:], prepare=statsmodels_without_rows
        ),
    },
}


def main(feature, name, source, model, output):
    polars, peer = import_module("polars"), PEERS[feature][name]
    table = polars.read_csv(source)
    data = table if peer.form == "polars" else as_arrays(table)
    if peer.prepare:
        with open(model, "rb") as file:
            polars.DataFrame({"fit": peer.run(pickle.load(file), data)}).write_csv(output)
    else:
        print(peer.run(data))


if __name__ == "__main__":
    main(*sys.argv[1:])
