"""Least squares for rows that are seen only once."""

import threading
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from gpureg.backend.place import UNIT_ROUNDOFF
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.encoding.encoding import Columns, Encoding
from gpureg.data.encoding.growing import GrowingEncoding, joined, recoding
from gpureg.data.tables.levels import Seen, plain_label
from gpureg.errors import DataError, FormulaError, NoRowsError, listed, warn
from gpureg.linalg.climb import Estimate, factorise, is_small, warn_of_lost_digits
from gpureg.linalg.condition import kept_conditions
from gpureg.linalg.factor import Factor, merge, recoded
from gpureg.linalg.moments import check_enough_rows, first_pass
from gpureg.linalg.solve import solve
from gpureg.models import records
from gpureg.models.linear import LinearFit
from gpureg.models.parameters import Missing, documented
from gpureg.models.result import EstimationSample, Saved
from gpureg.storage.archive import Record, count, field, items


class _State(NamedTuple):
    """All that is kept of some rows. `seen` has the levels of each categorical factor in turn."""

    sample: EstimationSample
    factor: Factor
    nobs: int
    log_weights: float
    seen: tuple[Seen, ...]


class _Unused(NamedTuple):
    """The rows of chunks that had none to fit, and how many of them had a missing value."""

    n_rows: int = 0
    n_dropped: int = 0


@documented
class Accumulator(Saved, kind="accumulator"):
    """Least squares for rows that are seen only once, a chunk at a time.

    It keeps only the triangular factor of the rows, so its size does not grow with them. A level
    may first appear in any chunk. An update that is refused changes nothing. Several threads may
    update one accumulator at once.

    Parameters
    ----------
    formula : str, optional
        The model, if the chunks are tables. Its transforms must not depend on the data: give
        splines their knots and bounds. Without a formula, the chunks are `(X, y)`.
    levels : mapping of str to sequence, optional
        For some columns, the levels that each may have, in order. That makes the column a factor.
    {intercept, names, missing, device}

    References
    ----------
    Demmel, Grigori, Hoemmen and Langou (2012). Communication-optimal parallel and sequential QR
    and LU factorizations. SIAM Journal on Scientific Computing 34.

    Examples
    --------
    >>> import gpureg as gr
    >>> rows = gr.Accumulator()
    >>> rows.update([0, 1], [1.1, 2.9]).update([2, 3], [4.9, 7.1]).fit().coef.round(3)
    array([1., 2.])
    """

    def __init__(
        self,
        formula: str | None = None,
        levels: Mapping[str, Sequence[Any]] | None = None,
        *,
        intercept: bool = True,
        names: Sequence[str] | None = None,
        missing: Missing | None = None,
        device: str | None = None,
    ) -> None:
        if formula is not None and not isinstance(formula, str):
            raise FormulaError(
                f"The formula must be text, or None for (X, y); got {type(formula).__name__}."
            )
        if levels is not None and not isinstance(levels, Mapping):
            raise DataError(f"levels must map columns to lists; got {type(levels).__name__}.")
        self._formula = formula
        self._state: _State | None = None
        self._levels = {str(name): _declared(name, each) for name, each in (levels or {}).items()}
        self._options = RowOptions(
            intercept=intercept,
            names=names if names is None else list(np.atleast_1d(names).tolist()),
            missing=missing,
            device=device,
        )
        self._options.check()
        self._unused = _Unused()
        # Threads factor their chunks side by side, and take turns to add them.
        self._lock = threading.Lock()

    @property
    def nobs(self) -> int:
        """The number of rows that have been taken in."""
        return self._state.nobs if self._state else 0

    def __repr__(self) -> str:
        return f"Accumulator({self._formula!r}) with {self.nobs:,} rows"

    @documented
    def update(
        self,
        X: Any,
        y: Any = None,
        *,
        weights: Any = None,
        frequencies: Any = None,
        offset: Any = None,
    ) -> Self:
        """Take in a chunk of rows, in place, and return this accumulator.

        Parameters
        ----------
        X : array_like or table, shape (n, p)
            The predictors or, with a formula, the data.
        y : array_like, shape (n,), optional
            The response, if there is no formula.
        {weights, frequencies, offset}
        """
        if (self._formula is None) == (y is None):
            raise DataError(
                "Call update(table) on an accumulator with a formula, and update(X, y) on "
                "one without."
            )
        state = self._state
        growing = GrowingEncoding(
            self._levels, state and state.sample.encoding, state.seen if state else ()
        )
        options = self._options._replace(
            weights=weights, frequencies=frequencies, offset=offset, learner=growing
        )
        try:
            opened = (
                open_design(X, y, options)
                if self._formula is None
                else open_design(self._formula, X, options)
            )
            with opened.active():
                design, moments = opened.first(first_pass)
                small = is_small(design, moments)
                factor = factorise(design, moments, "auto", small=small).solution.factor
        except NoRowsError as empty:
            return self._take(None, _Unused(empty.n_rows, empty.n_dropped))
        sample = EstimationSample.of(design, options, moments.n_kept).without_rows()
        return self._take(
            _State(sample, factor.on_host(), moments.nobs, moments.log_weights, growing.seen),
            _Unused(),
        )

    def merge(self, other: "Accumulator") -> Self:
        """Take in another accumulator's rows, in place, and return this one.

        Parameters
        ----------
        other : Accumulator
            One of the same model. It is left as it is.
        """
        if not isinstance(other, Accumulator):
            raise DataError(f"merge takes another Accumulator; got {type(other).__name__}.")
        if (self._formula is None) != (other._formula is None) or self._levels != other._levels:
            raise DataError("The accumulators have different formulas or levels.")
        if other._state and not self._state and self._model() != other._model():
            raise DataError("The accumulators have different formulas, intercepts or names.")
        return self._take(*other._so_far())

    def _so_far(self) -> tuple[_State | None, _Unused]:
        with self._lock:
            return self._state, self._unused

    def _take(self, state: _State | None, unused: _Unused) -> Self:
        with self._lock:
            if state:
                self._absorb(state)
            self._unused = _Unused(
                self._unused.n_rows + unused.n_rows, self._unused.n_dropped + unused.n_dropped
            )
        return self

    def _model(self) -> tuple[Any, ...]:
        """All that is known of the model before any rows have come."""
        formula = self._formula and "".join(self._formula.split())
        return formula, bool(self._options.intercept), self._options.names

    def _absorb(self, new: _State) -> None:
        if (old := self._state) is None:
            self._state = new
            return
        if (old.sample.offset, old.sample.added_offset) != (
            new.sample.offset,
            new.sample.added_offset,
        ):
            raise DataError("Either every chunk has an offset, given in the same way, or none has.")
        seen: tuple[Seen, ...] = ()
        if old.sample.encoding and new.sample.encoding:
            encoding, seen = joined(old.sample.encoding, old.seen, new.sample.encoding, new.seen)
            old, new = _recoded(old, encoding), _recoded(new, encoding)
        a, b = old.sample, new.sample
        if a.columns.names != b.columns.names or bool(a.encoding) != bool(b.encoding):
            raise DataError(
                f"The columns were {listed(a.columns.names)}, and are now "
                f"{listed(b.columns.names)}."
            )
        roundoff = tuple(map(max, a.columns.roundoff, b.columns.roundoff))
        # A column's name is kept only if every chunk took its weights from it.
        weighted = a.weighted if a.weighted == b.weighted else True
        sample = a._replace(
            columns=replace(a.columns, roundoff=roundoff), n_rows=a.n_rows + b.n_rows,
            n_dropped=a.n_dropped + b.n_dropped, weighted=weighted,
            has_frequencies=a.has_frequencies or b.has_frequencies,
        )  # fmt: skip
        with np.errstate(all="ignore"):
            factor = merge(old.factor, new.factor)
        self._state = _State(
            sample, factor, old.nobs + new.nobs, old.log_weights + new.log_weights, seen
        )

    def fit(self) -> LinearFit:
        """Fit the rows so far. More may still be taken in.

        Returns
        -------
        LinearFit
            A fit with classical errors. It has no rows, and so no residuals or robust errors.
        """
        state, unused = self._so_far()
        if state is None:
            raise DataError("There are no rows to fit: the accumulator has taken in none.")
        sample = state.sample
        if sample.encoding:
            GrowingEncoding(self._levels, sample.encoding, state.seen).check_final(state.nobs)
        with np.errstate(all="ignore"):
            solution = solve(state.factor, sample.columns.roundoff)
            check_enough_rows(state.nobs, solution.rank)
            warn_of_lost_digits(UNIT_ROUNDOFF * kept_conditions(solution)[0])
        sample = sample._replace(
            n_rows=sample.n_rows + unused.n_rows, n_dropped=sample.n_dropped + unused.n_dropped
        )
        fit = LinearFit._of(sample, Estimate(solution, "qr"), state.nobs, state.log_weights)
        for message in fit._warnings():
            warn(message)
        return fit

    def _record(self) -> Record:
        rows, unused = self._so_far()
        state = rows and {
            "design": rows.sample.record(),
            "factor": records.factor_record(rows.factor),
            "nobs": rows.nobs,
            "log_weights": rows.log_weights,
            "seen": list(map(_seen_record, rows.seen)),
        }
        return {
            "formula": self._formula,
            "levels": [
                {"column": name, "levels": list(each)} for name, each in self._levels.items()
            ],
            **{name: getattr(self._options, name) for name in ("intercept", "names", "missing")},
            "unused_rows": unused.n_rows,
            "unused_dropped": unused.n_dropped,
            "state": state,
        }

    @classmethod
    def _read(cls, record: Record) -> Self:
        levels = {
            field(each, "column", str): items(each, "levels", *records.LEVEL_TYPES)
            for each in record["levels"]
        }
        result = cls(
            record["formula"],
            levels,
            **{name: record[name] for name in ("intercept", "names", "missing")},
        )
        result._unused = _Unused(count(record, "unused_rows"), count(record, "unused_dropped"))
        if state := record["state"]:
            sample = EstimationSample.read(state["design"])
            seen = tuple(map(_read_seen, state["seen"]))
            if len(seen) != len(sample.encoding.levels if sample.encoding else ()):
                raise DataError("its levels do not fit its formula.")
            factor = records.read_factor(state["factor"], sample.columns)
            result._state = _State(
                sample, factor, count(state, "nobs", 1), field(state, "log_weights", float), seen
            )
        return result


def _declared(name: Any, levels: Any) -> tuple[Any, ...]:
    if isinstance(levels, str | Set) or not isinstance(levels, Iterable):
        raise DataError(f"levels must give a list for {name!r}, in order; got {levels!r}.")
    plain = tuple(map(plain_label, levels))
    if len(set(plain)) < len(plain):
        raise DataError(f"levels lists a level of {name!r} twice.")
    return plain


def _seen_record(seen: Seen) -> Record:
    seen = seen.copy()
    return {
        "levels": sorted(seen.levels, key=str),
        "orders": [{"order": list(order)} for order in seen.orders],
        "text": sorted(seen.text),
        "worded": sorted(seen.worded),
        "integers": seen.has_integers,
    }


def _read_seen(record: Record) -> Seen:
    levels = set(items(record, "levels", *records.LEVEL_TYPES))
    if "loose" in record:
        # The first format has one order or none, and says whether any of the text is known as such.
        text = [level for level in levels if isinstance(level, str) and not record["loose"]]
        record = {"orders": [record] if record["order"] else [], "text": text, "integers": False}
    orders = [items(each, "order", *records.LEVEL_TYPES) for each in record["orders"]]
    text_labels, has_integers = set(items(record, "text", str)), field(record, "integers", bool)
    worded = set(map(str, record.get("worded", ())))
    return Seen(levels, orders, text_labels, worded=worded, has_integers=has_integers, n_parts=2)


def _recoded(state: _State, encoding: Encoding) -> _State:
    """Return the state of the same rows under an encoding with more levels."""
    old, columns = state.sample.encoding, state.sample.columns
    assert old is not None
    names, terms = encoding.named
    if old.levels == encoding.levels and (names, encoding.formula) == (columns.names, old.formula):
        return state
    matrix = recoding(old, encoding)
    # A column that is one of the old ones keeps its rounding.
    roundoff = (np.array(columns.roundoff[:-1])[:, None] * (matrix != 0)).max(
        axis=0, initial=UNIT_ROUNDOFF
    )
    columns = Columns(
        names, encoding.layout, (*roundoff.tolist(), columns.roundoff[-1]), columns.response, terms
    )
    with np.errstate(all="ignore"):
        return state._replace(
            sample=state.sample._replace(columns=columns, encoding=encoding),
            factor=recoded(state.factor, matrix),
        )
