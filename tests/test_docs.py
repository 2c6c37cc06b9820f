"""The code in the README, the guide and the notebook runs."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

import gpureg as gr
from gpureg.cli.main import main

ROOT = Path(__file__).resolve().parents[1]


def blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert names["fit"].nobs == 333


def test_the_readme_shows_what_its_command_prints(capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(shlex.split(blocks("README.md", "sh")[0].rpartition("&&")[2])[1:]) == 0
    assert capfd.readouterr().out == blocks("README.md", "text")[0]


def test_the_reference_has_every_public_name():
    pages = "".join(path.read_text("utf-8") for path in (ROOT / "docs/reference").glob("*.rst"))
    names = {*gr.__all__, *(f"datasets.{name}" for name in gr.datasets.__all__), "sklearn"}
    assert set(re.findall(r":: gpureg\.(\S+)", pages)) == names - {"datasets"}


def test_the_workflow_runs_the_readmes_command():
    steps = blocks("README.md", "sh")[1].strip()
    assert steps in (ROOT / ".github/workflows/tests.yml").read_text("utf-8")


def test_notebook():
    notebook = nbformat.read(ROOT / "examples/penguins.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
