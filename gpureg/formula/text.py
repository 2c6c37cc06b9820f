"""A formula's text: its limits and quoted names, and then its operators, names and code."""

import difflib
import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

from gpureg.errors import FormulaError, listed
from gpureg.formula.dialect import QUOTED, read_code

MOST_CHARACTERS = 100_000
MOST_NESTING = 50
ODD_NAMES = "(A name such as `a b` or `class` needs backticks.)"

_PROTECTED = re.compile(rf"`([^`]*)`|{QUOTED}|[][(){{}}^`]|\w+")
_TOKEN = re.compile(
    r"\s*(?:(?P<signs>[-+][-+\s]*)|(?:(?:stats|splines|base)::)?(?P<word>[\w.]+)"
    r"|(?P<symbol>\*\*|%in%|[*/:(){])|(?P<other>\S))"
)
_COMPARING = re.compile(rf"{QUOTED}|[][(){{}}]|(?P<sign>[<>!&]|==|%in%\s*(?=c\(|\[|\d))")
_CALL = re.compile(r"\s*\(|\[")
_BRACKET = re.compile(rf"{QUOTED}|([\[({{])|([\])}}])")


class Protected(NamedTuple):
    """Text in which each name in backticks has been replaced by an identifier of `names`."""

    text: str
    names: dict[str, str]

    def restore(self, text: str) -> str:
        """Put the backticks back in a part of the text."""
        names = self.names
        return re.sub(r"\w+", lambda w: f"`{names[w[0]]}`" if w[0] in names else w[0], text)


def protect(text: str) -> Protected:
    """Check the limits, hide the names in backticks, and turn ^ into ** so that it binds so."""
    if len(text) > MOST_CHARACTERS:
        raise FormulaError(
            f"The formula has {len(text):,} characters and the limit is {MOST_CHARACTERS:,}. "
            "Write . for all columns, or pass a data frame as X."
        )
    prefix = "Q" * (max(map(len, re.findall("Q+", text)), default=0) + 1)
    aliases: dict[str, str] = {}
    depth = 0

    def substitute(token: re.Match[str]) -> str:
        nonlocal depth
        # Python would respell a name such as one with a micro sign.
        respelled = token[0].isidentifier() and not unicodedata.is_normalized("NFKC", token[0])
        if (name := token[0] if respelled else token[1]) is not None:
            return f" {aliases.setdefault(name, f'{prefix}{len(aliases)}')} "
        if token[0] == "`":
            raise FormulaError("The formula has a backtick that is never closed.")
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth > MOST_NESTING:
            raise FormulaError(
                f"The formula is nested too deeply: the limit is {MOST_NESTING} levels."
            )
        return "**" if token[0] == "^" else token[0]

    hidden = _PROTECTED.sub(substitute, text).strip()
    return Protected(hidden, {alias: name for name, alias in aliases.items()})


def excerpt(text: str) -> str:
    """Shorten a user's text for a message."""
    return text if len(text) <= 80 else f"{text[:77]}..."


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
            raise _no_meaning(protected, found["other"])
        if found["signs"]:
            sign = "+-"[found["signs"].count("-") % 2]
            tokens.append(Token(sign, sign))
        elif found["symbol"] == "{" or (
            found["symbol"] == "(" and _is_comparison(protected, start)
        ):
            at = _end_of_brackets(protected, start)
            tokens.append(code_token(protected, text[start + 1 : at - 1]))
        elif word and word != "." and (call := _CALL.match(text, at)):
            at = call.end() - 1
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
    try:
        return Token("code", protected.restore(read_code(text).text))
    except (SyntaxError, ValueError) as error:
        if "$" in text:
            raise _no_meaning(protected, "$") from None
        raise unreadable(protected, str(getattr(error, "msg", error))) from None
    except (RecursionError, MemoryError):
        raise unreadable(protected, "a factor has too many operations in a row") from None


def _is_comparison(protected: Protected, start: int) -> bool:
    """Say whether the brackets at `start` hold a truth value, such as (x > 0), and not terms."""
    depth = 0
    for found in _COMPARING.finditer(protected.text, start):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if not depth or (depth == 1 and found["sign"]):
            break
    return depth == 1 and bool(found["sign"])


def _no_meaning(protected: Protected, sign: str) -> FormulaError:
    if sign == "|":
        return FormulaError(
            "Only ols, glm and iv absorb effects with |, as in y ~ x | firm, and random effects "
            "such as (1 | g) are not supported. For a logical or, write I(a | b)."
        )
    if sign == "$":
        return FormulaError("A formula names columns of the data directly: write x, not d$x.")
    return unreadable(protected, f"{sign!r} has no meaning outside I()")


def unreadable(protected: Protected, reason: str) -> FormulaError:
    shown, reason = (excerpt(protected.restore(each)) for each in (protected.text, reason))
    return FormulaError(f"Cannot read the formula {shown!r}: {reason}. {ODD_NAMES}")


def unknown_name(name: str, names: Collection[str], where: str = "The data") -> str:
    """Say that a column is absent, and which one may have been meant."""
    by_lower = {each.lower(): each for each in list(names)[:5000]}
    close = difflib.get_close_matches(name.lower()[:100], by_lower, n=1)
    hint = f"Did you mean {by_lower[close[0]]!r}?" if close else ""
    columns = listed([excerpt(repr(each)) for each in names], 12)
    return f"{where} has no column {excerpt(name)!r}. {hint or f'Its columns are {columns}.'}"
