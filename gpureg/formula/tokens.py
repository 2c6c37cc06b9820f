"""A formula's text as operators, names, numbers and pieces of code."""

import ast
import re
from typing import NamedTuple

from gpureg.errors import FormulaError
from gpureg.formula.text import ODD_NAMES, QUOTED, Protected, excerpt

_TOKEN = re.compile(
    r"\s*(?:(?P<signs>[-+][-+\s]*)|(?P<word>[\w.]+)|(?P<symbol>\*\*|%in%|[*/:(){])|(?P<other>\S))"
)
_BRACKET = re.compile(rf"{QUOTED}|([\[({{])|([\])}}])")


class Token(NamedTuple):
    """`kind` is "name", "number", "code" or the operator itself, and "" at the end."""

    kind: str
    text: str


def tokenise(protected: Protected) -> list[Token]:
    text, tokens, at = protected.text, [], 0
    while found := _TOKEN.match(text, at):
        start, at = found.span(found.lastgroup or 0)
        word = found["word"]
        if found["other"]:
            raise unreadable(protected, f"{found['other']!r} has no meaning outside I()")
        if found["signs"]:
            sign = "+-"[found["signs"].count("-") % 2]
            tokens.append(Token(sign, sign))
        elif found["symbol"] == "{":
            at = _end_of_brackets(protected, start)
            tokens.append(code_token(protected, text[start + 1 : at - 1]))
        elif word and text.startswith(("(", "["), at):
            while text.startswith(("(", "["), at):
                at = _end_of_brackets(protected, at)
            tokens.append(code_token(protected, text[start:at]))
        elif word and word != ".":
            is_number = re.fullmatch(r"[0-9.]+", word)
            tokens.append(Token("number" if is_number else "name", protected.names.get(word, word)))
        else:
            tokens.append(Token(text[start:at], text[start:at]))
    return [*tokens, Token("", "")]


def _end_of_brackets(protected: Protected, start: int) -> int:
    depth = 0
    for found in _BRACKET.finditer(protected.text, start):
        depth += bool(found[1]) - bool(found[2])
        if not depth:
            return found.end()
    raise unreadable(protected, "a bracket is never closed")


def code_token(protected: Protected, text: str) -> Token:
    """Space the code in one way, so that a factor is the same however it was typed."""
    if text.startswith("as.factor("):
        raise FormulaError(f"In {excerpt(protected.restore(text))}: write C(x) for a factor.")
    try:
        syntax = ast.parse(text.strip(), mode="eval")
        code = protected.restore(ast.unparse(syntax))
    except (SyntaxError, ValueError) as error:
        raise unreadable(protected, str(getattr(error, "msg", error))) from None
    except (RecursionError, MemoryError):
        raise unreadable(protected, "a factor has too many operations in a row") from None
    if any(map(_compares_a_conjunction, ast.walk(syntax))):
        raise FormulaError(
            f"In {excerpt(protected.restore(text))}: write each comparison in brackets, as in "
            "(x > 0) & flag."
        )
    return Token("code", code)


def _compares_a_conjunction(syntax: ast.AST) -> bool:
    """Find x > 0 & flag, which is (x > 0) & flag in R but x > (0 & flag) in Python."""
    if not isinstance(syntax, ast.Compare):
        return False
    first, last = syntax.left, syntax.comparators[-1]
    bare = [first] if first.col_offset == syntax.col_offset else []
    if last.end_col_offset == syntax.end_col_offset:
        bare.append(last)
    return any(isinstance(getattr(each, "op", None), ast.BitAnd | ast.BitOr) for each in bare)


def unreadable(protected: Protected, reason: str) -> FormulaError:
    shown, reason = (excerpt(protected.restore(each)) for each in (protected.text, reason))
    return FormulaError(f"Cannot read the formula {shown!r}: {reason}. {ODD_NAMES}")
