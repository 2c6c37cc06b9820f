"""The script that `background` runs. Its arguments are the cache, a key and the import path."""

import os
import sys
import threading
from ast import literal_eval
from contextlib import suppress
from pathlib import Path


def _end_with_parent(folder: str) -> None:
    """The pipe closes however the parent ends, even if it is killed."""
    os.read(0, 1)
    with suppress(OSError):
        for draft in Path(folder).glob(f"*.{os.getpid()}.draft"):
            draft.unlink()
    os._exit(0)


def _main(folder: str, key: str, paths: str) -> None:
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    if sys.platform != "win32":
        import fcntl

        # The workers of a pool all ask at once. One compiles, and the rest then find it done.
        with suppress(OSError):
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        os.nice(3)
    sys.path[:] = literal_eval(paths)
    from gpureg.backend.kernels import jit

    jit.prepared(literal_eval(key))


if __name__ == "__main__":
    _main(*sys.argv[1:])
