"""The code in the README, every page of the manual and the notebook runs."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

import gpureg as gr
from gpureg.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    # A warning about a fit is an error here, as in all the tests.
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page}, block {number}", "exec"), names)
    plt.close("all")
    if page in ("README.md", "docs/guide.md"):
        assert names["fit"].nobs == 333


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\((docs/\w+\.md)\)", (ROOT / "README.md").read_text("utf-8")))
    assert linked == set(PAGES) - {"README.md", "docs/index.md", "docs/changelog.md"}


def test_the_manual_has_every_flag_of_fit(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    pages = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("api.md", "data.md"))
    flags = [set(re.findall(r"--[a-z][\w-]*\w", text)) for text in (capsys.readouterr().out, pages)]
    assert "--cluster" in flags[0]
    assert flags[0] <= flags[1]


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
