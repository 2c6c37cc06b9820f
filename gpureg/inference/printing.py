"""Numbers as text, and results that print as a table of one row."""

import math
from html import escape

_SMALLEST_P = 1e-300


def number(value: float, digits: int = 4) -> str:
    """Print `digits` significant digits, with an exponent only for extreme values."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value == 0:
        return "0"
    exponent = math.floor(math.log10(abs(value)))
    if not -4 <= exponent < 9:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{max(digits - 1 - exponent, 0)}f}"


def fixed(value: float, decimals: int = 2) -> str:
    return f"{value:.{decimals}f}" if abs(value) < 1e9 else number(value)


def probability(p: float) -> str:
    """Print a p-value. One that has underflowed is a bound, never 0."""
    if p < _SMALLEST_P:
        return f"<{_SMALLEST_P:.0e}"
    return f"{p:.1e}" if p < 1e-4 else fixed(p, 4)


def degrees(df: float) -> str:
    """Print degrees of freedom, which are fractions under Satterthwaite's approximation."""
    return f"{df:,.0f}" if float(df).is_integer() else fixed(df)


class OneRow:
    """Prints as a line of headings over a line of cells. A dataclass needs `repr=False`."""

    def _cells(self) -> dict[str, str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(len(heading), len(cell)) for heading, cell in cells.items()]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in (cells, cells.values()))

    def _repr_html_(self) -> str:
        cells = self._cells()
        head = "".join(f"<th>{escape(heading)}</th>" for heading in cells)
        row = "".join(f"<td>{escape(cell)}</td>" for cell in cells.values())
        return f"<table><thead><tr>{head}</tr></thead><tbody><tr>{row}</tr></tbody></table>"
