"""The effects of a design's rows: read once, pruned, and kept as codes while the rows stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpureg.absorb.dummies import Codes, Dummies, choose_level_kernels
from gpureg.absorb.pruning import pruned
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.levels import LevelKernels
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.grouping import grouped
from gpureg.data.design.selecting import column_of, with_each_chunk
from gpureg.data.tables.screening import RowMask
from gpureg.data.tables.table import InMemory
from gpureg.errors import DataError
from gpureg.formula.parts import Effect

_READ_ROWS = 1 << 18


class Levels(NamedTuple):
    """An effect's levels. Level l has `labels[p][cells[p][l]]` in factor p, and is on the host.

    `origins` has, for each slope, the value in each level from which it is measured.
    """

    name: str
    # The columns of the factors, or None for one that was given as an array.
    columns: tuple[str | None, ...]
    labels: tuple[Sequence[Any], ...]
    declared: tuple[bool, ...]
    cells: tuple[Array, ...]
    slopes: tuple[str, ...] = ()
    origins: tuple[Array, ...] = ()

    @property
    def size(self) -> int:
        return len(self.cells[0])

    def taken(self, kept: Array) -> "Levels":
        cells, origins = ([each[kept] for each in own] for own in (self.cells, self.origins))
        return self._replace(cells=tuple(cells), origins=tuple(origins))


@dataclass(frozen=True, eq=False)
class Panel:
    """`design` is without the rows that are removed. `codes` are `dummies`' own, on the host."""

    design: Design
    levels: tuple[Levels, ...]
    codes: tuple[Codes, ...]
    dummies: Dummies
    # On the host, for each row of the input. None means all, ones, ones and zeros.
    used: Array | None
    weights: Array | None
    frequencies: Array | None
    signs: Array | None
    n_singletons: int = 0
    n_separated: tuple[tuple[int, int], ...] = ()

    @property
    def host_kernels(self) -> LevelKernels:
        return self.dummies.kernels

    def without(self, rows: Array) -> "Panel":
        """Remove the rows that are flagged, and those that the effects then fit exactly."""
        return _pruned(replace(self, used=~rows if self.used is None else self.used & ~rows))


def gathered(design: Design, read: Callable[[Chunk], Sequence[Array | None]]) -> list[Array | None]:
    """Return, on the host and for every row, the vectors that `read` gives for each chunk."""

    def work(chunk: Chunk) -> list[Any]:
        with chunk.home.active():
            return [(chunk.n_rows, [None if v is None else to_host(v) for v in read(chunk)])]

    lengths, parts = zip(*design.chunks.fold(work, list.__add__), strict=True)
    if sum(lengths) != design.n_rows:
        raise DataError("The data has changed since it was first read. Fit again.")
    joined = []
    for j in range(len(parts[0])):
        own = [part[j] for part in parts]
        if len(own) > 1 and any(each is not None for each in own):
            pairs = zip(own, lengths, strict=True)
            own = [np.concatenate([np.zeros(n, bool) if v is None else v for v, n in pairs])]
        joined.append(own[0])
        for part in parts:
            part[j] = None
    return joined


def with_shared_codes(
    design: Design, which: slice
) -> tuple[Design, list[Sequence[Any]], list[bool]]:
    """Give some of the labels beside the rows codes that all chunks share.

    Also return their levels, and whether those are in their proper order.
    """

    def only(chunk: Chunk) -> Chunk:
        groups = chunk.keys.groups[which]
        return chunk._replace(
            keys=chunk.keys._replace(groups=groups), group_codes=(None,) * len(groups)
        )

    design = design._replace(chunks=design.chunks.map(only))
    if isinstance(design.chunks, InMemory):
        labels = design.chunks.part.group_labels()
        # The text of a CSV file may stand for numbers.
        if not any(each.csv_path for each in labels):
            return design, [each.levels for each in labels], [each.declared for each in labels]
    design, levels = grouped(design)
    return design, list(levels), [True] * len(levels)


def chunk_codes(chunk: Chunk) -> list[Array]:
    return [chunk.shared_codes(i, slice(0, chunk.n_rows)) for i in range(len(chunk.group_codes))]


def read_panel(
    design: Design,
    effects: Sequence[Effect],
    slopes: Sequence[Sequence[int]],
    signs_of: Callable[[Block], Array] | None = None,
) -> Panel:
    """Read the labels of a settled design. `slopes` has each effect's columns of it."""
    n_factors = sum(len(effect.factors) for effect in effects)
    labelled, labels, declared = with_shared_codes(design, slice(-n_factors, None))
    columns = sorted({j for own in slopes for j in own})

    def vectors(chunk: Chunk, rows: slice) -> list[Array | None]:
        block = chunk.read(rows)
        signs = signs_of and block.place.xp.astype(signs_of(block), block.place.xp.int8)
        own = block.weights, block.frequencies, signs, *(column_of(block, j) for j in columns)
        return [None if vector is None else to_host(vector) for vector in own]

    def read(chunk: Chunk) -> list[Array | None]:
        starts = range(0, max(chunk.n_rows, 1), _READ_ROWS)
        parts = [vectors(chunk, slice(at, min(at + _READ_ROWS, chunk.n_rows))) for at in starts]
        own = [
            None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True)
        ]
        absent = chunk.left_out and chunk.left_out.flags(slice(0, chunk.n_rows), HOST)
        return [absent, *own, *chunk_codes(chunk)]

    absent, weights, frequencies, signs, *rest = gathered(labelled, read)
    weights, frequencies = (None if v is None else HOST.float64(v) for v in (weights, frequencies))
    used = None if absent is None else ~absent
    if weights is not None and not (positive := weights > 0).all():
        used = positive if used is None else used & positive
    values = dict(zip(columns, rest, strict=False))
    factors = zip(rest[len(columns) :], labels, declared, strict=True)
    levels, codes = zip(
        *(
            _effect(effect, [next(factors) for _ in effect.factors], [values[j] for j in own], used)
            for effect, own in zip(effects, slopes, strict=True)
        ),
        strict=True,
    )
    dummies = Dummies((), design.place, choose_level_kernels(design, codes))

    def unlabelled(chunk: Chunk) -> Chunk:
        return chunk._replace(keys=chunk.keys._replace(groups=chunk.keys.groups[:-n_factors]))

    design = with_each_chunk(design, unlabelled)
    design = design._replace(n_complete=design.n_complete or design.n_kept)
    none = ((0, 0),) * len(effects)
    return _pruned(
        Panel(design, levels, codes, dummies, used, weights, frequencies, signs, 0, none)
    )


def _effect(
    effect: Effect, factors: list[Any], slopes: list[Array], used: Array | None
) -> tuple[Levels, Codes]:
    own, labels, declared = zip(*factors, strict=True)
    codes, cells = own[0], [np.arange(len(labels[0]))]
    for more, levels in zip(own[1:], labels[1:], strict=True):
        codes, keys = _compacted(codes.astype(np.int64) * (len(levels) + 1) + more)
        earlier, last = np.divmod(keys, len(levels) + 1)
        cells = [*(np.append(each, -1)[earlier] for each in cells), last]
    size, origins, measured = len(cells[0]) + 1, [], []
    for values in map(HOST.float64, slopes):
        origins.append(origin := np.zeros(size))
        rows = slice(None) if used is None else used
        origin[codes[rows]] = values[rows]
        change = values - origin[codes]
        # Values that differ in their last digit are one value.
        measured.append(np.where(np.abs(change) <= 4 * UNIT_ROUNDOFF * np.abs(values), 0.0, change))
    columns = tuple(factor if isinstance(factor, str) else None for factor in effect.factors)
    origins = [origin[:-1] for origin in origins]
    levels = Levels(effect.name, columns, labels, declared, (*cells,), effect.slopes, (*origins,))
    return levels, Codes(codes, size, tuple(measured))


def _compacted(keys: Array) -> tuple[Array, Array]:
    """Return a code for each key, and the distinct keys in order."""
    if keys.max() > 8 * len(keys):
        distinct, codes = np.unique(keys, return_inverse=True)
        return codes.astype(np.int32), distinct
    present = np.zeros(keys.max() + 1, bool)
    present[keys] = True
    return (np.cumsum(present, dtype=np.int32) - 1)[keys], np.flatnonzero(present)


def _pruned(panel: Panel) -> Panel:
    """Remove the rows that the effects fit exactly, and the levels that then have none."""
    found, counts = pruned(
        [each.codes for each in panel.codes],
        [each.size for each in panel.codes],
        panel.used,
        panel.frequencies,
        panel.signs,
        panel.host_kernels,
    )
    used, levels, codes = found.used, [], []
    n_singletons = panel.n_singletons + found.n_singletons
    n_separated = np.add(panel.n_separated, found.n_separated).tolist()
    if not counts[0].any():
        cause = "is alone in a level" if not np.any(n_separated) else "is fitted perfectly by one"
        raise DataError(f"There are no rows to fit: every row {cause} of the absorbed effects.")
    for described, own, count in zip(panel.levels, panel.codes, counts, strict=True):
        kept = np.flatnonzero(count)
        if len(kept) < described.size:
            lookup = np.full(own.size, len(kept), np.int32)
            lookup[kept] = np.arange(len(kept))
            described, own = (
                described.taken(kept),
                Codes(lookup[own.codes], len(kept) + 1, own.slopes),
            )
        if used is not None:
            slopes = tuple(np.where(used, each, 0.0) for each in own.slopes)
            own = Codes(np.where(used, own.codes, np.int32(len(kept))), own.size, slopes)
        levels.append(described)
        codes.append(own)
    design, place, weights = panel.design, panel.design.place, panel.weights
    if used is not None:
        design = with_each_chunk(design, _masking(used))._replace(n_kept=int(used.sum()))
        weights = None if weights is None else np.where(used, weights, 0.0)
    dummies = replace(panel.dummies, effects=tuple(each.moved(place) for each in codes))
    return replace(
        panel, design=design, levels=tuple(levels), codes=tuple(codes), dummies=dummies, used=used,
        weights=weights, n_singletons=n_singletons, n_separated=tuple(map(tuple, n_separated)),
    )  # fmt: skip


def _masking(used: Array) -> Callable[[Chunk], Chunk]:
    def masked(chunk: Chunk) -> Chunk:
        with chunk.home.active():
            removed = chunk.home.put(~used[chunk.start : chunk.start + chunk.n_rows])
            mask = RowMask.of(removed)
            return chunk._replace(left_out=mask.either(chunk.left_out) if mask else chunk.left_out)

    return masked
