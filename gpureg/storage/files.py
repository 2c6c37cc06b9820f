"""Writing a file so that a failure leaves whatever was there before."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from gpureg.data.tables.files.formats import codec_of

Path = str | os.PathLike[str]

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(?:dev|proc/self)/fd/(\d{1,9})")


@contextmanager
def replacing_packed(path: Path) -> Iterator[Any]:
    """As `replacing`, but what is written is compressed if the name ends in .gz or the like."""
    with replacing(path) as file:
        if (codec := codec_of(os.fspath(path))) is None:
            yield file
            return
        import pyarrow as pa

        # Arrow closes what it writes to, and the file has yet to be synced.
        with (
            open(file.fileno(), "wb", closefd=False) as borrowed,
            pa.CompressedOutputStream(borrowed, codec) as packed,
        ):
            yield packed


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a new file that takes the place of `path` once it is complete."""
    path = os.path.expanduser(path)
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and (found := _DESCRIPTOR.fullmatch(path)):
        # It may lead to a file that the shell is appending to, which must keep what it has.
        number = int(found[2] or (1 if found[1] == "out" else 2))
        with open(number, "wb", closefd=False) as borrowed:
            yield borrowed
        return
    if mode is not None and not stat.S_ISREG(mode):
        # A pipe or a device cannot be replaced, and a folder raises here.
        with open(path, "wb") as special:
            yield special
        return
    # Renaming asks only the folder's permission.
    if mode is not None and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    target = os.path.realpath(path) if os.path.islink(path) else path
    temporary = os.path.join(os.path.dirname(target), f".gpureg-{os.urandom(8).hex()}")
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                os.chmod(temporary, stat.S_IMODE(mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            os.remove(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            raise OSError(error.errno, error.strerror, path) from None
        raise
