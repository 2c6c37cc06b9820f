"""Least squares for rows that are seen only once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from gpureg.backend.place import UNIT_ROUNDOFF
from gpureg.data.columns import Columns
from gpureg.data.encoding import Encoding
from gpureg.data.growing import GrowingEncoding, joined, recoding
from gpureg.data.inputs import open_design
from gpureg.data.levels import Seen
from gpureg.data.options import RowOptions
from gpureg.errors import DataError, FormulaError, NoRowsError, listed, warn
from gpureg.linalg.climb import Estimate, factorise, is_small, warn_of_lost_digits
from gpureg.linalg.condition import kept_conditions
from gpureg.linalg.factor import Factor, merge, recoded
from gpureg.linalg.moments import check_enough_rows, first_pass
from gpureg.linalg.solve import solve
from gpureg.models import records
from gpureg.models.linear import LinearFit
from gpureg.models.result import Origin, Saved
from gpureg.storage.archive import Record, count, field, items


class _State(NamedTuple):
    """All that is kept of some rows. `seen` has the levels of each categorical factor in turn."""

    origin: Origin
    factor: Factor
    nobs: int
    log_weights: float
    seen: tuple[Seen, ...]


class Accumulator(Saved, kind="accumulator"):
    """Takes rows a chunk at a time, and keeps only their factor.

    A factor's levels may first appear in any chunk. `levels` maps a column to the levels that it
    may have, in order, and makes it a factor. An update that is refused changes nothing.

    >>> rows = Accumulator()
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
        missing: str | None = None,
        device: str | None = None,
    ) -> None:
        if formula is not None and not isinstance(formula, str):
            raise FormulaError(
                f"The formula must be text, or None for (X, y); got {type(formula).__name__}."
            )
        self._formula = formula
        self._state: _State | None = None
        self._levels = {
            str(name): tuple(np.asarray(each, dtype=object).tolist())
            for name, each in (levels or {}).items()
        }
        self._options = RowOptions(
            intercept=intercept,
            names=names if names is None else list(np.atleast_1d(names).tolist()),
            missing=missing,
            device=device,
        )
        self._options.check()
        self._n_unused = (0, 0)

    @property
    def nobs(self) -> int:
        """The number of rows that have been taken in."""
        return self._state.nobs if self._state else 0

    def __repr__(self) -> str:
        return f"Accumulator({self._formula!r}) with {self.nobs:,} rows"

    def update(self, X: Any, y: Any = None, *, weights: Any = None, offset: Any = None) -> Self:
        """Take in `(X, y)` or, with a formula, a table."""
        if (self._formula is None) == (y is None):
            raise DataError(
                "Call update(table) on an accumulator with a formula, and update(X, y) on "
                "one without."
            )
        state = self._state
        growing = GrowingEncoding(
            self._levels, state and state.origin.encoding, state.seen if state else ()
        )
        options = self._options._replace(weights=weights, offset=offset, learner=growing)
        try:
            design = (
                open_design(X, y, options)
                if self._formula is None
                else open_design(self._formula, X, options)
            )
            with design.active():
                design, moments = first_pass(design)
                small = is_small(design, moments)
                factor = factorise(design, moments, "auto", small=small).solution.factor
        except NoRowsError as empty:
            self._n_unused = (self._n_unused[0] + empty.n_rows, self._n_unused[1] + empty.n_dropped)
            return self
        origin = Origin.of(design, options, moments.n_kept)
        origin = Origin(*origin[:6], home=origin.home)
        self._absorb(
            _State(origin, factor.on_host(), moments.nobs, moments.log_weights, growing.seen)
        )
        return self

    def merge(self, other: "Accumulator") -> Self:
        """Take in the rows of another accumulator of the same model, which is left as it is."""
        if not isinstance(other, Accumulator):
            raise DataError(f"merge takes another Accumulator; got {type(other).__name__}.")
        if (self._formula is None) != (other._formula is None) or self._levels != other._levels:
            raise DataError("The accumulators have different formulas or levels.")
        if other._state and not self._state and self._model() != other._model():
            raise DataError("The accumulators have different formulas, intercepts or names.")
        if other._state:
            self._absorb(other._state)
        self._n_unused = (
            self._n_unused[0] + other._n_unused[0],
            self._n_unused[1] + other._n_unused[1],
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
        if old.origin.offset != new.origin.offset:
            raise DataError("Either every chunk has an offset, given in the same way, or none has.")
        seen: tuple[Seen, ...] = ()
        if old.origin.encoding and new.origin.encoding:
            encoding, seen = joined(old.origin.encoding, old.seen, new.origin.encoding, new.seen)
            old, new = _recoded(old, encoding), _recoded(new, encoding)
        a, b = old.origin, new.origin
        if a.columns.names != b.columns.names or bool(a.encoding) != bool(b.encoding):
            raise DataError(
                f"The columns were {listed(a.columns.names)}, and are now "
                f"{listed(b.columns.names)}."
            )
        roundoff = tuple(map(max, a.columns.roundoff, b.columns.roundoff))
        origin = a._replace(
            columns=replace(a.columns, roundoff=roundoff), n_rows=a.n_rows + b.n_rows,
            n_dropped=a.n_dropped + b.n_dropped, weighted=a.weighted or b.weighted,
        )  # fmt: skip
        with np.errstate(all="ignore"):
            factor = merge(old.factor, new.factor)
        self._state = _State(
            origin, factor, old.nobs + new.nobs, old.log_weights + new.log_weights, seen
        )

    def fit(self) -> LinearFit:
        """Return the fit of the rows so far. It has no rows, and more may still be taken in."""
        if (state := self._state) is None:
            raise DataError("There are no rows to fit: the accumulator has taken in none.")
        origin = state.origin
        if origin.encoding:
            GrowingEncoding(self._levels, origin.encoding, state.seen).check_final(state.nobs)
        with np.errstate(all="ignore"):
            solution = solve(state.factor, origin.columns.roundoff)
            check_enough_rows(state.nobs, solution.rank)
            warn_of_lost_digits(UNIT_ROUNDOFF * kept_conditions(solution)[0])
        origin = origin._replace(
            n_rows=origin.n_rows + self._n_unused[0], n_dropped=origin.n_dropped + self._n_unused[1]
        )
        fit = LinearFit.of(origin, Estimate(solution, "qr"), state.nobs, state.log_weights)
        for message in fit._warnings():
            warn(message)
        return fit

    def _record(self) -> Record:
        state = self._state and {
            "design": self._state.origin.record(),
            "factor": records.factor_record(self._state.factor),
            "nobs": self._state.nobs,
            "log_weights": self._state.log_weights,
            "seen": [
                {
                    "levels": sorted(each.levels, key=str),
                    "order": each.order and list(each.order),
                    "loose": each.loose,
                }
                for each in self._state.seen
            ],
        }
        return {
            "formula": self._formula,
            "levels": [
                {"column": name, "levels": list(each)} for name, each in self._levels.items()
            ],
            **{name: getattr(self._options, name) for name in ("intercept", "names", "missing")},
            "unused_rows": self._n_unused[0],
            "unused_dropped": self._n_unused[1],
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
        result._n_unused = count(record, "unused_rows"), count(record, "unused_dropped")
        if state := record["state"]:
            origin = Origin.read(state["design"])
            seen = tuple(
                Seen(
                    set(items(each, "levels", *records.LEVEL_TYPES)),
                    each["order"] and items(each, "order", *records.LEVEL_TYPES),
                    field(each, "loose", bool),
                )
                for each in state["seen"]
            )
            if len(seen) != len(origin.encoding.levels if origin.encoding else ()):
                raise DataError("its levels do not fit its formula.")
            factor = records.read_factor(state["factor"], origin.columns)
            result._state = _State(
                origin, factor, count(state, "nobs", 1), field(state, "log_weights", float), seen
            )
        return result


def _recoded(state: _State, encoding: Encoding) -> _State:
    """Return the state of the same rows under an encoding with more levels."""
    old, columns = state.origin.encoding, state.origin.columns
    assert old is not None
    if old.levels == encoding.levels and old.formula.terms == encoding.formula.terms:
        return state
    matrix = recoding(old, encoding)
    # A column that is one of the old ones keeps its rounding.
    roundoff = (np.array(columns.roundoff[:-1])[:, None] * (matrix != 0)).max(
        axis=0, initial=UNIT_ROUNDOFF
    )
    names, terms = encoding.named
    columns = Columns(
        names, encoding.layout, (*roundoff.tolist(), columns.roundoff[-1]), columns.response, terms
    )
    with np.errstate(all="ignore"):
        return state._replace(
            origin=state.origin._replace(columns=columns, encoding=encoding),
            factor=recoded(state.factor, matrix),
        )
