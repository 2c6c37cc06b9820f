"""The files that a path stands for, and the columns that their folders' names hold."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from gpureg.data.levels import as_value
from gpureg.errors import DataError, listed

PARQUET = (".parquet", ".pq", ".parq")
_ABSENT = "__HIVE_DEFAULT_PARTITION__"


def matching_paths(pattern: str) -> list[str]:
    """Return absolute paths, so that a later change of directory does no harm."""
    pattern = os.path.expanduser(pattern)
    if os.path.isdir(pattern):
        paths = _within(pattern)
    else:
        paths = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    paths = sorted(os.path.abspath(path) for path in paths if os.path.isfile(path))
    if not paths:
        nested = " Of the folders within it, only those such as year=2024 are searched."
        raise DataError(f"No file matches {pattern[:300]!r}.{nested * os.path.isdir(pattern)}")
    return paths


def _within(folder: str) -> list[str]:
    paths = []
    for path in glob.glob(os.path.join(glob.escape(folder), "*")):
        # Writers of Parquet data sets keep their own files under such names.
        if os.path.basename(path).startswith("_") and path.lower().endswith(PARQUET):
            continue
        if os.path.isdir(path):
            paths += _within(path) if "=" in os.path.basename(path) else []
        elif path.lower().endswith((*PARQUET, ".csv", ".csv.gz")):
            paths.append(path)
    return paths


def folder_columns(pattern: str, paths: Sequence[str]) -> dict[str, list[Any]]:
    """Return each file's value of the columns that a folder's data set is partitioned by."""
    root = os.path.abspath(os.path.expanduser(pattern))
    if not os.path.isdir(root):
        return {}
    folders = (PurePath(path).relative_to(root).parts[:-1] for path in paths)
    pairs = ([name.partition("=") for name in names] for names in folders)
    each = [{unquote(key): unquote(text) for key, _, text in own} for own in pairs]
    for path, own in zip(paths, each, strict=True):
        if differing := own.keys() ^ each[0].keys():
            raise DataError(
                f"Only one of {paths[0]} and {path} is partitioned by {listed(sorted(differing))}."
            )
    return {name: _typed([own[name] for own in each]) for name in each[0]}


def _typed(texts: list[str]) -> list[Any]:
    values = {text: _value(text) for text in texts if text != _ABSENT}
    kinds = {isinstance(value, date) for value in values.values()}
    if None in values.values() or len(kinds) > 1 or len(set(values.values())) < len(values):
        values = {text: text for text in values}
    return [values.get(text) for text in texts]


def _value(text: str) -> Any:
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        with suppress(ValueError):
            return date.fromisoformat(text)
    return as_value(text)
