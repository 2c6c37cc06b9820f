"""How the process of the command ends when its streams fail, or it is interrupted."""

import os
import subprocess
import sys

import pytest

import gpureg as gr

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's devices")
FIT = ("fit", str(gr.datasets.PENGUINS), "body_mass_g ~ flipper_length_mm")


def ended(*arguments, redirection="", stdout=subprocess.PIPE, start=("-m", "gpureg")):
    # Only buffered output is still there to fail at exit.
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *start, *arguments]
    return subprocess.run(
        shell, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False
    )


@pytest.mark.parametrize("arguments", [FIT, ["--help"]])
def test_a_full_disk_gives_one_message(arguments):
    end = ended(*arguments, redirection="> /dev/full")
    assert end.returncode == 2
    assert end.stderr == "gpureg: error: [Errno 28] No space left on device\n"


@pytest.mark.parametrize("arguments", [FIT, ["--help"]])
def test_a_reader_that_has_left_is_no_error(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        end = ended(*arguments, stdout=pipe)
    assert (end.returncode, end.stderr) == (0, "")


def test_a_model_is_saved_without_standard_output(tmp_path):
    end = ended(*FIT, "--save", tmp_path / "fit.gpureg", redirection=">&-")
    assert (end.returncode, end.stderr) == (0, "")
    assert gr.load(tmp_path / "fit.gpureg").kind == "ols"


def test_without_standard_error_no_message_is_among_the_output():
    end = ended(*FIT[:2], "absent ~ 1", redirection="2>&-")
    assert (end.returncode, end.stdout) == (2, "")


def test_an_interrupt_during_the_imports_is_quiet():
    program = (
        "import signal, sys, gpureg.__main__ as command\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "sys.addaudithook(lambda event, facts: event == 'import' and facts[0] == 'numpy'"
        " and signal.raise_signal(signal.SIGINT))\n"
        "command.run()"
    )
    end = ended(*FIT, start=("-c", program))
    assert (end.returncode, end.stderr) == (130, "")
