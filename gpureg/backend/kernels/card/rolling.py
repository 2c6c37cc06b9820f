"""The three launches that fit any number of overlapping windows. None of them waits."""

from typing import Any

import numpy as np

from gpureg.backend.kernels import windows
from gpureg.backend.kernels.card import variants
from gpureg.backend.kernels.card.launches import Launcher
from gpureg.backend.kernels.windows import Figures, Runs, Series, Trust
from gpureg.backend.place import Array

# Beyond this, the table of the tiles' sums would take several times the memory of the rows.
MOST_SIZE = 64
_BLOCKS_EACH = 16
_SCRATCH_CELLS = 1 << 24


def fit_windows(
    launch: Launcher, series: Series, first: Array, stop: Array, trust: Trust, out: Figures
) -> None:
    """Fill in `out`. The windows' ends are on the host."""
    variant, count = variants.rolling(series.size, series.intercept), len(first)
    cells, (chosen,) = series.size * (series.size + 1) // 2, np.nonzero(stop > first)
    low, high = (first[chosen], stop[chosen]) if len(chosen) else np.array([[0], [1]])
    runs = Runs.of(low, high, windows.pivots(low, high))
    before = np.cumulative_sum(runs.n_tiles, include_initial=True)
    n_runs, n_tiles = len(runs.pivots), int(before[-1])
    pivots, before, first, stop = (
        launch.place.put(np.ascontiguousarray(each, np.int32))
        for each in (runs.pivots, before, first, stop)
    )

    def blocks_for(n_items: int) -> int:
        most = launch.most_blocks or _BLOCKS_EACH * launch.facts.multiprocessors
        return min(n_items // variant.threads + 1, most)

    # These are the arguments that the macro ROWS stands for, and then the runs.
    rows: list[Any] = []
    for array in series[:3]:
        rows += [array, *(np.int64(step // 8) for step in getattr(array, "strides", (0,)))]
    rows += [pivots, before, n_runs]
    table = launch.empty((n_tiles, cells))
    launch(variant, blocks_for(table.size), *rows, table, name="sum_tiles")
    launch(variant, blocks_for(n_runs * cells), before, n_runs, table, name="scan_tiles")
    n_blocks, scratch = blocks_for(count), None
    if series.size > variants.WINDOW_REGISTER_COLUMNS:
        n_blocks = min(_SCRATCH_CELLS // (cells * variant.threads), n_blocks)
        scratch = launch.empty(n_blocks * variant.threads * cells)
    launch(
        variant, n_blocks, *rows, table, first, stop, count, *map(np.float64, trust), scratch, *out,
        name="fit_windows",
    )  # fmt: skip
