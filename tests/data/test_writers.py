"""Files and folders as pandas, polars, PyArrow, Dask, DuckDB, R and Spark write them."""

import datetime as dt
import gzip
import os
import re
import struct
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.data.design.inputs import table_input
from gpureg.data.tables.files import columnar, inputs
from gpureg.data.tables.files.csv import reader as csv_reader
from gpureg.data.tables.table import Request

COLUMNS = ("x", "k", "g", "flag", "day", "time", "zoned", "half")


@pytest.fixture(params=["kept", "streamed"], autouse=True)
def reading(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "streamed":
        monkeypatch.setattr(inputs, "KEEP_BYTES", 0)
        monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1000)
        monkeypatch.setattr(csv_reader, "_BATCH_BYTES", 3000)


@pytest.fixture
def table(rng):
    n, start = 120, pd.Timestamp("2024-01-01")
    table = pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "x": rng.normal(size=n),
            "k": pd.array(rng.integers(-1, 3, n), "Int64"),
            "g": rng.choice(["a b", "c/é", 'd,"e'], n),
            "flag": pd.array(rng.random(n) < 0.5, "boolean"),
            "day": (start + pd.to_timedelta(rng.integers(0, 4, n), "D")).date,
            "time": start + pd.to_timedelta(rng.integers(0, 4, n) * 30_001, "s"),
            "half": rng.integers(0, 3, n) / 2,
        }
    )
    table["zoned"] = table.time.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
    for row, name in enumerate(COLUMNS):
        table.loc[[row + 2, row + 100], name] = None
    return table


def check_same(data, table, terms=COLUMNS):
    for term in terms:
        fit, expected = (gr.ols(f"y ~ {term}", each) for each in (data, table))
        assert (fit.names, fit.nobs) == (expected.names, expected.nobs)
        assert_close(fit.coef, expected.coef, 1e-8)


def write(name, text):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return name


def by_duckdb(options):
    def writer(rows, path):
        connection = pytest.importorskip("duckdb").connect()
        connection.register("source", rows)
        connection.sql(f"copy source to '{path}' ({options})")

    return writer


def by_arrow(rows, path):
    codec = {"gz": "gzip", "zst": "zstd"}.get(end := path.split(".")[-1].lower(), end)
    with pa.CompressedOutputStream(path, codec) as file:
        pyarrow.csv.write_csv(rows, file)


def by_dask(rows):
    return dd.from_pandas(rows.to_pandas(), npartitions=12)


WRITERS = {
    "pandas.csv.bz2": lambda rows, path: rows.to_pandas().to_csv(path),
    "pandas.parquet.gzip": lambda rows, path: rows.to_pandas().to_parquet(path, compression="gzip"),
    "pandas.feather": lambda rows, path: rows.to_pandas()[::-1].to_feather(path, chunksize=7),
    "polars.csv": lambda rows, path: (
        pl.from_arrow(rows)
        .with_columns(pl.col("time", "zoned").dt.cast_time_unit("ns"))
        .write_csv(path)
    ),
    "polars.parquet": lambda rows, path: pl.from_arrow(rows).write_parquet(path),
    "polars.ipc": lambda rows, path: pl.from_arrow(rows).write_ipc(path, compression="zstd"),
    "stream.arrow": lambda rows, path: pl.from_arrow(rows).write_ipc_stream(path),
    "ARROW.CSV.GZ": by_arrow,
    "arrow.csv.zst": by_arrow,
    "arrow.csv.lz4": by_arrow,
    "delta.parquet": lambda rows, path: pq.write_table(
        rows, path, 50, use_dictionary=False, column_encoding={"g": "DELTA_LENGTH_BYTE_ARRAY"}
    ),
    "dask": lambda rows, path: by_dask(rows).to_csv(path),
    "duckdb.csv": by_duckdb("format csv"),
    "duckdb.parquet": by_duckdb("format parquet, parquet_version v2"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_writer(name, table):
    WRITERS[name](pa.Table.from_pandas(table), name)
    check_same(name, table)


@pytest.mark.parametrize("key", COLUMNS[1:])
@pytest.mark.parametrize("writer", ["arrow", "polars", "duckdb"])
def test_each_type_of_partition_key(writer, key, table):
    if (os.name, writer, key) == ("nt", "polars", "g"):
        pytest.skip("polars leaves a quote in the folder's name, which Windows forbids")
    rows = pa.Table.from_pandas(table)
    if writer == "arrow":
        pyarrow.dataset.write_dataset(
            rows, "parts", format="ipc", partitioning=[key], partitioning_flavor="hive"
        )
    elif writer == "polars":
        pl.from_arrow(rows).write_parquet("parts", partition_by=key)
    else:
        by_duckdb(f"format csv, partition_by {key}")(rows, "parts")
    write("parts/_SUCCESS", "")
    for data in "parts", "parts/*", "parts/*/*", "parts/**":
        check_same(data, table, [key])


def test_keys_that_are_missing(table):
    for number, key in enumerate(["a", "b", "NULL"]):
        write(f"parts/h={key}/n={['1', 'nan', '3'][number]}/0.csv", table[number::3].to_csv())
    assert [gr.ols(f"y ~ {key}", "parts").nobs for key in "hn"] == [80, 80]
    assert gr.ols("y ~ h", gr.csv("parts", keep_default_na=False)).nobs == 120
    write("parts/h=__HIVE_DEFAULT_PARTITION__/n=1/0.csv", table.to_csv())
    assert gr.ols("y ~ h", "parts").nobs == 120


@pytest.mark.parametrize(
    "name",
    [
        lambda i: f"part.{i}.csv",
        lambda i: f"{i:08x}.csv",
        lambda i: f"part-{i:05}",
        lambda i: f"run{i // 2}/{9 + i % 2}.tsv",
        lambda i: f"t={(i - 12) / 4}/0.csv",
    ],
    ids=range(5),
)
def test_parts_come_in_their_natural_order(name, table, rng):
    for number in rng.permutation(24).tolist():
        write(f"parts/{name(number)}", table[5 * number : 5 * number + 5].to_csv(index=False))
    expected = gr.ols("y ~ x", table, cov="HAC", lags=3)
    for data in "parts", "parts/*":
        assert_close(gr.ols("y ~ x", data, cov="HAC", lags=3).se, expected.se, 1e-10)
        assert_close(expected.predict(data), expected.predict(table), 1e-12)


def test_a_folder_loses_no_rows_and_gains_none(table):
    names = ["a.csv", "_b.csv", "late.tsv/deep/c.tsv", "spark.csv/part-00001.csv"]
    for number, name in enumerate(names):
        write(f"all/{name}", table[number::4].to_csv())
    for name in "README.txt", "fit.py", "spark.csv/_SUCCESS", "spark.csv/.part-00001.csv.crc":
        write(f"all/{name}", "no rows")
    write("all/spark.csv/part-00000.csv", "")
    write("all/spark.csv/_temporary/0/part-00001.csv", table.to_csv())
    check_same("all", table, ["x"])
    check_same("all/**/*.?sv", table, ["x"])
    write("all/extra.txt", table.to_csv())
    with pytest.warns(gr.FitWarning, match=r"not read: extra\.txt"):
        gr.ols("y ~ x", "all")
    os.remove("all/extra.txt")
    check_same("all/*/_temp*/0/*", table, ["x"])
    table.to_csv("all/more.csv.xz")
    with pytest.raises(gr.DataError, match=r"packed as \.xz"):
        gr.ols("y ~ x", "all")
    write("all/_delta_log/0.json", "{}")
    for data in "all", "all/*":
        with pytest.raises(gr.DataError, match="deleted rows"):
            gr.ols("y ~ x", data)


def test_a_file_under_the_wrong_name(table):
    for content in table.to_parquet(), gzip.compress(table.to_csv().encode()):
        with open("rows", "wb") as file:
            file.write(content)
        with pytest.raises(gr.DataError, match="its name must end in"):
            gr.ols("y ~ x", "rows")


def test_parts_without_a_header(table):
    table.to_csv("part-0.csv", header=False, index=False)
    with pytest.raises(gr.FormulaError, match="no header"):
        gr.ols("y ~ x", "part-0.csv")
    table[1:].to_csv("part-1.csv", header=False, index=False)
    with pytest.raises(gr.DataError, match="no header"):
        gr.ols("y ~ x", ".")


def test_times_far_from_today(rng):
    # Before 1970, PyArrow up to 22 writes only midnight properly as INT96.
    ends = [dt.datetime(year, 1, 1, 2 * (year > 1970)) for year in (1500, 2024, 2025, 9999)]
    rows = pa.table({"y": rng.normal(size=4), "end": ends})
    pq.write_table(rows, "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    lines = (f"{y},{end}.000000000 UTC\n" for y, end in zip(rows["y"], ends, strict=True))
    for name in "spark.parquet", write("nine.csv", "y,end\n" + "".join(lines)):
        check_same(name, rows, ["end"])


def test_times_that_an_older_pyarrow_stored_as_negative(rng):
    noons = [dt.datetime(year, 1, 1, 12) for year in (1971, 1990, 2000, 2020)]
    rows = pa.table({"y": rng.normal(size=4), "born": noons})
    plain = {"compression": "none", "use_dictionary": False, "store_schema": False}
    pq.write_table(rows, "old.parquet", use_deprecated_int96_timestamps=True, **plain)
    # Nanoseconds and a Julian day: 1971 becomes noon on 1968-12-31, as PyArrow 18 writes it.
    noon, path = 43_200 * 10**9, Path("old.parquet")
    stored, early = struct.pack("<qi", noon, 2_440_953), struct.pack("<qi", -noon, 2_440_223)
    path.write_bytes(
        re.sub(rb"version \d\d", b"version 18", path.read_bytes().replace(stored, early))
    )
    rows = rows.set_column(1, "born", [[dt.datetime(1968, 12, 31, 12), *noons[1:]]])
    with pytest.warns(gr.FitWarning, match="584 years"):
        assert np.array_equal(gr.ols("y ~ born", path).coef, gr.ols("y ~ born", rows).coef)
    assert gr.ols("y ~ 1", path).nobs == 4


def test_clock_times_and_durations(table):
    table["clock"], table["wait"] = table.time.dt.time, table.time - table.time.median()
    table.to_csv("pandas.csv")
    check_same("pandas.csv", table, ["clock", "wait"])
    by_duckdb("format csv")(pa.Table.from_pandas(table), "duckdb.csv")
    check_same("duckdb.csv", table, ["clock", "wait"])


def test_categories_keep_their_type(table):
    order = ["c/é", 'd,"e', "a b"]
    table["g"], table["k"] = (
        pd.Categorical(table.g, order),
        table.k.astype(float).astype("category"),
    )
    table.to_parquet("pandas.parquet", row_group_size=9)
    table.to_feather("pandas.feather", chunksize=9)
    for name in "pandas.parquet", "pandas.feather":
        check_same(name, table, ["g", "k"])
    rows = pl.from_pandas(table[["y", "g"]]).cast({"g": pl.String}).cast({"g": pl.Enum(order)})
    rows.write_ipc("polars.arrow")
    check_same("polars.arrow", table, ["g"])
    # polars 1 says only in the field's metadata that the order is declared.
    codes = pa.array(table.g)
    field = pa.field("g", codes.type, metadata={"_PL_ENUM_VALUES": '4;c/é4;d,"e3;a b'})
    rows = pa.table({"y": table.y}).append_column(field, [codes])
    with pa.ipc.new_file("first.arrow", rows.schema) as file:
        file.write(rows)
    for source in "first.arrow", rows:
        check_same(source, table, ["g"])


def test_the_order_of_numbers_is_kept_or_its_loss_is_reported(table):
    table["k"] = pd.Categorical(table.k.astype(float), [2.0, -1.0, 1.0, 0.0], ordered=True)
    table.to_feather("rows.feather")
    check_same("rows.feather", table, ["k"])
    table.to_parquet("rows.parquet")
    with pytest.warns(gr.FitWarning, match="'k' was an ordered categorical"):
        gr.ols("y ~ k", "rows.parquet")
    fit = gr.ols("y ~ C(k, levels=[2, -1, 1, 0])", "rows.parquet")
    assert_close(fit.coef, gr.ols("y ~ k", table).coef, 1e-12)


def write_table(table, sep, quote, na="NA", names=None):
    """Return the text of R's write.table, whose header has no cell for the row names."""

    def line(cells):
        texts = (na if c != c else f"{quote}{c}{quote}" if type(c) is str else c for c in cells)
        return sep.join(map(str, texts)) + "\n"

    names = names or [str(number + 1) for number in range(len(table))]
    return line(table.columns) + "".join(map(line, table.set_axis(names).itertuples()))


@pytest.mark.parametrize(
    ("sep", "quote", "names"),
    [(" ", '"', None), (",", '"', None), ("\t", "", None), (";", '"', "gene")],
)
def test_row_names(sep, quote, names, table):
    table = table[["x", "y"]].assign(a=["p", "q"] * 60, b="r", c="s", d="t")
    names = names and [f"{names}{number}" for number in range(120)]
    check_same(write("r.txt", write_table(table, sep, quote, names=names)), table, ["x", "a"])


@pytest.mark.parametrize("n_blank", [0, 100, 120])
@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("sep", ",\t")
def test_row_names_in_doubt_never_shift_columns(sep, quote, n_blank, table):
    table = table[["x", "y"]].assign(z=np.where(np.arange(120) < n_blank, np.nan, 1))
    names = [str(3 * number + 2) for number in range(120)]
    path = write("r.txt", write_table(table, sep, quote, "", names))
    check_same(gr.csv(path, row_names=True), table, ["x"])
    if quote and not n_blank:
        check_same(path, table, ["x"])
    # Without quotes, an empty last column is just like a separator at the end of each row.
    elif quote or n_blank < 120:
        with pytest.raises(gr.DataError, match="row_names=True"):
            gr.ols("y ~ x", path)


def test_times_that_a_space_splits(table):
    path = write("r.txt", write_table(table[["time", "x", "y"]].dropna(), " ", '"'))
    with pytest.raises(gr.DataError, match="and so is the time 2024"):
        gr.ols("y ~ x", path)


def test_na_as_a_code(table):
    table = table[["x", "y"]].assign(region=np.repeat(["NA", "EU", "AS"], 40))
    for number in range(3):
        write(f"parts/{number}.csv", table[40 * number : 40 * number + 40].to_csv(index=False))
    for path in "parts", write("one.csv", table.to_csv(index=False)):
        for formula, cluster in ("y ~ region", None), ("y ~ x", "region"):
            with pytest.raises(gr.DataError, match="keep_default_na=False"):
                gr.ols(formula, path, cluster=cluster)
        check_same(gr.csv(path, keep_default_na=False), table, ["region"])
        assert gr.ols("y ~ region", gr.csv(path, na="NA")).nobs == 80
    # R says which is which by its quotes.
    table.loc[[50, 119], "region"] = np.nan
    table.loc[7, :] = np.nan
    path = write("r.csv", write_table(table, ",", '"'))
    check_same(path, table, ["region", "x"])
    words = table.replace({"EU": "NO", "AS": "YES"})
    assert gr.ols("y ~ region", write("words.csv", words.to_csv())).nobs == 78


@pytest.mark.parametrize("label", ['5" nail', 'a "b", c'])
def test_quotes_behind_backslashes(label, table):
    table = table[["x", "y"]].assign(g=["a", "b", label] * 40)
    path = write("r.csv", write_table(table.replace(label, label.replace('"', '\\"')), ",", '"'))
    with pytest.raises(gr.DataError, match=r"Line 4 .* escape="):
        gr.ols("y ~ g", path)
    check_same(gr.csv(path, escape="\\"), table, ["g"])


def test_labels_that_are_numbers_in_the_first_part(table):
    table = table[["y"]].assign(grade=["1", "2"] * 30 + ["K", "PK", "X"] * 20)
    write("parts/1.csv", table[:60].to_csv())
    write("parts/2.csv", table[60:].to_csv())
    check_same("parts", table, ["grade"])


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.zst", "a.parquet", "a.arrow", "a.csv"])
def test_batches_are_sized_by_what_a_file_unpacks_to(name, monkeypatch):
    rows = pa.table({"x": np.arange(200_000) % 2, "note": ["z" * 999] * 99 + [None] * 199_901})
    if name == "a.csv":
        pyarrow.csv.write_csv(rows, name)
    elif name == "a.parquet":
        pq.write_table(rows, name, compression="zstd")
    elif name == "a.arrow":
        rows.to_pandas().to_feather(name, compression="zstd")
    else:
        by_arrow(rows, name)
    monkeypatch.setattr(inputs, "KEEP_BYTES", 1 << 19)
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(csv_reader, "_BATCH_BYTES", 1 << 18)
    for reader in columnar.ParquetReader, columnar.ArrowReader:
        monkeypatch.setattr(reader, "batch_cells", 1 << 15)
    sizes = list(table_input(name).open(Request(("x",), (), {})).each(lambda part: part.n_rows))
    assert sum(sizes) == len(rows)
    assert 8 * max(sizes) <= inputs.KEEP_BYTES
