"""The calls that make a factor and choose its coding: C(), factor(), relevel() and others."""

import ast
from dataclasses import replace
from typing import Any

from gpureg.formula.arithmetic import FACTORS, Checker
from gpureg.formula.nodes import Coding, Expression, Node
from gpureg.formula.transforms import TRANSFORMS

_SEVERAL = {"cbind", "offset", *(name for name, each in TRANSFORMS.items() if each.several)}
_CODINGS: dict[Any, Coding] = {
    spelling: coding
    for coding in ("treatment", "sum", "helmert", "poly")
    for spelling in (coding, f"contr.{coding}", coding.capitalize())
}


def as_expression(checker: Checker, text: str, syntax: ast.expr) -> Expression:
    """Return the factor that `syntax` spells."""
    if isinstance(syntax, ast.Call) and checker.function(syntax) in FACTORS:
        return _categorical(checker, text, syntax)
    tree = checker.node(syntax, 0)
    return Expression(text, tree, "treatment" if tree.operation in ("cut", "choice") else None)


def _categorical(checker: Checker, text: str, syntax: ast.Call) -> Expression:
    name = checker.function(syntax)
    if not syntax.args:
        raise checker.refuse(f"{name.replace('_', '.')}() needs a column.")
    if name == "interaction":
        return Expression(text, _cells(checker, syntax), "treatment")
    inner = syntax.args[0]
    if isinstance(inner, ast.Call) and checker.function(inner) in FACTORS:
        factor = _categorical(checker, text, inner)
    else:
        factor = Expression(text, checker.operand(inner, 0), "treatment")
    if name == "droplevels":
        checker.bind(name, syntax, [])
        return factor
    if name == "C":
        given = checker.bind(name, syntax, ["contrasts", "levels", "ref", "base", "contr"])
        return _coded(checker, _with_levels(checker, factor, given), given)
    if name == "relevel":
        given = checker.bind(name, syntax, ["ref"])
        if not given or factor.coding != "treatment":
            raise checker.refuse('write relevel(x, ref="level"), of a factor that is not ordered.')
        reference = _level(checker, given["ref"])
        # R counts a number as a position. `baseline` refuses one that could be either.
        position = reference if type(reference) is int and reference > 0 else None
        return replace(factor, reference=reference, position=position)
    given = checker.bind(name, syntax, ["levels", "labels", "ordered"])
    is_ordered = checker.constant(given["ordered"]) if "ordered" in given else "ordered" in name
    factor = _with_levels(checker, factor, given)
    return _with_coding(checker, factor, "poly") if is_ordered else factor


def _cells(checker: Checker, syntax: ast.Call) -> Node:
    """Read interaction(). A cell that no used row has is never a level, whatever `drop` says."""
    given = {keyword.arg: checker.constant(keyword.value) for keyword in syntax.keywords}
    separator = given.get("sep", ".")
    if len(syntax.args) < 2 or given.keys() - {"sep", "drop"} or not isinstance(separator, str):
        raise checker.refuse("interaction() takes two or more factors, and sep and drop.")
    operands = []
    for argument in syntax.args:
        factor = as_expression(checker, "", argument)
        is_plain = factor == Expression("", factor.tree, factor.coding and "treatment")
        if not (is_plain and factor.tree.variables) or factor.tree.operation == "interaction":
            raise checker.refuse(
                "list columns in interaction(), and choose its levels or coding around it."
            )
        if factor.tree.operation in _SEVERAL:
            raise checker.refuse("each argument of interaction() must be one column.")
        operands.append(factor.tree)
    return Node("interaction", tuple(operands), separator)


def _with_levels(checker: Checker, factor: Expression, given: dict[str, ast.expr]) -> Expression:
    lists: dict[str, Any] = {
        name: checker.constant(given[name]) for name in ("levels", "labels") if name in given
    }
    for name, values in lists.items():
        if values is not None and not (isinstance(values, tuple) and _all_differ(values)):
            raise checker.refuse(f"{name} must be a list of different values.")
    if factor.labels and lists.get("levels"):
        raise checker.refuse("give levels and labels in one call.")
    return replace(factor, **lists)


def _all_differ(values: tuple[Any, ...]) -> bool:
    return len(set(values)) == len(values)


def _coded(checker: Checker, factor: Expression, given: dict[str, ast.expr]) -> Expression:
    """Apply the options of C(), in the spellings of R, patsy and formulaic."""
    references = [given["ref"]] if "ref" in given else []
    positions = [given["base"]] if "base" in given else []
    coding, is_last, n_levels = factor.coding or "treatment", False, None
    is_reordered = factor.reference is not None and factor.coding == "treatment"
    if contrast := given.get("contrasts") or given.get("contr"):
        if isinstance(contrast, ast.Call):
            has_base = is_reordered or bool(references or positions)
            n_levels, named, counted = _contrast_options(checker, contrast, has_base)
            references, positions = references + named, positions + counted
            contrast = contrast.func
        name = getattr(contrast, "value", None) if isinstance(contrast, ast.Constant) else None
        name = name or checker.name(contrast)
        is_last = name in ("contr.SAS", "SAS")
        if not is_last and name not in _CODINGS:
            raise checker.refuse(
                "the coding must be contr.treatment, contr.sum, contr.helmert, contr.poly or "
                "contr.SAS."
            )
        coding = _CODINGS.get(name, "treatment")
    allowed = coding == "treatment" or (coding == "sum" and not positions)
    if len(references) + len(positions) + is_last > allowed:
        raise checker.refuse("this coding cannot take so many reference levels.")
    if is_reordered and not references and (positions or is_last or coding == "sum"):
        raise checker.refuse(
            "this coding depends on the order of all the levels. Give that as levels=, in place of "
            "the inner reference."
        )
    if references:
        reference = _level(checker, references[0])
        factor = replace(factor, reference=reference, position=None)
    elif positions or is_last:
        position = -1 if is_last else checker.constant(positions[0])
        if not is_last and (type(position) is not int or position < 1):
            raise checker.refuse('base is a position, from 1. For a level, write ref="level".')
        factor = replace(factor, reference=None, position=position)
    is_pinned = "ref" in given and coding == "treatment"
    return replace(_with_coding(checker, factor, coding), is_pinned=is_pinned, n_levels=n_levels)


def _contrast_options(
    checker: Checker, call: ast.Call, has_base: bool
) -> tuple[int | None, list[ast.expr], list[ast.expr]]:
    """Return the number of levels, and the references that are given as levels and as positions.

    R takes the number of levels and then a position, where patsy and formulaic take a level.
    """
    name = checker.name(call.func) or ""
    options = {keyword.arg: keyword.value for keyword in call.keywords}
    arguments = [*filter(None, [options.pop("n", None)]), *call.args]
    if options.keys() - {"base", "ref", "reference", "omit"}:
        raise checker.refuse("contrasts take only the number of levels and a reference.")
    count = checker.constant(arguments[0]) if arguments and name.startswith("contr.") else None
    if type(count) is not int:
        return None, [*arguments, *options.values()], []
    if name == "contr.treatment" and len(arguments) == 1 and not (options or has_base):
        # Only the levels can tell which of the two this is. Saved models have a level even as n=.
        return count, arguments, []
    return count, [], [*arguments[1:], *options.values()]


def _with_coding(checker: Checker, factor: Expression, coding: Coding) -> Expression:
    has_reference = factor.reference is not None and coding in ("helmert", "poly")
    if has_reference or (factor.position is not None and coding != "treatment"):
        raise checker.refuse("this coding has no reference level. Give the order as levels=.")
    return replace(factor, coding=coding)


def _level(checker: Checker, syntax: ast.expr) -> Any:
    level = checker.constant(syntax)
    if isinstance(level, tuple):
        raise checker.refuse("the reference must be one level.")
    return level
