"""The first look at a formula's text: its limits, its quoted names and its powers."""

import re
import unicodedata
from typing import NamedTuple

from gpureg.errors import FormulaError

MOST_CHARACTERS = 100_000
MOST_NESTING = 50
ODD_NAMES = "(A name such as `a b` or `class` needs backticks.)"

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKENS = re.compile(rf"`([^`]*)`|{QUOTED}|[][(){{}}^`]|\w+")


class Protected(NamedTuple):
    """Text in which each name in backticks has been replaced by an identifier of `names`."""

    text: str
    names: dict[str, str]

    def restore(self, text: str) -> str:
        """Put the backticks back in a part of the text."""
        if not self.names:
            return text
        return re.sub(r"\w+", lambda word: _quoted(self.names, word[0]), text)


def _quoted(names: dict[str, str], word: str) -> str:
    return f"`{names[word]}`" if word in names else word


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

    hidden = _TOKENS.sub(substitute, text).strip()
    return Protected(hidden, {alias: name for name, alias in aliases.items()})


def excerpt(text: str) -> str:
    """Shorten a user's text for a message."""
    return text if len(text) <= 80 else f"{text[:77]}..."
