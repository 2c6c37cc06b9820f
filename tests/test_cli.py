"""The gpureg command."""

import io
import json
import subprocess
import sys

import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.cli.main import main

DATA, FORMULA = str(gr.datasets.PENGUINS), "body_mass_g ~ flipper_length_mm + species"


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        assert main(arguments) == 0
        return capfd.readouterr().out

    return run


def test_fit_as_a_program():
    printed = subprocess.check_output(
        [sys.executable, "-m", "gpureg", "fit", DATA, FORMULA], text=True
    )
    assert printed == f"{gr.ols(FORMULA, DATA)}\n"


def test_options_and_formats(run, tmp_path):
    flags = ["--weights", "year", "--cluster", "island", "--device", "cpu"]
    expected = gr.ols(FORMULA, DATA, weights="year", cluster="island")
    found = json.loads(run("fit", DATA, FORMULA, *flags, "--format", "json", "--plot", "fit.png"))
    assert_close([row["se"] for row in found["table"]], expected.se, 1e-14)
    assert (found["nobs"], found["cov"], found["fvalue"]) == (342, "cluster", None)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    for form in ("csv", "markdown", "latex", "html"):
        assert run("fit", DATA, FORMULA, *flags, "--format", form) == gr.export(expected, form)


def test_csv_flags(run, tmp_path):
    gr.datasets.penguins().to_csv(
        tmp_path / "eu.csv", sep="\t", decimal=",", na_rep="-", index=False
    )
    assert run("fit", "eu.csv", FORMULA, "--sep", r"\t", "--decimal", ",", "--na", "-") == run(
        "fit", DATA, FORMULA
    )


def test_save_predict_and_compare(run):
    run("fit", DATA, FORMULA, "--cov", "HC3", "--save", "full.gpureg")
    expected = gr.ols(FORMULA, DATA, cov="HC3").predict_interval(DATA, "prediction").to_pandas()
    assert_close(
        pd.read_csv(io.StringIO(run("predict", "full.gpureg", DATA)))["fit"], expected["fit"], 1e-14
    )
    for name, read in ("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet):
        run("predict", "full.gpureg", DATA, "--interval", "prediction", "--output", name)
        pd.testing.assert_frame_equal(read(name), expected)
    run("fit", DATA, "body_mass_g ~ species", "--save", "small.gpureg")
    assert run("compare", "small.gpureg", "full.gpureg").split()[:2] == ["small", "full"]


def test_info(run):
    assert f"gpureg {gr.__version__}" in run("info")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required"), (["fit", DATA, "body_mass ~ sex"], "Did you mean"), (["fit", "absent.csv", FORMULA], "No file"),
     (["fit", DATA, FORMULA, "--cov", "HC9"], "invalid choice"), (["fit", DATA, FORMULA, "--device", "cuda:99"], "GPU"),
     (["fit", DATA, FORMULA, "--save", DATA], "overwritten"), (["fit", DATA, FORMULA, "--save", "no/where"], "Cannot write"),
     (["fit", DATA, FORMULA, "--plot", "fit.doc"], ".png"), (["predict", DATA, DATA], "not a saved"), (["predict", "absent", DATA], "absent")],
)  # fmt: skip
def test_bad_input_gives_one_message(arguments, message, run, capfd):
    assert main(arguments) == 2
    out, error = capfd.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error
