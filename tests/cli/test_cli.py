"""The gpureg command."""

import io
import json
import os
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
    [
        ([], "required"),
        (["fit", DATA, "body_mass ~ sex"], "Did you mean"),
        (["fit", "absent.csv", FORMULA], "No file"),
        (["fit", DATA, FORMULA, "--cov", "HC9"], "invalid choice"),
        (["fit", DATA, FORMULA, "--device", "cuda:99"], "GPU"),
        (["fit", DATA, FORMULA, "--save", DATA], "overwritten"),
        (["fit", DATA, FORMULA, "--save", "no/where"], "Cannot write"),
        (["fit", DATA, FORMULA, "--plot", "fit.doc"], ".png"),
        (["predict", DATA, DATA], "not a saved"),
        (["predict", "absent", DATA], "absent"),
    ],
)
def test_bad_input_gives_one_message(arguments, message, run, capfd):
    assert main(arguments) == 2
    out, error = capfd.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        (
            ["fit", "sex ~ body_mass_g", "--model", "logit", "--event", "female", "--firth"],
            lambda f: gr.logit(f, DATA, event="female", firth=True),
        ),
        (
            ["fit", FORMULA, "--model", "poisson", "--cov", "HC1"],
            lambda f: gr.glm(f, DATA, family="poisson", cov="HC1"),
        ),
        (
            ["fit", FORMULA, "--model", "ridge", "--cv", "loo"],
            lambda f: gr.ridge(f, DATA, cv="loo"),
        ),
        (
            ["fit", FORMULA, "--model", "lasso", "--cv", "year", "--rule", "1se"],
            lambda f: gr.lasso(f, DATA, cv="year", rule="1se"),
        ),
        (
            ["fit", FORMULA, "--model", "elastic-net", "--penalty", "3"],
            lambda f: gr.elastic_net(f, DATA, penalty=3),
        ),
        (
            ["fit", FORMULA, "--model", "pcr", "--n-components", "2"],
            lambda f: gr.pcr(f, DATA, n_components=2),
        ),
        (
            ["select", "body_mass_g ~ .", "--method", "mixed", "--keep", "year"],
            lambda f: gr.select(f, DATA, method="mixed", keep=["year"]),
        ),
    ],
)
def test_every_model(arguments, call, run):
    expected = call(arguments[1])
    assert (
        run(arguments[0], DATA, *arguments[1:], "--save", "model", "--plot", "plot.svg")
        == f"{expected}\n"
    )
    assert_close(
        pd.read_csv(io.StringIO(run("predict", "model", DATA)))["fit"],
        expected.predict(DATA),
        1e-13,
    )


def test_groups(run, capfd):
    printed = run("fit", DATA, FORMULA, "--by", "sex", "--format", "csv")
    assert_close(
        pd.read_csv(io.StringIO(printed))["se"],
        gr.ols_by(FORMULA, DATA, by="sex").se.ravel(),
        1e-13,
    )
    assert main(["fit", DATA, FORMULA, "--penalty", "1"]) == 2
    assert "--penalty does not apply to --model ols" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["-", "/dev/stdin"][: 1 + (os.name == "posix")])
def test_a_pipe_in_and_utf8_out(name):
    printed = subprocess.check_output(
        [sys.executable, "-m", "gpureg", "fit", name, "y ~ g", "--format", "json"],
        input="y,g\n1,Göteborg\n3,Győr\n2,Göteborg\n6,Győr\n".encode(),
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    row = json.loads(printed.decode())["table"][1]
    assert (row["name"], row["coef"]) == ("g[T.Göteborg]", pytest.approx(-3))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("o.csv.gz", pd.read_csv),
        ("o.CSV.BZ2", pd.read_csv),
        ("o.tsv.gz", pd.read_table),
        ("o.pq", pd.read_parquet),
        ("o.feather", pd.read_feather),
    ],
)
def test_the_output_is_what_its_name_says(name, read, run):
    run("fit", DATA, FORMULA, "--save", "model")
    run("predict", "model", DATA, "--interval", "confidence", "--output", name)
    assert_close(read(name)["fit"], gr.ols(FORMULA, DATA).predict(DATA), 1e-14)


@pytest.mark.parametrize("name", ["o.xlsx", "o.csv.xz", "o.parquet.gz"])
def test_an_output_that_cannot_be_what_its_name_says(name, run):
    run("fit", DATA, FORMULA, "--save", "model")
    assert main(["predict", "model", DATA, "--output", name]) == 2
    assert os.listdir() == ["model"]


def test_flags_for_files_from_r(run, tmp_path):
    (tmp_path / "r.csv").write_text('y,g\n7,1,NA\n5,2,NA\n3,4,"\\"E\\", U"\n9,6,"\\"E\\", U"\n')
    flags = ["--row-names", "--no-default-na", "--backslash-escapes", "--format", "json"]
    row = json.loads(run("fit", "r.csv", "y ~ g", *flags))["table"][1]
    assert (row["name"], row["coef"]) == ("g[T.NA]", pytest.approx(-3.5))


def test_a_prediction_interval_takes_the_new_rows_weights(run):
    run("fit", DATA, FORMULA, "--weights", "year", "--save", "model")
    fit = gr.ols(FORMULA, DATA, weights="year")
    for flags, weights in ([], "year"), (["--weights", "2.5"], 2.5):
        printed = run("predict", "model", DATA, "--interval", "prediction", *flags)
        expected = fit.predict_interval(DATA, "prediction", weights=weights)
        assert_close(pd.read_csv(io.StringIO(printed))["upper"], expected.upper, 1e-13)
