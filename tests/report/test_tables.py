"""The table of compare, and how results print."""

import io
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, x, y

import gpureg as gr


@pytest.fixture
def d(rng):
    n = 400
    d = pd.DataFrame({"firm": np.arange(n) // 8, "x": rng.normal(size=n), "x2": rng.normal(size=n)})
    d["g"] = rng.choice(list("abc"), n)
    return d.assign(y=d.x + 0.01 * d.x2 + rng.normal(size=n))


@pytest.fixture
def fits(d):
    return [gr.ols("y ~ x * g", d), gr.ols("y ~ x + x2 + C(firm)", d, cluster="firm")]


def rows_of(table):
    """Return the printed cells of each row below that of the responses, by way of Markdown."""
    lines = gr.export(table, "markdown").replace("\\", "").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line][2:]
    return [row for row in rows if row[0] != "Response"]


def test_a_table_for_a_paper(fits):
    table = gr.compare(fits)
    rows = rows_of(table)
    assert rows[2] == ["x", *(f"{fit.table().coef['x']:.4f}***" for fit in fits)]
    assert rows[3] == ["", *(f"({fit.table().se['x']:.4f})" for fit in fits)]
    assert rows[14:17] == [
        ["firm effects", "No", "Yes"],
        ["Standard errors", "Classical", "Clustered by firm"],
        ["Rows", "400", "400"],
    ]
    assert str(table) + "\n" == gr.export(table, "text")
    assert table._repr_html_() + "\n" == gr.export(table, "html")
    for form in "text", "html", "latex":
        text = gr.export(table, form)
        assert all(part in text for part in (*rows[3], "50 clusters by firm", "Yes"))
        assert "C(firm)" not in text
    assert r"\rlap{\textsuperscript{***}}" in gr.export(table, "latex")


def test_absorbed_effects_and_classes(d, fits):
    within, classes = gr.ols("y ~ x + x2 | firm", d), gr.multinomial("g ~ x", d, cov="HC0")
    table = gr.compare([fits[1], within, classes], keep="x")
    rows = {row[0]: row[1:] for row in rows_of(table)}
    assert list(table) == ["(1)", "(2)", "(3): b", "(3): c"]
    assert rows["firm effects"] == ["Yes", "Yes", "No", "No"]
    assert rows["Standard errors"][1:] == ["Classical", "HC0", "HC0"]
    assert rows["Within R-squared"] == ["", f"{within.rsquared_within:.3f}", "", ""]
    assert_close(table.loc["firm (absorbed levels)"], [None, 50, None, None], 0)
    assert_close(table.loc["x (se)"].iloc[2:], classes.se[1], 0)


def test_the_frame_keeps_every_number(fits):
    table = gr.compare(fits)
    assert table.loc["C(firm)[T.7] (se)", "(2)"] == fits[1].table().se["C(firm)[T.7]"]
    assert_close(table.filter(like="50 clusters", axis=0), [[None, 1]], 0)
    read = pd.read_csv(io.StringIO(gr.export(table, "csv")), index_col=0)
    assert_close(read, table, 1e-12)
    assert type(table.round(2)) is pd.DataFrame
    assert str(pickle.loads(pickle.dumps(table))) == str(table)


def test_an_edited_table_shows_its_edits(fits):
    table = gr.compare(fits, keep="x")
    table.columns = ["Pooled", "Within"]
    assert re.search(r"Pooled +Within\n-+\nResponse +y +y\n-+\nx ", str(table))
    table.loc["x", "Pooled"] = 123.5
    assert rows_of(table)[0][:2] == ["x", "123.5"]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"keep": "x"}, ["x"]),
        ({"keep": ["g", "x2"]}, ["g[T.b]", "g[T.c]", "x2"]),
        ({"keep": "x*", "drop": "x:g"}, ["x", "x2"]),
        ({"keep": r"^x\d$"}, ["x2"]),
        ({"drop": ["Intercept", "firm", "T."]}, ["x", "x2"]),
        ({"keep": "C(firm)[T.3]"}, ["C(firm)[T.3]"]),
    ],
)
def test_keep_and_drop(options, names, fits):
    table = gr.compare(fits, **options)
    assert [name[:-5] for name in table.index if name.endswith(" (se)")] == names
    assert [row[0] for row in rows_of(table)[: 2 * len(names) : 2]] == names


def test_labels_and_stars(fits):
    labels = {"x": "Price", "g": "Group", "firm": "Firm", "Rows": "N"}
    table = gr.compare(fits, labels=labels, stars={"a": 0.999, "b": 1e-9})
    rows = {row[0]: row[1:] for row in rows_of(table)}
    assert {"Price", "Group: b", "Price x Group: c", "Firm", "N"} <= rows.keys()
    assert (rows["Price"][0][-1], rows["x2"][1][-1]) == ("b", "a")
    assert table.loc["Price (se)", "(1)"] == fits[0].table().se["x"]
    assert "*" not in str(gr.compare(fits, stars=False))
    assert "* p < 0.1, ** p < 0.05, *** p < 0.01" in str(gr.compare(fits, stars=(0.01, 0.05, 0.1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "price"}, "For keep: the table has no column 'price'"),
        ({"drop": [3]}, "names of coefficients"),
        ({"labels": ["a"]}, "labels maps"),
        ({"stars": [5, 1]}, "stars takes"),
        ({"digits": 0}, "digits must"),
    ],
)
def test_bad_options(options, message, fits):
    with pytest.raises(gr.DataError, match=message):
        gr.compare(fits, **options)


def test_aliasing_names_every_term_of_the_dependency(d):
    d = d.assign(school=d.firm % 5, region=d.firm // 10)
    with pytest.warns(gr.FitWarning, match=r"school, C\(region\) and C\(firm\)"):
        gr.ols("y ~ x + school + C(region) + C(firm)", d)
    with pytest.warns(gr.FitWarning, match=r"each other: school and C\(firm\)\."):
        gr.ols("y ~ x + school + g + C(firm)", d)


def test_a_tiny_p_value_keeps_its_column_in_line(rng):
    X = rng.normal(size=(500, 3))
    lines = str(gr.ols(X, X @ [100, 0.5, 0] + rng.normal(size=500))).splitlines()[4:8]
    assert "<1e-300" in lines[1]
    assert len({line.rstrip("* ").rindex(" ") for line in lines}) == 1


def test_estimates_print_with_all_their_columns(d):
    table = gr.ols("y ~ x + x2", d).estimate("x, x2")
    heading, tiny, plain = (line.split() for line in repr(table).splitlines())
    assert heading == list(table)
    assert (tiny[-3], plain[-3]) == (f"{table.p.iloc[0]:.1e}", f"{table.p.iloc[1]:.4f}")
    assert plain[-3] in table._repr_html_()


def test_tests_and_rows_print_as_short_tables(xp, rng):
    found = gr.ols(xp(x), xp(y)).test("x1 = 2.01")
    heading, cells = (line.split() for line in repr(found).splitlines())
    assert (heading[0], heading[-1], cells[1:3]) == ("F", "p", ["1", "6"])
    assert_close([float(cells[0]), float(cells[-1])], [found.statistic, found.pvalue], 1e-3)
    assert f"<td>{cells[0]}</td>" in found._repr_html_()
    fit = gr.ols(xp(rng.normal(size=900)), xp(rng.normal(size=900)))
    for table in fit.influence(), fit.predict_interval(xp(rng.normal(size=900))):
        lines = repr(table).splitlines()
        assert len(lines) == 14
        assert_close(list(map(float, lines[-1].split())), [899, *table.to_pandas().iloc[-1]], 1e-3)
        assert table._repr_html_().count("<tr") == 12
