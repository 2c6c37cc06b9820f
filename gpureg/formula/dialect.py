"""R's spellings within a factor, to Python's syntax for parsing and back for showing."""

import ast
import re
from typing import NamedTuple

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""

# Python cannot parse these names, so they pass through it with an underscore for the dot.
_DOTTED = (
    "as.factor", "as.ordered", "as.numeric", "as.double", "as.integer", "as.logical",
    "as.character", "as.Date", "is.na", "na.rm", "Boundary.knots", "include.lowest", "length.out",
)  # fmt: skip
RANGE = "_range"
_OPERATORS = {"%in%": " @ ", "%%": " % ", "%/%": " // ", "!": " not "}
_LOOSE = {"&": " and ", "&&": " and ", "|": " or ", "||": " or "}
_OF_R = re.compile(
    rf"{QUOTED}|%in%|%%|%/%|!(?!=)|&&?|\|\|?|(?P<other>@)"
    rf"|(?<![\w.])(?:(?P<dotted>{'|'.join(map(re.escape, _DOTTED))})(?=\s*(?:\(|=(?!=)))"
    r"|(?P<package>(?:stats|splines|base)::)|(?P<integer>\d+)L\b)"
    r"|(?:(?<=[(,=%])\s*(?P<minus>-))?(?<![\w.])(?P<low>\d+)\s*:\s*(?P<high>-?\d+)(?![\w.])"
)
_SHOWN = {" @ ": " %in% ", " and ": " & ", " or ": " | ", "not ": "!"}
_OF_PYTHON = re.compile(
    rf"{QUOTED}| not in | @ |(?P<logic> and | or |\bnot )"
    rf"|(?<![\w.]){RANGE}\((?P<low>-?\d+), (?P<high>-?\d+)\)"
    rf"|(?<![\w.])(?P<dotted>{'|'.join(name.replace('.', '_') for name in _DOTTED)})(?=[(=])"
)


class Code(NamedTuple):
    """`text` is spaced in one way, so that a factor is the same however it was typed."""

    syntax: ast.expr
    text: str


def read_code(text: str) -> Code:
    """Parse arithmetic in R's or Python's spelling. Raise SyntaxError if it is neither.

    In R, & and | bind more loosely than comparisons, and in Python more tightly. Nobody means the
    latter, so they become `and` and `or` wherever the two would differ.
    """
    operators = {found[0] for found in _OF_R.finditer(text)}
    is_loose = bool(operators & {"!", "&&", "||"})
    syntax = _parsed(text, is_loose=is_loose)
    if not is_loose and any(map(_compares_a_conjunction, ast.walk(syntax))):
        syntax, is_loose = _parsed(text, is_loose=True), True
    if operators & {"%in%", "%%", "%/%"} and any(map(_follows_a_product, ast.walk(syntax))):
        raise SyntaxError("put brackets around the left of %in%, %% or %/%, or around all of it")

    def shown(found: re.Match[str]) -> str:
        if found["low"]:
            span = f"{found['low']}:{found['high']}"
            return f"({span})" if found.string.endswith("-", 0, found.start()) else span
        if found["dotted"]:
            return found[0].replace("_", ".")
        return found[0] if found["logic"] and not is_loose else _SHOWN.get(found[0], found[0])

    written = _bracketed(_parsed(text, is_loose=is_loose)) if "%in%" in operators else syntax
    return Code(syntax, _OF_PYTHON.sub(shown, ast.unparse(written)))


def _bracketed(syntax: ast.expr) -> ast.expr:
    """Keep the brackets of (2 * x) %in% y, which R needs and Python would not write."""
    for each in list(ast.walk(syntax)):
        if isinstance(each, ast.BinOp) and _has_a_product(each):
            each.left = ast.Call(ast.Name(""), [each.left], [])
    return syntax


def _parsed(text: str, *, is_loose: bool) -> ast.expr:
    def spelled(found: re.Match[str]) -> str:
        if found["other"]:
            raise SyntaxError("the operator @ is not allowed")
        if found["low"]:
            return f"{RANGE}({found['minus'] or ''}{found['low']}, {found['high']})"
        if found["dotted"]:
            return found[0].replace(".", "_")
        if found["package"] or found["integer"]:
            return found["integer"] or ""
        return (_OPERATORS | _LOOSE if is_loose else _OPERATORS).get(found[0], found[0])

    return ast.parse(_OF_R.sub(spelled, text).strip(), mode="eval").body


def _compares_a_conjunction(syntax: ast.AST) -> bool:
    """Find x > 0 & flag, which Python reads as x > (0 & flag)."""
    if not isinstance(syntax, ast.Compare):
        return False
    first, (*bare, last) = syntax.left, syntax.comparators
    if first.col_offset == syntax.col_offset:
        bare.append(first)
    if last.end_col_offset == syntax.end_col_offset:
        bare.append(last)
    return any(isinstance(getattr(each, "op", None), ast.BitAnd | ast.BitOr) for each in bare)


def _follows_a_product(syntax: ast.AST) -> bool:
    """Find 2 * x %% 3, which is 2 * (x %% 3) in R but would be read as (2 * x) %% 3."""
    return (
        isinstance(syntax, ast.BinOp)
        and _has_a_product(syntax)
        and syntax.left.col_offset == syntax.col_offset
    )


def _has_a_product(syntax: ast.BinOp) -> bool:
    """Say whether a product or a quotient is on the left of %in%, %% or %/%."""
    is_tighter = isinstance(syntax.op, ast.MatMult | ast.Mod | ast.FloorDiv)
    return is_tighter and isinstance(getattr(syntax.left, "op", None), ast.Mult | ast.Div)
