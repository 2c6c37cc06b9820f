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

from grid_data import as_arrays, predictors

PENALTY, SMALL_PENALTY, COMPONENTS, WINDOW = 0.05, 0.005, 3, 250


class Peer(NamedTuple):
    """`run` takes data in `form`, which is "arrays", "polars", "dask" or any "frame".

    It gives the answer. With `prepare`, it first takes the model that this has fitted, which
    only a first call pays for.
    """

    form: str
    run: Callable
    tolerance: float = 1e-6
    prepare: Callable | None = None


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


def statsmodels_likelihood(name, slopes=slice(1, None)):
    def run(data):
        model = getattr(import_module("statsmodels.api"), name)(data.other, with_ones(data))
        return model.fit(disp=0, method="newton").params[slopes]

    return Peer("arrays", run, 1e-5)


def statsmodels_clusters(data):
    return statsmodels(data, cov_type="cluster", cov_kwds={"groups": data.g}).bse[1:]


def statsmodels_instruments(data):
    X = with_ones(data)
    Z = import_module("numpy").column_stack([X[:, :-1], data.other])
    return import_module("statsmodels.sandbox.regression.gmm").IV2SLS(data.y, X, Z).fit().params[1:]


def pyfixest(table, formula, **options):
    return import_module("pyfixest").feols(formula, table, store_data=False, **options)


def pyfixest_errors(effects, first):
    def run(table):
        formula = f"y ~ {' + '.join(predictors(table))}{effects}"
        return pyfixest(table, formula, vcov={"CRV1": "g"}).se().to_numpy()[first:]

    return Peer("frame", run, 1e-5)


def pyfixest_instruments(table):
    *exogenous, endogenous = names = predictors(table)
    return pyfixest(table, f"y ~ {' + '.join(exogenous)} | {endogenous} ~ other").coef()[names]


def glum(family, **options):
    def run(data):
        model = import_module("glum").GeneralizedLinearRegressor(family=family, **options)
        return model.fit(data.X, data.other).coef_

    return Peer("arrays", run, 1e-2)


def rustystats(**options):
    def run(table):
        terms = {name: {"type": "linear"} for name in predictors(table)}
        return (
            import_module("rustystats").glm_dict("other", terms, table, **options).fit().params[1:]
        )

    return Peer("polars", run, 1e-4)


def classes(package, **options):
    def run(data):
        coef = fitted(package, "LogisticRegression", "other", tol=1e-8, **options)(data).coef_
        return (coef[1:] - coef[0]).T

    return Peer("arrays", run, 1e-3)


def liblinear(data):
    """It penalises the intercept too, so the columns are centred and that one is made large."""
    options = {"l1_ratio": 1, "solver": "liblinear", "intercept_scaling": 100}
    fit = fitted(
        "sklearn", "LogisticRegression", "other", C=1 / (SMALL_PENALTY * len(data.y)), **options
    )
    return fit(data._replace(X=data.X - data.X.mean(axis=0))).coef_


def partial_least_squares(data):
    model = import_module("sklearn.cross_decomposition").PLSRegression(COMPONENTS)
    return model.fit(data.X, data.y).coef_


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


def polars_ds_rolling(table):
    fits = import_module("polars_ds").rolling_lin_reg(
        *predictors(table), target="y", window_size=WINDOW, add_bias=True
    )
    found = table.select(fits).to_series().struct["coeffs"][WINDOW:]
    return found.explode().to_numpy().reshape(len(found), -1)[:, :-1]


def polars_ols_rolling(table):
    import_module("polars_ols")
    fits = (
        import_module("polars")
        .col("y")
        .least_squares.rolling_ols(
            *predictors(table), window_size=WINDOW, mode="coefficients", add_intercept=True
        )
    )
    return table.select(fits).to_series().struct.unnest()[WINDOW:, :-1].to_numpy()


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


_LOGISTIC = {"response": "other", "tol": 1e-8, "max_iter": 1000, "tolerance": 1e-3}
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
        "statsmodels": statsmodels_likelihood("Logit"),
        "polars-ds": polars_ds_slopes("logistic_reg", 1e-3, target="other", tol=1e-8),
    },
    "groups": {"polars-ds": Peer("polars", polars_ds_groups)},
    "save and load": {
        "scikit-learn": Peer("path", lambda *both: pickled(*both).coef_, prepare=fitted("sklearn")),
        "statsmodels": Peer(
            "path", lambda *both: pickled(*both).params[1:], prepare=statsmodels_without_rows
        ),
    },
    "clusters": {
        "statsmodels": Peer("arrays", statsmodels_clusters),
        "pyfixest": pyfixest_errors("", 1),
    },
    "absorbed effects": {"pyfixest": pyfixest_errors(" | g + other", 0)},
    "instruments": {
        "statsmodels": Peer("arrays", statsmodels_instruments),
        "pyfixest": Peer("frame", pyfixest_instruments),
    },
    "Poisson": {
        "scikit-learn": estimator(
            "sklearn", "PoissonRegressor", alpha=0, solver="newton-cholesky", **_LOGISTIC
        ),
        "statsmodels": statsmodels_likelihood("Poisson"),
        "glum": glum("poisson", alpha=0),
        "rustystats": rustystats(family="poisson"),
    },
    "negative binomial": {
        "statsmodels": statsmodels_likelihood("NegativeBinomial", slice(1, -1)),
        "rustystats": rustystats(family="negbinomial", theta="estimate"),
    },
    "multinomial": {
        "intelex": classes("sklearnex", C=1e30, max_iter=1000),
        "scikit-learn": classes("sklearn", C=float("inf"), solver="newton-cholesky"),
        "statsmodels": statsmodels_likelihood("MNLogit"),
    },
    "logistic lasso": {
        "scikit-learn": Peer("arrays", liblinear, 1e-2),
        "glum": glum("binomial", alpha=SMALL_PENALTY, l1_ratio=1),
    },
    "PLS": {"scikit-learn": Peer("arrays", partial_least_squares)},
    "rolling": {
        "polars-ds": Peer("polars", polars_ds_rolling, 1e-5),
        "polars-ols": Peer("polars", polars_ols_rolling, 1e-5),
    },
}


def main(feature, name, source, model, output):
    polars, peer = import_module("polars"), PEERS[feature][name]
    table = polars.read_csv(source)
    data = as_arrays(table) if peer.form == "arrays" else table
    if peer.prepare:
        with open(model, "rb") as file:
            polars.DataFrame({"fit": peer.run(pickle.load(file), data)}).write_csv(output)
    else:
        print(peer.run(data))


if __name__ == "__main__":
    main(*sys.argv[1:])
