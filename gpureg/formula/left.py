"""The left of a formula, which is arithmetic and has none of the operators of terms."""

import keyword
import re
from collections.abc import Collection
from itertools import pairwise

from gpureg.errors import FormulaError
from gpureg.formula.expression import Expression, column, column_labels, parse_expression
from gpureg.formula.text import QUOTED, Protected, excerpt, protect
from gpureg.formula.tokens import code_token

_MARKS = re.compile(rf"{QUOTED}|[][(){{}}~]")
_WORDS = re.compile(rf"`[^`]*`|{QUOTED}|[\w.]+|[{{}}]")
_SIGNS = re.compile(rf"`[^`]*`|{QUOTED}|[][(){{}}+-]")


def split_sides(text: str) -> tuple[str, Protected]:
    """Return the text on the left of the ~, and that on the right."""
    protected = protect(text)
    tildes = [found.start() for found in _outermost(_MARKS, protected.text) if found[0] == "~"]
    if len(tildes) != 1 or not tildes[0]:
        raise FormulaError(f'A formula looks like "y ~ x + z"; got {excerpt(text)!r}.')
    left, right = protected.text[: tildes[0]], protected.text[tildes[0] + 1 :]
    return protected.restore(left), protected._replace(text=right)


def _outermost(marks: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Return the matches that are outside all brackets."""
    depth, outside = 0, []
    for found in marks.finditer(text):
        if not depth:
            outside.append(found)
        depth += (found[0] in "([{") - (found[0] in ")]}")
    return outside


def several_responses(left: str, names: Collection[str]) -> list[Expression]:
    """Read "y1 + y2" as a list. Anything that could be meant in another way is refused."""
    signs = [found for found in _outermost(_SIGNS, left) if found[0] in "+-"]
    plus = [found.start() for found in signs if found[0] == "+"]
    parts = [left[a + 1 : b].strip() for a, b in pairwise([-1, *plus, len(left)])]
    if (plus and len(plus) < len(signs)) or any(map(_is_ambiguous, parts)):
        raise FormulaError(
            f"In ols_many, + on the left separates responses, so {excerpt(left.strip())} is "
            "ambiguous. Put each response's arithmetic in I()."
        )
    responses = [one_response(part, names) for part in parts]
    if len({response.tree for response in responses}) < len(responses):
        raise FormulaError(f"{excerpt(left.strip())} has the same response twice.")
    return responses


def _is_ambiguous(part: str) -> bool:
    """Say whether an item is only a number, or is a list or a sum in plain brackets."""
    inner = part[1:-1] if part.startswith("(") and len(_outermost(_SIGNS, part)) == 1 else ""
    has_plus = part.endswith(")") and any(found[0] == "+" for found in _outermost(_SIGNS, inner))
    return has_plus or bool(re.fullmatch(r"[0-9.]*", part))


def one_response(left: str, names: Collection[str]) -> Expression:
    name = left.strip()
    if name.isidentifier():
        return column(name)
    code = _as_code(left, names)
    response = parse_expression(code)
    if response.coding:
        raise FormulaError("C() and cut() are for predictors. Write the response without them.")
    if column_labels(response.tree):
        raise FormulaError(f"A response must be one column, and {excerpt(code)} makes several.")
    is_name = response.tree.operation == "column" and not code.startswith("Q(")
    return column(response.tree.value) if is_name else response


def _as_code(left: str, names: Collection[str]) -> str:
    """Return the text as code that is spaced in one way, with odd names in backticks."""

    def spelled(found: re.Match[str]) -> str:
        word = found[0]
        plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in word.split("."))
        if plain or word not in names or re.fullmatch(r"[0-9.]+", word):
            return {"{": "(", "}": ")"}.get(word, word)
        return f"`{word}`"

    protected = protect(_WORDS.sub(spelled, left))
    return code_token(protected, f"({protected.text})").text
