"""The weights, frequencies, trials and offsets of a table's rows, which may need computing."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpureg.backend.place import Array
from gpureg.data.design.frequencies import check_frequencies
from gpureg.data.design.options import RowOptions
from gpureg.data.encoding.scope import FREQUENCIES, TRIALS, TableRows, screened
from gpureg.data.tables.screening import Input, screen
from gpureg.data.tables.table import OFFSET, WEIGHTS, Keys, Numbers, Table, TableInput, shown
from gpureg.errors import DataError, FormulaError
from gpureg.formula.expression import Expression, Node
from gpureg.formula.terms import plain_numbers, unknown_name
from gpureg.formula.text import excerpt


class Beside(NamedTuple):
    """`keys` say where a finished table has each vector, and `extras` are not its own columns.

    The weights are the product of the prior `weights`, the `frequencies` and the trials, which are
    the sum of the `outcomes`. The offset is the sum of the `offsets`.
    """

    keys: Keys
    extras: dict[str, Any]
    weights: Expression | None = None
    frequencies: Expression | None = None
    outcomes: tuple[Expression, ...] = ()
    offsets: tuple[Expression, ...] = ()

    @property
    def expressions(self) -> list[Expression]:
        return [*filter(None, (self.weights, self.frequencies)), *self.outcomes, *self.offsets]

    @property
    def is_stored(self) -> bool:
        """Whether the table has all the vectors as they are."""
        if self.frequencies or self.outcomes or len(self.offsets) > 1:
            return False
        return all(each.tree.operation == "column" for each in self.expressions)

    def finished(self, table: Table, missing: str) -> Table:
        """Return the table with its mask of missing rows, and with the vectors under `keys`."""
        if self.is_stored:
            return screened(table, self.keys.weights, missing)
        table = screened(table, None, missing)
        place, rows = table.place, slice(0, table.n_rows)
        with place.active():
            scope = TableRows(table, rows)
            absent = None if table.left_out is None else table.left_out.flags(rows, place)

            def values(each: Expression, *, signed: bool = False) -> Array:
                found = place.float64(scope.values(each.tree))
                known = found if absent is None else place.xp.where(absent, 0.0, found)
                _check(each, known, table, signed=signed)
                return found if absent is None else place.xp.where(absent, math.nan, found)

            vectors = {}
            if self.frequencies:
                vectors[FREQUENCIES] = values(self.frequencies, signed=True)
                check_frequencies(vectors[FREQUENCIES], table.start)
            if self.outcomes:
                first, second = map(values, self.outcomes)
                vectors[TRIALS] = first + second
            if factors := [*vectors.values(), *map(values, filter(None, [self.weights]))]:
                vectors[WEIGHTS] = math.prod(factors[1:], start=factors[0])
            if offsets := [values(each, signed=True) for each in self.offsets]:
                vectors[OFFSET] = sum(offsets[1:], start=offsets[0])
        computed = {key: Numbers(vector) for key, vector in vectors.items()}
        return table._replace(columns={**table.columns, **computed})


def _check(expression: Expression, values: Array, table: Table, *, signed: bool) -> None:
    def read(rows: slice) -> list[Input]:
        return [Input(expression.text, values[rows], is_weights=not signed, computed=True)]

    if not bool(table.place.xp.all(table.place.xp.isfinite(values) & (signed | (values >= 0)))):
        screen(read, table.n_rows, table.place, table.start, "raise")


def beside_of(data: TableInput, options: RowOptions, response: Expression | None = None) -> Beside:
    """Find what the options, and a `response` of successes and failures, ask of the table."""
    extras: dict[str, Any] = {}

    def given(key: str, value: Any) -> Expression | None:
        if value is None:
            return None
        if isinstance(value, str):
            return _written(key, value, data)
        extras[key] = value
        return Expression(shown(key), Node("column", value=key))

    weights, frequencies = given(WEIGHTS, options.weights), given(FREQUENCIES, options.frequencies)
    offsets = given(OFFSET, options.offset), given(OFFSET, options.written_offset or None)
    groups = []
    for key, (_, value) in zip(options.group_keys(), options.groups, strict=True):
        if isinstance(value, str) and value not in data.names:
            raise _unknown(key, value, value, data)
        if value is not None and not isinstance(value, str):
            extras[key], value = value, key
        groups.append(value)
    beside = Beside(
        Keys(), extras, weights, frequencies, tuple(_outcomes(response)), (*filter(None, offsets),)
    )
    if beside.is_stored:
        offset = beside.offsets[0].tree.value if beside.offsets else None
        keys = Keys(weights.tree.value if weights else None, offset, tuple(groups))
    else:
        is_weighted = weights or frequencies or beside.outcomes
        keys = Keys(WEIGHTS if is_weighted else None, OFFSET if any(offsets) else None, (*groups,))
    return beside._replace(keys=keys)


def _outcomes(response: Expression | None) -> Iterator[Expression]:
    if response and response.tree.operation == "cbind":
        for name, tree in zip(("successes", "failures"), response.tree.operands, strict=True):
            yield Expression(f"The count of {name} in {excerpt(response.text)}", tree)


def _written(key: str, text: str, data: TableInput) -> Expression:
    """Read an option that is the name of a column, or arithmetic on columns."""
    if text in data.names:
        return Expression(shown(text), Node("column", value=text))
    try:
        expression = plain_numbers(text, data.names)
    except FormulaError as error:
        if "(" not in text:
            raise _unknown(key, text, text, data) from None
        raise FormulaError(f"For {shown(key)}={excerpt(text)!r}: {error}") from None
    for name in expression.tree.variables:
        if name not in data.names:
            raise _unknown(key, text, name, data)
    return Expression(f"The {shown(key)} {excerpt(expression.text)}", expression.tree)


def _unknown(key: str, text: str, name: str, data: TableInput) -> DataError:
    return DataError(f"For {shown(key)}={excerpt(text)!r}: {unknown_name(name, data.names)}")
