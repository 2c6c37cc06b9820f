"""The parts of "y ~ x | effects | endogenous ~ instruments", and the effects that one names."""

import re
from typing import Any, NamedTuple

from gpureg.errors import FormulaError
from gpureg.formula.text import QUOTED, excerpt

_MARKS = re.compile(rf"`[^`]*`|{QUOTED}|.", re.DOTALL)
_NAME = re.compile(r"(?:(?:C|factor|as\.factor)\(\s*(`[^`]*`|[\w.]+)\s*\)|(`[^`]*`|[\w.]+))")
_SLOPES = re.compile(r"((?:`[^`]*`|[^\[`])*)(?:\[(.*)\])?", re.DOTALL)


class Parts(NamedTuple):
    """`main` is an ordinary formula. The others are text, and None if they are absent."""

    main: str
    effects: str | None = None
    endogenous: str | None = None
    instruments: str | None = None


class Effect(NamedTuple):
    """The cells of some `factors`, which are columns' names or arrays, with `slopes` in each."""

    name: str
    factors: tuple[Any, ...]
    slopes: tuple[str, ...] = ()


def split_outside_brackets(text: str, separators: str) -> list[str]:
    pieces, start, depth = [], 0, 0
    for found in _MARKS.finditer(text):
        if len(mark := found[0]) == 1:
            depth += (mark in "([{") - (mark in ")]}")
            if not depth and mark in separators:
                pieces.append(text[start : found.start()])
                start = found.end()
    return [piece.strip() for piece in (*pieces, text[start:])]


def split_parts(text: str) -> Parts:
    if "|" not in text:
        return Parts(text)
    left, *right = split_outside_brackets(text, "~")
    if not right:
        return Parts(text)
    main, *others = split_outside_brackets(right[0], "|")
    if len(right) > 2 or not all(others) or len(others) > len(right) or (right[1:] and not others):
        raise FormulaError(
            f"Cannot read the formula {excerpt(text)!r}. Its parts are y ~ x | effects, or for iv "
            "y ~ x | effects | endogenous ~ instruments. Clusters go in cluster=."
        )
    if len(right) == 1:
        return Parts(f"{left} ~ {main}", *others)
    if len(split_outside_brackets(right[1], "|")) > 1:
        raise FormulaError("Put the effects before the instruments: y ~ x | effects | e ~ z.")
    return Parts(f"{left} ~ {main}", others[0] if others[1:] else None, others[-1], right[1])


def parse_effects(text: str) -> list[Effect]:
    """Read "a + b:c + d[t]". The cells of b by c may also be written b^c."""
    return [] if text == "0" else list(map(_effect, split_outside_brackets(text, "+")))


def _effect(text: str) -> Effect:
    found = _SLOPES.fullmatch(text)
    names = [
        _NAME.fullmatch(each) for each in split_outside_brackets(found[1] if found else "", ":^")
    ]
    slopes = split_outside_brackets(found[2], ",") if found and found[2] is not None else []
    if not all(names) or not all(slopes) or any(slope.startswith("[") for slope in slopes):
        raise FormulaError(
            f"Cannot absorb {excerpt(text)!r}. After the | write a column, the cells of columns as "
            "a:b, or a[t] for an intercept and a slope in t for each level of a, joined by +."
        )
    factors = tuple(dict.fromkeys((name[1] or name[2]).strip("`") for name in names if name))
    return Effect(":".join(factors), factors, tuple(dict.fromkeys(slopes)))


def distinct(effects: list[Effect]) -> list[Effect]:
    """Join the effects that have the same cells."""
    found: dict[Any, Effect] = {}
    for effect in effects:
        is_named = all(isinstance(factor, str) for factor in effect.factors)
        first = found.setdefault(
            key := frozenset(effect.factors) if is_named else len(found), effect
        )
        found[key] = first._replace(slopes=tuple(dict.fromkeys(first.slopes + effect.slopes)))
    return list(found.values())
