"""A label is the same in every part, file and type, and a declared order is kept."""

import datetime
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import xarray as xr
from helpers import assert_close

import gpureg as gr
from gpureg.data.tables.levels import merged_order

N = 90
CODES = np.arange(N) % 6
DAY = datetime.datetime(2024, 2, 27)


@pytest.fixture
def table(rng):
    x = rng.normal(size=N)
    return pd.DataFrame({"x": x, "y": x + np.sin(CODES) + rng.normal(size=N)})


def days(k):
    return DAY + datetime.timedelta(k)


# For each kind of label, the ways in which a part may hold label k. Text goes to a CSV file.
SPELLINGS = {
    "whole": [int, float, str, "{}.0".format, "0{}".format, "{:e}".format, Decimal, np.uint8],
    "fraction": [
        lambda k: k / 10,
        lambda k: np.float32(k / 10),
        lambda k: f"{k / 10}",
        lambda k: f"{k / 10:.2f}",
        lambda k: Decimal(k) / 10,
    ],
    "truth": [
        lambda k: k > 2,
        lambda k: str(k > 2),
        lambda k: str(k > 2).lower(),
        lambda k: str(k > 2).upper(),
    ],
    "date": [
        days,
        lambda k: days(k).date(),
        lambda k: days(k).isoformat(),
        lambda k: str(days(k).date()),
        lambda k: days(k).replace(tzinfo=datetime.UTC),
    ],
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", SPELLINGS)
def test_any_spellings_in_any_files(kind, seed, table, tmp_path):
    rng, ways = np.random.default_rng(seed), SPELLINGS[kind]
    rows = gr.Accumulator("y ~ x + C(g)")
    for number, way in enumerate(rng.choice(len(ways), 3, replace=False)):
        own = slice(30 * number, 30 * number + 30)
        part = table[own].assign(g=[ways[way](k) for k in CODES[own].tolist()])
        suffix = "csv" if isinstance(part.g.iloc[0], str) else "parquet"
        getattr(part, f"to_{suffix}")(path := tmp_path / f"{number}.{suffix}", index=False)
        rows = pickle.loads(pickle.dumps(rows.update(path)))
    whole = table.assign(g=CODES > 2 if kind == "truth" else CODES)
    expected = gr.ols("y ~ x + C(g)", whole)
    for fit in gr.ols("y ~ x + C(g)", tmp_path), rows.fit():
        assert_close([fit.coef, fit.se], [expected.coef, expected.se], 1e-10)
        assert_close(fit.predict(tmp_path), expected.fitted, 0, 1e-10)
    clustered = gr.ols("y ~ x", tmp_path, cluster="g")
    assert_close(clustered.se, gr.ols("y ~ x", whole, cluster="g").se, 1e-10)
    assert_close(
        gr.ols_by("y ~ x", tmp_path, by="g").coef, gr.ols_by("y ~ x", whole, by="g").coef, 1e-10
    )


def test_names_do_not_depend_on_the_order_of_parts(table):
    kinds = [CODES, CODES * 1.0, CODES.astype(str)]
    parts = [table.assign(g=each)[at::3] for at, each in enumerate(kinds)]
    expected = gr.ols("y ~ C(g)", table.assign(g=CODES))
    for order in itertools.permutations(parts):
        assert gr.ols("y ~ C(g)", list(order)).names == expected.names


def test_numbers_in_one_part_and_words_in_another(table):
    labels = np.array(["1", "2", "10", "1", "2", "other"])[CODES]
    whole = table.assign(g=labels).sort_values("g")
    parts = [whole[:20].astype({"g": int}), whole[20:]]
    assert str(gr.ols("y ~ C(g)", parts)) == str(gr.ols("y ~ C(g)", whole))


def test_codes_that_one_file_tells_apart_stay_apart(table, tmp_path):
    table.assign(g=np.array(["1.1", "1.10", "1.2"])[CODES % 3]).to_csv(tmp_path / "b.csv")
    table.assign(g="1.10").to_csv(tmp_path / "a.csv")
    assert gr.ols("y ~ C(g)", tmp_path).names[1:] == ["C(g)[T.1.10]", "C(g)[T.1.2]"]
    rows = gr.Accumulator("y ~ C(g)").update(tmp_path / "a.csv")
    with pytest.raises(gr.DataError, match="was read as a number"):
        rows.update(tmp_path / "b.csv")
    # Text in a frame was declared to be text.
    assert gr.ols("y ~ C(g)", [table.assign(g="0.5"), table.assign(g="0.50")]).rank == 2


@pytest.mark.parametrize("values", [list("abcabc"), [1, 2, 3, 1, 2, 3]])
def test_an_arrow_dictionary_that_repeats_a_value(values, table):
    def encoded(codes, values):
        return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int8()), values)

    expected = gr.ols("y ~ x", table, cluster=CODES % 3).se
    pieces = [encoded(CODES[:40], values), encoded(CODES[40:] + 1, [None, *values])]
    for labels in encoded(CODES, values), pa.chunked_array(pieces):
        assert_close(gr.ols("y ~ x", table, cluster=labels).se, expected, 1e-12)


SIZES = ["small", "medium", "large"]
SIZE = pd.Categorical.from_codes(CODES % 3, SIZES)


def with_enum(table):
    relation = duckdb.from_df(table.astype({"g": str}))
    return relation.project("x, y, g::ENUM('small', 'medium', 'large') AS g")


def in_parquet(table, folder):
    table.to_parquet(folder / "rows.parquet")
    return ds.dataset(folder)


DECLARED = {
    "Categorical": lambda t, _: {"y": t.y, "x": t.x, "g": t.g.array},
    "CategoricalIndex": lambda t, _: {"y": t.y, "x": t.x, "g": pd.Index(t.g)},
    "Arrow table": lambda t, _: pa.Table.from_pandas(t),
    "Arrow batch": lambda t, _: pa.RecordBatch.from_pandas(t),
    "Arrow reader": lambda t, _: pa.Table.from_pandas(t).to_reader(7),
    "Arrow dataset": in_parquet,
    "Arrow array": lambda t, _: {"y": t.y, "x": t.x, "g": pa.array(t.g.cat.as_ordered())},
    "polars": lambda t, _: pl.from_pandas(t).lazy().cast({"g": pl.Enum(SIZES)}),
    "DuckDB": lambda t, _: with_enum(t),
    "xarray": lambda t, _: xr.Dataset.from_dataframe(t),
    "Dask": lambda t, _: dd.from_pandas(t, 3),
    "parts with only some levels": lambda t, _: [
        t[t.g == "small"].assign(g=lambda part: part.g.cat.set_categories(SIZES[:2])),
        t[t.g != "small"].assign(g=lambda part: part.g.cat.set_categories(SIZES[1:])),
    ],
    "parts of which one is plain text": lambda t, _: [t[:9].astype({"g": str}), t[9:]],
}


@pytest.mark.parametrize("container", DECLARED.values(), ids=DECLARED)
def test_a_declared_order_survives_and_an_index_is_no_predictor(container, table, tmp_path):
    table = table.assign(g=SIZE).set_axis(pd.Index(np.arange(N) ** 2, name="id"))
    fit, expected = gr.ols("y ~ .", container(table, tmp_path)), gr.ols("y ~ .", table)
    assert fit.names == ["Intercept", "x", "g[T.medium]", "g[T.large]"]
    assert_close(fit.coef, expected.coef, 1e-10)


def test_a_declared_column_by_itself(table):
    numbered = pd.Categorical.from_codes(CODES % 3, [8, 4, 6])
    for X in numbered, pd.Index(numbered), pa.array(numbered.as_ordered()):
        fit = gr.ols(X, table.y.to_numpy())
        assert fit.names == ["Intercept", "x1[T.4]", "x1[T.6]"]
        assert_close(fit.predict(X), fit.fitted, 1e-12)
    assert list(gr.ols_by(table.x, table.y, by=SIZE).keys) == SIZES
    lazy = dd.from_pandas(table, 4)
    assert list(gr.ols_by("y ~ x", lazy, by=pa.array(SIZE.as_ordered())).keys) == SIZES
    indexed = table.set_axis(np.arange(N) ** 2)
    X, y = (pa.Table.from_pandas(indexed[[name]]) for name in "xy")
    assert gr.ols(X, y).names == ["Intercept", "x"]
    assert list(gr.ols_many(X, y).keys) == ["y"]


@pytest.mark.parametrize(
    "column",
    [
        pd.cut(CODES, [-1, 1, 3, 9]),
        pd.Categorical(list(map(days, CODES.tolist()))),
        pd.Categorical(pd.period_range("2024-01", periods=6, freq="M")[CODES]),
    ],
)
def test_categories_have_the_same_names_through_arrow(column, table):
    # PyArrow 18 converts periods, but not a categorical of them.
    coded = pa.DictionaryArray.from_arrays(column.codes, pa.array(column.categories.array))
    rows = pa.Table.from_pandas(table[["y"]].assign(g=pd.Categorical(column.codes)))
    rows = rows.set_column(1, "g", coded)
    assert gr.ols("y ~ g", rows).names == gr.ols("y ~ g", table.assign(g=column)).names


def test_orders_merge_without_breaking_any(rng):
    for _ in range(30):
        whole = rng.permutation(8).tolist()
        orders = [tuple(x for x in whole if rng.random() < 0.6) for _ in range(3)]
        merged = merged_order(orders)
        assert merged == merged_order(orders[::-1])
        for order in orders:
            assert tuple(x for x in merged if x in order) == order
    assert merged_order([("b", "a"), ("a", "b")]) == ("a", "b")


@pytest.mark.parametrize("reason", ["missing", "weight"])
@pytest.mark.parametrize("stray", ["n/a", "2,5", "two"])
def test_stray_text_in_a_row_that_is_left_out(stray, reason, table):
    table = table.assign(rooms=[stray, *CODES[1:].astype(str)], w=1.0)
    table.loc[0, "y" if reason == "missing" else "w"] = np.nan if reason == "missing" else 0
    for data in table, [table[:1], table[1:]], dd.from_pandas(table, 3):
        with pytest.raises(gr.DataError, match=f"'rooms' holds numbers.*{stray}"):
            gr.ols("y ~ rooms", data, weights="w")
    with pytest.raises(gr.DataError, match="'rooms' holds numbers"):
        gr.Accumulator("y ~ rooms").update(table, weights="w")
    assert gr.ols("y ~ C(rooms)", table, weights="w").rank == 6


def test_an_accumulator_shared_by_threads(rng):
    n = 4000
    table = pd.DataFrame({"x": rng.normal(size=n), "y": rng.normal(size=n), "w": 1.0})
    table["g"] = np.array(list("abcdefgh"))[np.arange(n) // 500]
    table.loc[:99, "w"], rows = 0.0, gr.Accumulator("y ~ x + g")

    def take(start):
        part = table[start : start + 50]
        if start % 200:
            return rows.update(part, weights="w")
        return rows.merge(gr.Accumulator("y ~ x + g").update(part, weights="w"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(take, range(0, n, 50)))
    assert str(rows.fit()) == str(gr.ols("y ~ x + g", table, weights="w"))


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ C(g)", None])
@pytest.mark.parametrize("weights", [[-1.0, -2.0], [0.0, -1.0], -1, [-np.inf, 0]])
def test_an_update_without_a_positive_weight_is_still_checked(weights, formula, table):
    part = table.assign(g=CODES)[:2]
    with pytest.raises(gr.DataError, match=r"weights has an? (negative|infinite)"):
        gr.Accumulator(formula).update(*[part] if formula else [part.x, part.y], weights=weights)


def test_an_accumulator_counts_its_dropped_rows(table):
    table.loc[[3, 50], "x"] = np.nan
    fit = gr.Accumulator("y ~ x").update(table[:40]).update(table[40:]).fit()
    assert str(fit) == str(gr.ols("y ~ x", table))


def test_levels_of_any_type_can_be_declared(table):
    dates = [days(k).date() for k in CODES.tolist()]
    rows = gr.Accumulator("y ~ g", {"g": dates[5::-1]}).update(table.assign(g=dates))
    assert pickle.loads(pickle.dumps(rows)).fit().names[1] == "g[T.2024-03-02]"
    for levels in {"g": "ab"}, {"g": {"a", "b"}}, {"g": ["a", "a"]}, ["a", "b"], {"g": 3}:
        with pytest.raises(gr.DataError, match="levels"):
            gr.Accumulator("y ~ g", levels)


def test_chunks_that_each_declare_some_of_the_levels(rng):
    levels, rows, parts = list("qwertyu"), gr.Accumulator("y ~ g"), []
    for _ in range(40):
        own = [level for level in levels if rng.random() < 0.6] or levels
        g = pd.Categorical(rng.choice(own, 20), own)
        parts.append(pd.DataFrame({"y": rng.normal(size=20), "g": g}))
        rows = pickle.loads(pickle.dumps(rows.update(parts[-1])))
    whole = pd.concat(parts).astype({"g": pd.CategoricalDtype(levels)})
    assert str(rows.fit()) == str(gr.ols("y ~ g", parts)) == str(gr.ols("y ~ g", whole))
