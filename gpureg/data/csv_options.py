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
    """A CSV path and how to read it, to pass as a fitter's data. `csv` makes it.

    Attributes
    ----------
    path : str
        A file, a folder or a glob. It is not opened until the rows are needed.
    sep, decimal, skip, na, encoding, keep_default_na, row_names, escape
        The options of `csv`, with `na` as a tuple of text.
    """

    path: str
    sep: str | None = None
    decimal: str | None = None
    skip: int | None = None
    na: tuple[str, ...] = ()
    encoding: str = "utf-8"
    keep_default_na: bool = True
    row_names: bool | None = None
    escape: str | None = None

    @property
    def is_utf8(self) -> bool:
        """Whether `encoding` is a name of UTF-8."""
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")

    @property
    def missing(self) -> set[str]:
        """The cells that stand for a missing value."""
        defaults = MISSING if self.keep_default_na else ("",)
        return {*defaults, *self.na, *(f"{text}.0" for text in self.na)}


def csv(
    path: str | os.PathLike[str],
    sep: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    na: str | float | Sequence[str | float] | None = None,
    encoding: str = "utf-8",
    *,
    keep_default_na: bool = True,
    row_names: bool | None = None,
    escape: str | None = None,
) -> CsvFile:
    r"""Say how to read a CSV file that is ambiguous, and pass the result as the data.

    Parameters
    ----------
    path : str or path-like
        A file, a folder or a glob.
    sep : str, optional
        The character between cells. By default a comma, semicolon, tab or bar, whichever fits.
    decimal : {".", ","}, optional
        "." (the default) or ",". With decimal commas, dots separate thousands.
    skip : int, optional
        The number of lines above the header. By default titles are passed over.
    na : str or float, or a sequence of them, optional
        Further spellings of a missing value, such as "n/a" or -999.
    encoding : str, default "utf-8"
        The name of the text's encoding, such as "cp1252".
    keep_default_na : bool, default True
        Whether NA, NaN and ? are missing. An empty cell always is.
    row_names : bool, optional
        For rows with one cell more than the header. True says that their first cell is a name,
        as R's write.table writes it, and False that it is their last cell that has no heading.
    escape : str, optional
        ``"\\"`` if a quote within a cell is written as ``\"``, as by Spark and R's write.table.

    Returns
    -------
    CsvFile
        The path with these options.

    Examples
    --------
    >>> import gpureg as gr
    >>> data = gr.csv(gr.datasets.PENGUINS, sep=",", na=["n/a", -999])
    >>> gr.ols("body_mass_g ~ flipper_length_mm", data).nobs
    342
    """
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"path must name a file, a folder or a glob; got {type(path).__name__}.")
    check_choice("decimal", decimal, (None, ".", ","))
    check_choice("keep_default_na", keep_default_na, (True, False))
    check_choice("row_names", row_names, (None, True, False))
    check_choice("escape", escape, (None, "\\"))
    if sep is not None and not (
        isinstance(sep, str) and len(sep) == 1 and sep.isascii() and sep not in '"\r\n\0'
    ):
        raise DataError(f'sep must be one ASCII character such as ";" or "\\t"; got {sep!r}.')
    if sep is not None and sep == escape:
        raise DataError("sep and escape must differ.")
    if skip is not None and (type(skip) is not int or not 0 <= skip < 2**31):
        raise DataError(f"skip must be a number of lines; got {skip!r}.")
    try:
        "".encode(encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"encoding must be the name of one, such as cp1252: {error}.") from None
    spellings = [] if na is None else np.atleast_1d(np.array(na, dtype=object)).tolist()
    return CsvFile(
        os.fsdecode(path), sep, decimal, skip, tuple(map(str, spellings)), encoding,
        bool(keep_default_na), None if row_names is None else bool(row_names), escape,
    )  # fmt: skip
