"""A report that prints as text and renders as HTML."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from gpureg.report.numbers import on_decimal_point

_MOST_ROWS = 300
_NOTE_WIDTH = 88
_LEFT = ' style="text-align: left"'
_RIGHT = ' style="text-align: right"'
_CENTRE = ' style="text-align: center; padding: 0.1em 0.8em"'
_RULED = ' style="border-top: 1px solid"'
_FRAMED = ' style="border-collapse: collapse; border-top: 2px solid; border-bottom: 2px solid"'
_FIGURE = re.compile(r"\(?-?\d|NaN$")


@dataclass(frozen=True, repr=False)
class Summary:
    """A result's report, which prints as text and renders as HTML in a notebook.

    Either way it shows at most 300 rows of its table. Its numbers are rounded text: for the
    values, use the result's `table`.

    Attributes
    ----------
    title : str
        The kind of model and its response.
    about : sequence of str
        Lines about the rows and the covariance.
    labels : sequence of str
        The name of each row of the table.
    table : mapping of str to sequence of str
        The cells under each heading.
    facts : sequence of (str, str)
        Labelled figures about the whole fit.
    notes : sequence of str
        What was dropped, what is undefined and what needs care.
    following : Summary or None
        A further report, such as that of the model that a search chose.
    rules : tuple of int, or None
        For a table as in a paper, the rows that have a line above them.
    """

    title: str
    about: Sequence[str]
    labels: Sequence[str]
    table: Mapping[str, Sequence[str]]
    facts: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()
    following: "Summary | None" = None
    rules: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return self.text(_MOST_ROWS)

    def _repr_html_(self) -> str:
        return self.html(_MOST_ROWS)

    def text(self, shown: int | None = None) -> str:
        """Return the report as plain text.

        Parameters
        ----------
        shown : int, optional
            The most rows of the table to show. By default all are shown.
        """
        labels = ["", *map(one_line, self.labels[:shown])]
        label_width = max(map(len, labels))
        columns = [[label.ljust(label_width) for label in labels]]
        for heading, cells in self.table.items():
            own, pad = list(map(one_line, cells[:shown])), str.ljust
            if self.rules is not None:
                own, pad = _as_block(own), str.center
            elif all(map(is_number, own)):
                own, pad = on_decimal_point(own), str.rjust
            column = [one_line(heading), *own]
            width = max(map(len, column))
            columns.append([pad(cell, width) for cell in column])
        table = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
        if self.rules is not None:
            line = "-" * (sum(len(column[0]) + 2 for column in columns) - 2)
            table = [table[0], *self._ruled(table[1:], line)]
        fact_width = max((len(label) for label, _ in self.facts), default=0)
        facts = [f"{label.ljust(fact_width)}  {one_line(value)}" for label, value in self.facts]
        notes = [textwrap.fill(f"Note: {note}", _NOTE_WIDTH) for note in self._all_notes(shown)]
        sections = [
            [one_line(line) for line in (self.title, *self.about) if line],
            table,
            facts,
            notes,
        ]
        sections.append([self.following.text(shown)] if self.following else [])
        return "\n\n".join("\n".join(section) for section in sections if section)

    def html(self, shown: int | None = None) -> str:
        """Return the report as a fragment of HTML, with names escaped.

        Parameters
        ----------
        shown : int, optional
            The most rows of the table to show. By default all are shown.
        """
        sides = [_RIGHT if all(map(is_number, cells)) else _LEFT for cells in self.table.values()]
        sides = sides if self.rules is None else [_CENTRE] * len(sides)
        ruled = () if self.rules is None else (0, *self.rules)
        head = "".join(
            f"<th{side}>{_html(text)}</th>" for text, side in zip(self.table, sides, strict=True)
        )
        rows = "".join(
            f"<tr{_RULED if i in ruled else ''}><th{_LEFT}>{_html(label)}</th>"
            + "".join(
                f"<td{side}>{_html(cell)}</td>" for cell, side in zip(cells, sides, strict=True)
            )
            + "</tr>"
            for i, (label, *cells) in enumerate(
                zip(self.labels[:shown], *self.table.values(), strict=False)
            )
        )
        facts = "".join(
            f"<tr><th{_LEFT}>{_html(label)}</th><td{_LEFT}>{_html(value)}</td></tr>"
            for label, value in self.facts
        )
        title = [f"<strong>{_html(self.title)}</strong>"] if self.title else []
        about = "<br>".join([*title, *map(_html, self.about)])
        facts = facts and f"<table><tbody>{facts}</tbody></table>"
        notes = "".join(f"<p><em>Note:</em> {_html(note)}</p>" for note in self._all_notes(shown))
        # The classes keep MathJax from reading a dollar sign in a name as mathematics.
        return (
            '<div class="gpureg tex2jax_ignore mathjax_ignore">'
            f"<p>{about}</p><table{'' if self.rules is None else _FRAMED}>"
            f"<thead><tr><th></th>{head}</tr></thead><tbody>{rows}</tbody></table>"
            f"{facts}{notes}</div>"
        ) + (self.following.html(shown) if self.following else "")

    def _ruled(self, rows: Sequence[str], line: str) -> list[str]:
        """Return the table's rows with a line above and below them, and at each of the rules."""
        above = {0, *(self.rules or ())}
        return [*(x for i, row in enumerate(rows) for x in [line] * (i in above) + [row]), line]

    def _all_notes(self, shown: int | None) -> list[str]:
        hidden = len(self.labels) - len(self.labels[:shown])
        more = [f"{hidden:,} more rows are not shown. table() has them all."] if hidden > 0 else []
        return [*more, *map(one_line, self.notes)]


def _as_block(cells: list[str]) -> list[str]:
    """Pad the numbers among the cells to one width, with their decimal points in line."""
    numeric = [i for i, cell in enumerate(cells) if _FIGURE.match(cell)]
    aligned = on_decimal_point([cells[i] for i in numeric])
    width = max(map(len, aligned), default=0)
    padded = {i: cell.rjust(width) for i, cell in zip(numeric, aligned, strict=True)}
    return [padded.get(i, cell) for i, cell in enumerate(cells)]


def is_number(cell: str) -> bool:
    try:
        float(cell.removeprefix("<") or 0)
    except ValueError:
        return False
    return True


def one_line(text: str) -> str:
    """Spell out control characters, which could break the table or command a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def _html(text: str) -> str:
    # JupyterLab looks for a pair of dollar signs within one element.
    return escape(text).replace("$", "<span>$</span>")
