"""The process of the `gpureg` command. On a small file, its start and its end are most of it."""

import atexit
import gc
import os
import sys
from typing import NoReturn

_EXTRAS = ("f2py", "testing", "polynomial", "ma", "random")


def run() -> NoReturn:
    """Do as `cli.main.main`, with the liberties that only the owner of a process may take."""
    statuses: list[int] = []
    # The first handler to be registered is the last to run.
    atexit.register(_skip_teardown, statuses)
    # Once loaded, OpenBLAS's idle threads would spin on the cores that are to parse the file.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Python has None for a stream that was closed, and `print` takes that for standard output.
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    # Imports make many objects and no garbage, so the collector is kept from walking over them.
    gc.disable()
    try:
        _unlist_numpy_extras()
        from gpureg.cli.main import main
    except KeyboardInterrupt:
        sys.exit(130)
    gc.freeze()
    gc.enable()
    statuses.append(main())
    sys.exit(statuses[0])


def _unlist_numpy_extras() -> None:
    """SciPy's import loads all that NumPy lists, half of its time. A use still loads them."""
    import numpy as np

    listed = [name for name in dir(np) if name not in _EXTRAS]
    vars(np).update(
        __all__=[name for name in np.__all__ if name not in _EXTRAS], __dir__=lambda: listed
    )


def _skip_teardown(statuses: list[int]) -> None:
    """End a command that ran its course, without taking each module apart."""
    if statuses == [0]:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    run()
