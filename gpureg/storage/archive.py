"""The saved format: an uncompressed ZIP of one JSON header and float64 arrays in .npy form."""

import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from gpureg.errors import DataError
from gpureg.storage.files import Path, replacing

if TYPE_CHECKING:
    from zipfile import ZipFile

FORMAT = "gpureg"
VERSION = 1
_HEADER = "model.json"
# zipfile seeks several times for each entry, so a file up to this size is handled in memory.
_SMALL_BYTES = 1 << 20
# A .npy entry starts with a magic string of 8 bytes, and 2 for the length of its description.
_LEAD = 10

# Nested dicts and lists of JSON values and NumPy arrays.
Record = dict[str, Any]


def write(path: Path, record: Record) -> None:
    """Write a record. In the header, each array is {"$array": the name of its entry}."""
    arrays: list[Any] = []

    def reference(array: Any) -> dict[str, str]:
        arrays.append(np.asarray(array, dtype="<f8", order="C"))
        return {"$array": f"{len(arrays) - 1}.npy"}

    header = json.dumps({"format": FORMAT, "version": VERSION, **record}, default=reference)
    with replacing(path) as file:
        if len(header) + sum(array.nbytes for array in arrays) > _SMALL_BYTES:
            _pack(file, header, arrays)
        else:
            _pack(whole := io.BytesIO(), header, arrays)
            file.write(whole.getvalue())


def _pack(file: BinaryIO, header: str, arrays: list[Any]) -> None:
    from zipfile import ZipFile, ZipInfo

    with ZipFile(file, "w") as archive:
        # An entry made this way has a fixed date, so the same model gives the same bytes.
        archive.writestr(ZipInfo(_HEADER), header)
        for number, array in enumerate(arrays):
            with archive.open(ZipInfo(f"{number}.npy"), "w", force_zip64=True) as entry:
                entry.write(_description(array.shape))
                entry.write(array.reshape(-1).view(np.uint8))


@lru_cache(maxsize=64)
def _description(shape: tuple[int, ...]) -> bytes:
    facts = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(written := io.BytesIO(), facts)
    return written.getvalue()


@contextmanager
def reading(path: Path) -> Iterator[Record]:
    """Give a file's record. Whatever goes wrong in making sense of it is reported as damage."""
    from zipfile import ZipFile

    with open(os.path.expanduser(path), "rb") as file:
        try:
            size = os.fstat(file.fileno()).st_size
            with ZipFile(file if size > _SMALL_BYTES else io.BytesIO(file.read(size))) as archive:
                _check_sizes(archive, size)
                text = archive.read(_HEADER)
                _check_version(json.loads(text), path)
                unread = set(archive.namelist())

                def with_arrays(value: Record) -> Any:
                    if "$array" not in value:
                        return value
                    unread.remove(value["$array"])
                    return _read_array(archive, value["$array"])

                record = json.loads(text, object_hook=with_arrays)
            yield record
        except _TooNew:
            raise
        # zipfile, json and NumPy raise a dozen kinds between them.
        except Exception as error:
            reason = f"{error} is absent" if type(error) is KeyError else str(error)
            raise DataError(
                f"{path} is damaged, or is not a saved gpureg model: {reason[:200]}"
            ) from error


class _TooNew(DataError):
    pass


def _check_sizes(archive: "ZipFile", file_size: int) -> None:
    from zipfile import ZIP_STORED

    entries = archive.infolist()
    if any(entry.compress_type != ZIP_STORED for entry in entries):
        raise ValueError("it is compressed.")
    if sum(max(entry.file_size, entry.compress_size) for entry in entries) > file_size:
        raise ValueError("it declares more bytes than it has.")


def _check_version(header: Record, path: Path) -> None:
    if header["format"] != FORMAT or type(header["version"]) is not int or header["version"] < 1:
        raise ValueError("its header names another format.")
    if header["version"] > VERSION:
        raise _TooNew(
            f"{path} has format version {header['version']}, and this gpureg reads up to version "
            f"{VERSION}. Upgrade to a newer gpureg."
        )


def _read_array(archive: "ZipFile", name: str) -> Any:
    content = archive.read(name)
    start = _LEAD + int.from_bytes(content[_LEAD - 2 : _LEAD], "little")
    shape, by_column, dtype = _described(content[:start])
    if by_column or dtype != "<f8" or 8 * math.prod(shape) != len(content) - start:
        raise ValueError(f"{name} declares a size or a type that it does not have.")
    return np.frombuffer(content, dtype, offset=start).astype(np.float64).reshape(shape)


@lru_cache(maxsize=64)
def _described(description: bytes) -> tuple[tuple[int, ...], bool, Any]:
    np.lib.format.read_magic(stream := io.BytesIO(description))
    return np.lib.format.read_array_header_1_0(stream)


def field(record: Record, name: str, *kinds: type) -> Any:
    """Return a field, which must have one of these types."""
    if type(record[name]) not in kinds:
        raise ValueError(f"{name} has the wrong type.")
    return record[name]


def items(record: Record, name: str, *kinds: type) -> tuple[Any, ...]:
    """Return a list's items, which must each have one of these types."""
    if not all(type(item) in kinds for item in field(record, name, list)):
        raise ValueError(f"{name} has an item of the wrong type.")
    return tuple(record[name])


def count(record: Record, name: str, least: int = 0) -> int:
    if not least <= field(record, name, int) < 2**62:
        raise ValueError(f"{name} is out of range.")
    return record[name]


def array(record: Record, name: str, *shape: int | None) -> Any:
    """Return an array, which must have this shape. None allows any length."""
    found = record[name]
    if (
        not isinstance(found, np.ndarray)
        or found.ndim != len(shape)
        or any(n not in (None, m) for n, m in zip(shape, found.shape, strict=True))
    ):
        raise ValueError(f"{name} has the wrong shape.")
    return found


def optional_array(record: Record, name: str, *shape: int | None) -> Any:
    return None if record[name] is None else array(record, name, *shape)
