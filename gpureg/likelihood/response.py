"""The response of a generalised model: its checks, its event, and its totals."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpureg.backend.block import Block
from gpureg.backend.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.data.design import Design
from gpureg.data.levels import positions_in
from gpureg.errors import NO_USABLE_ROWS, DataError, LabelCountError
from gpureg.likelihood.families import Family


@dataclass(frozen=True)
class Response:
    """For two labels, `event` is the one that is modelled, and `code` how the blocks hold it."""

    family: Family
    event: Any = None
    code: float | None = None

    def values(self, block: Block) -> Array:
        stored = block.place.float64(block.response)
        return stored if self.code is None else block.place.float64(stored == self.code)


@dataclass(frozen=True)
class Totals:
    """Weighted sums over the rows: of 1, of y, of the offset, and of the family's `saturated`."""

    weight: float
    y: float
    offset: float
    kernel: float
    loglik: float


def read_response(design: Design, family: Family, event: Any) -> tuple[Design, Response, Totals]:
    """Check the response in one pass. The design is screened if that is called for."""
    is_binary = family.name == "binomial"
    if event is not None and not is_binary:
        raise DataError("event belongs to the binomial family.")
    design, parts = design.counted(
        Pass(lambda block: _summary(block, family), list.__add__, streaming=True)
    )
    summaries = np.array([to_host(part) for part in parts]).reshape(-1, 8)
    marks, sums = np.unique(summaries[:, :3]), summaries[:, 3:].sum(axis=0).tolist()
    marks = marks[~np.isinf(marks)]
    suspect = (
        not np.isfinite(sums).all()
        or (is_binary and len(marks) != 2)
        or (not is_binary and (marks < 0).any())
    )
    if suspect and design.missing is not None:
        return read_response(design.screened(), family, event)
    if not len(marks):
        raise DataError(NO_USABLE_ROWS)
    name = design.columns.response
    if not is_binary:
        if marks[0] < 0:
            raise DataError(
                f"{name} holds the negative count {marks[0]:g}. A Poisson response is 0 or more."
            )
        if not marks[-1]:
            raise DataError(f"{name} is 0 in every row, so there is no rate to model.")
        return design, Response(family), Totals(*sums)
    labels = [_label(design, mark) for mark in marks.tolist()]
    if len(labels) != 2:
        raise LabelCountError(
            f"Logistic regression needs a response with two labels, and {name} has "
            f"{'more, such as' if len(labels) > 2 else 'only'} {', '.join(map(repr, labels[:3]))}."
        )
    chosen = labels.index(max(labels)) if event is None else int(positions_in(labels, [event])[0])
    if chosen < 0:
        raise DataError(
            f"event is {event!r}, but {name} has the labels {labels[0]!r} and {labels[1]!r}."
        )
    # The summary counted the rows that are above each block's lowest value, or have the highest.
    above = math.fsum(summaries[:, 4]) + math.fsum(summaries[summaries[:, 0] == marks[1], 3])
    events = above if chosen else sums[0] - above
    code = None if chosen and marks.tolist() == [0, 1] else float(marks[chosen])
    return (
        design,
        Response(family, labels[chosen], code),
        Totals(sums[0], events, sums[2], 0.0, 0.0),
    )


def _label(design: Design, value: float) -> Any:
    if design.response_levels:
        return design.response_levels[int(value)]
    return int(value) if value.is_integer() else value


def _summary(block: Block, family: Family) -> list[Array]:
    """Return the lowest, second lowest and highest response, and then the sums of `Totals`."""
    if not block.n_rows:
        return []
    place, xp = block.place, block.place.xp
    y = lows = highs = place.float64(block.response)
    weights = None if block.weights is None else place.float64(block.weights)
    if weights is not None:
        lows, highs = xp.where(weights > 0, y, math.inf), xp.where(weights > 0, y, -math.inf)

    def total(values: Array) -> Array:
        return xp.sum(values) if weights is None else weights @ xp.where(weights > 0, values, 0.0)

    lowest, zero = xp.min(lows), place.zeros(())
    above = lows > lowest
    # Lifting the lowest rows to the top is quicker than selecting the others.
    highest = xp.max(highs)
    second = xp.min(xp.maximum(lows, highest - place.float64(above) * 1e300))
    marks = [lowest, second, highest]
    weight = zero + block.n_rows if weights is None else xp.sum(xp.sqrt(weights) ** 2)
    offset = zero if block.offset is None else total(place.float64(block.offset))
    if family.name == "binomial":
        return [
            xp.stack([*marks, weight, total(place.float64(above)), offset, xp.sum(y) * 0, zero])
        ]
    return [xp.stack([*marks, weight, total(y), offset, *map(total, family.saturated(y))])]
