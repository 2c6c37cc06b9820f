"""Rows that are streamed, accumulated or spread over Dask give the answers of rows in memory."""

import itertools
import os
import pickle
import time
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import U, assert_close, coefficient_error, conditioned, exact_fit, on_backend, x, y

import gpureg as gr
from gpureg.cli.main import main
from gpureg.data.tables.files import columnar, inputs

FORMULA = "y ~ t + x * g + C(k, Sum) + poly(z, 2) + bs(w, df=4)"
CUTS = [0, 0, 1, 40, 40, 700, 1490, 1500]


@pytest.fixture
def table(rng):
    n = 1500
    table = pd.DataFrame(
        {
            "t": 1.7e9 + 60.0 * np.arange(n),
            "x": np.sort(rng.normal(size=n)),
            "z": rng.normal(size=n),
            "w": rng.uniform(0.5, 2, n),
            "g": np.sort(rng.choice(list("mnop"), n)),
            "k": rng.integers(1, 12, n),
            "firm": rng.integers(0, 40, n),
        }
    )
    table.loc[1490:, "g"], table.loc[1495:, "k"] = "a", 0
    table["y"] = table.x + (table.g == "n") + rng.normal(size=n)
    table["hit"] = np.where(table.y + rng.logistic(size=n) > table.x, "yes", "no")
    table.loc[[0, 900], "x"] = np.nan
    return table


def chunks_of(table, cuts=CUTS):
    return [table[start:stop] for start, stop in itertools.pairwise(cuts)]


@pytest.fixture(params=["frames", "parquet", "csv", "dask"])
def source(request, table, tmp_path, monkeypatch):
    monkeypatch.setattr(columnar.ParquetReader, "batch_cells", 1)
    if request.param == "frames":
        return chunks_of(table)
    if request.param == "dask":
        return dd.from_map(lambda part: part, chunks_of(table), meta=table[:0])
    for number, part in enumerate(chunks_of(table)):
        getattr(part, f"to_{request.param}")(
            tmp_path / f"part{number}.{request.param}", index=False
        )
    return str(tmp_path / "part*")


def test_least_squares_and_its_inference(source, table):
    fit, expected = (gr.ols(FORMULA, data, weights="w") for data in (source, table))
    assert (fit.names, fit.nobs, fit.n_dropped) == (expected.names, 1498, 2)
    assert coefficient_error(fit.coef, expected.coef, expected.se) < 1e-10
    for options in (
        {},
        {"cov": "HC3"},
        {"cov": "HAC", "lags": 50},
        {"cluster": ["firm", table.index.to_numpy() % 50]},
    ):
        assert_close(fit.with_cov(**options).se, expected.with_cov(**options).se, 1e-10)
    assert_close(fit.influence().to_pandas(), expected.influence().to_pandas(), 1e-9, 1e-11)
    assert_close(fit.residual_tests(), expected.residual_tests(), 1e-9)
    assert_close(
        np.asarray(fit.predict_interval(source, "prediction").upper),
        expected.predict_interval(table, "prediction").upper,
        1e-10,
    )
    assert fit.plot() and fit.plot_effect("g")


@pytest.mark.parametrize("fitter", [gr.lasso, gr.ridge, gr.pcr, gr.select, gr.logit, gr.ols_by])
@pytest.mark.filterwarnings("ignore:Rank deficient|Too few")
def test_every_fitter(fitter, source, table):
    options = {
        gr.select: {"criterion": "cv"},
        gr.ols_by: {"by": "firm"},
        gr.logit: {"cluster": "firm"},
        gr.ridge: {"cv": "k"},
    }.get(fitter, {})
    formula = "hit ~ x + z + g" if fitter is gr.logit else "y ~ x + z + g + w"
    fit, expected = (fitter(formula, data, **options) for data in (source, table))
    for name in {"coef", "se", "cv_mean"} & set(dir(fit)):
        assert_close(getattr(fit, name), getattr(expected, name), 1e-10, 1e-12)


def test_a_file_streams_in_constant_memory(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(inputs, "KEEP_BYTES", 0)
    monkeypatch.setattr(columnar.ParquetReader, "batch_cells", 50_000)
    peaks = []
    for n in (100_000, 1_000_000):
        pd.DataFrame(
            {"y": rng.normal(size=n), "x": rng.normal(size=n), "g": rng.integers(0, 30, n)}
        ).to_parquet(tmp_path / "rows.parquet")
        tracemalloc.start()
        gr.ols("y ~ scale(x) + C(g)", tmp_path / "rows.parquet", cov="HC1")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # A few batches are in flight, while the columns take 24 MB.
    assert peaks[1] < 8e6


@pytest.mark.parametrize("source", ["parquet"], indirect=True)
def test_a_bad_file_in_the_middle_is_named(source, table, tmp_path, capfd):
    middle, whole = tmp_path / "part4.parquet", (tmp_path / "part4.parquet").read_bytes()
    fit = gr.ols("y ~ x", source)
    fit.save(tmp_path / "model")
    (tmp_path / "out.csv").write_text("good")
    size = pq.ParquetFile(middle).metadata.row_group(0).column(1).data_page_offset
    for content in (
        whole[:-100],
        table.drop(columns="z").to_parquet(),
        table.assign(x="text").to_parquet(),
        whole[:size] + b"\xff" * 40 + whole[size + 40 :],
    ):
        middle.write_bytes(content)
        with pytest.raises(gr.DataError, match=r"part4\.parquet"):
            gr.ols("y ~ x", source)
        assert (
            main(
                ["predict", str(tmp_path / "model"), source, "--output", str(tmp_path / "out.csv")]
            )
            == 2
        )
        assert (tmp_path / "out.csv").read_text() == "good"
    with pytest.raises(gr.DataError, match="has changed"):
        fit.with_cov("HC0")


@pytest.mark.parametrize("chunks", [(100, 2), ((0, 1, 299, 0, 200), 4)])
@pytest.mark.parametrize("condition", [10, 1e7])
def test_dask_arrays(condition, chunks, rng):
    X, response = conditioned(rng, 500, 4, condition)
    X[3, 1], weights, labels = np.nan, rng.uniform(size=500), np.arange(500) % 30
    options, bound = {"missing": "drop", "weights": weights}, max(1e-10, 100 * U * condition)
    lazy = da.from_array(X, chunks), da.from_array(response, 77)
    fit = gr.ols(*lazy, cluster=da.from_array(labels), **options)
    expected = gr.ols(X, response, cluster=labels, **options)
    assert coefficient_error(fit.coef, expected.coef, expected.se) < 1e-10
    assert_close(fit.se, expected.se, bound)
    assert_close(fit.residuals.compute(), expected.residuals, 0, 1e-7)
    assert_close(
        gr.logit(lazy[0], lazy[1] > 2, **options).se,
        gr.logit(X, response > 2, **options).se,
        10 * bound,
    )
    assert_close(
        gr.lasso(*lazy, **options).cv_mean, gr.lasso(X, response, **options).cv_mean, 1e-10
    )
    with pytest.raises(gr.DataError, match="column x2, row 3"):
        gr.ols(*lazy)


def test_dask_predictions_are_lazy(table):
    frame, fit = dd.from_pandas(table, 4), gr.ols(FORMULA, table)
    plain = gr.ols(frame[["z", "w"]], frame.y)

    def refuse(*_, **__):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse):
        lazy = [
            fit.predict(frame),
            fit.predict_interval(frame, "prediction").fit,
            plain.predict(da.from_array(table[["z", "w"]].to_numpy(), 400)),
        ]
    for found, expected in zip(lazy, [fit.fitted, fit.fitted, plain.fitted.compute()], strict=True):
        assert_close(found.compute(), expected, 0, 1e-12)


def rows_that_kill_once(rows, marker):
    if not os.path.exists(marker):
        open(marker, "w").close()
        time.sleep(0.3)
        os._exit(1)
    return rows


@pytest.mark.filterwarnings("ignore")
def test_a_cluster_that_loses_a_worker(table, tmp_path, rng):
    from distributed import Client, LocalCluster

    X, response = conditioned(rng, 4000, 5, 1e5)
    blocks = [dask.delayed(part) for part in np.split(X, 20)]
    # The worker must be able to import what it runs, which this module may not be.
    killer = type(rows_that_kill_once)(
        rows_that_kill_once.__code__, {"os": os, "time": time, "open": open}
    )
    blocks[13] = dask.delayed(killer)(blocks[13], str(tmp_path / "killed"))
    lazy = da.concatenate([da.from_delayed(block, (200, 5), float) for block in blocks])
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster),
    ):
        fit, expected = gr.ols(lazy, response, cov="HC3"), gr.ols(X, response, cov="HC3")
        assert (tmp_path / "killed").exists()
        assert_close([fit.coef, fit.se], [expected.coef, expected.se], 1e-9)
        frame = dd.from_pandas(table, 3)
        for fitter, formula, options in [
            (gr.ols, FORMULA, {"cluster": ["firm", "k"]}),
            (gr.logit, "hit ~ x + g", {"firth": True}),
            (gr.ridge, "y ~ z + w + g", {"cv": "loo"}),
        ]:
            assert_close(
                fitter(formula, frame, **options).coef, fitter(formula, table, **options).coef, 1e-8
            )
        joined = frame.merge(dd.from_pandas(pd.DataFrame({"firm": range(40)}), 3), broadcast=False)
        assert_close(
            gr.ols(joined[["z"]], joined.y, cluster=joined.firm).se,
            gr.ols("y ~ z", table, cluster="firm").se,
            1e-9,
        )
        with pytest.raises(gr.DataError, match="cannot be matched"):
            gr.ols(joined[["z"]].to_dask_array(lengths=True), joined.y.to_dask_array(lengths=True))
        logistic = gr.logit("hit ~ x * g", frame)
        assert_close(
            logistic.marginal_effects(), gr.logit("hit ~ x * g", table).marginal_effects(), 1e-6
        )
        assert logistic.anova().shape == (4, 4)
        assert logistic.plot() and fit.residual_tests().shape == (4, 3) and fit.plot_effect("x1")
        assert_close(
            gr.select("y ~ x + z + g", frame).fit.with_cov("HAC").se,
            gr.select("y ~ x + z + g", table).fit.with_cov("HAC").se,
            1e-9,
        )
        assert_close(
            gr.ols_by("y ~ x + t", frame, by="firm").se,
            gr.ols_by("y ~ x + t", table, by="firm").se,
            1e-9,
        )


@pytest.mark.parametrize(
    "right",
    [
        "t + x * g + C(k, Sum)",
        "0 + g + C(k, ref=0):z + poly(x, 2, raw=True)",
        "g * C(k > 5) + bs(w, knots=[1], lower_bound=0, upper_bound=3)",
    ],
)
@pytest.mark.filterwarnings("ignore:No estimate")
def test_accumulating_tables(right, table, xp, tmp_path):
    formula, first, second = f"y ~ {right}", *(gr.Accumulator(f"y ~ {right}") for _ in range(2))
    for number, part in enumerate(chunks_of(table)):
        (first if number % 2 else second).update(on_backend(part, xp), weights="w")
        second.save(tmp_path / "rows")
        second = gr.load(tmp_path / "rows") if number % 3 else pickle.loads(pickle.dumps(second))
    fit, expected = first.merge(second).fit(), gr.ols(formula, table, weights="w")
    assert str(fit) == str(expected)
    assert_close(xp.host(fit.se), expected.se, 1e-10)
    assert_close(xp.host(fit.coef), expected.coef, 1e-10, 1e-11)
    assert_close(fit.predict(table), expected.predict(table), 0, 1e-10)


@pytest.mark.parametrize("size", [1, 7, 30_000])
@pytest.mark.parametrize("condition", [10, 1e8])
def test_accumulating_deficient_chunks_stays_accurate(condition, size, rng):
    X, response = conditioned(rng, max(3 * size, 200), 4, condition)
    X = np.column_stack(
        [
            X,
            np.arange(len(X)) > len(X) / 2,
            np.where(np.arange(len(X)) < len(X) / 2, X[:, 0], rng.normal(size=len(X))),
        ]
    )
    rows = gr.Accumulator()
    for start in range(0, len(X), size):
        rows.update(X[start : start + size], response[start : start + size])
    (coef, se, _), bound = exact_fit(X, response), max(1e-10, 100 * U * condition)
    assert coefficient_error(rows.fit().coef, coef, se) < bound
    assert_close(rows.fit().se, se, bound)


def test_declared_levels(table):
    rows = (
        gr.Accumulator("y ~ k + x", levels={"k": np.arange(20)[::-1]})
        .update(table[:900])
        .update(table[900:])
    )
    expected = gr.ols("y ~ k + x", table.assign(k=pd.Categorical(table.k, np.arange(20)[::-1])))
    assert str(rows.fit()) == str(expected)
    with pytest.raises(gr.DataError, match="level 99"):
        rows.update(table.assign(k=99))


def test_a_refused_update_changes_nothing(table):
    tables, arrays = gr.Accumulator("y ~ x + g").update(table[:1000]), gr.Accumulator().update(x, y)
    before = pickle.dumps(tables), pickle.dumps(arrays)
    for attempt in (
        lambda: tables.update(table.assign(y=np.inf)),
        lambda: tables.update(table.drop(columns="g")),
        lambda: tables.update(table.assign(x=table.g)),
        lambda: tables.update(table, offset="z"),
        lambda: tables.update(x, y),
        lambda: tables.merge(gr.Accumulator("y ~ z").update(table)),
        lambda: tables.merge(arrays),
        lambda: arrays.update(np.eye(8), y),
        lambda: arrays.update(x * np.nan, y),
        lambda: gr.Accumulator("y ~ scale(x)").update(table),
        lambda: gr.Accumulator().fit(),
    ):
        with pytest.raises((gr.DataError, gr.FormulaError)):
            attempt()
    assert (pickle.dumps(tables), pickle.dumps(arrays)) == before


def plain_table():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "x": rng.normal(size=300),
            "g": rng.choice(list("abc"), 300),
            "s": rng.choice(["p", "q"], 300),
        }
    )
    return data.assign(y=data.x + rng.normal(size=300))


@pytest.mark.parametrize("n_partitions", [1, 3, 11])
def test_a_series_in_other_partitions_is_recut_and_its_index_checked(n_partitions):
    data = plain_table()
    lazy = dd.from_pandas(data[["x"]], npartitions=4)
    fit = gr.ols(lazy, dd.from_pandas(data.y, npartitions=n_partitions))
    assert_close(fit.coef, gr.ols("y ~ x", data).coef, 1e-10)
    with pytest.raises(gr.DataError, match="different indexes"):
        gr.ols(lazy, dd.from_pandas(data.y[::-1], npartitions=n_partitions, sort=False))


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x"])
def test_a_categorised_dask_frame(formula):
    data = plain_table()
    fit = gr.ols(
        formula,
        dd.from_pandas(data.sort_values("g", ignore_index=True), npartitions=4).categorize(["g"]),
    )
    assert_close(fit.coef, gr.ols(formula, data).coef, 1e-10)


def test_labels_in_a_dask_array():
    from gpureg.sklearn import LogisticRegression

    data = plain_table()
    X, labels = data[["x"]].to_numpy(), np.where(data.y > 0, "Yes", "No")
    lazy = da.from_array(X, chunks=100), da.from_array(labels, chunks=70)
    expected = gr.logit(X, labels).coef
    assert_close(gr.logit(*lazy).coef, expected, 1e-10)
    assert_close(LogisticRegression().fit(*lazy).coef_[0], expected[1:], 1e-10)


def test_an_empty_accumulator_refuses_another_model():
    data = plain_table()
    with pytest.raises(gr.DataError, match="different formulas"):
        gr.Accumulator("y ~ x + g").merge(gr.Accumulator("y ~ x").update(data))
    with pytest.raises(gr.DataError, match="intercepts"):
        gr.Accumulator().merge(gr.Accumulator(intercept=False).update(data.x, data.y))
    assert gr.Accumulator("y~x").merge(gr.Accumulator("y ~ x").update(data)).nobs == 300
