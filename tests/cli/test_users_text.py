"""Names and labels from the data stay text in whatever the commands write."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest

import gpureg as gr
from gpureg.cli.main import main

LABELS = ["=1+1", "a,=2", 'b;"@c"', "<script>|\\input{x}&$", "d\n-3"]


@pytest.fixture
def table(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(rng.normal(size=(100, 3)), columns=["y", "=x", "<script>"])
    table = table.assign(g=LABELS * 20, h=np.repeat(LABELS, 20))
    table.to_parquet("rows.parquet")
    return table


def inert_cells(text, separator=","):
    rows = list(csv.reader(io.StringIO(text), delimiter=separator))
    assert len(set(map(len, rows))) == 1
    assert not [cell for row in rows for cell in row if re.match(r"\s*([=+@]|-[^\di])", cell)]
    return rows


@pytest.mark.parametrize(
    "arguments",
    [
        ["y ~ `=x` + g"],
        ["y ~ `=x`", "--by", "g"],
        ["y ~ `=x`", "--by", "g", "--window", "9"],
        ["g ~ `=x`", "--model", "multinomial"],
        ["y ~ `=x`", "--bootstrap", "--draws", "9"],
        ["y ~ `=x`", "--cluster", "g", "--wild", "+`=x` = 0"],
    ],
)
def test_tables_of_fits(arguments, table, capfd):
    assert main(["fit", "rows.parquet", *arguments, "--format", "csv"]) == 0
    inert_cells(capfd.readouterr().out)


def test_effects(table, tmp_path):
    assert (
        main(["fit", "rows.parquet", "y ~ `<script>` | g[`=x`] + g:h", "--effects", "e.csv"]) == 0
    )
    assert "'=1+1" in [row[1] for row in inert_cells((tmp_path / "e.csv").read_text())]


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t")])
def test_headings_of_predictions(name, separator, table, tmp_path):
    gr.multinomial("g ~ y", table).save("fit")
    assert main(["predict", "fit", "rows.parquet", "--output", name]) == 0
    rows = inert_cells((tmp_path / name).read_text(), separator)
    assert rows[0] == [f"fit[{label}]" for label in sorted(LABELS)]


def test_fits_side_by_side(table):
    odd = LABELS[3]
    fits = {
        odd: gr.ols("`<script>` ~ y + g | h", table, cluster="g"),
        "=2": gr.multinomial("g ~ `=x`", table),
        "3": gr.ols("y ~ `=x` | `<script>`", table.assign(**{"<script>": table.h})),
    }
    shown = gr.compare(fits, labels={"y": odd, "h": odd, "g": odd, "Rows": "@"}, stars={odd: 0.99})
    for html in gr.export(shown, "html"), shown._repr_html_():
        assert "&lt;script&gt;" in html
        assert "<script" not in html
    latex = gr.export(shown, "latex")
    assert not re.search(r"\\input|(?<!\\)\$|<", latex)
    rows = [line for line in latex.splitlines() if " & " in line]
    assert {len(re.findall(r"(?<!\\)&", row)) for row in rows} == {6}
    markdown = re.sub(r"\\.", "", gr.export(shown, "markdown"))
    assert "<" not in markdown
    assert {line.count("|") for line in markdown.splitlines() if "|" in line} == {8}
    inert_cells(gr.export(shown, "csv"))
