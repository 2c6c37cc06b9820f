"""The response of a generalised model: its checks, its event, and its totals."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass, downloaded
from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.kernels.rowwise import Totals as RowTotals
from gpureg.backend.place import Array, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.tables.levels import positions_in
from gpureg.errors import NO_USABLE_ROWS, DataError, LabelCountError
from gpureg.likelihood.families import Family, Poisson, Proportions


@dataclass(frozen=True)
class Response:
    """For two labels, `event` is the one that is modelled, and `code` how the blocks hold it."""

    family: Family
    event: Any = None
    code: float | None = None

    def values(self, rows: Block | Row) -> Array:
        stored = rows.place.float64(rows.response)
        return stored if self.code is None else rows.place.float64(stored == self.code)


@dataclass(frozen=True)
class Totals:
    """Weighted sums over the rows: of 1, of y, of the offset, and of the family's `saturated`.

    `constant` is the link of the mean response.
    """

    weight: float
    y: float
    offset: float
    constant: float
    kernel: float = 0.0
    loglik: float = 0.0


class _Terms(NamedTuple):
    """Elementwise expressions of the rows, whose sums and maxima a pass is to find."""

    sums: tuple[Array, ...]
    maxima: tuple[Array, ...] = ()


class _Rows(NamedTuple):
    """The vectors of a block. A row without weight counts in nothing, whatever it holds."""

    y: Array
    weights: Array | None
    offset: Array | None

    def used(self, values: Array, otherwise: float) -> Array:
        if self.weights is None:
            return values
        return namespace(values).where(self.weights > 0, values, otherwise)

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * self.used(values, 0.0)


def read_response(
    design: Design, family: Family, event: Any
) -> tuple[Design, tuple[Response, Totals, Array]]:
    """Check the response, in a first pass that also confirms the predictors.

    Counts, and labels held as 0 and 1, take one pass. Other labels and proportions take two. The
    array has the size of a sum of each column, which one extreme value would dominate.
    """
    if event is not None and isinstance(family, Poisson):
        raise DataError("event belongs to the binomial family.")
    design, found, magnitudes = _first_summary(design, partial(_first_terms, family))
    return design, (*_described(design, family, event, found), magnitudes)


def _described(
    design: Design, family: Family, event: Any, found: _Terms
) -> tuple[Response, Totals]:
    is_count, name = isinstance(family, Poisson), design.columns.response
    (weight, y, offset, *own), (below, highest, inside) = found
    lowest = 0.0 - below
    plain = lowest >= 0 if is_count else (lowest, highest, inside) == (0, 1, 0)
    finite = np.isfinite([lowest, *found.sums]).all()
    if not weight:
        raise DataError(NO_USABLE_ROWS)
    if is_count and lowest < 0:
        raise DataError(
            f"{name} holds the negative count {lowest:g}. A Poisson response is 0 or more."
        )
    if not finite:
        raise DataError("The values are too large for float64: their sums overflow. Rescale them.")
    if is_count:
        if not highest:
            raise DataError(f"{name} is 0 in every row, so there is no rate to model.")
        return Response(family), Totals(weight, y, offset, _log_ratio(y, weight), *own)
    if inside > 0:
        _check_proportions(name, lowest, highest, event)
        saturated = _summary(design, _proportion_terms).sums
        totals = Totals(weight, y, offset, _log_ratio(y, own[0]), *saturated)
        return Response(Proportions()), totals
    marks, sizes = [lowest, highest], (own[0], y)
    if not plain:
        sizes, (further,) = _summary(design, partial(_label_terms, lowest, highest))
        marks = sorted({lowest, highest, further} - {-math.inf})
    labels = [_label(design, mark) for mark in marks]
    chosen = _event_among(labels, event, name)
    response = Response(family, labels[chosen], None if plain and chosen else marks[chosen])
    events, others = sizes[chosen], sizes[1 - chosen]
    return response, Totals(weight, events, offset, _log_ratio(events, others))


def _log_ratio(first: float, second: float) -> float:
    return math.log(first) - math.log(second)


def _check_proportions(name: str, lowest: float, highest: float, event: Any) -> None:
    if lowest < 0 or highest > 1:
        raise DataError(
            f"{name} has numbers between 0 and 1, so it is taken for proportions, but it also "
            f"holds {lowest if lowest < 0 else highest:g}. Give two labels, or proportions only."
        )
    if event is not None:
        raise DataError(
            f"event chooses one of two labels, but {name} holds proportions. Leave event out or, "
            "to model whether it has some value, give that comparison as the response."
        )


def _label(design: Design, value: float) -> Any:
    if design.response_levels:
        return design.response_levels[int(value)]
    return int(value) if value.is_integer() else value


def _event_among(labels: list[Any], event: Any, name: str) -> int:
    """Return the position of the event among labels in their order. By default it is the second."""
    if len(labels) != 2:
        raise LabelCountError(
            f"Logistic regression needs a response with two labels, or proportions, and {name} "
            f"has {'more, such as' if len(labels) > 2 else 'only'} {', '.join(map(repr, labels))}."
        )
    if event is None:
        return 1
    if getattr(event, "shape", None) == () and not isinstance(event, np.generic):
        # An element of an array on a device is itself an array.
        event = to_host(event).item()
    chosen = int(positions_in(labels, [event])[0]) if isinstance(event, Hashable) else -1
    if chosen < 0:
        raise DataError(
            f"event is {event!r}, but {name} has the labels {labels[0]!r} and {labels[1]!r}."
        )
    return chosen


def _first_terms(family: Family, rows: _Rows) -> _Terms:
    """Give the maxima of -y and y, and one that is positive if some y lies between 0 and 1.

    The sums are those of `Totals` or, in place of the saturated ones, that of 1 - y. A negative
    weight, and a NaN in y or the weights, make a sum NaN.
    """
    y, xp = rows.y, namespace(rows.y)
    zero, complement = 0 * y, 1 - y
    own = family.saturated(y) if isinstance(family, Poisson) else (complement,)
    return _Terms(
        (
            zero + (1 if rows.weights is None else xp.sqrt(rows.weights) ** 2),
            rows.weighted(y),
            zero if rows.offset is None else rows.weighted(rows.offset),
            *map(rows.weighted, own),
        ),
        (
            rows.used(-y, -math.inf),
            rows.used(y, -math.inf),
            rows.used(xp.minimum(y, complement), 0.0),
        ),
    )


def _label_terms(lowest: float, highest: float, rows: _Rows) -> _Terms:
    """Give the weight of the lowest and of the highest label, and the largest of any others."""
    place, low, high = place_of(rows.y), rows.y == lowest, rows.y == highest
    further = rows.used(place.xp.where(low | high, -math.inf, rows.y), -math.inf)
    return _Terms(tuple(rows.weighted(place.float64(at)) for at in (low, high)), (further,))


def _proportion_terms(rows: _Rows) -> _Terms:
    trials = 0 * rows.y + 1 if rows.weights is None else rows.weights
    return _Terms(sums=tuple(rows.used(v, 0.0) for v in Proportions().saturated(rows.y, trials)))


def _summary(design: Design, terms: Callable[[_Rows], _Terms]) -> _Terms:
    """Reduce each of the terms over all rows, to a float."""
    return _on_host(design.reduce(Pass(_totals_of(design, terms), row_cells=0, streaming=True)))


def _first_summary(
    design: Design, terms: Callable[[_Rows], _Terms]
) -> tuple[Design, _Terms, Array]:
    """Do as `_summary`, with sums of the columns beside it, in which any missing value shows."""
    totals_of, kernels = _totals_of(design, terms), design.kernels
    zeros = design.place.zeros(design.columns.layout.n_columns + 1)

    def work(block: Block) -> tuple[Any, ...]:
        return totals_of(block), kernels.mark_sums(block, zeros), block.n_rows

    design, found = design.counted(Pass(work, row_cells=0, streaming=True))
    totals, sums, n_kept = downloaded(found)
    design.confirm(is_finite=bool(np.isfinite(sums).all()))
    return design._replace(n_kept=n_kept, is_screened=True), _on_host(totals), np.abs(sums[:-1])


def _totals_of(design: Design, terms: Callable[[_Rows], _Terms]) -> Callable[[Block], RowTotals]:
    def function(row: Row) -> Outputs:
        return Outputs(None, None, *terms(_Rows(row.response, row.weights, row.offset)))

    return partial(design.kernels.totals, function=function)


def _on_host(totals: RowTotals) -> _Terms:
    values = totals.on_host()
    return _Terms(tuple(values[: totals.n_sums]), tuple(values[totals.n_sums :]))
