"""A fit's predictions along one input, for its effect plot."""

from typing import Any

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.sampling import raw_sample
from gpureg.data.tables.levels import positions_in
from gpureg.data.tables.table import Column, Labels, Numbers
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name
from gpureg.report.plots import Effect

_SAMPLE_ROWS = 2000
_GRID_POINTS = 200


def effect_of(fit: Any, name: str, level: float) -> Effect:
    """Hold each other input at its median or its commonest level, in a sample of the rows."""
    origin, encoding = fit._origin, fit._origin.encoding
    factors = encoding.formula.factors if encoding else []
    inputs = [v for factor in factors for v in factor.tree.variables] or fit.names[
        origin.columns.intercept :
    ]
    name = next(
        (f.tree.value for f in factors if f.text == name and f.tree.operation == "column"), name
    )
    if name not in inputs:
        raise DataError(unknown_name(str(name), dict.fromkeys(inputs), "The model"))
    origin.rows().check_unchanged()
    sample = raw_sample(origin.rows(), _SAMPLE_ROWS)
    rows = {each: sample.columns[each] for each in inputs}
    offset = float(np.median(sample.offset))

    def along(column: Column) -> dict[str, Column]:
        return {each: _typical(other, len(column[0])) for each, other in rows.items()} | {
            name: column
        }

    own = rows[name]
    grid: Any
    if isinstance(own, Labels):
        known = (encoding.levels.get(factor) for factor in factors if factor.tree.value == name)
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
    mean = fit.predict_interval(along(swept), level=level, offset=offset)
    bands = {f"{100 * level:g}% confidence": (mean.lower, mean.upper)}
    points: tuple[Array, Array] | None = None
    # Under weights, the prediction interval differs from row to row.
    if fit.kind == "ols" and not origin.weighted:
        single = fit.predict_interval(along(swept), "prediction", level, offset=offset)
        bands[f"{100 * level:g}% prediction"] = single.lower, single.upper
    if fit.kind == "ols":
        residuals = sample.response - fit.predict(rows, offset=sample.offset)
        points = positions, fit.predict(along(own), offset=offset) + residuals
    return Effect(name, origin.columns.response, grid, mean.fit, bands, points)


def _typical(column: Column, n_rows: int) -> Column:
    if isinstance(column, Labels):
        return column._replace(codes=np.full(n_rows, np.bincount(column.codes).argmax()))
    # A median that is one of the values, so that a dummy stays 0 or 1.
    return column._replace(values=np.full(n_rows, np.sort(column.values)[len(column.values) // 2]))
