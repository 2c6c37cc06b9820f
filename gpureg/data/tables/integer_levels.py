"""Levels that are whole numbers, such as millions of identifiers, held in an array."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gpureg.backend.place import Array

# Up to so many levels, a tuple is the quicker.
_FEW = 1000
# Integers that lie so close on average are found in a table, and others by bisection.
_MOST_SPREAD = 4


class IntegerLevels(Sequence[Any]):
    """Reads as the tuple of the `values`, or of their digits if `is_text`, as in a CSV file."""

    def __init__(self, values: Array, *, is_text: bool = False) -> None:
        self.values, self.is_text = values, is_text

    def _as_tuple(self, values: Array) -> tuple[Any, ...]:
        return tuple(map(str, values.tolist()) if self.is_text else values.tolist())

    @cached_property
    def _all(self) -> tuple[Any, ...]:
        return self._as_tuple(self.values)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return self._as_tuple(self.values[at])
        return str(self.values[at]) if self.is_text else int(self.values[at])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all)

    def __eq__(self, other: object) -> bool:
        return self._all == other

    def __hash__(self) -> int:
        return hash(self._all)


def integer_levels(values: Array) -> Sequence[int]:
    """Return distinct NumPy integers as levels."""
    if len(values) > _FEW and np.can_cast(values.dtype, np.int64):
        return IntegerLevels(values.astype(np.int64, copy=False))
    return tuple(values.tolist())


def integers_in(levels: Sequence[Any]) -> Array | None:
    """Return the levels as int64, if they are all integers or their plain digits."""
    if isinstance(levels, IntegerLevels):
        return levels.values
    if not levels or type(levels[0]) is not int or set(map(type, levels)) != {int}:
        return None
    values = np.array(levels)
    return values if values.dtype == np.int64 else None


def union_of(parts: list[Array]) -> Array:
    """Return the distinct integers in order. NumPy's `unique` hashes, which is far slower."""
    values = np.sort(np.concatenate(parts))
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


def finder_of(known: Array) -> Callable[[Array], Array]:
    """Return the function that gives each integer's position among the `known` ones, or -1."""
    lowest, highest = int(known.min()), int(known.max())
    if is_dense := highest - lowest < _MOST_SPREAD * len(known):
        table = np.zeros(highest - lowest + 1, np.int32)
        table[known - lowest] = np.arange(len(known))
    else:
        order = np.argsort(known)
        ascending = known[order[:-1]]

    def find(wanted: Array) -> Array:
        if is_dense:
            nearest = table[np.clip(wanted, lowest, highest) - lowest]
        else:
            nearest = order[np.searchsorted(ascending, wanted)]
        return np.where(known[nearest] == wanted, nearest, -1)

    return find
