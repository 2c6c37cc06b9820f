"""Processes that compile kernels into the cache, and end with the one that started them.

A thread would hold the interpreter's lock against the fits, and could not be stopped at exit.
They are fresh interpreters, so the user's script is never imported again.
"""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpureg.backend.kernels import store

if TYPE_CHECKING:
    import subprocess

_SCRIPT = Path(__file__).with_name("background_main.py")
_started: dict[store.Key, "subprocess.Popen[bytes]"] = {}
# What a fork inherited. Dropping them would warn that they still run.
_foreign: list["subprocess.Popen[bytes]"] = []


def start(key: store.Key) -> bool:
    """Start compiling, unless that has been tried or cannot work."""
    import subprocess

    # In a frozen or embedding program, the executable is that program.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if key in _started or not is_python or hasattr(sys, "frozen") or not store.is_writable():
        return False
    # The working folder may have changed since the package was found in it.
    paths = [os.path.abspath(path) for path in (*sys.path, str(Path(__file__).parents[3]))]
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, store.folder(), ascii(key), ascii(paths)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=_environment(),
            # Ctrl-C is meant for a fit.
            process_group=0 if os.name == "posix" else None,
        )
    except OSError:
        return False
    # Another thread may have been quicker.
    if _started.setdefault(key, process) is not process:
        _end(process)
    return True


def _environment() -> dict[str, str]:
    own = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    if os.environ.get("NUMBA_CACHE_DIR"):
        own["NUMBA_CACHE_DIR"] = str(store.folder().parent)
    return {**os.environ, **own}


def is_compiling(key: store.Key) -> bool:
    return key in _started and _started[key].poll() is None


def stop(key: store.Key) -> None:
    if key in _started:
        _end(_started[key])


def _end(process: "subprocess.Popen[bytes]") -> None:
    """The kernels that it has finished stay in the cache, so a later process goes on from there."""
    import subprocess

    process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    _close_pipe(process)
    store.remove_drafts(process.pid)


def _close_pipe(process: "subprocess.Popen[bytes]") -> None:
    if process.stdin:
        process.stdin.close()


@atexit.register
def _stop_all() -> None:
    for key in list(_started):
        stop(key)


def _disown() -> None:
    for process in _started.values():
        _close_pipe(process)
    _foreign.extend(_started.values())
    _started.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
