"""Results as pandas tables. pandas is imported when the first is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.tables.arrays import computed
from gpureg.data.tables.containers import is_lazy
from gpureg.report import numbers
from gpureg.report.summary import Summary

if TYPE_CHECKING:
    import pandas as pd

# A long table prints so many rows from each end.
_END_ROWS = 5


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


@dataclass(frozen=True, eq=False, repr=False)
class RowTable:
    """Arrays with one entry for each input row."""

    _index: Any = field(default=None, repr=False, kw_only=True)

    def to_pandas(self) -> "pd.DataFrame":
        """Return the arrays as the columns of a DataFrame, with the input's index if it had one."""
        return frame(self._arrays(), self._index)

    def _arrays(self) -> dict[str, Array]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def _summary(self) -> Summary:
        """Show the first and the last rows. Only those leave a GPU, and Dask computes nothing."""
        arrays, kind = self._arrays(), type(self).__name__
        first = next(iter(arrays.values()))
        if is_lazy(first):
            return Summary(f"{kind}, not yet computed", (), (), dict.fromkeys(arrays, ()))
        n_rows = first.shape[0]
        ends = [slice(0, n_rows)]
        if n_rows > 2 * _END_ROWS + 1:
            ends = [slice(0, _END_ROWS), slice(n_rows - _END_ROWS, n_rows)]
        index = range(n_rows) if self._index is None else self._index
        index = index.to_pandas() if hasattr(index, "to_pandas") else index

        def cells(array: Array, gap: str) -> list[str]:
            with place_of(array).active():
                parts = [to_host(array[rows]).tolist() for rows in ends]
            return _with_gap([list(map(numbers.number, part)) for part in parts], gap)

        labels = _with_gap([list(map(str, index[rows])) for rows in ends], "...")
        table = {name: cells(array, "") for name, array in arrays.items()}
        return Summary(f"{kind}, {numbers.count(n_rows, 'row')}", (), labels, table)

    def __repr__(self) -> str:
        return repr(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()


def _with_gap(parts: list[list[str]], gap: str) -> list[str]:
    return parts[0] if len(parts) == 1 else [*parts[0], gap, *parts[1]]


@dataclass(frozen=True, eq=False, repr=False)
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


@dataclass(frozen=True, eq=False, repr=False)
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
