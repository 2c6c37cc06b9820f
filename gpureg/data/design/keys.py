"""The `by` of a batch: one or several sets of labels as one code for each row."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.grouping import grouped
from gpureg.data.design.inputs import has_columns, table_input
from gpureg.data.tables.containers import column_names, is_frame, is_series
from gpureg.data.tables.levels import Levels, positions_in
from gpureg.data.tables.screening import RowMask
from gpureg.data.tables.table import Labels, Table
from gpureg.errors import DataError

_KEY = "\0fit"
# A list of more texts than this holds labels, and not the names of columns.
_MOST_WAYS = 20


def label_sets(by: Any, first: Any, second: Any) -> tuple[Any, ...]:
    """Return each set of labels that `by` gives, for a fitter's first two arguments."""
    if is_frame(by):
        return tuple(by[name] for name in column_names(by))
    if hasattr(type(by), "ngroup"):
        raise DataError("by must hold a label for each row. For a GroupBy, pass its ngroup().")
    if not isinstance(by, list | tuple):
        is_matrix = not is_series(by) and getattr(by, "ndim", 1) == 2
        return tuple(by[:, way] for way in range(by.shape[1])) if is_matrix else (by,)
    if not by:
        raise DataError("by is empty. It must name a column, or hold a label for each row.")
    if len(by) > _MOST_WAYS:
        return (by,)
    if any(np.ndim(way) if isinstance(way, list | tuple) else _has_length(way) for way in by):
        return tuple(by)
    data = second if isinstance(first, str) else first
    is_table = isinstance(first, str) or (has_columns(data) and not is_series(data))
    if is_table and all(isinstance(name, str) for name in by):
        table = table_input(data)
        are_names = any(name in table.names for name in by) and len(set(by)) == len(by)
        if are_names or table.n_rows not in (None, len(by)):
            return tuple(by)
    return (by,)


def _has_length(value: Any) -> bool:
    return is_series(value) or bool(getattr(value, "ndim", 0))


def with_codes(design: Design, codes_of: Callable[[Chunk], Array], count: int) -> Design:
    """Return the design whose one set of groups is `codes_of` each chunk, from the host.

    A row whose code is `count` is left out.
    """
    levels = (None,) * count

    def changed(chunk: Chunk) -> Chunk:
        codes, home = codes_of(chunk).astype(np.int32, copy=False), chunk.home
        table = chunk.table or Table({}, {}, chunk.n_rows, home, chunk.start)
        with home.active():
            labels = Labels(home.put(codes), levels)
            absent = RowMask.of(labels.codes == count) if count in codes else None
            left_out = absent.either(chunk.left_out) if absent else chunk.left_out
        return chunk._replace(
            table=table._replace(labels={**table.labels, _KEY: labels}),
            keys=chunk.keys._replace(groups=(_KEY,)),
            group_codes=(None,),
            left_out=left_out,
        )

    return design._replace(chunks=design.chunks.map(changed))


def host_codes(chunk: Chunk) -> list[Array]:
    """Return a chunk's shared codes for each set of labels."""
    with chunk.home.active():
        ways = range(len(chunk.group_codes))
        return [to_host(chunk.shared_codes(way, slice(0, chunk.n_rows))) for way in ways]


def keyed(design: Design) -> tuple[Design, tuple[Any, ...]]:
    """Number the groups of a design that was opened with them, and return their sorted keys.

    With several sets of labels, the keys are the tuples that occur.
    """
    design, levels = grouped(design, used_only=False)
    keys, sizes = levels[0], [len(each) for each in levels]
    if len(levels) > 1:

        def occurring(chunk: Chunk) -> Array:
            codes = host_codes(chunk)
            complete = np.all([own < n for own, n in zip(codes, sizes, strict=True)], axis=0)
            return _distinct([own[complete] for own in codes], sizes)

        cells = design.chunks.fold(occurring, lambda a, b: _distinct(np.hstack([a, b]), sizes))
        labels = (
            [own[code] for code in codes.tolist()] for own, codes in zip(levels, cells, strict=True)
        )
        keys = tuple(zip(*labels, strict=True))
        if keys:
            design = with_codes(design, lambda c: _matched(host_codes(c), cells, sizes), len(keys))
    if not keys:
        raise DataError("There are no rows to fit: by is missing in every row.")
    return design, tuple(keys)


def under_keys(design: Design, keys: Sequence[Any], unseen: str) -> Design:
    """Give new rows, which were opened with their labels, the numbers of a batch's `keys`."""
    ways = list(zip(*keys, strict=True)) if isinstance(keys[0], tuple) else [keys]
    levels = [Levels(dict.fromkeys(way)) for way in ways]
    cells = np.array([[own.exact[x] for x in way] for own, way in zip(levels, ways, strict=True)])
    sizes = [len(own) for own in levels]

    def codes_of(chunk: Chunk) -> Array:
        labels = [each._replace(codes=to_host(each.codes)) for each in chunk.group_labels()]
        codes = [
            positions_in(own, each.levels)[each.codes] % (len(own) + 1)
            for own, each in zip(levels, labels, strict=True)
        ]
        numbers = _matched(codes, cells, sizes)
        unknown = np.all([numbers == len(keys), *(a.codes < len(a.levels) for a in labels)], axis=0)
        if unseen == "raise" and unknown.any():
            key = tuple(each.levels[each.codes[unknown.argmax()]] for each in labels)
            raise DataError(
                f"There is no fit for the group {key if len(key) > 1 else key[0]!r}. Pass "
                'unseen="nan" to predict NaN for such rows.'
            )
        return numbers

    return with_codes(design, codes_of, len(keys))


def _distinct(codes: Array, sizes: list[int]) -> Array:
    """Return the distinct combinations of codes in sorted order, with a row for each set."""
    cells, numbers = np.arange(sizes[0])[None, :], codes[0]
    for way in range(1, len(sizes)):
        joint = numbers.astype(np.int64) * sizes[way] + codes[way]
        found = np.sort(joint)
        found = found[np.diff(found, prepend=-1) != 0]
        if way + 1 < len(sizes):
            numbers = _positions(found, joint, cells.shape[1] * sizes[way])
        cells = np.vstack([cells[:, found // sizes[way]], found % sizes[way]])
    return cells


def _matched(codes: Sequence[Array], cells: Array, sizes: list[int]) -> Array:
    """Return the column of `cells` that has each row's codes, or else their number."""
    numbers, own, count = codes[0], cells[0], sizes[0]
    for way in range(1, len(sizes)):
        # One more than there are levels leaves room for a missing label.
        base = sizes[way] + 1
        known, own = np.unique(own.astype(np.int64) * base + cells[way], return_inverse=True)
        joint = numbers.astype(np.int64) * base + codes[way]
        numbers, count = _positions(known, joint, (count + 1) * base), len(known)
    return np.append(np.argsort(own), count)[numbers]


def _positions(known: Array, values: Array, span: int) -> Array:
    """Return where values below `span` are among the sorted `known`, or else their number."""
    if span <= 4 * len(values):
        lookup = np.full(span, len(known), dtype=np.int32)
        lookup[known] = np.arange(len(known))
        return lookup[values]
    found = np.searchsorted(known, values)
    return np.where(np.append(known, -1)[found] == values, found, len(known))
