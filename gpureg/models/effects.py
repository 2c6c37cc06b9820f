"""The rows at which an effect plot predicts: one input varies, and the others are held."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.sampling import RawSample, raw_sample
from gpureg.data.tables.levels import positions_in
from gpureg.data.tables.table import Column, Labels, Numbers
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name
from gpureg.models.result import EstimationSample

_SAMPLE_ROWS = 2000
_GRID_POINTS = 200


class Sweep(NamedTuple):
    """`new` has a row for each value in `grid` of the input `name`, and the others are typical."""

    name: str
    grid: Any
    new: dict[str, Column]
    offset: float
    # Some of the fitted rows, and where each lies along the grid.
    observed: RawSample
    positions: Array


def sweep_of(sample: EstimationSample, name: str) -> Sweep:
    """Hold each other input at its median or its commonest level, in a sample of the rows."""
    encoding, columns = sample.encoding, sample.columns
    factors = encoding.formula.factors if encoding else []
    inputs = [v for factor in factors for v in factor.tree.variables]
    inputs = inputs or list(columns.names[columns.intercept :])
    name = next(
        (f.tree.value for f in factors if f.text == name and f.tree.operation == "column"), name
    )
    if name not in inputs:
        raise DataError(unknown_name(str(name), dict.fromkeys(inputs), "The model"))
    sample.rows().check_unchanged()
    observed = raw_sample(sample.rows(), _SAMPLE_ROWS)
    rows = {each: observed.columns[each] for each in inputs}
    offset = float(np.median(observed.offset))

    own = rows[name]
    grid: Any
    if isinstance(own, Labels):
        levels = encoding.levels if encoding else {}
        known = (levels.get(factor) for factor in factors if factor.tree.value == name)
        grid = next(filter(None, known), own.levels)
        swept: Column = Labels(np.arange(len(grid)), grid)
        positions = positions_in(grid, own.levels)[own.codes]
    else:
        positions, distinct = own.values, np.unique(own.values).astype(float)
        grid = np.linspace(distinct[0], distinct[-1], _GRID_POINTS)
        # Between its observed values, a factor such as cut(x, 4) may have a level without rows.
        if len(distinct) <= 2 or any(f.coding and name in f.tree.variables for f in factors):
            grid = distinct
        swept = Numbers(grid, "days" if own.kind == "days" else "number")
    new = _along(rows, name, swept)
    return Sweep(name, grid, new, offset, observed._replace(columns=rows), positions)


def partial_residuals(sweep: Sweep, predict: Callable[..., Array]) -> tuple[Array, Array]:
    """Return each observed row's place on the axis, and the curve there plus its residual."""
    observed = sweep.observed
    residuals = observed.response - predict(observed.columns, offset=observed.offset)
    typical = _along(observed.columns, sweep.name, observed.columns[sweep.name])
    return sweep.positions, predict(typical, offset=sweep.offset) + residuals


def _along(rows: dict[str, Column], name: str, column: Column) -> dict[str, Column]:
    typical = {each: _typical(other, len(column.array)) for each, other in rows.items()}
    return typical | {name: column}


def _typical(column: Column, n_rows: int) -> Column:
    if isinstance(column, Labels):
        return column._replace(codes=np.full(n_rows, np.bincount(column.codes).argmax()))
    # A median that is one of the values, so that a dummy stays 0 or 1.
    return column._replace(values=np.full(n_rows, np.sort(column.values)[len(column.values) // 2]))
