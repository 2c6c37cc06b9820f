"""The files that a path stands for, and the columns that their folders' names hold."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from gpureg.data.csv_options import MISSING, CsvFile
from gpureg.data.tables.files.formats import OTHER_FORMATS, named_format, suffix_of
from gpureg.data.tables.files.gaps import Gaps
from gpureg.data.tables.levels import as_value
from gpureg.errors import DataError, listed, warn

_ABSENT = "__HIVE_DEFAULT_PARTITION__"
# Delta Lake, Hudi and Iceberg keep the files of deleted rows, and only their logs say which.
_TABLE_LOGS = ("_delta_log", ".hoodie", ".metadata.json")
# Files that may well hold rows, though their names state no format.
_UNNAMED = ("", ".txt", ".dat", ".data")
# Spark's part-00001 and Hive's 000001_0.
_PART = re.compile(r"part[-._]?\d|\d+(_\d+|_copy)*(\.\w+)*$")
# What follows the stem in a.csv, a.csv.gz and a.snappy.parquet.
_CODEC = r"(\.(snappy|gz|gzip|zstd?|lz4|bz2))?"
_ENDINGS = re.compile(rf"{_CODEC}\.\w+{_CODEC}$", re.IGNORECASE)
_NOTES = re.compile(r"readme|licen[cs]e|makefile|.*\.json$", re.IGNORECASE)


def matching_paths(pattern: str) -> list[str]:
    """Return the files of a path, a folder or a glob, in their natural order.

    The paths are absolute, so that a later change of directory does no harm.
    """
    if "\0" in pattern:
        raise DataError(f"No file matches {pattern[:300]!r}.")
    pattern = os.path.expanduser(pattern)
    if os.path.isfile(pattern):
        return [os.path.abspath(pattern)]
    paths: set[str] = set()
    has_folders = False
    for match in [pattern] if os.path.exists(pattern) else _matches(pattern):
        path = os.path.abspath(match)
        has_folders |= (is_folder := os.path.isdir(path))
        paths.update(_data_files(path) if is_folder else [path])
    if not paths:
        remote = " Only local files are read." if "://" in pattern else ""
        raise DataError(f"No file matches {pattern[:300]!r}.{remote}")
    for path in paths:
        if not os.path.isfile(path):
            raise DataError(
                f"{path} is a pipe, a device or a broken link. The rows are read more than once, "
                "so they must be in a file."
            )
    found = sorted(paths, key=lambda path: (list(map(_natural, PurePath(path).parts)), path))
    _refuse_copies(found)
    _refuse_links(found, _root(pattern))
    if has_folders:
        _refuse_nesting(found)
    return found


def _refuse_copies(paths: list[str]) -> None:
    stems: dict[str, str] = {}
    # Spark and Dask write a table as a folder with a file's name.
    for path in filter(named_format, [*paths, *map(os.path.dirname, paths)]):
        if (first := stems.setdefault(_ENDINGS.sub("", path), path)) != path:
            raise DataError(
                f"{first} and {path} look like the same rows in two formats, which would count "
                'twice. To choose the files, pass a glob such as "folder/*.csv".'
            )


def _refuse_links(paths: list[str], root: str) -> None:
    """Refuse a link such as latest.csv. Those into a store outside may share a file by chance."""
    inside, names = os.path.realpath(root), dict[str, str]()
    for path in paths:
        real = os.path.realpath(path)
        if (first := names.setdefault(real, path)) != path and PurePath(real).is_relative_to(
            inside
        ):
            raise DataError(
                f"{first} and {path} are one file, through a link, so its rows would count twice. "
                'To choose the files, pass a glob such as "folder/20*.csv".'
            )


def _refuse_nesting(paths: list[str]) -> None:
    """Refuse files beside a folder of others, such as old/, but for year=2024/ and a.csv/."""
    folders = {PurePath(path).parent: path for path in reversed(paths)}
    for folder, path in folders.items():
        for above in folder.parents:
            if above not in folders:
                continue
            name = folder.relative_to(above).parts[0]
            if "=" not in name and not named_format(name):
                raise DataError(
                    "There is data both in a folder and in one within it, which may hold copies: "
                    f'{folders[above]} and {path}. Pass a glob: "folder/*.csv" for the top alone, '
                    'or "folder/**/*.csv" for all.'
                )


def _matches(pattern: str) -> Iterator[str]:
    """Yield what a glob matches, but for a writer's own files, unless it spells their names."""
    root = _root(pattern)
    spelled = [part for part in PurePath(pattern).parts if part.startswith(("_", "."))]
    for match in glob.glob(pattern, recursive=True):
        _refuse_log(match)
        names = PurePath(os.path.relpath(match, root)).parts
        names = names[:-1] if named_format(match) else names
        if all(
            any(fnmatch(name, part) for part in spelled) for name in filter(_is_bookkeeping, names)
        ):
            yield match


def _root(pattern: str) -> str:
    """Return a folder itself, or the folder above a glob's first wildcard."""
    if os.path.exists(pattern):
        return os.path.abspath(pattern)
    fixed = takewhile(lambda part: glob.escape(part) == part, PurePath(pattern).parts)
    return os.path.abspath(PurePath(*fixed))


def _is_bookkeeping(name: str) -> bool:
    """Say whether a name is one of a writer's own, such as _SUCCESS, _metadata or .part-0.crc."""
    is_data = "=" in name or named_format(name) == "CSV"
    return name.startswith(".") or (name.startswith("_") and not is_data)


def _data_files(folder: str) -> list[str]:
    """Return the files within a folder, at any depth, without its notes, scripts and pictures."""
    try:
        paths = list(_within(folder, ()))
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error}") from error
    unnamed = [path for path in paths if suffix_of(path) in _UNNAMED and not _is(_NOTES, path)]
    taken = [*filter(named_format, paths), *(path for path in unnamed if _is(_PART, path))]
    taken = taken or unnamed or paths
    others = filter(_may_hold_rows, paths)
    if left := sorted({*unnamed, *others} - set(taken)):
        warn(
            f"Of the files in {folder}, these were not read: "
            f"{listed([os.path.relpath(path, folder) for path in left])}. To choose the files, "
            'pass a glob such as "folder/*.csv".'
        )
    return taken


def _may_hold_rows(path: str) -> bool:
    """A name may also end in a number or a date, as a.csv.1 and sales.2024-01 do."""
    suffix = suffix_of(path)
    return (suffix in OTHER_FORMATS or suffix[1:2].isdigit()) and not _is(_NOTES, path)


def _is(kind: re.Pattern[str], path: str) -> bool:
    return bool(kind.match(os.path.basename(path)))


def _refuse_log(path: str) -> None:
    if path.endswith(_TABLE_LOGS):
        raise DataError(
            f"{path} is the log of a Delta Lake, Hudi or Iceberg table, whose files include "
            "deleted rows. Load the table with its own library, and pass that."
        )


def _within(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        return
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        _refuse_log(path)
        if not _is_bookkeeping(name):
            yield from _within(path, (*above, real)) if os.path.isdir(path) else [path]


def _natural(name: str) -> list[Any]:
    """Return a key under which part.2 comes before part.10, and t=-1 before t=0.25 and t=0.5."""
    key, equals, text = unquote(name).partition("=")
    if equals and (value := as_value(text)) is not None:
        return [key + equals, value]
    # polars numbers its parts with eight hexadecimal digits.
    if counted := re.fullmatch(r"(0000[0-9a-f]{4})(\..*)", name):
        return ["", int(counted[1], 16), counted[2]]
    pieces = re.split(r"([0-9]+)", key + equals + text)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def folder_columns(options: CsvFile, paths: Sequence[str]) -> dict[str, list[Any]]:
    """Return each file's value of the columns that a folder or a glob is partitioned by."""
    if os.path.isfile(options.path):
        return {}
    root = _root(os.path.expanduser(options.path))
    folders = (PurePath(os.path.relpath(path, root)).parts[:-1] for path in paths)
    pairs = ([name.partition("=") for name in names if "=" in name] for names in folders)
    each = [{unquote(key): unquote(text) for key, _, text in own} for own in pairs]
    for path, own in zip(paths, each, strict=True):
        if differing := own.keys() ^ each[0].keys():
            raise DataError(
                f"Only one of {paths[0]} and {path} is partitioned by {listed(sorted(differing))}."
            )
    return {name: _typed([own[name] for own in each], options) for name in each[0]}


def _typed(texts: list[str], options: CsvFile) -> list[Any]:
    """Return the values of one key: all numbers, truth values, dates or times, or else text."""
    absent = {_ABSENT, *filter(Gaps(options).__contains__, texts)}
    # DuckDB 1 writes a missing key as NULL. Beside Hive's own mark, that is a label.
    if options.keep_default_na and _ABSENT not in texts:
        absent.add("NULL")
    present = set(texts) - absent
    values = {text: _value(text) for text in present - {*MISSING, "<NA>", "NaT"}}
    if any(isinstance(value, float) for value in values.values()):
        values = {text: float(v) if type(v) is int else v for text, v in values.items()}
    kinds = {(type(value), getattr(value, "tzinfo", None) is None) for value in values.values()}
    if None in values.values() or len(kinds) != 1 or len(set(values.values())) < len(values):
        values = {text: text for text in present}
    return [values.get(text) for text in texts]


def _value(text: str) -> Any:
    if dated := re.fullmatch(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?", text):
        with suppress(ValueError):
            return (datetime if dated[1] else date).fromisoformat(text)
    return as_value(text)
