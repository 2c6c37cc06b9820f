"""Rows stay paired, however lazily they are computed and in whatever order they come."""

import dask
import dask.array as da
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

UNPAIRED = "cannot be matched"


@pytest.fixture
def table(rng):
    n = 900
    table = pd.DataFrame(
        {"k": np.arange(n), "x": rng.normal(size=n), "w": rng.uniform(1, 2, n)}
    ).assign(firm=rng.integers(0, 25, n), fold=np.arange(n) % 4)
    table["y"] = 3 * table.x + np.cos(table.firm) + rng.normal(size=n)
    return table.assign(hit=table.y > rng.logistic(size=n))


def shuffled_afresh(part):
    return part.sample(frac=1, ignore_index=True)


def merged(frame, **options):
    firms = dd.from_pandas(pd.DataFrame({"firm": range(25), "size": range(25)}), 3)
    return frame.merge(firms, on="firm", broadcast=False, **options)


REORDERED = {
    "merge": merged,
    "merge on disk": lambda frame: merged(frame, shuffle_method="disk"),
    "shuffle": lambda frame: frame.shuffle("firm", ignore_index=True),
    "distinct": lambda frame: frame.drop_duplicates("k", split_out=3, ignore_index=True),
    "sort with ties": lambda frame: frame.sort_values("fold", ignore_index=True),
}


def check_together(take, table, one=None):
    """`take` gives some columns of one lazy table, and `one` a single column."""
    one = one or (lambda name: take([name]))
    names = {"weights": "w", "offset": "fold", "cluster": "firm"}
    fit = gr.ols(take(["x"]), one("y"), **{key: one(name) for key, name in names.items()})
    expected = gr.ols("y ~ x", table, **names)
    assert_close([fit.coef, fit.se], [expected.coef, expected.se], 1e-10)
    assert_close(fit.with_cov("HC3").se, expected.with_cov("HC3").se, 1e-10)
    fit = gr.ols("y ~ x", {"y": one("y"), "x": one("x")}, weights=one("w"))
    assert_close(fit.se, gr.ols("y ~ x", table, weights="w").se, 1e-10)
    assert_close(gr.logit(take(["x"]), one("hit")).se, gr.logit("hit ~ x", table).se, 1e-8)
    fit = gr.ols_by(take(["x"]), one("y"), by=one("fold"))
    assert_close(fit.coef, gr.ols_by("y ~ x", table, by="fold").coef, 1e-10)


@pytest.mark.parametrize("reorder", REORDERED.values(), ids=REORDERED)
def test_columns_of_a_reordered_dask_frame(reorder, table):
    frame = reorder(dd.from_pandas(table, 5))
    check_together(frame.__getitem__, table, frame.__getitem__)
    fit = gr.ols(frame[["x"]], frame.y)
    expected = gr.ols("y ~ x", table, cluster="firm")
    assert_close(fit.with_cov(cluster=frame.firm).se, expected.se, 1e-10)
    assert np.array_equal(fit.residuals.compute(), fit.residuals.compute())
    fit = gr.ridge(frame[["x"]], frame.y, cv=frame.fold)
    assert_close(fit.cv_mean, gr.ridge("y ~ x", table, cv="fold").cv_mean, 1e-10)


def test_a_step_that_draws_its_order_runs_once_in_a_pass(table):
    expected = gr.ols("y ~ x", table).coef
    frame = dd.from_pandas(table, 4).map_partitions(shuffled_afresh)
    assert_close(gr.ols(frame[["x"]], frame.y).coef, expected, 1e-10)
    assert_close(gr.ols("y ~ x", {"x": frame.x, "y": frame.y}).coef, expected, 1e-10)
    both = da.from_array(table[["x", "y"]].to_numpy(), (200, 2))
    both = both.map_blocks(lambda rows: np.random.default_rng().permutation(rows), dtype=float)
    assert_close(gr.ols(both[:, :1], both[:, 1]).coef, expected, 1e-10)


def test_arrays_from_a_shuffled_dask_frame(table):
    frame = merged(dd.from_pandas(table, 5))
    both = frame[["x", "y"]].to_dask_array(lengths=True)
    fit = gr.ols(both[:, :1], both[:, 1], cov="HC1")
    assert_close(fit.se, gr.ols("y ~ x", table, cov="HC1").se, 1e-10)
    for X, y in [
        (frame[["x"]].to_dask_array(lengths=True), frame.y.to_dask_array(lengths=True)),
        (frame[["x"]], frame.y.to_dask_array(lengths=True)),
        (frame[["x"]], frame.y.compute()),
        (frame[["x"]].compute(), frame.y),
    ]:
        with pytest.raises(gr.DataError, match=UNPAIRED):
            gr.ols(X, y)
    with pytest.raises(gr.DataError, match=UNPAIRED):
        gr.ols("y ~ x", [frame], weights=table.w.to_numpy())
    frame = frame.persist()
    assert_close(gr.ols(frame[["x"]], frame.y.compute()).coef, fit.coef, 1e-10)


@pytest.mark.parametrize("n_files", [1, 3, 9])
def test_dask_reading_few_of_many_columns(n_files, table, tmp_path):
    dd.from_pandas(table, n_files).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    check_together(frame.__getitem__, table, frame.__getitem__)
    expected = gr.ols("y ~ x + w + C(fold)", table, weights=table.w.to_numpy())
    fit = gr.ols("y ~ x + w + C(fold)", frame, weights=table.w.to_numpy())
    assert_close(fit.residuals.compute(), expected.residuals, 0, 1e-10)
    assert_close(fit.predict(frame).compute(), expected.fitted, 0, 1e-10)
    for X, y in (frame.x, frame.y), (frame[["x"]].values, frame.y), (frame[["x"]], frame.y.values):
        fit = gr.ols(X, y)
        assert_close(fit.predict(X).compute(), gr.ols("y ~ x", table).fitted, 0, 1e-10)


def test_a_dask_frame_whose_length_varies(table):
    sizes = iter(range(100, 200))
    frame = dd.from_pandas(table, 1).map_partitions(lambda p: p[: next(sizes)], meta=table[:0])
    with dask.config.set(scheduler="sync"), pytest.raises(gr.DataError, match="has changed"):
        gr.ols("y ~ x", frame)


QUERIES = {
    "plain": lambda rows: rows.filter(pl.col("k") >= 0),
    "grouped": lambda rows: rows.group_by("k").agg(pl.all().first()),
    "distinct": lambda rows: rows.unique("k"),
    "joined": lambda rows: rows.join(pl.LazyFrame({"firm": range(25)}), on="firm"),
    "sorted": lambda rows: rows.unique("k").sort("x"),
    "distinct values": lambda rows: rows.select(s=pl.struct(pl.all()).unique()).unnest("s"),
}


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_columns_of_a_lazy_polars_frame(query, table):
    lazy = query(pl.from_pandas(table).lazy())
    check_together(lazy.select, table)
    fit, expected = gr.ols("y ~ x", lazy), gr.ols("y ~ x", table, cluster="firm")
    assert_close(fit.with_cov(cluster="firm").se, expected.se, 1e-10)
    many = gr.ols_many("y + w ~ x", table).coef
    assert_close(gr.ols_many("y + w ~ x", lazy).coef, many, 1e-10)
    assert_close(gr.ols_many(lazy.select("x"), lazy.select("y", "w")).coef, many, 1e-10)


THROUGH_PYTHON = {
    "Arrow dataset": lambda table: pl.scan_pyarrow_dataset(ds.dataset(pa.table(table))),
    "function": lambda table: pl.from_pandas(table).lazy().map_batches(lambda rows: rows),
}


@pytest.mark.parametrize("source", THROUGH_PYTHON.values(), ids=THROUGH_PYTHON)
@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_steps_that_polars_may_run_twice_are_paired_or_refused(source, query, table):
    lazy, expected = query(source(table)), gr.ols("y ~ x", table).coef
    assert_close(gr.ols("y ~ x", lazy).coef, expected, 1e-10)
    try:
        found = gr.ols(lazy.select("x"), lazy.select("y")).coef
    except gr.DataError as error:
        assert UNPAIRED in str(error) and query is not QUERIES["plain"]
    else:
        assert_close(found, expected, 1e-10)


def test_polars_frames_that_cannot_be_run_in_one_order(table):
    rows = pl.from_pandas(table).lazy()
    distinct, drawn = rows.unique("k"), rows.filter(pl.int_range(pl.len()).shuffle() < 500)
    for X, y in [
        (rows.group_by("k").agg(pl.col("x").sum()), rows.group_by("k").agg(pl.col("y").sum())),
        (drawn.select("x"), drawn.select("y")),
        (distinct.select("x"), distinct.collect()["y"]),
        (table.x.to_numpy(), distinct.select("y")),
        (distinct.sort("fold").select("x"), distinct.sort("fold").collect()["y"]),
    ]:
        with pytest.raises(gr.DataError, match=UNPAIRED):
            gr.ols(X, y)
    with pytest.raises(gr.DataError, match=UNPAIRED):
        gr.ols("y ~ x", distinct).with_cov(cluster=distinct.select("firm"))
    for ordered in rows.reverse().sort("k"), rows.unique("k", maintain_order=True):
        assert_close(gr.ols(ordered.select("x"), table.y).coef, gr.ols("y ~ x", table).coef, 1e-10)


def test_distinct_values_of_a_polars_expression(table):
    rows, pair = pl.from_pandas(table).lazy(), pl.struct("x", "y").alias("s")
    for values in pair.unique(), pair.mode(), pair.value_counts().struct.field("s"):
        query = rows.select(values).unnest("s")
        with pytest.raises(gr.DataError, match=UNPAIRED):
            gr.ols(query.select("x"), query.collect()["y"])
    x = pl.col("x")
    for kept in x.unique(maintain_order=True), x.fill_null(x.mode().first()):
        assert_close(gr.ols(rows.select(kept), table.y).coef, gr.ols("y ~ x", table).coef, 1e-10)


def test_duckdb_relations(table):
    connection = duckdb.connect()
    rows = connection.from_df(table)
    check_together(lambda names: rows.select(*names), table)
    grouped = rows.aggregate("k, first(firm) AS firm, avg(x) AS x, avg(y) AS y")
    fit, expected = gr.ols("y ~ x", grouped), gr.ols("y ~ x", table, cluster="firm")
    assert_close(fit.with_cov(cluster="firm").se, expected.se, 1e-10)
    joined = rows.join(connection.sql("SELECT range AS firm FROM range(25)"), "firm")
    for relation in grouped, joined, rows.distinct(), grouped.order("firm"), rows.order("random()"):
        for y in relation.select("y"), table.y:
            with pytest.raises(gr.DataError, match=UNPAIRED):
                gr.ols(relation.select("x"), y)


def test_xarrays_must_have_the_same_coordinates(table):
    data = xr.Dataset.from_dataframe(table)
    for X in data.x, data[["x"]], {"x": data.x}:
        assert_close(gr.ols(X, data.y).coef, gr.ols("y ~ x", table).coef, 1e-10)
        with pytest.raises(gr.DataError, match="coordinates"):
            gr.ols(X, data.y[::-1])


@pytest.mark.filterwarnings("ignore:The inplace")
@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.query("k > 800", inplace=True),
        lambda table: table.loc.__setitem__(5000, table.loc[0]),
        lambda table: table.pop("x"),
        lambda table: table.insert(0, "x", 1.0, allow_duplicates=True),
    ],
)
def test_a_frame_that_is_changed_in_place(change, table):
    labels, other = table.firm.to_numpy(), table.copy()
    fits = gr.ols("y ~ x", table), gr.ols("y ~ x", [table, other])
    change(table)
    for fit, cluster in zip(fits, (labels, "firm"), strict=True):
        with pytest.raises(gr.DataError, match="has changed"):
            fit.with_cov(cluster=cluster)


@pytest.mark.parametrize("sort", ["set_index", "sort_values"])
def test_a_dask_sort_with_ties(sort, table):
    frame = getattr(dd.from_pandas(table, 4), sort)("fold")
    with pytest.raises(gr.DataError, match=UNPAIRED):
        gr.ols(frame[["x"]], frame.y.compute())
    expected, kept = gr.ols("y ~ x", table).coef, frame.persist()
    assert_close(gr.ols(frame[["x"]], frame.y).coef, expected, 1e-10)
    assert_close(gr.ols(kept[["x"]], kept.y.compute()).coef, expected, 1e-10)


def test_xarrays_beside_pandas(table):
    data, mixed = xr.Dataset.from_dataframe(table), table.sample(frac=1, random_state=0)
    for fit in (
        lambda rows: gr.ols(data.x, rows.y),
        lambda rows: gr.ols(data[["x"]], rows.y),
        lambda rows: gr.ols(rows[["x"]], data.y),
        lambda rows: gr.ols(rows.x, data.y),
        lambda rows: gr.ols("y ~ x", {"x": data.x, "y": rows.y}),
        lambda rows: gr.ols("y ~ x", [rows[:9], rows[9:]], weights=data.w * 0 + 1),
    ):
        assert_close(fit(table).coef, gr.ols("y ~ x", table).coef, 1e-10)
        with pytest.raises(gr.DataError, match="coordinates"):
            fit(mixed)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, xr.Dataset.from_dataframe])
def test_a_column_that_is_replaced_after_the_fit(kind, table):
    expected, data = gr.ols("y ~ x", table, cluster="fold"), kind(table.copy())
    fit = gr.ols("y ~ x", data)
    data["firm"] = data["fold"]
    assert_close(fit.with_cov(cluster="firm").se, expected.se, 1e-12)
    del data["firm"]
    with pytest.raises(gr.DataError, match="has changed"):
        fit.with_cov(cluster="firm")


def test_clusters_that_are_delayed_or_grouped(table):
    fit, expected = gr.ols("y ~ x", table), gr.ols("y ~ x", table, cluster="firm")
    assert_close(fit.with_cov(cluster=dask.delayed(table.firm.to_numpy())).se, expected.se, 1e-12)
    for grouped in table.groupby("firm"), table.groupby("firm").x:
        with pytest.raises(gr.DataError, match="ngroup"):
            fit.with_cov(cluster=grouped)


def test_a_square_table_and_its_transpose(rng):
    ends = pd.Index(list("abcd"), name="origin"), pd.Index(list("abcd"), name="target")
    x, y = (pd.DataFrame(rng.normal(size=(4, 4)), *ends) for _ in range(2))
    with pytest.raises(gr.DataError, match="different indexes"):
        gr.ols(x.stack().to_frame("x"), y.T.stack())
    grid = {name: each.stack().to_xarray() for name, each in [("x", x), ("y", y)]}
    turned = grid["y"].stack(pair=["target", "origin"])
    with pytest.raises(gr.DataError, match="different coordinates"):
        gr.ols("y ~ x", {"x": grid["x"].stack(pair=["origin", "target"]), "y": turned})
    expected = np.polyfit(x.stack(), y.stack(), 1)[::-1]
    for same in y.stack(), y.stack().swaplevel(), y.stack().rename_axis(["from", "to"]):
        assert_close(gr.ols(x.stack().to_frame("x"), same).coef, expected, 1e-10)


def test_levels_that_share_a_name_are_compared_by_position(rng):
    index = pd.MultiIndex.from_product([range(4), range(2), range(2)], names=["a", None, None])
    x, y = (pd.Series(rng.normal(size=16), index) for _ in range(2))
    fit = gr.ols(x.to_frame("x"), y.rename_axis([None, None, "a"]))
    assert_close(fit.coef, np.polyfit(x, y, 1)[::-1], 1e-10)
