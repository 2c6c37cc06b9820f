"""Pickle every kind of object that gpureg returns, and store the answers that each gave.

The files in `pickles` were made by commit be560b3. To add those of another release:

    PYTHONPATH=RELEASE python tests/storage/make_pickles.py tests/storage/pickles/NAME
"""

import dataclasses
import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import gpureg as gr


def rows(seed, n=90):
    """Return generated rows. NumPy promises that this older generator's stream never changes."""
    rng = np.random.RandomState(seed)
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "o"])
    table["g"] = np.resize(["p", "q", "r"], n)
    table["site"] = np.arange(n) // 10
    table["w"] = rng.uniform(1, 3, n)
    table["y"] = 1 + 2 * table.a - table.b + (table.g == "q") + rng.normal(size=n)
    table["cured"] = np.where(table.a + rng.logistic(size=n) > 0, "yes", "no")
    table["count"] = rng.poisson(np.exp(1 + table.a / 2))
    return table


def arrays(table):
    return table[["a", "b", "o"]].to_numpy(), table.y.to_numpy()


def objects():
    from gpureg import sklearn

    data, plain = rows(1), "y ~ a + b + g"
    X, y = arrays(data)
    gaps = data.assign(a=data.a.mask(data.index == 4), y2=data.y.mask(data.index == 7) ** 2)
    fit = gr.ols(plain, gaps)
    return {
        "ols": fit,
        "ols-transforms": gr.ols("y ~ g * poly(a, 2) + ns(b, 3) + C(site, Sum)", data, cov="HC3"),
        "ols-weighted": gr.ols(plain, data, weights="w", offset="o", cluster="site"),
        "ols-aliased": gr.ols("y ~ a + I(2 * a) + b", data, cov="HAC", lags=2),
        "ols-arrays": gr.ols(X, y),
        "logit": gr.logit("cured ~ a + g", data, event="no"),
        "logit-firth": gr.logit("cured ~ a + g", data, firth=True),
        "logit-separated": gr.logit(
            "cured ~ a + g", data.assign(cured=data.cured.mask(data.g == "r", "no"))
        ),
        "poisson": gr.glm("count ~ a + g", data, family="poisson", offset="o", cov="HC1"),
        "ridge": gr.ridge(plain, data, penalty=0.1),
        "lasso": gr.lasso(plain, data, penalty=[1, 0.1, 0.01, 0], rule="1se"),
        "elastic-net": gr.elastic_net(plain, data, penalty=0.1),
        "pcr": gr.pcr(plain, data),
        "select": gr.select(plain + " + o", data, criterion="cv"),
        "select-arrays": gr.select(X, y, method="mixed"),
        "groups": gr.ols_by("y ~ a + b", gaps, by="g"),
        "responses": gr.ols_many("y + y2 ~ a + g", gaps),
        "accumulator": gr.Accumulator(plain).update(gaps[gaps.g != "p"]),
        "accumulator-levels": gr.Accumulator(plain, {"g": ["r", "q", "p"]}).update(data),
        "accumulator-arrays": gr.Accumulator().update(X, y),
        "accumulator-empty": gr.Accumulator(plain),
        "influence": gr.ols("y ~ a", gaps[2:12]).influence(),
        "interval": fit.predict_interval(gaps[2:8], "prediction"),
        "test": fit.test("g"),
        "summary": gr.select(plain, data).summary(),
        "csv": gr.csv("rows.csv", sep=";", decimal=",", skip=1, na=["n/a"], encoding="cp1252"),
        "sklearn-linear-arrays": sklearn.LinearRegression(cov="HC1").fit(X, y),
        "sklearn-least-norm-arrays": sklearn.LinearRegression().fit(X[:2], y[:2]),
        "sklearn-ridge-arrays": sklearn.Ridge(2.0).fit(X, y),
        "sklearn-lasso-arrays": sklearn.Lasso(0.1).fit(X, y),
        "sklearn-elastic-net-arrays": sklearn.ElasticNet(0.1).fit(X, y),
        "sklearn-pcr-arrays": sklearn.PCR(2).fit(X, y),
        "sklearn-logistic-arrays": sklearn.LogisticRegression().fit(X, data.cured.to_numpy(str)),
        "sklearn-selector-arrays": sklearn.SubsetSelector().fit(X, y),
    }


ATTRIBUTES = """
    names keys terms coef se tvalues pvalues log10_pvalues vcov rse rss rsquared rsquared_adj fvalue
    f_pvalue loglik aic bic nobs n_dropped rank df_model df_resid aliased cov condition_number
    solver refined precision deviance null_deviance df_null event family firth iterations separated
    penalty penalties coef_path cv_mean cv_se penalty_min penalty_1se l1_ratio n_components
    explained_variance method criterion path coef_ intercept_ classes_ n_features_in_ statistic
    pvalue df_num
""".split()  # noqa: SIM905
METHODS = ["table", "conf_int", "vif", "odds_ratios", "to_pandas", "text", "get_params"]
ON_NEW_ROWS = ["predict", "predict_interval", "predict_proba", "transform"]


def answers(name, thing):
    """Return all that `thing` says without its rows, as what JSON can hold.

    To ask a CSV file's description, this writes the file into the current folder.
    """
    more = rows(2, 12)
    new = arrays(more)[0] if name.endswith("arrays") else more
    if isinstance(thing, gr.Accumulator):
        taken = arrays(more) if name.endswith("arrays") else (more,)
        thing = thing.update(*taken).fit()
    if name == "csv":
        cells = more.assign(a=more.a.mask(more.index == 3))
        text = "Größe\n" + cells.to_csv(sep=";", decimal=",", na_rep="n/a", lineterminator="\n")
        Path(thing.path).write_bytes(text.encode("cp1252"))
        thing = gr.ols("y ~ a", thing)
    found = {each: getattr(thing, each) for each in ATTRIBUTES if hasattr(thing, each)}
    found |= {f"{each}()": getattr(thing, each)() for each in METHODS if _has(thing, each)}
    if not isinstance(thing, gr.FitBatch):
        found |= {f"{m}(new)": getattr(thing, m)(new) for m in ON_NEW_ROWS if _has(thing, m)}
    if hasattr(thing, "summary"):
        found["summary()"] = str(thing.summary())
    if isinstance(thing, gr.LinearFit):
        found["anova()"] = thing.anova()
        found["prediction"] = thing.predict_interval(new, "prediction", weights=2)
    if isinstance(thing, gr.FitBatch):
        found["members"] = [thing[key].predict(new) for key in thing]
    return _plain(found)


def _has(thing, method):
    return callable(getattr(thing, method, None))


def _plain(value):
    if isinstance(value, pd.DataFrame):
        return _plain({"index": list(value.index), **value.to_dict("list")})
    if dataclasses.is_dataclass(value):
        return _plain(value.to_pandas())
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


if __name__ == "__main__":
    import contextlib
    import tempfile

    warnings.simplefilter("ignore", gr.FitWarning)
    folder, given = Path(sys.argv[1]).resolve(), {}
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, thing in objects().items():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
            given[name] = answers(name, thing)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in given.items())
    (folder / "answers.json").write_text(f"{{\n{lines}\n}}\n")
