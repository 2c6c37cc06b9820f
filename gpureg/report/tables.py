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
        """Return the arrays as a DataFrame, with the input's index if it had one."""
        names = [each.name for each in fields(self) if each.repr]
        return frame({name: getattr(self, name) for name in names}, self._index)


@dataclass(frozen=True, eq=False)
class Interval(RowTable):
    """Predictions, the standard error of each one's mean, and the ends of its interval."""

    fit: Array
    se: Array
    lower: Array
    upper: Array


@dataclass(frozen=True, eq=False)
class Influence(RowTable):
    """Leverages, residuals standardised with and without their own row, and two distances."""

    hat: Array
    rstandard: Array
    rstudent: Array
    cooks_distance: Array
    dffits: Array
