"""A formula's text as operators, names, numbers and pieces of code."""

import ast
import re
from typing import NamedTuple

from gpureg.errors import FormulaError
from gpureg.formula.text import ODD_NAMES, QUOTED, Protected, excerpt

_TOKEN = re.compile(
    r"\s*(?:(?P<signs>[-+][-+\s]*)|(?P<word>[\w.]+)|(?P<symbol>\*\*|%in%|[*/:~(){])|(?P<other>\S))"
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
            tokens.append(_code(protected, text[start + 1 : at - 1]))
        elif word and text.startswith(("(", "["), at):
            while text.startswith(("(", "["), at):
                at = _end_of_brackets(protected, at)
            tokens.append(_code(protected, text[start:at]))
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


def _code(protected: Protected, text: str) -> Token:
    """Space the code in one way, so that a factor is the same however it was typed."""
    if text.startswith("as.factor("):
        raise FormulaError(f"In {excerpt(protected.restore(text))}: write C(x) for a factor.")
    try:
        return Token("code", protected.restore(ast.unparse(ast.parse(text.strip(), mode="eval"))))
    except (SyntaxError, ValueError) as error:
        raise unreadable(protected, str(getattr(error, "msg", error))) from None
    except (RecursionError, MemoryError):
        raise unreadable(protected, "a factor has too many operations in a row") from None


def unreadable(protected: Protected, reason: str) -> FormulaError:
    shown, reason = (excerpt(protected.restore(each)) for each in (protected.text, reason))
    return FormulaError(f"Cannot read the formula {shown!r}: {reason}. {ODD_NAMES}")
