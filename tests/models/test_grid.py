"""Every model on every kind of input and device, with gaps and weights, saved and loaded.

Each must give the answer of the complete, weighted rows in one pandas frame.
"""

from functools import partial
from itertools import product

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import xarray as xr
from helpers import assert_close, on_backend

import gpureg as gr
from gpureg.backend.place import to_host

pytestmark = pytest.mark.filterwarnings("ignore::gpureg.FitWarning")

MODELS = {
    "ols": ("y", gr.ols),
    "HC3": ("y", partial(gr.ols, cov="HC3")),
    "HAC": ("y", partial(gr.ols, cov="HAC", lags=2)),
    "cluster": ("y", partial(gr.ols, cluster="firm")),
    "two-way": ("y", partial(gr.ols, cluster=["firm", "fold"])),
    "logit": ("won", partial(gr.logit, cluster="firm")),
    "firth": ("won", partial(gr.logit, firth=True)),
    "poisson": ("count", partial(gr.glm, family="poisson", cov="HC1")),
    "ridge": ("y", partial(gr.ridge, cv="fold")),
    "lasso": ("y", partial(gr.lasso, cv="fold", penalty=[0.3, 0.1, 0.03])),
    "net": ("y", partial(gr.elastic_net, cv="fold")),
    "pcr": ("y", partial(gr.pcr, cv="fold")),
    "best": ("y", gr.select),
    "forward": ("y", partial(gr.select, method="forward", criterion="cv", cv="fold")),
    "by": ("y", partial(gr.ols_by, by="fold")),
    "many": ("y + count", gr.ols_many),
}


def ending(parts, fitter, **options):
    return lambda formula, data, **more: fitter(f"{formula} {parts}", data, **options, **more)


# Each of these meets every third kind of input, which keeps the grid quick.
FURTHER = {
    "CR2": ("y", partial(gr.ols, cov="CR2", cluster="firm")),
    "DK": ("y", partial(gr.ols, cov="DK", time="firm", lags=1)),
    "absorbed": ("y", ending("| firm + fold", gr.ols, cluster="firm")),
    "slopes": ("y", ending("| fold[u] + firm", gr.ols, cov="HC1")),
    "absorbed-poisson": ("count", ending("+ offset(u) | firm", gr.glm, family="poisson")),
    "absorbed-logit": ("won", ending("| fold", gr.logit, cluster="firm")),
    "iv": ("y", ending("| e ~ u", gr.iv, cov="HC1")),
    "absorbed-iv": ("y", ending("| firm | e ~ u", gr.iv, cluster="firm")),
    "probit": ("cbind(count, 9 - count)", partial(gr.glm, link="probit")),
    "quasibinomial": ("u", partial(gr.glm, family="quasibinomial")),
    "quasipoisson": ("count", partial(gr.glm, family="quasipoisson")),
    "negative-binomial": ("I(count * fold)", partial(gr.glm, family="negative_binomial")),
    "gaussian": ("y", partial(gr.glm, family="gaussian", cov="HC3")),
    "gamma": ("u", partial(gr.glm, family="gamma", link="log")),
    "inverse-gaussian": ("I(1 + u)", partial(gr.glm, family="inverse_gaussian")),
    "tweedie": ("count", partial(gr.glm, family="tweedie", power=1.5)),
    "multinomial": ("choice", partial(gr.multinomial, cluster="firm")),
    "lasso-binomial": ("won", partial(gr.lasso, family="binomial", cv="fold", penalty=[0.1, 0.01])),
    "ridge-poisson": ("count", partial(gr.ridge, family="poisson", cv="fold", penalty=[1, 0.1])),
    "best-binomial": ("won", partial(gr.select, family="binomial")),
    "pls": ("y", partial(gr.pls, cv="fold")),
    "by-two": ("y", partial(gr.ols_by, by=["fold", "won"], cov="HC1")),
    "many-HC3": ("y + count", partial(gr.ols_many, cov="HC3")),
}
EVERY = MODELS | FURTHER


def written(method):
    def write(table, folder):
        getattr(table, f"to_{method}")(folder / f"all.{method}", index=False)
        return folder / f"all.{method}"

    return write


def in_two_files(table, folder):
    for number, part in enumerate([table[:70], table[70:]]):
        part.to_csv(folder / f"{number}.csv", index=False)
    return str(folder / "*.csv")


INPUTS = {
    "pandas": lambda table, _: table,
    "nullable": lambda table, _: table.convert_dtypes(),
    "polars": lambda table, _: pl.from_pandas(table),
    "arrow": lambda table, _: pa.Table.from_pandas(table),
    "dict": lambda table, _: {name: table[name].tolist() for name in table},
    "list": lambda table, _: [table[:1], table[1:1], table[1:90], table[90:]],
    "csv": written("csv"),
    "parquet": written("parquet"),
    "glob": in_two_files,
    "duckdb": lambda table, _: duckdb.from_df(table),
    "dataset": lambda table, _: ds.dataset([pa.table(table[:70]), pa.table(table[70:])]),
    "reader": lambda table, _: pa.table(table).to_reader(50),
    "xarray": lambda table, _: xr.Dataset.from_dataframe(table),
    "dask": lambda table, _: dd.from_pandas(table, npartitions=2),
}


def make_table(awkward):
    rng, n = np.random.default_rng(0), 240
    table = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 9, n),
            "g": rng.choice(list("abc"), n),
            "firm": rng.integers(0, 15, n),
            "fold": np.arange(n) % 3,
            "w": rng.uniform(0.5, 2, n),
        }
    )
    table["y"] = table.x + np.log(table.z) + (table.g == "b") + rng.normal(size=n)
    table["won"] = np.where(table.x + rng.logistic(size=n) > 0, "yes", "no")
    table["count"] = rng.poisson(np.exp(table.x / 2))
    table["u"] = rng.uniform(size=n)
    table["e"] = 3 * table.u + rng.normal(size=n)
    table["choice"] = rng.choice(["bus", "car", "rail"], n)
    table["times"] = rng.integers(0, 4, n)
    if awkward:
        for name, rows in {"x": [0, 17], "z": [100], "g": [5, 239], "w": [44]}.items():
            table.loc[rows, name] = None
        table.loc[[8, 200], "w"] = 0.0
    return table


@pytest.mark.parametrize("awkward", [False, True], ids=["plain", "awkward"])
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("model", MODELS)
def test_grid(model, kind, awkward, tmp_path):
    (response, fitter), table = MODELS[model], make_table(awkward)
    formula, options = f"{response} ~ x + log(z) + g", {"weights": "w"} if awkward else {}
    data = INPUTS[kind](table, tmp_path)
    check(fitter, formula, data, table, options, tmp_path)


@pytest.mark.parametrize(
    ("model", "kind"),
    [(model, kind) for i, model in enumerate(FURTHER) for kind in list(INPUTS)[i % 3 :: 3]],
)
def test_further_models(model, kind, tmp_path):
    (response, fitter), table = FURTHER[model], make_table(awkward=True)
    formula, data = f"{response} ~ x + log(z) + g", INPUTS[kind](table, tmp_path)
    check(fitter, formula, data, table, {"weights": "w"}, tmp_path)


@pytest.mark.parametrize("kind", ["pandas", "glob"])
@pytest.mark.parametrize("model", [model for model in EVERY if model != "HAC"])
def test_frequencies_repeat_rows(model, kind, tmp_path):
    (response, fitter), table = EVERY[model], make_table(awkward=True)
    formula, data = f"{response} ~ x + log(z) + g", INPUTS[kind](table, tmp_path)
    fit = fitter(formula, data, weights="w", frequencies="times")
    expected = fitter(formula, table.loc[table.index.repeat(table.times)], weights="w")
    for member in filter(partial(hasattr, expected), ("coef", "se", "cv_mean", "nobs", "aic")):
        assert_close(getattr(fit, member), getattr(expected, member), 1e-8, 1e-12)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("model", ["HC3", "cluster", "CR2", "DK", "absorbed", "absorbed-iv"])
def test_the_unit_of_the_weights_is_arbitrary(model, unit):
    fitter, table = partial(EVERY[model][1], "y ~ x + g"), make_table(awkward=True)
    assert_close(fitter(table, weights=table.w * unit).se, fitter(table, weights="w").se, 1e-9)


@pytest.mark.parametrize("kind", INPUTS)
def test_many_responses_that_compare_labels(kind, tmp_path):
    table = make_table(awkward=True)
    fits = gr.ols_many("I(g == 'a') + I(g %in% c('a', 'c')) ~ x", INPUTS[kind](table, tmp_path))
    for key, levels in zip(fits.keys, [["a"], ["a", "c"]], strict=True):
        known = table.assign(y=table.g.isin(levels)).dropna(subset="g")
        assert_close(fits[key].coef, gr.ols("y ~ x", known).coef, 1e-10)


@pytest.mark.parametrize("kind", INPUTS)
def test_windows(kind, tmp_path):
    table = make_table(awkward=True)
    data = INPUTS[kind](table, tmp_path)
    fits = gr.ols_rolling("y ~ x + g", data, window=40, min_rows=30, weights="w", cov="HC1")
    fits.save(tmp_path / "fit.gpureg")
    loaded = gr.load(tmp_path / "fit.gpureg")
    for end in 50, 95, 210:
        expected = gr.ols("y ~ x + g", table[end - 39 : end + 1], weights="w", cov="HC1")
        for found in fits, loaded:
            assert_close(np.asarray(found.coef)[end], expected.coef, 1e-8)
            assert_close(np.asarray(found.se)[end], expected.se, 1e-8)


@pytest.mark.parametrize(
    ("model", "awkward"), [*((model, False) for model in MODELS), *((m, True) for m in EVERY)]
)
def test_arrays_on_every_backend(model, awkward, xp, tmp_path):
    (response, fitter), table = EVERY[model], make_table(awkward)
    options = {"weights": "w"} if awkward else {}
    check(fitter, f"{response} ~ x + log(z) + g", on_backend(table, xp), table, options, tmp_path)


@pytest.mark.parametrize(
    ("model", "kind"),
    [*product(MODELS, ["pandas", "list", "csv", "glob"]), *product(FURTHER, ["glob"])],
)
def test_host_data_sent_to_a_device(model, kind, tmp_path, cupy_backend):
    (response, fitter), table = EVERY[model], make_table(awkward=True)
    formula, data = f"{response} ~ x + log(z) + g", INPUTS[kind](table, tmp_path)
    device = f"cuda:{cupy_backend.place.device.id}"
    check(fitter, formula, data, table, {"weights": "w"}, tmp_path, device=device)


def check(fitter, formula, data, table, options, tmp_path, device=None):
    expected = fitter(formula, table.dropna().query("w > 0"), **options)
    fit = fitter(formula, data, device=device, **options)
    fit.save(tmp_path / "fit.gpureg")
    loaded = gr.load(tmp_path / "fit.gpureg")
    assert str(loaded.summary()) == str(fit.summary())
    assert fit.names == expected.names
    for member in filter(partial(hasattr, expected), ("coef", "se", "cv_mean")):
        found = to_host(getattr(fit, member))
        assert_close(found, getattr(expected, member), 1e-8, 1e-12)
        assert_close(getattr(loaded, member), found, 1e-14)
    if hasattr(fit, "predict"):
        assert_close(to_host(loaded.predict(data)), expected.predict(table), 1e-8, 1e-12)
