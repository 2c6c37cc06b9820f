"""The fits behind a rolling batch. Only their coefficients are kept, until more is asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import SMALL_CELLS, Pass
from gpureg.backend.kernels.windows import Figures, Series, Wanted, empty_figures
from gpureg.backend.place import Array, place_of, row_dots, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.grouping import of_group
from gpureg.data.design.keys import with_codes
from gpureg.data.design.spans import Gathered, Spans, gathered
from gpureg.data.tables.table import InMemory
from gpureg.errors import DataError, TooFewRowsError, warn
from gpureg.inference import batch_sandwich
from gpureg.inference.batch_rows import Lines
from gpureg.inference.coefficients import CovarianceChoice
from gpureg.linalg.climb import Estimate
from gpureg.linalg.panels import of_windows
from gpureg.linalg.rolling import on_host_if_few, precise_windows, put_rows, quick_windows
from gpureg.linalg.verdicts import Members, confirmed_roundoff, settled
from gpureg.models import records
from gpureg.models.linear import LinearFit
from gpureg.models.members import (
    REASONS,
    Counts,
    Solved,
    Sums,
    choice_record,
    member_fit,
    read_choice,
    withholding,
)
from gpureg.models.result import EstimationSample
from gpureg.storage.archive import Record, array, optional_array


class _Found(NamedTuple):
    """What one reading of the rows gave. `rank` and `reasons` are on the host."""

    figures: Figures
    rank: Array
    reasons: Array
    wald: Array | None


@dataclass(frozen=True, eq=False)
class Windows:
    """The `Fits` of windows. Rows that are not in memory are `kept`, so as to be read only once."""

    sample: EstimationSample
    spans: Spans
    choice: CovarianceChoice
    kept: Gathered | None = None
    _first: list[_Found] = field(default_factory=list)

    def started(self, rows: Gathered) -> Self:
        """Find the coefficients, and the errors too if they add little to that work."""
        is_robust = self.choice.name != "classical"
        is_small = len(self.spans.first) * rows.series.size <= SMALL_CELLS
        found = self._found(rows, Wanted(coef=True, se=is_robust or is_small, sums=is_robust))
        self._first.append(found._replace(figures=self._in_input_order(found.figures)))
        return self

    def _in_input_order(self, figures: Figures) -> Figures:
        arrays = (None if each is None else self.spans.in_input_order(each) for each in figures[:3])
        return Figures(*arrays, None)  # type: ignore[call-arg]

    def _rows(self) -> Gathered:
        if self.kept is not None:
            return self.kept
        (design := self.sample.rows()).check_unchanged()
        return gathered(design)

    def _arranged(self, rows: Gathered) -> tuple[Series, Array | None]:
        if (chosen := self.spans.arranged) is None:
            return rows.series, rows.copies
        return rows.series.taken(chosen), None if rows.copies is None else rows.copies[chosen]

    def _found(self, rows: Gathered, wanted: Wanted) -> _Found:
        spans, (series, copies) = self.spans, self._arranged(rows)
        place, size, wald = place_of(series.response), series.size - 1, None
        if self.choice.name == "classical":
            stop = np.where(spans.short, spans.first, spans.stop)
            figures = quick_windows(series, spans.first, stop, self.sample.columns.roundoff, wanted)
            doubtful = to_host(figures.doubtful) | (stop - spans.first <= size)
            if copies is not None:
                # The kernels count rows, and not their copies.
                shrink = place.asarray(np.sqrt((stop - spans.first - size) / (spans.nobs - size)))
                if wanted.se:
                    figures.se[...] *= shrink[:, None]
                if wanted.sums:
                    figures.sums[:, 0] *= shrink
        else:
            figures, doubtful = empty_figures(series, len(spans.short), wanted), True
            wald = place.full(len(spans.short), np.nan)
            for each in figures[:3]:
                each[...] = np.nan
        rank, reasons = np.full(len(spans.short), size, dtype=np.int16), spans.short.astype(np.int8)
        for numbers, _, fits in self._precise(
            series, copies, np.flatnonzero(doubtful & ~spans.short)
        ):
            rank[numbers], reasons[numbers] = to_host(fits.rank), fits.reasons(self.choice)
            if wanted.coef:
                put_rows(figures.coef, numbers, fits.coef)
            if wanted.se:
                put_rows(figures.se, numbers, fits.se)
            if wanted.sums:
                residuals = _residuals(series.taken(spans.stop[numbers] - 1), fits)
                sums = place_of(residuals).xp.stack([*fits.sums, residuals], axis=1)
                put_rows(figures.sums, numbers, sums)
            if wald is not None:
                put_rows(wald, numbers, fits.wald)
        return _Found(figures, rank, reasons, wald)

    def _precise(
        self, series: Series, copies: Array | None, chosen: Array
    ) -> Iterator[tuple[Array, Members, Solved]]:
        """Yield the `chosen` windows, some at a time, by the rules and to the digits of `ols`."""
        if not len(chosen):
            return
        first, stop = self.spans.first[chosen], self.spans.stop[chosen]
        roundoff = self.sample.columns.roundoff
        is_light = self.choice.name == "classical" or len(chosen) == 1
        if (
            is_light
            and place_of(series.response).is_cupy
            and (few := on_host_if_few(series, first, stop))
        ):
            series, rows, first, stop = few
            copies = None if copies is None else copies[rows]
        for part, precise in precise_windows(series, first, stop):
            numbers = chosen[part]
            nobs = self.spans.nobs[numbers].astype(np.float64)
            panels = of_windows(series, first[part], stop[part], copies)
            members, solution = settled(precise, roundoff, nobs, panels, overlapping=True)
            middles = None
            if self.choice.name != "classical":
                middles = batch_sandwich.middles(solution, nobs, self.choice, panels)
            yield numbers, members, Solved(withholding(solution, self.sample), nobs, middles)

    def _more(self, wanted: Wanted) -> Figures:
        known = self._first[0].figures
        if (known.se if wanted.se else known.sums) is not None:
            return known
        return self._in_input_order(self._found(self._rows(), wanted).figures)

    @cached_property
    def nobs(self) -> Array:
        return self.spans.in_input_order(self.spans.nobs)

    @cached_property
    def reasons(self) -> Array:
        return self.spans.in_input_order(self._first[0].reasons)

    @property
    def coef(self) -> Array:
        return self._first[0].figures.coef

    @cached_property
    def se(self) -> Array:
        return self._more(Wanted(se=True)).se

    @cached_property
    def rank(self) -> Array:
        return place_of(self.coef).asarray(self.spans.in_input_order(self._first[0].rank))

    @cached_property
    def _sums(self) -> Array:
        return self._more(Wanted(sums=True)).sums

    @property
    def sums(self) -> Sums:
        return Sums(*(self._sums[:, j] for j in range(3)))

    @property
    def residuals(self) -> Array:
        """That of the last row that each window fits."""
        return self._sums[:, 3]

    @cached_property
    def wald(self) -> Array | None:
        wald = self._first[0].wald
        return None if wald is None else self.spans.in_input_order(wald)

    def lines(self, chosen: Array) -> Iterator[tuple[Array, Lines]]:
        """Yield the rows at which some flagged windows end, and their functions, on the host."""
        order, plain = self.spans.order, replace(self, choice=CovarianceChoice("classical"))
        series, copies = self._arranged(self._rows())
        chosen = np.flatnonzero(chosen if order is None else chosen[order])
        for numbers, _, fits in plain._precise(series, copies, chosen):
            aliased = np.flatnonzero(to_host(fits.solution.aliased).any(axis=0))
            lines = Lines(*map(to_host, Lines.of(fits.solution, fits.nobs, aliased)))
            yield numbers if order is None else order[numbers], lines

    def member(self, number: int) -> LinearFit:
        spans, design = self.spans, self.sample.rows()
        at = number if spans.order is None else int(np.argmax(spans.order == number))
        if spans.short[at]:
            raise TooFewRowsError(
                f"The window that ends at row {number:,} has too few rows for a fit: "
                f"{spans.nobs[at]:,.0f}."
            )
        series, copies = self._arranged(self._rows())
        _, members, fits = next(self._precise(series, copies, np.array([at])))
        solution, covariance = fits.member(0, self.choice)
        if members.confirmed is not None:
            roundoff = confirmed_roundoff(solution.roundoff, members.confirmed[0])
            solution = solution._replace(roundoff=roundoff)
        own, log_weights = slice(int(spans.first[at]), int(spans.stop[at])), 0.0
        if series.weights is not None:
            each = 1.0 if copies is None else copies[own]
            log_weights = np.sum(each * np.log(to_host(series.weights[own]) / each))
        rows = np.arange(spans.opening[at], at + 1)
        rows = rows if spans.order is None else spans.order[rows]

        def codes_of(chunk: Chunk) -> Array:
            codes = np.ones(chunk.n_rows, dtype=np.int32)
            codes[
                rows[(rows >= chunk.start) & (rows < chunk.start + chunk.n_rows)] - chunk.start
            ] = 0
            return codes

        order = None if (np.diff(rows) > 0).all() else rows
        if order is not None and not isinstance(design.chunks, InMemory):
            order = None
            warn(
                "The data is read in parts and is not sorted by time, so this fit has its rows in "
                "the data's order. Its own figures hold, but for residual_tests() or "
                'with_cov("HAC"), sort the data first.'
            )
        design = of_group(with_codes(design, codes_of, 2), 0, len(rows), order)
        n_kept = design.reduce(Pass(_n_rows, row_cells=0, streaming=True))
        counts = Counts(len(rows), n_kept, spans.nobs[at], log_weights, by_qr=1, position=0)
        return member_fit(
            self.sample, Estimate(solution, "cholesky", True), covariance, counts, design
        )

    def record(self) -> Record:
        return Saved(
            self.choice,
            self.nobs,
            self.reasons,
            self.coef,
            self.se,
            self.rank,
            self.sums,
            self.wald,
        ).record()


def _n_rows(block: Block) -> int:
    return block.n_rows


def _residuals(rows: Series, fits: Solved) -> Array:
    """Return the residual of one row for each fit."""
    solution, place = fits.solution, place_of(fits.solution.coef)
    centred = place.put(rows.columns().mT) - solution.factor.centre
    residuals = centred[:, -1] - row_dots(centred[:, :-1], solution.centred_coef)
    return residuals * place.float64(~solution.exact) + 0 * fits.sums.rse


class Saved(NamedTuple):
    """The `Fits` of windows as their figures alone. Their factors would give the rows away."""

    choice: CovarianceChoice
    nobs: Array
    reasons: Array
    coef: Array
    se: Array
    rank: Array
    sums: Sums
    wald: Array | None

    def member(self, number: int) -> LinearFit:
        raise DataError(
            "A window is fitted from its rows when it is asked for, and saving, pickling and "
            "copying drop those. Its figures are in the arrays and in table()."
        )

    def record(self) -> Record:
        arrays = {name: getattr(self, name) for name in self._fields[1:] if name != "sums"}
        arrays |= self.sums._asdict()
        return choice_record(self.choice) | {name: records.host(a) for name, a in arrays.items()}

    @classmethod
    def read(cls, record: Record, sample: EstimationSample) -> Self:
        count, size = sample.n_rows, len(sample.columns.names)
        nobs, reasons, rank = (array(record, name, count) for name in ("nobs", "reasons", "rank"))
        if not (count and np.isin(reasons, range(len(REASONS))).all() and np.isfinite(nobs).all()):
            raise ValueError("its windows do not match its rows.")
        coef, se = (array(record, name, count, size) for name in ("coef", "se"))
        sums = Sums(*(array(record, name, count) for name in Sums._fields))
        wald = optional_array(record, "wald", count)
        return cls(read_choice(record), nobs, reasons.astype(np.int8), coef, se, rank, sums, wald)
