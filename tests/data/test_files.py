"""CSV and Parquet files as people save them."""

import gzip

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.data.tables.files import inputs
from gpureg.data.tables.files.csv import reader as csv_reader

CLEAN = """y,x,g
1.1,0.5,a
2.9,1,b
4.9,2.5,a
7.1,3,b
NA,4,a
9.1,4.5,b
10.9,5,a
13.2,6,b
"""
TABLE = {
    "y": [1.1, 2.9, 4.9, 7.1, None, 9.1, 10.9, 13.2],
    "x": [0.5, 1, 2.5, 3, 4, 4.5, 5, 6],
    "g": list("abababab"),
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(params=["kept", "streamed"])
def write(request, tmp_path, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(inputs, "KEEP_BYTES", 0)
        monkeypatch.setattr(csv_reader, "_BATCH_BYTES", 1 << 16)

    def write(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def check_clean(data):
    fit, expected = gr.ols("y ~ .", data), gr.ols("y ~ .", TABLE)
    assert (fit.names, fit.n_dropped) == (expected.names, 1)
    assert_close(fit.coef, expected.coef, 1e-13)
    assert_close(fit.residuals, expected.residuals, 1e-11)


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "spaces": CLEAN.replace(",", ", "),
    "quoted": "\n".join(",".join(f'"{c}"' for c in row.split(",")) for row in CLEAN.split()),
    "blank lines": CLEAN.replace("\n", "\n\n"),
    "empty rows": CLEAN.replace("b\n", "b\n,,\n"),
    "title": "Results of the trial\n\n" + CLEAN,
    "padded title": "Results,,\n,,\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("a\n", "a,\n").replace("b\n", "b,\n"),
    "trailing separator in the header": CLEAN.replace("g\n", "g,\n"),
    "mixed line ends": CLEAN.replace("a\n", "a\r\n").replace("3,b\n", "3,b\r"),
    "a line of spaces": CLEAN.replace("3,b\n", "3,b\n  \n"),
    "quotes after spaces": CLEAN.replace(",a", ', "a"').replace(",g", ', "g"'),
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "thin spaces": CLEAN.replace(",2.5", ",\u202f2.5"),
    "many blank lines first": "\n" * 99 + CLEAN,
    "a title of two cells": "Source,ONS\n" + CLEAN,
    "no last line end": CLEAN.rstrip(),
    "row names": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.split())),
    **{f"missing as {gap!r}": CLEAN.replace("NA", gap) for gap in ("", "?", "NaN", " NA ")},
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, write):
    check_clean(write(SAVED[form]))


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (EUROPEAN, "decimal=", {"decimal": ","}),
        (CLEAN.replace("NA", "n/a"), "na='n/a'", {"na": "n/a"}),
        (CLEAN.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
        (CLEAN.replace(",", " "), "sep=", {"sep": " "}),
        (("Größe €,,\n" + CLEAN).encode("cp1252"), "encoding=", {"encoding": "cp1252"}),
        ("By,me,today\n" + CLEAN, "skip=", {"skip": 1}),
    ],
    ids=range(6),
)
def test_an_ambiguous_file_names_the_option_that_settles_it(content, message, options, write):
    path = write(content)
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        gr.ols("y ~ .", path)
    check_clean(gr.csv(path, **options))


def test_gzip_and_parquet(write, tmp_path):
    check_clean(write(gzip.compress(CLEAN.encode()), "data.csv.gz"))
    pd.DataFrame(TABLE, index=list("stuvwxyz")).to_parquet(tmp_path / "data.parquet")
    check_clean(tmp_path / "data.parquet")


def test_paths_and_names_stay_text(write):
    write(CLEAN.replace("1.1", "999"), "it's'); a1.csv")
    name = 'x"); DROP TABLE t; --'
    path = write(CLEAN.replace("y,x", 'y,"' + name.replace('"', '""') + '"'), "it's'); a[1].csv")
    assert_close(gr.ols(f"y ~ `{name}` + g", path).coef, gr.ols("y ~ .", TABLE).coef, 1e-13)


def test_types_that_change_late(write, rng):
    n = 30_000
    table = pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "x": rng.integers(0, 9, n).astype(object),
            "late": None,
            "code": "07",
        }
    )
    table.loc[n - 5 :, "x"] = 2.5
    table.loc[25_000:, "late"] = np.resize(["p", "q"], 5000)
    table.loc[29_000:, "code"] = np.resize(["7", "x"], 1000)
    path = write(table.to_csv(index=False))
    for formula in ("y ~ x", "y ~ late", "y ~ C(code)"):
        assert_close(gr.ols(formula, path).coef, gr.ols(formula, table).coef, 1e-10)
    table.loc[n - 1, "x"] = "oops"
    with pytest.raises(gr.DataError, match=r"Column 'x' .*'oops'"):
        gr.ols("y ~ x", write(table.to_csv(index=False)))


def test_long_identifiers_booleans_and_dates(write):
    rows = [
        f"{y},{2**60 + i % 2},{'TRUE' if i < 3 else 'FALSE'},2024-01-0{i + 1}"
        for i, y in enumerate([1, 3, 2, 6, 5, 9])
    ]
    fit = gr.ols("y ~ C(id) + ok + day", write("y,id,ok,day\n" + "\n".join(rows)))
    assert fit.names == ["Intercept", f"C(id)[T.{2**60 + 1}]", "ok", "day"]
    expected = gr.ols([[i % 2, i < 3, i] for i in range(6)], [1, 3, 2, 6, 5, 9])
    assert_close(fit.coef[1:], expected.coef[1:], 1e-10)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "empty"),
        ("y,x\n", "a.csv", "no rows"),
        ("y,x,x\n1,2,3\n", "a.csv", "more than one column named 'x'"),
        (CLEAN + "1,2,a,4\n" + CLEAN[6:], "a.csv", "sep="),
        (CLEAN + "1,2\n", "a.csv", "sep="),
        (CLEAN, "a.parquet", "a.parquet as Parquet"),
        (CLEAN, "a.xlsx", "neither CSV"),
        (gzip.compress((CLEAN * 999).encode())[:-40], "a.csv.gz", "a.csv.gz"),
    ],
    ids=range(8),
)
def test_bad_files(content, name, message, write):
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        gr.ols("y ~ x", write(content, name))


def test_absent_and_changed_files(write, tmp_path):
    with pytest.raises(gr.DataError, match="No file matches"):
        gr.ols("y ~ x", tmp_path / "absent.csv")
    fit = gr.ols("y ~ x", write(CLEAN))
    write(CLEAN + "1,1,a\n")
    with pytest.raises(gr.DataError, match="has changed"):
        fit.with_cov("HC1")


def test_rows_of_a_large_file_keep_their_order(write):
    n = 120_000
    path = write("y,x,filler\n" + "".join(f"{i % 7},{i},{'.' * 400}\n" for i in range(n)))
    fit = gr.ols("y ~ x", path)
    assert_close(fit.fitted + fit.residuals, np.arange(n) % 7, 0, 1e-9)


def test_predictions_line_up_with_empty_rows(write):
    fit = gr.ols("y ~ x", TABLE)
    for content in "x,g\n1,a\n,\n3,b\n", 'x\n1\n""\n3\n', "Title,\n,\nx,g\n1,a\n,\n3,b\n":
        assert_close(fit.predict(write(content)), fit.predict({"x": [1, None, 3]}), 1e-13)
    with pytest.raises(gr.DataError, match="no header"):
        gr.ols(np.column_stack([TABLE["x"], np.arange(8)]), np.arange(8) ** 2).predict(
            write("1.5,2\n3,4\n")
        )


@pytest.mark.parametrize(
    ("codes", "count"),
    [(["1.1", "1.10", "1.2"], 3), (["01", "1", "2"], 3), (["3", "3.0", "4", "5"], 3)],
)
def test_codes_that_look_like_numbers(codes, count, write, rng):
    path = write(
        "y,x,id\n" + "".join(f"{rng.normal()},{i % 5},{codes[i % len(codes)]}\n" for i in range(24))
    )
    assert gr.ols("y ~ C(id)", path).rank == count
    assert f"{count} clusters" in str(gr.ols("y ~ x", path, cluster="id"))


def test_a_numeric_missing_value_in_any_spelling(write):
    check_clean(gr.csv(write(CLEAN.replace("NA", "-999.00")), na=-999))


def test_dots_that_may_separate_thousands(write):
    path = write("y;x\n1;1.200\n2;950\n4;2.500\n3;800\n")
    with pytest.raises(gr.DataError, match="thousands"):
        gr.ols("y ~ x", path)
    for decimal, values in (".", [1.2, 950, 2.5, 800]), (",", [1200, 950, 2500, 800]):
        assert_close(
            gr.ols("y ~ x", gr.csv(path, decimal=decimal)).coef,
            gr.ols(values, [1, 2, 4, 3]).coef,
            1e-12,
        )
    with pytest.raises(gr.DataError, match=r"0\.125|'x'"):
        gr.ols("y ~ I(x)", gr.csv(write("y;x\n1;0.125\n2;0.250\n4;0.375\n"), decimal=","))


@pytest.mark.parametrize("sep", [None, ","])
def test_a_ragged_line_is_named(sep, write):
    with pytest.raises(gr.DataError, match=r"Line:? 10"):
        gr.ols("y ~ x", gr.csv(write(CLEAN + "Total,9\n"), sep=sep))


def test_a_stored_index_can_be_named(tmp_path):
    pd.DataFrame(TABLE).set_index("g").to_parquet(tmp_path / "data.parquet")
    assert gr.ols("y ~ .", tmp_path / "data.parquet", cluster="g").names == ["Intercept", "x"]


def test_a_file_of_thousands_of_columns(tmp_path):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2500))).add_prefix("c")
    wide.to_csv(tmp_path / "wide.csv", index=False)
    fits = [gr.ridge("c0 ~ .", data, penalty=1) for data in (tmp_path / "wide.csv", wide)]
    np.testing.assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-9)


NOTES = CLEAN.replace("g\n", "g,note\n").replace("a\n", "a,ok\n").replace("b\n", "b,ok\n")


@pytest.mark.parametrize(
    "note",
    [
        '"two\nlines, ""quoted"""',
        '5" disk',
        '"Big" Joe',
        '"two\nlines" ',
        '"scores:\n10, 20, 30, 40"',
        '"a\nb, c, d, e"',
        '"' + "long\n" * 30_000 + '"',
    ],
    ids=range(7),
)
def test_quotes_in_a_column_that_is_not_used(note, write):
    fit = gr.ols("y ~ x + g", write(NOTES.replace("3,b,ok", f"3,b,{note}")))
    assert_close(fit.coef, gr.ols("y ~ x + g", TABLE).coef, 1e-13)


@pytest.mark.parametrize("other", ["ok", '"ok"'])
def test_an_open_quote_does_not_swallow_rows(other, write):
    content = NOTES.replace("3,b,ok", '3,b,"oops').replace("ok", other)
    with pytest.raises(gr.DataError, match=r"Line 5 .* opens a quote"):
        gr.ols("y ~ x", write(content))


@pytest.mark.parametrize("late", [" NA ,1,a\n", ",,\n", "   \n", "NA,1.5,a\n"])
def test_an_odd_line_after_many_clean_blocks(late, write, monkeypatch, rng):
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(csv_reader, "_BATCH_BYTES", 3000)
    table = pd.DataFrame({"y": rng.normal(size=900), "x": np.arange(900), "g": list("abc") * 300})
    lines = table.to_csv(index=False).splitlines(keepends=True)
    fit = gr.ols("y ~ .", write("".join([*lines[:700], late, *lines[700:]])))
    assert (fit.nobs, fit.n_dropped) == (900, "NA" in late)
    assert_close(fit.coef, gr.ols("y ~ .", table).coef, 1e-10)


def test_accents_that_are_composed_in_two_ways(write):
    content = (
        CLEAN.replace("5,a", "5,\u00e9", 1).replace("5,a", "5,e\u0301").replace("4,a", "4,\u00e9")
    )
    assert gr.ols("y ~ g", write(content)).names == ["Intercept", "g[T.\u00e9]"]


def test_a_partitioned_folder(write, tmp_path, rng):
    table = pd.DataFrame({"y": rng.normal(size=90), "x": rng.normal(size=90)})
    table["year"], table["shop"] = (
        rng.integers(2020, 2023, 90),
        rng.choice(["a/b", "c d", None], 90),
    )
    table.to_parquet(tmp_path / "sales", partition_cols=["year", "shop"], index=False)
    table.to_parquet(tmp_path / "sales" / "_temporary.parquet")
    for formula in "y ~ .", "y ~ C(year) * x", "year ~ shop":
        fit, expected = (gr.ols(formula, data) for data in (tmp_path / "sales", table))
        assert (fit.names, fit.n_dropped) == (expected.names, expected.n_dropped)
        assert_close(fit.coef, expected.coef, 1e-10)
    assert gr.ols_by("y ~ x", tmp_path / "sales", by="year").keys == [2020, 2021, 2022]
    table[["y", "x"]].to_parquet(tmp_path / "sales" / "stray.parquet")
    with pytest.raises(gr.DataError, match="partitioned by"):
        gr.ols("y ~ x", tmp_path / "sales")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("2,1,7,\n4,2,3,check\n6,3,9,\n8,4,1,\n", "Line 2 .* has 4 cell"),
        ("1,1,200,5\n2,2,400,6\n3,3,600,7\n", "Line 2 .* has 4 cell"),
        ('2, 1, "Li, A"\n4, 2, "Wu, B"\n6, 3, "Ng, C"\n', "no space comes before"),
        ('2,1,a\n4,2,a\n7,3,"\n8,4,b\n9,5,"\n1,6,a\n', "Line 4 .* opens a quote"),
        ('2,1,a\n4,2,a\n7,3","open\n8,4,b\n9,5,c\n', "Line 4 .* opens a quote"),
    ],
)
def test_rows_are_never_shifted_or_merged(rows, message, write):
    with pytest.raises(gr.DataError, match=message):
        gr.ols("y ~ x", write("y,x,note\n" + rows))


def test_a_late_line_in_another_encoding(write):
    with pytest.raises(gr.DataError, match="encoding="):
        gr.ols("y ~ x", write((CLEAN + CLEAN[6:] * 400 + "Quelle: Behörde\n").encode("cp1252")))


def test_one_column_with_decimal_commas(write):
    assert_close(
        gr.ols("y ~ 1", gr.csv(write("y\n1,5\n2,5\n3,5\n"), decimal=",")).coef, [2.5], 1e-15
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_files_equal_their_tables(seed, write, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(csv_reader, "_BATCH_BYTES", int(rng.integers(700, 3000)))
    end, notes = rng.choice(["\n", "\r\n", "\r"]), ["ok", "a, b", '5" nail', "two\nlines"]
    table = pd.DataFrame({"y": rng.normal(size=300), "x": rng.integers(0, 50, 300).astype(object)})
    table["g"], table["note"] = (
        rng.choice(["a", "é", "c d"], 300),
        rng.choice(notes[: 3 + (end == "\n" and seed % 2)], 300),
    )
    table.loc[rng.integers(600) :, "x"] = 0.5
    table = table.mask(rng.random(table.shape) < rng.choice([0, 0.03]))[
        rng.permutation(table.columns)
    ]
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-8", "cp1252", "utf-16"])
    text = table.to_csv(
        index=False, sep=rng.choice(list(",;\t|")), lineterminator=end, quoting=seed % 3
    )
    path = write(
        (rng.choice(["", f"A title{end}{end}"]) + text[: -len(end) * (seed % 2) or None]).encode(
            encoding
        )
    )
    fit, expected = (gr.ols("y ~ x + g", each) for each in (gr.csv(path, encoding=encoding), table))
    assert_close(fit.coef, expected.coef, 1e-10)
    assert_close(fit.residuals, expected.residuals, 1e-9, 1e-12)


def test_ditto_marks_among_decimal_commas(write):
    rows = [
        f"{i or ''}{'A' * bool(i)}1;{i},5;{i % 3},25;{chr(34) if i in (10, 20) else 'a'}"
        for i in range(30)
    ]
    with pytest.raises(gr.DataError, match=r"Line 12 .* opens a quote"):
        gr.ols("y ~ x", gr.csv(write("id;y;x;note\n" + "\n".join(rows)), decimal=","))


def test_a_folder_partitioned_by_date(tmp_path, rng):
    days = pd.date_range("2024-01-01", periods=4).date
    table = pd.DataFrame({"y": rng.normal(size=20), "day": np.repeat(days, 5)})
    table.to_parquet(tmp_path / "days", partition_cols=["day"], index=False)
    assert_close(gr.ols("y ~ day", tmp_path / "days").coef, gr.ols("y ~ day", table).coef, 1e-9)
