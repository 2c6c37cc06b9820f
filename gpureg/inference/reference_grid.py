"""The rows of the design at which adjusted means are taken (Searle, Speed and Milliken, 1980).

The reference grid crosses the levels of all factors, and so may be vast. It is never formed: a
column depends on the inputs of its own term alone, and is averaged over just those.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.encoding.scope import TableRows, labels_in
from gpureg.data.tables.levels import positions_in
from gpureg.data.tables.table import Column, Labels, Numbers, Table
from gpureg.errors import DataError
from gpureg.formula.coding import Part, Piece, piece_width
from gpureg.formula.evaluate import evaluate
from gpureg.formula.expression import Expression
from gpureg.inference.settings import Inputs, Setting

MOST_CELLS = 50_000_000


class ReferenceRows(NamedTuple):
    """A row for each combination of the `shown` inputs, of which the last varies fastest.

    `others` has the values at which the other inputs were held, or over which they were averaged.
    """

    shown: dict[str, Setting]
    others: dict[str, Setting]
    rows: Array
    offset: Array
    has_mean_offset: bool


def check_size(n_rows: int, n_columns: int) -> None:
    if n_rows * n_columns > MOST_CELLS:
        raise DataError(
            f"That takes {n_rows:,} combinations of {n_columns:,} coefficients, and the limit is "
            f"{MOST_CELLS:,} cells. Choose some of the levels with at=."
        )


def shown_settings(
    inputs: Inputs, names: Sequence[str], given: Mapping[str, Setting]
) -> dict[str, Setting]:
    """Return the values that tell a table's rows apart, for inputs as the user named them."""
    shown = {}
    for name in map(inputs.named, names):
        users = inputs.users.get(name, [])
        if name not in given and len(users) == 1 and users[0].text in inputs.computed:
            name = users[0].text
        if name in shown:
            raise DataError(f"{name} is named twice.")
        shown[name] = given.get(name) or _distinct(inputs, name)
    return shown


def _distinct(inputs: Inputs, name: str) -> Setting:
    if name in inputs.users or name in inputs.computed:
        if (typical := inputs.typical(name)).is_factor:
            return typical
        if (profile := inputs.survey()[name]).is_binary:
            ends = list(dict.fromkeys([profile.least, profile.most]))
            if profile.is_date:
                return Setting.of_numbers(ends, as_dates=True)
            return Setting.of_levels(tuple(int(x) if x.is_integer() else x for x in ends))
    raise DataError(
        f"{name} is a number, and so has no levels. Give its values, as in "
        f'at={{"{name}": [1, 2]}}, or fit it as C({name}).'
    )


def reference_rows(
    inputs: Inputs,
    shown: dict[str, Setting],
    given: Mapping[str, Setting],
    *,
    intercept: bool,
    offset: float | None = None,
    for_differences: bool = False,
) -> ReferenceRows:
    """Average the design over the inputs that are not shown.

    `for_differences` along the last shown input, columns that would cancel are left at 0, which
    spares finding the means of their inputs.
    """
    grid, pieces = _Grid(inputs, shown, given), inputs.encoding.pieces
    width = intercept + sum(map(piece_width, pieces))
    check_size(grid.size, width)
    rows, at, last = np.zeros((grid.size, width)), int(intercept), list(shown)[-1]
    rows[:, :at] = 1.0

    def is_needed(piece: Piece) -> bool:
        return not for_differences or any(last in grid.axes(part) for part in piece)

    for piece in pieces:
        own = slice(at, at := at + piece_width(piece))
        if is_needed(piece):
            rows[:, own] = grid.averaged(piece)
    offsets = np.full(grid.size, offset or 0.0)
    is_mean = False
    for key, tree in inputs.offsets.items() if offset is None else ():
        if tree is not None and not grid.chosen.isdisjoint(tree.variables):
            piece = (Part(Expression("The offset", tree)),)
            offsets += grid.averaged(piece)[:, 0] if is_needed(piece) else 0.0
        elif not for_differences:
            offsets, is_mean = offsets + inputs.survey()[key].mean, True
    others = {name: each for name, each in grid.settings.items() if name not in shown}
    return ReferenceRows(shown, others, rows, offsets, is_mean)


class _Grid:
    """An axis for each input, whose values are found when a column first needs them."""

    def __init__(
        self, inputs: Inputs, shown: dict[str, Setting], given: Mapping[str, Setting]
    ) -> None:
        self._inputs, self._shown = inputs, list(shown)
        self.settings = {**given, **shown}
        self.chosen = set(self.settings)
        self._shape = [len(each.labels) for each in shown.values()]
        self.size = math.prod(self._shape)
        for text in self.chosen & inputs.computed.keys():
            for name in self.chosen.intersection(inputs.computed[text].tree.variables):
                raise DataError(f"Set either {name} or {text}, which follows from it.")

    def axes(self, part: Part) -> tuple[str, ...]:
        """A computed factor has its own levels, unless the question sets what it is made from."""
        factor = part.factor
        if factor.text in self._inputs.computed and self.chosen.isdisjoint(factor.tree.variables):
            return (factor.text,)
        return factor.tree.variables

    def averaged(self, piece: Piece) -> Array:
        """Return the piece's columns in each cell of the shown inputs."""
        names = list(dict.fromkeys(name for part in piece for name in self.axes(part)))
        for name in names:
            if name not in self.settings:
                self.settings[name] = self._inputs.typical(name)
        sizes = {name: len(self.settings[name].labels) for name in names}
        numbers = {name: len(piece) + i for i, name in enumerate(names)}
        operands: list[Any] = []
        for i, part in enumerate(piece):
            own = self.axes(part)
            values = self._values(part).reshape(part.width, *(sizes[name] for name in own))
            operands += [values, [i, *(numbers[name] for name in own)]]
        # The first part's columns vary fastest.
        kept = [numbers[name] for name in self._shown if name in numbers]
        sums = np.einsum(*operands, [*kept, *range(len(piece))[::-1]], optimize=len(piece) > 1)
        count = math.prod(size for name, size in sizes.items() if name not in self._shown)
        means = sums.reshape(*(sizes.get(name, 1) for name in self._shown), -1) / count
        return np.broadcast_to(means, (*self._shape, means.shape[-1])).reshape(self.size, -1)

    def _values(self, part: Part) -> Array:
        """Return a part's columns x cells, over all combinations of its own axes."""
        settings = {name: self.settings[name] for name in self.axes(part)}
        shape = [len(each.labels) for each in settings.values()]
        check_size(n_rows := math.prod(shape), part.width if len(shape) > 1 else 1)
        cells = zip(settings.items(), np.indices(shape).reshape(len(shape), n_rows), strict=True)
        labels: dict[str, Labels] = {}
        columns: dict[str, Column] = {}
        for (name, setting), codes in cells:
            labels[name] = Labels(codes, setting.labels)
            is_text = setting.numbers is None
            columns[name] = labels[name] if is_text else Numbers(setting.numbers[codes])
        table, factor = Table(columns, labels, n_rows), part.factor
        if part.levels is None:
            with np.errstate(all="ignore"):
                values = evaluate(factor.tree, TableRows(table, slice(0, n_rows)))
            return np.broadcast_to(np.where(np.isinf(values), np.nan, values), (part.width, n_rows))
        is_own_axis = factor.text in self._inputs.computed and factor.text in labels
        found = labels[factor.text] if is_own_axis else labels_in(table, factor, None)
        positions = positions_in(part.levels, found.levels)[found.codes]
        # A computed level that no fitted row had is not determined.
        return np.where(positions < 0, np.nan, part.contrasts()[:, positions])
