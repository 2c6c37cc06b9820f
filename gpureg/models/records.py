"""The parts that results share, to and from the records of the saved format."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Layout
from gpureg.backend.place import Array, to_host
from gpureg.data.encoding.encoding import Columns, Encoding, Term
from gpureg.formula.expression import Expression, Node, column_labels, parse_expression
from gpureg.formula.terms import Formula
from gpureg.formula.transforms import TRANSFORMS
from gpureg.linalg.factor import Factor
from gpureg.linalg.solve import Solution
from gpureg.storage.archive import Record, array, count, field, items, optional_array

LEVEL_TYPES = (str, int, float, bool)
NONE = type(None)


def host(values: Array | None) -> Array | None:
    return None if values is None else np.asarray(to_host(values), dtype=np.float64)


def columns_record(columns: Columns, encoding: Encoding | None) -> Record:
    terms = columns.grouping and [
        {"name": term.name, "width": len(term.columns), "factors": sorted(term.factors)}
        for term in columns.grouping
    ]
    return {
        "names": list(columns.names),
        "named": columns.named,
        "intercept": columns.intercept,
        "response": columns.response,
        "roundoff": np.array(columns.roundoff),
        "terms": terms or None,
        "chosen_from": columns.chosen_from
        and {"count": columns.chosen_from[0], "columns": list(columns.chosen_from[1])},
        "formula": encoding and _formula_record(encoding),
    }


def read_columns(record: Record) -> tuple[Columns, Encoding | None]:
    names, intercept = items(record, "names", str), field(record, "intercept", bool)
    encoding = None if record["formula"] is None else _read_formula(record["formula"], intercept)
    layout = encoding.layout if encoding else Layout(len(names), intercept)
    terms, start = [], int(intercept)
    for term in record["terms"] or ():
        stop = start + count(term, "width")
        terms.append(
            Term(
                field(term, "name", str), range(start, stop), frozenset(items(term, "factors", str))
            )
        )
        start = stop
    mismatched = (
        encoding is not None and [len(term.columns) for term in terms] != encoding.term_widths
    )
    if layout.n_columns != len(names) or (terms and start != len(names)) or mismatched:
        raise ValueError("its names do not fit its terms.")
    roundoff = tuple(array(record, "roundoff", len(names) + 1).tolist())
    response, named = field(record, "response", str), field(record, "named", bool)
    source = record["chosen_from"] and (
        count(record["chosen_from"], "count"),
        items(record["chosen_from"], "columns", int),
    )
    if source and (
        len(source[1]) != len(names) - intercept or not all(0 <= j < source[0] for j in source[1])
    ):
        raise ValueError("its columns are not among those that it was chosen from.")
    return Columns(
        names, layout, roundoff, response, tuple(terms) or None, named, source or None
    ), encoding


def _formula_record(encoding: Encoding) -> Record:
    def of(factor: Expression) -> Record:
        plain = factor.tree.operation == "column" and factor.coding is None
        return {
            "text": factor.text,
            "pi": factor.has_pi,
            "column": factor.tree.value if plain else None,
            "states": [[list(part) for part in state or ()] for state in factor.tree.states()],
            "levels": list(encoding.levels[factor]) if factor in encoding.levels else None,
        }

    formula = encoding.formula
    numbers = {factor: number for number, factor in enumerate(formula.factors)}
    return {
        "response": formula.response and of(formula.response),
        "factors": [of(factor) for factor in numbers],
        "terms": [[numbers[factor] for factor in term] for term in formula.terms],
        "from_frame": formula.from_frame,
        "dated": sorted(encoding.dated),
        "origins": dict(sorted(encoding.origins)),
        "pinned": sorted(sorted(term) for term in formula.pinned),
        "absorbed": formula.absorbed,
    }


def _read_formula(record: Record, intercept: bool) -> Encoding:
    levels: dict[Expression, tuple[Any, ...]] = {}

    def read(each: Record) -> Expression:
        text, name = field(each, "text", str), field(each, "column", str, NONE)
        factor = (
            parse_expression(text, pi=each.get("pi") is True)
            if name is None
            else Expression(text, Node("column", value=name))
        )
        states = [tuple(tuple(map(float, part)) for part in state) for state in each["states"]]
        factor = replace(factor, tree=factor.tree.with_states(iter(states)))
        for node in factor.tree.walk():
            _check_state(node)
        if each["levels"] is not None or factor.coding:
            levels[factor] = items(each, "levels", *LEVEL_TYPES)
        return factor

    factors = dict(enumerate(map(read, record["factors"])))
    terms = tuple(tuple(factors[number] for number in term) for term in record["terms"])
    if not all(terms) or any(len(set(each)) < max(len(each), 1) for each in levels.values()):
        raise ValueError("it has an empty term or factor.")
    response = None if record["response"] is None else read(record["response"])
    formula = Formula(
        response,
        terms,
        intercept,
        from_frame=field(record, "from_frame", bool),
        absorbed=record.get("absorbed") is True,
        pinned=frozenset(frozenset(map(str, term)) for term in record.get("pinned", ())),
    )
    origins = frozenset(dict(record.get("origins", {})).items())
    return Encoding(formula, levels, frozenset(items(record, "dated", str)), origins)


def _check_state(node: Node) -> None:
    """Try a transform's state now, so that damage shows at loading and not at some prediction."""
    if node.state is not None:
        with np.errstate(all="ignore"):
            values = TRANSFORMS[node.operation].apply(np.zeros(1), dict(node.options), node.state)
        if values.size != len(column_labels(node) or [0]):
            raise ValueError("a transform's state does not fit its options.")


def factor_record(factor: Factor) -> Record:
    return {"r": host(factor.r), "scale": host(factor.scale), "centre": host(factor.centre)}


def read_factor(record: Record, columns: Columns, *batch: int) -> Factor:
    size = len(columns.names) + 1
    scale, centre = (array(record, name, *batch, size) for name in ("scale", "centre"))
    return Factor(array(record, "r", *batch, size, size), scale, centre, columns.intercept)


def solution_record(solution: Solution) -> Record:
    names = ("inverse", "root", "effects", "residual", "coef", "dependence", "withheld")
    arrays = {name: host(getattr(solution, name)) for name in names}
    return factor_record(solution.factor) | arrays | {"roundoff": np.array(solution.roundoff)}


def read_solution(record: Record, columns: Columns) -> Solution:
    size = len(columns.names)
    withheld = None if record.get("withheld") is None else array(record, "withheld", size) != 0
    roundoff = columns.roundoff
    if "roundoff" in record:
        roundoff = tuple(array(record, "roundoff", size + 1).tolist())
    return Solution(
        read_factor(record, columns),
        roundoff,
        array(record, "inverse", size, size),
        array(record, "root", size, size),
        array(record, "effects", size),
        array(record, "residual")[()],
        array(record, "coef", size),
        optional_array(record, "dependence", size, size),
        withheld,
    )
