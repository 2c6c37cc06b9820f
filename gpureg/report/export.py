"""Summaries and tables as Markdown, LaTeX, HTML, CSV and JSON. Names stay text in each."""

import json
import math
import re
from collections.abc import Iterable
from numbers import Number
from typing import TYPE_CHECKING, Any, Literal, get_args

from gpureg.report import numbers
from gpureg.report.latex_text import latex_text
from gpureg.report.summary import Summary, is_number, one_line

if TYPE_CHECKING:
    import pandas as pd

Format = Literal["text", "json", "csv", "markdown", "latex", "html"]
FORMATS = get_args(Format)

_FORMULA_START = re.compile(r"\s*[-=+@\t\r\n]")
# In some locales a spreadsheet splits at semicolons or tabs. The csv module would quote neither.
_ENDS_A_CELL = re.compile(r'[",;\t\r\n]')
_STARRED = re.compile(r"(-?\d[-+.e\d]*)(\*+)")


def cell(value: Any, heading: str) -> str:
    """Format a value for reading. A missing one is left blank."""
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    if heading == "p":
        return numbers.probability(value)
    return str(int(value)) if value.is_integer() and abs(value) < 1e15 else numbers.number(value)


def _cells(column: "pd.Series", heading: str) -> list[str]:
    values = zip(column.tolist(), column.isna().tolist(), strict=True)
    known = [math.nan if is_missing else value for value, is_missing in values]
    # A column of the user's that is called p may hold prices.
    is_other = any(isinstance(value, float) and (value < 0 or value > 1) for value in known)
    return [cell(value, "" if is_other else heading) for value in known]


def _distinct(headings: Iterable[Any]) -> list[str]:
    """Number the repeats as pandas does in reading, since headings become the keys of a mapping."""
    names, found = list(map(str, headings)), dict[str, None]()
    given = set(names)
    for name in names:
        own, number = name, 0
        while own in found or (number and own in given):
            number += 1
            own = f"{name}.{number}"
        found[own] = None
    return list(found)


def summary_of(table: "pd.DataFrame") -> Summary:
    from gpureg.report.frames import SideBySide

    if isinstance(table, SideBySide) and (paper := table._for_reading()):
        return paper
    columns = [_cells(column, str(name)) for name, column in table.items()]
    cells = dict(zip(_distinct(table.columns), columns, strict=True))
    labels = [": ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in table.index]
    return Summary("", (), labels, cells)


def markdown(summary: Summary) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~#!])", r"\\\1", one_line(cell))

    def row(*cells: str) -> str:
        return f"| {' | '.join(cells)} |"

    sides = ["---:" if all(map(is_number, cells)) else "---" for cells in summary.table.values()]
    sides = sides if summary.rules is None else [":---:"] * len(sides)
    table = [row("", *map(text, summary.table)), row("---", *sides)]
    table += [
        row(*map(text, cells))
        for cells in zip(summary.labels, *summary.table.values(), strict=True)
    ]
    sections = [
        f"**{text(summary.title)}**" if summary.title else "",
        *map(text, summary.about),
        "\n".join(table),
        "\n".join(f"- {text(label)}: {text(value)}" for label, value in summary.facts),
        *(f"Note: {text(note)}" for note in summary.notes),
    ]
    following = f"\n{markdown(summary.following)}" if summary.following else ""
    return "\n\n".join(filter(None, sections)) + "\n" + following


def latex(summary: Summary) -> str:
    """Return a tabular that needs no package."""

    def row(*cells: str) -> str:
        return " & ".join(map(starred, cells)) + r" \\"

    def starred(cell: str) -> str:
        """Raise an estimate's stars, and give them no width, so that it stays over its error."""
        found = _STARRED.fullmatch(cell)
        return rf"{found[1]}\rlap{{\textsuperscript{{{found[2]}}}}}" if found else latex_text(cell)

    def across(line: str) -> str:
        # A star needs its braces only where it could follow the end of a row.
        line = latex_text(line).replace("{*}", "*")
        return rf"\multicolumn{{{len(summary.table) + 2}}}{{p{{0.85\linewidth}}}}{{{line}}} \\"

    sides = "".join("r" if all(map(is_number, cells)) else "l" for cells in summary.table.values())
    sides = sides if summary.rules is None else r"@{\hspace{2em}}c" * len(sides) + r"@{\quad}"
    rows = [row(*cells) for cells in zip(summary.labels, *summary.table.values(), strict=True)]
    below = [
        *(f"{label}: {value}" for label, value in summary.facts),
        *(f"Note: {note}" for note in summary.notes),
    ]
    lines = [
        # A last, empty column takes the width that the notes have beyond the table's.
        rf"\begin{{tabular}}{{l{sides}@{{}}l}}",
        *map(across, filter(None, [summary.title, *summary.about])),
        r"\hline",
        row("", *summary.table),
        *summary._ruled(rows, r"\hline\noalign{\smallskip}"),
        # Without a cell of its own, that column's width could be negative.
        rf"\multicolumn{{{len(summary.table) + 1}}}{{l}}{{}}&\\[-\normalbaselineskip]",
        *map(across, below),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n" + (f"\n{latex(summary.following)}" if summary.following else "")


def _flat(table: "pd.DataFrame") -> "pd.DataFrame":
    unnamed = table.index.nlevels == 1 and table.index.name is None
    return (table.rename_axis("name") if unnamed else table).reset_index(allow_duplicates=True)


def csv_text(text: str) -> str:
    """Return text as one cell, which no spreadsheet runs as a formula."""
    text = f"'{text}" if _FORMULA_START.match(text) else text
    return '"' + text.replace('"', '""') + '"' if _ENDS_A_CELL.search(text) else text


def as_csv(table: "pd.DataFrame") -> str:
    """Return every digit. Text that a spreadsheet would run as a formula gets a leading quote."""
    import pandas as pd

    def inert(value: Any) -> str:
        if pd.isna(value) is True:
            return ""
        text = " + ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        return text if isinstance(value, Number) else csv_text(text)

    flat = _flat(table)
    rows = [flat.columns, *flat.itertuples(index=False, name=None)]
    return "".join(",".join(map(inert, row)) + "\n" for row in rows)


def as_json(table: "pd.DataFrame", more: dict[str, Any]) -> str:
    """Return `more` with the table's rows under "table". NaN and infinity become null."""
    import pandas as pd

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        is_null = value is pd.NaT or (isinstance(value, float) and not math.isfinite(value))
        return None if is_null else value

    flat = _flat(table)
    rows = flat.set_axis(_distinct(flat.columns), axis=1).to_dict("records")
    return (
        json.dumps(plain({**more, "table": rows}), indent=2, ensure_ascii=False, default=str) + "\n"
    )
