"""What every result shares: where its arrays go, how it predicts, and how it is shown."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from gpureg.backend.place import HOST, Array, Place
from gpureg.data.columns import Columns
from gpureg.data.design import Design
from gpureg.data.encoding import Encoding
from gpureg.data.inputs import open_new
from gpureg.data.options import RowOptions
from gpureg.errors import DataError
from gpureg.report.summary import Summary

Method = TypeVar("Method", bound=Callable[..., Any])


def on_device(method: Method) -> Method:
    """Run a result's method with the device of its fit made current."""

    @wraps(method)
    def run(self: "Result", *arguments: Any, **options: Any) -> Any:
        with self._origin.place.active():
            return method(self, *arguments, **options)

    return cast(Method, run)


class Origin(NamedTuple):
    """What a result remembers of its input. `design` is None once the rows have been dropped."""

    columns: Columns
    encoding: Encoding | None
    n_rows: int
    n_dropped: int
    weighted: bool
    # The name of the offset's column, or whether there was an offset.
    offset: str | bool
    design: Design | None = None
    place: Place = HOST
    home: Place = HOST

    @classmethod
    def of(cls, design: Design, options: RowOptions, n_kept: int) -> "Origin":
        n_rows = design.n_rows or 0
        offset = options.offset if isinstance(options.offset, str) else options.offset is not None
        return cls(
            design.columns, design.encoding, n_rows, n_rows - (design.n_complete or n_kept),
            options.weights is not None, offset, design, design.place, design.home,
        )  # fmt: skip

    def rows(self) -> Design:
        if self.design is None:
            raise DataError(
                "This result has no rows: saving, pickling and copying drop them. Fit the model "
                "again, or call predict on the data."
            )
        return self.design

    def new_design(self, new: Any, offset: Any, weights: Any = None) -> Design:
        if offset is None and isinstance(self.offset, str):
            offset = self.offset
        if offset is None and self.offset:
            raise DataError(
                "The model was fitted with an offset, so new rows need one too. Pass offset=, "
                "which may be 0."
            )
        return open_new(new, self.columns, self.encoding, RowOptions(weights, offset))

    def deliver(self, array: Array) -> Array:
        """Return `array` in the input's library, in a form that cannot change the result."""
        if self.home is HOST:
            view = HOST.put(array).view()
            view.flags.writeable = False
            return view
        with self.home.active():
            return self.home.xp.asarray(self.home.put(array), copy=True)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    _origin: Origin

    @property
    def names(self) -> list[str]:
        """The name of each design column."""
        return list(self._origin.columns.names)

    @property
    def n_dropped(self) -> int:
        """The number of rows that were left out for missing values."""
        return self._origin.n_dropped

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
