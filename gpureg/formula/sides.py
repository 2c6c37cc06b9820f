"""The two sides of a formula, and the arithmetic of its responses and of options like it."""

import keyword
import re
from collections.abc import Collection
from itertools import pairwise

from gpureg.errors import FormulaError
from gpureg.formula.dialect import QUOTED
from gpureg.formula.expression import Expression, column, column_labels, read_factor
from gpureg.formula.text import Protected, code_token, excerpt, protect

_MARKS = re.compile(rf"{QUOTED}|[][(){{}}~]")
_WORDS = re.compile(rf"`[^`]*`|{QUOTED}|[\w.]+|[{{}}]")
_COMMAS = re.compile(rf"`[^`]*`|{QUOTED}|[][(){{}},]")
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
    if bound := _bound_responses(left):
        return _distinct([one_response(part, names) for part in bound], left)
    signs = [found for found in _outermost(_SIGNS, left) if found[0] in "+-"]
    plus = [found.start() for found in signs if found[0] == "+"]
    parts = [left[a + 1 : b].strip() for a, b in pairwise([-1, *plus, len(left)])]
    if (plus and len(plus) < len(signs)) or any(map(_is_ambiguous, parts)):
        raise FormulaError(
            f"In ols_many, + on the left separates responses, so {excerpt(left.strip())} is "
            "ambiguous. Put each response's arithmetic in I()."
        )
    return _distinct([one_response(part, names) for part in parts], left)


def _bound_responses(left: str) -> list[str]:
    """Return the arguments of a left side that is one call of cbind()."""
    left = left.strip()
    if not re.match(r"cbind\s*\(", left) or not left.endswith(")"):
        return []
    if len(_outermost(_SIGNS, left)) > 1:
        return []
    inner = left[left.index("(") + 1 : -1]
    commas = [found.start() for found in _outermost(_COMMAS, inner) if found[0] == ","]
    return [inner[a + 1 : b] for a, b in pairwise([-1, *commas, len(inner)])]


def _distinct(responses: list[Expression], left: str) -> list[Expression]:
    if any(response.tree.operation == "cbind" for response in responses):
        raise FormulaError("In ols_many, one cbind() lists all the responses: cbind(y1, y2) ~ x.")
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
    response = read_factor(code, names)
    if response.tree.operation == "offset":
        raise FormulaError("offset() belongs on the right of the ~.")
    if response.labels:
        raise FormulaError("A response keeps its own labels. Leave out labels=.")
    if column_labels(response.tree):
        raise FormulaError(f"A response must be one column, and {excerpt(code)} makes several.")
    is_name = (
        response.tree.operation == "column" and not code.startswith("Q(") and not response.coding
    )
    return column(response.tree.value) if is_name else response


def plain_numbers(text: str, names: Collection[str] = ()) -> Expression:
    """Read arithmetic that gives one number for each row, from that row alone."""
    expression = read_factor(_as_code(text, names), names)
    if expression.coding or expression.tree.states() or expression.tree.operation == "cbind":
        raise FormulaError(
            f"{excerpt(expression.text)} must be plain arithmetic on each row, such as log(t)."
        )
    return expression


def variables_in(text: str) -> tuple[str, ...]:
    """Return the columns that an option's arithmetic uses, or the text if it is none."""
    try:
        return plain_numbers(text, ("pi",)).tree.variables
    except FormulaError:
        return (text,)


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
