"""What the command writes loses neither a file nor a digit."""

import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.cli.main import main

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs /dev/stdout")


@pytest.fixture
def rows(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    d = pd.DataFrame(rng.normal(size=(30, 3)), columns=["y", "x", "t"])
    d["id"], d["dose"] = 2**60 + np.arange(30) % 3, np.arange(30) % 2 + 0.5
    d.to_csv("rows.csv", index=False)
    gr.ols("y ~ x + offset(t)", d).save("model")
    return d


def run(*arguments, **streams):
    root = os.path.dirname(os.path.dirname(gr.__file__))
    command = [sys.executable, "-m", "gpureg", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([root, *sys.path])}
    return subprocess.run(command, env=environment, check=False, **streams).returncode


@on_posix
def test_standard_output_by_name_is_appended_to(rows, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("ab") as file:
        assert run("predict", "model", "rows.csv", "--output", "/dev/stdout", stdout=file) == 0
    lines = log.read_text().splitlines()
    assert (lines[:2], len(lines)) == (["earlier", "fit"], 32)


@on_posix
def test_the_file_on_standard_input_is_an_input(rows, tmp_path):
    before = (tmp_path / "rows.csv").read_bytes()
    with open("rows.csv", "rb") as file:
        assert run("predict", "model", "-", "--output", "rows.csv", stdin=file) == 2
    assert (tmp_path / "rows.csv").read_bytes() == before


def test_a_model_in_the_home_folder_is_an_input(rows, tmp_path, monkeypatch, capsys):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    assert main(["predict", "~/model", "rows.csv", "--output", "model"]) == 2
    assert "would be overwritten" in capsys.readouterr().err


def test_a_protected_file_is_not_replaced(rows, tmp_path, monkeypatch):
    before, access = (tmp_path / "model").read_bytes(), os.access
    # No mode stops the superuser, as whom the tests may run.
    monkeypatch.setattr(os, "access", lambda path, mode: path != "model" and access(path, mode))
    assert main(["fit", "rows.csv", "y ~ t", "--save", "model"]) == 2
    assert (tmp_path / "model").read_bytes() == before


def test_effects_keep_long_identifiers_beside_fractions(rows):
    assert main(["fit", "rows.csv", "y ~ x | id + dose", "--effects", "effects.csv"]) == 0
    levels = pd.read_csv("effects.csv", dtype=str).level.tolist()
    assert levels == [*(str(2**60 + i) for i in range(3)), "0.5", "1.5"]


def test_the_offset_of_predictions_may_be_a_number(rows, capsys):
    assert main(["predict", "model", "rows.csv", "--offset", "0"]) == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out)).fit
    assert_close(
        found.to_numpy(), np.polyval(np.polyfit(rows.x, rows.y - rows.t, 1), rows.x), 1e-10
    )
