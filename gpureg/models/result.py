"""What every result shares: where its arrays go, how it predicts, and how it is shown."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar, cast

from gpureg.backend.calls import one_call
from gpureg.backend.devices import working
from gpureg.backend.place import HOST, Array, Place
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.new_rows import open_new
from gpureg.data.design.options import RowOptions
from gpureg.data.design.profile import Profile
from gpureg.data.encoding.encoding import Columns, Encoding
from gpureg.errors import DataError, check_choice, listed
from gpureg.models import records
from gpureg.models.profiles import read_profiles
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.storage import archive
from gpureg.storage.archive import Record, count, field
from gpureg.storage.files import Path

if TYPE_CHECKING:
    import pandas as pd

Method = TypeVar("Method", bound=Callable[..., Any])

# The module of each kind of saved file, which is imported when such a file is first loaded.
_MODULES = {
    "ols": "linear", "glm": "generalised", "multinomial": "multinomial_fit",
    "absorbed ols": "absorbed_linear", "absorbed glm": "absorbed_glm",
    "iv": "instrumented", "absorbed iv": "instrumented",
    "penalised": "penalised_fit", "pcr": "components", "pls": "components", "select": "selected",
    "batch": "batch", "rolling": "rolling", "bootstrap": "resampling", "accumulator": "accumulator",
}  # fmt: skip


def on_device(method: Method) -> Method:
    """Run a result's method with the device of its fit made current."""

    @wraps(method)
    def run(self: "Result", *arguments: Any, **options: Any) -> Any:
        with one_call(), self._sample.active():
            return method(self, *arguments, **options)

    return cast(Method, run)


class WholeOffset(NamedTuple):
    """Offsets for new rows to which the formula's offset() terms are not to be added."""

    values: Any


class EstimationSample(NamedTuple):
    """What a result remembers of the rows that it was fitted to, and of where they were.

    `design` is None once the rows themselves have been dropped.
    """

    columns: Columns
    encoding: Encoding | None
    n_rows: int
    n_dropped: int
    # For each of these, the name of its column, or whether there was one.
    weighted: str | bool
    offset: str | bool
    design: Design | None = None
    place: Place = HOST
    home: Place = HOST
    # The rows that passes see, which include most of those of weight 0.
    n_kept: int = 0
    formula: str | None = None
    # The formula's offset() terms, if the fit had `offset` as an option too.
    added_offset: str = ""
    has_frequencies: bool = False
    # What a saved fit knows of its inputs, for adjusted means.
    profiles: dict[str, Profile] | None = None

    @classmethod
    def of(cls, design: Design, options: RowOptions, n_kept: int) -> "EstimationSample":
        n_rows = design.n_rows or 0
        weights, offset, stated = options.weights, options.offset, design.stated
        weighted = weights if isinstance(weights, str) else weights is not None
        offset = offset if isinstance(offset, str) else offset is not None
        return cls(
            design.columns, design.encoding, n_rows, n_rows - (design.n_complete or n_kept),
            weighted, offset or stated.written_offset or False, design, design.place, design.home,
            n_kept, options.formula or stated.formula, stated.written_offset if offset else "",
            options.frequencies is not None,
        )  # fmt: skip

    def without_rows(self) -> Self:
        """Return what is left once the rows are dropped, after which the work is on the host."""
        return self._replace(design=None, place=HOST, n_kept=0)

    def active(self) -> AbstractContextManager[object]:
        width = self.columns.layout.n_columns
        return working(self.place, self.n_rows, width, factors=self.design is not None)

    def record(self) -> Record:
        counts = {name: getattr(self, name) for name in ("n_rows", "n_dropped", "offset")}
        counts["weighted"] = bool(self.weighted)
        counts["weights"] = self.weighted if isinstance(self.weighted, str) else None
        stated = {
            "formula_text": self.formula,
            "added_offset": self.added_offset,
            "frequencies": self.has_frequencies,
        }
        return records.columns_record(self.columns, self.encoding) | counts | stated

    @classmethod
    def read(cls, record: Record) -> "EstimationSample":
        counts = count(record, "n_rows"), count(record, "n_dropped")
        weighted, offset = field(record, "weighted", bool), field(record, "offset", bool, str)
        if record.get("weights") is not None:
            weighted = field(record, "weights", str)
        sample = cls(*records.read_columns(record), *counts, weighted, offset)
        if "formula_text" not in record:
            return sample._replace(
                formula=sample.encoding.formula.spelled() if sample.encoding else None
            )
        return sample._replace(
            formula=field(record, "formula_text", str, type(None)),
            added_offset=field(record, "added_offset", str),
            has_frequencies=field(record, "frequencies", bool),
            profiles=read_profiles(record.get("profiles")),
        )

    def rows(self) -> Design:
        if self.design is None:
            raise DataError(
                "This result has no rows: saving, pickling and copying drop them. Fit the model "
                "again, or call predict on the data."
            )
        return self.design

    def new_weights(self, weights: Any) -> Any:
        """Return the weights of new responses: those given, or the fit's column, or 1."""
        if weights is not None:
            return weights
        if self.weighted is True:
            raise DataError(
                "The model was fitted with weights, so a prediction interval depends on the weight "
                "of each new row. Pass weights=, on the scale of the fitted ones."
            )
        return self.weighted or 1

    def new_design(
        self,
        new: Any,
        offset: Any,
        weights: Any = None,
        *,
        unseen: str = "raise",
        groups: tuple[tuple[str, Any], ...] = (),
    ) -> Opened:
        check_choice("unseen", unseen, ("raise", "nan"))
        if isinstance(new, Opened):
            return new
        added = self.added_offset
        if isinstance(offset, WholeOffset):
            offset, added = offset.values, ""
        if offset is None and isinstance(self.offset, str):
            offset = self.offset
        if offset is None and self.offset:
            raise DataError(
                "The model was fitted with an offset, so new rows need one too. Pass offset=, "
                "which may be 0."
            )
        options = RowOptions(weights, offset, groups=groups, written_offset=added, unseen=unseen)
        return open_new(new, self.columns, self.encoding, options)

    def deliver(self, array: Array) -> Array:
        """Return `array` in the input's library, in a form that cannot change the result."""
        if self.home is HOST:
            view = HOST.put(array).view()
            view.setflags(write=False)
            return view
        with self.home.active():
            return self.home.xp.asarray(self.home.put(array), copy=True)


class Saved:
    """What can be saved, pickled and copied. All three go through its record, which has no rows.

    Attributes
    ----------
    kind : str
        The name of this type in a saved file and in a JSON export.
    """

    # Each subclass that has a `kind`, by that name in the saved format.
    _kinds: ClassVar[dict[str, type["Saved"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind, Saved._kinds[kind] = kind, cls

    def _record(self) -> Record:
        raise NotImplementedError

    @classmethod
    def _read(cls, record: Record) -> Self:
        raise NotImplementedError

    def save(self, path: Path) -> None:
        """Write a file that `gpureg.load` reads. It holds no rows and no pickle.

        Parameters
        ----------
        path : str or path-like
            The file. One that exists is replaced only once its successor is complete.
        """
        archive.write(path, {"kind": self.kind, **self._record()})

    def __reduce__(self) -> tuple[Any, ...]:
        return self._read, (self._record(),)


def load(path: Path) -> Any:
    """Read the result or the accumulator that `save` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or path-like
        The file. Nothing in it is run as code.

    Returns
    -------
    result or Accumulator
        An object of the type that was saved, with NumPy arrays. It gives the same summary, tests
        and predictions, but has no rows and so no residuals.

    Raises
    ------
    DataError
        If the file is damaged, is no saved model, or has a newer format.

    Examples
    --------
    >>> import tempfile
    >>> import gpureg as gr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1]).save(f"{folder}/line.gpureg")
    ...     gr.load(f"{folder}/line.gpureg").predict([4]).round(3)
    array([9.])
    """
    with archive.reading(path) as record:
        import_module(f"gpureg.models.{_MODULES[record['kind']]}")
        return Saved._kinds[record["kind"]]._read(record)


@dataclass(frozen=True, eq=False, repr=False)
class Result(Saved):
    _sample: EstimationSample

    # The members that a JSON export gives beside the table.
    _statistics: ClassVar[tuple[str, ...]] = ()

    @property
    def names(self) -> list[str]:
        """The name of each of the k design columns, with "Intercept" first if there is one."""
        return list(self._sample.columns.names)

    @property
    def formula(self) -> str | None:
        """The formula as it was given, or None for a fit to `(X, y)`."""
        return self._sample.formula

    @property
    def n_dropped(self) -> int:
        """The number of rows that were left out for missing values."""
        return self._sample.n_dropped

    def summary(self) -> Summary:
        """Return a report that prints as text and renders in a notebook."""
        raise NotImplementedError

    def table(self) -> "pd.DataFrame":
        """Return the result's main figures as a DataFrame."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _row_notes(self, nobs: int) -> list[str]:
        sample, notes = self._sample, []
        if sample.n_dropped:
            notes.append(f"{numbers.count(sample.n_dropped, 'row')} with missing values dropped.")
        if sample.has_frequencies:
            rows = numbers.count(sample.n_rows - sample.n_dropped, "row")
            notes.append(f"By their frequencies, {rows} of the data count as {nobs:,}.")
        elif unweighted := sample.n_rows - sample.n_dropped - nobs:
            notes.append(f"{numbers.count(unweighted, 'row')} of weight 0 left out.")
        if sample.encoding and (dated := sorted(sample.encoding.dated)):
            names = listed([name.strip("\0") for name in dated])
            notes.append(
                f"Dates and times are in days, and dates count from 1970-01-01 UTC: {names}."
            )
        return notes
