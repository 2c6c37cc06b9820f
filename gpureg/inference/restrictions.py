"""Linear restrictions on the coefficients, read from text such as "Age = 2 * Price, Region"."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.encoding.encoding import Columns
from gpureg.data.tables.arrays import as_array
from gpureg.data.tables.frames import shared_index
from gpureg.errors import DataError, FormulaError
from gpureg.formula.terms import unknown_name
from gpureg.formula.text import MOST_NESTING, excerpt, protect

_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?![\w.])", re.ASCII)
_SYMBOL = re.compile(r"==?|[-+*/(),;]")
_IN_C = re.compile(r"^(?:C|factor|relevel)\((\w+)(?:,[^:]*)?\)$")
_QUOTED = re.compile(r"`([^`]*)`")
_WORD = re.compile(r"[^\s=+*/,;-]+|.", re.DOTALL)

# A linear expression maps each column's number to its factor, and -1 to the constant.
Linear = dict[int, float]


def restrictions(
    hypothesis: Any, values: Any, columns: Columns, aliased: Array
) -> tuple[Array, Array]:
    """Return R and q on the host, for the hypothesis R b = q."""
    _, matrix, values = _read(hypothesis, values, columns, aliased, repeats=False)
    for column in np.flatnonzero(aliased & matrix.any(axis=0)):
        raise DataError(f"{columns.names[column]} is aliased, so it has no coefficient to test.")
    if not matrix.any():
        raise DataError("The restrictions involve no coefficient that was estimated.")
    return matrix, values


def combinations(given: Any, columns: Columns) -> tuple[list[Any], Array, Array]:
    """Return a name for each combination R b + c, with R and c. "a = b" stands for a - b."""
    none_aliased = np.zeros(len(columns.names), dtype=bool)
    names, matrix, values = _read(given, None, columns, none_aliased, repeats=True)
    if not len(matrix) or not matrix.any(axis=1).all():
        raise DataError("Each combination must involve a coefficient.")
    return names, matrix, -values


def _read(
    hypothesis: Any, values: Any, columns: Columns, aliased: Array, *, repeats: bool
) -> tuple[list[Any], Array, Array]:
    if isinstance(hypothesis, list | tuple) and hypothesis and isinstance(hypothesis[0], str):
        hypothesis = ", ".join(map(str, hypothesis))
    size = len(columns.names)
    names: list[Any]
    if isinstance(hypothesis, str):
        if values is not None:
            raise DataError('Values go with a matrix. In text, write them as in "x = 2".')
        rows = _Parser(hypothesis, columns, aliased).equations()
        if not repeats:
            rows = list({tuple(linear.items()): (name, linear) for name, linear in rows}.values())
        both = np.zeros((len(rows), size + 1))
        for row, (_, linear) in zip(both, rows, strict=True):
            row[list(linear)] = list(linear.values())
        names, matrix, values = [name for name, _ in rows], both[:, :-1], -both[:, -1]
    else:
        if hasattr(hypothesis, "columns") and hasattr(hypothesis, "iloc"):
            shared_index({"R": hypothesis, "values": values})
        if hasattr(hypothesis, "iloc") and hypothesis.axes[-1].inferred_type == "string":
            if hypothesis.axes[-1].has_duplicates:
                raise DataError("R has several columns of one name.")
            for name in set(hypothesis.axes[-1]) - set(columns.names):
                raise DataError(unknown_name(name, columns.names, "The model"))
            hypothesis = hypothesis.reindex(
                list(columns.names), axis=hypothesis.ndim - 1, fill_value=0
            )
        matrix = np.atleast_2d(to_host(as_array(hypothesis, "R"))).astype(float)
        values = np.ravel(to_host(as_array(0.0 if values is None else values, "q"))).astype(float)
        if matrix.ndim != 2 or matrix.shape[1] != size or len(values) not in (1, len(matrix)):
            raise DataError(
                f"R must have a column for each of the {size} names, and q an entry for each of "
                f"its rows; got shapes {matrix.shape} and {values.shape}."
            )
        names = list(hypothesis.index if hasattr(hypothesis, "columns") else range(len(matrix)))
    if not (np.isfinite(matrix).all() and np.isfinite(values).all()):
        raise DataError("The restrictions hold NaN or infinity.")
    return names, matrix, np.broadcast_to(values, len(matrix))


def bare_name(factor: str) -> str:
    """Return the column in a factor such as C(g, ref="a"), or else the text without spaces."""
    return _IN_C.sub(r"\1", factor.replace(" ", ""))


def spellings(columns: Columns) -> tuple[dict[str, range], set[str]]:
    """Return the columns that each name of a column or a term stands for, and the terms' names."""
    names = {term.name: term.columns for term in columns.terms}
    names |= {name: range(j, j + 1) for j, name in enumerate(columns.names)}
    terms = set(names) - set(columns.names)
    for name in list(names):
        # A name may be typed as it was in the formula: without spaces, or in another order.
        # A factor also goes by the name of its column.
        tight, parts = name.replace(" ", ""), name.split(":")
        bare = [bare_name(part) for part in parts]
        orders = (":".join(each) for each in (parts[::-1], bare, bare[::-1]))
        quoted = (each.replace("'", '"') for each in (name, tight))
        for spelling in (tight, tight.replace("**", "^"), *orders, *quoted):
            if spelling not in names:
                names[spelling] = names[name]
                terms |= {spelling} if name in terms else set()
    return names, terms


def columns_named(given: Sequence[Any], columns: Columns) -> list[int]:
    """Return the positions of some columns and whole terms."""
    names = spellings(columns)[0]
    for name in given:
        if not isinstance(name, str) or name not in names:
            raise DataError(unknown_name(str(name), _written(columns), "The model"))
    return list(dict.fromkeys(j for name in given for j in names[name]))


def _written(columns: Columns) -> list[str]:
    return list(dict.fromkeys([*(term.name for term in columns.terms), *columns.names]))


class _Parser:
    def __init__(self, text: str, columns: Columns, aliased: Array) -> None:
        protect(text.replace("`", ""))
        self._text, self._aliased, self._columns = text, aliased, columns.names
        (self._names, self._terms), self._written = spellings(columns), _written(columns)
        self._tokens = [*self._tokenise(), ("", "", len(text))][::-1]

    def _refuse(self, reason: str) -> FormulaError:
        return FormulaError(f"In the restriction {excerpt(self._text)!r}: {reason}")

    def _tokenise(self) -> Iterator[tuple[str, str, int]]:
        """Yield each token's kind, text and position.

        Names may hold any character, so the longest that fits is tried before the operators.
        """
        text, at = self._text, 0
        lengths = sorted({len(name) for name in self._names if name}, reverse=True)
        while at < len(text):
            if text[at].isspace():
                at += 1
                continue
            fitting = (text[at : at + length] for length in lengths)
            name = next(
                (
                    each
                    for each in fitting
                    if each in self._names and _ends_word(text, at + len(each))
                ),
                "",
            )
            number = _NUMBER.match(text, at)
            if number and len(number[0]) >= len(name):
                kind, token, length = "number", number[0], len(number[0])
            elif name:
                kind, token, length = "name", name, len(name)
            elif symbol := _SYMBOL.match(text, at):
                kind, token, length = symbol[0][0].replace(";", ","), symbol[0], len(symbol[0])
            else:
                word = _QUOTED.match(text, at) or _WORD.match(text, at)
                assert word is not None
                kind, token, length = "name", word[word.lastindex or 0], len(word[0])
                if token not in self._names:
                    raise self._refuse(unknown_name(token, self._written, "the model"))
            yield kind, token, at
            at += length

    def _take(self, *kinds: str) -> str | None:
        return self._tokens.pop()[1] if self._tokens[-1][0] in kinds else None

    def equations(self) -> list[tuple[str, Linear]]:
        """Return each restriction as it was written, and as an expression that is 0."""
        rows = self._equation()
        while self._take(","):
            rows += (more := self._equation())
            for text in (text for text, linear in more if set(linear) == {-1}):
                raise self._refuse(
                    f"{excerpt(text)} involves no coefficient. A comma separates restrictions, so "
                    "write numbers as in 1000.5."
                )
        if self._tokens[-1][0]:
            raise self._refuse(f"did not expect {excerpt(self._tokens[-1][1])!r}.")
        return rows

    def _equation(self) -> list[tuple[str, Linear]]:
        kind, name, _ = self._tokens[-1]
        if kind == "name" and name in self._terms:
            self._take("name")
            if self._take("=") and float(self._take("number") or "nan") != 0:
                raise self._refuse(f"{name} is a whole term, which can only be tested against 0.")
            return [(self._columns[j], {j: 1.0}) for j in self._names[name] if not self._aliased[j]]
        sides = [self._side()]
        while self._take("="):
            sides.append(self._side())
        return [
            (f"{left} = {right}", _plus(dict(a), b, -1))
            for (left, a), (right, b) in itertools.pairwise(sides)
        ] or sides

    def _side(self) -> tuple[str, Linear]:
        start, linear = self._tokens[-1][2], self._sum(0)
        return self._text[start : self._tokens[-1][2]].strip(), linear

    def _sum(self, depth: int) -> Linear:
        total = self._product(depth)
        while sign := self._take("+", "-"):
            total = _plus(total, self._product(depth), -1 if sign == "-" else 1)
        return total

    def _product(self, depth: int) -> Linear:
        result = self._atom(depth)
        # A number straight before a name multiplies it, as in "2 Price".
        while (symbol := self._take("*", "/")) or (
            set(result) == {-1} and self._tokens[-1][0] == "name"
        ):
            other = self._atom(depth)
            if symbol != "/" and set(result) == {-1}:
                result, other = other, result
            if set(other) != {-1} or (symbol == "/" and not other[-1]):
                raise self._refuse("coefficients can only be multiplied or divided by numbers.")
            result = _plus({}, result, 1 / other[-1] if symbol == "/" else other[-1])
        return result

    def _atom(self, depth: int) -> Linear:
        if depth > MOST_NESTING:
            raise self._refuse(f"the limit is {MOST_NESTING} levels of nesting.")
        if sign := self._take("+", "-"):
            return _plus({}, self._atom(depth + 1), -1 if sign == "-" else 1)
        if number := self._take("number"):
            return {-1: float(number)}
        if name := self._take("name"):
            if name in self._terms:
                raise self._refuse(f"{name} is a whole term. Name one of its columns.")
            return {self._names[name][0]: 1.0}
        if self._take("("):
            inner = self._sum(depth + 1)
            if self._take(")"):
                return inner
        raise self._refuse("a name, a number or a closing bracket is missing.")


def _ends_word(text: str, at: int) -> bool:
    return not re.fullmatch(r"\w[\w\[]", text[at - 1 : at + 1])


def _plus(total: Linear, other: Linear, factor: float) -> Linear:
    for key, value in other.items():
        total[key] = total.get(key, 0.0) + factor * value
    return total
