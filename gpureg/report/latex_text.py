"""Text as LaTeX that prints the same characters, without any package."""

import re

from gpureg.report.summary import one_line

_SPECIAL = {
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}",
    "*": "{*}", "`": r"\textasciigrave{}", "'": r"\textquotesingle{}", '"': r"\texttt{\char34}",
}  # fmt: skip
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi {o} pi rho "
    "varsigma sigma tau upsilon varphi chi psi omega"
)
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
# pdflatex stops at these characters, which names and units often have.
_MATHEMATICS = {
    **{
        chr(code): name if "{" in name else f"\\{name}"
        for code, name in enumerate(_GREEK.split(), 0x3B1)
    },
    **{letter: f"\\{name}" for letter, name in zip("ΓΔΘΛΞΠΣΥΦΨΩ", _CAPITALS.split(), strict=True)},
    **{chr(0x2080 + digit): rf"\sb{{{digit}}}" for digit in range(10)},
    "≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx", "∞": r"\infty", "√": r"\surd",
    "\N{MINUS SIGN}": "-", "\N{INCREMENT}": r"\Delta",
}  # fmt: skip
_TABLE = str.maketrans(
    _SPECIAL | {symbol: rf"\ensuremath{{{code}}}" for symbol, code in _MATHEMATICS.items()}
)


def latex_text(text: str) -> str:
    # Hyphens in a row would join into a dash.
    return re.sub("-(?=-)", "-{}", one_line(text).translate(_TABLE))
