"""Formulas mean what they do in R. reference/make.R made the rows and lm's answers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.data.encoding import encoding

FOLDER = Path(__file__).with_name("reference")
ANSWERS = json.loads((FOLDER / "answers.json").read_bytes())
ROWS = pd.read_csv(FOLDER / "rows.csv")


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("right", ANSWERS)
def test_the_model_is_that_of_lm(right):
    fit, expected = gr.ols(f"y ~ {right}", ROWS), ANSWERS[right]
    assert fit.rank == expected["rank"]
    assert_close(np.sum(fit.residuals**2), expected["rss"], 1e-9)
    assert_close(fit.predict(ROWS[:3]), expected["fitted"], 1e-8, 1e-10)
    if "coef" in expected:
        assert_close(fit.coef, expected["coef"], 1e-9)


@pytest.mark.parametrize(
    ("contrasts", "message"),
    [
        ("contr.treatment(3)", "it is a level too"),
        ("contr.treatment(4, base=2)", "have 3 levels"),
        ("contr.sum(2)", "have 3 levels"),
        ("contr.treatment(4)", "no used row has the reference"),
    ],
)
def test_a_number_of_levels_must_be_right_and_not_a_level(contrasts, message):
    with pytest.raises(gr.DataError, match=message):
        gr.ols(f"y ~ C(k, {contrasts})", ROWS.assign(k=ROWS.m // 10))


def test_a_number_that_can_only_be_a_level_is_the_reference(tmp_path, monkeypatch):
    rows = ROWS.assign(k=ROWS.m // 10)
    expected = gr.ols("y ~ C(k, Treatment(3))", rows)
    assert_close(gr.ols("y ~ C(m, contr.treatment(30))", rows).coef, expected.coef, 1e-12)
    # So was any number in the models of the first version.
    with monkeypatch.context() as earlier:
        earlier.setattr(encoding, "_check_count", lambda *_: None)
        gr.ols("y ~ C(k, contr.treatment(3))", rows).save(tmp_path / "fit")
    assert_close(gr.load(tmp_path / "fit").predict(rows), expected.fitted, 1e-10)


def test_an_accumulator_does_not_take_the_number_of_levels_for_one():
    accumulator = gr.Accumulator("y ~ C(m, contr.treatment(3))")
    accumulator.update(ROWS)
    with pytest.raises(gr.FormulaError, match="levels="):
        accumulator.fit()
