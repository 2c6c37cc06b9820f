"""One factor of a formula as a checked tree. Whatever is not known here is refused."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

from gpureg.errors import FormulaError
from gpureg.formula.arithmetic import Checker
from gpureg.formula.categories import as_expression
from gpureg.formula.dialect import read_code
from gpureg.formula.nodes import Expression, Node
from gpureg.formula.text import excerpt, protect
from gpureg.formula.transforms import TRANSFORMS

__all__ = ["Expression", "Node", "column", "column_labels", "parse_expression", "read_factor"]


@lru_cache(maxsize=1024, typed=True)
def column(name: str) -> Expression:
    return Expression(name, Node("column", value=name))


@lru_cache(maxsize=1024)
def parse_expression(text: str, *, pi: bool = False) -> Expression:
    """Check the text of one factor. With `pi`, that name is the number and not a column."""
    protected = protect(text)
    try:
        syntax = read_code(protected.text).syntax
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FormulaError(
            f"Cannot read {excerpt(text)}: {getattr(error, 'msg', error)}."
        ) from None
    checker = Checker(excerpt(text), protected, pi)
    expression = as_expression(checker, text, syntax)
    tree = expression.tree
    factors = tree.operands if tree.operation == "interaction" else (tree,)
    for node in tree.walk():
        if node.operation in ("cut", "choice") and not any(node is each for each in factors):
            maker = "cut()" if node.operation == "cut" else "ifelse() with text"
            raise checker.refuse(f"{maker} makes a factor, so it must stand by itself or in C().")
    if not expression.tree.variables:
        raise FormulaError(f"{excerpt(text)} uses no column of the data.")
    return replace(expression, has_pi=True) if pi else expression


def read_factor(code: str, names: Collection[str]) -> Expression:
    """Read a factor, in which pi is the number unless it is among the columns' `names`."""
    expression = parse_expression(code)
    if "pi" in expression.tree.variables and "pi" not in names:
        return parse_expression(code, pi=True)
    return expression


def column_labels(node: Node) -> list[int] | None:
    """Return the suffix of each column of a transform that makes several, or None."""
    transform = TRANSFORMS.get(node.operation)
    if transform is None or transform.several is None:
        return None
    return list(transform.several(dict(node.options)))
