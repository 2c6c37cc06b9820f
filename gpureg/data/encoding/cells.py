"""The cells of several factors as one factor, which is R's interaction()."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from gpureg.backend.place import Array, place_of
from gpureg.data.tables.levels import Seen, as_decimal, as_text, positions_in
from gpureg.data.tables.table import Labels
from gpureg.errors import DataError

MOST_CELLS = 250_000


def crossed(parts: Sequence[Labels], separator: str, shown: str) -> Labels:
    """Return labels such as "a.x", in which the first part varies fastest."""
    place = place_of(parts[0].codes)
    xp, (names, positions) = place.xp, zip(*map(_in_order, parts), strict=True)
    if (size := math.prod(map(len, names))) > MOST_CELLS:
        raise DataError(f"{shown} has {size:,} cells, and the limit is {MOST_CELLS:,}.")
    cells = tuple(separator.join(reversed(cell)) for cell in product(*reversed(names)))
    if len(set(cells)) < size:
        raise DataError(f'Two cells of {shown} have one name. Choose another sep, such as "/".')
    codes, stride = xp.zeros(parts[0].codes.shape, dtype=xp.int32, device=place.device), 1
    for part, own, position in zip(parts, names, positions, strict=True):
        # A missing label takes the sum past the last cell.
        steps = np.where(position < 0, size, position * stride).astype(np.int32)
        codes, stride = codes + xp.take(place.put(steps), part.codes), stride * len(own)
    return Labels(xp.where(codes < size, codes, size), cells, declared=True)


def _in_order(part: Labels) -> tuple[list[str], Array]:
    """Return the names of a part's levels in their order, and the place of each code among them."""
    labels = [label for label in part.levels if label != "\0"]
    ordered = labels if part.declared else Seen(set(labels)).ordered()
    ranks = dict(zip(part.levels, positions_in(ordered, part.levels).tolist(), strict=False))
    names = list(dict.fromkeys(map(_name, sorted(labels, key=ranks.__getitem__))))
    numbers = {name: number for number, name in enumerate(names)}
    return names, np.array([*(numbers.get(_name(label), -1) for label in part.levels), -1])


def _name(label: Any) -> str:
    """Spell a label alike, whether a file or a frame holds it."""
    text = label if isinstance(label, str) else as_text(as_decimal(label))
    return text.capitalize() if text in ("TRUE", "FALSE", "true", "false") else text
