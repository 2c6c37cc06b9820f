"""A program or a command imports only what it uses."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gpureg as gr
from gpureg.models import result

# No plain fit has a use for any of these.
UNUSED = {
    "pandas", "narwhals", "numba", "matplotlib", "tqdm", "dask", "sklearn", "scipy.linalg",
    "scipy.sparse", "pyarrow.compute", "pyarrow.parquet", "gpureg.absorb", "gpureg.search.subsets",
    "gpureg.search.penalised", "gpureg.models.batch", "gpureg.models.multinomial",
    "gpureg.report.estimates", "gpureg.inference.bootstrap", "gpureg.likelihood.margins",
}  # fmt: skip
FORMULA = "y ~ a + b"


def loaded_by(code, *arguments, folder=None):
    """Return the modules that are loaded at the end of a new process."""
    report = (
        "import atexit, os, sys; leave = os._exit\n"
        "def report(*_):\n"
        "    print('\\n', *sys.modules, flush=True); leave(0)\n"
        "atexit.register(report); os._exit = report\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", report + code, *arguments],
        capture_output=True,
        text=True,
        cwd=folder,
    )
    assert not done.stderr
    return set(done.stdout.splitlines()[-1].split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    rows = [f"{i % 7},{i * i % 11},{i % 5 + i / 9},{i % 3 % 2}" for i in range(60)]
    (folder / "d.csv").write_text("\n".join(["a,b,y,won", *rows]))
    gr.ols(FORMULA, folder / "d.csv").save(folder / "m.gpureg")
    return folder


@pytest.fixture(scope="module")
def with_tails():
    """The parts of SciPy that its special functions bring along, which vary with its version."""
    return {name for name in loaded_by("import scipy.special") if name.startswith("scipy.")}


def test_the_package_alone_loads_nothing():
    loaded = loaded_by("import gpureg")
    assert {name for name in loaded if name.startswith("gpureg")} == {"gpureg", "gpureg.errors"}
    assert "numpy" not in loaded


@pytest.mark.parametrize("fitter", ["ols", "logit"])
def test_a_plain_fit_loads_no_other_model_and_no_scipy(fitter):
    loaded = loaded_by(
        f"import gpureg as gr, numpy as np; x = np.arange(5); gr.{fitter}(x, x % 2).se"
    )
    assert "gpureg.models.wald" in loaded
    assert not loaded & {*UNUSED, "scipy", "pyarrow", "zipfile", "subprocess"}


@pytest.mark.parametrize(
    ("arguments", "used", "unused"),
    [
        (["fit", "d.csv", FORMULA, "--save", "new.gpureg"], (), ()),
        (["fit", "d.csv", FORMULA, "--cov", "HC3"], (), ()),
        (["fit", "d.csv", "won ~ a + b", "--model", "logit"], (), ()),
        (["fit", "d.csv", FORMULA, "--by", "won"], ("gpureg.models.batch", "scipy.sparse"), ()),
        (["fit", "d.csv", FORMULA, "--model", "lasso"], ("gpureg.search.penalised",), ("scipy",)),
        (["select", "d.csv", FORMULA], ("gpureg.search.subsets",), ()),
        (["predict", "m.gpureg", "d.csv"], (), ("scipy",)),
        (["predict", "m.gpureg", "d.csv", "--interval", "prediction"], (), ()),
        (["--version"], (), ("scipy", "pyarrow", "gpureg.models.result")),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_command_loads_only_what_it_uses(folder, with_tails, arguments, used, unused):
    loaded = loaded_by("from gpureg.__main__ import run; run()", *arguments, folder=folder)
    assert "gpureg.cli.main" in loaded
    assert not loaded & {
        *UNUSED.difference(used, with_tails),
        *unused,
        "numpy.f2py",
        "numpy.testing",
    }


@pytest.mark.parametrize(("formula", "status"), [(FORMULA, 0), ("y ~ absent", 2)])
def test_a_quick_exit_keeps_the_output_the_status_and_the_cleaning_up(folder, formula, status):
    code = (
        "import atexit, gpureg.__main__ as command, gpureg.cli.main as cli; fit = cli._fit\n"
        "cli._fit = lambda options: (atexit.register(print, 'cleaned'), fit(options))\n"
        "command.run()"
    )
    arguments = [sys.executable, "-c", code, "fit", folder / "d.csv", formula]
    done = subprocess.run(arguments, capture_output=True, text=True)
    summary = "" if status else gr.export(gr.ols(formula, folder / "d.csv"), "text")
    assert (done.returncode, done.stdout) == (status, f"{summary}cleaned\n")


@pytest.mark.parametrize("n_rows", [200, 10**7])
def test_scipys_blas_is_held_too_when_it_comes_after_the_first_fit(n_rows):
    loaded_by(
        "import os; os.environ['OPENBLAS_NUM_THREADS'] = '2'\n"
        "from threadpoolctl import threadpool_info\n"
        "from gpureg.backend import decompose, devices, place\n"
        f"for shape in (10**7, 3), ({n_rows}, 100):\n"
        "    with devices.working(place.HOST, *shape):\n"
        "        decompose.invert_upper(place.HOST.eye(shape[1]))\n"
        "        assert {each['num_threads'] for each in threadpool_info()} <= {1}\n"
    )


def test_blas_is_held_for_one_thread_after_another():
    loaded_by(
        "import os; os.environ['OPENBLAS_NUM_THREADS'] = '2'\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from threadpoolctl import threadpool_info\n"
        "from gpureg.backend import threads\n"
        "def counts():\n"
        "    with threads.holding_cores():\n"
        "        return {each['num_threads'] for each in threadpool_info()}\n"
        "assert counts() | ThreadPoolExecutor().submit(counts).result() <= {1}"
    )


def test_a_prediction_from_many_columns_needs_no_scipy(tmp_path, rng):
    X = rng.normal(size=(100, 41))
    gr.ols(X[:, 1:], X[:, 0]).save(path := tmp_path / "fit.json")
    loaded_by(
        "import sys, numpy as np, gpureg as gr\n"
        f"gr.load({str(path)!r}).predict(np.ones((100, 40)))\n"
        "assert 'scipy' not in sys.modules"
    )


def test_every_public_name_is_there_for_programs_and_for_type_checkers():
    names = {}
    exec("from gpureg import *", names)
    assert names.keys() - {"__builtins__"} == set(gr.__all__) <= set(dir(gr))
    declared = {
        each.name: node.module
        for node in ast.walk(ast.parse(Path(gr.__file__).read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gpureg")
        for each in node.names
    }
    assert declared == {name: getattr(names[name], "__module__", "gpureg") for name in gr.__all__}
    with pytest.raises(AttributeError, match="no attribute 'olss'"):
        gr.olss  # noqa: B018


def test_every_saved_kind_is_listed_with_its_module():
    for name in gr.__all__:
        getattr(gr, name)
    homes = {kind: each.__module__ for kind, each in result.Saved._kinds.items()}
    assert homes == {kind: f"gpureg.models.{name}" for kind, name in result._MODULES.items()}


def test_each_module_of_public_names_can_be_the_first_to_be_imported():
    """None may lean on what another has registered, such as a shared parameter's description."""
    loaded_by(
        "import sys, gpureg\n"
        "for module in gpureg._MODULES:\n"
        "    for name in [n for n in sys.modules if n.startswith('gpureg.models.')]:\n"
        "        vars(sys.modules['gpureg.models']).pop(name.split('.')[-1])\n"
        "        del sys.modules[name]\n"
        "    __import__(f'gpureg.{module}')\n"
    )
