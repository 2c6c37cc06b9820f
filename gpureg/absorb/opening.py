"""From a fitter's arguments to one design that has the effects' labels beside its rows.

Its terms are the regressors, then any endogenous ones and their instruments, and last those slopes
of the effects that are none of these. So a row that lacks any of them is dropped from all.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from gpureg.data.design.design import Design, Opened
from gpureg.data.design.inputs import (
    check_response,
    frame_formula,
    has_columns,
    open_design,
    reserved,
    table_input,
)
from gpureg.data.design.joined import joined, named_columns
from gpureg.data.design.options import RowOptions
from gpureg.data.design.tabular import fitted_design
from gpureg.data.tables.containers import column_names, has_rows, is_frame, is_series
from gpureg.data.tables.opening import one_input
from gpureg.data.tables.table import RESPONSE, TableInput
from gpureg.errors import DataError, FormulaError, UnknownColumnError, listed
from gpureg.formula.expression import Expression, Node
from gpureg.formula.parts import (
    Effect,
    Parts,
    distinct,
    parse_effects,
    split_outside_brackets,
    split_parts,
)
from gpureg.formula.terms import Formula, parse_formula, plain_numbers, unknown_name

OPTION = "absorb"


class Model(NamedTuple):
    """`counts` are those of the exogenous, the endogenous and the instruments' terms.

    `slopes` has, for each effect, the numbers of the terms that are its slopes.
    """

    opened: Opened
    options: RowOptions
    effects: tuple[Effect, ...]
    counts: tuple[int, int, int]
    slopes: tuple[tuple[int, ...], ...]
    # The terms of a first stage, in place of the exogenous and the endogenous ones.
    regressors: tuple[int, ...] | None = None

    def slope_columns(self, design: Design) -> list[list[int]]:
        terms, encoding = design.columns.terms, design.encoding
        for number in (number for own in self.slopes for number in own):
            assert encoding is not None
            factor = encoding.formula.terms[number][0]
            if factor in encoding.levels and not factor.tree.is_logical:
                raise DataError(
                    f"{factor.text} holds labels, so it cannot be a slope. For the cells of two "
                    "factors write a:b."
                )
            if not terms[number].columns:
                raise FormulaError(
                    f"The slope {factor.text} is the sum of an interaction's columns. Add "
                    f"{factor.text} to the regressors, so that the interaction leaves it out."
                )
        return [[terms[number].columns[0] for number in own] for own in self.slopes]


def open_model(
    first: Any, second: Any, options: RowOptions, absorb: Any, *, iv: bool = False
) -> Model:
    options.check()
    if second is None:
        raise DataError("The second argument is None. Pass (X, y), or (formula, data).")
    if isinstance(first, str):
        parts = split_parts(first)
        if iv != (parts.endogenous is not None):
            raise FormulaError(
                'iv needs a last part for the instruments, as in "y ~ x | endogenous ~ z".'
                if iv
                else "A formula with instruments is for gr.iv."
            )
        return _formula_model(parts, table_input(second), options._replace(formula=first), absorb)
    effects = given_effects(absorb)
    if any(effect.slopes for effect in effects):
        raise FormulaError('Varying slopes need a formula, as in "y ~ x | a[t]".')
    options = with_labels(options, effects)
    if not effects:
        opened = open_design(first, second, options)
    elif has_columns(first):
        data, formula = frame_formula(first, second, options)
        formula = replace(formula, intercept=False, absorbed=True)
        opened = fitted_design(
            data, formula, options._replace(missing=options.missing or "raise"), second
        )
    else:
        opened = open_design(first, second, options._replace(intercept=False))
    counts = len(opened.provisional.columns.terms), 0, 0
    return Model(opened, options, tuple(effects), counts, ((),) * len(effects))


def given_effects(absorb: Any, names: tuple[str, ...] = ()) -> list[Effect]:
    """Read the option `absorb`. Text is a column among `names`, or else as after a formula's |."""
    if absorb is None:
        return []
    if isinstance(absorb, dict):
        return [Effect(str(name), (labels,)) for name, labels in absorb.items()]
    if is_frame(absorb):
        return [Effect(str(name), (absorb[name],)) for name in column_names(absorb)]
    if getattr(absorb, "ndim", 1) == 2:
        absorb = [absorb[:, j] for j in range(absorb.shape[1])]
    is_list = isinstance(absorb, list | tuple)
    # A list of labels has far more entries than a model has effects.
    if not is_list or not (all(map(has_rows, absorb)) or _are_names(absorb)):
        absorb = [absorb]
    effects: list[Effect] = []
    for each in absorb:
        if isinstance(each, str):
            is_column = each in names or not any(mark in each for mark in "+:^[")
            effects += [Effect(each, (each,))] if is_column else parse_effects(each)
            continue
        name = getattr(each, "name", None)
        is_free = isinstance(name, str) and name and name not in [e.name for e in effects]
        is_own = is_free and not hasattr(each, "numblocks")
        effects.append(Effect(str(name) if is_own else f"effect{len(effects) + 1}", (each,)))
    return distinct(effects)


def _are_names(values: Any) -> bool:
    texts = [value for value in values if isinstance(value, str)]
    return len(set(texts)) == len(texts) and all(
        isinstance(value, str) or has_rows(value) for value in values
    )


def with_labels(options: RowOptions, effects: Any) -> RowOptions:
    """Put the effects' labels after any others, where they stay if the rows are opened again."""
    labels = tuple((OPTION, factor) for effect in effects for factor in effect.factors)
    return options._replace(groups=(*options.groups, *labels))


def _formula_model(parts: Parts, data: TableInput, options: RowOptions, absorb: Any) -> Model:
    options.check_for_formula()
    written = [] if parts.effects is None else parse_effects(parts.effects)
    effects = distinct([*written, *given_effects(absorb, data.names)])
    options = with_labels(options, effects)
    try:
        formula, counts, slopes = _whole_formula(parts, effects, data, options)
    except UnknownColumnError as error:
        raise FormulaError(f"{error}{data.advice}") from None
    check_response(formula, options)
    return Model(fitted_design(data, formula, options), options, tuple(effects), counts, slopes)


def _whole_formula(
    parts: Parts, effects: list[Effect], data: TableInput, options: RowOptions
) -> tuple[Formula, tuple[int, int, int], tuple[tuple[int, ...], ...]]:
    left = split_outside_brackets(parts.main, "~")[0]
    taken = reserved(options, data.names) + data.index_names

    def side(text: str | None) -> Formula:
        return parse_formula(f"{left} ~ {'1' if text is None else text}", data.names, taken)

    endogenous, instruments = side(parts.endogenous), side(parts.instruments)
    if endogenous.offset or instruments.offset or endogenous.repeats or instruments.repeats:
        raise FormulaError(
            "Neither the response nor an offset() can be endogenous or an instrument."
        )
    slopes = [[_slope(text, side) for text in effect.slopes] for effect in effects]
    apart = [*endogenous.factors, *instruments.factors, *(each for own in slopes for each in own)]
    taken += tuple(name for factor in apart for name in factor.tree.variables)
    main = parse_formula(parts.main, data.names, taken)
    known = {frozenset(term) for term in main.terms}
    if twice := [
        t for t in endogenous.terms if frozenset(t) in known | {*map(frozenset, instruments.terms)}
    ]:
        names = [":".join(factor.text for factor in term) for term in twice]
        raise FormulaError(
            f"{listed(names)} is endogenous, so it cannot also be exogenous or an instrument."
        )
    # The exogenous terms are instruments anyway.
    excluded = [term for term in instruments.terms if frozenset(term) not in known]
    terms = [*main.terms, *endogenous.terms, *excluded]
    terms += [
        term for term in dict.fromkeys((s,) for own in slopes for s in own) if term not in terms
    ]
    formula = replace(main, terms=tuple(terms))
    if effects:
        formula = replace(formula, intercept=False, absorbed=True)
    numbers = tuple(tuple(terms.index((slope,)) for slope in own) for own in slopes)
    return formula, (len(main.terms), len(endogenous.terms), len(excluded)), numbers


def _slope(text: str, side: Any) -> Expression:
    plain_numbers(text)
    terms = side(text).terms
    if len(terms) != 1 or len(terms[0]) != 1:
        raise FormulaError(f"The slope {text} must be one column. Put arithmetic in I().")
    return terms[0][0]


def open_instrumented(
    predictors: Any,
    response: Any,
    options: RowOptions,
    absorb: Any,
    endogenous: Any,
    instruments: Any,
) -> Model:
    """Open a call of `iv` with arrays. Either of the last two may name columns of X."""
    options.check()
    if response is None or isinstance(response, str) or endogenous is None or instruments is None:
        raise DataError(
            "iv needs a formula and data, or X, the values of y, endogenous= and instruments=."
        )
    own = {} if predictors is None else named_columns(predictors, "X", "x")
    effects = given_effects(absorb, tuple(own))
    options = with_labels(options, effects)

    def part(value: Any, label: str, stem: str) -> dict[str, Any]:
        names = [value] if isinstance(value, str) else value
        if not (isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)):
            return named_columns(value, label, stem)
        for name in set(names) - set(own):
            raise DataError(f"For {label}: {unknown_name(name, own, 'X')}")
        return {name: own.pop(name) for name in dict.fromkeys(names)}

    inner, outer = part(endogenous, "endogenous", "e"), part(instruments, "instruments", "z")
    if twice := [
        name for name in (*inner, *outer) if name in own or (name in inner and name in outer)
    ]:
        raise DataError(
            f"X, endogenous and instruments must not share a name, but do: {listed(twice)}."
        )
    data = one_input(joined(own | inner | outer))
    beside = {
        *reserved(options, data.names),
        *(value for _, value in options.groups if isinstance(value, str)),
    }
    keys = [*(name for name in own if name not in beside), *inner]
    shown = keys if options.names is None else options.given_names(len(keys))
    pairs = zip([*shown, *outer], [*keys, *outer], strict=True)
    terms = tuple((Expression(text, Node("column", value=key)),) for text, key in pairs)
    title = getattr(response, "name", None) if is_series(response) else None
    left = Expression(
        title if isinstance(title, str) and title else "y", Node("column", value=RESPONSE)
    )
    intercept = bool(options.intercept) and not effects
    formula = Formula(left, terms, intercept, from_frame=True, absorbed=bool(effects))
    opened = fitted_design(
        data, formula, options._replace(missing=options.missing or "raise"), response
    )
    counts = len(keys) - len(inner), len(inner), len(outer)
    return Model(opened, options, tuple(effects), counts, ((),) * len(effects))
