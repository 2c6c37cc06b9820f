"""The linear predictor of new rows, under absorbed effects."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpureg.absorb.estimates import Estimates
from gpureg.absorb.panel import Levels
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import HOST, Array, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.selecting import column_of
from gpureg.data.tables import levels as labelling
from gpureg.data.tables.table import Labels
from gpureg.errors import DataError, warn
from gpureg.formula.text import excerpt

# A row that moves further than this along the null direction, whose size is 1, is not determined.
_MOVED = 1e-6


def predict(
    new: Opened,
    estimates: Estimates,
    coef: Array,
    slopes: Sequence[Sequence[int]],
    unseen: str,
    finish: Callable[[Array], Array],
) -> Array:
    """`new` has the regressors first, `slopes` among its columns, and the labels beside it."""
    known = [
        each._replace(labels=(*map(labelling.Levels, each.labels),)) for each in estimates.levels
    ]

    def read(design: Design) -> tuple[Design, Any]:
        labelled = design.chunks.map(lambda chunk: _with_positions(chunk, known, unseen))
        vectors, totals = design._replace(chunks=labelled).map_rows(
            _job(design, estimates, coef, slopes, finish), 1
        )
        design.confirm(is_finite=not totals or math.isfinite(float(totals[0])))
        return design, (vectors[0], int(totals[1]) if totals else 0)

    with new.active():
        predictions, n_open = new.first(read)[1]
    if n_open:
        warn(
            f"The fitted rows do not determine {n_open:,} new row(s), which are NaN. Such a row "
            "joins levels that no fitted rows connect, or differs in an aliased regressor."
        )
    return predictions


def _with_positions(chunk: Chunk, known: list[Levels], unseen: str) -> Chunk:
    """Give the blocks, as their `groups`, each row's level of each effect, or -1."""
    columns = iter(chunk.group_labels())
    with chunk.home.active():
        absent = chunk.left_out and chunk.left_out.flags(slice(0, chunk.n_rows), HOST)
        found = [
            _positions(levels, [next(columns) for _ in levels.labels], absent, unseen)
            for levels in known
        ]
    positions = list(map(chunk.place.put, found))

    def read(rows: slice) -> Block:
        with chunk.place.active():
            own = tuple(each[rows] for each in positions)
        return chunk.read(rows)._replace(groups=own)

    return chunk._replace(read=read)


def _positions(levels: Levels, columns: list[Labels], absent: Array | None, unseen: str) -> Array:
    codes = [to_host(column.codes) for column in columns]
    found, cells = np.zeros(len(codes[0]), np.int64), np.zeros(levels.size, np.int64)
    for labels, fitted, column, own in zip(
        levels.labels, levels.cells, columns, codes, strict=True
    ):
        at = labelling.positions_in(labels, column.levels)[own]
        # The cells are in order, so their keys are too.
        keys, cells = np.unique(cells * len(labels) + fitted, return_inverse=True)
        wanted = np.where((found < 0) | (at < 0), -1, found * len(labels) + at)
        found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        found = np.where(keys[found] == wanted, found, -1)
    is_new = found < 0 if absent is None else (found < 0) & ~absent
    if unseen == "raise" and is_new.any():
        label = ":".join(
            repr(c.levels[own[is_new.argmax()]]) for c, own in zip(columns, codes, strict=True)
        )
        raise DataError(
            f"{levels.name} has the level {excerpt(label)}, which the model does not. The fit "
            'never saw it, or removed its rows. Pass unseen="nan" to predict NaN for such rows.'
        )
    return found


def _job(
    design: Design, estimates: Estimates, coef: Array, slopes: Sequence[Sequence[int]],
    finish: Callable[[Array], Array],
) -> Pass:  # fmt: skip
    place, xp, kernels = design.place, design.place.xp, design.kernels
    spare = design.columns.layout.n_columns + 1 - len(coef)
    centre, constant = np.pad(estimates.centre, (0, spare)), estimates.constant
    matrix = np.pad(np.column_stack([coef, estimates.null_coef]), ((0, spare), (0, 0)))
    centre, matrix = place.put(centre), place.put(matrix)
    # A last row of NaN serves the levels that the fit lacks.
    tables = [
        place.put(
            np.pad(
                np.stack([values, null], axis=-1), ((0, 0), (0, 1), (0, 0)), constant_values=np.nan
            )
        )
        for values, null in zip(estimates.values, estimates.null, strict=True)
    ]
    origins = [
        [place.put(np.append(each, 0.0)) for each in levels.origins] for levels in estimates.levels
    ]

    def work(block: Block) -> tuple[Any, Any]:
        both = kernels.times(block, centre, matrix)
        offset = 0.0 if block.offset is None else place.float64(block.offset)
        total = xp.sum(both[:, 0] + offset)
        for at, table, columns, starts in zip(block.groups, tables, slopes, origins, strict=True):
            at = xp.where(at < 0, table.shape[1] - 1, at)
            both = both + xp.take(table[0, ...], at, axis=0)
            for k, (j, origin) in enumerate(zip(columns, starts, strict=True), 1):
                values = place.float64(column_of(block._replace(dense=block.dense_pieces()), j))
                total = total + xp.sum(values)
                both = (
                    both
                    + xp.take(table[k, ...], at, axis=0) * (values - xp.take(origin, at))[:, None]
                )
        is_open = xp.abs(both[:, 1]) > _MOVED
        linear = xp.where(is_open, xp.nan, both[:, 0] + constant + offset)
        return (finish(linear),), (total, xp.count_nonzero(is_open))

    return Pass(work, row_cells=8)
