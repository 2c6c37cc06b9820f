"""A regression for each row, on the window of rows that ends there."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self, cast

import numpy as np

from gpureg.backend.place import Array, namespace, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.inputs import has_columns, open_design
from gpureg.data.design.keys import host_codes, keyed, label_sets
from gpureg.data.design.options import RowOptions
from gpureg.data.design.spans import Spans, gathered, spans_of
from gpureg.data.design.times import Times, Window, read_times, read_window, with_times
from gpureg.data.tables.containers import is_lazy, native
from gpureg.data.tables.frames import shared_index
from gpureg.data.tables.pairing import check_has_order
from gpureg.data.tables.table import InMemory
from gpureg.errors import DataError, FormulaError, check_count, listed, warn
from gpureg.formula.transforms import TRANSFORMS
from gpureg.inference.batch_rows import InputRows, warn_of_broken
from gpureg.inference.batch_sandwich import check_lags, choose_batch_covariance
from gpureg.inference.coefficients import CovarianceChoice
from gpureg.linalg.moments import first_pass
from gpureg.models import records
from gpureg.models.batch import FitBatch, as_label
from gpureg.models.many import BatchCov
from gpureg.models.members import REASONS
from gpureg.models.parameters import Missing, documented, fitter
from gpureg.models.result import EstimationSample, on_device
from gpureg.models.windows import Saved, Windows
from gpureg.report import batches, numbers
from gpureg.report.summary import Summary
from gpureg.storage.archive import Record, count, field, items, optional_array

# Positions are 32-bit integers.
_MOST_ROWS = 2**31 - 2
# A window's factorisation takes time with the cube of its columns.
_MOST_COLUMNS = 500
# Robust errors read every row of every window. This many cells take some minutes.
_MOST_ROBUST_CELLS = 2e10
_SHORT = REASONS[1]


@fitter
def ols_rolling(
    X: Any,
    y: Any,
    *,
    window: Any,
    min_rows: int | None = None,
    by: Any = None,
    time: Any = None,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
    cov: BatchCov = "classical",
    lags: int | None = None,
) -> "RollingFit":
    """Fit a linear model by least squares for each row, on the window that ends at that row.

    No row is ever subtracted from a sum, so each fit equals `ols` on its window however large the
    rows before it were. No window uses a later row: a transform that would learn from all rows,
    such as `scale(x)` or `bs(x, df=5)`, is refused. The coefficients are found at once, and other
    statistics when they are first asked for, by reading the rows again.

    Parameters
    ----------
    {X, y}
    window : int, duration, float or None
        A number of rows, among which those with missing values count. None takes all rows so far.
        A duration, such as "90D", "1h30min" or a timedelta, takes the rows whose `time` is less
        than that before the row's own. So does a float, where `time` holds plain numbers.
    min_rows : int, optional
        The fewest rows, without missing values and of positive weight, that a window needs for a
        fit. By default it needs more than it has coefficients, and a window of a number of rows
        must also have reached that length.
    by : array_like, shape (n,), or str, or a list of these, optional
        Each row's group, or the name of that column. A window has only rows of its own group.
    time : array_like, shape (n,), or str, optional
        Each row's time, as dates or numbers, or the name of that column. Rows are taken in its
        order, and ties in the data's. For a duration, the default is a frame's index of dates.
    {weights, frequencies, offset, intercept, names, missing, device, progress}
    cov : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}, default "classical"
        The covariance of each window's coefficients. All but the classical one read every row of
        every window, so their time grows with its length.
    lags : int, optional
        For "HAC", the longest lag with a weight. The default is floor(4 (n / 100)^(2/9)) for a
        window of n rows.

    Returns
    -------
    RollingFit
        A `FitBatch` with a fit for each row, in the data's order. A window that is too short is
        NaN, and one that is rank deficient has NaN for its aliased columns. `reasons` says which.

    References
    ----------
    van Herk (1992). A fast algorithm for local minimum and maximum filters on rectangular and
    octagonal kernels. Pattern Recognition Letters 13.

    Examples
    --------
    >>> import gpureg as gr
    >>> fits = gr.ols_rolling([0, 1, 2, 3, 4, 5], [0.0, 1.1, 2.0, 4.1, 6.0, 8.1], window=3)
    >>> fits.coef[:, 1].round(2)
    array([nan, nan, 1. , 1.5, 2. , 2. ])
    >>> fits[-1].nobs
    3
    """
    reach = read_window(window)
    min_rows = None if min_rows is None else check_count("min_rows", min_rows, 1)
    choice = choose_batch_covariance(cov, lags)
    ways = () if by is None else label_sets(by, X, y)
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress,
        tuple(("by", way) for way in ways), frequencies=frequencies,
        apart=(time,) if isinstance(time, str) else (),
    )  # fmt: skip
    data = native(y if isinstance(X, str) else X)
    # Windows follow the order of the rows, and their times are read apart from them.
    check_has_order(data, {"the rows": data})
    if isinstance(X, str) and isinstance(time, str):
        data = y = with_times(y, time)
    opened = open_design(X, y, options)
    _check_model(opened.provisional, reach, min_rows)
    opened.expect_passes()
    with opened.active():
        design, _ = opened.first(first_pass)
        n_rows = design.n_rows or 0
        if n_rows > _MOST_ROWS:
            raise DataError(f"ols_rolling takes up to {_MOST_ROWS:,} rows; got {n_rows:,}.")
        times = _times(
            time, data, design, reach, isinstance(X, str) if missing is None else missing == "drop"
        )
        codes, keys = _groups(design) if ways else (None, ())
        rows = gathered(design)
        spans = spans_of(rows, n_rows, codes, times, reach, min_rows)
        _check_robust(choice, spans, rows.series.size)
        sample = EstimationSample.of(design, options, design.n_kept)
        timeless = rows.series.response.shape[0] - int(spans.stop[-1])
        sample = sample._replace(n_dropped=sample.n_dropped + timeless)
        kept = None if isinstance(design.chunks, InMemory) else rows
        fits = Windows(sample, spans, choice, kept).started(rows)
    titles = tuple(way if isinstance(way, str) else None for way in ways)
    labels = [batches.heading(key, titles) for key in keys]
    along = time if isinstance(time, str) else "Time" if times else "Row"
    order = _Order(reach.text, along, times, codes, keys, labels)
    return RollingFit(sample, range(n_rows), fits, _order=order)._warned()


def _check_model(design: Design, window: Window, min_rows: int | None) -> None:
    size, formula = len(design.columns.names), design.encoding and design.encoding.formula
    if size > _MOST_COLUMNS:
        raise DataError(f"ols_rolling takes up to {_MOST_COLUMNS} columns; got {size:,}.")
    if window.rows is not None and not design.stated.has_frequencies:
        if window.rows <= size:
            raise DataError(f"window must be more than the {size} coefficients; got {window.rows}.")
        if (min_rows or 0) > window.rows:
            raise DataError(
                f"min_rows cannot exceed the window of {window.rows:,}; got {min_rows:,}."
            )
    for factor in filter(None, [formula.response, *formula.factors]) if formula else ():

        def refuse(*_: Any, text: str = factor.text) -> Any:
            raise FormulaError(
                f"{text} learns from all the rows, so a window would use later ones. Give its "
                "constants, as in scale(x, center=0, scale=2), poly(x, 2, raw=True) or "
                "bs(x, knots=[1], lower_bound=0, upper_bound=2), or compute the column beforehand."
            )

        # A transform is harmless if its state can be had without a look at any row.
        for node in factor.tree.walk():
            if node.operation in TRANSFORMS:
                TRANSFORMS[node.operation].learn(dict(node.options), refuse)


def _check_robust(choice: CovarianceChoice, spans: Spans, size: int) -> None:
    if choice.name == "classical":
        return
    check_lags(choice, spans.nobs)
    n_read = np.sum(spans.stop - spans.first, dtype=np.int64, where=~spans.short)
    if n_read * size > _MOST_ROBUST_CELLS:
        raise DataError(
            f"cov={choice.name!r} reads every row of every window, which is {n_read:,} rows of "
            f"{size} columns here, and the limit is {_MOST_ROBUST_CELLS:.0e} cells. Use a shorter "
            "window, or call ols on the windows that matter."
        )


def _times(time: Any, data: Any, design: Design, window: Window, drops: bool) -> Times | None:
    index = getattr(data, "index", None) if is_lazy(data) else design.row_labels()
    if time is None and window.nanoseconds and getattr(index, "dtype", np.dtype("O")).kind in "Mm":
        time = index
    if time is None:
        if window.nanoseconds or window.span:
            raise DataError(f"For {window.text}, pass time=. A number of rows must be an integer.")
        return None
    if isinstance(time, str) and data is not None and not (has_columns(data) or design.encoding):
        raise DataError(f"time={time!r} names a column, but X is a plain array.")
    shared_index({"time": time}, None if is_lazy(data) else index)
    times = read_times(time, data)
    if len(times.values) != design.n_rows:
        raise DataError(f"time has {len(times.values):,} rows, but the data has {design.n_rows:,}.")
    if not (times.present.any() and (drops or times.present.all())):
        raise DataError(
            f"time has a missing value in row {times.present.argmin():,} (counting from 0). With "
            'missing="drop", such a row is in no window.'
        )
    return times


def _groups(design: Design) -> tuple[Array, tuple[Any, ...]]:
    design, keys = keyed(design)
    codes = np.concatenate(design.chunks.fold(host_codes, list.__add__))
    return np.where(codes < len(keys), codes, -1), keys


class _Order(NamedTuple):
    """How the windows were laid, on the host. `labels` has a heading for each group's key."""

    window: str
    along: str
    times: Times | None
    codes: Array | None
    keys: Sequence[Any]
    labels: Sequence[str]

    def positions(self, n_rows: int) -> Array:
        """Return where on an axis each window ends."""
        if self.times is None:
            return np.arange(n_rows)
        unit = {1: "ns", 10**3: "us", 10**6: "ms", 10**9: "s"}.get(self.times.tick or 0)
        return (
            self.times.values.astype(np.int64).astype(f"M8[{unit}]") if unit else self.times.values
        )

    def rows_of(self, code: int | None, n_rows: int) -> Array:
        """Return the rows of one group, or of all, in the order of time."""
        own = np.ones(n_rows, dtype=bool) if code is None else self.codes == code
        if self.times is None:
            return np.flatnonzero(own)
        rows = np.flatnonzero(own & self.times.present)
        return rows[np.argsort(self.times.values[rows], kind="stable")]


@dataclass(frozen=True, eq=False, repr=False)
class RollingFit(FitBatch, kind="rolling"):
    """The `FitBatch` of `ols_rolling`, with a fit for each row of the data.

    Its keys are the rows' positions, and `fits[-1]` is the fit of the last. `fitted` and
    `residuals` are those of each row in its own window. A saved one keeps every statistic of every
    window, but has no `fits[i]`, and predicts NaN from a rank-deficient window.
    """

    _order: _Order = _Order("", "", None, None, (), ())  # noqa: RUF009

    def _number(self, key: Any) -> int:
        key = as_label(key)
        if not isinstance(key, Integral) or not -len(self) <= int(key) < len(self):
            raise KeyError(f"There is no fit for {key!r}. The keys are 0 to {len(self) - 1:,}.")
        return int(key) % len(self)

    def _on_own_rows(self, what: str) -> Array:
        design, fits = self._sample.rows(), cast(Windows, self._fits)
        design.check_unchanged()
        rows, residuals = InputRows.of(design, guarded=True), fits.residuals
        with rows.place.active():
            xp, residuals = namespace(rows.design), rows.place.put(residuals)
            # A row without weight is not among those that its window fits.
            left = rows.target - self._products(rows, design, is_new=False)
            residuals = xp.where(rows.weights > 0, residuals, left)
            return residuals if what == "residuals" else rows.target + rows.offset - residuals

    def _predict(self, design: Design, unseen: str) -> Array:
        rows = InputRows.of(design, guarded=False)
        if (n_rows := rows.design.shape[0]) not in (1, len(self)):
            raise DataError(
                f"new has {n_rows:,} rows, but needs one for each of the {len(self):,} windows, or "
                "one for all. To predict from the latest window, call fits[-1].predict(new)."
            )
        with rows.place.active():
            return self._products(rows, design, is_new=True) + rows.offset

    def _products(self, rows: InputRows, design: Design, *, is_new: bool) -> Array:
        """Return each row times its window's coefficients.

        A rank-deficient window is fitted again, to learn which rows it determines. Of the data's
        own rows, only those without weight need that.
        """
        fits, place, xp = self._fits, rows.place, namespace(rows.design)
        products = xp.sum(rows.design * place.put(fits.coef), axis=1)
        with self._sample.active():
            deficient = to_host(fits.rank) < len(self.names)
        if deficient.any() and not is_new:
            deficient &= _on_host(rows.weights) == 0
        if not (deficient.any() and isinstance(fits, Windows)):
            return products
        matrix = np.broadcast_to(_on_host(rows.design), (len(self), len(self.names)))
        values, n_broken = np.full(len(self), np.nan), 0
        with self._sample.active():
            for own, lines in fits.lines(deficient):
                found, broken = lines.at(matrix[own], design.columns.roundoff)
                broken &= is_new & ~np.isnan(found)
                values[own], n_broken = np.where(broken, np.nan, found), n_broken + broken.sum()
        warn_of_broken(n_broken)
        return xp.where(place.put(deficient), place.put(values), products)

    def _warnings(self, quiet: str = _SHORT) -> list[str]:
        """The first windows are always short, which is no cause for a warning."""
        if (self._fits.reasons == REASONS.index(_SHORT)).all():
            return [
                f"No window has enough rows for a fit: the most is {self._fits.nobs.max():,.0f}."
            ]
        return super()._warnings(quiet)

    @property
    def _title(self) -> str:
        return f"Rolling regression of {self._sample.columns.response} on {self._order.window}"

    @on_device
    def summary(self) -> Summary:
        """Return each coefficient's quartiles over the windows and, without groups, its latest."""
        fits, order, sample = self._fits, self._order, self._sample
        coef, has_fit = to_host(fits.coef), fits.reasons != REASONS.index(_SHORT)
        about = f"{has_fit.sum():,} of {len(self):,} windows have a fit"
        table = batches.quartiles(coef)
        if has_fit.any():
            about += f", of {batches.range_of_rows(fits.nobs[has_fit])}"
        if order.keys:
            about += f", in {numbers.count(len(order.keys), 'group')}"
        elif has_fit.any():
            rows = order.rows_of(None, len(self))
            table["Latest"] = list(map(numbers.number, coef[rows[has_fit[rows]][-1]]))
        lines = [
            f"{about}. table() has every fit.",
            *batches.errors_line(self.cov, fits.choice.lags),
        ]
        notes = self._row_notes(sample.n_rows - sample.n_dropped)
        notes = [note for note in notes if not (sample.has_frequencies and "frequencies" in note)]
        return Summary(self._title, lines, self.names, table, (), notes + self._warnings())

    @documented
    def plot(
        self, names: str | Sequence[str] | None = None, *, groups: Any = None, level: float = 0.95
    ) -> Any:
        """Draw each coefficient against time, or against the row, with its confidence band.

        The bands hold for each window on its own, and not for the path as a whole.

        Parameters
        ----------
        names : str or sequence of str, optional
            The coefficients to draw, at most 12. By default they are the first 12.
        groups : a key of `by`, or a list of them, optional
            The groups to draw, at most 8. By default they are the first 8.
        {level}

        Returns
        -------
        matplotlib.figure.Figure
            A panel for each coefficient. Its axis leaves out the few most extreme windows.

        Examples
        --------
        >>> import gpureg as gr
        >>> fits = gr.ols_rolling("body_mass_g ~ bill_length_mm", gr.datasets.PENGUINS, window=60)
        >>> len(fits.plot().axes)
        2
        """
        order = self._order
        asked = [names] if isinstance(names, str) else names
        columns = _chosen("names", asked, self.names, batches.MOST_PANELS)
        if groups is not None and not order.keys:
            raise DataError("groups is for fits with by.")
        codes: Sequence[int | None] = [None]
        if order.keys:
            asked = groups if groups is None or isinstance(groups, list) else [groups]
            codes = _chosen("groups", asked, order.keys, batches.MOST_GROUPS)
        coef, limits = to_host(self.coef)[:, columns], to_host(self.conf_int(level))[:, columns]
        x, paths = order.positions(len(self)), []
        for code in codes:
            rows, label = order.rows_of(code, len(self)), "" if code is None else order.labels[code]
            paths.append(batches.Path(label, x[rows], coef[rows], *limits[rows].transpose(2, 0, 1)))
        titles = [self.names[j] for j in columns]
        return batches.rolling(self._title, order.along, titles, paths, level)

    @on_device
    def _record(self) -> Record:
        order, times = self._order, self._order.times
        laid = {
            "window": order.window,
            "along": order.along,
            "times": times and np.where(times.present, times.values, np.nan),
            "tick": times and times.tick,
            "codes": records.host(order.codes),
            "groups": [list(key) if isinstance(key, tuple) else [key] for key in order.keys],
            "labels": list(order.labels),
        }
        return {"design": self._sample.record()} | laid | self._fits.record()

    @classmethod
    def _read(cls, record: Record) -> Self:
        sample = EstimationSample.read(record["design"])
        fits = Saved.read(record, sample)
        values, codes = (optional_array(record, name, sample.n_rows) for name in ("times", "codes"))
        tick = None if record["tick"] is None else count(record, "tick", 1)
        times = None if values is None else Times(np.nan_to_num(values), ~np.isnan(values), tick)
        saved = (items({"groups": key}, "groups", *records.LEVEL_TYPES) for key in record["groups"])
        keys, labels = [key if key[1:] else key[0] for key in saved], items(record, "labels", str)
        if len(keys) != len(labels) or bool(keys) == (codes is None):
            raise ValueError("its groups do not match their labels.")
        texts = field(record, "window", str), field(record, "along", str)
        order = _Order(*texts, times, codes, keys, labels)
        return cls(sample, range(sample.n_rows), fits, _order=order)


def _on_host(values: Array) -> Array:
    return to_host(values.compute() if is_lazy(values) else values)


def _chosen(option: str, asked: Any, known: Sequence[Any], most: int) -> list[int]:
    """Return the positions of what a plot was asked for, or of the first that it has room for."""
    if asked is None:
        if len(known) > most:
            warn(
                f"The plot has the first {most} of {len(known):,} {option}. Choose with {option}=."
            )
        return list(range(min(len(known), most)))
    asked, positions = list(map(as_label, asked)), {key: i for i, key in enumerate(known)}
    if not 0 < len(asked) <= most:
        raise DataError(f"{option} must have from 1 to {most} entries; got {len(asked):,}.")
    for key in asked:
        if key not in positions:
            raise DataError(
                f"{option} has {key!r}, which is not among {listed(list(map(repr, known[:100])))}."
            )
    return [positions[key] for key in asked]
