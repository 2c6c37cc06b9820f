"""The process of the `gpureg` command. On a small file, its start and its end are most of it."""

import atexit
import gc
import os
import sys
from importlib import util
from typing import NoReturn

# SciPy's import touches every part of NumPy. These take a third of that time, and go unused.
_UNUSED = ("f2py", "testing", "polynomial")


def run() -> NoReturn:
    """Do as `cli.main.main`, with the liberties that only the owner of a process may take."""
    statuses: list[int] = []
    # The first handler to be registered is the last to run.
    atexit.register(_skip_teardown, statuses)
    # Once loaded, OpenBLAS's idle threads would spin on the cores that are to parse the file.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Imports make many objects and no garbage, so the collector is kept from walking over them.
    gc.disable()
    _defer_unused_numpy()
    from gpureg.cli.main import main

    gc.freeze()
    gc.enable()
    statuses.append(main())
    sys.exit(statuses[0])


def _defer_unused_numpy() -> None:
    import numpy as np

    for name in _UNUSED:
        spec = util.find_spec(f"numpy.{name}")
        if spec and spec.loader and spec.name not in sys.modules:
            spec.loader = util.LazyLoader(spec.loader)
            module = sys.modules[spec.name] = util.module_from_spec(spec)
            spec.loader.exec_module(module)
            setattr(np, name, module)


def _skip_teardown(statuses: list[int]) -> None:
    """End a command that ran its course, without taking each module apart."""
    if statuses == [0]:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    run()
