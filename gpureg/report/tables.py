"""Results as pandas tables. pandas is imported when the first is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from gpureg.backend.place import Array, to_host
from gpureg.data.tables.arrays import computed

if TYPE_CHECKING:
    import pandas as pd


def frame(
    columns: Mapping[str, Any], index: Any = None, index_name: str | None = None
) -> "pd.DataFrame":
    import pandas as pd

    values = {
        name: each if isinstance(each, list) else to_host(computed(each))
        for name, each in columns.items()
    }
    # cuDF's index lives on the GPU.
    index = index.to_pandas() if hasattr(index, "to_pandas") else index
    table = pd.DataFrame(values, index=list(index) if isinstance(index, tuple) else index)
    return table.rename_axis(index_name) if index_name else table


def frame_of_rows(
    rows: Sequence[tuple[Any, ...]], names: Sequence[str], index: Any = None
) -> "pd.DataFrame":
    return frame({name: [row[i] for row in rows] for i, name in enumerate(names)}, index)


@dataclass(frozen=True, eq=False)
class RowTable:
    """Arrays with one entry for each input row."""

    _index: Any = field(default=None, repr=False, kw_only=True)

    def to_pandas(self) -> "pd.DataFrame":
        """Return the arrays as the columns of a DataFrame, with the input's index if it had one."""
        names = [each.name for each in fields(self) if each.repr]
        return frame({name: getattr(self, name) for name in names}, self._index)


@dataclass(frozen=True, eq=False)
class Interval(RowTable):
    """Predictions with their intervals, from a fit's `predict_interval`.

    Each array has an entry for each new row, which is NaN if the row has a missing value or the
    fitted rows do not determine it.

    Attributes
    ----------
    fit : array, shape (m,)
        The predicted mean.
    se : array, shape (m,)
        The standard error of the mean, in a prediction interval too. For a generalised model it
        is on the scale of the link.
    lower : array, shape (m,)
        The lower end of the interval.
    upper : array, shape (m,)
        The upper end of the interval.
    """

    fit: Array
    se: Array
    lower: Array
    upper: Array


@dataclass(frozen=True, eq=False)
class Influence(RowTable):
    """How much each row moves a fit, from its `influence`.

    Each array has an entry for each input row, which is NaN if the row was dropped. A row of
    leverage 1 has NaN for the other measures. The formulas are those of least squares, with e the
    weighted residual, s the residual standard error and k the rank. A generalised model has the
    forms that R gives them for a `glm`.

    Attributes
    ----------
    hat : array, shape (n,)
        The leverage h, which is the diagonal of the hat matrix.
    rstandard : array, shape (n,)
        The standardised residual, e / (s sqrt(1 - h)).
    rstudent : array, shape (n,)
        The same, with s from the fit without this row.
    cooks_distance : array, shape (n,)
        rstandard^2 h / (k (1 - h)).
    dffits : array, shape (n,)
        rstudent sqrt(h / (1 - h)).

    References
    ----------
    Belsley, Kuh and Welsch (1980). Regression Diagnostics. Wiley.

    Cook (1977). Detection of influential observation in linear regression. Technometrics 19.
    """

    hat: Array
    rstandard: Array
    rstudent: Array
    cooks_distance: Array
    dffits: Array
