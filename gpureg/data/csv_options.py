"""What a user may say about how a CSV file is written."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpureg.errors import DataError, check_choice

MISSING = ("", "NA", "?", "NaN", "nan")
ADVICE = (
    " If those are not the file's columns, say how it is laid out with gr.csv(path, sep=, skip=), "
    "or with --sep and --skip."
)


@dataclass(frozen=True)
class CsvFile:
    """A CSV path or glob, and how to read it. Made by `csv`."""

    path: str
    sep: str | None = None
    decimal: str | None = None
    skip: int | None = None
    na: tuple[str, ...] = ()
    encoding: str = "utf-8"

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")


def csv(
    path: str | os.PathLike[str],
    sep: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    na: str | float | Sequence[str | float] | None = None,
    encoding: str = "utf-8",
) -> CsvFile:
    """Say how to read a CSV file that is ambiguous, and pass the result as the data.

    `decimal` is "." (the default) or ",". `skip` is the number of lines above the header. `na`
    lists further spellings of a missing value, beside an empty cell, NA, NaN and ?.
    """
    check_choice("decimal", decimal, (None, ".", ","))
    if sep is not None and not (
        isinstance(sep, str) and len(sep.encode()) == 1 and sep not in '"\r\n\0'
    ):
        raise DataError(f'sep must be one ASCII character such as ";" or "\\t"; got {sep!r}.')
    if skip is not None and (type(skip) is not int or not 0 <= skip < 2**31):
        raise DataError(f"skip must be a number of lines; got {skip!r}.")
    try:
        "".encode(encoding)
    except (LookupError, TypeError) as error:
        raise DataError(f"encoding must be the name of one, such as cp1252: {error}.") from None
    spellings = [] if na is None else np.atleast_1d(np.array(na, dtype=object)).tolist()
    return CsvFile(os.fspath(path), sep, decimal, skip, tuple(map(str, spellings)), encoding)
