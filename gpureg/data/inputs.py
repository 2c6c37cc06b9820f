"""From a fitter's first two arguments to a design, and to the recipe for new rows."""

from typing import Any

from gpureg.data.design import Design
from gpureg.data.matrix import MatrixRecipe, matrix_design
from gpureg.data.options import RowOptions
from gpureg.errors import DataError

Recipe = MatrixRecipe


def open_design(first: Any, second: Any, options: RowOptions) -> tuple[Design, Recipe]:
    options.check()
    if second is None:
        raise DataError("y is missing. The first two arguments are (X, y).")
    design = matrix_design(first, second, options)
    columns = design.columns
    if not design.n_rows:
        raise DataError("X has no rows.")
    if not columns.names:
        raise DataError("The model has no columns: no predictors, and no intercept.")
    return design, MatrixRecipe(columns.names[columns.intercept :], columns.intercept)
