"""A result or a table as text in some format."""

from typing import Any

from gpureg.errors import DataError, check_choice
from gpureg.models.result import Result
from gpureg.report import export as formats
from gpureg.storage.files import Path, replacing_packed


def export(what: Any, format: formats.Format, path: Path | None = None) -> str:
    """Return a result or a table as text.

    Parameters
    ----------
    what : result or pandas.DataFrame
        A result, or a pandas DataFrame such as that of `compare`.
    format : {"text", "markdown", "latex", "html", "csv", "json"}
        The first four are for reading, and "csv" and "json" keep every digit. Names are escaped
        for the format. In CSV, text that starts with `=`, `+`, `-` or `@` gets a leading `'`, so
        that a spreadsheet does not run it.
    path : str or path-like, optional
        A file to write the text to as well, in UTF-8. A name that ends in .gz, .bz2, .zst or
        .lz4 is compressed.

    Returns
    -------
    str
        The text, whether or not it was written to a file.

    Examples
    --------
    >>> import gpureg as gr
    >>> fit = gr.ols("body_mass_g ~ species", gr.datasets.PENGUINS)
    >>> gr.export(fit, "csv").split(",")[:3]
    ['name', 'coef', 'se']
    """
    check_choice("format", format, formats.FORMATS)
    is_result = isinstance(what, Result)
    if not is_result and not hasattr(what, "itertuples"):
        raise DataError(f"export takes a result or a pandas DataFrame; got {type(what).__name__}.")
    if format in ("csv", "json"):
        table, more = what.table() if is_result else what, {}
        if is_result and format == "json":
            more = {"model": what.kind, "response": what._sample.columns.response}
            more |= {name: getattr(what, name) for name in what._statistics}
            more |= {"notes": what.summary().notes}
        text = formats.as_csv(table) if format == "csv" else formats.as_json(table, more)
    else:
        summary = what.summary() if is_result else formats.summary_of(what)
        writers = {"markdown": formats.markdown, "latex": formats.latex}
        if format in writers:
            text = writers[format](summary)
        else:
            text = (summary.text(None) if format == "text" else summary.html(None)) + "\n"
    if path is not None:
        with replacing_packed(path) as file:
            file.write(text.encode(errors="backslashreplace"))
    return text
