"""Writing a file so that a failure leaves whatever was there before."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from gpureg.data.tables.files.formats import codec_of

Path = str | os.PathLike[str]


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
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device cannot be replaced, and a folder raises here.
        with open(path, "wb") as special:
            yield special
        return
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".gpureg-{secrets.token_hex(8)}")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        if error.filename == temporary:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    finally:
        with suppress(OSError):
            os.remove(temporary)
