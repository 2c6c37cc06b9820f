"""The saved format: an uncompressed ZIP of one JSON header and float64 arrays in .npy form."""

import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpureg.errors import DataError
from gpureg.storage.files import Path, replacing

FORMAT = "gpureg"
VERSION = 1
_HEADER = "model.json"

# Nested dicts and lists of JSON values and NumPy arrays.
Record = dict[str, Any]


def write(path: Path, record: Record) -> None:
    """Write a record. In the header, each array is {"$array": the name of its entry}."""
    arrays: list[Any] = []

    def reference(array: Any) -> dict[str, str]:
        arrays.append(np.asarray(array, dtype="<f8", order="C"))
        return {"$array": f"{len(arrays) - 1}.npy"}

    header = json.dumps({"format": FORMAT, "version": VERSION, **record}, default=reference)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # An entry made this way has a fixed date, so the same model gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_HEADER), header)
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, version=(1, 0), allow_pickle=False)


@contextmanager
def reading(path: Path) -> Iterator[Record]:
    """Give a file's record. Whatever goes wrong in making sense of it is reported as damage."""
    with open(os.path.expanduser(path), "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_sizes(archive, os.fstat(file.fileno()).st_size)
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


def _check_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    entries = archive.infolist()
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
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


def _read_array(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as entry:
        np.lib.format.read_magic(entry)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(entry)
        if (
            by_column
            or dtype != "<f8"
            or 8 * math.prod(shape) != archive.getinfo(name).file_size - entry.tell()
        ):
            raise ValueError(f"{name} declares a size or a type that it does not have.")
        return np.frombuffer(entry.read(), dtype).astype(np.float64).reshape(shape)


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
