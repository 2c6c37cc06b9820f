"""Every model on every kind of input, with gaps, weights and awkward columns, saved and loaded.

Each must give the answer of the complete, weighted rows in one pandas frame.
"""

from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close

import gpureg as gr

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
    if (model, kind) == ("many", "dask"):
        with pytest.raises(gr.DataError, match="in memory"):
            fitter(formula, data, **options)
        return
    complete = table.dropna().query("w > 0")
    fit, expected = fitter(formula, data, **options), fitter(formula, complete, **options)
    fit.save(tmp_path / "fit.gpureg")
    loaded = gr.load(tmp_path / "fit.gpureg")
    assert str(loaded.summary()) == str(fit.summary())
    assert fit.names == expected.names
    for member in filter(partial(hasattr, expected), ("coef", "se", "cv_mean")):
        assert_close(getattr(fit, member), getattr(expected, member), 1e-8, 1e-12)
        assert_close(getattr(loaded, member), getattr(fit, member), 1e-14)
    if hasattr(fit, "predict"):
        assert_close(np.asarray(loaded.predict(data)), expected.predict(table), 1e-8, 1e-12)
