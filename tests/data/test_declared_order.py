"""A categorical keeps its order through a container, or is known to have lost it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions

TEXT, NUMBERS = ["control", "case"], [2, 1]


def cases(levels):
    """The odds of the second level are 1/3 where x is 0, and 3 where it is 1."""
    codes = [0, 0, 0, 1, 0, 1, 1, 1]
    return pd.DataFrame(
        {"x": np.repeat([0.0, 1.0], 4), "s": pd.Categorical.from_codes(codes, levels)}
    )


def saved(table, **options):
    table.to_parquet("rows.parquet", **options)
    return "rows.parquet"


def bare(table):
    return pa.table({"x": table.x, "s": table.s})


def bare_file(table):
    pq.write_table(bare(table), "rows.parquet")
    return "rows.parquet"


def opposed(table):
    return [table, table.assign(s=table.s.cat.reorder_categories(table.s.cat.categories[::-1]))]


LOST = {
    "numbers in Parquet": (NUMBERS, lambda t: ("s ~ x", saved(t))),
    "numbers read back": (NUMBERS, lambda t: ("s ~ x", pq.read_table(saved(t)))),
    "Arrow in pandas": (
        TEXT,
        lambda t: ("s ~ x", pd.read_parquet(saved(t), dtype_backend="pyarrow")),
    ),
    "bare table": (TEXT, lambda t: ("s ~ x", bare(t))),
    "bare file": (TEXT, lambda t: ("s ~ x", bare_file(t))),
    "one column": (TEXT, lambda t: (t.x.to_numpy(), pa.table(t)["s"])),
    "partition key": (TEXT, lambda t: ("s ~ x", saved(t, partition_cols=["s"]))),
    "dataset": (
        TEXT,
        lambda t: ("s ~ x", ds.dataset(saved(t, partition_cols=["s"]), partitioning="hive")),
    ),
    "opposed frames": (TEXT, lambda t: ("s ~ x", opposed(t))),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("levels", "arguments"), LOST.values(), ids=LOST)
def test_a_response_whose_order_is_lost(levels, arguments):
    given = arguments(cases(levels))
    with pytest.raises(gr.DataError, match="event="):
        gr.logit(*given)
    assert_close(gr.logit(*given, event=levels[1]).coef, np.log([1 / 3, 9]), 1e-9)


@pytest.mark.parametrize(
    ("levels", "container"),
    [
        (TEXT, saved),
        (TEXT, pa.table),
        (TEXT, lambda t: [t, t]),
        (["a", "b"], bare),
        (["a", "b"], lambda t: pl.from_pandas(t[::-1])),
    ],
)
def test_a_response_whose_order_is_known(levels, container):
    data = container(cases(levels))
    design = open_design("s ~ x", data, RowOptions(labelled=True)).provisional
    assert not design.response_levels.is_order_unknown
    assert_close(gr.logit("s ~ x", data).coef, np.log([1 / 3, 9]), 1e-9)


def test_a_categorical_partition_key_is_a_factor():
    table = pd.DataFrame({"y": [1.0, 3, 8, 10, 4, 6], "k": pd.Categorical([4, 4, 6, 6, 8, 8])})
    fit = gr.ols("y ~ k", saved(table, partition_cols=["k"]))
    assert fit.names == ["Intercept", "k[T.6]", "k[T.8]"]
    assert_close(fit.coef, [2, 7, 3], 1e-13)
