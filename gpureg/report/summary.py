"""A report that prints as text and renders as HTML."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from gpureg.report.numbers import on_decimal_point

_MOST_ROWS = 300
_NOTE_WIDTH = 88
_LEFT = ' style="text-align: left"'
_RIGHT = ' style="text-align: right"'


@dataclass(frozen=True, repr=False)
class Summary:
    """A title and lines about the data, a table, labelled facts about the fit, and notes.

    The table has a row for each of `labels`, and a column of cells under each of its headings.
    """

    title: str
    about: Sequence[str]
    labels: Sequence[str]
    table: dict[str, Sequence[str]]
    facts: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        shown = min(len(self.labels), _MOST_ROWS)
        labels = ["", *map(_one_line, self.labels[:shown])]
        label_width = max(map(len, labels))
        columns = [[label.ljust(label_width) for label in labels]]
        for heading, cells in self.table.items():
            is_number = all(_is_number(cell) for cell in cells[:shown])
            column = [heading, *(on_decimal_point(cells[:shown]) if is_number else cells[:shown])]
            width = max(map(len, column))
            pad = str.rjust if is_number else str.ljust
            columns.append([pad(_one_line(cell), width) for cell in column])
        table = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
        fact_width = max((len(label) for label, _ in self.facts), default=0)
        facts = [f"{label.ljust(fact_width)}  {_one_line(value)}" for label, value in self.facts]
        notes = [textwrap.fill(f"Note: {note}", _NOTE_WIDTH) for note in self._all_notes()]
        sections = [[_one_line(line) for line in (self.title, *self.about)], table, facts, notes]
        return "\n\n".join("\n".join(section) for section in sections if section)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        sides = [_RIGHT if all(map(_is_number, cells)) else _LEFT for cells in self.table.values()]
        head = "".join(
            f"<th{side}>{_html(text)}</th>" for text, side in zip(self.table, sides, strict=True)
        )
        rows = "".join(
            f"<tr><th{_LEFT}>{_html(label)}</th>"
            + "".join(
                f"<td{side}>{_html(cell)}</td>" for cell, side in zip(cells, sides, strict=True)
            )
            + "</tr>"
            for label, *cells in zip(self.labels[:_MOST_ROWS], *self.table.values(), strict=False)
        )
        facts = "".join(
            f"<tr><th{_LEFT}>{_html(label)}</th><td{_LEFT}>{_html(value)}</td></tr>"
            for label, value in self.facts
        )
        about = "<br>".join(map(_html, self.about))
        notes = "".join(f"<p><em>Note:</em> {_html(note)}</p>" for note in self._all_notes())
        # The classes keep MathJax from reading a dollar sign in a name as mathematics.
        return (
            '<div class="gpureg tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{_html(self.title)}</strong><br>{about}</p>"
            f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{rows}</tbody></table>"
            f"<table><tbody>{facts}</tbody></table>{notes}</div>"
        )

    def _all_notes(self) -> list[str]:
        hidden = len(self.labels) - _MOST_ROWS
        more = [f"{hidden:,} more rows are not shown. table() has them all."] if hidden > 0 else []
        return [*more, *map(_one_line, self.notes)]


def _is_number(cell: str) -> bool:
    try:
        float(cell.removeprefix("<"))
    except ValueError:
        return False
    return True


def _one_line(text: str) -> str:
    """Spell out control characters, which could break the table or command a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def _html(text: str) -> str:
    # JupyterLab looks for a pair of dollar signs within one element.
    return escape(text).replace("$", "<span>$</span>")
