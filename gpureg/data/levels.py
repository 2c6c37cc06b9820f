"""Which levels a factor has, in what order, and how a part's own labels map to them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.groups import group_sums
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.table import Labels

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TRUTH = {"true": True, "false": False}


class Seen(NamedTuple):
    """The levels that used rows have. `order` is the declared one, if all parts agree on it."""

    levels: set[Any]
    order: tuple[Any, ...] | None
    loose: bool

    def merged(self, other: "Seen") -> "Seen":
        if not (self.levels and other.levels):
            return self if self.levels else other
        self.levels.update(other.levels)
        return self._replace(order=self.order if self.order == other.order else None)

    def ordered(self) -> tuple[Any, ...]:
        if self.order is not None:
            return tuple(level for level in self.order if level in self.levels)
        levels = self.levels
        # Codes such as 1.1 and 1.10, or 01 and 1, are different however alike as numbers.
        if (
            self.loose
            and None not in (values := {as_value(level) for level in levels})
            and len(values) == len(levels)
        ):
            whole = all(isinstance(value, int) for value in values)
            levels = values if whole else {float(value) for value in values}
        return tuple(sorted(levels, key=lambda level: (isinstance(level, str), level)))


def counts_of(column: Labels, used: Array | None) -> Array:
    """Count the `used` rows, given as ones and zeros, that have each level."""
    size = len(column.levels) + 1
    if isinstance(column.codes, np.ndarray):
        # In pieces, because bincount makes a copy of the codes at twice their size.
        step, counts = max(4 * size, 1 << 18), np.zeros(size)
        for rows in (slice(start, start + step) for start in range(0, len(column.codes), step)):
            counts += np.bincount(column.codes[rows], None if used is None else used[rows], size)
        return counts[:-1]
    with (place := place_of(column.codes)).active():
        used = place.full(column.codes.shape[0], 1.0) if used is None else used
        return to_host(group_sums(column.codes, size, used[:, None]))[:-1, 0]


def seen_in(column: Labels, used: Array | None) -> Seen:
    present = {column.levels[code] for code in np.flatnonzero(counts_of(column, used)).tolist()}
    return Seen(present, column.levels if column.declared else None, column.loose)


def as_value(text: Any) -> Any:
    """Return the number or truth value that a text spells, or None."""
    if not isinstance(text, str):
        return text
    if not NUMBER.fullmatch(text) or len(text) > 300:
        return _TRUTH.get(text.lower())
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def positions_in(levels: Sequence[Any], labels: Sequence[Any]) -> Array:
    """Return where each label is among `levels`, or -1, and a last -1 for missing rows.

    A number matches the text that spells it.
    """
    if len(labels) == 1 and getattr(labels[0], "ndim", None) == 0:
        labels = [to_host(labels[0]).item()]
    if labels == levels:
        return np.array([*range(len(levels)), -1])
    exact = {level: position for position, level in enumerate(levels)}
    found = [exact.get(label, -1) for label in labels]
    if -1 in found:
        numbers = {level: at for level, at in exact.items() if not isinstance(level, str)}
        spelled = {as_value(level): at for level, at in exact.items() if isinstance(level, str)}
        for i, label in enumerate(labels):
            if found[i] < 0 and f"{label}.0" in exact:
                found[i] = exact[f"{label}.0"]
            elif found[i] < 0:
                found[i] = (
                    numbers.get(as_value(label), -1)
                    if isinstance(label, str)
                    else spelled.get(label, -1)
                )
    return np.array([*found, -1])
