"""The three launches that fit any number of overlapping windows. None of them waits."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gpureg.backend import cuda, selfcheck
from gpureg.backend.kernels import windows
from gpureg.backend.kernels.windows import Figures, Runs, Series, Trust, Wanted
from gpureg.backend.place import Array, Place, place_of, to_host

# Beyond this, the table of the tiles' sums would take several times the memory of the rows.
MOST_SIZE = 64
_REGISTER_SIZE = 10
_THREADS = 128
_BLOCKS_EACH = 16
_SCRATCH_CELLS = 1 << 24


def source(size: int, intercept: bool) -> str:
    macros = {
        "SIZE": size,
        "INTERCEPT": int(intercept),
        "IN_REGISTERS": int(size <= _REGISTER_SIZE),
        "THREADS": _THREADS,
        "TILE_ROWS": windows.TILE_ROWS,
        "LEAST_SQUARE": windows.LEAST_SQUARE,
    }
    defined = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return defined + Path(__file__).with_suffix(".cu").read_text()


@cache
def _kernel(_device: int, size: int, intercept: bool, name: str) -> Any:
    return cuda.raw_kernel(source(size, intercept), name)


def is_trusted(series: Series) -> bool:
    """Say whether the kernels take these rows, and have passed their check for so many columns."""
    place, variant = place_of(series.response), (series.size, series.intercept)
    return series.size <= MOST_SIZE and selfcheck.passes(
        place.device, "fit_windows", variant, lambda: _check(place, *variant)
    )


def fit_windows(series: Series, first: Array, stop: Array, trust: Trust, out: Figures) -> None:
    """Fill in `out`. The windows' ends are on the host."""
    place, size = place_of(series.response), series.size
    cells, (chosen,) = size * (size + 1) // 2, np.nonzero(stop > first)
    low, high = (first[chosen], stop[chosen]) if len(chosen) else np.array([[0], [1]])
    runs = Runs.of(low, high, windows.pivots(low, high))
    before = np.cumulative_sum(runs.n_tiles, include_initial=True)
    n_runs, n_tiles = np.int32(len(runs.pivots)), int(before[-1])
    pivots, before, first, stop = (
        place.put(each.astype(np.int32, copy=False)) for each in (runs.pivots, before, first, stop)
    )
    most_blocks = _BLOCKS_EACH * cuda.facts(place.device.id).multiprocessors

    def launch(name: str, n_items: int, most: int, *arguments: Any) -> None:
        typed = tuple(np.uint64(0) if each is None else each for each in arguments)
        kernel = _kernel(place.device.id, size, series.intercept, name)
        kernel((min(n_items // _THREADS + 1, most),), (_THREADS,), typed)

    rows: list[Any] = []
    for array in series[:3]:
        rows += [array, *(np.int64(step // 8) for step in getattr(array, "strides", (0,)))]
    table, scratch = place.xp.empty((n_tiles, cells), dtype=np.float64), None
    launch("sum_tiles", n_tiles * cells, most_blocks, *rows, pivots, before, n_runs, table)
    launch("scan_tiles", int(n_runs) * cells, most_blocks, before, n_runs, table)
    if size > _REGISTER_SIZE:
        most_blocks = min(_SCRATCH_CELLS // (cells * _THREADS), len(first) // _THREADS + 1)
        scratch = place.xp.empty(most_blocks * _THREADS * cells, dtype=np.float64)
    launch(
        "fit_windows", len(first), most_blocks, *rows, pivots, before, n_runs, table, first, stop,
        np.int32(len(first)), *map(np.float64, trust), scratch, *out,
    )  # fmt: skip


def _check(place: Place, size: int, intercept: bool) -> None:
    """Compare some windows, among them an empty one and one with many tiles, with NumPy's."""
    rng, n_rows = np.random.default_rng(0), 400
    values, weights = rng.normal(size=(n_rows, size)), rng.uniform(0.5, 2, n_rows)
    values[:, :intercept] = 1.0
    first, stop = np.array([[0, 0, 3, 70, 150], [0, 140, 300, 399, 400]], dtype=np.int32)
    stored = place.put(values)
    series = Series(stored[:, intercept:-1], stored[:, -1], place.put(weights), intercept)
    found = windows.empty_figures(series, len(first), Wanted(True, True, True))
    fit_windows(series, first, stop, Trust(1e9, 1e20), found)
    coef, se, sums, doubtful = map(to_host, found)
    selfcheck.compare(
        1.0 * np.append(doubtful, ~np.isnan(coef[0])), np.zeros(len(first) + size - 1)
    )
    for i in range(1, len(first)):
        rows = values[first[i] : stop[i]]
        gram = rows.T @ (rows * weights[first[i] : stop[i], None])
        inverse = np.linalg.inv(gram[:-1, :-1])
        slopes = inverse @ gram[:-1, -1]
        rse = np.sqrt((gram[-1, -1] - gram[-1, :-1] @ slopes) / (len(rows) - size + 1))
        residual = rows[-1, -1] - rows[-1, :-1] @ slopes
        expected = np.array([*slopes, *rse * np.sqrt(inverse.diagonal()), rse, residual])
        selfcheck.compare(np.array([*coef[i], *se[i], *sums[i, [0, 3]]]), expected, 1e-10)
