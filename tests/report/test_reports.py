"""Plots, comparisons and exports."""

import csv
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, conditioned, on_backend, x, y, z

import gpureg as gr

ODD = ["<b>", "5% of $a_b$", "=1+1", r"a|b\c"]


@pytest.fixture
def odd_fit(rng):
    data = {name: rng.normal(size=60) for name in ODD} | {
        "g": np.resize(["$", "$\\frac$", "<i>"], 60)
    }
    return gr.ols("`$y$` ~ .", data | {"$y$": rng.normal(size=60)})


def test_names_stay_text_in_every_format(odd_fit):
    for what in odd_fit, gr.compare({"<u>_$": odd_fit}), odd_fit.anova():
        html, latex, markdown = (gr.export(what, form) for form in ("html", "latex", "markdown"))
        assert not re.search("<[biu]>", html)
        assert "&lt;b&gt;" in html
        assert r"5\% of \$a\_b\$" in latex
        assert r"a\textbar{}b\textbackslash{}c" in latex
        assert not re.search(r"(?<!\\)[%$_]", latex)
        assert r"| \<b\> |" in markdown
        assert r"| a\|b\\c |" in markdown
        assert "'=1+1" in [row[0] for row in csv.reader(io.StringIO(gr.export(what, "csv")))]
        assert set(ODD) <= {row["name"] for row in json.loads(gr.export(what, "json"))["table"]}


def test_names_stay_text_in_plots(odd_fit):
    for figure in (
        odd_fit.plot(),
        odd_fit.plot_coef(),
        odd_fit.plot_effect("g"),
        odd_fit.plot_effect(ODD[1]),
    ):
        # Matplotlib would fail on the level that looks like broken mathematics.
        assert figure._repr_png_().startswith(b"\x89PNG")
    assert r"5% of \$a_b\$" in [
        label.get_text() for label in odd_fit.plot_coef().axes[0].get_yticklabels()
    ]


def test_csv_and_json_keep_every_digit(tmp_path):
    fit = gr.ols(x, -y)
    gr.export(fit, "csv", tmp_path / "fit.csv")
    assert [
        float(row["coef"]) for row in csv.DictReader((tmp_path / "fit.csv").open())
    ] == fit.coef.tolist()
    assert json.loads(gr.export(fit, "json"))["rsquared"] == fit.rsquared


@pytest.mark.parametrize("separator", ",;\t")
def test_no_text_starts_a_spreadsheet_formula(separator):
    texts = [f"{before}{mark}=1" for before in ("", "a") for mark in '\r\n;\t," \u00a0']
    text = gr.export(pd.DataFrame({"v": pd.array([None, -2] * 8, "Int64")}, index=texts), "csv")
    rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
    assert len(rows) == 17
    assert not any(cell.lstrip().startswith("=") for row in rows for cell in row)
    assert text.endswith(",-2\n")


def test_an_export_is_compressed_if_its_name_says_so(tmp_path):
    gr.export(gr.ols(x, y), "csv", tmp_path / "fit.csv.gz")
    assert_close(pd.read_csv(tmp_path / "fit.csv.gz")["coef"], [1, 2], 1e-12)


def test_compare(xp):
    small = gr.ols(xp(x), xp(y), names=["x"])
    large = gr.ols(np.column_stack([z, x]), y, names=["z", "x"])
    table = gr.compare({"small": small, "large": large})
    assert_close(table.loc["x"], [2, large.coef[2]], 1e-13)
    assert_close(table.loc["z (se)"], [np.nan, large.se[1]], 0)
    assert_close(table.loc["AIC"], [small.aic, large.aic], 0)
    with pytest.raises(gr.DataError, match="a is of type int"):
        gr.compare({"a": 1})


def test_diagnostics_count_each_copy_of_a_row(xp):
    counts = np.array([3, 1, 0, 2, 5, 1, 1, 4])
    found = gr.ols(xp(x), xp(y + z), frequencies=xp(counts)).plot().axes[1]
    expected = gr.ols(np.repeat(x, counts), np.repeat(y + z, counts)).plot().axes[1]
    assert_close(drawn(found), drawn(expected), 1e-10)


def drawn(axes):
    return np.concatenate([line.get_xydata() for line in axes.lines if line.get_marker() == "o"])


def test_diagnostics_of_many_rows_keep_the_extremes(xp, rng, small_blocks):
    small_blocks(100_000)
    X, response = conditioned(rng, 60_000, 2, 1)
    response[12_345] += 40
    X[54_321] += 30
    response[54_321] = gr.ols(X[:9999], response[:9999]).predict(X[54_321])[0]
    fit = gr.ols(xp(X), xp(response))
    shape, normal, _, influence = fit.plot().axes
    measures = fit.influence().to_pandas()
    assert 3000 < len(drawn(shape)) < 5000
    assert_close(drawn(shape)[:, 1].max(), xp.host(fit.residuals).max(), 1e-12)
    assert_close(drawn(normal)[:, 1].min(), measures.rstandard.min(), 1e-12)
    assert_close(drawn(influence)[:, 0].max(), measures.hat[54_321], 1e-12)
    assert "12345" in [text.get_text() for text in shape.texts]


def test_effect_plots_show_the_predictions(xp):
    penguins = gr.datasets.penguins().dropna().reset_index()
    fit = gr.ols("body_mass_g ~ poly(bill_length_mm, 2) + species", on_backend(penguins, xp))
    grid, curve = fit.plot_effect("bill_length_mm").axes[0].lines[-1].get_data()
    assert_close(grid[[0, -1]], penguins.bill_length_mm.agg(["min", "max"]), 0)
    species = ["Adelie", "Chinstrap", "Gentoo"]
    each = [fit.predict({"bill_length_mm": grid, "species": level}) for level in species]
    assert_close(curve, np.mean(each, axis=0), 1e-12)
    new = {"bill_length_mm": penguins.bill_length_mm.mean(), "species": species}
    assert_close(fit.plot_effect("species").axes[0].lines[-1].get_ydata(), fit.predict(new), 1e-12)
    line = gr.ols(xp(x), xp(y)).plot_effect("x1").axes[0].lines[-1]
    assert_close(line.get_ydata(), 1 + 2 * line.get_xdata(), 1e-12)
    with pytest.raises(gr.DataError, match="Did you mean 'species'"):
        fit.plot_effect("Species")
