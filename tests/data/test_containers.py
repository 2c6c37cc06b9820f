"""The same values give the same fit in any container, and a clear error where they cannot."""

import collections
import uuid
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import duckdb
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest
import xarray as xr
from helpers import assert_close

import gpureg as gr
from gpureg.data.tables import query_inputs

N = 24
X, NOISE = np.random.default_rng(3).normal(size=(2, N))
Y, COUNTS = X + NOISE, np.arange(N) % 4 + 1
TABLE, COLUMN = pd.DataFrame({"x": X, "y": Y}), pd.DataFrame({"x": COUNTS})

CONTAINERS = {
    "deque": lambda: collections.deque(COUNTS.tolist()),
    "decimals": lambda: list(map(Decimal, COUNTS.tolist())),
    "index": lambda: pd.Index(COUNTS),
    "nullable array": lambda: pd.array(COUNTS.tolist()),
    "Arrow array": lambda: pa.array(COUNTS),
    "run ends": lambda: pc.run_end_encode(pa.array(COUNTS)),
    "reader": lambda: pa.table(COLUMN).to_reader(5),
    "dataset": lambda: ds.dataset(pa.table(COLUMN)),
    "scanner": lambda: ds.dataset(pa.table(COLUMN)).scanner(),
    "DuckDB": lambda: duckdb.from_df(COLUMN),
    "lazy polars": lambda: pl.from_pandas(COLUMN).lazy(),
    "narwhals": lambda: nw.from_native(pl.from_pandas(COLUMN).lazy()),
    "DataArray": lambda: xr.DataArray(COUNTS),
    "Dataset": lambda: xr.Dataset({"x": ("row", COUNTS)}),
    "chunked DataArray": lambda: xr.DataArray(COUNTS).chunk(7),
    "Dask series": lambda: dd.from_pandas(COLUMN.astype("Int64"), 3).x,
}
ROLES = {
    "X": lambda value: gr.ols(value, Y).se,
    "y": lambda value: gr.ols(X, value).se,
    "y beside Dask": lambda value: gr.ols(da.from_array(X, 7), value).se,
    "weights": lambda value: gr.ols(TABLE[["x"]], Y, weights=value).se,
    "offset of a list": lambda value: gr.ols("y ~ x", [TABLE[:9], TABLE[9:]], offset=value).se,
    "later cluster": lambda value: gr.ols("y ~ x", TABLE).with_cov(cluster=value).se,
    "by": lambda value: gr.ols_by(X, Y, by=value).se,
    "column": lambda value: gr.ols("y ~ C(g)", {"y": Y, "g": value}).se,
    "counts": lambda value: gr.glm(X, value, family="poisson").se,
    "new": lambda value: np.asarray(gr.ols(X, Y).predict(value)),
    "update": lambda value: gr.Accumulator().update(value, Y).fit().se,
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_a_column_in_every_role(container):
    for role in ROLES.values():
        assert_close(role(container()), role(COUNTS), 1e-10)


NOT_COLUMNS = {
    "iterator": lambda: iter(COUNTS),
    "set": lambda: set(X),
    "ragged": lambda: [[1]] * (N - 1) + [[1, 2]],
    "pairs": lambda: pd.MultiIndex.from_arrays([COUNTS, COUNTS]),
    "cube": lambda: xr.DataArray(np.ones((N, 2, 2))),
    "surrogates": lambda: [chr(0xD800 + k) for k in COUNTS],
    "attoseconds": lambda: COUNTS.astype("M8[as]"),
    "failing polars query": lambda: pl.LazyFrame({"x": ["a"] * N}).cast(pl.Int8),
    "failing DuckDB query": lambda: duckdb.sql("SELECT ('a' || range)::INT AS x FROM range(24)"),
}


@pytest.mark.parametrize("value", NOT_COLUMNS.values(), ids=NOT_COLUMNS)
def test_what_is_no_column_is_refused_in_every_role(value):
    for role in ROLES.values():
        with pytest.raises(gr.DataError):
            role(value())


def test_delayed_and_single_values():
    expected = gr.ols(X, Y, weights=2, offset=COUNTS).se
    for two in np.array(2), xr.DataArray(2), da.ones(2).sum():
        for predictors in X, TABLE[["x"]], da.from_array(X, 7):
            fit = gr.ols(predictors, dask.delayed(Y), weights=two, offset=COUNTS)
            assert_close(fit.se, expected, 1e-10)


def test_identifiers_as_clusters():
    labels = [uuid.UUID(int=k) for k in COUNTS.tolist()]
    assert_close(gr.ols(X, Y, cluster=labels).se, gr.ols(X, Y, cluster=COUNTS).se, 1e-12)


@pytest.mark.parametrize("name", ['a"; DROP TABLE t; --', "^a.*$", "*", ".a", "a.b"])
def test_a_column_name_is_never_read_as_a_query(name):
    table = pa.table({name: X, "y": Y, "ab": COUNTS})
    for data in duckdb.from_arrow(table), pl.from_arrow(table).lazy(), ds.dataset(table):
        assert_close(gr.ols(f"y ~ `{name}`", data).coef, gr.ols(X, Y).coef, 1e-12)


def test_a_dataset_of_files_streams(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(query_inputs, "_BATCH_CELLS", 1)
    table = pd.DataFrame({"x": rng.normal(size=6000), "y": rng.normal(size=6000)})
    table = table.assign(k=pd.Categorical(np.arange(6000) % 3), g=np.repeat(list("abc"), 2000))
    table.to_parquet(tmp_path, partition_cols=["g"], index=False, row_group_size=300)
    dataset = ds.dataset(tmp_path, partitioning="hive")
    fit, expected = (gr.ols("y ~ .", data, cov="HAC") for data in (dataset, table))
    assert str(fit) == str(expected)
    assert_close(fit.residuals, expected.residuals, 0, 1e-10)
    with pytest.raises(gr.DataError, match="no rows"):
        gr.ols("y ~ x", dataset.filter(pc.field("x") > 99))
    next(tmp_path.glob("g=b/*")).write_bytes(b"damaged")
    with pytest.raises(gr.DataError, match="Cannot read"):
        gr.ols("y ~ x", dataset)


def test_a_grid_has_a_row_for_each_point(rng):
    data = xr.Dataset(
        {
            "y": (("time", "site"), rng.normal(size=(5, 5))),
            "x": (("site", "time"), rng.normal(size=(5, 5))),
            "height": ("site", rng.uniform(1, 2, 5)),
        },
        coords={"time": np.arange(5.0) ** 2, "site": list("abcde")},
    )
    table = data.to_dataframe().reset_index()
    expected = gr.ols("y ~ x + time", table, weights="height", cluster="site")
    data["unused"] = ("band", [1, 2, 3])
    for weights in "height", data.height:
        fit = gr.ols("y ~ x + time", data, weights=weights, cluster="site")
        assert_close(fit.se, expected.se, 1e-10)
        assert_close(fit.predict(data), expected.fitted, 0, 1e-12)
    fit = gr.ols(data[["x", "height"]], data.y)
    assert str(fit) == str(gr.ols("y ~ x + height", table))


def test_parts_that_share_a_large_dictionary(rng):
    n = 6000
    table = pd.DataFrame({"x": rng.normal(size=n), "y": rng.normal(size=n), "g": np.arange(n) // 2})
    expected, text = gr.ols("y ~ x", table, cluster="g").se, table.astype({"g": str})
    batches = pa.table({**text, "g": pa.array(text.g).dictionary_encode()}).to_batches(501)
    declared = text.astype({"g": "category"})
    for parts in batches, [declared[at : at + 501] for at in range(0, n, 501)]:
        assert_close(gr.ols("y ~ x", parts, cluster="g").se, expected, 1e-10)
