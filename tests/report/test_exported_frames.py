"""Exports keep every column and character of a table that the user made."""

import json

import pandas as pd

import gpureg as gr


def test_columns_of_one_name_are_all_kept():
    table = pd.DataFrame([[1.5, 2.5, 3.5, "b"]], ["a"], ["coef", "coef", "coef.1", "name"])
    lines = gr.export(table, "markdown").splitlines()
    assert lines[0] == "|  | coef | coef.2 | coef.1 | name |"
    assert lines[2] == "| a | 1.500 | 2.500 | 3.500 | b |"
    assert json.loads(gr.export(table, "json"))["table"] == [
        {"name": "a", "coef": 1.5, "coef.2": 2.5, "coef.1": 3.5, "name.1": "b"}
    ]


def test_a_column_called_p_may_hold_other_numbers():
    def shown(*values):
        return gr.export(pd.DataFrame({"p": values}), "text").split()[2::2]

    assert shown(-2.5, 0.0, 0.5) == ["-2.500", "0", "0.5000"]
    assert shown(0.0, 0.5) == ["<1e-300", "0.5000"]


def test_every_kind_of_missing_value_is_blank():
    table = pd.DataFrame({"n": pd.array([None], "Int64"), "day": [pd.NaT], "note": [None]})
    assert gr.export(table, "markdown").splitlines()[2] == "| 0 |  |  |  |"
    (row,) = json.loads(gr.export(table, "json"))["table"]
    assert row == {"name": 0, "n": None, "day": None, "note": None}


def test_latex_neither_joins_characters_nor_stops_at_them():
    latex = gr.export(pd.DataFrame({"n": 1}, ["a---b", "?`''", "Δβ₂ ≥ ω"]), "latex")
    assert latex.isascii()
    assert "a-{}-{}-b" in latex
    assert r"?\textasciigrave{}\textquotesingle{}\textquotesingle{}" in latex
    codes = r"\Delta", r"\beta", r"\sb{2}", r"\geq", r"\omega"
    assert "".join(rf"\ensuremath{{{code}}}" for code in codes) in latex.replace(" ", "")
